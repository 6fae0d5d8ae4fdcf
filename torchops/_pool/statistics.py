"""Each pool's arithmetic, written once for masks, segments and shards.

A statistic returns its values with the pooled dims kept, and a mask of the groups that have an
answer, or None if all do. Other groups hold anything, and pass no NaN to a gradient.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from torchops._core import bounds, dtypes, runtime, tensors
from torchops._pool import portable
from torchops._pool.fill import fill_padding
from torchops._pool.groups import Groups, squared

# A mean within this many standard deviations of 0 has a rounding error too small to show.
_MAX_OFFSET = 16
# Fewer values often lie that close together by chance, which would waste the attempt.
_MIN_STEADY_COUNT = 8


class Options(NamedTuple):
    # Whether the caller has a use for the mask where groups without an answer hold 0.
    needs_valid_mask: bool
    correction: float = 0
    needs_position: bool = False


class Answer(NamedTuple):
    values: Tensor
    valid: Tensor | None
    position: Tensor | None = None


def total(groups: Groups, options: Options) -> Answer:
    return Answer(groups.sum(), groups.nonempty() if options.needs_valid_mask else None)


def _mass(groups: Groups, weights: Tensor) -> Tensor:
    """The sum of each group's kept weights."""
    plan, mask = groups.plan, groups.mask()
    terms = portable.over_all_positions(weights, plan.shape, plan.dims)
    if mask is not None:
        terms = torch.broadcast_tensors(terms, mask)[0]
    return groups.over(terms).sum()


def _only(groups: Groups, valid: Tensor) -> Groups:
    """Turn invalid groups into padding, so that a NaN in them cannot reach a gradient."""
    return groups if bounds.is_known_true(valid) else groups.only(valid)


def _or_one(values: Tensor, valid: Tensor) -> Tensor:
    return values if bounds.is_known_true(valid) else values.masked_fill(~valid, 1)


def mean(groups: Groups, options: Options) -> Answer:
    if groups.weights is None:
        return Answer(groups.sum(True), groups.nonempty() if options.needs_valid_mask else None)
    mass = _mass(groups, groups.weights)
    valid = mass != 0
    return Answer(_only(groups, valid).sum() / _or_one(mass, valid), valid)


def _is_small(values: Tensor, limit: float, squares: Tensor, mass: Tensor) -> bool:
    """Whether all ``values`` are within ``limit`` standard deviations of 0, on the CPU."""
    values, squares, mass = values.detach(), squares.detach(), mass.detach()
    margin = torch.addcmul(squares, values * values, mass, value=-1 / limit**2)
    return (margin.numel() > 0 and margin.min().item() >= 0) or bounds.is_known_true(
        (margin >= 0) | (squares == 0)
    )


def _squared_deviations(groups: Groups, mass: Tensor) -> Tensor:
    """``sum(w * (x - mean) ** 2)``: exactly 0 for a constant group, and accurate far from 0.

    That takes a center as close to the mean as the input's dtype allows. In half precision the
    rounded mean is one. Otherwise the mean as first found is tried where checking it is free.
    """
    plan, weights, half = groups.plan, groups.weights, groups.plan.dtype in dtypes.HALVES
    fixed = groups.detached() if plan.route != "cpu" or groups.records_grad() else groups
    if half or weights is not None or plan.route == "cpu":
        center = fixed.sum(True) if weights is None else fixed.sum() / mass.detach()
        if half:
            return groups.squares(tensors.to(center, plan.dtype), mass)[0]
        if plan.route == "cpu":
            if mass.numel() and mass.min().item() >= _MIN_STEADY_COUNT:
                squares = groups.squares(center, mass, squared)[0]
                if _is_small(center, _MAX_OFFSET, squares, mass):
                    return squares
            squares, shift = groups.squares(center, mass)
            if _is_small(shift, 1, squares, mass):
                return squares
    if weights is None:  # a value of the group's own cannot overflow, as its sum can
        center = tensors.to(fixed.pick(fixed.end(last=False)), plan.wide)
    center = torch.where(center.isfinite(), center, 0)
    return groups.squares(center + fixed.squares(center, mass.detach())[1], mass)[0]


