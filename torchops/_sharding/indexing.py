"""Running gathers, scatters, windows and copies on DTensors.

The op has checked its arguments on the whole shapes. Each function here labels the dims, and runs
the op's kernels on this rank's part. A dim's label is its number in the input.

A dim that is written along, or that a window lies in, is made whole first. A gather can leave its
indexed dims split: each read is made by the rank that holds the entry, and the results are added.
"""

# In torch 2.9, Dynamo cannot evaluate some annotations of nested functions, such as unions.
from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torchops._core import arguments, bounds, masks, tensors
from torchops._core.dtensors import Labels
from torchops._core.kernels import describe
from torchops._core.plain_rows import refuse_plain_positions
from torchops._gather import call as gathers
from torchops._gather import plan as gather_plans
from torchops._gather.indices import resolve as resolve_indices
from torchops._gather.plan import GatherPlan
from torchops._mesh.shards import run_on_shards
from torchops._mesh.split import Split
from torchops._slices import call as windows
from torchops._slices import copies
from torchops._slices import plan as window_plans
from torchops._slices.plan import WindowPlan


def gather(plan: GatherPlan, operands: Sequence[Tensor], user_indices: object) -> Tensor:
    """Run a planned gather on ``(input, index)``. ``user_indices`` is the unconverted index."""
    _refuse_plain_indices(plan, operands[0], user_indices)
    labels, indexed = range(len(plan.shape)), _indexed_dims(plan)
    reads = [f"reads {number}" for number in range(len(plan.index) - plan.batch_dims)]

    def run_on_this_rank(split: Split, input: Tensor, indices: Tensor) -> Tensor:
        call = describe(input, None, indices)
        if not split.is_split(*indexed):
            part = gather_plans.plan_part(plan, call, indices.shape)
            part.unchecked = gathers.may_skip_check(part, indices.device)
            return gathers.gather(part, (input, indices))
        # The indices count through the whole dims, so out_of_range applies to the whole sizes.
        shape = [plan.shape[d] if d in indexed else size for d, size in enumerate(input.shape)]
        part = gather_plans.plan_part(plan, call._replace(shape=shape, strides=()), indices.shape)
        coordinates = indices.unbind(-1) if plan.columns else [indices]
        usable, inside = resolve_indices(coordinates, part, "fill")
        result = _read_from_owners(input, usable, part, split)
        if inside is None:
            return result
        return tensors.where(gathers.lined_up(inside, part), result, plan.fill)

    labelled: dict[str, tuple[Any, Labels]] = {
        "input": (operands[0], labels),
        "indices": (operands[1], [*labels[: plan.batch_dims], *reads]),
    }
    return run_on_shards(plan.op, run_on_this_rank, labelled, [_result_labels(plan, labels, reads)])


def read_where(op: str, input: Tensor, mask: Tensor, dim: int) -> Tensor:
    """Read the entries that ``mask`` keeps, from ``dim`` on. Every rank searches the whole mask."""
    labels, indexed = range(input.ndim), range(dim, dim + mask.ndim)

    def run_on_this_rank(split: Split, input: Tensor, mask: Tensor) -> Tensor:
        if not split.is_split(*indexed):
            return gathers.read_where(op, input, mask, dim)
        kept = masks.to_bool(op, mask, mask.device).nonzero()
        kept = arguments.to_device(op, "mask", kept, input.device)
        part = gather_plans.make_plan(op, describe(input, None), kept.shape[:1], dim, 0, mask.ndim)
        return _read_from_owners(input, kept.unbind(1), part, split)

    result = [*labels[:dim], None, *labels[indexed.stop :]]
    return run_on_shards(
        op, run_on_this_rank, {"input": (input, labels), "mask": (mask, ())}, [result]
    )


def scatter(
    plan: GatherPlan,
    reduce: str | None,
    in_place: bool,
    operands: Sequence[Tensor],
    user_indices: object,
) -> Tensor:
    """Run a planned scatter on ``(input, index, updates)``."""
    _refuse_plain_indices(plan, operands[0], user_indices)
    # A row that several rows of the index write to must see all their writes.
    labels = [None if d == plan.dim or d in plan.shared else d for d in range(len(plan.shape))]
    writes = [None] * (len(plan.index) - plan.batch_dims)

    def run_on_this_rank(_: Split, input: Tensor, updates: Tensor, indices: Tensor) -> Tensor:
        part = gather_plans.plan_part(plan, describe(input, updates, indices), indices.shape)
        return gathers.scatter(part, reduce, in_place, (input, indices, updates))

    labelled = {
        "input": (operands[0], labels),
        "updates": (operands[2], _result_labels(plan, labels, writes)),
        "indices": (operands[1], labels[: plan.batch_dims]),
    }
    return _run_write(plan.op, run_on_this_rank, labelled, in_place)


def _refuse_plain_indices(plan: GatherPlan, input: Tensor, user_indices: object) -> None:
    refuse_plain_positions(plan.op, "indices", user_indices, plan.index[: plan.batch_dims], input)


def _indexed_dims(plan: GatherPlan) -> range:
    return range(plan.dim, plan.dim + plan.depth)


def _result_labels(plan: GatherPlan, input_labels: Labels, read_labels: Labels) -> Labels:
    """Return the labels of a gather's result, where the index's dims replace the indexed dims."""
    return [*input_labels[: plan.dim], *read_labels, *input_labels[plan.dim + plan.depth :]]


