"""A CPU softmax that trusts its padding to be harmless, and starts again if it was not."""

from typing import Any

import torch
from torch import Tensor

from torchops._core import runtime, tensors
from torchops._pool import lean
from torchops._pool.fill import fill_padding
from torchops._pool.groups import Groups


class _Softmax(torch.autograd.Function):
    """Ties ``result`` to the scores that it was made from."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, result: Tensor, mask: Tensor, dim: int) -> Tensor:
        result = result.detach()
        ctx.save_for_backward(result, mask)
        ctx.dim = dim
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        result, mask = ctx.saved_tensors
        if runtime.is_plain_cpu_backward(grad):
            slope = runtime.softmax_backward(grad, result, ctx.dim)
            if not tensors.may_hold_nan(slope):  # so the weights of 0 have cleared the padding
                return slope, None, None, None
        slope = runtime.softmax_backward(torch.where(mask, grad, 0), result, ctx.dim)
        return torch.where(mask, slope, 0), None, None, None


def softmax(groups: Groups, log: bool, fill: float, dtype: torch.dtype) -> Tensor:
    """Adding -inf takes one pass, where filling takes two. It makes NaN of a NaN or an inf."""
    input, mask, (dim,) = groups.input.detach(), groups.mask(), groups.plan.dims
    if log or dtype != input.dtype or mask is None:
        return lean.softmax(groups, log, fill, dtype)
    if mask.numel() < input.numel():
        scores = input + fill_padding(input.new_zeros(mask.shape), mask, -torch.inf)
    else:
        scores = fill_padding(input, mask, -torch.inf)
    with runtime.without_autocast(scores):
        result = scores.softmax(dim)
    if tensors.may_hold_nan(result.select(dim, 0)):  # a row that is not sound is NaN throughout
        result = fill_padding(result, mask)  # which is all that an empty row needs
        if tensors.may_hold_nan(result):
            return lean.softmax(groups, log, fill, dtype)
    if not groups.records_grad():
        return result
    # Backward needs the result as it is now, and the caller is free to edit it.
    return _Softmax.apply(groups.input, result, mask, dim).clone()
