"""The mean and the squared deviations of each group, for variances and normalisation.

The result is exactly 0 for a constant group, stays accurate when the mean is far from 0, and does
not overflow wherever the standard deviation itself would not. Two passes achieve that:

1. The first measures each value from an *anchor*, which is one of the group's own values. The
   anchor plus the mean difference is a *center* close to the mean, and a constant group's center is
   its value. The distances give an estimate of the group's range. A range that is too large or too
   small to square gets a *unit*: a power of two by which the values are scaled, which is exact.
2. The second adds up the deviations from the center, and their squares. The first of these sums
   gives the *shift* from the center to the true mean, and corrects the second for it.

Graphs run just that. The eager kernels take shortcuts to the same result.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from torchops._core import bounds, dtypes, runtime, shapes, tensors
from torchops._core.kernels import Kernel, Table
from torchops._reduce.custom_vjp import CustomVJP
from torchops._reduce.groups import Groups, GroupsPlan
from torchops._reduce.job import DEVIATIONS, DISTANCES, MOMENTS, SQUARES

# These constants are integers, since torch.compile(dynamic=True) takes a global float for an
# input of the graph, and then fails if a checkpoint uses it too.

# A mean within this many standard deviations of 0 has a rounding error too small to show.
_MAX_MEAN_IN_DEVIATIONS = 16
# Fewer values than this often lie so close together by chance that the mean fails that test.
_MIN_COUNT_FOR_PLAIN_MEAN = 8
# A group gets a unit if its range is below, or above, 2 to these powers.
_TINY_RANGE_EXPONENT, _HUGE_RANGE_EXPONENT = -36, 48


class UnitExponents(NamedTuple):
    """The powers of two that scale a group with a tiny range, and one with a huge range.

    They are chosen so that the result's gradient stays finite in float32 too.
    """

    tiny: int
    huge: int


FOR_DEVIATION = UnitExponents(tiny=64, huge=-74)
FOR_VARIANCE = UnitExponents(tiny=0, huge=-24)


class Moments(NamedTuple):
    """The moments of ``input * unit``, whose mean is ``center + shift``.

    The two parts give the mean to more digits than one number holds. For a complex input, they give
    only the mean of its real part.
    """

    center: Tensor  # It has no derivative.
    shift: Tensor
    squares: Tensor  # This is sum(weights * (x - mean) ** 2).
    unit: Tensor | None = None  # None stands for 1 in every group.

    def deviations(self, groups: Groups, input: Tensor) -> Tensor:
        """Return ``input * unit - center`` at each position, in the center's dtype."""
        if self.unit is None:
            return input - groups.broadcast(self.center)
        return torch.addcmul(groups.broadcast(-self.center), input, groups.broadcast(self.unit))


def measure(
    groups: Groups, input: Tensor, weights: Tensor | None, mass: Tensor, units: UnitExponents
) -> Moments:
    """Return each group's moments. In eager mode, only ``squares`` is sure to have a derivative.

    ``mass`` is each group's count or total weight, and is never 0.
    """
    return _MOMENTS.run(groups.plan, groups, input, weights, mass, units)


class Divisors(NamedTuple):
    """What a variance divides by. Both divisors are 1 for a group that is not ``valid``."""

    valid: Tensor | None  # Which groups have a variance. None means all that keep anything.
    mass: Tensor  # Each group's count, or its total weight.
    corrected_mass: Tensor


def divisors(groups: Groups, weights: Tensor | None, correction: float) -> Divisors:
    """Return the divisors of a variance with this ``correction``."""
    if weights is None and correction == 0:
        return Divisors(None, groups.divisor(), groups.divisor())
    if weights is None:
        mass, threshold = groups.count().to(groups.plan.acc_dtype), correction
    else:
        # Weights that were normalised add up to 1 only within their rounding.
        dtype = groups.plan.weights_dtype or weights.dtype
        rounding = torch.finfo(dtype).eps * (1 if dtype in dtypes.HALVES else 64)
        mass, threshold = groups.total_weight(weights), correction + abs(correction) * rounding
    valid = (mass != 0) & (mass > threshold)
    return Divisors(
        valid, bounds.safe_divisor(mass, valid), bounds.safe_divisor(mass - correction, valid)
    )


def sqrt_flat_at_zero(values: Tensor) -> Tensor:
    """Return the square root, with a slope of 0 at 0, where the true slope is infinite."""
    if not runtime.may_need_grad(values):
        return values.sqrt()
    is_zero = values == 0
    return (values + is_zero).sqrt().masked_fill(is_zero, 0)


