"""Groups whose positions are rows of a table, which are read only as they are reduced."""

from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from torchops._core import accuracy, bounds, custom_ops, runtime, shapes, tensors
from torchops._core.kernels import Kernel, Table
from torchops._core.shapes import Shape
from torchops._gather import call as gathers
from torchops._gather.eager import add_at
from torchops._groups import segments, sparse
from torchops._groups.local import Grouped, Local
from torchops._groups.padded import Padded
from torchops._groups.plan import plan_lined_up
from torchops._groups.segmented import Segmented
from torchops._reduce import gradients
from torchops._reduce.groups import Groups, Plan
from torchops._reduce.job import How, Job, is_constant
from torchops._reduce.table import LISTED, SUMS

# Elements of the rows that are read at once, and the most such pieces on an accelerator.
_BLOCK_NUMEL = 2**18
_ACCELERATOR_PIECES = 24
# With a table this much longer than the index, the rows read are small beside its gradient.
_MIN_ROWS_PER_READ = 4


class Gathered(Groups):
    """``inner`` for the statistics that only reduce and pick, whose input is then the table.

    ``index`` has a row for each position, and sizes of 1 for the table's other dims, along which
    the groups are constant.
    """

    index: Tensor

    def __init__(
        self, inner: Groups, index: Tensor, index_dims: int, valid: Tensor | None = None
    ) -> None:
        self.plan, self.mask_shape = inner.plan, inner.mask_shape
        self.slots_shape = inner.slots_shape
        self.inner, self.index, self.index_dims, self._valid = inner, index, index_dims, valid

    def given_mask(self) -> Tensor | None:
        return self.inner.given_mask()

    def listing(self) -> tuple[np.ndarray, np.ndarray]:
        return self.inner.listing()

    def sequence(self) -> Tensor | None:
        return self.inner.sequence()

    def leaves(self) -> tuple[Tensor | None, Tensor | None]:
        return self.inner.leaves()

    def count(self) -> Tensor:
        return self.inner.count()

    def end(self, last: bool) -> tuple[Tensor, Tensor | None]:
        return self.inner.end(last)

    def locate(self, position: Tensor) -> Tensor:
        return self.inner.locate(position)

    def mass(self, weights: Tensor) -> Tensor:
        return self.inner.mass(weights)

    def only(self, valid: Tensor) -> "Gathered":
        """It may differ along a row, which no mask here can, so it clears the weights instead."""
        return Gathered(self.inner, self.index, self.index_dims, valid)

    def read(self, table: Tensor) -> Tensor:
        """The gathered tensor itself."""
        return gathers.read(table, [self.index.view(self.index.shape[: self.index_dims])], 0, 0)

    def reduce(
        self, table: Tensor, how: How, weights: Tensor | None = None, rounded: bool = False
    ) -> Tensor:
        if weights is not None and not (self._valid is None or bounds.is_known_true(self._valid)):
            weights = torch.where(self.inner.broadcast(self._valid), weights, 0)
        stand_in = table[0].expand(*self.index.shape[: self.index_dims], *table.shape[1:])
        job = self.job(how, stand_in, weights, None, rounded, self.index_dims)
        if job.grad and job.route != "traced" and _TABLE.choose(job) is not _TABLE.portable:
            return _Sum.apply(table, weights, job, self)
        return _TABLE.run(job, job, self, table, weights, None)

    def reduce_by_operator(self, job: Job, table: Tensor, weights: Tensor | None) -> Tensor:
        operands = table, weights, self.index, self.given_mask(), *self.leaves()
        return _GATHERED_REDUCE(*operands, list(job.dims), job.how, job.operator_dtype)

    def pick(self, table: Tensor, position: Tensor) -> Tensor:
        leading, count = self.index.shape[: self.index_dims], self.index_dims
        rows = self.inner.pick(self.index.expand(*leading, *position.shape[count:]), position)
        if rows.shape[count:] == (1,) * (table.ndim - 1):
            return gathers.read(table, [rows.view(rows.shape[:count])], 0, 0)
        channels = torch.arange(table[0].numel(), device=table.device).view(table.shape[1:])
        return gathers.read(table.view(-1), [channels + rows * channels.numel()], 0, 0)


