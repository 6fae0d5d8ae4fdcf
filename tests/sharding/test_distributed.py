"""DTensors, process groups and DistributedDataParallel, each against one process."""

import copy
import itertools
import runpy
import zlib

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import torchops
from tests.every_op.test_compile import function_of
from tests.helpers import ROOT, compiled_twice, leaves, listed, loss, run_python, with_gradients
from tests.project.test_docs import run_page
from tests.ranks import Traffic, mesh_of, on_ranks, spread, whole
from tests.table import BY_NAME, CASES, DIFFERENTIABLE, Inputs
from torchops import Segments
from torchops._core import bounds, runtime

pytestmark = pytest.mark.skipif(not dist.is_available(), reason="needs torch.distributed")
PLAIN = "plain"


class EveryOp(torch.nn.Module):
    """A parameter before each floating input of each op, so that a lost gradient shows."""

    def __init__(self):
        super().__init__()
        self.cases = [case for case in DIFFERENTIABLE if case.op != "unstack_padded"]
        ones = [
            torch.ones((), dtype=torch.float64) for _ in range(sum(map(count_floats, self.cases)))
        ]
        self.scales = torch.nn.ParameterList(ones)

    def forward(self, rows, seed):
        scales, total = iter(self.scales), 0
        for case in self.cases:
            tensors = case.make(Inputs(B=rows, C=128 if rows else 4, seed=seed))
            total += loss(
                case(*[t * next(scales) if t.is_floating_point() else t for t in tensors])
            )
        return total


def count_floats(case):
    return sum(tensor.is_floating_point() for tensor in case.make(Inputs()))


def train_with_an_empty_shard(rank):
    model = EveryOp()
    alone, parallel = copy.deepcopy(model), torch.nn.parallel.DistributedDataParallel(model)
    optimizers = [torch.optim.SGD(each.parameters(), 1e-7) for each in (model, alone)]
    for step, shards in enumerate([(48, 0), (0, 48), (48, 0)]):
        parallel(shards[rank], step).backward()
        (sum(alone(rows, step) for rows in shards) / 2).backward()
        assert_close([p.grad for p in model.parameters()], [p.grad for p in alone.parameters()])
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


@pytest.mark.thorough
def test_an_empty_shard_neither_hangs_nor_drifts(tmp_path):
    on_ranks(2, tmp_path, train_with_an_empty_shard)


def foreign_rows(case):
    """The places of the tensors that may not be plain beside a DTensor: they bring rows."""
    count = len(case.make(Inputs()))
    if case.op == "stack_padded":
        return set(range(count))
    if case.op.startswith("copy_"):  # an index or an offset
        return {0} | {count - 1 - ("count" in case.name)} if case.checks else {0}
    shared_table = any(word in case.name for word in ("gathered", "paged", "one row for all"))
    return {0, count - 1} if shared_table or case.op == "gathering" else {0}


def beside_a_dtensor(case, mesh, first, *others):
    """The case's arguments, plain wherever they may be."""
    places = foreign_rows(case)
    return first, *[spread(t, mesh, None) if n in places else t for n, t in enumerate(others, 1)]


def check_case(case, tensors, mesh, placements, expected):
    def placed():
        pairs = zip(tensors, placements, strict=True)
        return [t.clone() if dims == PLAIN else spread(t, mesh, *dims) for t, dims in pairs]

    places = foreign_rows(case)
    if "position ids" in case.name and placements[1] != PLAIN:  # the constructor's first argument
        places.add(2)
    if "spans" in case.name and placements[2] != PLAIN:
        places.add(1)
    if any(placements[n] == PLAIN for n in places):
        with pytest.raises(TypeError, match=r"Under FSDP, .*DTensor\.from_local"):
            case(*placed())
        replicated = (None,) * mesh.ndim
        placements = [
            replicated if n in places and dims == PLAIN else dims
            for n, dims in enumerate(placements)
        ]
    assert_close(whole(with_gradients(lambda *ts: whole(listed(case(*ts))), placed())), expected)
    given = placed()
    before = getattr(given[0], "placements", None)
    result = case.call(case.function, *given)
    assert_close(whole(listed(result)), expected[0])
    if case.in_place:
        assert result is given[0] and getattr(result, "placements", None) == before


