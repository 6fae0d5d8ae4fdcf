"""What calls allocate. Time is the benchmarks' business."""

import math
from functools import partial

import pytest
import torch

import torchops
from tests.helpers import allocations, listed, on_route, peak
from tests.table import Inputs
from torchops import Segments

SHAPE = (16, 1024, 256)
BYTES = 4 * 16 * 1024 * 256
POOLS = ["avg", "sum", "max", "min", "var", "std", "first", "last", "logsumexp"]


@pytest.fixture(scope="module")
def x():
    return Inputs(*SHAPE, dtype=torch.float32).data()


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
        pool = getattr(torchops, f"global_{name}_pool")
        assert max(allocations(partial(pool, x, mask, **options))) <= BYTES / 4


@pytest.mark.parametrize("name", POOLS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_backward_pooling_allocates_one_gradient(x, name, dtype):
    x = x.detach().to(dtype).requires_grad_()
    total = getattr(torchops, f"global_{name}_pool")(x, lengths=torch.arange(16) + 1).sum()
    assert [size for size in allocations(total.backward) if size >= x.nbytes / 2] == [x.nbytes]


@pytest.mark.parametrize("name", POOLS)
def test_forward_pooling_of_segments_allocates_nothing_of_the_input_s_size(x, name):
    segments = torchops.Segments.from_ids(Inputs().index(-1, 40, 16 * 1024))
    for packed in (x.view(-1, 256), x.view(-1, 256).bfloat16()):
        pool = partial(getattr(torchops, f"global_{name}_pool"), packed, segments=segments)
        assert max(allocations(pool)) <= BYTES / 4


def test_a_wider_result_makes_no_wider_input(x):
    x, ints = x.bfloat16(), x.to(torch.int8)
    for name in ("sum", "avg", "std"):
        for each in (x, ints):
            pool = partial(getattr(torchops, f"global_{name}_pool"), each, dtype=torch.float32)
            assert max(allocations(pool)) <= BYTES / 4


@pytest.mark.parametrize("route", ["portable", "default"])
@pytest.mark.parametrize("op", [*[f"global_{name}_pool" for name in POOLS], "masked_softmax"])
def test_memory_goes_with_positions_plus_segments(route, op):
    def allocated(size, huge):
        ids = torch.full((size,), size // 2) if huge else Inputs().index(0, size // 4, size)
        x = torch.ones(size, 16, requires_grad=True)

        def run():
            segments = torchops.Segments.from_ids(ids, size)
            getattr(torchops, op)(x, segments=segments).sum().backward()

        with on_route(route):
            return sum(allocations(run))

    for huge in (False, True):
        assert allocated(30_000, huge) <= 11 * allocated(3_000, huge)
    assert allocated(30_000, True) <= 3 * allocated(30_000, False)


SMALL_READS = {
    "gather": lambda x: torchops.batch_gathering(x, [[1]]),
    "fill": lambda x: torchops.batch_gathering(x, [[-1]], out_of_range="fill"),
    "nd": lambda x: torchops.batch_gathering_nd(x, [[[1, 2]]]),
    "where": lambda x: torchops.gathering_where(x, torch.eye(*x.shape[:2], dtype=torch.bool)),
    "last": lambda x: torchops.global_last_pool(x, lengths=3),
    "crop": lambda x: torchops.batch_slice(x, [[1, 2]], (2, 2), (1, 2)),
    "element": lambda x: torchops.copy_slice_to_element(x, 1),
    "paged write": lambda x: torchops.batch_scattering_(x, [[5]], x[:, :1]),
    "paged sum": lambda x: torchops.batch_scattering_(
        x, [[5, -1]], x[:, :2], reduce="sum", out_of_range="drop"
    ),
    "ragged write": lambda x: torchops.batch_slice_update_(x, 5, x[:, :2], lengths=1),
    "cache write": lambda x: torchops.batch_slice_update_(x, 5, x[:, :1]),
    "ring write": lambda x: torchops.batch_slice_update_(x, 5, x[:, :1], out_of_range="wrap"),
    "dropped write": lambda x: torchops.batch_slice_update_(x, 5, x[:, :1], out_of_range="drop"),
}


@pytest.mark.parametrize("name", SMALL_READS)
@pytest.mark.parametrize("route", ["portable", "listed", "default"])
def test_a_small_access_does_not_copy_a_strided_tensor(x, name, route):
    x = x.clone().view(128, 128, 256)
    for view in (x.transpose(1, 2), x.transpose(0, 1), x[:, 1:, ::2]):
        with on_route(route):
            assert max(allocations(partial(SMALL_READS[name], view))) <= BYTES / 16


@pytest.mark.parametrize("route", ["portable", "listed"])
def test_a_broadcast_source_has_a_gradient_of_its_own_size(route):
    source = torch.ones(1, 64, 4, requires_grad=True)
    with on_route(route):
        total = torchops.batch_gathering(source, torch.zeros(32, 2, dtype=torch.int64)).sum()
    assert max(allocations(total.backward)) <= 2 * 256 * 4


@pytest.mark.parametrize("route", ["portable", "default"])
@pytest.mark.parametrize("dim", [0, 1])
def test_stacking_and_unstacking_are_linear_with_backward(route, dim):
    def allocated(count):
        shapes = [(1 + n % 8, 8)[:: 1 - 2 * dim] for n in range(count)]
        elements = [torch.ones(shape, requires_grad=True) for shape in shapes]

        def both_ways():
            parts = torchops.unstack_padded(*torchops.stack_padded(elements, dim), dim)
            sum(part.sum() for part in parts).backward()

        with on_route(route):
            return sum(allocations(both_ways))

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


@pytest.mark.parametrize("name", ["gather", "fill", "nd", "where", "last", "crop", "element"])
def test_a_small_read_does_not_copy_a_lazily_conjugated_tensor(name):
    x = Inputs(32, 64, 32, dtype=torch.complex64).data()
    assert max(allocations(partial(SMALL_READS[name], x.conj()))) <= x.nbytes / 16
    assert torch.equal(SMALL_READS[name](x.conj()), SMALL_READS[name](x.conj_physical()))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("options", [{}, {"return_entropy": True, "temperature": 0.7}], ids=str)
@pytest.mark.parametrize("masked", [False, True])
def test_label_log_probabilities_allocate_little_but_the_gradient(dtype, options, masked):
    inputs = Inputs(dtype=dtype)
    logits = inputs.data(4, 65, 8000)[:, :-1].requires_grad_()
    given = logits, inputs.index(0, 8000, 4, 64), inputs.mask(4, 64) if masked else None

    def forward():
        return sum(t.sum() for t in listed(torchops.gathering_log_softmax(*given, **options)))

    assert peak(forward) < 0.15 * logits.nbytes
    assert peak(lambda: torch.autograd.grad(forward(), logits)) < 1.2 * logits.nbytes


@pytest.mark.parametrize("route", ["portable", "default"])
@pytest.mark.parametrize(
    ("op", "options"),
    [
        ("masked_standardize", {}),
        ("masked_cumsum", {"discount": 0.9}),
        ("masked_shift", {"by": 2}),
        ("masked_topk", {"k": 2}),
        ("masked_entropy", {}),
        ("global_prod_pool", {}),
    ],
)
def test_one_huge_segment_among_tiny_ones_costs_no_more_than_its_positions(route, op, options):
    def allocated(size):
        ids = torch.arange(size).clamp_min(size // 2)[Inputs().index(0, size, size)]
        x = torch.ones(size, 2, requires_grad=True)

        def run():
            result = getattr(torchops, op)(x, segments=ids, **options)
            listed(result)[0].sum().backward()

        with on_route(route):
            return sum(allocations(run))

    logarithm = math.log(200_000) / math.log(20_000) if op == "masked_cumsum" else 1
    assert allocated(200_000) <= 11 * logarithm * allocated(20_000)


@pytest.mark.parametrize("name", ["sum", "avg", "max", "min"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32], ids=str)
@pytest.mark.parametrize("form", ["edges", "weights", "bags", "spans", "nan"])
def test_a_gathered_pool_never_builds_the_gathered_tensor(name, dtype, form):
    inputs, count = Inputs(dtype=dtype), 100_000
    table = inputs.data(500, 256).requires_grad_(dtype.is_floating_point)
    options = {"indices": inputs.index(0, 500, count), "segments": inputs.index(-1, 400, count)}
    if form == "bags":
        options = {"indices": inputs.index(0, 500, 400, 250), "mask": inputs.mask(400, 250)}
    if form == "spans":
        starts = inputs.index(0, 250, 400)
        options = {"segments": torchops.Segments.from_spans(starts, starts + 250, 500)}
    if form == "nan" and dtype.is_floating_point:
        table.data[3] = torch.nan
    if name in ("sum", "avg"):
        options |= {} if dtype.is_floating_point else {"dtype": torch.float32}
        options |= {"weights": inputs.weights(count).requires_grad_()} if form == "weights" else {}

    def run():
        result = getattr(torchops, f"global_{name}_pool")(table, **options)
        if result.requires_grad:
            result.sum().backward()

    assert peak(run) < count * table[0].nbytes / 4


def test_top_k_holds_little_more_than_two_inputs():
    x = torch.randn(256, 4096)
    mask = torch.rand_like(x) < 0.6
    assert peak(lambda: torchops.masked_topk(x, mask, k=16)) < 2.1 * x.nbytes


def test_a_narrow_padded_batch_does_not_copy_the_input():
    x, mask = torch.ones(8, 4096, 64), torch.zeros(8, 4096, dtype=torch.bool)
    spans, runs = Segments.from_spans([0, 9], [4, 11], 8 * 4096), Segments.from_lengths([4096] * 8)
    for call in (
        lambda: torchops.pad_packed(x.flatten(0, 1), runs, size=4, truncate=True),
        lambda: torchops.pad_packed(x.flatten(0, 1), spans),
        lambda: torchops.repad(x, mask, size=4),
    ):
        assert peak(call) < x.nbytes / 8


@pytest.mark.parametrize("name", ["sum", "avg", "max"])
def test_backward_into_a_large_table_allocates_one_gradient(name):
    table, inputs = torch.ones(200_000, 16, requires_grad=True), Inputs(dtype=torch.float32)
    weights = {} if name == "max" else {"weights": inputs.weights(10, 10, 16)}
    pool = getattr(torchops, f"global_{name}_pool")
    total = pool(table, indices=inputs.index(0, 200_000, 10, 10), **weights).sum()
    assert peak(total.backward) < 1.1 * table.nbytes
