"""The steps around a window's kernel: checking the starts, and applying ``out_of_range``.

Windows that lie inside the input go to the kernels' tables. For any other window, the position of
each of its elements is worked out, and it is read by a gather or written by ``index_put``.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchops._core import aliasing, arguments, bounds, checks, masks, runtime, symbolic, tensors
from torchops._gather import call as gathers
from torchops._slices import kernels, portable
from torchops._slices.plan import WindowPlan


def read(plan: WindowPlan, operands: Sequence[Any]) -> Tensor:
    """Run a planned read on ``(input, starts, lengths, None)``."""
    (input, user_starts, lengths, _), policy = operands, plan.policy
    row_lengths = None
    if lengths is not None:
        user_starts, row_lengths = _checked_row_lengths(user_starts, lengths, plan)
    # On an accelerator, a gather along one dim is its own check.
    gather_checks = not user_starts.is_cpu and plan.route == "device" and len(plan.dims) == 1
    gather_checks = gather_checks and 0 not in plan.shape and bounds.gather_checks(plan.device)
    skip_policy = "fill" if policy == "raise" and not gather_checks else None
    starts = _starts_by_dim(user_starts, plan, skip_policy)
    if policy == "raise" or not plan.has_positions:
        return kernels.READ.run(plan, input, starts, plan)

    positions, inside = _positions_by_policy(starts, plan, row_lengths)
    if any([plan.shape[dim] == 0 for dim in plan.dims]):
        input = tensors.pad_one(input, plan.dims)
    source, coordinates = portable.as_gather(input, positions, plan.dims)
    gathered = gathers.read(source, coordinates, plan.dims[0], 1)
    result = portable.from_gather(gathered, plan.dims, plan.count is not None)
    keep = portable.window_mask(inside, plan.dims, input.ndim)
    return result if keep is None else tensors.where(keep, result, plan.fill)


def _checked_row_lengths(
    starts: Tensor, lengths: Tensor, plan: WindowPlan
) -> tuple[Tensor, list[Tensor]]:
    """Return the checked starts, and each row's length in each window dim.

    The lengths are on the input's device, and broadcast against the starts of one dim.
    """
    flat, row_lengths = len(plan.dims) == 1 and lengths.ndim < 2, []
    lengths = lengths if flat else lengths.reshape(lengths.shape[0], len(plan.dims))
    for number, dim in enumerate(plan.dims):
        column = None if flat else plan.columns[number] or 0
        row_length = masks.check_lengths(
            plan.op, lengths, plan.shape[dim], column, shape=plan.shape, dims=plan.dims
        ).flatten()
        row_length = row_length if plan.count is None else row_length.unsqueeze(1)
        if plan.policy != "fill" and plan.has_positions:
            starts = _check_within_row(starts, row_length, plan, number)
        row_lengths.append(arguments.to_device(plan.op, "lengths", row_length, plan.device))
    return starts, row_lengths


def _overhang_advice(policy: str, start: Tensor | None = None) -> str:
    """Name the fixes for a window that does not fit. Under a trace its ``start`` is unknown."""
    advice = f'To let it overhang, pass out_of_range="{policy}".'
    if start is None or start < 0:
        return f"{advice} {bounds.COUNT_FROM_END}"
    return advice


def _check_within_row(starts: Tensor, row_length: Tensor, plan: WindowPlan, number: int) -> Tensor:
    """Check the windows against each row's length in window dim ``number``. Return the starts."""
    dim, size, column = plan.dims[number], plan.sizes[number], plan.columns[number]
    start = starts if column is None else starts.select(-1, column)
    if start.device != row_length.device:
        start, row_length = (
            arguments.to_device(plan.op, "lengths", t, plan.device) for t in (start, row_length)
        )
    start, row_length = torch.broadcast_tensors(start, row_length)
    return bounds.require_for(
        starts,
        (start >= 0) & (start <= row_length - size) if plan.policy == "raise" else row_length > 0,
        f"{plan.op}: a window does not fit its row's length. {_overhang_advice('fill')}",
        lambda at: IndexError(
            f"{plan.op}: a window of size {size} from {int(start[tuple(at)])} does not fit row "
            f"{at[0]}, whose length in dim {dim} is {int(row_length[tuple(at)])}. "
            + _overhang_advice("fill", start[tuple(at)])
        ),
    )


