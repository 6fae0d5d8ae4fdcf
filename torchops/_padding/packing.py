"""From a padded batch to its elements or to a packed one, and back.

Each conversion works out which source position every position of its result comes from, and then
makes one gather. Padding reads a spare position that holds the fill value, so no shape depends on a
value unless the result's own shape does.

The ops have checked all shapes. These functions take plain tensors, and check their values.
"""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from torchops._core import aliasing, arguments, bounds, masks, shapes, symbolic, tensors
from torchops._core.shapes import Dims
from torchops._gather import call as gathers
from torchops._groups import segments
from torchops._groups.segments import Segments


def sequence_mask(op: str, lengths: Tensor, width: int, left: bool) -> Tensor:
    """Return the mask of rows of ``width`` places, with the padding on the left or the right."""
    ends = masks.check_lengths(op, lengths, width)
    positions, ends = torch.arange(width, device=ends.device), ends.unsqueeze(-1)
    return positions >= width - ends if left else positions < ends


def unstack(op: str, batch: Tensor, mask: Tensor, dims: Dims) -> list[Tensor]:
    """Return what each row keeps. The mask goes to the host, so nothing else synchronises."""
    mask = masks.to_bool(op, mask.cpu(), torch.device("cpu"))
    mask = mask.reshape(batch.shape[0], *[batch.shape[dim + 1] for dim in dims])
    # One unbind has one gradient of the batch's size, where indexing has one for each row.
    elements = list(tensors.indexable(batch).unbind())
    for dim, lines in zip(dims, _kept_lines(op, mask), strict=True):
        kept = arguments.to_device(op, "mask", lines.nonzero()[:, 1].contiguous(), batch.device)
        # tolist fails under torch.func in torch 2.9.
        ends = [0, *[int(end) for end in lines.sum(1).cumsum(0)]]
        # XLA ends the process if an index comes from split.
        per_row = [kept.narrow(0, start, end - start) for start, end in pairwise(ends)]
        elements = [
            element.index_select(dim, index)
            for element, index in zip(elements, per_row, strict=True)
        ]
    return [tensors.view_as_dtype(element, batch.dtype) for element in elements]


def _kept_lines(op: str, mask: Tensor) -> list[Tensor]:
    """Return, for each padded dim, a ``(B, size)`` mask of the lines that each row keeps."""
    dims = range(1, mask.ndim)
    if len(dims) == 1:
        return [mask]
    lines = [mask.any([other for other in dims if other != dim]) for dim in dims]
    areas = torch.stack([kept.sum(1) for kept in lines]).prod(0)
    ragged = (areas != mask.sum(list(dims))).nonzero()
    if len(ragged):
        raise ValueError(
            f"{op}: what mask[{int(ragged[0])}] keeps is not a rectangle, so it has no shape. "
            "To get a flat list of the kept entries, use gathering_where."
        )
    return lines


def pack(
    op: str, batch: Tensor, mask: Tensor | None, lengths: Tensor | None
) -> tuple[Tensor, Segments]:
    """Return the kept values end to end, and a segment for each row.

    The mask, which broadcasts to ``(B, T)``, or the lengths are on the host or the batch's device.
    """
    size = batch.shape[1]
    if lengths is not None:
        mask = masks.from_lengths([masks.check_lengths(op, lengths, size).flatten()], [size])
    elif mask is None:
        mask = torch.ones((), dtype=torch.bool, device="cpu")
    mask = masks.to_bool(op, mask, mask.device).expand(batch.shape[0], size)
    coordinates = arguments.to_device(op, "mask", mask.nonzero(), batch.device)
    lengths = arguments.to_device(op, "mask", mask.sum(1), batch.device)
    rows, columns = coordinates.unbind(1)
    if tensors.may_flatten(batch, (0, 1)):
        values = gathers.read(batch.flatten(0, 1), [rows * batch.shape[1] + columns], 0, 0)
    else:
        values = gathers.read(batch, [rows, columns], 0, 0)
    return values, segments.from_tensors(
        {"_slots": rows.clone(), "_lengths": lengths}, ordered=True
    )


def _read_or_fill(values: Tensor, source: Tensor, mask: Tensor, dim: int, fill: Any) -> Tensor:
    """Read ``values`` at ``source`` where ``mask`` is true, and give ``fill`` elsewhere.

    Padding reads a spare position, which takes a copy of ``values``. If the result is much smaller
    than that copy, a ``where`` after the read is cheaper.
    """
    size = values.shape[dim]
    if symbolic.statically_known_true(2 * shapes.product(mask.shape[dim:]) < size):
        gathered = gathers.read(values, [source.clamp(0, size - 1)], dim, dim)
        keep = mask.view(*mask.shape, *[1] * (gathered.ndim - mask.ndim))
        return tensors.where(keep.clone(), gathered, fill)  # The caller may edit the mask.
    index = torch.where(mask, source.clamp_max(size), size)
    return gathers.read(tensors.pad_one(values, (dim,), fill), [index], dim, dim)


def _kept_columns(mask: Tensor, offsets: Any, width: int) -> Tensor:
    """Return ``width`` places for each row, which list its kept columns from place ``offsets`` on.

    Every other place holds the width of ``mask``, which is one beyond its last column.
    """
    size = mask.shape[-1]
    places = torch.where(mask, (mask.long().cumsum(-1) + (offsets - 1)).clamp(0, width), width)
    columns = torch.arange(size, device=mask.device).expand(mask.shape)
    unused = places.new_full((*mask.shape[:-1], width + 1), size)
    return unused.scatter(-1, places, columns).narrow(-1, 0, width)


