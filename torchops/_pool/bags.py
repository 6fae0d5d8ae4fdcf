"""Pooling as a list of table rows for each result, so that padding is never read.

``embedding_bag`` or a sparse matrix product adds such lists up, and the product takes extremes.
"""

import functools
import math
import threading
import warnings
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from torchops._core import layout, runtime
from torchops._pool.groups import Groups
from torchops._pool.plan import Plan, Rows

# Both add in sequence, so n float32 terms may be n * 6e-8 off. This many stay in 1e-5,
# with room for the few levels of short runs that then add up the runs.
MAX_SEQUENTIAL_TERMS = 128
_UPPER_RUN = 16

_first_use = threading.Lock()

# (table, rows, bounds, weights) -> each bag's sum
Add: TypeAlias = Callable[[Tensor, np.ndarray, np.ndarray, Tensor | None], Tensor]


class Bags(NamedTuple):
    plan: Plan
    table: Tensor
    rows: np.ndarray  # of the table, bag after bag
    bounds: np.ndarray  # where each bag starts in `rows`, and where the last ends
    weights: Tensor | None  # for each of `rows`


def _layout(plan: Plan) -> Rows:
    assert plan.rows is not None
    return plan.rows


def _per_position(tensor: Tensor, rows: Rows) -> np.ndarray:
    array = layout.array(tensor)
    if rows.order != tuple(range(len(rows.order))):
        array = array.transpose(*rows.order, rows.channel)
    if array.size != math.prod(rows.sizes):
        array = np.broadcast_to(array.reshape(array.shape[: len(rows.order)]), rows.sizes)
    return array.ravel()


def _bags(groups: Groups, kept: np.ndarray, bounds: np.ndarray) -> Bags:
    rows, weights = _layout(groups.plan), groups.weights
    if weights is not None:
        weights = torch.from_numpy(_per_position(weights.detach().to(groups.plan.wide), rows)[kept])
    if rows.steps is not None:
        kept = layout.offsets(rows.sizes, rows.steps).ravel()[kept]
    input = groups.input.detach() if groups.input.requires_grad else groups.input
    table = input.as_strided((rows.span, rows.width), (rows.width, 1))
    return Bags(groups.plan, table, kept, bounds, weights)


def of_mask(groups: Groups) -> Bags:
    plan, mask = groups.plan, groups.mask()
    rows = _layout(plan)
    bounds = np.arange(0, rows.bags * plan.length + 1, plan.length)
    if mask is None:
        return _bags(groups, np.arange(bounds[-1]), bounds)
    kept = _per_position(mask, rows).nonzero()[0]
    return _bags(groups, kept, kept.searchsorted(bounds))


def of_segments(
    groups: Groups, members: np.ndarray, bounds: np.ndarray, mask: Tensor | None
) -> Bags:
    if mask is not None:
        kept = _per_position(mask, _layout(groups.plan))[members].nonzero()[0]
        members, bounds = members[kept], kept.searchsorted(bounds)
    return _bags(groups, members, bounds)


def _shaped(result: Tensor, plan: Plan) -> Tensor:
    """A table with a row for each bag, as a pool's result."""
    channel, shape = _layout(plan).channel, plan.reduced
    if plan.segments is not None or channel == len(shape) - 1:
        return result.view(*shape)
    return result.view(*shape[:channel], *shape[channel + 1 :], -1).movedim(-1, channel)


def add_by_embedding_bag(
    table: Tensor, rows: np.ndarray, bounds: np.ndarray, weights: Tensor | None
) -> Tensor:
    indices, offsets = torch.from_numpy(rows), torch.from_numpy(bounds)
    return torch.embedding_bag(table, indices, offsets, False, 0, False, weights, True)[0]


def add_by_sparse_mm(
    table: Tensor, rows: np.ndarray, bounds: np.ndarray, weights: Tensor | None
) -> Tensor:
    with runtime.without_autocast(table):
        return torch.sparse.mm(_selection(table, rows, bounds, weights), table, "sum")


