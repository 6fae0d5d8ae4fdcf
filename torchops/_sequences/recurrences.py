"""Running sums and products of tensors: which kernel runs, and the derivatives.

The arguments are those that ``scan_kernels.py`` describes. Both recurrences have the differential

    dy[t] = (dvalues[t] + dfactors[t] * y[t - 1]) + factors[t] * dy[t - 1],

where a sum's factors are its discounts, and a product has no values. That is itself a running sum,
with the factors as discounts. So a gradient is a running sum in the other direction, which divides
by nothing and is right at zeros. Eager calls and the operators of compiled graphs share these
backward passes. Other graphs and ``torch.func`` hold only plain operators, and get the differential
from ``_with_factor_derivatives``.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchops._core import custom_ops, dtypes, kernels, plan_cache, runtime, tensors
from torchops._core.kernels import Kernel, Table
from torchops._sequences import scaled, scan_kernels


@dataclass(kw_only=True)
class ScanPlan(kernels.CallPlan):
    """What the tables choose a scan's kernel by."""

    whole_rows: bool  # Whether each row is one group.
    constant_discount: float | None = None  # It is None for a tensor, and for a product.


def running_sum(
    values: Tensor, discount: Tensor | float, linked: Tensor | None, dim: int, reverse: bool
) -> Tensor:
    """Return ``y[t] = values[t] + discount[t] * y[t - 1]``. Nothing crosses a discount of 0.

    The result may be ``values`` itself, or be saved for the backward pass.
    """
    is_cumsum = linked is None and not isinstance(discount, Tensor) and discount == 1
    if not is_cumsum and _calls_operator(values):
        return _sum_by_operator(values, discount, linked, dim, reverse)
    if not isinstance(discount, Tensor):
        return _run_sum((values, None, linked), discount, dim, reverse)
    if runtime.route(values, discount, linked) == "traced":
        sums = _run_sum((values, discount.detach(), linked), None, dim, reverse)
        return _with_factor_derivatives(sums, discount, linked, dim, reverse, start=0)
    if runtime.records_grad(values) or runtime.records_grad(discount):
        return _RunningSum.apply(values, discount, 1.0, linked, dim, reverse)
    return _run_sum((values, discount, linked), None, dim, reverse)


def running_product(factors: Tensor, linked: Tensor | None, dim: int, reverse: bool) -> Tensor:
    """Return ``y[t] = factors[t] * y[t - 1]``.

    The result may be ``factors`` itself, or be saved for the backward pass.
    """
    if _calls_operator(factors):
        return _PRODUCT_OPERATOR(factors, linked, dim, reverse)
    route = runtime.route(factors, linked)
    if route == "traced":
        wide = scaled.widened(factors)
        products = _run_product((wide.detach(), linked), dim, reverse)
        products = _with_factor_derivatives(products, wide, linked, dim, reverse, start=1)
        return tensors.to(products, factors.dtype)
    if not runtime.records_grad(factors):
        return _run_product((factors, linked), dim, reverse)
    # A device's backward pass always needs the products in double precision, so it saves those.
    wide = factors if route == "cpu" else scaled.widened(factors)
    return tensors.to(_RunningProduct.apply(wide, linked, dim, reverse), factors.dtype)


def discounted(previous: Tensor, discount: Tensor) -> Tensor:
    """Return ``previous * discount``, as one step of a running sum takes it.

    In eager mode an exact 0 in either stops an infinite gradient, as it does at the other steps.
    """
    needs_grad = runtime.records_grad(previous) or runtime.records_grad(discount)
    if needs_grad and runtime.route(previous, discount) != "traced":
        return _Discounted.apply(previous, discount)
    return previous * discount


def _calls_operator(input: Tensor) -> bool:
    """Inductor takes long to compile a scan's steps, and its CPU loops run them slowly."""
    return input.is_cpu and runtime.may_call_operator()


def _previous(result: Tensor, linked: Tensor | None, dim: int, reverse: bool, start: int) -> Tensor:
    """Return ``y[t - 1]``, with ``start`` at each group's first position."""
    step = -1 if reverse else 1
    if linked is None:
        return tensors.shifted(result, step, dim, start)
    return tensors.where(linked, tensors.rolled(result, step, dim), start)


def _with_factor_derivatives(
    result: Tensor, factors: Tensor, linked: Tensor | None, dim: int, reverse: bool, start: int
) -> Tensor:
    """Give derivatives with respect to ``factors`` to a result that took them for constants.

    It adds the differential, with ``factors - factors.detach()`` for ``dfactors``. That is 0, so
    the values stay. Each round makes one more order of derivatives right.
    """
    if not (dtypes.is_fractional(factors.dtype) and runtime.may_need_grad(factors)):
        return result
    constants, corrected = factors.detach(), result
    changes, infinite = torch.where(constants.isfinite(), factors - constants, 0), constants.isinf()
    # Up to an infinite factor the gradient is infinite, and a change of 0 would make NaN of it.
    before_infinity = _gradient_of_values(running_sum, infinite.long(), 1, linked, dim, reverse) > 0
    for _ in range(1 if runtime.may_call_operator() else 2):  # torch.compile has only one order.
        previous = _previous(corrected, linked, dim, reverse, start)
        previous = torch.where(previous.isfinite(), previous, 0)
        terms = changes * torch.where(before_infinity, previous.detach(), previous)
        # An infinite factor stands for its own change, since the result there is infinite anyway.
        terms = terms + torch.where(infinite & (previous != 0), factors, 0) * previous.detach()
        corrected = result + _run_sum((terms, constants, linked), None, dim, reverse)
    return corrected


