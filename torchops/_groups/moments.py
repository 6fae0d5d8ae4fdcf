"""Each group's mean, and its squared deviations from it: exactly 0 if it is constant, accurate far
from 0, and free of overflow where their root is."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchops._core import bounds, dtypes, runtime, shapes, tensors
from torchops._core.kernels import Kernel, Table
from torchops._groups.pooling import or_one
from torchops._reduce.gradients import Rule
from torchops._reduce.groups import Groups, Plan
from torchops._reduce.job import DEVIATIONS, MOMENTS, SQUARES
from torchops._reduce.reference import accurate_sum

# A mean within this many standard deviations of 0 has a rounding error too small to show.
_MAX_OFFSET = 16
_MIN_STEADY_COUNT = 8
# A group is measured in another unit if its values span less or more than these.
_TINY, _HUGE = 2.0**-36, 2.0**48


class Units(NamedTuple):
    """Powers of two, so that scaling is exact. Their gradients stay finite in float32 too."""

    tiny: float
    huge: float


ROOT_UNITS, SQUARE_UNITS = Units(2.0**64, 2.0**-74), Units(1.0, 2.0**-24)


class Moments(NamedTuple):
    """Of ``input * unit``. Its mean is ``center + shift``, to more digits than one number holds."""

    center: Tensor  # which has no derivative
    shift: Tensor
    squares: Tensor  # sum(w * (x - mean) ** 2)
    unit: Tensor | None = None

    def deviations(self, groups: Groups, input: Tensor) -> Tensor:
        """From the center, in its dtype."""
        if self.unit is None:
            return input - groups.broadcast(self.center)
        return torch.addcmul(groups.broadcast(-self.center), input, groups.broadcast(self.unit))


def _unit(spread: Tensor, units: Units, dtype: torch.dtype) -> Tensor:
    """For groups whose values span ``spread``. A constant one keeps its own unit."""
    unit = torch.where(spread > _HUGE, units.huge, spread.new_ones((), dtype=dtype))
    if units.tiny == 1:
        return unit
    return torch.where(torch.threshold(spread, 0, 1) < _TINY, units.tiny, unit)


def _spread(groups: Groups, input: Tensor) -> Tensor:
    if input.is_complex():
        return _spread(groups, input.real) + _spread(groups, input.imag)
    return groups.reduce(input, "amax") - groups.reduce(input, "amin")


def _around(
    groups: Groups, input: Tensor, weights: Tensor | None, mass: Tensor, center: Tensor
) -> Moments:
    first, second = groups.sum_terms(input, center, MOMENTS, weights)
    shift = first / mass
    squares = torch.addcmul(second, first, shift, value=-1)
    return Moments(tensors.to(center, squares.dtype), shift, squares)


def _anchored(groups: Groups, input: Tensor, weights: Tensor | None, mass: Tensor) -> Moments:
    """A group's own value cannot overflow, as its sum can, and is a constant group's mean."""
    x, w = input.detach(), None if weights is None else weights.detach()
    if w is None:
        position = groups.end(last=False)[0]
    else:
        position = groups.reduce(groups.spanning(w.abs()), "argmax")
    center = tensors.to(groups.pick(x, position), mass.dtype).nan_to_num(0, 0, 0)
    center = center + groups.sum_terms(x, center, DEVIATIONS, w)[0] / mass.detach()
    return _around(groups, input, weights, mass, center)


def _reference(
    groups: Groups, input: Tensor, weights: Tensor | None, mass: Tensor, units: Units
) -> Moments:
    unit = None
    if input.dtype in dtypes.ARITHMETIC and input.dtype != torch.float16:
        unit = _unit(_spread(groups, input.detach()), units, mass.dtype)
        input = input * groups.broadcast(tensors.to(unit, dtypes.real(input.dtype)))
    found = _anchored(groups, input.real if input.is_complex() else input, weights, mass)
    if input.is_complex():
        squares = found.squares + _anchored(groups, input.imag, weights, mass).squares
        found = found._replace(squares=squares)
    return found._replace(unit=unit)


def _around_mean(
    groups: Groups, input: Tensor, weights: Tensor | None, mass: Tensor, units: Units
) -> Moments:
    """The plain mean is usually center enough, and the squares usually need no other unit."""
    x, w, m = input.detach(), None if weights is None else weights.detach(), mass.detach()
    half, found = input.dtype in dtypes.HALVES, None
    mean = groups.reduce(x, "mean", None, half) if w is None else groups.reduce(x, "sum", w) / m
    # Few values often lie too close together by chance, which would waste the attempt.
    steady = not half and bounds.is_known_true(m >= _MIN_STEADY_COUNT)
    if steady and not (runtime.records_grad(input) or runtime.records_grad(weights)):
        (squares,) = groups.sum_terms(x, mean, SQUARES, w)
        if bounds.is_known_true(squares * _MAX_OFFSET**2 >= mean.square() * m):
            found = Moments(mean, torch.zeros_like(mean), squares)
    if found is None:
        found = _around(groups, input, weights, mass, tensors.to(mean, x.dtype) if half else mean)
        if not (half or bounds.is_known_true(found.squares >= found.shift.detach().square() * m)):
            found = _anchored(groups, input, weights, mass)
    least, most = map(float, torch.aminmax(found.squares.detach().abs()))
    if not most < _HUGE**2:
        return NotImplemented if x.dtype != torch.float16 else found
    if least < _TINY**2 and units.tiny != 1 and x.is_floating_point():
        doubtful = (found.squares < _TINY**2) & (groups.count() > 1)
        doubtful &= found.center.abs() * torch.finfo(x.dtype).eps < _TINY
        if w is not None and doubtful.any():
            doubtful &= groups.mass(w.abs()) > 0
        if doubtful.any() and (doubtful & (_spread(groups, x) > 0)).any():  # or they are constant
            return NotImplemented
    return found


def _in_few_passes(groups: Groups, input: Tensor, _: None, mass: Tensor, units: Units) -> Moments:
    """Padding takes the center's value, so it deviates by 0."""
    x, dims, mask = input.detach(), groups.plan.dims, groups.mask()
    half = x.dtype in dtypes.HALVES  # whose rounded mean is as good a center as there is
    center = groups.reduce(x, "mean", None, True) if half else groups.pick(x, groups.end(False)[0])
    center = center.nan_to_num(0)
    filled = x if mask is None else torch.where(mask, x, center)
    least, most = torch.aminmax(tensors.merged(filled, dims), dim=dims[0], keepdim=True)
    unit = _unit(tensors.unmerged(most - least, dims), units, mass.dtype)
    found = Moments(center * unit, mass, mass, unit)
    deviations, length = found.deviations(groups, filled), x.numel() // unit.numel()
    del filled
    if half:  # in one pass, whose rounding does not show
        squares, mean = torch.var_mean(deviations, dims, correction=length - 1, keepdim=True)
        first = mean * length
        shift = first / mass
        squares = torch.addcmul(squares, first, mean - shift)
    else:
        shift = accurate_sum(deviations, dims, mass.dtype) / mass
        deviations = deviations if mask is None else torch.where(mask, deviations, shift)
        squares = deviations.var(dims, correction=length - 1, keepdim=True)
    found = found._replace(shift=shift)

    def plain(groups: Groups, x: Tensor) -> Tensor:
        return _anchored(groups, x * tensors.to(unit, x.dtype), None, mass).squares

    def gradient(groups: Groups, x: Tensor, grad: Tensor) -> Tensor:
        slope, deviations = 2 * grad * unit, found.deviations(groups, x)
        return groups.fill(
            torch.addcmul(-slope * shift, deviations, slope, out=torch.empty_like(x))
        )

    tied = Rule(plain, lambda *_: (squares, []), gradient).apply(groups, input)
    return found._replace(squares=tied)


