"""Averages, sums and products of each row, without its padding."""

import torch
from torch import Tensor

from torchops._core import bounds, dtype_rules, runtime
from torchops._core.arguments import Integer, Integers, TensorLike
from torchops._core.dtypes import ARITHMETIC
from torchops._core.public import public
from torchops._groups.segments import Segments
from torchops._pools.pooling import Empty, Pooled, pool
from torchops._pools.product import DIFFERENTIABLE_PRODUCT
from torchops._reduce.groups import Groups


@public()
def global_avg_pool(
    input: Tensor,
    mask: TensorLike | None = None,
    *,
    dim: Integers | None = None,
    lengths: TensorLike | None = None,
    segments: Segments | TensorLike | None = None,
    weights: TensorLike | None = None,
    indices: TensorLike | None = None,
    batch_dims: Integer = 0,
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
        batch_dims: With ``indices``, how many leading dims they share with ``input``, so that each
            row has a table of its own. ``(B, N, C)`` at ``(B, M, K)`` is ``(B, M, K, C)`` with
            ``batch_dims=1``, as in :func:`batch_gathering`. By default all rows share one table.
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
    return pool(
        "global_avg_pool",
        _mean,
        dtype_rules.for_mean,
        input,
        mask,
        dim=dim,
        lengths=lengths,
        segments=segments,
        weights=weights,
        indices=indices,
        batch_dims=batch_dims,
        keepdim=keepdim,
        empty=empty,
        dtype=dtype,
        sparse_grad=sparse_grad,
        shortcut_name="mean",
    )


def _mean(groups: Groups, input: Tensor, weights: Tensor | None = None) -> Pooled:
    if weights is None:
        return Pooled(groups.reduce(input, "mean", None, groups.plan.result_dtype == input.dtype))
    mass = groups.mass(weights)
    valid = mass != 0
    if runtime.may_need_grad(input) or runtime.may_need_grad(weights):
        groups = groups.only(valid)
    return Pooled(groups.reduce(input, "sum", weights) / bounds.or_one(mass, valid), valid)


@public()
def global_sum_pool(
    input: Tensor,
    mask: TensorLike | None = None,
    *,
    dim: Integers | None = None,
    lengths: TensorLike | None = None,
    segments: Segments | TensorLike | None = None,
    weights: TensorLike | None = None,
    indices: TensorLike | None = None,
    batch_dims: Integer = 0,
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
    return pool(
        "global_sum_pool",
        _sum,
        dtype_rules.for_sum if weights is None else dtype_rules.for_mean,
        input,
        mask,
        dim=dim,
        lengths=lengths,
        segments=segments,
        weights=weights,
        indices=indices,
        batch_dims=batch_dims,
        keepdim=keepdim,
        empty=empty,
        dtype=dtype_rules.under_autocast(input, dtype),
        sparse_grad=sparse_grad,
        shortcut_name="sum",
    )


def _sum(groups: Groups, input: Tensor, weights: Tensor | None = None) -> Pooled:
    return Pooled(groups.reduce(input, "sum", weights, groups.plan.result_dtype == input.dtype))


@public()
def global_prod_pool(
    input: Tensor,
    mask: TensorLike | None = None,
    *,
    dim: Integers | None = None,
    lengths: TensorLike | None = None,
    segments: Segments | TensorLike | None = None,
    indices: TensorLike | None = None,
    batch_dims: Integer = 0,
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
    return pool(
        "global_prod_pool",
        _product,
        dtype_rules.for_sum,
        input,
        mask,
        dim=dim,
        lengths=lengths,
        segments=segments,
        indices=indices,
        batch_dims=batch_dims,
        keepdim=keepdim,
        empty=empty,
        dtype=dtype_rules.under_autocast(input, dtype),
    )


def _product(groups: Groups, input: Tensor) -> Pooled:
    if input.dtype not in ARITHMETIC:
        return Pooled(groups.reduce(input, "prod"), groups.nonempty())
    return Pooled(DIFFERENTIABLE_PRODUCT.apply(groups, input), groups.nonempty())
