"""The steps around a gather's or a scatter's kernel.

They apply ``out_of_range`` to the indices, and fill or drop what lies outside.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from torchops._core import aliasing, arguments, bounds, masks, plan_cache, tensors
from torchops._core.kernels import describe
from torchops._gather import indices, kernels, portable
from torchops._gather.plan import GatherPlan, make_plan


def read(
    input: Tensor, coordinates: Sequence[Tensor], dim: int, batch_dims: int, repeats: bool = True
) -> Tensor:
    """Read ``input`` at coordinates that are known to be in range.

    Pass ``repeats=False`` if no place is read twice. The gradient then needs no wider dtype.
    """
    return _read((input, *coordinates), dim, batch_dims, repeats)


@plan_cache.cached
def _read(
    operands: Sequence[Tensor], dim: int, batch_dims: int, repeats: bool
) -> Callable[..., Tensor]:
    """Plan the function ``read`` once for each set of shapes and options."""
    input, *coordinates = operands
    call = describe(input, None, *coordinates)
    plan = make_plan("", call, coordinates[0].shape, dim, batch_dims, len(coordinates))
    run = partial(kernels.READ.run, plan) if repeats else portable.gather
    return lambda operands: run(operands[0], operands[1:], plan)


def read_where(op: str, input: Tensor, mask: Tensor, dim: int) -> Tensor:
    """Read the entries that ``mask`` keeps. Its shape is that of the input from ``dim`` on."""
    keep = masks.to_bool(op, mask, mask.device)
    if tensors.may_flatten(input, range(dim, dim + keep.ndim)):
        input, keep = input.flatten(dim, dim + keep.ndim - 1), keep.flatten()
    # A mask from the host is searched there, which needs no synchronisation.
    coordinates = arguments.to_device(op, "mask", keep.nonzero(), input.device)
    return read(input, coordinates.unbind(1), dim, 0)


def may_skip_check(plan: GatherPlan, index_device: torch.device) -> bool:
    """Return whether a gather needs no check of its indices, since its kernel refuses bad ones."""
    kernel_checks = plan.route == "cpu" or (
        index_device == plan.device and bounds.gather_checks(plan.device)
    )
    only_raises = plan.policy == "raise" and plan.ignored is None and not plan.columns
    return kernel_checks and only_raises and plan.route != "traced" and 0 not in plan.shape


def gather(plan: GatherPlan, operands: Sequence[Tensor]) -> Tensor:
    """Run a planned gather on ``(input, index)``.

    An unchecked gather looks for the bad index only if its kernel fails.
    """
    if not plan.unchecked:
        return _gather_with_policy(plan, operands)
    input, index = operands
    try:
        return kernels.READ.run(plan, input, (index,), plan)
    except (IndexError, RuntimeError):
        if index.is_cpu:
            indices.check(index, plan, "fill")
        raise


def _gather_with_policy(plan: GatherPlan, operands: Sequence[Tensor]) -> Tensor:
    """Apply ``out_of_range`` and ``ignore_index``, read, and fill what lay outside."""
    (input, index), indexed = operands, range(plan.dim, plan.dim + plan.depth)
    usable, inside = indices.resolve(index.unbind(-1) if plan.columns else [index], plan, "fill")
    if inside is not None and any([plan.shape[dim] == 0 for dim in indexed]):
        result = read(tensors.pad_one(input, indexed), usable, plan.dim, plan.batch_dims)
    else:
        result = kernels.READ.run(plan, input, usable, plan)
    return result if inside is None else tensors.where(lined_up(inside, plan), result, plan.fill)


def lined_up(keep: Tensor, plan: GatherPlan) -> Tensor:
    """Reshape a mask of the index's shape so that it broadcasts against the gather's result."""
    before, after = plan.lined_up[: plan.dim], plan.lined_up[plan.dim + 1 :]
    return keep.reshape([*before, *keep.shape[plan.batch_dims :], *after])


def scatter(
    plan: GatherPlan, reduce: str | None, in_place: bool, operands: Sequence[Tensor]
) -> Tensor:
    """Run a planned scatter on ``(input, index, updates)``."""
    input, index, updates = operands
    (index,), keep = indices.resolve((index,), plan, "drop")
    if not in_place:
        table = kernels.OVERWRITE if reduce is None and keep is None else kernels.COMBINE
        return table.run(plan, input, portable.fold(index, keep, updates, plan, reduce))
    if 0 in plan.shape or 0 in plan.result:  # Nothing changes, but the updates join the graph.
        empty_sum = tensors.indexable(updates).flatten()[:0].sum()
        tensors.indexable(input).narrow(plan.dim, 0, 0).copy_(empty_sum)
        return input
    index = aliasing.copy_if_aliased(index, input)
    updates = aliasing.copy_if_aliased(updates, input)
    writes = portable.fold(index, keep, updates, plan, reduce)
    if reduce is None:
        kernels.OVERWRITE_IN_PLACE.run(plan, input, writes)
    else:
        portable.scatter_(input, writes)
    return input