def placements_of(tensors, axes):
    """All alike; the first alone; each other alone; and each of the others on the next dim."""
    choices = [None, "partial", *range(tensors[0].ndim)]
    count = len(tensors)
    for dims in itertools.product(choices, repeat=axes):
        yield [dims] * count
        if count > 1:
            yield [dims, *[PLAIN] * (count - 1)]
        if count > 1 and isinstance(dims[0], int):
            yield [dims, *[((dims[0] + 1) % 2, *dims[1:])] * (count - 1)]
    for number, tensor in enumerate(tensors[1:], 1):
        for dim in range(tensor.ndim):
            yield [(dim,) * axes if n == number else PLAIN for n in range(count)]


def check_the_gradient_of_q_beside_empty_shards(mesh):
    """Only the first rank has a row. The others must still take part in the backward pass."""
    q = torch.tensor(0.3, requires_grad=True)
    row = spread(torch.tensor([[1.0, 3.0]]), mesh, *[0] * mesh.ndim)
    whole(torchops.global_quantile_pool(row, dim=1, q=q)).sum().backward()
    assert q.grad == 2


def check_parts_that_leave_the_dtype(mesh):
    """On two or three ranks, some rank's part of each row has a product that the dtype lacks."""
    rows = [[1e-30, 1, 1e30, 1e30, 1, 1], [1e30, 1, 1, 1e-25, 1e-25, 1], [1e30, 1e30, 1, 0, 2, 1]]
    factors = torch.tensor(rows)
    first, exact = torch.eye(1, 6).expand(3, 6), factors.double().cumprod(1).float()
    for options in ({}, {"segments": [[0] * 6]}):
        for result in (
            torchops.masked_cumprod(spread(factors, mesh, 1), **options),
            torchops.masked_cumsum(spread(first * factors, mesh, 1), discount=factors, **options),
        ):
            assert_close(whole(result), exact, rtol=1e-5, atol=0)
        total = torchops.global_prod_pool(spread(factors, mesh, 1), dim=1, **options)
        assert_close(whole(total).flatten(), exact[:, -1], rtol=1e-5, atol=0)
    discount = torch.tensor([[1, 1, 1, torch.nan, 0, 1]])
    sums = torchops.masked_cumsum(spread(torch.ones(1, 6), mesh, 1), discount=discount)
    assert whole(sums)[0, 4:].tolist() == [1, 2]


def sweep(rank, shape, sizes, one_in):
    mesh, failed = mesh_of(*shape), []
    check_the_gradient_of_q_beside_empty_shards(mesh)
    if len(shape) == 1:
        check_parts_that_leave_the_dtype(mesh)
    for case in CASES:
        tensors = case.make(Inputs(**sizes))
        tensors = [
            t.round() if t.ndim > 2 and t.is_floating_point() else t for t in tensors
        ]  # ties
        result, gradients = with_gradients(case, tensors)
        for placements in placements_of(tensors, len(shape)):
            if zlib.crc32(f"{case}{placements}".encode()) % one_in == 0:
                try:
                    check_case(case, tensors, mesh, placements, [listed(result), list(gradients)])
                except Exception as error:
                    failed.append(f"{case}, placed as {placements}: {error!r:.200}")
    assert not failed, "\n".join(failed)


UNEVEN, WITH_EMPTY_SHARDS = {"B": 3, "T": 7, "C": 3}, {"B": 2, "T": 4, "C": 2}


@pytest.mark.parametrize(
    ("shape", "sizes", "one_in"),
    [
        ((2,), UNEVEN, 12),
        pytest.param((2,), UNEVEN, 1, marks=pytest.mark.thorough),
        pytest.param((3,), WITH_EMPTY_SHARDS, 4, marks=pytest.mark.thorough),
        pytest.param((2, 2), {"B": 3, "T": 5, "C": 2}, 32, marks=pytest.mark.thorough),
    ],
    ids=["a sample", "two ranks", "three ranks", "2 by 2"],
)
def test_the_table_of_cases_on_every_placement(tmp_path, shape, sizes, one_in):
    on_ranks(torch.Size(shape).numel(), tmp_path, sweep, shape, sizes, one_in)


