"""Kinds of fault that cut across ops: threads, odd dtypes, modes, and sums of many terms."""

import functools
import itertools
import math
import threading
from contextlib import contextmanager

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.testing import assert_close

import torchops
from tests.helpers import (
    ACCELERATOR,
    compiled_twice,
    for_each,
    on_device,
    on_route,
    some,
    with_gradients,
)
from tests.table import CASES, Inputs
from torchops import Segments
from torchops._core import arguments, runtime


@contextmanager
def elsewhere(activity):
    """Holds another thread inside ``activity`` for as long as the block runs."""
    inside, done = threading.Event(), threading.Event()

    def pause():
        inside.set()
        done.wait(120)

    thread = threading.Thread(target=activity, args=(pause,))
    thread.start()
    try:
        assert inside.wait(120)
        yield
    finally:
        done.set()
        thread.join()


def compiling(pause):
    torch.compiler.reset()
    torch.compile(lambda x: x + 1, backend=lambda graph, _: pause() or graph)(torch.ones(1))


def exporting(pause):
    class Model(torch.nn.Module):
        def forward(self, x):
            return pause() or x + 1

    torch.export.export(Model(), (torch.ones(1),), strict=False)


def differentiating_forward(pause):
    with forward_ad.dual_level():
        pause()


@pytest.mark.parametrize("activity", [compiling, exporting, differentiating_forward])
def test_another_thread_changes_nothing(activity):
    x = torch.full((2_000_000,), 0.1)
    calls = [(case, case.make(Inputs(6, 40, 30, dtype=torch.float32))) for case in CASES]
    expected = [with_gradients(*call) for call in calls]
    with elsewhere(activity):
        assert runtime.route(x) == "cpu"
        total = torchops.global_sum_pool(x, segments=Segments.from_lengths([len(x)]))
        with pytest.raises(IndexError, match="is 9"):
            torchops.gathering(torch.ones(3), [9])
        results = [with_gradients(*call) for call in calls]
    assert_close(total, torch.tensor([200_000.0]), rtol=1e-5, atol=0)
    assert_close(results, expected, rtol=0, atol=0)


@for_each([case for case in CASES if case.make(Inputs())[0].is_floating_point()])
@pytest.mark.filterwarnings("ignore:ComplexHalf support is experimental")
@pytest.mark.parametrize("dtype", [torch.complex32, torch.float4_e2m1fn_x2, torch.bits8], ids=str)
def test_a_dtype_outside_the_manual_s_table_is_refused(case, dtype):
    tensors = [
        torch.empty(t.shape, dtype=dtype) if t.is_floating_point() else t
        for t in case.make(Inputs())
    ]
    with pytest.raises(TypeError, match=f"^{case.op}: .*{dtype}"):
        case.call(case.function, *tensors)


def test_exponent_only_floats_are_moved_but_not_added():
    x = torch.tensor([0.5, 0.25, 0.5]).to(torch.float8_e8m0fnu)
    assert torchops.gathering(x, [1, 0]).float().tolist() == [0.25, 0.5]
    for pool in (torchops.global_sum_pool, torchops.global_max_pool, torchops.global_var_pool):
        with pytest.raises(TypeError, match="float8_e8m0fnu"):
            pool(x, dim=0)
    with pytest.raises(ValueError, match="cannot hold"):
        torchops.gathering(x, [9], out_of_range="fill", fill_value=-1)


@pytest.mark.parametrize("pool", [torchops.global_var_pool, torchops.global_std_pool])
def test_a_correction_of_nan_is_refused(pool):
    with pytest.raises(ValueError, match="correction is nan"):
        pool(torch.ones(1, 3, 1), correction=math.nan)


