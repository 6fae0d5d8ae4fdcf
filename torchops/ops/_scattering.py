"""Writing entries of each row by index."""

from collections.abc import Sequence
from typing import Any, Literal

from torch import Tensor

from torchops._core import arguments, bounds, checks, plan_cache
from torchops._core.arguments import Integer, Number, TensorLike
from torchops._core.bounds import WritePolicy
from torchops._core.dtensors import is_dtensor
from torchops._core.kernels import describe
from torchops._core.public import public
from torchops._gather import call
from torchops._gather.plan import (
    LIKE_TORCH_GATHER,
    GatherPlan,
    check_has_entries,
    check_updates,
    make_plan,
)
from torchops._sharding import indexing as sharding


@public
def batch_scattering(
    input: Tensor,
    indices: TensorLike,
    updates: Tensor | Number,
    dim: Integer | None = None,
    batch_dims: Integer | None = None,
    *,
    reduce: Literal["sum", "amax", "amin"] | None = None,
    out_of_range: WritePolicy = "raise",
    ignore_index: Integer | None = None,
) -> Tensor:
    """Write into each row of a batch at its own indices, and return the result as a copy.

    An input ``(B, T, C)`` at indices ``(B, K)`` takes updates ``(B, K, C)``, where
    ``result[b, indices[b, k], c] = updates[b, k, c]``. These are the places that
    :func:`batch_gathering` reads.

    Args:
        input: The batch to start from. It is not changed.
        indices: Integer positions along ``dim``, such as ``(B,)`` or ``(B, K)``. A batch dim of
            size 1 broadcasts. If ``input`` has such a dim, its one row takes every row's writes.
        updates: A Python number, or a tensor of the input's dtype, such as ``(B, K, C)``. The
            tensor has the rank of what a gather at ``indices`` would return, and broadcasts to that
            shape.
        dim: The dim of ``input`` to index. By default, the first after the batch dims.
        batch_dims: How many leading dims ``input`` and ``indices`` share. A negative number counts
            from the end of ``indices``. The default, ``None``, means 1, but is a ``ValueError`` if
            ``dim`` is beyond 1 and ``indices`` has more than ``dim`` dims. Then pass
            ``batch_dims=dim`` to line the dims up as ``torch.scatter`` does, or pass
            ``batch_dims=1``.
        reduce: ``"sum"``, ``"amax"`` or ``"amin"`` combines all writes to a place with the input's
            own value, and ties share the gradient. The default, ``None``, overwrites. Then, on
            every device, a later update in row-major order replaces an earlier one, which gets no
            gradient.
        out_of_range: What an index outside ``0..size - 1`` does, even a negative one: ``"raise"``,
            ``"drop"`` or ``"wrap"``. See :ref:`indices`. Default: ``"raise"``.
        ignore_index: One index, such as a slot of -1, whose writes are dropped. Any other follows
            ``out_of_range``. By default there is none.

    Returns:
        A new tensor of the input's shape and dtype.

    Example:
        >>> x, updates = torch.zeros(1, 3), torch.tensor([[5.0, 6.0]])
        >>> torchops.batch_scattering(x, [[2, 0]], updates)
        tensor([[6., 0., 5.]])

        Of two writes to one place, the later wins, unless they are reduced:

        >>> torchops.batch_scattering(x, [[1, 1]], updates)
        tensor([[0., 6., 0.]])
        >>> torchops.batch_scattering(x, [[1, 1]], updates, reduce="sum")
        tensor([[ 0., 11.,  0.]])
    """
    options = dim, batch_dims, out_of_range, ignore_index, isinstance(updates, Tensor)
    return _scatter("batch_scattering", (input, indices, updates), options, reduce, in_place=False)


