"""Small tensor helpers that work for every dtype and on every route."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torchops._core import dtypes, runtime, shapes
from torchops._core.shapes import Dims, Shape

# ONNX Runtime has no Where, and not every reduction, for these.
_NARROW = (torch.bool, torch.int8, torch.int16)
# torch.equal starts sooner than a sum, but is not vectorised.
MAX_COMPARED_NUMEL = 2**12


def indexable(tensor: Tensor) -> Tensor:
    """``tensor``, or its bit patterns if PyTorch cannot index its dtype."""
    if tensor.dtype in dtypes.STORAGE_ONLY:
        return tensor.view(dtypes.BITS[tensor.element_size()])
    return tensor


def raw(tensor: Tensor) -> Tensor:
    """``indexable``, and half precision too, which the CPU's gather and scatter would convert."""
    return tensor.view(torch.int16) if tensor.dtype in dtypes.HALVES else indexable(tensor)


def position_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which to scatter positions with a maximum: MPS has no int64 atomics."""
    return torch.int32 if tensor.is_mps else torch.int64


def exportable(tensor: Tensor) -> Tensor:
    """``tensor``, as int32 in an exported graph if ONNX Runtime lacks kernels for its dtype."""
    return tensor.int() if tensor.dtype in _NARROW and runtime.is_exporting() else tensor


def restored(result: Tensor, dtype: torch.dtype) -> Tensor:
    """The inverse of ``indexable``."""
    return result if result.dtype == dtype else result.view(dtype)


def to(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """``tensor.to(dtype)``, without its microsecond when there is nothing to do."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def where(keep: Tensor, input: Tensor, other: Any) -> Tensor:
    """``torch.where`` for any dtype. ``other`` is a tensor, or a number that the dtype holds."""
    dtype = input.dtype
    takes_number = dtype in dtypes.ARITHMETIC or dtype == torch.int64
    if not isinstance(other, Tensor) and (not takes_number or runtime.is_traced()):
        other = input.new_full((), other)
    if dtype in dtypes.STORAGE_ONLY:
        return torch.where(keep, indexable(input), indexable(other)).view(dtype)
    if dtype in _NARROW:
        return to(torch.where(keep, exportable(input), exportable(other)), dtype)
    return torch.where(keep, input, other)


def may_hold_nan(tensor: Tensor) -> bool:
    """For a readable tensor. It may also say yes to one that adds up to ``inf - inf``."""
    if tensor.numel() <= MAX_COMPARED_NUMEL:
        return not torch.equal(tensor, tensor)
    return math.isnan(tensor.sum())


def steps(rank: int, dim: int, size: int, device: torch.device) -> Tensor:
    """``arange(size)`` along ``dim`` of a tensor of rank ``rank``."""
    return torch.arange(size, device=device).view(*shapes.along(rank, dim, size))


def with_spare(input: Tensor, dims: Sequence[int], fill: Any = 0) -> Tensor:
    """``input`` with one more position at the end of each of ``dims``."""
    with runtime.without_autocast(input):
        for dim in dims:
            spare = input.new_full(shapes.resized(input.shape, (dim,), (1,)), fill)
            input = torch.cat([input, spare], dim)
    return input


def adjacent(tensor: Tensor, dims: Dims) -> Tensor:
    """``tensor`` with ``dims`` side by side from ``dims[0]``."""
    together = tuple(range(dims[0], dims[0] + len(dims)))
    return tensor if dims == together else tensor.movedim(dims, together)


def merged(tensor: Tensor, dims: Dims) -> Tensor:
    """``tensor`` with ``dims`` made into one dim at ``dims[0]``."""
    if len(dims) == 1:
        return tensor
    return adjacent(tensor, dims).flatten(dims[0], dims[0] + len(dims) - 1)


def unmerged(reduced: Tensor, dims: Dims) -> Tensor:
    """A reduction of a ``merged`` tensor, with all of ``dims`` back at size 1."""
    for dim in dims[1:]:
        reduced = reduced.unsqueeze(dim)
    return reduced


def take(input: Tensor, coordinates: Sequence[Tensor], dim: int) -> Tensor:
    """``torch.gather`` over adjacent dims from ``dim``, which become one, with broadcasting."""
    if input.is_complex() and runtime.is_eager(input) and input.is_conj():
        return take(input.conj(), coordinates, dim).conj_physical()  # or PyTorch copies it whole
    depth = len(coordinates)
    index = coordinates[0]
    if depth > 1:
        if not may_flatten(input, range(dim, dim + depth)):
            return take_by_indexing(input, coordinates, dim)
        for offset in range(1, depth):
            index = index * input.shape[dim + offset] + coordinates[offset]
        input = input.flatten(dim, dim + depth - 1)
    shape = list(input.shape)
    shape[dim] = index.shape[dim]
    return restored(indexable(input).gather(dim, index.expand(*shape)), input.dtype)


def may_flatten(input: Tensor, dims: Sequence[int]) -> bool:
    """Whether flattening adjacent ``dims`` is free, or worth its copy."""
    if runtime.is_traced():  # a compiler fuses the copy away
        return True
    # The backward of advanced indexing adds repeated reads in half precision. The CPU's gather
    # adds them in float32.
    if input.dtype in dtypes.HALVES and input.is_cpu and runtime.may_need_grad(input):
        return True
    return input.numel() == 0 or shapes.are_flat(input.shape, input.stride(), dims)


