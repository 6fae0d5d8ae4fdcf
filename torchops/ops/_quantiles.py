"""Medians and other quantiles of each row, without its padding.

Each group's kept values are sorted. Quantile ``q`` lies at the rank ``q * (count - 1)``, and is
read from the values just below and above that rank. In a long row float32 cannot hold the rank, and
not every device has float64, so there the product is worked out in fixed point, on int64.
"""

from functools import partial
from typing import Literal, TypeAlias, get_args

import numpy as np
import torch
from torch import Tensor

from torchops._core import arguments, bounds, dtensors, dtype_rules, runtime, shapes, tensors
from torchops._core.arguments import Integer, Integers, TensorLike
from torchops._core.dtype_rules import Dtypes
from torchops._core.public import public
from torchops._groups.segments import Segments
from torchops._pools.pooling import Empty, Pooled, pool
from torchops._reduce.groups import Groups, Plan
from torchops._sequences import order

Interpolation: TypeAlias = Literal["linear", "lower", "higher", "midpoint", "nearest"]
_OP = "global_quantile_pool"
_INTERPOLATIONS = get_args(Interpolation)
_RULE = "must be within 0..1. Divide a percentile by 100."
# Up to this rank, q times the rank is rounded to float32. That leaves 12 bits for its fraction, and
# takes a float32 q of 0.1 for the tenth that it stands for.
_MAX_ROUNDED_RANK = 2**12
# In fixed point, q is two digits of this base. A digit times a rank below 2**33 fits in int64.
_BASE = 2**30
# The rank's fraction is rounded to a multiple of 1 / this, which is float32's precision.
_FRACTION_STEPS = 2**24
# Each q of a list costs a launch, so a longer list is copied to the device as one tensor.
_MAX_LISTED = 2**10


@public
def global_quantile_pool(
    input: Tensor,
    mask: TensorLike | None = None,
    *,
    q: float | TensorLike = 0.5,
    interpolation: Interpolation = "linear",
    dim: Integers | None = None,
    lengths: TensorLike | None = None,
    segments: Segments | TensorLike | None = None,
    indices: TensorLike | None = None,
    batch_dims: Integer = 0,
    keepdim: bool = False,
    empty: Empty = 0,
) -> Tensor:
    """Take the median, or another quantile, of each row of a batch, ignoring its padding.

    Channels come last by default, so ``(B, T, C)`` gives ``(B, C)``. For ``(B, C, T)``, pass
    ``dim=-1``.

    ``result[b, c] = torch.quantile(input[b, t, c], q)`` over the kept ``t``. What the padding
    holds, even NaN, reaches neither the result nor a gradient. A kept NaN gives NaN.

    Args:
        input: The padded batch, such as ``(B, T, C)`` or ``(B, H, W, C)``. It is floating, unless
            ``interpolation`` allows integers. A jagged nested tensor is pooled over its ragged dim.
        mask: ``True`` or 1 for data, and ``False`` or 0 for padding. Usually ``(B, T)``; see
            :ref:`masks` for other shapes. By default, every position is kept.
        q: The quantile, from 0 to 1, or a sequence or a vector of ``Q`` quantiles. With
            ``"linear"``, a tensor may need a gradient. Default: 0.5.
        interpolation: What to take between two values: ``"linear"``, ``"midpoint"``, ``"lower"``,
            ``"higher"`` or ``"nearest"``. The last three take integer input too.
            Default: ``"linear"``.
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
            such a row a ``ValueError``. Default: 0.

    Returns:
        The quantiles, in the input's shape without the pooled dims. With ``segments``, the pooled
        dim stays, with an entry for each segment. A sequence or a vector ``q`` adds a leading dim,
        as in ``(Q, B, C)``.

    Example:
        >>> x = torch.tensor([[[1.0], [3.0], [torch.nan]], [[4.0], [5.0], [6.0]]])  # (B, T, C)
        >>> torchops.global_quantile_pool(x, [[1, 1, 0], [1, 1, 1]])
        tensor([[2.],
                [5.]])

        Several quantiles come first in the result, before the batch dim:

        >>> torchops.global_quantile_pool(x, lengths=[2, 3], q=[0.0, 0.25, 1.0]).shape
        torch.Size([3, 2, 1])
    """
    if isinstance(q, (list, tuple)) and len(q) > _MAX_LISTED and not runtime.is_traced():
        q = arguments.tensor(_OP, "q", q)
    arguments.check_choice(_OP, "interpolation", interpolation, _INTERPOLATIONS)
    q = dtensors.full_tensor(q)  # Every rank checks all of q, even one that holds no rows.
    shares, leading_shape = _checked_q(q)
    if isinstance(shares, Tensor) and interpolation != "linear":  # The others are step functions.
        shares = shares.detach()
    rule = _for_interpolating if interpolation in ("linear", "midpoint") else _for_ranking
    return pool(
        _OP,
        partial(_quantiles, interpolation, leading_shape),
        rule,
        input,
        mask,
        dim=dim,
        lengths=lengths,
        segments=segments,
        indices=indices,
        batch_dims=batch_dims,
        keepdim=keepdim,
        empty=empty,
        needs_whole_groups=True,
        leading_shape=leading_shape,
        tensor_options={"shares": shares},
    )


