"""From a padded batch to a packed one, and back."""

from typing import Any, Literal

import torch
from torch import Tensor

from torchops._core import arguments, checks, masks, runtime, shapes
from torchops._core.arguments import Integer, Number, TensorLike
from torchops._core.dtensors import is_dtensor
from torchops._core.public import public, refuse_jit_trace
from torchops._groups import jagged
from torchops._groups import segments as segmenting
from torchops._groups.plan import SHORT_OFFSETS
from torchops._groups.segments import Segments
from torchops._padding import packing
from torchops._sharding import padding as sharding


@public
def pack_padded(
    batch: Tensor,
    mask: TensorLike | None = None,
    *,
    lengths: TensorLike | None = None,
    segments: Segments | TensorLike | None = None,
) -> tuple[Tensor, Segments]:
    """Drop the padding of a batch, and join its rows end to end.

    A batch ``(B, T, C)`` with a mask ``(B, T)`` gives values ``(N, C)``, where
    ``values = batch[mask]``. The result's size depends on the mask's values, so a mask or lengths
    on an accelerator synchronise it.

    Args:
        batch: The padded batch ``(B, T, ...)``, of any dtype.
        mask: ``True`` or 1 for data, and ``False`` or 0 for padding. Its shape is ``(B, T)``, and a
            size of 1 broadcasts. By default, every position is kept.
        lengths: In place of ``mask``, for right padding: how many positions each row keeps,
            ``(B,)``. Default: ``None``.
        segments: To undo ``pad_packed(values, segments)``, the same segments, with the mask that it
            returned. Each value goes back to its own position, and the other positions get 0. This
            does not synchronise. Default: ``None``.

    Returns:
        The values ``(N, ...)`` and their :class:`~torchops.Segments`. Segment ``b`` holds what row
        ``b`` kept.

    Example:
        >>> values, segments = torchops.pack_padded(torch.tensor([[1, 2], [3, 0]]), lengths=[2, 1])
        >>> values, segments.offsets
        (tensor([1, 2, 3]), tensor([0, 2, 3]))
    """
    op = "pack_padded"
    refuse_jit_trace(op, "the segments")
    rows, size = _checked_batch(op, batch)
    if segments is not None:
        return _unpad(op, batch, mask, lengths, segments)
    if mask is not None and lengths is not None:
        raise ValueError(f"{op}: got both mask and lengths. Pass only one of them.")
    keep, ends = None if mask is None else _checked_mask(op, mask, rows, size), None
    if lengths is not None:
        ends = arguments.positions(op, "lengths", lengths)
        arguments.check_per_row(op, "lengths", ends.shape, rows, None)
    if is_dtensor(batch):
        return sharding.pack(op, batch, keep, ends)
    return packing.pack(op, batch, keep, ends)


def _unpad(
    op: str, batch: Tensor, mask: Any, lengths: Any, segments: Any
) -> tuple[Tensor, Segments]:
    """Check that the batch and its mask fit ``segments``, and undo ``pad_packed``."""
    if mask is None or lengths is not None:
        raise ValueError(
            f"{op}: with segments, pass the mask that pad_packed returned, and no lengths."
        )
    keep = masks.as_tensor(op, mask)
    if isinstance(segments, Segments) or keep.ndim < 2:
        checked_segments = segmenting.from_argument(op, segments)
    else:  # The mask says how many there are, so the ids need not be read.
        checked_segments = segmenting.from_ids(op, segments, keep.shape[-2])
    segmenting.refuse_spans(op, checked_segments)
    rows = tuple(checked_segments._lengths.shape)
    if tuple(keep.shape[:-1]) != rows or batch.shape[: keep.ndim] != keep.shape:
        raise ValueError(
            f"{op}: batch {tuple(batch.shape)} and mask {tuple(keep.shape)} do not fit "
            f"{checked_segments}. Both must start with {rows} and the padded size, as pad_packed "
            "returns them."
        )
    if is_dtensor(batch):
        return sharding.unpad(op, batch, keep, checked_segments)
    return packing.unpad(op, batch, keep, checked_segments)


