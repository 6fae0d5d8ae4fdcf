"""Groups whose positions are rows of a table, which are read only as they are reduced.

A pool with ``indices`` reduces ``table[index]``, the gathered tensor. That can be far larger than
the table and the result, so ``Gathered`` hands the table and the index to kernels such as
``embedding_bag``, which never build it. ``of_table`` decides whether a call can do so. The table's
dims after the first are called its channels.

The table's gradient is a gathered sum too, with the roles swapped: each row of the table adds up
the gradients of the groups that read it. A compiled graph calls both sums as custom operators. The
groups, the backward pass and the operators all call each other, so they share this file.
"""

from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from torchops._core import accuracy, bounds, custom_ops, runtime, shapes, tensors
from torchops._core.kernels import Kernel, Table
from torchops._core.shapes import Shape
from torchops._gather import call as gathers
from torchops._groups import segments, sparse, table_reads
from torchops._groups.local import Grouped, Local
from torchops._groups.padded import Padded
from torchops._groups.plan import plan_aligned
from torchops._groups.segmented import Segmented
from torchops._groups.table_reads import Reads
from torchops._reduce import gradients
from torchops._reduce.groups import Groups, GroupsPlan
from torchops._reduce.job import Job, Reduction, broadcasts_along
from torchops._reduce.table import SUMS, TABLE_KERNELS

# If the table has more rows than this for each read, the reads' gradients are small beside the
# table's. They are then simply scattered, which saves sorting the reads by row.
_MIN_ROWS_PER_READ = 4


