"""What matters most on an accelerator. Without a real one, the simulated device stands in."""

import warnings
from unittest import mock

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import torchops
from tests import oracle, ranks
from tests.helpers import (
    ACCELERATOR,
    DEVICE_ROUTES,
    assert_matches,
    edited_in_place,
    expected,
    for_each,
    listed,
    loss,
    needs_cuda,
    on_device,
    on_target,
    run_python,
    to_numpy,
    with_gradients,
)
from tests.table import BY_NAME, CHECKING, DIFFERENTIABLE, STATIC, Inputs
from torchops import Segments
from torchops._core import arguments, runtime, sorting


@pytest.fixture
def accelerator():
    with on_device(ACCELERATOR):
        yield ACCELERATOR


def oracle_slope(case, tensors, position, direction, step=1e-6):
    """Return the derivative of the oracle's loss as ``tensors[position]`` moves in a direction."""

    def loss_at(distance):
        moved = [tensor.double() if tensor.is_floating_point() else tensor for tensor in tensors]
        moved[position] = moved[position] + distance * direction
        return loss([torch.tensor(array.copy()) for array in listed(expected(case, moved))])

    return (loss_at(step) - loss_at(-step)) / (2 * step)


@for_each(DIFFERENTIABLE)
def test_values_and_gradients_match_the_oracle(case, accelerator):
    """Masks, indices and lengths are on the accelerator, and then on the host."""
    tensors = case.make(Inputs(dtype=torch.float32))
    floating = [position for position, t in enumerate(tensors) if t.is_floating_point()]
    directions = [Inputs(seed=1).data(1, *tensors[position].shape)[0] for position in floating]
    slopes = [oracle_slope(case, tensors, *move) for move in zip(floating, directions, strict=True)]
    everything = [t.to(accelerator) for t in tensors]
    only_data = [t.to(accelerator) if t.is_floating_point() else t for t in tensors]
    for placed in (everything, only_data):
        result, gradients = with_gradients(case, placed)
        assert_matches(result, expected(case, tensors))
        for gradient, direction, slope in zip(gradients, directions, slopes, strict=True):
            terms = gradient.cpu() * direction
            assert abs(terms.sum() - slope) <= 1e-5 * (1 + terms.abs().sum())


WITH_A_PARAMETER = {
    "temperature": lambda x, p: torchops.gathering_log_softmax(x, [1, 2], temperature=p),
    "the head's temperature": lambda x, p: torchops.linear_gathering_log_softmax(
        x, x, [1, 0], temperature=p
    ),
    "cumsum's initial": lambda x, p: torchops.masked_cumsum(x, discount=0.5, initial=p),
    "shift's initial": lambda x, p: torchops.masked_shift(x, by=1, initial=p),
    "q": lambda x, p: torchops.global_quantile_pool(x, q=p, dim=1),
}


@pytest.mark.parametrize("name", WITH_A_PARAMETER)
def test_a_host_parameter_of_one_element_gets_its_gradient(name, accelerator):
    call, x = WITH_A_PARAMETER[name], Inputs().data(2, 4)
    parameter = torch.tensor(0.4, dtype=torch.float64, requires_grad=True)
    call(x.to(accelerator), parameter).sum().backward()
    above, below = (call(x, parameter.detach() + step).sum() for step in (1e-6, -1e-6))
    assert_close(parameter.grad, (above - below) / 2e-6)


def as_if_capturing():
    """Return a context in which the package takes a CUDA graph's capture to be under way."""
    return mock.patch.object(runtime, "is_capturing", lambda: True)


WITH_A_POSITION = {
    "indices": lambda x, one: torchops.gathering(x, one),
    "starts": lambda x, one: torchops.batch_slice(x, one, 2),
    "size": lambda x, one: torchops.batch_slice(x, 0, one),
    "lengths": lambda x, one: torchops.global_sum_pool(x, dim=1, lengths=one),
    "dst_offset": lambda x, one: torchops.copy_contiguous_slices(x, x[:1], dst_offset=one),
}


@pytest.mark.parametrize("name", [*WITH_A_POSITION, *WITH_A_PARAMETER])
def test_a_capture_refuses_a_host_tensor_of_one_element(name, accelerator):
    call, number = (
        (WITH_A_POSITION[name], 1) if name in WITH_A_POSITION else (WITH_A_PARAMETER[name], 0.5)
    )
    x = Inputs(dtype=torch.float32).data(2, 4)
    on_host = call(x, number)
    with as_if_capturing():
        with pytest.raises(ValueError, match=rf": {name.split()[-1]} is on the host.*capture"):
            call(x.to(accelerator), torch.tensor(number))
        assert_close(call(x.to(accelerator), number).cpu(), on_host)
        assert_close(call(x, torch.tensor(number)), on_host)  # which is no part of the graph


