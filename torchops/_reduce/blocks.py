"""Masked reductions on pieces that fit the cache, after cutting off each row's outer padding."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import mse_loss

from torchops._core import dtypes, layout, runtime, shapes, tensors
from torchops._core.shapes import Dims
from torchops._reduce import reference
from torchops._reduce.bitwise import filled
from torchops._reduce.groups import Groups
from torchops._reduce.job import DEVIATIONS, MOMENTS, SQUARES, Job, unchanged

# Elements in a block. Smaller ones pay more for Python, and larger ones fall out of the cache.
BLOCK_NUMEL = 2**20
# A row of fewer elements is reduced faster with its padding than Python can cut that off.
_MIN_CROPPED_ROW = 2**17
# Blocks across a reduced dim leave partial results, which must stay small beside the input.
_MIN_PARTIAL_LENGTH = 32
# Looking for padding pays only in a mask that is this many times smaller than the input.
_MIN_INPUT_PER_MASK = 8
# max_pool2d is vectorised over this many channels.
_MIN_POOLED_CHANNELS = 16

Partial: TypeAlias = Sequence[Tensor]
Operands: TypeAlias = Sequence[Any]  # the input and its mask, then tensors of its rank or None


class _Reduction(NamedTuple):
    dims: Dims
    # (*operands, position of the block's start) -> results with dims kept
    block: Callable[..., Partial]
    # (results of several blocks side by side along a reduced dim, that dim) -> one result
    join: Callable[[Partial, int], Partial]
    # Whether `block` makes a temporary even where there is no mask.
    copies: bool


def _run(reduction: _Reduction, *operands: Any) -> Partial:
    input, mask, dims = operands[0], operands[1], reduction.dims
    batch, dim = shapes.batch_dim(input.ndim, dims), dims[0]
    if mask is None or batch is None or not _worth_cropping(input, mask, batch, dim):
        return _in_blocks(reduction, operands, 0)

    inner, jobs = math.prod([input.shape[d] for d in dims[1:]]), []
    rows = tensors.split(operands, batch, input.shape[batch], 1)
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
    spans = zip(start.tolist(), length.tolist(), (whole.sum(1) == length).tolist(), strict=True)
    return list(spans) * (input.shape[batch] // len(start))


def _side_by_side(results: list[Partial], dim: int) -> Partial:
    with runtime.without_autocast(results[0][0]):
        return [torch.cat(parts, dim) for parts in zip(*results, strict=True)]


def _in_blocks(reduction: _Reduction, operands: Operands, position: int) -> Partial:
    input, dims = operands[0], reduction.dims
    shape, total = input.shape, input.numel()
    if total < 2 * BLOCK_NUMEL or (operands[1] is None and not reduction.copies):
        return reduction.block(*operands, position)

    # Cutting only the outermost reduced dim keeps the blocks in row-major order.
    choices = [d for d, size in enumerate(shape) if size > 1 and d not in dims]
    pooled = [d for d in dims if shape[d] > 1][:1]
    if pooled and (not choices or BLOCK_NUMEL * shape[pooled[0]] >= _MIN_PARTIAL_LENGTH * total):
        choices += pooled
    dim = max(choices, key=input.stride)
    step = -(-shape[dim] // -(-total // BLOCK_NUMEL))
    stride = step * math.prod([shape[d] for d in dims if d > dim]) if dim in dims else 0
    pieces = enumerate(tensors.split(operands, dim, shape[dim], step))
    joined = _side_by_side(
        [_in_blocks(reduction, p, position + i * stride) for i, p in pieces], dim
    )
    return reduction.join(joined, dim) if dim in dims else joined


def _block_sum(terms: Tensor, dims: Dims, dtype: torch.dtype) -> Tensor:
    """Threads share one row by its columns, though each holds a run of its positions in cache."""
    dim, threads = dims[0], torch.get_num_threads()
    one_row = len(dims) == 1 and terms.shape[:dim].numel() == 1
    if not one_row or terms.stride(dim) == 1 or terms.shape[dim] % threads:
        return reference.accurate_sum(terms, dims, dtype)
    return terms.unflatten(dim, (threads, -1)).sum(dim + 1).sum(dim, True)


def _sums(
    job: Job, groups: Groups, input: Tensor, weights: Tensor | None, center: Tensor | None
) -> Any:
    dims, acc_dtype, functions = job.dims, job.acc_dtype, (job.terms or DEVIATIONS).functions

    def block(
        input: Tensor, mask: Tensor | None, weights: Tensor | None, center: Tensor | None, _: int
    ) -> Partial:
        values, pending = tensors.to(input, acc_dtype), functions
        if job.terms is SQUARES and center is not None:  # in one pass
            values = mse_loss(values, center.expand_as(values), reduction="none")
            pending = (unchanged,)
        elif center is not None:
            values = torch.sub(values, center, out=None if values is input else values)
        sums: list[Tensor] = []
        for function in pending:
            terms = function(values, out=values if function is functions[-1] else None)
            terms = terms if weights is None else terms * tensors.to(weights, acc_dtype)
            if mask is not None and terms.shape == job.shape and job.terms is not None:
                sums.append(groups.reduce(terms, "sum"))  # the table knows one block best
                continue
            # The square of padding that was just cleared is 0 already.
            if mask is not None and (terms is not values or not sums or job.terms is not MOMENTS):
                terms = filled(terms, mask, out=None if terms is input else terms)
            sums.append(_block_sum(terms, dims, acc_dtype))
        return sums

    copies = job.dtype != acc_dtype or weights is not None or center is not None
    reduction = _Reduction(dims, block, lambda parts, d: [p.sum(d, True) for p in parts], copies)
    center = None if center is None else tensors.to(center, acc_dtype)
    sums = _run(reduction, input, groups.mask(), weights, center)
    if job.terms is not None:
        return sums
    return sums[0].div_(groups.divisor()) if job.how == "mean" else sums[0]


def _extreme(job: Job, groups: Groups, input: Tensor) -> Tensor:
    best, fill = getattr(torch, job.how), dtypes.identity(job.how, job.dtype)
    reduction = _Reduction(
        job.dims,
        lambda input, mask, _: [best(filled(input, mask, fill), job.dims, True)],
        lambda parts, dim: [best(parts[0], dim, True)],
        copies=False,
    )
    return _run(reduction, input, groups.mask())[0]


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
    return reference.first_best(input, dims, largest)


def _arg_extreme(job: Job, groups: Groups, input: Tensor) -> Tensor:
    dims, largest, fill = job.dims, job.how == "argmax", dtypes.identity(job.how, job.dtype)

    def block(input: Tensor, mask: Tensor | None, start: int) -> Partial:
        values, position = _first_best(filled(input, mask, fill), dims, largest)
        return values, position + start if start else position

    def join(parts: Partial, dim: int) -> Partial:
        values, which = reference.first_best(parts[0], (dim,), largest)
        return values, parts[1].gather(dim, which)

    reduction = _Reduction(dims, block, join, copies=len(dims) > 1 or not largest)
    return reference.fix_argmax_on_padding(job, groups, _run(reduction, input, groups.mask())[1])


def reduce(
    job: Job, groups: Groups, input: Tensor, weights: Tensor | None, center: Tensor | None
) -> Any:
    if job.how in ("sum", "mean"):
        return _sums(job, groups, input, weights, center)
    return (_extreme if job.how in ("amax", "amin") else _arg_extreme)(job, groups, input)
