"""Derivatives for the eager kernels, which have none of their own.

Nobody knows in the forward pass whether a graph of the backward pass, or batched gradients, will be
asked for. So each backward uses plain operators unless its gradient is an ordinary, final one.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchops._core import runtime, tensors
from torchops._pool import blocks, bmm, fill, lean, scatter
from torchops._pool.groups import Groups, Terms
from torchops._pool.plan import Plan


class _Backward:
    """The groups of a forward pass, rebuilt from what autograd saved."""

    def __init__(self, plan: Plan, grad: Tensor, mask: Tensor | None, slots: Tensor | None) -> None:
        self.plan, self.mask, self.slots = plan, mask, slots
        self.raw = plan.route == "cpu" and runtime.is_plain_cpu_backward(grad)

    def spread(self, values: Any) -> Any:
        return (
            values
            if self.slots is None or values is None
            else scatter.spread(values, self.slots, self.plan.dims[0])
        )

    def keep(self, values: Tensor) -> Tensor:
        if self.raw or self.mask is None:
            return fill.fill_padding(values, self.mask)
        return torch.where(self.mask, values, 0)

    def for_input(self, formula: Callable[..., Tensor], *operands: Tensor | None) -> Tensor:
        """``formula(*operands)`` with 0 in padding. On the CPU, it has no large temporary."""
        plan = self.plan
        if not self.raw or plan.numel <= blocks.BLOCK_NUMEL:
            return self.keep(tensors.to(formula(*operands), plan.dtype)).expand(plan.shape)
        result = torch.empty(plan.shape, dtype=plan.dtype, device="cpu")
        dim = next((d for d, size in enumerate(plan.shape) if size >= 8), 0)
        step = max(blocks.BLOCK_NUMEL // 2 * plan.shape[dim] // plan.numel, 1)
        for out, mask, *pieces in blocks.split((result, self.mask, *operands), dim, step):
            values = tensors.to(formula(*pieces), plan.dtype).expand(out.shape)
            out.copy_(values) if mask is None else fill.bitwise(values, mask, out=out)
        return result

    def for_weights(self, products: Tensor, weights: Tensor) -> Tensor:
        return tensors.to(self.keep(products).sum_to_size(weights.shape), weights.dtype)


class Sum(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weights: Tensor | None, groups: Groups, mean: bool
    ) -> Tensor:
        # Detached, since autograd forbids editing a view that was made in here.
        result = groups.sum(mean).detach()
        slots, needs_input = groups.slots(), ctx.needs_input_grad[1]
        mask = groups.mask() if slots is None or weights is not None else None
        divisor = groups.divisor() if mean else None
        ctx.save_for_backward(input if needs_input else None, weights, mask, slots, divisor)
        ctx.plan, ctx.zero = groups.plan, groups.zero
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, weights, mask, slots, divisor = ctx.saved_tensors
        plan, groups = ctx.plan, _Backward(ctx.plan, grad, mask, slots)
        if weights is not None:
            return *_weighted(groups, grad, input, weights, ctx.needs_input_grad[0]), None, None
        if divisor is not None:
            final = runtime.is_first_order_backward(grad)
            grad = lean.divide(grad, divisor, plan.dtype) if final else grad / divisor
        slope = groups.spread(tensors.to(grad, plan.dtype))
        kept = groups.keep(slope) if ctx.zero is None else torch.where(mask, slope, ctx.zero)
        return kept.expand(plan.shape), None, None, None


def _weighted(
    groups: _Backward, grad: Tensor, input: Tensor | None, weights: Tensor, for_input: bool
) -> tuple[Tensor | None, Tensor | None]:
    plan, slope = groups.plan, groups.spread(grad)
    native = groups.raw and plan.dtype == plan.wide
    grad_input = grad_weights = None
    if for_input:
        factors = tensors.to(groups.keep(weights), plan.wide)
        if native and math.isfinite(grad.sum()):  # then a weight of 0 gives a gradient of 0
            grad_input = (slope * factors).expand(plan.shape)
        else:
            grad_input = groups.for_input(torch.mul, slope, factors)
    if input is not None:
        same = input.stride() == plan.strides  # a saved-tensor hook may have repacked it
        if native and same and plan.matrices is not None and runtime.has_exact_matmul():
            products = bmm.weights_gradient(input, grad, plan)
        else:
            products = groups.keep(input) * slope
        grad_weights = groups.for_weights(products, weights)
    return grad_input, grad_weights


class Squares(torch.autograd.Function):
    """``Groups.squares``. ``mass`` gets no gradient: the weights' own covers it."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weights: Tensor | None,
        groups: Groups,
        center: Tensor,
        mass: Tensor,
        terms: Terms,
    ) -> tuple[Tensor, Tensor]:
        squares, shift = groups.squares(center, mass, terms)
        ctx.save_for_backward(input, weights, groups.mask(), groups.slots(), center, mass, shift)
        ctx.plan = groups.plan
        ctx.set_materialize_grads(False)
        return squares, shift

    @staticmethod
    def backward(
        ctx: Any, grad: Tensor | None, grad_shift: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        input, weights, mask, slots, center, mass, shift = ctx.saved_tensors
        grad = torch.zeros_like(shift) if grad is None else grad
        groups = _Backward(ctx.plan, grad, mask, slots)
        plain = grad_shift is not None or not runtime.is_first_order_backward(grad)
        groups.raw = groups.raw and not plain
        slope, factors = 2 * grad, None if weights is None else groups.keep(weights)
        # Only a second derivative reaches the shift.
        level = None if grad_shift is None else grad_shift / mass
        if center.dtype != shift.dtype:  # half precision, for which one subtraction is enough
            center, shift, offset = center + shift, None, level
        else:
            offset = -slope * shift if level is None else level - slope * shift
        center, slope, offset = (groups.spread(each) for each in (center, slope, offset))

        def formula(
            input: Tensor, center: Tensor, slope: Tensor, offset: Any, factors: Any
        ) -> Tensor:
            deviations = groups.keep(input - center) if plain else input - center
            if plain:
                values = (
                    deviations * slope
                    if offset is None
                    else torch.addcmul(offset, deviations, slope)
                )
            elif offset is None:
                values = deviations.mul_(slope)
            else:
                values = torch.addcmul(offset, deviations, slope, out=deviations)
            return values if factors is None else values * factors

        grad_input = grad_weights = None
        if ctx.needs_input_grad[0]:
            grad_input = groups.for_input(formula, input, center, slope, offset, factors)
        if ctx.needs_input_grad[1]:
            deviations = groups.keep(
                input - center - (0 if shift is None else groups.spread(shift))
            )
            rate = deviations * (slope / 2) + (0 if level is None else groups.spread(level))
            grad_weights = groups.for_weights(rate * deviations, weights)
        return grad_input, grad_weights, None, None, None, None


class ExpSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, groups: Groups, center: Tensor) -> Tensor:
        ctx.save_for_backward(input, groups.mask(), groups.slots(), center)
        ctx.plan = groups.plan
        return groups.exp_sum(center).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, mask, slots, center = ctx.saved_tensors
        groups = _Backward(ctx.plan, grad, mask, slots)

        def formula(input: Tensor, center: Tensor, slope: Tensor) -> Tensor:
            return (input - center if groups.raw else groups.keep(input - center)).exp() * slope

        return groups.for_input(formula, input, *map(groups.spread, (center, grad))), None, None


class Picked(torch.autograd.Function):
    """Ties ``values``, which were read from ``input`` at ``position``, to it."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, values: Tensor, position: Tensor, plan: Plan) -> Tensor:
        ctx.save_for_backward(position)
        ctx.plan = plan
        return values.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        plan, (position,) = ctx.plan, ctx.saved_tensors
        dims, dim = plan.dims, plan.dims[0]
        others = [size for d, size in enumerate(plan.shape) if d not in dims]
        zeros = grad.new_zeros([*others[:dim], plan.length, *others[dim:]])
        slope = grad.squeeze(dims[1:])
        index = position.squeeze(dims[1:]).expand(slope.shape)
        if not runtime.is_plain_cpu_backward(grad):
            zeros = zeros.scatter_add(dim, index, slope)
        elif plan.segments is None:
            tensors.raw(zeros).scatter_(dim, index, tensors.raw(slope))
        else:  # where an empty segment shares its position with another
            zeros.scatter_add_(dim, index, slope)
        whole = zeros.view(*others[:dim], *[plan.shape[d] for d in dims], *others[dim:])
        return whole.movedim(tuple(range(dim, dim + len(dims))), dims), None, None, None
