"""Gathers and scatters in the fewest launches, for eager calls on any device."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchops._core import accuracy, runtime, shapes, tensors
from torchops._gather import portable
from torchops._gather.plan import GatherPlan
from torchops._gather.portable import Writes


def add_at(terms: Tensor, index: Tensor, dim: int, size: int) -> Tensor:
    """Add ``terms`` at ``index`` into zeros that have ``size`` places along ``dim``.

    Where many terms may meet at one place, they are added in a wider dtype.
    """
    dtype, count = terms.dtype, index.shape[dim]
    wide = accuracy.for_index(dtype, index, dim)
    add = Tensor.scatter_add if runtime.backward_route(terms) == "traced" else Tensor.scatter_add_

    def add_to_zeros(terms: Tensor, index: Tensor, size: int, dtype: torch.dtype) -> Tensor:
        zeros = terms.new_zeros(shapes.resized(terms.shape, (dim,), (size,)), dtype=dtype)
        return add(zeros, dim, index.expand(terms.shape), tensors.to(terms, dtype))

    if wide in (dtype, torch.float32) or size <= 2 * count:
        return tensors.to(add_to_zeros(terms, index, size, wide), dtype)
    # One write to each place collects the others, so that nothing of a large table's size is wide.
    collected = add_to_zeros(terms, portable.representatives(index, dim), count, wide)
    return add_to_zeros(collected, index, size, dtype)


class Gather(torch.autograd.Function):
    """A gather whose forward and backward passes are given as functions.

    They are called as ``read(input, coordinates, plan)`` and ``add(grad, coordinates, plan)``.
    """

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, plan: GatherPlan, read: Any, add: Any, *coordinates: Tensor
    ) -> Tensor:
        ctx.save_for_backward(*coordinates)
        ctx.plan, ctx.add = plan, add
        return read(input, coordinates, plan).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        total = ctx.add(grad, ctx.saved_tensors, ctx.plan).view(ctx.plan.shape)
        return total, *[None] * (3 + ctx.plan.depth)


def _wide_gradient(grad: Tensor, coordinates: Sequence[Tensor], plan: GatherPlan) -> Tensor:
    """Return a gather's gradient, with repeated reads added up in a wider dtype.

    PyTorch's own backward pass adds in the input's dtype. On CUDA, 1,000 bfloat16 reads of one
    value then get a gradient of 256.
    """
    (index, *others), dim, end = coordinates, plan.dim, plan.dim + plan.depth
    for size, coordinate in zip(plan.shape[dim + 1 :], others, strict=False):
        index = index * size + coordinate
    flat = (*plan.shape[:dim], shapes.product(plan.shape[dim:end]), *plan.shape[end:])
    writes = portable.fold(index, None, grad, replace(plan, shape=flat, depth=1), "sum")
    return add_at(writes.updates, writes.index, dim, flat[dim])


def gather_with_wide_backward(
    input: Tensor, coordinates: Sequence[Tensor], plan: GatherPlan
) -> Tensor:
    """Read in the input's dtype, and widen only in the backward pass."""
    return Gather.apply(input, plan, portable.gather, _wide_gradient, *coordinates)


def scatter(input: Tensor, writes: Writes) -> Tensor:
    """Overwrite a copy of ``input`` so that the last write to each place wins, on any device.

    Writes that collide are all given the last one's value, so it does not matter which lands.
    """
    index, _, updates, dim, _ = writes
    winner, write_number = portable.winners(index, dim, input.shape[dim])
    values = tensors.take(updates.detach(), (winner,), dim)
    if runtime.records_grad(updates):
        values = torch.where(winner == write_number, updates, values)
    return portable.put(input, Writes(index, None, values, dim, None))
