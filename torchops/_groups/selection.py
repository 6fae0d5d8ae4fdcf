"""Turning a mask, lengths, segments, weights and indices, as users give them, into ``Groups``.

There are three steps. ``convert`` makes tensors of lists and arrays. ``plan_groups`` checks every
shape, and its plan is cached. ``make_groups`` checks values and lines the tensors up, on each call.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchops._core import arguments, bounds, checks, dtypes, kernels, masks, runtime, tensors
from torchops._core.arguments import Integer, TensorLike
from torchops._core.dtensors import has_dtensor
from torchops._core.dtype_rules import Dtypes
from torchops._groups import indexed, segments
from torchops._groups.local import Grouped, Local
from torchops._groups.padded import Padded
from torchops._groups.plan import Dim, OperandShapes, make_plan
from torchops._groups.segmented import Segmented
from torchops._groups.segments import Segments
from torchops._reduce.groups import GroupsPlan


class Operands(NamedTuple):
    """The tensor arguments of an op over groups, each still on the device where the user had it."""

    input: Tensor
    mask: Tensor | None = None
    lengths: Tensor | None = None
    segments: Segments | None = None
    weights: Tensor | None = None
    indices: Tensor | None = None


def convert(op: str, acc_dtype: torch.dtype, raw_operands: Sequence[Any]) -> Operands:
    """Make checked tensors of the six arguments that ``Operands`` names."""
    input, mask, lengths, ids, weights, indices = raw_operands
    if lengths is not None and (mask is not None or ids is not None):
        other = "segments" if mask is None else "mask"
        raise ValueError(f"{op}: got both {other} and lengths. Pass only one of them.")
    masks.refuse_dims(op, mask, input.ndim)
    return Operands(
        input,
        None if mask is None else masks.as_tensor(op, mask),
        None if lengths is None else arguments.positions(op, "lengths", lengths),
        None if ids is None else segments.from_argument(op, ids),
        None if weights is None else factors(op, "weights", weights, acc_dtype, input.device),
        None if indices is None else arguments.positions(op, "indices", indices),
    )


def factors(
    op: str, name: str, value: TensorLike, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Return floating factors on ``device``. Python's and NumPy's doubles take ``dtype``."""
    tensor = arguments.tensor(op, name, value, empty=torch.float32)
    if not tensor.is_floating_point() or tensor.dtype in dtypes.STORAGE_ONLY:
        raise TypeError(
            f"{op}: {name} must be floating, with 16 bits or more, not {tensor.dtype}. Convert "
            "with .float(), or pass 0 and 1 as mask."
        )
    if isinstance(value, Tensor):
        checks.check_same_device(op, name, tensor, "input", device)
    elif tensor.dtype == torch.float64:  # Doubles would widen every product, and MPS has none.
        tensor = tensor.to(dtypes.real(dtype))
    return arguments.to_device(op, name, tensor, device)


def plan_groups(
    op: str,
    operands: Operands,
    dim: Dim,
    types: Dtypes,
    *,
    batch_dims: Integer = 0,
    weights_name: str = "weights",
) -> GroupsPlan:
    """Check that the operands' shapes fit each other. A DTensor's whole shape counts."""
    input, mask, lengths, ids, weights, index = operands
    if weights is not None:
        types = Dtypes(types.result, torch.promote_types(types.acc, weights.dtype))
    slots = None if ids is None else ids._slots
    call = kernels.describe(input, weights, mask, lengths, slots, index)
    table_batch_dims = indexed.checked_batch_dims(op, batch_dims, input, index)
    if index is not None:
        shape = indexed.gathered_shape(op, input.shape, index.shape, table_batch_dims)
        call = call._replace(shape=shape, strides=())
    operand_shapes = OperandShapes(
        mask=None if mask is None else mask.shape,
        lengths=None if lengths is None else lengths.shape,
        segments=None if ids is None else (ids._lengths.shape, ids.size),
        weights=None if weights is None else weights.shape,
        weights_name=weights_name,
    )
    plan = make_plan(op, call, types, dim, operand_shapes)
    plan.weights_dtype = None if weights is None else weights.dtype
    plan.table_batch_dims = table_batch_dims
    plan.has_dtensors = plan.route == "traced" and has_dtensor(*operands)
    return plan


