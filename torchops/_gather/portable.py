"""Reads and writes at positions that are already in range, in plain operators.

These run on every device and under every tracer, and are the reference for the other kernels. No
shape depends on a value: a write that is to be skipped goes to a spare place at the end of the dim,
which is then cut off. Where writes collide, each is numbered, and a scatter of the numbers with a
maximum finds the last one.

Autograd adds up the gradients of repeated reads in the dtype that was read, which is too narrow,
so a gather that needs a gradient reads from a widened input. Backward then fills a wide tensor of
the input's size. A compiled graph avoids that. It moves the places that are read into a few
*slots*, and widens only those. Backward then adds up in the slots, and writes the gradient once.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from torchops._core import accuracy, runtime, shapes, symbolic, tensors
from torchops._core.kernels import describe
from torchops._core.shapes import Dims
from torchops._gather.plan import GatherPlan, make_plan

# If an index reads fewer elements than this, a table of slots costs as much as it saves.
MIN_SLOT_WIDTH = 8


def _ending_at(end: int, count: int) -> Dims:
    """Return the ``count`` dims just before dim ``end``."""
    return tuple(range(end - count, end))


def gather(
    input: Tensor,
    coordinates: Sequence[Tensor],
    plan: GatherPlan,
    take: Callable[[Tensor, Sequence[Tensor], int], Tensor] = tensors.take,
) -> Tensor:
    """Read ``input`` at ``coordinates``: one tensor, of one shape, for each indexed dim."""
    dim, batch_dims, shared = plan.dim, plan.batch_dims, plan.shared
    if shared:
        # Expanding the input would expand its gradient. These dims become index dims instead.
        count = len(shared)
        moved = [
            coordinate.movedim(shared, _ending_at(batch_dims, count)) for coordinate in coordinates
        ]
        # If a graph meets another size than 1 here, this fails, where `squeeze` would keep the dim.
        input = input.reshape([size for d, size in enumerate(input.shape) if d not in shared])
        inner = make_plan(
            "", describe(input, None), moved[0].shape, dim - count, batch_dims - count, plan.depth
        )
        result = gather(input, moved, inner, take)
        return result.movedim(_ending_at(dim, count), shared).contiguous()
    if plan.route == "traced" and batch_dims and runtime.is_jit_tracing():
        input = input.expand(*plan.batch, *input.shape[batch_dims:])
    result = take(input, [coordinate.reshape(*plan.lined_up) for coordinate in coordinates], dim)
    return result if result.ndim == len(plan.result) else result.reshape(plan.result)


def gradient_dtype(plan: GatherPlan) -> torch.dtype:
    """Return the dtype in which to add up the gradients of reads that may repeat."""
    repeats = len(plan.shared) > 0 or (len(plan.index) > plan.batch_dims and plan.reads != 1)
    if not (plan.needs_grad and repeats):
        return plan.dtype
    count = plan.reads * shapes.product([plan.index[dim] for dim in plan.shared])
    return accuracy.for_terms(plan.dtype, plan.device, count)


def gather_widened(input: Tensor, coordinates: Sequence[Tensor], plan: GatherPlan) -> Tensor:
    """Run ``gather`` in the gradient's dtype. A compiler fuses the conversions away."""
    wide = gradient_dtype(plan)
    if wide == input.dtype:
        return gather(input, coordinates, plan)
    return gather(input, coordinates, plan, partial(_take_widened, wide))


def _take_widened(
    wide: torch.dtype, input: Tensor, coordinates: Sequence[Tensor], dim: int
) -> Tensor:
    """Do what ``tensors.take`` does, with a backward pass that adds up in the dtype ``wide``."""
    index = coordinates[0]
    for coordinate in coordinates[1:]:
        index, input = index * input.shape[dim + 1] + coordinate, input.flatten(dim, dim + 1)
    if not _slots_pay(input, index, dim):
        return tensors.take(input.to(wide), (index,), dim).to(input.dtype)
    slot_of_place, count = _assign_slots(index, dim, input.shape[dim])
    slots = input.new_zeros(shapes.resized(input.shape, (dim,), (count,)))
    with runtime.without_autocast(input):
        slots = slots.scatter(dim, slot_of_place.expand(input.shape), input)
    result = tensors.take(slots.to(wide), (slot_of_place.gather(dim, index),), dim).to(input.dtype)
    # Overwrite the result with equal values that are read directly. Only the backward pass then
    # depends on the slots, so the compiler drops them from the forward pass.
    result.detach().copy_(tensors.take(input.detach(), (index,), dim))
    return result


