"""Groups as lists of table rows, so that a CPU kernel never reads padding."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchops._core import layout, tensors
from torchops._reduce.groups import Groups
from torchops._reduce.job import Job


class Bags(NamedTuple):
    table: Tensor
    rows: np.ndarray  # of the table, bag after bag
    bounds: np.ndarray  # where each bag starts in `rows`, and where the last ends
    places: np.ndarray  # of the same rows, counted row-major over `job.rows.order`


def _per_place(job: Job, tensor: Tensor) -> np.ndarray:
    """The entries of a tensor that is constant along a row, one for each place."""
    rows = job.rows
    array = layout.array(tensor).transpose(rows.order + rows.channels)
    if array.size != math.prod(rows.sizes):
        array = np.broadcast_to(array.reshape(array.shape[: len(rows.order)]), rows.sizes)
    return array.ravel()


def _listing(job: Job, groups: Groups) -> tuple[np.ndarray, np.ndarray]:
    """The kept places, group after group, and each group's bounds among them."""
    total, mask = math.prod(job.rows.sizes), groups.given_mask()
    if job.segments is None:
        places, bounds = None, np.arange(0, total + 1, job.length)
    else:
        (places, bounds), step = groups.listing(), math.prod(job.segments)
        if total > step:  # the same segments serve several rows
            starts = np.arange(total // step)[:, None]
            bounds = np.append(0, starts * len(places) + bounds[1:])
            places = (starts * step + places).ravel()
    if mask is None:
        return np.arange(total) if places is None else places, bounds
    keep = _per_place(job, mask)
    kept = (keep if places is None else keep[places]).nonzero()[0]
    return kept if places is None else places[kept], kept.searchsorted(bounds)


def make_bags(job: Job, groups: Groups, input: Tensor) -> Bags:
    (places, bounds), rows = _listing(job, groups), job.rows
    input = input.detach() if input.requires_grad else input
    if groups.index is not None:
        index = _per_place(job, groups.index)
        return Bags(input.view(-1, rows.width), index[places], bounds, places)
    table = input.as_strided((rows.span, rows.width), (rows.width, 1))
    if rows.steps is None:
        return Bags(table, places, bounds, places)
    return Bags(table, layout.offsets(rows.sizes, rows.steps).ravel()[places], bounds, places)


def row_weights(job: Job, bags: Bags, weights: Tensor) -> Tensor:
    """A weight for each listed row, from weights that are constant along a row."""
    every = _per_place(job, tensors.to(weights.detach(), job.acc_dtype))
    return torch.from_numpy(every[bags.places])


def as_table(job: Job, tensor: Tensor, shape: list[int]) -> Tensor:
    """A tensor that broadcasts to ``shape``, with its dims but the channels made into one."""
    order, channels = job.rows.order, job.rows.channels
    sizes, own = [shape[dim] for dim in order], [tensor.shape[dim] for dim in channels]
    return tensor.permute(order + channels).expand(*sizes, *own).reshape(math.prod(sizes), *own)


def shaped(job: Job, table: Tensor) -> Tensor:
    """A table with a row for each bag, as the job's result."""
    dims = job.rows.order + job.rows.channels
    real = [dim for dim in dims if job.reduced[dim] != 1]
    if real == sorted(real):
        return table.view(*job.reduced)
    permuted = table.view(*[job.reduced[dim] for dim in dims])
    return permuted.movedim(tuple(range(len(dims))), dims).contiguous()