def _gradient_of_values(
    scan: Callable[..., Tensor],
    grad: Tensor,
    factors: Tensor | float,
    linked: Tensor | None,
    dim: int,
    reverse: bool,
) -> Tensor:
    """Return ``g[t] = grad[t] + factors[t + 1] * g[t + 1]``. ``scan`` takes the running sum."""
    step = 1 if reverse else -1
    if isinstance(factors, Tensor):
        factors = tensors.shifted(factors.conj(), step, dim, 0)
    linked = None if linked is None else tensors.shifted(linked, step, dim, 0)
    return scan(grad, factors, linked, dim, not reverse)


def _gradient_of_factors(grad_values: Tensor, previous: Tensor, discount: Tensor | None) -> Tensor:
    """Return ``g[t] * y[t - 1]``. An exact 0 in either, or as the discount, stops inf and NaN."""
    gradient = grad_values * previous.conj()
    if runtime.route(gradient) == "cpu" and gradient.detach().sum().isfinite():
        return gradient
    stopped = (grad_values == 0) | (previous == 0)
    if discount is not None:
        stopped = stopped | (discount == 0)
    return torch.where(stopped & ~gradient.isfinite(), 0, gradient)


def _gradient_of_discount(grad_values: Tensor, previous: Tensor, discount: Tensor) -> Tensor:
    """Return ``g[t] * y[t - 1]`` in the discount's shape. It is real if the discount is."""
    gradient = _gradient_of_factors(grad_values, previous, discount)
    return (gradient if discount.is_complex() else gradient.real).sum_to_size(discount.shape)


def _gradient_of_product(
    grad: Tensor, factors: Tensor, products: Tensor, linked: Tensor | None, dim: int, reverse: bool
) -> Tensor:
    """Return the product's gradient, on any route and with derivatives of its own.

    The products before and after a factor may each leave float32 where the gradient does not. So
    both are worked out in double precision.
    """
    wide = scaled.widened(factors)
    products = products if wide is factors else running_product(wide, linked, dim, reverse)
    previous = _previous(products, linked, dim, reverse, start=1)
    later = _gradient_of_values(running_sum, scaled.widened(grad), wide, linked, dim, reverse)
    return tensors.to(_gradient_of_factors(later, previous, None), factors.dtype)


def _is_real(plan: ScanPlan) -> bool:
    return plan.dtype.is_floating_point


def _has_real_whole_rows(plan: ScanPlan) -> bool:
    return plan.whole_rows and _is_real(plan)


SUM: Table[ScanPlan] = Table(
    "running sum",
    Kernel(
        "cumsum",
        scan_kernels.cumsum,
        routes=("cpu", "device", "traced"),
        can=lambda plan: plan.whole_rows and plan.constant_discount == 1,
    ),
    Kernel(
        "pairs",
        scan_kernels.sum_by_pairs,
        can=lambda plan: plan.constant_discount is None and _is_real(plan),
    ),
    Kernel(
        "scaled_pairs",
        scan_kernels.sum_by_scaled_pairs,
        can=lambda plan: plan.constant_discount is None,
    ),
    portable=scan_kernels.sum_by_doubling,
)
PRODUCT: Table[ScanPlan] = Table(
    "running product",
    Kernel(
        "cumprod",
        scan_kernels.cumprod,
        can=lambda plan: plan.whole_rows and not plan.dtype.is_complex,
    ),
    Kernel(
        "scaled_cumprod",
        scan_kernels.scaled_cumprod,
        routes=("cpu", "device", "traced"),
        # ONNX has no running product.
        can=lambda plan: _has_real_whole_rows(plan) and not runtime.is_exporting(),
    ),
    Kernel("pairs", scan_kernels.product_by_pairs, can=_is_real),
    portable=scan_kernels.product_by_doubling,
)
PRODUCT_GRADIENT: Table[ScanPlan] = Table(
    "running product's gradient",
    Kernel("cumprod", scan_kernels.product_gradient_by_division, can=_has_real_whole_rows),
    portable=_gradient_of_product,
)


@plan_cache.cached
def _run_sum(
    operands: Sequence[Any], constant: float | None, dim: int, reverse: bool
) -> Callable[..., Tensor]:
    """Plan the sum of ``(values, discount, linked)``, where the discount may be ``constant``."""
    values, discount, linked = operands
    plan = ScanPlan(
        *kernels.describe(values, discount, linked),
        whole_rows=linked is None,
        constant_discount=constant,
    )

    def run(operands: Sequence[Any]) -> Tensor:
        values, discount, linked = operands
        discount = constant if discount is None else discount
        return SUM.run(plan, values, discount, linked, dim, reverse)

    return run


