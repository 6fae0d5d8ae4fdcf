"""Computing the tensors of a ``Segments`` from ids, lengths, offsets, spans or position ids.

The main tensor is ``_slots``. It holds each position's segment number, or the number of segments
for a position that is in none. ``segments.py`` describes the other tensors.

Each ``from_*`` function takes plain int64 tensors whose shapes have been checked. It checks their
values, and returns the tensors under the names of the attributes that will hold them.
"""

from typing import Any

import torch
from torch import Tensor

from torchops._core import arguments, bounds, checks, masks, runtime, shapes, sorting, tensors
from torchops._groups.sharded_segments import largest

# Lengths are added up before their total is checked. Below this, the sum cannot overflow.
_MAX_LENGTH = 2**36


def checked_size(op: str, name: str, value: Any, like: Tensor) -> int:
    """Return ``value`` as a size, if that many int64s for each row of ``like`` fit in memory."""
    size = arguments.size(op, name, value)
    if not runtime.is_traced():
        shapes.check_affordable(op, (*like.shape[:-1], size), 8, f"{name} and the values given")
    return size


def arange_like(like: Tensor) -> Tensor:
    """Return ``0, 1, 2, ...`` along the last dim, expanded to the shape of ``like``."""
    return torch.arange(like.shape[-1], device=like.device).expand(like.shape)


def _require(op: str, name: str, values: Tensor, condition: Tensor, rule: str) -> Tensor:
    """Return ``values``, or fail where ``condition`` is false, with ``rule`` as the reason."""
    return bounds.require_for(
        values,
        condition,
        f"{op}: {rule}.",
        lambda at: ValueError(
            f"{op}: {bounds.subscript(name, at)} is {int(values[tuple(at)])}, but {rule}."
        ),
    )


def _from_runs(op: str, lengths: Tensor, ends: Tensor, size: int | None) -> dict[str, Tensor]:
    """Lay runs of ``lengths`` end to end. ``ends`` is the running total of the lengths."""
    total = checked_size(op, "size", largest(op, ends), ends) if size is None else size
    fits, summary = ends <= total, f"{op}: the segments end beyond size."
    lengths = bounds.require_for(
        lengths,
        fits,
        summary,
        lambda at: ValueError(
            f"{op}: segment {at[-1]} ends at {int(ends[tuple(at)])}, but size is {total}. "
            "Nothing is truncated: pass a larger size."
        ),
    )
    # A position's segment is the number of segments that end at or before it.
    ends = bounds.after_check(ends.clamp(0, total), fits, summary)
    return {"_slots": sorting.histogram(ends, total).cumsum(-1), "_lengths": lengths}


def from_lengths(op: str, lengths: Tensor, size: int | None) -> dict[str, Tensor]:
    """Return the tensors of runs that have these lengths and lie end to end."""
    is_valid = (lengths >= 0) & (lengths < _MAX_LENGTH)
    rule = "a length must be at least 0, and fit in memory"
    lengths = _require(op, "lengths", lengths, is_valid, rule)
    return _from_runs(op, lengths.clone(), lengths.cumsum(-1), size)


def from_offsets(op: str, offsets: Tensor, size: int | None) -> dict[str, Tensor]:
    """Return the tensors of the runs that lie between neighbouring offsets."""
    count = offsets.shape[-1] - 1
    first, starts = offsets.narrow(-1, 0, 1), offsets.narrow(-1, 0, count)
    ends = offsets.narrow(-1, 1, count)
    rule = "offsets must start at 0 and never fall"
    offsets = _require(op, "offsets", offsets, torch.cat([first == 0, ends >= starts], -1), rule)
    ends = offsets.narrow(-1, 1, count)
    return _from_runs(op, ends - starts, ends, size)


