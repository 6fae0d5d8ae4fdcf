"""The eager masked sum as one operator, for compiled CPU graphs. Importing this defines it."""

from typing import Any

import torch
from torch import Tensor

from torchops._core import runtime, shapes
from torchops._groups.plan import Dtypes
from torchops._groups.selection import Selection, make_groups


def _masked_sum(input: Tensor, mask: Tensor, dims: list[int], mean: bool) -> Tensor:
    selection = Selection(mask, dims, None, None)
    groups = make_groups("", input, selection, Dtypes(input.dtype, input.dtype)).groups
    return groups.reduce(input.detach(), "mean" if mean else "sum").contiguous()


def _masked_sum_shape(input: Tensor, mask: Tensor, dims: list[int], mean: bool) -> Tensor:
    return input.new_empty(shapes.resized(input.shape, tuple(dims), [1] * len(dims)))


def _save(ctx: Any, inputs: Any, output: Tensor) -> None:
    input, mask, ctx.dims, ctx.mean = inputs
    ctx.shape = input.shape
    ctx.save_for_backward(mask)


def _masked_sum_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (mask,) = ctx.saved_tensors
    mask = mask.expand(shapes.resized(mask.shape, ctx.dims, [ctx.shape[d] for d in ctx.dims]))
    slope = grad / mask.sum(ctx.dims, True).clamp_min(1) if ctx.mean else grad
    return torch.where(mask, slope, 0).expand(ctx.shape), None, None, None


runtime.library.define("_masked_sum(Tensor input, Tensor mask, int[] dims, bool mean) -> Tensor")
runtime.library.impl("_masked_sum", _masked_sum, "CPU")
runtime.library.impl("_masked_sum", _masked_sum_shape, "Meta")
torch.library.register_autograd(
    "torchops::_masked_sum", _masked_sum_backward, setup_context=_save, lib=runtime.library
)
