"""What ``out_of_range`` and ``ignore_index`` do to the indices of a gather or a scatter."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchops._core import arguments, bounds, checks
from torchops._gather.plan import GatherPlan


def check(index: Tensor, plan: GatherPlan, skip_policy: str, column: int | None = None) -> Tensor:
    """Fail on an index that is out of range, and return the index to go on with.

    ``skip_policy`` is the policy that the error suggests. ``column`` is the index's place among
    several coordinates, if the user gave them along a last dim.
    """
    op, input, dim, rank = plan.op, plan.shape, plan.dim + (column or 0), index.ndim
    advice = f'If it marks padding, pass out_of_range="{skip_policy}".'

    def make_error(at: list[int]) -> Exception:
        value, hint = int(index[tuple(at)]), advice
        may_lack_batch_dims = column is None and plan.batch_dims == dim < rank < len(input)
        if may_lack_batch_dims and index.shape == input[:rank] and 0 <= value < input[rank]:
            hint = f"If each index is a position in dim {rank}, pass batch_dims={rank}."
        if value == -100 and column is None and skip_policy == "fill":
            hint = "If it marks a label to skip, pass ignore_index=-100."
        if value == -1 and skip_policy == "drop":
            hint = 'If it marks padding, pass ignore_index=-1, or out_of_range="drop".'
        if -input[dim] <= value < 0:
            hint = f"{hint} {bounds.COUNT_FROM_END}"
        name = bounds.subscript("indices", at if column is None else [*at, column])
        return IndexError(
            f"{op}: {name} is {value}, but dim {dim} of input {tuple(input)} has size "
            f"{input[dim]}. {hint}"
        )

    summary = f"{op}: an index is out of range. {advice} {bounds.COUNT_FROM_END}"
    return bounds.require_range(index, input[dim] - 1, summary, make_error)


def resolve(
    coordinates: Sequence[Tensor], plan: GatherPlan, skip_policy: str
) -> tuple[list[Tensor], Tensor | None]:
    """Return coordinates that are in range and on the input's device, and a mask of those to use.

    The mask is None if all are to be used. ``skip_policy`` is the op's name for leaving out an
    index that is out of range: "fill" or "drop".
    """
    op, policy, usable, inside = plan.op, plan.policy, [], None
    if plan.ignored is not None:
        not_ignored = coordinates[0] != plan.ignored
        if plan.shape[plan.dim] == 0 and policy != skip_policy and 0 not in plan.batch:
            message = f"{op}: dim {plan.dim} of input has size 0, so only ignore_index is in range."
            bounds.require(~not_ignored, message, lambda at: IndexError(message))
            policy = skip_policy
        coordinates = [coordinates[0] * not_ignored]
        inside = arguments.to_device(op, "indices", not_ignored, plan.device)
    for column, index in enumerate(coordinates):
        dim = plan.dim + column
        if 0 in plan.batch or index.numel() == 0:  # Nothing is read, so any value is fine.
            usable.append(torch.zeros_like(arguments.to_device(op, "indices", index, plan.device)))
            continue
        if not index.is_cpu:
            checks.check_same_device(op, "indices", index, "input", plan.device)
        if policy == "raise":
            index = check(index, plan, skip_policy, column if plan.columns else None)
        index = arguments.to_device(op, "indices", index, plan.device)
        if policy != "raise":
            index, in_range = bounds.apply_policy(index, plan.shape[dim], policy)
            inside = bounds.intersect_masks(inside, in_range)
        usable.append(index)
    return usable, inside
