"""Shortcuts that do a whole pool in a few operator calls, before any groups are built.

On a small input, a pool's time goes into Python and into operator calls, and not into arithmetic.
These kernels serve the most common calls: a pool with no mask, and a pool over dim 1 of a
contiguous ``(B, T, C)`` batch with a ``(B, T)`` mask. The masked ones assume that no row is empty
and that the padding holds no NaN. They check that afterwards, and return ``NotImplemented`` if it
was not so. The pool then takes its statistic in the usual way.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchops._core import dtypes, layout, masks, runtime, shapes
from torchops._core.accuracy import MAX_SEQUENTIAL_TERMS
from torchops._core.kernels import Kernel, Table
from torchops._groups.padded import Padded
from torchops._reduce import blocks, gradients, table
from torchops._reduce.groups import GroupsPlan

_OPERATORS: Any = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax, "min": torch.amin}


def _is_plain_float(plan: GroupsPlan) -> bool:
    """Return whether the input is not empty, and has the result's floating dtype, not float8."""
    is_float = plan.dtype.is_floating_point and plan.dtype.itemsize > 1
    return is_float and plan.dtype == plan.result_dtype and 0 not in plan.shape


def _is_usual_batch(plan: GroupsPlan) -> bool:
    """Return whether the call pools dim 1 of a contiguous ``(B, T, C)`` under a ``(B, T)`` mask."""
    if plan.dims != (1,) or len(plan.shape) != 3 or plan.keepdim or not _is_plain_float(plan):
        return False
    batch, length, channels = plan.shape
    return plan.mask_shape == (batch, length, 1) and plan.strides == (
        length * channels,
        channels,
        1,
    )


def _is_usual_batch_without_grad(plan: GroupsPlan) -> bool:
    """Return whether the call is on the usual batch, and needs no gradient."""
    return _is_usual_batch(plan) and not plan.needs_grad


def _unmasked(plan: GroupsPlan, input: Tensor, mask: None) -> Tensor:
    """Pool every position by PyTorch's own reduction."""
    return _OPERATORS[plan.kind](input, plan.dims, plan.keepdim)


def _unmasked_can(plan: GroupsPlan) -> bool:
    """Return whether PyTorch's own reduction has the accuracy and the gradient of the pool."""
    if plan.mask_shape is not None or not _is_plain_float(plan):
        return False
    if plan.kind in ("max", "min"):
        # amax shares a gradient among ties, but a pool gives it to the first.
        return not plan.needs_grad
    # PyTorch's mean widens half precision, but its sum rounds the partial results.
    adds_in_acc_dtype = plan.kind == "mean" or plan.dtype == plan.acc_dtype
    return adds_in_acc_dtype and shapes.are_flat(plan.shape, plan.strides, plan.dims)


def _unmasked_pays(plan: GroupsPlan) -> bool:
    """Return False for a large half-precision mean on the CPU, which would copy all its input."""
    copies_input = plan.route == "cpu" and plan.kind == "mean" and plan.dtype in dtypes.HALVES
    return not copies_input or math.prod(plan.shape) < 2 * blocks.BLOCK_NUMEL


