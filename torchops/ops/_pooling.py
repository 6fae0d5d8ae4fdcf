"""Reducing whole dims of each row, without its padding."""

import torch
from torch import Tensor

from torchops import _arguments, _dtypes, _statistics
from torchops._arguments import Integers, TensorLike
from torchops._pool import Empty, pool


def global_avg_pool(
    input: Tensor,
    mask: TensorLike | None = None,
    *,
    dim: Integers | None = None,
    lengths: TensorLike | None = None,
    weights: TensorLike | None = None,
    keepdim: bool = False,
    empty: Empty = 0,
) -> Tensor:
    """Average the kept positions of each row.

    ``result[b, c] = sum(w[b, t] * input[b, t, c]) / sum(w[b, t])`` over the kept ``t``, where
    ``w`` is 1 without ``weights``. What padding holds, NaN included, reaches neither the result
    nor a gradient. Half precision is added up in float32 and rounded once.

    Args:
        input: A floating or complex tensor.
        mask: Marks the data, with ``True``, a non-zero integer or ``1.0``. It lines up with
            ``input`` from the left if it has enough dims to cover the pooled ones that way. A
            shorter one has the batch dim, the first that is not pooled, and the pooled dims.
            Sizes of 1 broadcast.
        dim: The dim or dims to pool. By default, all between the first and the last.
        lengths: In place of ``mask``, for right padding: integers ``(B,)`` for one pooled dim, or
            ``(B, n)`` for ``n`` of them in ``input``'s order.
        weights: Floating and differentiable, aligned like a mask. A row whose kept weights add up
            to 0 is empty. A weight of 0 does not hide a NaN; a mask does.
        keepdim: Whether the pooled dims stay, with size 1.
        empty: The result, with a zero gradient, of a row that keeps nothing. ``"raise"`` makes
            such a row a ``ValueError``.

    Example:
        >>> x = torch.tensor([[1.0, 3.0, torch.nan], [4.0, 5.0, 6.0]])
        >>> torchops.global_avg_pool(x, [[1, 1, 0], [1, 1, 1]], dim=1)
        tensor([2., 5.])
        >>> torchops.global_avg_pool(x, dim=1, lengths=[0, 2], empty=-1)
        tensor([-1.0000,  4.5000])
    """
    op = "global_avg_pool"
    _check_fractional(op, input)
    return pool(
        op, _statistics.mean, input.dtype, input, mask, dim, lengths, weights, keepdim, empty
    )


def global_sum_pool(
    input: Tensor,
    mask: TensorLike | None = None,
    *,
    dim: Integers | None = None,
    lengths: TensorLike | None = None,
    weights: TensorLike | None = None,
    keepdim: bool = False,
    empty: Empty = 0,
) -> Tensor:
    """Add up the kept positions of each row.

    ``result[b, c] = sum(w[b, t] * input[b, t, c])`` over the kept ``t``. An integer or bool input
    gives int64 and takes no ``weights``. Only the mask makes a row empty: weights that cancel do
    not. The arguments are those of :func:`global_avg_pool`.

    Example:
        >>> torchops.global_sum_pool(torch.tensor([[1, 2, 4]]), dim=1, lengths=[2])
        tensor([3])
    """
    op = "global_sum_pool"
    _arguments.data(op, "input", input)
    _arguments.summable(op, input)
    if weights is not None:
        _check_fractional(op, input)
    dtype = input.dtype if input.dtype in _dtypes.HALVES else _dtypes.accumulator(input.dtype)
    return pool(op, _statistics.total, dtype, input, mask, dim, lengths, weights, keepdim, empty)


def global_max_pool(
    input: Tensor,
    mask: TensorLike | None = None,
    *,
    dim: Integers | None = None,
    lengths: TensorLike | None = None,
    keepdim: bool = False,
    empty: Empty = 0,
) -> Tensor:
    """Take the largest kept value of each row.

    ``result[b, c] = max(input[b, t, c])`` over the kept ``t``. A kept NaN wins. Of equal values,
    the earliest, counting row-major, takes the gradient. ``input`` is floating, integer or bool;
    the other arguments are those of :func:`global_avg_pool`.

    Example:
        >>> torchops.global_max_pool(torch.tensor([[-3.0, -5.0, 7.0]]), [[1, 1, 0]], dim=1)
        tensor([-3.])
    """
    op = "global_max_pool"
    _arguments.data(op, "input", input)
    _arguments.comparable(op, input)
    return pool(
        op, _statistics.maximum, input.dtype, input, mask, dim, lengths, None, keepdim, empty
    )


def global_min_pool(
    input: Tensor,
    mask: TensorLike | None = None,
    *,
    dim: Integers | None = None,
    lengths: TensorLike | None = None,
    keepdim: bool = False,
    empty: Empty = 0,
) -> Tensor:
    """Take the smallest kept value of each row.

    ``result[b, c] = min(input[b, t, c])`` over the kept ``t``. A kept NaN wins. Of equal values,
    the earliest, counting row-major, takes the gradient. ``input`` is floating, integer or bool;
    the other arguments are those of :func:`global_avg_pool`.

    Example:
        >>> torchops.global_min_pool(torch.tensor([[-3.0, -5.0, -7.0]]), [[1, 1, 0]], dim=1)
        tensor([-5.])
    """
    op = "global_min_pool"
    _arguments.data(op, "input", input)
    _arguments.comparable(op, input)
    return pool(
        op, _statistics.minimum, input.dtype, input, mask, dim, lengths, None, keepdim, empty
    )


