"""Running the ops that pad, pack and stack on DTensors.

The op has checked its arguments on the whole shapes. Each function here labels the dims, and calls
the function of the same name in ``_padding/`` on this rank's part. No ranks combine results. Dims
along which values move are made whole first. Channels stay sharded, and so do rows that stay rows.
"""

# In torch 2.9, Dynamo cannot evaluate some annotations of nested functions, such as unions.
from __future__ import annotations

from typing import Any

from torch import Tensor

from torchops._core.arguments import Scalar
from torchops._core.dtensors import Labels
from torchops._core.shapes import Dims
from torchops._groups.segments import Segments
from torchops._mesh.shards import run_on_shards
from torchops._mesh.split import Split
from torchops._padding import kernels, packing
from torchops._padding.plan import StackPlan, plan_part


def sequence_mask(op: str, lengths: Tensor, width: int, left: bool) -> Tensor:
    """Return the mask of ``lengths``, sharded as they are."""
    labels = range(lengths.ndim)
    return run_on_shards(
        op,
        lambda _, lengths: packing.sequence_mask(op, lengths, width, left),
        {"lengths": (lengths, labels)},
        [labels],
    )


def stack(op: str, plan: StackPlan, elements: Tensor | list[Tensor]) -> tuple[Tensor, Tensor]:
    """Stack a list of elements, or the slices of one DTensor along its dim 0."""
    labels = _element_labels(len(plan.shape), plan.dims)

    def run_on_this_rank(_: Split, elements: Any) -> tuple[Tensor, Tensor]:
        listed = list(elements)
        return kernels.stack(plan_part(plan, listed), listed)

    argument = elements, [None, *labels] if isinstance(elements, Tensor) else labels
    return run_on_shards(op, run_on_this_rank, {"elements": argument}, [[None, *labels], ()])


def unstack(op: str, batch: Tensor, mask: Tensor, dims: Dims) -> list[Tensor]:
    """Return what each row keeps. Every rank gets its channels of every element."""
    labels = _element_labels(batch.ndim - 1, dims)
    return run_on_shards(
        op,
        lambda _, batch, mask: packing.unstack(op, batch, mask, dims),
        {"batch": (batch, [None, *labels]), "mask": (mask, ())},
        [labels],
    )


def pack(
    op: str, batch: Tensor, mask: Tensor | None, lengths: Tensor | None
) -> tuple[Tensor, Segments]:
    """Join the rows' kept values end to end. The segments come back replicated."""
    channels = _channel_labels(batch, 2)
    return run_on_shards(
        op,
        lambda _, batch, mask, lengths: packing.pack(op, batch, mask, lengths),
        {"batch": (batch, [None, None, *channels]), "mask": (mask, ()), "lengths": (lengths, ())},
        [[None, *channels], [None]],
    )


def pad_by_mask(op: str, values: Tensor, mask: Tensor, fill: Scalar) -> tuple[Tensor, Tensor]:
    """Put packed values at the positions that ``mask`` keeps."""
    channels = _channel_labels(values, 1)
    return run_on_shards(
        op,
        lambda _, values, mask: packing.pad_by_mask(op, values, mask, fill),
        {"values": (values, [None, *channels]), "mask": (mask, ())},
        [[None, None, *channels], ()],
    )


def pad_by_segments(
    op: str,
    values: Tensor,
    segments: Segments,
    width: int,
    left: bool,
    fill: Scalar,
    truncate: bool,
) -> tuple[Tensor, Tensor]:
    """Give each segment a padded row. The segments' batch dims stay sharded."""
    rows = range(segments._slots.ndim - 1)
    channels = _channel_labels(values, len(rows) + 1)

    def run_on_this_rank(_: Split, values: Tensor, segments: Segments) -> tuple[Tensor, Tensor]:
        return packing.pad_by_segments(op, values, segments, width, left, fill, truncate)

    return run_on_shards(
        op,
        run_on_this_rank,
        {"values": (values, [*rows, None, *channels]), "segments": (segments, [*rows, None])},
        [[*rows, None, None, *channels], rows],
    )


def unpad(op: str, batch: Tensor, mask: Tensor, segments: Segments) -> tuple[Tensor, Segments]:
    """Undo ``pad_by_segments``. The segments' batch dims stay sharded."""
    rows = range(mask.ndim - 2)
    channels = _channel_labels(batch, mask.ndim)
    return run_on_shards(
        op,
        lambda _, batch, mask, segments: packing.unpad(op, batch, mask, segments),
        {
            "batch": (batch, [*rows, None, None, *channels]),
            "mask": (mask, rows),
            "segments": (segments, [*rows, None]),
        },
        [[*rows, None, *channels], [*rows, None]],
    )


def repad(
    op: str, batch: Tensor, mask: Tensor, width: int, left: bool, fill: Scalar
) -> tuple[Tensor, Tensor]:
    """Move each row's kept positions to one side. The rows stay sharded."""
    labels = ["rows", None, *_channel_labels(batch, 2)]
    return run_on_shards(
        op,
        lambda _, batch, mask: packing.repad(op, batch, mask, width, left, fill),
        {"batch": (batch, labels), "mask": (mask, ["rows"])},
        [labels, ["rows"]],
    )


def _channel_labels(tensor: Tensor, first_dim: int) -> Labels:
    """Return labels for the dims of ``tensor`` from ``first_dim`` on."""
    return [f"channel {number}" for number in range(tensor.ndim - first_dim)]


def _element_labels(rank: int, padded_dims: Dims) -> Labels:
    """Return the labels of an element, whose padded dims must be whole."""
    return [None if dim in padded_dims else dim for dim in range(rank)]