def _by_reading(
    job: Job, groups: Gathered, table: Tensor, weights: Tensor | None, _: None
) -> Tensor:
    return groups.inner.reduce(groups.read(table), job.how, weights, job.rounded)


def _in_pieces(
    job: Job, groups: Gathered, table: Tensor, weights: Tensor | None, _: None
) -> Tensor:
    """Add up the rows that are read a piece at a time, for dtypes that ``embedding_bag`` lacks."""
    wide = accuracy.for_terms(job.acc_dtype, job.device, job.length)
    zeros = table.new_zeros(job.reduced, dtype=wide)
    reads, weights = reads_of(groups.inner, groups.index, job.index_dims, zeros, weights)
    totals, count = reads.slopes, len(reads.rows)
    operands = reads.rows, reads.owners, reads.kept, weights
    for rows, owners, kept, factors in tensors.split(operands, 0, count, _piece_size(table, count)):
        terms = tensors.indexable(table).index_select(0, rows)
        terms = tensors.to(tensors.restored(terms, table.dtype), wide)
        terms = terms if factors is None else terms * factors
        terms = terms if kept is None else terms.where(kept.view(-1, *[1] * (table.ndim - 1)), 0)
        totals.index_add_(0, owners, terms)
    result = tensors.to(totals.view(job.reduced), job.acc_dtype)
    return result / groups.divisor() if job.how == "mean" else result