@some("compiled", [False, True], ["False"])
@pytest.mark.parametrize("name", ["global_avg_pool", "global_max_pool", "masked_softmax"])
def test_segments_made_in_inference_mode(name, compiled):
    makers = [
        lambda: Segments.from_ids(torch.arange(64) % 5),
        lambda: Segments.from_lengths([60, 3], 64),
        lambda: torchops.pack_padded(torch.ones(8, 8))[1],
        lambda: Segments.from_spans([0, 9], [40, 64], 64),
    ]
    op, x = getattr(torchops, name), Inputs().data(64, 64)
    torch.compiler.reset()
    run = compiled_twice(op, backend="aot_eager", fullgraph=True) if compiled else op
    for make in makers[: 3 if name == "masked_softmax" else 4][:: 3 if compiled else 1]:
        with torch.inference_mode():
            frozen = make()
            op(x, segments=frozen)  # so that what they derive is made there too
        assert_close(
            with_gradients(lambda x, given=frozen: run(x, segments=given), [x]),
            with_gradients(lambda x, make=make: op(x, segments=make()), [x]),
        )


def test_a_jagged_input_and_mask_that_were_moved_apart():
    def jagged(values, offsets):
        return torch.nested.nested_tensor_from_jagged(values, torch.tensor(offsets))

    x, mask = torch.tensor([[1.0], [3], [5]]), torch.tensor([True, False, True])
    assert torchops.global_sum_pool(jagged(x, [0, 2, 3]), jagged(mask, [0, 2, 3])).tolist() == [
        [1],
        [5],
    ]
    for offsets in ([0, 1, 3], [0, 3]):
        with pytest.raises(ValueError, match="input's offsets"):
            torchops.global_sum_pool(jagged(x, [0, 2, 3]), jagged(mask, offsets))
    with pytest.raises(TypeError, match=r"values\(\), with Segments.from_offsets"):
        torchops.masked_softmax(jagged(x, [0, 2, 3]))


@pytest.mark.thorough
def test_spans_do_not_compile_again_for_each_size():
    def pool(x, starts, ends):
        return torchops.global_sum_pool(x, segments=Segments.from_spans(starts, ends, x.shape[0]))

    graphs, counts = [], []
    torch.compiler.reset()
    compiled = compiled_twice(pool, backend=lambda g, _: graphs.append(g) or g, dynamic=True)
    for size in (11, 12, 13, 14, 15):
        given = torch.ones(size, 3), torch.tensor([0, 1]), torch.tensor([4, size])
        assert_close(compiled(*given), pool(*given))
        counts.append(len(graphs))
    assert counts[-1] == counts[1]


def test_half_precision_gradients_of_repeated_reads_add_up_in_float32(target):
    zeros = torch.zeros(1000, dtype=torch.int64)
    spans = Segments.from_spans(zeros, zeros + 2, 4)
    reads = [
        lambda x: torchops.global_sum_pool(x, segments=spans),
        lambda x: torchops.global_max_pool(x, segments=spans),
        lambda x: torchops.global_first_pool(x, segments=spans),
        lambda x: torchops.global_sum_pool(
            x.new_ones(4), segments=spans, weights=x.view(4, -1)[:, 0]
        ),
        lambda x: torchops.pad_packed(x, spans)[0],
        lambda x: torchops.gathering(x, zeros),
        lambda x: torchops.batch_gathering(x[None], zeros[:, None]),
        lambda x: torchops.batch_slice(x[None], -999, 1000, out_of_range="clamp"),
    ]
    for read, shape in itertools.product(reads, [(4,), (4, 64)]):
        x = torch.ones(shape, dtype=torch.bfloat16)
        by_func = torch.func.grad(lambda x, read=read: read(x).sum())(x)
        (by_autograd,) = torch.autograd.grad(read(x.requires_grad_()).sum(), x)
        assert by_func.flatten()[0] == by_autograd.flatten()[0] == 1000


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("way", ["compiled", "exported", "vmap", "accelerator"])
def test_a_long_constant_segment_has_no_deviation(way, weighted):
    class Deviation(torch.nn.Module):
        def forward(self, x):
            weights = torch.full_like(x, 0.3, dtype=torch.float32) if weighted else None
            segments = Segments.from_ids(torch.zeros_like(x, dtype=torch.int64), 1)
            return torchops.global_std_pool(x, segments=segments, weights=weights)

    x = torch.full((500_000,), 1.9, dtype=torch.float16)
    torch.compiler.reset()
    ways = {
        "compiled": lambda: compiled_twice(Deviation(), backend="aot_eager", fullgraph=True)(x),
        "exported": lambda: torch.export.export(Deviation(), (x,), strict=False).module()(x),
        "vmap": lambda: torch.vmap(Deviation())(x[None])[0],
        "accelerator": lambda: Deviation()(x.to(ACCELERATOR)),
    }
    with on_device(ACCELERATOR if way == "accelerator" else "cpu"):
        assert ways[way]().tolist() == [0]


