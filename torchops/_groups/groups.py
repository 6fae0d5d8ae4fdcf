"""The few operations that every statistic is made of, whatever groups the positions."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from torchops._core import bounds, dtypes, runtime
from torchops._core.shapes import Shape
from torchops._groups.plan import Plan
from torchops._reduce import gradients, table
from torchops._reduce.job import Job, Terms

Grouped: TypeAlias = tuple["Groups", Tensor, Tensor | None]  # with the input and weights lined up


class Order(NamedTuple):
    """One grouped dim, rearranged so that each group's kept positions lie side by side."""

    sequence: Any  # the position at each place, or None if they lie so already
    places: Any  # each position's place: its rank in its group, from the group's start
    slots: Tensor | None  # the segment at each place, or None if a row is one group


class Groups:
    """Which positions of a tensor belong to which result. They hold none of its data.

    Every tensor has the input's rank, and broadcasts against the input or against a reduction.
    Positions count the grouped dims in row-major order. A group that keeps nothing has a sum and a
    mean of 0, some position that is in range, and anything for the rest.
    """

    plan: Plan
    mask_shape: Shape | None  # of `given_mask`
    slots_shape: Shape | None = None
    _count: Tensor | None = None
    _divisor: Tensor | None = None

    def given_mask(self) -> Any:
        """The mask or lengths that the caller gave, as a mask, or None."""
        raise NotImplementedError

    def mask(self) -> Any:
        """Which positions are in a group, or None if all are."""
        return self.given_mask()

    def with_mask(self, mask: Tensor | None, plan: Plan | None = None) -> "Groups":
        """Groups of the same kind, with another given mask."""
        raise NotImplementedError

    def slots(self) -> Any:
        """Each position's group along the one grouped dim, or their count if it is in none."""
        raise NotImplementedError

    def listing(self) -> tuple[np.ndarray, np.ndarray]:
        """For segments on the CPU: their members in order, and each one's bounds among those."""
        raise NotImplementedError

    def count(self) -> Tensor:
        """How many positions each group keeps, as int64."""
        raise NotImplementedError

    def end(self, last: bool) -> tuple[Tensor, Tensor | None]:
        """The first or the last position, and ``nonempty()``."""
        raise NotImplementedError

    def pick(self, input: Tensor, position: Tensor) -> Tensor:
        """``input`` at one position of each group. Nothing else is read."""
        raise NotImplementedError

    def order(self) -> Order:
        raise NotImplementedError

    def spanning(self, values: Tensor) -> Tensor:
        """``values``, expanded until each position has its own."""
        raise NotImplementedError

    def at_members(self, values: Tensor, full: bool = False) -> Tensor:
        """A tensor laid out like the user's input, at the positions that these groups count.

        Unless it is ``full``, a size of 1 broadcasts.
        """
        return values

    def locate(self, position: Tensor) -> Tensor:
        """``position`` as the user counts it."""
        return position

    def broadcast(self, values: Tensor) -> Tensor:
        """Each group's value at each of its positions, and anything elsewhere."""
        return values

    def nonempty(self) -> Tensor | None:
        """Which groups keep something, or None if all do."""
        return self.count() > 0

    def divisor(self) -> Tensor:
        """``count``, but at least 1 and in the dtype of sums."""
        if self._divisor is None:
            self._divisor = self.count().clamp_min(1).to(dtypes.real(self.plan.acc_dtype))
        return self._divisor

    def only(self, valid: Tensor) -> "Groups":
        """With the groups that are not ``valid`` emptied, so that no NaN reaches a gradient."""
        if bounds.is_known_true(valid):
            return self
        return self.with_mask(bounds.both(self.given_mask(), self.broadcast(valid)))

    def for_backward(self, mask: Tensor | None, *grads: Tensor) -> "Groups":
        """``with_mask``, on the route of a backward pass that was given ``grads``."""
        route = runtime.backward_route(*grads)
        if route == self.plan.route or route == "cpu":
            return self.with_mask(mask)
        return self.with_mask(mask, replace(self.plan, route=route, chosen={}))

    def reduce(
        self, input: Tensor, how: str, weights: Tensor | None = None, rounded: bool = False
    ) -> Tensor:
        """Each group's "sum", "mean", "prod", "amax", "amin", "argmax" or "argmin".

        Only a sum takes ``weights``, and only it and the mean have derivatives. They come in the
        plan's ``acc_dtype`` or, if ``rounded`` allows, in the input's.
        """
        job = self.job(how, input, weights, None, rounded)
        if job.grad and table.is_tuned(job):
            return gradients.Sums.apply(input, weights, None, job, self)
        return table.run(job, self, input, weights, None)

    def sum_terms(
        self, input: Tensor, center: Tensor, terms: Terms, weights: Tensor | None = None
    ) -> Sequence[Tensor]:
        """The weighted sum of each of ``terms`` of ``input - center``, for a constant center."""
        job = self.job("sum", input, weights, terms)
        if job.grad and table.is_tuned(job):
            return gradients.Sums.apply(input, weights, center, job, self)
        return table.run(job, self, input, weights, center)

    def mass(self, weights: Tensor) -> Tensor:
        """The sum of each group's kept weights."""
        return self.reduce(self.spanning(weights), "sum")

    def fill(self, values: Tensor, padding: Any = 0) -> Tensor:
        """``values`` at the positions that are in a group, and ``padding`` elsewhere."""
        mask = self.mask()
        return values if mask is None else self.tuned("fill", values, mask, padding)

    def where(self, mask: Any, values: Tensor, other: Any) -> Tensor:
        """``fill`` with a mask of the caller's, which is no larger than ``values``."""
        return self.tuned("fill", values, mask, other)

    def tuned(self, how: str, input: Tensor, *arguments: Any) -> Any:
        """The result of a kernel that does a whole op, or None if the table has none for it."""
        job = self.job(how, input)
        return table.run(job, self, input, *arguments)

    def job(
        self,
        how: str,
        input: Tensor,
        weights: Tensor | None = None,
        terms: Terms | None = None,
        rounded: bool = False,
        index_dims: int = 0,
    ) -> Job:
        """In eager mode the plan keeps each job, and so the kernel that was chosen for it."""
        plan = self.plan
        grad = input.requires_grad or (weights is not None and weights.requires_grad)
        strides = () if plan.route == "traced" else input.stride()
        tensor = input.dtype, grad and torch.is_grad_enabled(), input.shape, strides
        operands = self.mask_shape, None if weights is None else weights.shape, self.slots_shape
        key = how, terms, rounded, tensor, operands, index_dims
        job = None if plan.route == "traced" else plan.chosen.get(key)
        if job is None:
            acc_dtype = plan.acc_dtype if input.is_complex() else dtypes.real(plan.acc_dtype)
            reduced = list(input.shape)
            for dim in plan.dims:
                reduced[dim] = plan.reduced[dim]
            fields: Any = *tensor, how, terms, acc_dtype, rounded, plan.dims, *operands, reduced
            job = Job(plan.route, plan.device, *fields, index_dims=index_dims)
            if plan.route != "traced":
                plan.chosen[key] = job
        return job
