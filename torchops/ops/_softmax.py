"""Softmax over the kept positions of each row or segment, its normaliser and its entropy."""

from functools import partial

import torch
from torch import Tensor

from torchops._core import arguments, checks, dtype_rules, runtime
from torchops._core.arguments import Integer, Integers, Number, TensorLike
from torchops._core.public import public
from torchops._groups.segments import Segments
from torchops._pools import entropy, softmax
from torchops._pools.pooling import Empty, Pooled, pool
from torchops._reduce.groups import Groups
from torchops._reduce.job import Terms
from torchops.ops import _groupwise as groupwise
from torchops.ops._groupwise import Selection


@public
def masked_softmax(
    input: Tensor,
    mask: TensorLike | None = None,
    *,
    dim: Integers | None = None,
    lengths: TensorLike | None = None,
    segments: Segments | TensorLike | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Turn each row's scores into weights that add up to 1, ignoring its padding.

    Scores ``(B, T)`` with a mask ``(B, T)`` give ``(B, T)``, where
    ``result[b, t] = exp(input[b, t]) / sum(exp(input[b, u]))`` over the kept ``u``. Large scores do
    not overflow.

    Args:
        input: Floating scores, such as ``(B, T)``.
        mask: ``True`` or 1 for data, and ``False`` or 0 for padding. Usually ``(B, T)``; see
            :ref:`masks` for other shapes. By default, every position is kept.
        dim: The dim or dims to normalise over. By default, the last, or the dim that ``segments``
            divide.
        lengths: In place of ``mask``, for right padding: how many positions each row keeps. Usually
            ``(B,)``; see :ref:`lengths` for several dims. Default: ``None``.
        segments: For a packed batch: each position's segment id, such as ``(N,)`` for ``(N, C)``,
            or a :class:`~torchops.Segments` other than spans. Each segment is normalised apart. See
            :ref:`segments-concept`. Default: ``None``.
        dtype: The result's floating dtype. By default it is the input's, but at least float32 under
            autocast.

    Returns:
        The weights, in the input's shape. Padding gets 0 and no gradient, and so does a whole row
        that keeps nothing or only -inf.

    Example:
        >>> torchops.masked_softmax(torch.full((2, 3), 135.0), lengths=[2, 0])
        tensor([[0.5000, 0.5000, 0.0000],
                [0.0000, 0.0000, 0.0000]])

        In a packed batch, each segment adds up to 1:

        >>> torchops.masked_softmax(torch.zeros(3), segments=[0, 1, 0])
        tensor([0.5000, 1.0000, 0.5000])
    """
    selection = Selection(mask, dim, lengths, segments)
    return _softmax("masked_softmax", input, selection, dtype, log=False, fill=0)


@public
def masked_log_softmax(
    input: Tensor,
    mask: TensorLike | None = None,
    *,
    dim: Integers | None = None,
    lengths: TensorLike | None = None,
    segments: Segments | TensorLike | None = None,
    dtype: torch.dtype | None = None,
    fill_value: Number = -torch.inf,
) -> Tensor:
    """Turn each row's scores into log-probabilities, ignoring its padding.

    Scores ``(B, T)`` with a mask ``(B, T)`` give ``(B, T)``, where
    ``result[b, t] = input[b, t] - log(sum(exp(input[b, u])))`` over the kept ``u``. Unlike the
    logarithm of a softmax, this is accurate for unlikely positions too.

    Args:
        input: Floating scores, such as ``(B, T)``.
        mask: ``True`` or 1 for data, and ``False`` or 0 for padding. Usually ``(B, T)``; see
            :ref:`masks` for other shapes. By default, every position is kept.
        dim: The dim or dims to normalise over. By default, the last, or the dim that ``segments``
            divide.
        lengths: In place of ``mask``, for right padding: how many positions each row keeps. Usually
            ``(B,)``; see :ref:`lengths` for several dims. Default: ``None``.
        segments: For a packed batch: each position's segment id, such as ``(N,)`` for ``(N, C)``,
            or a :class:`~torchops.Segments` other than spans. Each segment is normalised apart. See
            :ref:`segments-concept`. Default: ``None``.
        dtype: The result's floating dtype. By default it is the input's, but at least float32 under
            autocast.
        fill_value: The result in the padding. Default: -inf.

    Returns:
        The log-probabilities, in the input's shape. Padding gets ``fill_value`` and no gradient,
        and so does a whole row that keeps nothing or only -inf. Any other kept -inf stays -inf.

    Example:
        >>> torchops.masked_log_softmax(torch.zeros(1, 3), lengths=[2])
        tensor([[-0.6931, -0.6931,    -inf]])
    """
    selection = Selection(mask, dim, lengths, segments)
    return _softmax("masked_log_softmax", input, selection, dtype, log=True, fill=fill_value)


def _softmax(
    op: str, input: Tensor, selection: Selection, dtype: torch.dtype | None, log: bool, fill: Number
) -> Tensor:
    """Check the arguments of a softmax or a log-softmax, and run it on each group."""
    checks.check_dense(op, "input", input)
    types = dtype_rules.for_scores(op, input, dtype_rules.under_autocast(input, dtype))
    fill = arguments.number(op, "fill_value", fill, types.result)
    if selection.dim is None and selection.segments is None:
        selection = selection._replace(dim=-1)
    call = groupwise.plan(op, input, selection, types)
    return groupwise.run(call, partial(softmax.softmax, log=log, fill=fill))


@public
def global_logsumexp_pool(
    input: Tensor,
    mask: TensorLike | None = None,
    *,
    dim: Integers | None = None,
    lengths: TensorLike | None = None,
    segments: Segments | TensorLike | None = None,
    indices: TensorLike | None = None,
    batch_dims: Integer = 0,
    keepdim: bool = False,
    empty: Empty = -torch.inf,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Take the log-sum-exp, a smooth maximum, of each row of a batch, ignoring its padding.

    Channels come last by default, so ``(B, T, C)`` gives ``(B, C)``. For ``(B, C, T)``, pass
    ``dim=-1``.

    ``result[b, c] = log(sum(exp(input[b, t, c])))`` over the kept ``t``. What the padding holds,
    even NaN, reaches neither the result nor a gradient. A row that keeps only -inf gives -inf, with
    a zero gradient.

    Args:
        input: The padded batch, such as ``(B, T, C)`` or ``(B, H, W, C)``. It is floating. A jagged
            nested tensor is pooled over its ragged dim.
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
            such a row a ``ValueError``. Default: -inf.
        dtype: The result's floating dtype. By default it is the input's, but at least float32 under
            autocast.

    Returns:
        The log-sum-exps, in the input's shape without the pooled dims. With ``segments``, the
        pooled dim stays, with an entry for each segment.

    Example:
        >>> x = torch.tensor([[[1.0], [3.0], [torch.nan]], [[4.0], [5.0], [6.0]]])  # (B, T, C)
        >>> torchops.global_logsumexp_pool(x, [[1, 1, 0], [1, 1, 1]])
        tensor([[3.1269],
                [6.4076]])

        Large values do not overflow:

        >>> torchops.global_logsumexp_pool(torch.tensor([[500.0, 500.0]]), dim=1)
        tensor([500.6931])
    """
    return pool(
        "global_logsumexp_pool",
        _log_sum_exp,
        dtype_rules.for_scores,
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


def _exponentials_gradient(deviations: Tensor, grad_sum: Tensor, out: Tensor) -> Tensor:
    """Write the gradient of ``sum(exp(deviations))`` into ``out``."""
    return torch.mul(deviations.exp_(), grad_sum, out=out)


_EXPONENTIALS = Terms(functions=(torch.exp,), gradient=_exponentials_gradient)


def _log_sum_exp(groups: Groups, input: Tensor) -> Pooled:
    """Return ``log(sum(exp(input - maximum))) + maximum`` for each group."""
    maximum = softmax.finite_maximum(groups, input)
    (total,) = groups.sum_terms(input, maximum, _EXPONENTIALS)
    if not runtime.may_need_grad(total):
        return Pooled(total.log() + maximum, groups.nonempty())
    # A group that keeps nothing above -inf adds up to 0, where the logarithm's slope is infinite.
    is_zero = total == 0
    values = ((total + is_zero).log() + maximum).masked_fill(is_zero, -torch.inf)
    return Pooled(values, groups.nonempty())


@public
def masked_entropy(
    input: Tensor,
    mask: TensorLike | None = None,
    *,
    dim: Integers | None = None,
    lengths: TensorLike | None = None,
    segments: Segments | TensorLike | None = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Take the entropy of the softmax of each row's scores, ignoring its padding.

    Scores ``(B, T)`` with a mask ``(B, T)`` give ``(B,)``, where
    ``result[b] = -sum(p[b, t] * log(p[b, t]))`` over the kept ``t``, and ``p`` is the softmax of
    the kept scores. A score of -inf adds nothing to the result, and no NaN to a gradient.

    Args:
        input: Floating scores, such as ``(B, T)``. A jagged nested tensor is normalised over its
            ragged dim.
        mask: ``True`` or 1 for data, and ``False`` or 0 for padding. Usually ``(B, T)``; see
            :ref:`masks` for other shapes. By default, every position is kept.
        dim: The dim or dims to normalise over. By default, the last, or the dim that ``segments``
            divide.
        lengths: In place of ``mask``, for right padding: how many positions each row keeps. Usually
            ``(B,)``; see :ref:`lengths` for several dims. Default: ``None``.
        segments: For a packed batch: each position's segment id, such as ``(N,)`` for ``(N, C)``,
            or a :class:`~torchops.Segments`. Each segment is normalised apart. See
            :ref:`segments-concept`. Default: ``None``.
        keepdim: Whether the normalised dims stay, with size 1. It cannot be combined with
            ``segments``. Default: ``False``.
        dtype: The result's floating dtype. By default it is the input's, but at least float32.

    Returns:
        The entropies in nats, in the input's shape without ``dim``. With ``segments``, ``dim``
        stays, with an entry for each segment. A row that keeps nothing, or only -inf, gives 0.

    Example:
        >>> torchops.masked_entropy(torch.zeros(2, 3), lengths=[2, 1])
        tensor([0.6931, 0.0000])
        >>> torchops.masked_entropy(torch.tensor([1.0, 0.0, -torch.inf]))
        tensor(0.5822)
    """
    if dim is None and segments is None and not getattr(input, "is_nested", False):
        dim = -1
    return pool(
        "masked_entropy",
        _entropy,
        dtype_rules.for_scores,
        input,
        mask,
        dim=dim,
        lengths=lengths,
        segments=segments,
        keepdim=keepdim,
        empty=0,
        dtype=dtype_rules.or_float32(input, dtype),
    )


def _entropy(groups: Groups, input: Tensor) -> Pooled:
    """Return each group's entropy. An empty group has its 0 already."""
    return Pooled(entropy.entropy(groups, input))
