"""Reducing whole dims of each row, without its padding."""

import torch
from torch import Tensor

from torchops._core.arguments import Integers, TensorLike
from torchops._core.public import public
from torchops._groups.segments import Segments
from torchops._pool import dtypes, statistics
from torchops._pool.call import Empty, Pool, pool
from torchops._pool.grouping import Selection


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
