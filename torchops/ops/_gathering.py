"""Reading entries of each row by index."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from torchops._core import arguments, bounds, checks, masks, plan_cache
from torchops._core.arguments import Integer, Number, TensorLike
from torchops._core.bounds import ReadPolicy
from torchops._core.dtensors import is_dtensor
from torchops._core.kernels import describe
from torchops._core.public import public
from torchops._gather import call
from torchops._gather.plan import (
    LIKE_TORCH_GATHER,
    GatherPlan,
    check_has_entries,
    count_batch_dims,
    make_plan,
)
from torchops._sharding import indexing as sharding


@public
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
    options = "batch_gathering", dim, batch_dims, out_of_range, fill_value, ignore_index
    return _gather(_plan, _convert, input, indices, options)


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
    options = "gathering", dim, 0, out_of_range, fill_value, ignore_index
    return _gather(_plan, _convert, input, indices, options)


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
    options = "batch_gathering_nd", batch_dims, out_of_range, fill_value
    return _gather(_plan_coordinates, _convert_coordinates, input, indices, options)


@public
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
    checks.check_dense(op, "input", input)
    first = arguments.dim(op, dim, input.shape)
    mask_tensor = masks.as_tensor(op, mask)
    if mask_tensor.ndim == 0 or mask_tensor.shape != input.shape[first : first + mask_tensor.ndim]:
        raise ValueError(
            f"{op}: mask {tuple(mask_tensor.shape)} must have the sizes of one or more dims of "
            f"input {tuple(input.shape)}, from dim {first} on. Check dim, or expand the mask."
        )
    if is_dtensor(input):
        return sharding.read_where(op, input, mask_tensor, first)
    return call.read_where(op, input, mask_tensor, first)


def _gather(
    make: Callable[..., GatherPlan],
    convert: Callable[..., Sequence[Tensor]],
    input: Tensor,
    indices: TensorLike,
    options: Sequence[Any],
) -> Tensor:
    """Look up or ``make`` the plan of a gather, and run it."""
    plan, operands = plan_cache.lookup(make, convert, (input, indices), options)
    if plan.route == "traced" and is_dtensor(input):
        return sharding.gather(plan, operands, user_indices=indices)
    return call.gather(plan, operands)


def _convert(operands: Sequence[Any], op: str, dim: object, *_: object) -> tuple[Tensor, Tensor]:
    input, indices = operands
    checks.check_dense(op, "input", input)
    if isinstance(indices, int) and arguments.has_dims(dim):
        raise TypeError(
            f"{op}: indices is the number {indices} and dim holds indices, which is PyTorch's "
            f"order of the arguments. Call {op}(input, indices, dim={indices}). "
            + (LIKE_TORCH_GATHER if op == "batch_gathering" else "It is like torch.index_select.")
        )
    return input, arguments.positions(op, "indices", indices)


def _plan(operands: Sequence[Tensor], op: str, *options: Any) -> GatherPlan:
    (input, index), (dim, batch_dims, policy, fill_value, ignore_index) = operands, options
    plan = make_plan(op, describe(input, None, index), index.shape, dim, batch_dims)
    plan.ignored = arguments.ignore_index(op, ignore_index)
    return _with_policy(plan, index, policy, fill_value)


def _convert_coordinates(
    operands: Sequence[Any], op: str, batch_dims: Integer, *_: object
) -> tuple[Tensor, Tensor]:
    """Convert the arguments of ``batch_gathering_nd``.

    No coordinates at all select the whole row. They become a 0 into a new dim of size 1.
    """
    input, index = _convert(operands, op, None)
    if index.ndim == 0:
        raise ValueError(f"{op}: indices is a scalar. Give it a last dim that holds coordinates.")
    if index.shape[-1] == 0:
        count = count_batch_dims(op, batch_dims, index.shape, index.ndim - 1)
        if count <= input.ndim:
            return input.unsqueeze(count), index.new_zeros((*index.shape[:-1], 1))
    return input, index


def _plan_coordinates(operands: Sequence[Tensor], op: str, *options: Any) -> GatherPlan:
    (input, index), (batch_dims, policy, fill_value) = operands, options
    count, depth = count_batch_dims(op, batch_dims, index.shape, index.ndim - 1), index.shape[-1]
    if count + depth > input.ndim:
        raise ValueError(
            f"{op}: indices {tuple(index.shape)} hold {depth} coordinates after {count} batch "
            f"dims, but input {tuple(input.shape)} has only {input.ndim} dims. "
            "Put the coordinates in the last dim of indices."
        )
    plan = make_plan(op, describe(input, None, index), index.shape[:-1], count, count, depth)
    plan.columns = True
    return _with_policy(plan, index, policy, fill_value)


def _with_policy(plan: GatherPlan, index: Tensor, policy: str, fill_value: Number) -> GatherPlan:
    """Check ``out_of_range`` and ``fill_value``, and complete the plan with them."""
    arguments.check_choice(plan.op, "out_of_range", policy, bounds.READ_POLICIES)
    plan.policy, plan.fill = policy, arguments.number(plan.op, "fill_value", fill_value, plan.dtype)
    check_has_entries(plan, "fill")
    plan.unchecked = call.may_skip_check(plan, index.device)
    return plan
