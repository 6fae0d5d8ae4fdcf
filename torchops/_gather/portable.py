"""Reads and writes at positions that are already in range, in plain operators.

These run on every device and under every tracer, and are the reference for the other kernels. No
shape depends on a value: a write that is to be skipped goes to a spare place at the end of the dim,
which is then cut off. Where writes collide, each is numbered, and a scatter of the numbers with a
maximum finds the last one.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchops._core import accuracy, runtime, shapes, tensors
from torchops._core.kernels import describe
from torchops._core.shapes import Dims
from torchops._gather.plan import GatherPlan, make_plan


def _ending_at(end: int, count: int) -> Dims:
    """Return the ``count`` dims just before dim ``end``."""
    return tuple(range(end - count, end))


def gather(input: Tensor, coordinates: Sequence[Tensor], plan: GatherPlan) -> Tensor:
    """Read ``input`` at ``coordinates``: one tensor, of one shape, for each indexed dim."""
    dim, batch_dims, shared = plan.dim, plan.batch_dims, plan.shared
    if shared:
        # Expanding the input would expand its gradient. These dims become index dims instead.
        count = len(shared)
        moved = [
            coordinate.movedim(shared, _ending_at(batch_dims, count)) for coordinate in coordinates
        ]
        input = input.squeeze(shared)
        inner = make_plan(
            "", describe(input, None), moved[0].shape, dim - count, batch_dims - count, plan.depth
        )
        return gather(input, moved, inner).movedim(_ending_at(dim, count), shared).contiguous()
    if plan.route == "traced" and batch_dims and runtime.is_jit_tracing():
        input = input.expand(*plan.batch, *input.shape[batch_dims:])
    result = tensors.take(
        input, [coordinate.reshape(*plan.lined_up) for coordinate in coordinates], dim
    )
    return result if result.ndim == len(plan.result) else result.reshape(plan.result)


def gradient_dtype(plan: GatherPlan) -> torch.dtype:
    """Return the dtype in which to add up the gradients of reads that may repeat."""
    repeats = len(plan.shared) > 0 or (len(plan.index) > plan.batch_dims and plan.reads != 1)
    if not (plan.grad and repeats):
        return plan.dtype
    count = plan.reads * shapes.product([plan.index[dim] for dim in plan.shared])
    return accuracy.for_terms(plan.dtype, plan.device, count)


def gather_widened(input: Tensor, coordinates: Sequence[Tensor], plan: GatherPlan) -> Tensor:
    """Run ``gather`` in the gradient's dtype. A compiler fuses the conversions away."""
    if not plan.grad:
        return gather(input, coordinates, plan)
    wide = tensors.to(input, gradient_dtype(plan))
    return tensors.to(gather(wide, coordinates, plan), input.dtype)


class Writes(NamedTuple):
    """A scatter's writes, as tensors of the input's rank that list them along ``dim``.

    They are in the row-major order of the user's index.
    """

    index: Tensor  # type: ignore[assignment]
    keep: Tensor | None  # False marks a write to skip. None skips no write
    updates: Tensor
    dim: int
    reduce: str | None


def fold(
    index: Tensor, keep: Tensor | None, updates: Tensor, plan: GatherPlan, reduce: str | None
) -> Writes:
    """Flatten the dims of the index, and those of ``updates``, into one dim of writes.

    A batch dim in which the input has size 1 is folded in too, since all its writes go to one row.
    """
    dim, batch_dims, shared = plan.dim, plan.batch_dims, plan.shared
    count = plan.reads * shapes.product([plan.index[d] for d in shared])
    shape = shapes.resized(plan.lined_up, (*shared, dim), [*[1] * len(shared), count])

    def folded(tensor: Tensor, end: int, shape: list[int]) -> Tensor:
        if shared:
            tensor = tensor.movedim(shared, _ending_at(end, len(shared)))
        return tensor.reshape(shape)

    return Writes(
        folded(index, batch_dims, shape),
        None if keep is None else folded(keep, batch_dims, shape),
        folded(updates.expand(plan.result), dim, shapes.resized(plan.shape, (dim,), (count,))),
        dim,
        reduce,
    )


