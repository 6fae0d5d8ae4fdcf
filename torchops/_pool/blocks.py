"""Masked reductions on pieces that fit the cache, after cutting off each row's outer padding."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from torchops._core import dtypes, layout, masks, runtime, tensors
from torchops._core.shapes import Dims
from torchops._pool import portable
from torchops._pool.fill import fill_padding
from torchops._pool.groups import Groups, Terms, squared
from torchops._pool.plan import batch_dim

# Elements in a block. Smaller ones pay more for Python, and larger ones fall out of the cache.
BLOCK_NUMEL = 2**20
# A row of fewer elements is reduced faster with its padding than Python can cut that off.
_MIN_CROPPED_ROW = 2**17
# Blocks across a pooled dim leave partial results, which must stay small beside the input.
_MIN_PARTIAL_LENGTH = 32
# Looking for padding pays only in a mask that is this many times smaller than the input.
_MIN_INPUT_PER_MASK = 8
# max_pool2d is vectorised over this many channels.
_MIN_POOLED_CHANNELS = 16

Partial: TypeAlias = Sequence[Tensor]
Operands: TypeAlias = Sequence[Any]  # the input, then tensors of its rank or None


class _Reduction(NamedTuple):
    dims: Dims
    # (input, mask, *other operands, position of the block's start) -> results with dims kept
    block: Callable[..., Partial]
    # (results of several blocks side by side along a pooled dim, that dim) -> one result
    join: Callable[[Partial, int], Partial]
    # Whether `block` makes a temporary even where there is no mask.
    copies: bool


def split(operands: Operands, dim: int, step: int) -> Iterator[Operands]:
    """The operands in pieces of ``step`` along ``dim``. One that broadcasts there is repeated."""
    count = -(-operands[0].shape[dim] // step)
    pieces = [
        [t] * count if t is None or t.shape[dim] == 1 else t.split(step, dim) for t in operands
    ]
    return zip(*pieces, strict=True)


def _run(reduction: _Reduction, *operands: Any) -> Partial:
    input, mask, dims = operands[0], operands[1], reduction.dims
    batch = batch_dim(input.ndim, dims)
    if mask is None or batch is None or not _worth_cropping(input, mask, batch, dims[0]):
        return _in_blocks(reduction, operands, 0)

    dim, inner = dims[0], math.prod([input.shape[d] for d in dims[1:]])
    rows, jobs = split(operands, batch, 1), []
    for row, (start, length, solid) in zip(rows, _spans(input, mask, batch, dim), strict=True):
        pieces = [row[0], None if solid else row[1], *row[2:]]
        cropped = [
            t if t is None or t.shape[dim] == 1 else t.narrow(dim, start, length) for t in pieces
        ]
        jobs.append((cropped, start * inner))
    # The views come first, since Python is several times slower once a block has filled the cache.
    return _side_by_side([_in_blocks(reduction, *job) for job in jobs], batch)


def _worth_cropping(input: Tensor, mask: Tensor, batch: int, dim: int) -> bool:
    total = input.numel()
    large_rows = total >= _MIN_CROPPED_ROW * input.shape[batch]
    return large_rows and mask.shape[dim] > 1 and mask.numel() * _MIN_INPUT_PER_MASK <= total


def _spans(input: Tensor, mask: Tensor, batch: int, dim: int) -> list[tuple[int, int, bool]]:
    """For each row: where its kept range along ``dim`` starts, its length, whether all is kept."""
    rest = tuple(d for d in range(mask.ndim) if d not in (batch, dim))
    array = layout.array(mask).view(np.uint8) != 0
    some, whole = np.asarray(array.any(rest)), np.asarray(array.all(rest))
    if dim < batch:
        some, whole = some.T, whole.T
    start = some.argmax(1)
    length = some.shape[1] - some[:, ::-1].argmax(1) - start
    spans = list(
        zip(start.tolist(), length.tolist(), (whole.sum(1) == length).tolist(), strict=True)
    )
    return spans * (input.shape[batch] // len(spans))


def _side_by_side(results: list[Partial], dim: int) -> Partial:
    with runtime.without_autocast(results[0][0]):
        return [torch.cat(parts, dim) for parts in zip(*results, strict=True)]


def _in_blocks(reduction: _Reduction, operands: Operands, position: int) -> Partial:
    input, dims = operands[0], reduction.dims
    shape, total = input.shape, input.numel()
    if total < 2 * BLOCK_NUMEL or (operands[1] is None and not reduction.copies):
        return reduction.block(*operands, position)

    # Cutting only the outermost pooled dim keeps the blocks in row-major order.
    choices = [d for d, size in enumerate(shape) if size > 1 and d not in dims]
    pooled = [d for d in dims if shape[d] > 1][:1]
    if pooled and (not choices or BLOCK_NUMEL * shape[pooled[0]] >= _MIN_PARTIAL_LENGTH * total):
        choices += pooled
    dim = max(choices, key=input.stride)
    step = -(-shape[dim] // -(-total // BLOCK_NUMEL))
    stride = step * math.prod([shape[d] for d in dims if d > dim]) if dim in dims else 0
    pieces = enumerate(split(operands, dim, step))
    joined = _side_by_side(
        [_in_blocks(reduction, p, position + i * stride) for i, p in pieces], dim
    )
    return reduction.join(joined, dim) if dim in dims else joined


def _join_sums(parts: Partial, dim: int) -> Partial:
    return [part.sum(dim, True) for part in parts]


def _summed(groups: Groups, block: Callable[..., Partial], center: Tensor | None = None) -> Partial:
    plan = groups.plan
    copies = plan.dtype != plan.wide or groups.weights is not None or center is not None
    reduction = _Reduction(plan.dims, block, _join_sums, copies)
    return _run(reduction, groups.input, groups.mask(), groups.weights, center)


def total(groups: Groups, mean: bool) -> Tensor:
    """Fill each block's padding with zeros, and add it up."""
    dims, wide = groups.plan.dims, groups.plan.wide

    def block(input: Tensor, mask: Tensor | None, weights: Tensor | None, *_: Any) -> Partial:
        terms = fill_padding(input, mask)
        if weights is not None:
            terms = terms * fill_padding(weights, mask).to(wide)
        return [portable.accurate_sum(terms, dims, wide)]

    (result,) = _summed(groups, block)
    return result.div_(groups.divisor()) if mean else result


