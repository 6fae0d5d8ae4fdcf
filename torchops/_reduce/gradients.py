"""Derivatives for the tuned sums, for broadcasting back, and for ops that bring their own."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchops._core import dtypes, runtime, tensors
from torchops._core.derivatives import by_autograd
from torchops._reduce import bitwise, blocks, bmm, few_launches, reference, scatter, table
from torchops._reduce.groups import Groups
from torchops._reduce.job import MOMENTS, Job

# On an accelerator, this many pieces keep several float32 temporaries within the size of one.
_ACCELERATOR_PIECES = 4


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
        in_one_launch = groups.plan.route == "eager"
        grad = few_launches.divide(grad, divisor, dtype) if in_one_launch else grad / divisor
    if weights is None:
        slopes = groups.broadcast(tensors.to(grad, dtype))
        # Segments broadcast a 0 to the positions that they do not keep.
        return slopes if groups.plan.segmented else groups.fill(slopes)
    slopes = tensors.to(groups.broadcast(grad) * groups.fill(weights), dtype)
    return slopes if grad_is_finite else groups.fill(slopes)


def weights_gradient(groups: Groups, grad: Tensor, input: Tensor, weights: Tensor) -> Tensor:
    """Return the gradient of ``sum(weights * input)`` with respect to the weights."""
    return groups.fill(input * groups.broadcast(grad)).sum_to_size(weights.shape)


class _Backward(NamedTuple):
    job: Job
    groups: Groups
    input: Any  # None if no gradient depends on it
    weights: Any  # None only if there is a center
    center: Tensor | None
    grads: Sequence[Tensor]
    needs_input: bool
    needs_weights: bool


class Sums(torch.autograd.Function):
    """A tuned sum or mean, or its sums of terms around a constant center."""

    @staticmethod
    def forward(ctx: Any, job: Job, groups: Groups, *operands: Tensor | None) -> Any:
        result, (input, weights, center) = table.REDUCE.run(job, job, groups, *operands), operands
        needed = input if center is not None or ctx.needs_input_grad[3] else None
        divisor = groups.divisor() if job.how == "mean" else None
        ctx.save_for_backward(needed, weights, center, groups.given_mask(), divisor)
        ctx.job, ctx.groups = job, groups.with_mask(None)
        # Detached, since autograd forbids editing a view that was made in here.
        return result.detach() if center is None else tuple([each.detach() for each in result])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        input, weights, center, mask, divisor = ctx.saved_tensors
        job, groups = ctx.job, ctx.groups.for_backward(mask, *grads)
        if weights is None and center is None:
            grad_input = input_gradient(groups, grads[0], job.dtype, divisor=divisor)
            return None, None, grad_input.expand(job.shape), None, None
        back = _Backward(job, groups, input, weights, center, grads, *ctx.needs_input_grad[2:4])
        way = _higher_order if groups.plan.route == "traced" else _first_order
        return None, None, *way(back), None


def _higher_order(back: _Backward) -> Sequence[Tensor | None]:
    """For a second derivative or batched gradients, differentiate the reference."""
    job, groups, input, weights, center, grads, _, _ = back
    if input is None:
        return input_gradient(groups, grads[0], job.dtype, weights=weights).expand(job.shape), None
    return by_autograd(partial(reference.run, job, groups, center=center), (input, weights), grads)


def _first_order(back: _Backward) -> Sequence[Tensor | None]:
    job, groups, input, weights, center, grads, needs_input, needs_weights = back
    linear = center is None and groups.plan.route == "cpu" and job.dtype == job.acc_dtype
    same = input is None or input.stride() == job.strides  # a saved-tensor hook may repack it
    by_bmm = job.matrices is not None and same and runtime.has_exact_matmul()
    if not (linear and (by_bmm or not needs_weights) and math.isfinite(grads[0].sum())):
        return _in_pieces(back)
    grad_input = grad_weights = None
    if needs_input:
        grad_input = input_gradient(
            groups, grads[0], job.dtype, weights=weights, grad_is_finite=True
        ).expand(job.shape)
    if needs_weights:
        products = groups.fill(bmm.weights_gradient(job, input, grads[0]))
        grad_weights = products.sum_to_size(weights.shape)
    return grad_input, grad_weights


def _in_pieces(back: _Backward) -> Sequence[Tensor | None]:
    """It allocates the gradients, and nothing else of their size."""
    job, groups, input, weights, center, grads, needs_input, needs_weights = back
    half = job.dtype in dtypes.HALVES
    on_cpu, slots, dim = groups.plan.route == "cpu", None, job.dims[0]
    if job.terms is MOMENTS and half and weights is None and center is not None:
        # Float32 has digits to spare here, so the center can move into the constant term.
        grads, center = (torch.addcmul(grads[0], center, grads[1], value=-2), grads[1]), None
    per_group = [None if center is None else tensors.to(center, job.acc_dtype), *grads]
    if job.segments is None:
        dim = next((d for d, size in enumerate(job.shape) if size >= 8), 0)
    else:
        slots = groups.slots()
        tables = [each if each is None else tensors.with_spare(each, (dim,)) for each in per_group]
        per_group = []
    pieces = -(-2 * job.numel // blocks.BLOCK_NUMEL)
    if not on_cpu:
        pieces = _ACCELERATOR_PIECES if half and (slots is not None or weights is not None) else 1

    def cleared(values: Tensor, mask: Tensor | None) -> Tensor:
        if on_cpu:
            return bitwise.filled(values, mask, out=values)
        return values if mask is None else torch.where(mask, values, 0)

    grad_input = grads[0].new_empty(job.shape, dtype=job.dtype) if needs_input else None
    grad_weights, shared = None, needs_weights and weights.shape[dim] != job.shape[dim]
    if needs_weights:
        make = weights.new_zeros if shared else weights.new_empty
        grad_weights = make(weights.shape, dtype=job.acc_dtype)
    operands = (grad_input, grad_weights, input, weights, groups.mask(), slots, *per_group)
    size = job.shape[dim]
    for out, out_weights, x, w, mask, ids, *own in tensors.split(
        operands, dim, size, -(-size // pieces)
    ):
        middle, *slopes = own or [t if t is None else scatter.read(t, ids, dim) for t in tables]
        x = x if middle is None else x - middle
        if out_weights is not None:
            terms = [x] if job.terms is None else [each(x) for each in job.terms.functions]
            products = terms[0] * slopes[0]
            for term, slope in zip(terms[1:], slopes[1:], strict=True):
                products.addcmul_(term, slope)
            products = cleared(products, mask).sum_to_size(w.shape)
            out_weights.add_(products) if shared else out_weights.copy_(products)
        if out is None:
            continue
        if job.terms is None:
            torch.mul(slopes[0].expand(out.shape), w, out=out)
        elif w is None:
            job.terms.gradient(x, *slopes, out)
        else:
            torch.mul(job.terms.gradient(x, *slopes, x), w, out=out)
        if on_cpu:
            cleared(out, mask)
    if grad_input is not None and not on_cpu:
        grad_input = cleared(grad_input, groups.mask())
    return grad_input, grad_weights


class Broadcast(torch.autograd.Function):
    """Autograd would add up each segment's gradient in sequence, in the values' own dtype."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, groups: Groups) -> Tensor:
        ctx.save_for_backward(groups.given_mask())
        ctx.groups, ctx.shape = groups.with_mask(None), values.shape
        return groups.broadcast(values).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        groups = ctx.groups.for_backward(ctx.saved_tensors[0], grad)
        return groups.reduce(grad.contiguous(), "sum").sum_to_size(ctx.shape), None


