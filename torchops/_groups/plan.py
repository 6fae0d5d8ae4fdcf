"""The plan of an op over groups: which dims it groups, and the shapes of its operands and result.

A group is a set of positions that are reduced together, such as one row of a padded batch or one
segment. Planning reads shapes and dtypes but no values, so an eager call can cache its plan. The
rules that line a mask up with the input are in ``alignment.py``.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from torch import Tensor

from torchops._core import arguments, plan_cache, shapes, symbolic
from torchops._core.arguments import Integers
from torchops._core.dtype_rules import Dtypes
from torchops._core.dtypes import accumulator
from torchops._core.kernels import CallInfo, describe
from torchops._core.shapes import Dims, Shape
from torchops._groups import alignment
from torchops._reduce.groups import GroupsPlan

# The ops that follow an order, such as a running sum, pass "along" if the user names no dim. It
# means dim 1, or dim 0 of a vector, or the default dim of the segments.
Dim: TypeAlias = Integers | Literal["along"] | None
# This advice is for segments that end before the input does.
SHORT_OFFSETS = "If offsets lack the last segment's end, as EmbeddingBag's do, append the total. "


class OperandShapes(NamedTuple):
    """These are the shapes of the arguments that say which positions count, and how much."""

    mask: Shape | None = None
    lengths: Shape | None = None
    segments: tuple[Shape, int] | None = None  # The shape of their lengths, and their size.
    weights: Shape | None = None
    weights_name: str = "weights"  # What the op calls its weights, for messages.


def make_plan(
    op: str, call: CallInfo, dtypes: Dtypes, dim: Dim, operands: OperandShapes
) -> GroupsPlan:
    """Check that the operands' shapes fit the input that ``call`` describes, and plan the op."""
    dim_is_default = dim is None or isinstance(dim, str)
    shape = call.shape
    if operands.segments is None:
        if isinstance(dim, str):
            dim = 1 if len(shape) > 1 else 0
        dims = _pooled_dims(op, shape, dim, operands.mask)
        reduced = shapes.resized(shape, dims, [1] * len(dims))
    else:
        dim = None if isinstance(dim, str) else dim
        shape, dims, reduced = _segmented_shapes(op, call, dim, *operands.segments)

    mask = weights = None
    if operands.mask is not None:
        mask = tuple(alignment.align(op, "mask", operands.mask, shape, dims))
    batch_dim, lengths_dims = alignment.lengths_dims(operands.lengths, len(shape), dims)
    if operands.lengths is not None:
        mask = tuple(alignment.align_lengths(op, operands.lengths, shape, batch_dim, lengths_dims))
    if operands.weights is not None:
        weights = alignment.align(op, operands.weights_name, operands.weights, shape, dims)
    if dim_is_default:
        if operands.mask is not None:
            alignment.check_not_channels_first(op, "mask", mask, shape, dims)
        alignment.check_not_channels_first(op, operands.weights_name, weights, shape, dims)

    return GroupsPlan(
        *call._replace(shape=shape),
        op=op,
        result_dtype=dtypes.result,
        acc_dtype=dtypes.acc,
        dims=dims,
        reduced_shape=reduced,
        mask_shape=mask,
        weights_shape=weights,
        lengths_batch_dim=batch_dim,
        lengths_dims=lengths_dims,
        segmented=operands.segments is not None,
    )


def _segmented_shapes(
    op: str, call: CallInfo, dim: Integers | None, lengths: Shape, size: int
) -> tuple[Shape, Dims, list[int]]:
    """Return the input's shape broadcast with the segments, the grouped dim, and a pool's shape."""
    *batch_shape, segment_count = lengths
    dims = (segment_dim(op, call.shape, dim, batch_shape, size),)
    shape = list(call.shape)
    for batch_dim, batch_size in enumerate(batch_shape):
        if shape[batch_dim] == 1:
            shape[batch_dim] = batch_size
    reduced = shapes.resized(shape, dims, (segment_count,))
    if call.route != "traced" and 0 not in reduced:
        shapes.check_affordable(op, reduced, call.dtype.itemsize, "the largest id or the count")
    return tuple(shape), dims, reduced


