"""How far each row's kept values lie from their mean."""

from functools import partial

import torch
from torch import Tensor

from torchops._core import arguments, dtype_rules, runtime
from torchops._core.arguments import Integers, TensorLike
from torchops._core.public import public
from torchops._groups.segments import Segments
from torchops._pools.moments import (
    FOR_DEVIATION,
    FOR_VARIANCE,
    divisors,
    measure,
    sqrt_flat_at_zero,
)
from torchops._pools.pooling import Answer, Empty, Request, pool
from torchops._reduce.groups import Groups
from torchops._sharding import groups as sharding


@public(sharding.POOL)
def global_var_pool(
    input: Tensor,
    mask: TensorLike | None = None,
    *,
    dim: Integers | None = None,
    lengths: TensorLike | None = None,
    segments: Segments | TensorLike | None = None,
    weights: TensorLike | None = None,
    indices: TensorLike | None = None,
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
    given = input, mask, lengths, segments, weights, indices
    return _variance_pool(given, dim, keepdim, empty, dtype, correction, False)


@public(sharding.POOL)
def global_std_pool(
    input: Tensor,
    mask: TensorLike | None = None,
    *,
    dim: Integers | None = None,
    lengths: TensorLike | None = None,
    segments: Segments | TensorLike | None = None,
    weights: TensorLike | None = None,
    indices: TensorLike | None = None,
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
    given = input, mask, lengths, segments, weights, indices
    return _deviation_pool(given, dim, keepdim, empty, dtype, correction, True)


def _request(
    op: str, input: Tensor, _: bool, dtype: torch.dtype | None, correction: float, rooted: bool
) -> Request:
    statistic = partial(_spread, rooted, arguments.real(op, "correction", correction))
    return Request(statistic, dtype_rules.for_variance(op, input, dtype))


_variance_pool = pool("global_var_pool")(_request)
_deviation_pool = pool("global_std_pool")(_request)


def _spread(
    rooted: bool, correction: float, groups: Groups, input: Tensor, weights: Tensor | None
) -> Answer:
    valid, mass, divisor = divisors(groups, weights, correction)
    differentiable = [runtime.may_need_grad(t) for t in (input, weights) if t is not None]
    groups = groups.only(valid) if valid is not None and any(differentiable) else groups
    found = measure(groups, input, weights, mass, FOR_DEVIATION if rooted else FOR_VARIANCE)
    values = sqrt_flat_at_zero(found.squares / divisor) if rooted else found.squares / divisor
    if found.unit is not None:
        values = values / (found.unit if rooted else found.unit * found.unit)
    return values, valid, None