def global_var_pool(
    input: Tensor,
    mask: TensorLike | None = None,
    *,
    dim: Integers | None = None,
    lengths: TensorLike | None = None,
    weights: TensorLike | None = None,
    correction: float = 0,
    keepdim: bool = False,
    empty: Empty = 0,
) -> Tensor:
    """Take the variance of the kept positions of each row.

    ``result = sum(w * (x - mean) ** 2) / (sum(w) - correction)``, with no loss of accuracy
    from a large mean. ``correction`` is 0 by default, unlike in ``torch.var``, and a row with
    ``sum(w) <= correction`` counts as empty. A complex input gives a real result. The other
    arguments are those of :func:`global_avg_pool`.

    Example:
        >>> x = torch.tensor([[1.0, 3.0, 100.0]])
        >>> torchops.global_var_pool(x, dim=1, lengths=[2], correction=1)
        tensor([2.])
    """
    op = "global_var_pool"
    dtype, lost = _check_spread(op, input, correction)
    return pool(
        op,
        lambda rows: _statistics.variance(rows, lost),
        dtype,
        input,
        mask,
        dim,
        lengths,
        weights,
        keepdim,
        empty,
    )


def global_std_pool(
    input: Tensor,
    mask: TensorLike | None = None,
    *,
    dim: Integers | None = None,
    lengths: TensorLike | None = None,
    weights: TensorLike | None = None,
    correction: float = 0,
    keepdim: bool = False,
    empty: Empty = 0,
) -> Tensor:
    """Take the standard deviation of the kept positions of each row.

    This is the square root of :func:`global_var_pool`, with the same arguments. A constant row
    gives exactly 0 and a zero gradient, so no epsilon is needed.

    Example:
        >>> torchops.global_std_pool(torch.tensor([[1.0, 3.0], [2.0, 2.0]]), dim=1)
        tensor([1., 0.])
    """
    op = "global_std_pool"
    dtype, lost = _check_spread(op, input, correction)
    return pool(
        op,
        lambda rows: _statistics.deviation(rows, lost),
        dtype,
        input,
        mask,
        dim,
        lengths,
        weights,
        keepdim,
        empty,
    )


def global_first_pool(
    input: Tensor,
    mask: TensorLike | None = None,
    *,
    dim: Integers | None = None,
    lengths: TensorLike | None = None,
    keepdim: bool = False,
    empty: Empty = 0,
) -> Tensor:
    """Take the first kept position of each row, wherever its padding is.

    ``result[b, c] = input[b, t, c]`` for the first kept ``t`` in row-major order. Nothing else of
    ``input`` is read, and it may have any dtype. The other arguments are those of
    :func:`global_avg_pool`.

    Example:
        >>> x = torch.tensor([[9, 9, 5, 6], [1, 2, 9, 9]])
        >>> torchops.global_first_pool(x, [[0, 0, 1, 1], [1, 1, 0, 0]], dim=1)
        tensor([5, 1])
    """
    op = "global_first_pool"
    _arguments.data(op, "input", input)
    return pool(op, _statistics.first, input.dtype, input, mask, dim, lengths, None, keepdim, empty)


def global_last_pool(
    input: Tensor,
    mask: TensorLike | None = None,
    *,
    dim: Integers | None = None,
    lengths: TensorLike | None = None,
    keepdim: bool = False,
    empty: Empty = 0,
) -> Tensor:
    """Take the last kept position of each row, wherever its padding is.

    ``result[b, c] = input[b, t, c]`` for the last kept ``t`` in row-major order. Nothing else of
    ``input`` is read, and it may have any dtype. The other arguments are those of
    :func:`global_avg_pool`.

    Example:
        >>> x = torch.tensor([[9, 9, 5, 6], [1, 2, 9, 9]])
        >>> torchops.global_last_pool(x, [[0, 0, 1, 1], [1, 1, 0, 0]], dim=1)
        tensor([6, 2])
    """
    op = "global_last_pool"
    _arguments.data(op, "input", input)
    return pool(op, _statistics.last, input.dtype, input, mask, dim, lengths, None, keepdim, empty)


def _check_fractional(op: str, input: Tensor) -> None:
    _arguments.data(op, "input", input)
    _arguments.summable(op, input)
    if not (input.is_floating_point() or input.is_complex()):
        raise TypeError(
            f"{op}: input is {input.dtype}, which cannot hold a fraction. Convert it with .float()."
        )


def _check_spread(op: str, input: Tensor, correction: float) -> tuple[torch.dtype, float]:
    """The dtype of a variance, and its correction as a Python number."""
    _check_fractional(op, input)
    dtype = input.real.dtype if input.is_complex() else input.dtype
    return dtype, _arguments.number(op, "correction", correction, torch.float64)
