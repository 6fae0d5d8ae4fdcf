"""The derivatives of sums over groups, and of their adjoint, the broadcast.

Autograd cannot follow the tuned kernels, so ``Sums`` wraps them. Its backward pass takes the first
of these that applies. A plain sum or mean uses ``input_gradient``. A backward pass that is itself
differentiated or traced falls back on autograd of the reference. A weighted sum on the CPU uses
``input_gradient`` and ``bmm``. Anything else is worked out in pieces, to save memory.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchops._core import runtime, tensors
from torchops._core.derivatives import by_autograd
from torchops._reduce import bmm, few_launches, reference, table
from torchops._reduce.groups import Groups
from torchops._reduce.job import Job
from torchops._reduce.piecewise_gradients import SumsBackward, gradients_in_pieces


def input_gradient(
    groups: Groups,
    grad: Tensor,
    dtype: torch.dtype,
    *,
    weights: Tensor | None = None,
    divisor: Tensor | None = None,
    grad_is_finite: bool = False,
) -> Tensor:
    """Return the gradient of ``sum(weights * input) / divisor`` with respect to the input.

    Each kept position gets its group's gradient times its own weight, and padding gets 0. The
    result broadcasts to the input's shape.

    Args:
        groups: The groups that were added up.
        grad: The gradient of each group's result.
        dtype: The input's dtype.
        weights: The weights, if there were any.
        divisor: Each group's count, for a mean.
        grad_is_finite: If so, a weight of 0 clears the padding, which saves a pass.
    """
    if divisor is not None:
        in_one_launch = groups.plan.route == "device"
        grad = few_launches.divide(grad, divisor, dtype) if in_one_launch else grad / divisor
    if weights is None:
        grad_input = groups.broadcast(tensors.to(grad, dtype))
        # Segments broadcast a 0 to the positions that they do not keep.
        return grad_input if groups.plan.segmented else groups.fill(grad_input)
    grad_input = tensors.to(groups.broadcast(grad) * groups.fill(weights), dtype)
    return grad_input if grad_is_finite else groups.fill(grad_input)


def weights_gradient(groups: Groups, grad: Tensor, input: Tensor, weights: Tensor) -> Tensor:
    """Return the gradient of ``sum(weights * input)`` with respect to the weights."""
    return groups.fill(input * groups.broadcast(grad)).sum_to_size(weights.shape)


class Sums(torch.autograd.Function):
    """This differentiates a tuned sum or mean, or sums of terms around a constant center."""

    @staticmethod
    def forward(
        ctx: Any,
        job: Job,
        groups: Groups,
        input: Tensor,
        weights: Tensor | None,
        center: Tensor | None,
    ) -> Any:
        """Run the job's kernel, and save the input only if a gradient depends on it."""
        result = table.REDUCE.run(job, job, groups, input, weights, center)
        _, _, _, needs_grad_weights, _ = ctx.needs_input_grad
        saved_input = input if center is not None or needs_grad_weights else None
        divisor = groups.divisor() if job.reduction == "mean" else None
        # The mask is saved apart from the groups, so that saved-tensor hooks see it.
        ctx.save_for_backward(saved_input, weights, center, groups.user_mask(), divisor)
        ctx.job = job
        ctx.groups = groups.with_mask(None)
        # The results are detached, since autograd forbids editing a view that was made in here.
        return result.detach() if center is None else tuple([total.detach() for total in result])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients of the input and of the weights. The center has none."""
        input, weights, center, mask, divisor = ctx.saved_tensors
        job = ctx.job
        groups = ctx.groups.for_backward(mask, *grads)
        if weights is None and center is None:
            (grad,) = grads
            grad_input = input_gradient(groups, grad, job.dtype, divisor=divisor)
            return None, None, grad_input.expand(job.shape), None, None
        _, _, needs_grad_input, needs_grad_weights, _ = ctx.needs_input_grad
        backward = SumsBackward(
            job, groups, input, weights, center, grads, needs_grad_input, needs_grad_weights
        )
        if groups.plan.route == "traced":
            return None, None, *_differentiable_gradients(backward), None
        if _needs_no_temporary(backward):
            return None, None, *_weighted_sum_gradients(backward), None
        return None, None, *gradients_in_pieces(backward), None


def _differentiable_gradients(backward: SumsBackward) -> Sequence[Tensor | None]:
    """Return both gradients by plain operators, for a second derivative or batched gradients."""
    job, groups, weights = backward.job, backward.groups, backward.weights
    if backward.input is None:
        (grad,) = backward.grads
        return input_gradient(groups, grad, job.dtype, weights=weights).expand(job.shape), None
    run_reference = partial(reference.run, job, groups, center=backward.center)
    return by_autograd(run_reference, (backward.input, weights), backward.grads)


def _needs_no_temporary(backward: SumsBackward) -> bool:
    """Return whether this is a weighted sum on the CPU whose gradients take one product each."""
    job = backward.job
    on_cpu = backward.groups.plan.route == "cpu"
    if backward.center is not None or not on_cpu or job.dtype != job.acc_dtype:
        return False
    if backward.needs_grad_weights:
        # A saved-tensor hook may have given the input other strides.
        fits_bmm = job.matrices is not None and backward.input.stride() == job.strides
        if not (fits_bmm and runtime.has_exact_matmul()):
            return False
    (grad,) = backward.grads
    return math.isfinite(grad.sum())


def _weighted_sum_gradients(backward: SumsBackward) -> tuple[Tensor | None, Tensor | None]:
    """Return both gradients of a weighted sum on the CPU, whose own gradient is finite."""
    job, groups, weights = backward.job, backward.groups, backward.weights
    (grad,) = backward.grads
    grad_input = grad_weights = None
    if backward.needs_grad_input:
        grad_input = input_gradient(groups, grad, job.dtype, weights=weights, grad_is_finite=True)
        grad_input = grad_input.expand(job.shape)
    if backward.needs_grad_weights:
        products = groups.fill(bmm.dot_over_channels(job, backward.input, grad))
        grad_weights = products.sum_to_size(weights.shape)
    return grad_input, grad_weights


class Broadcast(torch.autograd.Function):
    """This broadcasts each segment's value to its positions, with an accurate sum as its backward.

    Autograd's own backward would add up each segment's gradient in sequence, in the values' dtype.
    """

    @staticmethod
    def forward(ctx: Any, values: Tensor, groups: Groups) -> Tensor:
        """Return each segment's value at each of its positions."""
        ctx.save_for_backward(groups.user_mask())
        ctx.groups = groups.with_mask(None)
        ctx.values_shape = values.shape
        return groups.broadcast(values).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Add up the gradient over each segment."""
        (mask,) = ctx.saved_tensors
        groups = ctx.groups.for_backward(mask, grad)
        return groups.reduce(grad.contiguous(), "sum").sum_to_size(ctx.values_shape), None
