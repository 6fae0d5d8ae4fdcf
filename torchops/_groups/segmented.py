"""Groups that are the segments of one dim."""

from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from torchops._core import accuracy, bounds, custom_ops, dtypes, runtime, shapes, tensors
from torchops._core.arguments import Scalar
from torchops._core.shapes import Shape
from torchops._gather import call as gathers
from torchops._groups import segments
from torchops._groups.local import Local
from torchops._groups.plan import plan_lined_up
from torchops._groups.segments import Segments
from torchops._reduce import gradients, scatter
from torchops._reduce.groups import Plan
from torchops._reduce.job import How, Job
from torchops._sequences import order


class Segmented(Local):
    """For spans, the positions are each span's members, end to end."""

    def __init__(self, plan: Plan, given: Segments, mask: Tensor | None) -> None:
        self.plan, self._given, self._mask, self._dim = plan, given, mask, plan.dims[0]
        self.batch_dims = given._slots.ndim - 1
        self.mask_shape = None if mask is None else mask.shape
        self.slots_shape = self._aligned_shape(given._slots.shape)
        self._slots: Tensor | None = None
        self._in_segment: Tensor | None = None

    def _aligned_shape(self, shape: Shape) -> tuple[int, ...]:
        rest = shapes.along(len(self.plan.shape), self._dim, shape[-1])[len(shape) - 1 :]
        return (*shape[:-1], *rest)

    def _aligned(self, leaf: Tensor) -> Tensor:
        """A tensor ``(*batch, n)`` of the segments, with the input's rank."""
        return tensors.savable(leaf).reshape(*self._aligned_shape(leaf.shape))

    def given_mask(self) -> Tensor | None:
        return self._mask

    def slots(self) -> Tensor:
        if self._slots is None:
            slots, none = self._aligned(self._given._slots), self._given.count
            self._slots = slots if self._mask is None else torch.where(self._mask, slots, none)
        return self._slots

    def mask(self) -> Tensor | None:
        mask = self._in_segment
        if mask is None:
            mask = self._in_segment = self.slots() < self._given.count
        return None if self.plan.route == "cpu" and bounds.is_known_true(mask) else mask

    def with_mask(self, mask: Tensor | None, plan: Plan | None = None) -> "Segmented":
        return Segmented(plan or self.plan, self._given, mask)

    def listing(self) -> tuple[np.ndarray, np.ndarray]:
        return segments.listing(self._given)

    def spanning(self, values: Tensor) -> Tensor:
        return torch.broadcast_tensors(values, self.slots())[0]

    def count(self) -> Tensor:
        if self._count is None and self._mask is None:
            self._count = self._aligned(self._given._lengths)
        elif self._count is None:
            ones = torch.ones_like(self.slots())
            self._count = scatter.reduce(ones, self.slots(), self._dim, self._given.count, "sum", 0)
        return self._count

    def end(self, last: bool) -> tuple[Tensor, Tensor | None]:
        return scatter.end(self.slots(), self._dim, self._given.count, last), self.nonempty()

    def pick(self, input: Tensor, position: Tensor) -> Tensor:
        return tensors.take(input, (position,), self._dim)

    def members(self) -> Tensor | None:
        return None if self._given._members is None else self._aligned(self._given._members)

    def at_members(self, values: Tensor, full: bool = False) -> Tensor:
        dim, members = self._dim, self._given._members
        if not full and values.shape[dim] == 1:
            return values
        values = tensors.with_spare(values, (dim,)) if self.plan.shape[dim] == 0 else values
        if members is None:
            return values
        return gathers.read(values, [tensors.savable(members)], dim, self.batch_dims)

    def locate(self, position: Tensor) -> Tensor:
        members = self.members()
        return position if members is None else scatter.read(members, position, self._dim)

    def broadcast(self, values: Tensor) -> Tensor:
        if values.shape[self._dim] == 1:  # which serves all segments
            values = values.expand(shapes.resized(values.shape, (self._dim,), (self._given.count,)))
        if not (values.dtype in dtypes.ARITHMETIC and runtime.may_need_grad(values)):
            return scatter.broadcast(values, self.slots(), self._dim)
        if self.plan.route != "traced":
            return gradients.Broadcast.apply(values, self)
        # The backward pass is a scatter, in the dtype that is read here.
        wide = accuracy.exact(values.dtype, values.device, self.slots().shape[self._dim])
        exact = tensors.to(values, wide)
        return tensors.to(scatter.broadcast(exact, self.slots(), self._dim), values.dtype)

    def leaves(self) -> tuple[Tensor, Tensor]:
        return self._given._slots, self._given._lengths

    def reduce_by_operator(self, job: Job, input: Tensor, weights: Tensor | None) -> Tensor:
        operands = input, weights, self._mask, *self.leaves()
        return _SEGMENT_REDUCE(*operands, self._dim, job.how, job.operator_dtype)

    def sequence(self) -> Tensor | None:
        slots, dim = self.slots(), self._dim
        if self._mask is None and self._given._ordered:
            return None
        if self.plan.route == "cpu" and bounds.is_known_true(slots.diff(dim=dim) >= 0):
            return None
        if self._mask is None:
            return self._aligned(segments.order(self._given))
        return tensors.stable_order(slots, dim)

    def ranked(self, values: Tensor, descending: bool) -> Tensor:
        best, dim = tensors.stable_argsort(values, self._dim, descending), self._dim
        slots = self.slots().expand_as(best).gather(dim, best)
        return best.gather(dim, tensors.stable_order(slots, dim))

    def nearest(self, values: Tensor, reverse: bool, before: Tensor | Scalar) -> Tensor:
        whole, dim = self.with_mask(None), self._dim
        moves, own = order.Order.of(whole), whole.slots()
        kept = moves.arranged(self.slots() < self._given.count)
        places, found = order.last_kept(kept, dim, reverse, step=0)
        if moves.sequence is not None:
            places = scatter.read(moves.sequence, places, dim)
        sources = moves.restored(places)
        found = moves.restored(found > 0) & (scatter.read(own, sources, dim) == own)
        return order.selected(whole, found, order.read_often(values, sources, dim), before)


