"""Masked sums as a batched matrix product, which reads the input once."""

import functools
from typing import Any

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


def _per_position(tensor: Tensor, plan: Plan) -> Tensor:
    """A mask or weights as ``(rows, 1, length)``."""
    rows = plan.shape[0]
    if tensor.numel() != rows * plan.length:
        sizes = [size if d == 0 or d in plan.dims else 1 for d, size in enumerate(plan.shape)]
        tensor = tensor.expand(*sizes)
    return tensor.reshape(rows, 1, plan.length)


def _vectors(groups: Groups) -> Tensor:
    """The mask or the kept weights, in the dtype of sums."""
    factors = groups.mask() if groups.weights is None else groups.keep(groups.weights.detach())
    assert factors is not None
    factors = _per_position(factors, groups.plan)
    if factors.dtype == torch.bool and factors.numel() >= _MANY_BOOLS:
        factors = masks.as_bytes(factors)
    return factors.type(groups.plan.wide)


def _product(vectors: Tensor, matrices: Tensor, run: int) -> Tensor:
    runs = -(-matrices.shape[1] // run)
    if runs == 1:
        return torch.bmm(vectors, matrices)
    parts = map(torch.bmm, vectors.tensor_split(runs, 2), matrices.tensor_split(runs, 1))
    return functools.reduce(Tensor.add_, parts)


def _widened_product(vectors: Tensor, matrices: Tensor, run: int, mask: Tensor | None) -> Tensor:
    """Convert a block at a time, so that the copy stays in the cache."""

    def block(matrices: Tensor, _mask: Any, factors: Tensor, _start: int) -> list[Tensor]:
        return [_product(factors.mT, matrices.to(factors.dtype), run)]

    return blocks.add_up((1,), block, matrices, mask, vectors.mT)[0]


def total(groups: Groups, mean: bool) -> Tensor:
    """A factor of 0 makes NaN of a NaN or an inf in padding, so such a result is redone."""
    plan = groups.plan
    assert plan.matrices is not None
    if not runtime.has_exact_matmul():
        return blocks.total(groups, mean)
    matrices, run = _as_matrices(groups.input, plan), run_length(plan.matrices)
    vectors, mask = _vectors(groups), groups.mask()
    with runtime.without_autocast(matrices):
        if plan.dtype == plan.wide:
            result = _product(vectors, matrices, run)
        else:
            kept = None if mask is None else _per_position(mask, plan).mT
            result = _widened_product(vectors, matrices, run, kept)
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
