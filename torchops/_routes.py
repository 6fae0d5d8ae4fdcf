"""The one place that chooses between the portable and the tuned code.

Each ``for_`` function returns the module to call; both have the same signatures and answers.
The thresholds are where the two routes cross in ``python -m benchmarks.sweep``.
"""

import math
from collections.abc import Sequence
from types import ModuleType
from typing import Literal

from torch import Tensor

from torchops import _dtypes, _runtime
from torchops._cpu import blocks
from torchops._cpu import indexing as cpu_indexing
from torchops._cpu import padding as cpu_padding
from torchops._cpu import pooling as cpu_pooling
from torchops._cpu import windows as cpu_windows
from torchops._portable import indexing, padding, pooling, windows
from torchops._shapes import Dims, GatherPlan, Shape

# Tests and the sweep set this to override the thresholds. It never overrides what is possible.
forced: Literal["portable", "tuned"] | None = None

# Elements of the input. Below this, an autograd.Function costs more than it saves.
_POOL_GRAD_ELEMENTS = 2**16
# Elements of the result. Below this, working out offsets takes longer than torch.gather.
_GATHER_ELEMENTS = 2**15
# The same in half precision, which torch.gather converts to float32 and back.
_HALF_GATHER_ELEMENTS = 2**13


def _can_tune(input: Tensor, *others: Tensor | None) -> bool:
    # This comes before any threshold: comparing a symbolic size would tie a graph to one side.
    return forced != "portable" and _runtime.is_tunable(input, *others) and input.numel() > 0


def for_pool(input: Tensor, mask: Tensor | None, weights: Tensor | None = None) -> ModuleType:
    if not _can_tune(input, mask, weights) or input.is_complex():
        return pooling
    records = _runtime.records_grad(input) or _runtime.records_grad(weights)
    return cpu_pooling if forced or not records or input.numel() >= _POOL_GRAD_ELEMENTS else pooling


def takes_plain_mean(input: Tensor, dims: Dims) -> bool:
    """Whether an average without a mask may be left to ``torch.mean``."""
    # On half precision, the CPU's mean first makes a float32 copy of the whole input.
    copies = input.dtype in _dtypes.HALVES and input.is_cpu
    if copies and not (_can_tune(input) and input.numel() <= blocks.BLOCK):
        return False
    return pooling.sums_well(input, dims)


def for_gather(input: Tensor, coordinates: Sequence[Tensor], plan: GatherPlan) -> ModuleType:
    if not _can_tune(input, *coordinates) or 0 in plan.result:
        return indexing
    if forced:
        return cpu_indexing
    least = _HALF_GATHER_ELEMENTS if input.dtype in _dtypes.HALVES else _GATHER_ELEMENTS
    if math.prod(plan.result) < least:
        return indexing
    # A backward pass, or a read at several coordinates, works out an offset for each row.
    by_rows = len(coordinates) > 1 or _runtime.records_grad(input)
    width = math.prod(input.shape[plan.dim + len(coordinates) :])
    return indexing if by_rows and width < cpu_indexing.WIDE_ROW else cpu_indexing


def for_scatter(input: Tensor, index: Tensor, updates: Tensor) -> ModuleType:
    return cpu_indexing if _can_tune(input, index, updates) else indexing


def for_windows(
    input: Tensor, starts: Sequence[Tensor], sizes: Shape, updates: Tensor | None = None
) -> ModuleType:
    if not _can_tune(input, updates, *starts) or 0 in sizes:
        return windows
    writes_grad = updates is not None and (
        _runtime.records_grad(input) or _runtime.records_grad(updates)
    )
    return windows if writes_grad else cpu_windows


def for_stack(elements: Sequence[Tensor]) -> ModuleType:
    # The elements share a device, and what surrounds the call is the same for all of them.
    tuned = forced != "portable" and _runtime.is_tunable(elements[0])
    return cpu_padding if tuned else padding
