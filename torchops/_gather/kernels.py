"""Which kernel a gather or a scatter runs, and why. The sweep checks the thresholds."""

import math
from functools import partial

import torch

from torchops._core import dtypes
from torchops._core.kernels import Kernel, Table
from torchops._gather import cpu, eager, portable
from torchops._gather.plan import Plan

# Elements of the result. Below this, working out offsets takes longer than torch.gather.
MIN_GATHER_NUMEL = 2**15
# The same in half precision, which torch.gather converts to float32 and back.
MIN_HALF_GATHER_NUMEL = 2**13
# Elements in each read. Narrower ones are not worth an offset each.
MIN_ROW_WIDTH = 8
# Reads by each row. Fewer do not pay for starting a line.
MIN_LINE_READS = 8
# Elements that a row's lines write between them. More than this fall out of the cache.
MAX_STRIDED_OUTPUT = 2**15
# Elements in each write. Narrower ones are not worth a step of Python each.
MIN_COPIED_WIDTH = 128
# Reads in all. With fewer, sorting them for the backward pass costs more than it saves.
MIN_SORTED_READS = 2**16


def _moves_something(plan: Plan) -> bool:
    return 0 not in plan.shape and 0 not in plan.result


def _is_large(plan: Plan) -> bool:
    least = MIN_HALF_GATHER_NUMEL if plan.dtype in dtypes.HALVES else MIN_GATHER_NUMEL
    return math.prod(plan.result) >= least


def _lines_pay(plan: Plan) -> bool:
    if plan.dim == len(plan.shape) - 1 and plan.dtype not in dtypes.HALVES:
        return False  # that is what torch.gather does anyway
    narrow = plan.width < MIN_ROW_WIDTH
    strided = plan.strides[-1] != 1 and plan.reads * plan.width <= MAX_STRIDED_OUTPUT
    return (narrow or strided) and plan.reads >= min(plan.width, MIN_LINE_READS) and _is_large(plan)


def _rows_pay(plan: Plan) -> bool:
    return plan.width >= MIN_ROW_WIDTH and _is_large(plan)


def _sorting_pays(plan: Plan) -> bool:
    rows = math.prod(plan.shape[: plan.dim + plan.depth])
    return _rows_pay(plan) and math.prod(plan.result) >= max(rows, MIN_SORTED_READS) * plan.width


def _gather_can(plan: Plan) -> bool:
    """A complex tensor may be a lazy conjugate, which it would copy whole."""
    plain = plan.dtype in dtypes.COMPUTABLE and not plan.dtype.is_complex
    exact = portable.gradient_dtype(plan) == plan.dtype
    return plain and exact and plan.depth == 1 and not plan.shared


# With one coordinate and a result that is not empty, every eager kernel refuses a bad index.
READ: Table[Plan] = Table(
    "gather",
    Kernel(
        "columns",
        cpu.gather_columns,
        can=lambda plan: (
            _moves_something(plan)
            and plan.depth == 1
            and not plan.grad
            and math.prod(plan.index[: plan.batch_dims]) == 1
        ),
        # index_select has a loop of its own for this case.
        pays=lambda plan: (
            plan.dtype == torch.float32 and plan.dim == 1 and plan.strides == (plan.shape[-1], 1)
        ),
    ),
    Kernel(
        "lines",
        cpu.gather_lines,
        can=lambda plan: _moves_something(plan) and plan.depth == 1 and not plan.grad,
        pays=_lines_pay,
    ),
    Kernel(
        "embedding_bag",
        partial(cpu.gather_rows, sort=True),
        can=lambda plan: _moves_something(plan) and plan.grad and plan.dtype == torch.float32,
        pays=_sorting_pays,
    ),
    Kernel("index_select", cpu.gather_rows, can=_moves_something, pays=_rows_pay),
    # It saves the wide copy of the input that the last resort makes.
    Kernel(
        "wide_backward",
        eager.gather_with_wide_backward,
        routes=("cpu", "eager"),
        can=lambda plan: portable.gradient_dtype(plan) != plan.dtype,
    ),
    Kernel("gather", eager.gather, routes=("cpu", "eager"), can=_gather_can),
    portable=portable.gather_widened,
)

# One table for writes that overwrite and skip nothing, and one for the rest.
OVERWRITE: Table[Plan] = Table(
    "overwrite",
    Kernel("scatter", cpu.scatter, can=_moves_something),
    Kernel("scatter_winners", eager.scatter, routes=("cpu", "eager"), can=_moves_something),
    portable=portable.scatter,
)
COMBINE: Table[Plan] = Table(
    "combine",
    Kernel("scatter", cpu.scatter, can=_moves_something),
    portable=portable.scatter,
)
# In place with a `reduce`, the portable kernel runs.
OVERWRITE_IN_PLACE: Table[Plan] = Table(
    "overwrite in place",
    Kernel(
        "index_copy",
        cpu.copy_rows_,
        can=lambda plan: not plan.grad and math.prod(plan.index[: plan.batch_dims]) == 1,
        pays=lambda plan: plan.width >= MIN_COPIED_WIDTH,
    ),
    Kernel("scatter", cpu.scatter_, can=lambda plan: not plan.grad),
    portable=portable.scatter_,
)
