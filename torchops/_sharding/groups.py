"""Running the arithmetic of an op over groups on several ranks.

The op has already been planned on the whole shapes. Each rank plans again for its own part, and
runs the same arithmetic as one process would. If the grouped dims are split between ranks, that
arithmetic gets ``ShardedGroups``, whose reductions combine the ranks' results.

A dim's label is its number in the input or, with indices, in the gathered tensor.
"""

# In torch 2.9, Dynamo cannot evaluate some annotations of nested functions, such as unions.
from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchops._core import arguments, bounds, masks, runtime, shapes, tensors
from torchops._core.dtensors import Labels, has_dtensor
from torchops._core.dtype_rules import Dtypes
from torchops._core.shapes import Shape
from torchops._groups import indexed, segments, selection
from torchops._groups.alignment import mask_dims
from torchops._groups.local import Grouped
from torchops._groups.selection import Operands
from torchops._mesh.ranks import Ranks
from torchops._mesh.shards import run_on_shards
from torchops._mesh.split import Split
from torchops._reduce.groups import GroupsPlan
from torchops._sharding.sharded_groups import GroupShard, ShardedGroups

# The label of a table's rows, which are no dim of the gathered tensor.
_TABLE_ROWS = "table rows"
# Ranks of a process group count their positions from multiples of this.
_FAR_APART = 2**40


def run_on_dtensors(
    plan: GroupsPlan,
    operands: Operands,
    arithmetic: Callable[..., Any],
    result_dims: Sequence[int | None],
    *,
    combines_ranks: bool,
    splits_table: bool = False,
    per_group: Mapping[str, Any] | None = None,
    replicated: Mapping[str, Any] | None = None,
    written: Sequence[str] = (),
) -> Any:
    """Return ``arithmetic(Grouped, **per_group, **replicated)`` of each rank's part, as DTensors.

    Args:
        plan: The plan for the whole shapes.
        operands: The op's tensors, of which the input is a DTensor.
        arithmetic: Works on this rank's groups.
        result_dims: For each dim of the results, the input's dim that it stands for, or None.
        combines_ranks: Whether the arithmetic can work on a part of the grouped dims. If not, as
            for a sort, they are made whole first.
        splits_table: Whether it can also work on a part of a table's rows, as a sum can.
        per_group: More arguments, with a value for each group. The grouped dims may be left out.
        replicated: More arguments, which every rank needs whole.
        written: The names in ``per_group`` that the arithmetic edits in place.
    """
    has_spans = operands.segments is not None and operands.segments._members is not None
    combines_ranks = combines_ranks and operands.indices is None and not has_spans
    labels = [None if d in plan.dims and not combines_ranks else d for d in range(len(plan.shape))]
    labelled = _labelled_operands(plan, operands, labels, splits_table)
    for name, value in (per_group or {}).items():
        labelled[name] = value, _per_group_labels(plan, value)
    for name, value in (replicated or {}).items():
        labelled[name] = value, ()

    def run_on_this_rank(split: Split, **local: Any) -> Any:
        part, shard = Operands._make([local.pop(name) for name in Operands._fields]), None
        if split.is_split(_TABLE_ROWS):
            part, shard = _part_of_table(plan, part, split)
        elif split.is_split(*plan.dims):
            part, shard = _part_of_grouped_dims(plan, part, split)
        keeps_grouped_dims = plan.dims[0] in result_dims
        return _run_on_part(plan, part, shard, partial(arithmetic, **local), keeps_grouped_dims)

    result_labels = [None if dim is None else labels[dim] for dim in result_dims]
    return run_on_shards(plan.op, run_on_this_rank, labelled, [result_labels], written=written)


def _labelled_operands(
    plan: GroupsPlan, operands: Operands, labels: Labels, splits_table: bool
) -> dict[str, tuple[Any, Labels]]:
    """Pair each operand with the labels that say which of the input's dims its own dims match."""
    input, mask, lengths, ids, weights, index = operands
    input_labels = labels
    if index is not None:
        rows = _TABLE_ROWS if splits_table and plan.table_batch_dims == 0 else None
        input_labels = [*labels[: plan.table_batch_dims], rows, *labels[index.ndim :]]

    def like_a_mask(tensor: Tensor | None) -> Labels:
        dims = () if tensor is None else mask_dims(tensor.ndim, len(labels), plan.dims)
        return [labels[dim] for dim in dims]

    batch = plan.lengths_batch_dim
    segment_batch = () if ids is None else labels[: ids._slots.ndim - 1]
    return {
        "input": (input, input_labels),
        "indices": (index, labels),
        "mask": (mask, like_a_mask(mask)),
        "weights": (weights, like_a_mask(weights)),
        "lengths": (lengths, [None if batch is None else labels[batch]]),
        "segments": (ids, [*segment_batch, labels[plan.dims[0]]]),
    }