def take_by_indexing(input: Tensor, coordinates: Sequence[Tensor], dim: int) -> Tensor:
    """``take`` for any strides. Its backward adds repeated reads in the input's own dtype."""
    sizes = (*input.shape[:dim], 1, *input.shape[dim + len(coordinates) :])
    index = [steps(len(sizes), d, size, input.device) for d, size in enumerate(sizes)]
    index[dim : dim + 1] = coordinates
    return restored(indexable(input)[tuple(index)], input.dtype)


def coordinates(position: Tensor, sizes: Shape) -> list[Tensor]:
    """A row-major position as one coordinate for each of ``sizes``."""
    result = []
    for size in sizes[:0:-1]:
        divisor = position.new_full((), size)
        result.append(position % divisor)
        position = position // divisor
    return [position, *result[::-1]]


def stable_argsort(keys: Tensor, dim: int, descending: bool) -> Tensor:
    """NaN is the largest."""
    if keys.is_floating_point():  # CUDA sorts a NaN by its sign bit
        keys = keys if keys.is_cpu else keys.masked_fill(keys != keys, torch.nan)
    keys = keys.int() if keys.dtype == torch.bool else keys
    if not runtime.is_exporting():
        return keys.sort(dim=dim, descending=descending, stable=True).indices
    # ONNX has no stable sort, so number the runs of equal keys, and sort each by position.
    values, positions = exportable(keys).sort(dim, descending)
    before = shifted(values, 1, dim, 0)
    runs = ((values != before) & ((values == values) | (before == before))).long().cumsum(dim)
    return positions.gather(dim, (runs * keys.shape[dim] + positions).argsort(dim))


def shifted(input: Tensor, by: int, dim: int, fill: Any) -> Tensor:
    """``result[t] = input[t - by]`` along ``dim``, and ``fill`` where there is no such position."""
    size = input.shape[dim]
    if runtime.is_traced():  # no size may depend on whether `by` exceeds the input's
        source = steps(input.ndim, dim, size, input.device) - by
        moved = take(input, (source.clamp(0, size - 1),), dim)
        return where((source >= 0) & (source < size), moved, fill)
    count = min(abs(by), size)
    blank = input.new_full(shapes.resized(input.shape, (dim,), (count,)), fill)
    rest = input.narrow(dim, 0 if by > 0 else count, size - count)
    with runtime.without_autocast(input):
        return torch.cat([blank, rest] if by > 0 else [rest, blank], dim)


def rolled(input: Tensor, by: int, dim: int) -> Tensor:
    """``shifted``, with any of the values where there is no such position."""
    if not runtime.is_traced():
        return input.roll(by, dim)
    source = steps(input.ndim, dim, input.shape[dim], input.device) - by
    return take(input, (source.clamp(0, input.shape[dim] - 1),), dim)


def stable_order(keys: Tensor, dim: int) -> Tensor:
    """A stable ``argsort`` of small integers. For ONNX, which has none, they are made distinct."""
    size = keys.shape[dim]
    if not runtime.is_exporting():
        return keys.sort(dim=dim, stable=True).indices
    return (keys * size + steps(keys.ndim, dim, size, keys.device)).argsort(dim)


def histogram(slots: Tensor, count: int) -> Tensor:
    """How often each of ``0..count - 1`` is along the last dim, which may also hold ``count``."""
    zeros = slots.new_zeros((*slots.shape[:-1], count + 1))
    # Not a view, on whose base a compiled graph would come to depend.
    return zeros.scatter_add(-1, slots, torch.ones_like(slots)).narrow(-1, 0, count).clone()


def inverse(permutation: Tensor, dim: int) -> Tensor:
    numbers = steps(permutation.ndim, dim, permutation.shape[dim], permutation.device)
    return torch.zeros_like(permutation).scatter(dim, permutation, numbers.expand_as(permutation))


def split(operands: Sequence[Any], dim: int, size: int, step: int) -> Iterator[Sequence[Any]]:
    """Tensors in pieces of ``step`` along ``dim``. None, or one that broadcasts, is repeated."""
    if step >= size:
        return iter([operands])
    count = -(-size // step)
    pieces = [
        [t] * count if t is None or t.shape[dim] == 1 else t.split(step, dim) for t in operands
    ]
    return zip(*pieces, strict=True)


def savable(tensor: Tensor) -> Tensor:
    """``tensor``, or a copy that autograd may save if it was made in ``inference_mode``."""
    if torch.is_grad_enabled() and not is_dynamo_compiling() and tensor.is_inference():
        return tensor.clone()
    return tensor


def copy_if_aliased(source: Tensor, target: Tensor) -> Tensor:
    """``source``, or a copy of it if a write to ``target`` could change it."""
    if runtime.is_compiling():
        return runtime.copy_in_graph(source)
    # Lazy and XLA tensors have no address to compare.
    if (target.is_cpu or target.is_cuda) and runtime.route(source, target) != "traced":
        ours, theirs = source.untyped_storage(), target.untyped_storage()
        gap = ours.data_ptr() - theirs.data_ptr()
        if gap >= theirs.nbytes() or -gap >= ours.nbytes():
            return source
    if target.is_meta and runtime.route(source, target) != "traced":  # every address is 0
        return source.clone() if source.untyped_storage() is target.untyped_storage() else source
    return source.clone()
