"""The description of one reduction of one tensor, from which a kernel is chosen.

A ``Job`` holds shapes, strides and dtypes, but no data, so it is cached along with its kernel. It
also works out whether the input's memory can be read, without a copy, as a table of rows (for
``embedding_bag`` and sparse products) or as a batch of matrices (for ``bmm``).
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from torchops._core import kernels, layout, shapes
from torchops._core.shapes import Dims, Shape

Reduction: TypeAlias = Literal["sum", "mean", "prod", "amax", "amin", "argmax", "argmin"]


class Terms(NamedTuple):
    """Functions of ``deviations = input - center``, each of which is added up over every group.

    Attributes:
        functions: Each is called as ``function(deviations)``, or with ``out=deviations`` to work
            in place.
        gradient: It is called as ``gradient(deviations, *grads, out)``, with the gradient of each
            function's sum. It writes the gradient of the deviations into ``out``, and returns
            ``out``. It may overwrite the deviations.
        keeps_zero: Whether every function gives 0 for 0, so that cleared padding stays clear.
        is_estimate: Whether the sums are only estimates, which are not worth a wider dtype.
    """

    functions: tuple[Callable[..., Tensor], ...]
    gradient: Callable[..., Tensor]
    keeps_zero: bool = False
    is_estimate: bool = False


def unchanged(deviations: Tensor, out: Tensor | None = None) -> Tensor:
    """Return the deviations themselves. They are also ``out``, if that is given."""
    return deviations


def squared(deviations: Tensor, out: Tensor | None = None) -> Tensor:
    """Return the squares of the deviations."""
    return torch.mul(deviations, deviations, out=out)


def _deviations_gradient(deviations: Tensor, grad_sum: Tensor, out: Tensor) -> Tensor:
    """Write the gradient of ``sum(deviations)`` into ``out``."""
    return out.copy_(grad_sum)


def _distances_gradient(deviations: Tensor, grad_sum: Tensor, out: Tensor) -> Tensor:
    """Write the gradient of ``sum(abs(deviations))`` into ``out``."""
    return torch.mul(deviations.sign(), grad_sum, out=out)


def _squares_gradient(deviations: Tensor, grad_squares: Tensor, out: Tensor) -> Tensor:
    """Write the gradient of ``sum(deviations**2)`` into ``out``."""
    return torch.mul(deviations, 2 * grad_squares, out=out)


def _moments_gradient(
    deviations: Tensor, grad_sum: Tensor, grad_squares: Tensor, out: Tensor
) -> Tensor:
    """Write the gradient of both ``sum(deviations)`` and ``sum(deviations**2)`` into ``out``."""
    return torch.addcmul(grad_sum, deviations, grad_squares, value=2, out=out)


DEVIATIONS = Terms((unchanged,), _deviations_gradient, keeps_zero=True, is_estimate=True)
DISTANCES = Terms((torch.abs,), _distances_gradient, keeps_zero=True, is_estimate=True)
SQUARES = Terms((squared,), _squares_gradient, keeps_zero=True)
MOMENTS = Terms((unchanged, squared), _moments_gradient, keeps_zero=True)


class RowLayout(NamedTuple):
    """The input's memory, seen as a 2-D table in which each row is kept or skipped as a whole.

    For a contiguous ``(B, T, C)`` input with a ``(B, T)`` mask, the table is ``(B * T, C)``.

    Attributes:
        channel_dims: The input's dims that run along a row, outermost first.
        width: The number of elements in a row.
        position_dims: The input's other dims, which select a row. The reduced dims come last.
        position_sizes: The sizes of ``position_dims``.
        position_strides: The strides of ``position_dims``, counted in rows. This is None if
            counting through those dims in row-major order visits the rows in order.
        height: The number of rows from the first that the input uses to the last.
    """

    channel_dims: Dims
    width: int
    position_dims: Dims
    position_sizes: list[int]
    position_strides: list[int] | None
    height: int


class MatrixLayout(NamedTuple):
    """The input's memory, seen as a batch of matrices of shape ``(batch, length, channels)``."""

    batch: int
    length: int
    channels: int
    batch_stride: int
    length_stride: int
    channel_stride: int

    def view(self, input: Tensor) -> Tensor:
        """Return ``input`` as this batch of matrices, without a copy."""
        return input.as_strided(
            (self.batch, self.length, self.channels),
            (self.batch_stride, self.length_stride, self.channel_stride),
        )


