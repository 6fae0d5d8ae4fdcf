"""How far each row's kept values lie from their mean."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchops._core import arguments, bounds, runtime, tensors
from torchops._core.arguments import Integers, TensorLike
from torchops._core.dtypes import HALVES
from torchops._core.public import public
from torchops._groups import dtypes
from torchops._groups.groups import Groups
from torchops._groups.pooling import Answer, Empty, Pool, or_one, pool
from torchops._groups.segments import Segments
from torchops._groups.selection import Selection
from torchops._reduce.job import DEVIATIONS, MOMENTS, SQUARES

# A mean within this many standard deviations of 0 has a rounding error too small to show.
_MAX_OFFSET = 16
_MIN_STEADY_COUNT = 8


@public
def global_var_pool(
    input: Tensor,
    mask: TensorLike | None = None,
    *,
    dim: Integers | None = None,
    lengths: TensorLike | None = None,
    segments: Segments | TensorLike | None = None,
    weights: TensorLike | None = None,
    indices: TensorLike | None = None,
    correction: float = 0,
    keepdim: bool = False,
    empty: Empty = 0,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Take the variance of the kept positions of each row.

    ``result = sum(w * (x - mean) ** 2) / (sum(w) - correction)``, with no loss of accuracy
    from a large mean. ``correction`` is 0 by default, unlike in ``torch.var``, and a row with
    ``sum(w) <= correction`` counts as empty. A complex input gives a real result. The other
    arguments are those of :func:`global_avg_pool`.

    Example:
        >>> x = torch.tensor([[1.0, 3.0, 100.0]])
        >>> torchops.global_var_pool(x, dim=1, lengths=[2], correction=1)
        tensor([2.])
    """
    op = "global_var_pool"
    statistic = partial(_variance, arguments.real(op, "correction", correction))
    request = Pool(op, statistic, dtypes.of_variance(op, input, dtype), keepdim, empty)
    return pool(request, input, Selection(mask, dim, lengths, segments, weights, indices))


@public
def global_std_pool(
    input: Tensor,
    mask: TensorLike | None = None,
    *,
    dim: Integers | None = None,
    lengths: TensorLike | None = None,
    segments: Segments | TensorLike | None = None,
    weights: TensorLike | None = None,
    indices: TensorLike | None = None,
    correction: float = 0,
    keepdim: bool = False,
    empty: Empty = 0,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Take the standard deviation of the kept positions of each row.

    This is the square root of :func:`global_var_pool`, with the same arguments. A constant row
    gives exactly 0 and a zero gradient, so no epsilon is needed.

    Example:
        >>> torchops.global_std_pool(torch.tensor([[1.0, 3.0], [2.0, 2.0]]), dim=1)
        tensor([1., 0.])
    """
    op = "global_std_pool"
    statistic = partial(_deviation, arguments.real(op, "correction", correction))
    request = Pool(op, statistic, dtypes.of_variance(op, input, dtype), keepdim, empty)
    return pool(request, input, Selection(mask, dim, lengths, segments, weights, indices))


class _Moments(NamedTuple):
    """The mean is ``center + shift``, to more digits than one number holds."""

    center: Tensor  # which has no derivative
    shift: Tensor
    squares: Tensor  # sum(w * (x - mean) ** 2)


def moments(groups: Groups, input: Tensor, weights: Tensor | None, mass: Tensor) -> _Moments:
    """Exactly 0 for a constant group, and accurate far from 0.

    That takes a center as close to the mean as the input's dtype allows.
    """

    def around(center: Tensor) -> _Moments:
        first, second = groups.sum_terms(input, center, MOMENTS, weights)
        shift = first / mass
        return _Moments(center, shift, torch.addcmul(second, first, shift, value=-1))

    x, w, m = input.detach(), None if weights is None else weights.detach(), mass.detach()
    readable, half = groups.plan.route == "cpu", input.dtype in HALVES
    # In half precision the rounded mean is such a center, unless a scatter added it up in sequence.
    if readable or (half and groups.slots_shape is None):
        mean = groups.reduce(x, "mean", None, half) if w is None else groups.reduce(x, "sum", w) / m
        if half:
            return around(tensors.to(mean, input.dtype))
        # Few values often lie that close together by chance, which would waste the attempt.
        if not (
            runtime.records_grad(input) or runtime.records_grad(weights)
        ) and bounds.is_known_true(m >= _MIN_STEADY_COUNT):
            (squares,) = groups.sum_terms(x, mean, SQUARES, w)
            if bounds.is_known_true(squares * _MAX_OFFSET**2 >= mean.square() * m):
                return _Moments(mean, torch.zeros_like(mean), squares)
        found = around(mean)
        if bounds.is_known_true(found.squares >= found.shift.detach().square() * m):
            return found
    # A value of the group's own cannot overflow, as its sum can, and is a constant group's mean.
    position = (
        groups.end(last=False)[0]
        if w is None
        else groups.reduce(groups.spanning(w.abs()), "argmax")
    )
    center = tensors.to(groups.pick(x, position), m.dtype).nan_to_num(0, 0, 0)
    return around(center + groups.sum_terms(x, center, DEVIATIONS, w)[0] / m)


def divisors(
    groups: Groups, weights: Tensor | None, correction: float
) -> tuple[Any, Tensor, Tensor]:
    """Which groups have a variance, their mass, and their mass less the correction."""
    if weights is None and correction == 0:
        return None, groups.divisor(), groups.divisor()
    if weights is None:
        mass, least = groups.count().to(groups.plan.acc_dtype), correction
    else:
        # Weights that were normalised add up to 1 only within their rounding.
        rounding = torch.finfo(weights.dtype).eps * (1 if weights.dtype in HALVES else 64)
        mass, least = groups.mass(weights), correction + abs(correction) * rounding
    valid = (mass != 0) & (mass > least)
    return valid, or_one(mass, valid), or_one(mass - correction, valid)


def _variance(correction: float, groups: Groups, input: Tensor, weights: Tensor | None) -> Answer:
    valid, mass, divisor = divisors(groups, weights, correction)
    groups = groups if valid is None else groups.only(valid)
    squares = moments(groups, input.real if input.is_complex() else input, weights, mass).squares
    if input.is_complex():
        squares = squares + moments(groups, input.imag, weights, mass).squares
    return squares / divisor, valid, None


def root(values: Tensor) -> Tensor:
    """The square root, with a slope of 0 where its own is infinite."""
    if not runtime.may_need_grad(values):
        return values.sqrt()
    flat = values == 0
    return (values + flat).sqrt().masked_fill(flat, 0)


def _deviation(correction: float, groups: Groups, input: Tensor, weights: Tensor | None) -> Answer:
    values, valid, _ = _variance(correction, groups, input, weights)
    return root(values), valid, None
