"""A pool of every position, where PyTorch's own operator is the whole answer."""

from typing import Any

import torch
from torch import Tensor

from torchops._core import arguments, kernels
from torchops._groups.padded import Padded
from torchops._groups.plan import Plan, make_plan
from torchops._groups.selection import Dtypes
from torchops._reduce import reference, table


def pool(op: str, how: str, input: Tensor, dim: Any, types: Dtypes, keepdim: bool) -> Tensor | None:
    """``torch.<how>`` over ``dim``, or None if the groups have something to add to it."""
    call = kernels.describe(input, None)
    if call[0] == "traced":
        return None
    dim = None if dim is None else arguments.integers(op, "dim", dim)
    plan = make_plan(call, op, types, dim, None, None, None, None)
    if how not in plan.chosen:
        plan.chosen[how] = getattr(torch, how) if _suffices(plan, how, input) else None
    operator = plan.chosen[how]
    return None if operator is None else operator(input, plan.dims, keepdim)


def _suffices(plan: Plan, how: str, input: Tensor) -> bool:
    if 0 in plan.shape or plan.dtype != plan.result_dtype or not plan.dtype.is_floating_point:
        return False
    if how in table.EXTREMES:
        right = not plan.grad  # or ties would share it
    else:  # a mean widens half precision, but a sum rounds its partial results
        widened = how == "mean" or plan.dtype == plan.acc_dtype
        right = widened and reference.native_sum_is_accurate(input, plan.dims)
    return right and not table.is_tuned(Padded(plan, None).job(how, input, rounded=True))
