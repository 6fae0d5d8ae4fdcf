"""Reading entries of each row by index."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torchops import _arguments, _bounds, _indices, _masks, _routes, _runtime, _shapes, _sharded
from torchops._arguments import Integer, Number, TensorLike
from torchops._bounds import ReadPolicy
from torchops._portable import indexing
from torchops._shapes import GatherPlan


def batch_gathering(
    input: Tensor,
    indices: TensorLike,
    dim: Integer | None = None,
    batch_dims: Integer = 1,
    *,
    out_of_range: ReadPolicy = "raise",
    fill_value: Number = 0,
) -> Tensor:
    """Read each row of a batch at its own indices.

    With one batch dim, ``result[b, ..., i, ...] = input[b, ..., indices[b, i], ...]``. In general,
    with ``n = batch_dims``, the result's shape is::

        broadcast(input.shape[:n], indices.shape[:n])
            + input.shape[n:dim] + indices.shape[n:] + input.shape[dim + 1:]

    Args:
        input: The tensor to read, of any dtype.
        indices: Integer positions. Batch dims of size 1, here or in ``input``, broadcast.
        dim: The dim of ``input`` to index. By default, the first after the batch dims.
        batch_dims: How many leading dims ``input`` and ``indices`` share. A negative number
            counts from the end of ``indices``.
        out_of_range: What an index outside ``0 <= i < size`` does, negative ones included:
            ``"raise"``, ``"fill"``, ``"wrap"`` or ``"clamp"``. An empty batch reads nothing, so
            nothing in it is out of range.
        fill_value: What ``"fill"`` reads. It passes no gradient.

    Example:
        >>> x = torch.tensor([[1, 2, 3, 4], [10, 20, 30, 40]])
        >>> torchops.batch_gathering(x, [[3, 0], [1, 1]])
        tensor([[ 4,  1],
                [20, 20]])
        >>> torchops.batch_gathering(x, [[2, -1]], out_of_range="fill")
        tensor([[ 3,  0],
                [30,  0]])
    """
    return _gather("batch_gathering", input, indices, dim, batch_dims, out_of_range, fill_value)


def gathering(
    input: Tensor,
    indices: TensorLike,
    dim: Integer = 0,
    *,
    out_of_range: ReadPolicy = "raise",
    fill_value: Number = 0,
) -> Tensor:
    """Read one dim at ``indices``: :func:`batch_gathering` with no batch dims.

    ``result[..., i, j, ...] = input[..., indices[i, j], ...]``, so the shape of ``indices`` takes
    the place of ``dim``.

    Example:
        >>> torchops.gathering(torch.tensor([10, 20, 30]), [[2, 0], [1, 1]])
        tensor([[30, 10],
                [20, 20]])
    """
    return _gather("gathering", input, indices, dim, 0, out_of_range, fill_value)


def batch_gathering_nd(
    input: Tensor,
    indices: TensorLike,
    batch_dims: Integer = 1,
    *,
    out_of_range: ReadPolicy = "raise",
    fill_value: Number = 0,
) -> Tensor:
    """Read each row of a batch at coordinates into several dims.

    The last dim of ``indices`` holds ``k`` coordinates, one for each leading dim of a row:
    ``result[b, i] = input[b, indices[b, i, 0], ..., indices[b, i, k - 1]]``. With
    ``n = batch_dims``, the result's shape is::

        broadcast(input.shape[:n], indices.shape[:n])
            + indices.shape[n:-1] + input.shape[n + k:]

    ``out_of_range`` applies to each coordinate. The arguments are those of
    :func:`batch_gathering`.

    Example:
        >>> images = torch.arange(8).view(2, 2, 2)
        >>> torchops.batch_gathering_nd(images, [[[0, 1], [1, 1]], [[1, 0], [0, 0]]])
        tensor([[1, 3],
                [6, 4]])
    """
    op = "batch_gathering_nd"
    index, fill = _checked(op, input, indices, out_of_range, fill_value)
    if index.ndim == 0:
        raise ValueError(f"{op}: indices is a scalar. Give it a last dim that holds coordinates.")
    count = _indices.count_batch_dims(op, batch_dims, index.shape, index.ndim - 1)
    depth = index.shape[-1]
    if count + depth > input.ndim:
        raise ValueError(
            f"{op}: indices {tuple(index.shape)} hold {depth} coordinates after {count} batch "
            f"dims, but input {tuple(input.shape)} has only {input.ndim} dims. "
            "Put the coordinates in the last dim of indices."
        )
    if _sharded.is_sharded(input) or _sharded.is_sharded(index):
        batch = 0 if count else None
        return _sharded.on_shards(
            lambda x, i: batch_gathering_nd(
                x, i, count, out_of_range=out_of_range, fill_value=fill
            ),
            [(input, batch), (index, batch)],
            batch,
        )
    coordinates = index.unbind(-1)
    if not coordinates:  # no coordinates select the whole row
        input, coordinates = input.unsqueeze(count), (index.new_zeros(index.shape[:-1]),)
    plan = _shapes.plan_gather(op, input.shape, index.shape[:-1], count, count, len(coordinates))
    return _read(op, input, coordinates, plan, out_of_range, fill, columns=True)


def gathering_where(input: Tensor, mask: TensorLike, dim: Integer = 0) -> Tensor:
    """Keep the entries where ``mask`` is true.

    ``mask`` has the shape of ``mask.ndim`` dims of ``input``, from ``dim`` on. The result has a
    single dim in their place, ordered as by ``mask.nonzero()``. Its size depends on the mask's
    values, so this op synchronises an accelerator.

    Example:
        >>> x = torch.tensor([[1, 2, 3], [4, 5, 6]])
        >>> torchops.gathering_where(x, [1, 0, 1], dim=1)
        tensor([[1, 3],
                [4, 6]])
    """
    op = "gathering_where"
    _arguments.data(op, "input", input)
    first = _arguments.dim(op, dim, input.shape)
    keep = _masks.boolean(op, _arguments.tensor(op, "mask", mask), input.device)
    if keep.ndim == 0 or keep.shape != input.shape[first : first + keep.ndim]:
        raise ValueError(
            f"{op}: mask {tuple(keep.shape)} must have the sizes of one or more dims of input "
            f"{tuple(input.shape)}, from dim {first} on. Check dim, or expand the mask."
        )
    if indexing.may_flatten(input, range(first, first + keep.ndim)):
        input, keep = input.flatten(first, first + keep.ndim - 1), keep.flatten()
    coordinates = keep.nonzero().unbind(1)
    plan = _shapes.plan_gather(op, input.shape, coordinates[0].shape, first, 0, len(coordinates))
    return _routes.for_gather(input, coordinates, plan).gather(input, coordinates, plan)


def _checked(
    op: str, input: Tensor, indices: TensorLike, out_of_range: str, fill_value: Number
) -> tuple[Tensor, Any]:
    _arguments.data(op, "input", input)
    _arguments.option(op, "out_of_range", out_of_range, _bounds.READ_POLICIES)
    index = _arguments.positions(op, "indices", indices, input.device)
    return index, _arguments.number(op, "fill_value", fill_value, input.dtype)


def _gather(
    op: str,
    input: Tensor,
    indices: TensorLike,
    dim: Integer | None,
    batch_dims: Integer,
    out_of_range: str,
    fill_value: Number,
) -> Tensor:
    index, fill = _checked(op, input, indices, out_of_range, fill_value)
    plan = _indices.plan(op, input.shape, index.shape, dim, batch_dims)
    if _sharded.is_sharded(input) or _sharded.is_sharded(index):
        batch = 0 if plan.batch_dims else None
        return _sharded.on_shards(
            lambda x, i: _gather(op, x, i, dim, batch_dims, out_of_range, fill),
            [(input, batch), (index, batch)],
            batch,
        )
    if out_of_range != "raise" or not _checks_itself(input):
        return _read(op, input, (index,), plan, out_of_range, fill)
    try:
        return _routes.for_gather(input, (index,), plan).gather(input, (index,), plan)
    except (IndexError, RuntimeError):
        if _runtime.is_readable(index):
            _indices.check(op, input.shape, index, plan.dim, None, "fill")
        raise


def _checks_itself(input: Tensor) -> bool:
    """Whether the read would refuse a bad index anyway, so that a check of ours is wasted."""
    return (input.is_cpu or input.is_cuda) and not _runtime.is_traced() and input.numel() > 0


def _read(
    op: str,
    input: Tensor,
    coordinates: Sequence[Tensor],
    plan: GatherPlan,
    out_of_range: str,
    fill: Any,
    columns: bool = False,
) -> Tensor:
    usable, inside = _indices.resolve(
        op, input.shape, coordinates, plan, out_of_range, "fill", columns
    )
    end = plan.dim + len(usable)
    if inside is not None and 0 in input.shape[plan.dim : end]:
        input = indexing.with_spare(input, range(plan.dim, end))
    result = _routes.for_gather(input, usable, plan).gather(input, usable, plan)
    if inside is None:
        return result
    outer, inner = [1] * (plan.dim - plan.batch_dims), [1] * (input.ndim - end)
    batch, picks = inside.shape[: plan.batch_dims], inside.shape[plan.batch_dims :]
    inside = inside.reshape([*batch, *outer, *picks, *inner])
    return indexing.where(inside, result, fill)
