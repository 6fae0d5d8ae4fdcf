"""Gathered pools where ``embedding_bag`` is wrong, and the round trips of packing."""

import math

import pytest
import torch
from torch.testing import assert_close

import torchops
from tests import oracle
from tests.helpers import ACCELERATOR, assert_matches, on_target, peak, to_numpy, with_gradients
from tests.table import Inputs
from torchops import Segments
from torchops._groups import table_reads

POOLS = ["avg", "sum", "prod", "max", "min", "var", "std", "first", "last", "logsumexp"]


@pytest.mark.parametrize("name", POOLS)
@pytest.mark.parametrize("form", ["mask", "lengths", "segments", "spans", "channels"])
def test_it_is_the_pool_of_the_gathered_tensor_at_real_sizes(name, form, device):
    inputs, pool = Inputs(device=device), getattr(torchops, f"global_{name}_pool")
    table, indices = 1 + inputs.data(300, 2, 40).round() / 16, inputs.index(0, 300, 20, 200)
    starts = inputs.index(0, 50, 20, 7)
    options = {
        "mask": {"mask": inputs.mask(20, 200), "dim": 1},
        "lengths": {"lengths": inputs.index(0, 21, 200), "dim": 0},
        "segments": {"segments": inputs.index(-1, 9, 20, 200), "mask": inputs.mask(20, 200)},
        "spans": {"segments": Segments.from_spans(starts, starts * 4, 200)},
        "channels": {"mask": inputs.mask(20, 200, 2), "dim": (1, 2)},
    }[form]
    data = [table, inputs.weights(20, 200, 2)][: 1 + (name in ("avg", "sum", "var"))]

    def run(x, *weights, **more):
        return pool(x, **options, **more, **({"weights": weights[0]} if weights else {}))

    assert_close(
        with_gradients(lambda *ts: run(*ts, indices=indices), data),
        with_gradients(lambda x, *weights: run(x[indices], *weights), data),
    )


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128, torch.int64], ids=str)
@pytest.mark.parametrize("dim", [0, 1, (1, 2), (0, 2), (0, 1, 2)], ids=str)
def test_sums_over_any_dims_of_the_indices_on_a_device(dim, dtype, monkeypatch):
    monkeypatch.setattr(table_reads, "PIECE_NUMEL", 16)
    inputs = Inputs(dtype=dtype)
    table, ids = inputs.data(9, 2, 3), inputs.index(0, 9, 4, 5, 7)
    mask = inputs.index(0, 3, 4, 5, 7) > 0
    selections = [{}, {"mask": mask}, {"mask": mask[:1]}]
    if isinstance(dim, int):
        selections.append({"segments": inputs.index(-1, 3, ids.shape[dim]), "mask": mask})
    calls = [("global_sum_pool", selection) for selection in selections]
    if dtype != torch.int64:
        calls += [("global_avg_pool", selection) for selection in selections]
        calls.append(("global_avg_pool", {"mask": mask, "weights": Inputs().weights(4, 5, 7)}))
    for op, options in calls:
        arrays = {name: to_numpy(value) for name, value in options.items()}
        expected = getattr(oracle, op)(to_numpy(table[ids]), dim=dim, **arrays)
        with on_target(ACCELERATOR, "at scale") as device:
            moved = {name: value.to(device) for name, value in options.items()}
            result = getattr(torchops, op)(table.to(device), indices=ids, dim=dim, **moved)
            assert_matches(result, expected)


@pytest.mark.parametrize("name", POOLS)
def test_an_index_that_is_not_kept_is_neither_read_nor_checked(name, target):
    table = torch.tensor([[math.nan], [2.0], [4.0]], requires_grad=True)
    module = next(m for m in torchops.nn.__all__ if m.lower() == f"global{name}pool")
    pool = getattr(torchops.nn, module)()
    result = pool(table, [[1, 0, 0, 1], [0] * 4], indices=[[1, 0, 99, 2], [-1] * 4])
    assert_close(result[0], pool(table[None, 1:])[0])
    assert torch.autograd.grad(result.sum(), table)[0][0] == 0