@public
def batch_scattering_(
    input: Tensor,
    indices: TensorLike,
    updates: Tensor | Number,
    dim: Integer | None = None,
    batch_dims: Integer | None = None,
    *,
    reduce: Literal["sum", "amax", "amin"] | None = None,
    out_of_range: WritePolicy = "raise",
    ignore_index: Integer | None = None,
) -> Tensor:
    """Write into each row of a batch at its own indices, in place.

    An input ``(B, T, C)`` at indices ``(B, K)`` takes updates ``(B, K, C)``, where
    ``input[b, indices[b, k], c] = updates[b, k, c]``. These are the places that
    :func:`batch_gathering` reads.

    This is the write into a paged key-value cache. It costs what the updates cost, however large
    the cache is. A refused call has written nothing, and ``updates`` may share memory with
    ``input``.

    Args:
        input: The batch to write into.
        indices: Integer positions along ``dim``, such as ``(B,)`` or ``(B, K)``. A batch dim of
            size 1 broadcasts. If ``input`` has such a dim, its one row takes every row's writes.
        updates: A Python number, or a tensor of the input's dtype, such as ``(B, K, C)``. The
            tensor has the rank of what a gather at ``indices`` would return, and broadcasts to that
            shape.
        dim: The dim of ``input`` to index. By default, the first after the batch dims.
        batch_dims: How many leading dims ``input`` and ``indices`` share. A negative number counts
            from the end of ``indices``. The default, ``None``, means 1, but is a ``ValueError`` if
            ``dim`` is beyond 1 and ``indices`` has more than ``dim`` dims. Then pass
            ``batch_dims=dim`` to line the dims up as ``torch.scatter`` does, or pass
            ``batch_dims=1``.
        reduce: ``"sum"``, ``"amax"`` or ``"amin"`` combines all writes to a place with the input's
            own value, and ties share the gradient. The default, ``None``, overwrites. Then, on
            every device, a later update in row-major order replaces an earlier one, which gets no
            gradient.
        out_of_range: What an index outside ``0..size - 1`` does, even a negative one: ``"raise"``,
            ``"drop"`` or ``"wrap"``. See :ref:`indices`. Default: ``"raise"``.
        ignore_index: One index, such as a slot of -1, whose writes are dropped. Any other follows
            ``out_of_range``. By default there is none.

    Returns:
        ``input`` itself.

    Example:
        >>> cache, new = torch.zeros(4), torch.tensor([7.0, 8.0])
        >>> torchops.batch_scattering_(cache, [2, -1], new, batch_dims=0, ignore_index=-1)
        tensor([0., 0., 7., 0.])
    """
    options = dim, batch_dims, out_of_range, ignore_index, isinstance(updates, Tensor)
    return _scatter("batch_scattering_", (input, indices, updates), options, reduce, in_place=True)


def _scatter(
    op: str, operands: Sequence[Any], options: Sequence[Any], reduce: str | None, in_place: bool
) -> Tensor:
    """Look up or make the plan of a scatter, and run it."""
    plan, converted = plan_cache.lookup(_plan, _convert, operands, (op, *options, reduce, in_place))
    if plan.route == "traced" and is_dtensor(operands[0]):
        return sharding.scatter(plan, reduce, in_place, converted, user_indices=operands[1])
    return call.scatter(plan, reduce, in_place, converted)


def _check_order(op: str, operands: Sequence[Any], dim: object, batch_dims: object) -> None:
    """Refuse the orders of the arguments that other libraries have, before a dtype is blamed."""
    input, indices, updates = operands
    dim_holds_updates = arguments.has_dims(dim) or isinstance(dim, float)
    if isinstance(dim, int) and batch_dims is None:  # A single index has no batch dim.
        dim_holds_updates = arguments.is_integer_tensor(updates)
    if isinstance(indices, int) and arguments.has_dims(updates) and dim_holds_updates:
        raise TypeError(
            f"{op}: indices is the number {indices} and dim holds values, which is torch.scatter's "
            f"order of the arguments. Call {op}(input, indices, updates, dim={indices}). "
            + LIKE_TORCH_GATHER
        )
    indices_hold_updates = isinstance(indices, Tensor) and indices.dtype == input.dtype
    if indices_hold_updates and input.is_floating_point() and arguments.is_integer_tensor(updates):
        raise TypeError(
            f"{op}: indices is {indices.dtype} and updates holds integers, so the two look "
            f"swapped. Call {op}(input, indices, updates)."
        )


def _convert(operands: Sequence[Any], op: str, *options: object) -> tuple[Tensor, ...]:
    input, indices, updates = operands
    checks.check_dense(op, "input", input)
    _check_order(op, operands, *options[:2])
    if not isinstance(updates, Tensor):
        updates = input.new_full((), arguments.number(op, "updates", updates, input.dtype))
    checks.check_like(op, "updates", updates, "input", input)
    return input, arguments.positions(op, "indices", indices), updates


def _plan(operands: Sequence[Tensor], op: str, *options: Any) -> GatherPlan:
    """Check a scatter's shapes and options, and return its plan."""
    input, index, updates = operands
    dim, batch_dims, policy, ignore_index, updates_is_tensor, reduce, in_place = options
    arguments.check_choice(op, "out_of_range", policy, bounds.WRITE_POLICIES)
    arguments.check_choice(op, "reduce", reduce, (None, "sum", "amax", "amin"))
    if reduce == "sum":
        checks.check_summable(op, input.dtype)
    elif reduce is not None:
        checks.check_comparable(op, input.dtype)
    if in_place:
        checks.check_writable(op, "input", input)
    plan = make_plan(op, describe(input, updates, index), index.shape, dim, batch_dims)
    plan.policy, plan.ignored = policy, arguments.ignore_index(op, ignore_index)
    if updates_is_tensor:
        check_updates(op, updates.shape, plan)
    check_has_entries(plan, "drop")
    return plan