def _per_group_labels(plan: GroupsPlan, value: Any) -> Labels:
    labels = [None if dim in plan.dims else dim for dim in range(len(plan.shape))]
    if isinstance(value, Tensor) and value.ndim < len(labels):
        return [label for label in labels if label is not None]
    return labels


def _plan_part(plan: GroupsPlan, part: Operands, spans_ranks: bool) -> GroupsPlan:
    """Plan this rank's part, with the options that the whole call was planned with."""
    types = Dtypes(plan.result_dtype, plan.acc_dtype)
    local = selection.plan_groups(plan.op, part, plan.dims, types, batch_dims=plan.table_batch_dims)
    local.spans_ranks, local.skips_gather = spans_ranks, plan.skips_gather
    local.keepdim, local.empty = plan.keepdim, plan.empty
    return local


def _run_on_part(
    plan: GroupsPlan,
    part: Operands,
    shard: GroupShard | None,
    arithmetic: Callable[[Grouped], Any],
    keeps_grouped_dims: bool,
) -> Any:
    """Run the arithmetic. With a ``shard``, other ranks hold positions of the same groups."""
    empty_dims = []
    if shard is not None and part.indices is None:
        empty_dims = [dim for dim in plan.dims if part.input.shape[dim] == 0]
    if empty_dims:  # This rank must join the collectives, so it gets one position of padding.
        part = _with_one_padding_position(plan, part, empty_dims)
    grouped = selection.make_groups(_plan_part(plan, part, shard is not None), part)
    if shard is not None:
        grouped = grouped._replace(groups=ShardedGroups(grouped.groups, shard))
    result = arithmetic(grouped)
    for dim in empty_dims if keeps_grouped_dims else ():
        result = result.narrow(dim, 0, 0)
    return result


def _with_one_padding_position(
    plan: GroupsPlan, part: Operands, empty_dims: Sequence[int]
) -> Operands:
    """Give an empty shard one masked position, so that its rank can compute like the others."""
    input, mask, _, ids, weights, _ = part
    if weights is not None:
        dims = enumerate(mask_dims(weights.ndim, input.ndim, plan.dims))
        empty = [number for number, dim in dims if dim in empty_dims and weights.shape[number] == 0]
        weights = tensors.pad_one(weights, empty)
    # The counts take the mask's shape, and must have the same shape on every rank.
    mask_shape = [1] * input.ndim if mask is None else mask.shape
    mask_shape = shapes.resized(mask_shape, plan.dims, [1] * len(plan.dims))
    return Operands(
        tensors.pad_one(input, empty_dims),
        mask=input.new_zeros(mask_shape, dtype=torch.bool),
        segments=None if ids is None else segments.pad_one(ids),
        weights=weights,
    )


def _part_of_grouped_dims(
    plan: GroupsPlan, part: Operands, split: Split
) -> tuple[Operands, GroupShard]:
    """Describe this rank's positions by a bool mask, and say where they lie among all."""
    ids, ranks = part.segments, split.ranks_along(*plan.dims)
    if ids is not None:  # Count again, since the segments' lengths cover all ranks' positions.
        ids = segments.with_count(ids, ids.count)
    mask = None
    if part.lengths is not None:
        batch = plan.lengths_batch_dim
        ranks_splitting_batch = split.ranks_along(batch if batch in plan.dims else None)
        make_mask = partial(_mask_of_lengths, plan, part.input, part.lengths, split)
        mask = ranks_splitting_batch.raise_on_all_ranks(plan.op, part.input, make_mask)
    elif part.mask is not None:
        mask = _checked_mask(plan, part.input, part.mask, ranks)
    extents = [split.start_and_size(dim) for dim in plan.dims]
    shard = GroupShard(
        ranks,
        starts=[start for start, _ in extents],
        local_sizes=[size for _, size in extents],
        whole_sizes=[split.whole_sizes[dim] for dim in plan.dims],
        has_ordered_segments=ids is not None and ids._ordered,
    )
    return part._replace(mask=mask, lengths=None, segments=ids), shard


def _checked_mask(plan: GroupsPlan, input: Tensor, mask: Tensor, ranks: Ranks) -> Tensor:
    """Return the mask as bools of the input's rank. A bad value on one rank fails on all."""
    checking = Ranks(()) if mask.dtype in (torch.bool, torch.uint8) else ranks
    keep = checking.raise_on_all_ranks(
        plan.op, input, lambda: masks.to_bool(plan.op, mask, input.device)
    )
    dims = mask_dims(mask.ndim, input.ndim, plan.dims)
    return keep.view(shapes.resized([1] * input.ndim, dims, mask.shape))


def _mask_of_lengths(
    plan: GroupsPlan, input: Tensor, lengths: Tensor, split: Split
) -> Tensor | None:
    mask = None
    for dim, ends in zip(plan.lengths_dims, selection.checked_lengths(plan, lengths), strict=True):
        positions = tensors.arange_along(input.ndim, dim, input.shape[dim], input.device)
        mask = bounds.intersect_masks(mask, positions < ends - split.start_and_size(dim)[0])
    return mask


