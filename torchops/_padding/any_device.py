"""Padded stacks that copy each element once."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from torchops._core import runtime, shapes
from torchops._padding.plan import StackPlan


def by_pad_sequence(elements: Sequence[Tensor], mask: Tensor, plan: StackPlan) -> Tensor:
    """Stack with PyTorch's ``pad_sequence``, whose loop is in C++."""
    return pad_sequence(list(elements), True, plan.fill, "left" if plan.left else "right")


def by_cat(elements: Sequence[Tensor], mask: Tensor, plan: StackPlan) -> Tensor:
    """Stack with one ``cat``, since padding along dim 0 lies between the elements in memory."""
    first, (size,), (lengths,) = elements[0], plan.sizes, plan.lengths
    block = first.new_full((size - min(lengths), *first.shape[1:]), plan.fill)
    pads = {length: block.narrow(0, 0, size - length) for length in set(lengths)}
    pieces = [first] * (2 * len(elements))
    pieces[plan.left :: 2] = elements
    pieces[not plan.left :: 2] = [pads[length] for length in lengths]
    with runtime.without_autocast(first):
        return torch.cat(pieces).view(len(elements), size, *first.shape[1:])


def _corners(batch: Tensor, plan: StackPlan) -> list[Tensor]:
    """Return, for each element, the view of ``batch`` that holds its values."""
    rows = list(batch.unbind())
    for dim, size, lengths in zip(plan.dims, plan.sizes, plan.lengths, strict=True):
        pairs = zip(rows, lengths, strict=True)
        rows = [row.narrow(dim, size - n if plan.left else 0, n) for row, n in pairs]
    return rows


class _Stack(torch.autograd.Function):
    """A padded stack, whose backward pass gives each element a view of the batch's gradient."""

    @staticmethod
    def forward(ctx: Any, plan: StackPlan, *elements: Tensor) -> Tensor:
        ctx.plan = plan
        shape = shapes.resized(elements[0].shape, plan.dims, plan.sizes)
        batch = elements[0].new_full((len(elements), *shape), plan.fill)
        for corner, element in zip(_corners(batch, plan), elements, strict=True):
            corner.copy_(element)
        return batch

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_corners(grad, ctx.plan)


def by_copies(elements: Sequence[Tensor], mask: Tensor, plan: StackPlan) -> Tensor:
    """Copy each element into a filled batch.

    The backward pass is written by hand. Autograd's would make a gradient of the whole batch's size
    for each element.
    """
    return _Stack.apply(plan, *elements)
