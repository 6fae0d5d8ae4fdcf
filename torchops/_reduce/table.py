"""The tables that choose a kernel for each reduction, and the reasons for their thresholds.

The first row of ``REDUCE`` that ``can`` run a job correctly, and ``pays`` in speed or in memory,
is called as ``kernel(job, groups, input, weights, center)``. If it returns ``NotImplemented``, the
search goes on below it, and ends at the reference. To *list* rows is to work out which rows each
group keeps, so that a kernel reads only those. ``python tasks.py sweep --kernels`` checks the
thresholds.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from torchops._core import dtypes, runtime, shapes, symbolic, tensors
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
from torchops._reduce.job import Job, broadcasts_along

# Up to this many elements, the kernel with the fewest operator calls is the fastest.
SMALL_INPUT_NUMEL = 2**15
# With fewer channels, listing the kept rows costs more than reading the padding does.
MIN_LISTED_CHANNELS = 16
# From this many elements on, embedding_bag beats bmm on a padded batch.
MIN_BAG_NUMEL = 2**18
# From these sizes on, embedding_bag in half precision and the sparse product beat blocks.
MIN_HALF_BAG_NUMEL = 2**16
MIN_SPARSE_NUMEL = 2**16
# From this many elements on, it pays to sort unordered segment ids.
MIN_LISTED_SEGMENTS_NUMEL = 2**12
# On narrower rows, scatter_reduce beats the sparse product.
MIN_SPARSE_WIDTH = 4
# With fewer channels, or with more runs of positions, blocks beat bmm.
MIN_BMM_CHANNELS = 4
MAX_BMM_RUNS = 32
# bmm multiplies smaller matrices one value at a time. Blocks then win, unless they have too few
# channels to be vectorised either.
MIN_BMM_MATRIX_NUMEL = 400
# From this many elements on, integer arithmetic beats torch.where, if no gradient is needed.
MIN_BITWISE_NUMEL = 2**13
# On an accelerator, bags take about 16 more launches than a scatter, which slows a smaller input.
MIN_DEVICE_BAG_NUMEL = 2**22

SUMS = ("sum", "mean")
EXTREMES = ("amax", "amin")
ARG_EXTREMES = ("argmax", "argmin")


def _adds_in_input_dtype(job: Job) -> bool:
    """Return whether the input is floating, and is added up in its own dtype."""
    return job.dtype == job.acc_dtype and job.dtype.is_floating_point


def _is_real(job: Job) -> bool:
    """Return whether the input is not complex."""
    return not job.dtype.is_complex


def _is_large(job: Job) -> bool:
    """Return whether the work on the data outweighs the overhead of a few more operator calls."""
    return job.numel > SMALL_INPUT_NUMEL


def _has_mask_or_weights(job: Job) -> bool:
    """Return whether the job is more than a reduction of every position."""
    return job.mask_shape is not None or job.weights_shape is not None


def _listing_pays(job: Job, min_padded_numel: int, min_segment_width: int = 1) -> bool:
    """Return whether the input is large and wide enough to repay listing each group's rows.

    ``min_padded_numel`` applies without segments, and ``min_segment_width`` applies with them.
    """
    if job.slots_shape is None:
        return job.numel >= min_padded_numel and job.rows.width >= MIN_LISTED_CHANNELS
    if job.numel < MIN_LISTED_SEGMENTS_NUMEL:
        return False
    # Segments that several rows of the batch share are listed again for each of those rows.
    is_repeated = job.numel > job.rows.width * math.prod(job.slots_shape)
    return job.rows.width >= max(min_segment_width, MIN_SPARSE_WIDTH if is_repeated else 1)


def _embedding_bag_can(job: Job) -> bool:
    """Return whether the job is a floating sum with at most one weight for each row."""
    may_stay_half = job.dtype in dtypes.HALVES and job.rounded and job.weights_shape is None
    is_float_sum = job.terms is None and (_adds_in_input_dtype(job) or may_stay_half)
    return is_float_sum and broadcasts_along(job.weights_shape, job.rows.channel_dims)


def _embedding_bag_pays(job: Job) -> bool:
    """Return whether skipping the padding, or not widening half precision, repays the listing."""
    if not job.is_listed and job.dtype in dtypes.HALVES:
        return job.length <= embedding_bag.MAX_HALF_TERMS and _listing_pays(job, MIN_HALF_BAG_NUMEL)
    return (job.is_listed or _has_mask_or_weights(job)) and _listing_pays(job, MIN_BAG_NUMEL)


def _bmm_can(job: Job) -> bool:
    """Return whether the job is a masked or weighted sum that matrix products do accurately."""
    is_float_sum = job.terms is None and _adds_in_input_dtype(job)
    if not (is_float_sum and _has_mask_or_weights(job)) or job.matrices is None:
        return False
    # The sums of the runs are added in sequence too, which limits their number.
    return job.matrices.length <= bmm.run_length(job.matrices) * MAX_SEQUENTIAL_TERMS // 2


def _bmm_pays(job: Job) -> bool:
    """Return whether the matrices have a shape on which ``bmm`` beats blocks."""
    if not _is_large(job) or job.matrices is None:
        return False
    matrices = job.matrices
    blocks_are_vectorised = matrices.channels >= bmm.VECTOR_LANES and matrices.channel_stride == 1
    if matrices.length * matrices.channels < MIN_BMM_MATRIX_NUMEL and blocks_are_vectorised:
        return False
    has_few_runs = matrices.length <= bmm.run_length(matrices) * MAX_BMM_RUNS
    return has_few_runs and matrices.channels >= MIN_BMM_CHANNELS


def _sparse_mm_pays(job: Job) -> bool:
    """Return whether the sparse product beats a scatter on segments, or blocks on padding."""
    if not job.is_listed and (job.mask_shape is None or job.reduction in ARG_EXTREMES):
        return False
    return _listing_pays(
        job, MIN_SPARSE_NUMEL, MIN_SPARSE_WIDTH if job.reduction in EXTREMES else 1
    )


def _blocks_pay(job: Job) -> bool:
    """Return whether the reference would make a temporary that is worth avoiding."""
    if _has_mask_or_weights(job) or job.terms is not None or job.reduction in ARG_EXTREMES:
        return _is_large(job)
    return (
        job.reduction in SUMS and job.dtype != job.acc_dtype and job.numel >= 2 * blocks.BLOCK_NUMEL
    )


def _listed_blocks_pay(job: Job) -> bool:
    """Return whether the job is a large sum, for which a scatter would widen the whole input."""
    return job.reduction in SUMS and _is_large(job) and _listing_pays(job, min_padded_numel=0)


def _bitwise_pays(job: Job) -> bool:
    """Return whether the filled tensor is large enough to repay the integer views."""
    # The values may be smaller than the mask, as a gradient that broadcasts is.
    numel = math.prod(map(max, job.shape, job.mask_shape or job.shape))
    return numel >= (SMALL_INPUT_NUMEL if job.needs_grad else MIN_BITWISE_NUMEL)


def _on_accelerator(job: Job) -> bool:
    """Return whether an eager job runs where the CPU's kernels cannot, so that launches count."""
    return job.route != "cpu"