def test_a_nan_wins_a_gathered_maximum(target):
    table = torch.tensor([[1.0], [math.nan], [5.0]])
    assert torchops.global_max_pool(table, indices=[[0, 1, 2, 1]]).isnan().all()
    assert torchops.global_max_pool(table, indices=[[0, 1, 2, 1]], return_indices=True)[1] == 1


def test_long_gathered_sums_and_their_gradients_stay_accurate():
    table, zeros = torch.full((1, 2), 0.1, requires_grad=True), torch.zeros(1, 2_000_000).long()
    total = torchops.global_sum_pool(table, indices=zeros)
    total.backward(table.detach())
    assert_close([total, table.grad], [torch.full((1, 2), 200_000.0)] * 2, rtol=1e-5, atol=0)


def test_a_half_precision_table_s_gradient_adds_up_in_float32(target):
    table = torch.ones(1, 3, dtype=torch.bfloat16, requires_grad=True)
    for pool in (torchops.global_avg_pool, torchops.global_max_pool):
        result = pool(table, indices=torch.zeros(1000, 3).long())
        assert torch.autograd.grad(result.sum(), table)[0].tolist() == [[1000] * 3]


@pytest.mark.parametrize("side", ["left", "right"])
def test_unordered_ids_go_there_and_back(target, side):
    values, ids = torch.tensor([1, 2, 3, 4, 5]), [1, 0, 1, -1, 1]
    padded = torchops.pad_packed(values, ids, side=side)
    assert torchops.pack_padded(*padded, segments=ids)[0].tolist() == [1, 2, 3, 0, 5]
    cut = torchops.pad_packed(values, ids, size=2, side=side, truncate=True)
    assert cut[0][1].tolist() == [1, 3]
    assert torchops.pack_padded(*cut, segments=ids)[0].tolist() == [1, 2, 3, 0, 0]
    nothing = torchops.pad_packed(values, ids, size=0, truncate=True)
    assert not torchops.pack_padded(*nothing, segments=ids)[0].any()


@pytest.mark.real_devices
def test_a_jagged_tensor_is_padded(device):
    x, offsets = Inputs(device=device).data(7, 3), torch.tensor([0, 2, 2, 7], device=device)

    def jagged(x, *lengths):
        return torch.nested.nested_tensor_from_jagged(x, offsets, *lengths)

    expected = with_gradients(lambda x: torchops.pad_packed(x, Segments.from_offsets(offsets)), [x])
    assert_close(with_gradients(lambda x: torchops.pad_packed(jagged(x)), [x]), expected)
    assert_close(torchops.pad_packed(jagged(x).transpose(1, 2))[0], expected[0][0].mT)
    holes = jagged(x, torch.tensor([1, 0, 3], device=device))
    assert_close(torchops.pad_packed(holes, size=2, truncate=True)[0][2], x[2:4])


def test_windows_within_lengths_never_read_padding(target):
    x = torch.tensor([[1, 2, math.nan, math.nan], [3, 4, 5, math.nan]])
    for policy, expected in {
        "wrap": [[2, 1, 2, 1], [4, 5, 3, 4]],
        "reflect": [[2, 1, 2, 1], [4, 5, 4, 3]],
        "clamp": [[2, 2, 2, 2], [4, 5, 5, 5]],
        "fill": [[2, 0, 0, 0], [4, 5, 0, 0]],
    }.items():
        assert (
            torchops.batch_slice(x, 1, 4, lengths=[2, 3], out_of_range=policy).tolist() == expected
        )


def rows_by_loop(table, indices, batch_dims):
    """Read each batch entry's own table, one entry at a time."""
    if batch_dims == 0:
        return table[indices]
    count = max(len(table), len(indices))
    pairs = [(table[n % len(table)], indices[n % len(indices)]) for n in range(count)]
    return torch.stack([rows_by_loop(*pair, batch_dims - 1) for pair in pairs])


