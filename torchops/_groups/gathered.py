"""Groups whose positions are rows of a table, which are read only as they are reduced."""

from typing import Any

import torch
from torch import Tensor

from torchops._core import bounds, runtime, tensors
from torchops._gather import call as gathers
from torchops._groups.groups import Grouped, Groups
from torchops._groups.segments import from_ids
from torchops._reduce import table as kernels
from torchops._reduce.job import Job, is_constant

# Elements of the rows that are read at once for the weights' gradient.
_BLOCK_NUMEL = 2**18
# With a table this much longer than the index, its gradient is added up for the rows read alone.
_MIN_ROWS_PER_READ = 4


class Gathered:
    """Stands in for ``groups`` in the statistics that only reduce and pick, on the "cpu" route.

    Their input is then the table. ``index`` has a row for each position, and sizes of 1 for the
    table's other dims, along which the groups are constant.
    """

    def __init__(self, groups: Groups, index: Tensor, index_dims: int, valid: Any = None) -> None:
        self.groups, self.index, self.index_dims, self._valid = groups, index, index_dims, valid

    def __getattr__(self, name: str) -> Any:
        return getattr(self.groups, name)

    def only(self, valid: Tensor) -> "Gathered":
        """It may differ along a row, which no mask here can, so it clears the weights instead."""
        return Gathered(self.groups, self.index, self.index_dims, valid)

    def tuned(self, how: str, table: Tensor) -> None:
        return None

    def rows(self) -> Tensor:
        return self.index.view(self.index.shape[: self.index_dims])

    def read(self, table: Tensor) -> Tensor:
        """The gathered tensor itself."""
        return gathers.read(table, [self.rows()], 0, 0)

    def reduce(self, table: Tensor, how: str, weights: Any = None, rounded: bool = False) -> Tensor:
        if self._valid is not None and not bounds.is_known_true(self._valid):
            weights = torch.where(self.groups.broadcast(self._valid), weights, 0)
        stand_in = table[0].expand(*self.rows().shape, *table.shape[1:])
        job = self.groups.job(how, stand_in, weights, None, rounded, self.index_dims)
        if job.grad:
            return _Sum.apply(table, weights, job, self)
        return kernels.run(job, self, table, weights, None)

    def pick(self, table: Tensor, position: Tensor) -> Tensor:
        index, count = self.index, self.index_dims
        rows = self.groups.pick(
            index.expand(*index.shape[:count], *position.shape[count:]), position
        )
        if rows.shape[count:] == (1,) * (table.ndim - 1):
            return gathers.read(table, [rows.view(rows.shape[:count])], 0, 0)
        channels = torch.arange(table[0].numel(), device=table.device).view(table.shape[1:])
        return gathers.read(
            table.view(-1), [torch.add(channels, rows, alpha=channels.numel())], 0, 0
        )


