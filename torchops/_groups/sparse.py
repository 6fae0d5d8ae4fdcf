"""Reading rows of a table whose gradient is sparse, with an entry for each read."""

from typing import Any

import torch
from torch import Tensor

from torchops._core import runtime


class _Rows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, rows: Tensor, kept: Tensor | None, op: str) -> Tensor:
        ctx.save_for_backward(rows, kept)
        ctx.shape, ctx.op = table.shape, op
        return table.index_select(0, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if runtime.backward_route(grad) == "traced":
            raise ValueError(
                f"{ctx.op}: sparse_grad gives first derivatives only, one at a time. Leave it out."
            )
        rows, kept = ctx.saved_tensors
        # Padding must name no row of its own, which an optimizer with momentum would move.
        if kept is not None and runtime.is_readable(kept):
            places = kept.nonzero()[:, 0]
            rows, grad = rows.index_select(0, places), grad.index_select(0, places)
        elif kept is not None and len(rows):
            rows = torch.where(kept, rows, rows.gather(0, kept.max(0, True).indices))
        return runtime.unchecked_coo(rows[None], grad.contiguous(), ctx.shape), None, None, None


def read(op: str, table: Tensor, index: Tensor, mask: Tensor | None) -> Tensor:
    """``index`` and ``mask`` have the result's rank."""
    if mask is not None:
        mask = torch.broadcast_tensors(mask, index)[0].sum_to_size(index.shape).flatten() > 0
    leading = index.shape[: index.ndim - table.ndim + 1]
    return _Rows.apply(table, index.flatten(), mask, op).view(*leading, *table.shape[1:])