def _part_of_table(plan: GroupsPlan, part: Operands, split: Split) -> tuple[Operands, GroupShard]:
    """Give each position to the rank that holds its row, in a table that is split by rows."""
    table, mask, lengths, ids, _, index = part
    assert index is not None
    index = arguments.to_device(plan.op, "indices", index, table.device)
    whole_table = table.new_empty(()).expand(split.whole_sizes[_TABLE_ROWS], *table.shape[1:])
    plan = _plan_part(plan, part._replace(input=whole_table), spans_ranks=False)
    groups = selection.groups_of_positions(plan, mask, lengths, ids)
    indexed.checked_index(groups, index, whole_table)

    start, size = split.start_and_size(_TABLE_ROWS)
    is_here = (index >= start) & (index < start + size)
    is_here = is_here.view(*index.shape, *[1] * (table.ndim - 1))
    keep = bounds.intersect_masks(
        selection.groups_of_positions(plan, mask, lengths, None).mask(), is_here
    )
    shard = GroupShard(split.ranks_along(_TABLE_ROWS), starts=(), local_sizes=(), whole_sizes=())
    return part._replace(mask=keep, lengths=None, indices=index - start), shard


def check_process_group(op: str, name: str, group: Any) -> None:
    """Check the type of an argument that names data-parallel ranks."""
    if not (torch.distributed.is_available() and isinstance(group, torch.distributed.ProcessGroup)):
        raise TypeError(
            f"{op}: {name} must be a process group, such as torch.distributed.group.WORLD or "
            f"mesh.get_group(), but is a {type(group).__name__}."
        )


def run_on_process_group(
    op: str,
    group: Any,
    input: Tensor,
    plan_call: Callable[[], tuple[GroupsPlan, Operands]],
    arithmetic: Callable[[Grouped], Any],
    *,
    has_bare_ids: bool = False,
) -> Any:
    """Run an op with a result at each position, on groups that span ranks with plain tensors.

    Args:
        op: The op's name, for messages.
        group: The ranks. Their inputs may differ in the sizes of the grouped dims.
        input: This rank's input.
        plan_call: Checks this rank's arguments. If it fails on one rank, the call fails on all.
        arithmetic: Works on this rank's groups.
        has_bare_ids: Whether the segments were given as ids, whose count is then not yet known.
    """
    ranks = Ranks([group])

    def check_arguments() -> tuple[GroupsPlan, Operands]:
        plan, operands = plan_call()
        if has_dtensor(*operands):
            raise TypeError(
                f"{op}: a DTensor has a mesh of its own. Pass a process group only with plain "
                "tensors."
            )
        mask = selection.groups_of_positions(plan, operands.mask, operands.lengths, None).mask()
        return plan, operands._replace(mask=mask, lengths=None)

    plan, part = ranks.raise_on_all_ranks(op, input, check_arguments)
    sizes = [size for dim, size in enumerate(plan.reduced_shape) if dim not in plan.dims]
    if part.segments is not None:
        count = part.segments.count
        # Agreeing on a count stalls an accelerator, but finding one from ids has done so already.
        if has_bare_ids or runtime.is_readable(input):
            count = ranks.all_reduce_max(count, input.device)
            part = part._replace(segments=segments.with_count(part.segments, count))
        sizes.append(count)
    _require_same_groups(op, sizes, ranks, input.device)

    rank, rank_count = ranks.rank_and_count()
    length = shapes.product([plan.shape[dim] for dim in plan.dims])
    shard = GroupShard(ranks, [rank * _FAR_APART], [length], [rank_count * _FAR_APART])
    return _run_on_part(plan, part, shard, arithmetic, keeps_grouped_dims=True)


def _require_same_groups(op: str, sizes: Shape, ranks: Ranks, device: torch.device) -> None:
    """Fail before the ranks start collectives of different sizes, which NCCL leaves undefined.

    ``sizes`` are those of the dims that tell groups apart. The ranks may even differ in how many
    there are, so they exchange just the product and a checksum.
    """
    checksum = sum([size * 1009**number for number, size in enumerate(sizes[:4])])
    numbers = [torch.full((), value, device=device) for value in (shapes.product(sizes), checksum)]
    on_each_rank = ranks.all_gather(torch.stack(numbers))
    advice = (
        "Their inputs may differ only in the grouped dims. Pass a dim that holds every dim whose "
        "size differs, such as dim=(0, 1), and make Segments with the same count on every rank."
    )
    bounds.require(
        on_each_rank == on_each_rank.select(0, 0),
        f"{op}: the ranks have different numbers of groups. {advice}",
        lambda _: ValueError(
            f"{op}: the ranks have {on_each_rank[:, 0].tolist()} groups, and this rank's have the "
            f"shape {tuple(sizes)}. {advice}"
        ),
    )
