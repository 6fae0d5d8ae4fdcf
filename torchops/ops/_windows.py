"""Reading and writing a window that starts at a different place in each row."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchops import _arguments, _bounds, _routes, _runtime, _shapes, _sharded
from torchops._arguments import Integers, Number, TensorLike
from torchops._bounds import ReadPolicy, WritePolicy
from torchops._portable import indexing, windows
from torchops._shapes import Dims, Shape


def batch_slice(
    input: Tensor,
    starts: TensorLike,
    size: Integers,
    dim: Integers = 1,
    *,
    out_of_range: ReadPolicy = "raise",
    fill_value: Number = 0,
) -> Tensor:
    """Cut a window of one size from each row, each at its own start.

    ``result[b] = input[b].narrow(dim - 1, starts[b], size)``. The result has ``input``'s rank.

    Args:
        input: A batch along dim 0, of any dtype.
        starts: Integers of shape ``(B,)``, or ``(1,)`` or ``()`` for all rows. For a crop over
            ``n`` dims, ``(B, n)`` or ``(1, n)``, with the columns in the order of ``dim``.
        size: The window's length, or a sequence of ``n`` lengths.
        dim: The dim to cut, or a sequence of ``n`` dims. Never the batch dim.
        out_of_range: What each position outside the input does: ``"raise"``, ``"fill"``,
            ``"wrap"`` or ``"clamp"``. The window's start stays where it is.
        fill_value: What ``"fill"`` reads. It passes no gradient.

    Example:
        >>> x = torch.tensor([[10, 20, 30], [40, 50, 60]])
        >>> torchops.batch_slice(x, [0, 1], 2)
        tensor([[10, 20],
                [50, 60]])
        >>> torchops.batch_slice(x, [-1, 2], 2, out_of_range="fill")
        tensor([[ 0, 10],
                [60,  0]])
    """
    op = "batch_slice"
    _arguments.data(op, "input", input)
    _arguments.option(op, "out_of_range", out_of_range, _bounds.READ_POLICIES)
    fill = _arguments.number(op, "fill_value", fill_value, input.dtype)
    given, given_dims = _checked_starts(op, input, starts, dim)
    given_sizes = _arguments.sizes(op, size, len(given_dims))
    if _sharded.is_sharded(input):
        return _sharded.on_shards(
            lambda x, s: batch_slice(x, s, size, dim, out_of_range=out_of_range, fill_value=fill),
            [(input, 0), (given, 0)],
            0,
        )
    shape = _shapes.resized(input.shape, given_dims, given_sizes)
    dims, firsts, sizes = _place(op, input, given, given_dims, shape, out_of_range, "fill")
    if out_of_range == "raise" or 0 in sizes or shape[0] == 0:
        return _routes.for_windows(input, firsts, sizes).read(input, firsts, sizes, dims)

    positions, inside = _resolve(input.shape, firsts, sizes, dims, out_of_range)
    if 0 in [input.shape[d] for d in dims]:
        input = indexing.with_spare(input, dims)
    call = windows.as_gather(input, positions, dims)
    result = windows.from_gather(_routes.for_gather(*call).gather(*call), dims)
    keep = windows.inside_all(inside, dims, input.ndim)
    return result if keep is None else indexing.where(keep, result, fill)


def batch_slice_update(
    input: Tensor,
    starts: TensorLike,
    updates: Tensor,
    dim: Integers = 1,
    *,
    out_of_range: WritePolicy = "raise",
) -> Tensor:
    """Return a copy of ``input`` with ``updates`` in the windows that :func:`batch_slice` reads.

    ``result[b].narrow(dim - 1, starts[b], updates.shape[dim]) = updates[b]``.

    Args:
        input: A batch along dim 0, of any dtype. It is not changed.
        starts: As in :func:`batch_slice`.
        updates: The windows' new contents: a tensor like the one :func:`batch_slice` returns.
        dim: The window's dim, or a sequence of dims. Never the batch dim.
        out_of_range: What each position outside the input does: ``"raise"``, ``"drop"`` or
            ``"wrap"``. ``"wrap"`` makes a ring buffer, and refuses a write longer than the ring.

    Example:
        >>> ring = torch.zeros(2, 3, dtype=torch.int64)
        >>> new = torch.tensor([[1, 2], [3, 4]])
        >>> torchops.batch_slice_update(ring, [0, 2], new, out_of_range="wrap")
        tensor([[1, 2, 0],
                [4, 0, 3]])
    """
    return _update("batch_slice_update", input, starts, updates, dim, out_of_range, False)


def batch_slice_update_(
    input: Tensor,
    starts: TensorLike,
    updates: Tensor,
    dim: Integers = 1,
    *,
    out_of_range: WritePolicy = "raise",
) -> Tensor:
    """:func:`batch_slice_update` in place: the write into a key-value cache.

    It returns ``input``, and touches only the windows, however large the cache is. A refused call
    has written nothing. ``updates`` may share memory with ``input``.

    Example:
        >>> cache = torch.zeros(2, 3)
        >>> torchops.batch_slice_update_(cache, [0, 2], torch.tensor([[7.0], [8.0]]))
        tensor([[7., 0., 0.],
                [0., 0., 8.]])
    """
    return _update("batch_slice_update_", input, starts, updates, dim, out_of_range, True)


class _Window(NamedTuple):
    """A window with its dims ascending."""

    dims: Dims
    starts: list[Tensor]
    sizes: list[int]


def _checked_starts(
    op: str, input: Tensor, starts: TensorLike, dim: Integers
) -> tuple[Tensor, Dims]:
    dims = _arguments.dims(op, dim, input.shape)
    if 0 in dims:
        raise ValueError(
            f"{op}: dim 0 of input {tuple(input.shape)} is the batch dim, and has no window. "
            "Pass a later dim, or add a batch dim with input[None]."
        )
    given = _arguments.positions(op, "starts", starts, input.device)
    columns = len(dims) if _arguments.is_sequence(dim) else None
    _arguments.per_row(op, "starts", given, input.shape[0], columns)
    return given if columns is None or given.ndim == 2 else given.view(0, columns), dims


def _place(
    op: str, input: Tensor, starts: Tensor, dims: Dims, window: Shape, policy: str, fix: str
) -> _Window:
    """Check a window of shape ``window`` against the input. ``fix`` is "fill" or "drop"."""
    shape, ordered, firsts = input.shape, tuple(sorted(dims)), []
    sizes = [window[dim] for dim in ordered]
    has_positions = shape[0] != 0 and 0 not in sizes
    for dim in ordered:
        column = dims.index(dim) if starts.ndim == 2 else None
        first = starts if column is None else starts[:, column]
        if has_positions and policy != fix:
            _check_length(op, shape, dim, window[dim], policy, fix)
        if has_positions and policy == "raise":
            first = _check_start(op, shape, dim, window[dim], first, column, fix)
        firsts.append(first if first.ndim else first.unsqueeze(0))
    if (policy != "raise" or not has_positions) and not _runtime.is_traced():
        _shapes.check_affordable(op, window, input.element_size(), "the window's size")
    return _Window(ordered, firsts, sizes)


def _check_length(op: str, input: Shape, dim: int, length: int, policy: str, fix: str) -> None:
    if policy == "wrap" and fix == "drop" and length > input[dim]:
        raise ValueError(
            f"{op}: a write of length {length} would overwrite itself in the ring at dim {dim} of "
            f"input {tuple(input)}. Write only the last {input[dim]} positions."
        )
    if input[dim] == 0 or (policy == "raise" and length > input[dim]):
        raise IndexError(
            f"{op}: a window of size {length} does not fit dim {dim} of input {tuple(input)}. "
            f'Make it smaller, or pass out_of_range="{fix}".'
        )


def _check_start(
    op: str, input: Shape, dim: int, length: int, starts: Tensor, column: int | None, fix: str
) -> Tensor:
    return _bounds.require_range(
        starts,
        input[dim] - length,
        f'{op}: a window is out of range. To let it overhang, pass out_of_range="{fix}".',
        lambda at: IndexError(
            f"{op}: {_bounds.subscript('starts', at if column is None else [*at, column])} is "
            f"{int(starts[tuple(at)])}, but a window of size {length} in dim {dim} of input "
            f"{tuple(input)} must start within 0..{input[dim] - length}. "
            f'To let it overhang, pass out_of_range="{fix}".'
        ),
    )


def _resolve(
    input: Shape, starts: list[Tensor], sizes: Shape, dims: Dims, policy: str
) -> tuple[list[Tensor], list[Tensor | None]]:
    """Each dim's positions under ``policy``, and which of them are inside the input."""
    positions, inside = [], []
    for start, size, dim in zip(starts, sizes, dims, strict=True):
        # A far start comes close first, so that adding to it cannot overflow.
        if policy == "wrap":
            near = _bounds.resolve(start, input[dim], policy)[0]
        else:
            near = start.clamp(-size, input[dim])
        usable, ok = _bounds.resolve(windows.positions_from([near], [size])[0], input[dim], policy)
        positions.append(usable)
        inside.append(ok)
    return positions, inside


