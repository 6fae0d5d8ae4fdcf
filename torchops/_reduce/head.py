"""A linear head in front of the blocks of ``labels``: only one block of logits exists at a time."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from torchops._core import runtime, tensors
from torchops._reduce import labels
from torchops._reduce.labels import Rows

# Rows in a block. Each block passes over the weight's gradient, so fewer would be bound by memory.
_CPU_ROWS, _ACCELERATOR_ROWS = 256, 512


class Head(NamedTuple):
    weight: Tensor
    bias: Tensor | None

    def to(self, dtype: torch.dtype) -> "Head":
        return Head(self.weight.to(dtype), None if self.bias is None else self.bias.to(dtype))

    def logits(self, rows: Rows) -> tuple[Tensor, Tensor]:
        """And the hidden states that they come from, without the NaN of rows that are not live."""
        hidden = rows.input if rows.live is None else torch.where(rows.live, rows.input, 0)
        hidden = tensors.to(hidden, self.weight.dtype)
        with runtime.without_autocast(hidden):
            return linear(hidden, self.weight, self.bias), hidden


def _block_logits(block: Rows, head: Head) -> tuple[Tensor, Tensor]:
    """``Head.logits`` by an in-place product, which selective checkpointing does not save."""
    hidden = block.input if block.live is None else torch.where(block.live, block.input, 0)
    hidden = tensors.to(hidden, head.weight.dtype).reshape(
        hidden.shape[:-1].numel(), hidden.shape[-1]
    )
    logits = hidden.new_empty(len(hidden), len(head.weight))
    if head.bias is not None:
        logits.copy_(head.bias)
    logits.addmm_(hidden, head.weight.T, beta=0 if head.bias is None else 1)
    return logits.view(*block.input.shape[:-1], len(head.weight)), hidden


def _most_rows(rows: Rows) -> int:
    return _CPU_ROWS if rows.input.is_cpu else _ACCELERATOR_ROWS


def forward(rows: Rows, head: Head) -> None:
    for block in labels.in_blocks(rows, _most_rows(rows), labels.RESULTS):
        labels.forward(block._replace(input=_block_logits(block, head)[0]))


def backward(rows: Rows, head: Head, grad_weight: Tensor | None, grad_bias: Tensor | None) -> None:
    """It adds to the head's gradients, which may be wider than the head."""
    for block in labels.in_blocks(rows, _most_rows(rows), labels.GRADIENTS):
        logits, hidden = _block_logits(block, head)
        slopes = logits
        labels.backward(block._replace(input=logits, grad_input=slopes))
        flat = slopes.view(-1, slopes.shape[-1])
        with runtime.without_autocast(hidden):
            if block.grad_input is not None:
                block.grad_input.copy_(slopes @ head.weight)
            if grad_weight is not None and grad_weight.dtype == flat.dtype:
                grad_weight.addmm_(flat.T, hidden)
            elif grad_weight is not None:
                grad_weight.add_(flat.T @ hidden)
            if grad_bias is not None:  # as a product, since a sum would first widen the block
                grad_bias.add_(flat.T @ flat.new_ones(len(flat)))
        del logits, slopes, flat  # before the next block's are made
    if rows.grad_input is not None and rows.live is not None and not labels.skips_rows(rows):
        rows.grad_input.masked_fill_(~rows.live, 0)  # 0 times an infinite weight is NaN
