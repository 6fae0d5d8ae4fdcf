"""Reading and writing a window that starts at a different place in each row."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torchops._core import arguments, bounds, checks, plan_cache
from torchops._core.arguments import Integers, Number, TensorLike
from torchops._core.bounds import ReadPolicy, WritePolicy
from torchops._core.dtensors import is_dtensor
from torchops._core.public import public
from torchops._sharding import indexing as sharding
from torchops._slices import call
from torchops._slices.plan import WindowPlan, make_plan


@public
def batch_slice(
    input: Tensor,
    starts: TensorLike,
    size: Integers,
    dim: Integers = 1,
    *,
    out_of_range: ReadPolicy = "raise",
    fill_value: Number = 0,
    lengths: TensorLike | None = None,
) -> Tensor:
    """Cut a window of one size from each row of a batch, each at its own start.

    An input ``(B, T, C)`` with starts ``(B,)`` gives ``(B, size, C)``, where
    ``result[b, i, c] = input[b, starts[b] + i, c]``. For ``(B, C, T)``, pass ``dim=-1``.

    Args:
        input: A batch along dim 0, of any dtype.
        starts: Where each row's window starts: integers ``(B,)``, or ``(1,)`` or one number for all
            rows. For a crop over ``n`` dims, they are ``(B, n)`` or ``(1, n)``, with the columns in
            the order of ``dim``. With ``(B, K, n)``, each row gives ``K`` windows.
        size: The window's length, or a sequence of ``n`` lengths for a crop.
        dim: The dim to cut, or a sequence of ``n`` dims for a crop. It is never the batch dim.
            Default: 1.
        out_of_range: What each position outside the input does: ``"raise"``, ``"fill"``,
            ``"wrap"``, ``"clamp"``, ``"reflect"`` or ``"symmetric"``. The start stays where it is.
            See :ref:`indices`. Default: ``"raise"``.
        fill_value: What ``"fill"`` reads. It passes no gradient. Default: 0.
        lengths: Each row's size without its padding: ``(B,)``, or ``(B, n)`` with the columns in
            the order of ``dim``. ``out_of_range`` then applies from there on, so padding is never
            read. A row of length 0 needs ``"fill"``. By default, no row has padding.

    Returns:
        A new tensor of the input's dtype and shape, but with ``size`` in ``dim``. With ``K``
        windows for each row, it has a new dim 1 of size ``K``.

    Example:
        >>> x = torch.tensor([[10, 20, 30], [40, 50, 60]])
        >>> torchops.batch_slice(x, [0, 1], 2)
        tensor([[10, 20],
                [50, 60]])

        A start of -1 lies before the row, and does not count from the end:

        >>> torchops.batch_slice(x, [-1, 2], 2, out_of_range="fill")
        tensor([[ 0, 10],
                [60,  0]])
    """
    options = "batch_slice", size, dim, out_of_range, fill_value
    plan, operands = plan_cache.lookup(
        _plan_read, _convert, (input, starts, lengths, None), options
    )
    if plan.route == "traced" and is_dtensor(input):
        return sharding.read_windows(plan, operands, user_starts=starts)
    return call.read(plan, operands)


@public
def batch_slice_update(
    input: Tensor,
    starts: TensorLike,
    updates: Tensor,
    dim: Integers = 1,
    *,
    out_of_range: WritePolicy = "raise",
    lengths: TensorLike | None = None,
) -> Tensor:
    """Write a window into each row of a batch at its own start, and return the result as a copy.

    An input ``(B, T, C)`` with starts ``(B,)`` takes updates ``(B, K, C)``, where
    ``result[b, starts[b] + k, c] = updates[b, k, c]``. These are the places that
    :func:`batch_slice` reads.

    Args:
        input: A batch along dim 0, of any dtype. It is not changed.
        starts: Where each row's window starts: integers ``(B,)``, or ``(1,)`` or one number for all
            rows. For a crop over ``n`` dims, they are ``(B, n)`` or ``(1, n)``, with the columns in
            the order of ``dim``.
        updates: The windows' new contents. It has the input's dtype, and its shape in every dim but
            ``dim``.
        dim: The window's dim, or a sequence of ``n`` dims for a crop. It is never the batch dim.
            Default: 1.
        out_of_range: What each position outside the input does: ``"raise"``, ``"drop"`` or
            ``"wrap"``. ``"wrap"`` makes a ring buffer, and refuses a write that is longer than the
            ring. Default: ``"raise"``.
        lengths: Integers ``(B,)``, for a ragged write along one dim. Only the first ``lengths[b]``
            positions of ``updates[b]`` are written, and only those are checked. By default, all are
            written.

    Returns:
        A new tensor of the input's shape and dtype.

    Example:
        >>> x, new = torch.zeros(2, 3, dtype=torch.int64), torch.tensor([[1, 2], [3, 4]])
        >>> torchops.batch_slice_update(x, [0, 1], new)
        tensor([[1, 2, 0],
                [0, 3, 4]])

        In a ring buffer, a write goes on at the start of its row:

        >>> torchops.batch_slice_update(x, [0, 2], new, out_of_range="wrap")
        tensor([[1, 2, 0],
                [4, 0, 3]])
    """
    operands = input, starts, lengths, updates
    return _write("batch_slice_update", operands, dim, out_of_range, in_place=False)


@public
def batch_slice_update_(
    input: Tensor,
    starts: TensorLike,
    updates: Tensor,
    dim: Integers = 1,
    *,
    out_of_range: WritePolicy = "raise",
    lengths: TensorLike | None = None,
) -> Tensor:
    """Write a window into each row of a batch at its own start, in place.

    An input ``(B, T, C)`` with starts ``(B,)`` takes updates ``(B, K, C)``, where
    ``input[b, starts[b] + k, c] = updates[b, k, c]``. These are the places that :func:`batch_slice`
    reads.

    This is the write into a key-value cache. It touches only the windows, however large the cache
    is. A refused call has written nothing, and ``updates`` may share memory with ``input``.

    Args:
        input: The batch to write into, along dim 0 and of any dtype.
        starts: Where each row's window starts: integers ``(B,)``, or ``(1,)`` or one number for all
            rows. For a crop over ``n`` dims, they are ``(B, n)`` or ``(1, n)``, with the columns in
            the order of ``dim``.
        updates: The windows' new contents. It has the input's dtype, and its shape in every dim but
            ``dim``.
        dim: The window's dim, or a sequence of ``n`` dims for a crop. It is never the batch dim.
            Default: 1.
        out_of_range: What each position outside the input does: ``"raise"``, ``"drop"`` or
            ``"wrap"``. ``"wrap"`` makes a ring buffer, and refuses a write that is longer than the
            ring. Default: ``"raise"``.
        lengths: Integers ``(B,)``, for a ragged write along one dim. Only the first ``lengths[b]``
            positions of ``updates[b]`` are written, and only those are checked. By default, all are
            written.

    Returns:
        ``input`` itself.

    Example:
        >>> cache = torch.zeros(2, 3)
        >>> torchops.batch_slice_update_(cache, [0, 2], torch.tensor([[7.0], [8.0]]))
        tensor([[7., 0., 0.],
                [0., 0., 8.]])
    """
    operands = input, starts, lengths, updates
    return _write("batch_slice_update_", operands, dim, out_of_range, in_place=True)


def _write(op: str, operands: Sequence[Any], dim: Integers, policy: str, in_place: bool) -> Tensor:
    """Look up or make the plan of a write, and run it."""
    plan, converted = plan_cache.lookup(
        _plan_write, _convert, operands, (op, dim, policy, in_place)
    )
    if plan.route == "traced" and is_dtensor(operands[0]):
        return sharding.write_windows(plan, in_place, converted, user_starts=operands[1])
    return call.write(plan, in_place, converted)


def _check_order(op: str, input: Tensor, starts: Any, updates: Any) -> None:
    """Refuse updates that come before the starts, as they do in JAX's ``dynamic_update_slice``."""

    def fits_input(value: Any) -> bool:
        return isinstance(value, Tensor) and value.dtype == input.dtype and value.ndim == input.ndim

    holds_starts = arguments.is_integer_tensor(updates) or not isinstance(updates, Tensor)
    # Integers of the input's rank may be the starts of a crop, whose updates then have that rank.
    may_be_crop = arguments.is_integer_tensor(starts) and getattr(updates, "ndim", 0) == input.ndim
    if fits_input(starts) and holds_starts and not may_be_crop:
        raise TypeError(
            f"{op}: starts {tuple(starts.shape)} has the dtype and rank of input, and updates does "
            f"not, so the two look swapped. Call {op}(input, starts, updates, dim)."
        )


def _convert(operands: Sequence[Any], op: str, *_: object) -> list[Tensor | None]:
    input, starts, lengths, updates = operands
    checks.check_dense(op, "input", input)
    if op != "batch_slice":
        _check_order(op, input, starts, updates)
        checks.check_like(op, "updates", updates, "input", input)
    ends = None if lengths is None else arguments.positions(op, "lengths", lengths)
    return [input, arguments.positions(op, "starts", starts), ends, updates]


def _plan_read(operands: Sequence[Tensor], op: str, *options: Any) -> WindowPlan:
    size, dim, policy, fill_value = options
    arguments.check_choice(op, "out_of_range", policy, bounds.READ_POLICIES)
    fill = arguments.number(op, "fill_value", fill_value, operands[0].dtype)
    plan = make_plan(op, operands, dim, size, policy)
    plan.fill = fill
    return plan


def _plan_write(
    operands: Sequence[Tensor], op: str, dim: Integers, policy: str, in_place: bool
) -> WindowPlan:
    arguments.check_choice(op, "out_of_range", policy, bounds.WRITE_POLICIES)
    if in_place:
        checks.check_writable(op, "input", operands[0])
    return make_plan(op, operands, dim, None, policy)
