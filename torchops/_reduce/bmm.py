"""Masked sums as a batched matrix product, which reads the input once and copies nothing."""

import functools
from typing import Any

import torch
from torch import Tensor

from torchops._core import masks, runtime, tensors
from torchops._core.accuracy import MAX_SEQUENTIAL_TERMS
from torchops._reduce.groups import Groups
from torchops._reduce.job import Job, Matrices

# Along contiguous memory a product keeps this many partial sums or more.
LANES = 16


def run_length(matrices: Matrices) -> int:
    """How many positions one product may add up."""
    return MAX_SEQUENTIAL_TERMS * (LANES if matrices.strides[1] == 1 else 1)


def _position_shape(job: Job) -> list[int]:
    return [size if dim == 0 or dim in job.dims else 1 for dim, size in enumerate(job.shape)]


def total(job: Job, groups: Groups, input: Tensor, weights: Tensor | None, _: None) -> Any:
    """A factor of 0 makes NaN of a NaN or an inf in padding, so such a result is declined."""
    assert job.matrices is not None
    if not runtime.has_exact_matmul():
        return NotImplemented
    mask: Any = groups.mask()  # which there is if there are no weights
    factors = masks.as_bytes(mask) if weights is None else groups.fill(weights)
    if factors.numel() != job.shape[0] * job.length:
        factors = factors.expand(*_position_shape(job))
    vectors = factors.type(job.dtype).reshape(job.shape[0], 1, job.length)
    matrices, runs = input.as_strided(*job.matrices), -(-job.length // run_length(job.matrices))
    with runtime.without_autocast(matrices):
        if runs == 1:
            result = torch.bmm(vectors, matrices)
        else:
            parts = map(torch.bmm, vectors.tensor_split(runs, 2), matrices.tensor_split(runs, 1))
            result = functools.reduce(Tensor.add_, parts)
    if tensors.may_hold_nan(result):
        return NotImplemented
    if job.how == "mean":
        result.div_(vectors.sum(2, True).clamp_min_(1))
    return result.view(*job.reduced)


def weights_gradient(job: Job, input: Tensor, grad: Tensor) -> Tensor:
    """``sum(input * grad)`` over the channels. A NaN in padding stays at its own position."""
    assert job.matrices is not None
    rows, _, channels = job.matrices.shape
    with runtime.without_autocast(input):
        products = torch.bmm(grad.reshape(rows, 1, channels), input.as_strided(*job.matrices).mT)
    return products.view(*_position_shape(job))