def write(plan: WindowPlan, in_place: bool, operands: Sequence[Any]) -> Tensor:
    """Run a planned write on ``(input, starts, lengths, updates)``."""
    (input, user_starts, lengths, updates), policy = operands, plan.policy
    skip_policy = "drop" if policy == "raise" and lengths is None else None
    starts = _starts_by_dim(user_starts, plan, skip_policy)
    if lengths is not None:
        lengths = _checked_write_lengths(user_starts, lengths, plan)
    if in_place or runtime.in_compile_or_export():  # A compiler may choose to write in place.
        updates = aliasing.copy_if_aliased(updates, input)

    if not plan.has_positions or (policy == "raise" and lengths is None):
        return kernels.WRITE.run(plan, input, starts, updates, plan, in_place)
    if policy != "wrap" or plan.shape[plan.dims[0]] == 0:
        return _write_overlap((input, starts, lengths, updates), plan, in_place)
    if lengths is None:
        positions = _positions_by_policy(starts, plan)[0]
        return portable.write_at(input, positions, updates, plan.dims, in_place)
    return _write_ragged_ring(input, starts[0], updates, lengths, plan, in_place)


def _starts_by_dim(user_starts: Tensor, plan: WindowPlan, skip_policy: str | None) -> list[Tensor]:
    """Return the starts in each window dim, on the input's device.

    They are checked only if there is a ``skip_policy``, which the error then suggests.
    """
    if not user_starts.is_cpu:
        checks.check_same_device(plan.op, "starts", user_starts, "input", plan.device)
    starts = []
    for dim, size, column in zip(plan.dims, plan.sizes, plan.columns, strict=True):
        start = user_starts if column is None else user_starts.select(-1, column)
        if skip_policy is not None and plan.has_positions:
            start = _check_start(start, plan, dim, size, column, skip_policy)
        if plan.route != "cpu":
            start = arguments.to_device(plan.op, "starts", start, plan.device)
        starts.append(start if start.ndim else start.unsqueeze(0))
    return starts


def _check_start(
    starts: Tensor, plan: WindowPlan, dim: int, size: int, column: int | None, skip_policy: str
) -> Tensor:
    """Check that windows of ``size`` fit ``dim`` of the input, and return their starts."""
    highest = plan.shape[dim] - size
    if plan.route == "cpu" and bounds.are_within(starts, highest):
        return starts
    return bounds.require_range(
        starts,
        highest,
        f"{plan.op}: a window is out of range. {_overhang_advice(skip_policy)}",
        lambda at: IndexError(
            f"{plan.op}: {bounds.subscript('starts', at if column is None else [*at, column])} is "
            f"{int(starts[tuple(at)])}, but a window of size {size} in dim {dim} of input "
            f"{tuple(plan.shape)} must start within 0..{highest}. "
            + _overhang_advice(skip_policy, starts[tuple(at)])
        ),
    )


