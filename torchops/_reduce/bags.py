"""Groups as lists of table rows, so that a CPU kernel never reads the padding.

The input's memory is viewed as a 2-D table, such as ``(B * T, C)`` for a padded batch. A *bag*, as
in ``embedding_bag``, is the list of the table's rows that one group keeps. The lists are worked out
in NumPy from the mask, the segments or the index, which are all far smaller than the input.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchops._core import layout, tensors
from torchops._reduce.groups import Groups
from torchops._reduce.job import Job


class Bags(NamedTuple):
    """A table, and the rows of it that each group keeps.

    Attributes:
        table: A 2-D view of the input.
        rows: The numbers of the kept rows, one bag after another.
        offsets: Where each bag starts in ``rows``, followed by where the last bag ends.
        positions: For each entry of ``rows``, the position that reads it, counted in row-major
            order over ``job.rows.position_dims``.
    """

    table: Tensor
    rows: np.ndarray
    offsets: np.ndarray
    positions: np.ndarray


def _per_position(job: Job, tensor: Tensor) -> np.ndarray:
    """Flatten a tensor that is constant along the channels to one entry for each position."""
    row_layout = job.rows
    array = layout.to_numpy(tensor).transpose(row_layout.position_dims + row_layout.channel_dims)
    if array.size != math.prod(row_layout.position_sizes):
        without_channels = array.reshape(array.shape[: len(row_layout.position_dims)])
        array = np.broadcast_to(without_channels, row_layout.position_sizes)
    return array.ravel()


def _segment_positions(
    groups: Groups, ids_numel: int, position_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions of one segment after another, and each segment's offset among them."""
    positions, offsets = groups.listing()
    if position_count > ids_numel:  # The same segment ids serve several rows of the batch.
        repeats = np.arange(position_count // ids_numel)[:, None]
        offsets = np.append(0, repeats * len(positions) + offsets[1:])
        positions = (repeats * ids_numel + positions).ravel()
    return positions, offsets


def _kept_positions(job: Job, groups: Groups) -> tuple[np.ndarray, np.ndarray]:
    """Return the kept positions of one group after another, and each group's offset among them."""
    position_count = math.prod(job.rows.position_sizes)
    mask = groups.user_mask()
    if job.slots_shape is None:
        positions = None  # The groups of a padded batch lie one after another already.
        offsets = np.arange(0, position_count + 1, job.length)
    else:
        positions, offsets = _segment_positions(groups, math.prod(job.slots_shape), position_count)
    if mask is None:
        return np.arange(position_count) if positions is None else positions, offsets
    is_kept = _per_position(job, mask)
    (kept,) = (is_kept if positions is None else is_kept[positions]).nonzero()
    return kept if positions is None else positions[kept], kept.searchsorted(offsets)


def make_bags(job: Job, groups: Groups, input: Tensor) -> Bags:
    """View ``input`` as a table, and list the rows that each group keeps."""
    positions, offsets = _kept_positions(job, groups)
    row_layout = job.rows
    input = input.detach() if input.requires_grad else input
    if groups.index is not None:
        rows = _per_position(job, groups.index)[positions]
        return Bags(input.view(-1, row_layout.width), rows, offsets, positions)
    table = input.as_strided((row_layout.height, row_layout.width), (row_layout.width, 1))
    if row_layout.position_strides is None:
        return Bags(table, positions, offsets, positions)
    all_rows = layout.offsets(row_layout.position_sizes, row_layout.position_strides)
    return Bags(table, all_rows.ravel()[positions], offsets, positions)


def row_weights(job: Job, bags: Bags, weights: Tensor) -> Tensor:
    """Return a weight for each listed row, from weights that are constant along the channels."""
    all_weights = _per_position(job, tensors.to(weights.detach(), job.acc_dtype))
    return torch.from_numpy(all_weights[bags.positions])


def flatten_positions(job: Job, tensor: Tensor, shape: list[int]) -> Tensor:
    """Broadcast the position dims of ``tensor`` to ``shape``, and flatten them into dim 0."""
    position_dims, channel_dims = job.rows.position_dims, job.rows.channel_dims
    position_sizes = [shape[dim] for dim in position_dims]
    channel_sizes = [tensor.shape[dim] for dim in channel_dims]
    expanded = tensor.permute(position_dims + channel_dims).expand(*position_sizes, *channel_sizes)
    return expanded.reshape(math.prod(position_sizes), *channel_sizes)


def as_result(job: Job, per_bag: Tensor) -> Tensor:
    """Give a table with one row for each bag the shape of the job's result."""
    dims = job.rows.position_dims + job.rows.channel_dims
    nontrivial_dims = [dim for dim in dims if job.reduced_shape[dim] != 1]
    if nontrivial_dims == sorted(nontrivial_dims):
        return per_bag.view(*job.reduced_shape)
    permuted = per_bag.view(*[job.reduced_shape[dim] for dim in dims])
    return permuted.movedim(tuple(range(len(dims))), dims).contiguous()