def _slots_pay(input: Tensor, index: Tensor, dim: int) -> bool:
    """Tell whether a compiler follows, and the slots may be far smaller than the input."""
    if (
        not runtime.in_torch_compile()
        or runtime.is_transformed()
        or 0 in (*input.shape, *index.shape)
    ):
        return False
    width = shapes.product([input.shape[d] for d in range(input.ndim) if index.shape[d] == 1])
    is_narrow = symbolic.statically_known_true(width < MIN_SLOT_WIDTH)
    return not (is_narrow or symbolic.statically_known_true(input.shape[dim] <= index.shape[dim]))


def _assign_slots(index: Tensor, dim: int, size: int) -> tuple[Tensor, int]:
    """Return the slot of each of ``size`` places, and the number of slots.

    With fewer reads than places, a place's slot is the number of its last read, counted from 1,
    and the places that are not read share slot 0. Otherwise each place has a slot of its own.
    """
    reads = index.shape[dim]
    last_read = _latest(
        index, tensors.arange_along(index.ndim, dim, reads, index.device) + 1, dim, size
    )
    if symbolic.statically_known_true(reads < size):
        return last_read, reads + 1
    # A tensor makes the choice, so that one graph serves all sizes.
    has_fewer_reads = index.new_full((), reads) < size
    places = tensors.arange_along(index.ndim, dim, size, index.device)
    return torch.where(has_fewer_reads, last_read, places), symbolic.sym_min([reads, size]) + 1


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


def _latest(index: Tensor, numbers: Tensor, dim: int, size: int) -> Tensor:
    """Return, for each of ``size`` places, the largest of the ``numbers`` sent to it, or 0."""
    dtype = tensors.position_dtype(index)
    zeros = index.new_zeros(shapes.resized(index.shape, (dim,), (size,)), dtype=dtype)
    return zeros.scatter_reduce(dim, index, tensors.to(numbers, dtype).expand(index.shape), "amax")


def winners(index: Tensor, dim: int, size: int) -> tuple[Tensor, Tensor]:
    """Return, for each write, the number of the last write to its place, and its own number."""
    write_number = tensors.arange_along(index.ndim, dim, index.shape[dim], index.device)
    winner = _latest(index, write_number, dim, size).gather(dim, index)
    return tensors.to(winner, torch.int64), write_number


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
        # A NaN in the spare place would reach the gradient of every skipped write.
        if reduce in ("amax", "amin"):
            updates = tensors.where(keep, updates, 0)
        redirected = Writes(torch.where(keep, index, size), None, updates, dim, reduce)
        return put(tensors.pad_one(input, (dim,)), redirected).narrow(dim, 0, size).contiguous()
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
    return tensors.view_as_dtype(result, input.dtype)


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
    leading = [tensors.arange_along(dim + 1, d, input.shape[d], input.device) for d in range(dim)]
    places = (*leading, index.reshape(index.shape[: dim + 1]))
    chosen = representatives(index, dim)
    old_values = tensors.view_as_dtype(target[places], input.dtype)
    new_values = tensors.indexable(scatter(old_values, Writes(chosen, keep, updates, dim, reduce)))
    differentiable = input.dtype.is_floating_point or input.dtype.is_complex
    if differentiable and input.dtype == new_values.dtype and runtime.may_need_grad(new_values):
        # A derivative must see each place written once. Adding to -0.0 changes no value.
        is_chosen = chosen == tensors.arange_along(index.ndim, dim, index.shape[dim], index.device)
        zero = -new_values.new_zeros(())
        target.index_put_(places, zero.expand(new_values.shape))
        target.index_put_(places, torch.where(is_chosen, new_values, zero), accumulate=True)
    else:
        target.index_put_(places, tensors.take(new_values, (chosen,), dim))
