"""Which kernel reads or writes windows that lie inside the input, and why.

Windows that overhang are read by the gathers' kernels, and written by the portable one.
"""

import math

from torchops._core import dtypes
from torchops._core.kernels import Kernel, Table
from torchops._slices import any_device, cpu, portable
from torchops._slices.plan import WindowPlan

# With fewer elements than these in all windows, working out offsets takes longer than a gather or
# a scatter does.
MIN_READ_NUMEL = 2**13
MIN_WRITE_NUMEL = 2**16
# index_select shares rows among threads only if they have fewer elements than this. Larger windows
# are read in pieces, where each piece is wide enough to be worth an offset.
MAX_PARALLEL_ROW = 2**15
MIN_PIECE_WIDTH = 64
# No single copy can move a window with gaps in memory, so it is read in pieces of at least this
# many elements.
MIN_GAPPED_WIDTH = 8


def _moves_something(plan: WindowPlan) -> bool:
    return 0 not in plan.window and plan.count != 0


def _can_copy_blocks(plan: WindowPlan) -> bool:
    """Return whether windows may be copied as blocks of memory.

    The backward pass of such a copy writes each window's gradient and adds nothing up. So a call
    that needs a gradient may have only one window in each row.
    """
    return _moves_something(plan) and not (plan.needs_grad and plan.count is not None)


def _is_one_dim(plan: WindowPlan) -> bool:
    return len(plan.dims) == 1 and plan.count is None and _moves_something(plan)


def _pieces_pay(plan: WindowPlan) -> bool:
    """Return whether windows are so large, or so broken up in memory, that pieces are faster."""
    width = math.prod(plan.window[2:])
    large = plan.window[1] * width >= MAX_PARALLEL_ROW and width >= MIN_PIECE_WIDTH
    gaps = plan.dims == (1,) and plan.strides[1] != width and width >= MIN_GAPPED_WIDTH
    return (large or (gaps and math.prod(plan.window) >= MIN_READ_NUMEL)) and plan.strides[-1] == 1


READ: Table[WindowPlan] = Table(
    "read windows",
    Kernel("pieces", cpu.read_pieces, can=_can_copy_blocks, pays=_pieces_pay),
    Kernel(
        "index_select",
        cpu.read,
        can=_can_copy_blocks,
        pays=lambda plan: not _is_one_dim(plan) or math.prod(plan.window) >= MIN_READ_NUMEL,
    ),
    Kernel(
        "gather",
        any_device.read,
        can=lambda plan: _is_one_dim(plan) and plan.dtype not in dtypes.STORAGE_ONLY,
    ),
    portable=portable.read,
)

WRITE: Table[WindowPlan] = Table(
    "write windows",
    Kernel(
        "index_copy",
        cpu.write,
        can=lambda plan: _moves_something(plan) and not plan.needs_grad,
        pays=lambda plan: len(plan.dims) > 1 or math.prod(plan.window) >= MIN_WRITE_NUMEL,
    ),
    Kernel(
        "index_put", cpu.write_one_dim, can=lambda plan: _is_one_dim(plan) and not plan.needs_grad
    ),
    Kernel(
        "scatter_windows",
        any_device.write,
        routes=("cpu", "device"),
        # A complex tensor may be a lazy conjugate, which scatter_ would copy whole.
        can=lambda plan: _is_one_dim(plan) and not plan.needs_grad and not plan.dtype.is_complex,
    ),
    portable=portable.write,
)
