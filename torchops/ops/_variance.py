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


@public()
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


@public()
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
    """Take the standard deviation of the kept positions of each row.

    This is the square root of :func:`global_var_pool`, with the same arguments. A constant row
    gives exactly 0 and a zero gradient, so no epsilon is needed.

    Example:
        >>> torchops.global_std_pool(torch.tensor([[1.0, 3.0], [2.0, 2.0]]), dim=1)
        tensor([1., 0.])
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
    valid, mass, divisor = moments.divisors(groups, weights, correction)
    operands = [input] if weights is None else [input, weights]
    if valid is not None and any([runtime.may_need_grad(tensor) for tensor in operands]):
        groups = groups.only(valid)
    units = moments.FOR_DEVIATION if take_root else moments.FOR_VARIANCE
    measured = moments.measure(groups, input, weights, mass, units)
    values, unit = measured.squares / divisor, measured.unit
    if take_root:
        values = moments.sqrt_flat_at_zero(values)
    if unit is not None:
        values = values / (unit if take_root else unit * unit)
    return Pooled(values, valid)