def make_groups(plan: GroupsPlan, operands: Sequence[Any]) -> Grouped:
    """Check the operands' values, and return the groups with the input and weights lined up."""
    input, mask, lengths, ids, weights, index = operands
    groups = groups_of_positions(plan, mask, lengths, ids)
    if weights is not None and plan.weights_shape is not None:
        # The parts of the weights' gradient cancel, so they are added before they are rounded.
        if runtime.may_need_grad(weights):
            weights = tensors.to(weights, dtypes.real(plan.acc_dtype))
        weights = groups.at_members(weights.view(*plan.weights_shape))
    if index is None and isinstance(groups, Segmented):
        return indexed.of_segments(groups, input, weights)
    if index is None:
        return Grouped(groups, input, weights)

    # Indices on the host can be checked there for free, with a message that names the bad one.
    if not input.is_cpu and runtime.is_readable(index):
        positions = mask, lengths, None if ids is None else ids._slots
        if all([tensor is None or tensor.is_cpu for tensor in positions]):
            host = replace(plan, route="cpu", device=index.device, chosen={}, jobs={})
            indexed.checked_index(groups_of_positions(host, mask, lengths, ids), index, input)
    index = arguments.to_device(plan.op, "indices", index, plan.device)
    return indexed.of_indices(groups, input, index, weights)


def groups_of_positions(
    plan: GroupsPlan, mask: Tensor | None, lengths: Tensor | None, ids: Segments | None
) -> Local:
    """Return the padded or segmented groups that a mask, lengths and segments describe."""
    if lengths is not None:
        return _padded_by_lengths(plan, lengths)
    if mask is not None and plan.mask_shape is not None:
        mask = masks.to_bool(plan.op, mask, plan.device).view(*plan.mask_shape)
    if ids is None:
        return Padded(plan, mask)
    ids = segments.on_device(plan.op, ids, plan.device)
    if ids._slots.shape[-1] == 0:  # One position that is in no segment makes this case ordinary.
        ids = segments.pad_one(ids)
    groups = Segmented(plan, ids, None)
    return groups if mask is None else groups.with_mask(groups.at_members(mask))


def checked_lengths(plan: GroupsPlan, lengths: Tensor) -> list[Tensor]:
    """Return the lengths along each of ``plan.lengths_dims``, with the input's rank."""
    dims, rank = plan.lengths_dims, len(plan.shape)
    is_vector = len(dims) == 1 and lengths.ndim < 2
    lengths = lengths if is_vector else lengths.reshape(lengths.shape[0], len(dims))
    rows = lengths.shape[0] if lengths.ndim else 1
    lined_up = [rows if dim == plan.lengths_batch_dim else 1 for dim in range(rank)]
    columns = []
    for number, dim in enumerate(dims):
        column = None if is_vector else number
        ends = masks.check_lengths(
            plan.op, lengths, plan.shape[dim], column, shape=plan.shape, dims=plan.dims
        )
        ends = arguments.to_device(plan.op, "lengths", ends, plan.device)
        columns.append(ends.reshape(*lined_up))
    return columns


def _padded_by_lengths(plan: GroupsPlan, lengths: Tensor) -> Padded:
    columns, rank, mask = checked_lengths(plan, lengths), len(plan.shape), None
    if len(plan.dims) == 1:
        return Padded(plan, None, columns[0])
    for dim, ends in zip(plan.lengths_dims, columns, strict=True):
        mask = bounds.intersect_masks(
            mask, tensors.arange_along(rank, dim, plan.shape[dim], plan.device) < ends
        )
    return Padded(plan, mask)
