"""Sums in the fewest launches and bytes, for accelerators. None makes two float32 temporaries."""

from typing import Any

import torch
from torch import Tensor

from torchops._core import tensors
from torchops._reduce import reference, scatter
from torchops._reduce.groups import Groups
from torchops._reduce.job import DEVIATIONS, Job


def divide(values: Tensor, divisor: Tensor, dtype: torch.dtype) -> Tensor:
    """``(values / divisor).to(dtype)`` in one launch. It has no derivative."""
    return torch.div(values, divisor, out=values.new_empty(values.shape, dtype=dtype))


def masked_sum(job: Job, groups: Groups, input: Tensor, *_: None) -> Tensor:
    result = reference.accurate_sum(groups.fill(input), job.dims, job.acc_dtype)
    if job.how == "sum":
        return result
    dtype = job.dtype if job.rounded else job.acc_dtype
    return divide(result, groups.divisor(), dtype)


def in_one_buffer(
    job: Job, groups: Groups, input: Tensor, weights: Tensor | None, center: Tensor | None
) -> Any:
    """Each kind of term is worked out afresh in the same tensor."""
    buffer, dim, sums = torch.empty_like(input, dtype=job.acc_dtype), job.dims[0], []
    center = None if center is None else tensors.to(center, job.acc_dtype)
    padding = None if job.is_listed or (mask := groups.mask()) is None else ~mask
    for function in (job.terms or DEVIATIONS).functions:
        if center is None:
            buffer.copy_(input)
        elif job.segments is None:
            torch.sub(input, center, out=buffer)
        else:
            centers = tensors.with_spare(center.expand(job.reduced), (dim,))
            torch.gather(centers, dim, groups.slots().expand(job.shape), out=buffer)
            torch.sub(input, buffer, out=buffer)
        function(buffer, out=buffer)
        if weights is not None:
            buffer.mul_(weights)
        if padding is not None:
            buffer.masked_fill_(padding, 0)
        if job.segments is None:
            sums.append(reference.accurate_sum(buffer, job.dims, job.acc_dtype))
        else:
            sums.append(scatter.add(job, buffer, groups.slots(), groups.plan.result_dtype))
    return sums[0] if job.terms is None else sums
