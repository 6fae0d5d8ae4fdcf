"""Which kernel a call runs, and the cache of plans."""

import functools
import math
import re
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import torchops
from tests.helpers import (
    SIMULATED,
    TARGETS,
    compiled_twice,
    for_each,
    on_route,
    on_target,
    producers,
    profiled,
    spoiled,
    with_gradients,
)
from tests.table import CASES, CHECKING, Inputs
from torchops._core import dtype_rules, kernels, plan_cache
from torchops._pools import pooling
from torchops._reduce.job import MOMENTS


@pytest.fixture
def ran():
    with producers() as seen:
        yield seen


def test_the_table_of_cases_reaches_every_eager_kernel(ran):
    """So each meets the oracle, in the tests that take a ``target``."""
    for device, route in TARGETS:
        with on_target(device, route):
            for case in CASES:
                integers = [torch.int64] if "i" in case.kinds and "gathered" in case.name else []
                for dtype in (torch.float32, torch.bfloat16, *integers):
                    tensors = case.make(Inputs(dtype=dtype, device=device))
                    case(*tensors), with_gradients(case, tensors)
    every = {
        (t.name, k.name) for t in kernels.TABLES for k in t.kernels if "traced" not in k.routes
    }
    assert not every - ran


@functools.cache
def data(*shape, dtype=torch.float32, grad=False):
    return torch.ones(shape, dtype=dtype, requires_grad=grad)


def masked(name, *shape, dim=1, **options):
    mask = torch.ones(shape[0], shape[dim], dtype=torch.bool)
    return lambda: getattr(torchops, name)(data(*shape, **options), mask, dim=dim)


def segmented(name, *shape, **options):
    ids = torch.arange(shape[0]) % 50
    return lambda: getattr(torchops, name)(data(*shape, **options), segments=ids)


def gathered(shape, *index, dim=1, **options):
    index = torch.zeros(index, dtype=torch.int64)
    return lambda: torchops.batch_gathering(data(*shape, **options), index, dim, 1)


HALF = {"dtype": torch.bfloat16}
TYPICAL = [
    (masked("global_avg_pool", 4, 20, 96), "pool", "small_mean"),
    (masked("global_max_pool", 4, 20, 96), "pool", "small_extreme"),
    (masked("global_last_pool", 16, 256, 256), "pool", "small_end"),
    (masked("global_avg_pool", 16, 256, 256), "reduce", "embedding_bag"),
    (masked("global_avg_pool", 16, 256, 256, **HALF), "reduce", "embedding_bag"),
    (masked("global_avg_pool", 16, 256, 256, dim=2), "reduce", "bmm"),
    (
        lambda: torchops.nn.MaskedBatchNorm(64)(data(16, 64, 256), lengths=[99] * 16),
        "reduce",
        "bmm",
    ),
    (masked("global_avg_pool", 16, 256, 256, dim=2, **HALF), "reduce", "blocks"),
    (masked("global_avg_pool", 256, 2000, 1), "reduce", "blocks"),
    (masked("global_max_pool", 16, 256, 256), "reduce", "sparse_mm"),
    (masked("global_max_pool", 16, 256, 256, dim=2), "reduce", "blocks"),
    (masked("global_max_pool", 16, 256, 256, grad=True), "reduce", "blocks"),
    (masked("global_std_pool", 16, 256, 256), "reduce", "blocks"),
    (masked("masked_softmax", 16, 256, 256, dim=2), "softmax", "fused_softmax"),
    (masked("masked_softmax", 4, 20, 96, dim=2), "softmax", "fused_softmax"),
    (segmented("global_avg_pool", 4096, 64), "reduce", "embedding_bag"),
    (segmented("global_var_pool", 4096, 64), "reduce", "listed_blocks"),
    (lambda: torchops.global_sum_pool(data(9, 4), indices=[[1, 2]]), "gathered", "embedding_bag"),
    (lambda: torchops.gathering_log_softmax(data(4, 20), [0] * 4), "labels", "label_blocks"),
    (lambda: torchops.masked_topk(data(256, 500), k=4), "topk", "one_topk"),
    (masked("masked_cumsum", 16, 256), "running sum", "cumsum"),
    (lambda: torchops.masked_cumsum(data(16, 256), discount=data(16, 256)), "running sum", "pairs"),
    (masked("masked_cumprod", 16, 256, grad=True), "running product", "cumprod"),
    (segmented("masked_cumprod", 4096), "running product", "pairs"),
    (masked("masked_softmax", 16, 256, 256, dim=2), "fill", "bitwise"),
    (
        lambda: torchops.batch_scattering_(torch.ones(9, 256), [1], data(1, 256), 0, 0),
        "overwrite in place",
        "index_copy",
    ),
    (segmented("global_max_pool", 4096, 64), "reduce", "sparse_mm"),
    (segmented("global_max_pool", 4096, 64, grad=True), "reduce", "sparse_mm"),
    (gathered((4, 20, 96), 4, 5), "gather", "portable"),
    (gathered((16, 256, 256), 16, 64), "gather", "index_select"),
    (gathered((16, 256, 16), 16, 4096, grad=True), "gather", "embedding_bag"),
    (gathered((256, 2000, 1), 256, 500), "gather", "lines"),
    (lambda: torchops.batch_slice(data(16, 256, 256), 0, 64), "read windows", "index_select"),
    (lambda: torchops.batch_slice(data(16, 256, 256), 0, 200), "read windows", "pieces"),
    (
        lambda: torchops.batch_slice_update(data(4, 20, 96), 0, data(4, 1, 96)),
        "write windows",
        "index_put",
    ),
    (lambda: torchops.stack_padded([data(3, 4), data(5, 4)]), "stack", "pad_sequence"),
    (lambda: torchops.stack_padded([data(3, 4, grad=True), data(5, 4)]), "stack", "cat"),
]


