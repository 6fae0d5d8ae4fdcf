"""Pools whose positions are rows of the input, named by ``indices`` or by overlapping spans.

This file checks the indices, and numbers the rows of all batch entries as those of one flat table.
``gathered.of_table`` then reads that table, as late and as little as it can.
"""

import torch
from torch import Tensor

from torchops._core import arguments, bounds, shapes, symbolic, tensors
from torchops._core.arguments import Integer
from torchops._core.shapes import Shape
from torchops._gather import call as gathers
from torchops._gather.plan import count_batch_dims
from torchops._groups import gathered
from torchops._groups.local import Grouped, Local
from torchops._groups.segmented import Segmented
from torchops._reduce.groups import GroupsPlan


def checked_batch_dims(op: str, batch_dims: Integer, input: Tensor, index: Tensor | None) -> int:
    """Return a pool's ``batch_dims``, counted from the front."""
    if index is None:
        if arguments.integer(op, "batch_dims", batch_dims) != 0:
            raise ValueError(
                f"{op}: batch_dims is {batch_dims}, but it describes indices, and there are none. "
                "Pass indices, or leave it out. To name the dims to pool, pass dim."
            )
        return 0
    if input.ndim == 0:
        raise ValueError(f"{op}: input is a scalar, so it has no rows to read at indices.")
    count = count_batch_dims(op, batch_dims, index.shape, index.ndim)
    if count >= input.ndim:
        raise ValueError(
            f"{op}: batch_dims is {batch_dims}, so indices point into dim {count}, but input "
            f"{tuple(input.shape)} has no such dim. Pass a smaller batch_dims."
        )
    return count


def gathered_shape(op: str, table: Shape, index: Shape, batch_dims: int) -> Shape:
    """Return the shape of ``table`` read at ``index``. Batch dims of size 1 broadcast."""
    pairs = list(zip(table[:batch_dims], index[:batch_dims], strict=True))
    if any([tables != 1 and rows != 1 and tables != rows for tables, rows in pairs]):
        raise ValueError(
            f"{op}: with batch_dims={batch_dims}, input {tuple(table)} and indices {tuple(index)} "
            f"must start with the same batch dims, but have {tuple(table[:batch_dims])} and "
            f"{tuple(index[:batch_dims])}. Pass indices[None] to use the same ones for every row, "
            "or batch_dims=0 if all rows share one table."
        )
    batch = [rows if tables == 1 else tables for tables, rows in pairs]
    return (*batch, *index[batch_dims:], *table[batch_dims + 1 :])


def of_indices(groups: Local, table: Tensor, index: Tensor, weights: Tensor | None) -> Grouped:
    """Return the groups of a pool over the rows of ``table`` at ``index``."""
    plan, batch_dims, index_dims = groups.plan, groups.plan.table_batch_dims, index.ndim
    index = checked_index(groups, index, table)
    # If the table is empty, no index is kept, but the others still need a row to point to.
    empty_dims = [dim for dim in range(batch_dims + 1) if table.shape[dim] == 0]
    table = tensors.pad_one(table, empty_dims) if empty_dims else table
    if batch_dims == 0:
        return gathered.of_table(groups, table, index, weights)

    leading = table.shape[: batch_dims + 1]
    row_offsets = _row_offsets(leading, index.ndim, index.device)
    index = index + (groups.at_members(row_offsets) if plan.dims[0] < batch_dims else row_offsets)
    if _flattening_pays(plan, table, batch_dims, index):
        return gathered.of_table(groups, table.flatten(0, batch_dims), index, weights)
    coordinates = tensors.unravel_index(index.view(index.shape[:index_dims]), leading)
    rows = gathers.read(table, coordinates, 0, 0)
    return gathered.of_rows_read(groups, rows, index_dims, weights)


