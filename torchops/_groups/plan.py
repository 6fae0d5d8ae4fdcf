"""The shape rules of every op over groups: integers in, integers out."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from torch import Tensor

from torchops._core import arguments, runtime, shapes, steps
from torchops._core.arguments import Integers
from torchops._core.dtype_rules import Dtypes
from torchops._core.dtypes import accumulator
from torchops._core.kernels import Described, describe
from torchops._core.shapes import Dims, Shape
from torchops._reduce.groups import Plan

# As a dim, "along" is the default of the ops that follow an order.
Dim: TypeAlias = Integers | Literal["along"] | None
# Advice for segments that end before the input does.
SHORT_OFFSETS = "If offsets lack the last segment's end, as EmbeddingBag's do, append the total. "


class Shapes(NamedTuple):
    """Of the arguments that say which positions count, and how much."""

    mask: Shape | None = None
    lengths: Shape | None = None
    segments: tuple[Shape, int] | None = None  # that of their lengths, and their size
    weights: Shape | None = None
    weights_name: str = "weights"  # What the op calls its weights, for messages.


def make_plan(op: str, call: Described, dtypes: Dtypes, dim: Dim, given: Shapes) -> Plan:
    mask, lengths, segments, weights = given.mask, given.lengths, given.segments, given.weights
    shape = call.shape
    named = dim is not None and not isinstance(dim, str)
    if isinstance(dim, str):
        dim = None if segments is not None else 1 if len(shape) > 1 else 0
    if segments is None:
        dims = pooled_dims(op, shape, dim, mask)
        reduced = shapes.resized(shape, dims, [1] * len(dims))
    else:
        (*batch, count), size = segments
        dims = (segment_dim(op, shape, dim, batch, size),)
        leading = [n if shape[d] == 1 else shape[d] for d, n in enumerate(batch)]
        shape = (*leading, *shape[len(batch) :])
        reduced = shapes.resized(shape, dims, (count,))
        if call.route != "traced" and 0 not in reduced:
            shapes.check_affordable(op, reduced, call.dtype.itemsize, "the largest id or the count")
    kept = None if mask is None else tuple(align(op, "mask", mask, shape, dims))
    lengths_batch_dim, lengths_dims = _lengths_dims(lengths, len(shape), dims)
    if lengths is not None:
        kept = tuple(_lengths_mask(op, lengths, shape, lengths_batch_dim, lengths_dims))
    name = given.weights_name
    scale = None if weights is None else align(op, name, weights, shape, dims)
    if not named:
        _check_default(op, "mask", None if mask is None else kept, shape, dims)
        _check_default(op, name, scale, shape, dims)
    return Plan(
        *call._replace(shape=shape),
        op=op,
        result_dtype=dtypes.result,
        acc_dtype=dtypes.acc,
        dims=dims,
        reduced=reduced,
        mask=kept,
        weights=scale,
        lengths_batch_dim=lengths_batch_dim,
        lengths_dims=lengths_dims,
        segmented=segments is not None,
    )


def plan_lined_up(
    input: Tensor,
    dims: Sequence[int],
    *,
    weights: Tensor | None,
    mask: Tensor | None,
    segments: Any,
    index: Tensor | None = None,
) -> Plan:
    """Plan a reduction whose operands were checked and lined up before, as an operator's are.

    With ``index``, the input is a table, and what is reduced is ``input[index]``.
    """
    return steps.lookup(_plan_lined_up, None, (input, weights, mask, segments, index), dims)[0]


def _plan_lined_up(operands: Sequence[Any], *dims: int) -> Plan:
    input, weights, mask, segments, index = operands
    call = describe(input, weights, mask, index)
    if index is not None:
        call = call._replace(shape=(*index.shape, *input.shape[1:]), strides=())
    operand_shapes = Shapes(
        mask=None if mask is None else mask.shape,
        segments=None if segments is None else (segments._lengths.shape, segments.size),
        weights=None if weights is None else weights.shape,
    )
    plan = make_plan("", call, Dtypes(input.dtype, accumulator(input.dtype)), dims, operand_shapes)
    plan.lazy = True
    return plan


def pooled_dims(op: str, shape: Shape, dim: Integers | None, mask: Shape | None) -> Dims:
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


def _check_default(op: str, name: str, given: Shape | None, shape: Shape, dims: Dims) -> None:
    """Refuse to group by default what looks like the channels of a channels-first batch."""
    if given is None or dims[-1] == len(shape) - 1 or given[-1] == 1:
        return
    if any([given[dim] == 1 and shape[dim] != 1 for dim in dims]):
        raise ValueError(
            f"{op}: with dim left out, dims {dims} of input {tuple(shape)} are grouped, but {name} "
            f"{tuple(given)} broadcasts there and varies along the last dim. Pass dim, such as "
            "dim=-1 for channels first."
        )


def check_has_positions(plan: Plan) -> None:
    """Refuse to pool over nothing, unless the result is empty too."""
    zeros = [dim for dim, size in enumerate(plan.shape) if size == 0]
    if zeros and all([dim in plan.dims for dim in zeros]):
        raise ValueError(
            f"{plan.op}: dim {zeros[0]} of input {tuple(plan.shape)} is pooled but has size 0. "
            "Check dim, or give it one position of padding: pass size=1 to pad_packed or "
            "stack_padded."
        )


def segment_dim(
    op: str, shape: Shape, given: Integers | None, batch: Shape, size: int, of: str = "size"
) -> int:
    """The dim of an input of shape ``shape`` that segments of these sizes divide."""
    dims = (len(batch),) if given is None else arguments.dims(op, given, shape)
    dim = dims[0]
    if len(dims) > 1:
        raise ValueError(f"{op}: segments divide one dim, but dim is {given}. Flatten them first.")
    fits = len(batch) <= dim < len(shape) and all(
        [a == 1 or b == 1 or a == b for a, b in zip(batch, shape[: len(batch)], strict=True)]
    )
    if not fits or not runtime.holds(shape[dim] == size):
        fix = "Pass dim, or one value for each segment."
        if of == "size":
            fix = "Pass dim, or make the segments with size to leave the rest out."
            fix = SHORT_OFFSETS + fix if fits and size < shape[dim] else fix
        raise ValueError(
            f"{op}: segments of batch shape {tuple(batch)} and {of} {size} do not fit dim {dim} of "
            f"input {tuple(shape)}. Their batch dims are the input's leading dims, and dim must "
            f"come after those and have that size. {fix}"
        )
    return dim


def _lengths_dims(lengths: Shape | None, rank: int, dims: Dims) -> tuple[int | None, Dims]:
    """Return the dim that has an entry of ``lengths`` for each row, and the dims that they count.

    Where dim 0 is grouped too, lengths with one column fewer count along the other grouped dims.
    """
    if lengths is None:
        return None, ()
    columns = lengths[-1] if len(lengths) > 1 else 1
    if dims[0] == 0 and columns == len(dims) - 1 > 0:
        return 0, dims[1:]
    return shapes.batch_dim(rank, dims), dims


def _lengths_mask(
    op: str, lengths: Shape, shape: Shape, batch: int | None, dims: Dims
) -> list[int]:
    """Return the shape of the mask that ``lengths`` stand for."""
    rows = 1 if batch is None else shape[batch]
    flat = len(dims) == 1 and len(lengths) < 2
    hint = " For runs that lie end to end, pass segments=Segments.from_lengths(lengths)."
    arguments.check_per_row(op, "lengths", lengths, rows, None if flat else len(dims), hint * flat)
    mask = [size if dim in dims else 1 for dim, size in enumerate(shape)]
    if batch is not None and len(lengths) > 0:
        mask[batch] = lengths[0]
    return mask


def mask_dims(rank: int, input_rank: int, pooled: Dims) -> Dims:
    """The dims of the input that a mask of rank ``rank`` stands for. Sizes play no part."""
    batch = shapes.batch_dim(input_rank, pooled)
    if rank > pooled[-1] or rank == 0 or batch is None:
        return tuple(range(rank))
    return pooled if pooled[0] == 0 and rank == len(pooled) else tuple(sorted((batch, *pooled)))


def _aligned(mask: Shape, input: Shape, pooled: Dims) -> list[int] | None:
    rank = len(input)
    dims = mask_dims(len(mask), rank, pooled)
    if len(dims) != len(mask) or len(mask) > rank or (dims and dims[-1] < pooled[-1]):
        return None
    shape = [1] * rank
    for number, dim in enumerate(dims):
        shape[dim] = size = mask[number]
        if size != 1 and size != input[dim]:
            return None
    return shape


def align(op: str, name: str, mask: Shape, input: Shape, pooled: Dims) -> list[int]:
    """The shape, of the input's rank, in which a mask or weights broadcast against it."""
    shape = _aligned(mask, input, pooled)
    if shape is not None:
        return shape
    rank = len(input)
    batch = shapes.batch_dim(rank, pooled)
    rows = 1 if batch is None else input[batch]
    if rows == 0 and tuple(mask) == (0,):  # the empty list has no other dims to show
        return shapes.along(rank, batch or 0, 0)

    whole = pooled[0] == 0 and len(pooled) > 1
    usual = tuple(input[d] for d in range(rank) if (d == batch and not whole) or d in pooled)
    fixes = [f"Give it the shape {usual}" + (f" or {tuple(input)}" if len(usual) < rank else "")]
    for count in range(rank - len(mask), 0, -1):
        if batch == 0 and _aligned((*[1] * count, *mask), input, pooled) is not None:
            fixes.append(f"pass {name}[{', '.join(['None'] * count)}] to use it for all rows")
            break
    if batch == 0 and rank > 1 and tuple(mask) == (rows,) and name != "mask":
        fixes.append(f"pass {name}[:{', None' * (rank - 1)}] if it has one value for each row")
    width = max(len(mask) - 1, 1)
    leads = 1 < len(mask) <= pooled[0] and tuple(mask) == tuple(input[: len(mask)])
    if leads and all([input[dim] == 1 for dim in pooled]):  # each group would be one position
        fixes = [f"Pass dim={len(mask) - 1} to work along the dim that it marks"]
    elif leads:
        fixes.append(f"pass {name}[...{', None' * (rank - len(mask))}] to use it for whole rows")
    else:
        for start in range(rank - width, -1, -1):
            dims = tuple(range(start, start + width))
            if len(mask) > 1 and _aligned(mask, input, dims) is not None:
                fixes.append(f"pass dim={dims if width > 1 else start}")
                break
    if name == "mask" and tuple(mask) in ((rows,), (rows, len(pooled))):
        fixes.append("pass it as lengths= if it holds lengths, or as segments= if it holds ids")
    raise ValueError(
        f"{op}: {name} {tuple(mask)} does not fit input {tuple(input)} pooled over dims {pooled}. "
        f"{', or '.join(fixes)}."
    )