def traffic_of(function, *tensors):
    """Forward, and in all. Each result's gradient is placed as that result is."""
    tensors = [t.detach().requires_grad_(t.requires_grad) for t in tensors]
    with Traffic() as traffic:
        results = [each for each in listed(function(*tensors)) if each.requires_grad]
        forward = traffic.count
        wanted = [t for t in tensors if t.requires_grad]
        torch.autograd.grad(results, wanted, [each.detach() for each in results])
    return forward, traffic.bytes


def may_move(case, dim):
    """Whether ``dim`` of the first tensor is one that the op needs whole."""
    op, name = case.op, case.name
    along = 2 if "channels first" in name else 1
    if op.startswith("copy_"):
        return dim == 0 or (dim == 1 and "larger" in op)
    if op.startswith("batch_slice"):
        windows = (1, 2) if "in a crop" in name else (1, 3) if "crop" in name else (1,)
        return dim in ((2,) if name.rstrip("_") == "batch_slice_update" else windows)
    if op.startswith("batch_scattering"):
        return dim == (0 if "paged" in name else 2 if "number" in name else 1)
    if "neighbours" in name:
        return dim == 1
    if "gathered" in name:
        return dim == 0 and op not in ("global_sum_pool", "global_avg_pool")
    if op == "global_quantile_pool":
        return dim in ((2, 3) if along == 2 else (1,))
    if op in ("masked_flip", "masked_sort", "masked_topk", "repad") or "spans" in name:
        return dim == along
    if op == "linear_gathering_log_softmax":
        return dim == 2
    if op == "pack_padded":
        return dim in ((1, 2) if "segments" in name else (0, 1))
    if op == "stack_padded":
        return dim in ((0, 2) if "two" in name else (0,))
    return dim in {"pad_packed": (0,), "unstack_padded": (0, 1)}.get(op, ())


def count_bytes(rank):
    """What is exchanged stays the same when the sharded dim grows fourfold."""
    mesh, grows = mesh_of(2), []
    for case in [case for case in DIFFERENTIABLE if case.op != "gathering_where"]:
        small = {"B": 4, "T": 12, "C": 4}
        shape = case.make(Inputs(**small))[0].shape
        for dim in [dim for dim in range(len(shape)) if not may_move(case, dim)]:
            sizes = [{**small, name: 4 * size} for name, size in small.items()]
            larger = [s for s in sizes if case.make(Inputs(**s))[0].shape[dim] > shape[dim]][:1]
            found = []
            for each in [small, *larger]:
                first, *others = case.make(Inputs(**each))
                x = spread(first, mesh, dim).requires_grad_()
                size = sum(t.nbytes for t in listed(case(first, *others)))
                found.append((traffic_of(case, *beside_a_dtensor(case, mesh, x, *others))[1], size))
            # A result that is itself added up across the ranks may grow, and so may the segments.
            allowed = (
                found[-1][1] / found[0][1] if "gather" in case.name or "ids" in case.name else 1
            )
            if found[-1][0] > found[0][0] * allowed:
                grows.append((case.name, dim, found))
    assert not grows


@pytest.mark.thorough
def test_nothing_of_the_input_s_size_moves(tmp_path):
    on_ranks(2, tmp_path, count_bytes)