def repad(
    op: str, batch: Tensor, mask: Tensor, width: int, left: bool, fill: Any
) -> tuple[Tensor, Tensor]:
    """Move each row's kept positions to one side of ``width`` places. Return them and their mask.

    ``mask`` broadcasts to ``(B, T)``, and is on the host or on the batch's device.
    """
    mask = masks.to_bool(op, mask, mask.device).expand(batch.shape[0], batch.shape[1])
    size, lengths = batch.shape[1], mask.sum(1)
    moved_mask = arguments.to_device(op, "mask", mask, batch.device)
    moved_lengths = arguments.to_device(op, "mask", lengths, batch.device)
    columns = _kept_columns(moved_mask, width - moved_lengths.unsqueeze(1) if left else 0, width)
    if not symbolic.statically_known_true(width >= size):
        columns = _check_fit(op, columns, "row", lengths, width, "pass a larger size")
    kept = columns < size
    if symbolic.statically_known_true(2 * width < size):
        return _read_or_fill(batch, columns, kept, 1, fill), kept
    return gathers.read(tensors.pad_one(batch, (1,), fill), [columns], 1, 1), kept


def _check_fit(
    op: str, positions: Tensor, noun: str, lengths: Tensor, width: int, fix: str
) -> Tensor:
    """Check that no length exceeds ``width``, and return the ``positions`` that rely on it."""
    return bounds.require_for(
        positions,
        lengths <= width,
        f"{op}: a {noun} is longer than size.",
        lambda at: ValueError(
            f"{op}: {noun} {at[-1]} has {int(lengths[tuple(at)])} positions, but size is {width}. "
            f"Nothing is truncated: {fix}."
        ),
    )


def pad_by_mask(op: str, values: Tensor, mask: Tensor, fill: Any) -> tuple[Tensor, Tensor]:
    """Put packed values at the positions that ``mask`` keeps. Return the batch and its mask."""
    count, mask = values.shape[0], masks.to_bool(op, mask, mask.device)
    keep = arguments.to_device(op, "mask", mask, values.device) != 0  # This makes a new tensor.
    source = bounds.require_for(
        keep.flatten().long().cumsum(0).view(keep.shape) - 1,
        mask.sum() == count,
        f"{op}: the mask must keep one position for each of the values.",
        lambda at: ValueError(
            f"{op}: mask keeps {int(mask.sum())} positions, but values {tuple(values.shape)} has "
            f"{count}. Pass the mask that they were packed with."
        ),
    )
    return _read_or_fill(values, source, keep, 0, fill), keep


def pad_by_segments(
    op: str,
    values: Tensor,
    user_segments: Segments,
    width: int,
    left: bool,
    fill: Any,
    truncate: bool,
) -> tuple[Tensor, Tensor]:
    """Give each segment a padded row. Return the batch and its mask."""
    dim = user_segments._lengths.ndim - 1
    moved = segments.on_device(op, user_segments, values.device)
    lengths = moved._lengths.unsqueeze(-1)
    if not truncate:
        fix = "pass a larger size, or truncate=True"
        lengths = _check_fit(op, lengths, "segment", user_segments._lengths, width, fix)
    rank = torch.arange(width, device=values.device)
    rank = rank - (width - lengths).clamp_min(0) if left else rank
    mask = (rank >= 0) & (rank < lengths)
    source = (lengths.cumsum(-2) - lengths + rank).clamp(0, moved._slots.shape[-1])
    lookup = moved._members  # The members of spans are always in order.
    if lookup is None and not moved._ordered:
        lookup = segments.argsort(moved)
    if lookup is not None:
        source = tensors.pad_one(lookup, (-1,)).gather(-1, source.flatten(-2)).view(mask.shape)
    return _read_or_fill(values, source, mask, dim, fill), mask


def unpad(op: str, batch: Tensor, mask: Tensor, user_segments: Segments) -> tuple[Tensor, Segments]:
    """Undo ``pad_by_segments``, and return the values with the segments on their device.

    ``mask`` has the shape of the segments' lengths and a last dim.
    """
    dim, width, mask = mask.ndim - 2, mask.shape[-1], masks.to_bool(op, mask, mask.device)
    moved = segments.on_device(op, user_segments, batch.device)
    keep = arguments.to_device(op, "mask", mask, batch.device)
    if mask.is_cpu and user_segments._lengths.is_cpu:
        kept, lengths = mask.sum(-1), user_segments._lengths
    else:
        kept, lengths = keep.sum(-1), moved._lengths
    slots = bounds.require_for(
        aliasing.savable(moved._slots),
        kept <= lengths,
        f"{op}: a row of the mask keeps more positions than its segment has.",
        lambda at: ValueError(
            f"{op}: {bounds.subscript('mask', at)} keeps {int(kept[tuple(at)])} positions, but its "
            f"segment has {int(lengths[tuple(at)])}. Pass the mask that pad_packed returned."
        ),
    )
    # A spare row and a spare column take the positions in no segment, and those that were cut off.
    columns = tensors.pad_one(_kept_columns(keep, 0, width), (dim, dim + 1), width)
    ranks = moved.positions.clamp(0, width)
    column = columns.flatten(-2).gather(-1, slots * (width + 1) + ranks)
    flat = batch.flatten(dim, dim + 1)
    return _read_or_fill(flat, slots * width + column, column < width, dim, 0), moved
