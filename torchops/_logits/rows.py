"""The tensors that the kernels pass around, and how they are cut into blocks of rows.

A *row* is the ``V`` logits of one token, and a *head* is the linear layer that makes them from the
token's hidden state. Every tensor here but the head's weight and bias has the shape
``(*batch, n)``, in which a batch dim of size 1 broadcasts. One cut therefore serves them all.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchops._core import runtime


class Operands(NamedTuple):
    """The checked tensors of one call."""

    input: Tensor  # The logits (*batch, V), or the hidden states (*batch, H) if there is a weight.
    labels: Tensor  # These are (*batch, K), and all in range.
    row_mask: Tensor | None = None  # Rows marked False may hold NaN, and their scores are garbage.
    temperature: Tensor | None = None
    class_mask: Tensor | None = None  # Classes marked False count as logits of -inf.
    softcap: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None


class Options(NamedTuple):
    """The dtypes of one call, and which of the optional scores it needs."""

    dtype: torch.dtype  # The scores, and all arithmetic after the head's product, have this dtype.
    matmul_dtype: torch.dtype = torch.float32  # The head multiplies in this dtype.
    with_entropy: bool = False
    with_log_total: bool = False
    with_argmax: bool = False


class Scores(NamedTuple):
    """What a kernel returns. ``log_probs`` is ``(*batch, K)``, and the others are ``(*batch, 1)``.

    ``peak`` is the largest logit after the softcap, and counts as a constant in derivatives. A
    kernel may leave it 0 if there is no temperature and no optional score. It is always -inf for a
    row of nothing but -inf.
    """

    log_probs: Tensor
    peak: Tensor
    entropy: Tensor | None
    log_total: Tensor | None  # This is log(sum(exp((logits - peak) / temperature))).
    argmax: Tensor | None  # This is the first class whose logit is the peak, as int64.


class BackwardInputs(NamedTuple):
    """What a backward pass reads beside the operands: two saved scores, and the gradients."""

    peak: Tensor
    entropy: Tensor | None
    grad_log_probs: Tensor
    grad_entropy: Tensor | None
    grad_log_total: Tensor | None


class Gradients(NamedTuple):
    """The gradients of the operands of the same names, or None where none is needed."""

    input: Tensor | None
    temperature: Tensor | None  # Each row has an entry, even if rows share a temperature.
    weight: Tensor | None = None
    bias: Tensor | None = None


class Needs(NamedTuple):
    """Whether each operand of the same name needs a gradient."""

    input: bool
    temperature: bool
    weight: bool
    bias: bool


def skips_masked_rows(operands: Operands) -> bool:
    """Return whether ``in_blocks`` leaves masked rows out, as it does if it can read the mask."""
    return operands.row_mask is not None and runtime.route(operands.row_mask) == "cpu"


def in_blocks(
    max_rows: int, operands: Operands, *inputs: BackwardInputs, outputs: Scores | Gradients
) -> Iterator[Sequence[Any]]:
    """Yield ``(operands, *inputs, outputs)`` for at most ``max_rows`` rows at a time.

    The caller fills in each block of ``outputs``. Blocks are views, except where the CPU skips some
    of a block's rows: it then yields copies of the other rows, and copies the outputs back.
    """
    skips = skips_masked_rows(operands)
    # All views are made first, since Python is several times slower once a block fills the cache.
    for block, *records in list(_split([operands, *inputs, outputs], max_rows)):
        if not skips:
            yield block, *records
        elif block.row_mask.all():
            yield block._replace(row_mask=None), *records
        elif block.row_mask.any():
            batch = block.input.shape[:-1]
            kept = block.row_mask.squeeze(-1).expand(batch).nonzero().unbind(1)
            copies = [
                record._make(t if t is None else t.expand(*batch, -1)[kept] for t in record)
                for record in (block._replace(row_mask=None), *records)
            ]
            yield copies
            for output, copy in zip(records[-1], copies[-1], strict=True):
                if output is not None:
                    output[kept] = copy


def _split(records: Sequence[Any], max_rows: int) -> Iterator[Sequence[Any]]:
    """Cut named tuples of tensors, the operands first, into views. Any strides will do."""
    batch = records[0].input.shape[:-1]
    if batch.numel() <= max_rows:
        yield records
        return
    dim = next(dim for dim, size in enumerate(batch) if size > 1)
    step = max(max_rows * batch[dim] // batch.numel(), 1)
    starts = range(0, batch[dim], step)
    if records[0].input.is_cpu:  # Full blocks divide well among the threads.
        sizes = [min(step, batch[dim] - start) for start in starts]
    else:  # A small last block would leave most of an accelerator idle.
        sizes = [(batch[dim] + extra) // len(starts) for extra in range(len(starts))]

    def pieces(tensor: Tensor | None) -> Sequence[Tensor | None]:
        if tensor is None or tensor.shape[dim] == 1:
            return [tensor] * len(sizes)
        return tensor.split(sizes, dim)

    cut = [map(record._make, zip(*map(pieces, record), strict=True)) for record in records]
    for block in zip(*cut, strict=True):
        yield from _split(block, max_rows)