def from_spans(op: str, starts: Tensor, ends: Tensor, size: int) -> dict[str, Tensor]:
    """Return the tensors of spans, whose positions are listed one span after another."""
    if starts.is_cpu:
        starts = arguments.to_device(op, "starts", starts, ends.device)
    elif ends.is_cpu:
        ends = arguments.to_device(op, "ends", ends, starts.device)
    checks.check_same_device(op, "ends", ends, "starts", starts.device)
    rule = "a span needs 0 <= start <= end <= size"
    starts = _require(op, "starts", starts, starts >= 0, rule)
    ends = _require(op, "ends", ends, (starts <= ends) & (ends <= size), rule)
    ends_in_list = (ends - starts).cumsum(-1)
    runs = _from_runs(op, ends - starts, ends_in_list, None)
    slots, count = runs["_slots"], runs["_lengths"].shape[-1]
    # Within one span, a position differs from its place in the list by a constant.
    shift = tensors.pad_one(ends - ends_in_list, (-1,)).gather(-1, slots)
    members = torch.where(slots < count, arange_like(shift) + shift, 0)
    extent = starts.new_empty((*starts.shape[:-1], size, 0))
    return {**runs, "_members": members, "_extent": extent}


def from_position_ids(
    op: str, ids: Tensor, keep: Tensor | None, count: int | None
) -> dict[str, Tensor]:
    """Start a segment wherever a kept id is not the kept id before it plus 1."""
    if keep is not None:
        ids = ids if keep.is_cpu else arguments.to_device(op, "ids", ids, keep.device)
        keep = masks.to_bool(op, keep, ids.device)
    kept_so_far = arange_like(ids) + 1 if keep is None else keep.long().cumsum(-1)
    # The kept ids are packed together from place 1 on. The padding all lands on place 0.
    places = kept_so_far if keep is None else kept_so_far * keep
    packed_ids = tensors.pad_one(ids, (-1,)).scatter(-1, places, ids)
    previous = packed_ids.gather(-1, (kept_so_far - 1).clamp_min(0))
    repeats = (places > 1) & (ids == previous) & (ids != 0)
    rule = (
        "only an id of 0 may repeat the kept id before it. Leave padding out with mask=. If "
        "tokens share an id, as an image's do, use Segments.from_offsets"
    )
    ids = _require(op, "position_ids", ids, ~repeats, rule)
    is_start = (kept_so_far == 1) | (ids != previous + 1)
    starts_so_far = (is_start if keep is None else is_start & keep).long().cumsum(-1)
    total = checked_size(op, "count", largest(op, starts_so_far), ids) if count is None else count
    slots = bounds.require_for(
        (starts_so_far - 1).clamp_max(total),
        starts_so_far <= total,
        f"{op}: the position ids hold more than count sequences.",
        lambda at: ValueError(
            f"{op}: {bounds.subscript('position_ids', at)} starts sequence {total + 1}, but "
            f"count is {total}. Pass a larger count, and a mask if there is padding."
        ),
    )
    slots = slots if keep is None else torch.where(keep, slots, total)
    return {"_slots": slots, "_lengths": sorting.histogram(slots, total)}


def from_ids(op: str, ids: Tensor, count: int | None) -> dict[str, Tensor]:
    """Put each position in the segment that its id names, or in none if the id is -1."""
    if runtime.route(ids) == "cpu" and ids.ndim == 1 and ids.numel():
        lowest, highest = map(int, torch.aminmax(ids))
        total = checked_size(op, "count", max(highest + 1, 0), ids) if count is None else count
        if lowest >= 0 and highest < total:  # This usual case needs fewer passes over the ids.
            return {"_slots": ids.clone(), "_lengths": ids.bincount(minlength=total)}
    if count is None:
        count = checked_size(op, "count", largest(op, ids.clamp_max(2**62) + 1), ids)
    total = count
    rule = "an id must be within -1..count - 1, where -1 is in no segment"
    ids_from_one = bounds.require_range(
        ids + 1,
        total,
        f"{op}: {rule}.",
        lambda at: IndexError(
            f"{op}: {bounds.subscript('ids', at)} is {int(ids[tuple(at)])}, but count is "
            f"{total}, and {rule}."
        ),
    )
    # A compiled graph may run ahead of the check, and must not write out of bounds.
    slots = torch.where(ids_from_one == 0, total, ids.clamp(0, total))
    return {"_slots": slots, "_lengths": sorting.histogram(slots, total)}
