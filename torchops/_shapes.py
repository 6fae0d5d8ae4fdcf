"""Shape rules: integers in, integers out, no tensors."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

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
    for dim, size in zip(dims, sizes, strict=True):
        result[dim] = size
    return result


def along(rank: int, dim: int, size: int) -> list[int]:
    """The shape of rank ``rank`` that has ``size`` at ``dim`` and 1 elsewhere."""
    return [1] * dim + [size] + [1] * (rank - dim - 1)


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


class GatherPlan(NamedTuple):
    """How ``input`` splits: batch dims, outer dims, the indexed dims from ``dim``, inner dims."""

    dim: int
    batch_dims: int
    batch: tuple[int, ...]
    result: tuple[int, ...]


def plan_gather(
    op: str, input: Shape, indices: Shape, dim: int, batch_dims: int, depth: int = 1
) -> GatherPlan:
    """The shape rule of every gather and scatter. ``depth`` dims are indexed at once."""
    if dim < batch_dims:
        raise ValueError(
            f"{op}: dim {dim} is one of the {batch_dims} batch dims of input {tuple(input)}. "
            "Pass a later dim or a smaller batch_dims."
        )
    batch: tuple[int, ...] = ()
    for d in range(batch_dims):
        ours, theirs = input[d], indices[d]
        if ours != 1 and theirs != 1 and ours != theirs:
            raise ValueError(
                f"{op}: the batch shapes {tuple(input[:batch_dims])} of input {tuple(input)} and "
                f"{tuple(indices[:batch_dims])} of indices do not broadcast. To use one index for "
                "all rows, give it a batch dim of size 1 or pass batch_dims=0."
            )
        batch += (theirs if ours == 1 else ours,)
    result = (*batch, *input[batch_dims:dim], *indices[batch_dims:], *input[dim + depth :])
    return GatherPlan(dim, batch_dims, batch, result)


def batch_dim(rank: int, pooled: Dims) -> int | None:
    """The first dim that is not pooled."""
    for dim in range(rank):
        if dim not in pooled:
            return dim
    return None


def mask_dims(rank: int, input_rank: int, pooled: Dims) -> Dims:
    """The dims of the input that a mask of rank ``rank`` stands for. Sizes play no part."""
    batch = batch_dim(input_rank, pooled)
    if rank > pooled[-1] or rank == 0 or batch is None:
        return tuple(range(rank))
    return tuple(sorted((batch, *pooled)))


def _aligned(mask: Shape, input: Shape, pooled: Dims) -> list[int] | None:
    rank = len(input)
    if len(mask) > pooled[-1] and mask == input[: len(mask)]:  # the usual case, in few steps
        return [*mask, *[1] * (rank - len(mask))]
    dims = mask_dims(len(mask), rank, pooled)
    if len(dims) != len(mask) or len(mask) > rank or (dims and dims[-1] < pooled[-1]):
        return None
    shape = [1] * rank
    for dim, size in zip(dims, mask, strict=True):
        if size != 1 and size != input[dim]:
            return None
        shape[dim] = size
    return shape


def align_mask(op: str, name: str, mask: Shape, input: Shape, pooled: Dims) -> list[int]:
    """The shape, of the input's rank, in which a mask or weights broadcast against it."""
    shape = _aligned(mask, input, pooled)
    if shape is not None:
        return shape
    rank = len(input)
    batch = batch_dim(rank, pooled)
    rows = 1 if batch is None else input[batch]
    if rows == 0 and tuple(mask) == (0,):  # the empty list has no other dims to show
        return along(rank, batch or 0, 0)

    usual = tuple(input[d] for d in range(rank) if d == batch or d in pooled)
    fixes = [f"Give it the shape {usual} or {tuple(input)}"]
    width = max(len(mask) - 1, 1)
    for start in range(rank - width, -1, -1):
        dims = tuple(range(start, start + width))
        if len(mask) > 1 and _aligned(mask, input, dims) is not None:
            fixes.append(f"pass dim={dims if width > 1 else start}")
            break
    if name == "mask" and tuple(mask) in ((rows,), (rows, len(pooled))):
        fixes.append("pass it as lengths= if it holds lengths")
    raise ValueError(
        f"{op}: {name} {tuple(mask)} does not fit input {tuple(input)} pooled over dims {pooled}. "
        f"{', or '.join(fixes)}."
    )
