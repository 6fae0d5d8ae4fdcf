"""Groups whose positions lie on several ranks. Only tensors of the result's size are exchanged."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchops._core import dtypes, shapes, tensors
from torchops._core.arguments import Scalar
from torchops._core.ranks import Ranks
from torchops._core.shapes import Shape
from torchops._reduce import scatter
from torchops._reduce.groups import Groups, Plan, Recurrence
from torchops._reduce.job import How, Terms
from torchops._sequences import scan


class Across(NamedTuple):
    """Given to an op as its mask: this rank's own, and where its part of the grouped dims lies."""

    mask: Tensor | None
    ranks: Ranks
    starts: Shape
    own: Shape  # a rank with a size of 0 takes part with one position of padding
    sizes: Shape
    ordered: bool = False  # whether there are segments whose ids never fall


class Sharded(Groups):
    """``local`` holds this rank's positions."""

    def __init__(self, local: Groups, across: Across) -> None:
        self.plan, self.mask_shape = local.plan, local.mask_shape
        self._local, self._across, self._ranks = local, across, across.ranks

    def given_mask(self) -> Tensor | None:
        return self._local.given_mask()

    def mask(self) -> Tensor | None:
        return self._local.mask()

    def with_mask(self, mask: Tensor | None, plan: Plan | None = None) -> "Sharded":
        return Sharded(self._local.with_mask(mask, plan), self._across)

    def only(self, valid: Tensor) -> "Sharded":
        return Sharded(self._local.only(valid), self._across)

    def mass(self, weights: Tensor) -> Tensor:
        return self._ranks.sum(self._local.mass(weights))

    def spanning(self, values: Tensor) -> Tensor:
        return self._local.spanning(values)

    def where(self, mask: Tensor, values: Tensor, other: Scalar) -> Tensor:
        return self._local.where(mask, values, other)

    def locate(self, position: Tensor) -> Tensor:
        return position

    def broadcast(self, values: Tensor) -> Tensor:
        return self._local.broadcast(self._ranks.share(values))

    def count(self) -> Tensor:
        if self._count is None:
            self._count = self._ranks.sum(self._local.count())
        return self._count

    def reduce(
        self, input: Tensor, how: How, weights: Tensor | None = None, rounded: bool = False
    ) -> Tensor:
        if how in ("sum", "mean"):
            total = self._ranks.sum(self._local.reduce(input, "sum", weights))
            return total / self.divisor() if how == "mean" else total
        part, some = self._local.reduce(input, how), self._local.count() > 0
        if how == "prod":
            return self._ranks.gather(part).prod(0)
        values = self._local.pick(input, part) if how in ("argmax", "argmin") else part
        every = self._ranks.gather(tensors.where(some, values, dtypes.identity(how, values.dtype)))
        best = every.amax(0) if how.endswith("max") else every.amin(0)
        if values is part:
            return best
        return self._outermost(part, some & ((values == best) | (values != values)), last=False)

    def sum_terms(
        self, input: Tensor, center: Tensor, terms: Terms, weights: Tensor | None = None
    ) -> Sequence[Tensor]:
        parts = self._local.sum_terms(input, center, terms, weights)
        return self._ranks.sum(torch.stack(list(parts))).unbind()

    def _outermost(self, local: Tensor, candidate: Tensor, last: bool) -> Tensor:
        """The first or last of the candidates' ``local`` positions, as one in the whole input."""
        across, position = self._across, torch.zeros_like(local)
        places = tensors.coordinates(local, [max(size, 1) for size in across.own])
        for place, start, size in zip(places, across.starts, across.sizes, strict=True):
            position = position * size + place + start
        none = 0 if last else shapes.product(across.sizes) - 1
        every = self._ranks.gather(torch.where(candidate, position, none))
        return every.amax(0) if last else every.amin(0)

    def end(self, last: bool) -> tuple[Tensor, Tensor | None]:
        position = self._local.end(last)[0]
        return self._outermost(position, self._local.count() > 0, last), self.nonempty()

    def pick(self, input: Tensor, position: Tensor) -> Tensor:
        across, local = self._across, torch.zeros_like(position)
        owned, places = local == 0, tensors.coordinates(position, across.sizes)
        for place, start, size in zip(places, across.starts, across.own, strict=True):
            owned = owned & (place >= start) & (place < start + size)
            local = local * size + place - start
        return self._ranks.from_owner(owned, self._local.pick(input, local * owned))

    def _earlier(self, reverse: bool, *running: Tensor) -> Iterator[Sequence[Tensor]]:
        """For each rank in turn: which groups it keeps before this one, and where ``running`` ends.

        Every rank takes all of them, so that all backward passes have the same collectives.
        """
        local, (dim,), (own, count) = self._local, self.plan.dims, self._ranks.own()
        position, edges = local.end(last=not reverse)[0], None
        parts = [local.count() > 0, *[local.pick(local.spanning(t), position) for t in running]]
        if self._across.ordered:  # only the segment at the edge goes on
            slots, segments = local.with_mask(None).slots(), self.plan.reduced[dim]
            edge = slots.narrow(dim, 0 if reverse else slots.shape[dim] - 1, 1)
            parts = [scatter.read(each, edge.clamp_max(segments - 1), dim) for each in parts]
            edges = self._ranks.gather(edge) == tensors.steps(edge.ndim, dim, segments, edge.device)
        some, *tails = [self._ranks.share(self._ranks.gather(each)) for each in parts]
        some = some if edges is None else some & edges
        for rank in range(count)[:: -1 if reverse else 1]:
            yield some[rank] & (rank > own if reverse else rank < own), *[t[rank] for t in tails]

    def _carried(self, values: Tensor, reverse: bool, before: Tensor | Scalar) -> Tensor:
        """Each group's last kept value on the ranks before this one, or else ``before``."""
        if not isinstance(before, Tensor):
            before = values.new_full([1] * values.ndim, before)
        for counts, tail in () if 0 in self.plan.reduced else self._earlier(reverse, values):
            before = tensors.where(counts, tail, before)
        return before

    def shift(self, values: Tensor, by: int, before: Tensor | Scalar) -> Tensor:
        step = (by > 0) - (by < 0)
        for _ in range(min(abs(by), self._across.sizes[0]) or 1):
            values = self._local.shift(values, step, self._carried(values, by < 0, before))
        return values if isinstance(before, Tensor) else self.fill(values, before)

    def nearest(self, values: Tensor, reverse: bool, before: Tensor | Scalar) -> Tensor:
        found = self._local.nearest(values, reverse, self._carried(values, reverse, before))
        return found if isinstance(before, Tensor) else self.with_mask(None).fill(found, before)

    def scan(self, values: Tensor, recurrence: Recurrence) -> Tensor:
        """Each rank's part acts on what comes into it as one step of the same recurrence."""
        local, (_, reverse, initial, cuts) = self._local, recurrence
        alone = recurrence._replace(initial=None)
        if 0 in self.plan.reduced:
            return local.scan(values, recurrence)
        carry = values.new_zeros([1] * values.ndim) if initial is None else initial
        exists = torch.full_like(carry, initial is not None, dtype=torch.bool)
        running = local.scan(values, alone), scan.factor_so_far(local, values, recurrence)
        for counts, total, factor in self._earlier(reverse, *running):
            factor = torch.where(counts, torch.where(exists, factor, 0), 1)
            carry = torch.where(carry.isfinite() | (factor != 0), carry, 0) if cuts else carry
            carry, exists = torch.where(counts, total, 0) + factor * carry, exists | counts
        entering = scan.carried_in(local, recurrence, carry)
        return local.scan(values + torch.where(local.broadcast(exists), entering, 0), alone)
