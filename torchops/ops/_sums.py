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


@public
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
    """Average each row of a batch, ignoring its padding.

    Channels come last by default, so ``(B, T, C)`` gives ``(B, C)``. For ``(B, C, T)``, pass
    ``dim=-1``.

    ``result[b, c] = sum(w[b, t] * input[b, t, c]) / sum(w[b, t])`` over the kept ``t``, where ``w``
    is the weights. What the padding holds, even NaN, reaches neither the result nor a gradient.
    Half precision is added up in float32 and rounded once. A row whose kept weights add up to 0
    counts as empty.

    Args:
        input: The padded batch, such as ``(B, T, C)`` or ``(B, H, W, C)``. It is floating or
            complex. A jagged nested tensor is pooled over its ragged dim.
        mask: ``True`` or 1 for data, and ``False`` or 0 for padding. Usually ``(B, T)``; see
            :ref:`masks` for other shapes. By default, every position is kept.
        dim: The dim or dims to pool. By default, all between the first and the last, or the dim
            that ``segments`` divide.
        lengths: In place of ``mask``, for right padding: how many positions each row keeps. Usually
            ``(B,)``; see :ref:`lengths` for several dims. Default: ``None``.
        segments: For a packed batch: each position's segment id, or a :class:`~torchops.Segments`.
            Each segment is pooled apart, so ``(N, C)`` with ids ``(N,)`` gives ``(S, C)``. See
            :ref:`segments-concept`. Default: ``None``.
        weights: A floating weight for each position, shaped like a mask. It may need a gradient.
            Unlike a mask, a weight of 0 does not hide a NaN. By default, every weight is 1.
        indices: Integers ``(B, K)`` that name entries of ``input``, which is then a table
            ``(N, C)``. What is pooled, and what the other arguments describe, is
            ``input[indices]``. That tensor is usually not built. An index that is not kept is
            neither read nor checked. See :ref:`indices`. Default: ``None``.
        batch_dims: How many leading dims ``indices`` shares with ``input``. With 1, each row has
            its own table, so ``(B, N, C)`` at ``(B, M, K)`` pools a tensor ``(B, M, K, C)``.
            Default: 0.
        keepdim: Whether the pooled dims stay, with size 1. It cannot be combined with ``segments``.
            Default: ``False``.
        empty: The result for a row that keeps nothing, which passes no gradient. ``"raise"`` makes
            such a row a ``ValueError``. Default: 0.
        dtype: The result's dtype. An integer input needs a floating one. By default it is the
            input's.
        sparse_grad: With ``indices``, whether the table's gradient is a sparse tensor, as with
            ``EmbeddingBag(sparse=True)``. It is for eager mode, first derivatives and
            ``batch_dims=0``. Default: ``False``.

    Returns:
        The averages, in the input's shape without the pooled dims. With ``segments``, the pooled
        dim stays, with an entry for each segment.

    Example:
        >>> x = torch.tensor([[[1.0], [3.0], [torch.nan]], [[4.0], [5.0], [6.0]]])  # (B, T, C)
        >>> torchops.global_avg_pool(x, [[1, 1, 0], [1, 1, 1]])
        tensor([[2.],
                [5.]])

        A row that is all padding gives ``empty``, and not NaN:

        >>> torchops.global_avg_pool(x, lengths=[0, 2], empty=-1)
        tensor([[-1.0000],
                [ 4.5000]])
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
    mass = groups.total_weight(weights)
    valid = mass != 0
    if runtime.may_need_grad(input) or runtime.may_need_grad(weights):
        groups = groups.restricted_to(valid)
    return Pooled(groups.reduce(input, "sum", weights) / bounds.safe_divisor(mass, valid), valid)


@public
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
    """Add up each row of a batch, ignoring its padding.

    Channels come last by default, so ``(B, T, C)`` gives ``(B, C)``. For ``(B, C, T)``, pass
    ``dim=-1``.

    ``result[b, c] = sum(w[b, t] * input[b, t, c])`` over the kept ``t``, where ``w`` is the
    weights. What the padding holds, even NaN, reaches neither the result nor a gradient. Half
    precision is added up in float32 and rounded once. A row is empty only if it keeps nothing, and
    not if its weights cancel.

    Args:
        input: The padded batch, such as ``(B, T, C)`` or ``(B, H, W, C)``. It holds numbers or
            bools. A jagged nested tensor is pooled over its ragged dim.
        mask: ``True`` or 1 for data, and ``False`` or 0 for padding. Usually ``(B, T)``; see
            :ref:`masks` for other shapes. By default, every position is kept.
        dim: The dim or dims to pool. By default, all between the first and the last, or the dim
            that ``segments`` divide.
        lengths: In place of ``mask``, for right padding: how many positions each row keeps. Usually
            ``(B,)``; see :ref:`lengths` for several dims. Default: ``None``.
        segments: For a packed batch: each position's segment id, or a :class:`~torchops.Segments`.
            Each segment is pooled apart, so ``(N, C)`` with ids ``(N,)`` gives ``(S, C)``. See
            :ref:`segments-concept`. Default: ``None``.
        weights: A floating weight for each position, shaped like a mask. It may need a gradient.
            Unlike a mask, a weight of 0 does not hide a NaN. By default, every weight is 1.
        indices: Integers ``(B, K)`` that name entries of ``input``, which is then a table
            ``(N, C)``. What is pooled, and what the other arguments describe, is
            ``input[indices]``. That tensor is usually not built. An index that is not kept is
            neither read nor checked. See :ref:`indices`. Default: ``None``.
        batch_dims: How many leading dims ``indices`` shares with ``input``. With 1, each row has
            its own table, so ``(B, N, C)`` at ``(B, M, K)`` pools a tensor ``(B, M, K, C)``.
            Default: 0.
        keepdim: Whether the pooled dims stay, with size 1. It cannot be combined with ``segments``.
            Default: ``False``.
        empty: The result for a row that keeps nothing, which passes no gradient. ``"raise"`` makes
            such a row a ``ValueError``. Default: 0.
        dtype: The result's dtype. By default it is the input's, except that integers and bools give
            int64, and half precision gives float32 under autocast. With ``weights``, integers and
            bools need a floating one.
        sparse_grad: With ``indices``, whether the table's gradient is a sparse tensor, as with
            ``EmbeddingBag(sparse=True)``. It is for eager mode, first derivatives and
            ``batch_dims=0``. Default: ``False``.

    Returns:
        The sums, in the input's shape without the pooled dims. With ``segments``, the pooled dim
        stays, with an entry for each segment.

    Example:
        >>> x = torch.tensor([[[1.0], [3.0], [torch.nan]], [[4.0], [5.0], [6.0]]])  # (B, T, C)
        >>> torchops.global_sum_pool(x, [[1, 1, 0], [1, 1, 1]])
        tensor([[ 4.],
                [15.]])

        In a packed batch, each segment is added up apart:

        >>> torchops.global_sum_pool(torch.tensor([1, 2, 4]), segments=[0, 1, 0])
        tensor([5, 2])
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


