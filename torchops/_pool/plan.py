"""The shape rules of every pool, and what its kernels need to know about memory."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from torchops._core import arguments, kernels, layout, runtime, shapes
from torchops._core.runtime import Route
from torchops._core.shapes import Dims, Shape
from torchops._groups.segments import SHORT_OFFSETS


class Rows(NamedTuple):
    """The input's memory as a table whose rows are kept or skipped whole."""

    width: int
    span: int  # rows in the table
    bags: int  # rows in the result
    channel: int  # the dim that runs along a row, or the first of several
    order: Dims  # the other dims: those of the result, then the pooled ones
    sizes: list[int]  # of those dims
    steps: list[int] | None  # their strides in rows, or None if they count rows in order


class Matrices(NamedTuple):
    """The input's memory as a batch of matrices ``(rows, length, channels)``."""

    shape: tuple[int, int, int]
    strides: tuple[int, int, int]


@dataclass
class Plan(kernels.Plan):
    """``mask``, ``weights`` and ``segments`` are shapes of the input's rank, or None."""

    wide: torch.dtype  # in which values are added up
    may_round: bool  # whether a plain sum or mean goes to the user in the input's dtype
    dims: Dims  # ascending
    mask: list[int] | None
    weights: list[int] | None
    segments: list[int] | None
    reduced: list[int]  # the result's shape, with the pooled dims kept

    # What follows is for eager kernels alone.

    @cached_property
    def numel(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def length(self) -> int:
        """Positions in each row."""
        return math.prod([self.shape[dim] for dim in self.dims])

    @cached_property
    def rows(self) -> Rows | None:
        if 0 in self.shape or 0 in self.reduced:
            return None
        return _masked_rows(self) if self.segments is None else _segment_rows(self, self.segments)

    @cached_property
    def matrices(self) -> Matrices | None:
        return None if self.segments is not None or 0 in self.shape else _matrices(self)


def _is_constant_along(plan: Plan, dims: Dims) -> bool:
    operands = [each for each in (plan.mask, plan.weights) if each is not None]
    return all([each[dim] == 1 for each in operands for dim in dims])


def _masked_rows(plan: Plan) -> Rows | None:
    shape, strides, dims = plan.shape, plan.strides, plan.dims
    real = [dim for dim, size in enumerate(shape) if size > 1]
    channel = min(real, key=strides.__getitem__, default=dims[0])
    width = shape[channel]
    if channel in dims or strides[channel] != 1 or not _is_constant_along(plan, (channel,)):
        return None
    if any([strides[dim] % width for dim in real if dim != channel]):
        return None
    others = [dim for dim in range(len(shape)) if dim != channel and dim not in dims]
    order = (*others, *dims)
    sizes, steps = [shape[d] for d in order], [strides[d] // width for d in order]
    in_order = steps == layout.contiguous_strides(sizes)
    bags, span = math.prod(sizes[: len(others)]), layout.span(sizes, steps)
    return Rows(width, span, bags, channel, order, sizes, None if in_order else steps)


def _segment_rows(plan: Plan, segments: Shape) -> Rows | None:
    shape, end = plan.shape, plan.dims[0] + 1
    inner = tuple(range(end, len(shape)))
    dense = zip(shape, plan.strides, layout.contiguous_strides(shape), strict=True)
    if not all([size == 1 or stride == wanted for size, stride, wanted in dense]):
        return None
    if list(shape[:end]) != segments[:end] or not _is_constant_along(plan, inner):
        return None
    width, span, bags = math.prod(shape[end:]), math.prod(shape[:end]), plan.reduced[:end]
    return Rows(width, span, math.prod(bags), end, tuple(range(end)), list(shape[:end]), None)


def _matrices(plan: Plan) -> Matrices | None:
    shape, strides, dims = plan.shape, plan.strides, plan.dims
    rank, first, last = len(shape), dims[0], dims[-1]
    if first == 0 or last - first + 1 != len(dims) or (first == 1) == (last == rank - 1):
        return None
    channels = tuple([dim for dim in range(1, rank) if dim not in dims])
    if not _is_constant_along(plan, channels):
        return None
    if not all([shapes.are_flat(shape, strides, each) for each in (dims, channels)]):
        return None
    length, width = plan.length, math.prod([shape[dim] for dim in channels])
    down, across = (
        min([strides[dim] for dim in each if shape[dim] > 1], default=1)
        for each in (dims, channels)
    )
    if not ((across == 1 and down >= width) or (down == 1 and across >= length)):
        return None
    return Matrices((shape[0], length, width), (strides[0], down, across))


class Segmenting(NamedTuple):
    """What a plan needs of ``Segments``."""

    batch: Shape
    count: int  # type: ignore[assignment]


def of(
    op: str,
    input: Tensor,
    dim: int | Dims | None,
    wide: torch.dtype,
    *,
    may_round: bool = False,
    mask: Tensor | None = None,
    lengths: Tensor | None = None,
    weights: Tensor | None = None,
    segments: Segmenting | None = None,
    slots: Tensor | None = None,
) -> Plan:
    """The plan for arguments as the user gave them, or as they are once aligned."""
    route = runtime.route(input, mask, lengths, weights, slots)
    return _plan(
        (route,),
        op,
        input.device,
        input.dtype,
        wide,
        may_round,
        input.shape,
        () if route == "traced" else input.stride(),
        dim,
        None if mask is None else mask.shape,
        None if lengths is None else lengths.shape,
        None if weights is None else weights.shape,
        segments,
    )


@kernels.planner
def _plan(
    call: tuple[Route],
    op: str,
    device: torch.device,
    dtype: torch.dtype,
    wide: torch.dtype,
    may_round: bool,
    shape: Shape,
    strides: Shape,
    dim: int | Dims | None,
    mask: Shape | None,
    lengths: Shape | None,
    weights: Shape | None,
    segments: Segmenting | None,
) -> Plan:
    (route,), dims = call, pooled_dims(op, shape, dim, mask)
    slots, sizes = None, [1] * len(dims)
    if segments is not None:
        slots = [
            *segments.batch,
            *shapes.along(len(shape), dims[0], shape[dims[0]])[len(segments.batch) :],
        ]
        sizes = [segments.count]
    kept = None if mask is None else align(op, "mask", mask, shape, dims)
    if lengths is not None:
        kept = _lengths_mask(op, lengths, shape, dims)
    scale = None if weights is None else align(op, "weights", weights, shape, dims)
    reduced = shapes.resized(shape, dims, sizes)
    if segments is not None and route != "traced" and 0 not in reduced:
        shapes.check_affordable(op, reduced, dtype.itemsize, "the largest id, or the count")
    return Plan(
        route,
        device,
        dtype,
        False,
        shape,
        strides,
        wide,
        may_round,
        dims,
        kept,
        scale,
        slots,
        reduced,
    )


def pooled_dims(op: str, shape: Shape, dim: int | Dims | None, mask: Shape | None) -> Dims:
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


def check_has_positions(op: str, plan: Plan) -> None:
    """Refuse to pool over nothing, unless the result is empty too."""
    zeros = [dim for dim, size in enumerate(plan.shape) if size == 0]
    if zeros and all([dim in plan.dims for dim in zeros]):
        raise ValueError(
            f"{op}: dim {zeros[0]} of input {tuple(plan.shape)} is pooled but has size 0. "
            "Check dim, or give it one position of padding: pass size=1 to pad_packed or "
            "stack_padded."
        )


def segment_dim(op: str, shape: Shape, given: int | Dims | None, batch: Shape, size: int) -> int:
    """The dim of an input of shape ``shape`` that segments of these sizes divide."""
    dims = (len(batch),) if given is None else arguments.dims(op, given, shape)
    dim = dims[0]
    if len(dims) > 1:
        raise ValueError(f"{op}: segments divide one dim, but dim is {given}. Flatten them first.")
    fits = len(batch) <= dim < len(shape) and all(
        [a == 1 or b == 1 or a == b for a, b in zip(batch, shape[: len(batch)], strict=True)]
    )
    if not fits or not runtime.holds(shape[dim] == size):
        short = fits and size < shape[dim]
        raise ValueError(
            f"{op}: segments of batch shape {tuple(batch)} and size {size} do not fit dim {dim} of "
            f"input {tuple(shape)}. Their batch dims are the input's leading dims, and dim must "
            f"come after those and have that size. {SHORT_OFFSETS * short}Pass dim, or make the "
            "segments with size to leave the rest out."
        )
    return dim


def batch_dim(rank: int, pooled: Dims) -> int | None:
    """The first dim that is not pooled."""
    for dim in range(rank):
        if dim not in pooled:
            return dim
    return None


def _lengths_mask(op: str, lengths: Shape, shape: Shape, dims: Dims) -> list[int]:
    """The shape of the mask that ``lengths`` stand for."""
    batch = batch_dim(len(shape), dims)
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
    batch = batch_dim(input_rank, pooled)
    if rank > pooled[-1] or rank == 0 or batch is None:
        return tuple(range(rank))
    return tuple(sorted((batch, *pooled)))


def _aligned(mask: Shape, input: Shape, pooled: Dims) -> list[int] | None:
    rank = len(input)
    dims = mask_dims(len(mask), rank, pooled)
    if len(dims) != len(mask) or len(mask) > rank or (dims and dims[-1] < pooled[-1]):
        return None
    shape = [1] * rank
    for dim, size in zip(dims, mask, strict=True):
        if size != 1 and size != input[dim]:
            return None
        shape[dim] = size
    return shape


def align(op: str, name: str, mask: Shape, input: Shape, pooled: Dims) -> list[int]:
    """The shape, of the input's rank, in which a mask or weights broadcast against it."""
    shape = _aligned(mask, input, pooled)
    if shape is not None:
        return shape
    rank = len(input)
    batch = batch_dim(rank, pooled)
    rows = 1 if batch is None else input[batch]
    if rows == 0 and tuple(mask) == (0,):  # the empty list has no other dims to show
        return shapes.along(rank, batch or 0, 0)

    usual = tuple(input[d] for d in range(rank) if d == batch or d in pooled)
    fixes = [f"Give it the shape {usual}" + (f" or {tuple(input)}" if len(usual) < rank else "")]
    if batch == 0 and _aligned((1, *mask), input, pooled) is not None:
        fixes.append(f"pass {name}[None] to use it for all rows")
    width = max(len(mask) - 1, 1)
    if 1 < len(mask) <= pooled[0] and tuple(mask) == tuple(input[: len(mask)]):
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
