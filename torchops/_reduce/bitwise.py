"""A fast ``torch.where(mask, input, value)`` for the CPU, whose own ``where`` is not vectorised.

The input's bits are viewed as integers, and multiplied by the mask's 0 or 1. Unlike a product of
floats, that clears NaN and infinities too. A value other than 0 is then merged into the cleared
bits.
"""

from typing import Any

import torch
from torch import Tensor

from torchops._core import dtypes, masks, runtime
from torchops._core.arguments import Scalar


def fill_padding(
    input: Tensor, mask: Tensor | None, value: Scalar = 0, out: Tensor | None = None
) -> Tensor:
    """Return ``torch.where(mask, input, value)`` for a CPU tensor, without a derivative.

    A mask of None keeps everything. ``out`` may be the input itself.
    """
    if mask is None:
        return input if out is None or out is input else out.copy_(input)
    bits_dtype = dtypes.BITS[input.element_size()]
    keep = masks.as_bytes(mask).to(bits_dtype)
    bits = input.view(bits_dtype)
    out_bits = None if out is None else out.view(bits_dtype)
    if out is None and keep.shape == bits.shape and keep.stride() == bits.stride():
        out_bits = keep  # It is a copy of the mask, so reusing it saves an allocation.
    if value == 0:
        return torch.mul(bits, keep, out=out_bits).view(input.dtype)
    # In the padding `keep - 1` has all bits set, and elsewhere it has none.
    padding_bits = (keep - 1).bitwise_and_(input.new_full((), value).view(bits_dtype))
    # addcmul is vectorised only if no two of its operands broadcast along the last dim.
    if mask.shape[-1] > 1:
        return torch.addcmul(padding_bits, bits, keep, out=out_bits).view(input.dtype)
    return torch.mul(bits, keep, out=out_bits).bitwise_or_(padding_bits).view(input.dtype)


class _FillPadding(torch.autograd.Function):
    """This gives ``fill_padding`` the derivative that its integer views would lose."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, mask: Tensor, value: Scalar) -> Tensor:
        """Fill the padding. The result is detached, or autograd would forbid editing the view."""
        ctx.save_for_backward(mask)
        return fill_padding(input, mask, value).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        """Clear the gradient's padding, by ``torch.where`` if this pass may be differentiated."""
        (mask,) = ctx.saved_tensors
        if runtime.backward_route(grad) == "cpu":
            return fill_padding(grad, mask), None, None
        return torch.where(mask, grad, 0), None, None


def where(mask: Tensor, input: Tensor, value: Scalar) -> Tensor:
    """Return ``torch.where(mask, input, value)`` for a CPU tensor, with a derivative."""
    if runtime.records_grad(input):
        return _FillPadding.apply(input, mask, value)
    return fill_padding(input, mask, value)
