"""The steps around a gather's or a scatter's kernel."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from torchops._core import bounds, steps, tensors
from torchops._core.kernels import describe
from torchops._gather import indices, kernels, portable
from torchops._gather.plan import Plan, make_plan


def read(
    input: Tensor, coordinates: Sequence[Tensor], dim: int, batch_dims: int, repeats: bool = True
) -> Tensor:
    """Read at coordinates that are in range. Only ``repeats`` need care in the gradient."""
    return _read((input, *coordinates), dim, batch_dims, repeats)


@steps.cached
def _read(
    given: Sequence[Tensor], dim: int, batch_dims: int, repeats: bool
) -> Callable[..., Tensor]:
    input, *coordinates = given
    call = describe(input, None, *coordinates)
    plan = make_plan("", call, coordinates[0].shape, dim, batch_dims, len(coordinates))
    run = partial(kernels.READ.run, plan) if repeats else portable.gather
    return lambda given: run(given[0], given[1:], plan)


def gather_steps(plan: Plan, index_device: torch.device) -> Callable[..., Tensor]:
    """A read that refuses a bad index anyway needs no check of ours."""
    checks = plan.route == "cpu" or (
        index_device == plan.device and bounds.gather_checks(plan.device)
    )
    plain = plan.policy == "raise" and plan.ignored is None and not plan.columns
    trusted = checks and plain and plan.route != "traced" and 0 not in plan.shape
    return partial(_trusting if trusted else _resolving, plan)


def _trusting(plan: Plan, given: Sequence[Tensor]) -> Tensor:
    input, index = given
    try:
        return kernels.READ.run(plan, input, (index,), plan)
    except (IndexError, RuntimeError):
        if index.is_cpu:
            indices.check(index, plan, "fill")
        raise


def _resolving(plan: Plan, given: Sequence[Tensor]) -> Tensor:
    (input, index), indexed = given, range(plan.dim, plan.dim + plan.depth)
    usable, inside = indices.resolve(index.unbind(-1) if plan.columns else [index], plan, "fill")
    if inside is not None and any([plan.shape[dim] == 0 for dim in indexed]):
        result = read(tensors.with_spare(input, indexed), usable, plan.dim, plan.batch_dims)
    else:
        result = kernels.READ.run(plan, input, usable, plan)
    return result if inside is None else tensors.where(lined_up(inside, plan), result, plan.fill)


def lined_up(keep: Tensor, plan: Plan) -> Tensor:
    """A mask of the reads, with the result's rank."""
    before, after = plan.lined_up[: plan.dim], plan.lined_up[plan.dim + 1 :]
    return keep.reshape([*before, *keep.shape[plan.batch_dims :], *after])


def scatter(plan: Plan, reduce: str | None, in_place: bool, given: Sequence[Tensor]) -> Tensor:
    input, index, updates = given
    (index,), live = indices.resolve((index,), plan, "drop")
    if not in_place:
        table = kernels.OVERWRITE if reduce is None and live is None else kernels.COMBINE
        return table.run(plan, input, portable.fold(index, live, updates, plan, reduce))
    if 0 in plan.shape or 0 in plan.result:  # nothing changes, but the updates join the graph
        nothing = tensors.indexable(updates).flatten()[:0].sum()
        tensors.indexable(input).narrow(plan.dim, 0, 0).copy_(nothing)
        return input
    index, updates = tensors.copy_if_aliased(index, input), tensors.copy_if_aliased(updates, input)
    writes = portable.fold(index, live, updates, plan, reduce)
    if reduce is None:
        kernels.OVERWRITE_IN_PLACE.run(plan, input, writes)
    else:
        portable.scatter_(input, writes)
    return input
