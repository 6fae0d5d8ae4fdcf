"""The positions of each group's best values: by a stable sort, or by ``topk`` where that agrees."""

from typing import Any

import torch
from torch import Tensor

from torchops._core import tensors
from torchops._reduce.job import Groups, Job


def best_first(input: Tensor, slots: Tensor | None, dim: int, largest: bool) -> Tensor:
    """All positions, in order of slot and then of merit. NaN is best, and ties keep their order."""
    keys = input.int() if input.dtype == torch.bool else input
    if keys.is_floating_point():
        # CUDA sorts a NaN by its sign bit.
        keys, largest = torch.where(keys.isnan(), torch.nan, keys if largest else -keys), True
    best = tensors.stable_argsort(keys, dim, largest)
    if slots is None:
        return best
    return best.gather(dim, tensors.stable_order(slots.expand_as(best).gather(dim, best), dim))


def by_topk(job: Job, groups: Groups, input: Tensor, k: int, largest: bool) -> Any:
    """``topk`` breaks ties as it likes, so rows with a tie at the cut are sorted instead."""
    (dim,) = job.dims
    if not 0 < k < job.length:
        return NotImplemented
    scores = groups.fill(input if largest else -input, -torch.inf)
    values, positions = scores.topk(k + 1, dim)
    count = groups.count().clamp_max(k).expand(job.reduced)
    last, after = values.gather(dim, (count - 1).clamp_min(0)), values.gather(dim, count)
    unsure = (~(last > after) & (count > 0)).squeeze(dim)

    positions, order = positions.narrow(dim, 0, k).sort(dim)
    positions = positions.gather(dim, best_first(values.gather(dim, order), None, dim, True))
    if unsure.any():
        mask, rows = groups.mask(), input.movedim(dim, -1)[unsure]
        slots = None if mask is None else (~mask).expand_as(input).movedim(dim, -1)[unsure].long()
        positions.movedim(dim, -1)[unsure] = best_first(rows, slots, 1, largest)[:, :k]
    return positions
