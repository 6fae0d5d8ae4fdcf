"""Windows copied as whole blocks of memory."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchops import _runtime, _shapes
from torchops._cpu import layout
from torchops._portable import indexing, windows
from torchops._shapes import Dims, Shape


def _every_window(
    input: Tensor, starts: Sequence[Tensor], sizes: Shape, dims: Dims
) -> tuple[Tensor, Tensor]:
    """A view with a window at every memory offset, and the offset of each row's own."""
    shape, strides = input.shape, input.stride()
    window = _shapes.resized(shape, dims, sizes)[1:]
    offsets = layout.offsets(shape[:1], strides[:1])
    for start, dim in zip(starts, dims, strict=True):
        offsets = offsets + start.numpy() * strides[dim]
    view = input.as_strided((int(offsets.max()) + 1, *window), (1, *strides[1:]))
    return view, torch.from_numpy(offsets)


def _read(input: Tensor, starts: Sequence[Tensor], sizes: Shape, dims: Dims) -> Tensor:
    view, offsets = _every_window(indexing.indexable(input), starts, sizes, dims)
    return indexing.restored(view.index_select(0, offsets), input.dtype)


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, sizes: Shape, dims: Dims, *starts: Tensor) -> Tensor:
        # Callers often advance their starts in place before the backward pass.
        ctx.starts = [start.clone() for start in starts]
        ctx.shape, ctx.sizes, ctx.dims = input.shape, sizes, dims
        return _read(input, starts, sizes, dims)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        total = grad.new_zeros(ctx.shape)
        if _runtime.is_final_gradient(grad):
            view, offsets = _every_window(total, ctx.starts, ctx.sizes, ctx.dims)
            view.index_copy_(0, offsets, grad)
        else:
            positions = windows.positions_from(ctx.starts, ctx.sizes)
            total = windows.write_at(total, positions, grad, ctx.dims, in_place=False)
        return total, None, None, *[None] * len(ctx.starts)


def read(input: Tensor, starts: Sequence[Tensor], sizes: Shape, dims: Dims) -> Tensor:
    if _runtime.may_need_grad(input):
        return _Read.apply(input, sizes, dims, *starts)
    return _read(input, starts, sizes, dims)
