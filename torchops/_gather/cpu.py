"""Gathers and scatters for the CPU, where strides and values can be read for free.

A *row* here is all that one index reads: the input's dims after the indexed ones. The large gathers
see the input's memory as a table of such rows, work out each row's offset in NumPy, and copy the
rows with one ``index_select``. The scatters skip work that the indices' values make needless.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchops._core import accuracy, bag_sums, dtypes, layout, runtime, shapes, tensors
from torchops._core.shapes import Shape
from torchops._gather import any_device, portable
from torchops._gather.plan import GatherPlan
from torchops._gather.portable import Writes


def _row_offsets(
    shape: Shape, strides: Shape, coordinates: Sequence[Tensor], plan: GatherPlan
) -> Tensor:
    """Return where each row of the result starts in the input, in the units of ``strides``."""
    dim, batch_dims = plan.dim, plan.batch_dims
    index_shape = coordinates[0].shape
    lined_up = (*index_shape[:batch_dims], *[1] * (dim - batch_dims), -1)
    result = layout.offsets(shape[:dim], strides[:dim])[..., None]
    for coordinate, size, stride in zip(coordinates, shape[dim:], strides[dim:], strict=False):
        values = layout.to_numpy(coordinate).reshape(lined_up)
        # An index that is out of range for its own row may well be in range for the table. Seen as
        # unsigned, a negative one is huge.
        if values.view(np.uint64).max() >= size:
            raise IndexError("a position is out of range")
        result = result + (values if stride == 1 else values * stride)
    return torch.from_numpy(result.ravel())


def _gather_rows(input: Tensor, coordinates: Sequence[Tensor], plan: GatherPlan) -> Tensor:
    """Read with one ``index_select`` from the input's memory, seen as a table of rows."""
    end = plan.dim + len(coordinates)
    shape, strides = input.shape, input.stride()
    unit = math.gcd(*strides[:end]) or 1
    unit_strides = [stride // unit for stride in strides[:end]]
    table = tensors.indexable(input).as_strided(
        (layout.span(shape[:end], unit_strides), *shape[end:]), (unit, *strides[end:])
    )
    rows = layout.select_rows(table, _row_offsets(shape, unit_strides, coordinates, plan))
    return tensors.view_as_dtype(rows, input.dtype).view(plan.result)


def gather_lines(input: Tensor, coordinates: Sequence[Tensor], plan: GatherPlan) -> Tensor:
    """Read with ``torch.gather`` along its last dim, where it is several times faster."""
    dim = plan.dim
    if plan.shared:
        input = input.expand(*plan.batch, *input.shape[plan.batch_dims :])
    shape = shapes.resized(input.shape, (dim,), (plan.reads,))
    result = input.new_empty(*shape)
    operands = [tensors.as_bits(input), coordinates[0].reshape(*plan.lined_up).expand(*shape)]
    operands.append(tensors.as_bits(result))
    if dim != input.ndim - 1:
        operands = [operand.movedim(dim, -1) for operand in operands]
    torch.gather(operands[0], -1, operands[1], out=operands[2])
    return result if len(shape) == len(plan.result) else result.view(plan.result)


def sum_by_embedding_bag(grad: Tensor, rows: Tensor, count: int) -> Tensor:
    """Do what ``sum_by_scatter_add`` does, by sorting the reads for ``embedding_bag``.

    That operator adds up in registers and writes each row once. It has no derivative here, so it
    serves only a plain backward pass.
    """
    if not (runtime.backward_route(grad) == "cpu" and grad.is_contiguous()):
        return sum_by_scatter_add(grad, rows, count)
    bounds = np.append(0, np.bincount(rows.numpy(), minlength=count).cumsum())
    return bag_sums.add_in_runs(grad.view(len(rows), -1), rows.argsort(stable=True).numpy(), bounds)


def sum_by_scatter_add(grad: Tensor, rows: Tensor, count: int) -> Tensor:
    """Return ``count`` rows, each the sum of the entries of ``grad`` that were read from it."""
    index = rows.view(shapes.along(grad.ndim, 0, len(rows)))
    if grad.dtype not in dtypes.HALVES or accuracy.for_index(grad.dtype, index, 0) != torch.float32:
        return any_device.add_at(grad, index, 0, count)
    # Unlike index_add, the CPU's scatter_add adds up half precision in float32.
    return grad.new_zeros((count, *grad.shape[1:])).scatter_add_(0, index.expand(grad.shape), grad)


def _gradient(
    add: Callable[..., Tensor], grad: Tensor, coordinates: Any, plan: GatherPlan
) -> Tensor:
    """Return the gradient of ``_gather_rows`` as a table of rows, which ``add`` adds up."""
    outer = plan.shape[: plan.dim + plan.depth]
    rows = _row_offsets(outer, layout.contiguous_strides(outer), coordinates, plan)
    return add(grad.reshape(len(rows), *plan.shape[len(outer) :]), rows, math.prod(outer))


def gather_rows(
    input: Tensor, coordinates: Sequence[Tensor], plan: GatherPlan, sort: bool = False
) -> Tensor:
    """Read whole rows. With ``sort``, the backward pass sorts the reads before it adds them."""
    if not plan.needs_grad:
        return _gather_rows(input, coordinates, plan)
    gradient = partial(_gradient, sum_by_embedding_bag if sort else sum_by_scatter_add)
    return any_device.Gather.apply(input, plan, _gather_rows, gradient, *coordinates)


def scatter(input: Tensor, writes: Writes) -> Tensor:
    """Write straight into the copy unless some write really has to be skipped."""
    # The CPU writes each line in order, so only a gradient needs to know which write was last.
    if writes.reduce is None and runtime.records_grad(writes.updates):
        writes = portable.only_last(writes, input.shape[writes.dim])
    if writes.keep is not None and writes.keep.all():
        writes = writes._replace(keep=None)
    return portable.put(input, writes)


def scatter_(input: Tensor, writes: Writes) -> Any:
    """Write in place with one ``scatter_``, or decline if a write has to be skipped.

    The CPU makes the writes along ``dim`` in order, so the last write to a place wins.
    """
    index, keep, updates, dim, _ = writes
    if keep is not None and not keep.all():
        return NotImplemented
    tensors.as_bits(input).scatter_(dim, index.expand(updates.shape), tensors.as_bits(updates))
    return None


def copy_rows_(input: Tensor, writes: Writes) -> None:
    """Write in place with ``index_copy_``, for an index that the whole batch shares.

    That operator writes in any order, so it is given only the last write to each place.
    """
    index, keep, updates, dim, _ = writes
    places = index.flatten().tolist()
    is_kept = [True] * len(places) if keep is None else keep.flatten().tolist()
    last = {place: number for number, place in enumerate(places) if is_kept[number]}
    targets, sources = torch.from_numpy(np.array([list(last), list(last.values())], np.int64))
    rows = tensors.indexable(updates)
    rows = rows if len(last) == len(places) else rows.index_select(dim, sources)
    tensors.indexable(input).index_copy_(dim, targets, rows)
