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

from torchops._core import (
    arguments,
    bounds,
    dtensors,
    dtype_rules,
    runtime,
    shapes,
    symbolic,
    tensors,
)
from torchops._core.arguments import Integer, Integers, TensorLike
from torchops._core.dtype_rules import Dtypes
from torchops._core.public import public
from torchops._groups.segments import Segments
from torchops._pools.pooling import Empty, Pooled, pool
from torchops._reduce.groups import Groups, GroupsPlan
from torchops._sequences import order

Interpolation: TypeAlias = Literal["linear", "lower", "higher", "midpoint", "nearest"]
_OP = "global_quantile_pool"
_INTERPOLATIONS = get_args(Interpolation)
_RANGE_ADVICE = "must be within 0..1. Divide a percentile by 100."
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
    levels, leading_shape = _checked_q(q)
    if isinstance(levels, Tensor) and interpolation != "linear":  # The others are step functions.
        levels = levels.detach()
    dtype_rule = _for_interpolating if interpolation in ("linear", "midpoint") else _for_ranking
    return pool(
        _OP,
        partial(_quantiles, interpolation, leading_shape),
        dtype_rule,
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
        tensor_options={"q": levels},
    )


def _for_ranking(op: str, input: Tensor, dtype: torch.dtype | None) -> Dtypes:
    """Take any dtype that has an order. For integers, the ranks are worked out in float32."""
    types = dtype_rules.comparable(op, input)
    return types if input.is_floating_point() else types._replace(acc=torch.float32)


def _for_interpolating(op: str, input: Tensor, dtype: torch.dtype | None) -> Dtypes:
    """Take only floating dtypes, since a result may lie between two of the input's values."""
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
        tensor = arguments.tensor(_OP, "q", q)
        if tensor.ndim > 1 or tensor.is_complex():
            raise ValueError(f"{_OP}: q must be one real number or a vector, not {tuple(q.shape)}.")
        return _checked_q_tensor(tensor), tuple(tensor.shape)
    if isinstance(q, (list, tuple, range)):
        return [_checked_q_number(number) for number in q], (len(q),)
    return [_checked_q_number(q)], ()


def _checked_q_number(q: object) -> float:
    """Return ``q`` as a number from 0 to 1."""
    number = arguments.real(_OP, "q", q)
    if not 0 <= number <= 1:
        raise ValueError(f"{_OP}: q is {number}, but {_RANGE_ADVICE}")
    return number


def _checked_q_tensor(q: Tensor) -> Tensor:
    """Return ``q`` as a vector of float32 or float64, on the device where it was."""
    vector = tensors.to(q.flatten(), torch.float64 if q.dtype == torch.float64 else torch.float32)
    bounds.require(
        (vector >= 0) & (vector <= 1),
        f"{_OP}: q {_RANGE_ADVICE}",
        lambda index: ValueError(f"{_OP}: q holds {vector[index[0]].item()}, but {_RANGE_ADVICE}"),
    )
    return vector


def _q_on_device(
    q: Tensor | list[float], dtype: torch.dtype, device: torch.device, scale: int = 1
) -> Tensor:
    """Return ``q * scale`` as a vector. The product is made before it is given ``dtype``."""
    if isinstance(q, Tensor):
        scaled = q if scale == 1 else q * float(scale)
        return arguments.to_device(_OP, "q", tensors.to(scaled, dtype), device)
    # A CUDA graph can capture fills, but no copy from the host.
    numbers = q if scale == 1 else [int(number * scale) for number in q]
    fills = [torch.full((1,), number, dtype=dtype, device=device) for number in numbers]
    return torch.cat(fills) if fills else torch.empty(0, dtype=dtype, device=device)


