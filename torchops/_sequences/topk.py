"""Three ways to find the positions of each group's ``k`` best values.

NaN is the best value, and ties go to the earlier position. A stable sort gives that order for any
kind of groups. ``torch.topk`` is faster on a padded batch, but it breaks ties arbitrarily, and
cannot tell padding from a kept value that is as bad. So it is first used to find the *cutoff*, the
``k``-th best score, and the ties at the cutoff are then settled by position.

Each way takes the groups, the input, ``k`` and ``largest``. It returns each group's ``k`` positions
along the dim, and a mask of those that are kept. The other positions are merely in range.
"""

import torch
from torch import Tensor

from torchops._core import dtypes, shapes, sorting, symbolic, tensors
from torchops._reduce.groups import Groups

# In a coarse dtype several values usually tie at the cutoff, so the CPU selects this many more.
_SPARE_CANDIDATES = 16


def _sort_keys(input: Tensor, largest: bool) -> Tensor:
    """Return keys that are larger for better values."""
    keys = input.int() if input.dtype == torch.bool else input
    if largest:
        return keys
    return -keys if keys.is_floating_point() else ~keys  # Negating an integer could overflow.


def _scores(groups: Groups, input: Tensor, largest: bool) -> Tensor:
    """Return keys that are larger for better values, with the worst key in the padding."""
    keys = _sort_keys(input, largest)
    return groups.fill(keys, dtypes.identity("max", keys.dtype))


def by_sorting(groups: Groups, input: Tensor, k: int, largest: bool) -> tuple[Tensor, Tensor]:
    """Sort every group, and take the first ``k`` positions of each."""
    (dim,) = groups.plan.dims
    counts = groups.count()
    ranks = tensors.arange_along(input.ndim + 1, dim + 1, k, input.device)
    group_starts = counts.cumsum(dim) - counts
    places = (group_starts.unsqueeze(dim + 1) + ranks).flatten(dim, dim + 1)
    keys = _sort_keys(tensors.exportable(input), largest)
    sorted_positions = groups.argsort(keys, descending=True)
    positions = tensors.take(sorted_positions, (places.clamp_max(input.shape[dim] - 1),), dim)
    return positions, (ranks < counts.unsqueeze(dim + 1)).flatten(dim, dim + 1)


def _select_without_ties(
    scores: Tensor, mask: Tensor | None, best_scores: Tensor, k: int, dim: int
) -> tuple[Tensor, Tensor]:
    """Select the ``k`` best positions by a key that has no ties, and say which of them are kept.

    The cutoff is the least of ``best_scores``. The key ranks the scores above the cutoff first, and
    then the kept scores that equal it. Within each of these two, an earlier position ranks higher.
    All other positions have the key 0.
    """
    size = scores.shape[dim]
    # A NaN counts as inf here, so that it beats the cutoff. It may be anywhere among the best,
    # since CUDA's topk selects a NaN as the largest value, but then sorts it by its sign bit.
    if best_scores.is_floating_point():  # XLA refuses nan_to_num with an infinite replacement.
        best_scores = best_scores.masked_fill(best_scores.isnan(), torch.inf)
    cutoff = best_scores.amin(dim, keepdim=True)
    countdown = torch.arange(2 * size, 0, -1, device=scores.device, dtype=torch.int32)
    keys_above, keys_tied = countdown.view(2, *shapes.along(scores.ndim, dim, size)).unbind()
    is_tied = scores == cutoff if mask is None else (scores == cutoff) & mask
    keys, positions = torch.where(scores <= cutoff, is_tied * keys_tied, keys_above).topk(k, dim)
    order = sorting.stable_argsort(scores.gather(dim, positions), dim, descending=True)
    return positions.gather(dim, order), keys > 0


def by_two_topk(groups: Groups, input: Tensor, k: int, largest: bool) -> tuple[Tensor, Tensor]:
    """Find the cutoff by one ``topk``, and the positions by a second. No value is read."""
    (dim,) = groups.plan.dims
    scores = _scores(groups, input, largest)
    mask = groups.mask()
    may_be_short = not symbolic.statically_known_true(k <= input.shape[dim])
    if may_be_short:  # topk needs at least k positions, so k more of padding are appended.
        pad = (*[0, 0] * (input.ndim - dim - 1), 0, k)
        mask = torch.ones_like(scores, dtype=torch.bool) if mask is None else mask
        mask = torch.nn.functional.pad(groups.expand_to_positions(mask), pad)
        worst = scores.new_full((), dtypes.identity("max", scores.dtype))
        scores = torch.where(mask, torch.nn.functional.pad(scores, pad), worst)
    best_scores = scores.topk(k, dim, sorted=False).values
    positions, is_kept = _select_without_ties(scores, mask, best_scores, k, dim)
    return positions.clamp_max(input.shape[dim] - 1) if may_be_short else positions, is_kept


def by_one_topk(groups: Groups, input: Tensor, k: int, largest: bool) -> tuple[Tensor, Tensor]:
    """Select a few more than ``k`` candidates on the CPU, and order their ties by position.

    If a row's last candidate is below the cutoff, the candidates hold every tie at the cutoff. Only
    the other rows need a second ``topk``.
    """
    (dim,) = groups.plan.dims
    scores = _scores(groups, input, largest)
    mask = groups.mask()
    spare = 1 if input.dtype in (torch.float32, torch.float64) else _SPARE_CANDIDATES
    if k + spare > input.shape[dim]:
        return NotImplemented
    candidates, positions = scores.topk(k + spare, dim)
    cutoff = candidates.narrow(dim, k - 1, 1)
    may_miss_ties = ~(cutoff > candidates.narrow(dim, -1, 1)).squeeze(dim)
    # A coarse dtype nearly always has ties among its candidates, so it is not worth checking.
    if spare > 1 or not (candidates.diff(dim=dim) < 0).all():
        positions, by_position = positions.sort(dim)
        by_score = sorting.stable_argsort(candidates.gather(dim, by_position), dim, descending=True)
        positions = positions.gather(dim, by_score)
    positions = positions.narrow(dim, 0, k).contiguous()
    is_kept = torch.ones_like(positions, dtype=torch.bool)
    if not may_miss_ties.any():
        return positions, is_kept

    def unsettled_rows(tensor: Tensor) -> Tensor:
        """Return the rows that may miss ties, as a matrix."""
        return tensor.movedim(dim, -1)[may_miss_ties]

    rows_mask = None if mask is None else unsettled_rows(mask.expand_as(scores))
    rows_positions, rows_kept = _select_without_ties(
        unsettled_rows(scores), rows_mask, unsettled_rows(cutoff), k, dim=1
    )
    positions.movedim(dim, -1)[may_miss_ties] = rows_positions
    is_kept.movedim(dim, -1)[may_miss_ties] = rows_kept
    return positions, is_kept