def _in_two_passes(
    groups: Groups, input: Tensor, weights: Tensor | None, mass: Tensor, units: UnitExponents
) -> Moments:
    """Run the algorithm that the top of this file describes, in operators that read no value."""
    parts = [input.real, input.imag] if input.is_complex() else [input]
    anchors = [_anchor(groups, part, weights, mass.dtype) for part in parts]
    unit = None
    if input.dtype in dtypes.ARITHMETIC and input.dtype != torch.float16:
        value_range = _estimated_range(groups, parts[0], anchors[0], weights)
        if input.is_complex():
            value_range = value_range + _estimated_range(groups, parts[1], anchors[1], weights)
        unit = materialized(_unit(value_range, units, mass.dtype))

    def of_real(values: Tensor, anchor: Tensor) -> Moments:
        center = _center(groups, values, weights, mass, anchor)
        if unit is None:
            return _around(groups, values, weights, mass, materialized(center))
        scaled, center = values * groups.broadcast(tensors.to(unit, values.dtype)), center * unit
        if weights is not None:
            # The unit does not allow for a value whose weight is 0, and 0 times inf would be NaN.
            nearer = _within_reach(groups, scaled, center)
            scaled = torch.where((weights == 0) & values.isfinite(), nearer, scaled)
        return _around(groups, scaled, weights, mass, materialized(center))._replace(unit=unit)

    real = of_real(parts[0], anchors[0])
    if not input.is_complex():
        return real
    return real._replace(squares=real.squares + of_real(parts[1], anchors[1]).squares)


def _within_reach(groups: Groups, values: Tensor, centers: Tensor) -> Tensor:
    """Move values so far towards their centers that their squared deviations are finite."""
    reach = torch.finfo(centers.dtype).max ** 0.5 / 2
    lowest, highest = (centers - reach).to(values.dtype), (centers + reach).to(values.dtype)
    return torch.clamp(values, groups.broadcast(lowest), groups.broadcast(highest))


def _estimated_range(
    groups: Groups, input: Tensor, anchor: Tensor, weights: Tensor | None
) -> Tensor:
    """Return each group's largest value less its smallest, to a factor of about ``sqrt(count)``.

    A sum is faster than a maximum and a minimum in compiled code. After a minimum, the compiler
    would also store the deviations for backward, and not work them out again.
    """
    counts = None if weights is None else (weights != 0).to(anchor.dtype)
    (distance,) = groups.sum_terms(input.detach(), anchor, DISTANCES, counts)
    return distance * groups.divisor().rsqrt()


def _unit(value_range: Tensor, units: UnitExponents, dtype: torch.dtype) -> Tensor:
    """Return each group's unit. It is 1 for a usual range, and for a constant group."""
    one = value_range.new_ones((), dtype=dtype)
    unit = torch.where(value_range > 2.0**_HUGE_RANGE_EXPONENT, 2.0**units.huge, one)
    if units.tiny == 0:
        return unit
    is_tiny = torch.threshold(value_range, 0, 1) < 2.0**_TINY_RANGE_EXPONENT  # 0 counts as 1.
    return torch.where(is_tiny, 2.0**units.tiny, unit)


def materialized(values: Tensor) -> Tensor:
    """Return one value for each group, which a compiled graph then works out only once.

    Inductor may otherwise repeat the value's whole expression at every position. That is slow, and
    the longer expression makes it store tensors of the input's size.
    """
    if not runtime.in_torch_compile() or runtime.may_need_grad(values):
        return values
    return values.as_strided(values.shape, values.stride())  # This view needs them in memory.


