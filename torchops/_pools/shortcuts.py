"""Whole pools in the fewest operator calls: with no mask, or on the usual ``(B, T, C)`` batch.

Those with a mask hope that no row is empty and that padding holds no NaN, and decline otherwise.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchops._core import dtypes, layout, masks, runtime, shapes
from torchops._core.accuracy import MAX_SEQUENTIAL_TERMS
from torchops._core.kernels import Kernel, Table
from torchops._reduce import bitwise, blocks, table
from torchops._reduce.groups import Plan

_OPERATORS: Any = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax, "min": torch.amin}


def _unmasked(plan: Plan, input: Tensor, mask: None) -> Tensor:
    return _OPERATORS[plan.kind](input, plan.dims, plan.keepdim)


def _unmasked_can(plan: Plan) -> bool:
    if plan.mask is not None or not _keeps_float(plan):
        return False
    if plan.kind in ("max", "min"):
        return not plan.grad  # or ties would share it
    # A mean widens half precision, but a sum rounds its partial results.
    widened = plan.kind == "mean" or plan.dtype == plan.acc_dtype
    return widened and shapes.are_flat(plan.shape, plan.strides, plan.dims)


def _unmasked_pays(plan: Plan) -> bool:
    """The CPU's mean converts all of a half-precision input first."""
    converts = plan.route == "cpu" and plan.kind == "mean" and plan.dtype in dtypes.HALVES
    return not converts or math.prod(plan.shape) < 2 * blocks.BLOCK_NUMEL


def _keeps_float(plan: Plan) -> bool:
    same = plan.dtype == plan.result_dtype
    return same and plan.dtype.is_floating_point and plan.dtype.itemsize > 1 and 0 not in plan.shape


def _is_usual_batch(plan: Plan) -> bool:
    if plan.dims != (1,) or len(plan.shape) != 3 or plan.keepdim or not _keeps_float(plan):
        return False
    rows, length, channels = plan.shape
    return plan.mask == (rows, length, 1) and plan.strides == (length * channels, channels, 1)


def _by_bmm(plan: Plan, input: Tensor, keep: Tensor) -> tuple[Tensor, Tensor]:
    """The means, and the counts."""
    acc_dtype = plan.acc_dtype
    vectors, matrices = keep.type(acc_dtype).unsqueeze_(1), input
    if plan.dtype != acc_dtype:
        matrices = input.type(acc_dtype)
    counts = vectors.sum(2, True)
    means = torch.bmm(vectors, matrices).div_(counts).squeeze_(1)
    return means if matrices is input else means.type(plan.dtype), counts


class _Mean(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, keep: Tensor, plan: Plan) -> Tensor:
        means, ctx.counts = _by_bmm(plan, input, keep)
        ctx.save_for_backward(keep)
        return means

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        slope, keep = (grad.unsqueeze(1) / ctx.counts).type(grad.dtype), ctx.saved_tensors[0]
        keep = keep.unsqueeze(2)
        plain = runtime.backward_route(grad) == "cpu"
        return (
            bitwise.fill_padding(slope, keep) if plain else torch.where(keep, slope, 0),
            None,
            None,
        )


def _mean(plan: Plan, input: Tensor, mask: Tensor) -> Tensor:
    keep = masks.boolean(plan.op, mask, plan.device)
    if torch.is_autocast_enabled("cpu") or not runtime.has_exact_matmul():
        return NotImplemented
    means = _Mean.apply(input, keep, plan) if plan.grad else _by_bmm(plan, input, keep)[0]
    return means if torch.equal(means, means) else NotImplemented


def _mean_pays(plan: Plan) -> bool:
    numel, channels = math.prod(plan.shape), plan.shape[-1]
    if plan.dtype in dtypes.HALVES:
        return numel < table.MIN_HALF_BAG_NUMEL
    wide = (
        channels >= table.MIN_BMM_CHANNELS and numel >= table.MIN_BMM_MATRIX_NUMEL * plan.shape[0]
    )
    return numel < (table.MIN_BAG_NUMEL if wide else table.SMALL_INPUT_NUMEL)


def _extreme(plan: Plan, input: Tensor, mask: Tensor) -> Tensor:
    """Clamping to infinite bounds is vectorised, where selecting is not."""
    keep = masks.boolean(plan.op, mask, plan.device)
    bound = math.inf
    limits = keep.type(plan.dtype).sub_(0.5).mul_(bound if plan.kind == "max" else -bound)
    if plan.kind == "max":
        result = torch.minimum(input, limits.unsqueeze_(2)).amax(1)
        return result if result.min().item() > -bound else NotImplemented
    result = torch.maximum(input, limits.unsqueeze_(2)).amin(1)
    return result if result.max().item() < bound else NotImplemented


def _end(plan: Plan, input: Tensor, mask: Tensor) -> Tensor:
    """Its work goes with the mask and the result, so it serves a large input too."""
    keep = masks.boolean(plan.op, mask, plan.device)
    rows, length, channels = plan.shape
    kept = layout.array(keep)
    if plan.kind == "last":
        places = np.arange(length - 1, rows * length, length) - kept[:, ::-1].argmax(1)
    else:
        places = np.arange(0, rows * length, length) + kept.argmax(1)
    if np.count_nonzero(kept.take(places)) < rows:
        return NotImplemented
    return input.view(-1, channels).index_select(0, torch.from_numpy(places))


def _forward_can(plan: Plan) -> bool:
    return _is_usual_batch(plan) and not plan.grad


SHORTCUTS: Table[Plan] = Table(
    "pool",
    Kernel("unmasked", _unmasked, ("cpu", "eager"), _unmasked_can, _unmasked_pays, (*_OPERATORS,)),
    Kernel(
        "small_mean",
        _mean,
        jobs=("mean",),
        can=lambda plan: _is_usual_batch(plan) and plan.shape[1] <= MAX_SEQUENTIAL_TERMS,
        pays=_mean_pays,
    ),
    Kernel(
        "small_extreme",
        _extreme,
        jobs=("max", "min"),
        can=_forward_can,
        pays=lambda plan: math.prod(plan.shape) < table.MIN_SPARSE_NUMEL,
    ),
    Kernel("small_end", _end, jobs=("first", "last"), can=_forward_can),
    portable=lambda plan, input, mask: None,  # The pool then takes its statistic.
)