@public
def pad_packed(
    values: Tensor,
    segments: Segments | TensorLike | None = None,
    *,
    mask: TensorLike | None = None,
    size: Integer | None = None,
    side: Literal["right", "left"] = "right",
    fill_value: Number = 0,
    truncate: bool = False,
) -> tuple[Tensor, Tensor]:
    """Turn a packed batch into a padded one, with a row for each segment.

    Values ``(N, C)`` in ``S`` segments give a batch ``(S, T, C)`` and a mask ``(S, T)``, where
    ``batch[s][mask[s]] = values[ids == s]``. ``pack_padded(batch, mask, segments=segments)`` undoes
    it. With ``mask`` or ``size``, it does not synchronise an accelerator.

    Args:
        values: The packed batch ``(N, ...)``, of any dtype. If the segments have batch dims, those
            come first. It may also be a jagged nested tensor, which takes no ``segments`` or
            ``mask``.
        segments: Each position's segment id, ``(N,)``, or a :class:`~torchops.Segments`. Row ``s``
            holds segment ``s``, in order of position. The default, ``None``, needs ``mask`` or a
            jagged tensor.
        mask: In place of ``segments``, the mask ``(B, T)`` that the values were packed with. They
            go back where they were, so it takes no ``side`` or ``truncate``. Default: ``None``.
        size: The padded size, ``T``. A longer segment is a ``ValueError``, unless it is truncated.
            By default it is the longest segment's length.
        side: Where the padding goes: ``"right"`` or ``"left"``. Default: ``"right"``.
        fill_value: What the padding holds. Default: 0.
        truncate: Whether a segment that is longer than ``size`` keeps its first ``size`` positions.
            Default: ``False``.

    Returns:
        The batch, and a bool mask that is ``False`` for padding.

    Example:
        >>> batch, mask = torchops.pad_packed(torch.tensor([1, 2, 3]), [1, 0, 1])
        >>> batch
        tensor([[2, 0],
                [1, 3]])
        >>> mask
        tensor([[ True, False],
                [ True,  True]])
    """
    op, ragged = "pad_packed", 0
    if getattr(values, "layout", None) == torch.jagged:
        if segments is not None or mask is not None:
            raise ValueError(f"{op}: a jagged tensor has its own rows. Pass no segments or mask.")
        values, segments, ragged = jagged.unpacked(values)
        values = values.movedim(ragged, 0)
    checks.check_dense(op, "values", values)
    arguments.check_choice(op, "side", side, ("right", "left"))
    fill = arguments.number(op, "fill_value", fill_value, values.dtype)
    width = None if size is None else arguments.size(op, "size", size)
    arguments.flag(op, "truncate", truncate)
    if values.ndim == 0:
        raise ValueError(f"{op}: values is a scalar. It needs the shape (N, ...).")
    if segments is not None and mask is None:
        checked_segments = segmenting.from_argument(op, segments)
        width = _checked_width(op, values, checked_segments, width)
        pad = sharding.pad_by_segments if is_dtensor(values) else packing.pad_by_segments
        batch, keep = pad(op, values, checked_segments, width, side == "left", fill, truncate)
        return batch.movedim(1, ragged + 1).contiguous() if ragged else batch, keep
    if segments is not None or mask is None:
        raise ValueError(f"{op}: pass either segments or mask, and not both.")
    keep = masks.as_tensor(op, mask)
    if keep.ndim != 2:
        raise ValueError(f"{op}: mask has shape {tuple(keep.shape)}. It needs (B, T).")
    if side != "right" or truncate or (width is not None and width != keep.shape[1]):
        raise ValueError(
            f"{op}: mask {tuple(keep.shape)} already says where each value goes. "
            "Pass size, side and truncate only with segments."
        )
    if is_dtensor(values):
        return sharding.pad_by_mask(op, values, keep, fill)
    return packing.pad_by_mask(op, values, keep, fill)