@public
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
    """Multiply the values of each row of a batch, ignoring its padding.

    Channels come last by default, so ``(B, T, C)`` gives ``(B, C)``. For ``(B, C, T)``, pass
    ``dim=-1``.

    ``result[b, c] = prod(input[b, t, c])`` over the kept ``t``. What the padding holds, even NaN,
    reaches neither the result nor a gradient. The first and second derivatives are right at zeros
    too.

    Args:
        input: The padded batch, such as ``(B, T, C)`` or ``(B, H, W, C)``. It holds numbers or
            bools. A jagged nested tensor is pooled over its ragged dim.
        mask: ``True`` or 1 for data, and ``False`` or 0 for padding. Usually ``(B, T)``; see
            :ref:`masks` for other shapes. By default, every position is kept.
        dim: The dim or dims to pool. By default, all between the first and the last, or the dim
            that ``segments`` divide.
        lengths: In place of ``mask``, for right padding: how many positions each row keeps. Usually
            ``(B,)``; see :ref:`lengths` for several dims. Default: ``None``.
        segments: For a packed batch: each position's segment id, or a :class:`~torchops.Segments`.
            Each segment is pooled apart, so ``(N, C)`` with ids ``(N,)`` gives ``(S, C)``. See
            :ref:`segments-concept`. Default: ``None``.
        indices: Integers ``(B, K)`` that name entries of ``input``, which is then a table
            ``(N, C)``. What is pooled, and what the other arguments describe, is
            ``input[indices]``. An index that is not kept is neither read nor checked. See
            :ref:`indices`. Default: ``None``.
        batch_dims: How many leading dims ``indices`` shares with ``input``. With 1, each row has
            its own table, so ``(B, N, C)`` at ``(B, M, K)`` pools a tensor ``(B, M, K, C)``.
            Default: 0.
        keepdim: Whether the pooled dims stay, with size 1. It cannot be combined with ``segments``.
            Default: ``False``.
        empty: The result for a row that keeps nothing, which passes no gradient. ``"raise"`` makes
            such a row a ``ValueError``. Default: 1.
        dtype: The result's dtype. By default it is the input's, except that integers and bools give
            int64, and half precision gives float32 under autocast.

    Returns:
        The products, in the input's shape without the pooled dims. With ``segments``, the pooled
        dim stays, with an entry for each segment.

    Example:
        >>> x = torch.tensor([[[1.0], [3.0], [torch.nan]], [[4.0], [5.0], [6.0]]])  # (B, T, C)
        >>> torchops.global_prod_pool(x, [[1, 1, 0], [1, 1, 1]])
        tensor([[  3.],
                [120.]])

        Segment 1 has no positions here, so it gives 1:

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
