"""Small tensor operations that work for every dtype, in eager mode, in graphs and in ONNX.

Most stand in for a PyTorch function that lacks some dtype, cannot be exported, or would tie a graph
to its sizes.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torchops._core import dtypes, runtime, shapes
from torchops._core.shapes import Dims, Shape

# ONNX Runtime has no Where, and lacks some reductions, for these dtypes.
_NARROW_DTYPES = (torch.bool, torch.int8, torch.int16)
# Up to this size torch.equal beats a reduction: it starts sooner, but is not vectorised.
MAX_COMPARED_NUMEL = 2**12


def indexable(tensor: Tensor) -> Tensor:
    """Return ``tensor``, or a view of its bits as integers if PyTorch cannot index its dtype."""
    if tensor.dtype in dtypes.STORAGE_ONLY:
        return tensor.view(dtypes.BITS[tensor.element_size()])
    return tensor


def as_bits(tensor: Tensor) -> Tensor:
    """Return ``indexable(tensor)``, but view half precision as integers too.

    The CPU's gather and scatter would otherwise convert it to float32 and back.
    """
    return tensor.view(torch.int16) if tensor.dtype in dtypes.HALVES else indexable(tensor)


def position_dtype(tensor: Tensor) -> torch.dtype:
    """Return the dtype in which to scatter positions with a maximum. MPS has no int64 atomics."""
    return torch.int32 if tensor.is_mps else torch.int64


def exportable(tensor: Tensor) -> Tensor:
    """Return ``tensor``, as int32 during export if ONNX Runtime lacks kernels for its dtype."""
    return tensor.int() if tensor.dtype in _NARROW_DTYPES and runtime.is_exporting() else tensor


def view_as_dtype(result: Tensor, dtype: torch.dtype) -> Tensor:
    """View ``result`` as ``dtype`` again, which undoes ``indexable`` and ``as_bits``."""
    return result if result.dtype == dtype else result.view(dtype)


def to(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Return ``tensor.to(dtype)``, but skip the call's overhead if the dtype is right already."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def where(keep: Tensor, input: Tensor, other: Any) -> Tensor:
    """Compute ``torch.where`` for any dtype. ``other`` is a tensor, or a number that it holds."""
    dtype = input.dtype
    takes_number = dtype in dtypes.ARITHMETIC or dtype == torch.int64
    if not isinstance(other, Tensor) and (not takes_number or runtime.is_traced()):
        other = input.new_full((), other)
    if dtype in dtypes.STORAGE_ONLY:
        return torch.where(keep, indexable(input), indexable(other)).view(dtype)
    if dtype in _NARROW_DTYPES:
        return to(torch.where(keep, exportable(input), exportable(other)), dtype)
    return torch.where(keep, input, other)


def nonlinear_empty(empty: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a nonlinear op's result for a tensor that has no elements.

    Its gradient depends on ``empty``, as it would with values. A rank that has no rows can then
    join the others in a second backward pass.
    """
    result = empty.to(dtype, copy=True)
    return result * result if result.requires_grad else result


def may_hold_nan(tensor: Tensor) -> bool:
    """Return False if a readable tensor has no NaN. One with ``inf`` and ``-inf`` may give True."""
    if tensor.numel() <= MAX_COMPARED_NUMEL:
        return not torch.equal(tensor, tensor)
    return math.isnan(tensor.sum())


def arange_along(rank: int, dim: int, size: int, device: torch.device) -> Tensor:
    """Return ``arange(size)`` along ``dim`` of a tensor of rank ``rank``."""
    return torch.arange(size, device=device).view(*shapes.along(rank, dim, size))


def pad_one(input: Tensor, dims: Sequence[int], fill: Any = 0) -> Tensor:
    """Return ``input`` with one more position, holding ``fill``, at the end of each of ``dims``."""
    with runtime.without_autocast(input):
        for dim in dims:
            spare = input.new_full(shapes.resized(input.shape, (dim,), (1,)), fill)
            input = torch.cat([input, spare], dim)
    return input


def move_together(tensor: Tensor, dims: Dims) -> Tensor:
    """Return a view of ``tensor`` with ``dims`` moved side by side, starting at ``dims[0]``."""
    destination = tuple(range(dims[0], dims[0] + len(dims)))
    return tensor if dims == destination else tensor.movedim(dims, destination)


def flatten_dims(tensor: Tensor, dims: Dims) -> Tensor:
    """Flatten ``dims``, which need not be adjacent, into one dim at ``dims[0]``."""
    if len(dims) == 1:
        return tensor
    return move_together(tensor, dims).flatten(dims[0], dims[0] + len(dims) - 1)