def check_rows_and_vocabulary(mesh):
    for name in ("batch_gathering", "global_avg_pool", "batch_slice", "masked_cumsum-segments"):
        for rows in (4, 5, 1):
            tensors = leaves([spread(t, mesh, 0) for t in BY_NAME[name].make(Inputs(B=rows))])
            assert traffic_of(BY_NAME[name], *tensors) == (0, 0)
            assert BY_NAME[name](*tensors).placements == tensors[0].placements

    inputs, options = Inputs(), {"return_entropy": True, "temperature": 0.5}
    hidden, weight, labels = inputs.data(4, 6, 8), inputs.data(5001, 8), inputs.index(0, 5001, 4, 6)
    logits = hidden @ weight.T
    logits[0, 0, :3000], logits[0, 1], logits[1] = -torch.inf, -torch.inf, torch.nan
    mask = torch.arange(4)[:, None].expand(4, 6) != 1

    def head(weight):
        states = spread(hidden, mesh, None) if hasattr(weight, "placements") else hidden
        return torchops.linear_gathering_log_softmax(states, weight, labels, **options)

    calls = [
        (lambda x: torchops.gathering_log_softmax(x, labels, mask, **options), logits, 2),
        (head, weight, 0),
    ]
    for function, x, dim in calls:
        shards = spread(x, mesh, dim).requires_grad_()
        forward, size = traffic_of(function, shards)
        assert forward <= 3 and size < 200 * labels.numel()

        def finite(x, function=function):
            return [each.clamp_min(-1e9) for each in whole(function(x))]

        assert_close(whole(with_gradients(finite, [shards])), whole(with_gradients(finite, [x])))
        assert_close(whole(function(shards)), list(function(x)))

    def with_extras(x, temperature):
        extras = {"temperature": temperature, "return_logsumexp": True, "return_argmax": True}
        results = torchops.gathering_log_softmax(x, labels, mask, **extras)
        return [result.clamp_min(-(10**9)) for result in whole(results)]

    logits[2, 0, [7, 4000]], logits[2, 1, [4000, 4500]] = 99, 99  # ties across and within ranks
    temperature, shards = inputs.weights(4, 1), spread(logits, mesh, 2)
    assert with_extras(shards, temperature)[2][2, :2].tolist() == [7, 4000]
    assert_close(
        whole(with_gradients(with_extras, [shards, temperature])),
        whole(with_gradients(with_extras, [logits, temperature])),
    )

    x, ordered = inputs.data(4096), Segments.from_lengths([2] * 1001 + [0, 2094])
    for function in (
        lambda x: torchops.masked_cumsum(x, segments=ordered, discount=0.9, reverse=True),
        lambda x: torchops.masked_shift(x, segments=ordered, by=3),
    ):
        shards = spread(x, mesh, 0).requires_grad_()
        assert traffic_of(function, shards)[1] < 1000
        assert_close(whole(function(shards)), function(x))


def check_special_values(mesh):
    x = Inputs().data(3, 5, 7, 2).round()
    x[0, 4, 1], x[0, 1, 6], x[1] = torch.nan, torch.nan, -torch.inf
    options = {"lengths": [[5, 7], [4, 2], [0, 3]], "return_indices": True}
    for dim, data in itertools.product(
        (1, 2), (x, x.bfloat16(), x.nan_to_num(0, 0, 0).short(), x > 0)
    ):
        results = torchops.global_max_pool(spread(data, mesh, dim), **options)
        expected = torchops.global_max_pool(data, **options)
        assert_close([each.to_local() for each in results], list(expected), equal_nan=True)

    nan, inf = torch.nan, torch.inf
    x = torch.tensor([[nan, 1, 2, 3], [inf, 1, 2, 3], [0, 1e30, 1e30, 1e30], [1, 2, 3, 4]])
    discount = torch.tensor([[1, 1, 0, 1], [1e-30] * 4, [1, 1, 1, 0], [nan, 1, 1, 1]])
    for function in (
        lambda x: torchops.masked_cumsum(x, discount=discount),
        lambda x: torchops.masked_cumsum(x, discount=1e-30, initial=[1.0, 2.0, 3.0, 4.0]),
        lambda x: torchops.masked_cumsum(x, discount=0, reverse=True),
        lambda x: torchops.masked_cumsum(x[3:].long(), exclusive=True),
        lambda x: torchops.masked_cumprod(x),
        lambda x: torchops.masked_shift(x, by=9, fill_value=5),
        lambda x: torchops.masked_shift(x, by=0),
    ):
        assert_close(whole(function(spread(x, mesh, 1))), function(x), equal_nan=True)


