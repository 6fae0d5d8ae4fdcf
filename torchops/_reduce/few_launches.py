"""Sums for accelerators, arranged to launch few kernels and to move few bytes.

These are the plain formulas, with ``out=`` and in-place operators, so autograd cannot follow them.
None of them holds two float32 temporaries of the input's size at once.
"""

from typing import Any

import torch
from torch import Tensor

from torchops._core import tensors
from torchops._reduce import reference, scatter
from torchops._reduce.groups import Groups
from torchops._reduce.job import DEVIATIONS, Job


def divide(values: Tensor, divisor: Tensor, dtype: torch.dtype) -> Tensor:
    """Return ``(values / divisor).to(dtype)`` in one launch, without a derivative."""
    return torch.div(values, divisor, out=values.new_empty(values.shape, dtype=dtype))


def masked_sum(job: Job, groups: Groups, input: Tensor, weights: None, center: None) -> Tensor:
    """Return the sum or the mean of each row of a padded batch."""
    total = reference.accurate_sum(groups.fill(input), job.dims, job.acc_dtype)
    if job.reduction == "sum":
        return total
    return divide(total, groups.divisor(), job.dtype if job.rounded else job.acc_dtype)


def _write_deviations(
    job: Job, groups: Groups, input: Tensor, center: Tensor | None, out: Tensor
) -> None:
    """Write ``input`` minus its group's center, if there is one, into ``out``."""
    if center is None:
        out.copy_(input)
    elif job.slots_shape is None:
        torch.sub(input, center, out=out)
    else:
        (dim,) = job.dims
        centers = tensors.pad_one(center.expand(job.reduced_shape), (dim,))
        torch.gather(centers, dim, groups.slots().expand(job.shape), out=out)
        torch.sub(input, out, out=out)


def sum_in_one_buffer(
    job: Job, groups: Groups, input: Tensor, weights: Tensor | None, center: Tensor | None
) -> Any:
    """Return each group's weighted sum or, if the job has terms, a list with each term's sum.

    Every term is worked out afresh from the input, in the same buffer.
    """
    buffer = torch.empty_like(input, dtype=job.acc_dtype)
    center = None if center is None else tensors.to(center, job.acc_dtype)
    # Segments need no mask, since their scatter sends the dropped positions to a spare slot.
    mask = None if job.is_listed else groups.mask()
    is_padding = None if mask is None else ~mask
    sums = []
    for function in (job.terms or DEVIATIONS).functions:
        _write_deviations(job, groups, input, center, out=buffer)
        function(buffer, out=buffer)
        if weights is not None:
            buffer.mul_(weights)
        if is_padding is not None:
            buffer.masked_fill_(is_padding, 0)
        if job.slots_shape is None:
            sums.append(reference.accurate_sum(buffer, job.dims, job.acc_dtype))
        else:
            sums.append(scatter.add(job, buffer, groups.slots(), groups.plan.result_dtype))
    return sums[0] if job.terms is None else sums
