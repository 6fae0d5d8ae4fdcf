"""From a padded batch to a packed one, and back."""

from typing import Any, Literal

import torch
from torch import Tensor

from torchops._core import arguments, masks
from torchops._core.arguments import Integer, Number, TensorLike
from torchops._core.public import public, refuse_jit_trace
from torchops._groups import jagged
from torchops._groups import segments as segmenting
from torchops._groups.segments import Segments
from torchops._padding import packing
from torchops._sharding import padding as sharding


@public(sharding.pack)
def pack_padded(
    batch: Tensor,
    mask: TensorLike | None = None,
    *,
    lengths: TensorLike | None = None,
    segments: Segments | TensorLike | None = None,
) -> tuple[Tensor, Segments]:
    """Drop a batch's padding, and join its rows end to end.

    ``values = batch[mask]``, and segment ``b`` holds what row ``b`` kept. The result's size depends
    on the mask's values, so a mask or lengths on an accelerator synchronise it.

    Args:
        batch: A tensor ``(B, T, ...)`` of any dtype.
        mask: ``(B, T)``, marking the data. Sizes of 1 broadcast. By default, all is kept.
        lengths: In place of ``mask``, for right padding: integers ``(B,)``.
        segments: To undo ``pad_packed(values, segments)``, given the mask that it returned. Values
            go back to their own positions, and the rest get 0. This does not synchronise.

    Returns:
        The values ``(N, ...)``, and their :class:`Segments`.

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
    if lengths is not None:
        ends = arguments.positions(op, "lengths", lengths)
        arguments.check_per_row(op, "lengths", ends.shape, rows, None)
        keep = masks.from_lengths([masks.check_lengths(op, ends, size).flatten()], [size])
    elif mask is None:
        keep = torch.ones((), dtype=torch.bool, device="cpu")
    else:
        keep = _checked_mask(op, mask, rows, size)
    return packing.pack(op, batch, keep.expand(rows, size))


def _unpad(
    op: str, batch: Tensor, mask: Any, lengths: Any, segments: Any
) -> tuple[Tensor, Segments]:
    if mask is None or lengths is not None:
        raise ValueError(
            f"{op}: with segments, pass the mask that pad_packed returned, and no lengths."
        )
    keep = masks.given(op, mask)
    if isinstance(segments, Segments) or keep.ndim < 2:
        checked_segments = segmenting.checked(op, segments)
    else:  # the mask says how many there are, so the ids need not be read
        checked_segments = segmenting.from_ids(op, segments, keep.shape[-2])
    segmenting.refuse_spans(op, checked_segments)
    rows = tuple(checked_segments._lengths.shape)
    if tuple(keep.shape[:-1]) != rows or batch.shape[: keep.ndim] != keep.shape:
        raise ValueError(
            f"{op}: batch {tuple(batch.shape)} and mask {tuple(keep.shape)} do not fit "
            f"{checked_segments}. Both must start with {rows} and the padded size, as pad_packed "
            "returns them."
        )
    values = packing.unpad(op, batch, masks.boolean(op, keep, keep.device), checked_segments)
    return values, segmenting.on_device(op, checked_segments, batch.device)


@public(sharding.pad)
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
    """Give each segment of a packed batch a padded row.

    ``pack_padded(batch, mask, segments=segments)`` undoes it. Given ``mask`` or ``size``, it does
    not synchronise an accelerator.

    Args:
        values: A tensor ``(N, ...)`` of any dtype, after the segments' batch dims if they have any.
            Or a jagged nested tensor, with no ``segments`` or ``mask``.
        segments: :class:`Segments`, or ids. Row ``s`` holds segment ``s``, in order of position.
        mask: In place of ``segments``: the ``(B, T)`` mask that the values were packed with. They
            go back where they were, so it takes no ``side``.
        size: The padded size, by default the longest segment's. A longer one is a ``ValueError``.
        side: Where the padding goes.
        fill_value: What the padding holds.
        truncate: Whether a longer segment keeps its first ``size`` positions instead.

    Returns:
        The batch, and a bool mask that is false on padding.

    Example:
        >>> batch, mask = torchops.pad_packed(torch.tensor([1, 2, 3]), [1, 0, 1])
        >>> batch
        tensor([[2, 0],
                [1, 3]])
    """
    op, ragged = "pad_packed", 0
    if getattr(values, "layout", None) == torch.jagged:
        if segments is not None or mask is not None:
            raise ValueError(f"{op}: a jagged tensor has its own rows. Pass no segments or mask.")
        values, segments, ragged = jagged.unpacked(values)
        values = values.movedim(ragged, 0)
    arguments.check_dense(op, "values", values)
    arguments.check_choice(op, "side", side, ("right", "left"))
    fill = arguments.number(op, "fill_value", fill_value, values.dtype)
    width = None if size is None else arguments.size(op, "size", size)
    arguments.flag(op, "truncate", truncate)
    if values.ndim == 0:
        raise ValueError(f"{op}: values is a scalar. It needs the shape (N, ...).")
    if segments is not None and mask is None:
        checked_segments = segmenting.checked(op, segments)
        batch, keep = packing.pad_by_segments(
            op, values, checked_segments, width, side == "left", fill, truncate
        )
        return batch.movedim(1, ragged + 1).contiguous() if ragged else batch, keep
    if segments is not None or mask is None:
        raise ValueError(f"{op}: pass either segments or mask, and not both.")
    keep = masks.given(op, mask)
    if keep.ndim != 2:
        raise ValueError(f"{op}: mask has shape {tuple(keep.shape)}. It needs (B, T).")
    if side != "right" or truncate or (width is not None and width != keep.shape[1]):
        raise ValueError(
            f"{op}: mask {tuple(keep.shape)} already says where each value goes. "
            "Pass size, side and truncate only with segments."
        )
    return packing.pad_by_mask(op, values, masks.boolean(op, keep, keep.device), fill)


@public(sharding.repad)
def repad(
    batch: Tensor,
    mask: TensorLike,
    *,
    side: Literal["right", "left"] = "right",
    size: Integer | None = None,
    fill_value: Number = 0,
) -> tuple[Tensor, Tensor]:
    """Move all of each row's padding to one side, as between generation and training.

    The kept positions stay in order, and gaps close. It does not synchronise an accelerator.

    Args:
        batch: A tensor ``(B, T, ...)`` of any dtype.
        mask: ``(B, T)``, marking the data. Sizes of 1 broadcast.
        side: Where the padding goes.
        size: The new padded size, by default ``T``. A row that keeps more is a ``ValueError``.
        fill_value: What the padding holds.

    Returns:
        The batch, and a bool mask that is false on padding.

    Example:
        >>> torchops.repad(torch.tensor([[9, 1, 9, 2]]), [[0, 1, 0, 1]], size=3)
        (tensor([[1, 2, 0]]), tensor([[ True,  True, False]]))
    """
    op = "repad"
    rows, length = _checked_batch(op, batch)
    arguments.check_choice(op, "side", side, ("right", "left"))
    fill = arguments.number(op, "fill_value", fill_value, batch.dtype)
    width = length if size is None else arguments.size(op, "size", size)
    keep = _checked_mask(op, mask, rows, length).expand(rows, length)
    return packing.repad(op, batch, keep, width, side == "left", fill)


def _checked_batch(op: str, batch: Tensor) -> tuple[int, int]:
    arguments.check_dense(op, "batch", batch)
    if batch.ndim < 2:
        raise ValueError(f"{op}: batch has shape {tuple(batch.shape)}. It needs (B, T, ...).")
    return batch.shape[0], batch.shape[1]


def _checked_mask(op: str, mask: TensorLike, rows: int, size: int) -> Tensor:
    mask_tensor = masks.given(op, mask)
    if rows == 0 and mask_tensor.shape == (0,):  # the empty list has no other dims to show
        mask_tensor = mask_tensor.view(0, 1)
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
    return masks.boolean(op, mask_tensor, mask_tensor.device)
