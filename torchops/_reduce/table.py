"""Which kernel a job runs, and why. ``python tasks.py sweep --kernels`` checks the thresholds.

A reduction's kernel takes ``(job, groups, input, weights, center)``.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from torchops._core import dtypes, runtime, shapes, tensors
from torchops._core.accuracy import MAX_SEQUENTIAL_TERMS, max_terms_in_float32
from torchops._core.kernels import Kernel, Table
from torchops._core.runtime import Route
from torchops._reduce import (
    bitwise,
    blocks,
    bmm,
    device_bags,
    embedding_bag,
    few_launches,
    listed_blocks,
    reference,
    sparse_mm,
)
from torchops._reduce.groups import Groups
from torchops._reduce.job import Job, is_constant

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
# From this many elements on, integer arithmetic beats `where`. A gradient needs a large input.
MIN_BITWISE_NUMEL = 2**13
# On an accelerator, bags take some 16 launches more than a scatter, which a smaller input feels.
MIN_DEVICE_BAG_NUMEL = 2**22

SUMS, EXTREMES, POSITIONS = ("sum", "mean"), ("amax", "amin"), ("argmax", "argmin")


def _is_native(job: Job) -> bool:
    """Whether the input is floating, and is added up in its own dtype."""
    return job.dtype == job.acc_dtype and job.dtype.is_floating_point


def _is_real(job: Job) -> bool:
    return not job.dtype.is_complex


def _is_large(job: Job) -> bool:
    return job.numel > SMALL_INPUT_NUMEL


def _is_selective(job: Job) -> bool:
    return job.mask is not None or job.weights is not None


def _listing_pays(job: Job, numel: int, segment_width: int = 1) -> bool:
    if job.segments is None:
        return job.numel >= numel and job.rows.width >= MIN_LISTED_CHANNELS
    if job.numel < MIN_LISTED_SEGMENTS_NUMEL:
        return False
    repeats = job.numel > job.rows.width * math.prod(job.segments)
    return job.rows.width >= max(segment_width, MIN_SPARSE_WIDTH if repeats else 1)


def _bag_can(job: Job) -> bool:
    half = job.dtype in dtypes.HALVES and job.rounded and job.weights is None
    plain = job.terms is None and (_is_native(job) or half)
    return plain and is_constant(job.weights, job.rows.channels)


def _bag_pays(job: Job) -> bool:
    if not job.is_listed and job.dtype in dtypes.HALVES:
        return job.length <= embedding_bag.MAX_HALF_TERMS and _listing_pays(job, MIN_HALF_BAG_NUMEL)
    return (job.is_listed or _is_selective(job)) and _listing_pays(job, MIN_BAG_NUMEL)


def _bmm_can(job: Job) -> bool:
    if not (job.terms is None and _is_native(job) and _is_selective(job)) or job.matrices is None:
        return False
    # The runs' results are added in sequence too.
    return job.length <= bmm.run_length(job.matrices) * MAX_SEQUENTIAL_TERMS // 2


def _bmm_pays(job: Job) -> bool:
    if not _is_large(job) or job.matrices is None:
        return False
    (_, length, channels), across = job.matrices.shape, job.matrices.strides[2]
    if length * channels < MIN_BMM_MATRIX_NUMEL and channels >= bmm.LANES and across == 1:
        return False
    return length <= bmm.run_length(job.matrices) * MAX_BMM_RUNS and channels >= MIN_BMM_CHANNELS


def _sparse_pays(job: Job) -> bool:
    if not job.is_listed and (job.mask is None or job.how in POSITIONS):
        return False
    return _listing_pays(job, MIN_SPARSE_NUMEL, MIN_SPARSE_WIDTH if job.how in EXTREMES else 1)


def _blocks_pay(job: Job) -> bool:
    """Whether the reference would make a temporary that is worth avoiding."""
    if _is_selective(job) or job.terms is not None or job.how in POSITIONS:
        return _is_large(job)
    return job.how in SUMS and job.dtype != job.acc_dtype and job.numel >= 2 * blocks.BLOCK_NUMEL


def _bitwise_pays(job: Job) -> bool:
    # A broadcast gradient may be smaller than the mask.
    numel = math.prod(map(max, job.shape, job.mask or job.shape))
    return numel >= (SMALL_INPUT_NUMEL if job.grad else MIN_BITWISE_NUMEL)


def _on_accelerator(job: Job) -> bool:
    return job.route != "cpu"


def _is_padded_float(job: Job) -> bool:
    return not job.is_listed and job.weights is None and job.dtype.is_floating_point


def _one_buffer_pays(job: Job) -> bool:
    weighted_half = job.weights is not None and job.dtype in dtypes.HALVES
    return _on_accelerator(job) and (job.terms is not None or weighted_half)


def _device_bags_can(job: Job) -> bool:
    """The positions lead, and each group is a list of whole rows."""
    count = device_bags.position_dims(job)
    channels = tuple(range(count, len(job.shape)))
    rows = all([is_constant(each, channels) for each in (job.mask, job.weights)])
    table = job.index_dims > 0 or (
        job.is_listed and shapes.are_flat(job.shape, job.strides, range(len(job.shape)))
    )
    real = (
        job.terms is None and job.dtype.is_floating_point and runtime.has_embedding_bag(job.device)
    )
    return real and rows and table


def _device_bags_pay(job: Job) -> bool:
    """For segments it spares the float64 in which a scatter must add, and which MPS lacks."""
    width = math.prod(job.shape[job.dims[0] + 1 :])
    large = width >= MIN_LISTED_CHANNELS and job.numel >= MIN_DEVICE_BAG_NUMEL
    most = max_terms_in_float32(job.dtype if job.rounded else job.acc_dtype)
    long = job.acc_dtype == torch.float32 and job.length > most
    return long and (large or job.device.type == "mps")


def _operator_can(job: Job) -> bool:
    """Only segments and the rows of a table have an operator. Inductor does as well on padding."""
    if not (job.is_listed and job.terms is None and runtime.may_call_operator()):
        return False
    usual_dtypes = job.dtype.is_floating_point and job.acc_dtype == dtypes.accumulator(job.dtype)
    has_kernel = job.device.type == "cpu" or (job.index_dims > 0 and job.how in SUMS)
    return usual_dtypes and has_kernel and 0 not in (*job.shape, *job.reduced)


def _operator_pays(job: Job) -> bool:
    """Inductor's scatter needs float64 to add accurately, and builds the gathered tensor."""
    return not runtime.is_surely(shapes.product(job.shape) < MIN_LISTED_SEGMENTS_NUMEL)


