"""Masked sums as a batched matrix product, which reads the input once and copies nothing."""

import functools
import math

import torch
from torch import Tensor

from torchops import _runtime, _shapes
from torchops._cpu import sparse
from torchops._shapes import Dims

# Along contiguous memory a product keeps 16 or more partial sums, so its runs can be that much
# longer than those that are added in sequence.
_LANES = 16
# With fewer channels, or more runs, the blocks are faster.
CHANNELS = 4
_MOST_RUNS = 32
# bmm multiplies matrices of fewer elements one value at a time. The blocks then win, unless memory
# runs are too short for their vectors too.
_SCALAR_PRODUCT = 400


def _matrices(input: Tensor, dims: Dims) -> Tensor | None:
    """``input`` as ``(batch, positions, channels)``, if a product can read that without a copy."""
    rank, first, last = input.ndim, dims[0], dims[-1]
    if first == 0 or last - first + 1 != len(dims) or (first == 1) == (last == rank - 1):
        return None
    if rank > 3:
        cut = last + 1 if first == 1 else first
        halves = range(1, cut), range(cut, rank)
        if not all([_shapes.are_flat(input.shape, input.stride(), half) for half in halves]):
            return None
        input = input.flatten(cut).flatten(1, cut - 1)
    (_, rows, columns), (_, down, across) = input.shape, input.stride()
    if not ((across == 1 and down >= columns) or (down == 1 and across >= rows)):
        return None
    return input if first == 1 else input.mT


def weighted_sum(input: Tensor, factors: Tensor, dims: Dims) -> Tensor | None:
    """``sum(input * factors)``, or None where this way cannot give it.

    A factor of 0 does not hide a NaN or an inf, so only a finite result counts.
    """
    matrices = _matrices(input, dims)
    if matrices is None or not _runtime.has_exact_matmul():
        return None
    rows, length, channels = matrices.shape
    shape = input.shape
    wanted = tuple([size if d == 0 or d in dims else 1 for d, size in enumerate(shape)])
    run = sparse.RUN * _LANES if matrices.stride(1) == 1 else sparse.RUN
    if channels < CHANNELS or length > run * _MOST_RUNS:
        return None
    if length * channels < _SCALAR_PRODUCT and channels >= _LANES and matrices.stride(2) == 1:
        return None
    if factors.shape != wanted:
        if any([ours > most for ours, most in zip(factors.shape, wanted, strict=True)]):
            return None
        factors = factors.expand(wanted)
    if factors.dtype == torch.bool and factors.numel() > 2**12:
        factors = factors.view(torch.uint8)  # which converts ten times faster
    vectors = factors.to(input.dtype).reshape(rows, 1, length)

    with _runtime.without_autocast(input):
        if length <= run:
            result = torch.bmm(vectors, matrices)
        else:
            runs = -(-length // run)
            parts = map(torch.bmm, vectors.tensor_split(runs, 2), matrices.tensor_split(runs, 1))
            result = functools.reduce(torch.add, parts)
    if not math.isfinite(result.sum()):
        return None
    return result.view(*_shapes.resized(shape, dims, [1] * len(dims)))
