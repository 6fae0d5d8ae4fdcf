"""A masked softmax along one dim by PyTorch's fused kernel, on scores whose padding is -inf."""

from typing import Any

import torch
from torch import Tensor

from torchops._core import bounds, runtime, tensors
from torchops._reduce.job import Groups, Job

_BLOCK_NUMEL = 2**18


def _fused(job: Job, scores: Tensor, dtype: torch.dtype) -> Tensor:
    """The kernels widen half precision and round once, except for the CPU's logarithm."""
    (dim,), log = job.dims, job.how == "log_softmax"
    fused: Any = torch.log_softmax if log else torch.softmax
    if dtype == job.dtype and (dtype == job.acc_dtype or not (log and scores.is_cpu)):
        return fused(scores, dim, dtype=dtype)
    if job.route != "cpu" or job.numel <= _BLOCK_NUMEL or not scores.is_contiguous():
        return tensors.to(fused(scores, dim, dtype=job.acc_dtype), dtype)
    result, rows = torch.empty_like(scores, dtype=dtype), scores.view(-1, *job.shape[dim:])
    step = max(_BLOCK_NUMEL * len(rows) // job.numel, 1)
    buffer = torch.empty_like(rows[:step], dtype=job.acc_dtype)
    for block, out in zip(rows.split(step), result.view_as(rows).split(step), strict=True):
        wide = (buffer if len(block) == len(buffer) else buffer[: len(block)]).copy_(block)
        out.copy_(fused(wide, 1, out=wide))
    return result


def _normalised(job: Job, groups: Groups, input: Tensor, dtype: torch.dtype) -> Any:
    """The result, and the groups without rows that keep nothing above -inf, if there may be any."""
    scores, (dim,) = groups.fill(input, -torch.inf), job.dims
    with runtime.without_autocast(scores):
        result = _fused(job, scores, dtype)
    # An empty row, or one with NaN or +inf, is all NaN, so check one column.
    if job.route == "cpu" and not tensors.may_hold_nan(result.select(dim, 0)):
        return result, groups
    live = groups.with_mask(bounds.both(groups.mask(), scores.amax(dim, True) != -torch.inf))
    return live.fill(result, -torch.inf if job.how == "log_softmax" else 0), live


class _Softmax(torch.autograd.Function):
    """Ties ``result`` to the scores that it was made from."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, result: Tensor, job: Job, groups: Groups) -> Tensor:
        result = result.detach()
        ctx.save_for_backward(result, groups.mask())
        ctx.job, ctx.groups = job, groups.with_mask(None)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (result, mask), (dim,) = ctx.saved_tensors, ctx.job.dims
        groups, log = ctx.groups.for_backward(mask, grad), ctx.job.how == "log_softmax"
        if groups.plan.route == "cpu" and not log:
            slope = runtime.softmax_backward(grad, result, dim, log)
            if mask is None or not tensors.may_hold_nan(slope):  # weights of 0 cleared the padding
                return slope, None, None, None
        slope = runtime.softmax_backward(groups.fill(grad), result, dim, log)
        return groups.fill(slope), None, None, None


def softmax(job: Job, groups: Groups, input: Tensor, fill: Any) -> Tensor:
    dtype, log = groups.plan.result_dtype, job.how == "log_softmax"
    # The gradient is worked out from the result, so that must not be rounded too coarsely.
    exact = job.grad and (log or dtype != job.dtype)
    result, live = _normalised(job, groups, input.detach(), job.acc_dtype if exact else dtype)
    if job.grad:  # backward needs the result as it is now, and the caller is free to edit it
        result = _Softmax.apply(input, result, job, live).to(dtype, copy=True)
    return result if fill == (-torch.inf if log else 0) else live.fill(result, fill)
