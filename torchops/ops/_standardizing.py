"""Standardizing: each row's or segment's kept values, less their mean, over their deviation."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchops._core import arguments, checks, dtype_rules, tensors
from torchops._core.arguments import Integers, TensorLike
from torchops._core.public import public
from torchops._groups.segments import Segments
from torchops._pools import moments
from torchops._pools.normalize import Epsilons, normalize
from torchops._reduce.groups import Groups
from torchops._sharding.groups import check_process_group
from torchops.ops import _groupwise as groupwise
from torchops.ops._groupwise import Selection


@public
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
    """Give each row of a batch a mean of 0 and a variance of 1, ignoring its padding.

    Channels come last by default, so in ``(B, T, C)`` each row and channel is standardised over
    ``T``. ``result = (input - mean) / (sqrt(var + eps) + std_eps)``, where the mean and the
    variance are those of the kept positions.

    A constant row gives exactly 0 and a finite gradient, whatever ``eps`` and ``std_eps`` are. So
    does a row that keeps no more than ``correction`` positions.

    Args:
        input: A floating batch, such as ``(B, T, C)``.
        mask: ``True`` or 1 for data, and ``False`` or 0 for padding. Usually ``(B, T)``; see
            :ref:`masks` for other shapes. By default, every position is kept.
        dim: The dim or dims that the statistics span. For a whole ``(B, T)`` batch, pass
            ``(0, 1)``. By default, all between the first and the last, or the dim that ``segments``
            divide.
        lengths: In place of ``mask``, for right padding: how many positions each row keeps. Usually
            ``(B,)``; see :ref:`lengths` for several dims. Default: ``None``.
        segments: For a packed batch: each position's segment id, such as ``(N,)`` for ``(N, C)``,
            or a :class:`~torchops.Segments` other than spans. Each segment is standardised apart.
            See :ref:`segments-concept`. Default: ``None``.
        correction: What is subtracted from the number of kept positions before the variance divides
            by it. Pass 1 for the unbiased estimate, as in ``torch.std``. Default: 0.
        eps: What is added to the variance, as in normalisation layers. Default: 1e-5.
        std_eps: What is added to the standard deviation, as in GRPO. Default: 0.
        dtype: The result's floating dtype. By default it is the input's, but at least float32 under
            autocast.
        group: A process group of data-parallel ranks that the statistics span. The ranks' sizes may
            differ in ``dim`` alone. Gradients flow as in ``SyncBatchNorm``. By default, the
            statistics are this process's.

    Returns:
        The standardised values, in the input's shape, with 0 in the padding.

    Example:
        >>> torchops.masked_standardize(torch.tensor([[1.0, 3.0, 9.0]]), dim=1, lengths=[2], eps=0)
        tensor([[-1.,  1.,  0.]])

        A segment of equal rewards gives 0, even with no epsilon:

        >>> rewards = torch.tensor([1.0, 3.0, 0.9, 0.9])
        >>> torchops.masked_standardize(rewards, segments=[0, 0, 1, 1], eps=0)
        tensor([-1.,  1.,  0.,  0.])
    """
    op = "masked_standardize"
    checks.check_dense(op, "input", input)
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
        return tensors.nonlinear_empty(input, groups.plan.result_dtype)
    divisors = moments.divisors(groups, None, correction)
    groups = groups if divisors.valid is None else groups.restricted_to(divisors.valid)
    return normalize(groups, input, divisors, epsilons)[0]


def _epsilon(op: str, name: str, value: Any) -> float:
    result = arguments.real(op, name, value)
    if not 0 <= result < torch.inf:
        raise ValueError(f"{op}: {name} is {result}, but must be 0 or a small positive number.")
    return result
