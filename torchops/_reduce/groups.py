"""The few operations that every statistic and kernel is made of, whatever groups the positions."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from torchops._core import bounds, dtypes, kernels, runtime, shapes
from torchops._core.arguments import Scalar
from torchops._core.shapes import Dims, Shape
from torchops._reduce.job import How, Job, Terms


@dataclass(kw_only=True)
class Plan(kernels.Plan):
    """``shape`` is the input's once it has broadcast with the segments' batch dims."""

    op: str
    result_dtype: torch.dtype
    acc_dtype: torch.dtype  # Values are added up in this dtype.
    dims: Dims  # The grouped dims, ascending.
    reduced: list[int]  # A pool's shape, with the pooled dims kept.
    mask: Shape | None = None  # The mask's shape, with the input's rank.
    weights: Shape | None = None  # The weights' shape, with the input's rank.
    weights_dtype: torch.dtype | None = None  # Their dtype as the user gave them.
    lengths_batch_dim: int | None = None  # The dim that has an entry of the lengths for each row.
    lengths_dims: Dims = ()  # The dims that the lengths count along.
    segmented: bool = False
    has_dtensors: bool = False
    across: bool = False  # Whether other ranks hold positions of the same groups.
    # The rest is for pools alone.
    table_batch_dims: int = 0  # With indices, the dims in which each row has a table of its own.
    lazy: bool = False  # Whether the pool only reduces and picks, and so needs no gathered tensor.
    sparse: bool = False  # Whether the table's gradient is sparse.
    keepdim: bool = False
    empty: Scalar | str = 0
    jobs: dict[Hashable, Job] = field(default_factory=dict)


class Groups:
    """Which positions of a tensor belong to which result. They hold none of its data.

    Every tensor has the input's rank, and broadcasts against the input or against a reduction.
    Positions count the grouped dims in row-major order. A group that keeps nothing has a sum and a
    mean of 0, some position that is in range, and anything for the rest. What a kind lacks, raises.
    """

    plan: Plan
    mask_shape: Shape | None  # of `given_mask`
    slots_shape: Shape | None = None
    index: Tensor | None = None  # each position's row, if the input is a table
    _count: Tensor | None = None
    _divisor: Tensor | None = None

    def given_mask(self) -> Tensor | None:
        """The mask or lengths that the caller gave, as a mask."""
        raise NotImplementedError

    def mask(self) -> Tensor | None:
        """Which positions are in a group, or None if all are."""
        raise NotImplementedError

    def with_mask(self, mask: Tensor | None, plan: Plan | None = None) -> "Groups":
        """Groups of the same kind, with another given mask."""
        raise NotImplementedError

    def slots(self) -> Tensor:
        """For segments: each position's, or their count if it is in none."""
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

    def sequence(self) -> Tensor | None:
        """The positions, with each group's kept ones side by side, and those in none last.

        None if each group's lie side by side already.
        """
        raise NotImplementedError

    def ranked(self, values: Tensor, descending: bool) -> Tensor:
        """Such a sequence, with each group's in the stable order of ``values``. NaN is largest."""
        raise NotImplementedError

    def shift(self, values: Tensor, by: int, before: Tensor | Scalar) -> Tensor:
        """The value ``by`` kept places earlier, or else ``before``: a number, or each group's."""
        raise NotImplementedError

    def nearest(self, values: Tensor, reverse: bool, before: Tensor | Scalar) -> Tensor:
        """At dropped positions too, the last kept value so far, or else ``before``."""
        raise NotImplementedError

    def running_sum(
        self, values: Tensor, discount: Tensor | float, reverse: bool, initial: Tensor | None
    ) -> Tensor:
        """Return ``y = values + discount * (the y before)``, for values that are 0 in padding.

        ``initial`` holds each group's ``y`` before its first position.
        """
        raise NotImplementedError

    def running_product(self, factors: Tensor, reverse: bool) -> Tensor:
        """Return ``y = factors * (the y before)``, whatever the padding holds."""
        raise NotImplementedError

    def leaves(self) -> tuple[Tensor | None, Tensor | None]:
        """The segments' own slots and lengths, if there are segments."""
        raise NotImplementedError

    def spanning(self, values: Tensor) -> Tensor:
        """``values``, expanded until each position has its own."""
        raise NotImplementedError

    def locate(self, position: Tensor) -> Tensor:
        """``position`` as the user counts it."""
        raise NotImplementedError

    def broadcast(self, values: Tensor) -> Tensor:
        """Each group's value at each of its positions, and anything elsewhere."""
        raise NotImplementedError

    def where(self, mask: Tensor, values: Tensor, other: Scalar) -> Tensor:
        """``fill`` with a mask of the caller's, which is no larger than ``values``."""
        raise NotImplementedError

    def reduce(
        self, input: Tensor, how: How, weights: Tensor | None = None, rounded: bool = False
    ) -> Tensor:
        """Only a sum takes ``weights``, and only it and the mean have derivatives.

        They come in the plan's ``acc_dtype`` or, if ``rounded`` allows, in the input's.
        """
        raise NotImplementedError

    def reduce_by_operator(self, job: Job, input: Tensor, weights: Tensor | None) -> Tensor:
        """Run ``job`` in a compiled graph by a custom operator, which calls the eager kernels."""
        raise NotImplementedError

    def sum_terms(
        self, input: Tensor, center: Tensor, terms: Terms, weights: Tensor | None = None
    ) -> Sequence[Tensor]:
        """The weighted sum of each of ``terms`` of ``input - center``, for a constant center."""
        raise NotImplementedError

    def local(self) -> "Groups":
        """Return the groups of this rank's positions alone, whose reductions need no collective."""
        return self

    def sum_over_ranks(self, *parts: Tensor) -> Sequence[Tensor]:
        """Add up, over the ranks, tensors of one shape that came from the ``local`` groups."""
        return parts

    def nonempty(self) -> Tensor | None:
        """Which groups keep something, or None if all do."""
        return self.count() > 0

    def divisor(self) -> Tensor:
        """``count``, but at least 1 and in the dtype of sums."""
        if self._divisor is None:
            self._divisor = self.count().clamp_min(1).to(dtypes.real(self.plan.acc_dtype))
        return self._divisor

    def sum_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """Return the dtype in which this call adds up values of ``dtype``."""
        return self.plan.acc_dtype if dtype.is_complex else dtypes.real(self.plan.acc_dtype)

    def mass(self, weights: Tensor) -> Tensor:
        """The sum of each group's kept weights."""
        return self.reduce(self.spanning(weights), "sum")

    def fill(self, values: Tensor, padding: Scalar = 0) -> Tensor:
        """``values`` at the positions that are in a group, and ``padding`` elsewhere."""
        mask = self.mask()
        return values if mask is None else self.where(mask, values, padding)

    def only(self, valid: Tensor) -> "Groups":
        """With the groups that are not ``valid`` emptied, so that no NaN reaches a gradient."""
        if bounds.is_known_true(valid):
            return self
        return self.with_mask(bounds.both(self.given_mask(), self.broadcast(valid)))

    def for_backward(self, mask: Tensor | None, *grads: Tensor) -> "Groups":
        """``with_mask``, on the route of a backward pass that was given ``grads``."""
        return self._on_route(mask, runtime.backward_route(*grads))

    def beside(self, other: Tensor) -> "Groups":
        """For one more operand than the plan has seen, which alone may have a tangent."""
        traced = runtime.route(other) == "traced" != self.plan.route
        return self._on_route(self.given_mask(), "traced") if traced else self

    def _on_route(self, mask: Tensor | None, route: runtime.Route) -> "Groups":
        if route == self.plan.route or route == "cpu":
            return self.with_mask(mask)
        return self.with_mask(mask, replace(self.plan, route=route, chosen={}, jobs={}))

    def job(
        self,
        how: How,
        input: Tensor,
        weights: Tensor | None = None,
        terms: Terms | None = None,
        rounded: bool = False,
        index_dims: int = 0,
    ) -> Job:
        """In eager mode the plan keeps each job, and so the kernel that was chosen for it."""
        plan, dtype, shape = self.plan, input.dtype, input.shape
        grad = input.requires_grad or (weights is not None and weights.requires_grad)
        grad, traced = grad and torch.is_grad_enabled(), plan.route == "traced"
        strides = () if traced else input.stride()
        scale = None if weights is None else weights.shape
        key = how, terms, rounded, index_dims, dtype, grad, shape, strides, self.mask_shape, scale
        job = None if traced else plan.jobs.get(key)
        if job is None:
            job = Job(
                *kernels.Described(plan.route, plan.device, dtype, grad, shape, strides),
                how=how,
                terms=terms,
                acc_dtype=self.sum_dtype(dtype),
                rounded=rounded,
                dims=plan.dims,
                mask=self.mask_shape,
                weights=scale,
                segments=self.slots_shape,
                reduced=shapes.resized(shape, plan.dims, [plan.reduced[d] for d in plan.dims]),
                index_dims=index_dims,
            )
            if not traced:
                plan.jobs[key] = job
        return job
