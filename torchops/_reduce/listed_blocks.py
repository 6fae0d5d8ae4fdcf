"""Reductions of listed rows on the CPU, a block at a time, for jobs that no one operator does.

The input is viewed as a table, and each group is a *bag*: the list of the rows that it keeps. The
list of all bags is walked in blocks that fit the cache. Each block's rows are gathered, and then
reduced into the results of the bags that the block overlaps, so the whole gathered tensor is never
built.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchops._core import accuracy, dtypes, runtime, tensors
from torchops._core.bag_sums import add_in_runs
from torchops._reduce.bags import Bags, as_result, flatten_positions, make_bags
from torchops._reduce.groups import Groups
from torchops._reduce.job import DEVIATIONS, Job

_BLOCK_NUMEL = 2**18


class _Block(NamedTuple):
    """A run of listed rows, which may begin or end in the middle of a bag.

    Attributes:
        values: A copy of the rows, with the shape ``(rows, *channels)``.
        bags: The bags that the block overlaps.
        offsets: Where each of these bags starts in the block, followed by the block's length.
        bag_ids: Each row's bag, counted from the first bag of the block.
        positions: The position that reads each row.
    """

    values: Tensor
    bags: slice
    offsets: np.ndarray
    bag_ids: Tensor
    positions: Tensor


def _blocks(job: Job, bags: Bags) -> Iterator[_Block]:
    """Gather the listed rows, and yield them a block at a time."""
    rows_per_block = max(_BLOCK_NUMEL // job.rows.width, 1)
    rows, positions = torch.from_numpy(bags.rows), torch.from_numpy(bags.positions)
    channel_sizes = [job.shape[dim] for dim in job.rows.channel_dims]
    for start in range(0, len(rows), rows_per_block):
        stop = min(start + rows_per_block, len(rows))
        first_bag = bags.offsets.searchsorted(start, "right") - 1
        stop_bag = bags.offsets.searchsorted(stop)
        offsets = bags.offsets[first_bag : stop_bag + 1].clip(start, stop) - start
        bag_ids = np.arange(stop_bag - first_bag).repeat(offsets[1:] - offsets[:-1])
        values = tensors.indexable(bags.table).index_select(0, rows[start:stop])
        yield _Block(
            values=tensors.view_as_dtype(values, job.dtype).view(-1, *channel_sizes),
            bags=slice(first_bag, stop_bag),
            offsets=offsets,
            bag_ids=torch.from_numpy(bag_ids),
            positions=positions[start:stop],
        )


def _add_to_totals(totals: Tensor, block: _Block, terms: Tensor) -> None:
    """Add the terms of one block to the running totals of their bags."""
    row_count = len(block.bag_ids)
    terms = terms.view(row_count, -1)
    if terms.is_floating_point():
        totals[block.bags].add_(add_in_runs(terms, np.arange(row_count), block.offsets))
    else:  # embedding_bag takes no integer or complex table.
        totals[block.bags].index_add_(0, block.bag_ids, tensors.to(terms, totals.dtype))


def _sums(
    job: Job, groups: Groups, input: Tensor, weights: Tensor | None, center: Tensor | None
) -> Any:
    """Return each group's sum or mean or, if the job has terms, a list with each term's sum."""
    bags = make_bags(job, groups, input)
    functions = (job.terms or DEVIATIONS).functions
    shape = len(bags.offsets) - 1, job.rows.width
    # The blocks' sums are added in sequence, so the totals need a wider dtype.
    wide_dtype = accuracy.exact(job.acc_dtype, job.device)
    totals_by_term = [input.new_zeros(shape, dtype=wide_dtype) for _ in functions]
    if center is not None:
        center = flatten_positions(job, center.to(job.acc_dtype), job.reduced_shape)
    if weights is not None:
        weights = weights.detach().to(dtypes.real(job.acc_dtype))
        weights = flatten_positions(job, weights, list(job.shape))
    for block in _blocks(job, bags):
        values = tensors.to(block.values, job.acc_dtype)
        if center is not None:
            values.sub_(center[block.bags].index_select(0, block.bag_ids))
        for function, totals in zip(functions, totals_by_term, strict=True):
            terms = function(values, out=values if function is functions[-1] else None)
            if weights is not None:
                terms = terms * weights.index_select(0, block.positions)
            _add_to_totals(totals, block, terms)
    sums = [as_result(job, totals.to(job.acc_dtype)) for totals in totals_by_term]
    if job.terms is not None:
        return sums
    (total,) = sums
    return total.div_(groups.divisor()) if job.reduction == "mean" else total


def _extremes(job: Job, bags: Bags) -> Tensor:
    """Return a table with each bag's maximum or minimum."""
    reduction = "amax" if job.reduction in ("amax", "argmax") else "amin"
    shape = len(bags.offsets) - 1, job.rows.width
    extremes = bags.table.new_full(shape, dtypes.identity(reduction, job.dtype))
    with runtime.without_autocast(extremes):
        for block in _blocks(job, bags):
            values = block.values.view(len(block.bag_ids), -1)
            index = block.bag_ids[:, None].expand_as(values)
            extremes[block.bags].scatter_reduce_(0, index, values, reduction)
    return extremes


def _first_positions(job: Job, bags: Bags, extremes: Tensor) -> Tensor:
    """Return a table with the first position at which each bag holds its extreme, or a NaN."""
    last_position = job.length - 1
    positions = extremes.new_full(extremes.shape, last_position, dtype=torch.int64)
    for block in _blocks(job, bags):
        values = block.values.view(len(block.bag_ids), -1)
        is_extreme = values == extremes[block.bags].index_select(0, block.bag_ids)
        is_extreme = is_extreme | (values != values)
        candidates = torch.where(is_extreme, block.positions[:, None] % job.length, last_position)
        index = block.bag_ids[:, None].expand_as(values)
        positions[block.bags].scatter_reduce_(0, index, candidates, "amin")
    return positions


def reduce(
    job: Job, groups: Groups, input: Tensor, weights: Tensor | None, center: Tensor | None
) -> Any:
    """Run any reduction but a product on segments or on the rows of a table."""
    if job.reduction in ("sum", "mean"):
        return _sums(job, groups, input, weights, center)
    bags = make_bags(job, groups, input)
    extremes = _extremes(job, bags)
    if job.reduction in ("amax", "amin"):
        return as_result(job, extremes)
    return as_result(job, _first_positions(job, bags, extremes))