def _for_ranking(op: str, input: Tensor, dtype: torch.dtype | None) -> Dtypes:
    """Take any dtype that has an order. For integers, the ranks are worked out in float32."""
    types = dtype_rules.comparable(op, input)
    return types if input.is_floating_point() else types._replace(acc=torch.float32)


def _for_interpolating(op: str, input: Tensor, dtype: torch.dtype | None) -> Dtypes:
    types = _for_ranking(op, input, dtype)
    if not input.is_floating_point():
        raise TypeError(
            f"{op}: input is {input.dtype}, which cannot hold a fraction. Convert it with "
            '.float(), or pass interpolation="lower".'
        )
    return types


def _checked_q(q: object) -> tuple[Tensor | list[float], tuple[int, ...]]:
    """Return ``q`` as a tensor or a list, and the dims that it puts in front of the result."""
    if isinstance(q, (Tensor, np.ndarray)):
        shares = arguments.tensor(_OP, "q", q)
        if shares.ndim > 1 or shares.is_complex():
            raise ValueError(f"{_OP}: q must be one real number or a vector, not {tuple(q.shape)}.")
        return _checked_shares(shares), tuple(shares.shape)
    if isinstance(q, (list, tuple, range)):
        return [_checked_share(share) for share in q], (len(q),)
    return [_checked_share(q)], ()


def _checked_share(q: object) -> float:
    share = arguments.real(_OP, "q", q)
    if not 0 <= share <= 1:
        raise ValueError(f"{_OP}: q is {share}, but {_RULE}")
    return share


def _checked_shares(q: Tensor) -> Tensor:
    """Return ``q`` as a vector of float32 or float64, on the device where it was."""
    vector = tensors.to(q.flatten(), torch.float64 if q.dtype == torch.float64 else torch.float32)
    bounds.require(
        (vector >= 0) & (vector <= 1),
        f"{_OP}: q {_RULE}",
        lambda at: ValueError(f"{_OP}: q holds {vector[at[0]].item()}, but {_RULE}"),
    )
    return vector


def _on_device(
    shares: Tensor | list[float], dtype: torch.dtype, device: torch.device, scale: int = 1
) -> Tensor:
    """Return ``shares * scale`` as a vector. The product is made before it is given ``dtype``."""
    if isinstance(shares, Tensor):
        scaled = shares if scale == 1 else shares * float(scale)
        return arguments.on_device(_OP, "q", tensors.to(scaled, dtype), device)
    # A CUDA graph can capture fills, but no copy from the host.
    numbers = shares if scale == 1 else [int(share * scale) for share in shares]
    fills = [torch.full((1,), number, dtype=dtype, device=device) for number in numbers]
    return torch.cat(fills) if fills else torch.empty(0, dtype=dtype, device=device)


