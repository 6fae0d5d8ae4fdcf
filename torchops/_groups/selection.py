"""From a mask, lengths, segments, weights and indices as users give them, to ``Groups``."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchops._core import (
    arguments,
    bounds,
    dtypes,
    kernels,
    masks,
    runtime,
    steps,
    tensors,
)
from torchops._core.arguments import TensorLike
from torchops._core.dtype_rules import Dtypes
from torchops._groups import gathered, segments
from torchops._groups.local import Grouped, Local
from torchops._groups.padded import Padded
from torchops._groups.plan import Dim, Shapes, counted_dims, make_plan
from torchops._groups.segmented import Segmented
from torchops._groups.segments import Segments
from torchops._groups.sharded import Across, Sharded
from torchops._reduce.groups import Plan


class Selection(NamedTuple):
    """The arguments that say which positions count, as the user gave them."""

    mask: TensorLike | None
    dim: Dim
    lengths: TensorLike | None
    segments: Segments | TensorLike | None


class Operands(NamedTuple):
    """Checked tensors, on the devices where they were."""

    input: Tensor
    mask: Tensor | Across | None = None
    lengths: Tensor | None = None
    segments: Segments | None = None
    weights: Tensor | None = None
    indices: Tensor | None = None


def converted(op: str, acc_dtype: torch.dtype, given: Sequence[Any]) -> Operands:
    input, mask, lengths, ids, weights, indices = given
    if lengths is not None and (mask is not None or ids is not None):
        other = "segments" if mask is None else "mask"
        raise ValueError(f"{op}: got both {other} and lengths. Pass only one of them.")
    masks.refuse_dims(op, mask, input.ndim)
    return Operands(
        input,
        mask if mask is None or isinstance(mask, Across) else masks.given(op, mask),
        None if lengths is None else arguments.positions(op, "lengths", lengths),
        None if ids is None else segments.checked(op, ids),
        None if weights is None else factors(op, "weights", weights, acc_dtype, input.device),
        None if indices is None else arguments.positions(op, "indices", indices),
    )


def factors(
    op: str, name: str, value: TensorLike, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Floating factors on ``device``. Python's and NumPy's doubles take ``dtype``."""
    given = arguments.tensor(op, name, value, empty=torch.float32)
    if not given.is_floating_point() or given.dtype in dtypes.STORAGE_ONLY:
        raise TypeError(
            f"{op}: {name} must be floating, with 16 bits or more, not {given.dtype}. Convert "
            "with .float(), or pass 0 and 1 as mask."
        )
    if isinstance(value, Tensor):
        arguments.check_same_device(op, name, given, "input", device)
    elif given.dtype == torch.float64:  # they would widen every product, and MPS has none
        given = given.to(dtypes.real(dtype))
    return arguments.on_device(op, name, given, device)


def plan_groups(op: str, operands: Operands, dim: Dim, types: Dtypes) -> Plan:
    input, marks, lengths, given, weights, index = operands
    mask = marks.mask if isinstance(marks, Across) else marks
    if weights is not None:
        types = Dtypes(types.result, torch.promote_types(types.acc, weights.dtype))
    slots = None if given is None else given._slots
    call = kernels.describe(input, weights, mask, lengths, slots, index)
    if index is not None:
        if input.ndim == 0:
            raise ValueError(f"{op}: input is a scalar, so it has no rows to read at indices.")
        call = call._replace(shape=(*index.shape, *input.shape[1:]), strides=())
    shapes = Shapes(
        None if mask is None else mask.shape,
        None if lengths is None else lengths.shape,
        None if given is None else (given._lengths.shape, given.size),
        None if weights is None else weights.shape,
    )
    plan = make_plan(op, call, types, dim, shapes)
    plan.weights_dtype = None if weights is None else weights.dtype
    plan.across = mask is not marks
    return plan


