"""Extremes of listed rows, as the product of a sparse selection matrix and the table."""

import functools
import math
import threading
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchops._core import runtime
from torchops._reduce.bags import make_bags, shaped
from torchops._reduce.groups import Groups
from torchops._reduce.job import Job

_first_use = threading.Lock()


@functools.cache
def _silence_first_notices() -> None:
    """PyTorch warns on the first CSR tensor of a process. Ours are no concern of the user's."""
    with _first_use, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.zeros(1, 1, device="cpu").to_sparse_csr()


def extreme(job: Job, groups: Groups, input: Tensor, *_: None) -> Any:
    # The product needs no sorted or distinct columns, but the checks would.
    if torch.is_warn_always_enabled() or torch.sparse.check_sparse_tensor_invariants.is_enabled():
        return NotImplemented
    _silence_first_notices()
    table, rows, bounds, places = make_bags(job, groups, input)
    selection = runtime.unchecked_csr(
        torch.from_numpy(bounds),
        torch.from_numpy(rows),
        table.new_ones(len(rows)),
        (len(bounds) - 1, len(table)),
    )
    if job.how in ("amax", "amin"):
        with runtime.without_autocast(table):
            return shaped(job, torch.sparse.mm(selection, table, job.how))
    how = "amax" if job.how == "argmax" else "amin"
    values, winners = runtime.sparse_mm_winners(selection, table, how)
    # Among NaNs it picks the last, and among infinities none.
    if not len(rows) or not math.isfinite(values.sum(dtype=job.acc_dtype)):
        return NotImplemented
    positions = torch.from_numpy(np.append(places % job.length, 0))  # the last is for an empty bag
    return shaped(job, positions.index_select(0, winners.view(-1)))
