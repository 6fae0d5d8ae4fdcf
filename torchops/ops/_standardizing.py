"""Whitening: each row's or segment's kept values, less their mean, over their deviation."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchops._core import arguments, runtime, sharded, tensors
from torchops._core.arguments import Integers, TensorLike
from torchops._core.public import public
from torchops._groups import dtypes
from torchops._groups.groups import Groups
from torchops._groups.segments import Segments
from torchops._groups.selection import Selection, make_elementwise_groups
from torchops._reduce.gradients import Rule
from torchops.ops._variance import divisors, moments, root


@public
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
) -> Tensor:
    """Give each row's or segment's kept values a mean of 0 and a variance of 1.

    ``result = (x - mean) / (sqrt(var + eps) + std_eps)``, in the input's shape, and 0 where nothing
    is kept. A constant group gives exactly 0 and a finite gradient, whatever the two eps, and so
    does one that ``correction`` leaves nothing to divide by.

    Args:
        input: A floating tensor.
        mask: Marks the data, and lines up as for :func:`global_avg_pool`.
        dim: As for a pool. To whiten a whole ``(B, T)`` batch, pass ``(0, 1)``.
        lengths: In place of ``mask``, for right padding.
        segments: :class:`Segments` other than spans, or ids.
        correction: As for :func:`global_var_pool`.
        eps: Added to the variance, as normalisation layers do.
        std_eps: Added to the standard deviation, as GRPO does.

    Example:
        >>> rewards = torch.tensor([1.0, 3.0, 0.9, 0.9])
        >>> torchops.masked_standardize(rewards, segments=[0, 0, 1, 1], eps=0)
        tensor([-1.,  1.,  0.,  0.])
    """
    op = "masked_standardize"
    arguments.check_dense(op, "input", input)
    sharded.refuse(op, input)
    types, lost = dtypes.of_scores(op, input, None), arguments.real(op, "correction", correction)
    eps, std_eps = _epsilon(op, "eps", eps), _epsilon(op, "std_eps", std_eps)
    groups, input = make_elementwise_groups(
        op, input, Selection(mask, dim, lengths, segments), types
    )
    if 0 in input.shape:
        return input.clone()

    valid, mass, divisor = divisors(groups, None, lost)
    forward = partial(_standardized, mass, divisor, eps, std_eps)
    rule = Rule(lambda groups, x: forward(groups, x)[0], forward, _gradient)
    return rule.apply(groups if valid is None else groups.only(valid), input)


def _standardized(
    mass: Tensor, divisor: Tensor, eps: float, std_eps: float, groups: Groups, input: Tensor
) -> tuple[Tensor, ...]:
    center, shift, squares = moments(groups, input, None, mass)
    variance, acc_dtype = squares / divisor + eps, groups.plan.acc_dtype
    # A constant group's slope is 1 / (sqrt(eps) + std_eps). If that could overflow, it gets none.
    steepest = min(torch.finfo(input.dtype).max, torch.finfo(acc_dtype).max ** (1 / 3)) / 16
    smooth = eps * steepest**2 >= 1
    deviation = variance.sqrt() if smooth else root(variance)
    scale = deviation + std_eps
    if smooth or std_eps * steepest >= 1:
        scale = scale.reciprocal()
    else:
        scale = (scale + (squares == 0)).reciprocal() * (squares != 0)
    center = tensors.to(center, acc_dtype)
    deviations = input - groups.broadcast(center)
    if runtime.may_need_grad(input):  # or padding's NaN would reach the scale's gradient
        deviations = groups.fill(deviations)
    out = deviations if groups.plan.route == "cpu" and not deviations.requires_grad else None
    level = groups.broadcast(-shift * scale)
    result = torch.addcmul(level, deviations, groups.broadcast(scale), out=out)
    saved = center, shift, scale, deviation, mass, divisor
    return groups.fill(tensors.to(result, input.dtype)), *saved


def _gradient(groups: Groups, input: Tensor, grad: Tensor, *saved: Tensor) -> Tensor:
    """``scale * grad``, less what reaches each value through the mean and through the scale."""
    center, shift, scale, deviation, mass, divisor = saved
    deviations, total = input - groups.broadcast(center), groups.reduce(grad, "sum")
    along = torch.addcmul(groups.reduce(deviations * grad, "sum"), shift, total, value=-1)
    # Each factor of scale is applied apart, since their product may overflow.
    slope = (along * scale / (deviation * divisor) * -scale).masked_fill(deviation == 0, 0)
    level = torch.addcmul(total * scale / -mass, slope, shift, value=-1)
    torch.addcmul(groups.broadcast(level), deviations, groups.broadcast(slope), out=deviations)
    result = deviations if grad.dtype == deviations.dtype else torch.empty_like(input)
    return groups.fill(torch.addcmul(deviations, grad, groups.broadcast(scale), out=result))


def _epsilon(op: str, name: str, value: Any) -> float:
    result = arguments.real(op, name, value)
    if not 0 <= result < torch.inf:
        raise ValueError(f"{op}: {name} is {result}, but must be 0 or a small positive number.")
    return result
