"""Which route runs and what it allocates. Time is the benchmarks' business."""

import pytest
import torch

import torchops
from tests.helpers import Allocations, on_route
from tests.table import Inputs

SHAPE = (16, 1024, 256)
BYTES = 4 * 16 * 1024 * 256
POOLS = ["avg", "sum", "max", "min", "var", "std", "first", "last"]


@pytest.fixture(scope="module")
def x():
    return Inputs(*SHAPE, dtype=torch.float32).data()


@pytest.mark.parametrize(
    ("call", "operator"),
    [
        (lambda x: torchops.global_avg_pool(x, lengths=2), "_sparse_mm_reduce_impl"),
        (lambda x: torchops.global_max_pool(x, lengths=2), "_sparse_mm_reduce_impl"),
        (lambda x: torchops.global_avg_pool(x, dim=2, lengths=2), "bmm"),
        (lambda x: torchops.batch_gathering(x, [[0] * x.shape[1]]), "index_select"),
        (lambda x: torchops.batch_slice(x, 0, x.shape[1]), "index_select"),
    ],
)
def test_the_tuned_route_is_taken_where_it_wins(x, call, operator):
    def runs(tensor, route="default"):
        with on_route(route), Allocations() as made:
            call(tensor)
        return operator in made.operators

    assert runs(x)
    assert not runs(x, "portable")


def test_the_portable_route_is_taken_where_tuning_would_lose(x):
    with Allocations() as made:
        torchops.batch_gathering(x[:2], [[0]])
        torchops.batch_gathering(x, [list(range(256))], dim=2)
    assert "gather" in made.operators and "index_select" not in made.operators


@pytest.mark.parametrize("name", POOLS)
@pytest.mark.parametrize("form", ["last", "first", "half", "one row", "no mask", "grad"])
def test_forward_pooling_allocates_nothing_of_the_input_s_size(x, name, form):
    x = {
        "first": lambda: x.mT.contiguous().mT,
        "half": x.half,
        "one row": lambda: x.view(1, -1, 16),
        "grad": lambda: x.detach().requires_grad_(),
    }.get(form, lambda: x)()
    mask = None if form == "no mask" else Inputs().index(0, 2, *x.shape[:2]).bool()
    weights = {"weights": torch.rand(x.shape[:2])} if name in ("avg", "sum", "var", "std") else {}
    for options in ({}, weights):
        with Allocations() as made:
            getattr(torchops, f"global_{name}_pool")(x, mask, **options)
        assert max(made.sizes) <= BYTES / 4


@pytest.mark.parametrize("name", ["avg", "sum", "max", "last"])
def test_backward_pooling_allocates_one_gradient(x, name):
    x = x.detach().requires_grad_()
    total = getattr(torchops, f"global_{name}_pool")(x, lengths=torch.arange(16) + 1).sum()
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        total.backward()
    assert sum(event.self_cpu_memory_usage >= BYTES / 2 for event in profile.events()) == 1


SMALL_READS = {
    "gather": lambda x: torchops.batch_gathering(x, [[1]]),
    "fill": lambda x: torchops.batch_gathering(x, [[-1]], out_of_range="fill"),
    "nd": lambda x: torchops.batch_gathering_nd(x, [[[1, 2]]]),
    "where": lambda x: torchops.gathering_where(x, torch.eye(*x.shape[:2], dtype=torch.bool)),
    "last": lambda x: torchops.global_last_pool(x, lengths=3),
    "crop": lambda x: torchops.batch_slice(x, [[1, 2]], (2, 2), (1, 2)),
    "element": lambda x: torchops.copy_slice_to_element(x, 1),
    "cache write": lambda x: torchops.batch_slice_update_(x, 5, x[:, :1]),
    "ring write": lambda x: torchops.batch_slice_update_(x, 5, x[:, :1], out_of_range="wrap"),
    "dropped write": lambda x: torchops.batch_slice_update_(x, 5, x[:, :1], out_of_range="drop"),
}


@pytest.mark.parametrize("name", SMALL_READS)
@pytest.mark.parametrize("route", ["portable", "listed"])
def test_a_small_access_does_not_copy_a_strided_tensor(x, name, route):
    x = x.clone()
    for view in (x.transpose(1, 2), x.transpose(0, 1), x[:, 1:, ::2]):
        with on_route(route), Allocations() as made:
            SMALL_READS[name](view)
        assert max(made.sizes) <= BYTES / 16


@pytest.mark.parametrize("route", ["portable", "listed"])
def test_a_broadcast_source_has_a_gradient_of_its_own_size(route):
    source = torch.ones(1, 64, 4, requires_grad=True)
    with on_route(route):
        total = torchops.batch_gathering(source, torch.zeros(32, 2, dtype=torch.int64)).sum()
    with Allocations() as made:
        total.backward()
    assert max(made.sizes) == 256 * 4


@pytest.mark.parametrize("route", ["portable", "listed"])
@pytest.mark.parametrize("dim", [0, 1])
def test_stacking_and_unstacking_are_linear_with_backward(route, dim):
    def allocated(count):
        shapes = [(1 + n % 8, 8)[:: 1 - 2 * dim] for n in range(count)]
        elements = [torch.ones(shape, requires_grad=True) for shape in shapes]
        with on_route(route), Allocations() as made:
            parts = torchops.unstack_padded(*torchops.stack_padded(elements, dim), dim)
            sum(part.sum() for part in parts).backward()
        return sum(made.sizes)

    assert allocated(64) <= 4.1 * allocated(16)


@pytest.mark.slow
@pytest.mark.parametrize("route", ["portable", "default"])
def test_more_than_two_to_the_31_elements(route):
    x = torch.zeros(3, 2**20, 2**10, dtype=torch.int8)
    x[2, -1], x[2, -2] = 7, 5
    mask = torch.ones(3, 2**20, dtype=torch.bool)
    mask[2, -1] = False
    with on_route(route):
        assert torchops.batch_gathering(x, [[2**20 - 1] * 64])[:, -1, -1].tolist() == [0, 0, 7]
        assert torchops.batch_slice(x, 2**20 - 64, 64)[:, -1, -1].tolist() == [0, 0, 7]
        assert torchops.gathering(x.view(-1), x.numel() - 1) == 7
        assert torchops.global_max_pool(x, mask)[:, -1].tolist() == [0, 0, 5]
        assert torchops.global_last_pool(x, mask)[:, -1].tolist() == [0, 0, 5]
    assert torchops.global_sum_pool(x, mask)[:, -1].tolist() == [0, 0, 5]


def test_a_window_of_a_lazily_conjugated_tensor():
    x = Inputs(4, 64, 8, dtype=torch.complex64).data()
    with Allocations() as made:
        result = torchops.batch_slice(x.conj(), 1, 32)
    assert torch.equal(result, x[:, 1:33].conj())
    assert max(made.sizes) <= x.nbytes
