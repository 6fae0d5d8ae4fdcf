"""Reading rows of a table so that its gradient is sparse, as in ``nn.Embedding(sparse=True)``.

The gradient is an uncoalesced COO tensor with one entry for each row that was read.
"""

from typing import Any

import torch
from torch import Tensor

from torchops._core import private_ops, runtime


class _SparseIndexSelect(torch.autograd.Function):
    """This is ``table.index_select(0, rows)`` with a sparse gradient for the table."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, rows: Tensor, kept: Tensor | None, op: str) -> Tensor:
        """Read the rows. ``kept`` is false for the reads that are padding."""
        ctx.save_for_backward(rows, kept)
        ctx.table_shape = table.shape
        ctx.op = op
        return table.index_select(0, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Return the table's gradient, which names no row that only padding has read."""
        if runtime.backward_route(grad) == "traced":
            raise ValueError(
                f"{ctx.op}: sparse_grad gives first derivatives only, one at a time. Leave it out."
            )
        rows, kept = ctx.saved_tensors
        # An optimizer with momentum moves every row that is named, even with a gradient of zero.
        if kept is not None and runtime.is_readable(kept):
            kept_reads = kept.nonzero()[:, 0]
            rows = rows.index_select(0, kept_reads)
            grad = grad.index_select(0, kept_reads)
        elif kept is not None and len(rows):
            # Dropping entries would wait for the device, so padding adds its zeros to a kept row.
            kept_row = rows.gather(0, kept.max(0, keepdim=True).indices)
            rows = torch.where(kept, rows, kept_row)
        grad_table = private_ops.unchecked_coo(rows[None], grad.contiguous(), ctx.table_shape)
        return grad_table, None, None, None


def read(op: str, table: Tensor, index: Tensor, mask: Tensor | None) -> Tensor:
    """Return the rows of ``table`` at ``index``. ``index`` and ``mask`` have the result's rank."""
    kept = None
    if mask is not None:
        # The mask may vary along the channels. A read is kept if any of its channels is.
        mask, _ = torch.broadcast_tensors(mask, index)
        kept = mask.sum_to_size(index.shape).flatten() > 0
    index_dims = index.ndim - table.ndim + 1
    rows = _SparseIndexSelect.apply(table, index.flatten(), kept, op)
    return rows.view(*index.shape[:index_dims], *table.shape[1:])
