"""Groups whose positions lie on several ranks. Only tensors of the result's size are exchanged."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchops._core import dtypes, shapes, tensors
from torchops._core.arguments import Scalar
from torchops._core.ranks import Ranks
from torchops._core.shapes import Shape
from torchops._reduce.groups import Groups, Plan
from torchops._reduce.job import How, Terms


class Across(NamedTuple):
    """Given to an op as its mask: this rank's own, and where its part of the grouped dims lies."""

    mask: Tensor | None
    ranks: Ranks
    starts: Shape
    own: Shape  # a rank with a size of 0 takes part with one position of padding
    sizes: Shape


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
        (_, _, starts, own, sizes), position = self._across, torch.zeros_like(local)
        places = tensors.coordinates(local, [max(size, 1) for size in own])
        for place, start, size in zip(places, starts, sizes, strict=True):
            position = position * size + place + start
        none = 0 if last else shapes.product(sizes) - 1
        every = self._ranks.gather(torch.where(candidate, position, none))
        return every.amax(0) if last else every.amin(0)

    def end(self, last: bool) -> tuple[Tensor, Tensor | None]:
        position = self._local.end(last)[0]
        return self._outermost(position, self._local.count() > 0, last), self.nonempty()

    def pick(self, input: Tensor, position: Tensor) -> Tensor:
        (_, _, starts, own, sizes), local = self._across, torch.zeros_like(position)
        owned = local == 0
        for place, start, size in zip(
            tensors.coordinates(position, sizes), starts, own, strict=True
        ):
            owned = owned & (place >= start) & (place < start + size)
            local = local * size + place - start
        return self._ranks.from_owner(owned, self._local.pick(input, local * owned))
