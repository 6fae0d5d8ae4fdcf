"""Gathers that follow memory, and scatters that skip work which the values make needless."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchops import _dtypes, _runtime, _shapes
from torchops._cpu import layout
from torchops._portable import indexing
from torchops._shapes import GatherPlan, Shape

# Elements that each index reads. Narrower rows are not worth an offset each.
WIDE_ROW = 8
# Positions that each row reads. Fewer do not pay for starting a line.
_LONG_LINE = 8
# Elements that a row's lines write between them. More than this fall out of the cache.
_WOVEN = 2**15
# Reads. With fewer, sorting them for the backward pass costs more than it saves.
_MANY_READS = 2**16


def _row_offsets(
    shape: Shape, strides: Shape, coordinates: Sequence[Tensor], plan: GatherPlan
) -> Tensor:
    """Where each row of the result starts, in the units of ``strides``."""
    dim, batch_dims = plan.dim, plan.batch_dims
    index_shape = coordinates[0].shape
    lined_up = (*index_shape[:batch_dims], *[1] * (dim - batch_dims), -1)
    result = layout.offsets(shape[:dim], strides[:dim])[..., None]
    for each, size, stride in zip(coordinates, shape[dim:], strides[dim:], strict=False):
        values = layout.array(each).reshape(lined_up)
        # An index that is out of range for its own row may well be in range for the table. Seen as
        # unsigned, a negative one is huge.
        if values.view(np.uint64).max() >= size:
            raise IndexError("a position is out of range")
        result = result + (values if stride == 1 else values * stride)
    return torch.from_numpy(result.ravel())


def _gather_rows(input: Tensor, coordinates: Sequence[Tensor], plan: GatherPlan) -> Tensor:
    """One ``index_select`` from the input's memory, seen as a table of rows."""
    end = plan.dim + len(coordinates)
    shape, strides = input.shape, input.stride()
    unit = math.gcd(*strides[:end]) or 1
    steps = [stride // unit for stride in strides[:end]]
    table = indexing.indexable(input).as_strided(
        (layout.span(shape[:end], steps), *shape[end:]), (unit, *strides[end:])
    )
    rows = layout.select_rows(table, _row_offsets(shape, steps, coordinates, plan))
    return indexing.restored(rows, input.dtype)


def _gather_lines(input: Tensor, index: Tensor, plan: GatherPlan) -> Tensor:
    """``torch.gather`` is several times faster along its last dim, whatever the strides."""
    dim, batch_dims = plan.dim, plan.batch_dims
    index = indexing.lined_up(index, dim, batch_dims, input.ndim)
    if input.shape[:batch_dims] != plan.batch:
        input = input.expand(*plan.batch, *input.shape[batch_dims:])
    shape = _shapes.resized(input.shape, (dim,), (index.shape[dim],))
    result = target = input.new_empty(*shape)
    # Half precision would be copied to float32 and back.
    if input.dtype in _dtypes.HALVES or input.dtype in _dtypes.STORAGE_ONLY:
        bits = _dtypes.BITS[input.element_size()]
        input, target = input.view(bits), result.view(bits)
    index = index.expand(*shape)
    if dim != input.ndim - 1:
        input, index, target = [each.movedim(dim, -1) for each in (input, index, target)]
    torch.gather(input, -1, index, out=target)
    return result


def _gather(input: Tensor, coordinates: Sequence[Tensor], plan: GatherPlan) -> Tensor:
    """The result's values in order, in a shape that suits the way they were read."""
    width = math.prod(input.shape[plan.dim + 1 :])
    if len(coordinates) == 1 and (width < WIDE_ROW or input.stride(-1) != 1):
        count = math.prod(coordinates[0].shape[plan.batch_dims :])
        if count >= min(width, _LONG_LINE) and (width < WIDE_ROW or count * width <= _WOVEN):
            return _gather_lines(input, coordinates[0], plan)
    return _gather_rows(input, coordinates, plan)


def _summed_by_row(grad: Tensor, rows: Tensor, count: int) -> Tensor:
    """``count`` rows, each the sum of the entries of ``grad`` that were read from it."""
    if (
        len(rows) >= max(count, _MANY_READS)
        and grad.dtype == torch.float32
        and _runtime.is_final_gradient(grad)
        and grad.is_contiguous()
    ):
        # A bag adds up in registers and writes each row once, but has no double backward.
        reads = rows.bincount(minlength=count)
        return torch.nn.functional.embedding_bag(
            rows.argsort(stable=True), grad.view(len(rows), -1), reads.cumsum(0) - reads, mode="sum"
        )
    # Unlike index_add, scatter_add adds up half precision in float32.
    index = rows.view(_shapes.along(grad.ndim, 0, len(rows))).expand(grad.shape)
    return grad.new_zeros((count, *grad.shape[1:])).scatter_add_(0, index, grad)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, plan: GatherPlan, *coordinates: Tensor) -> Tensor:
        ctx.save_for_backward(*coordinates)
        ctx.shape, ctx.plan = input.shape, plan
        return _gather(input, coordinates, plan)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        coordinates = ctx.saved_tensors
        outer = ctx.shape[: ctx.plan.dim + len(coordinates)]
        rows = _row_offsets(outer, layout.contiguous_strides(outer), coordinates, ctx.plan)
        grad = grad.reshape(len(rows), *ctx.shape[len(outer) :])
        total = _summed_by_row(grad, rows, math.prod(outer))
        return total.view(ctx.shape), None, *[None] * len(coordinates)


def gather(input: Tensor, coordinates: Sequence[Tensor], plan: GatherPlan) -> Tensor:
    if _runtime.records_grad(input):
        return _Gather.apply(input, plan, *coordinates).view(plan.result)
    result = _gather(input, coordinates, plan)
    return result if result.shape == plan.result else result.view(plan.result)


def scatter(
    input: Tensor,
    index: Tensor,
    live: Tensor | None,
    updates: Tensor,
    plan: GatherPlan,
    reduce: str | None,
) -> Tensor:
    """Write straight into the copy unless some write really has to be skipped."""
    index, live, updates = indexing.fold_writes(input, index, live, updates, plan)
    # The CPU writes each line in order, so only a gradient needs to know which write was last.
    if reduce is None and _runtime.records_grad(updates):
        live = indexing.last_writes(index, live, plan.dim, input.shape[plan.dim])
    if live is not None and live.all():
        live = None
    return indexing.put(input, index, live, updates, plan.dim, reduce)
