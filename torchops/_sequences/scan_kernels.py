"""The arithmetic of running sums and products. ``recurrences.py`` picks among these kernels.

A running sum is ``y[t] = values[t] + discount[t] * y[t - 1]``, and a running product is
``y[t] = factors[t] * y[t - 1]``. With ``reverse``, ``t + 1`` takes the place of ``t - 1``. The bool
tensor ``linked`` says which positions continue the one before them, so it is false where a group
starts. If it is None, each row is one group.

No kernel loops over the positions. There are two schedules:

- *Doubling* (Hillis and Steele). Each position holds a window of positions that ends there, and
  joins it with the window before, so that the width doubles at every step. All tensors keep their
  shape, which suits graphs and accelerators, but each of the ``log2(T)`` steps reads everything.
- *Pairs* (Brent and Kung). Neighbours are joined in pairs, the row of pairs is scanned in the same
  way, and the positions that were skipped are then filled in. That takes twice as many steps, but
  reads the data only a few times in all. It works in place, so it is for the CPU.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchops._core import bounds, dtypes, runtime, symbolic, tensors
from torchops._sequences import order, scaled
from torchops._sequences.scaled import Scaled

# A compiled graph has the steps for the first of these lengths that its rows fit in, so that rows
# of varying length need few graphs. An exported graph cannot be recorded again for a longer row.
_LONGEST_EXPORTED = 2**32
_LONGEST_COMPILED = (2**12, 2**20, _LONGEST_EXPORTED, 2**62)


def _doubling_distances(size: int, reverse: bool) -> list[int]:
    """Return the powers of two by which two positions may be apart, negated in ``reverse``."""
    longest = _LONGEST_EXPORTED
    if not (runtime.is_jit_tracing() or runtime.is_exporting()):
        for longest in _LONGEST_COMPILED:
            if size <= longest:
                break
    distance, distances = 1, []
    while distance < longest and not symbolic.statically_known_true(distance >= size):
        distances.append(-distance if reverse else distance)
        distance *= 2
    return distances


def _doubling_steps(
    size: int, linked: Tensor | None, dim: int, reverse: bool
) -> Iterator[tuple[int, Any]]:
    """Yield each step's distance, and which positions have one of their group that far before."""
    for number, distance in enumerate(_doubling_distances(size, reverse)):
        if linked is not None:
            linked = linked & tensors.rolled(linked, distance // 2, dim) if number else linked
            if runtime.is_readable(linked) and bounds.is_known_true(~linked):
                break  # No group is this long.
        yield distance, linked


def cumsum(values: Tensor, discount: float, linked: None, dim: int, reverse: bool) -> Tensor:
    """Add up whole rows with no discount, by PyTorch's own operator."""
    return order.accumulate(torch.cumsum, values, dim, reverse)


def sum_by_doubling(
    values: Tensor, discount: Tensor | float, linked: Tensor | None, dim: int, reverse: bool
) -> Tensor:
    """Return the running sum on any route. Autograd can follow it with respect to ``values``."""
    if not isinstance(discount, Tensor):
        return _constant_sum_by_doubling(values, discount, linked, dim, reverse)
    linked = order.links_or_whole_rows(linked, values, dim, reverse) & (discount != 0)
    sums, windows, last_distance = values, scaled.split_discounts(discount, dim), 0
    for distance, reaches in _doubling_steps(values.shape[dim], linked, dim, reverse):
        if last_distance:
            mantissas, exponents = windows
            windows = Scaled(
                mantissas * tensors.rolled(mantissas, last_distance, dim),
                exponents + tensors.rolled(exponents, last_distance, dim),
            )
        earlier, last_distance = tensors.rolled(sums, distance, dim), distance
        if runtime.may_need_grad(values):  # This keeps another group's NaN out of the gradient.
            earlier = tensors.where(reaches, earlier, 0)
        sums = torch.where(reaches, scaled.add_product(sums, earlier, windows), sums)
    return sums


def _constant_sum_by_doubling(
    sums: Tensor, discount: float, linked: Tensor | None, dim: int, reverse: bool
) -> Tensor:
    """Return the running sum for one discount from 0 to 1, whose powers Python works out."""
    if discount == 0:
        return sums
    tiny, power = torch.finfo(sums.dtype).tiny if discount < 1 else 0, discount
    for distance, reaches in _doubling_steps(sums.shape[dim], linked, dim, reverse):
        earlier = tensors.shifted(sums, distance, dim, 0)
        if reaches is not None:  # Multiplying by the mask would let another group's NaN through.
            earlier = tensors.where(reaches, earlier, 0)
        if power < tiny:  # The power itself would round to 0, which loses huge values and inf.
            root = max(discount ** (abs(distance) / 3), tiny)
            sums = torch.add(sums, earlier * root * root, alpha=root)
        else:
            sums = torch.add(sums, earlier, alpha=power) if discount < 1 else sums + earlier
        power = power * power
    return sums


class _EveryOther(NamedTuple):
    """Every other position of a row, as the schedule by pairs needs them."""

    first: int  # It counts from the end in reverse.
    number: int
    dim: int
    reverse: bool

    def of(self, tensor: Tensor) -> Tensor:
        """Return a view of ``tensor`` at these positions."""
        span = 2 * self.number - 1
        start = tensor.shape[self.dim] - self.first - span if self.reverse else self.first
        return tensor[(slice(None),) * self.dim + (slice(start, start + span, 2),)]


def _pairs(size: int, first: int, dim: int, reverse: bool) -> tuple[_EveryOther, _EveryOther]:
    """Return the earlier and the later positions of the pairs that start at ``first``."""
    number = (size - first) // 2
    return _EveryOther(first, number, dim, reverse), _EveryOther(first + 1, number, dim, reverse)


def sum_by_pairs(
    values: Tensor, discount: Tensor, linked: Tensor | None, dim: int, reverse: bool
) -> Any:
    """Return the running sum from plain float64 products, or decline if they do not suffice."""
    linked = order.links_or_whole_rows(linked, values, dim, reverse)
    sums = values.to(torch.float64, copy=True)
    growth = _add_pairs_(sums, torch.where(linked, discount, 0).double(), dim, reverse)
    result = tensors.to(sums, values.dtype)
    # A product that underflowed is off by at most float64's smallest number. NaN fails this too.
    worst_error = _largest_magnitude(result, at_least=1) * growth * math.ulp(0.0)
    return result if worst_error <= torch.finfo(values.dtype).tiny else NotImplemented


def _add_pairs_(sums: Tensor, windows: Tensor, dim: int, reverse: bool) -> float:
    """Scan ``sums`` in place, and return a bound on how much the discounts magnify any error."""
    size = sums.shape[dim]
    if size < 2:
        return 1
    earlier, later = _pairs(size, 0, dim, reverse)
    pair_sums, later_windows = later.of(sums), later.of(windows)
    pair_sums.addcmul_(later_windows, earlier.of(sums))
    growth = _add_pairs_(pair_sums, later_windows * earlier.of(windows), dim, reverse)
    if size > 2:
        earlier, later = _pairs(size, 1, dim, reverse)
        later.of(sums).addcmul_(later.of(windows), earlier.of(sums))
    largest = _largest_magnitude(windows, at_least=1)
    return growth * largest * largest


def _largest_magnitude(tensor: Tensor, at_least: float) -> float:
    """Return the largest absolute value, or NaN if ``tensor`` holds one."""
    least, most = torch.aminmax(tensor)
    return max(most.item(), -least.item(), at_least)


def sum_by_scaled_pairs(
    values: Tensor, discount: Tensor, linked: Tensor | None, dim: int, reverse: bool
) -> Tensor:
    """Return the running sum for any values and discounts, in time linear in their number."""
    linked = order.links_or_whole_rows(linked, values, dim, reverse) & (discount != 0)
    windows = scaled.split_discounts(discount, dim)
    sums = scaled.widened(values)
    sums = sums.clone() if sums is values else sums
    _add_scaled_pairs_(sums, windows, linked, dim, reverse)
    return tensors.to(sums, values.dtype)


def _add_scaled_pairs_(
    sums: Tensor, windows: Scaled, linked: Tensor, dim: int, reverse: bool
) -> None:
    """Scan ``sums`` in place."""
    size, (mantissas, exponents) = sums.shape[dim], windows

    def carry(earlier: _EveryOther, later: _EveryOther) -> None:
        terms = scaled.multiply(earlier.of(sums), Scaled(later.of(mantissas), later.of(exponents)))
        later.of(sums).add_(torch.where(later.of(linked), terms, 0))

    if size < 2:
        return
    earlier, later = _pairs(size, 0, dim, reverse)
    carry(earlier, later)
    _add_scaled_pairs_(
        later.of(sums),
        Scaled(
            later.of(mantissas) * earlier.of(mantissas), later.of(exponents) + earlier.of(exponents)
        ),
        later.of(linked) & earlier.of(linked),
        dim,
        reverse,
    )
    if size > 2:
        carry(*_pairs(size, 1, dim, reverse))


def cumprod(factors: Tensor, linked: None, dim: int, reverse: bool) -> Any:
    """Multiply whole rows by PyTorch's own operator, or decline if that may have lost a product.

    The CPU's operator multiplies in sequence, in double precision. It goes wrong only where a
    product leaves that range, and later factors would have brought it back.
    """
    products = order.accumulate(torch.cumprod, factors, dim, reverse)
    if not factors.is_floating_point() or _are_normal(products):
        return products
    # A product must grow by this many bits to come back from below double precision.
    headroom = math.log2(torch.finfo(factors.dtype).tiny / torch.finfo(torch.float64).tiny)
    if math.log2(_largest_magnitude(factors, at_least=1)) * factors.shape[dim] <= headroom:
        return products
    most_growth = factors.abs().clamp_min_(1).log2_().sum(dim).max().item()
    return products if most_growth <= headroom else NotImplemented


def _are_normal(tensor: Tensor, smallest: float | None = None) -> bool:
    """Return whether all values are finite, and none is nearer 0 than ``smallest`` or denormal."""
    smallest = smallest or torch.finfo(tensor.dtype).tiny
    least, most = torch.aminmax(tensor)
    if least.item() < 0:
        least, most = torch.aminmax(tensor.abs())
    return least.item() >= smallest and most.item() < math.inf


def scaled_cumprod(factors: Tensor, linked: None, dim: int, reverse: bool) -> Tensor:
    """Multiply whole rows of any factors, with as many operators for a long row as a short."""
    mantissas, exponents = scaled.split(factors, dim)
    products = Scaled(
        order.accumulate(torch.cumprod, mantissas, dim, reverse),
        order.accumulate(torch.cumsum, exponents, dim, reverse),
    )
    return tensors.to(scaled.to_plain(products), factors.dtype)


def product_by_pairs(factors: Tensor, linked: Tensor | None, dim: int, reverse: bool) -> Any:
    """Return the running product as the discounted sum of each group's first factor, or decline."""
    linked = order.links_or_whole_rows(linked, factors, dim, reverse)
    return sum_by_pairs(torch.where(linked, 0, factors), factors, linked, dim, reverse)


def product_by_doubling(factors: Tensor, linked: Tensor | None, dim: int, reverse: bool) -> Tensor:
    """Return the running product on any route."""
    linked = order.links_or_whole_rows(linked, factors, dim, reverse)
    is_scaled = dtypes.is_fractional(factors.dtype)
    products, exponents = scaled.split(factors, dim) if is_scaled else (factors, None)
    for distance, reaches in _doubling_steps(factors.shape[dim], linked, dim, reverse):
        joined = products * tensors.rolled(products, distance, dim)
        products = torch.where(reaches, joined, products)
        if exponents is not None:
            exponents = exponents + reaches * tensors.rolled(exponents, distance, dim)
    if exponents is None:
        return products
    return tensors.to(scaled.to_plain(Scaled(products, exponents)), factors.dtype)


def product_gradient_by_division(
    grad: Tensor, factors: Tensor, products: Tensor, linked: None, dim: int, reverse: bool
) -> Any:
    """Divide each factor out of the later products, as PyTorch does, or decline where that fails.

    It fails if a product has left the dtype, and if a product times its gradient does. Such an
    underflow does no harm unless a tiny factor would have undone it.
    """
    if not (_are_normal(factors, torch.finfo(factors.dtype).eps) and _are_normal(products)):
        return NotImplemented
    gradient = order.accumulate(torch.cumsum, grad * products, dim, not reverse).div_(factors)
    return gradient if math.isfinite(gradient.sum()) else NotImplemented
