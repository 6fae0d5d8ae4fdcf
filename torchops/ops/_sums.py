"""Averages, sums and products of each row, without its padding."""

import torch
from torch import Tensor

from torchops._core import bounds, dtype_rules, runtime, tensors
from torchops._core.arguments import Integers, TensorLike
from torchops._core.dtypes import ARITHMETIC
from torchops._core.public import public
from torchops._groups.segments import Segments
from torchops._pools.pooling import Answer, Empty, Request, pool
from torchops._reduce.gradients import Rule
from torchops._reduce.groups import Groups
from torchops._sharding import groups as sharding


@public(sharding.POOL)
def global_avg_pool(
    input: Tensor,
    mask: TensorLike | None = None,
    *,
    dim: Integers | None = None,
    lengths: TensorLike | None = None,
    segments: Segments | TensorLike | None = None,
    weights: TensorLike | None = None,
    indices: TensorLike | None = None,
    keepdim: bool = False,
    empty: Empty = 0,
    dtype: torch.dtype | None = None,
    sparse_grad: bool = False,
) -> Tensor:
    """Average the kept positions of each row.

    ``result[b, c] = sum(w[b, t] * input[b, t, c]) / sum(w[b, t])`` over the kept ``t``, where
    ``w`` is 1 without ``weights``. What padding holds, NaN included, reaches neither the result
    nor a gradient. Half precision is added up in float32 and rounded once.

    Args:
        input: A floating or complex tensor. A jagged nested tensor pools over its ragged dim.
        mask: Marks the data, with ``True`` or 1. It lines up with ``input`` from the left if it
            has enough dims to cover the pooled ones that way. A shorter one has the batch dim, the
            first that is not pooled, and the pooled dims; or, if dim 0 is pooled with others, just
            those. Sizes of 1 broadcast.
        dim: The dim or dims to pool. By default, all between the first and the last.
        lengths: In place of ``mask``, for right padding: integers ``(B,)`` for one pooled dim, or
            ``(B, n)`` for ``n`` of them in ``input``'s order. If dim 0 is pooled with one other,
            ``(B,)`` counts along that one.
        segments: :class:`Segments`, or ids. Each segment of the one dim ``dim``, by default the
            first after their batch dims, is pooled apart, and ``dim`` stays with their count.
        weights: Floating and differentiable, aligned like a mask. A row whose kept weights add up
            to 0 is empty. A weight of 0 does not hide a NaN; a mask does.
        indices: Pool ``gathering(input, indices)``, which the other arguments then describe. An
            index that is not kept is neither read nor checked. The sum and the average do not
            build that tensor, nor on the CPU do the max, min, first and last.
        keepdim: Whether the pooled dims stay, with size 1.
        empty: The result, with a zero gradient, of a row that keeps nothing. ``"raise"`` makes
            such a row a ``ValueError``.
        dtype: The result's dtype, by default the input's. An integer input needs one.
        sparse_grad: With ``indices``, whether the table's gradient is a sparse tensor, as with
            ``EmbeddingBag(sparse=True)``. It is for eager mode and first derivatives.

    Example:
        >>> x = torch.tensor([[1.0, 3.0, torch.nan], [4.0, 5.0, 6.0]])
        >>> torchops.global_avg_pool(x, [[1, 1, 0], [1, 1, 1]], dim=1)
        tensor([2., 5.])
        >>> torchops.global_avg_pool(x, dim=1, lengths=[0, 2], empty=-1)
        tensor([-1.0000,  4.5000])
    """
    given = input, mask, lengths, segments, weights, indices
    return _average_pool(given, dim, keepdim, empty, dtype, sparse_grad)


@pool("global_avg_pool")
def _average_pool(
    op: str, input: Tensor, weighted: bool, dtype: torch.dtype | None, sparse: bool
) -> Request:
    return Request(_mean, dtype_rules.for_mean(op, input, dtype), "mean", sparse=sparse)


def _mean(groups: Groups, input: Tensor, weights: Tensor | None) -> Answer:
    if weights is None:
        rounded = groups.plan.result_dtype == input.dtype
        return groups.reduce(input, "mean", None, rounded), None, None
    mass = groups.mass(weights)
    valid = mass != 0
    if runtime.may_need_grad(input) or runtime.may_need_grad(weights):
        groups = groups.only(valid)
    return groups.reduce(input, "sum", weights) / bounds.or_one(mass, valid), valid, None


@public(sharding.POOL)
def global_sum_pool(
    input: Tensor,
    mask: TensorLike | None = None,
    *,
    dim: Integers | None = None,
    lengths: TensorLike | None = None,
    segments: Segments | TensorLike | None = None,
    weights: TensorLike | None = None,
    indices: TensorLike | None = None,
    keepdim: bool = False,
    empty: Empty = 0,
    dtype: torch.dtype | None = None,
    sparse_grad: bool = False,
) -> Tensor:
    """Add up the kept positions of each row.

    ``result[b, c] = sum(w[b, t] * input[b, t, c])`` over the kept ``t``. An integer or bool input
    gives int64, and takes ``weights`` only with a floating ``dtype``. Only the mask makes a row
    empty: weights that cancel do not. Under autocast, half precision gives float32. The arguments
    are those of :func:`global_avg_pool`.

    Example:
        >>> torchops.global_sum_pool(torch.tensor([[1, 2, 4]]), dim=1, lengths=[2])
        tensor([3])
    """
    given = input, mask, lengths, segments, weights, indices
    return _sum_pool(
        given, dim, keepdim, empty, dtype_rules.under_autocast(input, dtype), sparse_grad
    )


