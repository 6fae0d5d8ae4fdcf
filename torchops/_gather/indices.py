"""Indices under ``out_of_range``, for gathers and scatters alike."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchops._core import arguments, bounds
from torchops._gather.plan import Plan


def check(index: Tensor, plan: Plan, fix: str, column: int | None = None) -> Tensor:
    """Fail on an index that is out of range. Index with the result."""
    op, input, dim, rank = plan.op, plan.shape, plan.dim + (column or 0), index.ndim
    advice = f'If it marks padding, pass out_of_range="{fix}".'

    def complaint(at: list[int]) -> Exception:
        value, hint = int(index[tuple(at)]), advice
        one_each = column is None and plan.batch_dims == dim < rank < len(input)
        if one_each and index.shape == input[:rank] and 0 <= value < input[rank]:
            hint = f"If each index is a position in dim {rank}, pass batch_dims={rank}."
        if value == -100 and column is None and fix == "fill":
            hint = "If it marks a label to skip, pass ignore_index=-100."
        if value == -1 and fix == "drop":
            hint = 'If it marks padding, pass ignore_index=-1, or out_of_range="drop".'
        if -input[dim] <= value < 0:
            hint = f"{hint} {bounds.COUNT_FROM_END}"
        name = bounds.subscript("indices", at if column is None else [*at, column])
        return IndexError(
            f"{op}: {name} is {value}, but dim {dim} of input {tuple(input)} has size "
            f"{input[dim]}. {hint}"
        )

    summary = f"{op}: an index is out of range. {advice} {bounds.COUNT_FROM_END}"
    return bounds.require_range(index, input[dim] - 1, summary, complaint)


def resolve(
    coordinates: Sequence[Tensor], plan: Plan, fix: str
) -> tuple[list[Tensor], Tensor | None]:
    """Usable coordinates on the input's device, and a mask of those to use, if not all.

    ``fix`` is the policy that leaves the others out: "fill" or "drop".
    """
    op, policy, usable, inside = plan.op, plan.policy, [], None
    if plan.ignored is not None:
        wanted = coordinates[0] != plan.ignored
        if plan.shape[plan.dim] == 0 and policy != fix and 0 not in plan.batch:
            message = f"{op}: dim {plan.dim} of input has size 0, so only ignore_index is in range."
            bounds.require(~wanted, message, lambda at: IndexError(message))
            policy = fix
        coordinates = [coordinates[0] * wanted]
        inside = arguments.on_device(op, "indices", wanted, plan.device)
    for column, index in enumerate(coordinates):
        dim = plan.dim + column
        if 0 in plan.batch or index.numel() == 0:  # nothing is read, so any value is fine
            usable.append(torch.zeros_like(arguments.on_device(op, "indices", index, plan.device)))
            continue
        if plan.shape[dim] == 0 and policy != fix:
            raise IndexError(
                f"{op}: dim {dim} of input {tuple(plan.shape)} has size 0, so every index is out "
                f'of range. If the indices mark padding, pass out_of_range="{fix}".'
            )
        if not index.is_cpu:
            arguments.check_same_device(op, "indices", index, "input", plan.device)
        if policy == "raise":
            index = check(index, plan, fix, column if plan.columns else None)
        index = arguments.on_device(op, "indices", index, plan.device)
        if policy != "raise":
            index, ok = bounds.resolve(index, plan.shape[dim], policy)
            inside = bounds.both(inside, ok)
        usable.append(index)
    return usable, inside