def plan_aligned(
    input: Tensor,
    dims: Sequence[int],
    *,
    weights: Tensor | None,
    mask: Tensor | None,
    segments: Any,
    index: Tensor | None = None,
) -> GroupsPlan:
    """Plan a reduction whose operands are already checked and aligned, as in a custom operator.

    With ``index``, the input is a table, and what is reduced is ``input[index]``. ``segments`` is a
    ``Segments`` or None.
    """
    plan, _ = plan_cache.lookup(_plan_aligned, None, (input, weights, mask, segments, index), dims)
    return plan


def _plan_aligned(operands: Sequence[Any], *dims: int) -> GroupsPlan:
    """Make the plan that ``plan_aligned`` caches."""
    input, weights, mask, segments, index = operands
    call = describe(input, weights, mask, index)
    if index is not None:
        call = call._replace(shape=(*index.shape, *input.shape[1:]), strides=())
    operand_shapes = OperandShapes(
        mask=None if mask is None else mask.shape,
        segments=None if segments is None else (segments._lengths.shape, segments.size),
        weights=None if weights is None else weights.shape,
    )
    plan = make_plan("", call, Dtypes(input.dtype, accumulator(input.dtype)), dims, operand_shapes)
    plan.skips_gather = True
    return plan


def _pooled_dims(op: str, shape: Shape, dim: Integers | None, mask: Shape | None) -> Dims:
    """Return the dims to pool, ascending. By default they are all but the first and the last."""
    if dim is not None:
        return tuple(sorted(arguments.dims(op, dim, shape)))
    if len(shape) >= 3:
        return tuple(range(1, len(shape) - 1))
    fix = f"Name the dim to pool, such as dim={max(len(shape) - 1, 0)}"
    if len(shape) == 2:
        fix += " for each row, or dim=(0, 1) for all positions together"
    if mask is not None and len(mask) == 1 and len(shape) > 0 and mask[0] == shape[0]:
        fix += ". If the second argument holds ids, as PyG's does, pass it as segments=batch"
    raise ValueError(
        f"{op}: dim=None pools the dims between the first and the last, but input {tuple(shape)} "
        f"has none. {fix}."
    )


def check_has_positions(plan: GroupsPlan) -> None:
    """Refuse to pool over nothing, unless the result is empty too."""
    empty_dims = [dim for dim, size in enumerate(plan.shape) if size == 0]
    if empty_dims and all([dim in plan.dims for dim in empty_dims]):
        raise ValueError(
            f"{plan.op}: dim {empty_dims[0]} of input {tuple(plan.shape)} is pooled but has size "
            "0. Check dim, or give it one position of padding: pass size=1 to pad_packed or "
            "stack_padded."
        )


def segment_dim(
    op: str,
    shape: Shape,
    dim: Integers | None,
    batch_shape: Shape,
    size: int,
    size_name: str = "size",
) -> int:
    """Return the dim of the input that segments divide, and check that they fit it.

    Args:
        op: The op's name, for messages.
        shape: The input's shape.
        dim: The dim as the user gave it. None means the first dim after the segments' batch dims.
        batch_shape: The segments' batch dims, which broadcast with the input's leading dims.
        size: The size that the dim must have.
        size_name: ``"size"`` if the input has a value for each position, and ``"count"`` if it has
            one for each segment.
    """
    batch_dims = len(batch_shape)
    dims = (batch_dims,) if dim is None else arguments.dims(op, dim, shape)
    if len(dims) > 1:
        raise ValueError(f"{op}: segments divide one dim, but dim is {dim}. Flatten them first.")
    (divided_dim,) = dims
    batch_fits = batch_dims <= divided_dim < len(shape) and _broadcasts(batch_shape, shape)
    if batch_fits and symbolic.holds_or_is_checked(shape[divided_dim] == size):
        return divided_dim

    fix = "Pass dim, or one value for each segment."
    if size_name == "size":
        fix = "Pass dim, or make the segments with size to leave the rest out."
        if batch_fits and size < shape[divided_dim]:
            fix = SHORT_OFFSETS + fix
    raise ValueError(
        f"{op}: segments of batch shape {tuple(batch_shape)} and {size_name} {size} do not fit dim "
        f"{divided_dim} of input {tuple(shape)}. Their batch dims are the input's leading dims, "
        f"and dim must come after those and have that size. {fix}"
    )


def _broadcasts(batch_shape: Shape, shape: Shape) -> bool:
    """Return whether ``batch_shape`` broadcasts with the leading dims of ``shape``."""
    pairs = zip(batch_shape, shape[: len(batch_shape)], strict=True)
    return all([left == 1 or right == 1 or left == right for left, right in pairs])
