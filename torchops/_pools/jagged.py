"""Pools of a jagged nested tensor, which are segment pools of its values."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torchops._core import arguments, bounds, runtime
from torchops._core.results import ValuesIndices
from torchops._groups.jagged import row_extents, unpacked
from torchops._groups.plan import Dim
from torchops._groups.selection import Operands


def _values_like(op: str, name: str, value: Any, input: Any) -> Any:
    if value is None:
        return None
    message = f"{op}: {name} must be jagged, with the input's offsets and lengths."
    if getattr(value, "layout", None) != torch.jagged:
        raise ValueError(message)
    for ours, theirs in zip(row_extents(input), row_extents(value), strict=True):
        if ours.shape != theirs.shape or ours.device != theirs.device:
            raise ValueError(message)
        bounds.require(ours == theirs, message, lambda at: ValueError(message))
    return value.values()


def pool_jagged(
    op: str, pool: Callable[..., Any], operands: Sequence[Any], dim: Dim, keepdim: bool, lead: int
) -> Any:
    """``pool`` takes ``Operands`` and a dim. Its results have ``lead`` more dims in front."""
    input, mask, lengths, segments, weights, indices = operands
    ragged = runtime.ragged_dim(input)
    if dim is not None and arguments.dims(op, dim, [0] * input.ndim) != (ragged,):
        raise ValueError(
            f"{op}: a jagged input pools over its ragged dim, {ragged}, but dim is {dim}."
        )
    if lengths is not None or segments is not None:
        raise ValueError(f"{op}: a jagged input has its own lengths. Pass no lengths or segments.")
    if indices is not None:
        raise TypeError(f"{op}: with indices, input must be a plain dense tensor.")
    mask = _values_like(op, "mask", mask, input)
    weights = _values_like(op, "weights", weights, input)
    values, rows, along = unpacked(input)
    found = pool(Operands(values, mask, None, rows, weights), along)
    results = [
        each.movedim(along + lead, lead).contiguous()
        for each in (found if isinstance(found, tuple) else [found])
    ]
    if len(results) > 1:  # positions count from each row's start
        starts = input.offsets()[:-1].view(-1, *[1] * (values.ndim - 1))
        results[1] = (results[1] - starts).clamp_min(-1)
    results = [each.unsqueeze(ragged + lead) for each in results] if keepdim else results
    return ValuesIndices(*results) if len(results) > 1 else results[0]
