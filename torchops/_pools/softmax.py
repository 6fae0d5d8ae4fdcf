"""The softmax, and its logarithm, over the kept positions of each group.

The reference subtracts each group's maximum, exponentiates, and divides by the group's sum. It
works for every kind of groups. Along one dim of a padded batch, it is faster to set the padding to
-inf and call PyTorch's fused kernel. That kernel gives NaN for a row of nothing but -inf, so such
rows are cleared afterwards. A group with a kept +inf or NaN is NaN throughout, as in PyTorch.
"""

from typing import Any

import torch
from torch import Tensor

from torchops._core import bounds, private_ops, runtime, tensors
from torchops._core.arguments import Scalar
from torchops._core.kernels import Kernel, Table
from torchops._reduce.groups import Groups, GroupsPlan

# The CPU widens half-precision scores in blocks of this many elements, which fit the cache.
_BLOCK_NUMEL = 2**18


def softmax(groups: Groups, input: Tensor, log: bool, fill: Scalar) -> Tensor:
    """Return each group's softmax or log-softmax, with ``fill`` in the padding.

    A group that keeps nothing above -inf counts as padding.
    """
    if 0 in input.shape:
        return tensors.nonlinear_empty(input, groups.plan.result_dtype)
    return _SOFTMAX.run(groups.plan, groups, input, log, fill)


def finite_maximum(groups: Groups, input: Tensor) -> Tensor:
    """Return each group's maximum, or 0 if it is not finite, to subtract before an ``exp``."""
    maximum = groups.reduce(input.detach(), "amax")
    return tensors.to(maximum, groups.plan.acc_dtype).nan_to_num(0, 0, 0)


def _reference_softmax(groups: Groups, input: Tensor, log: bool, fill: Scalar) -> Tensor:
    """Return the softmax by reductions and broadcasts, which autograd can follow."""
    maximum = tensors.to(groups.reduce(input.detach(), "amax"), groups.plan.acc_dtype)
    has_scores = maximum != -torch.inf
    scores = groups.fill(input - groups.broadcast(torch.where(has_scores, maximum, 0)), -torch.inf)
    exponentials = scores.exp()
    total = torch.threshold(groups.reduce(exponentials, "sum"), 0, 1)  # A sum of 0 becomes 1.
    if log:
        result = scores - groups.broadcast(total.log())
    else:
        result = exponentials * groups.broadcast(total.reciprocal())
    # A group of nothing but -inf has its zeros already, but not a logarithm's fill or a gradient.
    if log or runtime.may_need_grad(result):
        groups = groups.restricted_to(has_scores)
    return groups.fill(tensors.to(result, groups.plan.result_dtype), fill)


def _unmasked_softmax(plan: GroupsPlan, log: bool, scores: Tensor, dtype: torch.dtype) -> Tensor:
    """Return PyTorch's softmax or log-softmax of ``scores``, rounded to ``dtype`` only once."""
    (dim,) = plan.dims
    operator: Any = torch.log_softmax if log else torch.softmax
    # The kernels widen half precision and round once, except for the CPU's log_softmax.
    if dtype == plan.dtype and (dtype == plan.acc_dtype or not (log and scores.is_cpu)):
        return operator(scores, dim, dtype=dtype)
    if plan.route != "cpu" or scores.numel() <= _BLOCK_NUMEL or not scores.is_contiguous():
        return tensors.to(operator(scores, dim, dtype=plan.acc_dtype), dtype)

    # Widening a block at a time avoids a wide copy of all the scores.
    result = torch.empty_like(scores, dtype=dtype)
    rows = scores.view(-1, *plan.shape[dim:])
    block_rows = max(_BLOCK_NUMEL * len(rows) // scores.numel(), 1)
    buffer = torch.empty_like(rows[:block_rows], dtype=plan.acc_dtype)
    result_blocks = result.view_as(rows).split(block_rows)
    for block, out in zip(rows.split(block_rows), result_blocks, strict=True):
        widened = (buffer if len(block) == len(buffer) else buffer[: len(block)]).copy_(block)
        out.copy_(operator(widened, 1, out=widened))
    return result


def _fused_forward(
    groups: Groups, log: bool, input: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Groups]:
    """Return the softmax, and the groups without the rows that keep nothing above -inf."""
    (dim,) = groups.plan.dims
    scores = groups.fill(input, -torch.inf)
    with runtime.without_autocast(scores):
        result = _unmasked_softmax(groups.plan, log, scores, dtype)
    # An empty row is NaN throughout, so one column shows whether there may be such a row.
    if groups.plan.route == "cpu" and not tensors.may_hold_nan(result.select(dim, 0)):
        return result, groups
    has_scores = scores.amax(dim, True) != -torch.inf
    groups = groups.with_mask(bounds.intersect_masks(groups.mask(), has_scores))
    return groups.fill(result, -torch.inf if log else 0), groups


class _AttachSoftmaxGradient(torch.autograd.Function):
    """This ties a finished softmax to the scores that it came from, so that they get a gradient."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, result: Tensor, log: bool, groups: Groups) -> Tensor:
        """Return ``result``, and save it, since the gradient needs no other values."""
        result = result.detach()
        ctx.save_for_backward(result, groups.mask())
        ctx.log = log
        ctx.groups = groups.with_mask(None)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Run PyTorch's fused backward, with the padding cleared before it and after it."""
        result, mask = ctx.saved_tensors
        groups = ctx.groups.for_backward(mask, grad)
        (dim,) = groups.plan.dims
        if groups.plan.route == "cpu" and not ctx.log:
            # The result's zeros clear the padding for free, unless they meet a NaN or an infinity.
            grad_input = private_ops.softmax_backward(grad, result, dim, ctx.log)
            if mask is None or not tensors.may_hold_nan(grad_input):
                return grad_input, None, None, None
        grad_input = private_ops.softmax_backward(groups.fill(grad), result, dim, ctx.log)
        return groups.fill(grad_input), None, None, None


def _fused_softmax(groups: Groups, input: Tensor, log: bool, fill: Scalar) -> Tensor:
    """Return the softmax along one dim of a padded batch, by PyTorch's fused kernel."""
    plan = groups.plan
    # The gradient is worked out from the result, so that must not be rounded too coarsely.
    saves_wide_result = plan.needs_grad and (log or plan.result_dtype != plan.dtype)
    dtype = plan.acc_dtype if saves_wide_result else plan.result_dtype
    result, groups = _fused_forward(groups, log, input.detach(), dtype)
    if plan.needs_grad:
        result = _AttachSoftmaxGradient.apply(input, result, log, groups)
        # The backward pass needs the result as it is now, so the caller gets a copy to edit.
        result = result.to(plan.result_dtype, copy=True)
    return result if fill == (-torch.inf if log else 0) else groups.fill(result, fill)


_SOFTMAX: Table[GroupsPlan] = Table(
    "softmax",
    Kernel(
        name="fused_softmax",
        run=_fused_softmax,
        routes=("cpu", "device"),
        can=lambda plan: len(plan.dims) == 1 and not (plan.segmented or plan.spans_ranks),
    ),
    portable=_reference_softmax,
)