WITH_AN_ORDER = {
    "cumsum": lambda x, segments: torchops.masked_cumsum(x, segments=segments),
    "messages": lambda x, segments: torchops.global_sum_pool(
        x, indices=x.long().flip(0), segments=segments
    ),
    "padding": lambda x, segments: torchops.pad_packed(x, segments, size=3)[0],
    "positions": lambda x, segments: x * segments.positions,
}


@pytest.mark.parametrize("name", WITH_AN_ORDER)
@pytest.mark.parametrize("is_ordered", [False, True])
def test_captured_segments_follow_the_values_that_a_replay_copies_in(name, is_ordered, accelerator):
    """The steps are those of ``make_graphed_callables``, with a second call for the replay."""
    call, x = WITH_AN_ORDER[name], torch.arange(5.0)
    sample = Segments.from_lengths([2, 3]) if is_ordered else Segments.from_ids([1, 1, 0, 0, 1])
    sample, other = sample.to(accelerator), Segments.from_ids([1, 0, 0, 1, 0])
    call(x.to(accelerator), sample)
    with as_if_capturing():
        call(x.to(accelerator), sample)
    for leaf, values in zip(*map(torch.utils._pytree.tree_leaves, (sample, other)), strict=True):
        leaf.copy_(values)
    assert_close(call(x.to(accelerator), sample).cpu(), call(x, other))


@needs_cuda
@pytest.mark.parametrize("name", WITH_AN_ORDER)
def test_graphed_callables_take_other_segments(name):
    call, x = WITH_AN_ORDER[name], torch.arange(5.0, device="cuda", requires_grad=True)
    sample, other = Segments.from_lengths([2, 3]), Segments.from_ids([1, 0, 0, 1, 0])
    graphed = torch.cuda.make_graphed_callables(call, (x, sample.to("cuda")))
    assert_close(graphed(x, other.to("cuda")), call(x, other))


