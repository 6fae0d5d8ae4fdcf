"""The steps around a window's kernel: checking the starts, and ``out_of_range``."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchops._core import arguments, bounds, masks, runtime, tensors
from torchops._core.arguments import Scalar
from torchops._gather import call as gathers
from torchops._slices import kernels, portable
from torchops._slices.plan import Plan


def read(plan: Plan, fill: Scalar, operands: Sequence[Any]) -> Tensor:
    (input, given, lengths, _), policy = operands, plan.policy
    given, rooms = (given, None) if lengths is None else _checked_rooms(given, lengths, plan)
    # On an accelerator, a gather along one dim is its own check.
    trusted = not given.is_cpu and plan.route == "eager" and len(plan.dims) == 1
    trusted = trusted and 0 not in plan.shape and bounds.gather_checks(plan.device)
    starts = _starts(given, plan, "fill" if policy == "raise" and not trusted else None)
    if policy == "raise" or not plan.has_positions:
        return kernels.READ.run(plan, input, starts, plan)

    positions, inside = _resolve(starts, plan, rooms)
    if any([plan.shape[dim] == 0 for dim in plan.dims]):
        input = tensors.with_spare(input, plan.dims)
    source, coordinates = portable.as_gather(input, positions, plan.dims)
    gathered = gathers.read(source, coordinates, plan.dims[0], 1)
    result = portable.from_gather(gathered, plan.dims, plan.count is not None)
    keep = portable.inside_all(inside, plan.dims, input.ndim)
    return result if keep is None else tensors.where(keep, result, fill)


def _checked_rooms(starts: Tensor, given: Tensor, plan: Plan) -> tuple[Tensor, list[Tensor]]:
    """Return the checked starts, and each row's length in each window dim.

    The lengths are on the input's device, and broadcast against the starts of one dim.
    """
    flat, rooms = len(plan.dims) == 1 and given.ndim < 2, []
    arguments.check_per_row(
        plan.op, "lengths", given.shape, plan.shape[0], None if flat else len(plan.dims)
    )
    given = given if flat else given.reshape(given.shape[0], len(plan.dims))
    for number, dim in enumerate(plan.dims):
        column = None if flat else plan.columns[number] or 0
        room = masks.check_lengths(
            plan.op, given, plan.shape[dim], column, shape=plan.shape, dims=plan.dims
        ).flatten()
        room = room if plan.count is None else room.unsqueeze(1)
        if plan.policy != "fill" and plan.has_positions:
            starts = _check_room(starts, room, plan, number)
        rooms.append(arguments.on_device(plan.op, "lengths", room, plan.device))
    return starts, rooms


def _overhang_advice(policy: str, start: Tensor | None = None) -> str:
    """Name the fixes for a window that does not fit. Under a trace its ``start`` is unknown."""
    advice = f'To let it overhang, pass out_of_range="{policy}".'
    if start is None or start < 0:
        return f"{advice} {bounds.COUNT_FROM_END}"
    return advice


def _check_room(given: Tensor, room: Tensor, plan: Plan, number: int) -> Tensor:
    dim, size, column = plan.dims[number], plan.sizes[number], plan.columns[number]
    start = given if column is None else given.select(-1, column)
    if start.device != room.device:
        start, room = (
            arguments.on_device(plan.op, "lengths", t, plan.device) for t in (start, room)
        )
    start, room = torch.broadcast_tensors(start, room)
    return bounds.require_for(
        given,
        (start >= 0) & (start <= room - size) if plan.policy == "raise" else room > 0,
        f"{plan.op}: a window does not fit its row's length. {_overhang_advice('fill')}",
        lambda at: IndexError(
            f"{plan.op}: a window of size {size} from {int(start[tuple(at)])} does not fit row "
            f"{at[0]}, whose length in dim {dim} is {int(room[tuple(at)])}. "
            + _overhang_advice("fill", start[tuple(at)])
        ),
    )


def write(plan: Plan, in_place: bool, operands: Sequence[Any]) -> Tensor:
    (input, given, lengths, updates), policy = operands, plan.policy
    starts = _starts(given, plan, "drop" if policy == "raise" and lengths is None else None)
    if lengths is not None:
        lengths = _checked_lengths(given, lengths, plan)
    if in_place or runtime.is_compiling():  # a compiler may choose to write in place
        updates = tensors.copy_if_aliased(updates, input)

    if not plan.has_positions or (policy == "raise" and lengths is None):
        return kernels.WRITE.run(plan, input, starts, updates, plan, in_place)
    if policy != "wrap" or plan.shape[plan.dims[0]] == 0:
        return _write_overlap((input, starts, lengths, updates), plan, in_place)
    if lengths is None:
        positions = _resolve(starts, plan)[0]
        return portable.write_at(input, positions, updates, plan.dims, in_place)
    return _write_ragged_ring(input, starts[0], updates, lengths, plan, in_place)


def _starts(given: Tensor, plan: Plan, fix: str | None) -> list[Tensor]:
    """Each dim's starts on the input's device. With a ``fix`` to suggest, they are checked."""
    if not given.is_cpu:
        arguments.check_same_device(plan.op, "starts", given, "input", plan.device)
    starts = []
    for dim, size, column in zip(plan.dims, plan.sizes, plan.columns, strict=True):
        start = given if column is None else given.select(-1, column)
        if fix is not None and plan.has_positions:
            start = _check_start(start, plan, dim, size, column, fix)
        if plan.route != "cpu":
            start = arguments.on_device(plan.op, "starts", start, plan.device)
        starts.append(start if start.ndim else start.unsqueeze(0))
    return starts


def _check_start(
    starts: Tensor, plan: Plan, dim: int, size: int, column: int | None, fix: str
) -> Tensor:
    highest = plan.shape[dim] - size
    if plan.route == "cpu" and bounds.are_within(starts, highest):
        return starts
    return bounds.require_range(
        starts,
        highest,
        f"{plan.op}: a window is out of range. {_overhang_advice(fix)}",
        lambda at: IndexError(
            f"{plan.op}: {bounds.subscript('starts', at if column is None else [*at, column])} is "
            f"{int(starts[tuple(at)])}, but a window of size {size} in dim {dim} of input "
            f"{tuple(plan.shape)} must start within 0..{highest}. "
            + _overhang_advice(fix, starts[tuple(at)])
        ),
    )


def _checked_lengths(starts: Tensor, given: Tensor, plan: Plan) -> Tensor:
    """A ragged write's lengths as ``(rows, 1)`` on the input's device."""
    (dim,), (size,) = plan.dims, plan.sizes
    room = plan.shape[dim]
    arguments.check_per_row(plan.op, "lengths", given.shape, plan.shape[0], None)
    lengths = masks.check_lengths(plan.op, given, size).flatten()
    moved = arguments.on_device(plan.op, "lengths", lengths, plan.device)
    if plan.policy == "wrap" and plan.has_positions:
        moved = bounds.require_for(
            moved,
            lengths <= room,
            f"{plan.op}: a write would overwrite itself in the ring.",
            lambda at: ValueError(
                f"{plan.op}: lengths{at} is {int(lengths[at[0]])}, so the write would overwrite "
                f"itself in the ring at dim {dim} of {tuple(plan.shape)}. Write only that row's "
                f"last {room} values, and advance its start by {int(lengths[at[0]]) - room}."
            ),
        )
    if plan.policy == "raise" and plan.has_positions:
        first, count = starts.flatten(), lengths
        if first.device != count.device:
            first, count = arguments.on_device(plan.op, "starts", first, plan.device), moved
        first, count = torch.broadcast_tensors(first, count)
        moved = bounds.require_for(
            moved,
            (count == 0) | ((first >= 0) & (first <= room - count)),
            f"{plan.op}: a window is out of range. {_overhang_advice('drop')}",
            lambda at: IndexError(
                f"{plan.op}: starts{at} is {int(first[at[0]])}, but {int(count[at[0]])} "
                f"positions from there do not fit dim {dim} of input {tuple(plan.shape)}. "
                + _overhang_advice("drop", first[at[0]])
            ),
        )
    return moved.unsqueeze(1)


def _resolve(
    starts: list[Tensor], plan: Plan, rooms: list[Tensor] | None = None
) -> tuple[list[Tensor], list[Tensor | None]]:
    """Each dim's positions under ``policy``, and which of them are inside the input."""
    positions, inside = [], []
    for number, (start, size) in enumerate(zip(starts, plan.sizes, strict=True)):
        padded = plan.shape[plan.dims[number]]
        room: Any = padded if rooms is None else rooms[number].unsqueeze(-1)
        # A far start comes close first, so that adding to it cannot overflow.
        if plan.policy in bounds.PERIODIC:
            near = bounds.within_period(start.unsqueeze(-1), room, plan.policy)
        else:
            near = start.unsqueeze(-1).clamp(-size, padded)
        usable, ok = bounds.resolve(
            near + torch.arange(size, device=start.device), room, plan.policy
        )
        positions.append(usable)
        inside.append(ok)
    return positions, inside


