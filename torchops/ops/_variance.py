"""How far each row's kept values lie from their mean."""

from functools import partial

import torch
from torch import Tensor

from torchops._core import arguments, dtype_rules, runtime
from torchops._core.arguments import Integer, Integers, TensorLike
from torchops._core.public import public
from torchops._groups.segments import Segments
from torchops._pools import moments
from torchops._pools.pooling import Empty, Pooled, pool
from torchops._reduce.groups import Groups


@public
def global_var_pool(
    input: Tensor,
    mask: TensorLike | None = None,
    *,
    dim: Integers | None = None,
    lengths: TensorLike | None = None,
    segments: Segments | TensorLike | None = None,
    weights: TensorLike | None = None,
    indices: TensorLike | None = None,
    batch_dims: Integer = 0,
    correction: float = 0,
    keepdim: bool = False,
    empty: Empty = 0,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Take the variance of each row of a batch, ignoring its padding.

    Channels come last by default, so ``(B, T, C)`` gives ``(B, C)``. For ``(B, C, T)``, pass
    ``dim=-1``.

    ``result[b, c] = sum(w * (input[b, t, c] - mean) ** 2) / (sum(w) - correction)`` over the kept
    ``t``, where ``w`` is the weights. What the padding holds, even NaN, reaches neither the result
    nor a gradient. A large mean costs no accuracy. A row with ``sum(w) <= correction`` counts as
    empty.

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
            ``input[indices]``. An index that is not kept is neither read nor checked. See
            :ref:`indices`. Default: ``None``.
        batch_dims: How many leading dims ``indices`` shares with ``input``. With 1, each row has
            its own table, so ``(B, N, C)`` at ``(B, M, K)`` pools a tensor ``(B, M, K, C)``.
            Default: 0.
        correction: What is subtracted from the number of kept positions, or from their total
            weight, before dividing. Pass 1 for the unbiased estimate, which is PyTorch's default.
            Default: 0.
        keepdim: Whether the pooled dims stay, with size 1. It cannot be combined with ``segments``.
            Default: ``False``.
        empty: The result for a row that keeps nothing, which passes no gradient. ``"raise"`` makes
            such a row a ``ValueError``. Default: 0.
        dtype: The result's dtype. An integer input needs a floating one. By default it is the
            input's, but real for a complex input.

    Returns:
        The variances, in the input's shape without the pooled dims. With ``segments``, the pooled
        dim stays, with an entry for each segment.

    Example:
        >>> x = torch.tensor([[[1.0], [3.0], [torch.nan]], [[4.0], [5.0], [6.0]]])  # (B, T, C)
        >>> torchops.global_var_pool(x, [[1, 1, 0], [1, 1, 1]])
        tensor([[1.0000],
                [0.6667]])

        ``torch.var`` has a correction of 1 by default. With that, one value counts as empty:

        >>> torchops.global_var_pool(x, lengths=[2, 1], correction=1)
        tensor([[2.],
                [0.]])
    """
    correction = arguments.real("global_var_pool", "correction", correction)
    return pool(
        "global_var_pool",
        partial(_variance, correction=correction, take_root=False),
        dtype_rules.for_variance,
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
    )


@public
def global_std_pool(
    input: Tensor,
    mask: TensorLike | None = None,
    *,
    dim: Integers | None = None,
    lengths: TensorLike | None = None,
    segments: Segments | TensorLike | None = None,
    weights: TensorLike | None = None,
    indices: TensorLike | None = None,
    batch_dims: Integer = 0,
    correction: float = 0,
    keepdim: bool = False,
    empty: Empty = 0,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Take the standard deviation of each row of a batch, ignoring its padding.

    Channels come last by default, so ``(B, T, C)`` gives ``(B, C)``. For ``(B, C, T)``, pass
    ``dim=-1``.

    ``result[b, c] = sqrt(sum(w * (input[b, t, c] - mean) ** 2) / (sum(w) - correction))`` over the
    kept ``t``, where ``w`` is the weights. What the padding holds, even NaN, reaches neither the
    result nor a gradient. A large mean costs no accuracy. A row with ``sum(w) <= correction``
    counts as empty. A constant row gives exactly 0 and a zero gradient, so no epsilon is needed.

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
            ``input[indices]``. An index that is not kept is neither read nor checked. See
            :ref:`indices`. Default: ``None``.
        batch_dims: How many leading dims ``indices`` shares with ``input``. With 1, each row has
            its own table, so ``(B, N, C)`` at ``(B, M, K)`` pools a tensor ``(B, M, K, C)``.
            Default: 0.
        correction: What is subtracted from the number of kept positions, or from their total
            weight, before dividing. Pass 1 for the unbiased estimate, which is PyTorch's default.
            Default: 0.
        keepdim: Whether the pooled dims stay, with size 1. It cannot be combined with ``segments``.
            Default: ``False``.
        empty: The result for a row that keeps nothing, which passes no gradient. ``"raise"`` makes
            such a row a ``ValueError``. Default: 0.
        dtype: The result's dtype. An integer input needs a floating one. By default it is the
            input's, but real for a complex input.

    Returns:
        The standard deviations, in the input's shape without the pooled dims. With ``segments``,
        the pooled dim stays, with an entry for each segment.

    Example:
        >>> x = torch.tensor([[[1.0], [3.0], [torch.nan]], [[4.0], [5.0], [6.0]]])  # (B, T, C)
        >>> torchops.global_std_pool(x, [[1, 1, 0], [1, 1, 1]])
        tensor([[1.0000],
                [0.8165]])

        To match ``torch.std``, pass ``correction=1``:

        >>> torchops.global_std_pool(x, lengths=[2, 3], correction=1)
        tensor([[1.4142],
                [1.0000]])
    """
    correction = arguments.real("global_std_pool", "correction", correction)
    return pool(
        "global_std_pool",
        partial(_variance, correction=correction, take_root=True),
        dtype_rules.for_variance,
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
    )


def _variance(
    groups: Groups,
    input: Tensor,
    weights: Tensor | None = None,
    *,
    correction: float,
    take_root: bool,
) -> Pooled:
    """Return each group's variance or, with ``take_root``, its standard deviation."""
    valid, mass, divisor = moments.divisors(groups, weights, correction)
    operands = [input] if weights is None else [input, weights]
    if valid is not None and any([runtime.may_need_grad(tensor) for tensor in operands]):
        groups = groups.restricted_to(valid)
    units = moments.FOR_DEVIATION if take_root else moments.FOR_VARIANCE
    measured = moments.measure(groups, input, weights, mass, units)
    values, unit = measured.squares / divisor, measured.unit
    if take_root:
        values = moments.sqrt_flat_at_zero(values)
    if unit is not None:
        values = values / (unit if take_root else unit * unit)
    return Pooled(values, valid)