@pytest.mark.parametrize("name", ["cumsum", "messages", "padding"])
def test_host_segments_are_moved_and_sorted_once(name, accelerator):
    call, x = WITH_AN_ORDER[name], torch.arange(5.0)
    segments = Segments.from_ids([1, 0, 0, 1, 0])
    with (
        mock.patch.object(sorting, "stable_argsort_ids", wraps=sorting.stable_argsort_ids) as sort,
        mock.patch.object(
            Segments, "_map_tensors", autospec=True, side_effect=Segments._map_tensors
        ) as move,
    ):
        results = [call(x.to(accelerator), segments).cpu() for _ in range(3)]
    assert (move.call_count, sort.call_count) == (1, 1)
    assert_close(results, [call(x, segments)] * 3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("options", [{}, {"lengths": [199]}, {"segments": [[0] * 200]}])
def test_the_sign_of_a_nan_plays_no_part_in_an_order(dtype, sign, options, accelerator):
    x = torch.arange(200, dtype=dtype)[None]
    bits = x.view({2: torch.int16, 4: torch.int32}[x.itemsize])
    bits[0, 50] = -1 if sign < 0 else torch.iinfo(bits.dtype).max  # NaNs of either sign
    for op, more in (
        ("masked_topk", {"k": 129}),
        ("masked_topk", {"k": 129, "largest": False}),
        ("masked_sort", {}),
        ("masked_sort", {"descending": True}),
        ("global_quantile_pool", {"q": 0.25}),
    ):
        arrays = {name: np.array(value) for name, value in options.items()}
        assert_matches(
            getattr(torchops, op)(x.to(accelerator), dim=1, **options, **more),
            getattr(oracle, op)(to_numpy(x), dim=1, **arrays, **more),
        )


@pytest.mark.parametrize("route", DEVICE_ROUTES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_long_half_precision_segment_stays_accurate(dtype, route):
    with on_target(ACCELERATOR, route):
        x = torch.full((2_000_000,), 0.1, dtype=dtype)
        segments = Segments.from_lengths(torch.tensor([len(x)]))
        for options in ({}, {"weights": torch.ones_like(x)}, {"dtype": torch.float32}):
            mean = torchops.global_avg_pool(x, segments=segments, **options)
            assert_close(mean, x[:1].to(mean.dtype), rtol=1e-5, atol=0)
        alternating = x * (1 - torch.arange(len(x)) % 2 * 2)
        assert torchops.global_std_pool(alternating, segments=segments) == x[0]


@needs_cuda
@for_each(STATIC)
def test_cuda_never_synchronises(case):
    tensors = case.make(Inputs(device="cuda"))
    from_host = [t if t.is_floating_point() else t.cpu() for t in tensors]
    first = with_gradients(case, tensors)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
    try:
        results = [with_gradients(case, tensors), with_gradients(case, from_host)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close(results, [first] * 2, check_device=case.op != "sequence_mask")


@needs_cuda
@for_each(STATIC)
def test_cuda_graph_capture(case):
    tensors, others = (case.make(Inputs(device="cuda", seed=seed)) for seed in range(2))
    eager, graph = case(*others), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = case(*tensors)
    for tensor, other in zip(tensors, others, strict=True):
        tensor.copy_(other)
    graph.replay()
    assert_close(result, eager)


def captured(step, device):
    """Capture ``step`` in a CUDA graph, and return a function that replays it for its results.

    Other devices have no graphs. There the step runs as if it were being captured, on each replay.
    """
    if device != "cuda":
        step()
        with as_if_capturing():
            step()
        return as_if_capturing()(step)
    # PyTorch asks for a warm-up on a side stream, so that no library starts up inside the capture.
    graph, side_stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side_stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side_stream):
        step()
    torch.cuda.current_stream().wait_stream(side_stream)
    with torch.cuda.graph(graph):
        results = step()

    def replay():
        graph.replay()
        return results

    return replay


# With no real graph to replay, one case for each op is enough.
CAPTURED = [c for c in STATIC if c in DIFFERENTIABLE and (ACCELERATOR == "cuda" or c.name == c.op)]


@for_each(CAPTURED)
def test_a_backward_pass_can_be_captured(case, accelerator):
    dtype = torch.float32 if accelerator == "mps" else torch.float64
    tensors, others = (case.make(Inputs(dtype=dtype, device=accelerator, seed=s)) for s in range(2))
    replay = captured(lambda: with_gradients(case, tensors), accelerator)
    for tensor, other in zip(tensors, others, strict=True):
        tensor.copy_(other)
    assert_close(replay(), with_gradients(case, others))


@pytest.mark.parametrize("name", WITH_AN_ORDER)
def test_segments_are_reused_before_during_and_after_a_capture(name, accelerator):
    x, on_host = torch.arange(5.0), Segments.from_ids([1, 0, 0, 1, 0])
    moved, segments = x.to(accelerator), on_host.to(accelerator)

    def with_gradient(x, segments):
        result, (gradient,) = with_gradients(lambda x: WITH_AN_ORDER[name](x, segments), [x])
        return result, gradient

    def assert_right(results):
        assert_close([result.cpu() for result in results], list(with_gradient(x, on_host)))

    replay = captured(lambda: with_gradient(moved, segments), accelerator)
    # Whatever the capture cached in the segments has no values yet, so this call must not use it.
    assert_right(with_gradient(moved, segments))
    for _ in range(2):
        x = x.roll(1)
        moved.copy_(x.to(accelerator))
        assert_right(replay())


@needs_cuda
def test_plain_ints_can_be_captured():
    x, graph = torch.ones(2, 4, 3, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = torchops.global_sum_pool(torchops.batch_slice(x, 1, 3), lengths=2)
    x.fill_(2)
    graph.replay()
    assert result.tolist() == [[4] * 3] * 2


@needs_cuda
def test_pinned_indices_may_change_after_the_call():
    x, indices = torch.arange(4, device="cuda"), torch.tensor([1, 2]).pin_memory()
    torch.cuda._sleep(10**8)  # so that a copy would still be waiting
    result = torchops.gathering(x, indices)
    indices.zero_()
    assert result.tolist() == [1, 2]


@needs_cuda
def test_segments_are_pinned_and_moved():
    segments = torchops.Segments.from_ids([1, 0, 1]).pin_memory()
    assert all(leaf.is_pinned() for leaf in torch.utils._pytree.tree_leaves(segments))
    assert segments.to("cuda").positions.tolist() == [0, 0, 1]


@needs_cuda
def test_masks_with_any_true_byte():
    x = torch.randn(3, 5, 4, device="cuda")
    bytes = torch.tensor([[0, 2, 255, 128, 0], [1, 0, 0, 7, 3], [0] * 5], dtype=torch.uint8)
    for name in ("avg", "max", "std", "first", "last", "logsumexp"):
        pool = getattr(torchops, f"global_{name}_pool")
        odd = with_gradients(pool, [x, bytes.view(torch.bool).cuda()])
        assert_close(odd, with_gradients(pool, [x, (bytes != 0).cuda()]))


COMPILED = [
    "batch_gathering",
    "global_avg_pool",
    "global_max_pool",
    "global_std_pool",
    "batch_slice",
    "global_avg_pool-segments",
    "global_sum_pool-gathered segments",
    "gathering_log_softmax",
    "linear_gathering_log_softmax",
]
# The CPU only keeps the test's own code working, so it takes one case and a cheap backend.
COMPILERS = [pytest.param(COMPILED[0], "cpu", {"backend": "aot_eager"}, id="cpu")] + [
    pytest.param(name, "cuda", {"mode": mode}, id=f"{name}-{mode}", marks=needs_cuda)
    for name in COMPILED
    for mode in ("default", "reduce-overhead")
]


@pytest.mark.filterwarnings("ignore::UserWarning:torch._inductor")  # It gives advice on speed.
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")  # Inductor captures one to start.
@pytest.mark.parametrize(("name", "device", "options"), COMPILERS)
def test_a_compiled_training_step_follows_its_inputs(name, device, options):
    """With "reduce-overhead", the steps warm up, record a CUDA graph, and replay it twice."""
    torch.compiler.reset()
    case = BY_NAME[name]
    call, op = case.call, case.function  # Before torch 2.11, Dynamo cannot call a NamedTuple.
    compiled = torch.compile(lambda *tensors: call(op, *tensors), fullgraph=True, **options)
    for seed in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        tensors = case.make(Inputs(device=device, seed=seed))
        # The next step overwrites these results, so they are compared at once.
        assert_close(
            with_gradients(lambda *tensors: edited_in_place(compiled(*tensors)), tensors),
            with_gradients(case, tensors),
        )


def collectives_on_one_rank(rank, device):
    """Check that calls which span ranks give the plain results, if there is only one rank."""
    from torch.distributed.tensor import init_device_mesh

    mesh = init_device_mesh(device, (1,))
    x = Inputs(device=device).data(2, 5, 4)
    mask = torch.tensor([[1, 1, 1, 0, 0], [1, 0, 1, 1, 1]], dtype=torch.bool, device=device)
    labels = torch.arange(10, device=device).view(2, 5) % 4

    def check(op, positions, input_dim, positions_dim):
        def sharded(x):
            distributed = ranks.spread(x, mesh, input_dim).requires_grad_()
            result = op(distributed, ranks.spread(positions, mesh, positions_dim)).full_tensor()
            return result, (torch.autograd.grad(loss(result), distributed)[0].full_tensor(),)

        assert_close(sharded(x), with_gradients(lambda x: op(x, positions), [x]))

    for pool in (torchops.global_avg_pool, torchops.global_max_pool, torchops.global_std_pool):
        check(pool, mask, 1, 1)
    check(torchops.gathering_log_softmax, labels, 2, None)

    def standardized(**options):
        return with_gradients(
            lambda x: torchops.masked_standardize(x, mask, dim=(0, 1), **options), [x]
        )

    assert_close(standardized(group=torch.distributed.group.WORLD), standardized())


@pytest.mark.parametrize(
    ("device", "backend"),
    [
        pytest.param("cpu", "gloo", marks=pytest.mark.thorough),
        pytest.param("cuda", "nccl", marks=needs_cuda),
    ],
)
def test_collectives_on_one_rank(device, backend, tmp_path):
    if not torch.distributed.is_backend_available(backend):
        pytest.skip(f"this PyTorch was built without {backend}")
    ranks.on_ranks(1, tmp_path, collectives_on_one_rank, device, seconds=120, backend=backend)


BAD_VALUE = """
import sys, torch
from tests.helpers import spoiled
from tests.table import BY_NAME, Inputs

case = BY_NAME[sys.argv[1]]
case(*spoiled(case.make(Inputs(device="cuda")), -1))
torch.cuda.synchronize()
"""


@needs_cuda
@for_each(list({case.op: case for case in CHECKING}.values()))
def test_cuda_fails_on_a_bad_value(case):
    # A failed assertion ruins the process's CUDA context.
    done = run_python("-c", BAD_VALUE, case.name, check=False)
    assert done.returncode != 0
    assert "device-side assert" in done.stderr


def test_a_cuda_graph_refuses_a_copy_from_the_host(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(ValueError, match=r"indices is on the host.*before the capture"):
        arguments.to_device("gathering", "indices", torch.tensor([0, 1]), torch.device("cuda"))