def _read_from_owners(
    input: Tensor, coordinates: Sequence[Tensor], plan: GatherPlan, split: Split
) -> Tensor:
    """Read at coordinates into the whole dims, of which ``input`` is this rank's part."""
    indexed, local_coordinates = _indexed_dims(plan), []
    is_owner = torch.ones_like(coordinates[0], dtype=torch.bool)
    for dim, coordinate in zip(indexed, coordinates, strict=True):
        start, size = split.start_and_size(dim)
        local_coordinate, inside = bounds.apply_policy(coordinate - start, size, "fill")
        local_coordinates.append(local_coordinate)
        is_owner = is_owner if inside is None else is_owner & inside
    # A rank with an empty shard must join the collective, so it reads one entry of padding.
    source = tensors.pad_one(input, [dim for dim in indexed if input.shape[dim] == 0])
    part = gathers.read(source, local_coordinates, plan.dim, plan.batch_dims)
    return split.ranks_along(*indexed).select_from_owner(gathers.lined_up(is_owner, plan), part)


def read_windows(plan: WindowPlan, operands: Sequence[Any], user_starts: object) -> Tensor:
    """Run a planned read on ``(input, starts, lengths, None)``."""
    labelled = _labelled_windows(plan, operands, user_starts)

    def run_on_this_rank(
        _: Split, input: Tensor, updates: None, starts: Tensor, lengths: Tensor | None
    ) -> Tensor:
        part = input, starts, lengths, updates
        return windows.read(window_plans.plan_part(plan, part), part)

    labels = labelled["input"][1]
    result = labels if plan.count is None else [0, None, *labels[1:]]
    return run_on_shards(plan.op, run_on_this_rank, labelled, [result])


def write_windows(
    plan: WindowPlan, in_place: bool, operands: Sequence[Any], user_starts: object
) -> Tensor:
    """Run a planned write on ``(input, starts, lengths, updates)``."""
    labelled = _labelled_windows(plan, operands, user_starts)

    def run_on_this_rank(
        _: Split, input: Tensor, updates: Tensor, starts: Tensor, lengths: Tensor | None
    ) -> Tensor:
        part = input, starts, lengths, updates
        return windows.write(window_plans.plan_part(plan, part), in_place, part)

    return _run_write(plan.op, run_on_this_rank, labelled, in_place)


def _labelled_windows(
    plan: WindowPlan, operands: Sequence[Any], user_starts: object
) -> dict[str, tuple[Any, Labels]]:
    """Refuse plain starts that bring rows of their own, and label the operands' dims."""
    input, starts, lengths, updates = operands
    refuse_plain_positions(plan.op, "starts", user_starts, starts.shape[:1], input)
    labels = [None if dim in plan.dims else dim for dim in range(len(plan.shape))]
    return {
        "input": (input, labels),
        "updates": (updates, labels),
        "starts": (starts, [0]),
        "lengths": (lengths, [0]),
    }


def read_element(op: str, batch: Tensor, index: Any, out: Tensor | None) -> Tensor:
    """Copy ``batch[index]`` into ``out`` or a new DTensor. The index has been checked."""
    labels = range(1, batch.ndim)
    labelled: dict[str, tuple[Any, Labels]] = {
        "batch": (batch, [None, *labels]),
        "out": (out, labels),
    }

    def run_on_this_rank(_: Split, batch: Tensor, out: Tensor | None) -> Tensor:
        return copies.read_element(batch, index, out)

    if out is None:
        return run_on_shards(op, run_on_this_rank, labelled, [labels])
    run_on_shards(op, run_on_this_rank, labelled, None, written=["out"])
    return out


def write_element(op: str, batch: Tensor, element: Tensor, index: Any, in_place: bool) -> Tensor:
    """Write ``element`` into ``batch[index]``. A dim in which it is smaller is made whole."""
    labels = [
        dim if size == batch.shape[dim] else None for dim, size in enumerate(element.shape, 1)
    ]

    def run_on_this_rank(_: Split, batch: Tensor, element: Tensor) -> Tensor:
        return copies.write_element(batch, element, index, in_place)

    labelled = {"batch": (batch, [None, *labels]), "element": (element, labels)}
    return _run_write(op, run_on_this_rank, labelled, in_place)


def write_rows(op: str, dst: Tensor, src: Tensor, run: copies.RowRange, in_place: bool) -> Tensor:
    """Copy a checked ``run`` of the rows of ``src`` into ``dst``."""
    labels = [None, *range(1, dst.ndim)]

    def run_on_this_rank(_: Split, dst: Tensor, src: Tensor) -> Tensor:
        return copies.write_rows(dst, src, run, in_place)

    return _run_write(op, run_on_this_rank, {"dst": (dst, labels), "src": (src, labels)}, in_place)


def _run_write(
    op: str,
    function: Callable[..., Tensor],
    labelled: Mapping[str, tuple[Any, Labels]],
    in_place: bool,
) -> Tensor:
    """Run an op that writes into its first argument, or into a copy of it."""
    name = next(iter(labelled))
    destination, labels = labelled[name]
    if not in_place:
        return run_on_shards(op, function, labelled, [labels])
    run_on_shards(op, function, labelled, None, written=[name], keeps_placement=True)
    return destination
