"""Sums of listed rows on an accelerator, by ``embedding_bag``, with no atomics and no host read.

The input is viewed as a table with one row for each position, or is such a table already. A *line*
is the set of positions that differ only in the reduced dims. Each line is sorted so that the rows
of one group, its *bag*, lie side by side, with the dropped rows in a spare bag at the end.
``embedding_bag`` adds up a bag in sequence, which loses accuracy in a long bag. So long bags are
cut into short runs, whose sums become the rows of a smaller table, until every bag is short.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from torchops._core import dtypes, sorting, tensors
from torchops._core.accuracy import MAX_SEQUENTIAL_TERMS
from torchops._core.shapes import Shape
from torchops._reduce.embedding_bag import MAX_HALF_TERMS
from torchops._reduce.groups import Groups
from torchops._reduce.job import Job


def position_rank(job: Job) -> int:
    """Return how many leading dims hold positions. The other dims are the channels of a row."""
    return job.index_dims or job.dims[0] + 1


def _as_lines(job: Job, values: Tensor, shape: Shape) -> Tensor:
    """Broadcast ``values`` to the position dims of ``shape``, and return a matrix of its lines."""
    rank = position_rank(job)
    values = values.expand(*shape[:rank], *[1] * (len(shape) - rank))
    last_dims = tuple(range(rank - len(job.dims), rank))
    line_length = math.prod([shape[dim] for dim in job.dims])
    return values.movedim(job.dims, last_dims).reshape(-1, line_length)


def _bag_order(job: Job, groups: Groups) -> Tensor | None:
    """Return each line's positions, one bag after another, or None if they are in that order."""
    if len(job.dims) == 1:
        order = groups.grouped_order()
        return None if order is None else _as_lines(job, order, job.shape)
    mask = groups.user_mask()
    return (
        None
        if mask is None
        else sorting.stable_argsort_ids(_as_lines(job, ~mask, job.shape).int(), 1)
    )


def _in_bag_order(job: Job, values: Tensor, order: Tensor | None) -> Tensor:
    """Flatten ``values``, which has an entry for each position, into the order of the bags."""
    lines = _as_lines(job, values, job.shape)
    return (lines if order is None else lines.gather(1, order)).flatten()


def _bag_offsets(job: Job, groups: Groups) -> Tensor:
    """Return where each bag starts. Each line ends with a spare bag for its dropped positions."""
    ends = _as_lines(job, groups.count(), job.reduced_shape).cumsum(1)
    offsets = torch.nn.functional.pad(ends, (1, 0))
    if len(offsets) > 1:
        offsets = offsets + job.length * torch.arange(len(offsets), device=job.device)[:, None]
    return offsets.flatten()


def _add_up_runs(
    table: Tensor, rows: Tensor, offsets: Tensor, weights: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Cut the bags into short runs, and return the table, rows and offsets of the runs' sums."""
    grid = torch.arange(0, len(rows), MAX_SEQUENTIAL_TERMS, device=table.device)
    run_offsets = torch.cat([offsets, grid]).sort().values
    run_sums = embedding_bag(rows, table, run_offsets, mode="sum", per_sample_weights=weights)
    runs = torch.arange(len(run_offsets), device=table.device)
    # Each earlier bag began one run, and so did each of the ceil(offset / run length) grid points.
    return run_sums, runs, runs[: len(offsets)] - offsets // -MAX_SEQUENTIAL_TERMS


def _without_spare_bags(job: Job, bag_sums: Tensor) -> Tensor:
    """Drop the spare bag of each line, and give the other bags the shape of the result."""
    rank, dim = position_rank(job), job.dims[0]
    batch_sizes = [job.shape[other] for other in range(rank) if other not in job.dims]
    bag_dim = len(batch_sizes)
    lines = bag_sums.view(*batch_sizes, -1, *job.shape[rank:])
    return (
        lines.narrow(bag_dim, 0, job.reduced_shape[dim])
        .movedim(bag_dim, dim)
        .reshape(job.reduced_shape)
    )


def sum_or_mean(
    job: Job, groups: Groups, input: Tensor, weights: Tensor | None, center: None
) -> Tensor:
    """Return each group's sum, which may be weighted, or its mean."""
    rank = position_rank(job)
    position_sizes, channel_sizes = job.shape[:rank], job.shape[rank:]
    position_count = math.prod(position_sizes)
    table = input.detach().reshape(-1, math.prod(channel_sizes))
    # The operator rounds each bag's sum to the table's dtype. A half-precision table is therefore
    # widened, unless that one rounding gives the final result.
    may_round = job.rounded and weights is None and job.length <= MAX_HALF_TERMS
    stays_half = job.dtype in dtypes.HALVES and may_round
    is_widened = job.dtype != job.acc_dtype and not stays_half
    if job.index_dims and is_widened and 2 * len(table) > position_count:
        return NotImplemented  # The gathered rows would take less memory than the widened table.

    order = _bag_order(job, groups)
    offsets = _bag_offsets(job, groups)
    rows = groups.index
    if rows is None:
        rows = torch.arange(position_count, device=job.device)
        rows = rows.view(*position_sizes, *[1] * len(channel_sizes))
    if weights is not None:
        weights = _in_bag_order(job, tensors.to(weights.detach(), job.acc_dtype), order)
    if is_widened:
        table = table.to(job.acc_dtype)
    rows = _in_bag_order(job, rows, order)

    longest_bag = job.length
    while longest_bag > MAX_SEQUENTIAL_TERMS and not stays_half:
        table, rows, offsets = _add_up_runs(table, rows, offsets, weights)
        weights = None
        longest_bag = longest_bag // MAX_SEQUENTIAL_TERMS + 2  # Both ends may be partial runs.
    # A half-precision mean is divided inside the operator, before it is rounded.
    mode = job.reduction if stays_half else "sum"
    table = embedding_bag(rows, table, offsets, mode=mode, per_sample_weights=weights)
    result = _without_spare_bags(job, table)
    if job.reduction == "mean" and not stays_half:
        result = result / groups.divisor()
    return result.contiguous()
