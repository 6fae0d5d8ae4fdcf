"""Products that may overflow or underflow, held as ``mantissa * 8 ** exponent``.

A scan multiplies the factors of a window of positions before it applies them to a value. That
product can overflow or underflow although no result does, as the middle of
``[1e-300, 1e200, 1e200]`` shows. So ``split`` takes a power of 8 out of each factor, chosen such
that the mantissas of *every* window multiply to between about 1/8 and 8. A scan can then multiply
mantissas and add exponents, and never has to normalize them again. Scaling by a power of 8 rounds
nothing, so the choice of exponents does not change a result.

The base is 8 because ``multiply`` applies ``2 ** exponent`` three times. Two times would not reach
from a dtype's smallest number to its largest.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from torchops._core import accuracy, dtypes, tensors
from torchops._sequences import order

# Logarithms are added up as integers in units of the inverse of this, so that no error builds up.
_FIXED_POINT_ONE = 2**26
# The exponent that stands for an infinite factor. No product of finite factors makes up for it.
_INFINITE_EXPONENT = 2.0**60


class Scaled(NamedTuple):
    """The numbers ``mantissas * 8 ** exponents``. The exponents are floats with no gradient."""

    mantissas: Tensor
    exponents: Tensor


def widened(tensor: Tensor) -> Tensor:
    """Return ``tensor`` in double precision where the device has it."""
    return tensors.to(tensor, accuracy.exact(tensor.dtype, tensor.device))


def split(factors: Tensor, dim: int) -> Scaled:
    """Split ``factors`` so that all products of neighbouring mantissas along ``dim`` are near 1.

    Zeros, infinities and NaN are their own mantissas.
    """
    factors = widened(factors)
    exponents = tensors.to(_exponents(factors.detach(), dim), dtypes.real(factors.dtype))
    step = (-exponents).exp2()
    return Scaled(factors * step * step * step, exponents)


def _exponents(factors: Tensor, dim: int) -> Tensor:
    """Return the differences of the running product's rounded logarithm to the base 8."""
    logs = factors.abs().log2()
    logs = (torch.where(logs.abs() < torch.inf, logs, 0) * (_FIXED_POINT_ONE / 3)).long()
    logs = order.accumulate(torch.cumsum, logs, dim) + _FIXED_POINT_ONE // 2
    logs = logs.div(_FIXED_POINT_ONE, rounding_mode="floor")
    return logs - tensors.shifted(logs, 1, dim, 0)


def split_discounts(discounts: Tensor, dim: int) -> Scaled:
    """Split as ``split`` does, but hold an infinity as a huge number, which keeps 0 at 0.

    A scan multiplies a discount by parts of a sum, and a part may be 0 although the sum is not.
    """
    mantissas, exponents = split(discounts, dim)
    if discounts.is_complex():
        return Scaled(mantissas, exponents)
    infinite = mantissas.isinf()
    return Scaled(
        torch.where(infinite, mantissas.sign(), mantissas),
        torch.where(infinite, _INFINITE_EXPONENT, exponents),
    )


def multiply(values: Tensor, factors: Scaled) -> Tensor:
    """Return ``values * factors``, by steps that leave the dtype only if the result does."""
    step = _cube_root_of_scale(factors.exponents)
    return values * step * (step * factors.mantissas) * step


def add_product(sums: Tensor, values: Tensor, factors: Scaled) -> Tensor:
    """Return ``sums + values * factors`` in the dtype of ``sums`` and ``values``."""
    mantissas, exponents = factors
    if dtypes.real(values.dtype) == exponents.dtype:
        return sums + multiply(values, factors)
    # One float64 multiplier takes any float32 value out of range, and moves half as many bytes.
    multipliers = mantissas * torch.pow(8, exponents.clamp(-300, 300))
    return torch.addcmul(sums, values, multipliers).to(sums.dtype)


def to_plain(numbers: Scaled) -> Tensor:
    """Return the numbers in their mantissas' dtype, where they may be 0 or infinite."""
    step = _cube_root_of_scale(numbers.exponents)
    return numbers.mantissas * step * step * step


def _cube_root_of_scale(exponents: Tensor) -> Tensor:
    """Return ``2 ** exponents``, kept finite and positive so that it makes no NaN of 0 or inf."""
    limit = 1016 if exponents.dtype == torch.float64 else 120
    return exponents.clamp(-limit, limit).exp2()