@plan_cache.cached
def _run_product(operands: Sequence[Any], dim: int, reverse: bool) -> Callable[..., Tensor]:
    """Plan the product of ``(factors, linked)``."""
    factors, linked = operands
    plan = ScanPlan(*kernels.describe(factors, None, linked), whole_rows=linked is None)
    return lambda operands: PRODUCT.run(plan, *operands, dim, reverse)


@plan_cache.cached
def _run_product_gradient(
    operands: Sequence[Any], dim: int, reverse: bool
) -> Callable[..., Tensor]:
    """Plan the product's gradient from ``(grad, factors, products, linked)``."""
    grad, factors, _, linked = operands
    plan = ScanPlan(*kernels.describe(grad, factors, linked), whole_rows=linked is None)
    if runtime.backward_route(grad) == "traced":
        plan.route = "traced"
    return lambda operands: PRODUCT_GRADIENT.run(plan, *operands, dim, reverse)


def _running_sum(
    values: Tensor,
    discount: Tensor | None,
    constant_discount: float,
    linked: Tensor | None,
    dim: int,
    reverse: bool,
) -> Tensor:
    """Return the running sum as a new tensor. ``constant_discount`` serves if there is no other."""
    constant = constant_discount if discount is None else None
    sums = _run_sum((values, discount, linked), constant, dim, reverse)
    return sums.clone() if sums is values else sums


def _save_sum(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    _, discount, ctx.constant_discount, linked, ctx.dim, ctx.reverse = inputs
    needs_sums = discount is not None and discount.requires_grad
    ctx.save_for_backward(discount, linked, output if needs_sums else None)


def _sum_backward(scan: Callable[..., Tensor], ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    discount, linked, sums = ctx.saved_tensors
    factors = ctx.constant_discount if discount is None else discount
    grad_values = _gradient_of_values(scan, grad, factors, linked, ctx.dim, ctx.reverse)
    grad_discount = None
    if sums is not None:
        previous = _previous(sums, linked, ctx.dim, ctx.reverse, start=0)
        grad_discount = _gradient_of_discount(grad_values, previous, discount)
    return grad_values, grad_discount, None, None, None, None


class _RunningSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        sums = _running_sum(*inputs).detach()
        _save_sum(ctx, inputs, sums)
        return sums

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _sum_backward(running_sum, ctx, grad)


class _Discounted(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, previous: Tensor, discount: Tensor) -> Tensor:
        ctx.save_for_backward(previous, discount)
        return previous * discount

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        previous, discount = ctx.saved_tensors
        grad_previous = grad_discount = None
        if ctx.needs_input_grad[0]:
            grad_previous = _gradient_of_factors(grad, discount, None).sum_to_size(previous.shape)
        if ctx.needs_input_grad[1]:
            grad_discount = _gradient_of_discount(grad, previous, discount)
        return grad_previous, grad_discount


def _sum_by_operator(values: Tensor, discount: Tensor | float, *others: Any) -> Tensor:
    if isinstance(discount, Tensor):
        return _SUM_OPERATOR(values, discount, 1.0, *others)
    return _SUM_OPERATOR(values, None, discount, *others)


def _running_product(factors: Tensor, linked: Tensor | None, dim: int, reverse: bool) -> Tensor:
    """Return the running product as a new tensor."""
    products = _run_product((factors, linked), dim, reverse)
    return products.clone() if products is factors else products


def _running_product_backward(
    grad: Tensor, factors: Tensor, products: Tensor, linked: Tensor | None, dim: int, reverse: bool
) -> Tensor:
    return _run_product_gradient((grad, factors, products, linked), dim, reverse)


def _save_product(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    factors, linked, ctx.dim, ctx.reverse = inputs
    ctx.save_for_backward(factors, output, linked)


def _product_backward(
    gradient: Callable[..., Tensor], ctx: Any, grad: Tensor
) -> tuple[Tensor | None, ...]:
    return gradient(grad, *ctx.saved_tensors, ctx.dim, ctx.reverse), None, None, None


class _RunningProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        products = _running_product(*inputs).detach()
        _save_product(ctx, inputs, products)
        return products

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _product_backward(_running_product_backward, ctx, grad)


def _empty_like_first(first: Tensor, *_: Any) -> Tensor:
    return first.new_empty(first.shape)


# These find their steps as the graph runs, so one graph serves every length.
_SUM_OPERATOR = custom_ops.define(
    _running_sum,
    fake=_empty_like_first,
    setup_context=_save_sum,
    backward=partial(_sum_backward, _sum_by_operator),
)
_PRODUCT_BACKWARD_OPERATOR = custom_ops.define(_running_product_backward, fake=_empty_like_first)
_PRODUCT_OPERATOR = custom_ops.define(
    _running_product,
    fake=_empty_like_first,
    setup_context=_save_product,
    backward=partial(_product_backward, _PRODUCT_BACKWARD_OPERATOR),
)
