"""The steps around a gather's or a scatter's kernel."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torchops._core import arguments, bounds, runtime, tensors
from torchops._gather import indices, kernels, portable
from torchops._gather.plan import Plan, make_plan


def read(
    input: Tensor, coordinates: Sequence[Tensor], dim: int, batch_dims: int, repeats: bool = True
) -> Tensor:
    """Read at coordinates that are in range. Only ``repeats`` need care in the gradient."""
    plan = make_plan("", input, coordinates[0], dim, batch_dims, len(coordinates))
    if not repeats:
        return portable.gather(input, coordinates, plan)
    return kernels.READ.run(plan, input, coordinates, plan)


def gather(
    op: str, input: Tensor, index: Tensor, plan: Plan, policy: str, fill: Any, ignored: int | None
) -> Tensor:
    """Read one dim at indices as the user gave them."""
    if ignored is not None:
        index, wanted, policy = _ignoring(op, index, plan, policy, "fill", ignored)
        return _filled(gather(op, input, index, plan, policy, fill, None), wanted, plan, fill)
    if policy != "raise" or not _kernel_checks(index, plan):
        return gather_nd(op, input, (index,), plan, policy, fill)
    try:
        return kernels.READ.run(plan, input, (index,), plan)
    except (IndexError, RuntimeError):
        if runtime.is_readable(index):
            indices.check(op, index, plan, "fill")
        raise


def _kernel_checks(index: Tensor, plan: Plan) -> bool:
    """Whether the read would refuse a bad index anyway, so that a check of ours is wasted."""
    if plan.route == "traced" or 0 in plan.shape:
        return False
    return plan.route == "cpu" or (
        index.device == plan.device and bounds.gather_checks(plan.device)
    )


def _ignoring(
    op: str, index: Tensor, plan: Plan, policy: str, fix: str, ignored: int
) -> tuple[Tensor, Tensor, str]:
    """The index with 0 for ``ignored``, which entries to use, and the policy for those."""
    wanted = index != ignored
    if plan.shape[plan.dim] == 0 and policy != fix and 0 not in plan.batch:
        message = f"{op}: dim {plan.dim} of input has size 0, so only ignore_index is in range."
        bounds.require(~wanted, message, lambda at: IndexError(message))
        policy = fix
    return index * wanted, arguments.on_device(op, "indices", wanted, plan.device), policy


def gather_nd(
    op: str,
    input: Tensor,
    coordinates: Sequence[Tensor],
    plan: Plan,
    policy: str,
    fill: Any,
    columns: bool = False,
) -> Tensor:
    usable, inside = indices.resolve(op, coordinates, plan, policy, "fill", columns)
    indexed = range(plan.dim, plan.dim + plan.depth)
    if inside is not None and any([plan.shape[dim] == 0 for dim in indexed]):
        result = read(tensors.with_spare(input, indexed), usable, plan.dim, plan.batch_dims)
    else:
        result = kernels.READ.run(plan, input, usable, plan)
    return result if inside is None else _filled(result, inside, plan, fill)


def _filled(result: Tensor, keep: Tensor, plan: Plan, fill: Any) -> Tensor:
    before, after = plan.lined_up[: plan.dim], plan.lined_up[plan.dim + 1 :]
    keep = keep.reshape([*before, *plan.index[plan.batch_dims :], *after])
    return tensors.where(keep, result, fill)


def scatter(
    op: str,
    input: Tensor,
    index: Tensor,
    updates: Tensor,
    plan: Plan,
    reduce: str | None,
    policy: str,
    ignored: int | None,
    in_place: bool,
) -> Tensor:
    wanted = None
    if ignored is not None:
        index, wanted, policy = _ignoring(op, index, plan, policy, "drop", ignored)
    (index,), live = indices.resolve(op, (index,), plan, policy, "drop")
    live = bounds.both(live, wanted)
    if not in_place:
        table = kernels.OVERWRITE if reduce is None and live is None else kernels.COMBINE
        return table.run(plan, input, portable.fold(index, live, updates, plan, reduce))
    if 0 in plan.shape or 0 in plan.result:  # nothing changes, but the updates join the graph
        tensors.indexable(input).narrow(plan.dim, 0, 0).copy_(
            tensors.indexable(updates).flatten()[:0].sum()
        )
        return input
    index, updates = tensors.copy_if_aliased(index, input), tensors.copy_if_aliased(updates, input)
    writes = portable.fold(index, live, updates, plan, reduce)
    if reduce is None:
        kernels.OVERWRITE_IN_PLACE.run(plan, input, writes)
    else:
        portable.scatter_(input, writes)
    return input
