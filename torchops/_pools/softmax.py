"""A masked softmax along one dim by PyTorch's fused kernel, on scores whose padding is -inf."""

from typing import Any

import torch
from torch import Tensor

from torchops._core import bounds, runtime, tensors
from torchops._core.arguments import Scalar
from torchops._reduce.groups import Groups, Plan

_BLOCK_NUMEL = 2**18


def _fused(plan: Plan, log: bool, scores: Tensor, dtype: torch.dtype) -> Tensor:
    """The kernels widen half precision and round once, except for the CPU's logarithm."""
    (dim,), numel = plan.dims, scores.numel()
    fused: Any = torch.log_softmax if log else torch.softmax
    if dtype == plan.dtype and (dtype == plan.acc_dtype or not (log and scores.is_cpu)):
        return fused(scores, dim, dtype=dtype)
    if plan.route != "cpu" or numel <= _BLOCK_NUMEL or not scores.is_contiguous():
        return tensors.to(fused(scores, dim, dtype=plan.acc_dtype), dtype)
    result, rows = torch.empty_like(scores, dtype=dtype), scores.view(-1, *plan.shape[dim:])
    step = max(_BLOCK_NUMEL * len(rows) // numel, 1)
    buffer = torch.empty_like(rows[:step], dtype=plan.acc_dtype)
    for block, out in zip(rows.split(step), result.view_as(rows).split(step), strict=True):
        wide = (buffer if len(block) == len(buffer) else buffer[: len(block)]).copy_(block)
        out.copy_(fused(wide, 1, out=wide))
    return result


def _normalised(
    groups: Groups, log: bool, input: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Groups]:
    """The result, and the groups without rows that keep nothing above -inf, if there may be any."""
    scores, (dim,) = groups.fill(input, -torch.inf), groups.plan.dims
    with runtime.without_autocast(scores):
        result = _fused(groups.plan, log, scores, dtype)
    # An empty row, or one with NaN or +inf, is all NaN, so check one column.
    if groups.plan.route == "cpu" and not tensors.may_hold_nan(result.select(dim, 0)):
        return result, groups
    live = groups.with_mask(bounds.both(groups.mask(), scores.amax(dim, True) != -torch.inf))
    return live.fill(result, -torch.inf if log else 0), live


class _Softmax(torch.autograd.Function):
    """Ties ``result`` to the scores that it was made from."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, result: Tensor, log: bool, groups: Groups) -> Tensor:
        result = result.detach()
        ctx.save_for_backward(result, groups.mask())
        ctx.log, ctx.groups = log, groups.with_mask(None)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (result, mask), (dim,) = ctx.saved_tensors, ctx.groups.plan.dims
        groups, log = ctx.groups.for_backward(mask, grad), ctx.log
        if groups.plan.route == "cpu" and not log:
            slope = runtime.softmax_backward(grad, result, dim, log)
            if mask is None or not tensors.may_hold_nan(slope):  # weights of 0 cleared the padding
                return slope, None, None, None
        slope = runtime.softmax_backward(groups.fill(grad), result, dim, log)
        return groups.fill(slope), None, None, None


def softmax(groups: Groups, input: Tensor, log: bool, fill: Scalar) -> Tensor:
    plan, dtype = groups.plan, groups.plan.result_dtype
    # The gradient is worked out from the result, so that must not be rounded too coarsely.
    exact = plan.grad and (log or dtype != plan.dtype)
    result, live = _normalised(groups, log, input.detach(), plan.acc_dtype if exact else dtype)
    if plan.grad:  # backward needs the result as it is now, and the caller is free to edit it
        result = _Softmax.apply(input, result, log, live).to(dtype, copy=True)
    return result if fill == (-torch.inf if log else 0) else live.fill(result, fill)
