"""Addressing a tensor by its memory, so that whole rows move at once whatever the strides."""

import numpy as np

from torchops._shapes import Shape


def offsets(shape: Shape, strides: Shape) -> np.ndarray:
    """The offset of every element of an array with this shape and these strides."""
    result = np.zeros((), np.int64)
    for size, stride in zip(shape, strides, strict=True):
        result = np.add.outer(result, np.arange(size, dtype=np.int64) * stride)
    return result


def span(shape: Shape, strides: Shape) -> int:
    """One more than the largest of those offsets."""
    return 1 + sum([(size - 1) * stride for size, stride in zip(shape, strides, strict=True)])


def contiguous_strides(shape: Shape) -> list[int]:
    strides = [1] * len(shape)
    for dim in range(len(shape) - 1, 0, -1):
        strides[dim - 1] = strides[dim] * shape[dim]
    return strides