def _divisors(groups: Groups, correction: float) -> tuple[Tensor, Tensor, Tensor]:
    """Which groups have a variance, their mass, and their mass less the correction."""
    if groups.weights is None:
        mass = groups.count().to(groups.plan.wide)
        least = correction
    else:
        mass = _mass(groups, groups.weights)
        # Weights that were normalised add up to 1 only within their rounding.
        dtype = groups.weights.dtype
        least = correction + abs(correction) * torch.finfo(dtype).eps * (
            1 if dtype in dtypes.HALVES else 64
        )
    valid = (mass != 0) & (mass > least)
    return valid, _or_one(mass, valid), _or_one(mass - correction, valid)


def variance(groups: Groups, options: Options) -> Answer:
    input, valid = groups.input, None
    if groups.weights is None and options.correction == 0:
        mass = divisor = groups.divisor()
        valid = groups.nonempty() if options.needs_valid_mask else None
    else:
        valid, mass, divisor = _divisors(groups, options.correction)
        groups = _only(groups, valid)
    if not input.is_complex():
        return Answer(_squared_deviations(groups, mass) / divisor, valid)
    real, imaginary = (groups.over(part, groups.weights) for part in (input.real, input.imag))
    return Answer(
        (_squared_deviations(real, mass) + _squared_deviations(imaginary, mass)) / divisor, valid
    )


def deviation(groups: Groups, options: Options) -> Answer:
    values, valid, _ = variance(groups, options)
    if not runtime.may_need_grad(values):
        return Answer(values.sqrt(), valid)
    flat = values == 0  # the square root's slope is infinite here
    return Answer(values.masked_fill(flat, 1).sqrt().masked_fill(flat, 0), valid)


def _extreme(groups: Groups, options: Options, largest: bool) -> Answer:
    input = groups.input
    if not (options.needs_position or (input.is_floating_point() and runtime.may_need_grad(input))):
        return Answer(groups.extreme(largest), groups.nonempty())
    position = groups.arg_extreme(largest)
    located = groups.locate(position) if options.needs_position else None
    return Answer(groups.pick(position), groups.nonempty(), located)


def maximum(groups: Groups, options: Options) -> Answer:
    return _extreme(groups, options, largest=True)


def minimum(groups: Groups, options: Options) -> Answer:
    return _extreme(groups, options, largest=False)


def first(groups: Groups, options: Options) -> Answer:
    return Answer(groups.pick(groups.end(last=False)), groups.nonempty())


def last(groups: Groups, options: Options) -> Answer:
    return Answer(groups.pick(groups.end(last=True)), groups.nonempty())


def _peak(groups: Groups) -> Tensor:
    """A finite shift that stops ``exp`` from overflowing."""
    peak = groups.detached().extreme(largest=True)
    return tensors.to(peak, groups.plan.wide).nan_to_num(0, 0, 0)


def log_sum_exp(groups: Groups, options: Options) -> Answer:
    peak = _peak(groups)
    total = groups.exp_sum(peak)
    if not runtime.may_need_grad(total):
        return Answer(total.log() + peak, groups.nonempty())
    dead = total == 0  # it keeps nothing above -inf, and the logarithm's slope is infinite
    values = total.masked_fill(dead, 1).log() + peak
    return Answer(values.masked_fill(dead, -torch.inf), groups.nonempty())


def softmax(groups: Groups, log: bool, fill: float, dtype: torch.dtype) -> Tensor:
    """Unlike the pools, it has the input's shape."""
    mask = groups.mask()
    scores = fill_padding(groups.input - groups.spread(_peak(groups)), mask, -torch.inf)
    terms = scores.exp()
    total = groups.over(terms).sum()
    dead = total == 0
    total = total.masked_fill(dead, 1)
    result = (
        scores - groups.spread(total.log()) if log else terms * groups.spread(total.reciprocal())
    )
    # A group of nothing but -inf counts as padding. Its weights are 0 already.
    if log or runtime.may_need_grad(result):
        sound = groups.plan.route == "cpu" and not (dead & (groups.count() > 0)).any()
        mask = mask if sound else bounds.both(mask, groups.spread(~dead))
    return fill_padding(tensors.to(result, dtype), mask, fill)
