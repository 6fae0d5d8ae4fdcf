"""A table's sparse gradient: the rows that are read become a small table of their own."""

from typing import Any

import torch
from torch import Tensor

from torchops._core import runtime


class _Rows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, rows: Tensor, op: str) -> Tensor:
        ctx.save_for_backward(rows)
        ctx.shape, ctx.op = table.shape, op
        return table.index_select(0, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        if runtime.backward_route(grad) == "traced":
            raise ValueError(
                f"{ctx.op}: sparse_grad gives first derivatives only, one at a time. Leave it out."
            )
        rows = ctx.saved_tensors[0][None]
        return runtime.unchecked_coo(rows, grad.contiguous(), ctx.shape), None, None


def compacted(op: str, table: Tensor, index: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """The small table, and ``index`` into it. Padding adds no row for an optimizer to move."""
    rows = index.flatten()
    if mask is not None and len(rows):
        kept = torch.broadcast_tensors(mask, index)[0].sum_to_size(index.shape).flatten() > 0
        rows = torch.where(kept, rows, rows.gather(0, kept.max(0, True).indices))
    if runtime.is_readable(rows):
        rows, places = rows.unique(return_inverse=True)
    else:
        places = torch.arange(len(rows), device=rows.device)
    return _Rows.apply(table, rows, op), places.view(index.shape)
