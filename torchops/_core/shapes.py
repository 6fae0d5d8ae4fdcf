"""Arithmetic on shapes and strides. Nothing here touches a tensor."""

from collections.abc import Sequence
from itertools import pairwise

Shape = Sequence[int]
Dims = tuple[int, ...]

# No single device holds this much. Such a request is a mistake, and allocating it would end in the
# allocator's error, or in the operating system killing the process.
_ABSURD_BYTES = 2**39


def product(sizes: Shape) -> int:
    """Multiply the sizes as ``math.prod`` does. They may be symbolic."""
    total = 1
    for size in sizes:
        total = total * size
    return total


def resized(shape: Shape, dims: Dims, sizes: Shape) -> list[int]:
    """Return ``shape`` with the size of each of ``dims`` replaced by its entry of ``sizes``."""
    result = list(shape)
    for number, dim in enumerate(dims):
        result[dim] = sizes[number]
    return result


def along(rank: int, dim: int, size: int) -> list[int]:
    """Return the shape of rank ``rank`` that has ``size`` at ``dim`` and 1 elsewhere."""
    return [1] * dim + [size] + [1] * (rank - dim - 1)


def batch_dim(rank: int, pooled: Dims) -> int | None:
    """Return the first dim that is not pooled, or None if all are."""
    for dim in range(rank):
        if dim not in pooled:
            return dim
    return None


def are_flat(shape: Shape, strides: Shape, dims: Sequence[int]) -> bool:
    """Return whether ``dims``, in this order, can be viewed as one dim."""
    long_dims = [dim for dim in dims if shape[dim] != 1]  # A dim of size 1 may have any stride.
    return all(
        strides[outer] == strides[inner] * shape[inner] for outer, inner in pairwise(long_dims)
    )


def check_affordable(op: str, shape: Shape, itemsize: int, cause: str) -> None:
    """Refuse a result that a wrong ``size`` or length has made absurdly large."""
    # Positions are built even for an empty batch, and take eight bytes each.
    result_bytes = product([max(size, 1) for size in shape]) * itemsize
    position_bytes = 8 * max(shape)
    if max(result_bytes, position_bytes) >= _ABSURD_BYTES:
        raise ValueError(
            f"{op}: a result of shape {tuple(shape)} would take 512 GiB or more. Check {cause}."
        )
