"""Every reduction over groups, in plain PyTorch operators. Faster kernels must match these.

For a padded batch, the padding is filled with a value that cannot change the result, and PyTorch
reduces the dims. For segments, the values are scattered to their segments' numbers, or "slots".
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchops._core import accuracy, dtypes, runtime, shapes, symbolic, tensors
from torchops._core.shapes import Dims
from torchops._reduce import scatter
from torchops._reduce.groups import Groups
from torchops._reduce.job import Job, Reduction


def run(
    job: Job, groups: Groups, input: Tensor, weights: Tensor | None, center: Tensor | None
) -> Any:
    """Compute the reduction that ``job`` names over each of ``groups``."""
    if job.reduction not in _FUNCTIONS:
        raise ValueError(f"There is no reduction named {job.reduction!r}.")
    return _FUNCTIONS[job.reduction](job, groups, input, weights, center)


def _adds_in_sequence(terms: Tensor) -> bool:
    """Return whether Inductor would add ``terms`` one by one in float32.

    Its CPU loops add 4096 terms in sequence, which can give a relative error of 6e-5.
    """
    return runtime.in_torch_compile() and terms.is_cpu and terms.dtype == torch.float32


def native_sum_is_accurate(terms: Tensor, dims: Dims) -> bool:
    """Return whether one ``torch.sum`` over ``dims`` is accurate enough.

    PyTorch adds pairwise only within one run of memory, and in sequence from run to run.
    """
    return not _adds_in_sequence(terms) and (
        len(dims) == 1 or runtime.is_traced() or shapes.are_flat(terms.shape, terms.stride(), dims)
    )


def accurate_sum(terms: Tensor, dims: Dims, dtype: torch.dtype) -> Tensor:
    """Sum over ``dims`` and keep them, in a way that stays accurate for many terms."""
    if native_sum_is_accurate(terms, dims):
        return terms.sum(dims, True, dtype=dtype)
    if _adds_in_sequence(terms):
        dim, length = dims[0], terms.shape[dims[0]]
        # Adding pairs first halves the number of terms, and of slow conversions to float64.
        if symbolic.statically_known_true(length % 2 == 0):
            terms = terms.unflatten(dim, (2, length // 2)).sum(dim)
        count = shapes.product([terms.shape[dim] for dim in dims])
        wide = accuracy.for_terms(dtype, terms.device, count)
        return terms.sum(dims, True, dtype=wide).to(dtype)
    for dim in sorted(dims, key=terms.size, reverse=True):
        terms = terms.sum(dim, True, dtype=dtype)
    return terms


def _weighted_sum(job: Job, groups: Groups, terms: Tensor, weights: Tensor | None) -> Tensor:
    """Return the sum of each group's kept terms, times their weights if there are any."""
    is_cleared = job.terms is not None and job.terms.keeps_zero
    # Padding is zeroed before any product, whose backward would turn its NaN into a gradient.
    if not is_cleared and (weights is not None or job.slots_shape is None):
        terms = groups.fill(terms)
    if weights is not None:
        terms = terms * tensors.to(groups.fill(weights), job.acc_dtype)
    if job.slots_shape is not None:
        return scatter.add(job, terms, groups.slots(), groups.plan.result_dtype)
    if job.terms is not None and job.terms.is_estimate and _adds_in_sequence(terms):
        return terms.sum(job.dims, True)
    return accurate_sum(terms, job.dims, job.acc_dtype)


def _sum(
    job: Job, groups: Groups, input: Tensor, weights: Tensor | None, center: Tensor | None
) -> Any:
    """Return each group's sum, or a list with a sum of each function of ``input - center``."""
    if job.terms is None or center is None:
        return _weighted_sum(job, groups, input, weights)
    if job.route == "traced" or not input.is_floating_point():
        # Widening first lets the terms' gradients add up before they are rounded.
        input = tensors.to(input, job.acc_dtype)
    centers = groups.broadcast(tensors.to(center, job.acc_dtype))
    sums, deviations = [], None
    for function in job.terms.functions:
        # Inductor would store deviations that two sums share, so in a graph each has its own.
        if deviations is None or job.route == "traced":
            deviations = groups.fill(input - centers)
        sums.append(_weighted_sum(job, groups, function(deviations), weights))
    return sums


