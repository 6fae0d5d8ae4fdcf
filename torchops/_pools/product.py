"""Each group's product, with two derivatives that are right at zeros and infinities."""

import torch
from torch import Tensor

from torchops._core import bounds, tensors
from torchops._reduce.custom_vjp import CustomVJP
from torchops._reduce.groups import Groups


def _factors(groups: Groups, input: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Where the zeros are, where infinities and NaN are, the input with 1 for both, its product."""
    zero, wild = input == 0, ~input.isfinite()
    base = torch.where(zero | wild, 1, input.detach())
    return zero, wild, base, groups.reduce(base, "prod")


def _product_gradient(groups: Groups, grad: Tensor, input: Tensor, total: Tensor) -> list[Tensor]:
    """The product of the other values. PyTorch's own synchronises a GPU to look for zeros."""
    slope = grad * total.conj()
    if bounds.is_known_ordinary(total) and bounds.is_known_ordinary(slope + (grad == 0)):
        return [groups.fill(tensors.to(groups.broadcast(slope) / input.conj(), input.dtype))]
    divisor = input.nan_to_num(1, 1, -1) + (input == 0)
    special = divisor != input
    # A lone zero, infinity or NaN cannot be divided out again.
    is_lone, lone = groups.reduce(special, "sum") == 1, groups.reduce(divisor, "prod").conj()

    def per_position(usual: Tensor, if_lone: Tensor) -> Tensor:
        at_special = groups.broadcast(torch.where(is_lone, if_lone, usual))
        return torch.where(special, at_special, groups.broadcast(usual))

    if groups.plan.route == "cpu":  # Dividing first costs a pass, but avoids slope's overflow.
        others = per_position(total.conj(), lone) / divisor.conj()
        return [groups.fill(tensors.to(others * groups.broadcast(grad), input.dtype))]
    slopes = per_position(slope, grad * lone)
    return [groups.fill(torch.div(slopes, divisor.conj(), out=torch.empty_like(divisor)))]


def _smooth_product(groups: Groups, input: Tensor) -> Tensor:
    """A constant, times factors with the product's derivatives, at zeros and infinities too."""
    x = groups.fill(tensors.to(input, groups.plan.acc_dtype), 1)
    zero, wild, base, others = _factors(groups, x)
    count, zeros = groups.reduce(zero, "sum"), torch.where(zero, x, 0)
    single = groups.reduce(zeros, "sum")
    pair = (single * single - groups.reduce(zeros * zeros, "sum")) / 2
    vanishing = torch.where(count == 1, single, torch.where(count == 2, pair, count == 0))
    # Without its zeros a product may overflow, where with them it did not. Then it is split into
    # two finite factors, so that the one slope is still infinite.
    overflows, huge = others.isinf() & (count > 0), torch.finfo(torch.float32).max
    others = torch.where(overflows, others.nan_to_num(), others)
    ratios = torch.where(zero | wild, 0, x - base) / base
    values = vanishing * (others * groups.reduce(ratios.log1p(), "sum").exp())
    values = values * torch.where(overflows & (count == 1), huge, 1)
    # Each infinity times the product of the other ones. They add up to the product of all.
    wilds, every = groups.reduce(wild, "sum"), torch.where(wild, x.detach(), 1)
    rest = groups.broadcast(groups.reduce(every, "prod")) * every.sgn()
    rest = torch.where(wild & groups.broadcast(wilds > 1), rest, 1)
    return values * (groups.reduce(torch.where(wild, x, 0) * rest, "sum") + (wilds == 0))


def _plain_product(groups: Groups, input: Tensor) -> tuple[Tensor, list[Tensor]]:
    total = groups.reduce(input.detach(), "prod")
    return total.clone() if input.requires_grad else total, [total]


DIFFERENTIABLE_PRODUCT = CustomVJP(_smooth_product, _plain_product, _product_gradient)
