"""Reductions of listed rows, a block at a time, for what no single operator does."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchops._core import accuracy, dtypes, runtime, tensors
from torchops._core.runs import add_in_runs
from torchops._reduce.bags import Bags, as_table, make_bags, shaped
from torchops._reduce.groups import Groups
from torchops._reduce.job import DEVIATIONS, Job

_BLOCK_NUMEL = 2**18


def _blocks(job: Job, bags: Bags) -> Iterator[tuple[Tensor, slice, np.ndarray, Tensor, Tensor]]:
    """For each block: its rows, the bags that it meets, their bounds in it, each row's bag, and
    each row's place."""
    step, bounds = max(_BLOCK_NUMEL // job.rows.width, 1), bags.bounds
    rows, places = torch.from_numpy(bags.rows), torch.from_numpy(bags.places)
    channels = [job.shape[dim] for dim in job.rows.channels]
    for start in range(0, len(rows), step):
        stop = min(start + step, len(rows))
        first, last = bounds.searchsorted(start, "right") - 1, bounds.searchsorted(stop)
        own = bounds[first : last + 1].clip(start, stop) - start
        ids = torch.from_numpy(np.arange(last - first).repeat(own[1:] - own[:-1]))
        block = tensors.indexable(bags.table).index_select(0, rows[start:stop])
        block = tensors.restored(block, job.dtype).view(-1, *channels)
        yield block, slice(first, last), own, ids, places[start:stop]


def _sums(
    job: Job, groups: Groups, input: Tensor, weights: Tensor | None, center: Tensor | None
) -> Any:
    bags, functions = make_bags(job, groups, input), (job.terms or DEVIATIONS).functions
    shape, exact = (len(bags.bounds) - 1, job.rows.width), accuracy.exact(job.acc_dtype, job.device)
    totals = [input.new_zeros(shape, dtype=exact) for _ in functions]
    if center is not None:
        center = as_table(job, center.to(job.acc_dtype), job.reduced)
    if weights is not None:
        weights = as_table(job, weights.detach().to(dtypes.real(job.acc_dtype)), list(job.shape))
    for block, met, bounds, ids, places in _blocks(job, bags):
        block = tensors.to(block, job.acc_dtype)
        if center is not None:
            block.sub_(center[met].index_select(0, ids))
        for function, sums in zip(functions, totals, strict=True):
            terms = function(block, out=block if function is functions[-1] else None)
            terms = terms if weights is None else terms * weights.index_select(0, places)
            terms = terms.view(len(ids), -1)
            if terms.is_floating_point():
                sums[met].add_(add_in_runs(terms, np.arange(len(ids)), bounds))
            else:
                sums[met].index_add_(0, ids, tensors.to(terms, exact))
    results = [shaped(job, each.to(job.acc_dtype)) for each in totals]
    if job.terms is not None:
        return results
    return results[0].div_(groups.divisor()) if job.how == "mean" else results[0]


def _extreme(job: Job, bags: Bags) -> Tensor:
    how = "amax" if job.how.endswith("max") else "amin"
    shape = len(bags.bounds) - 1, job.rows.width
    best = bags.table.new_full(shape, dtypes.identity(how, job.dtype))
    with runtime.without_autocast(best):
        for block, met, _, ids, _ in _blocks(job, bags):
            block = block.view(len(ids), -1)
            best[met].scatter_reduce_(0, ids[:, None].expand_as(block), block, how)
    if job.how == how:
        return shaped(job, best)
    positions = best.new_full(shape, job.length - 1, dtype=torch.int64)
    for block, met, _, ids, places in _blocks(job, bags):
        block = block.view(len(ids), -1)
        wins = (block == best[met].index_select(0, ids)) | (block != block)
        offered = torch.where(wins, places[:, None] % job.length, job.length - 1)
        positions[met].scatter_reduce_(0, ids[:, None].expand_as(block), offered, "amin")
    return shaped(job, positions)


def reduce(
    job: Job, groups: Groups, input: Tensor, weights: Tensor | None, center: Tensor | None
) -> Any:
    if job.how in ("sum", "mean"):
        return _sums(job, groups, input, weights, center)
    return _extreme(job, make_bags(job, groups, input))