def _mean(job: Job, groups: Groups, input: Tensor, *_: None) -> Tensor:
    keeps_all = job.mask_shape is None and job.slots_shape is None
    has_result_dtype = job.rounded or job.dtype == job.acc_dtype
    if keeps_all and has_result_dtype and native_sum_is_accurate(input, job.dims):
        return input.mean(job.dims, True)
    return _weighted_sum(job, groups, input, None) / groups.divisor()


def _product(job: Job, groups: Groups, input: Tensor, *_: None) -> Tensor:
    # CUDA's scatter has no complex or deterministic product, and MPS's none of int64.
    scatters = job.route == "cpu" or (job.route == "traced" and job.device.type == "cpu")
    if job.slots_shape is None:
        product = groups.fill(input, 1)
        for dim in job.dims:
            product = product.prod(dim, True, dtype=job.acc_dtype)
    elif scatters:
        (dim,), factors = job.dims, tensors.to(input, job.acc_dtype)
        product = scatter.reduce(factors, groups.slots(), dim, job.reduced_shape[dim], "prod", 1)
    else:
        return _last_running_product(job, groups, input)
    # A partial product may have overflowed before a zero or a small factor. The CPU can look.
    may_redo = job.route == "cpu" and len(job.dims) == 1 and product.is_floating_point()
    if may_redo and not math.isfinite(product.detach().sum()):
        return torch.where(product.isfinite(), product, _last_running_product(job, groups, input))
    return product


def _last_running_product(job: Job, groups: Groups, input: Tensor) -> Tensor:
    """Return each group's product by a scan, in which no partial product leaves the dtype."""
    running = groups.running_product(tensors.to(input, job.acc_dtype), reverse=False)
    return tensors.where(
        groups.count() > 0, groups.pick(running, groups.first_or_last(last=True)[0]), 1
    )


def _extreme(job: Job, groups: Groups, input: Tensor, *_: None) -> Tensor:
    if job.slots_shape is not None:
        return scatter.extreme(job, input, groups.slots(), job.reduction)
    if job.mask_shape is not None:
        input = groups.fill(input, dtypes.identity(job.reduction, job.dtype))
    best = torch.amax if job.reduction == "amax" else torch.amin
    return tensors.to(best(tensors.exportable(input), job.dims, True), job.dtype)


def first_best(input: Tensor, dims: Dims, largest: bool) -> tuple[Tensor, Tensor]:
    """Return the maximum or minimum of an unmasked tensor, and its first position."""
    flat = tensors.flatten_dims(input, dims)
    values, position = flat.max(dims[0], True) if largest else flat.min(dims[0], True)
    return tensors.unsqueeze_dims(values, dims), tensors.unsqueeze_dims(position, dims)


def fix_argmax_on_padding(job: Job, groups: Groups, position: Tensor) -> Tensor:
    """Move a position that lies in leading padding to the group's first kept position.

    Such padding wins if every kept value equals the fill, as -inf does in a maximum.
    """
    if job.mask_shape is None:
        return position
    return torch.maximum(position, groups.first_or_last(last=False)[0])


def _arg_extreme(job: Job, groups: Groups, input: Tensor, *_: None) -> Tensor:
    if job.slots_shape is not None:
        return scatter.arg_extreme(job, input, groups.slots())
    filled = tensors.exportable(groups.fill(input, dtypes.identity(job.reduction, job.dtype)))
    position = first_best(filled, job.dims, job.reduction == "argmax")[1]
    return fix_argmax_on_padding(job, groups, position)


_FUNCTIONS: dict[Reduction, Callable[..., Any]] = {
    "sum": _sum,
    "mean": _mean,
    "prod": _product,
    "amax": _extreme,
    "amin": _extreme,
    "argmax": _arg_extreme,
    "argmin": _arg_extreme,
}
