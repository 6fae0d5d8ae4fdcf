"""Every choice of dims under every memory order, through every kernel that can run there."""

import functools
import itertools
import random

import numpy as np
import pytest
import torch

import torchops
from tests import oracle
from tests.every_op.test_differential import reference
from tests.helpers import ROUTES, on_route, producers, to_numpy
from tests.table import Inputs
from torchops._reduce import blocks, listed_blocks

SIZES = (2, 3, 4, 5, 2)


def thorough(*values):
    return pytest.param(*values, marks=pytest.mark.thorough)


def subsets(dims):
    return [each for n in range(1, len(dims) + 1) for each in itertools.combinations(dims, n)]


def orders(rank):
    """All up to rank 4, and a seeded sample beyond."""
    every = list(itertools.permutations(range(rank)))
    return every if rank <= 4 else random.Random(0).sample(every, 4)


def in_order(x, order):
    return x.permute(order).contiguous().permute(np.argsort(order).tolist())


def walk(x, calls):
    """Runs each (op, arguments, options) on ``x`` in each memory order, with each kernel set."""
    answers = [
        getattr(oracle, op)(
            to_numpy(x), *map(to_numpy, given), **{k: to_numpy(v) for k, v in named.items()}
        )
        for op, given, named in calls
    ]
    layouts = [(order, in_order(x, order)) for order in orders(x.ndim)]
    for route in ROUTES[1:]:
        with on_route(route), producers() as seen:
            for (op, given, named), answer in zip(calls, answers, strict=True):
                for order, laid_out in layouts:
                    seen.clear()
                    result = getattr(torchops, op)(laid_out, *given, **named)
                    pairs = zip(
                        *[r if isinstance(r, tuple) else [r] for r in (result, answer)], strict=True
                    )
                    for ours, theirs in pairs:
                        assert ours.shape == theirs.shape
                        close = np.allclose(ours.numpy(), theirs, 1e-9, 1e-12, equal_nan=True)
                        assert close, (op, named, order, seen)


@pytest.fixture(autouse=True)
def tiny_blocks(monkeypatch):
    """So that these small inputs are cropped, cut into blocks and joined like large ones."""
    for name, value in (("BLOCK_NUMEL", 32), ("_MIN_CROPPED_ROW", 32), ("_MIN_PARTIAL_LENGTH", 1)):
        monkeypatch.setattr(blocks, name, value)
    monkeypatch.setattr(blocks, "_MIN_INPUT_PER_MASK", 2)
    monkeypatch.setattr(blocks, "_MIN_POOLED_CHANNELS", 2)
    monkeypatch.setattr(listed_blocks, "_BLOCK_NUMEL", 32)


def masks_and_weights(inputs, shape, dims):
    """Operands that are full, constant along one dim, or constant along all that is not pooled."""
    forms = [shape, [n if d in dims else 1 for d, n in enumerate(shape)]]
    forms += [[1 if d == one else n for d, n in enumerate(shape)] for one in range(len(shape))]
    for form in forms:
        yield inputs.index(0, 3, *form) > 0, inputs.weights(*form)


POOLED = [(rank, dims) for rank in range(1, 5) for dims in subsets(range(rank))]
POOLED += [thorough(5, dims) for dims in random.Random(0).sample(subsets(range(5)), 8)]
# Between them these ask for every kind of reduction.
WEIGHTED = ["global_avg_pool", "global_var_pool"]
OTHERS = [
    ("global_avg_pool", {}),
    ("global_max_pool", {}),
    ("global_min_pool", {"return_indices": True}),
    ("global_logsumexp_pool", {}),
    ("masked_softmax", {}),
    ("global_last_pool", {}),
]


def pool_calls(inputs, shape, dims, fixed):
    """Each form of mask meets the average, and the other ops take turns."""
    calls = []
    for turn, (mask, weights) in enumerate(masks_and_weights(inputs, shape, dims), sum(dims)):
        for op, more in (OTHERS[0], OTHERS[1 + turn % 5]):
            calls.append((op, (mask,), {**fixed, **more}))
        given = (mask,) if turn % 3 else ()
        calls.append((WEIGHTED[turn % 2], given, {**fixed, "weights": weights}))
    return calls