class CustomVJP(NamedTuple):
    """An op on groups whose first derivative costs far less by hand than by autograd.

    Graphs, transforms and higher derivatives all differentiate the reference instead.
    """

    # (groups, *inputs) -> the result, in differentiable operators.
    reference: Callable[..., Tensor]
    # (groups, *inputs) -> the result, and the other tensors that backward needs.
    forward: Callable[..., tuple[Tensor, Sequence[Tensor | None]]]
    # (groups, grad, *inputs, *those tensors) -> a gradient for each input.
    backward: Callable[..., Sequence[Tensor | None]]

    @staticmethod
    def needs_reference(groups: Groups, *inputs: Tensor | None) -> bool:
        """Return whether a graph or a transform may differentiate a call on these inputs."""
        needs_grad = [tensor is not None and runtime.may_need_grad(tensor) for tensor in inputs]
        return groups.plan.route == "traced" and any(needs_grad)

    def apply(self, groups: Groups, *inputs: Tensor | None) -> Tensor:
        if self.needs_reference(groups, *inputs):
            return self.reference(groups, *inputs)
        if any([runtime.records_grad(tensor) for tensor in inputs]):
            return _WithCustomVJP.apply(self, groups, *inputs)
        return self.forward(groups, *inputs)[0]


class _WithCustomVJP(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rule: CustomVJP, groups: Groups, *inputs: Tensor | None) -> Tensor:
        result, saved = rule.forward(groups, *inputs)
        ctx.save_for_backward(groups.given_mask(), *inputs, *saved)
        ctx.groups, ctx.input_count = groups.with_mask(None), len(inputs)
        # The forward function is not kept, since it may hold tensors that hooks would not see.
        ctx.reference, ctx.first_derivative = rule.reference, rule.backward
        return result.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        mask, *saved = ctx.saved_tensors
        groups = ctx.groups.for_backward(mask, grad)
        if groups.plan.route == "traced":
            inputs = saved[: ctx.input_count]
            return None, None, *by_autograd(partial(ctx.reference, groups), inputs, [grad])
        return None, None, *ctx.first_derivative(groups, grad, *saved)