def _by_operator(
    job: Job, groups: Groups, input: Tensor, weights: Tensor | None, center: None
) -> Tensor:
    return groups.reduce_by_operator(job, input, weights)


_ANY_DEVICE: tuple[Route, ...] = ("cpu", "eager")

_BAG = Kernel("embedding_bag", embedding_bag.total, jobs=SUMS, can=_bag_can)
_SPARSE: Kernel[Job] = Kernel(
    "sparse_mm",
    sparse_mm.extreme,
    jobs=EXTREMES + POSITIONS,
    can=lambda job: job.dtype.is_floating_point,
)
_LISTED_BLOCKS: Kernel[Job] = Kernel(
    "listed_blocks", listed_blocks.reduce, jobs=SUMS + EXTREMES + POSITIONS
)
_DEVICE_BAGS = Kernel("device_bags", device_bags.total, ("eager",), _device_bags_can, jobs=SUMS)
_OPERATOR = Kernel(
    "operator",
    _by_operator,
    ("traced",),
    _operator_can,
    _operator_pays,
    SUMS + EXTREMES + POSITIONS,
)
# For the rows of a table they always pay, since they save the gathered tensor.
LISTED = _BAG, _SPARSE, _LISTED_BLOCKS, _DEVICE_BAGS, _OPERATOR

REDUCE: Table[Job] = Table(
    "reduce",
    replace(_BAG, pays=_bag_pays),
    Kernel("bmm", bmm.total, jobs=SUMS, can=_bmm_can, pays=_bmm_pays),
    replace(_SPARSE, pays=_sparse_pays),
    Kernel(
        "blocks",
        blocks.reduce,
        jobs=SUMS + EXTREMES + POSITIONS,
        can=lambda job: not job.is_listed and _is_real(job),
        pays=_blocks_pay,
    ),
    replace(
        _LISTED_BLOCKS,
        can=lambda job: job.is_listed and _is_real(job),
        pays=lambda job: job.how in SUMS and _is_large(job) and _listing_pays(job, 0),
    ),
    replace(_DEVICE_BAGS, pays=_device_bags_pay),
    Kernel(
        "masked_sum",
        few_launches.masked_sum,
        _ANY_DEVICE,
        jobs=SUMS,
        can=lambda job: _is_padded_float(job) and job.mask is not None and job.terms is None,
        pays=_on_accelerator,
    ),
    Kernel(
        "one_buffer",
        few_launches.in_one_buffer,
        _ANY_DEVICE,
        jobs=("sum",),
        can=lambda job: job.dtype.is_floating_point,
        pays=_one_buffer_pays,
    ),
    _OPERATOR,
    portable=reference.run,
)
FILL: Table[Job] = Table(
    "fill",
    Kernel("bitwise", bitwise.fill, jobs=("sum",), can=_is_real, pays=_bitwise_pays),
    portable=tensors.where,
)


def is_tuned(job: Job) -> bool:
    """Whether ``job`` goes to an eager kernel, which autograd cannot follow."""
    return job.route != "traced" and REDUCE.choose(job) is not REDUCE.portable