def _masked_sum_can(job: Job) -> bool:
    """Return whether the job is a plain floating sum or mean of a padded batch with a mask."""
    is_plain = job.weights_shape is None and job.terms is None and job.dtype.is_floating_point
    return is_plain and not job.is_listed and job.mask_shape is not None


def _one_buffer_pays(job: Job) -> bool:
    """Return whether the reference would hold several wide temporaries on an accelerator."""
    is_weighted_half = job.weights_shape is not None and job.dtype in dtypes.HALVES
    return _on_accelerator(job) and (job.terms is not None or is_weighted_half)


def _device_bags_can(job: Job) -> bool:
    """Return whether the job is a floating sum in which each group lists whole rows of a table."""
    if job.terms is not None or not job.dtype.is_floating_point:
        return False
    rank = len(job.shape)
    channel_dims = tuple(range(device_bags.position_rank(job), rank))
    has_whole_rows = broadcasts_along(job.mask_shape, channel_dims) and broadcasts_along(
        job.weights_shape, channel_dims
    )
    is_table = job.index_dims > 0 or (
        job.is_listed and shapes.are_flat(job.shape, job.strides, range(rank))
    )
    return has_whole_rows and is_table and runtime.has_embedding_bag(job.device)


def _device_bags_pay(job: Job) -> bool:
    """Return whether a scatter would have to add in float64, which is slow and which MPS lacks."""
    width = math.prod(job.shape[job.dims[0] + 1 :])
    is_large = width >= MIN_LISTED_CHANNELS and job.numel >= MIN_DEVICE_BAG_NUMEL
    max_terms = max_terms_in_float32(job.dtype if job.rounded else job.acc_dtype)
    needs_float64 = job.acc_dtype == torch.float32 and job.length > max_terms
    return needs_float64 and (is_large or job.device.type == "mps")


