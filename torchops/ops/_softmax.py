"""Softmax over the kept positions of each row or segment."""

import torch
from torch import Tensor

from torchops._core import arguments
from torchops._core.arguments import Integers, Number, TensorLike
from torchops._core.public import public
from torchops._groups.segments import Segments
from torchops._pool import call, dtypes
from torchops._pool.grouping import Selection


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
    """Turn the kept scores of each row or segment into weights that add up to 1.

    ``result[b, t] = exp(input[b, t]) / sum(exp(input[b, u]))`` over the kept ``u``, in the input's
    shape. What is not kept gets 0 and no gradient, and so does a whole row that keeps nothing or
    only -inf. Large scores do not overflow.

    Args:
        input: Floating scores.
        mask: Marks the data, and lines up as for :func:`global_avg_pool`.
        dim: The dim or dims to normalise over. By default the last, or the segments' own.
        lengths: In place of ``mask``, for right padding.
        segments: :class:`Segments` other than spans, or ids. Each is normalised apart.
        dtype: The result's dtype, by default the input's.

    Example:
        >>> torchops.masked_softmax(torch.full((2, 3), 135.0), lengths=[2, 0])
        tensor([[0.5000, 0.5000, 0.0000],
                [0.0000, 0.0000, 0.0000]])
        >>> torchops.masked_softmax(torch.zeros(3), segments=[0, 1, 0])
        tensor([0.5000, 1.0000, 0.5000])
    """
    op = "masked_softmax"
    arguments.check_dense(op, "input", input)
    result, wide = dtypes.of_scores(op, input, dtype)
    selection = Selection(mask, lengths, None, segments)
    return call.softmax(op, input, dim, selection, False, 0, result, wide)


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
    """The logarithm of :func:`masked_softmax`, accurate for unlikely positions too.

    What is not kept gets ``fill_value`` and no gradient, and so does a whole row that keeps nothing
    or only -inf. With ``fill_value=0``, an entropy ``-(p * log_p).sum()`` has no NaN.

    Example:
        >>> torchops.masked_log_softmax(torch.zeros(1, 3), lengths=[2])
        tensor([[-0.6931, -0.6931,    -inf]])
    """
    op = "masked_log_softmax"
    arguments.check_dense(op, "input", input)
    result, wide = dtypes.of_scores(op, input, dtype)
    fill = arguments.number(op, "fill_value", fill_value, result)
    selection = Selection(mask, lengths, None, segments)
    return call.softmax(op, input, dim, selection, True, fill, result, wide)
