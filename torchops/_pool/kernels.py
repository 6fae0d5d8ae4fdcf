"""Which kernel each reduction of a pool runs, and why. The sweep checks the thresholds.

An average is ``SUM``. A variance adds ``MOMENTS``. A log-sum-exp is ``EXTREME`` and ``EXP_SUM``.
A maximum is ``EXTREME``, or ``ARG_EXTREME`` if it needs a gradient or its position. Over segments,
the tables named ``SEGMENT_`` stand in. A kernel that has to redo its work calls the next by name.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from torchops._core import dtypes, runtime, shapes
from torchops._core.kernels import Kernel, Table
from torchops._pool import (
    additive,
    bags,
    blocks,
    bmm,
    direct,
    lean,
    listed,
    portable,
    scatter,
    statistics,
)
from torchops._pool.groups import Groups, Terms
from torchops._pool.plan import Plan

# Up to this many elements, the way with the fewest operator calls is the fastest.
SMALL_INPUT_NUMEL = 2**15
# With fewer channels, listing the kept rows costs more than reading the padding does.
MIN_LISTED_CHANNELS = 16
# From this many elements on, listing pays against bmm for a sum, and against blocks for the others.
MIN_BAG_NUMEL = 2**18
MIN_HALF_BAG_NUMEL = 2**16
MIN_SPARSE_NUMEL = 2**16
# The sparse product sets up more slowly than embedding_bag, and reads wide rows faster.
MIN_SPARSE_SUM_NUMEL = 2**22
MIN_SPARSE_SUM_WIDTH = 2**8
# Sorting unordered ids pays from this many elements on.
MIN_LISTED_SEGMENTS_NUMEL = 2**12
# Over narrower rows, scatter_reduce beats the sparse product.
MIN_SPARSE_WIDTH = 4
# With fewer channels, or more runs, blocks beat bmm.
MIN_BMM_CHANNELS = 4
MAX_BMM_RUNS = 32
# bmm multiplies smaller matrices one value at a time. Blocks then win, unless their rows are too
# short for vectors too.
MIN_BMM_MATRIX_NUMEL = 400
# Under torch.compile, a smaller input is summed faster than an operator of ours is called.
MIN_OPERATOR_NUMEL = 2**18

Direct: TypeAlias = Callable[[Tensor, Any, Plan], Tensor | None]
Sum: TypeAlias = Callable[[Groups, bool], Tensor]
Centered: TypeAlias = Callable[[Groups, Tensor, Terms], list[Tensor]]
Extreme: TypeAlias = Callable[[Groups, bool], Tensor]


def _is_real(plan: Plan) -> bool:
    return plan.numel > 0 and not plan.wide.is_complex


def _is_native(plan: Plan) -> bool:
    """Whether the input is floating, and is added up in its own dtype."""
    return plan.dtype == plan.wide and plan.dtype.is_floating_point


def _is_rounded_half(plan: Plan) -> bool:
    return plan.dtype in dtypes.HALVES and plan.may_round and plan.weights is None


def _sparse_sum_pays(plan: Plan) -> bool:
    if plan.dtype == torch.float64:  # in which embedding_bag runs on one thread
        return plan.numel >= MIN_BAG_NUMEL
    return _listing_pays(plan, MIN_SPARSE_SUM_NUMEL, MIN_SPARSE_SUM_WIDTH)


def _can_list_native_sum(plan: Plan) -> bool:
    return _is_native(plan) and plan.rows is not None


def _can_list_sum(plan: Plan) -> bool:
    return (_is_native(plan) or _is_rounded_half(plan)) and plan.rows is not None


def _masked_listing_pays(plan: Plan) -> bool:
    if plan.dtype in dtypes.HALVES:
        return plan.length <= listed.MAX_HALF_TERMS and _listing_pays(plan, MIN_HALF_BAG_NUMEL)
    return _is_selective(plan) and _listing_pays(plan, MIN_BAG_NUMEL)


def _has_rows(plan: Plan) -> bool:
    return plan.dtype.is_floating_point and plan.rows is not None


def _is_large(plan: Plan) -> bool:
    return plan.numel > SMALL_INPUT_NUMEL


def _is_selective(plan: Plan) -> bool:
    return plan.mask is not None or plan.weights is not None


def _listing_pays(plan: Plan, numel: int, width: int = MIN_LISTED_CHANNELS) -> bool:
    return plan.numel >= numel and plan.rows is not None and plan.rows.width >= width


def _bmm_pays(plan: Plan) -> bool:
    if not _is_large(plan) or plan.matrices is None:
        return False
    (_, length, channels), across = plan.matrices.shape, plan.matrices.strides[2]
    if length * channels < MIN_BMM_MATRIX_NUMEL and channels >= bmm.LANES and across == 1:
        return False
    short = length <= bmm.run_length(plan.matrices) * MAX_BMM_RUNS
    return short and channels >= MIN_BMM_CHANNELS


def _bmm_can(plan: Plan) -> bool:
    if not (_is_native(plan) and _is_selective(plan)) or plan.matrices is None:
        return False
    # The runs' results are added in sequence too.
    return plan.length <= bmm.run_length(plan.matrices) * bags.MAX_SEQUENTIAL_TERMS // 2


def _would_copy(plan: Plan) -> bool:
    """Whether the portable sum would make a temporary that is worth avoiding."""
    if _is_selective(plan):
        return _is_large(plan)
    return plan.dtype != plan.wide and plan.numel > blocks.BLOCK_NUMEL


def _is_one_masked_dim(plan: Plan) -> bool:
    return plan.segments is None and len(plan.dims) == 1


def _is_compiled_cpu_sum(plan: Plan) -> bool:
    plain = plan.device.type == "cpu" and plan.mask is not None and plan.weights is None
    return plain and plan.dtype == plan.wide == torch.float32 and runtime.may_call_operator()


def _is_usual_batch(plan: Plan) -> bool:
    """Whether the input is a contiguous ``(B, T, C)`` with a ``(B, T)`` mask, pooled over ``T``."""
    if plan.dims != (1,) or len(plan.shape) != 3 or 0 in plan.shape:
        return False
    rows, length, channels = plan.shape
    return plan.mask == [rows, length, 1] and plan.strides == (length * channels, channels, 1)


def _direct_mean_can(plan: Plan) -> bool:
    floating = plan.dtype.is_floating_point
    return _is_usual_batch(plan) and floating and plan.shape[1] <= bags.MAX_SEQUENTIAL_TERMS


def _direct_mean_pays(plan: Plan) -> bool:
    numel, (*_, length, channels) = math.prod(plan.shape), (1, 1, *plan.shape)
    if plan.dtype in dtypes.HALVES:
        return numel < MIN_HALF_BAG_NUMEL
    wide = channels >= MIN_BMM_CHANNELS and length * channels >= MIN_BMM_MATRIX_NUMEL
    return numel < (MIN_BAG_NUMEL if wide else SMALL_INPUT_NUMEL)


def _operator_pays(plan: Plan) -> bool:
    small = runtime.is_compiled() and runtime.is_surely(
        shapes.product(plan.shape) < MIN_OPERATOR_NUMEL
    )
    return not small


def _is_unmasked(plan: Plan) -> bool:
    return plan.mask is None and 0 not in plan.shape


def _unmasked_mean_can(plan: Plan) -> bool:
    accurate = shapes.are_flat(plan.shape, plan.strides, plan.dims)
    return _is_unmasked(plan) and plan.dtype.is_floating_point and accurate


def _direct_extreme(name: str, masked: Direct, unmasked: Direct) -> Table[Plan]:
    return Table(
        name,
        Kernel(
            "direct",
            masked,
            can=lambda plan: _is_usual_batch(plan) and plan.dtype.is_floating_point,
            pays=lambda plan: math.prod(plan.shape) < MIN_SPARSE_NUMEL,
        ),
        Kernel("unmasked", unmasked, can=_is_unmasked),
        portable=lambda *_: None,
    )


def _direct_end_can(plan: Plan) -> bool:
    return _is_usual_batch(plan) and plan.dtype not in dtypes.STORAGE_ONLY


# Tried first, for a CPU call with no gradient and no argument but a mask and `dim`.
DIRECT: dict[object, Table[Plan]] = {
    statistics.mean: Table(
        "direct mean",
        Kernel("direct", direct.mean, can=_direct_mean_can, pays=_direct_mean_pays),
        Kernel(
            "unmasked",
            direct.unmasked_mean,
            can=_unmasked_mean_can,
            pays=lambda plan: not _would_copy(plan),
        ),
        portable=lambda *_: None,
    ),
    statistics.maximum: _direct_extreme("direct maximum", direct.maximum, direct.unmasked_maximum),
    statistics.minimum: _direct_extreme("direct minimum", direct.minimum, direct.unmasked_minimum),
    statistics.first: Table(
        "direct first",
        Kernel("direct", direct.first, can=_direct_end_can),
        portable=lambda *_: None,
    ),
    statistics.last: Table(
        "direct last", Kernel("direct", direct.last, can=_direct_end_can), portable=lambda *_: None
    ),
}

SUM: Table[Plan] = Table(
    "sum",
    Kernel(
        "sparse_mm",
        listed.total_by_sparse_mm,
        can=_can_list_native_sum,
        pays=lambda plan: _masked_listing_pays(plan) and _sparse_sum_pays(plan),
    ),
    Kernel("embedding_bag", listed.total, can=_can_list_sum, pays=_masked_listing_pays),
    Kernel("bmm", bmm.total, can=_bmm_can, pays=_bmm_pays),
    Kernel(
        "widened",
        blocks.widened_total,
        can=lambda p: _is_real(p) and p.dtype != p.wide and p.wide.is_floating_point,
        pays=lambda plan: _would_copy(plan) and plan.numel >= MIN_HALF_BAG_NUMEL,
    ),
    Kernel("blocks", blocks.total, can=_is_real, pays=_would_copy),
    Kernel(
        "lean",
        lean.total,
        routes=("cpu", "eager"),
        can=lambda p: (
            _is_real(p) and p.dtype.is_floating_point and p.weights is None and p.mask is not None
        ),
        pays=lambda plan: plan.device.type != "cpu",
    ),
    # Inductor needs float64 to add accurately, which makes it slower than the kernels above.
    Kernel(
        "operator",
        listed.total_by_operator,
        routes=("traced",),
        can=_is_compiled_cpu_sum,
        pays=_operator_pays,
    ),
    portable=portable.total,
)

COUNT: Table[Plan] = Table(
    "count",
    Kernel(
        "blocks",
        blocks.count,
        pays=lambda plan: math.prod(plan.mask or ()) > 2 * SMALL_INPUT_NUMEL,
    ),
    portable=portable.count,
)

MOMENTS: Table[Plan] = Table(
    "moments",
    Kernel("blocks", blocks.centered_sums, can=_is_real, pays=_is_large),
    Kernel(
        "lean",
        lean.moments,
        routes=("cpu", "eager"),
        can=lambda p: p.weights is None and (p.dtype in dtypes.HALVES or _is_native(p)),
        pays=lambda plan: plan.device.type != "cpu",
    ),
    portable=Groups.centered_sums,
)

EXP_SUM: Table[Plan] = Table(
    "exp sum",
    Kernel("blocks", blocks.centered_sums, can=_is_real, pays=_is_large),
    portable=Groups.centered_sums,
)

EXTREME: Table[Plan] = Table(
    "extreme",
    Kernel(
        "sparse_mm",
        listed.extreme,
        can=_has_rows,
        pays=lambda plan: plan.mask is not None and _listing_pays(plan, MIN_SPARSE_NUMEL),
    ),
    Kernel(
        "blocks", blocks.extreme, pays=lambda p: p.mask is not None and p.numel >= MIN_SPARSE_NUMEL
    ),
    portable=portable.extreme,
)

ARG_EXTREME: Table[Plan] = Table(
    "arg extreme",
    Kernel("blocks", blocks.arg_extreme, pays=_is_large),
    portable=portable.arg_extreme,
)

SOFTMAX: Table[Plan] = Table(
    "softmax",
    Kernel("additive", additive.softmax, can=_is_one_masked_dim, pays=_is_large),
    Kernel("lean", lean.softmax, routes=("cpu", "eager"), can=_is_one_masked_dim),
    portable=statistics.softmax,
)


def _sorting_pays(plan: Plan) -> bool:
    return plan.numel >= MIN_LISTED_SEGMENTS_NUMEL


SEGMENT_SUM: Table[Plan] = Table(
    "segment sum",
    Kernel("sparse_mm", listed.total_by_sparse_mm, can=_can_list_native_sum, pays=_sparse_sum_pays),
    Kernel("embedding_bag", listed.total, can=_can_list_sum, pays=_sorting_pays),
    Kernel("blocks", scatter.total_in_blocks, can=_is_real, pays=_is_large),
    portable=scatter.total,
)

SEGMENT_CENTERED: Table[Plan] = Table(
    "segment moments and exp sum",
    Kernel("blocks", scatter.centered_sums_in_blocks, can=_is_real, pays=_is_large),
    portable=Groups.centered_sums,
)

SEGMENT_EXTREME: Table[Plan] = Table(
    "segment extreme",
    Kernel(
        "sparse_mm",
        listed.extreme,
        can=_has_rows,
        pays=lambda plan: _sorting_pays(plan) and plan.numel >= MIN_SPARSE_WIDTH * plan.length,
    ),
    portable=scatter.extreme,
)

SEGMENT_ARG_EXTREME: Table[Plan] = Table(
    "segment arg extreme",
    Kernel("sparse_mm", listed.arg_extreme, can=_has_rows, pays=_sorting_pays),
    portable=scatter.arg_extreme,
)


class Reductions(NamedTuple):
    sum: Table[Plan]
    moments: Table[Plan]
    exp_sum: Table[Plan]
    extreme: Table[Plan]
    arg_extreme: Table[Plan]


OVER_MASKS = Reductions(SUM, MOMENTS, EXP_SUM, EXTREME, ARG_EXTREME)
OVER_SEGMENTS = Reductions(
    SEGMENT_SUM, SEGMENT_CENTERED, SEGMENT_CENTERED, SEGMENT_EXTREME, SEGMENT_ARG_EXTREME
)
