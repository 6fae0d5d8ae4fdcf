"""Windows on the CPU, copied as whole blocks of memory.

An overlapping view of the input has one window at every memory offset. Each row's start gives an
offset into that view, so one ``index_select`` reads all the windows and one ``index_copy_`` writes
them, whatever the input's strides and however many dims are cut.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchops._core import aliasing, layout, runtime, tensors
from torchops._slices import portable
from torchops._slices.plan import WindowPlan


def _every_window(
    input: Tensor, starts: Sequence[Tensor], plan: WindowPlan
) -> tuple[Tensor, Tensor]:
    """Return a view with a window at every memory offset, and the offset of each row's window."""
    shape, strides, window = plan.shape, input.stride(), plan.window[1:]
    offsets = layout.offsets(shape[:1], strides[:1])
    offsets = offsets if plan.count is None else offsets[:, None]
    for start, dim in zip(starts, plan.dims, strict=True):
        offsets = offsets + layout.to_numpy(start) * strides[dim]
    count = layout.span(shape, strides) - layout.span(window, strides[1:]) + 1
    view = tensors.indexable(input).as_strided((count, *window), (1, *strides[1:]))
    return view, torch.from_numpy(offsets.ravel())


def _in_pieces(view: Tensor, offsets: Tensor) -> Tensor:
    """Select the windows at ``offsets``, one slice of their first dim at a time."""
    (count, length, *inner_shape), (_, stride, *inner_strides) = view.shape, view.stride()
    pieces = view.as_strided((count + (length - 1) * stride, *inner_shape), (1, *inner_strides))
    offsets = offsets.unsqueeze(1) + torch.from_numpy(layout.offsets([length], [stride]))
    return pieces.index_select(0, offsets.view(-1)).view(-1, length, *inner_shape)


class _Read(torch.autograd.Function):
    """A read of windows, whose backward pass writes each window's gradient into zeros."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, plan: WindowPlan, select: Any, *starts: Tensor) -> Tensor:
        # Callers often advance their starts in place before the backward pass.
        ctx.starts, ctx.plan = [start.clone() for start in starts], plan
        # The result is detached, since autograd forbids editing a view that was made in here.
        return select(*_every_window(input, starts, plan)).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        is_plain_cpu = runtime.backward_route(grad) == "cpu"
        zeros = grad.new_zeros(ctx.plan.shape)
        total = (write if is_plain_cpu else portable.write)(
            zeros, ctx.starts, grad, ctx.plan, is_plain_cpu
        )
        return total, None, None, *[None] * len(ctx.starts)


def _read(
    input: Tensor,
    starts: Sequence[Tensor],
    plan: WindowPlan,
    select: Callable[[Tensor, Tensor], Tensor],
) -> Tensor:
    """Apply ``select`` to the view of all windows, and record a gradient if one is needed."""
    if plan.needs_grad:
        return _Read.apply(input, plan, select, *starts)
    result = tensors.view_as_dtype(select(*_every_window(input, starts, plan)), input.dtype)
    return result if plan.count is None else result.unflatten(0, (plan.shape[0], plan.count))


def read(input: Tensor, starts: Sequence[Tensor], plan: WindowPlan) -> Tensor:
    """Read whole windows with one ``index_select``."""
    return _read(input, starts, plan, layout.select_rows)


def read_pieces(input: Tensor, starts: Sequence[Tensor], plan: WindowPlan) -> Tensor:
    """Read the windows' slices along dim 1 with one ``index_select``, which threads can share."""
    return _read(input, starts, plan, _in_pieces)


def write(
    input: Tensor, starts: Sequence[Tensor], updates: Tensor, plan: WindowPlan, in_place: bool
) -> Tensor:
    """Write whole windows with one ``index_copy_``. The call must record no gradient."""
    result = input if in_place else input.clone()
    view, offsets = _every_window(result, starts, plan)
    view.index_copy_(0, offsets, tensors.indexable(updates))
    return result


def write_one_dim(
    input: Tensor, starts: Sequence[Tensor], updates: Tensor, plan: WindowPlan, in_place: bool
) -> Tensor:
    """Write with one ``index_put_`` into a view that has each row's window at every start."""
    result, start = input if in_place else input.clone(), starts[0]
    (dim,), rows, (row_stride, *strides) = plan.dims, plan.shape[0], result.stride()
    shape = (rows, plan.shape[dim] - plan.sizes[0] + 1, *plan.window[1:])
    view = tensors.indexable(result).as_strided(shape, (row_stride, strides[dim - 1], *strides))
    if plan.dtype == torch.int64:
        start = aliasing.copy_if_aliased(start, result)
    view.index_put_((torch.arange(rows, device="cpu"), start), tensors.indexable(updates))
    return result
