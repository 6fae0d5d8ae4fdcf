"""Normalising each group's values by its mean and variance, for standardizing and batch norm.

``result = (x - mean) / (sqrt(variance + eps) + std_eps) * weight + bias``

Graphs differentiate that arithmetic as it stands. In eager mode autograd would save several tensors
of the input's size, so the first derivative is written by hand, and needs only the input.
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from torchops._core import runtime, tensors
from torchops._pools import moments
from torchops._pools.moments import Divisors, Moments
from torchops._reduce.custom_vjp import CustomVJP
from torchops._reduce.groups import Groups


class Epsilons(NamedTuple):
    eps: float  # It is added to the variance.
    std_eps: float = 0  # It is added to the standard deviation.


class _Scales(NamedTuple):
    """Each group's ``sqrt(variance + eps)`` in the moments' unit, and ``1 / (that + std_eps)``."""

    deviation: Tensor
    factor: Tensor


def normalize(
    groups: Groups,
    input: Tensor,
    divisors: Divisors,
    epsilons: Epsilons,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
) -> tuple[Tensor, Moments]:
    """Return the normalised input, with 0 in its padding, and the moments that it was made with.

    ``weight`` and ``bias`` are in the dtype of sums, and broadcast against the input. They are
    constant within a group. Where groups span ranks, each rank gets its own share of their
    gradients, as in ``SyncBatchNorm``.
    """
    plain = partial(_in_plain_operators, divisors, epsilons)
    if CustomVJP.needs_reference(groups, input, weight, bias):
        return plain(groups, input, weight, bias)
    measured = _measure(groups, input.detach(), divisors, epsilons)
    scales = _scales(groups, measured, divisors, epsilons)

    def forward(groups: Groups, *operands: Tensor | None) -> tuple[Tensor, list[Tensor | None]]:
        deviations = measured.deviations(groups, input)
        result = _scale_and_shift(groups, deviations, measured, scales, weight, bias)
        return result, [*measured, *scales, divisors.mass, divisors.corrected_mass]

    rule = CustomVJP(lambda *arguments: plain(*arguments)[0], forward, _backward)
    return rule.apply(groups, input, weight, bias), measured


def _measure(groups: Groups, input: Tensor, divisors: Divisors, epsilons: Epsilons) -> Moments:
    units = moments.FOR_DEVIATION
    if epsilons.eps > 2.0**-60:  # Beside a usual eps, a tiny variance needs no unit.
        units = units._replace(tiny=0)
    return moments.measure(groups, input, None, divisors.mass, units)


def _scales(groups: Groups, measured: Moments, divisors: Divisors, epsilons: Epsilons) -> _Scales:
    """Return each group's standard deviation, and the factor that standardises its values."""
    (eps, std_eps), unit, plan = epsilons, measured.unit, groups.plan
    variance = measured.squares / divisors.corrected_mass
    if eps != 0:
        variance = variance + eps if unit is None else torch.addcmul(variance, unit * eps, unit)
    # A constant group's slope is 1 / (sqrt(eps) + std_eps). If that could overflow, it is made 0.
    steepest = min(torch.finfo(plan.dtype).max, torch.finfo(plan.acc_dtype).max ** (1 / 3)) / 16
    is_smooth = eps * steepest**2 >= 1
    deviation = variance.sqrt() if is_smooth else moments.sqrt_flat_at_zero(variance)
    divisor = deviation
    if std_eps != 0:
        divisor = deviation + (std_eps if unit is None else std_eps * unit)
    if is_smooth or std_eps * steepest >= 1:
        return _Scales(deviation, divisor.reciprocal())
    is_constant = measured.squares == 0
    return _Scales(deviation, (divisor + is_constant).reciprocal() * ~is_constant)


def _scale_and_shift(
    groups: Groups,
    deviations: Tensor,
    measured: Moments,
    scales: _Scales,
    weight: Tensor | None,
    bias: Tensor | None,
) -> Tensor:
    """Turn deviations from the center into the result, in their own memory where that is safe."""
    slope = groups.broadcast(moments.materialized(scales.factor))
    intercept = groups.broadcast(moments.materialized(-measured.shift * scales.factor))
    if weight is not None:
        slope, intercept = slope * weight, intercept * weight
    if bias is not None:
        intercept = intercept + bias
    may_overwrite = runtime.may_overwrite(deviations) and runtime.may_overwrite(intercept)
    result = torch.addcmul(intercept, deviations, slope, out=deviations if may_overwrite else None)
    return groups.clear_padding(tensors.to(result, groups.plan.result_dtype))


def _in_plain_operators(
    divisors: Divisors,
    epsilons: Epsilons,
    groups: Groups,
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
) -> tuple[Tensor, Moments]:
    """Standardise each group in operators that autograd can follow. Also return its moments."""
    # Converting once lets the parts of the input's gradient add up before they are rounded.
    input = tensors.to(input, groups.plan.acc_dtype)
    measured = _measure(groups, input, divisors, epsilons)
    scales = _scales(groups, measured, divisors, epsilons)
    # Without the fill, NaN in the padding would reach the gradient of the scale.
    deviations = groups.fill(measured.deviations(groups, input))
    return _scale_and_shift(groups, deviations, measured, scales, weight, bias), measured


def _backward(
    groups: Groups,
    grad: Tensor,
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    center: Tensor,
    shift: Tensor,
    squares: Tensor,
    unit: Tensor | None,
    deviation: Tensor,
    factor: Tensor,
    mass: Tensor,
    corrected_mass: Tensor,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Return ``factor * grad``, less what reaches each value through the mean and the variance."""
    deviations, local = (
        Moments(center, shift, squares, unit).deviations(groups, input),
        groups.local(),
    )
    grad_sum = local.reduce(grad, "sum")
    # This is the sum of grad * (x - mean).
    grad_dot = torch.addcmul(local.reduce(deviations * grad, "sum"), shift, grad_sum, value=-1)
    grad_weight = None if weight is None else grad_dot * factor
    grad_bias = None if bias is None else grad_sum
    grad_sum, grad_dot = groups.sum_over_ranks(grad_sum, grad_dot)

    # The outer factor is applied last, since its product with the slope may leave the dtype.
    outer = factor if unit is None else factor * unit
    outer = outer if weight is None else outer * weight
    slope = (grad_dot * factor / (deviation * -corrected_mass)).masked_fill(deviation == 0, 0)
    intercept = torch.addcmul(grad_sum / -mass, slope, shift, value=-1) * outer
    torch.addcmul(grad, deviations, groups.broadcast(slope), out=deviations)
    out = deviations if input.dtype == deviations.dtype else torch.empty_like(input)
    torch.addcmul(groups.broadcast(intercept), deviations, groups.broadcast(outer), out=out)
    return groups.clear_padding(out), grad_weight, grad_bias