def _fixed_point_ranks(fixed_q: Tensor, last_rank: Tensor) -> tuple[Tensor, Tensor]:
    """Return the whole part and the float32 fraction of ``last_rank * fixed_q / _BASE**2``."""
    # Each digit of q is multiplied apart, since the whole product would overflow int64.
    rank_times_base = fixed_q // _BASE * last_rank + fixed_q % _BASE * last_rank // _BASE
    step = _BASE // _FRACTION_STEPS
    steps = (rank_times_base + step // 2) // step
    return steps // _FRACTION_STEPS, (steps % _FRACTION_STEPS).float() / _FRACTION_STEPS


def _ranks(plan: GroupsPlan, q: Tensor | list[float], last_rank: Tensor) -> tuple[Tensor, Tensor]:
    """Return the whole part of each ``q * last_rank``, and its differentiable fraction."""
    float_q = _q_on_device(q, plan.acc_dtype, plan.device)
    q_shape = shapes.along(last_rank.ndim, plan.dims[0] + 1, float_q.shape[0])
    rounded = float_q.view(q_shape) * last_rank
    whole = rounded.detach().floor().long().minimum(last_rank)
    fraction = rounded - whole
    length = shapes.product([plan.shape[dim] for dim in plan.dims])
    if plan.acc_dtype == torch.float64 or symbolic.statically_known_true(
        length <= _MAX_ROUNDED_RANK
    ):
        return whole, fraction
    fixed_q = _q_on_device(q, torch.int64, plan.device, _BASE**2).view(q_shape)
    exact_whole, exact_fraction = _fixed_point_ranks(fixed_q, last_rank)
    exact_fraction = exact_fraction + (rounded - rounded.detach())  # This adds only a gradient.
    is_long = last_rank > _MAX_ROUNDED_RANK
    return torch.where(is_long, exact_whole, whole), torch.where(is_long, exact_fraction, fraction)


def _interpolate(below: Tensor, above: Tensor, weight: Tensor) -> Tensor:
    """Return ``torch.lerp(below, above, weight)``, also where ``above - below`` is not finite."""
    has_finite_gap = (above - below).isfinite()
    usual = torch.lerp(below.where(has_finite_gap, 0), above.where(has_finite_gap, 0), weight)
    # A weighted sum needs no difference. Beside an infinity any weight but 0 or 1 gives the limit.
    safe_weight = torch.where(below.isfinite() & above.isfinite(), weight.detach(), 0.5)
    return torch.where(has_finite_gap, usual, below * (1 - safe_weight) + above * safe_weight)


def _quantiles(
    interpolation: str,
    leading_shape: tuple[int, ...],
    groups: Groups,
    input: Tensor,
    q: Tensor | list[float],
) -> Pooled:
    """Return each group's quantiles, with the dims ``leading_shape`` in front.

    Until the last step, the quantiles run along a new dim right after the first pooled dim.
    """
    plan = groups.plan
    if leading_shape and not runtime.is_traced():
        result_shape = (*leading_shape, *plan.reduced_shape)
        shapes.check_affordable(_OP, result_shape, 8, "the number of values in q")
    dim = plan.dims[0]
    q_dim = dim + 1
    sorted_positions = groups.argsort(input.detach(), descending=False)
    flat_input = tensors.unsqueeze_dims(tensors.flatten_dims(input, plan.dims), plan.dims)
    counts = groups.count().unsqueeze(q_dim)
    starts = order.starts(groups).unsqueeze(q_dim)

    def values_at(ranks: Tensor) -> Tensor:
        """Return each group's values of these ranks, or 0 for an empty group."""
        places = (starts + ranks).clamp(0, sorted_positions.shape[dim] - 1)
        positions = tensors.take(sorted_positions, (places.flatten(dim, q_dim),), dim)
        values = order.read_often(flat_input, positions, dim)
        values = values.unflatten(dim, (places.shape[dim], places.shape[q_dim]))
        return tensors.where(counts > 0, values, 0)

    last_rank = (counts - 1).clamp_min(0)
    low_rank, fraction = _ranks(plan, q, last_rank)
    if input.is_floating_point():  # A kept NaN is sorted last, and is then every quantile.
        has_nan = values_at(last_rank).detach().isnan()
        low_rank = torch.where(has_nan, last_rank, low_rank)
        fraction = torch.where(has_nan, 0, fraction)
    high_rank = (low_rank + (fraction > 0).long()).minimum(last_rank)

    if interpolation in ("linear", "midpoint"):
        below = tensors.to(values_at(low_rank), plan.acc_dtype)
        above = tensors.to(values_at(high_rank), plan.acc_dtype)
        weight = fraction if interpolation == "linear" else torch.full_like(fraction, 0.5)
        values = _interpolate(below, above, weight)
    elif interpolation == "nearest":  # A tie goes to the even rank, as in torch.quantile.
        rounds_up = (fraction > 0.5) | ((fraction == 0.5) & (low_rank % 2 == 1))
        values = values_at(torch.where(rounds_up, high_rank, low_rank))
    else:
        values = values_at(low_rank if interpolation == "lower" else high_rank)
    values = values.movedim(q_dim, 0).contiguous() if leading_shape else values.squeeze(q_dim)
    return Pooled(values, groups.nonempty())
