"""A contiguous ``(B, T, C)`` batch with a ``(B, T)`` mask, in the fewest operator calls.

Each hopes that no row is empty and that padding holds no NaN, and declines if that was wrong.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchops._core import layout, runtime, tensors
from torchops._reduce.job import Job


def mean(job: Job, groups: Any, input: Tensor, *_: None) -> Any:
    if torch.is_autocast_enabled("cpu") or not runtime.has_exact_matmul():
        return NotImplemented
    vectors = groups.rows_mask().type(job.acc_dtype).unsqueeze_(1)
    matrices = input if job.dtype == job.acc_dtype else input.type(job.acc_dtype)
    result = torch.bmm(vectors, matrices).div_(vectors.sum(2, True))
    return result if torch.equal(result, result) else NotImplemented


def extreme(job: Job, groups: Any, input: Tensor, *_: None) -> Any:
    """Clamping to infinite bounds is vectorised, where selecting is not."""
    bound = math.inf if job.how == "amax" else -math.inf
    limits = tensors.to(torch.where(groups.mask(), bound, -bound), job.dtype)
    if job.how == "amax":
        result = torch.minimum(input, limits).amax(1, True)
    else:
        result = torch.maximum(input, limits).amin(1, True)
    return result if torch.equal(result, result) else NotImplemented


def end(job: Job, groups: Any, input: Tensor) -> Any:
    """Its work goes with the mask and the result, so it serves a large input too."""
    rows, length, channels = job.shape
    kept = layout.array(groups.rows_mask())
    if job.how == "last":
        places = np.arange(length - 1, rows * length, length) - kept[:, ::-1].argmax(1)
    else:
        places = np.arange(0, rows * length, length) + kept.argmax(1)
    if np.count_nonzero(kept.take(places)) < rows:
        return NotImplemented
    return input.view(-1, 1, channels).index_select(0, torch.from_numpy(places))