def _write_overlap(operands: Sequence[Any], plan: Plan, in_place: bool) -> Tensor:
    """Write the part of each window that is inside the input, with no shape that depends on it.

    A stand-in window that lies wholly inside covers that part. It takes the updates where the two
    overlap, and the input's own values elsewhere.
    """
    (input, starts, lengths, updates), targets, sources, inside = operands, [], [], []
    for dim, start, size in zip(plan.dims, starts, plan.sizes, strict=True):
        room = plan.shape[dim]
        length = runtime.shortest([size, room])
        start = start.clamp(-size, room)
        (target,) = portable.positions_from([start.clamp(0, room - length)], [length])
        source, ok = bounds.resolve(target - start.unsqueeze(1), size, "drop")
        targets.append(target)
        sources.append(source)
        inside.append(ok if lengths is None else bounds.both(ok, source < lengths))
    values = portable.read_at(updates, sources, plan.dims)
    live = portable.inside_all(inside, plan.dims, input.ndim)
    return portable.write_at(input, targets, values, plan.dims, in_place, live)


def _write_ragged_ring(
    input: Tensor, start: Tensor, updates: Tensor, lengths: Tensor, plan: Plan, in_place: bool
) -> Tensor:
    """The padded updates may be longer than the ring, though no row's own are."""
    (dim,), room = plan.dims, plan.shape[plan.dims[0]]
    steps = torch.arange(runtime.shortest([plan.sizes[0], room]), device=plan.device)
    near = bounds.within_period(start, room, "wrap")
    positions = bounds.within_period(near.unsqueeze(1) + steps, room, "wrap")
    live = portable.inside_all([steps < lengths], plan.dims, input.ndim)
    values = portable.read_at(updates, [steps.unsqueeze(0)], (dim,))
    return portable.write_at(input, [positions], values, plan.dims, in_place, live)