def _fixed_point_ranks(fixed_q: Tensor, last: Tensor) -> tuple[Tensor, Tensor]:
    """Return the whole part and the float32 fraction of ``last * fixed_q / _BASE**2``."""
    scaled = fixed_q // _BASE * last + fixed_q % _BASE * last // _BASE
    step = _BASE // _FRACTION_STEPS
    steps = (scaled + step // 2) // step
    return steps // _FRACTION_STEPS, (steps % _FRACTION_STEPS).float() / _FRACTION_STEPS


def _ranks(plan: Plan, shares: Tensor | list[float], last: Tensor) -> tuple[Tensor, Tensor]:
    """Return the whole part of each ``q * last``, and its differentiable fraction."""
    q = _on_device(shares, plan.acc_dtype, plan.device)
    lined_up = shapes.along(last.ndim, plan.dims[0] + 1, q.shape[0])
    rounded = q.view(lined_up) * last
    whole = rounded.detach().floor().long().minimum(last)
    fraction = rounded - whole
    positions = shapes.product([plan.shape[dim] for dim in plan.dims])
    if plan.acc_dtype == torch.float64 or runtime.is_surely(positions <= _MAX_ROUNDED_RANK):
        return whole, fraction
    fixed_q = _on_device(shares, torch.int64, plan.device, _BASE**2).view(lined_up)
    exact_whole, exact_fraction = _fixed_point_ranks(fixed_q, last)
    exact_fraction = exact_fraction + (rounded - rounded.detach())  # which adds only a gradient
    is_long = last > _MAX_ROUNDED_RANK
    return torch.where(is_long, exact_whole, whole), torch.where(is_long, exact_fraction, fraction)


def _quantiles(
    how: str, leading: tuple[int, ...], groups: Groups, input: Tensor, shares: Tensor | list[float]
) -> Pooled:
    """The quantiles run along a new dim after the first pooled one, until the end."""
    plan = groups.plan
    if leading and not runtime.is_traced():
        shapes.check_affordable(_OP, (*leading, *plan.reduced), 8, "the number of values in q")
    dims, acc_dtype = plan.dims, plan.acc_dtype
    dim, best = dims[0], groups.ranked(input.detach(), descending=False)
    flat = tensors.unmerged(tensors.merged(input, dims), dims)
    counts, starts = groups.count().unsqueeze(dim + 1), order.starts(groups).unsqueeze(dim + 1)

    def at(ranks: Tensor) -> Tensor:
        places = (starts + ranks).clamp(0, best.shape[dim] - 1)
        sources = tensors.take(best, (places.flatten(dim, dim + 1),), dim)
        values = order.read_often(flat, sources, dim).unflatten(dim, places.shape[dim : dim + 2])
        return tensors.where(counts > 0, values, 0)

    last = (counts - 1).clamp_min(0)
    low, fraction = _ranks(plan, shares, last)
    if input.is_floating_point():  # a NaN is sorted last, and is then every quantile
        has_nan = at(last).detach().isnan()
        low, fraction = torch.where(has_nan, last, low), torch.where(has_nan, 0, fraction)
    high = (low + (fraction > 0).long()).minimum(last)
    if how in ("linear", "midpoint"):
        below, above = tensors.to(at(low), acc_dtype), tensors.to(at(high), acc_dtype)
        # Beside an infinity, a difference would be NaN.
        plain = (above - below).isfinite()
        weight = fraction if how == "linear" else torch.full_like(fraction, 0.5)
        between = torch.lerp(below.where(plain, 0), above.where(plain, 0), weight)
        share = torch.where(below.isfinite() & above.isfinite(), weight.detach(), 0.5)
        values = torch.where(plain, between, below * (1 - share) + above * share)
    elif how == "nearest":  # a tie goes to the even rank
        rounds_up = (fraction > 0.5) | ((fraction == 0.5) & (low % 2 == 1))
        values = at(torch.where(rounds_up, high, low))
    else:
        values = at(low if how == "lower" else high)
    values = values.movedim(dim + 1, 0).contiguous() if leading else values.squeeze(dim + 1)
    return Pooled(values, groups.nonempty())