def _operator_groups(
    input: Tensor, weights: Tensor | None, mask: Tensor | None, *leaves: Tensor, dim: int
) -> Segmented:
    """Make the groups again from the tensors that the operator was given."""
    rebuilt = segments.of_members(*leaves)
    plan = plan_lined_up(input, (dim,), weights=weights, mask=mask, segments=rebuilt)
    return Segmented(plan, rebuilt, mask)


def segment_reduce(
    input: Tensor,
    weights: Tensor | None,
    mask: Tensor | None,
    slots: Tensor,
    lengths: Tensor,
    dim: int,
    reduction: str,
    dtype: torch.dtype,
) -> Tensor:
    """The operator ``torchops::segment_reduce``: ``Segmented.reduce`` with the eager kernels."""
    groups = _operator_groups(input, weights, mask, slots, lengths, dim=dim)
    result = groups.reduce(input, cast(How, reduction), weights, dtype == input.dtype)
    return tensors.to(result, dtype)


def _segment_reduce_fake(*arguments: Any) -> Tensor:
    input, _weights, _mask, _slots, lengths, dim, _reduction, dtype = arguments
    return input.new_empty(shapes.resized(input.shape, (dim,), lengths.shape[-1:]), dtype=dtype)


def _segment_reduce_setup(ctx: Any, inputs: Any, output: Tensor) -> None:
    *operands, ctx.dim, ctx.reduction, _dtype = inputs
    ctx.save_for_backward(*operands)


def _segment_reduce_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """This is plain arithmetic for the compiler to fuse. Only sums and means get here."""
    input, weights, mask, slots, lengths = ctx.saved_tensors
    groups = _operator_groups(input, weights, mask, slots, lengths, dim=ctx.dim)
    grad, grad_input, grad_weights = tensors.to(grad, groups.plan.acc_dtype), None, None
    if ctx.needs_input_grad[0]:
        divisor = groups.divisor() if ctx.reduction == "mean" else None
        grad_input = gradients.input_gradient(
            groups, grad, input.dtype, weights=weights, divisor=divisor
        ).expand(input.shape)
    if weights is not None and ctx.needs_input_grad[1]:
        grad_weights = gradients.weights_gradient(groups, grad, input, weights)
    return grad_input, grad_weights, None, None, None, None, None, None


_SEGMENT_REDUCE = custom_ops.define(
    segment_reduce,
    fake=_segment_reduce_fake,
    setup_context=_segment_reduce_setup,
    backward=_segment_reduce_backward,
)
