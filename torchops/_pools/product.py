"""Each group's product, with first and second derivatives that are right at zeros and infinities.

The gradient at a position is the product of the group's other values. That is usually the whole
product divided by the position's value. The division fails for a *special* value: a zero, an
infinity or a NaN. So the special values are counted, and are replaced by 1 before any division.
The eager backward pass does that by hand. For graphs, transforms and second derivatives, the
product is rewritten as an expression that autograd differentiates correctly.
"""

import dataclasses

import torch
from torch import Tensor

from torchops._core import accuracy, bounds, tensors
from torchops._reduce.custom_vjp import CustomVJP
from torchops._reduce.groups import Groups


def _product_forward(groups: Groups, input: Tensor) -> tuple[Tensor, list[Tensor]]:
    """Return each group's product, and save it apart from the result, which may be edited."""
    product = groups.reduce(input.detach(), "prod")
    return product.clone() if input.requires_grad else product, [product]


def _product_backward(groups: Groups, grad: Tensor, input: Tensor, product: Tensor) -> list[Tensor]:
    """Return ``grad`` times the product of each position's other values.

    PyTorch's own backward of ``prod`` would synchronise a GPU to look for zeros.
    """
    scaled = grad * product.conj()
    # A plain division is right if no value is special, and `scaled` has not left the dtype's range.
    if bounds.is_known_finite_nonzero(product) and bounds.is_known_finite_nonzero(
        scaled + (grad == 0)
    ):
        return [groups.fill(tensors.to(groups.broadcast(scaled) / input.conj(), input.dtype))]

    # Zeros and NaN become 1, and infinities become their signs.
    divisor = input.nan_to_num(1, 1, -1) + (input == 0)
    is_special = divisor != input
    # A group's only special value cannot be divided out again, so it gets the product without it.
    has_one_special = groups.reduce(is_special, "sum") == 1
    without_special = groups.reduce(divisor, "prod").conj()

    def per_position(usual: Tensor, for_only_special: Tensor) -> Tensor:
        """Broadcast ``usual``, but give a group's only special position ``for_only_special``."""
        at_special = groups.broadcast(torch.where(has_one_special, for_only_special, usual))
        return torch.where(is_special, at_special, groups.broadcast(usual))

    if groups.plan.route != "cpu":
        dividend = per_position(scaled, grad * without_special)
        return [groups.fill(torch.div(dividend, divisor.conj(), out=torch.empty_like(divisor)))]

    # If a product overflows in double precision too, then so does any single-precision gradient.
    wide = accuracy.exact(groups.plan.acc_dtype, input.device)
    if wide != groups.plan.acc_dtype and not without_special.isfinite().all():
        wide_plan = dataclasses.replace(groups.plan, acc_dtype=wide, jobs={})
        groups, wide_input = groups.with_mask(groups.user_mask(), wide_plan), input.to(wide)
        wide_product = groups.reduce(wide_input, "prod")
        (gradient,) = _product_backward(groups, grad.to(wide), wide_input, wide_product)
        return [gradient.to(input.dtype)]
    # `grad` multiplies before the division if that stays in the dtype's range, and else after it.
    size = (grad * without_special).abs()
    goes_first = (size >= torch.finfo(size.dtype).tiny) & (size < torch.inf)
    early, late = torch.where(goes_first, grad, 1), torch.where(goes_first, 1, grad)
    # A group whose `grad` is 0 passes on 0, even if its product is infinite.
    dividends = [torch.where(grad == 0, 0, early * p) for p in (product.conj(), without_special)]
    gradient = per_position(*dividends) / divisor.conj() * groups.broadcast(late)
    return [groups.fill(tensors.to(gradient, input.dtype))]


def _product_of_zeros(groups: Groups, values: Tensor, is_zero: Tensor, count: Tensor) -> Tensor:
    """Return the product of each group's ``count`` zeros, or 1 if it has none, by sums alone.

    One zero is its own sum, and two are ``((a + b)**2 - a**2 - b**2) / 2``. With three or more, the
    first and the second derivatives are all 0.
    """
    zeros = torch.where(is_zero, values, 0)
    single = groups.reduce(zeros, "sum")
    pair = (single * single - groups.reduce(zeros * zeros, "sum")) / 2
    return torch.where(count == 1, single, torch.where(count == 2, pair, count == 0))


def _product_of_non_finite(groups: Groups, values: Tensor, is_non_finite: Tensor) -> Tensor:
    """Return the product of each group's infinities and NaNs, or 1 if it has none.

    Each such value is multiplied by the constant product of the others. Those terms are all the
    same infinity or NaN, so their sum is the product too, and has the right derivatives.
    """
    count = groups.reduce(is_non_finite, "sum")
    constants = torch.where(is_non_finite, values.detach(), 1)
    others = groups.broadcast(groups.reduce(constants, "prod")) * constants.sgn()
    others = torch.where(is_non_finite & groups.broadcast(count > 1), others, 1)
    return groups.reduce(torch.where(is_non_finite, values, 0) * others, "sum") + (count == 0)


def _product_reference(groups: Groups, input: Tensor) -> Tensor:
    """Return each group's product, as the products of its ordinary values and its special ones."""
    values = groups.fill(tensors.to(input, groups.plan.acc_dtype), 1)
    is_zero = values == 0
    is_non_finite = ~values.isfinite()
    ordinary = torch.where(is_zero | is_non_finite, 1, values.detach())
    ordinary_product = groups.reduce(ordinary, "prod")
    zero_count = groups.reduce(is_zero, "sum")
    zeros_product = _product_of_zeros(groups, values, is_zero, zero_count)

    # Without its zeros a product may overflow, where with them it did not. It is then split into
    # two finite factors, so that the result stays 0 and a lone zero's gradient is still infinite.
    overflows = ordinary_product.isinf() & (zero_count > 0)
    ordinary_product = torch.where(overflows, ordinary_product.nan_to_num(), ordinary_product)
    # `ordinary_product` is a constant. These changes are all 0, so the product of `1 + changes` is
    # exactly 1, but it carries the derivatives of the ordinary values.
    changes = torch.where(is_zero | is_non_finite, 0, values - ordinary) / ordinary
    result = zeros_product * (ordinary_product * groups.reduce(changes.log1p(), "sum").exp())
    result = result * torch.where(overflows & (zero_count == 1), torch.finfo(torch.float32).max, 1)
    return result * _product_of_non_finite(groups, values, is_non_finite)


DIFFERENTIABLE_PRODUCT = CustomVJP(
    reference=_product_reference, forward=_product_forward, backward=_product_backward
)
