"""Groups that are the segments of one dim, and the custom operator that reduces them.

Each position has a slot, which is the id of its segment. A position that is in no segment, or that
the mask drops, has the number of segments as its slot. A reduction is then a scatter into one slot
more than there are segments, and that spare slot is thrown away.

Spans may overlap, so one position of the input can be a member of several. For spans, the positions
of these groups are the members of all spans, laid end to end, and ``at_members`` reads the input
into that layout.
"""

from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from torchops._core import (
    accuracy,
    aliasing,
    bounds,
    custom_ops,
    dtypes,
    runtime,
    shapes,
    sorting,
    tensors,
)
from torchops._core.arguments import Scalar
from torchops._core.shapes import Shape
from torchops._gather import call as gathers
from torchops._groups import segments
from torchops._groups.local import Local
from torchops._groups.plan import plan_aligned
from torchops._groups.segments import Segments
from torchops._reduce import gradients, scatter
from torchops._reduce.groups import GroupsPlan
from torchops._reduce.job import Job, Reduction
from torchops._sequences import order


class Segmented(Local):
    """Each group is a segment, without the positions that the mask drops."""

    def __init__(self, plan: GroupsPlan, grouping: Segments, mask: Tensor | None) -> None:
        """Take segments on the plan's device, and a bool mask that is aligned with them."""
        self.plan = plan
        self._segments = grouping
        self._mask = mask
        self._dim = plan.dims[0]
        self.batch_dims = grouping._slots.ndim - 1
        self.mask_shape = None if mask is None else mask.shape
        self.slots_shape = self._aligned_shape(grouping._slots.shape)
        # These two are computed on first use.
        self._slots: Tensor | None = None
        self._in_segment: Tensor | None = None

    def _aligned_shape(self, shape: Shape) -> tuple[int, ...]:
        """Return the shape ``(*batch, n)`` with the input's rank, and ``n`` in the grouped dim."""
        *batch_shape, size = shape
        along_dim = shapes.along(len(self.plan.shape), self._dim, size)
        return (*batch_shape, *along_dim[len(batch_shape) :])

    def _aligned(self, leaf: Tensor) -> Tensor:
        """Reshape one of the segments' tensors to broadcast against the input."""
        return aliasing.savable(leaf).reshape(*self._aligned_shape(leaf.shape))

    def user_mask(self) -> Tensor | None:
        """Return the caller's mask, which ignores whether a position is in a segment."""
        return self._mask

    def slots(self) -> Tensor:
        """Return each position's segment id, or the number of segments if it is in none."""
        if self._slots is None:
            slots = self._aligned(self._segments._slots)
            if self._mask is not None:
                slots = torch.where(self._mask, slots, self._segments.count)
            self._slots = slots
        return self._slots

    def mask(self) -> Tensor | None:
        """Return which positions are kept in a segment, or None if all are known to be."""
        mask = self._in_segment
        if mask is None:
            mask = self._in_segment = self.slots() < self._segments.count
        return None if self.plan.route == "cpu" and bounds.is_known_true(mask) else mask

    def with_mask(self, mask: Tensor | None, plan: GroupsPlan | None = None) -> "Segmented":
        """Return the same segments with ``mask`` in place of their mask."""
        return Segmented(plan or self.plan, self._segments, mask)

    def listing(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the members sorted by segment, and each segment's offsets among them."""
        return segments.indices_and_offsets(self._segments)

    def expand_to_positions(self, values: Tensor) -> Tensor:
        """Expand ``values`` until each position has a value of its own."""
        expanded, _ = torch.broadcast_tensors(values, self.slots())
        return expanded

    def count(self) -> Tensor:
        """Return how many positions each segment keeps, as int64."""
        if self._count is None and self._mask is None:
            self._count = self._aligned(self._segments._lengths)
        elif self._count is None:
            ones = torch.ones_like(self.slots())
            self._count = scatter.reduce(
                ones, self.slots(), self._dim, self._segments.count, "sum", 0
            )
        return self._count

    def first_or_last(self, last: bool) -> tuple[Tensor, Tensor | None]:
        """Return each segment's first or last kept position, and which segments have one."""
        return scatter.end(self.slots(), self._dim, self._segments.count, last), self.nonempty()

    def pick(self, input: Tensor, position: Tensor) -> Tensor:
        """Read ``input`` at one position for each segment."""
        return tensors.take(input, (position,), self._dim)

    def members(self) -> Tensor | None:
        """Return each member's position in the user's input for spans, and otherwise None."""
        return None if self._segments._members is None else self._aligned(self._segments._members)

    def at_members(self, values: Tensor, full: bool = False) -> Tensor:
        """Return ``values``, which are laid out like the user's input, at the spans' members.

        A size of 1 in the grouped dim is left to broadcast, unless ``full`` is true.
        """
        dim = self._dim
        if not full and values.shape[dim] == 1:
            return values
        if self.plan.shape[dim] == 0:  # Empty segments were given one position that is in none.
            values = tensors.pad_one(values, (dim,))
        members = self._segments._members
        if members is None:
            return values
        return gathers.read(values, [aliasing.savable(members)], dim, self.batch_dims)

    def to_input_index(self, position: Tensor) -> Tensor:
        """Turn a position among the members into a position in the user's input."""
        members = self.members()
        return position if members is None else scatter.gather(members, position, self._dim)

    def broadcast(self, values: Tensor) -> Tensor:
        """Give each position its segment's value. A position in no segment gets any value."""
        if values.shape[self._dim] == 1:  # One value serves all segments.
            values = values.expand(
                shapes.resized(values.shape, (self._dim,), (self._segments.count,))
            )
        if not (values.dtype in dtypes.ARITHMETIC and runtime.may_need_grad(values)):
            return scatter.broadcast(values, self.slots(), self._dim)
        if self.plan.route != "traced":
            return gradients.Broadcast.apply(values, self)
        # Autograd adds up a segment's gradients in the dtype that is read here, so widen it first.
        wide_dtype = accuracy.exact(values.dtype, values.device, self.slots().shape[self._dim])
        wide_values = tensors.to(values, wide_dtype)
        return tensors.to(scatter.broadcast(wide_values, self.slots(), self._dim), values.dtype)

    def segment_tensors(self) -> tuple[Tensor, Tensor]:
        """Return the segments' slots and lengths, from which a custom operator rebuilds them."""
        return self._segments._slots, self._segments._lengths

    def reduce_by_operator(self, job: Job, input: Tensor, weights: Tensor | None) -> Tensor:
        """Run ``job`` in a compiled graph by calling ``torchops::segment_reduce``."""
        operands = input, weights, self._mask, *self.segment_tensors()
        return _SEGMENT_REDUCE(*operands, self._dim, job.reduction, job.operator_dtype)

    def grouped_order(self) -> Tensor | None:
        """Return the positions stably sorted by slot, or None if they are sorted already."""
        slots = self.slots()
        if self._mask is None and self._segments._ordered:
            return None
        if self.plan.route == "cpu" and bounds.is_known_true(slots.diff(dim=self._dim) >= 0):
            return None
        if self._mask is None:  # The segments cache their order, but a mask changes it.
            return self._aligned(segments.argsort(self._segments))
        return sorting.stable_argsort_ids(slots, self._dim)

    def argsort(self, values: Tensor, descending: bool) -> Tensor:
        """Return the positions sorted by slot, and within a segment stably by ``values``."""
        dim = self._dim
        by_value = sorting.stable_argsort(values, dim, descending)
        slots = self.slots().expand_as(by_value).gather(dim, by_value)
        return by_value.gather(dim, sorting.stable_argsort_ids(slots, dim))

    def forward_fill(self, values: Tensor, reverse: bool, before: Tensor | Scalar) -> Tensor:
        """Give every position the last kept value so far in its segment, or else ``before``."""
        dim = self._dim
        # Dropped positions get a value too, so they must stay in their segments for the sort.
        unmasked = self.with_mask(None)
        by_segment = order.Order.of(unmasked)
        segment_ids = unmasked.slots()

        kept = by_segment.arranged(self.slots() < self._segments.count)
        sources, has_source = order.last_kept(kept, dim, reverse, step=0)
        if by_segment.sequence is not None:
            sources = scatter.gather(by_segment.sequence, sources, dim)
        sources = by_segment.restored(sources)
        has_source = by_segment.restored(has_source > 0)

        # The search runs across the segments' boundaries, so a source may be in another segment.
        has_source = has_source & (scatter.gather(segment_ids, sources, dim) == segment_ids)
        return order.selected(unmasked, has_source, order.read_often(values, sources, dim), before)


def _operator_groups(
    input: Tensor,
    weights: Tensor | None,
    mask: Tensor | None,
    slots: Tensor,
    lengths: Tensor,
    dim: int,
) -> Segmented:
    """Rebuild the groups from the tensors that the custom operator was given."""
    rebuilt_segments = segments.from_operator_inputs(slots, lengths)
    plan = plan_aligned(input, (dim,), weights=weights, mask=mask, segments=rebuilt_segments)
    return Segmented(plan, rebuilt_segments, mask)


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
    """Reduce each segment with the eager kernels. This is ``torchops::segment_reduce``."""
    groups = _operator_groups(input, weights, mask, slots, lengths, dim=dim)
    result = groups.reduce(input, cast(Reduction, reduction), weights, rounded=dtype == input.dtype)
    return tensors.to(result, dtype)


def _segment_reduce_fake(*arguments: Any) -> Tensor:
    """Return an empty tensor with the shape and dtype of ``segment_reduce``'s result."""
    input, _weights, _mask, _slots, lengths, dim, _reduction, dtype = arguments
    return input.new_empty(shapes.resized(input.shape, (dim,), lengths.shape[-1:]), dtype=dtype)


def _segment_reduce_setup(ctx: Any, inputs: Any, output: Tensor) -> None:
    """Save what the backward pass of ``segment_reduce`` needs."""
    *operands, ctx.dim, ctx.reduction, _dtype = inputs
    ctx.save_for_backward(*operands)


def _segment_reduce_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """Return the gradients of a sum or mean, in plain arithmetic that the compiler can fuse."""
    input, weights, mask, slots, lengths = ctx.saved_tensors
    groups = _operator_groups(input, weights, mask, slots, lengths, dim=ctx.dim)
    grad = tensors.to(grad, groups.plan.acc_dtype)
    grad_input = grad_weights = None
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
