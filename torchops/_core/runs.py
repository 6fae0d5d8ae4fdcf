"""Accurate sums of listed rows on the CPU. ``embedding_bag`` adds in sequence, so it gets runs."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from torchops._core.accuracy import MAX_SEQUENTIAL_TERMS

_UPPER_RUN = 16


def add_bags(table: Tensor, rows: np.ndarray, bounds: np.ndarray, weights: Tensor | None) -> Tensor:
    indices, offsets = torch.from_numpy(rows), torch.from_numpy(bounds)
    return embedding_bag(
        indices, table, offsets, mode="sum", per_sample_weights=weights, include_last_offset=True
    )


def add_in_runs(
    table: Tensor,
    rows: np.ndarray,
    bounds: np.ndarray,
    weights: Tensor | None = None,
    run: int = MAX_SEQUENTIAL_TERMS,
) -> Tensor:
    """Each bag's sum, for float32 and float64."""
    counts = bounds[1:] - bounds[:-1]
    if counts.max() <= run:
        return add_bags(table, rows, bounds, weights)
    runs = (counts + run - 1) // run
    ends = np.append(0, runs.cumsum())
    numbers = np.arange(ends[-1])
    cuts = numbers * run + np.repeat(bounds[:-1] - ends[:-1] * run, runs)
    partial = add_bags(table, rows, np.append(cuts, bounds[-1]), weights)
    return add_in_runs(partial, numbers, ends, None, _UPPER_RUN)
