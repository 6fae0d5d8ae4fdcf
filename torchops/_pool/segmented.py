"""Groups that are the segments of one dim."""

import numpy as np
import torch
from torch import Tensor

from torchops._core import bounds, shapes, tensors
from torchops._groups import segments
from torchops._groups.segments import Segments
from torchops._pool import gradients, kernels, scatter
from torchops._pool import plan as plans
from torchops._pool.dispatch import Dispatching
from torchops._pool.plan import Plan, Segmenting


class Segmented(Dispatching):
    """For spans, the input holds each span's members end to end, and ``members`` says whence."""

    tables = kernels.OVER_SEGMENTS

    def __init__(
        self,
        plan: Plan,
        input: Tensor,
        mask: Tensor | None,
        weights: Tensor | None,
        given: Segments,
    ) -> None:
        self.plan, self.input, self.weights = plan, input, weights
        self._given, self._filter, self._dim = given, mask, plan.dims[0]
        self._slots: Tensor | None = None
        self._count: Tensor | None = None

    def _aligned(self, leaf: Tensor) -> Tensor:
        """A tensor ``(*batch, n)`` of the segments, with the input's rank."""
        return aligned(leaf, len(self.plan.shape), self._dim)

    def slots(self) -> Tensor:
        if self._slots is None:
            slots = self._aligned(self._given._slots)
            none = self._given.count
            self._slots = slots if self._filter is None else torch.where(self._filter, slots, none)
        return self._slots

    def listing(self) -> tuple[np.ndarray, np.ndarray, Tensor | None]:
        return *segments.listing(self._given), self._filter

    def mask(self) -> Tensor | None:
        mask = self.slots() < self._given.count
        return None if self.plan.route == "cpu" and bounds.is_known_true(mask) else mask

    def part(self, input: Tensor, mask: Tensor | None, weights: Tensor | None) -> "Segmented":
        return of("", input, self._dim, self.wide_for(input), False, mask, weights, self._given)

    def over(self, input: Tensor, weights: Tensor | None = None) -> "Segmented":
        shape = [b if a == 1 else a for a, b in zip(input.shape, self.slots().shape, strict=True)]
        return self.part(input.expand(*shape), self._filter, weights)

    def detached(self) -> "Segmented":
        weights = None if self.weights is None else self.weights.detach()
        return Segmented(self.plan, self.input.detach(), self._filter, weights, self._given)

    def only(self, valid: Tensor) -> "Segmented":
        return self.part(self.input, bounds.both(self._filter, self.spread(valid)), self.weights)

    def count(self) -> Tensor:
        if self._filter is None:
            return self._aligned(self._given._lengths)
        if self._count is None:
            slots = self.slots()
            ones = torch.ones_like(slots)
            self._count = scatter.reduce(ones, slots, self._dim, self._given.count, "sum", 0)
        return self._count

    def end(self, last: bool) -> Tensor:
        return scatter.end(self.slots(), self._dim, self._given.count, last)

    def pick(self, position: Tensor) -> Tensor:
        if self.found is not None and self.found[1] is position:
            return gradients.Picked.apply(self.input, self.found[0], position, self.plan)
        return tensors.take(self.input, (position,), self._dim)

    def locate(self, position: Tensor) -> Tensor:
        if self._given._members is None:
            return position
        return scatter.read(self._aligned(self._given._members), position, self._dim)

    def spread(self, values: Tensor) -> Tensor:
        return scatter.spread(values, self.slots(), self._dim)


def aligned(leaf: Tensor, rank: int, dim: int) -> Tensor:
    batch = leaf.shape[:-1]
    shape = [*batch, *shapes.along(rank, dim, leaf.shape[-1])[len(batch) :]]
    return tensors.savable(leaf).reshape(*shape)


def of(
    op: str,
    input: Tensor,
    dim: int,
    wide: torch.dtype,
    may_round: bool,
    mask: Tensor | None,
    weights: Tensor | None,
    given: Segments,
) -> Segmented:
    """For a mask and weights of the input's rank."""
    sizes = Segmenting(given._slots.shape[:-1], given.count)
    plan = plans.of(
        op,
        input,
        dim,
        wide,
        may_round=may_round,
        mask=mask,
        weights=weights,
        segments=sizes,
        slots=given._slots,
    )
    return Segmented(plan, input, mask, weights, given)
