"""Gathers and scatters in the fewest launches, for eager calls on any device."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchops._core import runtime, shapes, tensors
from torchops._gather import portable
from torchops._gather.plan import Plan, make_plan
from torchops._gather.portable import Writes


class _Float32Backward(torch.autograd.Function):
    """CUDA's own backward adds in half precision, so 1,000 bfloat16 reads of a value give 256."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, plan: Plan, *coordinates: Tensor) -> Tensor:
        ctx.save_for_backward(*coordinates)
        ctx.plan = plan
        return portable.gather(input, coordinates, plan).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        plan, (index, *others) = ctx.plan, ctx.saved_tensors
        dim, end = plan.dim, plan.dim + plan.depth
        for size, each in zip(plan.shape[dim + 1 :], others, strict=False):
            index = index * size + each
        flat = (*plan.shape[:dim], shapes.product(plan.shape[dim:end]), *plan.shape[end:])
        total = grad.new_zeros(flat, dtype=torch.float32)
        reads = make_plan("", total, index, dim, plan.batch_dims)
        writes = portable.fold(index, None, grad.float(), reads, "sum")
        add = total.scatter_add if runtime.backward_route(grad) == "traced" else total.scatter_add_
        total = add(dim, writes.index.expand(writes.updates.shape), writes.updates)
        return total.to(grad.dtype).view(plan.shape), None, *[None] * plan.depth


def gather_with_float32_backward(
    input: Tensor, coordinates: Sequence[Tensor], plan: Plan
) -> Tensor:
    return _Float32Backward.apply(input, plan, *coordinates)


def scatter(input: Tensor, writes: Writes) -> Tensor:
    """Writes that collide all carry the winner's value, so it does not matter which lands."""
    index, _, updates, dim, _ = writes
    winner, own = portable.winners(index, dim, input.shape[dim])
    values = tensors.take(updates.detach(), (winner,), dim)
    if runtime.records_grad(updates):
        values = torch.where(winner == own, updates, values)
    return portable.put(input, Writes(index, None, values, dim, None))