@pytest.mark.parametrize(
    ("call", "table", "kernel"), TYPICAL, ids=[f"{t}-{k}" for _, t, k in TYPICAL]
)
def test_a_typical_call_reaches_its_fast_path(ran, call, table, kernel):
    call()
    assert (table, kernel) in ran


@pytest.mark.parametrize(
    ("name", "operator"), [("avg", "mean"), ("sum", "sum"), ("max", "amax"), ("min", "amin")]
)
@pytest.mark.parametrize("dim", [None, -1, (0, 1)])
def test_an_unmasked_pool_is_pytorch_s_own_operator(name, operator, dim):
    def operators(function):
        with profiled() as events:
            function()
        return [event.name() for event in events]

    x = data(4, 20, 96)
    ours = operators(lambda: getattr(torchops, f"global_{name}_pool")(x, dim=dim))
    assert ours == operators(lambda: getattr(torch, operator)(x, dim or 1))


@pytest.mark.parametrize(
    ("options", "operator"),
    [
        ({"mask": torch.ones(256, 1, dtype=torch.bool), "dim": 0}, None),
        ({"segments": torchops.Segments.from_lengths([200, 56])}, "segment_reduce"),
        ({"indices": torch.arange(256).view(8, 32)}, "gathered_reduce"),
    ],
    ids=["mask", "segments", "indices"],
)
def test_which_operator_a_compiled_average_calls(options, operator):
    graphs = []
    torch.compiler.reset()
    compiled = compiled_twice(
        lambda x: torchops.global_avg_pool(x, **options),
        backend=lambda graph, _: graphs.append(graph) or graph,
    )
    x = data(256, 64)
    torch.testing.assert_close(compiled(x), torchops.global_avg_pool(x, **options))
    assert re.findall(r"torchops\.(\w+)", graphs[0].code) == [operator] * bool(operator)


def test_forcing_a_kernel_that_does_not_exist_fails():
    with pytest.raises(ValueError, match="embeding_bag"), kernels.forced("embeding_bag"):
        pass


def test_a_cached_plan_skips_no_check():
    x = torch.ones(2, 3, 4)
    for good, bad, error in [
        ({"dim": 1}, {"dim": True}, TypeError),
        ({"dim": (1,)}, {"dim": (1.0,)}, TypeError),
        ({"lengths": [1, 2]}, {"lengths": [1, 9]}, ValueError),
        ({"mask": torch.ones(2, 3)}, {"mask": torch.full((2, 3), 0.5)}, ValueError),
    ]:
        torchops.global_avg_pool(x, **good)
        with pytest.raises(error):
            torchops.global_avg_pool(x, **bad)


def test_the_cache_is_bounded_and_shared_by_threads():
    def run(size):
        return torchops.global_sum_pool(torch.ones(1, size), dim=1).item()

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(run, range(1, 5000))) == list(range(1, 5000))
    assert len(plan_cache.CACHE) < 4999


def test_nothing_is_cached_under_a_transform():
    with on_route("default"):
        torch.vmap(torchops.global_avg_pool)(torch.ones(2, 2, 3, 4))
        assert not plan_cache.CACHE


@for_each(CASES)
def test_a_warm_call_plans_nothing_and_the_cache_keeps_no_tensor(case, monkeypatch):
    for device in ("cpu", "meta")[: 1 + case.static]:
        tensors = [t.to(device) for t in case.make(Inputs())]
        with_gradients(case, tensors)
        alive, before = [weakref.ref(t) for t in tensors], dict(plan_cache.CACHE)
        with monkeypatch.context() as patch:
            if case.op.startswith(("global_", "batch_")):
                patch.setattr(kernels.Table, "choose", lambda table, plan: plan.chosen[table.name])
            with_gradients(case, tensors)
        assert before == plan_cache.CACHE or len(plan_cache.CACHE) < len(
            before
        )  # unless it was full
        del tensors
        assert not any(each() is not None for each in alive)


def test_equal_options_of_another_kind_are_planned_again():
    x = torch.ones(1, 2, 1)
    for zero in (0.0, -0.0):
        found = torchops.global_max_pool(x, lengths=torch.tensor([0]), empty=zero).item()
        assert math.copysign(1, found) == math.copysign(1, zero)
    dim = torch.tensor(1)
    assert torchops.global_sum_pool(x, dim=dim).shape == (1, 1)
    assert torchops.global_sum_pool(x, dim=dim.zero_()).shape == (2, 1)


def test_an_unknown_reduction_and_a_method_that_groups_lack_both_raise():
    def pool(statistic):
        options = {"dim": None, "lengths": None, "segments": None, "keepdim": False, "empty": 0}
        options |= {"indices": torch.tensor([[0, 1]]), "shortcut_name": "new"}
        return pooling.pool(
            "new", statistic, dtype_rules.for_sum, torch.ones(4, 2), None, **options
        )

    with pytest.raises(ValueError, match="no reduction named 'max'"):
        pool(lambda groups, x: groups.reduce(x, "max"))
    with pytest.raises(NotImplementedError):
        pool(lambda groups, x: groups.sum_terms(x, x[:1], MOMENTS))


@for_each(CHECKING)
@pytest.mark.parametrize("value", [-1, 99])
def test_a_bad_value_fails_where_nothing_is_read(case, value):
    with on_target(SIMULATED):
        tensors = spoiled(case.make(Inputs(device=SIMULATED)), value)
        before = tensors[0].clone()
        with pytest.raises((RuntimeError, IndexError)):
            case.call(case.function, *tensors)
        assert torch.equal(tensors[0], before)
