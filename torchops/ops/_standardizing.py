"""Standardizing: each row's or segment's kept values, less their mean, over their deviation."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchops._core import arguments, dtype_rules, runtime, tensors
from torchops._core.arguments import Integers, TensorLike
from torchops._core.public import public
from torchops._groups.segments import Segments
from torchops._groups.selection import Selection, make_elementwise_groups
from torchops._pools.moments import FOR_DEVIATION, Moments, divisors, measure, sqrt_flat_at_zero
from torchops._reduce.gradients import Rule
from torchops._reduce.groups import Groups
from torchops._sharding import groups as sharding


@public(sharding.STANDARDIZE)
def masked_standardize(
    input: Tensor,
    mask: TensorLike | None = None,
    *,
    dim: Integers | None = None,
    lengths: TensorLike | None = None,
    segments: Segments | TensorLike | None = None,
    correction: float = 0,
    eps: float = 1e-5,
    std_eps: float = 0.0,
    dtype: torch.dtype | None = None,
    group: Any = None,
) -> Tensor:
    """Give each row's or segment's kept values a mean of 0 and a variance of 1.

    ``result = (x - mean) / (sqrt(var + eps) + std_eps)``, in the input's shape, and 0 where nothing
    is kept. A constant group gives exactly 0 and a finite gradient, whatever the two eps, and so
    does one that ``correction`` leaves nothing to divide by.

    Args:
        input: A floating tensor.
        mask: Marks the data, and lines up as for :func:`global_avg_pool`.
        dim: As for a pool. For a whole ``(B, T)`` batch, pass ``(0, 1)``.
        lengths: In place of ``mask``, for right padding.
        segments: :class:`Segments` other than spans, or ids.
        correction: As for :func:`global_var_pool`.
        eps: Added to the variance, as normalisation layers do.
        std_eps: Added to the standard deviation, as GRPO does.
        dtype: The result's dtype: by default the input's, or under autocast at least float32.
        group: A process group of data-parallel ranks, over which the statistics span. Their sizes
            may differ in ``dim`` alone. Gradients flow as in ``SyncBatchNorm``.

    Example:
        >>> rewards = torch.tensor([1.0, 3.0, 0.9, 0.9])
        >>> torchops.masked_standardize(rewards, segments=[0, 0, 1, 1], eps=0)
        tensor([-1.,  1.,  0.,  0.])
    """
    op = "masked_standardize"
    arguments.check_dense(op, "input", input)
    types = dtype_rules.for_scores(op, input, dtype_rules.under_autocast(input, dtype))
    lost = arguments.real(op, "correction", correction)
    eps, std_eps = _epsilon(op, "eps", eps), _epsilon(op, "std_eps", std_eps)
    if group is not None:
        given: dict[str, Any] = {
            "input": input,
            **Selection(mask, dim, lengths, segments)._asdict(),
        }
        given |= {"correction": lost, "eps": eps, "std_eps": std_eps, "dtype": dtype}
        return sharding.over_group(masked_standardize, given, group)
    groups, input, _ = make_elementwise_groups(
        op, input, Selection(mask, dim, lengths, segments), types
    )
    if 0 in input.shape:
        return input.to(types.result, copy=True)

    valid, mass, divisor = divisors(groups, None, lost)
    forward = partial(_standardized, mass, divisor, eps, std_eps)

    def reference(groups: Groups, x: Tensor) -> Tensor:
        # Converted once, so that the parts of its gradient are added before they are rounded.
        return forward(groups, tensors.to(x, types.acc), plain=True)[0]

    return Rule(reference, forward, _gradient).apply(
        groups if valid is None else groups.only(valid), input
    )


def _standardized(
    mass: Tensor,
    divisor: Tensor,
    eps: float,
    std_eps: float,
    groups: Groups,
    input: Tensor,
    plain: bool = False,
) -> tuple[Tensor, list[Tensor | None]]:
    plan = groups.plan
    # Beside a usual eps, a tiny variance is nothing.
    units = FOR_DEVIATION._replace(tiny=0) if eps > 2.0**-60 else FOR_DEVIATION
    found = measure(groups, input, None, mass, units)
    unit, variance = found.unit, found.squares / divisor
    if eps != 0:
        variance = variance + eps if unit is None else torch.addcmul(variance, unit * eps, unit)
    # A constant group's slope is 1 / (sqrt(eps) + std_eps). If that could overflow, it gets none.
    steepest = min(torch.finfo(plan.dtype).max, torch.finfo(plan.acc_dtype).max ** (1 / 3)) / 16
    smooth = eps * steepest**2 >= 1
    deviation = variance.sqrt() if smooth else sqrt_flat_at_zero(variance)
    scale = deviation if std_eps == 0 else deviation + (std_eps if unit is None else std_eps * unit)
    if smooth or std_eps * steepest >= 1:
        scale = scale.reciprocal()
    else:
        scale = (scale + (found.squares == 0)).reciprocal() * (found.squares != 0)
    deviations = found.deviations(groups, input)
    if plain:  # or padding's NaN would reach the scale's gradient
        deviations = groups.fill(deviations)
    level = groups.broadcast(-found.shift * scale)
    out = deviations if runtime.may_overwrite(deviations) else None
    result = torch.addcmul(level, deviations, groups.broadcast(scale), out=out)
    saved = [scale, deviation, mass, divisor, *found]
    return groups.fill(tensors.to(result, plan.result_dtype)), saved


def _gradient(groups: Groups, input: Tensor, grad: Tensor, *saved: Any) -> Tensor:
    """``scale * grad``, less what reaches each value through the mean and through the scale."""
    (scale, deviation, mass, divisor), found = saved[:4], Moments._make(saved[4:])
    deviations, total = found.deviations(groups, input), groups.reduce(grad, "sum")
    along = torch.addcmul(groups.reduce(deviations * grad, "sum"), found.shift, total, value=-1)
    outer = scale if found.unit is None else scale * found.unit
    # The outer factor comes last, since its product with the slope may leave the dtype.
    slope = (along * scale / (deviation * -divisor)).masked_fill(deviation == 0, 0)
    level = torch.addcmul(total / -mass, slope, found.shift, value=-1) * outer
    torch.addcmul(grad, deviations, groups.broadcast(slope), out=deviations)
    result = deviations if input.dtype == deviations.dtype else torch.empty_like(input)
    level, outer = groups.broadcast(level), groups.broadcast(outer)
    return groups.fill(torch.addcmul(level, deviations, outer, out=result))


def _epsilon(op: str, name: str, value: Any) -> float:
    result = arguments.real(op, name, value)
    if not 0 <= result < torch.inf:
        raise ValueError(f"{op}: {name} is {result}, but must be 0 or a small positive number.")
    return result
