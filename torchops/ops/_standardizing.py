"""Standardizing: each row's or segment's kept values, less their mean, over their deviation."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchops._core import arguments, dtype_rules
from torchops._core.arguments import Integers, TensorLike
from torchops._core.public import public
from torchops._groups.segments import Segments
from torchops._pools import moments
from torchops._pools.normalize import Epsilons, normalize
from torchops._reduce.groups import Groups
from torchops._sharding.groups import check_process_group
from torchops.ops import _groupwise as groupwise
from torchops.ops._groupwise import Selection


@public()
def masked_standardize(
    input: Tensor,
    mask: TensorLike | None = None,
    *,
    dim: Integers | None = None,
    lengths: TensorLike | None = None,
    segments: Segments | TensorLike | None = None,
    correction: float = 0,
    eps: float = 1e-5,
    std_eps: float = 0.0,
    dtype: torch.dtype | None = None,
    group: Any = None,
) -> Tensor:
    """Give each row's or segment's kept values a mean of 0 and a variance of 1.

    ``result = (x - mean) / (sqrt(var + eps) + std_eps)``, in the input's shape, and 0 where nothing
    is kept. A constant group gives exactly 0 and a finite gradient, whatever the two eps, and so
    does one that ``correction`` leaves nothing to divide by.

    Args:
        input: A floating tensor.
        mask: Marks the data, and lines up as for :func:`global_avg_pool`.
        dim: As for a pool. For a whole ``(B, T)`` batch, pass ``(0, 1)``.
        lengths: In place of ``mask``, for right padding.
        segments: :class:`Segments` other than spans, or ids.
        correction: As for :func:`global_var_pool`.
        eps: Added to the variance, as normalisation layers do.
        std_eps: Added to the standard deviation, as GRPO does.
        dtype: The result's dtype: by default the input's, or under autocast at least float32.
        group: A process group of data-parallel ranks, over which the statistics span. Their sizes
            may differ in ``dim`` alone. Gradients flow as in ``SyncBatchNorm``.

    Example:
        >>> rewards = torch.tensor([1.0, 3.0, 0.9, 0.9])
        >>> torchops.masked_standardize(rewards, segments=[0, 0, 1, 1], eps=0)
        tensor([-1.,  1.,  0.,  0.])
    """
    op = "masked_standardize"
    arguments.check_dense(op, "input", input)
    types = dtype_rules.for_scores(op, input, dtype_rules.under_autocast(input, dtype))
    correction = arguments.real(op, "correction", correction)
    epsilons = Epsilons(_epsilon(op, "eps", eps), _epsilon(op, "std_eps", std_eps))
    plan_call = partial(groupwise.plan, op, input, Selection(mask, dim, lengths, segments), types)
    arithmetic = partial(_standardize, correction, epsilons)
    if group is None:
        return groupwise.run(plan_call(), arithmetic)
    check_process_group(op, "group", group)
    has_bare_ids = not isinstance(segments, Segments)
    return groupwise.run_across_ranks(
        op, group, input, plan_call, arithmetic, has_bare_ids=has_bare_ids
    )


def _standardize(correction: float, epsilons: Epsilons, groups: Groups, input: Tensor) -> Tensor:
    if 0 in input.shape:
        return input.to(groups.plan.result_dtype, copy=True)
    divisors = moments.divisors(groups, None, correction)
    groups = groups if divisors.valid is None else groups.only(divisors.valid)
    return normalize(groups, input, divisors, epsilons)[0]


def _epsilon(op: str, name: str, value: Any) -> float:
    result = arguments.real(op, name, value)
    if not 0 <= result < torch.inf:
        raise ValueError(f"{op}: {name} is {result}, but must be 0 or a small positive number.")
    return result
