"""Masked reductions in the fewest launches and bytes, for accelerators."""

import torch
from torch import Tensor

from torchops._core import bounds, dtypes, runtime, tensors
from torchops._pool import portable
from torchops._pool.fill import fill_padding
from torchops._pool.groups import Groups, Terms, powers


def divide(values: Tensor, divisor: Tensor, dtype: torch.dtype) -> Tensor:
    """``(values / divisor).to(dtype)`` in one launch. It has no derivative."""
    return torch.div(values, divisor, out=values.new_empty(values.shape, dtype=dtype))


def total(groups: Groups, mean: bool) -> Tensor:
    plan, mask = groups.plan, groups.mask()
    assert mask is not None
    groups.zero = groups.input.new_zeros(())
    result = portable.accurate_sum(
        torch.where(mask, groups.input, groups.zero), plan.dims, plan.wide
    )
    if not mean:
        return result
    return divide(result, groups.divisor(), plan.dtype if plan.may_round else plan.wide)


def moments(groups: Groups, center: Tensor, terms: Terms) -> list[Tensor]:
    """Powers around a center that the input's dtype holds: padding takes its value."""
    plan, input, mask = groups.plan, groups.input, groups.mask()
    if mask is not None:
        input = torch.where(mask, input, tensors.to(center, plan.dtype))
    deviations = input - tensors.to(center, plan.wide)
    # One pass for both, whose rounding does not show in half precision.
    if plan.dtype in dtypes.HALVES and terms is powers:
        spread, mean = torch.var_mean(deviations, plan.dims, correction=0, keepdim=True)
        return [mean * plan.length, torch.addcmul(spread, mean, mean) * plan.length]
    return [portable.accurate_sum(each, plan.dims, plan.wide) for each in terms(deviations, False)]


def softmax(groups: Groups, log: bool, fill: float, dtype: torch.dtype) -> Tensor:
    """PyTorch's fused kernel, on scores whose padding is -inf."""
    plan, mask, (dim,) = groups.plan, groups.mask(), groups.plan.dims
    scores = groups.keep(groups.input, -torch.inf)
    # The kernels widen half precision and round once, except for the CPU's logarithm.
    inner = dtype if dtype == plan.dtype and not (log and scores.is_cpu) else plan.wide
    fused = torch.log_softmax if log else torch.softmax
    with runtime.without_autocast(scores):
        if plan.route == "cpu" and not groups.records_grad():
            result = fused(scores, dim, dtype=inner)
            # A row that is not sound is NaN throughout. The others already have the usual fill.
            usual = fill == (-torch.inf if log else 0)
            if usual and not tensors.may_hold_nan(result.select(dim, 0)):
                return tensors.to(result, dtype)
        live = scores.detach().amax(dim, True) != dtypes.reduction_identity(plan.dtype, True)
        if not bounds.is_known_true(live):
            mask = bounds.both(mask, live)
            scores = tensors.where(live, scores, 0) if groups.records_grad() else scores
        result = tensors.to(fused(scores, dim, dtype=inner), dtype)
    # The fused backward needs the result as it is now, and the caller is free to edit it.
    return result.clone() if mask is None else fill_padding(result, mask, fill)
