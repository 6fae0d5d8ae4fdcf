"""Running sums and products along each group's kept positions.

This file lines the groups up for the scans in ``recurrences.py``, which know only tensors. It puts
each group's positions side by side, marks where a group starts, and moves the results back.
"""

import math

import torch
from torch import Tensor

from torchops._core import tensors
from torchops._reduce.groups import Groups
from torchops._sequences import recurrences, scaled
from torchops._sequences.order import Order
from torchops._sequences.scaled import Scaled


def running_sum(groups: Groups, values: Tensor, discount: Tensor | float, reverse: bool) -> Tensor:
    """Return each group's discounted running sum of ``values``, which are 0 in padding."""
    (dim,), step = groups.plan.dims, -1 if reverse else 1
    if not (isinstance(discount, Tensor) or discount != 1 or groups.plan.segmented):
        return recurrences.running_sum(values, 1.0, None, dim, reverse)  # Padding adds 0.
    order = Order.of(groups)
    # Padding's zeros may take part in a row's sum, but not its discounts, which may be NaN.
    needs_links = groups.plan.segmented or isinstance(discount, Tensor)
    linked = order.linked(step) if needs_links else None
    if isinstance(discount, Tensor):
        discount = order.arranged(groups.expand_to_positions(discount))
    sums = recurrences.running_sum(order.arranged(values), discount, linked, dim, reverse)
    return order.restored(sums)


def running_product(groups: Groups, factors: Tensor, reverse: bool) -> Tensor:
    """Return each group's running product of ``factors``."""
    order, factors, linked = _arranged_factors(groups, factors, reverse)
    return order.restored(recurrences.running_product(factors, linked, order.dim, reverse))


def scaled_running_product(groups: Groups, factors: Tensor, reverse: bool) -> Scaled:
    """Return the running product of floating ``factors`` in a form that cannot overflow."""
    order, factors, linked = _arranged_factors(groups, factors, reverse)
    mantissas, exponents = scaled.split(factors, order.dim)
    return Scaled(
        order.restored(recurrences.running_product(mantissas, linked, order.dim, reverse)),
        order.restored(recurrences.running_sum(exponents, 1.0, linked, order.dim, reverse)),
    )


def _arranged_factors(
    groups: Groups, factors: Tensor, reverse: bool
) -> tuple[Order, Tensor, Tensor | None]:
    """Return the order of a product's scan, the factors in that order, and their links."""
    factors = groups.fill(factors, 1)
    if not groups.plan.segmented:  # Padding multiplies by 1, so it can stay where it is.
        return Order(groups, groups.plan.dims[0], None, None), factors, None
    order = Order.of(groups)
    return order, order.arranged(factors), order.linked(-1 if reverse else 1)


def initial_terms(
    groups: Groups, initial: Tensor, discount: Tensor | float, reverse: bool
) -> Tensor:
    """Return ``discount * initial`` at each group's first position, and 0 elsewhere.

    Added to the values, these make a running sum start from ``initial``.
    """
    (dim,), shape = groups.plan.dims, groups.plan.shape
    positions = tensors.arange_along(len(shape), dim, shape[dim], initial.device)
    first = groups.fill(positions == groups.broadcast(groups.first_or_last(last=reverse)[0]))
    before = groups.broadcast(initial)
    if not isinstance(discount, Tensor):
        discount = before.new_full((), discount)
    discount = tensors.where(first, discount, 0)
    crosses = first & (before.isfinite() | (discount != 0))
    terms = recurrences.discounted(tensors.where(crosses, before, 0), discount)
    return tensors.where(first, terms, 0)


def discount_products(
    groups: Groups, values: Tensor, discount: Tensor | float, reverse: bool
) -> Scaled:
    """Return, at each group's last position, the product of all its discounts.

    That is what the running sum of ``values`` multiplies an initial value by. It is 0 for a group
    with a discount of 0, even beside a discount that is NaN or infinite.
    """
    if isinstance(discount, Tensor):
        discount = groups.expand_to_positions(discount)
        has_zero = groups.broadcast(groups.reduce(discount == 0, "sum") > 0)
        discount = torch.where(has_zero & ~discount.isfinite(), 1, discount)
        return scaled_running_product(groups, discount, reverse)
    counts = groups.count().to(scaled.widened(values.new_empty(()).real).dtype)
    exponents = groups.broadcast(counts * (math.log2(discount) / 3 if discount else 0))
    return Scaled(torch.full_like(exponents, 1 if discount else 0), exponents)
