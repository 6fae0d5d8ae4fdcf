"""Accurate sums of listed rows of a table, on the CPU.

A bag is a list of rows to add up: bag ``i`` is ``table[rows[bounds[i] : bounds[i + 1]]]``.
``embedding_bag`` adds a bag's rows one after another, so its rounding error grows with the bag's
length. A long bag is therefore cut into short runs. The runs' sums form a new table, whose bags are
added up in the same way, until every bag is a single run.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from torchops._core.accuracy import MAX_SEQUENTIAL_TERMS

# Partial sums are few, so short runs of them cost little and add almost no rounding error.
_PARTIAL_SUMS_PER_RUN = 16


def add_bags(table: Tensor, rows: np.ndarray, bounds: np.ndarray, weights: Tensor | None) -> Tensor:
    """Return each bag's weighted sum, added in sequence by one call of ``embedding_bag``."""
    indices, offsets = torch.from_numpy(rows), torch.from_numpy(bounds)
    return embedding_bag(
        indices, table, offsets, mode="sum", per_sample_weights=weights, include_last_offset=True
    )


def add_in_runs(
    table: Tensor,
    rows: np.ndarray,
    bounds: np.ndarray,
    weights: Tensor | None = None,
    run_length: int = MAX_SEQUENTIAL_TERMS,
) -> Tensor:
    """Return each bag's weighted sum, added in runs. The table is float32 or float64."""
    bag_lengths = bounds[1:] - bounds[:-1]
    if bag_lengths.max() <= run_length:
        return add_bags(table, rows, bounds, weights)
    runs_per_bag = (bag_lengths + run_length - 1) // run_length
    bounds_in_runs = np.append(0, runs_per_bag.cumsum())
    run_ids = np.arange(bounds_in_runs[-1])
    # A run starts at its bag's start, plus run_length for each earlier run of that bag.
    bag_shifts = bounds[:-1] - bounds_in_runs[:-1] * run_length
    run_starts = run_ids * run_length + np.repeat(bag_shifts, runs_per_bag)
    run_sums = add_bags(table, rows, np.append(run_starts, bounds[-1]), weights)
    return add_in_runs(run_sums, run_ids, bounds_in_runs, run_length=_PARTIAL_SUMS_PER_RUN)