def of_segments(groups: Segmented, input: Tensor, weights: Tensor | None) -> Grouped:
    """Return the groups of a pool over segments. Spans are a gathered pool of the input's rows."""
    (dim,), members = groups.plan.dims, groups.members()
    if members is not None and gathered.may_stay_lazy(groups, dim + 1):
        index = _row_offsets(input.shape[: dim + 1], input.ndim, input.device) + members
        if gathered.may_flatten_table(groups.plan, input, index, dim):
            return gathered.of_table(groups, input.flatten(0, dim), index, weights)
    input = input.expand(*groups.plan.shape) if groups.batch_dims else input
    return Grouped(groups, groups.at_members(input, True), weights)


def _row_offsets(leading: Shape, rank: int, device: torch.device) -> Tensor:
    """Return where each batch entry's rows start once the dims ``leading`` are flattened."""
    *batch, rows = leading
    starts = torch.arange(shapes.product(batch), device=device) * rows
    return starts.view(*batch, *[1] * (rank - len(batch)))


def _flattening_pays(plan: GroupsPlan, table: Tensor, batch_dims: int, index: Tensor) -> bool:
    """Return whether the batch dims merge with the rows for free, or are worth a copy."""
    return gathered.may_flatten_table(plan, table, index, batch_dims) or shapes.are_flat(
        table.shape, table.stride(), range(batch_dims + 1)
    )


def checked_index(groups: Local, index: Tensor, table: Tensor) -> Tensor:
    """Return each position's row, with the gathered tensor's rank.

    An index that no group keeps is not checked, and is replaced with one that is safe to read.
    """
    plan, index_dims = groups.plan, index.ndim
    rows, leading = table.shape[plan.table_batch_dims], plan.shape[:index_dims]
    index = index.expand(leading).view(*leading, *[1] * (len(plan.shape) - index_dims))
    index = groups.at_members(index, True) if plan.dims[0] < index_dims else index
    if plan.route == "cpu" and bounds.are_within(index, rows - 1):
        return index

    mask = groups.mask()
    if mask is not None:
        channels = tuple(range(index_dims, mask.ndim))
        varies = not symbolic.statically_known_true(shapes.product(mask.shape[index_dims:]) == 1)
        mask = mask.int().sum(channels, True) > 0 if channels and varies else mask
        index = torch.where(mask, index, 0)

    def make_error(at: list[int]) -> Exception:
        value, dim = int(index[tuple(at)]), plan.dims[0]
        if dim < index_dims:  # For spans, go from a member to its position.
            members = tensors.arange_along(index.ndim, dim, index.shape[dim], index.device)
            at[dim] = int(groups.to_input_index(members).expand_as(index)[tuple(at)])
        where = bounds.subscript("indices", at[:index_dims])
        return IndexError(f"{plan.op}: {where} is {value}, {_advice(plan, table.shape, value)}")

    summary = (
        f"{plan.op}: an index is out of range. If it marks padding, leave it out with a mask. If "
        "it points into its own row, check batch_dims."
    )
    if rows == 0:
        dropped = torch.zeros_like(index, dtype=torch.bool) if mask is None else ~mask
        bounds.require(dropped.expand_as(index), summary, make_error)
    return bounds.require_range(index, symbolic.sym_max([rows - 1, 0]), summary, make_error)


def _advice(plan: GroupsPlan, table: Shape, value: int) -> str:
    """Say why the index ``value`` is out of range, and how that is most likely mended."""
    batch_dims = plan.table_batch_dims
    rows = table[batch_dims]
    if batch_dims == 0:
        text = f"but input has {rows} rows."
        if len(table) > 1 and table[0] == plan.shape[0] and 0 <= value < table[1]:
            return f"{text} If each row of input {tuple(table)} is a table, pass batch_dims=1."
    else:
        text = f"but its own row of input {tuple(table)} has {rows} entries in dim {batch_dims}."
        if rows <= value < shapes.product(table[: batch_dims + 1]):
            text += " Indices count from the start of their own row, so add no offsets."
    kept = "indices >= 0" if value < 0 else f"indices < {rows}"
    text += f" If it marks padding, leave it out with a mask, such as {kept}."
    if -rows <= value < 0:
        text += f" To count it from the end, pass indices % {rows}."
    return text
