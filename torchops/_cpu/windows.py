"""Windows copied as whole blocks of memory."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchops import _runtime, _shapes
from torchops._cpu import layout
from torchops._portable import indexing, windows
from torchops._shapes import Dims, Shape

# index_select shares rows among threads only if they have fewer elements than this. Larger windows
# are read in pieces, where each piece is wide enough to be worth an offset.
_SERIAL_COPY = 2**15
_WIDE_PIECE = 64


def _every_window(
    input: Tensor, starts: Sequence[Tensor], sizes: Shape, dims: Dims
) -> tuple[Tensor, Tensor]:
    """A view with a window at every memory offset, and the offset of each row's own."""
    shape, strides = input.shape, input.stride()
    window = _shapes.resized(shape, dims, sizes)[1:]
    offsets = layout.offsets(shape[:1], strides[:1])
    for start, dim in zip(starts, dims, strict=True):
        offsets = offsets + layout.array(start) * strides[dim]
    count = layout.span(shape, strides) - layout.span(window, strides[1:]) + 1
    view = input.as_strided((count, *window), (1, *strides[1:]))
    return view, torch.from_numpy(offsets)


def _read(input: Tensor, starts: Sequence[Tensor], sizes: Shape, dims: Dims) -> Tensor:
    view, offsets = _every_window(indexing.indexable(input), starts, sizes, dims)
    (count, length, *rest), (_, step, *steps) = view.shape, view.stride()
    width = math.prod(rest)
    if length * width < _SERIAL_COPY or width < _WIDE_PIECE or steps[-1] != 1:
        return indexing.restored(layout.select_rows(view, offsets), input.dtype)
    pieces = view.as_strided((count + (length - 1) * step, *rest), (1, *steps))
    offsets = offsets.unsqueeze(1) + torch.from_numpy(layout.offsets([length], [step]))
    result = pieces.index_select(0, offsets.view(-1)).view(-1, length, *rest)
    # Detached, since autograd forbids editing a view that was made in a Function.
    return indexing.restored(result, input.dtype).detach()


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, sizes: Shape, dims: Dims, *starts: Tensor) -> Tensor:
        # Callers often advance their starts in place before the backward pass.
        ctx.starts = [start.clone() for start in starts]
        ctx.shape, ctx.dims = input.shape, dims
        return _read(input, starts, sizes, dims)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        final = _runtime.is_final_gradient(grad)
        zeros = grad.new_zeros(ctx.shape)
        total = (write if final else windows.write)(zeros, ctx.starts, grad, ctx.dims, final)
        return total, None, None, *[None] * len(ctx.starts)


def read(input: Tensor, starts: Sequence[Tensor], sizes: Shape, dims: Dims) -> Tensor:
    if _runtime.records_grad(input):
        return _Read.apply(input, sizes, dims, *starts)
    return _read(input, starts, sizes, dims)


def write(
    input: Tensor, starts: Sequence[Tensor], updates: Tensor, dims: Dims, in_place: bool
) -> Tensor:
    """For calls that record no gradient."""
    result = input if in_place else input.clone()
    sizes = [updates.shape[dim] for dim in dims]
    view, offsets = _every_window(indexing.indexable(result), starts, sizes, dims)
    view.index_copy_(0, offsets, indexing.indexable(updates))
    return result
