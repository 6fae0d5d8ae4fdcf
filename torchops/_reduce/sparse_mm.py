"""Maxima and minima of listed rows on the CPU, by ``torch.sparse.mm`` with a ``reduce`` argument.

The input is viewed as a table. A sparse CSR matrix has one row for each group, with a 1 in the
column of each table row that the group keeps. Their product, with a maximum in place of the sum,
reads only the kept rows and copies none of them.
"""

import functools
import math
import threading
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchops._core import private_ops, runtime
from torchops._reduce.bags import as_result, make_bags
from torchops._reduce.groups import Groups
from torchops._reduce.job import Job

# warnings.catch_warnings changes global state, so two threads must not be inside it at once.
_warnings_lock = threading.Lock()


@functools.cache
def _silence_csr_warning() -> None:
    """Use up PyTorch's warning about a process's first CSR tensor, which would puzzle the user."""
    with _warnings_lock, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.zeros(1, 1, device="cpu").to_sparse_csr()


def extreme(job: Job, groups: Groups, input: Tensor, weights: None, center: None) -> Any:
    """Return each group's maximum or minimum, or its first position, or ``NotImplemented``."""
    # With the first setting, the CSR warning cannot be used up. The second demands sorted and
    # distinct columns, which the product does not need and an index may not have.
    if torch.is_warn_always_enabled() or torch.sparse.check_sparse_tensor_invariants.is_enabled():
        return NotImplemented
    _silence_csr_warning()
    table, rows, offsets, positions = make_bags(job, groups, input)
    selection = private_ops.unchecked_csr(
        torch.from_numpy(offsets),
        torch.from_numpy(rows),
        table.new_ones(len(rows)),
        (len(offsets) - 1, len(table)),
    )
    if job.reduction in ("amax", "amin"):
        with runtime.without_autocast(table):
            return as_result(job, torch.sparse.mm(selection, table, job.reduction))
    reduction = "amax" if job.reduction == "argmax" else "amin"
    extremes, winners = private_ops.sparse_mm_winners(selection, table, reduction)
    # Among NaNs the operator picks the last and not the first, and among infinities it picks none.
    if not len(rows) or not math.isfinite(extremes.sum(dtype=job.acc_dtype)):
        return NotImplemented
    # The winner of an empty group lies one past the last entry, where a 0 is appended for it.
    positions_in_group = torch.from_numpy(np.append(positions % job.length, 0))
    return as_result(job, positions_in_group.index_select(0, winners.view(-1)))
