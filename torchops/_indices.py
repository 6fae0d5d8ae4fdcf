"""What gathers and scatters share: their dims, and their indices under ``out_of_range``."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchops import _arguments, _bounds, _shapes
from torchops._shapes import GatherPlan, Shape


def count_batch_dims(op: str, value: Any, indices: Shape, most: int) -> int:
    """``batch_dims`` counted from the front."""
    given = operator.index(_arguments.integer(op, "batch_dims", value))
    count = given + len(indices) if given < 0 else given
    if not 0 <= count <= most:
        raise ValueError(
            f"{op}: batch_dims is {given}, but indices {tuple(indices)} can have at most {most} "
            "batch dims. Add a batch dim to indices, or pass a smaller batch_dims."
        )
    return count


def plan(op: str, input: Shape, indices: Shape, dim: Any, batch_dims: Any) -> GatherPlan:
    """The plan for indexing one dim."""
    count = count_batch_dims(op, batch_dims, indices, len(indices))
    if dim is not None:
        return _shapes.plan_gather(op, input, indices, _arguments.dim(op, dim, input), count)
    if count >= len(input):
        raise ValueError(
            f"{op}: batch_dims is {count}, which leaves no dim of input {tuple(input)} to index. "
            "Pass a smaller batch_dims."
        )
    return _shapes.plan_gather(op, input, indices, count, count)


def check(op: str, input: Shape, index: Tensor, dim: int, column: int | None, fix: str) -> Tensor:
    """Fail on an index that is out of range. Index with the result."""
    return _bounds.require_range(
        index,
        input[dim] - 1,
        f'{op}: an index is out of range. If it marks padding, pass out_of_range="{fix}".',
        lambda at: IndexError(
            f"{op}: {_bounds.subscript('indices', at if column is None else [*at, column])} is "
            f"{int(index[tuple(at)])}, but dim {dim} of input {tuple(input)} has size "
            f'{input[dim]}. If it marks padding, pass out_of_range="{fix}".'
        ),
    )


def resolve(
    op: str,
    input: Shape,
    coordinates: Sequence[Tensor],
    plan: GatherPlan,
    policy: str,
    fix: str,
    columns: bool = False,
) -> tuple[list[Tensor], Tensor | None]:
    """Coordinates that are in range, and a mask of those to use if ``policy`` is ``fix``.

    ``fix`` is "fill" or "drop". ``columns`` says that the user gave them along a last dim.
    """
    if 0 in plan.batch or coordinates[0].numel() == 0:  # nothing is read, so any value is fine
        return [torch.zeros_like(index) for index in coordinates], None
    usable, inside = [], None
    for column, index in enumerate(coordinates):
        dim = plan.dim + column
        if input[dim] == 0 and policy != fix:
            raise IndexError(
                f"{op}: dim {dim} of input {tuple(input)} has size 0, so every index is out of "
                f'range. If the indices mark padding, pass out_of_range="{fix}".'
            )
        if policy == "raise":
            usable.append(check(op, input, index, dim, column if columns else None, fix))
        else:
            index, ok = _bounds.resolve(index, input[dim], policy)
            usable.append(index)
            inside = _bounds.both(inside, ok)
    return usable, inside
