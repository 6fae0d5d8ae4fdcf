"""Shape rules: integers in, integers out, no tensors."""

from collections.abc import Sequence
from itertools import pairwise

Shape = Sequence[int]
Dims = tuple[int, ...]

# More than one device holds. A request of this size is a mistake, and allocating it would end in
# the allocator's error or in the kernel killing the process.
_ABSURD_BYTES = 2**39


def product(sizes: Shape) -> int:
    """``math.prod`` for sizes that may be symbolic."""
    total = 1
    for size in sizes:
        total = total * size
    return total


def resized(shape: Shape, dims: Dims, sizes: Shape) -> list[int]:
    """``shape`` with ``sizes`` at ``dims``."""
    result = list(shape)
    for number, dim in enumerate(dims):
        result[dim] = sizes[number]
    return result


def along(rank: int, dim: int, size: int) -> list[int]:
    """The shape of rank ``rank`` that has ``size`` at ``dim`` and 1 elsewhere."""
    return [1] * dim + [size] + [1] * (rank - dim - 1)


def batch_dim(rank: int, pooled: Dims) -> int | None:
    """The first dim that is not pooled."""
    for dim in range(rank):
        if dim not in pooled:
            return dim
    return None


def are_flat(shape: Shape, strides: Shape, dims: Sequence[int]) -> bool:
    """Whether ``dims``, in this order, can be viewed as one dim."""
    real = [dim for dim in dims if shape[dim] != 1]
    return all(strides[a] == strides[b] * shape[b] for a, b in pairwise(real))


def check_affordable(op: str, shape: Shape, itemsize: int, cause: str) -> None:
    """Refuse a result that a wrong ``size`` or length has made absurdly large."""
    # Positions are built even for an empty batch, and take eight bytes each.
    if max(product([max(size, 1) for size in shape]) * itemsize, 8 * max(shape)) >= _ABSURD_BYTES:
        raise ValueError(
            f"{op}: a result of shape {tuple(shape)} would take 512 GiB or more. Check {cause}."
        )
