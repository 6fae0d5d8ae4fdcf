"""Whole pools for the plainest calls, where each microsecond shows. They record no gradient.

Those with a mask take a ``(B, T, C)`` batch and a ``(B, T)`` mask. They return None if a row is
empty or meets a NaN, and the call then takes the general way.
"""

import math

import numpy as np
import torch
from torch import Tensor

from torchops._core import layout, runtime, tensors
from torchops._pool.plan import Plan


def unmasked_mean(input: Tensor, mask: None, plan: Plan) -> Tensor:
    return input.mean(plan.dims)


def unmasked_maximum(input: Tensor, mask: None, plan: Plan) -> Tensor:
    return input.amax(plan.dims)


def unmasked_minimum(input: Tensor, mask: None, plan: Plan) -> Tensor:
    return input.amin(plan.dims)


def mean(input: Tensor, mask: Tensor, plan: Plan) -> Tensor | None:
    if torch.is_autocast_enabled("cpu") or not runtime.has_exact_matmul():
        return None
    widens = plan.dtype != plan.wide
    vectors = mask.type(plan.wide).unsqueeze_(1)
    result = torch.bmm(vectors, input.float() if widens else input).div_(vectors.sum(2, True))
    if tensors.may_hold_nan(result):
        return None
    return (result.type(plan.dtype) if widens else result).squeeze_(1)


def maximum(input: Tensor, mask: Tensor, plan: Plan) -> Tensor | None:
    result = torch.where(mask.unsqueeze(2), input, -math.inf).amax(1)
    return result if result.min().item() > -math.inf else None


def minimum(input: Tensor, mask: Tensor, plan: Plan) -> Tensor | None:
    result = torch.where(mask.unsqueeze(2), input, math.inf).amin(1)
    return result if result.max().item() < math.inf else None


def _end(input: Tensor, mask: Tensor, plan: Plan, last: bool) -> Tensor | None:
    rows, length, channels = plan.shape
    kept = layout.array(mask)
    if last:
        places = np.arange(length - 1, rows * length, length) - kept[:, ::-1].argmax(1)
    else:
        places = np.arange(0, rows * length, length) + kept.argmax(1)
    if np.count_nonzero(kept.take(places)) < rows:
        return None
    return input.view(-1, channels).index_select(0, torch.from_numpy(places))


def first(input: Tensor, mask: Tensor, plan: Plan) -> Tensor | None:
    return _end(input, mask, plan, last=False)


def last(input: Tensor, mask: Tensor, plan: Plan) -> Tensor | None:
    return _end(input, mask, plan, last=True)
