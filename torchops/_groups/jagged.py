"""A jagged nested tensor is a packed batch with its offsets."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchops._core import arguments, bounds, runtime
from torchops._groups.segments import Segments
from torchops._groups.selection import Selection


def _rows(jagged: Any) -> tuple[Tensor, Tensor]:
    """Where each row starts, and its length."""
    offsets, lengths = jagged.offsets(), jagged.lengths()
    return offsets[:-1], offsets.diff() if lengths is None else lengths


def unpacked(jagged: Any) -> tuple[Tensor, Segments, int]:
    """The values, each row's segment, and the dim of the values that those divide."""
    values, dim = jagged.values(), runtime.ragged_dim(jagged) - 1
    if jagged.lengths() is None:
        return values, Segments.from_offsets(jagged.offsets(), values.shape[dim]), dim
    starts, lengths = _rows(jagged)
    return values, Segments.from_spans(starts, starts + lengths, values.shape[dim]), dim


def _values_like(op: str, name: str, value: Any, input: Any) -> Any:
    if value is None:
        return None
    message = f"{op}: {name} must be jagged, with the input's offsets and lengths."
    if getattr(value, "layout", None) != torch.jagged:
        raise ValueError(message)
    for ours, theirs in zip(_rows(input), _rows(value), strict=True):
        if ours.shape != theirs.shape or ours.device != theirs.device:
            raise ValueError(message)
        bounds.require(ours == theirs, message, lambda at: ValueError(message))
    return value.values()


def pool_jagged(
    op: str, pool: Callable[..., list[Tensor]], input: Any, selection: Selection, keepdim: bool
) -> list[Tensor]:
    ragged, given = runtime.ragged_dim(input), selection.dim
    if given is not None and arguments.dims(op, given, [0] * input.ndim) != (ragged,):
        raise ValueError(
            f"{op}: a jagged input pools over its ragged dim, {ragged}, but dim is {given}."
        )
    if selection.lengths is not None or selection.segments is not None:
        raise ValueError(f"{op}: a jagged input has its own lengths. Pass no lengths or segments.")
    mask = _values_like(op, "mask", selection.mask, input)
    weights = _values_like(op, "weights", selection.weights, input)
    values, rows, dim = unpacked(input)
    results = pool(values, Selection(mask, dim, None, rows, weights))
    results = [each.movedim(dim, 0).contiguous() for each in results]
    if len(results) > 1:  # positions count from each row's start
        starts = input.offsets()[:-1].view(-1, *[1] * (values.ndim - 1))
        results[1] = (results[1] - starts).clamp_min(-1)
    return [each.unsqueeze(ragged) for each in results] if keepdim else results
