"""One reduction of one tensor, described without its data: all that the table chooses by."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from torchops._core import kernels, layout, shapes
from torchops._core.shapes import Dims, Shape

How: TypeAlias = Literal["sum", "mean", "prod", "amax", "amin", "argmax", "argmin"]


class Terms(NamedTuple):
    """Functions of the deviations from a center, each of which is added up over a group."""

    # Each is called as f(deviations), or as f(deviations, out=deviations) to work in place.
    functions: tuple[Callable[..., Tensor], ...]
    # (deviations, a gradient for each sum, out) -> out. It may overwrite the deviations.
    gradient: Callable[..., Tensor]


def unchanged(deviations: Tensor, out: Tensor | None = None) -> Tensor:
    return deviations


def squared(deviations: Tensor, out: Tensor | None = None) -> Tensor:
    return torch.mul(deviations, deviations, out=out)


DEVIATIONS = Terms((unchanged,), lambda d, grad, out: out.copy_(grad))
SQUARES = Terms((squared,), lambda d, grad, out: torch.mul(d, 2 * grad, out=out))
MOMENTS = Terms(
    (unchanged, squared),
    lambda d, first, second, out: torch.addcmul(first, d, second, value=2, out=out),
)


class Rows(NamedTuple):
    """The input's memory as a table whose rows are kept or skipped whole."""

    channels: Dims  # the dims that run along a row, outermost first
    width: int
    order: Dims  # the other dims, ending with the reduced ones
    sizes: list[int]  # of those dims
    steps: list[int] | None  # their strides in rows, or None if they count rows in order
    span: int  # rows in the table


class Matrices(NamedTuple):
    """The input's memory as a batch of matrices ``(rows, length, channels)``."""

    shape: tuple[int, int, int]
    strides: tuple[int, int, int]


@dataclass(kw_only=True)
class Job(kernels.Plan):
    """``mask``, ``weights`` and ``segments`` are shapes of the input's rank, or None."""

    how: How
    terms: Terms | None  # for a sum around a center
    acc_dtype: torch.dtype  # in which values are added up
    rounded: bool  # whether a kernel may round its result itself
    dims: Dims  # ascending
    mask: Shape | None
    weights: Shape | None
    segments: Shape | None
    reduced: list[int]  # the result's shape, with the reduced dims kept
    # If not 0, the input is a table. `shape` is that of its rows at an index with this many dims.
    index_dims: int

    def __post_init__(self) -> None:
        self.kind = self.how
        # Whether its groups are lists of positions, which no view of the input shows.
        self.is_listed = self.segments is not None or self.index_dims > 0
        if self.route != "traced":  # what follows is for eager kernels alone
            self.numel = math.prod(self.shape)
            self.length = math.prod(map(self.shape.__getitem__, self.dims))
            if not self.numel or 0 in self.reduced:
                self.kind = "nothing"

    @property
    def operator_dtype(self) -> torch.dtype:
        """The dtype of the result when a custom operator runs this job."""
        if self.how in ("argmax", "argmin"):
            return torch.int64
        return self.acc_dtype if self.how in ("sum", "mean") and not self.rounded else self.dtype

    @cached_property
    def rows(self) -> Rows:
        shape, strides, channels = self.shape, self.strides, _channels(self)
        width = math.prod([shape[dim] for dim in channels])
        others = [dim for dim in range(len(shape)) if dim not in channels + self.dims]
        if self.segments is not None:  # their batch dims go last, so that their listing repeats
            others.sort(key=[size != 1 for size in self.segments].__getitem__)
        order = (*others, *self.dims)
        sizes, steps = [shape[dim] for dim in order], [strides[dim] // width for dim in order]
        dense = zip(sizes, steps, layout.contiguous_strides(sizes), strict=True)
        in_order = all([size == 1 or step == wanted for size, step, wanted in dense])
        span = layout.span(sizes, steps)
        return Rows(channels, width, order, sizes, None if in_order else steps, span)

    @cached_property
    def matrices(self) -> Matrices | None:
        return None if self.is_listed else _matrices(self)


def is_constant(operand: Shape | None, dims: Dims) -> bool:
    """Whether a mask, weights or segments of this shape broadcast along ``dims``."""
    return operand is None or all([operand[dim] == 1 for dim in dims])


def _channels(job: Job) -> Dims:
    """The innermost dims that are contiguous, and along which all is kept or dropped together."""
    if job.index_dims:
        return tuple(range(job.index_dims, len(job.shape)))
    shape, strides, width = job.shape, job.strides, 1
    rest = sorted([d for d, n in enumerate(shape) if n > 1 and strides[d]], key=strides.__getitem__)
    channels: Dims = ()
    for number, dim in enumerate(rest):
        operands = (job.mask, job.segments, job.weights if channels else None)
        if dim in job.dims or not all([is_constant(each, (dim,)) for each in operands]):
            break
        wider = width * shape[dim]
        if strides[dim] != width or any([strides[d] % wider for d in rest[number + 1 :]]):
            break
        channels, width = (dim, *channels), wider
    return channels


def _matrices(job: Job) -> Matrices | None:
    shape, strides, dims = job.shape, job.strides, job.dims
    rank, first, last = len(shape), dims[0], dims[-1]
    if first == 0 or last - first + 1 != len(dims) or (first == 1) == (last == rank - 1):
        return None
    channels = tuple([dim for dim in range(1, rank) if dim not in dims])
    if not (is_constant(job.mask, channels) and is_constant(job.weights, channels)):
        return None
    if not all([shapes.are_flat(shape, strides, each) for each in (dims, channels)]):
        return None
    length, width = job.length, math.prod([shape[dim] for dim in channels])
    down, across = (
        min([strides[dim] for dim in each if shape[dim] > 1], default=1)
        for each in (dims, channels)
    )
    if not ((across == 1 and down >= width) or (down == 1 and across >= length)):
        return None
    return Matrices((shape[0], length, width), (strides[0], down, across))