class _Sum(torch.autograd.Function):
    """The table's gradient is a gathered sum too, with the rows and the groups swapped."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, weights: Any, job: Job, gathered: Gathered) -> Tensor:
        groups, needed = gathered.groups, table if ctx.needs_input_grad[1] else None
        ctx.save_for_backward(needed, weights, gathered.index, groups.given_mask())
        ctx.job, ctx.groups, ctx.shape = job, groups.with_mask(None), table.shape
        return kernels.run(job, gathered, table, weights, None).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (table, weights, index, mask), job = ctx.saved_tensors, ctx.job
        groups, count = ctx.groups.for_backward(mask, grad), job.index_dims
        grad = tensors.to(grad, job.acc_dtype)
        grad = grad / groups.divisor() if job.how == "mean" else grad
        slopes = grad.reshape(-1, *job.shape[count:])
        numbers = torch.arange(len(slopes), device="cpu").view(
            *grad.shape[:count], *index.shape[count:]
        )
        owners = groups.broadcast(numbers).expand_as(index).flatten()
        grad_table = grad_weights = None
        if ctx.needs_input_grad[0]:
            grad_table = _transposed(groups, slopes, owners, index, weights, ctx.shape)
        if ctx.needs_input_grad[1]:
            products = _products(groups, table, index, slopes, owners, weights.shape[count:])
            grad_weights = groups.fill(products).sum_to_size(weights.shape)
        return grad_table, grad_weights, None, None


def _transposed(
    groups: Groups, slopes: Tensor, owners: Tensor, index: Tensor, weights: Any, shape: Any
) -> Tensor:
    from torchops._groups.selection import Selection, make_groups  # which imports this module

    mask, count = groups.mask(), index.ndim - slopes.ndim + 1
    ids, rows = (index if mask is None else torch.where(mask, index, 0)).flatten(), None
    if _MIN_ROWS_PER_READ * len(ids) < shape[0]:
        rows, ids = ids.unique(return_inverse=True)
    ids = ids if mask is None else torch.where(mask.expand_as(index).flatten(), ids, -1)
    readers = from_ids("", ids, shape[0] if rows is None else len(rows))
    if weights is not None:
        weights = weights.expand(*index.shape[:count], *weights.shape[count:])
        weights = weights.reshape(len(owners), *weights.shape[count:])
    selection, dtypes = Selection(None, 0, None, readers, weights, owners), (slopes.dtype,) * 2
    swapped, table, weights = make_groups("", slopes, selection, dtypes, lazy=True)
    sums = swapped.reduce(table, "sum", weights)
    return sums if rows is None else sums.new_zeros(shape).index_put_((rows,), sums)


def _products(
    groups: Groups, table: Tensor, index: Tensor, slopes: Tensor, owners: Tensor, channels: Any
) -> Tensor:
    """Each position's row times its group's slope, added up to the weights' own ``channels``."""
    step, parts = max(_BLOCK_NUMEL // table[0].numel(), 1), []
    mask = groups.mask()
    kept = None if mask is None else mask.expand_as(index).reshape(-1, *[1] * len(channels))
    for rows, own, live in tensors.split((index.flatten(), owners, kept), 0, len(owners), step):
        values = table.index_select(0, rows)
        if live is not None and runtime.records_grad(slopes):  # NaN would reach their gradient
            values = torch.where(live, values, 0)
        products = values.conj() * slopes.index_select(0, own)
        parts.append(products.real.sum_to_size(len(rows), *channels))
    return torch.cat(parts).view(*index.shape[: index.ndim - len(channels)], *channels)


def lined_up_index(op: str, groups: Groups, index: Tensor, table: Tensor) -> Tensor:
    """The checked index of each position, with the gathered tensor's rank."""
    count, plan = index.ndim, groups.plan
    index = index.expand(plan.shape[:count]).view(*plan.shape[:count], *[1] * (table.ndim - 1))
    index = groups.at_members(index, True) if plan.dims[0] < count else index
    return _checked_index(op, groups, index, count, table.shape[0])


def _may_stay_lazy(groups: Groups, count: int) -> bool:
    """Whether each group is a list of whole rows of the table."""
    plan, channels = groups.plan, tuple(range(count, len(groups.plan.shape)))
    if plan.route != "cpu" or 0 in plan.shape or 0 in plan.reduced:
        return False
    return plan.dims[-1] < count and is_constant(groups.mask_shape, channels)


def of_table(groups: Groups, table: Tensor, index: Tensor, weights: Any, lazy: bool) -> Grouped:
    count, plan = index.ndim - table.ndim + 1, groups.plan
    gathered: Any = Gathered(groups, index, count)
    # A strided table would be copied, which is worse than gathering fewer rows than it has.
    cheap = lazy and plan.route == "cpu" and (table.is_contiguous() or index.numel() > len(table))
    if cheap and _may_stay_lazy(groups, count):
        return gathered, table.contiguous(), weights
    input = gathered.read(table)
    if plan.dims[0] < count or groups.slots_shape is None:
        return groups, input, weights
    return groups, groups.at_members(input.expand(*plan.shape), True), weights


def of_segments(groups: Any, input: Tensor, weights: Any, lazy: bool) -> Grouped:
    """Spans are a gathered pool of the input's own rows."""
    (dim,), members = groups.plan.dims, groups.members()
    if lazy and members is not None and _may_stay_lazy(groups, dim + 1):
        leading = input.shape[: dim + 1]
        firsts = torch.arange(0, leading.numel(), leading[-1], device="cpu")
        index = firsts.view(*leading[:-1], *[1] * (input.ndim - dim)) + members
        if input.is_contiguous() or index.numel() > leading.numel():
            return of_table(groups, input.flatten(0, dim), index, weights, lazy)
    input = input.expand(*groups.plan.shape) if groups.batch_dims else input
    return groups, groups.at_members(input, True), weights


def _checked_index(op: str, groups: Groups, index: Tensor, count: int, rows: int) -> Tensor:
    """``index``, with any row in place of one that no group keeps. It has ``count`` own dims."""
    if groups.plan.route == "cpu" and bounds.are_within(index, rows - 1):
        return index
    mask, given = groups.mask(), index
    if mask is not None:
        channels = tuple(range(count, mask.ndim))
        varies = channels and (
            groups.plan.route == "traced" or not is_constant(mask.shape, channels)
        )
        mask = mask.int().sum(channels, True) > 0 if varies else mask
        index = torch.where(mask, index, 0)

    def complaint(at: list[int]) -> Exception:
        value = int(given[tuple(at)])
        (dim, *_), device = groups.plan.dims, given.device
        if dim < count:  # for spans, from a member to its position
            steps = tensors.steps(given.ndim, dim, given.shape[dim], device)
            at[dim] = int(groups.locate(steps).expand_as(given)[tuple(at)])
        return IndexError(
            f"{op}: {bounds.subscript('indices', at[:count])} is {value}, but input has {rows} "
            "rows. If it marks padding, leave it out with a mask, such as indices >= 0."
        )

    summary = f"{op}: an index is out of range. If it marks padding, leave it out with a mask."
    if rows == 0:
        dropped = torch.zeros_like(index, dtype=torch.bool) if mask is None else ~mask
        bounds.require(dropped.expand_as(index), summary, complaint)
    return bounds.require_range(index, runtime.longest([rows - 1, 0]), summary, complaint)