def _update(
    op: str,
    input: Tensor,
    starts: TensorLike,
    updates: Tensor,
    dim: Integers,
    policy: str,
    in_place: bool,
) -> Tensor:
    _arguments.data(op, "input", input)
    _arguments.data_like(op, "updates", updates, "input", input)
    _arguments.option(op, "out_of_range", policy, _bounds.WRITE_POLICIES)
    given, given_dims = _checked_starts(op, input, starts, dim)
    shape = input.shape
    if updates.ndim != len(shape) or any(
        [d not in given_dims and size != shape[d] for d, size in enumerate(updates.shape)]
    ):
        raise ValueError(
            f"{op}: updates {tuple(updates.shape)} must have the shape of input {tuple(shape)} in "
            f"all dims but {given_dims}. Nothing broadcasts: use unsqueeze or expand."
        )
    dims, firsts, sizes = _place(op, input, given, given_dims, updates.shape, policy, "drop")
    if in_place:
        _arguments.writable(op, "input", input)
    if in_place or torch.compiler.is_compiling():  # a compiler may choose to write in place
        updates = _arguments.apart_from(updates, input)

    if policy == "raise" or 0 in sizes or shape[0] == 0:
        route = _routes.for_windows(input, firsts, sizes, updates)
        return route.write(input, firsts, updates, dims, in_place)
    if policy == "drop":
        return _write_overlap(input, _Window(dims, firsts, sizes), updates, in_place)
    positions = _resolve(shape, firsts, sizes, dims, policy)[0]
    return windows.write_at(input, positions, updates, dims, in_place)


def _write_overlap(input: Tensor, window: _Window, updates: Tensor, in_place: bool) -> Tensor:
    """Write the part of each window that is inside the input, with no shape that depends on it.

    A stand-in window that lies wholly inside covers that part. It takes the updates where the two
    overlap, and the input's own values elsewhere.
    """
    targets, sources, inside = [], [], []
    for dim, start, size in zip(*window, strict=True):
        room = input.shape[dim]
        length = _runtime.shortest([size, room])
        start = start.clamp(-size, room)
        (target,) = windows.positions_from([start.clamp(0, room - length)], [length])
        source, ok = _bounds.resolve(target - start.unsqueeze(1), size, "drop")
        targets.append(target)
        sources.append(source)
        inside.append(ok)
    values = windows.read_at(updates, sources, window.dims)
    live = windows.inside_all(inside, window.dims, input.ndim)
    return windows.write_at(input, targets, values, window.dims, in_place, live)
