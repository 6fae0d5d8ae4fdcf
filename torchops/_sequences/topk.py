"""The positions of each group's best values. NaN is best, and ties go to the earlier position.

Each way takes the groups, the input, ``k`` and ``largest``. It returns each group's ``k`` positions
along the dim, and which of them are kept. The others are merely in range.
"""

import torch
from torch import Tensor

from torchops._core import dtypes, runtime, shapes, tensors
from torchops._reduce.groups import Groups

# Candidates beyond k on the CPU. In a coarse dtype, several values usually tie at the cut.
_SPARE_CANDIDATES = 16


def _merits(input: Tensor, largest: bool) -> Tensor:
    """Values that are the larger the better."""
    keys = input.int() if input.dtype == torch.bool else input
    return keys if largest else -keys if keys.is_floating_point() else ~keys


def by_sorting(groups: Groups, input: Tensor, k: int, largest: bool) -> tuple[Tensor, Tensor]:
    (dim,), counts = groups.plan.dims, groups.count()
    ranks = tensors.steps(input.ndim + 1, dim + 1, k, input.device)
    places = ((counts.cumsum(dim) - counts).unsqueeze(dim + 1) + ranks).flatten(dim, dim + 1)
    keys = _merits(tensors.exportable(input), largest)
    best = groups.ranked(keys, descending=True)
    positions = tensors.take(best, (places.clamp_max(input.shape[dim] - 1),), dim)
    return positions, (ranks < counts.unsqueeze(dim + 1)).flatten(dim, dim + 1)


def _scores(groups: Groups, input: Tensor, largest: bool) -> Tensor:
    merits = _merits(input, largest)
    return groups.fill(merits, dtypes.identity("max", merits.dtype))


def _around_cut(
    scores: Tensor, mask: Tensor | None, best: Tensor, k: int, dim: int
) -> tuple[Tensor, Tensor]:
    """Select again by a key without ties, since ``topk`` breaks ties as it likes.

    The cut is the least of the ``best`` scores. The key ranks what beats the cut, then what ties
    with it, and each of the two by position.
    """
    size = scores.shape[dim]
    # A NaN counts as inf here, so that it beats the cut. It may be anywhere among the best, since
    # CUDA's topk selects a NaN as the largest value, but then sorts it by its sign bit.
    if best.is_floating_point():
        best = best.nan_to_num(torch.inf, torch.inf, -torch.inf)
    cut = best.amin(dim, keepdim=True)
    ranks = torch.arange(2 * size, 0, -1, device=scores.device, dtype=torch.int32)
    high, low = ranks.view(2, *shapes.along(scores.ndim, dim, size)).unbind()
    ties = scores == cut if mask is None else (scores == cut) & mask
    keys, positions = torch.where(scores <= cut, ties * low, high).topk(k, dim)
    order = tensors.stable_argsort(scores.gather(dim, positions), dim, descending=True)
    return positions.gather(dim, order), keys > 0


def by_two_topk(groups: Groups, input: Tensor, k: int, largest: bool) -> tuple[Tensor, Tensor]:
    (dim,), scores, mask = groups.plan.dims, _scores(groups, input, largest), groups.mask()
    short = not runtime.is_surely(k <= input.shape[dim])
    if short:  # padding makes up the number
        pad = (*[0, 0] * (input.ndim - dim - 1), 0, k)
        mask = torch.ones_like(scores, dtype=torch.bool) if mask is None else mask
        mask = torch.nn.functional.pad(groups.spanning(mask), pad)
        worst = scores.new_full((), dtypes.identity("max", scores.dtype))
        scores = torch.where(mask, torch.nn.functional.pad(scores, pad), worst)
    best = scores.topk(k, dim, sorted=False).values
    positions, kept = _around_cut(scores, mask, best, k, dim)
    return positions.clamp_max(input.shape[dim] - 1) if short else positions, kept


def by_one_topk(groups: Groups, input: Tensor, k: int, largest: bool) -> tuple[Tensor, Tensor]:
    """A few more candidates than ``k`` hold all that tie at the cut. Other rows are done again."""
    (dim,), scores, mask = groups.plan.dims, _scores(groups, input, largest), groups.mask()
    spare = 1 if input.dtype in (torch.float32, torch.float64) else _SPARE_CANDIDATES
    if k + spare > input.shape[dim]:
        return NotImplemented
    values, positions = scores.topk(k + spare, dim)
    cut = values.narrow(dim, k - 1, 1)
    unsure = ~(cut > values.narrow(dim, -1, 1)).squeeze(dim)
    if spare > 1 or not (values.diff(dim=dim) < 0).all():
        positions, order = positions.sort(dim)
        positions = positions.gather(
            dim, tensors.stable_argsort(values.gather(dim, order), dim, True)
        )
    positions = positions.narrow(dim, 0, k).contiguous()
    kept = torch.ones_like(positions, dtype=torch.bool)
    if unsure.any():

        def rows(tensor: Tensor) -> Tensor:
            return tensor.movedim(dim, -1)[unsure]

        own = None if mask is None else rows(mask.expand_as(scores))
        found = _around_cut(rows(scores), own, rows(cut), k, 1)
        positions.movedim(dim, -1)[unsure], kept.movedim(dim, -1)[unsure] = found
    return positions, kept
