"""The one place that chooses between the portable and the tuned code.

Each function returns the module to call; both have the same signatures and give the same answers.
The thresholds are where the two routes cross in ``python -m benchmarks.sweep``.
"""

from collections.abc import Sequence
from types import ModuleType
from typing import Literal

from torch import Tensor

from torchops import _runtime, _shapes
from torchops._cpu import indexing as cpu_indexing
from torchops._cpu import padding as cpu_padding
from torchops._cpu import pooling as cpu_pooling
from torchops._cpu import windows as cpu_windows
from torchops._portable import indexing, padding, pooling, windows

# Tests and the sweep set this to override the thresholds. It never overrides what is possible.
forced: Literal["portable", "tuned"] | None = None

# Elements of the input. Below this, planning takes longer than a plain pass over the padding.
_POOL_ELEMENTS = 2**15
# Elements of the result. Below this, working out offsets takes longer than torch.gather.
_GATHER_ELEMENTS = 2**16
# Elements that lie together in memory. Narrower rows are not worth a memcpy each.
_GATHER_WIDTH = 8


def _tuned(wins: bool, input: Tensor, *others: Tensor | None) -> bool:
    if not (wins if forced is None else forced == "tuned"):
        return False
    if not _runtime.is_tunable(input) or input.numel() == 0:
        return False
    return all([other is None or _runtime.is_tunable(other) for other in others])


def _at_least(shape: _shapes.Shape, elements: int) -> bool:
    # Comparing a symbolic size would tie the graph to one side of the threshold.
    return not _runtime.is_traced() and _shapes.product(shape) >= elements


def _wide(input: Tensor, first: int, shape: _shapes.Shape) -> bool:
    """Whether a block of this shape from dim ``first`` on is made of long enough runs."""
    run = 1
    for dim in range(input.ndim - 1, first - 1, -1):
        if shape[dim] > 1 and input.stride(dim) != run:
            break
        run *= shape[dim]
    return run >= _GATHER_WIDTH


def for_pool(input: Tensor, mask: Tensor | None, weights: Tensor | None = None) -> ModuleType:
    wins = _at_least(input.shape, _POOL_ELEMENTS)
    return cpu_pooling if _tuned(wins, input, mask, weights) and not input.is_complex() else pooling


def for_gather(
    input: Tensor, coordinates: Sequence[Tensor], plan: _shapes.GatherPlan
) -> ModuleType:
    wins = _at_least(plan.result, _GATHER_ELEMENTS) and _wide(
        input, plan.dim + len(coordinates), input.shape
    )
    return cpu_indexing if _tuned(wins, input, *coordinates) and 0 not in plan.result else indexing


def for_scatter(input: Tensor, index: Tensor, updates: Tensor) -> ModuleType:
    return cpu_indexing if _tuned(True, input, index, updates) else indexing


def for_windows(input: Tensor, starts: Sequence[Tensor], result: _shapes.Shape) -> ModuleType:
    wins = _at_least(result, _GATHER_ELEMENTS) and _wide(input, 1, result)
    return cpu_windows if _tuned(wins, input, *starts) and 0 not in result else windows


def for_stack(elements: Sequence[Tensor]) -> ModuleType:
    # The elements share a device, and what surrounds the call is the same for all of them.
    tuned = forced != "portable" and _runtime.is_tunable(elements[0])
    return cpu_padding if tuned else padding