@pytest.mark.parametrize(("rank", "dims"), POOLED, ids=str)
def test_pools_over_masks_lengths_and_weights(rank, dims):
    inputs, shape = Inputs(seed=rank), SIZES[:rank]
    rows = next((n for d, n in enumerate(shape) if d not in dims), 1)
    lengths = torch.stack([inputs.index(1, shape[d] + 1, rows) for d in dims], 1)
    calls = [(op, (), {"dim": dims, "lengths": lengths, **more}) for op, more in OTHERS]
    walk(inputs.data(*shape), calls + pool_calls(inputs, shape, dims, {"dim": dims}))


@pytest.mark.parametrize(
    ("rank", "dim"), [thorough(r, d) if r == 4 else (r, d) for r in range(1, 5) for d in range(r)]
)
def test_pools_over_segments(rank, dim):
    inputs, shape = Inputs(seed=rank), SIZES[:rank]
    for batch in sorted({(), shape[:dim], (1, *shape[1:])[:dim]}):
        fixed = {"dim": dim, "segments": inputs.index(-1, 2, *batch, shape[dim])}
        calls = [(op, (), {**fixed, **more}) for op, more in OTHERS]
        walk(inputs.data(*shape), calls + pool_calls(inputs, shape, (dim,), fixed)[len(batch) :: 2])


@pytest.mark.parametrize("rank", range(1, 6))
def test_gathers(rank):
    inputs, shape, calls = Inputs(seed=rank), SIZES[:rank], []
    for batch_dims, dim in itertools.combinations_with_replacement(range(rank), 2):
        for batch in sorted({shape[:batch_dims], (1,) * batch_dims}):
            index = inputs.index(0, shape[dim], *batch, 3)
            calls.append(("batch_gathering", (index, dim, batch_dims), {}))
        points = inputs.index(0, 2, *shape[:batch_dims], 3, dim - batch_dims + 1)
        calls.append(("batch_gathering_nd", (points, batch_dims), {}))
        calls.append(
            ("gathering_where", (inputs.mask(*shape[batch_dims : dim + 1]), batch_dims), {})
        )
    walk(inputs.data(*shape), calls)


@pytest.mark.parametrize("rank", range(2, 6))
def test_windows(rank):
    inputs, shape, calls = Inputs(seed=rank), SIZES[:rank], []
    for dims in subsets(range(1, rank)):
        dims, starts = dims[::-1], inputs.index(0, 2, shape[0], len(dims))
        sizes = [shape[dim] - 1 for dim in dims]
        updates = inputs.data(*[n - (d in dims) for d, n in enumerate(shape)])
        calls.append(("batch_slice", (starts, sizes, dims), {}))
        calls.append(("batch_slice", (starts - 1, sizes, dims), {"out_of_range": "reflect"}))
        calls.append(("batch_slice_update", (starts, updates, dims), {}))
    walk(inputs.data(*shape), calls)


@functools.cache
def real_batch():
    inputs = Inputs(dtype=torch.float32)
    return inputs.data(8, 18, 32, 64), inputs.index(0, 2, 8, 18, 32, 64).bool()


@pytest.mark.parametrize("dims", subsets(range(4)), ids=str)
def test_the_kernels_that_users_get_with_nan_in_padding(dims, monkeypatch):
    monkeypatch.undo()
    (clean, bits), back = real_batch(), tuple(range(-len(dims), 0))
    for order in random.Random(sum(dims)).sample(orders(4), 3):
        name = ["avg", "max", "var", "logsumexp"][sum(order[:2]) % 4]
        mask = bits.narrow(order[-1], 0, 1)  # constant along memory, so that rows can be listed
        exact = clean.double().requires_grad_()
        lined_up = [
            t.movedim(dims, back).flatten(-len(dims)) for t in (exact, mask.expand_as(exact))
        ]
        expected = reference(name, *[t.reshape(-1, t.shape[-1], 1) for t in lined_up], 1)
        x = in_order(clean.masked_fill(~mask, torch.nan), order).requires_grad_()
        pool = functools.partial(getattr(torchops, f"global_{name}_pool"), mask=mask, dim=dims)
        slope = torch.linspace(1, 2, expected.numel())
        ours = pool(x.detach()).flatten(), *torch.autograd.grad(pool(x).flatten(), x, slope)
        theirs = expected.flatten(), *torch.autograd.grad(expected.flatten(), exact, slope.double())
        torch.testing.assert_close(ours, theirs, check_dtype=False, rtol=1e-5, atol=2e-6)
