"""Sums of listed rows by ``embedding_bag`` on an accelerator, with no value read and no atomics.

It adds each bag in sequence, so long bags are cut into runs, whose sums are the next level's rows.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from torchops._core import dtypes, tensors
from torchops._core.accuracy import MAX_SEQUENTIAL_TERMS
from torchops._reduce.embedding_bag import MAX_HALF_TERMS
from torchops._reduce.groups import Groups
from torchops._reduce.job import Job


def _bags(job: Job, groups: Groups) -> tuple[Tensor | None, Tensor]:
    """The order of each row's positions, and where its bags start. The last is for the rest."""
    (dim,), order = job.dims, groups.sequence()
    counts = groups.count().expand(*job.reduced[: dim + 1], *[1] * (len(job.shape) - dim - 1))
    ends = counts.reshape(-1, job.reduced[dim]).cumsum(1)
    starts = torch.nn.functional.pad(ends, (1, 0))
    if len(starts) > 1:
        starts = starts + job.length * torch.arange(len(starts), device=job.device)[:, None]
    return order, starts.flatten()


def total(job: Job, groups: Groups, input: Tensor, weights: Tensor | None, _: None) -> Tensor:
    (dim,), table = job.dims, input.detach().reshape(-1, math.prod(job.shape[job.dims[0] + 1 :]))
    leading, count = job.shape[: dim + 1], job.numel // table.shape[1]
    # Half precision is rounded with each bag's sum, so unless that is the end, it is widened.
    once = job.rounded and weights is None and job.length <= MAX_HALF_TERMS
    half = job.dtype in dtypes.HALVES and once
    if job.index_dims and job.dtype != job.acc_dtype and not half and 2 * len(table) > count:
        return NotImplemented  # the gathered tensor is smaller than a wider table
    order, starts = _bags(job, groups)

    def listed(values: Tensor) -> Tensor:
        values = values.expand(*leading, *values.shape[dim + 1 :])
        return (values if order is None else tensors.take(values, (order,), dim)).flatten()

    rows = groups.index
    if rows is None:
        rows = torch.arange(count, device=job.device).view(*leading, *[1] * (input.ndim - dim - 1))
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
    result = table.view(*leading[:-1], -1, *job.shape[dim + 1 :]).narrow(dim, 0, job.reduced[dim])
    return result / groups.divisor() if job.how == "mean" and not half else result.contiguous()