def _checked_write_lengths(starts: Tensor, user_lengths: Tensor, plan: WindowPlan) -> Tensor:
    """Check a ragged write, and return its lengths as ``(rows, 1)`` on the input's device."""
    (dim,), (size,) = plan.dims, plan.sizes
    input_size = plan.shape[dim]
    lengths = masks.check_lengths(plan.op, user_lengths, size).flatten()
    moved = arguments.to_device(plan.op, "lengths", lengths, plan.device)
    if plan.policy == "wrap" and plan.has_positions:
        moved = bounds.require_for(
            moved,
            lengths <= input_size,
            f"{plan.op}: a write would overwrite itself in the ring.",
            lambda at: ValueError(
                f"{plan.op}: lengths{at} is {int(lengths[at[0]])}, so the write would overwrite "
                f"itself in the ring at dim {dim} of {tuple(plan.shape)}. Write only that row's "
                f"last {input_size} values, and advance its start by "
                f"{int(lengths[at[0]]) - input_size}."
            ),
        )
    if plan.policy == "raise" and plan.has_positions:
        first, count = starts.flatten(), lengths
        if first.device != count.device:
            first, count = arguments.to_device(plan.op, "starts", first, plan.device), moved
        first, count = torch.broadcast_tensors(first, count)
        moved = bounds.require_for(
            moved,
            (count == 0) | ((first >= 0) & (first <= input_size - count)),
            f"{plan.op}: a window is out of range. {_overhang_advice('drop')}",
            lambda at: IndexError(
                f"{plan.op}: starts{at} is {int(first[at[0]])}, but {int(count[at[0]])} "
                f"positions from there do not fit dim {dim} of input {tuple(plan.shape)}. "
                + _overhang_advice("drop", first[at[0]])
            ),
        )
    return moved.unsqueeze(1)


def _positions_by_policy(
    starts: list[Tensor], plan: WindowPlan, row_lengths: list[Tensor] | None = None
) -> tuple[list[Tensor], list[Tensor | None]]:
    """Return each dim's positions after ``out_of_range``, and which are inside the input."""
    positions, inside = [], []
    for number, (start, size) in enumerate(zip(starts, plan.sizes, strict=True)):
        padded = plan.shape[plan.dims[number]]
        row_length: Any = padded if row_lengths is None else row_lengths[number].unsqueeze(-1)
        # A far start is first brought close to the input, so that adding to it cannot overflow.
        if plan.policy in bounds.PERIODIC:
            near_start = bounds.within_period(start.unsqueeze(-1), row_length, plan.policy)
        else:
            near_start = start.unsqueeze(-1).clamp(-size, padded)
        usable, in_range = bounds.apply_policy(
            near_start + torch.arange(size, device=start.device), row_length, plan.policy
        )
        positions.append(usable)
        inside.append(in_range)
    return positions, inside


def _write_overlap(operands: Sequence[Any], plan: WindowPlan, in_place: bool) -> Tensor:
    """Write the part of each window that is inside the input, with no shape that depends on it.

    A stand-in window that lies wholly inside covers that part. It takes the updates where the two
    overlap, and the input's own values elsewhere.
    """
    (input, starts, lengths, updates), targets, sources, inside = operands, [], [], []
    for dim, start, size in zip(plan.dims, starts, plan.sizes, strict=True):
        input_size = plan.shape[dim]
        length = symbolic.sym_min([size, input_size])
        start = start.clamp(-size, input_size)
        (target,) = portable.positions_from([start.clamp(0, input_size - length)], [length])
        source, in_range = bounds.apply_policy(target - start.unsqueeze(1), size, "drop")
        targets.append(target)
        sources.append(source)
        inside.append(
            in_range if lengths is None else bounds.intersect_masks(in_range, source < lengths)
        )
    values = portable.read_at(updates, sources, plan.dims)
    keep = portable.window_mask(inside, plan.dims, input.ndim)
    return portable.write_at(input, targets, values, plan.dims, in_place, keep)


def _write_ragged_ring(
    input: Tensor, start: Tensor, updates: Tensor, lengths: Tensor, plan: WindowPlan, in_place: bool
) -> Tensor:
    """Write each row's first ``lengths`` updates into a ring buffer.

    The padded updates may be longer than the ring, though no row's length is.
    """
    (dim,), input_size = plan.dims, plan.shape[plan.dims[0]]
    update_positions = torch.arange(
        symbolic.sym_min([plan.sizes[0], input_size]), device=plan.device
    )
    near_start = bounds.within_period(start, input_size, "wrap")
    positions = bounds.within_period(near_start.unsqueeze(1) + update_positions, input_size, "wrap")
    keep = portable.window_mask([update_positions < lengths], plan.dims, input.ndim)
    values = portable.read_at(updates, [update_positions.unsqueeze(0)], (dim,))
    return portable.write_at(input, [positions], values, plan.dims, in_place, keep)
