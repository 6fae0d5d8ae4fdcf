"""The reference over segments. ``slots`` holds each position's segment, or their count for none."""

import torch
from torch import Tensor

from torchops._core import accuracy, dtypes, runtime, shapes, tensors
from torchops._reduce.job import Job


def read(values: Tensor, index: Tensor, dim: int) -> Tensor:
    """``gather`` with broadcasting on both sides."""
    if runtime.route(values) == "cpu" and index.numel() == index.shape[dim]:  # copies whole rows
        rows = tensors.indexable(values).index_select(dim, index.flatten())
        return tensors.restored(rows, values.dtype)
    shape = [b if a == 1 else a for a, b in zip(values.shape, index.shape, strict=True)]
    source = values.expand(*shapes.resized(shape, (dim,), (values.shape[dim],)))
    return tensors.take(source, (index,), dim)


def broadcast(values: Tensor, slots: Tensor, dim: int) -> Tensor:
    """Each segment's value at each of its positions, and 0 at those in no segment."""
    return read(tensors.with_spare(values, (dim,)), slots, dim)


def reduce(terms: Tensor, slots: Tensor, dim: int, count: int, how: str, start: float) -> Tensor:
    """Combine each segment's ``terms`` and ``start``. The rest goes to one spare slot."""
    base = terms.new_full(shapes.resized(terms.shape, (dim,), (count + 1,)), start)
    index = slots.expand(terms.shape)
    with runtime.without_autocast(terms):
        if how == "sum":
            return base.scatter_add(dim, index, terms).narrow(dim, 0, count)
        return base.scatter_reduce(dim, index, terms, how).narrow(dim, 0, count)


def add(job: Job, terms: Tensor, slots: Tensor, result_dtype: torch.dtype) -> Tensor:
    """Add up each segment's terms, accurately enough for an op whose result has this dtype."""
    (dim,), half = job.dims, job.dtype in dtypes.HALVES and job.device.type != "cpu"
    short = half and runtime.is_surely(
        job.shape[dim] <= accuracy.max_terms_in_float32(result_dtype)
    )
    wide = job.acc_dtype if short else accuracy.exact(job.acc_dtype, job.device, job.shape[dim])
    terms = tensors.to(terms, wide)
    return tensors.to(reduce(terms, slots, dim, job.reduced[dim], "sum", 0), job.acc_dtype)


def extreme(job: Job, input: Tensor, slots: Tensor, how: str) -> Tensor:
    terms = input.int() if job.dtype == torch.bool else tensors.exportable(input)  # for CUDA too
    (dim,), start = job.dims, dtypes.identity(how, terms.dtype)
    return tensors.to(reduce(terms, slots, dim, job.reduced[dim], how, start), job.dtype)


def _steps(slots: Tensor, dim: int) -> Tensor:
    """Positions in 32 bits where they surely fit, which halves the bytes, and MPS can scatter."""
    steps = tensors.steps(slots.ndim, dim, slots.shape[dim], slots.device)
    return steps.int() if not runtime.is_traced() and slots.shape[dim] < 2**31 else steps


def end(slots: Tensor, dim: int, count: int, last: bool) -> Tensor:
    """Each segment's first or last position."""
    how, start = ("amax", 0) if last else ("amin", slots.shape[dim] - 1)
    return reduce(_steps(slots, dim).expand(slots.shape), slots, dim, count, how, start).long()


def arg_extreme(job: Job, input: Tensor, slots: Tensor) -> Tensor:
    (dim,), best = job.dims, extreme(job, input, slots, "amax" if job.how == "argmax" else "amin")
    wins = input == broadcast(best, slots, dim)
    if input.is_floating_point():
        wins = wins | input.isnan()
    last = slots.shape[dim] - 1
    offered = tensors.where(wins, _steps(slots, dim), last)
    return reduce(offered, slots, dim, job.reduced[dim], "amin", last).long()
