"""Sums of listed rows by ``embedding_bag``, which adds in registers and copies nothing."""

import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchops._core.accuracy import MAX_SEQUENTIAL_TERMS
from torchops._core.runs import add_bags, add_in_runs
from torchops._reduce.bags import Bags, make_bags, row_weights, shaped
from torchops._reduce.groups import Groups
from torchops._reduce.job import Job

# Half precision is added up in one float32 run, whose error must stay far below its last bit.
MAX_HALF_TERMS = 2**11


def total(job: Job, groups: Groups, input: Tensor, weights: Tensor | None, _: None) -> Tensor:
    bags = make_bags(job, groups, input)
    if job.dtype != job.acc_dtype:
        return _half_total(job, bags)
    table, rows, bounds, _places = bags
    factors = None if weights is None else row_weights(job, bags, weights)
    add = add_bags if job.length <= MAX_SEQUENTIAL_TERMS else add_in_runs
    result = add(table, rows, bounds, factors)
    if job.how == "mean":
        counts = np.maximum(bounds[1:] - bounds[:-1], 1)[:, None]
        result.div_(torch.from_numpy(counts.astype(f"f{table.itemsize}")))
    return shaped(job, result)


@functools.cache
def _parts(dtype: torch.dtype, scale: int) -> np.ndarray:
    """For each ``n``, two values of ``dtype`` that add up to ``scale / n``, in one int32."""
    exact = torch.from_numpy(scale / np.maximum(np.arange(MAX_HALF_TERMS + 1), 1))
    high = exact.to(dtype)
    parts = [each.view(torch.int16).numpy() for each in (high, (exact - high).to(dtype))]
    return np.stack(parts, 1).view(np.int32).ravel()


def _half_total(job: Job, bags: Bags) -> Any:
    """The operator rounds before anyone could divide, so a mean is a weighted sum.

    One half-precision weight is too coarse: each row is listed twice, with a high and a low part
    of ``1 / n``.
    """
    table, rows, bounds, _ = bags
    counts = bounds[1:] - bounds[:-1]
    most = int(counts.max())
    if most > MAX_HALF_TERMS:
        return NotImplemented
    if job.how == "sum":
        return shaped(job, add_bags(table, rows, bounds, None))
    # Without this power of two, the low part would underflow in float16.
    scale = 2 ** max(most.bit_length() - 3, 0) if table.dtype == torch.float16 else 1
    parts = _parts(table.dtype, scale)[counts].repeat(counts)
    weights = torch.from_numpy(parts.view(np.int16)).view(table.dtype)
    result = add_bags(table, rows.repeat(2), bounds * 2, weights)
    if not math.isfinite(result.sum(dtype=torch.float32)):  # the scale overflowed, or inf - inf
        return NotImplemented
    return shaped(job, result if scale == 1 else result.mul_(1 / scale))