@pytest.mark.parametrize("name", [*POOLS, "quantile"])
@pytest.mark.parametrize(
    ("table_batch", "index_batch"),
    [((3,), (3,)), ((1,), (3,)), ((3,), (1,)), ((3, 2), (3, 2)), ((3, 1), (1, 2))],
    ids=str,
)
def test_each_row_may_have_a_table_of_its_own(name, table_batch, index_batch, device):
    inputs, pool = Inputs(device=device), getattr(torchops, f"global_{name}_pool")
    count, batch = len(table_batch), tuple(map(max, table_batch, index_batch))
    table = 1 + inputs.data(*table_batch, 50, 32).round() / 16
    spans = Segments.from_spans([0, 1], [2, 3], 3)
    for points, reorder in ((20, False), (2, True)):  # few reads of a strided table copy nothing
        indices = inputs.index(0, 50, *index_batch, points, 9)
        for options in (
            {"mask": inputs.mask(*batch, points, 9), "dim": count + 1},
            {"segments": inputs.index(-1, 4, *batch, points), "dim": count},
            {"dim": (0, count + 1)},
            {"segments": spans, "dim": 0},
        ):

            def ours(x, indices=indices, options=options, reorder=reorder):
                x = x.transpose(0, count).contiguous().transpose(0, count) if reorder else x
                return pool(x, indices=indices, batch_dims=count, **options)

            def gathered_first(x, indices=indices, options=options):
                return pool(rows_by_loop(x, indices, count), **options)

            assert_close(with_gradients(ours, [table]), with_gradients(gathered_first, [table]))


@pytest.mark.parametrize("name", ["max", "avg"])
def test_a_pool_over_neighbours_builds_no_gathered_tensor(name):
    inputs, pool = Inputs(dtype=torch.float32), getattr(torchops, f"global_{name}_pool")
    points, neighbours = inputs.data(4, 300, 64), inputs.index(-1, 300, 4, 300, 48)

    def run(x):
        return pool(x, neighbours >= 0, indices=neighbours, batch_dims=1, dim=2)

    assert peak(lambda: with_gradients(run, [points])) < 48 * points.nbytes / 2


def test_a_module_passes_batch_dims_on():
    points, pool = torch.tensor([[[1.0], [5.0]], [[7.0], [3.0]]]), torchops.nn.GlobalMaxPool
    assert pool(batch_dims=1)(points, indices=[[0], [1]]).tolist() == [[1], [3]]
    assert repr(pool(batch_dims=1)).endswith("batch_dims=1)")


@pytest.mark.parametrize(
    ("error", "says", "options"),
    [
        (ValueError, r"\(2,\) and \(3,\).*batch_dims=0", {"indices": [[0]] * 3, "batch_dims": 1}),
        (ValueError, "there are none", {"batch_dims": 1}),
        (ValueError, "at most 1 batch dims", {"indices": [0, 0], "batch_dims": 2}),
        (ValueError, "no such dim", {"indices": [[[0]]], "batch_dims": 3}),
        (TypeError, "batch_dims must be one integer", {"indices": [[0]], "batch_dims": True}),
        (ValueError, "sparse_grad", {"indices": [[0]], "batch_dims": 1, "sparse_grad": True}),
        (
            IndexError,
            r"indices\[0, 1\] is 5, but its own row .* 5 entries.* add no offsets",
            {"indices": [[0, 5], [1, 1]], "batch_dims": 1},
        ),
        (IndexError, "indices >= 0", {"indices": [[0, 1], [-1, 1]], "batch_dims": 1}),
        (
            IndexError,
            "pass batch_dims=1",
            {"indices": [[0, 4], [1, 1]], "mask": [[1, 1]], "dim": 1},
        ),
    ],
)
def test_errors_of_batch_dims(error, says, options):
    with pytest.raises(error, match=f"^global_sum_pool: .*{says}"):
        torchops.global_sum_pool(torch.ones(2, 5, 3), **options)


@pytest.mark.parametrize("name", POOLS)
def test_segments_of_an_empty_batch_of_tables(name):
    table, indices = torch.ones(0, 5, 3, requires_grad=True), torch.ones(0, 4, dtype=torch.int64)
    pool, segments = getattr(torchops, f"global_{name}_pool"), Segments.from_ids([], 2)
    result = pool(table, indices=indices, batch_dims=1, segments=segments)
    assert_close(result, pool(torch.ones(0, 4, 3), segments=segments))
    assert torch.autograd.grad(result.sum(), table)[0].shape == table.shape