def _few_passes_can(plan: Plan) -> bool:
    padded = not plan.segmented and plan.weights is None and not plan.across
    counted = shapes.product([plan.shape[dim] for dim in plan.dims]) <= 2**24  # in float32
    return padded and counted and plan.dtype.is_floating_point and 0 not in plan.shape


_MOMENTS: Table[Plan] = Table(
    "moments",
    Kernel(
        "around_mean",
        _around_mean,
        can=lambda plan: not (plan.dtype.is_complex or plan.across or 0 in plan.reduced),
    ),
    Kernel(
        "few_passes",
        _in_few_passes,
        ("cpu", "eager"),
        _few_passes_can,
        lambda plan: plan.route != "cpu",
    ),
    portable=_reference,
)


def measure(
    groups: Groups, input: Tensor, weights: Tensor | None, mass: Tensor, units: Units
) -> Moments:
    """In eager mode, only the squares have a derivative."""
    return _MOMENTS.run(groups.plan, groups, input, weights, mass, units)


def divisors(
    groups: Groups, weights: Tensor | None, correction: float
) -> tuple[Tensor | None, Tensor, Tensor]:
    """Which groups have a variance, their mass, and their mass less the correction."""
    if weights is None and correction == 0:
        return None, groups.divisor(), groups.divisor()
    if weights is None:
        mass, least = groups.count().to(groups.plan.acc_dtype), correction
    else:
        # Weights that were normalised add up to 1 only within their rounding.
        given = groups.plan.weights_dtype or weights.dtype
        rounding = torch.finfo(given).eps * (1 if given in dtypes.HALVES else 64)
        mass, least = groups.mass(weights), correction + abs(correction) * rounding
    valid = (mass != 0) & (mass > least)
    return valid, or_one(mass, valid), or_one(mass - correction, valid)


def root(values: Tensor) -> Tensor:
    """The square root, with a slope of 0 where its own is infinite."""
    if not runtime.may_need_grad(values):
        return values.sqrt()
    flat = values == 0
    return (values + flat).sqrt().masked_fill(flat, 0)
