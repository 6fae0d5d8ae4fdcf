"""Masked reductions of a padded batch on the CPU, a cache-sized block at a time.

Filling the padding and then reducing would write a copy of the whole input to memory, and read it
back. Here the input is cut into blocks, so that each block's temporaries stay in the cache. If the
rows of the batch are large, each row is first cropped to the range that its mask keeps, and most
padding is never read. Blocks that were cut along a reduced dim give partial results, which are then
combined.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import max_pool2d, mse_loss

from torchops._core import dtypes, layout, runtime, shapes, tensors
from torchops._core.shapes import Dims
from torchops._reduce import reference
from torchops._reduce.bitwise import fill_padding
from torchops._reduce.groups import Groups
from torchops._reduce.job import DEVIATIONS, MOMENTS, SQUARES, Job, unchanged

# A block has about this many elements. Smaller blocks spend more time in Python, and larger ones
# fall out of the cache.
BLOCK_NUMEL = 2**20
# A row with fewer elements is reduced with its padding in less time than Python takes to crop it.
_MIN_CROPPED_ROW = 2**17
# A block that is cut along a reduced dim has at least this length there, so that the partial
# results stay small beside the input.
_MIN_PARTIAL_LENGTH = 32
# Searching the mask for padding pays only if the input is this many times larger than the mask.
_MIN_INPUT_PER_MASK = 8
# max_pool2d is vectorised over this many channels.
_MIN_POOLED_CHANNELS = 16

# A block may have several results, such as two sums, or a maximum and its position.
Results: TypeAlias = Sequence[Tensor]
# These are the input, its mask and any further tensors of its rank. All but the input may be None.
Operands: TypeAlias = Sequence[Any]


class _Reduction(NamedTuple):
    """A reduction that can be worked out block by block.

    Attributes:
        dims: The reduced dims.
        reduce_block: It is called as ``reduce_block(*operands, start)``, where ``start`` is the
            block's first position in the reduced dims. Its results keep those dims.
        combine: It is called as ``combine(results, dim)``, with the results of several blocks
            concatenated along the reduced dim ``dim``, and returns the results of them all.
        always_copies: Whether ``reduce_block`` makes a temporary even if there is no mask.
    """

    dims: Dims
    reduce_block: Callable[..., Results]
    combine: Callable[[Results, int], Results]
    always_copies: bool


def _crop_and_reduce(
    reduction: _Reduction, input: Tensor, mask: Tensor | None, *others: Tensor | None
) -> Results:
    """Crop each row of the batch to the range that it keeps, if that pays, and reduce in blocks."""
    operands = (input, mask, *others)
    dim, *inner_dims = reduction.dims
    batch_dim = shapes.batch_dim(input.ndim, reduction.dims)
    if mask is None or batch_dim is None or not _cropping_pays(input, mask, batch_dim, dim):
        return _reduce_in_blocks(reduction, operands, start=0)

    # All views are made first, since Python is several times slower once a block fills the cache.
    inner_length = math.prod([input.shape[inner_dim] for inner_dim in inner_dims])
    rows = tensors.split_together(operands, batch_dim, input.shape[batch_dim], 1)
    kept_ranges = _kept_ranges(input, mask, batch_dim, dim)
    cropped_rows = []
    for row, (start, length, keeps_all) in zip(rows, kept_ranges, strict=True):
        row_input, row_mask, *row_others = row
        cropped = [
            tensor
            if tensor is None or tensor.shape[dim] == 1
            else tensor.narrow(dim, start, length)
            for tensor in (row_input, None if keeps_all else row_mask, *row_others)
        ]
        cropped_rows.append((cropped, start * inner_length))
    results = [_reduce_in_blocks(reduction, row, start) for row, start in cropped_rows]
    return _concatenate(results, batch_dim)


def _cropping_pays(input: Tensor, mask: Tensor, batch_dim: int, dim: int) -> bool:
    """Return whether the rows are large enough to crop, and the mask is small enough to search."""
    numel = input.numel()
    has_large_rows = numel >= _MIN_CROPPED_ROW * input.shape[batch_dim]
    return has_large_rows and mask.shape[dim] > 1 and mask.numel() * _MIN_INPUT_PER_MASK <= numel


def _kept_ranges(
    input: Tensor, mask: Tensor, batch_dim: int, dim: int
) -> list[tuple[int, int, bool]]:
    """Find each row's range along ``dim``, from its first kept position to its last.

    Returns:
        For each row, the range's start, its length, and whether the mask keeps all of the range.
    """
    other_dims = tuple(other for other in range(mask.ndim) if other not in (batch_dim, dim))
    is_kept = layout.to_numpy(mask).view(np.uint8) != 0  # A true bool may be any byte but 0.
    any_kept = np.asarray(is_kept.any(other_dims))
    all_kept = np.asarray(is_kept.all(other_dims))
    if dim < batch_dim:
        any_kept, all_kept = any_kept.T, all_kept.T
    starts = any_kept.argmax(1)
    lengths = any_kept.shape[1] - any_kept[:, ::-1].argmax(1) - starts
    keeps_all = all_kept.sum(1) == lengths
    ranges = list(zip(starts.tolist(), lengths.tolist(), keeps_all.tolist(), strict=True))
    return ranges * (input.shape[batch_dim] // len(ranges))  # One mask may serve all rows.


def _concatenate(block_results: list[Results], dim: int) -> Results:
    """Concatenate the corresponding results of several blocks along ``dim``."""
    with runtime.without_autocast(block_results[0][0]):
        return [torch.cat(parts, dim) for parts in zip(*block_results, strict=True)]


def _dim_to_cut(input: Tensor, dims: Dims) -> int:
    """Return the dim with the largest stride among those along which blocks may be cut."""
    shape = input.shape
    choices = [dim for dim, size in enumerate(shape) if size > 1 and dim not in dims]
    # Of the reduced dims only the outermost may be cut, which keeps the blocks in row-major order.
    outermost = next((dim for dim in dims if shape[dim] > 1), None)
    if outermost is not None:
        stays_long = BLOCK_NUMEL * shape[outermost] >= _MIN_PARTIAL_LENGTH * input.numel()
        if stays_long or not choices:
            choices.append(outermost)
    return max(choices, key=input.stride)


def _reduce_in_blocks(reduction: _Reduction, operands: Operands, start: int) -> Results:
    """Cut the operands until they fit the cache, and reduce each block.

    ``start`` is the position in the reduced dims at which these operands begin.
    """
    input, mask, *_ = operands
    numel = input.numel()
    if numel < 2 * BLOCK_NUMEL or (mask is None and not reduction.always_copies):
        return reduction.reduce_block(*operands, start)

    shape, dims = input.shape, reduction.dims
    dim = _dim_to_cut(input, dims)
    block_size = math.ceil(shape[dim] / math.ceil(numel / BLOCK_NUMEL))
    positions_per_block = 0
    if dim in dims:
        positions_per_block = block_size * math.prod(
            [shape[other] for other in dims if other > dim]
        )
    block_results = [
        _reduce_in_blocks(reduction, block, start + number * positions_per_block)
        for number, block in enumerate(
            tensors.split_together(operands, dim, shape[dim], block_size)
        )
    ]
    results = _concatenate(block_results, dim)
    return reduction.combine(results, dim) if dim in dims else results


def _sum_block(terms: Tensor, dims: Dims, dtype: torch.dtype) -> Tensor:
    """Add up a block, so that each thread reads the terms that its own cache holds.

    The operator that wrote the terms gave each thread a run of positions, but ``sum`` would divide
    a single row among the threads by its channels. So such a row is first summed run by run.
    """
    dim = dims[0]
    threads = torch.get_num_threads()
    is_one_row = len(dims) == 1 and terms.shape[:dim].numel() == 1
    if not is_one_row or terms.stride(dim) == 1 or terms.shape[dim] % threads:
        return reference.accurate_sum(terms, dims, dtype)
    return terms.unflatten(dim, (threads, -1)).sum(dim + 1).sum(dim, True)


def _add_partial_sums(sums: Results, dim: int) -> Results:
    """Combine the sums of blocks that lie side by side along ``dim``."""
    return [partial_sums.sum(dim, True) for partial_sums in sums]


def _sums(
    job: Job, groups: Groups, input: Tensor, weights: Tensor | None, center: Tensor | None
) -> Any:
    """Return each group's sum or mean or, if the job has terms, a list with each term's sum."""
    acc_dtype = job.acc_dtype
    all_functions = (job.terms or DEVIATIONS).functions

    def reduce_block(
        input: Tensor, mask: Tensor | None, weights: Tensor | None, center: Tensor | None, _: int
    ) -> Results:
        """Return the sums of one block. Temporaries are overwritten, but the input never is."""
        values = tensors.to(input, acc_dtype)
        functions = all_functions
        if job.terms is SQUARES and center is not None:
            # This operator subtracts and squares in one pass.
            values = mse_loss(values, center.expand_as(values), reduction="none")
            functions = (unchanged,)
        elif center is not None:
            values = torch.sub(values, center, out=None if values is input else values)
        sums: list[Tensor] = []
        for function in functions:
            terms = function(values, out=values if function is all_functions[-1] else None)
            if weights is not None:
                terms = terms * tensors.to(weights, acc_dtype)
            if mask is not None and terms.shape == job.shape and job.terms is not None:
                # The block is the whole input, whose plain masked sum may have a faster kernel.
                sums.append(groups.reduce(terms, "sum"))
                continue
            # The first sum of the moments cleared the padding in place, and its square is 0 too.
            is_cleared = job.terms is MOMENTS and terms is values and len(sums) > 0
            if mask is not None and not is_cleared:
                terms = fill_padding(terms, mask, out=None if terms is input else terms)
            sums.append(_sum_block(terms, job.dims, acc_dtype))
        return sums

    always_copies = job.dtype != acc_dtype or weights is not None or center is not None
    reduction = _Reduction(job.dims, reduce_block, _add_partial_sums, always_copies)
    center = None if center is None else tensors.to(center, acc_dtype)
    sums = _crop_and_reduce(reduction, input, groups.mask(), weights, center)
    if job.terms is not None:
        return sums
    (total,) = sums
    return total.div_(groups.divisor()) if job.reduction == "mean" else total


def _extreme(job: Job, groups: Groups, input: Tensor) -> Tensor:
    """Return each group's maximum or minimum."""
    extreme_of = torch.amax if job.reduction == "amax" else torch.amin
    identity = dtypes.identity(job.reduction, job.dtype)

    def reduce_block(input: Tensor, mask: Tensor | None, _start: int) -> Results:
        """Return the extremes of one block."""
        return [extreme_of(fill_padding(input, mask, identity), job.dims, True)]

    def combine(results: Results, dim: int) -> Results:
        """Return the extremes of the blocks' extremes."""
        (extremes,) = results
        return [extreme_of(extremes, dim, True)]

    reduction = _Reduction(job.dims, reduce_block, combine, always_copies=False)
    (result,) = _crop_and_reduce(reduction, input, groups.mask())
    return result


