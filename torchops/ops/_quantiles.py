"""Medians and other quantiles of each row, without its padding."""

from functools import partial
from typing import Literal, TypeAlias, get_args

import numpy as np
import torch
from torch import Tensor

from torchops._core import arguments, bounds, tensors
from torchops._core.arguments import Integers, TensorLike
from torchops._core.dtypes import accumulator
from torchops._core.public import public
from torchops._groups import dtypes
from torchops._groups.plan import Dtypes
from torchops._groups.pooling import Answer, Empty, Request, pool
from torchops._groups.segments import Segments
from torchops._reduce.groups import Groups
from torchops._sequences import order
from torchops._sharding import groups as sharding

Interpolation: TypeAlias = Literal["linear", "lower", "higher", "midpoint", "nearest"]
_INTERPOLATIONS = get_args(Interpolation)
_RULE = "must be within 0..1. Divide a percentile by 100."


@public(sharding.QUANTILE)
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
    keepdim: bool = False,
    empty: Empty = 0,
) -> Tensor:
    """Take a quantile of the kept positions of each row: by default, the median.

    It is ``torch.quantile`` of the kept values, so a kept NaN gives NaN. The arguments not listed
    are those of :func:`global_avg_pool`.

    Args:
        q: From 0 to 1. A sequence or a vector adds a leading dim to the result.
        interpolation: What to take between two values: ``"linear"``, ``"midpoint"``, ``"lower"``,
            ``"higher"`` or ``"nearest"``. The last three take integers too.

    Example:
        >>> x = torch.tensor([[4.0, 1.0, 2.0, torch.nan]])
        >>> torchops.global_quantile_pool(x, dim=1, lengths=[3], q=[0.25, 0.5])
        tensor([[1.5000],
                [2.0000]])
    """
    given = input, mask, lengths, segments, None, indices
    return _quantile_pool(given, dim, keepdim, empty, q, interpolation)


@pool("global_quantile_pool")
def _quantile_pool(op: str, input: Tensor, _: bool, q: object, interpolation: str) -> Request:
    dtype = dtypes.of_pick(op, input).result
    arguments.check_comparable(op, dtype)
    arguments.check_choice(op, "interpolation", interpolation, _INTERPOLATIONS)
    if interpolation in ("linear", "midpoint") and not dtype.is_floating_point:
        raise TypeError(
            f"{op}: input is {dtype}, which cannot hold a fraction. Convert it with .float(), or "
            'pass interpolation="lower".'
        )
    if isinstance(q, (Tensor, np.ndarray)):
        shares: Tensor | list[float] = arguments.tensor(op, "q", q)
        if q.ndim > 1 or not isinstance(shares, Tensor) or shares.is_complex():
            raise ValueError(f"{op}: q must be one real number or a vector, not {tuple(q.shape)}.")
        leading = tuple(q.shape)
    else:
        several = isinstance(q, (list, tuple, range))
        shares = [arguments.real(op, "q", each) for each in (q if several else [q])]  # type: ignore[attr-defined]
        for each in shares:
            if not 0 <= each <= 1:
                raise ValueError(f"{op}: q is {each}, but {_RULE}")
        leading = (len(shares),) if several else ()
    types = Dtypes(dtype, accumulator(dtype) if dtype.is_floating_point else torch.float32)
    return Request(partial(_quantiles, shares, interpolation, leading), types, leading=leading)


def _on_device(groups: Groups, shares: Tensor | list[float]) -> Tensor:
    op, dtype, device = groups.plan.op, groups.plan.acc_dtype, groups.plan.device
    if not isinstance(shares, Tensor):  # fills, which a CUDA graph can capture
        each = [torch.full((1,), share, dtype=dtype, device=device) for share in shares]
        return torch.cat(each) if each else torch.empty(0, dtype=dtype, device=device)
    vector = tensors.to(shares.flatten(), dtype)
    bounds.require(
        (vector >= 0) & (vector <= 1),
        f"{op}: q {_RULE}",
        lambda at: ValueError(f"{op}: q holds {vector[at[0]].item()}, but {_RULE}"),
    )
    return arguments.on_device(op, "q", vector, device)


def _quantiles(
    shares: Tensor | list[float],
    how: str,
    leading: tuple[int, ...],
    groups: Groups,
    input: Tensor,
    _: None,
) -> Answer:
    """The quantiles run along a new dim after the first pooled one, until the end."""
    dims, acc_dtype, q = groups.plan.dims, groups.plan.acc_dtype, _on_device(groups, shares)
    dim, best = dims[0], groups.ranked(input.detach(), descending=False)
    flat = tensors.unmerged(tensors.merged(input, dims), dims)
    counts, starts = groups.count().unsqueeze(dim + 1), order.starts(groups).unsqueeze(dim + 1)

    def at(ranks: Tensor) -> Tensor:
        places = (starts + ranks).clamp(0, best.shape[dim] - 1)
        sources = tensors.take(best, (places.flatten(dim, dim + 1),), dim)
        values = order.read_often(flat, sources, dim).unflatten(dim, places.shape[dim : dim + 2])
        return tensors.where(counts > 0, values, 0)

    last = (counts - 1).clamp_min(0)
    ranks = q.view(*[1] * (dim + 1), q.shape[0], *[1] * (input.ndim - dim - 1)) * last
    if input.is_floating_point():  # a NaN comes last
        ranks = torch.where(at(last).detach().isnan(), last.to(acc_dtype), ranks)
    low, high = (each.detach().long().minimum(last) for each in (ranks.floor(), ranks.ceil()))
    if how in ("linear", "midpoint"):
        below, above = tensors.to(at(low), acc_dtype), tensors.to(at(high), acc_dtype)
        # Beside an infinity, a difference would be NaN.
        plain = (above - below).isfinite()
        weight = ranks - low if how == "linear" else torch.full_like(ranks, 0.5)
        between = torch.lerp(below.where(plain, 0), above.where(plain, 0), weight)
        share = torch.where(below.isfinite() & above.isfinite(), weight.detach(), 0.5)
        values = torch.where(plain, between, below * (1 - share) + above * share)
    else:
        nearest = ranks.round().long().minimum(last)
        values = at({"lower": low, "higher": high, "nearest": nearest}[how])
    values = values.movedim(dim + 1, 0).contiguous() if leading else values.squeeze(dim + 1)
    return values, groups.nonempty(), None