def grouped(plan: Plan, operands: Sequence[Any]) -> Grouped:
    """The tensor steps."""
    input, mask, lengths, given, weights, index = operands
    if isinstance(mask, Across):
        local = grouped(plan, Operands(*operands)._replace(mask=mask.mask))
        return local._replace(groups=Sharded(local.groups, mask))
    groups = local_groups(plan, mask, lengths, given)
    if weights is not None and plan.weights is not None:
        if runtime.may_need_grad(weights):  # whose parts cancel, so they are added before rounding
            weights = tensors.to(weights, dtypes.real(plan.acc_dtype))
        weights = groups.at_members(weights.view(*plan.weights))
    if index is None and isinstance(groups, Segmented):
        return gathered.of_segments(groups, input, weights)
    if index is None:
        return Grouped(groups, input, weights)

    positions = mask, lengths, None if given is None else given._slots
    apart = not input.is_cpu and runtime.is_readable(index)
    if apart and all([t is None or t.is_cpu for t in positions]):  # on the host a check is free
        host = replace(plan, route="cpu", device=index.device, chosen={}, jobs={})
        gathered.lined_up_index(local_groups(host, mask, lengths, given), index, input)
    index = arguments.on_device(plan.op, "indices", index, plan.device)
    index = gathered.lined_up_index(groups, index, input)
    table = input if input.shape[0] else tensors.with_spare(input, (0,))
    return gathered.of_table(groups, table, index, weights)


def local_groups(
    plan: Plan, mask: Tensor | None, lengths: Tensor | None, given: Segments | None
) -> Local:
    if lengths is not None:
        return _by_lengths(plan, lengths)
    if mask is not None and plan.mask is not None:
        mask = masks.boolean(plan.op, mask, plan.device).view(*plan.mask)
    if given is None:
        return Padded(plan, mask)
    given = segments.on_device(plan.op, given, plan.device)
    if given._slots.shape[-1] == 0:  # one position in no segment makes this case ordinary
        given = segments.with_spare(given)
    groups = Segmented(plan, given, None)
    return groups if mask is None else groups.with_mask(groups.at_members(mask))


def _by_lengths(plan: Plan, lengths: Tensor) -> Padded:
    assert plan.mask is not None
    dims, shape = counted_dims(lengths.shape, len(plan.shape), plan.dims)[1], plan.mask
    flat = len(dims) == 1 and lengths.ndim < 2
    lengths = lengths if flat else lengths.reshape(lengths.shape[0], len(dims))
    per_row, mask = [1 if dim in dims else size for dim, size in enumerate(shape)], None
    for column, dim in enumerate(dims):
        ends = masks.check_lengths(
            plan.op, lengths, shape[dim], None if flat else column, shape=plan.shape, dims=plan.dims
        )
        ends = arguments.on_device(plan.op, "lengths", ends, plan.device).reshape(*per_row)
        if len(plan.dims) == 1:
            return Padded(plan, None, ends)
        mask = bounds.both(mask, tensors.steps(len(shape), dim, shape[dim], plan.device) < ends)
    return Padded(plan, mask)


@partial(steps.cached, convert=lambda given, op, dim, _, acc: converted(op, acc, given))
def _make_groups(given: Operands, op: str, dim: Dim, *types: torch.dtype) -> Callable[..., Grouped]:
    return partial(grouped, plan_groups(op, given, dim, Dtypes(*types)))


def make_groups(
    op: str, input: Tensor, selection: Selection, types: Dtypes, weights: Tensor | None = None
) -> Grouped:
    mask, dim, lengths, given = selection
    return _make_groups((input, mask, lengths, given, weights, None), op, dim, *types)


def along_one_dim(op: str, selection: Selection) -> Selection:
    """For an op that follows an order: dim 1 by default, or 0 for a vector, or the segments'."""
    dim = selection.dim
    return selection._replace(dim="along" if dim is None else arguments.integer(op, "dim", dim))


def make_elementwise_groups(
    op: str, input: Tensor, selection: Selection, types: Dtypes, discount: Tensor | None = None
) -> Grouped:
    """For an op with a result at each position. The input has the result's shape."""
    if isinstance(selection.segments, Segments):
        segments.refuse_spans(op, selection.segments)
    found = make_groups(op, input, selection, types, discount)
    return (
        found._replace(input=input.expand(found.groups.plan.shape)) if 0 in input.shape else found
    )
