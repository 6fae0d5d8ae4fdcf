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
from torchops._slices.plan import Plan


def positions_from(starts: Sequence[Tensor], sizes: Shape) -> list[Tensor]:
    return [
        start.unsqueeze(-1) + torch.arange(size, device=start.device)
        for start, size in zip(starts, sizes, strict=True)
    ]


def _spread(per_dim: Tensor, dim: int, rank: int) -> Tensor:
    """Positions with their length at ``dim`` of a window that has ``rank`` dims."""
    return per_dim.reshape(*per_dim.shape[:-1], *shapes.along(rank, dim, per_dim.shape[-1])[1:])


def inside_all(inside: Sequence[Tensor | None], dims: Dims, rank: int) -> Tensor | None:
    """One mask for a whole window from one for each of its dims."""
    mask = None
    for per_dim, dim in zip(inside, dims, strict=True):
        if per_dim is not None:
            mask = bounds.both(mask, _spread(per_dim, dim, rank))
    return mask


def as_gather(
    input: Tensor, positions: Sequence[Tensor], dims: Dims
) -> tuple[Tensor, list[Tensor]]:
    """The source and coordinates that read the windows. ``from_gather`` orders the result."""
    if len(dims) == 1:
        return input, list(positions)
    grid = [_spread(each, 1 + i, 1 + len(dims)) for i, each in enumerate(positions)]
    return tensors.adjacent(input, dims), list(torch.broadcast_tensors(*grid))


def from_gather(result: Tensor, dims: Dims, several: bool) -> Tensor:
    dims = (1, *[dim + 1 for dim in dims]) if several else dims
    first = dims[1] - 1 if several else dims[0]
    if len(dims) == 1:
        return result
    return result.movedim(tuple(range(first, first + len(dims))), dims).contiguous()


def read_at(input: Tensor, positions: Sequence[Tensor], dims: Dims) -> Tensor:
    source, coordinates = as_gather(input, positions, dims)
    found = gathers.read(source, coordinates, dims[0], 1, repeats=positions[0].ndim > 2)
    return from_gather(found, dims, positions[0].ndim > 2)


def read(input: Tensor, starts: Sequence[Tensor], plan: Plan) -> Tensor:
    """Windows that lie inside the input."""
    return read_at(input, positions_from(starts, plan.sizes), plan.dims)


def write_at(
    input: Tensor,
    positions: Sequence[Tensor],
    updates: Tensor,
    dims: Dims,
    in_place: bool,
    live: Tensor | None = None,
) -> Tensor:
    """Write at distinct positions. Where ``live`` is false, the old value is written back."""
    rank, rows = 1 + len(dims), input.shape[0]
    front = tuple(range(1, rank))
    index = (
        tensors.steps(rank, 0, rows, input.device),
        *[_spread(each, 1 + i, rank) for i, each in enumerate(positions)],
    )

    def fronted(tensor: Tensor) -> Tensor:
        return tensor if dims == front else tensor.movedim(dims, front)

    target, values = fronted(tensors.indexable(input)), fronted(tensors.indexable(updates))
    if live is not None:
        # Unlike gather, advanced indexing does not save the input, which is about to change.
        values = tensors.where(fronted(live), values, target[index])
    if in_place:
        target.index_put_(index, values)
        return input
    with runtime.without_autocast(input):
        result = target.index_put(index, values)
    return tensors.restored(result if dims == front else result.movedim(front, dims), input.dtype)


def write(
    input: Tensor, starts: Sequence[Tensor], updates: Tensor, plan: Plan, in_place: bool
) -> Tensor:
    """Windows that lie inside the input."""
    return write_at(input, positions_from(starts, plan.sizes), updates, plan.dims, in_place)
