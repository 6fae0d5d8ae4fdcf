"""Reading entries of each row by index."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from torchops._core import arguments, bounds, masks, steps, tensors
from torchops._core.arguments import Integer, Number, TensorLike
from torchops._core.bounds import ReadPolicy
from torchops._core.kernels import describe
from torchops._core.public import public
from torchops._gather import call
from torchops._gather.plan import LIKE_TORCH_GATHER, GatherPlan, count_batch_dims, make_plan
from torchops._sharding import indexing as sharding


@public(sharding.gather)
def batch_gathering(
    input: Tensor,
    indices: TensorLike,
    dim: Integer | None = None,
    batch_dims: Integer | None = None,
    *,
    out_of_range: ReadPolicy = "raise",
    fill_value: Number = 0,
    ignore_index: Integer | None = None,
) -> Tensor:
    """Read each row of a batch at its own indices.

    An input ``(B, T, C)`` at indices ``(B, K)`` gives ``(B, K, C)``, where
    ``result[b, k, c] = input[b, indices[b, k], c]``. For ``(B, C, T)``, pass ``dim=2``. In general,
    with ``n = batch_dims``, the result's shape is::

        broadcast(input.shape[:n], indices.shape[:n])
            + input.shape[n:dim] + indices.shape[n:] + input.shape[dim + 1:]

    An empty batch reads nothing, so no index in it is out of range.

    Args:
        input: The batch to read, of any dtype.
        indices: Integer positions along ``dim``, such as ``(B,)`` or ``(B, K)``. A batch dim of
            size 1 broadcasts, here or in ``input``.
        dim: The dim of ``input`` to index. By default, the first after the batch dims.
        batch_dims: How many leading dims ``input`` and ``indices`` share. A negative number counts
            from the end of ``indices``. The default, ``None``, means 1, but is a ``ValueError`` if
            ``dim`` is beyond 1 and ``indices`` has more than ``dim`` dims. Then pass
            ``batch_dims=dim`` to line the dims up as ``torch.gather`` does, or pass
            ``batch_dims=1``.
        out_of_range: What an index outside ``0..size - 1`` does, even a negative one: ``"raise"``,
            ``"fill"``, ``"wrap"``, ``"clamp"``, ``"reflect"`` or ``"symmetric"``. See
            :ref:`indices`. Default: ``"raise"``.
        fill_value: What ``"fill"`` and ``ignore_index`` read. It passes no gradient. Default: 0.
        ignore_index: One index, such as a label of -100, that reads ``fill_value``. Any other
            follows ``out_of_range``. By default there is none.

    Returns:
        A new tensor of the input's dtype, in which the dims of ``indices`` after the batch dims
        take the place of ``dim``.

    Example:
        >>> x = torch.tensor([[1, 2, 3, 4], [10, 20, 30, 40]])
        >>> torchops.batch_gathering(x, [[3, 0], [1, 1]])
        tensor([[ 4,  1],
                [20, 20]])

        An index of -1 does not count from the end. It is out of range, and here it is filled:

        >>> torchops.batch_gathering(x, [[2, -1]], out_of_range="fill")
        tensor([[ 3,  0],
                [30,  0]])
    """
    op, operands = "batch_gathering", (input, indices)
    return _gather(operands, op, dim, batch_dims, out_of_range, fill_value, ignore_index)


@public(sharding.gather)
def gathering(
    input: Tensor,
    indices: TensorLike,
    dim: Integer = 0,
    *,
    out_of_range: ReadPolicy = "raise",
    fill_value: Number = 0,
    ignore_index: Integer | None = None,
) -> Tensor:
    """Read one dim of a tensor at the given indices, as an embedding lookup does.

    A table ``(N, C)`` at indices ``(B, K)`` gives ``(B, K, C)``, where
    ``result[b, k, c] = input[indices[b, k], c]``. There are no batch dims: every index reads the
    same tensor.

    Args:
        input: The tensor to read, of any dtype.
        indices: Integer positions along ``dim``, in any shape.
        dim: The dim of ``input`` to index. Default: 0.
        out_of_range: What an index outside ``0..size - 1`` does, even a negative one: ``"raise"``,
            ``"fill"``, ``"wrap"``, ``"clamp"``, ``"reflect"`` or ``"symmetric"``. See
            :ref:`indices`. Default: ``"raise"``.
        fill_value: What ``"fill"`` and ``ignore_index`` read. It passes no gradient. Default: 0.
        ignore_index: One index, such as a label of -100, that reads ``fill_value``. Any other
            follows ``out_of_range``. By default there is none.

    Returns:
        A new tensor of the input's dtype, in which the dims of ``indices`` take the place of
        ``dim``.

    Example:
        >>> torchops.gathering(torch.tensor([10, 20, 30]), [[2, 0], [1, 1]])
        tensor([[30, 10],
                [20, 20]])
    """
    return _gather((input, indices), "gathering", dim, 0, out_of_range, fill_value, ignore_index)


@public(sharding.gather)
def batch_gathering_nd(
    input: Tensor,
    indices: TensorLike,
    batch_dims: Integer = 1,
    *,
    out_of_range: ReadPolicy = "raise",
    fill_value: Number = 0,
) -> Tensor:
    """Read each row of a batch at coordinates into several dims.

    Images ``(B, H, W, C)`` at coordinates ``(B, K, 2)`` give ``(B, K, C)``, where
    ``result[b, k, c] = input[b, indices[b, k, 0], indices[b, k, 1], c]``. In general, with
    ``n = batch_dims`` and ``m`` coordinates, the result's shape is::

        broadcast(input.shape[:n], indices.shape[:n])
            + indices.shape[n:-1] + input.shape[n + m:]

    Args:
        input: The batch to read, of any dtype.
        indices: Integers whose last dim holds ``m`` coordinates, one for each of the first ``m``
            dims after the batch dims. A batch dim of size 1 broadcasts, here or in ``input``.
        batch_dims: How many leading dims ``input`` and ``indices`` share. A negative number counts
            from the end of ``indices``. Default: 1.
        out_of_range: What each coordinate outside ``0..size - 1`` does, even a negative one:
            ``"raise"``, ``"fill"``, ``"wrap"``, ``"clamp"``, ``"reflect"`` or ``"symmetric"``. See
            :ref:`indices`. Default: ``"raise"``.
        fill_value: What ``"fill"`` reads. It passes no gradient. Default: 0.

    Returns:
        A new tensor of the input's dtype, with an entry for each set of coordinates.

    Example:
        >>> images = torch.arange(8).view(2, 2, 2)
        >>> torchops.batch_gathering_nd(images, [[[0, 1], [1, 1]], [[1, 0], [0, 0]]])
        tensor([[1, 3],
                [6, 4]])
    """
    return _gather_nd((input, indices), "batch_gathering_nd", batch_dims, out_of_range, fill_value)


@public(sharding.where)
def gathering_where(input: Tensor, mask: TensorLike, dim: Integer = 0) -> Tensor:
    """Keep the entries of a tensor where a mask is true.

    An input ``(B, T, C)`` with a mask ``(B, T)`` gives ``(N, C)``, where ``N`` counts the true
    entries. With ``dim=0``, ``result = input[mask]``. The result's size depends on the mask's
    values, so a mask on an accelerator synchronises it.

    Args:
        input: The tensor to read, of any dtype.
        mask: ``True`` or 1 for the entries to keep, and ``False`` or 0 for the rest. It has the
            sizes of one or more consecutive dims of ``input``.
        dim: The first dim of ``input`` that the mask covers. Default: 0.

    Returns:
        A new tensor of the input's dtype, with one dim in place of those that the mask covers. Its
        entries are in the order of ``mask.nonzero()``.

    Example:
        >>> x = torch.tensor([[1, 2, 3], [4, 5, 6]])
        >>> torchops.gathering_where(x, x % 2 == 0)
        tensor([2, 4, 6])
        >>> torchops.gathering_where(x, [1, 0, 1], dim=1)
        tensor([[1, 3],
                [4, 6]])
    """
    op = "gathering_where"
    arguments.check_dense(op, "input", input)
    first = arguments.dim(op, dim, input.shape)
    mask_tensor = masks.given(op, mask)
    keep = masks.boolean(op, mask_tensor, mask_tensor.device)
    if keep.ndim == 0 or keep.shape != input.shape[first : first + keep.ndim]:
        raise ValueError(
            f"{op}: mask {tuple(keep.shape)} must have the sizes of one or more dims of input "
            f"{tuple(input.shape)}, from dim {first} on. Check dim, or expand the mask."
        )
    if tensors.may_flatten(input, range(first, first + keep.ndim)):
        input, keep = input.flatten(first, first + keep.ndim - 1), keep.flatten()
    # A mask from the host is searched there, which needs no synchronisation.
    coordinates = arguments.on_device(op, "mask", keep.nonzero(), input.device)
    return call.read(input, coordinates.unbind(1), first, 0)


def _convert(operands: Sequence[Any], op: str, dim: object, *_: object) -> tuple[Tensor, Tensor]:
    input, indices = operands
    arguments.check_dense(op, "input", input)
    if isinstance(indices, int) and arguments.has_dims(dim) and op != "batch_gathering_nd":
        raise TypeError(
            f"{op}: indices is the number {indices} and dim holds indices, which is PyTorch's "
            f"order of the arguments. Call {op}(input, indices, dim={indices}). "
            + (LIKE_TORCH_GATHER if op == "batch_gathering" else "It is like torch.index_select.")
        )
    return input, arguments.positions(op, "indices", indices)


def _steps(
    plan: GatherPlan, index: Tensor, policy: str, fill_value: Number
) -> Callable[..., Tensor]:
    arguments.check_choice(plan.op, "out_of_range", policy, bounds.READ_POLICIES)
    plan.policy, plan.fill = policy, arguments.number(plan.op, "fill_value", fill_value, plan.dtype)
    return call.gather_steps(plan, index.device)


@partial(steps.cached, convert=_convert)
def _gather(operands: Sequence[Tensor], op: str, *options: Any) -> Callable[..., Tensor]:
    (input, index), (dim, batch_dims, policy, fill_value, ignore_index) = operands, options
    plan = make_plan(op, describe(input, None, index), index.shape, dim, batch_dims)
    plan.ignored = arguments.ignored(op, ignore_index)
    return _steps(plan, index, policy, fill_value)


@partial(steps.cached, convert=_convert)
def _gather_nd(operands: Sequence[Tensor], op: str, *options: Any) -> Callable[..., Tensor]:
    (input, index), (batch_dims, policy, fill_value) = operands, options
    if index.ndim == 0:
        raise ValueError(f"{op}: indices is a scalar. Give it a last dim that holds coordinates.")
    count, depth = count_batch_dims(op, batch_dims, index.shape, index.ndim - 1), index.shape[-1]
    if count + depth > input.ndim:
        raise ValueError(
            f"{op}: indices {tuple(index.shape)} hold {depth} coordinates after {count} batch "
            f"dims, but input {tuple(input.shape)} has only {input.ndim} dims. "
            "Put the coordinates in the last dim of indices."
        )
    if depth == 0:  # no coordinates select the whole row
        inner_options, shape = (op, count, policy, fill_value), (*index.shape[:-1], 1)
        return lambda operands: _gather_nd(
            (operands[0].unsqueeze(count), operands[1].new_zeros(shape)), *inner_options
        )
    plan = make_plan(op, describe(input, None, index), index.shape[:-1], count, count, depth)
    return _steps(replace(plan, columns=True), index, policy, fill_value)
