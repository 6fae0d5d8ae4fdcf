"""Pools of a jagged nested tensor, which are segment pools of its packed values.

A jagged ``(B, T*, C)`` tensor stores its rows end to end, as ``(N, C)`` values with offsets. The
values are pooled with one segment for each row, and the results are then laid out as a pool of the
padded batch would give them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchops._core import arguments, bounds, private_ops
from torchops._core.results import ValuesIndices
from torchops._groups.jagged import row_extents, unpacked
from torchops._groups.plan import Dim
from torchops._groups.selection import Operands


def _packed_values(op: str, name: str, operand: Any, input: Any) -> Any:
    """Check that a mask or weights are jagged like ``input``, and return their packed values."""
    if operand is None:
        return None
    message = f"{op}: {name} must be jagged, with the input's offsets and lengths."
    if getattr(operand, "layout", None) != torch.jagged:
        raise ValueError(message)
    for expected, actual in zip(row_extents(input), row_extents(operand), strict=True):
        if expected.shape != actual.shape or expected.device != actual.device:
            raise ValueError(message)
        bounds.require(expected == actual, message, lambda _: ValueError(message))
    return operand.values()


def pool_jagged(
    op: str,
    pool_packed: Callable[..., Any],
    operands: Sequence[Any],
    dim: Dim,
    keepdim: bool,
    leading_rank: int,
) -> Any:
    """Pool a jagged input over its ragged dim.

    Args:
        op: The public function's name, for messages.
        pool_packed: It is called as ``pool_packed(operands, dim)``, and pools dense ``Operands``
            over the segments of that dim.
        operands: The input, mask, lengths, segments, weights and indices, as the user gave them.
        dim: The user's ``dim``, which must be None or the ragged dim.
        keepdim: Whether the ragged dim stays in the result, with size 1.
        leading_rank: How many dims the pool puts in front of the input's, as quantiles do.
    """
    input, mask, lengths, segments, weights, indices = operands
    ragged_dim = private_ops.ragged_dim(input)
    if dim is not None and arguments.dims(op, dim, [0] * input.ndim) != (ragged_dim,):
        raise ValueError(
            f"{op}: a jagged input pools over its ragged dim, {ragged_dim}, but dim is {dim}."
        )
    if lengths is not None or segments is not None:
        raise ValueError(f"{op}: a jagged input has its own lengths. Pass no lengths or segments.")
    if indices is not None:
        raise TypeError(f"{op}: with indices, input must be a plain dense tensor.")
    mask = _packed_values(op, "mask", mask, input)
    weights = _packed_values(op, "weights", weights, input)
    packed, row_segments, packed_dim = unpacked(input)
    pooled = pool_packed(Operands(packed, mask, None, row_segments, weights), packed_dim)

    def batch_first(result: Tensor) -> Tensor:
        """Move the dim of the segments to where the jagged input has its batch dim."""
        return result.movedim(packed_dim + leading_rank, leading_rank).contiguous()

    def with_kept_dim(result: Tensor) -> Tensor:
        """Put the ragged dim back with size 1, if the user asked for that."""
        return result.unsqueeze(ragged_dim + leading_rank) if keepdim else result

    if not isinstance(pooled, ValuesIndices):
        return with_kept_dim(batch_first(pooled))
    # The positions count along the packed values, but the user counts from each row's start.
    row_starts = input.offsets()[:-1].view(-1, *[1] * (packed.ndim - 1))
    positions = (batch_first(pooled.indices) - row_starts).clamp_min(-1)
    return ValuesIndices(with_kept_dim(batch_first(pooled.values)), with_kept_dim(positions))
