"""The reductions that every pool is made of.

``dims`` is ascending. Masks, weights and centers have the input's rank and broadcast against it.
Results keep the pooled dims, with size 1. A position counts the pooled dims in row-major order.
"""

import torch
from torch import Tensor

from torchops import _dtypes, _runtime, _shapes
from torchops._portable import indexing
from torchops._shapes import Dims, Shape


def sum_dtype(input: Tensor, weights: Tensor | None) -> torch.dtype:
    dtype = _dtypes.accumulator(input.dtype)
    return dtype if weights is None else torch.promote_types(dtype, weights.dtype)


def _adds_in_sequence(terms: Tensor) -> bool:
    """Inductor's CPU loops add 4096 terms in sequence, which can put float32 6e-5 off."""
    return _runtime.is_compiled() and terms.is_cpu and terms.dtype == torch.float32


def sums_well(terms: Tensor, dims: Dims) -> bool:
    """PyTorch adds pairwise within one run of memory only, and in sequence from run to run."""
    return not _adds_in_sequence(terms) and (
        len(dims) == 1
        or _runtime.is_traced()
        or _shapes.are_flat(terms.shape, terms.stride(), dims)
    )


def accurate_sum(terms: Tensor, dims: Dims, dtype: torch.dtype) -> Tensor:
    if sums_well(terms, dims):
        return terms.sum(dims, True, dtype=dtype)
    if _adds_in_sequence(terms):
        return terms.sum(dims, True, dtype=torch.float64).to(dtype)
    for dim in sorted(dims, key=terms.size, reverse=True):
        terms = terms.sum(dim, True, dtype=dtype)
    return terms


def masked_sum(
    input: Tensor,
    mask: Tensor | None,
    dims: Dims,
    weights: Tensor | None = None,
    center: Tensor | None = None,
    square: bool = False,
) -> Tensor:
    """The sum of ``weights * (input - center) ** (2 if square else 1)``, not yet rounded."""
    dtype = sum_dtype(input, weights)
    terms = input if center is None else input - center
    if mask is not None:
        # Padding goes before any product, whose backward would turn its NaN into a gradient.
        terms = torch.where(mask, terms, terms.new_zeros(()))
    if square:
        terms = terms * terms
    if weights is not None:
        terms = terms * (weights if mask is None else torch.where(mask, weights, 0)).to(dtype)
    return accurate_sum(terms, dims, dtype)


def after_broadcast(total: Tensor, terms: Shape, input: Shape, dims: Dims) -> Tensor:
    """A sum over a tensor of shape ``terms``, as if that had been expanded to ``input`` first."""
    for dim in dims:
        if terms[dim] == 1:
            total = total * input[dim]
    return total


def count(mask: Tensor, shape: Shape, dims: Dims) -> Tensor:
    """How many positions ``mask`` keeps in each row of an input of shape ``shape``."""
    return after_broadcast(mask.sum(dims, True), mask.shape, shape, dims)


def masked_mean(input: Tensor, mask: Tensor, dims: Dims) -> Tensor:
    """Empty rows give 0."""
    return masked_sum(input, mask, dims) / count(mask, input.shape, dims).clamp_min(1)


def _filled(input: Tensor, mask: Tensor | None, largest: bool) -> Tensor:
    if mask is None:
        return input
    return torch.where(mask, input, _dtypes.worst(input.dtype, largest))


def extreme(input: Tensor, mask: Tensor | None, dims: Dims, largest: bool) -> Tensor:
    """The maximum or minimum, for callers that need no gradient. Empty rows give anything."""
    return (torch.amax if largest else torch.amin)(_filled(input, mask, largest), dims, True)


def _adjacent(tensor: Tensor, dims: Dims) -> Tensor:
    together = tuple(range(dims[0], dims[0] + len(dims)))
    return tensor if dims == together else tensor.movedim(dims, together)


def merged(tensor: Tensor, dims: Dims) -> Tensor:
    """``tensor`` with ``dims`` made into one dim at ``dims[0]``."""
    return _adjacent(tensor, dims).flatten(dims[0], dims[0] + len(dims) - 1)


def unmerged(reduced: Tensor, dims: Dims) -> Tensor:
    """A reduction of a ``merged`` tensor, with all of ``dims`` back at size 1."""
    for dim in dims[1:]:
        reduced = reduced.unsqueeze(dim)
    return reduced


def first_best(input: Tensor, dims: Dims, largest: bool) -> tuple[Tensor, Tensor]:
    """The extreme of an unmasked tensor, and its first position."""
    flat = merged(input, dims)
    values, position = flat.max(dims[0], True) if largest else flat.min(dims[0], True)
    return unmerged(values, dims), unmerged(position, dims)


def kept_end(mask: Tensor, shape: Shape, dims: Dims, last: bool) -> Tensor:
    """The first or last kept position of an input of shape ``shape``. Empty rows give any."""
    # On bytes, the argmax that torch 2.16 compiles for AVX2 can point past the end.
    dtype = torch.int32 if _runtime.is_traced() else torch.uint8
    full = mask.to(dtype).expand(_shapes.resized(mask.shape, dims, [shape[d] for d in dims]))
    flat, dim = merged(full, dims), dims[0]
    if last:
        return unmerged(flat.shape[dim] - 1 - flat.flip(dim).argmax(dim, True), dims)
    return unmerged(flat.argmax(dim, True), dims)


def off_padding(
    values: Tensor, position: Tensor, mask: Tensor, shape: Shape, dims: Dims, largest: bool
) -> Tensor:
    """Mend ``position`` in rows where everything kept ties with what padding was filled with."""
    tied = values == _dtypes.worst(values.dtype, largest)
    return torch.where(tied, kept_end(mask, shape, dims, last=False), position)


def winner(input: Tensor, mask: Tensor | None, dims: Dims, largest: bool) -> Tensor:
    """The first kept position of the maximum or minimum. Empty rows give any position."""
    values, position = first_best(_filled(input.detach(), mask, largest), dims, largest)
    if mask is None:
        return position
    return off_padding(values, position, mask, input.shape, dims, largest)


def pick(input: Tensor, position: Tensor, dims: Dims) -> Tensor:
    """Read one position from each row, and nothing else."""
    if len(dims) == 1:
        return indexing.take(input, (position,), dims[0])
    position = position.squeeze(dims[1:])
    coordinates = []
    for dim in dims[:0:-1]:
        size = position.new_full((), input.shape[dim])
        coordinates.append(position % size)
        position = position // size
    coordinates.append(position)
    return unmerged(indexing.take(_adjacent(input, dims), coordinates[::-1], dims[0]), dims)
