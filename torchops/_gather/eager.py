"""Gathers and scatters in the fewest launches, for eager calls on any device."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchops._core import accuracy, dtypes, runtime, shapes, tensors
from torchops._gather import portable
from torchops._gather.plan import Plan
from torchops._gather.portable import Writes


def add_at(terms: Tensor, index: Tensor, dim: int, size: int) -> Tensor:
    """Zeros with ``size`` places along ``dim``, and ``terms`` accurately added at ``index``."""
    dtype, count = terms.dtype, index.shape[dim]
    wide = accuracy.for_index(dtype, index, dim)
    add = Tensor.scatter_add if runtime.backward_route(terms) == "traced" else Tensor.scatter_add_

    def added(terms: Tensor, index: Tensor, size: int, dtype: torch.dtype) -> Tensor:
        zeros = terms.new_zeros(shapes.resized(terms.shape, (dim,), (size,)), dtype=dtype)
        return add(zeros, dim, index.expand(terms.shape), tensors.to(terms, dtype))

    if wide == dtype or dtype in dtypes.HALVES or size <= 2 * count:
        return tensors.to(added(terms, index, size, wide), dtype)
    # One write to each place collects the others, so that nothing of a large table's size is wide.
    collected = added(terms, portable.representatives(index, dim), count, wide)
    return added(collected, index, size, dtype)


def gather(input: Tensor, coordinates: Sequence[Tensor], plan: Plan) -> Tensor:
    result = input.gather(plan.dim, coordinates[0].reshape(*plan.lined_up).expand(*plan.expanded))
    return result if len(plan.expanded) == len(plan.result) else result.view(plan.result)


class Gather(torch.autograd.Function):
    """``read`` and ``add`` take the input or the gradient, the coordinates and the plan."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, plan: Plan, read: Any, add: Any, *at: Tensor) -> Tensor:
        ctx.save_for_backward(*at)
        ctx.plan, ctx.add = plan, add
        return read(input, at, plan).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        total = ctx.add(grad, ctx.saved_tensors, ctx.plan).view(ctx.plan.shape)
        return total, *[None] * (3 + ctx.plan.depth)


def _wide_gradient(grad: Tensor, coordinates: Sequence[Tensor], plan: Plan) -> Tensor:
    """PyTorch's own adds in the input's dtype: 1,000 bfloat16 reads of a value give 256 on CUDA."""
    (index, *others), dim, end = coordinates, plan.dim, plan.dim + plan.depth
    for size, each in zip(plan.shape[dim + 1 :], others, strict=False):
        index = index * size + each
    flat = (*plan.shape[:dim], shapes.product(plan.shape[dim:end]), *plan.shape[end:])
    writes = portable.fold(index, None, grad, replace(plan, shape=flat, depth=1), "sum")
    return add_at(writes.updates, writes.index, dim, flat[dim])


def gather_with_wide_backward(input: Tensor, coordinates: Sequence[Tensor], plan: Plan) -> Tensor:
    return Gather.apply(input, plan, portable.gather, _wide_gradient, *coordinates)


def scatter(input: Tensor, writes: Writes) -> Tensor:
    """Writes that collide all carry the winner's value, so it does not matter which lands."""
    index, _, updates, dim, _ = writes
    winner, own = portable.winners(index, dim, input.shape[dim])
    values = tensors.take(updates.detach(), (winner,), dim)
    if runtime.records_grad(updates):
        values = torch.where(winner == own, updates, values)
    return portable.put(input, Writes(index, None, values, dim, None))
