"""Making and reading ``Segments`` whose tensors are DTensors.

``Segments`` checks its arguments on the whole shapes, and hands each function here the code that
works on plain tensors. That code is called directly if there is no DTensor. This file is not in
``_sharding/``, because that folder imports ``Segments``.

A dim's label is its number, so segments have a label for each batch dim and one for the positions.
"""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from torchops._core.dtensors import is_dtensor
from torchops._mesh.shards import run_on_shards
from torchops._mesh.split import Split


def largest(op: str, values: Tensor) -> int:
    """Return the largest of ``values`` and 0. For a DTensor, every rank gets the same number."""
    if not is_dtensor(values):
        return values.max().clamp_min(0).item() if values.numel() else 0  # type: ignore[return-value]

    def run_on_this_rank(split: Split, values: Tensor) -> int:
        return split.ranks_along(*split.axis_labels).all_reduce_max(
            largest(op, values), values.device
        )

    return run_on_shards(op, run_on_this_rank, {"values": (values, range(values.ndim))}, [()])


def construct(
    op: str,
    build: Callable[..., Any],
    operands: Mapping[str, Any],
    total: int | None,
    total_of: Callable[[Any], int],
    sharded_dims: int,
) -> Any:
    """Return the segments that ``build(op, *operands.values(), total)`` makes.

    Args:
        op: The constructor's name, for messages.
        build: Checks the values of plain tensors, and makes their segments.
        operands: The constructor's tensors, which have one shape, or None for an absent one.
        total: The count or the size. If it is None, ``build`` finds it from the values, and
            DTensors take the largest that any rank finds.
        total_of: Reads that count or size from segments.
        sharded_dims: How many leading dims may stay sharded. The last dim may only if a position's
            segment does not depend on the positions before it, as with ids.
    """
    first = next(iter(operands.values()))
    if not is_dtensor(first):
        return build(op, *operands.values(), total)
    labels = [dim if dim < sharded_dims else None for dim in range(first.ndim)]

    def run_on_this_rank(split: Split, **local: Any) -> Any:
        parts, with_other_positions = list(local.values()), split.ranks_along(labels[-1])
        waiting = split.ranks_along(*labels) if total is None else with_other_positions
        segments = waiting.raise_on_all_ranks(op, parts[0], lambda: build(op, *parts, total))
        if total is None:
            segments = build(
                op, *parts, waiting.all_reduce_max(total_of(segments), parts[0].device)
            )
        if not split.is_split(labels[-1]):
            return segments
        lengths = with_other_positions.all_reduce_sum(segments._lengths)
        return segments._with_tensors({"_slots": segments._slots, "_lengths": lengths})

    labelled = {name: (value, labels) for name, value in operands.items()}
    return run_on_shards(op, run_on_this_rank, labelled, [labels])


def derive(
    op: str,
    function: Callable[[Any], Tensor],
    segments: Any,
    *,
    per_position: bool,
    needs_whole_rows: bool = False,
) -> Tensor:
    """Return ``function(segments)``, a tensor with the segments' batch dims and one more.

    Args:
        op: The property's name, for messages.
        function: Works on plain segments.
        segments: The segments, plain or not.
        per_position: Whether the result's last dim stands for the positions.
        needs_whole_rows: Whether ``function`` must see all positions of a row.
    """
    if not is_dtensor(segments._slots):
        return function(segments)
    batch = range(segments._slots.ndim - 1)
    labels = [*batch, None if needs_whole_rows else len(batch)]
    return run_on_shards(
        op,
        lambda _, segments: function(segments),
        {"segments": (segments, labels)},
        [labels if per_position else batch],
    )


def broadcast(
    op: str, function: Callable[[Tensor, Any], Tensor], values: Tensor, segments: Any, dim: int
) -> Tensor:
    """Return ``function(values, segments)``, whose ``dim`` has positions in place of segments."""
    if not is_dtensor(values):
        return function(values, segments)
    labels = range(values.ndim)
    return run_on_shards(
        op,
        lambda _, values, segments: function(values, segments),
        {
            "values": (values, [None if label == dim else label for label in labels]),
            "segments": (segments, [*range(segments._slots.ndim - 1), dim]),
        },
        [labels],
    )
