"""Moving values along the order of each group's kept positions, on one grouped dim."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchops._core import accuracy, runtime, shapes, tensors
from torchops._core.arguments import Scalar
from torchops._reduce.groups import Groups


class Order(NamedTuple):
    """The dim, rearranged so that each group's kept positions lie side by side."""

    groups: Groups
    dim: int
    sequence: Tensor | None  # the position at each place, or None if nothing moves
    places: Tensor | None  # each position's place

    @staticmethod
    def of(groups: Groups) -> "Order":
        (dim,), sequence = groups.plan.dims, groups.sequence()
        places = None if sequence is None else tensors.inverse(sequence, dim)
        return Order(groups, dim, sequence, places)

    def arranged(self, values: Tensor) -> Tensor:
        return values if self.sequence is None else tensors.take(values, (self.sequence,), self.dim)

    def restored(self, values: Tensor) -> Tensor:
        return values if self.places is None else tensors.take(values, (self.places,), self.dim)

    def linked(self, by: int) -> Tensor | None:
        """Which places are kept, and of one group with that ``by`` earlier. None if no mask."""
        groups, mask = self.groups, self.groups.mask()
        if groups.plan.segmented:
            slots = self.arranged(groups.slots())
            same = slots == tensors.shifted(slots, by, self.dim, -1)
            return same if mask is None else same & (slots < groups.plan.reduced[self.dim])
        marks = None if mask is None else self.arranged(groups.spanning(mask))
        return None if marks is None else marks & tensors.shifted(marks, by, self.dim, 0)

    def ranks(self) -> tuple[Tensor, Tensor]:
        """Each kept position's place, and its rank in its group."""
        groups, dim, places = self.groups, self.dim, self.places
        if places is None:
            shape = groups.plan.shape
            places = tensors.steps(len(shape), dim, shape[dim], groups.plan.device)
        if groups.plan.segmented:
            return places, places - groups.broadcast(starts(groups))
        return places, places if self.places is not None else places - groups.end(last=False)[0]


def starts(groups: Groups) -> Tensor:
    """Where each group begins in a sequence."""
    counts = groups.count()
    return counts.cumsum(groups.plan.dims[0]) - counts


def kept_first(mask: Tensor, dim: int) -> Tensor:
    """The positions that ``mask`` keeps, and then the others."""
    size, seen = mask.shape[dim], mask.long().cumsum(dim)
    others = tensors.steps(mask.ndim, dim, size, mask.device) + seen.narrow(dim, size - 1, 1) - seen
    return tensors.inverse(torch.where(mask, seen - 1, others), dim)


def last_kept(mask: Tensor, dim: int, reverse: bool, step: int) -> tuple[Tensor, Tensor]:
    """The nearest kept position at least ``step`` before each, or after it.

    The second result is 0 where there is none.
    """
    size = mask.shape[dim]
    mask = mask.flip(dim) if reverse else mask
    if runtime.is_exporting():  # ONNX has no running maximum
        seen = mask.long().cumsum(dim)
        found = torch.where(
            seen > 0, kept_first(mask, dim).gather(dim, (seen - 1).clamp_min(0)) + 1, 0
        )
    else:
        dtype = torch.int32 if runtime.is_traced() or size < 2**31 else torch.int64
        numbers = torch.arange(1, size + 1, dtype=dtype, device=mask.device)
        found = (mask * numbers.view(shapes.along(mask.ndim, dim, size))).cummax(dim).values
    found = tensors.shifted(found, step, dim, 0) if step else found  # which counts from 1
    found = found.flip(dim) if reverse else found
    counted = found.clamp_min(1).long()
    return size - counted if reverse else counted - 1, found


def selected(groups: Groups, found: Tensor, values: Tensor, before: Tensor | Scalar) -> Tensor:
    if isinstance(before, Tensor):
        return tensors.where(found, values, groups.broadcast(before))
    return groups.where(found, values, before)


def shift(groups: Groups, values: Tensor, by: int, before: Tensor | Scalar) -> Tensor:
    order = Order.of(groups)
    dim, linked = order.dim, order.linked(by)
    if order.sequence is not None:
        sources = order.restored(tensors.shifted(order.sequence, by, dim, 0))
        moved = tensors.take(values, (sources,), dim)
    else:
        moved = tensors.shifted(values, by, dim, 0 if isinstance(before, Tensor) else before)
    if linked is None and isinstance(before, Tensor):
        every = groups.spanning(values.new_ones([1] * values.ndim, dtype=torch.bool))
        linked = tensors.shifted(every, by, dim, 0)
    return moved if linked is None else selected(groups, order.restored(linked), moved, before)


def read_often(values: Tensor, sources: Tensor, dim: int) -> Tensor:
    """``take``, with an accurate gradient for a value that many positions read."""
    if not (values.is_floating_point() or values.is_complex()) or not runtime.may_need_grad(values):
        return tensors.take(values, (sources,), dim)
    wide = tensors.to(values, accuracy.for_terms(values.dtype, values.device, sources.shape[dim]))
    return tensors.to(tensors.take(wide, (sources,), dim), values.dtype)
