"""A jagged nested tensor is a packed batch with its offsets."""

from typing import Any

from torch import Tensor

from torchops._core import runtime
from torchops._groups.segments import Segments


def row_extents(jagged: Any) -> tuple[Tensor, Tensor]:
    """Where each row starts, and its length."""
    offsets, lengths = jagged.offsets(), jagged.lengths()
    return offsets[:-1], offsets.diff() if lengths is None else lengths


def unpacked(jagged: Any) -> tuple[Tensor, Segments, int]:
    """The values, each row's segment, and the dim of the values that those divide."""
    values, dim = jagged.values(), runtime.ragged_dim(jagged) - 1
    if jagged.lengths() is None:
        return values, Segments.from_offsets(jagged.offsets(), values.shape[dim]), dim
    starts, lengths = row_extents(jagged)
    return values, Segments.from_spans(starts, starts + lengths, values.shape[dim]), dim