def _checked_width(op: str, values: Tensor, segments: Segments, size: int | None) -> int:
    """Check that ``values`` fits the segments, and return the padded size."""
    rows = segments._lengths.shape
    leading = (*rows[:-1], segments.size)
    if values.ndim < len(rows) or values.shape[: len(rows)] != leading:
        raise ValueError(
            f"{op}: values has shape {tuple(values.shape)}, but for {segments} it must start with "
            f"{leading}. Put the packed dim first. {SHORT_OFFSETS.strip()}"
        )
    width = segments.max_length if size is None else size
    if not runtime.is_traced():
        shape = (*rows, width, *values.shape[len(rows) :])
        shapes.check_affordable(op, shape, values.itemsize, "size and the longest segment")
    return width


@public
def repad(
    batch: Tensor,
    mask: TensorLike,
    *,
    side: Literal["right", "left"] = "right",
    size: Integer | None = None,
    fill_value: Number = 0,
) -> tuple[Tensor, Tensor]:
    """Move all of each row's padding to one side, as between generation and training.

    A batch ``(B, T, C)`` with a mask ``(B, T)`` gives the same shapes, where
    ``result[b][new_mask[b]] = batch[b][mask[b]]``. The kept positions stay in order, and gaps
    close. It does not synchronise an accelerator.

    Args:
        batch: The padded batch ``(B, T, ...)``, of any dtype.
        mask: ``True`` or 1 for data, and ``False`` or 0 for padding. Its shape is ``(B, T)``, and a
            size of 1 broadcasts.
        side: Where the padding goes: ``"right"`` or ``"left"``. Default: ``"right"``.
        size: The new padded size. A row that keeps more is a ``ValueError``. By default it is
            ``T``.
        fill_value: What the padding holds. Default: 0.

    Returns:
        The new batch, and its bool mask, which is ``False`` for padding.

    Example:
        >>> torchops.repad(torch.tensor([[9, 1, 9, 2]]), [[0, 1, 0, 1]], size=3)
        (tensor([[1, 2, 0]]), tensor([[ True,  True, False]]))
    """
    op = "repad"
    rows, length = _checked_batch(op, batch)
    arguments.check_choice(op, "side", side, ("right", "left"))
    fill = arguments.number(op, "fill_value", fill_value, batch.dtype)
    width = length if size is None else arguments.size(op, "size", size)
    keep = _checked_mask(op, mask, rows, length)
    if not runtime.is_traced():
        shapes.check_affordable(op, (rows, width, *batch.shape[2:]), batch.itemsize, "size")
    if is_dtensor(batch):
        return sharding.repad(op, batch, keep, width, side == "left", fill)
    return packing.repad(op, batch, keep, width, side == "left", fill)


def _checked_batch(op: str, batch: Tensor) -> tuple[int, int]:
    checks.check_dense(op, "batch", batch)
    if batch.ndim < 2:
        raise ValueError(f"{op}: batch has shape {tuple(batch.shape)}. It needs (B, T, ...).")
    return batch.shape[0], batch.shape[1]


def _checked_mask(op: str, mask: TensorLike, rows: int, size: int) -> Tensor:
    """Return ``mask`` as a tensor, and check that it broadcasts to ``(rows, size)``."""
    mask_tensor = masks.as_tensor(op, mask)
    if rows == 0 and mask_tensor.shape == (0,):  # The empty list has no other dims to show.
        mask_tensor = mask_tensor.unsqueeze(1)
    shape = mask_tensor.shape
    if (
        len(shape) != 2
        or (shape[0] != 1 and shape[0] != rows)
        or (shape[1] != 1 and shape[1] != size)
    ):
        raise ValueError(
            f"{op}: mask has shape {tuple(shape)}. Give it the shape {(rows, size)}, or "
            + ("use sequence_mask" if op == "repad" else "pass it as lengths=")
            + " if it holds lengths."
        )
    return mask_tensor
