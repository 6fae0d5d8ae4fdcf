"""Groups that are the rows of a padded batch."""

from typing import Any

import torch
from torch import Tensor

from torchops._core import bounds, dtypes, runtime, shapes, tensors
from torchops._pool import gradients, kernels, portable
from torchops._pool import plan as plans
from torchops._pool.groups import Groups, Terms, exponentials, powers
from torchops._pool.plan import Plan


class Masked(Groups):
    """``lengths``, for one pooled dim, stay lengths until a kernel asks for the mask."""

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
        return kernels.COUNT.choose(plan)(self._full_mask(), plan.dims, torch.int64)

    def divisor(self) -> Tensor:
        plan = self.plan
        if self._divisor is None and (
            self._lengths is not None
            or plan.mask is None
            or plan.route == "traced"
            or plan.wide.is_complex
        ):
            self._divisor = super().divisor()
        elif self._divisor is None:  # a launch less
            count = kernels.COUNT.choose(plan)(self._full_mask(), plan.dims, plan.wide)
            self._divisor = count.clamp_min(1)
        return self._divisor

    def nonempty(self) -> Tensor | None:
        if self._nonempty is not None or self.plan.mask is None:
            return self._nonempty
        if self._lengths is not None:
            return self._lengths > 0
        return tensors.to(
            tensors.exportable(self._full_mask()).any(self.plan.dims, True), torch.bool
        )

    def sum(self, mean: bool = False) -> Tensor:
        kernel = kernels.SUM.choose(self.plan)
        if kernel is not portable.total and self.plan.route != "traced" and self.records_grad():
            return gradients.Sum.apply(self.input, self.weights, self, mean)
        return kernel(self, mean)

    def centered_sums(self, center: Tensor, terms: Terms) -> list[Tensor]:
        table = kernels.EXP_SUM if terms is exponentials else kernels.MOMENTS
        return table.choose(self.plan)(self, center, terms)

    def squares(self, center: Tensor, mass: Tensor, terms: Terms = powers) -> tuple[Tensor, Tensor]:
        if self.records_grad() and kernels.MOMENTS.choose(self.plan) is not Groups.centered_sums:
            return gradients.Squares.apply(self.input, self.weights, self, center, mass, terms)
        return super().squares(center, mass, terms)

    def exp_sum(self, center: Tensor) -> Tensor:
        if self.records_grad() and kernels.EXP_SUM.choose(self.plan) is not Groups.centered_sums:
            return gradients.ExpSum.apply(self.input, self, center)
        return super().exp_sum(center)

    def extreme(self, largest: bool) -> Tensor:
        return kernels.EXTREME.choose(self.plan)(self, largest)

    def arg_extreme(self, largest: bool) -> Tensor:
        return kernels.ARG_EXTREME.choose(self.plan)(self, largest)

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


def _masked_sum(input: Tensor, mask: Tensor, dims: list[int], mean: bool) -> Tensor:
    plan = plans.of("", input, tuple(dims), input.dtype, mask=mask)
    return Masked(plan, input.detach(), mask, None).sum(mean).contiguous()


def _masked_sum_shape(input: Tensor, mask: Tensor, dims: list[int], mean: bool) -> Tensor:
    return input.new_empty(shapes.resized(input.shape, tuple(dims), [1] * len(dims)))


def _save(ctx: Any, inputs: Any, output: Tensor) -> None:
    input, mask, ctx.dims, ctx.mean = inputs
    ctx.shape = input.shape
    ctx.save_for_backward(mask)


def _masked_sum_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    mask = portable.over_all_positions(ctx.saved_tensors[0], ctx.shape, ctx.dims)
    slope = grad / mask.sum(ctx.dims, True).clamp_min(1) if ctx.mean else grad
    return torch.where(mask, slope, 0).expand(ctx.shape), None, None, None


runtime.library.define("_masked_sum(Tensor input, Tensor mask, int[] dims, bool mean) -> Tensor")
runtime.library.impl("_masked_sum", _masked_sum, "CPU")
runtime.library.impl("_masked_sum", _masked_sum_shape, "Meta")
torch.library.register_autograd(
    "torchops::_masked_sum", _masked_sum_backward, setup_context=_save, lib=runtime.library
)
