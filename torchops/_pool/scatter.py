"""Reductions over segments by scattering. A position in no segment goes to one spare slot."""

import torch
from torch import Tensor

from torchops._core import dtypes, runtime, shapes, tensors
from torchops._pool import blocks
from torchops._pool.groups import Groups, Terms


def spread(values: Tensor, slots: Tensor, dim: int) -> Tensor:
    """Each segment's value at each of its positions, and 0 at those in no segment."""
    return read(tensors.with_spare(values, (dim,)), slots, dim)


def read(padded: Tensor, slots: Tensor, dim: int) -> Tensor:
    """``gather`` with broadcasting on both sides."""
    if runtime.route(padded) == "cpu" and slots.numel() == slots.shape[dim]:
        return tensors.restored(
            tensors.indexable(padded).index_select(dim, slots.flatten()), padded.dtype
        )  # which copies whole rows
    shape = [b if a == 1 else a for a, b in zip(padded.shape, slots.shape, strict=True)]
    source = padded.expand(*shapes.resized(shape, (dim,), (padded.shape[dim],)))
    return tensors.take(source, (slots,), dim)


def reduce(terms: Tensor, slots: Tensor, dim: int, count: int, how: str, start: float) -> Tensor:
    """The "sum", "amax" or "amin" of each segment's ``terms`` and ``start``."""
    base = terms.new_full(shapes.resized(terms.shape, (dim,), (count + 1,)), start)
    index = slots.expand(terms.shape)
    with runtime.without_autocast(terms):
        if how == "sum":
            return base.scatter_add(dim, index, terms).narrow(dim, 0, count)
        return base.scatter_reduce(dim, index, terms, how).narrow(dim, 0, count)


def _exact(dtype: torch.dtype) -> torch.dtype:
    """A scatter adds in sequence, which puts 2,000,000 float32 terms 1.5% off."""
    return torch.promote_types(dtype, torch.float64) if dtypes.is_fractional(dtype) else dtype


def _slots(groups: Groups) -> Tensor:
    slots = groups.slots()
    assert slots is not None
    return slots


def total(groups: Groups, mean: bool) -> Tensor:
    plan, terms, weights, slots = groups.plan, groups.input, groups.weights, _slots(groups)
    if weights is not None:
        terms = groups.keep(terms) * tensors.to(groups.keep(weights), plan.wide)
    dtype = _exact(plan.wide) if terms.is_cpu and not runtime.is_traced() else plan.wide
    (dim,) = plan.dims
    result = tensors.to(
        reduce(tensors.to(terms, dtype), slots, dim, plan.reduced[dim], "sum", 0), plan.wide
    )
    return result / groups.divisor() if mean else result


def extreme(groups: Groups, largest: bool) -> Tensor:
    plan, input, (dim,) = groups.plan, groups.input.detach(), groups.plan.dims
    terms = input.int() if plan.dtype == torch.bool else tensors.exportable(input)  # for CUDA too
    start = dtypes.reduction_identity(terms.dtype, largest)
    best = reduce(
        terms, _slots(groups), dim, plan.reduced[dim], "amax" if largest else "amin", start
    )
    return tensors.to(best, plan.dtype)


def _steps(slots: Tensor, dim: int) -> Tensor:
    """Positions in 32 bits where they surely fit, which halves the bytes, and MPS can scatter."""
    steps = tensors.steps(slots.ndim, dim, slots.shape[dim], slots.device)
    return steps.int() if not runtime.is_traced() and slots.shape[dim] < 2**31 else steps


def end(slots: Tensor, dim: int, count: int, last: bool) -> Tensor:
    """Each segment's first or last position."""
    how, start = ("amax", 0) if last else ("amin", slots.shape[dim] - 1)
    return reduce(_steps(slots, dim).expand(slots.shape), slots, dim, count, how, start).long()


def arg_extreme(groups: Groups, largest: bool) -> Tensor:
    input, slots, (dim,) = groups.input.detach(), _slots(groups), groups.plan.dims
    wins = input == spread(extreme(groups, largest), slots, dim)
    if input.is_floating_point():
        wins = wins | input.isnan()
    last = slots.shape[dim] - 1
    offered = tensors.where(wins, _steps(slots, dim), last)
    return reduce(offered, slots, dim, groups.plan.reduced[dim], "amin", last).long()


def centered_sums_in_blocks(groups: Groups, center: Tensor | None, terms: Terms) -> list[Tensor]:
    """On the CPU, with no temporary of the input's size."""
    plan, (dim,) = groups.plan, groups.plan.dims
    size, count = plan.shape[dim], plan.reduced[dim]
    # No block is smaller than the totals, which PyTorch walks through at each scatter.
    step = max(blocks.BLOCK_NUMEL // 4 * size // plan.numel, min(count, size // 8), 1)
    padded = None if center is None else tensors.with_spare(center.to(plan.wide), (dim,))
    shape, exact = shapes.resized(plan.shape, (dim,), (count + 1,)), _exact(plan.wide)
    totals: list[Tensor] = []
    for input, index, weights in blocks.split(
        (groups.input, _slots(groups), groups.weights), dim, step
    ):
        deviations = input if padded is None else input - read(padded, index, dim)
        for number, each in enumerate(terms(deviations, padded is not None)):
            if number == len(totals):
                totals.append(input.new_zeros(shape, dtype=exact))
            each = each.to(exact) if weights is None else each.to(exact) * weights
            totals[number].scatter_add_(dim, index.expand(each.shape), each)
    return [each.narrow(dim, 0, count).to(plan.wide) for each in totals]


def total_in_blocks(groups: Groups, mean: bool) -> Tensor:
    (result,) = centered_sums_in_blocks(groups, None, lambda each, _: [each])
    return result.div_(groups.divisor()) if mean else result
