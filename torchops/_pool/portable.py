"""Reductions over a mask, in plain operators. They are the specification of the other kernels."""

import torch
from torch import Tensor

from torchops._core import dtypes, runtime, shapes, tensors
from torchops._core.shapes import Dims, Shape
from torchops._pool.groups import Groups


def _adds_in_sequence(terms: Tensor) -> bool:
    """Inductor's CPU loops add 4096 terms in sequence, which can put float32 6e-5 off."""
    return runtime.is_compiled() and terms.is_cpu and terms.dtype == torch.float32


def native_sum_is_accurate(terms: Tensor, dims: Dims) -> bool:
    """PyTorch adds pairwise within one run of memory only, and in sequence from run to run."""
    return not _adds_in_sequence(terms) and (
        len(dims) == 1 or runtime.is_traced() or shapes.are_flat(terms.shape, terms.stride(), dims)
    )


def accurate_sum(terms: Tensor, dims: Dims, dtype: torch.dtype) -> Tensor:
    if native_sum_is_accurate(terms, dims):
        return terms.sum(dims, True, dtype=dtype)
    if _adds_in_sequence(terms):
        return terms.sum(dims, True, dtype=torch.float64).to(dtype)
    for dim in sorted(dims, key=terms.size, reverse=True):
        terms = terms.sum(dim, True, dtype=dtype)
    return terms


def total(groups: Groups, mean: bool) -> Tensor:
    plan, input, weights = groups.plan, groups.input, groups.weights
    same = plan.may_round or plan.dtype == plan.wide
    if mean and plan.mask is None and same and native_sum_is_accurate(input, plan.dims):
        return input.mean(plan.dims, True)
    terms = groups.keep(input)
    if weights is not None:
        terms = terms * tensors.to(groups.keep(weights), plan.wide)
    result = accurate_sum(terms, plan.dims, plan.wide)
    return result / groups.divisor() if mean else result


def over_all_positions(tensor: Tensor, shape: Shape, dims: Dims) -> Tensor:
    """A mask or weights, expanded in the pooled dims of an input of shape ``shape``."""
    sizes = shapes.resized(tensor.shape, dims, [shape[dim] for dim in dims])
    return (
        tensor if not runtime.is_traced() and list(tensor.shape) == sizes else tensor.expand(*sizes)
    )


def count(mask: Tensor, dims: Dims, dtype: torch.dtype) -> Tensor:
    return mask.sum(dims, True, dtype=dtype)


def _filled(groups: Groups, input: Tensor, largest: bool) -> Tensor:
    filled = groups.keep(input, dtypes.reduction_identity(input.dtype, largest))
    return tensors.exportable(filled)


def extreme(groups: Groups, largest: bool) -> Tensor:
    best = torch.amax if largest else torch.amin
    values = best(_filled(groups, groups.input, largest), groups.plan.dims, True)
    return tensors.to(values, groups.plan.dtype)


def first_best(input: Tensor, dims: Dims, largest: bool) -> tuple[Tensor, Tensor]:
    """The extreme of an unmasked tensor, and its first position."""
    flat = tensors.merged(input, dims)
    values, position = flat.max(dims[0], True) if largest else flat.min(dims[0], True)
    return tensors.unmerged(values, dims), tensors.unmerged(position, dims)


def fix_argmax_on_padding(groups: Groups, position: Tensor) -> Tensor:
    """Where all that is kept ties with the fill, padding before the first kept position wins."""
    return position if groups.plan.mask is None else torch.maximum(position, groups.end(last=False))


def arg_extreme(groups: Groups, largest: bool) -> Tensor:
    filled = _filled(groups, groups.input.detach(), largest)
    return fix_argmax_on_padding(groups, first_best(filled, groups.plan.dims, largest)[1])


def kept_end(mask: Tensor, dims: Dims, last: bool) -> tuple[Tensor, Tensor]:
    """Which rows keep something, and the first or last position that each keeps."""
    # On bytes, the argmax that torch 2.16 compiles for AVX2 can point past the end.
    traced, dim = runtime.is_traced(), dims[0]
    flat = tensors.merged(mask.int() if traced else mask, dims)
    some, position = (flat.flip(dim) if last else flat).max(dim, True)
    if last:
        position = flat.shape[dim] - 1 - position
    return tensors.unmerged(some.bool() if traced else some, dims), tensors.unmerged(position, dims)


def coordinates(position: Tensor, sizes: Shape) -> list[Tensor]:
    """A row-major position as one coordinate for each of ``sizes``."""
    result = []
    for size in sizes[:0:-1]:
        divisor = position.new_full((), size)
        result.append(position % divisor)
        position = position // divisor
    return [position, *result[::-1]]


def pick(input: Tensor, position: Tensor, dims: Dims) -> Tensor:
    if len(dims) == 1:
        return tensors.take(input, (position,), dims[0])
    source, together = tensors.adjacent(input, dims), range(dims[0], dims[0] + len(dims))
    position = position.squeeze(dims[1:])
    if tensors.may_flatten(source, together):
        source, where = source.flatten(together[0], together[-1]), [position]
    else:
        where = coordinates(position, [input.shape[dim] for dim in dims])
    return tensors.unmerged(tensors.take(source, where, dims[0]), dims)
