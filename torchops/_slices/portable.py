"""Windows that start at a different place in each row.

``dims`` is ascending. ``starts`` holds one ``(rows,)`` tensor for each of them and ``positions``
one ``(rows, length)`` tensor, where ``rows`` is the batch size or 1. For reading ``K`` windows a
row, both have ``K`` as their dim 1.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchops._core import bounds, runtime, shapes, tensors
from torchops._core.shapes import Dims, Shape
from torchops._gather import call as gathers
from torchops._slices.plan import WindowPlan


def positions_from(starts: Sequence[Tensor], sizes: Shape) -> list[Tensor]:
    """Return each dim's positions, which count up from its starts."""
    return [
        start.unsqueeze(-1) + torch.arange(size, device=start.device)
        for start, size in zip(starts, sizes, strict=True)
    ]


def _spread(per_dim: Tensor, dim: int, rank: int) -> Tensor:
    """Reshape one dim's positions to lie along ``dim`` of a window that has ``rank`` dims."""
    return per_dim.reshape(*per_dim.shape[:-1], *shapes.along(rank, dim, per_dim.shape[-1])[1:])


def window_mask(inside: Sequence[Tensor | None], dims: Dims, rank: int) -> Tensor | None:
    """Combine a mask for each window dim into one mask for the whole window."""
    mask = None
    for per_dim, dim in zip(inside, dims, strict=True):
        if per_dim is not None:
            mask = bounds.intersect_masks(mask, _spread(per_dim, dim, rank))
    return mask


def as_gather(
    input: Tensor, positions: Sequence[Tensor], dims: Dims
) -> tuple[Tensor, list[Tensor]]:
    """Return the source and coordinates of the gather that reads the windows.

    ``from_gather`` then puts the dims of its result in order.
    """
    if len(dims) == 1:
        return input, list(positions)
    grid = [_spread(along_dim, 1 + i, 1 + len(dims)) for i, along_dim in enumerate(positions)]
    return tensors.move_together(input, dims), list(torch.broadcast_tensors(*grid))


def from_gather(result: Tensor, dims: Dims, several: bool) -> Tensor:
    """Move the gathered dims back to ``dims``. ``several`` windows a row make a new dim 1."""
    dims = (1, *[dim + 1 for dim in dims]) if several else dims
    first = dims[1] - 1 if several else dims[0]
    if len(dims) == 1:
        return result
    return result.movedim(tuple(range(first, first + len(dims))), dims).contiguous()


def read_at(input: Tensor, positions: Sequence[Tensor], dims: Dims) -> Tensor:
    """Read at positions that are in range."""
    source, coordinates = as_gather(input, positions, dims)
    gathered = gathers.read(source, coordinates, dims[0], 1, repeats=positions[0].ndim > 2)
    return from_gather(gathered, dims, positions[0].ndim > 2)


def read(input: Tensor, starts: Sequence[Tensor], plan: WindowPlan) -> Tensor:
    """Read windows that lie inside the input."""
    return read_at(input, positions_from(starts, plan.sizes), plan.dims)


def write_at(
    input: Tensor,
    positions: Sequence[Tensor],
    updates: Tensor,
    dims: Dims,
    in_place: bool,
    keep: Tensor | None = None,
) -> Tensor:
    """Write at distinct positions. Where ``keep`` is false, the old value is written back."""
    # Every dim up to the last of `dims` is indexed. A write through a permuted view would do too,
    # but a compiled graph then returns a view, which its caller cannot edit.
    rank, along = dims[-1] + 1, dict(zip(dims, positions, strict=True))
    index = tuple(
        _spread(along[dim], dim, rank)
        if dim in along
        else tensors.arange_along(rank, dim, input.shape[dim], input.device)
        for dim in range(rank)
    )
    return put(input, index, updates, in_place, keep)


def put(
    input: Tensor,
    index: tuple[Tensor, ...],
    updates: Tensor,
    in_place: bool,
    keep: Tensor | None = None,
) -> Tensor:
    """Return ``input``, or a copy of it, after ``input[index] = updates`` in any dtype."""
    target, values = tensors.indexable(input), tensors.indexable(updates)
    if keep is not None:
        # Unlike gather, advanced indexing does not save the input, which is about to change.
        values = tensors.where(keep, values, target[index])
    if in_place:
        target.index_put_(index, values)
        return input
    with runtime.without_autocast(input):
        return tensors.view_as_dtype(target.index_put(index, values), input.dtype)


def write(
    input: Tensor, starts: Sequence[Tensor], updates: Tensor, plan: WindowPlan, in_place: bool
) -> Tensor:
    """Write windows that lie inside the input."""
    return write_at(input, positions_from(starts, plan.sizes), updates, plan.dims, in_place)
