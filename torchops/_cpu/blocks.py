"""Runs a reduction on pieces that fit the cache, after cutting off each row's outer padding."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from torchops import _shapes
from torchops._cpu import layout
from torchops._shapes import Dims

# Elements in a block. Smaller ones pay more for Python, and larger ones fall out of the cache.
BLOCK = 2**20
# A row of fewer elements is reduced faster with its padding than Python can cut that off.
CROPPED_ROW = 2**17
# Blocks across a pooled dim leave partial results, which must stay small beside the input.
_SHORTEST_RUN = 32
# Looking for padding pays only in a mask that is this many times smaller than the input.
_SMALL_MASK = 8

Partial: TypeAlias = tuple[Tensor, ...]
Operands: TypeAlias = Sequence[Tensor | None]


class Reduction(NamedTuple):
    dims: Dims
    # (input, mask, *other operands, position of the block's start) -> results with dims kept
    block: Callable[..., Partial]
    # (results of several blocks side by side along a pooled dim, that dim) -> one result
    join: Callable[[Partial, int], Partial]
    # Whether `block` makes a temporary even where there is no mask.
    copies: bool


def run(
    reduction: Reduction, input: Tensor, mask: Tensor | None, *others: Tensor | None
) -> Partial:
    operands = (input, mask, *others)
    if input.numel() < min(BLOCK, CROPPED_ROW):
        return reduction.block(*operands, 0)
    dims = reduction.dims
    batch = _shapes.batch_dim(input.ndim, dims)
    if mask is None or batch is None or not _worth_cropping(input, mask, batch, dims[0]):
        return _in_blocks(reduction, operands, 0)

    dim, inner = dims[0], math.prod([input.shape[d] for d in dims[1:]])
    rows = zip(*[_split(t, 1, batch, input.shape[batch]) for t in operands], strict=True)
    results = []
    for row, (start, length, solid) in zip(rows, _spans(input, mask, batch, dim), strict=True):
        pieces = [row[0], None if solid else row[1], *row[2:]]
        cropped = [
            t if t is None or t.shape[dim] == 1 else t.narrow(dim, start, length) for t in pieces
        ]
        results.append(_in_blocks(reduction, cropped, start * inner))
    return _side_by_side(results, batch)


def _worth_cropping(input: Tensor, mask: Tensor, batch: int, dim: int) -> bool:
    total = input.numel()
    large_rows = total >= CROPPED_ROW * input.shape[batch]
    return large_rows and mask.shape[dim] > 1 and mask.numel() * _SMALL_MASK <= total


def _spans(input: Tensor, mask: Tensor, batch: int, dim: int) -> list[tuple[int, int, bool]]:
    """For each row: where its kept range along ``dim`` starts, its length, whether all is kept."""
    rest = tuple(d for d in range(mask.ndim) if d not in (batch, dim))
    array = layout.array(mask)
    some, whole = np.asarray(array.any(rest)), np.asarray(array.all(rest))
    if dim < batch:
        some, whole = some.T, whole.T
    start = some.argmax(1)
    length = some.shape[1] - some[:, ::-1].argmax(1) - start
    spans = list(
        zip(start.tolist(), length.tolist(), (whole.sum(1) == length).tolist(), strict=True)
    )
    return spans * (input.shape[batch] // len(spans))


def _split(tensor: Tensor | None, step: int, dim: int, size: int) -> Operands:
    if tensor is None or tensor.shape[dim] == 1:
        return [tensor] * -(-size // step)
    return tensor.split(step, dim)


def _side_by_side(results: list[Partial], dim: int) -> Partial:
    return tuple([torch.cat(parts, dim) for parts in zip(*results, strict=True)])


def _in_blocks(reduction: Reduction, operands: Operands, position: int) -> Partial:
    input, dims = operands[0], reduction.dims
    assert input is not None
    shape, total = input.shape, input.numel()
    if total <= BLOCK or (operands[1] is None and not reduction.copies):
        return reduction.block(*operands, position)

    # Cutting only the outermost pooled dim keeps the blocks in row-major order.
    choices = [d for d, size in enumerate(shape) if size > 1 and d not in dims]
    pooled = [d for d in dims if shape[d] > 1][:1]
    if pooled and (not choices or BLOCK * shape[pooled[0]] >= _SHORTEST_RUN * total):
        choices += pooled
    dim = max(choices, key=input.stride)
    step = -(-shape[dim] // -(-total // BLOCK))
    stride = step * math.prod([shape[d] for d in dims if d > dim]) if dim in dims else 0
    pieces = zip(*[_split(t, step, dim, shape[dim]) for t in operands], strict=True)
    results = [_in_blocks(reduction, p, position + i * stride) for i, p in enumerate(pieces)]
    joined = _side_by_side(results, dim)
    return reduction.join(joined, dim) if dim in dims else joined
