"""Viewing a jagged nested tensor as its packed values and the ``Segments`` that divide them."""

from typing import Any

from torch import Tensor

from torchops._core import private_ops
from torchops._groups.segments import Segments


def row_extents(jagged: Any) -> tuple[Tensor, Tensor]:
    """Return where each row of a jagged tensor starts among its values, and the row's length."""
    offsets, lengths = jagged.offsets(), jagged.lengths()
    return offsets[:-1], offsets.diff() if lengths is None else lengths


def unpacked(jagged: Any) -> tuple[Tensor, Segments, int]:
    """Return the values, segments with one segment for each row, and the dim that they divide."""
    values = jagged.values()
    dim = private_ops.ragged_dim(jagged) - 1  # The values have no batch dim.
    if jagged.lengths() is None:
        return values, Segments.from_offsets(jagged.offsets(), values.shape[dim]), dim
    # Rows that have lengths as well as offsets may leave gaps or overlap.
    starts, lengths = row_extents(jagged)
    return values, Segments.from_spans(starts, starts + lengths, values.shape[dim]), dim
