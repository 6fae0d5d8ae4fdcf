"""Kernels that might beat the defaults on an accelerator. None enters the package untimed.

They check nothing and round half precision more than once, so their times show the most that a
real kernel of the same kind could gain.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

# One thread adds up each bag and channel, so long bags leave most of a GPU idle.
_RUN = 32


def masked_mean(x: Tensor, mask: Tensor) -> Tensor:
    """Padding points at row 0 of the table, which is skipped, and then added if it is kept."""
    rows, length, channels = x.shape
    run = _RUN if length % _RUN == 0 else length
    index = torch.arange(rows * length, device=x.device).view(-1, run) * mask.view(-1, run)
    runs = embedding_bag(index, x.view(-1, channels), mode="sum", padding_idx=0)
    total = runs.view(rows, -1, channels).sum(1)
    total[0] += torch.where(mask[0, 0], x[0, 0], 0)
    return total / mask.sum(1, True)


def packed_mean(x: Tensor, offsets: Tensor) -> Tensor:
    index = torch.arange(len(x), device=x.device)
    return embedding_bag(index, x, offsets, mode="mean", include_last_offset=True)


def packed_max(x: Tensor, offsets: Tensor) -> Tensor:
    return torch.segment_reduce(x, "max", offsets=offsets, unsafe=True)


def _flat(x: Tensor, index: Tensor) -> Tensor:
    firsts = torch.arange(0, x.shape[0] * x.shape[1], x.shape[1], device=x.device)
    return (index.flatten(1) + firsts.unsqueeze(1)).flatten()


def index_select(x: Tensor, index: Tensor) -> Tensor:
    return x.flatten(0, 1).index_select(0, _flat(x, index)).view(*index.shape, x.shape[2])


class _ScatterAddBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, rows: Tensor) -> Tensor:
        ctx.rows, ctx.shape = rows, table.shape
        return table.index_select(0, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        index = ctx.rows.unsqueeze(1).expand_as(grad)
        return grad.new_zeros(ctx.shape).scatter_add_(0, index, grad), None


def flat_scatter_add(x: Tensor, index: Tensor) -> Tensor:
    rows = _ScatterAddBackward.apply(x.flatten(0, 1), _flat(x, index))
    return rows.view(*index.shape, x.shape[2])