@dataclass(kw_only=True)
class Job(kernels.CallPlan):
    """One reduction of one tensor, described by metadata alone.

    Attributes:
        reduction: The reduction.
        terms: For a sum around a center, the functions of the deviations that are added up.
        acc_dtype: The dtype in which values are added up.
        rounded: Whether a kernel may return the input's dtype in place of ``acc_dtype``.
        dims: The reduced dims, in ascending order.
        mask_shape: The shape of the mask, with the input's rank, or None if there is no mask.
        weights_shape: The shape of the weights, with the input's rank, or None.
        slots_shape: The shape of the segment ids, with the input's rank, or None.
        reduced_shape: The shape of the result, with the reduced dims kept.
        index_dims: If this is not 0, the input is a table that is read at an index with this many
            dims, and ``shape`` is the shape that the gathered rows would have.
        is_listed: Whether the groups are lists of positions (segments, or the rows of a table at
            an index), so that no view of the input shows them.
        numel: The number of elements in ``shape``. A traced job does not have it.
        length: The number of positions in the reduced dims. A traced job does not have it.
    """

    reduction: Reduction
    terms: Terms | None
    acc_dtype: torch.dtype
    rounded: bool
    dims: Dims
    mask_shape: Shape | None
    weights_shape: Shape | None
    slots_shape: Shape | None
    reduced_shape: list[int]
    index_dims: int

    def __post_init__(self) -> None:
        """Work out the attributes that follow from the fields."""
        self.kind = self.reduction
        self.is_listed = self.slots_shape is not None or self.index_dims > 0
        if self.route != "traced":  # A trace may have symbolic sizes, which must not be compared.
            self.numel = math.prod(self.shape)
            self.length = math.prod(map(self.shape.__getitem__, self.dims))
            if not self.numel or 0 in self.reduced_shape:
                self.kind = "nothing"  # No kernel serves this kind, so the reference runs.

    @property
    def operator_dtype(self) -> torch.dtype:
        """Return the dtype of the result when a custom operator runs this job."""
        if self.reduction in ("argmax", "argmin"):
            return torch.int64
        return (
            self.acc_dtype if self.reduction in ("sum", "mean") and not self.rounded else self.dtype
        )

    @cached_property
    def rows(self) -> RowLayout:
        """Return the input's layout as a table of rows, which in the worst case are 1 wide."""
        return _row_layout(self)

    @cached_property
    def matrices(self) -> MatrixLayout | None:
        """Return the input's layout as a batch of matrices, or None if ``bmm`` cannot read it."""
        return None if self.is_listed else _matrix_layout(self)


def broadcasts_along(operand: Shape | None, dims: Dims) -> bool:
    """Return whether a mask, weights or segment ids of this shape broadcast along ``dims``."""
    return operand is None or all([operand[dim] == 1 for dim in dims])


def _row_layout(job: Job) -> RowLayout:
    """Split the input's dims into those that run along a row and those that select a row."""
    channel_dims = _channel_dims(job)
    width = math.prod([job.shape[dim] for dim in channel_dims])
    batch_dims = [dim for dim in range(len(job.shape)) if dim not in channel_dims + job.dims]
    if job.slots_shape is not None:
        # The dims in which the segment ids vary go last, so that one listing of the segments can
        # be repeated for the other dims.
        ids_vary = [size != 1 for size in job.slots_shape]
        batch_dims.sort(key=ids_vary.__getitem__)
    position_dims = (*batch_dims, *job.dims)
    sizes = [job.shape[dim] for dim in position_dims]
    strides = [job.strides[dim] // width for dim in position_dims]
    compared = zip(sizes, strides, layout.contiguous_strides(sizes), strict=True)
    in_order = all([size == 1 or stride == contiguous for size, stride, contiguous in compared])
    return RowLayout(
        channel_dims=channel_dims,
        width=width,
        position_dims=position_dims,
        position_sizes=sizes,
        position_strides=None if in_order else strides,
        height=layout.span(sizes, strides),
    )


def _channel_dims(job: Job) -> Dims:
    """Return the innermost dims that are contiguous, and are kept or dropped as a whole."""
    if job.index_dims:
        return tuple(range(job.index_dims, len(job.shape)))
    shape, strides = job.shape, job.strides
    innermost_first = [dim for dim, size in enumerate(shape) if size > 1 and strides[dim]]
    innermost_first.sort(key=strides.__getitem__)
    channel_dims: Dims = ()
    width = 1
    for number, dim in enumerate(innermost_first):
        # Weights may vary along the innermost dim. A kernel that cannot take that checks for it.
        operands = (job.mask_shape, job.slots_shape, job.weights_shape if channel_dims else None)
        if dim in job.dims or not all([broadcasts_along(operand, (dim,)) for operand in operands]):
            break
        # The row must stay contiguous, and every outer dim must step over whole rows.
        wider = width * shape[dim]
        outer_dims = innermost_first[number + 1 :]
        if strides[dim] != width or any([strides[outer] % wider for outer in outer_dims]):
            break
        channel_dims = (dim, *channel_dims)
        width = wider
    return channel_dims


def _matrix_layout(job: Job) -> MatrixLayout | None:
    """Return the layout of a ``(batch, *reduced, *channels)`` or channels-first input, or None."""
    shape, strides, dims = job.shape, job.strides, job.dims
    # A channels-first batch norm reduces the batch dim too. Its matrices are still the rows.
    if len(dims) > 1 and dims[0] == 0 and dims[1] > 1:
        dims = dims[1:]
    are_adjacent = dims[-1] - dims[0] + 1 == len(dims)
    has_channels_on_one_side = (dims[0] == 1) != (dims[-1] == len(shape) - 1)
    if dims[0] == 0 or not are_adjacent or not has_channels_on_one_side:
        return None
    channel_dims = tuple([dim for dim in range(1, len(shape)) if dim not in dims])
    if not (
        broadcasts_along(job.mask_shape, channel_dims)
        and broadcasts_along(job.weights_shape, channel_dims)
    ):
        return None
    if not (
        shapes.are_flat(shape, strides, dims) and shapes.are_flat(shape, strides, channel_dims)
    ):
        return None
    channels = math.prod([shape[dim] for dim in channel_dims])
    length = math.prod([shape[dim] for dim in dims])
    length_stride = min([strides[dim] for dim in dims if shape[dim] > 1], default=1)
    channel_stride = min([strides[dim] for dim in channel_dims if shape[dim] > 1], default=1)
    # BLAS reads only these two layouts in place, and bmm would copy any other.
    is_row_major = channel_stride == 1 and length_stride >= channels
    is_column_major = length_stride == 1 and channel_stride >= length
    if not (is_row_major or is_column_major):
        return None
    return MatrixLayout(shape[0], length, channels, strides[0], length_stride, channel_stride)