def _means_and_counts(plan: GroupsPlan, input: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Return the ``(B, C)`` means by one ``bmm`` with the mask, and the ``(B, 1, 1)`` counts."""
    is_widened = plan.dtype != plan.acc_dtype
    vectors = mask.type(plan.acc_dtype).unsqueeze_(1)
    matrices = input.type(plan.acc_dtype) if is_widened else input
    counts = vectors.sum(2, True)
    means = torch.bmm(vectors, matrices).div_(counts).squeeze_(1)
    return means.type(plan.dtype) if is_widened else means, counts


class _Mean(torch.autograd.Function):
    """This gives the mean by ``bmm`` a gradient that is 0 in the padding, even beside a NaN."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, mask: Tensor, plan: GroupsPlan) -> Tensor:
        """Return the means, and keep the counts for the backward pass."""
        means, ctx.counts = _means_and_counts(plan, input, mask)
        ctx.save_for_backward(mask)
        ctx.plan = plan
        return means

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        """Return the input's gradient, by the formula that all masked sums and means share."""
        (mask,) = ctx.saved_tensors
        groups = Padded(ctx.plan, None).for_backward(mask.unsqueeze(2), grad)
        grad = grad.unsqueeze(1)
        return gradients.input_gradient(groups, grad, grad.dtype, divisor=ctx.counts), None, None


def _small_mean(plan: GroupsPlan, input: Tensor, mask: Tensor) -> Tensor:
    """Return each row's mean, or ``NotImplemented`` if an empty row or the padding made a NaN."""
    mask = masks.to_bool(plan.op, mask, plan.device)
    if torch.is_autocast_enabled("cpu") or not runtime.has_exact_matmul():
        return NotImplemented
    if plan.needs_grad:
        means = _Mean.apply(input, mask, plan)
    else:
        means, _counts = _means_and_counts(plan, input, mask)
    return means if torch.equal(means, means) else NotImplemented


def _small_mean_can(plan: GroupsPlan) -> bool:
    """Return whether the rows are short enough for ``bmm``, which adds in sequence."""
    return _is_usual_batch(plan) and plan.shape[1] <= MAX_SEQUENTIAL_TERMS


def _small_mean_pays(plan: GroupsPlan) -> bool:
    """Return whether the input is below the size at which a tuned reduction becomes faster."""
    numel = math.prod(plan.shape)
    if plan.dtype in dtypes.HALVES:
        return numel < table.MIN_HALF_BAG_NUMEL
    batch, channels = plan.shape[0], plan.shape[-1]
    suits_bmm = channels >= table.MIN_BMM_CHANNELS and numel >= table.MIN_BMM_MATRIX_NUMEL * batch
    return numel < (table.MIN_BAG_NUMEL if suits_bmm else table.SMALL_INPUT_NUMEL)


def _small_extreme(plan: GroupsPlan, input: Tensor, mask: Tensor) -> Tensor:
    """Return each row's maximum or minimum, or ``NotImplemented`` if one is NaN or may be empty.

    For a maximum, the input is clamped to at most +inf where it is kept, and to at most -inf in the
    padding. The CPU vectorises clamping, but not ``torch.where``.
    """
    mask = masks.to_bool(plan.op, mask, plan.device)
    signs = mask.type(plan.dtype).sub_(0.5)
    if plan.kind == "max":
        result = torch.minimum(input, signs.mul_(math.inf).unsqueeze_(2)).amax(1)
        return result if result.min().item() > -math.inf else NotImplemented
    result = torch.maximum(input, signs.mul_(-math.inf).unsqueeze_(2)).amin(1)
    return result if result.max().item() < math.inf else NotImplemented


def _first_or_last(plan: GroupsPlan, input: Tensor, mask: Tensor) -> Tensor:
    """Return each row's first or last kept value, or ``NotImplemented`` if a row is empty.

    Its work grows only with the mask and the result, so it serves a large input too.
    """
    is_kept = layout.to_numpy(masks.to_bool(plan.op, mask, plan.device))
    batch, length, channels = plan.shape
    if plan.kind == "last":
        row_ends = np.arange(length - 1, batch * length, length)
        flat_positions = row_ends - is_kept[:, ::-1].argmax(1)
    else:
        row_starts = np.arange(0, batch * length, length)
        flat_positions = row_starts + is_kept.argmax(1)
    if np.count_nonzero(is_kept.take(flat_positions)) < batch:
        return NotImplemented
    return input.view(-1, channels).index_select(0, torch.from_numpy(flat_positions))


# A kernel of this table is called as `kernel(plan, input, mask)`.
SHORTCUTS: Table[GroupsPlan] = Table(
    "pool",
    Kernel(
        name="unmasked",
        run=_unmasked,
        routes=("cpu", "device"),
        kinds=tuple(_OPERATORS),
        can=_unmasked_can,
        pays=_unmasked_pays,
    ),
    Kernel(
        name="small_mean",
        run=_small_mean,
        kinds=("mean",),
        can=_small_mean_can,
        pays=_small_mean_pays,
    ),
    Kernel(
        name="small_extreme",
        run=_small_extreme,
        kinds=("max", "min"),
        can=_is_usual_batch_without_grad,
        pays=lambda plan: math.prod(plan.shape) < table.MIN_SPARSE_NUMEL,
    ),
    Kernel(
        name="small_end",
        run=_first_or_last,
        kinds=("first", "last"),
        can=_is_usual_batch_without_grad,
    ),
    portable=lambda plan, input, mask: None,  # The pool then takes its statistic.
)
