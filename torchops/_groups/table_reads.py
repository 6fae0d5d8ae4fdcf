"""Sums over rows of a table, and their gradients, computed from a flat list of the reads.

Each position of a gathered pool reads one row of the table, and adds it to one group's sum::

    sums[group_ids[i]] += weights[i] * table[rows[i]]    for each i where kept[i]

``Reads`` holds that list, whatever the shapes of the index and the groups were. A function here
that reads the table does so a piece at a time, so the whole of ``table[rows]`` never exists.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from torchops._core import runtime, shapes, tensors
from torchops._core.shapes import Shape
from torchops._gather.any_device import add_at
from torchops._reduce.groups import Groups

# A piece has about this many elements.
PIECE_NUMEL = 2**18
# Every piece costs launches, so on an accelerator the pieces grow to stay within this number.
_MAX_ACCELERATOR_PIECES = 24


class Reads(NamedTuple):
    """This lists the reads of a table. All but ``group_rows`` have one entry for each read."""

    rows: Tensor  # The row of the table that is read.
    group_ids: Tensor  # The row of `group_rows` that belongs to the read's group.
    kept: Tensor | None  # False for padding. None means that there is no padding.
    weights: Tensor | None
    group_rows: Tensor  # One row for each group: its sum, or the gradient of its sum.


def list_reads(
    groups: Groups, index: Tensor, index_dims: int, per_group: Tensor, weights: Tensor | None
) -> Reads:
    """Flatten the positions of a gathered pool into a list of reads.

    Args:
        groups: The groups of the positions.
        index: Each position's row of the table, with trailing dims of size 1 for the channels.
        index_dims: The number of dims before the channels.
        per_group: A tensor with the shape of the pool's result, which becomes ``group_rows``.
        weights: The weights, which broadcast against the gathered tensor.
    """
    groups_shape = per_group.shape[:index_dims]
    # This is a reshape because the gradients of is_grads_batched=True cannot be flattened.
    group_rows = per_group.reshape(shapes.product(groups_shape), *per_group.shape[index_dims:])
    mask = groups.mask()
    group_ids = torch.arange(group_rows.shape[0], device=per_group.device)
    group_ids = group_ids.view(*groups_shape, *index.shape[index_dims:])
    group_ids = groups.broadcast(group_ids).expand_as(index).flatten()
    if weights is not None:
        weights = weights.expand(*index.shape[:index_dims], *weights.shape[index_dims:])
        weights = weights.flatten(0, index_dims - 1)
    kept = None if mask is None else mask.expand_as(index).flatten()
    return Reads(index.flatten(), group_ids, kept, weights, group_rows)


def add_to_groups(reads: Reads, table: Tensor) -> None:
    """Add each kept, weighted row of ``table`` to its group's row of ``group_rows``, in place."""
    sums = reads.group_rows
    count = len(reads.rows)
    operands = reads.rows, reads.group_ids, reads.kept, reads.weights
    pieces = tensors.split_together(operands, 0, count, _reads_per_piece(table, count))
    for rows, group_ids, kept, weights in pieces:
        terms = tensors.indexable(table).index_select(0, rows)
        terms = tensors.to(tensors.view_as_dtype(terms, table.dtype), sums.dtype)
        if weights is not None:
            terms = terms * weights
        if kept is not None:
            terms = terms.where(kept.view(-1, *[1] * (table.ndim - 1)), 0)
        sums.index_add_(0, group_ids, terms)


def scatter_to_table(reads: Reads, table_shape: Shape) -> Tensor:
    """Return the table's gradient by adding each read's gradient to the row that it read."""
    along_reads = shapes.along(len(table_shape), 0, len(reads.rows))
    terms = reads.group_rows.index_select(0, reads.group_ids)
    if reads.weights is not None:
        terms = terms * reads.weights
    if reads.kept is not None:
        terms = terms.where(reads.kept.view(along_reads), 0)
    return add_at(terms, reads.rows.view(along_reads), 0, table_shape[0])


def weights_gradient(reads: Reads, table: Tensor, weight_channels: Shape) -> Tensor:
    """Return each read's row times its group's gradient, summed to the weights' channel sizes.

    The caller must zero the entries of the reads that are padding.
    """
    count = len(reads.rows)
    operands = reads.rows, reads.group_ids, reads.kept
    parts = []
    for rows, group_ids, kept in tensors.split_together(
        operands, 0, count, _reads_per_piece(table, count)
    ):
        values = table.index_select(0, rows)
        # In a double backward, a NaN in a row that padding reads would reach the group's gradient.
        if kept is not None and runtime.records_grad(reads.group_rows):
            values = torch.where(kept.view(-1, *[1] * len(weight_channels)), values, 0)
        products = values.conj() * reads.group_rows.index_select(0, group_ids)
        parts.append(products.real.sum_to_size(len(rows), *weight_channels))
    return torch.cat(parts)


def _reads_per_piece(table: Tensor, count: int) -> int:
    """Return how many of ``count`` rows to read from ``table`` at once."""
    size = max(PIECE_NUMEL // table[0].numel(), 1)
    return size if table.is_cpu else max(size, -(-count // _MAX_ACCELERATOR_PIECES))