def check_segments(mesh):
    ids = torch.tensor([[0, 0, -1, 2, 0], [4, 1, 1, 1, 0], [0, 0, 0, 0, 0]])
    lengths = ids.clamp_min(0)
    for dim in (None, 0, 1, "partial"):
        for make, given in (
            (Segments.from_ids, ids),
            (Segments.from_position_ids, Segments.from_ids(lengths).positions),
            (Segments.from_lengths, lengths),
            (Segments.from_offsets, lengths.cumsum(1) - lengths[:, :1]),
        ):
            found, expected = make(spread(given, mesh, dim)), make(given)
            assert (repr(found), found.max_length) == (repr(expected), expected.max_length)
            for name in ("ids", "lengths", "offsets", "positions"):
                assert_close(whole(getattr(found, name)), getattr(expected, name))
        for function in (
            torchops.sequence_mask,
            lambda t: torchops.pad_packed(t, t),
            lambda t: torchops.masked_softmax(t.double(), segments=t),
            lambda t: torchops.stack_padded(each for each in (t, t)),
        ):
            assert_close(whole(function(spread(lengths, mesh, dim))), whole(function(lengths)))
    out, batch = spread(torch.zeros(5), mesh, 0), spread(ids.float(), mesh, 0)
    assert torchops.copy_slice_to_element(batch, 1, out=out) is out
    assert_close(whole(out), ids[1].float())


def check_unusual_arguments(mesh):
    x, lengths = Inputs().data(4, 6, 2), torch.tensor([1, 0, 2, 5])
    for dim in (None, 0, 1, 2, "partial"):
        for function in (
            lambda x, _: torchops.stack_padded(x, size=7),
            lambda x, _: torchops.stack_padded([[], x, x.detach().new_ones(1, 6, 2)]),
            lambda x, _: torchops.batch_gathering_nd(x, torch.zeros(4, 3, 0, dtype=torch.int64)),
            # The largest length is on the second rank only.
            lambda _, lengths: torchops.sequence_mask(lengths, lengths.max()),
            lambda x, lengths: torchops.batch_slice(x, 0, lengths.max()),
            lambda x, lengths: torchops.masked_shift(x, by=lengths.max()),
            lambda x, lengths: torchops.copy_slice_to_element(x, lengths.max() - 2),
        ):
            result = function(spread(x, mesh, dim), spread(lengths, mesh, 0))
            assert_close(whole(result), whole(function(x, lengths)))
    sizes = spread(torch.tensor([3, 1]), mesh, 0)
    crop = torchops.batch_slice(spread(x, mesh, 0), [[1, 1]], sizes, (1, 2))
    assert_close(whole(crop), x[:, 1:4, 1:])

    table, ids = torch.tensor([-0.0, 0.0, 0.0, -0.0]), spread(torch.arange(4), mesh, None)
    signs = whole(torchops.gathering(spread(table, mesh, 0), ids)).signbit()
    assert signs.tolist() == [True, False, False, True]


def check_that_autograd_notices_a_write(mesh):
    """The write goes to the shard itself with the first placement, and to a copy with the other."""
    for dim in (0, 1):
        weight, cache = [spread(torch.ones(4, 6), mesh, dim) for _ in range(2)]
        product = whole(weight.requires_grad_() * cache)
        torchops.batch_slice_update_(cache, 0, torch.zeros(4, 2))
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            product.sum().backward()


def check_batch_norm(mesh):
    x, lengths = Inputs().data(3, 3, 5), torch.tensor([5, 0, 2])
    for dim, training, given in itertools.product(
        range(3), (True, False), ({"lengths": lengths}, {"mask": torchops.sequence_mask(lengths)})
    ):
        found = []
        for data in (x, spread(x, mesh, dim)):
            norm = torchops.nn.MaskedBatchNorm(3).double().train(training)
            (data,) = leaves([data])
            result = whole(norm(data, **given))
            gradients = torch.autograd.grad(loss(result), [data, *norm.parameters()])
            found.append([result, whole(gradients), list(norm.buffers())])
        assert_close(*found)