def winners(index: Tensor, dim: int, size: int) -> tuple[Tensor, Tensor]:
    """Return, for each write, the number of the last write to its place, and its own number."""
    dtype = tensors.position_dtype(index)
    write_number = tensors.steps(index.ndim, dim, index.shape[dim], index.device).expand(
        index.shape
    )
    latest = index.new_zeros(shapes.resized(index.shape, (dim,), (size,)), dtype=dtype)
    latest = latest.scatter_reduce(dim, index, tensors.to(write_number, dtype), "amax")
    return tensors.to(latest.gather(dim, index), torch.int64), write_number


def only_last(writes: Writes, size: int) -> Writes:
    """Mark the writes that a later one replaces as skipped."""
    index, keep, updates, dim, reduce = writes
    winner, write_number = winners(
        index if keep is None else torch.where(keep, index, size), dim, size + 1
    )
    return Writes(
        index,
        winner == write_number if keep is None else (winner == write_number) & keep,
        updates,
        dim,
        reduce,
    )


def put(input: Tensor, writes: Writes) -> Tensor:
    """Return a copy of ``input`` after ``writes``.

    If writes collide and there is no ``reduce``, any of them may win.
    """
    index, keep, updates, dim, reduce = writes
    if keep is not None:
        size = input.shape[dim]
        if reduce in ("amax", "amin"):  # a NaN in the spare slot would be every skipped gradient
            updates = tensors.where(keep, updates, 0)
        redirected = Writes(torch.where(keep, index, size), None, updates, dim, reduce)
        return put(tensors.with_spare(input, (dim,)), redirected).narrow(dim, 0, size).contiguous()
    if reduce is not None and input.dtype == torch.bool:  # CUDA cannot reduce bools in a scatter
        int_reduce = "amax" if reduce == "sum" else reduce
        return put(input.int(), Writes(index, None, updates.int(), dim, int_reduce)).bool()
    wide = accuracy.for_index(input.dtype, index, dim) if reduce == "sum" else input.dtype
    index = index.expand(updates.shape)
    if reduce in ("amax", "amin"):
        result = input.scatter_reduce(dim, index, updates, reduce)
        # The backward pass needs the result as it is now, and the caller is free to edit it.
        return result.clone() if runtime.may_need_grad(result) else result
    with runtime.without_autocast(input):
        if wide != input.dtype:
            return input.to(wide).scatter_add(dim, index, updates.to(wide)).to(input.dtype)
        write = torch.scatter if reduce is None else torch.scatter_add
        result = write(tensors.indexable(input), dim, index, tensors.indexable(updates))
    return tensors.restored(result, input.dtype)


def scatter(input: Tensor, writes: Writes) -> Tensor:
    """Return a copy of ``input`` after ``writes``. With no ``reduce``, the last write wins."""
    return put(input, writes if writes.reduce else only_last(writes, input.shape[writes.dim]))


def representatives(index: Tensor, dim: int) -> Tensor:
    """Return, for each write, the number of one write that stands for all writes to its place."""
    rows = index.reshape(shapes.product(index.shape[:dim]), index.shape[dim])
    places, order = rows.sort(1)
    # A running maximum carries the start of each run of equal places along that run.
    starts = places != places.roll(1, 1)
    first = (starts * torch.arange(rows.shape[1], device=index.device)).cummax(1).values
    return torch.zeros_like(order).scatter(1, order, order.gather(1, first)).view(index.shape)


def scatter_(input: Tensor, writes: Writes) -> None:
    """Read the places named, apply the writes to that small copy, and write it back."""
    index, keep, updates, dim, reduce = writes
    target = tensors.indexable(input)
    # Unlike gather, advanced indexing does not save the input, which is about to change.
    leading = [tensors.steps(dim + 1, d, input.shape[d], input.device) for d in range(dim)]
    places = (*leading, index.reshape(index.shape[: dim + 1]))
    chosen = representatives(index, dim)
    old = tensors.restored(target[places], input.dtype)
    new = tensors.indexable(scatter(old, Writes(chosen, keep, updates, dim, reduce)))
    differentiable = input.dtype.is_floating_point or input.dtype.is_complex
    if differentiable and input.dtype == new.dtype and runtime.may_need_grad(new):
        # A derivative must see each place written once. Adding to -0.0 changes no value.
        is_chosen = chosen == tensors.steps(index.ndim, dim, index.shape[dim], index.device)
        zero = -new.new_zeros(())
        target.index_put_(places, zero.expand(new.shape))
        target.index_put_(places, torch.where(is_chosen, new, zero), accumulate=True)
    else:
        target.index_put_(places, tensors.take(new, (chosen,), dim))
