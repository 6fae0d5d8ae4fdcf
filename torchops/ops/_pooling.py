"""Reducing whole dims of each row, without its padding."""

import torch
from torch import Tensor

from torchops._core import arguments
from torchops._core.arguments import Integers, TensorLike
from torchops._core.public import public
from torchops._groups.segments import Segments
from torchops._pool import dtypes, statistics
from torchops._pool.call import Empty, Pool, pool
from torchops._pool.grouping import Selection


@public
def global_var_pool(
    input: Tensor,
    mask: TensorLike | None = None,
    *,
    dim: Integers | None = None,
    lengths: TensorLike | None = None,
    segments: Segments | TensorLike | None = None,
    weights: TensorLike | None = None,
    correction: float = 0,
    keepdim: bool = False,
    empty: Empty = 0,
    dtype: torch.dtype | None = None,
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
    result, wide = dtypes.of_spread(op, input, dtype)
    lost = arguments.real(op, "correction", correction)
    request = Pool(op, statistics.variance, result, wide, keepdim, empty, lost)
    return pool(request, input, dim, Selection(mask, lengths, weights, segments))[0]


@public
def global_std_pool(
    input: Tensor,
    mask: TensorLike | None = None,
    *,
    dim: Integers | None = None,
    lengths: TensorLike | None = None,
    segments: Segments | TensorLike | None = None,
    weights: TensorLike | None = None,
    correction: float = 0,
    keepdim: bool = False,
    empty: Empty = 0,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Take the standard deviation of the kept positions of each row.

    This is the square root of :func:`global_var_pool`, with the same arguments. A constant row
    gives exactly 0 and a zero gradient, so no epsilon is needed.

    Example:
        >>> torchops.global_std_pool(torch.tensor([[1.0, 3.0], [2.0, 2.0]]), dim=1)
        tensor([1., 0.])
    """
    op = "global_std_pool"
    result, wide = dtypes.of_spread(op, input, dtype)
    lost = arguments.real(op, "correction", correction)
    request = Pool(op, statistics.deviation, result, wide, keepdim, empty, lost)
    return pool(request, input, dim, Selection(mask, lengths, weights, segments))[0]


@public
def global_logsumexp_pool(
    input: Tensor,
    mask: TensorLike | None = None,
    *,
    dim: Integers | None = None,
    lengths: TensorLike | None = None,
    segments: Segments | TensorLike | None = None,
    keepdim: bool = False,
    empty: Empty = 0,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Take a smooth maximum of the kept positions of each row.

    ``result[b, c] = log(sum(exp(input[b, t, c])))`` over the kept ``t``, without overflow. A row
    that keeps only -inf gives -inf, with a zero gradient. ``input`` is floating; the other
    arguments are those of :func:`global_avg_pool`.

    Example:
        >>> torchops.global_logsumexp_pool(torch.tensor([[500.0, 500.0, 9e9]]), dim=1, lengths=2)
        tensor([500.6931])
    """
    op = "global_logsumexp_pool"
    request = Pool(op, statistics.log_sum_exp, *dtypes.of_scores(op, input, dtype), keepdim, empty)
    return pool(request, input, dim, Selection(mask, lengths, None, segments))[0]
