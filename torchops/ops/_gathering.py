"""Reading entries of each row by index."""

from typing import Any

from torch import Tensor

from torchops._core import arguments, bounds, masks, sharded, tensors
from torchops._core.arguments import Integer, Number, TensorLike
from torchops._core.bounds import ReadPolicy
from torchops._core.public import public
from torchops._gather import call
from torchops._gather.plan import count_batch_dims, make_plan


@public
def batch_gathering(
    input: Tensor,
    indices: TensorLike,
    dim: Integer | None = None,
    batch_dims: Integer = 1,
    *,
    out_of_range: ReadPolicy = "raise",
    fill_value: Number = 0,
    ignore_index: Integer | None = None,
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
            ``"raise"``, ``"fill"``, ``"wrap"``, ``"clamp"``, ``"reflect"`` or ``"symmetric"``. An
            empty batch reads nothing, so nothing in it is out of range.
        fill_value: What ``"fill"`` reads. It passes no gradient.
        ignore_index: This one index, such as a label of -100, reads ``fill_value``. Any other
            follows ``out_of_range``.

    Example:
        >>> x = torch.tensor([[1, 2, 3, 4], [10, 20, 30, 40]])
        >>> torchops.batch_gathering(x, [[3, 0], [1, 1]])
        tensor([[ 4,  1],
                [20, 20]])
        >>> torchops.batch_gathering(x, [[2, -1]], out_of_range="fill")
        tensor([[ 3,  0],
                [30,  0]])
    """
    op = "batch_gathering"
    return _gather(op, input, indices, dim, batch_dims, out_of_range, fill_value, ignore_index)


@public
def gathering(
    input: Tensor,
    indices: TensorLike,
    dim: Integer = 0,
    *,
    out_of_range: ReadPolicy = "raise",
    fill_value: Number = 0,
    ignore_index: Integer | None = None,
) -> Tensor:
    """Read one dim at ``indices``: :func:`batch_gathering` with no batch dims.

    ``result[..., i, j, ...] = input[..., indices[i, j], ...]``, so the shape of ``indices`` takes
    the place of ``dim``.

    Example:
        >>> torchops.gathering(torch.tensor([10, 20, 30]), [[2, 0], [1, 1]])
        tensor([[30, 10],
                [20, 20]])
    """
    return _gather("gathering", input, indices, dim, 0, out_of_range, fill_value, ignore_index)


@public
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
    given = arguments.integer(op, "batch_dims", batch_dims)
    count = count_batch_dims(op, given, index.shape, index.ndim - 1)
    depth = index.shape[-1]
    if count + depth > input.ndim:
        raise ValueError(
            f"{op}: indices {tuple(index.shape)} hold {depth} coordinates after {count} batch "
            f"dims, but input {tuple(input.shape)} has only {input.ndim} dims. "
            "Put the coordinates in the last dim of indices."
        )
    if sharded.is_sharded(input) or sharded.is_sharded(index):
        return sharded.by_rows(
            lambda x, i: batch_gathering_nd(
                x, i, count, out_of_range=out_of_range, fill_value=fill
            ),
            (input, index),
            batched=count > 0,
        )
    coordinates = index.unbind(-1)
    if not coordinates:  # no coordinates select the whole row
        input, coordinates = input.unsqueeze(count), (index.new_zeros(index.shape[:-1]),)
    plan = make_plan(op, input, coordinates[0], count, count, len(coordinates))
    return call.gather_nd(op, input, coordinates, plan, out_of_range, fill, columns=True)


@public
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
    arguments.check_dense(op, "input", input)
    first = arguments.dim(op, dim, input.shape)
    given = masks.given(op, mask)
    keep = masks.boolean(op, given, given.device)
    if keep.ndim == 0 or keep.shape != input.shape[first : first + keep.ndim]:
        raise ValueError(
            f"{op}: mask {tuple(keep.shape)} must have the sizes of one or more dims of input "
            f"{tuple(input.shape)}, from dim {first} on. Check dim, or expand the mask."
        )
    if tensors.may_flatten(input, range(first, first + keep.ndim)):
        input, keep = input.flatten(first, first + keep.ndim - 1), keep.flatten()
    # A mask from the host is searched there, which needs no synchronisation.
    found = arguments.on_device(op, "mask", keep.nonzero(), input.device)
    return call.read(input, found.unbind(1), first, 0)


def _checked(
    op: str, input: Tensor, indices: TensorLike, out_of_range: str, fill_value: Number
) -> tuple[Tensor, Any]:
    arguments.check_dense(op, "input", input)
    arguments.check_choice(op, "out_of_range", out_of_range, bounds.READ_POLICIES)
    index = arguments.positions(op, "indices", indices)
    return index, arguments.number(op, "fill_value", fill_value, input.dtype)


def _gather(
    op: str,
    input: Tensor,
    indices: TensorLike,
    dim: Any,
    batch_dims: Any,
    policy: str,
    fill_value: Number,
    ignored: Any,
) -> Tensor:
    index, fill = _checked(op, input, indices, policy, fill_value)
    if dim is not None:
        dim = arguments.integer(op, "dim", dim)
    if ignored is not None:
        ignored = arguments.ignored(op, ignored)
    plan = make_plan(op, input, index, dim, arguments.integer(op, "batch_dims", batch_dims))
    if plan.route == "traced" and (sharded.is_sharded(input) or sharded.is_sharded(index)):
        return sharded.by_rows(
            lambda x, i: _gather(op, x, i, dim, batch_dims, policy, fill, ignored),
            (input, index),
            batched=plan.batch_dims > 0,
        )
    return call.gather(op, input, index, plan, policy, fill, ignored)
