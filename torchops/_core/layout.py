"""Addressing a tensor by its memory, so that whole rows move at once whatever the strides."""

import functools

import numpy as np
from torch import Tensor

from torchops._core.shapes import Shape

# index_select copies a contiguous row with memcpy, and starts a whole operator for any other. That
# beats advanced indexing only on rows of this many elements.
_LONG_ROW = 2**10


def array(tensor: Tensor) -> np.ndarray:
    """The values of a small tensor. A copy, since memory that NumPy has seen cannot be resized."""
    return tensor.clone().numpy()


def offsets(shape: Shape, strides: Shape) -> np.ndarray:
    """The offset of every element of an array with this shape and these strides."""
    lines = [np.arange(n, dtype=np.int64) * step for n, step in zip(shape, strides, strict=True)]
    return functools.reduce(np.add.outer, lines) if lines else np.zeros((), np.int64)


def span(shape: Shape, strides: Shape) -> int:
    """One more than the largest of those offsets."""
    return 1 + sum([(size - 1) * stride for size, stride in zip(shape, strides, strict=True)])


def contiguous_strides(shape: Shape) -> list[int]:
    strides = [1] * len(shape)
    for dim in range(len(shape) - 1, 0, -1):
        strides[dim - 1] = strides[dim] * shape[dim]
    return strides


def select_rows(table: Tensor, rows: Tensor) -> Tensor:
    """``table[rows]``, contiguous, by the faster operator."""
    shape, strides = table.shape, table.stride()
    if len(shape) == 2 and strides[1] != 1 and shape[1] < _LONG_ROW:
        return table[rows].contiguous()
    return table.index_select(0, rows)
