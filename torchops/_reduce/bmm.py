"""Masked and weighted sums on the CPU, as a batched matrix product.

Each row's mask or weights, as a ``(1, T)`` vector, multiplies that row's ``(T, C)`` matrix. That
reads the input once, and copies nothing. A matrix product adds its terms in sequence, so a long row
is cut into runs to keep the rounding error small. If the batch dim is reduced too, the rows' sums
are then added up.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from torchops._core import masks, runtime, tensors
from torchops._core.accuracy import MAX_SEQUENTIAL_TERMS
from torchops._reduce.groups import Groups
from torchops._reduce.job import Job, MatrixLayout

# When it adds along contiguous memory, a matrix product keeps at least this many partial sums.
VECTOR_LANES = 16


def run_length(matrices: MatrixLayout) -> int:
    """Return how many positions one matrix product can add up accurately."""
    return MAX_SEQUENTIAL_TERMS * (VECTOR_LANES if matrices.length_stride == 1 else 1)


def _shape_without_channels(job: Job) -> list[int]:
    """Return the input's shape, with a size of 1 in each channel dim."""
    return [size if dim == 0 or dim in job.dims else 1 for dim, size in enumerate(job.shape)]


def sum_or_mean(
    job: Job, groups: Groups, input: Tensor, weights: Tensor | None, center: None
) -> Any:
    """Return each group's sum or mean, or ``NotImplemented`` if the result holds a NaN.

    The padding is multiplied by 0, which gives NaN if it holds a NaN or an infinity. Another kernel
    must then do the job.
    """
    assert job.matrices is not None
    if not runtime.has_exact_matmul():
        return NotImplemented
    mask: Any = groups.mask()  # A job without weights is only sent here if it has a mask.
    factors = masks.as_bytes(mask) if weights is None else groups.fill(weights)
    batch, length = job.matrices.batch, job.matrices.length
    if factors.numel() != batch * length:
        factors = factors.expand(*_shape_without_channels(job))
    vectors = factors.type(job.dtype).reshape(batch, 1, length)
    matrices = job.matrices.view(input)
    runs = math.ceil(length / run_length(job.matrices))
    with runtime.without_autocast(matrices):
        if runs == 1:
            result = torch.bmm(vectors, matrices)
        else:
            run_sums = map(torch.bmm, vectors.tensor_split(runs, 2), matrices.tensor_split(runs, 1))
            result = functools.reduce(Tensor.add_, run_sums)
    reduces_batch = job.dims[0] == 0
    if reduces_batch:
        result = result.sum(0, True)
    if tensors.may_hold_nan(result):
        return NotImplemented
    if job.reduction == "mean":
        result.div_(vectors.sum((0, 2) if reduces_batch else 2, True).clamp_min_(1))
    return result.view(*job.reduced_shape)


def dot_over_channels(job: Job, input: Tensor, grad: Tensor) -> Tensor:
    """Return ``input * grad`` summed over the channels, where ``grad`` has the result's shape.

    Positions are not mixed, so a NaN in the padding stays at its own position.
    """
    matrices = job.matrices
    assert matrices is not None
    vectors = grad.reshape(-1, 1, matrices.channels).expand(matrices.batch, -1, -1)
    with runtime.without_autocast(input):
        products = torch.bmm(vectors, matrices.view(input).mT)
    return products.view(*_shape_without_channels(job))