def _piece_size(table: Tensor, count: int) -> int:
    """Return how many of ``count`` rows to read from ``table`` at once."""
    size = max(_BLOCK_NUMEL // table[0].numel(), 1)
    return size if table.is_cpu else max(size, -(-count // _ACCELERATOR_PIECES))


_TABLE: Table[Job] = Table(
    "gathered",
    *LISTED,
    Kernel(
        "device_pieces",
        _in_pieces,
        ("eager",),
        can=lambda job: not job.dtype.is_floating_point,
        pays=lambda job: job.numel > _BLOCK_NUMEL,
        jobs=SUMS,
    ),
    portable=_by_reading,
)


class _Sum(torch.autograd.Function):
    """The table's gradient is a gathered sum too, with the rows and the groups swapped."""

    @staticmethod
    def forward(
        ctx: Any, table: Tensor, weights: Tensor | None, job: Job, gathered: Gathered
    ) -> Tensor:
        groups, needed = gathered.inner, table if ctx.needs_input_grad[1] else None
        ctx.save_for_backward(needed, weights, gathered.index, groups.given_mask())
        ctx.job, ctx.groups, ctx.shape = job, groups.with_mask(None), table.shape
        return _TABLE.run(job, job, gathered, table, weights, None).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (table, weights, index, mask), job = ctx.saved_tensors, ctx.job
        groups = ctx.groups.for_backward(mask, grad)
        grad = _gradient_of_sums(groups, grad, job.how)
        reads, each = reads_of(groups, index, job.index_dims, grad, weights)
        grad_table = grad_weights = None
        if ctx.needs_input_grad[0]:
            grad_table = transposed(reads, each, ctx.shape)
        if ctx.needs_input_grad[1]:
            leading, channels = job.shape[: job.index_dims], weights.shape[job.index_dims :]
            products = _products(reads, table, channels).view(*leading, *channels)
            grad_weights = groups.fill(products).sum_to_size(weights.shape)
        return grad_table, grad_weights, None, None


def _gradient_of_sums(groups: Groups, grad: Tensor, how: How) -> Tensor:
    """Turn the gradient of each group's sum or mean into that of its sum, in the sums' dtype."""
    grad = tensors.to(grad, groups.sum_dtype(grad.dtype))
    return grad / groups.divisor() if how == "mean" else grad


class Reads(NamedTuple):
    """For each position: its row of the table, its row of ``slopes``, and whether it is kept."""

    rows: Tensor
    owners: Tensor
    kept: Tensor | None
    slopes: Tensor


def reads_of(
    groups: Groups, index: Tensor, count: int, grad: Tensor, weights: Tensor | None
) -> tuple[Reads, Tensor | None]:
    """Those, and each position's weights, for an index with ``count`` dims of its own."""
    # Batched gradients cannot be flattened.
    slopes = grad.reshape(shapes.product(grad.shape[:count]), *grad.shape[count:])
    mask = groups.mask()
    numbers = torch.arange(slopes.shape[0], device=grad.device)
    numbers = numbers.view(*grad.shape[:count], *index.shape[count:])
    owners = groups.broadcast(numbers).expand_as(index).flatten()
    if weights is not None:
        weights = weights.expand(*index.shape[:count], *weights.shape[count:]).flatten(0, count - 1)
    kept = None if mask is None else mask.expand_as(index).flatten()
    return Reads(index.flatten(), owners, kept, slopes), weights


def transposed(reads: Reads, weights: Tensor | None, shape: Shape) -> Tensor:
    """The gradient of a table of this shape."""
    rows, owners, kept, slopes = reads
    if _MIN_ROWS_PER_READ * len(rows) >= shape[0]:
        readers = segments.of_slots(rows if kept is None else rows.where(kept, shape[0]), shape[0])
        plan = plan_lined_up(
            slopes, (0,), weights=weights, mask=None, segments=readers, index=owners
        )
        index = owners.view(-1, *[1] * (slopes.ndim - 1))
        swapped = of_table(Segmented(plan, readers, None), slopes, index, weights)
        return swapped.groups.reduce(swapped.input, "sum", weights)
    terms, lined_up = slopes.index_select(0, owners), shapes.along(len(shape), 0, len(rows))
    terms = terms if weights is None else terms * weights
    terms = terms if kept is None else terms.where(kept.view(lined_up), 0)
    return add_at(terms, rows.view(lined_up), 0, shape[0])


def _products(reads: Reads, table: Tensor, channels: Shape) -> Tensor:
    """Each position's row times its group's slope, added up to the weights' own ``channels``."""
    step, parts = _piece_size(table, len(reads.rows)), []
    for rows, owners, kept in tensors.split(reads[:3], 0, len(reads.rows), step):
        values = table.index_select(0, rows)
        if kept is not None and runtime.records_grad(reads.slopes):  # or it would get NaN
            values = torch.where(kept.view(-1, *[1] * len(channels)), values, 0)
        products = values.conj() * reads.slopes.index_select(0, owners)
        parts.append(products.real.sum_to_size(len(rows), *channels))
    return torch.cat(parts)


def _operator_groups(
    table: Tensor,
    weights: Tensor | None,
    index: Tensor,
    mask: Tensor | None,
    slots: Tensor | None,
    lengths: Tensor | None,
    dims: list[int],
) -> Local:
    """Make the groups of positions again from the tensors that the operator was given."""
    rebuilt = None if slots is None or lengths is None else segments.of_members(slots, lengths)
    rows = _without_channels(index, table)
    plan = plan_lined_up(table, dims, weights=weights, mask=mask, segments=rebuilt, index=rows)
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
    """The operator ``torchops::gathered_reduce``: ``Gathered.reduce`` with the eager kernels."""
    positions = _operator_groups(table, weights, index, mask, slots, lengths, dims)
    groups, input, _ = of_table(positions, table, index, weights)
    result = groups.reduce(input, cast(How, reduction), weights, dtype == table.dtype)
    return tensors.to(result, dtype)


def _gathered_reduce_fake(*arguments: Any) -> Tensor:
    table, _weights, index, _mask, _slots, lengths, dims, _reduction, dtype = arguments
    shape = *_without_channels(index, table).shape, *table.shape[1:]
    sizes = [1] * len(dims) if lengths is None else lengths.shape[-1:]
    return table.new_empty(shapes.resized(shape, dims, sizes), dtype=dtype)


def _gathered_reduce_setup(ctx: Any, inputs: Any, output: Tensor) -> None:
    *operands, ctx.dims, ctx.reduction, _dtype = inputs
    ctx.save_for_backward(*operands)


def _gathered_reduce_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """The compiler traces this, and fuses away the rows that the weights' gradient reads."""
    table, weights, index, mask, slots, lengths = ctx.saved_tensors
    groups = _operator_groups(table, weights, index, mask, slots, lengths, ctx.dims)
    grad, rows = _gradient_of_sums(groups, grad, ctx.reduction), _without_channels(index, table)
    grad_table = grad_weights = None
    if ctx.needs_input_grad[0]:
        reads, read_weights = reads_of(groups, index, rows.ndim, grad, weights)
        grad_table = _TABLE_GRADIENT(*reads, read_weights, list(table.shape), table.dtype)
    if weights is not None and ctx.needs_input_grad[1]:
        grad_weights = gradients.weights_gradient(groups, grad, table[rows], weights)
    return grad_table, grad_weights, None, None, None, None, None, None, None


def gathered_sum_backward(
    rows: Tensor,
    owners: Tensor,
    kept: Tensor | None,
    slopes: Tensor,
    weights: Tensor | None,
    table_shape: list[int],
    dtype: torch.dtype,
) -> Tensor:
    """The operator ``torchops::gathered_sum_backward``: the table's gradient, from ``Reads``."""
    return transposed(Reads(rows, owners, kept, slopes), weights, table_shape).to(dtype)


def _gathered_sum_backward_fake(*arguments: Any) -> Tensor:
    _rows, _owners, _kept, slopes, _weights, table_shape, dtype = arguments
    return slopes.new_empty(table_shape, dtype=dtype)


_GATHERED_REDUCE = custom_ops.define(
    gathered_reduce,
    fake=_gathered_reduce_fake,
    setup_context=_gathered_reduce_setup,
    backward=_gathered_reduce_backward,
)
_TABLE_GRADIENT = custom_ops.define(gathered_sum_backward, fake=_gathered_sum_backward_fake)


def may_stay_lazy(groups: Groups, index_dims: int) -> bool:
    """Return whether each group is a list of whole rows of the table, and a kernel takes those."""
    plan, channels = groups.plan, tuple(range(index_dims, len(groups.plan.shape)))
    has_kernel = plan.route != "traced" or runtime.may_call_operator()
    if not (plan.lazy and has_kernel) or 0 in plan.shape or 0 in plan.reduced:
        return False
    return plan.dims[-1] < index_dims and is_constant(groups.mask_shape, channels)


def is_worth_copying(plan: Plan, table: Tensor, index: Tensor, row_dim: int = 0) -> bool:
    """Return whether to make a table contiguous. Reading fewer rows than it has costs less."""
    if plan.route == "traced" or table.is_contiguous():
        return True
    return index.numel() > shapes.product(table.shape[: row_dim + 1])


def of_table(groups: Local, table: Tensor, index: Tensor, weights: Tensor | None) -> Grouped:
    """Return the groups of the rows ``table[index]``, which are read only if they must be."""
    index_dims, plan = index.ndim - table.ndim + 1, groups.plan
    gathered = Gathered(groups, index, index_dims)
    if plan.sparse and runtime.records_grad(table):  # Its gradient has the gathered size anyway.
        rows = sparse.read(plan.op, table, index, groups.mask())
    elif may_stay_lazy(groups, index_dims) and is_worth_copying(plan, table, index):
        return Grouped(gathered, table.contiguous(), weights)
    else:
        rows = gathered.read(table)
    return of_rows_read(groups, rows, index_dims, weights)


def of_rows_read(groups: Local, rows: Tensor, index_dims: int, weights: Tensor | None) -> Grouped:
    """Line the gathered tensor up with its groups, if those are segments of its channels."""
    if groups.plan.dims[0] >= index_dims and groups.plan.segmented:
        rows = groups.at_members(rows.expand(*groups.plan.shape), True)
    return Grouped(groups, rows, weights)