def _anchor(groups: Groups, input: Tensor, weights: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Return each group's first value, or the one with the largest weight."""
    if weights is None:
        position = groups.first_or_last(last=False)[0]
    else:
        position = groups.reduce(groups.expand_to_positions(weights.detach().abs()), "argmax")
    return materialized(tensors.to(groups.pick(input.detach(), position), dtype))


def _center(
    groups: Groups,
    input: Tensor,
    weights: Tensor | None,
    mass: Tensor,
    anchor: Tensor | None = None,
) -> Tensor:
    """Return a finite value near each group's mean, which for a constant group is its value."""
    anchor = _anchor(groups, input, weights, mass.dtype) if anchor is None else anchor
    fixed_weights = None if weights is None else weights.detach()
    (difference,) = groups.sum_terms(input.detach(), anchor, DEVIATIONS, fixed_weights)
    # Where the differences overflow, the anchor is center enough.
    return (anchor + (difference / mass.detach()).nan_to_num(0, 0, 0)).nan_to_num(0, 0, 0)


def _around(
    groups: Groups, input: Tensor, weights: Tensor | None, mass: Tensor, center: Tensor
) -> Moments:
    """Run the second pass, around a center that is already known."""
    deviations, squares = groups.sum_terms(input, center, MOMENTS, weights)
    shift = deviations / mass
    squares = torch.addcmul(squares, deviations, shift, value=-1)
    return Moments(tensors.to(center, squares.dtype), shift, squares)


def _around_plain_mean(
    groups: Groups, input: Tensor, weights: Tensor | None, mass: Tensor, units: UnitExponents
) -> Moments:
    """On the CPU, try the plain mean as the center and no unit, and check that they sufficed."""
    values, total = input.detach(), mass.detach()
    fixed_weights = None if weights is None else weights.detach()
    is_half = input.dtype in dtypes.HALVES  # Its rounded mean is as good a center as there is.
    if weights is None:
        mean = groups.reduce(values, "mean", rounded=is_half)
    else:
        mean = groups.reduce(values, "sum", fixed_weights) / total

    moments = None
    needs_grad = runtime.records_grad(input) or runtime.records_grad(weights)
    if not (is_half or needs_grad) and bounds.is_known_true(total >= _MIN_COUNT_FOR_PLAIN_MEAN):
        (squares,) = groups.sum_terms(values, mean, SQUARES, fixed_weights)
        if bounds.is_known_true(squares * _MAX_MEAN_IN_DEVIATIONS**2 >= mean.square() * total):
            moments = Moments(mean, torch.zeros_like(mean), squares)
    if moments is None:
        center = tensors.to(mean, input.dtype) if is_half else mean
        moments = _around(groups, input, weights, mass, center)
        correction = moments.shift.detach().square() * total
        if not (is_half or bounds.is_known_true(moments.squares >= correction)):
            moments = _around(groups, input, weights, mass, _center(groups, input, weights, mass))
    return NotImplemented if _needs_unit(groups, values, fixed_weights, moments, units) else moments


def _needs_unit(
    groups: Groups, input: Tensor, weights: Tensor | None, moments: Moments, units: UnitExponents
) -> bool:
    """Return whether some group's squares, taken with no unit, overflowed or underflowed."""
    tiny, huge = 2.0**_TINY_RANGE_EXPONENT, 2.0**_HUGE_RANGE_EXPONENT
    smallest, largest = map(float, torch.aminmax(moments.squares.detach().abs()))
    if not largest < huge**2:
        return input.dtype != torch.float16
    if smallest >= tiny**2 or units.tiny == 0 or not input.is_floating_point():
        return False
    # Most groups with such small squares are constant. Rule those out by the cheapest tests first.
    doubtful = (moments.squares < tiny**2) & (groups.count() > 1)
    doubtful &= moments.center.abs() * torch.finfo(input.dtype).eps < tiny
    if weights is not None and doubtful.any():
        doubtful &= groups.total_weight(weights.abs()) > 0
    if not doubtful.any():
        return False
    return bool((doubtful & (groups.reduce(input, "amax") > groups.reduce(input, "amin"))).any())


def _by_var_mean(
    groups: Groups, input: Tensor, weights: None, mass: Tensor, units: UnitExponents
) -> Moments:
    """On an accelerator, use the fused ``aminmax`` and ``var_mean``, which take no mask.

    Padding is replaced with the center, so that it deviates by 0.
    """
    values, dims, mask = input.detach(), groups.plan.dims, groups.mask()
    if input.dtype in dtypes.HALVES:  # Its rounded mean is as good a center as there is.
        center = groups.reduce(values, "mean", rounded=True).nan_to_num(0)
    else:
        center = tensors.to(_center(groups, values, None, mass), input.dtype)
    filled = values if mask is None else torch.where(mask, values, center)
    smallest, largest = torch.aminmax(tensors.flatten_dims(filled, dims), dim=dims[0], keepdim=True)
    unit = _unit(tensors.unsqueeze_dims(largest - smallest, dims), units, mass.dtype)
    center = center * unit
    deviations, length = torch.addcmul(-center, filled, unit), input.numel() // unit.numel()
    del filled

    # These are the moments of all positions. Correct them to those of the kept positions.
    squares, mean = torch.var_mean(deviations, dims, correction=length - 1, keepdim=True)
    total = mean * length
    shift = total / mass
    moments = Moments(center, shift, torch.addcmul(squares, total, mean - shift), unit)

    def reference(groups: Groups, input: Tensor) -> Tensor:
        return _around(groups, input * tensors.to(unit, input.dtype), None, mass, center).squares

    def backward(groups: Groups, grad: Tensor, input: Tensor) -> list[Tensor]:
        grad_squares, deviations = grad * unit, moments.deviations(groups, input)
        grad_total, out = grad_squares * (-2 * shift), torch.empty_like(input)
        return [groups.fill(MOMENTS.gradient(deviations, grad_total, grad_squares, out))]

    squares = CustomVJP(reference, lambda *_: (moments.squares, []), backward).apply(groups, input)
    return moments._replace(squares=squares)


def _var_mean_can(plan: GroupsPlan) -> bool:
    is_padded = not plan.segmented and plan.weights_shape is None and not plan.spans_ranks
    length_fits_float32 = shapes.product([plan.shape[dim] for dim in plan.dims]) <= 2**24
    is_real = plan.dtype.is_floating_point
    return is_padded and length_fits_float32 and is_real and 0 not in plan.shape


_MOMENTS: Table[GroupsPlan] = Table(
    "moments",
    Kernel(
        "around_mean",
        _around_plain_mean,
        can=lambda plan: not (plan.dtype.is_complex or plan.spans_ranks or 0 in plan.reduced_shape),
    ),
    Kernel(
        "few_passes",
        _by_var_mean,
        routes=("cpu", "device"),
        can=_var_mean_can,
        pays=lambda plan: plan.route != "cpu",
    ),
    portable=_in_two_passes,
)