@pool("global_sum_pool")
def _sum_pool(
    op: str, input: Tensor, weighted: bool, dtype: torch.dtype | None, sparse: bool
) -> Request:
    rule = dtype_rules.for_mean if weighted else dtype_rules.for_sum
    return Request(_sum, rule(op, input, dtype), "sum", sparse=sparse)


def _sum(groups: Groups, input: Tensor, weights: Tensor | None) -> Answer:
    return groups.reduce(input, "sum", weights, groups.plan.result_dtype == input.dtype), None, None


@public(sharding.POOL)
def global_prod_pool(
    input: Tensor,
    mask: TensorLike | None = None,
    *,
    dim: Integers | None = None,
    lengths: TensorLike | None = None,
    segments: Segments | TensorLike | None = None,
    indices: TensorLike | None = None,
    keepdim: bool = False,
    empty: Empty = 1,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Multiply the kept positions of each row.

    ``result[b, c] = prod(input[b, t, c])`` over the kept ``t``. Its first and second derivatives
    are right at zeros too. An integer or bool input gives int64, and half precision under autocast
    float32. The arguments are those of :func:`global_avg_pool`.

    Example:
        >>> torchops.global_prod_pool(torch.tensor([2, 3, 5]), segments=[0, 0, 2])
        tensor([6, 1, 5])
    """
    given = input, mask, lengths, segments, None, indices
    return _product_pool(given, dim, keepdim, empty, dtype_rules.under_autocast(input, dtype))


@pool("global_prod_pool")
def _product_pool(op: str, input: Tensor, weighted: bool, dtype: torch.dtype | None) -> Request:
    return Request(_product, dtype_rules.for_sum(op, input, dtype))


def _product(groups: Groups, input: Tensor, _: None) -> Answer:
    if input.dtype not in ARITHMETIC:
        return groups.reduce(input, "prod"), groups.nonempty(), None
    return _PRODUCT.apply(groups, input), groups.nonempty(), None


def _factors(groups: Groups, input: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Where the zeros are, where infinities and NaN are, the input with 1 for both, its product."""
    zero, wild = input == 0, ~input.isfinite()
    base = torch.where(zero | wild, 1, input.detach())
    return zero, wild, base, groups.reduce(base, "prod")


def _product_gradient(groups: Groups, input: Tensor, grad: Tensor, total: Tensor) -> Tensor:
    """The product of the other values. PyTorch's own synchronises a GPU to look for zeros."""
    slope = grad * total.conj()
    if bounds.is_known_ordinary(total) and bounds.is_known_ordinary(slope + (grad == 0)):
        return groups.fill(tensors.to(groups.broadcast(slope) / input.conj(), input.dtype))
    divisor = input.nan_to_num(1, 1, -1) + (input == 0)
    special = divisor != input
    # A lone zero, infinity or NaN cannot be divided out again.
    is_lone, lone = groups.reduce(special, "sum") == 1, groups.reduce(divisor, "prod").conj()

    def per_position(usual: Tensor, if_lone: Tensor) -> Tensor:
        at_special = groups.broadcast(torch.where(is_lone, if_lone, usual))
        return torch.where(special, at_special, groups.broadcast(usual))

    if groups.plan.route == "cpu":  # Dividing first costs a pass, but avoids slope's overflow.
        others = per_position(total.conj(), lone) / divisor.conj()
        return groups.fill(tensors.to(others * groups.broadcast(grad), input.dtype))
    slopes = per_position(slope, grad * lone)
    return groups.fill(torch.div(slopes, divisor.conj(), out=torch.empty_like(divisor)))


def _smooth_product(groups: Groups, input: Tensor) -> Tensor:
    """A constant, times factors with the product's derivatives, at zeros and infinities too."""
    x = groups.fill(tensors.to(input, groups.plan.acc_dtype), 1)
    zero, wild, base, others = _factors(groups, x)
    count, zeros = groups.reduce(zero, "sum"), torch.where(zero, x, 0)
    single = groups.reduce(zeros, "sum")
    pair = (single * single - groups.reduce(zeros * zeros, "sum")) / 2
    vanishing = torch.where(count == 1, single, torch.where(count == 2, pair, count == 0))
    # Without its zeros a product may overflow, where with them it did not. Then it is split into
    # two finite factors, so that the one slope is still infinite.
    overflows, huge = others.isinf() & (count > 0), torch.finfo(torch.float32).max
    others = torch.where(overflows, others.nan_to_num(), others)
    ratios = torch.where(zero | wild, 0, x - base) / base
    values = vanishing * (others * groups.reduce(ratios.log1p(), "sum").exp())
    values = values * torch.where(overflows & (count == 1), huge, 1)
    # Each infinity times the product of the other ones. They add up to the product of all.
    wilds, every = groups.reduce(wild, "sum"), torch.where(wild, x.detach(), 1)
    rest = groups.broadcast(groups.reduce(every, "prod")) * every.sgn()
    rest = torch.where(wild & groups.broadcast(wilds > 1), rest, 1)
    return values * (groups.reduce(torch.where(wild, x, 0) * rest, "sum") + (wilds == 0))


def _plain_product(groups: Groups, input: Tensor) -> tuple[Tensor, list[Tensor]]:
    total = groups.reduce(input.detach(), "prod")
    return total.clone() if input.requires_grad else total, [total]


_PRODUCT = Rule(_smooth_product, _plain_product, _product_gradient)
