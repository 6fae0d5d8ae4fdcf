"""Reductions over segments by ``scatter``, in plain operators that work on every route.

Throughout this file, ``slots`` holds each position's segment id. A position that is in no segment
holds the number of segments instead. It is scattered into one spare slot at the end, which is then
cut off, so no mask is needed and no shape depends on a value.
"""

import torch
from torch import Tensor

from torchops._core import accuracy, dtypes, runtime, shapes, symbolic, tensors
from torchops._reduce.job import Job


def gather(values: Tensor, index: Tensor, dim: int) -> Tensor:
    """Return ``values.gather(dim, index)``, where both tensors broadcast in the other dims."""
    if runtime.route(values) == "cpu" and index.numel() == index.shape[dim]:
        # index_select copies whole rows, where gather would read one element at a time.
        rows = tensors.indexable(values).index_select(dim, index.flatten())
        return tensors.view_as_dtype(rows, values.dtype)
    sizes = zip(values.shape, index.shape, strict=True)
    shape = [index_size if size == 1 else size for size, index_size in sizes]
    source = values.expand(*shapes.resized(shape, (dim,), (values.shape[dim],)))
    return tensors.take(source, (index,), dim)


def broadcast(values: Tensor, slots: Tensor, dim: int) -> Tensor:
    """Return each segment's value at each of its positions, and 0 at positions in no segment."""
    return gather(tensors.pad_one(values, (dim,)), slots, dim)


def reduce(
    terms: Tensor, slots: Tensor, dim: int, count: int, reduction: str, initial: float
) -> Tensor:
    """Reduce the terms of each of ``count`` segments, starting from the value ``initial``."""
    base = terms.new_full(shapes.resized(terms.shape, (dim,), (count + 1,)), initial)
    index = slots.expand(terms.shape)
    with runtime.without_autocast(terms):
        if reduction == "sum":
            return base.scatter_add(dim, index, terms).narrow(dim, 0, count)
        return base.scatter_reduce(dim, index, terms, reduction).narrow(dim, 0, count)


def add(job: Job, terms: Tensor, slots: Tensor, result_dtype: torch.dtype) -> Tensor:
    """Add up each segment's terms, accurately enough for an op whose result has this dtype.

    A scatter adds in sequence, so it usually needs a wider dtype than a plain sum does.
    """
    (dim,) = job.dims
    length = job.shape[dim]
    is_half_on_accelerator = job.dtype in dtypes.HALVES and job.device.type != "cpu"
    if is_half_on_accelerator and symbolic.statically_known_true(
        length <= accuracy.max_terms_in_float32(result_dtype)
    ):
        sum_dtype = job.acc_dtype
    else:
        sum_dtype = accuracy.exact(job.acc_dtype, job.device, length)
    terms = tensors.to(terms, sum_dtype)
    return tensors.to(reduce(terms, slots, dim, job.reduced_shape[dim], "sum", 0), job.acc_dtype)


def extreme(job: Job, input: Tensor, slots: Tensor, reduction: str) -> Tensor:
    """Return each segment's maximum if ``reduction`` is ``"amax"``, or else its minimum."""
    (dim,) = job.dims
    # CUDA's scatter_reduce takes no bools.
    terms = input.int() if job.dtype == torch.bool else tensors.exportable(input)
    identity = dtypes.identity(reduction, terms.dtype)
    return tensors.to(
        reduce(terms, slots, dim, job.reduced_shape[dim], reduction, identity), job.dtype
    )


def _positions(slots: Tensor, dim: int) -> Tensor:
    """Return an ``arange`` along ``dim``, as int32 if it surely fits.

    That halves the bytes that a scatter moves, and MPS cannot reduce int64 in a scatter.
    """
    positions = tensors.arange_along(slots.ndim, dim, slots.shape[dim], slots.device)
    return positions.int() if not runtime.is_traced() and slots.shape[dim] < 2**31 else positions


def end(slots: Tensor, dim: int, count: int, last: bool) -> Tensor:
    """Return the first or the last position of each of ``count`` segments."""
    reduction, initial = ("amax", 0) if last else ("amin", slots.shape[dim] - 1)
    positions = _positions(slots, dim).expand(slots.shape)
    return reduce(positions, slots, dim, count, reduction, initial).long()


def arg_extreme(job: Job, input: Tensor, slots: Tensor) -> Tensor:
    """Return the first position at which each segment holds its maximum or minimum, or a NaN."""
    (dim,) = job.dims
    extremes = extreme(job, input, slots, "amax" if job.reduction == "argmax" else "amin")
    is_extreme = input == broadcast(extremes, slots, dim)
    if input.is_floating_point():
        is_extreme = is_extreme | input.isnan()
    last_position = slots.shape[dim] - 1
    candidates = tensors.where(is_extreme, _positions(slots, dim), last_position)
    return reduce(candidates, slots, dim, job.reduced_shape[dim], "amin", last_position).long()
