"""Which kernel a job runs, and why. ``python tasks.py sweep --kernels`` checks the thresholds.

A kernel takes ``(job, groups, input, weights, center)``, or for "fill" and for the jobs that are
whole ops, that job's own arguments after the input.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from torchops._core import dtypes, runtime, shapes
from torchops._core.kernels import Kernel, Table
from torchops._core.runtime import Route
from torchops._reduce import (
    bitwise,
    blocks,
    bmm,
    embedding_bag,
    few_launches,
    listed_blocks,
    reference,
    small_input,
    softmax,
    sparse_mm,
)
from torchops._reduce.job import MOMENTS, Job, is_constant

# Up to this many elements, the way with the fewest operator calls is the fastest.
SMALL_INPUT_NUMEL = 2**15
# With fewer channels, listing the kept rows costs more than reading the padding does.
MIN_LISTED_CHANNELS = 16
# From this many elements on, listing pays against bmm for a sum, and against blocks for the others.
MIN_BAG_NUMEL = 2**18
MIN_HALF_BAG_NUMEL = 2**16
MIN_SPARSE_NUMEL = 2**16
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
# From this many elements on, integer arithmetic beats `where`. A gradient or a value other than 0
# needs a large input.
MIN_BITWISE_NUMEL = 2**13
# Under torch.compile, a smaller input is summed faster than an operator of ours is called.
MIN_OPERATOR_NUMEL = 2**18

SUMS, EXTREMES, POSITIONS = ("sum", "mean"), ("amax", "amin"), ("argmax", "argmin")


def _is_native(job: Job) -> bool:
    """Whether the input is floating, and is added up in its own dtype."""
    return job.dtype == job.acc_dtype and job.dtype.is_floating_point


def _is_large(job: Job) -> bool:
    return job.numel > SMALL_INPUT_NUMEL


def _is_selective(job: Job) -> bool:
    return job.mask is not None or job.weights is not None


def _is_usual_batch(job: Job) -> bool:
    """Whether the input is a contiguous ``(B, T, C)`` with a ``(B, T)`` mask, pooled over ``T``."""
    if job.dims != (1,) or len(job.shape) != 3 or job.segments is not None:
        return False
    rows, length, channels = job.shape
    return job.mask == (rows, length, 1) and job.strides == (length * channels, channels, 1)


def _small_mean_can(job: Job) -> bool:
    short = job.length <= embedding_bag.MAX_SEQUENTIAL_TERMS
    return _is_usual_batch(job) and job.dtype.is_floating_point and short


def _small_mean_pays(job: Job) -> bool:
    if job.dtype in dtypes.HALVES:
        return job.numel < MIN_HALF_BAG_NUMEL
    wide = job.shape[-1] >= MIN_BMM_CHANNELS and job.length * job.shape[-1] >= MIN_BMM_MATRIX_NUMEL
    return job.numel < (MIN_BAG_NUMEL if wide else SMALL_INPUT_NUMEL)


def _listing_pays(job: Job, numel: int, segment_width: int = 1) -> bool:
    if job.segments is None:
        return job.numel >= numel and job.rows.width >= MIN_LISTED_CHANNELS
    if job.numel < MIN_LISTED_SEGMENTS_NUMEL:
        return False
    repeats = job.numel > job.rows.width * math.prod(job.segments)
    return job.rows.width >= max(segment_width, MIN_SPARSE_WIDTH if repeats else 1)


def _bag_can(job: Job) -> bool:
    half = job.dtype in dtypes.HALVES and job.output_in_input_dtype and job.weights is None
    plain = job.terms is None and (_is_native(job) or half)
    return plain and is_constant(job.weights, job.rows.channels)


def _bag_pays(job: Job) -> bool:
    if job.segments is None and job.dtype in dtypes.HALVES:
        return job.length <= embedding_bag.MAX_HALF_TERMS and _listing_pays(job, MIN_HALF_BAG_NUMEL)
    return (job.segments is not None or _is_selective(job)) and _listing_pays(job, MIN_BAG_NUMEL)


def _bmm_can(job: Job) -> bool:
    if not (job.terms is None and _is_native(job) and _is_selective(job)) or job.matrices is None:
        return False
    # The runs' results are added in sequence too.
    return job.length <= bmm.run_length(job.matrices) * embedding_bag.MAX_SEQUENTIAL_TERMS // 2


def _bmm_pays(job: Job) -> bool:
    if not _is_large(job) or job.matrices is None:
        return False
    (_, length, channels), across = job.matrices.shape, job.matrices.strides[2]
    if length * channels < MIN_BMM_MATRIX_NUMEL and channels >= bmm.LANES and across == 1:
        return False
    return length <= bmm.run_length(job.matrices) * MAX_BMM_RUNS and channels >= MIN_BMM_CHANNELS


def _sparse_pays(job: Job) -> bool:
    if job.segments is None and (job.mask is None or job.how in POSITIONS):
        return False
    return _listing_pays(job, MIN_SPARSE_NUMEL, MIN_SPARSE_WIDTH if job.how in EXTREMES else 1)


def _blocks_pay(job: Job) -> bool:
    """Whether the reference would make a temporary that is worth avoiding."""
    if _is_selective(job) or job.terms is not None or job.how in POSITIONS:
        return _is_large(job)
    return job.how in SUMS and job.dtype != job.acc_dtype and job.numel > 4 * blocks.BLOCK_NUMEL


def _bitwise_pays(job: Job) -> bool:
    # A broadcast gradient may be smaller than the mask.
    numel = math.prod(map(max, job.shape, job.mask or job.shape))
    return numel >= (SMALL_INPUT_NUMEL if job.grad else MIN_BITWISE_NUMEL)


def _on_accelerator(job: Job) -> bool:
    return job.device.type != "cpu"


def _is_padded_float(job: Job) -> bool:
    return job.segments is None and job.weights is None and job.dtype.is_floating_point


def _half_moments_can(job: Job) -> bool:
    exact_count = job.length <= 2**24  # var_mean counts in float32
    half = job.dtype in dtypes.HALVES
    return _is_padded_float(job) and job.terms is MOMENTS and half and exact_count


def _operator_can(job: Job) -> bool:
    plain = job.device.type == "cpu" and job.mask is not None and job.terms is None
    single = _is_padded_float(job) and job.dtype == job.acc_dtype == torch.float32
    return plain and single and runtime.may_call_operator()


def _operator_pays(job: Job) -> bool:
    return runtime.is_compiled() and not runtime.is_surely(
        shapes.product(job.shape) < MIN_OPERATOR_NUMEL
    )


def _by_operator(job: Job, groups: Any, input: torch.Tensor, *_: None) -> torch.Tensor:
    return torch.ops.torchops._masked_sum(input, groups.mask(), job.dims, job.how == "mean")


def _row(
    name: str,
    run: Callable[..., Any],
    hows: tuple[str, ...],
    can: Callable[[Job], bool],
    pays: Callable[[Job], bool] = lambda job: True,
    routes: tuple[Route, ...] = ("cpu",),
) -> Kernel[Job]:
    def serves(job: Job) -> bool:
        return job.how in hows and (job.route == "traced" or 0 not in (*job.shape, *job.reduced))

    return Kernel(
        name, run, routes, lambda j: serves(j) and can(j), lambda j: serves(j) and pays(j)
    )


_EAGER: tuple[Route, ...] = ("cpu", "eager")

TABLE: Table[Job] = Table(
    "reduce",
    _row("small_mean", small_input.mean, ("mean",), _small_mean_can, _small_mean_pays),
    _row(
        "small_extreme",
        small_input.extreme,
        EXTREMES,
        can=lambda job: _is_usual_batch(job) and job.dtype.is_floating_point,
        pays=lambda job: job.numel < MIN_SPARSE_NUMEL,
    ),
    _row(
        "small_end",
        small_input.end,
        ("first", "last"),
        can=lambda j: _is_usual_batch(j) and not j.grad and j.dtype not in dtypes.STORAGE_ONLY,
    ),
    _row("embedding_bag", embedding_bag.total, SUMS, _bag_can, _bag_pays),
    _row("bmm", bmm.total, SUMS, _bmm_can, _bmm_pays),
    _row(
        "sparse_mm",
        sparse_mm.extreme,
        EXTREMES + POSITIONS,
        can=lambda job: job.dtype.is_floating_point,
        pays=_sparse_pays,
    ),
    _row(
        "blocks",
        blocks.reduce,
        SUMS + EXTREMES + POSITIONS,
        can=lambda job: job.segments is None and not job.acc_dtype.is_complex,
        pays=_blocks_pay,
    ),
    _row(
        "listed_blocks",
        listed_blocks.total,
        SUMS,
        can=lambda job: job.segments is not None and not job.acc_dtype.is_complex,
        pays=lambda job: _is_large(job) and _listing_pays(job, 0),
    ),
    _row(
        "masked_sum",
        few_launches.masked_sum,
        SUMS,
        can=lambda job: _is_padded_float(job) and job.mask is not None and job.terms is None,
        pays=_on_accelerator,
        routes=_EAGER,
    ),
    _row(
        "half_moments",
        few_launches.half_moments,
        ("sum",),
        can=_half_moments_can,
        pays=_on_accelerator,
        routes=_EAGER,
    ),
    _row(
        "one_buffer",
        few_launches.in_one_buffer,
        ("sum",),
        can=lambda job: job.dtype.is_floating_point,
        pays=lambda job: (
            _on_accelerator(job)
            and (job.terms is not None or (job.weights is not None and job.dtype in dtypes.HALVES))
        ),
        routes=_EAGER,
    ),
    # Inductor needs float64 to add accurately, which makes it slower than the kernels above.
    _row("operator", _by_operator, SUMS, _operator_can, _operator_pays, routes=("traced",)),
    _row(
        "fused_softmax",
        softmax.softmax,
        ("softmax", "log_softmax"),
        can=lambda job: job.segments is None and len(job.dims) == 1,
        routes=_EAGER,
    ),
    _row("bitwise", bitwise.fill, ("fill",), lambda job: not job.dtype.is_complex, _bitwise_pays),
    portable=reference.run,
)


def run(job: Job, *arguments: Any) -> Any:
    return TABLE.run(job, job, *arguments)


def is_tuned(job: Job) -> bool:
    """Whether ``job`` goes to an eager kernel, which autograd cannot follow."""
    return job.route != "traced" and TABLE.choose(job) is not TABLE.portable
