"""The few operations that every statistic is made of, whatever groups the positions."""

from collections.abc import Callable, Iterable
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from torchops._core import dtypes, runtime, tensors
from torchops._pool import fill
from torchops._pool.plan import Plan

# From deviations, the terms to add up, one after another. If told that it may, it overwrites the
# deviations once the terms before have been used.
Terms: TypeAlias = Callable[[Tensor, bool], Iterable[Tensor]]


def powers(deviations: Tensor, in_place: bool) -> Iterable[Tensor]:
    yield deviations
    yield deviations.mul_(deviations) if in_place else deviations * deviations


def squared(deviations: Tensor, in_place: bool) -> Iterable[Tensor]:
    yield deviations.mul_(deviations) if in_place else deviations * deviations


def exponentials(deviations: Tensor, in_place: bool) -> Iterable[Tensor]:
    yield deviations.exp_() if in_place else deviations.exp()


class Groups:
    """An input, its weights, and which of its positions belong to which result.

    Every tensor has the input's rank, and broadcasts against the input or against ``plan.reduced``.
    Positions count the pooled dims in row-major order. A group that keeps nothing has a sum and a
    mean of 0, some position that is in range, and anything for the rest.
    """

    plan: Plan
    input: Tensor
    weights: Tensor | None
    zero: Tensor | None = None  # a 0 on the device, if a kernel made one that backward can use
    found: tuple[Tensor, Tensor] | None = None  # values and positions, if a kernel read both

    def mask(self) -> Tensor | None:
        """Which positions are in a group, or None if all are."""
        raise NotImplementedError

    def slots(self) -> Tensor | None:
        """For segments: each position's segment, or their count if it is in none."""
        return None

    def listing(self) -> tuple[np.ndarray, np.ndarray, Tensor | None] | None:
        """For segments on the CPU: ``segments.listing``, and the mask that filters it."""
        return None

    def part(self, input: Tensor, mask: Tensor | None, weights: Tensor | None) -> "Groups":
        """Groups of the same kind, over the same dims of other tensors."""
        raise NotImplementedError

    def detached(self) -> "Groups":
        """The same groups, with no derivative."""
        return self.over(
            self.input.detach(), None if self.weights is None else self.weights.detach()
        )

    def over(self, input: Tensor, weights: Tensor | None = None) -> "Groups":
        """The same groups of another tensor, whose pooled dims have the same sizes."""
        raise NotImplementedError

    def only(self, valid: Tensor) -> "Groups":
        """These groups, with those that are not ``valid`` emptied."""
        raise NotImplementedError

    def count(self) -> Tensor:
        """How many positions each group keeps, as int64."""
        raise NotImplementedError

    def nonempty(self) -> Tensor | None:
        """Which groups keep something, or None if all do."""
        return self.count() > 0

    def divisor(self) -> Tensor:
        """``count``, but at least 1 and in the dtype of sums."""
        return self.count().clamp_min(1).to(self.plan.wide)

    def sum(self, mean: bool = False) -> Tensor:
        """The weighted sum or, without weights, the ``mean``. Rounded only if the plan allows."""
        raise NotImplementedError

    def extreme(self, largest: bool) -> Tensor:
        """The maximum or minimum, for callers that need no derivative."""
        raise NotImplementedError

    def arg_extreme(self, largest: bool) -> Tensor:
        """The first position of the maximum or minimum."""
        raise NotImplementedError

    def end(self, last: bool) -> Tensor:
        """The first or the last position."""
        raise NotImplementedError

    def pick(self, position: Tensor) -> Tensor:
        """The input at one position of each group. Nothing else is read."""
        raise NotImplementedError

    def locate(self, position: Tensor) -> Tensor:
        """``position`` as the user counts it."""
        return position

    def spread(self, values: Tensor) -> Tensor:
        """Each group's value at each of its positions, and anything elsewhere."""
        return values

    def keep(self, values: Tensor, padding: float = 0) -> Tensor:
        """``values`` at the positions that are in a group, and ``padding`` elsewhere."""
        return fill.fill_padding(values, self.mask(), padding)

    def wide_for(self, input: Tensor) -> torch.dtype:
        """The dtype in which these groups add up another tensor."""
        return self.plan.wide if input.is_complex() else dtypes.real(self.plan.wide)

    def records_grad(self) -> bool:
        return runtime.records_grad(self.input) or runtime.records_grad(self.weights)

    def centered_sums(self, center: Tensor, terms: Terms) -> list[Tensor]:
        """The weighted sum of each of ``terms(input - center)``, for a constant ``center``."""
        # Padding goes before any product, whose backward would turn its NaN into a gradient.
        deviations = self.keep(self.input - self.spread(tensors.to(center, self.plan.wide)))
        return [self.over(each, self.weights).sum() for each in terms(deviations, False)]

    def squares(self, center: Tensor, mass: Tensor, terms: Terms = powers) -> tuple[Tensor, Tensor]:
        """``sum(w * (x - mean) ** 2)`` and ``mean - center``, for a ``center`` near the mean.

        With ``squared`` for ``terms``, the center is taken for the mean, which saves two passes.
        """
        if terms is squared and not self.records_grad():
            (total,) = self.centered_sums(center, squared)
            return total, torch.zeros_like(total)
        first, second = self.centered_sums(center, powers)
        shift = first / mass
        return torch.addcmul(second, first, shift, value=-1), shift

    def exp_sum(self, center: Tensor) -> Tensor:
        """``sum(exp(x - center))``."""
        return self.centered_sums(center, exponentials)[0]