def unsqueeze_dims(reduced: Tensor, dims: Dims) -> Tensor:
    """Undo ``flatten_dims`` for a result: put back all but the first of ``dims``, with size 1."""
    for dim in dims[1:]:
        reduced = reduced.unsqueeze(dim)
    return reduced


def take(input: Tensor, coordinates: Sequence[Tensor], dim: int) -> Tensor:
    """Gather along one or more adjacent dims of ``input``, starting at ``dim``.

    There is one tensor of ``unravel_index`` for each of those dims, which become one dim of the
    result. The coordinates have the result's rank and, unlike in ``torch.gather``, they broadcast.
    """
    if input.is_complex() and runtime.is_eager(input) and input.is_conj():
        # Conjugate what was read, since gather would copy the whole of a lazily conjugated input.
        return take(input.conj(), coordinates, dim).conj_physical()
    dim_count = len(coordinates)
    index = coordinates[0]
    if dim_count > 1:
        if not may_flatten(input, range(dim, dim + dim_count)):
            return take_by_indexing(input, coordinates, dim)
        for offset in range(1, dim_count):
            index = index * input.shape[dim + offset] + coordinates[offset]
        input = input.flatten(dim, dim + dim_count - 1)
    shape = list(input.shape)
    shape[dim] = index.shape[dim]
    return view_as_dtype(indexable(input).gather(dim, index.expand(*shape)), input.dtype)


def may_flatten(input: Tensor, dims: Sequence[int]) -> bool:
    """Return whether flattening the adjacent ``dims`` is free, or is worth its copy."""
    if runtime.is_traced():  # A compiler fuses the copy away.
        return True
    # The backward of advanced indexing adds repeated reads in half precision. The CPU's gather
    # adds them in float32.
    if input.dtype in dtypes.HALVES and input.is_cpu and runtime.may_need_grad(input):
        return True
    return input.numel() == 0 or shapes.are_flat(input.shape, input.stride(), dims)


def take_by_indexing(input: Tensor, coordinates: Sequence[Tensor], dim: int) -> Tensor:
    """Compute ``take`` by advanced indexing, which needs no flattening.

    Its backward pass adds up repeated reads in the input's own dtype.
    """
    sizes = (*input.shape[:dim], 1, *input.shape[dim + len(coordinates) :])
    index = [arange_along(len(sizes), axis, size, input.device) for axis, size in enumerate(sizes)]
    index[dim : dim + 1] = coordinates
    return view_as_dtype(indexable(input)[tuple(index)], input.dtype)


def unravel_index(position: Tensor, sizes: Shape) -> list[Tensor]:
    """Unravel a row-major ``position`` into one coordinate for each of ``sizes``."""
    result = []
    for size in sizes[:0:-1]:
        divisor = position.new_full((), size)  # ONNX's remainder takes no symbolic scalar.
        result.append(position % divisor)
        position = position // divisor
    return [position, *result[::-1]]


def shifted(input: Tensor, by: int, dim: int, fill: Any) -> Tensor:
    """Return ``result[t] = input[t - by]`` along ``dim``, and ``fill`` where that is outside."""
    size = input.shape[dim]
    if runtime.is_traced():  # Comparing `by` with the size would tie the graph to the outcome.
        source = arange_along(input.ndim, dim, size, input.device) - by
        moved = take(input, (source.clamp(0, size - 1),), dim)
        return where((source >= 0) & (source < size), moved, fill)
    count = min(abs(by), size)
    filler = input.new_full(shapes.resized(input.shape, (dim,), (count,)), fill)
    rest = input.narrow(dim, 0 if by > 0 else count, size - count)
    with runtime.without_autocast(input):
        return torch.cat([filler, rest] if by > 0 else [rest, filler], dim)


def rolled(input: Tensor, by: int, dim: int) -> Tensor:
    """Return ``result[t] = input[t - by]`` along ``dim``, and any value where that is outside."""
    if not runtime.is_traced():
        return input.roll(by, dim)
    source = arange_along(input.ndim, dim, input.shape[dim], input.device) - by
    return take(input, (source.clamp(0, input.shape[dim] - 1),), dim)


def split_together(
    operands: Sequence[Any], dim: int, size: int, step: int
) -> Iterator[Sequence[Any]]:
    """Cut tensors into pieces of ``step`` along ``dim``, and yield their pieces together.

    ``size`` is the size of that dim. An operand that is None, or that broadcasts there, is
    repeated.
    """
    if step >= size:
        return iter([operands])
    count = -(-size // step)
    pieces = [
        [operand] * count
        if operand is None or operand.shape[dim] == 1
        else operand.split(step, dim)
        for operand in operands
    ]
    return zip(*pieces, strict=True)
