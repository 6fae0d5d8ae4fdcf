"""Reads and writes at positions that are already in range."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchops import _dtypes, _runtime, _shapes
from torchops._shapes import Dims, GatherPlan


def indexable(tensor: Tensor) -> Tensor:
    """``tensor``, or its bit patterns if PyTorch cannot index its dtype."""
    if tensor.dtype in _dtypes.STORAGE_ONLY:
        return tensor.view(_dtypes.BITS[tensor.element_size()])
    return tensor


def restored(result: Tensor, dtype: torch.dtype) -> Tensor:
    """The inverse of ``indexable``."""
    return result if result.dtype == dtype else result.view(dtype)


def where(keep: Tensor, input: Tensor, other: Any) -> Tensor:
    """``torch.where`` for any dtype. ``other`` is a tensor, or a number that the dtype holds."""
    if not isinstance(other, Tensor):
        other = input.new_full((), other)
    return restored(torch.where(keep, indexable(input), indexable(other)), input.dtype)


def with_spare(input: Tensor, dims: Sequence[int]) -> Tensor:
    """``input`` with one more position at the end of each of ``dims``."""
    with _runtime.without_autocast(input):
        for dim in dims:
            spare = input.new_zeros(_shapes.resized(input.shape, (dim,), (1,)))
            input = torch.cat([input, spare], dim)
    return input


def take(input: Tensor, coordinates: Sequence[Tensor], dim: int) -> Tensor:
    """``torch.gather`` over adjacent dims from ``dim``, which become one, with broadcasting."""
    depth = len(coordinates)
    index = coordinates[0]
    if depth > 1:
        if not may_flatten(input, range(dim, dim + depth)):
            return _take_strided(input, coordinates, dim)
        for offset in range(1, depth):
            index = index * input.shape[dim + offset] + coordinates[offset]
        input = input.flatten(dim, dim + depth - 1)
    shape = list(input.shape)
    shape[dim] = index.shape[dim]
    return restored(indexable(input).gather(dim, index.expand(*shape)), input.dtype)


def may_flatten(input: Tensor, dims: Sequence[int]) -> bool:
    """Whether flattening adjacent ``dims`` is free, or worth its copy."""
    # A compiler fuses the copy away. In half precision it is worth its cost, because the backward
    # of brackets would add up repeated reads in that precision.
    if _runtime.is_traced() or (input.dtype in _dtypes.HALVES and _runtime.may_need_grad(input)):
        return True
    return input.numel() == 0 or _shapes.are_flat(input.shape, input.stride(), dims)


def _take_strided(input: Tensor, coordinates: Sequence[Tensor], dim: int) -> Tensor:
    sizes = (*input.shape[:dim], 1, *input.shape[dim + len(coordinates) :])
    index = [_steps(len(sizes), d, size, input.device) for d, size in enumerate(sizes)]
    index[dim : dim + 1] = coordinates
    return restored(indexable(input)[tuple(index)], input.dtype)


def _steps(rank: int, dim: int, size: int, device: torch.device) -> Tensor:
    return torch.arange(size, device=device).view(_shapes.along(rank, dim, size))


def _shared_dims(input: Tensor, index: Tensor, batch_dims: int) -> Dims:
    """The batch dims in which one row of ``input`` serves many rows of ``index``."""
    return tuple([d for d in range(batch_dims) if input.shape[d] == 1 and index.shape[d] != 1])


def _ending_at(end: int, count: int) -> Dims:
    return tuple(range(end - count, end))


def lined_up(index: Tensor, dim: int, batch_dims: int, rank: int) -> Tensor:
    """``index`` with its batch dims in front, all its other dims at ``dim``, and 1 elsewhere."""
    shape = index.shape
    count = _shapes.product(shape[batch_dims:])
    return index.reshape(*shape[:batch_dims], *_shapes.along(rank, dim, count)[batch_dims:])


def gather(input: Tensor, coordinates: Sequence[Tensor], plan: GatherPlan) -> Tensor:
    """Read ``input`` at ``coordinates``: one tensor, of one shape, for each indexed dim.

    With a single coordinate and a result that is not empty, an eager call fails on a position
    that is out of range.
    """
    dim, batch_dims = plan.dim, plan.batch_dims
    shared = _shared_dims(input, coordinates[0], batch_dims)
    if shared:
        # Expanding the input would expand its gradient. These dims become index dims instead.
        count = len(shared)
        moved = [c.movedim(shared, _ending_at(batch_dims, count)) for c in coordinates]
        input = input.squeeze(shared)
        inner = _shapes.plan_gather(
            "", input.shape, moved[0].shape, dim - count, batch_dims - count, len(moved)
        )
        return gather(input, moved, inner).movedim(_ending_at(dim, count), shared).contiguous()
    rank = input.ndim - len(coordinates) + 1
    result = take(input, [lined_up(c, dim, batch_dims, rank) for c in coordinates], dim)
    return result if rank == len(plan.result) else result.reshape(plan.result)


def fold_writes(
    input: Tensor, index: Tensor, live: Tensor | None, updates: Tensor, plan: GatherPlan
) -> tuple[Tensor, Tensor | None, Tensor]:
    """Give ``index``, ``live`` and ``updates`` the input's rank, with the writes along ``dim``.

    Writes that can collide stay in row-major order.
    """
    dim, batch_dims = plan.dim, plan.batch_dims
    shared = _shared_dims(input, index, batch_dims)
    batch = _shapes.resized(index.shape[:batch_dims], shared, [1] * len(shared))
    count = _shapes.product([index.shape[d] for d in shared] + list(index.shape[batch_dims:]))
    shape = batch + _shapes.along(input.ndim, dim, count)[batch_dims:]

    def fold(tensor: Tensor, end: int, shape: list[int]) -> Tensor:
        if shared:
            tensor = tensor.movedim(shared, _ending_at(end, len(shared)))
        return tensor.reshape(shape)

    return (
        fold(index, batch_dims, shape),
        None if live is None else fold(live, batch_dims, shape),
        fold(updates.expand(plan.result), dim, _shapes.resized(input.shape, (dim,), (count,))),
    )


def last_writes(index: Tensor, live: Tensor | None, dim: int, size: int) -> Tensor:
    """Which of the live folded writes no later one replaces."""
    if live is not None:
        index = torch.where(live, index, size)
    order = _steps(index.ndim, dim, index.shape[dim], index.device).expand(index.shape)
    latest = index.new_zeros(_shapes.resized(index.shape, (dim,), (size + 1,)))
    is_last = latest.scatter_reduce(dim, index, order, "amax").gather(dim, index) == order
    return is_last if live is None else is_last & live


def put(
    input: Tensor, index: Tensor, live: Tensor | None, updates: Tensor, dim: int, reduce: str | None
) -> Tensor:
    """Apply folded writes, skipping those that are not ``live``."""
    if live is not None:
        size = input.shape[dim]
        spare = put(
            with_spare(input, (dim,)), torch.where(live, index, size), None, updates, dim, reduce
        )
        return spare.narrow(dim, 0, size).contiguous()
    index = index.expand(updates.shape)
    if reduce in ("amax", "amin"):
        result = input.scatter_reduce(dim, index, updates, reduce)
        # Its backward needs the result as it is now, and the caller is free to edit it.
        return result.clone() if _runtime.may_need_grad(result) else result
    if reduce == "sum" and input.dtype in _dtypes.HALVES:
        return input.float().scatter_add(dim, index, updates.float()).to(input.dtype)
    write = torch.scatter if reduce is None else torch.scatter_add
    return restored(write(indexable(input), dim, index, indexable(updates)), input.dtype)


def scatter(
    input: Tensor,
    index: Tensor,
    live: Tensor | None,
    updates: Tensor,
    plan: GatherPlan,
    reduce: str | None,
) -> Tensor:
    """A copy of ``input`` with ``updates`` written where ``gather`` would read."""
    index, live, updates = fold_writes(input, index, live, updates, plan)
    if reduce is None:
        live = last_writes(index, live, plan.dim, input.shape[plan.dim])
    return put(input, index, live, updates, plan.dim, reduce)