def check_errors(mesh, rank):
    x, cube = spread(torch.ones(4, 6), mesh, 1), spread(torch.ones(4, 6, 2), mesh, 0)
    empty, ids = spread(torch.ones(4, 0), mesh, 1), spread(torch.arange(4), mesh, 0)
    for error, says, call in [
        (
            ValueError,
            r"mask \(4, 3\) .* \(4, 6\)",
            lambda: torchops.masked_softmax(x, [[1] * 3] * 4),
        ),
        (ValueError, "labels has shape", lambda: torchops.gathering_log_softmax(x, [0] * 3)),
        (ValueError, "updates", lambda: torchops.batch_slice_update_(x, 0, x.detach()[:2])),
        (IndexError, "6 classes", lambda: torchops.gathering_log_softmax(x, torch.full((4,), 6))),
        (IndexError, "has size 6", lambda: torchops.batch_gathering(x, torch.full((4,), 6))),
        (
            ValueError,
            "sparse_grad",
            lambda: torchops.global_sum_pool(x, indices=[[0]], sparse_grad=True),
        ),
        (ValueError, "batch_dims=2", lambda: torchops.batch_gathering(cube, [[[0]] * 6] * 4, 2)),
        (ValueError, "lengths has", lambda: torchops.batch_slice(x, 0, 1, lengths=[1] * 3)),
        (IndexError, "has size 0", lambda: torchops.batch_scattering(empty, [[0]] * 4, 1)),
        (IndexError, "index is 4", lambda: torchops.copy_slice_to_element(cube, 4)),
        (ValueError, "exceeds size", lambda: torchops.stack_padded(cube, size=5)),
        (ValueError, "mask has shape", lambda: torchops.unstack_padded(cube, [[1] * 5] * 4)),
        (ValueError, "mask has shape", lambda: torchops.repad(x, [[1] * 5] * 4)),
        (ValueError, "values has shape", lambda: torchops.pad_packed(cube, [0] * 3)),
        (ValueError, "count must be", lambda: Segments.from_position_ids(ids, -1)),
        (TypeError, "positional", lambda: torchops.masked_softmax(x, None, 1)),
        (TypeError, "group", lambda: torchops.masked_standardize(x, dim=1, group=dist.group.WORLD)),
    ]:
        with Traffic() as traffic, pytest.raises(error, match=says):
            call()
        assert traffic.count == 0
    with pytest.raises(IndexError, match="is 4, but input has 4 rows"):
        ids = spread(torch.tensor([[0, 4]]), mesh, None)
        torchops.global_sum_pool(spread(torch.ones(4, 6), mesh, 0), indices=ids)
    bad = torch.ones(4, 6, dtype=torch.int64)
    bad[0, 5] = -7  # on the second rank
    for call in (
        lambda: torchops.global_avg_pool(x, spread(bad, mesh, 1), dim=1),
        lambda: Segments.from_ids(spread(bad, mesh, 1), 2),
        lambda: Segments.from_lengths(spread(bad.T, mesh, 0)),
        lambda: torchops.masked_standardize(
            bad.float(), bad.chunk(2, 1)[rank].repeat(1, 2), dim=1, group=dist.group.WORLD
        ),
    ):
        with pytest.raises((ValueError, IndexError), match="-7" if rank else "another rank"):
            call()


