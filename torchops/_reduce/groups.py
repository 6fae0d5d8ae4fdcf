"""The interface between an op's arithmetic and the way in which its positions are grouped.

A *group* is the set of positions that give one result: a row of a padded batch, a segment, or the
rows of a table that one list of indices names. A position is *kept* if it is in a group, and is
*dropped*, or *padding*, if it is not. An op is written once, with methods such as ``reduce``,
``broadcast`` and ``fill``, and then works for every kind of groups. The kinds themselves are
subclasses of ``Groups``, in ``_groups/`` and ``_sharding/``.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from torchops._core import bounds, dtypes, kernels, runtime, shapes
from torchops._core.arguments import Scalar
from torchops._core.shapes import Dims, Shape
from torchops._reduce import bitwise
from torchops._reduce.job import Job, Reduction, Terms


@dataclass(kw_only=True)
class GroupsPlan(kernels.CallPlan):
    """All that the metadata of a call on groups tells. It holds no tensor, so it can be cached.

    ``shape`` is the input's shape, after broadcasting with the batch dims of the segments.
    """

    op: str  # The public function's name, for error messages.
    result_dtype: torch.dtype
    acc_dtype: torch.dtype  # Values are added up in this dtype.
    dims: Dims  # The grouped dims, ascending.
    reduced_shape: list[int]  # A pool's shape, with the pooled dims kept.
    mask_shape: Shape | None = None  # The mask's shape, with the input's rank.
    weights_shape: Shape | None = None  # The weights' shape, with the input's rank.
    weights_dtype: torch.dtype | None = None  # Their dtype as the user gave them.
    lengths_batch_dim: int | None = None  # The dim that has an entry of the lengths for each row.
    lengths_dims: Dims = ()  # The dims that the lengths count along.
    segmented: bool = False  # Whether the groups are segments.
    has_dtensors: bool = False  # Whether any argument is a DTensor.
    spans_ranks: bool = False  # Whether other ranks hold positions of the same groups.
    # The next five fields are for pools alone.
    table_batch_dims: int = 0  # With indices, the dims in which each row has a table of its own.
    # Whether the pool only reduces and picks, and so needs no gathered tensor.
    skips_gather: bool = False
    sparse_grad: bool = False  # Whether the table's gradient is sparse.
    keepdim: bool = False
    empty: Scalar | str = 0  # The result of a group that keeps nothing, or "raise".
    jobs: dict[Hashable, Job] = field(default_factory=dict)  # The cache of `Groups.job`.


class Groups:
    """The assignment of a tensor's positions to groups. It holds none of the tensor's data.

    Every tensor that a method takes or returns has the input's rank, and broadcasts either against
    the input or against a reduction of it. A *position* counts the grouped dims in row-major order.
    A group that keeps nothing has a sum and a mean of 0. Its positions are merely in range, and its
    other results are arbitrary. A method that a kind of groups does not support raises
    ``NotImplementedError``.

    Attributes:
        plan: The plan of the call.
        mask_shape: The shape of ``user_mask()``, which is known without building that mask.
        slots_shape: For segments, the shape of their ids, with the input's rank.
        index: If the input is a table, the row that each position reads.
    """

    plan: GroupsPlan
    mask_shape: Shape | None
    slots_shape: Shape | None = None
    index: Tensor | None = None
    _count: Tensor | None = None
    _divisor: Tensor | None = None

    def user_mask(self) -> Tensor | None:
        """Return the caller's mask or lengths as a bool mask, or None if there are neither.

        Unlike ``mask()``, it does not drop the positions that are in no segment.
        """
        raise NotImplementedError

    def mask(self) -> Tensor | None:
        """Return which positions are in a group, or None if all of them are."""
        raise NotImplementedError

    def with_mask(self, mask: Tensor | None, plan: GroupsPlan | None = None) -> "Groups":
        """Return groups of the same kind, with ``mask`` in place of ``user_mask()``."""
        raise NotImplementedError

    def slots(self) -> Tensor:
        """Return each position's segment id, or the number of segments for a dropped position."""
        raise NotImplementedError

    def listing(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the positions of one segment after another, and the segments' offsets among them.

        It is for the CPU alone, and ignores the mask. The last offset is the number of positions.
        """
        raise NotImplementedError

    def count(self) -> Tensor:
        """Return how many positions each group keeps, as int64."""
        raise NotImplementedError

    def first_or_last(self, last: bool) -> tuple[Tensor, Tensor | None]:
        """Return each group's first or last kept position, and the result of ``nonempty()``."""
        raise NotImplementedError

    def pick(self, input: Tensor, position: Tensor) -> Tensor:
        """Return ``input`` at one position of each group, without reading any other position."""
        raise NotImplementedError

    def grouped_order(self) -> Tensor | None:
        """Return the positions with each group's side by side, and the dropped positions last.

        The result is None if each group's positions lie side by side already.
        """
        raise NotImplementedError

    def argsort(self, values: Tensor, descending: bool) -> Tensor:
        """Return the positions as ``grouped_order()`` does, with each group sorted by ``values``.

        The sort is stable, and NaN is the largest value.
        """
        raise NotImplementedError

    def shift(self, values: Tensor, by: int, before: Tensor | Scalar) -> Tensor:
        """Give each kept position the value that lies ``by`` kept positions earlier in its group.

        Where there is no such value it gets ``before``: a number, or a value for each group.
        """
        raise NotImplementedError

    def forward_fill(self, values: Tensor, reverse: bool, before: Tensor | Scalar) -> Tensor:
        """Give every position, even a dropped one, the nearest kept value at or before it.

        With ``reverse`` the search runs the other way. If it finds nothing, it gives ``before``.
        """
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

    def segment_tensors(self) -> tuple[Tensor | None, Tensor | None]:
        """Return the segments' ids and lengths, as a custom operator takes them.

        Both are None if the groups are not segments.
        """
        raise NotImplementedError

    def expand_to_positions(self, values: Tensor) -> Tensor:
        """Expand ``values``, which may broadcast, until each position has an entry of its own."""
        raise NotImplementedError

    def to_input_index(self, position: Tensor) -> Tensor:
        """Convert positions of these groups into indices along the dim of the user's input.

        The two differ for spans, whose positions count the members of all spans end to end.
        """
        raise NotImplementedError

    def broadcast(self, values: Tensor) -> Tensor:
        """Give each kept position its group's value. What the padding gets is arbitrary."""
        raise NotImplementedError

    def where(self, mask: Tensor, values: Tensor, other: Scalar) -> Tensor:
        """Return ``torch.where(mask, values, other)`` by the fastest kernel for this call."""
        raise NotImplementedError

    def reduce(
        self,
        input: Tensor,
        reduction: Reduction,
        weights: Tensor | None = None,
        rounded: bool = False,
    ) -> Tensor:
        """Reduce each group of ``input``, and keep the reduced dims.

        Args:
            input: The tensor to reduce. Its padding may hold anything, even NaN.
            reduction: The reduction. Only ``"sum"`` and ``"mean"`` are differentiable.
            weights: A factor for each position. Only ``"sum"`` takes it.
            rounded: Whether a sum or a mean may come in the input's dtype, where that is cheaper.
                Otherwise it comes in the plan's ``acc_dtype``.
        """
        raise NotImplementedError

    def reduce_by_operator(self, job: Job, input: Tensor, weights: Tensor | None) -> Tensor:
        """Run ``job`` in a compiled graph by a custom operator, which calls the eager kernels."""
        raise NotImplementedError

    def sum_terms(
        self, input: Tensor, center: Tensor, terms: Terms, weights: Tensor | None = None
    ) -> Sequence[Tensor]:
        """Return, for each function of ``terms``, each group's weighted sum of that function.

        The functions are applied to ``input - center``. The center gets no gradient.
        """
        raise NotImplementedError

    def local(self) -> "Groups":
        """Return the groups of this rank's positions alone, whose reductions need no collective."""
        return self

    def sum_over_ranks(self, *parts: Tensor) -> Sequence[Tensor]:
        """Add up, over the ranks, tensors of one shape that came from the ``local`` groups."""
        return parts

    def nonempty(self) -> Tensor | None:
        """Return which groups keep a position, or None if all of them are known to."""
        return self.count() > 0

    def divisor(self) -> Tensor:
        """Return ``count()`` as a safe divisor: at least 1, and in the real dtype of the sums."""
        if self._divisor is None:
            self._divisor = self.count().clamp_min(1).to(dtypes.real(self.plan.acc_dtype))
        return self._divisor

    def sum_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """Return the dtype in which this call adds up values of ``dtype``."""
        return self.plan.acc_dtype if dtype.is_complex else dtypes.real(self.plan.acc_dtype)

    def total_weight(self, weights: Tensor) -> Tensor:
        """Return the sum of each group's kept weights."""
        return self.reduce(self.expand_to_positions(weights), "sum")

    def fill(self, values: Tensor, padding: Scalar = 0) -> Tensor:
        """Return ``values`` at the kept positions, and ``padding`` elsewhere."""
        mask = self.mask()
        return values if mask is None else self.where(mask, values, padding)

    def clear_padding(self, temporary: Tensor) -> Tensor:
        """Return ``temporary`` with 0 in the padding, in its own memory where that is safe.

        It is a floating tensor of the input's shape, which the caller made and no longer needs.
        """
        if self.plan.route != "cpu" or not runtime.may_overwrite(temporary):
            return self.fill(temporary)
        bitwise.fill_padding(temporary, self.mask(), out=temporary)
        return temporary

    def restricted_to(self, valid: Tensor) -> "Groups":
        """Return these groups with all but the ``valid`` ones emptied.

        That keeps the NaN of an invalid group out of the gradients.
        """
        if bounds.is_known_true(valid):
            return self
        return self.with_mask(bounds.intersect_masks(self.user_mask(), self.broadcast(valid)))

    def for_backward(self, mask: Tensor | None, *grads: Tensor) -> "Groups":
        """Return these groups with their saved ``mask``, on the route of this backward pass.

        That route depends on ``grads``, and may allow less than the forward pass's route did.
        """
        return self._on_route(mask, runtime.backward_route(*grads))

    def for_operand(self, other: Tensor) -> "Groups":
        """Return groups that are also safe for ``other``, an operand that the plan has not seen.

        It may be the only operand with a forward-mode tangent, which needs the traced route.
        """
        if runtime.route(other) == "traced" and self.plan.route != "traced":
            return self._on_route(self.user_mask(), "traced")
        return self

    def _on_route(self, mask: Tensor | None, route: runtime.Route) -> "Groups":
        """Return ``with_mask(mask)`` on ``route``, with its kernels chosen afresh if need be."""
        # Whatever was chosen for another route is correct on the CPU too.
        if route == self.plan.route or route == "cpu":
            return self.with_mask(mask)
        return self.with_mask(mask, replace(self.plan, route=route, chosen={}, jobs={}))

    def job(
        self,
        reduction: Reduction,
        input: Tensor,
        weights: Tensor | None = None,
        terms: Terms | None = None,
        rounded: bool = False,
        index_dims: int = 0,
    ) -> Job:
        """Describe a reduction of ``input`` over these groups.

        In eager mode the plan caches each job, and with it the kernel that was chosen for it.
        """
        plan = self.plan
        is_traced = plan.route == "traced"
        requires_grad = input.requires_grad or (weights is not None and weights.requires_grad)
        grad = requires_grad and torch.is_grad_enabled()
        dtype, shape = input.dtype, input.shape
        strides = () if is_traced else input.stride()
        weights_shape = None if weights is None else weights.shape
        mask_shape = self.mask_shape
        key = (
            reduction,
            terms,
            rounded,
            index_dims,
            dtype,
            grad,
            shape,
            strides,
            mask_shape,
            weights_shape,
        )
        job = None if is_traced else plan.jobs.get(key)
        if job is None:
            job = Job(
                route=plan.route,
                device=plan.device,
                dtype=dtype,
                needs_grad=grad,
                shape=shape,
                strides=strides,
                reduction=reduction,
                terms=terms,
                acc_dtype=self.sum_dtype(dtype),
                rounded=rounded,
                dims=plan.dims,
                mask_shape=mask_shape,
                weights_shape=weights_shape,
                slots_shape=self.slots_shape,
                reduced_shape=shapes.resized(
                    shape, plan.dims, [plan.reduced_shape[dim] for dim in plan.dims]
                ),
                index_dims=index_dims,
            )
            if not is_traced:
                plan.jobs[key] = job
        return job
