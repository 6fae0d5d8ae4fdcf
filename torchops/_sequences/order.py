"""The order of each group's kept positions along one dim, and moving values along that order.

A *position* is an index into the input's dim. A *place* is an index into the same dim once it has
been rearranged so that each group's kept positions lie side by side, with the dropped ones last.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchops._core import accuracy, runtime, shapes, sorting, tensors
from torchops._core.arguments import Scalar
from torchops._reduce.groups import Groups


class Order(NamedTuple):
    """The rearrangement of a dim that puts each group's kept positions side by side."""

    groups: Groups
    dim: int
    sequence: Tensor | None  # It holds the position at each place, or is None if nothing moves.
    places: Tensor | None  # It holds the place of each position, or is None if nothing moves.

    @staticmethod
    def of(groups: Groups) -> "Order":
        (dim,), sequence = groups.plan.dims, groups.grouped_order()
        places = None if sequence is None else sorting.invert_permutation(sequence, dim)
        return Order(groups, dim, sequence, places)

    def arranged(self, values: Tensor) -> Tensor:
        """Move ``values`` from their positions to their places."""
        return values if self.sequence is None else tensors.take(values, (self.sequence,), self.dim)

    def restored(self, values: Tensor) -> Tensor:
        """Move ``values`` from their places back to their positions."""
        return values if self.places is None else tensors.take(values, (self.places,), self.dim)

    def linked(self, by: int) -> Tensor | None:
        """Return which places are in one group with the place ``by`` earlier.

        The result is None if there are neither segments nor a mask.
        """
        groups, mask = self.groups, self.groups.mask()
        if groups.plan.segmented:
            slots = self.arranged(groups.slots())
            in_one_segment = slots == tensors.shifted(slots, by, self.dim, -1)
            return (
                in_one_segment
                if mask is None
                else in_one_segment & (slots < groups.plan.reduced_shape[self.dim])
            )
        kept = None if mask is None else self.arranged(groups.expand_to_positions(mask))
        return None if kept is None else kept & tensors.shifted(kept, by, self.dim, 0)

    def ranks(self) -> tuple[Tensor, Tensor]:
        """Return each kept position's place, and how many of its group come before it."""
        groups, dim, places = self.groups, self.dim, self.places
        if places is None:
            shape = groups.plan.shape
            places = tensors.arange_along(len(shape), dim, shape[dim], groups.plan.device)
        if groups.plan.segmented:
            return places, places - groups.broadcast(starts(groups))
        if self.places is not None:
            return places, places
        return places, places - groups.first_or_last(last=False)[0]


def accumulate(
    scan: Callable[[Tensor, int], Tensor], values: Tensor, dim: int, reverse: bool = False
) -> Tensor:
    """Run one of PyTorch's scans, such as ``torch.cumsum``, along ``dim``.

    CUDA scans only the last dim in parallel. Along any other, one thread walks each row, even if
    all later dims have size 1, and it adds in sequence. So on a device ``dim`` is moved last.
    """
    values = values.flip(dim) if reverse else values
    if values.is_cpu or dim == values.ndim - 1:
        result = scan(values, dim)
    else:
        result = scan(values.movedim(dim, -1), values.ndim - 1).movedim(-1, dim).contiguous()
    return result.flip(dim) if reverse else result


def links_or_whole_rows(linked: Tensor | None, like: Tensor, dim: int, reverse: bool) -> Tensor:
    """Return ``linked`` or, if it is None, the links that make each row of ``like`` one group."""
    if linked is not None:
        return linked
    size = like.shape[dim]
    return tensors.arange_along(like.ndim, dim, size, like.device) != (size - 1 if reverse else 0)


def starts(groups: Groups) -> Tensor:
    """Return the place where each group begins."""
    counts = groups.count()
    return accumulate(torch.cumsum, counts, groups.plan.dims[0]) - counts


def kept_first(mask: Tensor, dim: int) -> Tensor:
    """Return the positions that ``mask`` keeps, in order, followed by those that it drops."""
    size, seen = mask.shape[dim], accumulate(torch.cumsum, mask.long(), dim)
    others = (
        tensors.arange_along(mask.ndim, dim, size, mask.device)
        + seen.narrow(dim, size - 1, 1)
        - seen
    )
    return sorting.invert_permutation(torch.where(mask, seen - 1, others), dim)


def last_kept(mask: Tensor, dim: int, reverse: bool, step: int) -> tuple[Tensor, Tensor]:
    """Find the nearest kept position at least ``step`` before each one, or after it in ``reverse``.

    Returns:
        Those positions, and integers that are 0 exactly where there is no such position.
    """
    size = mask.shape[dim]
    mask = mask.flip(dim) if reverse else mask
    # The nearest positions count from 1 here, which leaves 0 to stand for none.
    if runtime.is_exporting():  # ONNX has no running maximum.
        seen = accumulate(torch.cumsum, mask.long(), dim)
        nearest = torch.where(
            seen > 0, kept_first(mask, dim).gather(dim, (seen - 1).clamp_min(0)) + 1, 0
        )
    else:
        dtype = torch.int32 if runtime.is_traced() or size < 2**31 else torch.int64
        numbers = torch.arange(1, size + 1, dtype=dtype, device=mask.device)
        nearest = accumulate(_cummax, mask * numbers.view(shapes.along(mask.ndim, dim, size)), dim)
    nearest = tensors.shifted(nearest, step, dim, 0) if step else nearest
    nearest = nearest.flip(dim) if reverse else nearest
    in_range = nearest.clamp_min(1).long()
    return size - in_range if reverse else in_range - 1, nearest


def _cummax(values: Tensor, dim: int) -> Tensor:
    return values.cummax(dim).values


def selected(groups: Groups, has_source: Tensor, values: Tensor, before: Tensor | Scalar) -> Tensor:
    """Return ``values`` where ``has_source``, and else ``before``: a number, or each group's."""
    if isinstance(before, Tensor):
        return tensors.where(has_source, values, groups.broadcast(before))
    return groups.where(has_source, values, before)


def shift(groups: Groups, values: Tensor, by: int, before: Tensor | Scalar) -> Tensor:
    """Give each position the value ``by`` places earlier in its group, or else ``before``."""
    order = Order.of(groups)
    dim, linked = order.dim, order.linked(by)
    if order.sequence is not None:
        sources = order.restored(tensors.shifted(order.sequence, by, dim, 0))
        moved = tensors.take(values, (sources,), dim)
    else:
        moved = tensors.shifted(values, by, dim, 0 if isinstance(before, Tensor) else before)
    if linked is None and isinstance(before, Tensor):
        everywhere = groups.expand_to_positions(
            values.new_ones([1] * values.ndim, dtype=torch.bool)
        )
        linked = tensors.shifted(everywhere, by, dim, 0)
    return moved if linked is None else selected(groups, order.restored(linked), moved, before)


def read_often(values: Tensor, sources: Tensor, dim: int) -> Tensor:
    """Gather ``values`` at ``sources``, with an accurate gradient for one that is read often."""
    if not (values.is_floating_point() or values.is_complex()) or not runtime.may_need_grad(values):
        return tensors.take(values, (sources,), dim)
    wide = tensors.to(values, accuracy.for_terms(values.dtype, values.device, sources.shape[dim]))
    return tensors.to(tensors.take(wide, (sources,), dim), values.dtype)
