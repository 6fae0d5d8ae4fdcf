"""Sums of listed rows by ``embedding_bag`` on an accelerator, with no value read and no atomics.

A line is the positions that differ only in the reduced dims. Each line is sorted so that the rows
of a group, its bag, lie side by side. The operator adds each bag in sequence, so long bags are
cut into runs, whose sums are the next level's rows.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from torchops._core import dtypes, tensors
from torchops._core.accuracy import MAX_SEQUENTIAL_TERMS
from torchops._core.shapes import Shape
from torchops._reduce.embedding_bag import MAX_HALF_TERMS
from torchops._reduce.groups import Groups
from torchops._reduce.job import Job


def position_dims(job: Job) -> int:
    """Return how many leading dims hold positions. The other dims run along a row."""
    return job.index_dims or job.dims[0] + 1


def _as_lines(job: Job, values: Tensor, shape: Shape) -> Tensor:
    """Return ``values``, broadcast to the position dims of ``shape``, as a matrix of lines."""
    count = position_dims(job)
    values = values.expand(*shape[:count], *[1] * (len(shape) - count))
    last = tuple(range(count - len(job.dims), count))
    return values.movedim(job.dims, last).reshape(-1, math.prod([shape[dim] for dim in job.dims]))


def _order(job: Job, groups: Groups) -> Tensor | None:
    """Return each line's positions bag after bag, or None if they lie so already."""
    if len(job.dims) == 1:
        order = groups.sequence()
        return None if order is None else _as_lines(job, order, job.shape)
    mask = groups.given_mask()
    return None if mask is None else tensors.stable_order(_as_lines(job, ~mask, job.shape).int(), 1)


def _starts(job: Job, groups: Groups) -> Tensor:
    """Return where each bag starts. Each line ends with one more bag, for its dropped positions."""
    ends = _as_lines(job, groups.count(), job.reduced).cumsum(1)
    starts = torch.nn.functional.pad(ends, (1, 0))
    if len(starts) > 1:
        starts = starts + job.length * torch.arange(len(starts), device=job.device)[:, None]
    return starts.flatten()


def total(job: Job, groups: Groups, input: Tensor, weights: Tensor | None, _: None) -> Tensor:
    """Return each group's sum or mean, which may be weighted."""
    leading, channels = job.shape[: position_dims(job)], job.shape[position_dims(job) :]
    table, reads = input.detach().reshape(-1, math.prod(channels)), math.prod(leading)
    # Half precision is rounded with each bag's sum, so unless that is the end, it is widened.
    once = job.rounded and weights is None and job.length <= MAX_HALF_TERMS
    half = job.dtype in dtypes.HALVES and once
    if job.index_dims and job.dtype != job.acc_dtype and not half and 2 * len(table) > reads:
        return NotImplemented  # the gathered tensor is smaller than a wider table
    order, starts = _order(job, groups), _starts(job, groups)

    def listed(values: Tensor) -> Tensor:
        lines = _as_lines(job, values, job.shape)
        return (lines if order is None else lines.gather(1, order)).flatten()

    rows = groups.index
    if rows is None:
        rows = torch.arange(reads, device=job.device).view(*leading, *[1] * len(channels))
    factors = None if weights is None else listed(tensors.to(weights.detach(), job.acc_dtype))
    table = table if half else tensors.to(table, job.acc_dtype)
    rows = listed(rows)
    longest = job.length
    while longest > MAX_SEQUENTIAL_TERMS and not half:
        grid = torch.arange(0, len(rows), MAX_SEQUENTIAL_TERMS, device=job.device)
        cuts = torch.cat([starts, grid]).sort().values
        table = embedding_bag(rows, table, cuts, mode="sum", per_sample_weights=factors)
        rows, factors = torch.arange(len(cuts), device=job.device), None
        starts = rows[: len(starts)] - starts // -MAX_SEQUENTIAL_TERMS
        longest = longest // MAX_SEQUENTIAL_TERMS + 2
    # A half-precision mean is divided inside the operator, before it is rounded.
    table = embedding_bag(
        rows, table, starts, mode=job.how if half else "sum", per_sample_weights=factors
    )
    others = [size for dim, size in enumerate(leading) if dim not in job.dims]
    bags = table.view(*others, -1, *channels).narrow(len(others), 0, job.reduced[job.dims[0]])
    result = bags.movedim(len(others), job.dims[0]).reshape(job.reduced)
    return (result / groups.divisor() if job.how == "mean" and not half else result).contiguous()
