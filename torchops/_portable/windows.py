"""Windows that start at a different place in each row.

``dims`` is ascending. ``starts`` holds one ``(rows,)`` tensor for each of them and ``positions``
one ``(rows, length)`` tensor, where ``rows`` is the batch size or 1.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchops import _bounds, _shapes
from torchops._portable import indexing
from torchops._shapes import Dims, Shape


def positions_from(starts: Sequence[Tensor], sizes: Shape) -> list[Tensor]:
    return [
        start.unsqueeze(1) + torch.arange(size, device=start.device)
        for start, size in zip(starts, sizes, strict=True)
    ]


def _spread(per_dim: Tensor, dim: int, rank: int) -> Tensor:
    """A ``(rows, length)`` tensor with its rows at dim 0 and its length at ``dim``."""
    return per_dim.reshape(per_dim.shape[0], *_shapes.along(rank, dim, per_dim.shape[1])[1:])


def inside_all(inside: Sequence[Tensor | None], dims: Dims, rank: int) -> Tensor | None:
    """One mask for a whole window from one for each of its dims."""
    mask = None
    for per_dim, dim in zip(inside, dims, strict=True):
        if per_dim is not None:
            mask = _bounds.both(mask, _spread(per_dim, dim, rank))
    return mask


def as_gather(
    input: Tensor, positions: Sequence[Tensor], dims: Dims
) -> tuple[Tensor, list[Tensor], _shapes.GatherPlan]:
    """The gather that reads the windows. ``from_gather`` puts its result in order."""
    first, depth = dims[0], len(dims)
    coordinates = list(positions)
    if depth > 1:
        input = input.movedim(dims, tuple(range(first, first + depth)))
        grid = [_spread(each, 1 + i, 1 + depth) for i, each in enumerate(positions)]
        coordinates = list(torch.broadcast_tensors(*grid))
    plan = _shapes.plan_gather("", input.shape, coordinates[0].shape, first, 1, depth)
    return input, coordinates, plan


def from_gather(result: Tensor, dims: Dims) -> Tensor:
    if len(dims) == 1:
        return result
    return result.movedim(tuple(range(dims[0], dims[0] + len(dims))), dims).contiguous()


def read_at(input: Tensor, positions: Sequence[Tensor], dims: Dims) -> Tensor:
    return from_gather(indexing.gather(*as_gather(input, positions, dims)), dims)


def read(input: Tensor, starts: Sequence[Tensor], sizes: Shape, dims: Dims) -> Tensor:
    """Windows that lie inside the input."""
    return read_at(input, positions_from(starts, sizes), dims)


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
        torch.arange(rows, device=input.device).view(_shapes.along(rank, 0, rows)),
        *[_spread(each, 1 + i, rank) for i, each in enumerate(positions)],
    )

    def fronted(tensor: Tensor) -> Tensor:
        return tensor if dims == front else tensor.movedim(dims, front)

    target, values = fronted(indexing.indexable(input)), fronted(indexing.indexable(updates))
    if live is not None:
        # Unlike gather, brackets do not save the input, which is about to change.
        values = torch.where(fronted(live), values, target[index])
    if in_place:
        target.index_put_(index, values)
        return input
    result = target.index_put(index, values)
    return indexing.restored(result if dims == front else result.movedim(front, dims), input.dtype)


def write(
    input: Tensor, starts: Sequence[Tensor], updates: Tensor, dims: Dims, in_place: bool
) -> Tensor:
    """Windows that lie inside the input."""
    positions = positions_from(starts, [updates.shape[dim] for dim in dims])
    return write_at(input, positions, updates, dims, in_place)