class Gathered(Groups):
    """These groups take the table as their input, and can only reduce it and pick from it.

    Attributes:
        positions: The padded or segmented groups of the gathered tensor's positions.
        index: Each position's row of the table, with trailing dims of size 1 for the channels.
        index_dims: The number of dims of ``index`` before the channels.
    """

    index: Tensor

    def __init__(
        self, positions: Groups, index: Tensor, index_dims: int, valid: Tensor | None = None
    ) -> None:
        """Wrap ``positions``. Where ``valid`` is false, a group's weights count as zero."""
        self.plan = positions.plan
        self.mask_shape = positions.mask_shape
        self.slots_shape = positions.slots_shape
        self.positions = positions
        self.index = index
        self.index_dims = index_dims
        self._valid_groups = valid

    def user_mask(self) -> Tensor | None:
        """Return the caller's mask or lengths, as a mask of the positions."""
        return self.positions.user_mask()

    def listing(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the members sorted by segment, and each segment's offsets among them."""
        return self.positions.listing()

    def grouped_order(self) -> Tensor | None:
        """Return the positions with each group's side by side, or None if they are already."""
        return self.positions.grouped_order()

    def segment_tensors(self) -> tuple[Tensor | None, Tensor | None]:
        """Return the segments' slots and lengths, or two Nones for a padded batch."""
        return self.positions.segment_tensors()

    def count(self) -> Tensor:
        """Return how many positions each group keeps."""
        return self.positions.count()

    def first_or_last(self, last: bool) -> tuple[Tensor, Tensor | None]:
        """Return each group's first or last kept position, and which groups have one."""
        return self.positions.first_or_last(last)

    def to_input_index(self, position: Tensor) -> Tensor:
        """Return ``position`` as the user counts it."""
        return self.positions.to_input_index(position)

    def total_weight(self, weights: Tensor) -> Tensor:
        """Return the sum of each group's kept weights."""
        return self.positions.total_weight(weights)

    def restricted_to(self, valid: Tensor) -> "Gathered":
        """Return groups whose weighted sums skip the groups that are not ``valid``.

        ``valid`` may vary along the channels, which the mask of these groups cannot, so ``reduce``
        zeroes the weights instead.
        """
        return Gathered(self.positions, self.index, self.index_dims, valid)

    def read(self, table: Tensor) -> Tensor:
        """Build the gathered tensor, ``table[index]``."""
        return gathers.read(table, [self.index.view(self.index.shape[: self.index_dims])], 0, 0)

    def reduce(
        self,
        table: Tensor,
        reduction: Reduction,
        weights: Tensor | None = None,
        rounded: bool = False,
    ) -> Tensor:
        """Reduce each group's rows of ``table`` with the kernel that suits the call."""
        valid = self._valid_groups
        if weights is not None and valid is not None and not bounds.is_known_true(valid):
            weights = torch.where(self.positions.broadcast(valid), weights, 0)
        # A job describes the gathered tensor. This view has its shape, and takes no memory.
        stand_in = table[0].expand(*self.index.shape[: self.index_dims], *table.shape[1:])
        job = self.job(reduction, stand_in, weights, rounded=rounded, index_dims=self.index_dims)
        if (
            job.needs_grad
            and job.route != "traced"
            and _KERNELS.choose(job) is not _KERNELS.portable
        ):
            return _GatheredSum.apply(table, weights, job, self)
        return _KERNELS.run(job, job, self, table, weights, None)

    def reduce_by_operator(self, job: Job, table: Tensor, weights: Tensor | None) -> Tensor:
        """Run ``job`` in a compiled graph by calling ``torchops::gathered_reduce``."""
        operands = table, weights, self.index, self.user_mask(), *self.segment_tensors()
        return _GATHERED_REDUCE(*operands, list(job.dims), job.reduction, job.operator_dtype)

    def pick(self, table: Tensor, position: Tensor) -> Tensor:
        """Read the table at one position of each group, which may differ between channels."""
        index_dims = self.index_dims
        index = self.index.expand(*self.index.shape[:index_dims], *position.shape[index_dims:])
        rows = self.positions.pick(index, position)
        if rows.shape[index_dims:] == (1,) * (table.ndim - 1):
            return gathers.read(table, [rows.view(rows.shape[:index_dims])], 0, 0)
        # Each channel has picked a different row, so read single elements of the flat table.
        channels = torch.arange(table[0].numel(), device=table.device).view(table.shape[1:])
        return gathers.read(table.view(-1), [channels + rows * channels.numel()], 0, 0)


def _gather_then_reduce(
    job: Job, groups: Gathered, table: Tensor, weights: Tensor | None, _center: None
) -> Tensor:
    """Build the gathered tensor and reduce it. This works for every dtype and route."""
    return groups.positions.reduce(groups.read(table), job.reduction, weights, job.rounded)


def _sum_in_pieces(
    job: Job, groups: Gathered, table: Tensor, weights: Tensor | None, _center: None
) -> Tensor:
    """Add up the rows that are read a piece at a time, for dtypes that ``embedding_bag`` lacks."""
    wide_dtype = accuracy.for_terms(job.acc_dtype, job.device, job.length)
    zeros = table.new_zeros(job.reduced_shape, dtype=wide_dtype)
    reads = table_reads.list_reads(groups.positions, groups.index, job.index_dims, zeros, weights)
    table_reads.add_to_groups(reads, table)
    sums = tensors.to(reads.group_rows.view(job.reduced_shape), job.acc_dtype)
    return sums / groups.divisor() if job.reduction == "mean" else sums


_KERNELS: Table[Job] = Table(
    "gathered",
    *TABLE_KERNELS,
    Kernel(
        name="device_pieces",
        run=_sum_in_pieces,
        routes=("device",),
        can=lambda job: not job.dtype.is_floating_point,
        pays=lambda job: job.numel > table_reads.PIECE_NUMEL,
        kinds=SUMS,
    ),
    portable=_gather_then_reduce,
)


class _GatheredSum(torch.autograd.Function):
    """This gives a backward pass to the kernels that sum or average rows of a table."""

    @staticmethod
    def forward(
        ctx: Any, table: Tensor, weights: Tensor | None, job: Job, gathered: Gathered
    ) -> Tensor:
        """Run the kernel, and save the table only if the weights need a gradient."""
        positions = gathered.positions
        saved_table = table if ctx.needs_input_grad[1] else None
        ctx.save_for_backward(saved_table, weights, gathered.index, positions.user_mask())
        ctx.job = job
        # The mask goes through save_for_backward instead, where hooks and version checks see it.
        ctx.groups = positions.with_mask(None)
        ctx.table_shape = table.shape
        return _KERNELS.run(job, job, gathered, table, weights, None).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients of the table and of the weights."""
        table, weights, index, mask = ctx.saved_tensors
        job = ctx.job
        groups = ctx.groups.for_backward(mask, grad)
        grad_sums = _gradient_of_sums(groups, grad, job.reduction)
        reads = table_reads.list_reads(groups, index, job.index_dims, grad_sums, weights)
        grad_table = grad_weights = None
        if ctx.needs_input_grad[0]:
            grad_table = _table_gradient(reads, ctx.table_shape)
        if ctx.needs_input_grad[1]:
            weight_channels = weights.shape[job.index_dims :]
            per_read = table_reads.weights_gradient(reads, table, weight_channels)
            per_position = per_read.view(*job.shape[: job.index_dims], *weight_channels)
            grad_weights = groups.fill(per_position).sum_to_size(weights.shape)
        return grad_table, grad_weights, None, None


def _gradient_of_sums(groups: Groups, grad: Tensor, reduction: Reduction) -> Tensor:
    """Turn the gradient of each group's sum or mean into that of its sum, in the sums' dtype."""
    grad = tensors.to(grad, groups.sum_dtype(grad.dtype))
    return grad / groups.divisor() if reduction == "mean" else grad


def _table_gradient(reads: Reads, table_shape: Shape) -> Tensor:
    """Return the table's gradient, from reads whose ``group_rows`` are the sums' gradients."""
    table_rows = table_shape[0]
    if _MIN_ROWS_PER_READ * len(reads.rows) < table_rows:
        return table_reads.scatter_to_table(reads, table_shape)

    # Swap the roles: the reads of one row form a segment, and the sums' gradients are the table.
    grad_sums, weights = reads.group_rows, reads.weights
    slots = reads.rows if reads.kept is None else reads.rows.where(reads.kept, table_rows)
    reads_by_row = segments.from_slots(slots, table_rows)
    plan = plan_aligned(
        grad_sums, (0,), weights=weights, mask=None, segments=reads_by_row, index=reads.group_ids
    )
    index = reads.group_ids.view(-1, *[1] * (grad_sums.ndim - 1))
    swapped = of_table(Segmented(plan, reads_by_row, None), grad_sums, index, weights)
    return swapped.groups.reduce(swapped.input, "sum", weights)


def _operator_groups(
    table: Tensor,
    weights: Tensor | None,
    index: Tensor,
    mask: Tensor | None,
    slots: Tensor | None,
    lengths: Tensor | None,
    dims: list[int],
) -> Local:
    """Rebuild the groups of positions from the tensors that the custom operator was given."""
    rebuilt = (
        None if slots is None or lengths is None else segments.from_operator_inputs(slots, lengths)
    )
    rows = _without_channels(index, table)
    plan = plan_aligned(table, dims, weights=weights, mask=mask, segments=rebuilt, index=rows)
    return Padded(plan, mask) if rebuilt is None else Segmented(plan, rebuilt, mask)


def _without_channels(index: Tensor, table: Tensor) -> Tensor:
    """Drop the dims of size 1 that a lined-up index has for the table's channels."""
    return index.view(index.shape[: index.ndim - table.ndim + 1])


def gathered_reduce(
    table: Tensor,
    weights: Tensor | None,
    index: Tensor,
    mask: Tensor | None,
    slots: Tensor | None,
    lengths: Tensor | None,
    dims: list[int],
    reduction: str,
    dtype: torch.dtype,
) -> Tensor:
    """Reduce rows of a table with the eager kernels. This is ``torchops::gathered_reduce``."""
    positions = _operator_groups(table, weights, index, mask, slots, lengths, dims)
    groups, input, _ = of_table(positions, table, index, weights)
    result = groups.reduce(input, cast(Reduction, reduction), weights, rounded=dtype == table.dtype)
    return tensors.to(result, dtype)


def _gathered_reduce_fake(*arguments: Any) -> Tensor:
    """Return an empty tensor with the shape and dtype of ``gathered_reduce``'s result."""
    table, _weights, index, _mask, _slots, lengths, dims, _reduction, dtype = arguments
    gathered_shape = *_without_channels(index, table).shape, *table.shape[1:]
    group_counts = [1] * len(dims) if lengths is None else lengths.shape[-1:]
    return table.new_empty(shapes.resized(gathered_shape, dims, group_counts), dtype=dtype)


def _gathered_reduce_setup(ctx: Any, inputs: Any, output: Tensor) -> None:
    """Save what the backward pass of ``gathered_reduce`` needs."""
    *operands, ctx.dims, ctx.reduction, _dtype = inputs
    ctx.save_for_backward(*operands)


def _gathered_reduce_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """Return the gradients of a sum or mean. The compiler traces this function."""
    table, weights, index, mask, slots, lengths = ctx.saved_tensors
    groups = _operator_groups(table, weights, index, mask, slots, lengths, ctx.dims)
    grad_sums = _gradient_of_sums(groups, grad, ctx.reduction)
    rows = _without_channels(index, table)
    grad_table = grad_weights = None
    if ctx.needs_input_grad[0]:
        reads = table_reads.list_reads(groups, index, rows.ndim, grad_sums, weights)
        grad_table = _GATHERED_SUM_BACKWARD(*reads, list(table.shape), table.dtype)
    if weights is not None and ctx.needs_input_grad[1]:
        # The compiler fuses table[rows] into the reduction, so it is never stored.
        grad_weights = gradients.weights_gradient(groups, grad_sums, table[rows], weights)
    return grad_table, grad_weights, None, None, None, None, None, None, None


def gathered_sum_backward(
    rows: Tensor,
    group_ids: Tensor,
    kept: Tensor | None,
    weights: Tensor | None,
    grad_sums: Tensor,
    table_shape: list[int],
    dtype: torch.dtype,
) -> Tensor:
    """Compute the table's gradient eagerly. This is ``torchops::gathered_sum_backward``.

    The tensors are the fields of ``Reads``, in order.
    """
    reads = Reads(rows, group_ids, kept, weights, group_rows=grad_sums)
    return _table_gradient(reads, table_shape).to(dtype)


def _gathered_sum_backward_fake(*arguments: Any) -> Tensor:
    """Return an empty tensor with the shape and dtype of the table's gradient."""
    _rows, _group_ids, _kept, _weights, grad_sums, table_shape, dtype = arguments
    return grad_sums.new_empty(table_shape, dtype=dtype)


_GATHERED_REDUCE = custom_ops.define(
    gathered_reduce,
    fake=_gathered_reduce_fake,
    setup_context=_gathered_reduce_setup,
    backward=_gathered_reduce_backward,
)
_GATHERED_SUM_BACKWARD = custom_ops.define(gathered_sum_backward, fake=_gathered_sum_backward_fake)


def may_stay_lazy(groups: Groups, index_dims: int) -> bool:
    """Return whether a kernel can reduce these groups without building the gathered tensor.

    The op must only reduce and pick, and each group must keep or drop whole rows of the table.
    """
    plan = groups.plan
    has_kernel = plan.route != "traced" or runtime.may_call_operator()
    if not (plan.skips_gather and has_kernel) or 0 in plan.shape or 0 in plan.reduced_shape:
        return False
    channel_dims = tuple(range(index_dims, len(plan.shape)))
    return plan.dims[-1] < index_dims and broadcasts_along(groups.mask_shape, channel_dims)


def may_flatten_table(plan: GroupsPlan, table: Tensor, index: Tensor, row_dim: int = 0) -> bool:
    """Return whether the table is contiguous, or is read often enough to be made so.

    If fewer rows are read than the table has, gathering those rows is the smaller copy.
    """
    if plan.route == "traced" or table.is_contiguous():
        return True
    return index.numel() > shapes.product(table.shape[: row_dim + 1])


def of_table(groups: Local, table: Tensor, index: Tensor, weights: Tensor | None) -> Grouped:
    """Return the groups of the rows ``table[index]``, which are read only if they must be."""
    plan = groups.plan
    index_dims = index.ndim - table.ndim + 1
    gathered = Gathered(groups, index, index_dims)
    if plan.sparse_grad and runtime.records_grad(table):
        # A sparse gradient is as large as the gathered tensor, so there is no memory to save.
        rows = sparse.read(plan.op, table, index, groups.mask())
    elif may_stay_lazy(groups, index_dims) and may_flatten_table(plan, table, index):
        return Grouped(gathered, table.contiguous(), weights)
    else:
        rows = gathered.read(table)
    return of_rows_read(groups, rows, index_dims, weights)


def of_rows_read(groups: Local, rows: Tensor, index_dims: int, weights: Tensor | None) -> Grouped:
    """Return the groups of a gathered tensor, ``rows``, that has been built."""
    if groups.plan.dims[0] >= index_dims and groups.plan.segmented:
        # The segments divide a channel dim, so they apply to the rows and not to the index.
        rows = groups.at_members(rows.expand(*groups.plan.shape), full=True)
    return Grouped(groups, rows, weights)