@pytest.mark.parametrize("op", [torchops.masked_softmax, torchops.masked_log_softmax])
@pytest.mark.parametrize("way", ["default", "portable", "func"])
def test_the_gradient_of_a_softmax_over_a_long_segment(op, way):
    inputs = Inputs(dtype=torch.float32)
    x, slope = inputs.data(2_000_000), 1 + 0.01 * inputs.data(2_000_000)
    exact = torch.softmax if op is torchops.masked_softmax else torch.log_softmax
    expected = torch.autograd.functional.vjp(lambda x: exact(x, 0), x.double(), slope.double())[1]
    packed = functools.partial(op, segments=Segments.from_lengths([len(x)]))
    if way == "func":
        (grad,) = torch.func.vjp(packed, x)[1](slope)
    else:
        with on_route(way):
            grad = torch.autograd.functional.vjp(packed, x, slope)[1]
    assert (grad - expected).abs().max() <= 1e-5 * expected.abs().max()


@pytest.mark.parametrize("op", [torchops.masked_softmax, torchops.masked_log_softmax])
def test_a_softmax_with_infinity_is_nan_throughout(op, target):
    x = torch.tensor([1, math.inf, 2])
    results = [op(x), op(x, [1, 1, 1]), op(x, segments=[0, 0, 0]), op(x[None], dim=(0, 1))]
    assert all(each.isnan().all() for each in [*results, torch.vmap(op)(x[None])])


@pytest.mark.parametrize("shape", [(2, 30, 4), (8, 300, 64)], ids=str)
def test_the_variance_of_bools(shape, target):
    x, ids = Inputs(*shape, dtype=torch.bool, device=target).data(), [0] * shape[1]
    expected = x.float().var(1, correction=0)
    assert_close(torchops.global_var_pool(x, dtype=torch.float32), expected)
    packed = torchops.global_var_pool(x, dim=1, segments=ids, dtype=torch.float32)
    assert_close(packed[:, 0], expected)


@pytest.mark.parametrize("device", ["mps", "xpu"])
@pytest.mark.real_devices
def test_autocast_is_switched_off_on_every_device(device):
    with FakeTensorMode():
        x = torch.empty(2, device="meta")
        x.fake_device = torch.device(device, 0)
    torch.set_autocast_enabled(device, True)
    try:
        with runtime.without_autocast(x):
            assert not torch.is_autocast_enabled(device)
        assert torch.is_autocast_enabled(device)
    finally:
        torch.set_autocast_enabled(device, False)


def test_a_cuda_graph_refuses_a_copy_from_the_host(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(ValueError, match=r"indices is on the host.*before the capture"):
        arguments.to_device("gathering", "indices", torch.tensor([0, 1]), torch.device("cuda"))


def test_segments_move_without_a_copy_on_the_host(monkeypatch):
    segments = Segments.from_lengths([2, 1])
    monkeypatch.setattr(torch.Tensor, "clone", None)
    assert segments.to("cpu", non_blocking=True) is segments
    assert segments.to("meta", non_blocking=True).offsets.is_meta