def check_group(rank):
    inputs, group = Inputs(), dist.group.WORLD
    for rows in ((3, 2), (0, 4)):
        parts = [inputs.data(count, width) + 100 for count, width in zip(rows, (5, 7), strict=True)]
        masks = [inputs.mask(*part.shape) for part in parts]
        ids = [inputs.index(-1, 2 + 2 * n, part.numel()) for n, part in enumerate(parts)]
        slopes = [inputs.data(*part.shape, 1)[..., 0] for part in parts]
        flat = [torch.cat([t.flatten() for t in each]) for each in (parts, masks, ids, slopes)]
        (x,), (every,), cut = leaves([parts[rank]]), leaves(flat[:1]), [p.numel() for p in parts]
        for found, expected in (
            (
                torchops.masked_standardize(x, masks[rank], dim=(0, 1), correction=1, group=group),
                torchops.masked_standardize(every, flat[1], dim=0, correction=1),
            ),
            (
                torchops.masked_standardize(x.flatten(), segments=ids[rank], group=group),
                torchops.masked_standardize(every, segments=flat[2]),
            ),
        ):
            assert_close(found.flatten(), expected.split(cut)[rank])
            assert_close(
                torch.autograd.grad(found, x, slopes[rank].view_as(found))[0].flatten(),
                torch.autograd.grad(expected, every, flat[3])[0].split(cut)[rank],
            )
    with pytest.raises(ValueError, match=r"ranks have \[2, 3\] groups"):
        torchops.masked_standardize(torch.ones(2 + rank, 4), dim=1, group=group)
    with pytest.raises(ValueError, match="only in the grouped dims"):
        torchops.masked_standardize(torch.ones(2 + rank, 5, 3 - rank), dim=1, group=group)


def check_partial_placements(mesh, rank):
    """Every rank reads all of a Partial table, at its own ids."""
    from torch.distributed.tensor import DTensor, Partial, Replicate

    ids = spread(torch.tensor([0, 1, 1, 3]), mesh, 0)
    for reduction, resolved_first in itertools.product(("sum", "avg"), (False, True)):
        if (reduction, resolved_first) == ("avg", True):  # PyTorch's own backward refuses it
            continue
        leaf = DTensor.from_local(torch.ones(4), mesh, [Partial(reduction)]).requires_grad_()
        table = leaf.redistribute(mesh, [Replicate()]) if resolved_first else leaf
        torchops.gathering(table, ids).full_tensor().sum().backward()
        assert leaf.grad.full_tensor().tolist() == [1, 2, 0, 1]
    product = DTensor.from_local(torch.full((1, 3), 1.0 + rank), mesh, [Partial("product")])
    assert whole(torchops.batch_scattering_(product, [0], -7)).tolist() == [[-7, 2, 2]]


def check_segment_counts_on_a_device(rank):
    """Collectives of different sizes are undefined under NCCL, so an assertion must come first."""
    x, segments = torch.ones(4), Segments.from_ids([0, 0, 1, 1], 2 + rank)
    with pytest.MonkeyPatch.context() as patch, Traffic() as traffic:
        patch.setattr(runtime, "is_readable", lambda tensor: False)
        patch.setattr(bounds, "is_checked_in_python", lambda tensor: False)
        with pytest.raises(RuntimeError, match="different numbers of groups"):
            torchops.masked_standardize(x, segments=segments, group=dist.group.WORLD)
    assert traffic.count == 1


def check_batch_norm_over_a_process_group(rank):
    example = runpy.run_path(str(ROOT / "examples" / "synchronized_batch_norm.py"))
    example["check"]("cpu")
    norm = torchops.nn.MaskedBatchNorm(2, process_group=dist.group.WORLD)
    assert copy.deepcopy(norm).process_group is norm.process_group
    with pytest.raises(ValueError, match="is 9" if rank else "another rank"):
        norm(torch.randn(1, 2, 3), lengths=[9 if rank else 2])
    assert norm.num_batches_tracked == 0
    if rank:  # In eval, no rank waits for another.
        norm.eval()(torch.randn(1, 2, 3))