def _extreme_with_position(input: Tensor, dims: Dims, largest: bool) -> tuple[Tensor, Tensor]:
    """Return the extremes of an unmasked tensor, and the first position of each.

    ``Tensor.max`` finds positions one value at a time, while ``max_pool2d`` is vectorised over the
    channels. So a wide input is pooled as a channels-last image that is one pixel wide.
    """
    flat = tensors.flatten_dims(input, dims)
    dim = dims[0]
    channels = flat.shape[dim + 1 :].numel()
    if channels >= _MIN_POOLED_CHANNELS and flat.is_floating_point() and flat.is_contiguous():
        length = flat.shape[dim]
        image = (flat if largest else -flat).view(-1, length, 1, channels).permute(0, 3, 1, 2)
        values, positions = max_pool2d(image, (length, 1), return_indices=True)
        if not values.isnan().any():  # Among NaNs, max_pool2d picks the last and not the first.
            shape = shapes.resized(input.shape, dims, [1] * len(dims))
            return (values if largest else -values).view(shape), positions.view(shape)
    return reference.first_best(input, dims, largest)


def _arg_extreme(job: Job, groups: Groups, input: Tensor) -> Tensor:
    """Return the first position of each group's maximum or minimum."""
    largest = job.reduction == "argmax"
    identity = dtypes.identity(job.reduction, job.dtype)

    def reduce_block(input: Tensor, mask: Tensor | None, start: int) -> Results:
        """Return the extremes of one block, and their positions in the whole group."""
        filled = fill_padding(input, mask, identity)
        values, positions = _extreme_with_position(filled, job.dims, largest)
        return values, positions + start if start else positions

    def combine(results: Results, dim: int) -> Results:
        """Return the extreme and the position from the first of the best blocks."""
        values, positions = results
        best_values, best_blocks = reference.first_best(values, (dim,), largest)
        return best_values, positions.gather(dim, best_blocks)

    always_copies = len(job.dims) > 1 or not largest  # The block is then flattened or negated.
    reduction = _Reduction(job.dims, reduce_block, combine, always_copies)
    _, positions = _crop_and_reduce(reduction, input, groups.mask())
    return reference.fix_argmax_on_padding(job, groups, positions)


def reduce(
    job: Job, groups: Groups, input: Tensor, weights: Tensor | None, center: Tensor | None
) -> Any:
    """Run any reduction but a product on a padded batch, a block at a time."""
    if job.reduction in ("sum", "mean"):
        return _sums(job, groups, input, weights, center)
    if job.reduction in ("amax", "amin"):
        return _extreme(job, groups, input)
    return _arg_extreme(job, groups, input)
