"""Groups that are the rows of a padded batch."""

import torch
from torch import Tensor

from torchops._core import bounds, dtypes, shapes, tensors
from torchops._pool import gradients, kernels, portable
from torchops._pool import plan as plans
from torchops._pool.dispatch import Dispatching
from torchops._pool.plan import Plan


class Masked(Dispatching):
    """``lengths``, for one pooled dim, stay lengths until a kernel asks for the mask."""

    tables = kernels.OVER_MASKS

    def __init__(
        self,
        plan: Plan,
        input: Tensor,
        mask: Tensor | None,
        weights: Tensor | None,
        lengths: Tensor | None = None,
    ) -> None:
        self.plan, self.input, self.weights = plan, input, weights
        self._mask, self._lengths = mask, lengths
        self._nonempty: Tensor | None = None
        self._divisor: Tensor | None = None

    def mask(self) -> Tensor | None:
        if self._mask is None and self._lengths is not None:
            shape, (dim,) = self.plan.shape, self.plan.dims
            self._mask = (
                tensors.steps(len(shape), dim, shape[dim], self.plan.device) < self._lengths
            )
        return self._mask

    def _full_mask(self) -> Tensor:
        mask = self.mask()
        assert mask is not None
        return portable.over_all_positions(mask, self.plan.shape, self.plan.dims)

    def part(self, input: Tensor, mask: Tensor | None, weights: Tensor | None) -> "Masked":
        plan = plans.of("", input, self.plan.dims, self.wide_for(input), mask=mask, weights=weights)
        return Masked(plan, input, mask, weights)

    def over(self, input: Tensor, weights: Tensor | None = None) -> "Masked":
        return self.part(input, self.mask(), weights)

    def detached(self) -> "Masked":
        weights = None if self.weights is None else self.weights.detach()
        twin = Masked(self.plan, self.input.detach(), self.mask(), weights, self._lengths)
        twin._divisor = self._divisor
        return twin

    def only(self, valid: Tensor) -> "Masked":
        return self.part(self.input, bounds.both(self.mask(), valid), self.weights)

    def count(self) -> Tensor:
        plan = self.plan
        if self._lengths is not None:
            return self._lengths
        if plan.mask is None:
            length = shapes.product([plan.shape[dim] for dim in plan.dims])
            return torch.full([1] * len(plan.shape), length, device=plan.device)
        return kernels.COUNT.choose(plan).run(self._full_mask(), plan.dims, torch.int64)

    def divisor(self) -> Tensor:
        plan = self.plan
        if self._divisor is not None:
            return self._divisor
        counts = self._lengths is None and plan.mask is not None
        if counts and plan.route != "traced" and not plan.wide.is_complex:  # in a launch less
            count = kernels.COUNT.choose(plan).run(self._full_mask(), plan.dims, plan.wide)
            self._divisor = count.clamp_min(1)
        else:
            self._divisor = super().divisor()
        return self._divisor

    def nonempty(self) -> Tensor | None:
        if self._nonempty is not None or self.plan.mask is None:
            return self._nonempty
        if self._lengths is not None:
            return self._lengths > 0
        return tensors.to(
            tensors.exportable(self._full_mask()).any(self.plan.dims, True), torch.bool
        )

    def end(self, last: bool) -> Tensor:
        if self._lengths is not None or self.plan.mask is None:
            count = self.count()
            return (count - 1).clamp_min(0) if last else torch.zeros_like(count)
        self._nonempty, position = portable.kept_end(self._full_mask(), self.plan.dims, last)
        return position

    def pick(self, position: Tensor) -> Tensor:
        plan = self.plan
        # The CPU's own backward would make a float32 copy of the whole gradient.
        if plan.route == "cpu" and plan.dtype in dtypes.HALVES and self.records_grad():
            values = portable.pick(self.input.detach(), position, plan.dims)
            return gradients.Picked.apply(self.input, values, position, plan)
        return portable.pick(self.input, position, self.plan.dims)