def _operator_can(job: Job) -> bool:
    """Return whether a compiled graph can hand the job to a custom operator.

    Only segments and the rows of a table have one, since Inductor does as well on a padded batch.
    """
    if not (job.is_listed and job.terms is None and runtime.may_call_operator()):
        return False
    usual_dtypes = job.dtype.is_floating_point and job.acc_dtype == dtypes.accumulator(job.dtype)
    has_kernel = job.device.type == "cpu" or (job.index_dims > 0 and job.reduction in SUMS)
    return usual_dtypes and has_kernel and 0 not in (*job.shape, *job.reduced_shape)


def _operator_pays(job: Job) -> bool:
    """Return whether the input may be large enough for the eager kernels to beat Inductor.

    Inductor's scatter needs float64 to add accurately, and builds the gathered tensor.
    """
    return not symbolic.statically_known_true(shapes.product(job.shape) < MIN_LISTED_SEGMENTS_NUMEL)


def _call_operator(
    job: Job, groups: Groups, input: Tensor, weights: Tensor | None, center: None
) -> Tensor:
    """Run the job by the custom operator that belongs to this kind of groups."""
    return groups.reduce_by_operator(job, input, weights)


_ANY_DEVICE: tuple[Route, ...] = ("cpu", "device")

_EMBEDDING_BAG = Kernel(
    name="embedding_bag", run=embedding_bag.sum_or_mean, kinds=SUMS, can=_embedding_bag_can
)
_SPARSE_MM: Kernel[Job] = Kernel(
    name="sparse_mm",
    run=sparse_mm.extreme,
    kinds=EXTREMES + ARG_EXTREMES,
    can=lambda job: job.dtype.is_floating_point,
)
_LISTED_BLOCKS: Kernel[Job] = Kernel(
    name="listed_blocks", run=listed_blocks.reduce, kinds=SUMS + EXTREMES + ARG_EXTREMES
)
_DEVICE_BAGS = Kernel(
    name="device_bags",
    run=device_bags.sum_or_mean,
    routes=("device",),
    kinds=SUMS,
    can=_device_bags_can,
)
_OPERATOR = Kernel(
    name="operator",
    run=_call_operator,
    routes=("traced",),
    kinds=SUMS + EXTREMES + ARG_EXTREMES,
    can=_operator_can,
    pays=_operator_pays,
)
# These kernels can also pool the rows of a table at an index. There the eager ones always pay,
# since they save the gathered tensor, so only the rows of REDUCE add thresholds to them.
TABLE_KERNELS = _EMBEDDING_BAG, _SPARSE_MM, _LISTED_BLOCKS, _DEVICE_BAGS, _OPERATOR

REDUCE: Table[Job] = Table(
    "reduce",
    replace(_EMBEDDING_BAG, pays=_embedding_bag_pays),
    Kernel(name="bmm", run=bmm.sum_or_mean, kinds=SUMS, can=_bmm_can, pays=_bmm_pays),
    replace(_SPARSE_MM, pays=_sparse_mm_pays),
    Kernel(
        name="blocks",
        run=blocks.reduce,
        kinds=SUMS + EXTREMES + ARG_EXTREMES,
        can=lambda job: not job.is_listed and _is_real(job),
        pays=_blocks_pay,
    ),
    replace(
        _LISTED_BLOCKS, can=lambda job: job.is_listed and _is_real(job), pays=_listed_blocks_pay
    ),
    replace(_DEVICE_BAGS, pays=_device_bags_pay),
    Kernel(
        name="masked_sum",
        run=few_launches.masked_sum,
        routes=_ANY_DEVICE,
        kinds=SUMS,
        can=_masked_sum_can,
        pays=_on_accelerator,
    ),
    Kernel(
        name="one_buffer",
        run=few_launches.sum_in_one_buffer,
        routes=_ANY_DEVICE,
        kinds=("sum",),
        can=lambda job: job.dtype.is_floating_point,
        pays=_one_buffer_pays,
    ),
    _OPERATOR,
    portable=reference.run,
)
# A kernel of this table is called as `kernel(mask, values, other)`, like torch.where. It is chosen
# by the job that would sum the values.
FILL: Table[Job] = Table(
    "fill",
    Kernel(name="bitwise", run=bitwise.where, kinds=("sum",), can=_is_real, pays=_bitwise_pays),
    portable=tensors.where,
)


def is_tuned(job: Job) -> bool:
    """Return whether ``job`` goes to an eager kernel, which autograd cannot follow."""
    return job.route != "traced" and REDUCE.choose(job) is not REDUCE.portable