def _block_sum(groups: Groups, terms: Tensor, mask: Any, weights: Any) -> Tensor:
    """By the sum's own table, unless there is nothing to choose."""
    if mask is None and weights is None:
        return portable.accurate_sum(terms, groups.plan.dims, terms.dtype)
    return groups.part(terms, mask, weights).sum()


def widened_total(groups: Groups, mean: bool) -> Tensor:
    """Convert each block, and leave it to the kernels for that dtype."""

    def block(input: Tensor, mask: Tensor | None, weights: Tensor | None, *_: Any) -> Partial:
        return [_block_sum(groups, input.to(groups.plan.wide), mask, weights)]

    (result,) = _summed(groups, block)
    return result.div_(groups.divisor()) if mean else result


def centered_sums(groups: Groups, center: Tensor, terms: Terms) -> list[Tensor]:
    """Each block's terms overwrite one another in the cache, and the sum's kernels add them up."""

    def block(input: Tensor, mask: Any, weights: Any, center: Tensor, _: int) -> Partial:
        if terms is squared and input.dtype == center.dtype:  # which this does in one pass
            both = torch.nn.functional.mse_loss(input, center.expand_as(input), reduction="none")
            return [_block_sum(groups, both, mask, weights)]
        deviations = (
            input - center if input.dtype == center.dtype else input.to(center.dtype).sub_(center)
        )
        return [_block_sum(groups, each, mask, weights) for each in terms(deviations, True)]

    return list(_summed(groups, block, center.to(groups.plan.wide)))


def count(mask: Tensor, dims: Dims, dtype: torch.dtype) -> Tensor:
    """A sum first converts all of its input, so a block's is taken in a narrow dtype."""

    def block(mask: Tensor, *_: Any) -> Partial:
        return [masks.as_bytes(mask).sum(dims, True, dtype=torch.int32)]

    return _run(_Reduction(dims, block, _join_sums, copies=True), mask, None)[0].to(dtype)


def extreme(groups: Groups, largest: bool) -> Tensor:
    best, dims = torch.amax if largest else torch.amin, groups.plan.dims
    fill = dtypes.reduction_identity(groups.plan.dtype, largest)
    reduction = _Reduction(
        dims,
        lambda input, mask, _: [best(fill_padding(input, mask, fill), dims, True)],
        lambda parts, dim: [best(parts[0], dim, True)],
        copies=False,
    )
    return _run(reduction, groups.input.detach(), groups.mask())[0]


def _first_best(input: Tensor, dims: Dims, largest: bool) -> tuple[Tensor, Tensor]:
    """``max`` finds positions one value at a time. ``max_pool2d`` takes all channels at once."""
    flat, dim = tensors.merged(input, dims), dims[0]
    channels = flat.shape[dim + 1 :].numel()
    if channels >= _MIN_POOLED_CHANNELS and flat.is_floating_point() and flat.is_contiguous():
        length = flat.shape[dim]
        image = (flat if largest else -flat).view(-1, length, 1, channels).permute(0, 3, 1, 2)
        values, position = torch.nn.functional.max_pool2d(image, (length, 1), return_indices=True)
        if not values.isnan().any():  # among NaNs it picks the last
            shape = [1 if d in dims else size for d, size in enumerate(input.shape)]
            return (values if largest else -values).view(shape), position.view(shape)
    return portable.first_best(input, dims, largest)


def arg_extreme(groups: Groups, largest: bool) -> Tensor:
    dims, fill = groups.plan.dims, dtypes.reduction_identity(groups.plan.dtype, largest)

    def block(input: Tensor, mask: Tensor | None, start: int) -> Partial:
        values, position = _first_best(fill_padding(input, mask, fill), dims, largest)
        return values, position + start if start else position

    def join(parts: Partial, dim: int) -> Partial:
        values, which = portable.first_best(parts[0], (dim,), largest)
        return values, parts[1].gather(dim, which)

    reduction = _Reduction(dims, block, join, copies=len(dims) > 1 or not largest)
    position = _run(reduction, groups.input.detach(), groups.mask())[1]
    return portable.fix_argmax_on_padding(groups, position)