def _add_in_runs(
    add: Add, table: Tensor, rows: np.ndarray, bounds: np.ndarray, weights: Tensor | None, run: int
) -> Tensor:
    runs = (bounds[1:] - bounds[:-1] + run - 1) // run
    if runs.max() <= 1:
        return add(table, rows, bounds, weights)
    ends = np.append(0, runs.cumsum())
    numbers = np.arange(ends[-1])
    cuts = numbers * run + np.repeat(bounds[:-1] - ends[:-1] * run, runs)
    partial = add(table, rows, np.append(cuts, bounds[-1]), weights)
    return _add_in_runs(add_by_embedding_bag, partial, numbers, ends, None, _UPPER_RUN)


def total(bags: Bags, mean: bool, add: Add) -> Tensor:
    """For float32 and float64."""
    plan, table, rows, bounds, weights = bags
    if plan.length <= MAX_SEQUENTIAL_TERMS:
        result = add(table, rows, bounds, weights)
    else:
        result = _add_in_runs(add, table, rows, bounds, weights, MAX_SEQUENTIAL_TERMS)
    if mean:
        counts = np.maximum(bounds[1:] - bounds[:-1], 1)[:, None]
        result.div_(torch.from_numpy(counts.astype(f"f{table.itemsize}")))
    return _shaped(result, plan)


@functools.cache
def _parts(dtype: torch.dtype, scale: int, longest: int) -> np.ndarray:
    """For each ``n``, two values of ``dtype`` that add up to ``scale / n``, in one int32."""
    exact = torch.from_numpy(scale / np.maximum(np.arange(longest + 1), 1))
    high = exact.to(dtype)
    parts = [each.view(torch.int16).numpy() for each in (high, (exact - high).to(dtype))]
    return np.stack(parts, 1).view(np.int32).ravel()


def half_total(bags: Bags, mean: bool, longest: int) -> Tensor | None:
    """Rounded once from float32. None if a bag is over ``longest``, or a mean is not finite.

    The kernel rounds before anyone could divide, so a mean is a weighted sum. One half-precision
    weight is too coarse: each row is listed twice, with a high and a low part of ``1 / n``.
    """
    plan, table, rows, bounds, _ = bags
    counts = bounds[1:] - bounds[:-1]
    most = int(counts.max())
    if most > longest:
        return None
    if not mean:
        return _shaped(add_by_embedding_bag(table, rows, bounds, None), plan)
    # Without this power of two, the low part would underflow in float16.
    scale = 2 ** max(most.bit_length() - 3, 0) if table.dtype == torch.float16 else 1
    parts = _parts(table.dtype, scale, longest)[counts].repeat(counts)
    weights = torch.from_numpy(parts.view(np.int16)).view(table.dtype)
    result = add_by_embedding_bag(table, rows.repeat(2), bounds * 2, weights)
    if not math.isfinite(result.sum(dtype=torch.float32)):  # the scale overflowed, or inf - inf
        return None
    return _shaped(result if scale == 1 else result.mul_(1 / scale), plan)


def sparse_would_warn() -> bool:
    return torch.is_warn_always_enabled()


@functools.cache
def _silence_first_notices() -> None:
    """PyTorch warns on the first CSR tensor of a process. Ours are no concern of the user's."""
    with _first_use, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.zeros(1, 1, device="cpu").to_sparse_csr()


def _selection(
    table: Tensor, rows: np.ndarray, bounds: np.ndarray, weights: Tensor | None
) -> Tensor:
    _silence_first_notices()
    values = table.new_ones(len(rows)) if weights is None else weights
    shape = (len(bounds) - 1, table.shape[0])
    return runtime.unchecked_csr(torch.from_numpy(bounds), torch.from_numpy(rows), values, shape)


def extreme(bags: Bags, largest: bool) -> Tensor:
    with runtime.without_autocast(bags.table):
        result = torch.sparse.mm(_selection(*bags[1:]), bags.table, "amax" if largest else "amin")
    return _shaped(result, bags.plan)


def arg_extreme(bags: Bags, largest: bool) -> tuple[Tensor, Tensor] | None:
    """Segments' extremes and positions, if all are finite: among NaNs it picks the last."""
    how, size = "amax" if largest else "amin", bags.plan.length
    values, winners = runtime.sparse_mm_winners(_selection(*bags[1:]), bags.table, how)
    if not len(bags.rows) or not math.isfinite(values.sum(dtype=bags.plan.wide)):
        return None
    positions = torch.from_numpy(np.append(bags.rows % size, 0))  # the last is for an empty bag
    positions = positions.index_select(0, winners.view(-1))
    return _shaped(values, bags.plan), _shaped(positions, bags.plan)
