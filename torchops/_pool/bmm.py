"""Masked sums as a batched matrix product, which reads the input once and copies nothing."""

import functools

import torch
from torch import Tensor

from torchops._core import masks, runtime, tensors
from torchops._pool import bags, blocks
from torchops._pool.groups import Groups
from torchops._pool.plan import Matrices, Plan

# Along contiguous memory a product keeps this many partial sums or more.
LANES = 16
# Converting this many bools takes longer than making bytes of 0 and 1 and converting those.
_MANY_BOOLS = 2**13


def run_length(matrices: Matrices) -> int:
    """How many positions one product may add up."""
    return bags.MAX_SEQUENTIAL_TERMS * (LANES if matrices.strides[1] == 1 else 1)


def _as_matrices(input: Tensor, plan: Plan) -> Tensor:
    assert plan.matrices is not None
    return input if plan.dims == (1,) and input.ndim == 3 else input.as_strided(*plan.matrices)


def _vectors(groups: Groups, rows: int) -> Tensor:
    """The mask or the kept weights, as ``(rows, 1, length)``."""
    plan, factors = groups.plan, groups.mask()
    if groups.weights is not None:
        factors = groups.keep(groups.weights.detach())
    assert factors is not None
    if factors.numel() != rows * plan.length:
        sizes = [size if d == 0 or d in plan.dims else 1 for d, size in enumerate(plan.shape)]
        factors = factors.expand(*sizes)
    if factors.dtype == torch.bool and factors.numel() >= _MANY_BOOLS:
        factors = masks.as_bytes(factors)
    return factors.type(plan.dtype).reshape(rows, 1, plan.length)


def total(groups: Groups, mean: bool) -> Tensor:
    """A factor of 0 makes NaN of a NaN or an inf in padding, so such a result is redone."""
    plan = groups.plan
    assert plan.matrices is not None
    if not runtime.has_exact_matmul():
        return blocks.total(groups, mean)
    matrices, runs = _as_matrices(groups.input, plan), -(-plan.length // run_length(plan.matrices))
    vectors = _vectors(groups, plan.shape[0])
    with runtime.without_autocast(matrices):
        if runs == 1:
            result = torch.bmm(vectors, matrices)
        else:
            parts = map(torch.bmm, vectors.tensor_split(runs, 2), matrices.tensor_split(runs, 1))
            result = functools.reduce(Tensor.add_, parts)
    if tensors.may_hold_nan(result):
        return blocks.total(groups, mean)
    if mean:
        result.div_(vectors.sum(2, True).clamp_min_(1))
    return result if matrices is groups.input else result.view(*plan.reduced)


def weights_gradient(input: Tensor, grad: Tensor, plan: Plan) -> Tensor:
    """``sum(input * grad)`` over the channels. A NaN in padding stays at its own position."""
    assert plan.matrices is not None
    rows, _, channels = plan.matrices.shape
    slope = tensors.to(grad, input.dtype).reshape(rows, 1, channels)
    with runtime.without_autocast(input):
        products = torch.bmm(slope, input.as_strided(*plan.matrices).mT)
    return products.view(*[n if d == 0 or d in plan.dims else 1 for d, n in enumerate(plan.shape)])
