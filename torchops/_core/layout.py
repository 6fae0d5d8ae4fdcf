"""Addressing a tensor's elements by their offsets in memory.

With offsets, a CPU kernel can move whole rows at once, whatever the tensor's strides are.
"""

import functools

import numpy as np
from torch import Tensor

from torchops._core.shapes import Shape

# index_select copies a contiguous row with memcpy, and starts a whole operator for any other. That
# beats advanced indexing only on rows of this many elements.
_MIN_STRIDED_ROW_NUMEL = 2**10


def to_numpy(tensor: Tensor) -> np.ndarray:
    """Copy a small CPU tensor to NumPy. Sharing its memory would stop it from being resized."""
    return tensor.clone().numpy()


def offsets(shape: Shape, strides: Shape) -> np.ndarray:
    """Return the offset of every element of an array with this shape and these strides."""
    per_dim = [
        np.arange(size, dtype=np.int64) * stride
        for size, stride in zip(shape, strides, strict=True)
    ]
    return functools.reduce(np.add.outer, per_dim) if per_dim else np.zeros((), np.int64)


def span(shape: Shape, strides: Shape) -> int:
    """Return how many elements of memory an array with this shape and these strides covers."""
    return 1 + sum([(size - 1) * stride for size, stride in zip(shape, strides, strict=True)])


def contiguous_strides(shape: Shape) -> list[int]:
    """Return the strides of a contiguous tensor of this shape."""
    strides = [1] * len(shape)
    for dim in range(len(shape) - 1, 0, -1):
        strides[dim - 1] = strides[dim] * shape[dim]
    return strides


def select_rows(table: Tensor, rows: Tensor) -> Tensor:
    """Return a contiguous ``table[rows]``, by whichever operator is faster for its layout."""
    shape, strides = table.shape, table.stride()
    if len(shape) == 2 and strides[1] != 1 and shape[1] < _MIN_STRIDED_ROW_NUMEL:
        return table[rows].contiguous()
    return table.index_select(0, rows)
