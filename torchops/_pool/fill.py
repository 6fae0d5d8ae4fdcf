"""Replacing padding with a constant."""

from typing import Any

import torch
from torch import Tensor

from torchops._core import dtypes, masks, runtime, tensors

# The CPU's `where` is not vectorised. From this many elements on, integer arithmetic beats it.
_MIN_BITWISE_NUMEL = 2**13
# A value other than 0 takes two passes, and a gradient an autograd.Function. Those need more
# elements, and this much contiguous memory.
_MIN_TWO_PASS_NUMEL = 2**15
_MIN_VECTOR = 16


def _bitwise_pays(input: Tensor, mask: Tensor, value: float) -> bool:
    numel = max(input.numel(), mask.numel())
    if value == 0 and not runtime.records_grad(input):
        return numel >= _MIN_BITWISE_NUMEL
    dims = [dim for dim, size in enumerate(input.shape) if size > 1]
    return numel >= _MIN_TWO_PASS_NUMEL and input.shape[min(dims, key=input.stride)] >= _MIN_VECTOR


def bitwise(input: Tensor, mask: Tensor, value: float = 0, out: Tensor | None = None) -> Tensor:
    """``where(mask, input, value)`` on the bits of a CPU tensor. It has no derivative."""
    dtype = dtypes.BITS[input.element_size()]
    keep = masks.as_bytes(mask).to(dtype)
    bits = torch.mul(input.view(dtype), keep, out=None if out is None else out.view(dtype))
    if value != 0:  # keep - 1 has all bits set in padding, and none elsewhere
        bits |= keep.sub_(1).bitwise_and_(input.new_full((), value).view(dtype))
    return bits.view(input.dtype)


class _Bitwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, mask: Tensor, value: float) -> Tensor:
        ctx.save_for_backward(mask)
        return bitwise(input, mask, value).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (mask,) = ctx.saved_tensors
        raw = runtime.is_plain_cpu_backward(grad)
        return bitwise(grad, mask) if raw else torch.where(mask, grad, 0), None, None


def fill_padding(input: Tensor, mask: Tensor | None, value: float = 0) -> Tensor:
    """``where(mask, input, value)`` by the fastest way, or ``input`` itself without a mask."""
    if mask is None:
        return input
    on_cpu = runtime.route(input, mask) == "cpu" and not input.is_complex()
    if on_cpu and max(input.shape, default=0) > 1 and _bitwise_pays(input, mask, value):
        grad = runtime.records_grad(input)
        return _Bitwise.apply(input, mask, value) if grad else bitwise(input, mask, value)
    if on_cpu and value != 0 and input.numel() >= _MIN_TWO_PASS_NUMEL:
        return input.masked_fill(~mask, value)  # on short runs of memory, `where` is slower still
    return tensors.where(mask, input, value)
