"""The eager kernel for hidden states, which builds only one block of their logits at a time.

The forward pass multiplies a block of hidden states by the head's weight, scores those logits and
drops them. The backward pass multiplies again, overwrites the logits with their gradient, and
passes that on to the hidden states, the weight and the bias.
"""

import torch
from torch import Tensor

from torchops._core import runtime, tensors
from torchops._logits import blockwise
from torchops._logits.rows import (
    BackwardInputs,
    Gradients,
    Operands,
    Scores,
    in_blocks,
    skips_masked_rows,
)

# Each block passes over the whole weight and its gradient, so fewer rows would be bound by memory.
_CPU_BLOCK_ROWS = 256
_DEVICE_BLOCK_ROWS = 512


def _max_block_rows(hidden: Tensor) -> int:
    return _CPU_BLOCK_ROWS if hidden.is_cpu else _DEVICE_BLOCK_ROWS


def _take_head(operands: Operands, dtype: torch.dtype) -> tuple[Operands, Tensor, Tensor | None]:
    """Return the operands that have rows, and apart from them the weight and bias in ``dtype``."""
    assert operands.weight is not None
    bias = None if operands.bias is None else operands.bias.to(dtype)
    return operands._replace(weight=None, bias=None), operands.weight.to(dtype), bias


def _hidden_matrix(block: Operands, dtype: torch.dtype) -> Tensor:
    """Return a block's hidden states as ``(rows, H)``, with its masked rows zeroed."""
    hidden = block.input if block.row_mask is None else torch.where(block.row_mask, block.input, 0)
    return tensors.to(hidden, dtype).reshape(hidden.shape[:-1].numel(), hidden.shape[-1])


def _linear(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute ``F.linear`` by an in-place product, which selective checkpointing does not save."""
    logits = hidden.new_empty(len(hidden), len(weight))
    if bias is None:
        return logits.addmm_(hidden, weight.T, beta=0)
    return logits.copy_(bias).addmm_(hidden, weight.T)


def forward(operands: Operands, scores: Scores, matmul_dtype: torch.dtype) -> None:
    """Fill in ``scores``, which must hold zeros."""
    operands, weight, bias = _take_head(operands, matmul_dtype)
    for block, out in in_blocks(_max_block_rows(operands.input), operands, outputs=scores):
        hidden = _hidden_matrix(block, matmul_dtype)
        logits = _linear(hidden, weight, bias).view(*block.input.shape[:-1], -1)
        blockwise.forward(block._replace(input=logits), out, save_memory=False)
        del logits  # Otherwise two blocks of logits would exist at once.


def backward(
    operands: Operands, inputs: BackwardInputs, gradients: Gradients, matmul_dtype: torch.dtype
) -> None:
    """Fill in ``gradients``. Those of the weight and the bias must hold zeros, and may be wide."""
    operands, weight, bias = _take_head(operands, matmul_dtype)
    max_rows = _max_block_rows(operands.input)
    row_gradients = Gradients(gradients.input, gradients.temperature)
    for block, upstream, out in in_blocks(max_rows, operands, inputs, outputs=row_gradients):
        hidden = _hidden_matrix(block, matmul_dtype)
        logits = _linear(hidden, weight, bias).view(*block.input.shape[:-1], -1)
        blockwise.backward(
            block._replace(input=logits), upstream, out._replace(input=logits), save_memory=False
        )
        grad_logits = logits.view(len(hidden), -1)
        with runtime.without_autocast(hidden):
            if out.input is not None:
                out.input.copy_((grad_logits @ weight).view(out.input.shape))
            if gradients.weight is not None and gradients.weight.dtype == matmul_dtype:
                gradients.weight.addmm_(grad_logits.T, hidden)
            elif gradients.weight is not None:
                gradients.weight.add_(grad_logits.T @ hidden)
            if gradients.bias is not None:  # A sum, unlike a product, would first widen the block.
                gradients.bias.add_(grad_logits.T @ grad_logits.new_ones(len(hidden)))
        del logits, grad_logits  # Otherwise two blocks of logits would exist at once.
    row_mask = operands.row_mask
    if gradients.input is not None and row_mask is not None and not skips_masked_rows(operands):
        gradients.input.masked_fill_(~row_mask, 0)  # Zero times an infinite weight gave NaN.
