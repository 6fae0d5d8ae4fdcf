"""Filling padding by arithmetic on the bits, since the CPU's ``where`` is not vectorised."""

from typing import Any

import torch
from torch import Tensor

from torchops._core import dtypes, masks, runtime
from torchops._core.arguments import Scalar


def filled(
    input: Tensor, mask: Tensor | None, value: Scalar = 0, out: Tensor | None = None
) -> Tensor:
    """``where(mask, input, value)`` for a CPU tensor. It has no derivative."""
    if mask is None:
        return input if out is None or out is input else out.copy_(input)
    dtype = dtypes.BITS[input.element_size()]
    keep, bits = masks.as_bytes(mask).to(dtype), input.view(dtype)
    target = None if out is None else out.view(dtype)
    if out is None and keep.shape == bits.shape and keep.stride() == bits.stride():
        target = keep  # which is our own copy
    if value == 0:
        return torch.mul(bits, keep, out=target).view(input.dtype)
    # keep - 1 has all bits set in padding, and none elsewhere.
    padding = (keep - 1).bitwise_and_(input.new_full((), value).view(dtype))
    if mask.shape[-1] > 1:  # addcmul is vectorised only if no two operands broadcast there
        return torch.addcmul(padding, bits, keep, out=target).view(input.dtype)
    return torch.mul(bits, keep, out=target).bitwise_or_(padding).view(input.dtype)


class _Fill(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, mask: Tensor, value: Scalar) -> Tensor:
        ctx.save_for_backward(mask)
        return filled(input, mask, value).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (mask,) = ctx.saved_tensors
        plain = runtime.backward_route(grad) == "cpu"
        return filled(grad, mask) if plain else torch.where(mask, grad, 0), None, None


def fill(mask: Tensor, input: Tensor, value: Scalar) -> Tensor:
    return (_Fill.apply if runtime.records_grad(input) else filled)(input, mask, value)