def check_the_manual_s_recipes(mesh, rank):
    recipes, inputs = run_page(ROOT / "docs" / "sharding.md"), Inputs()
    given, labels = [inputs.data(5, 3), inputs.data(8, 3)], inputs.index(0, 8, 5)
    found = with_gradients(
        lambda x, w: recipes["log_probs"](x, w, labels, mesh), [given[0], given[1].chunk(2)[rank]]
    )
    result, (hidden, weight) = with_gradients(
        lambda *ts: torchops.linear_gathering_log_softmax(*ts, labels), given
    )
    assert_close(found, (result, (hidden, weight.chunk(2)[rank])))

    x, mask, model = inputs.data(4, 6, 1), inputs.mask(4, 6), torch.nn.Linear(1, 1).double()
    parallel, own = torch.nn.parallel.DistributedDataParallel(model), slice(2 * rank, 2 * rank + 2)
    recipes["token_mean"](parallel(x[own])[..., 0], mask[own]).backward()
    assert_close(model.weight.grad.sum(), x[mask].mean())
    model.zero_grad()
    all_or_none = slice(4 * rank)
    recipes["token_mean"](parallel(x[all_or_none])[..., 0], mask[all_or_none]).backward()
    assert_close(model.weight.grad.sum(), x[mask].mean())
    expected = torchops.masked_standardize(x, mask, dim=(0, 1))
    assert_close(recipes["standardized"](x[own], mask[own]), expected[own])

    norms = [torchops.nn.MaskedBatchNorm(1, channel_dim=-1), torch.nn.BatchNorm1d(1)]
    nested = torch.nn.Sequential(torch.nn.ModuleList(norms)).double()
    masked, plain = recipes["synchronize_batch_norms"](nested, mesh.get_group())[0]
    assert isinstance(plain, torch.nn.SyncBatchNorm)
    expected[mask] = torch.nn.functional.batch_norm(x[mask], None, None, training=True)
    assert_close(masked(x[own], mask[own]), expected[own])


def corners(rank):
    mesh = mesh_of(2)
    check_rows_and_vocabulary(mesh)
    check_special_values(mesh)
    check_segments(mesh)
    check_unusual_arguments(mesh)
    check_that_autograd_notices_a_write(mesh)
    check_batch_norm(mesh)
    check_errors(mesh, rank)
    check_group(rank)
    check_partial_placements(mesh, rank)
    check_segment_counts_on_a_device(rank)
    check_batch_norm_over_a_process_group(rank)
    check_the_manual_s_recipes(mesh, rank)


def test_collectives_special_values_segments_norms_errors_and_groups(tmp_path):
    on_ranks(2, tmp_path, corners)


# For each case, how its tensors are sharded. The others are replicated.
COMPILED = [
    ("global_avg_pool", 0, 0),
    ("global_std_pool-channels first with lengths", 2),
    ("global_max_pool-segments", 1, 1),
    ("global_sum_pool-gathered", 0),
    ("global_quantile_pool", 1),
    ("masked_softmax", 2, 1),
    ("masked_cumsum-a discount for each step, and initial", 1, 1),
    ("masked_shift", 1),
    ("masked_topk", 0),
    ("batch_gathering", 1),
    ("batch_scattering", 0, 0, 0),
    ("batch_slice_update_", 0, 0),
    ("copy_element_to_slice_", 0),
    ("pad_packed-segments", 1),
    ("stack_padded", 1, 1, 1),
    ("gathering_log_softmax-a temperature for each row", 2),
    ("linear_gathering_log_softmax", None, 0),
]


def compiled(rank):
    mesh, failed = mesh_of(2), []
    for name, *dims in COMPILED:
        case, tensors = BY_NAME[name], BY_NAME[name].make(Inputs(B=5))
        given = [spread(t, mesh, dim) for t, dim in itertools.zip_longest(tensors, dims)]
        torch.compiler.reset()
        function = compiled_twice(function_of(case), backend="aot_eager", fullgraph=True)
        result, gradients = with_gradients(case, tensors)
        try:
            found = with_gradients(lambda *ts, f=function: whole(listed(f(*ts))), given)
            assert_close(whole(found), [listed(result), list(gradients)])
        except Exception as error:
            failed.append(f"{name}: {str(error)[:400]} ... {str(error)[-700:]}")
    assert not failed, "\n".join(failed)


@pytest.mark.thorough
def test_sharded_calls_compile_without_a_break(tmp_path):
    on_ranks(2, tmp_path, compiled)


def test_a_plain_call_does_not_import_dtensor():
    script = "import sys, torch, torchops; torchops.global_avg_pool(torch.ones(1, 2, 3)); "
    script += "print('torch.distributed.tensor' in sys.modules)"
    assert run_python("-c", script).stdout.strip() == "False"
