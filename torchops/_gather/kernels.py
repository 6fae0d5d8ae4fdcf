"""Which kernel a gather or a scatter runs, and why.

``benchmarks/sweep.py`` checks the thresholds.
"""

import math
from functools import partial

import torch

from torchops._core import dtypes, runtime
from torchops._core.kernels import Kernel, Table
from torchops._gather import any_device, cpu, portable
from torchops._gather.plan import GatherPlan

# For a result with fewer elements than this, working out offsets takes longer than torch.gather.
MIN_GATHER_NUMEL = 2**15
# The limit is lower in half precision, which torch.gather converts to float32 and back.
MIN_HALF_GATHER_NUMEL = 2**13
# A read of fewer elements than this is not worth an offset of its own.
MIN_ROW_WIDTH = 8
# With fewer reads than this in each row, gathering along the last dim does not pay for its start.
MIN_LINE_READS = 8
# If a row's result has more elements than this, strided writes to it fall out of the cache.
MAX_STRIDED_OUTPUT = 2**15
# A write of fewer elements than this is not worth a step of Python.
MIN_COPIED_WIDTH = 128
# With fewer reads than this, sorting them for the backward pass costs more than it saves.
MIN_SORTED_READS = 2**16


def _moves_something(plan: GatherPlan) -> bool:
    return 0 not in plan.shape and 0 not in plan.result


def _is_large(plan: GatherPlan) -> bool:
    least = MIN_HALF_GATHER_NUMEL if plan.dtype in dtypes.HALVES else MIN_GATHER_NUMEL
    return math.prod(plan.result) >= least


def _lines_pay(plan: GatherPlan) -> bool:
    """Return whether the reads are so narrow or strided that a gather on the last dim is faster."""
    if plan.dim == len(plan.shape) - 1 and plan.dtype not in dtypes.HALVES:
        return False  # The plain gather already runs along the last dim.
    narrow = plan.width < MIN_ROW_WIDTH
    strided = plan.strides[-1] != 1 and plan.reads * plan.width <= MAX_STRIDED_OUTPUT
    return (narrow or strided) and plan.reads >= min(plan.width, MIN_LINE_READS) and _is_large(plan)


def _rows_pay(plan: GatherPlan) -> bool:
    return plan.width >= MIN_ROW_WIDTH and _is_large(plan)


def _sorting_pays(plan: GatherPlan) -> bool:
    rows = math.prod(plan.shape[: plan.dim + plan.depth])
    return _rows_pay(plan) and math.prod(plan.result) >= max(rows, MIN_SORTED_READS) * plan.width


def _winners_can(plan: GatherPlan) -> bool:
    """Return whether the ``scatter_winners`` kernel is right for the call.

    It is wrong in forward mode, where writes that collide would have different tangents.
    """
    only_backward = runtime.in_torch_compile() and not runtime.is_transformed()
    return (plan.route != "traced" or only_backward) and _moves_something(plan)


# With one coordinate and a result that is not empty, every eager kernel refuses a bad index.
READ: Table[GatherPlan] = Table(
    "gather",
    Kernel(
        "lines",
        cpu.gather_lines,
        can=lambda plan: _moves_something(plan) and plan.depth == 1 and not plan.needs_grad,
        pays=_lines_pay,
    ),
    Kernel(
        "embedding_bag",
        partial(cpu.gather_rows, sort=True),
        can=lambda plan: _moves_something(plan) and plan.needs_grad and plan.dtype == torch.float32,
        pays=_sorting_pays,
    ),
    Kernel("index_select", cpu.gather_rows, can=_moves_something, pays=_rows_pay),
    # This kernel saves the wide copy that the portable one makes.
    Kernel(
        "wide_backward",
        any_device.gather_with_wide_backward,
        routes=("cpu", "device"),
        can=lambda plan: portable.gradient_dtype(plan) != plan.dtype,
    ),
    portable=portable.gather_widened,
)

# OVERWRITE serves writes that have no `reduce` and skip nothing. COMBINE serves the rest.
OVERWRITE: Table[GatherPlan] = Table(
    "overwrite",
    Kernel("scatter", cpu.scatter, can=_moves_something),
    # This kernel saves the second copy that the portable one makes to cut its spare place off.
    Kernel(
        "scatter_winners", any_device.scatter, routes=("cpu", "device", "traced"), can=_winners_can
    ),
    portable=portable.scatter,
)
COMBINE: Table[GatherPlan] = Table(
    "combine",
    Kernel("scatter", cpu.scatter, can=_moves_something),
    portable=portable.scatter,
)
# In place with a `reduce`, the portable kernel runs.
OVERWRITE_IN_PLACE: Table[GatherPlan] = Table(
    "overwrite in place",
    Kernel(
        "index_copy",
        cpu.copy_rows_,
        can=lambda plan: not plan.needs_grad and math.prod(plan.index[: plan.batch_dims]) == 1,
        pays=lambda plan: plan.width >= MIN_COPIED_WIDTH,
    ),
    Kernel("scatter", cpu.scatter_, can=lambda plan: not plan.needs_grad),
    portable=portable.scatter_,
)
