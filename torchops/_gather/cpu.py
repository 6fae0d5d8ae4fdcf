"""Gathers that follow memory, and scatters that skip work which the values make needless."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchops._core import dtypes, layout, runs, runtime, shapes, tensors
from torchops._core.shapes import Shape
from torchops._gather import eager, portable
from torchops._gather.plan import Plan
from torchops._gather.portable import Writes


def _row_offsets(shape: Shape, strides: Shape, coordinates: Sequence[Tensor], plan: Plan) -> Tensor:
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


def _gather_rows(input: Tensor, coordinates: Sequence[Tensor], plan: Plan) -> Tensor:
    """One ``index_select`` from the input's memory, seen as a table of rows."""
    end = plan.dim + len(coordinates)
    shape, strides = input.shape, input.stride()
    unit = math.gcd(*strides[:end]) or 1
    steps = [stride // unit for stride in strides[:end]]
    table = tensors.indexable(input).as_strided(
        (layout.span(shape[:end], steps), *shape[end:]), (unit, *strides[end:])
    )
    rows = layout.select_rows(table, _row_offsets(shape, steps, coordinates, plan))
    return tensors.restored(rows, input.dtype).view(plan.result)


def gather_columns(input: Tensor, coordinates: Sequence[Tensor], plan: Plan) -> Tensor:
    """One index for all rows."""
    result = tensors.indexable(input).index_select(plan.dim, coordinates[0].flatten())
    return tensors.restored(result, input.dtype).view(plan.result)


def gather_lines(input: Tensor, coordinates: Sequence[Tensor], plan: Plan) -> Tensor:
    """``torch.gather`` is several times faster along its last dim, whatever the strides."""
    dim = plan.dim
    if plan.shared:
        input = input.expand(*plan.batch, *input.shape[plan.batch_dims :])
    shape = shapes.resized(input.shape, (dim,), (plan.reads,))
    result = input.new_empty(*shape)
    operands = [tensors.raw(input), coordinates[0].reshape(*plan.lined_up).expand(*shape)]
    operands.append(tensors.raw(result))
    if dim != input.ndim - 1:
        operands = [each.movedim(dim, -1) for each in operands]
    torch.gather(operands[0], -1, operands[1], out=operands[2])
    return result if len(shape) == len(plan.result) else result.view(plan.result)


def sum_by_embedding_bag(grad: Tensor, rows: Tensor, count: int) -> Tensor:
    """``embedding_bag`` adds up in registers and writes each row once, but has no derivative."""
    if not (runtime.backward_route(grad) == "cpu" and grad.is_contiguous()):
        return sum_by_scatter_add(grad, rows, count)
    bounds = np.append(0, np.bincount(rows.numpy(), minlength=count).cumsum())
    return runs.add_in_runs(grad.view(len(rows), -1), rows.argsort(stable=True).numpy(), bounds)


def sum_by_scatter_add(grad: Tensor, rows: Tensor, count: int) -> Tensor:
    """``count`` rows, each the sum of the entries of ``grad`` that were read from it."""
    index = rows.view(shapes.along(grad.ndim, 0, len(rows)))
    if grad.dtype not in dtypes.HALVES:
        return eager.add_at(grad, index, 0, count)
    # Unlike index_add, the CPU's scatter_add adds up half precision in float32.
    return grad.new_zeros((count, *grad.shape[1:])).scatter_add_(0, index.expand(grad.shape), grad)


def _gradient(add: Callable[..., Tensor], grad: Tensor, coordinates: Any, plan: Plan) -> Tensor:
    outer = plan.shape[: plan.dim + plan.depth]
    rows = _row_offsets(outer, layout.contiguous_strides(outer), coordinates, plan)
    return add(grad.reshape(len(rows), *plan.shape[len(outer) :]), rows, math.prod(outer))


def gather_rows(
    input: Tensor, coordinates: Sequence[Tensor], plan: Plan, sort: bool = False
) -> Tensor:
    if not plan.grad:
        return _gather_rows(input, coordinates, plan)
    gradient = partial(_gradient, sum_by_embedding_bag if sort else sum_by_scatter_add)
    return eager.Gather.apply(input, plan, _gather_rows, gradient, *coordinates)


def scatter(input: Tensor, writes: Writes) -> Tensor:
    """Write straight into the copy unless some write really has to be skipped."""
    # The CPU writes each line in order, so only a gradient needs to know which write was last.
    if writes.reduce is None and runtime.records_grad(writes.updates):
        writes = portable.only_last(writes, input.shape[writes.dim])
    if writes.live is not None and writes.live.all():
        writes = writes._replace(live=None)
    return portable.put(input, writes)


def scatter_(input: Tensor, writes: Writes) -> Any:
    """One ``scatter_``, which writes each line in order, but cannot skip a write."""
    index, live, updates, dim, _ = writes
    if live is not None and not live.all():
        return NotImplemented
    tensors.raw(input).scatter_(dim, index.expand(updates.shape), tensors.raw(updates))
    return None


def copy_rows_(input: Tensor, writes: Writes) -> None:
    """For an index that all rows share. ``index_copy_`` writes in any order, so no place twice."""
    index, live, updates, dim, _ = writes
    places = index.flatten().tolist()
    wanted = [True] * len(places) if live is None else live.flatten().tolist()
    last = {place: number for number, place in enumerate(places) if wanted[number]}
    targets, sources = torch.from_numpy(np.array([list(last), list(last.values())], np.int64))
    rows = tensors.indexable(updates)
    rows = rows if len(last) == len(places) else rows.index_select(dim, sources)
    tensors.indexable(input).index_copy_(dim, targets, rows)
