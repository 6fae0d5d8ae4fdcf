"""Sums and means on the CPU by ``embedding_bag``, which adds in registers and copies nothing.

The input is viewed as a table, and each group is a *bag*: the list of the rows that it keeps. So
the padding is never read.
"""

import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchops._core.accuracy import MAX_SEQUENTIAL_TERMS
from torchops._core.bag_sums import add_bags, add_in_runs
from torchops._reduce.bags import Bags, as_result, make_bags, row_weights
from torchops._reduce.groups import Groups
from torchops._reduce.job import Job

# A half-precision bag is added up in sequence, in float32. With at most this many terms, the error
# of that sum stays far below the last bit of the result.
MAX_HALF_TERMS = 2**11


def sum_or_mean(
    job: Job, groups: Groups, input: Tensor, weights: Tensor | None, center: None
) -> Tensor:
    """Return each group's sum, which may be weighted, or its mean."""
    bags = make_bags(job, groups, input)
    if job.dtype != job.acc_dtype:
        return _half_sum_or_mean(job, bags)
    table, rows, offsets, _ = bags
    per_sample_weights = None if weights is None else row_weights(job, bags, weights)
    add = add_bags if job.length <= MAX_SEQUENTIAL_TERMS else add_in_runs
    result = add(table, rows, offsets, per_sample_weights)
    if job.reduction == "mean":
        counts = np.maximum(offsets[1:] - offsets[:-1], 1)[:, None]
        result.div_(torch.from_numpy(counts.astype(f"f{table.itemsize}")))
    return as_result(job, result)


@functools.cache
def _split_reciprocals(dtype: torch.dtype, scale: int) -> np.ndarray:
    """Return, for each count ``n``, two values of a half ``dtype`` that add up to ``scale / n``.

    Each pair is packed into one int32, so that NumPy can index and repeat it as one element.
    """
    exact = torch.from_numpy(scale / np.maximum(np.arange(MAX_HALF_TERMS + 1), 1))
    high = exact.to(dtype)
    low = (exact - high).to(dtype)
    pairs = np.stack([high.view(torch.int16).numpy(), low.view(torch.int16).numpy()], 1)
    return pairs.view(np.int32).ravel()


def _half_sum_or_mean(job: Job, bags: Bags) -> Any:
    """Return each bag's sum or mean in half precision, rounded only once, or ``NotImplemented``.

    The operator rounds a sum before it could be divided, so a mean is taken as a sum with the
    weights ``1 / n``. One half-precision weight would be too coarse, so each row is listed twice:
    with the high part of ``1 / n``, and with its low part.
    """
    table, rows, offsets, _ = bags
    counts = offsets[1:] - offsets[:-1]
    max_count = int(counts.max())
    if max_count > MAX_HALF_TERMS:
        return NotImplemented
    if job.reduction == "sum":
        return as_result(job, add_bags(table, rows, offsets, None))
    # Without this power of two, the low part would underflow in float16.
    scale = 2 ** max(max_count.bit_length() - 3, 0) if table.dtype == torch.float16 else 1
    weight_pairs = _split_reciprocals(table.dtype, scale)[counts].repeat(counts)
    weights = torch.from_numpy(weight_pairs.view(np.int16)).view(table.dtype)
    result = add_bags(table, rows.repeat(2), offsets * 2, weights)
    # The scale may have overflowed, or an infinity times a negative low part may have made NaN.
    if not math.isfinite(result.sum(dtype=torch.float32)):
        return NotImplemented
    return as_result(job, result if scale == 1 else result.mul_(1 / scale))
