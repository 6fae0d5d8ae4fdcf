"""The rules that line a mask, weights or lengths up with the input. They work on shapes alone.

A mask's rank and the pooled dims decide which dims of the input it stands for. Sizes play no part,
so a call does not change its meaning when two sizes happen to be equal. To align a mask is to give
it the input's rank, with a size of 1 in the dims that it does not stand for. For an input
``(B, T, C)`` that is pooled over ``T``, the mask ``(B, T)`` becomes ``(B, T, 1)``. For
``(B, C, T)`` it becomes ``(B, 1, T)``. Weights follow the same rules.
"""

from torchops._core import arguments, shapes
from torchops._core.shapes import Dims, Shape


def mask_dims(mask_rank: int, input_rank: int, pooled: Dims) -> Dims:
    """Return the dims of the input that a mask of rank ``mask_rank`` stands for.

    A mask that is long enough to reach the last pooled dim stands for the input's leading dims.
    A shorter mask stands for the pooled dims and the batch dim, which is the first dim that is not
    pooled. If dim 0 is pooled, a shorter mask may also stand for the pooled dims alone.
    """
    batch_dim = shapes.batch_dim(input_rank, pooled)
    if mask_rank > pooled[-1] or mask_rank == 0 or batch_dim is None:
        return tuple(range(mask_rank))
    if pooled[0] == 0 and mask_rank == len(pooled):
        return pooled
    return tuple(sorted((batch_dim, *pooled)))


def align(op: str, name: str, mask: Shape, input: Shape, pooled: Dims) -> list[int]:
    """Return the shape, of the input's rank, in which a mask or weights broadcast against it."""
    aligned = _try_align(mask, input, pooled)
    if aligned is not None:
        return aligned
    batch_dim = shapes.batch_dim(len(input), pooled)
    # An empty batch may have the mask [], since an empty list cannot show its other dims.
    if batch_dim is not None and input[batch_dim] == 0 and tuple(mask) == (0,):
        return shapes.along(len(input), batch_dim, 0)
    raise ValueError(
        f"{op}: {name} {tuple(mask)} does not fit input {tuple(input)} pooled over dims {pooled}. "
        f"{', or '.join(_suggest_fixes(name, mask, input, pooled))}."
    )


def _try_align(mask: Shape, input: Shape, pooled: Dims) -> list[int] | None:
    """Return the mask's aligned shape, or None if the mask does not fit the input."""
    rank = len(input)
    dims = mask_dims(len(mask), rank, pooled)
    if len(dims) != len(mask) or len(mask) > rank or (dims and dims[-1] < pooled[-1]):
        return None
    aligned = [1] * rank
    for mask_dim, input_dim in enumerate(dims):
        size = mask[mask_dim]
        if size != 1 and size != input[input_dim]:
            return None
        aligned[input_dim] = size
    return aligned


def _suggest_fixes(name: str, mask: Shape, input: Shape, pooled: Dims) -> list[str]:
    """List what the user may have meant by a mask or weights that do not fit."""
    rank = len(input)
    batch_dim = shapes.batch_dim(rank, pooled)
    rows = 1 if batch_dim is None else input[batch_dim]
    fixes = [_suggest_usual_shape(input, pooled, batch_dim)]
    if batch_dim == 0:
        fixes += _suggest_leading_dims(name, mask, input, pooled)
        if rank > 1 and tuple(mask) == (rows,) and name != "mask":
            fixes.append(f"pass {name}[:{', None' * (rank - 1)}] if it has one value for each row")

    ends_before_pooled = 1 < len(mask) <= pooled[0] and tuple(mask) == tuple(input[: len(mask)])
    if not ends_before_pooled:
        fixes += _suggest_other_dims(mask, input)
    elif all([input[dim] == 1 for dim in pooled]):
        # Each group would be a single position, so the dim is wrong and the mask is right.
        fixes = [f"Pass dim={len(mask) - 1} to work along the dim that it marks"]
    else:
        fixes.append(f"pass {name}[...{', None' * (rank - len(mask))}] to use it for whole rows")

    if name == "mask" and tuple(mask) in ((rows,), (rows, len(pooled))):
        fixes.append("pass it as lengths= if it holds lengths, or as segments= if it holds ids")
    return fixes


def _suggest_usual_shape(input: Shape, pooled: Dims, batch_dim: int | None) -> str:
    """Name the shape that a mask for this input most often has."""
    pools_across_batch = pooled[0] == 0 and len(pooled) > 1
    dims = pooled if pools_across_batch else (batch_dim, *pooled)
    usual = tuple([size for dim, size in enumerate(input) if dim in dims])
    full = f" or {tuple(input)}" if len(usual) < len(input) else ""
    return f"Give it the shape {usual}{full}"


def _suggest_leading_dims(name: str, mask: Shape, input: Shape, pooled: Dims) -> list[str]:
    """Suggest leading dims of size 1, if the mask would then fit."""
    for count in range(len(input) - len(mask), 0, -1):
        if _try_align((*[1] * count, *mask), input, pooled) is not None:
            return [f"pass {name}[{', '.join(['None'] * count)}] to use it for all rows"]
    return []


def _suggest_other_dims(mask: Shape, input: Shape) -> list[str]:
    """Suggest the last adjacent dims to pool over for which the mask would fit, if any."""
    count = len(mask) - 1
    if count < 1:
        return []
    for start in range(len(input) - count, -1, -1):
        dims = tuple(range(start, start + count))
        if _try_align(mask, input, dims) is not None:
            return [f"pass dim={dims if count > 1 else start}"]
    return []


def check_not_channels_first(
    op: str, name: str, aligned: Shape | None, input: Shape, dims: Dims
) -> None:
    """Refuse default ``dims`` that seem to be the channels of a channels-first batch.

    The sign is an aligned mask that is constant along a grouped dim and varies along the last dim.
    """
    if aligned is None or dims[-1] == len(input) - 1 or aligned[-1] == 1:
        return
    if any([aligned[dim] == 1 and input[dim] != 1 for dim in dims]):
        raise ValueError(
            f"{op}: with dim left out, dims {dims} of input {tuple(input)} are grouped, but {name} "
            f"{tuple(aligned)} broadcasts there and varies along the last dim. Pass dim, such as "
            "dim=-1 for channels first."
        )


def lengths_dims(lengths: Shape | None, rank: int, dims: Dims) -> tuple[int | None, Dims]:
    """Return the dim that has an entry of ``lengths`` for each row, and the dims that they count.

    Where dim 0 is grouped too, lengths with one column fewer count along the other grouped dims.
    """
    if lengths is None:
        return None, ()
    columns = lengths[-1] if len(lengths) > 1 else 1
    if dims[0] == 0 and columns == len(dims) - 1 > 0:
        return 0, dims[1:]
    return shapes.batch_dim(rank, dims), dims


def align_lengths(
    op: str, lengths: Shape, input: Shape, batch_dim: int | None, dims: Dims
) -> list[int]:
    """Check the shape of ``lengths``, and return the aligned shape of the mask they stand for."""
    rows = 1 if batch_dim is None else input[batch_dim]
    if len(dims) == 1 and len(lengths) < 2:
        hint = " For runs that lie end to end, pass segments=Segments.from_lengths(lengths)."
        arguments.check_per_row(op, "lengths", lengths, rows, columns=None, hint=hint)
    else:
        arguments.check_per_row(op, "lengths", lengths, rows, columns=len(dims))
    aligned = [size if dim in dims else 1 for dim, size in enumerate(input)]
    if batch_dim is not None and len(lengths) > 0:
        aligned[batch_dim] = lengths[0]
    return aligned
