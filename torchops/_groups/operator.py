"""The eager reductions, for compiled graphs to call. Importing this makes them known."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, get_args

import torch
from torch import Tensor

from torchops._core import dtypes, opaque, shapes, steps, tensors
from torchops._core.opaque import Tensors
from torchops._groups import gathered, segments
from torchops._groups.local import Grouped
from torchops._groups.plan import Dtypes
from torchops._groups.selection import Operands, grouped, plan_groups
from torchops._reduce.job import How


class _Given(NamedTuple):
    """The mask, the weights and a table's rows have the rank of what is reduced."""

    input: Tensor
    weights: Tensor | None
    mask: Tensor | None
    slots: Tensor | None
    lengths: Tensor | None
    rows: Tensor | None


@steps.cached
def _lined_up(given: Sequence[Tensor], *dims: int) -> partial[Grouped]:
    dtype = given[0].dtype
    plan = plan_groups("", Operands._make(given), dims, Dtypes(dtype, dtypes.accumulator(dtype)))
    plan.lazy = True
    return partial(grouped, plan)


def rebuilt(given: Tensors, dims: Sequence[int]) -> Grouped:
    """From the tensors that ``_Given`` names."""
    input, weights, mask, slots, lengths, index = given
    parts = None if slots is None else segments.of_members(slots, lengths)
    rows = None if index is None else index.view(index.shape[: index.ndim - input.ndim + 1])
    return _lined_up((input, mask, None, parts, weights, rows), *dims)


def _blank(given: Tensors, how: int, rounded: int, *dims: int) -> list[Tensor]:
    own, name = _Given(*given), get_args(How)[how]
    shape = list(own.input.shape)
    if own.rows is not None:
        shape = [*own.rows.shape[: own.rows.ndim - len(shape) + 1], *shape[1:]]
    count = 1 if own.lengths is None else own.lengths.shape[-1]
    dtype = own.input.dtype if rounded else dtypes.accumulator(own.input.dtype)
    shape = shapes.resized(shape, dims, [count] * len(dims))
    return [own.input.new_empty(shape, dtype=torch.int64 if name.startswith("arg") else dtype)]


def _run(given: Tensors, how: int, rounded: int, *dims: int) -> list[Tensor]:
    groups, input, weights = rebuilt(given, dims)
    result = groups.reduce(input, get_args(How)[how], weights, bool(rounded))
    return [tensors.to(result, input.dtype) if rounded and result.is_floating_point() else result]


def _backward(given: Tensors, _: Tensors, grads: Tensors, needs: Tensors, *options: int) -> Tensors:
    """Plain arithmetic for the compiler to fuse, but for a table's gradient."""
    own, (how, _rounded, *dims) = _Given(*given), options
    input, weights = own.input, own.weights
    if own.rows is not None:
        input = input[own.rows.view(own.rows.shape[: own.rows.ndim - input.ndim + 1])]
    groups = rebuilt((input, *given[1:-1], None), dims).groups
    grad = tensors.to(grads[0], groups.plan.acc_dtype)
    grad = grad / groups.divisor() if get_args(How)[how] == "mean" else grad
    slope, grad_input, grad_weights = groups.broadcast(grad), None, None
    if needs[0] and own.rows is not None:
        reads, each = gathered.reads_of(
            groups, own.rows, input.ndim - own.input.ndim + 1, grad, weights
        )
        (grad_input,) = opaque.call("transpose", (own.input, each, *reads), ())
    elif needs[0]:
        grad_input = groups.fill(slope if weights is None else slope * weights).expand(input.shape)
    if needs[1] and weights is not None:
        grad_weights = groups.fill(input * slope).sum_to_size(weights.shape)
    return grad_input, grad_weights


def _transpose(given: Tensors) -> list[Tensor]:
    table, weights, *reads = given
    return [gathered.transposed(gathered.Reads(*reads), weights, table.shape).to(table.dtype)]


opaque.ROUTINES["reduce"] = opaque.Routine(_run, _blank, _backward)
opaque.ROUTINES["transpose"] = opaque.Routine(_transpose, lambda t: [t[0].new_empty(t[0].shape)])
