"""Groups whose positions lie on several ranks. Only tensors of the result's size are exchanged."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torchops._core import dtypes, masks, shapes, sharded, tensors
from torchops._core.shapes import Dims, Shape
from torchops._core.sharded import Split
from torchops._groups.groups import Grouped, Groups
from torchops._groups.plan import Plan, mask_dims
from torchops._groups.selection import Dtypes, Selection, converted, make_groups
from torchops._reduce.job import Terms


def _all_reduce(tensor: Tensor, ranks: Sequence[Any], how: Any) -> Tensor:
    result = tensor.clone(memory_format=torch.contiguous_format)
    for group in ranks:
        dist.all_reduce(result, how, group)
    return result


class _Sum(torch.autograd.Function):
    """Adds up the ranks' parts, or passes a whole on as it is. Each is the other's derivative."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, ranks: Sequence[Any], add: bool) -> Tensor:
        ctx.ranks, ctx.add = ranks, add
        return _all_reduce(tensor, ranks, dist.ReduceOp.SUM) if add else tensor.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Sum.apply(grad, ctx.ranks, not ctx.add), None, None


class _FromOwner(torch.autograd.Function):
    """``_Sum`` for parts of which all but one are 0. It moves bytes, so any value stays exact."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, ranks: Sequence[Any]) -> Tensor:
        ctx.ranks = ranks
        bytes = _all_reduce(tensor.flatten().view(torch.uint8), ranks, dist.ReduceOp.MAX)
        return bytes.view(tensor.dtype).view(tensor.shape).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Sum.apply(grad, ctx.ranks, False), None


class Sharded(Groups):
    """``local`` holds this rank's positions. ``sizes`` are those of the whole pooled dims."""

    def __init__(self, local: Groups, split: Split, sizes: Shape, has_part: bool) -> None:
        self.plan, self.mask_shape = replace(local.plan, across=True, chosen={}), local.mask_shape
        self._local, self._split, self._sizes = local, split, sizes
        dims = local.plan.dims
        self._ranks = [split.mesh.get_group(a) for a, dim in enumerate(split.dims) if dim in dims]
        self._starts = [split.offset(dim, size) for dim, size in zip(dims, sizes, strict=True)]
        self._own = [local.plan.shape[dim] for dim in dims]
        self._has_part = has_part  # if not, `local` is one position of padding

    def given_mask(self) -> Any:
        return self._local.given_mask()

    def with_mask(self, mask: Tensor | None, plan: Plan | None = None) -> "Sharded":
        return Sharded(self._local.with_mask(mask, plan), self._split, self._sizes, self._has_part)

    def spanning(self, values: Tensor) -> Tensor:
        return self._local.spanning(values)

    def tuned(self, how: str, input: Tensor, *arguments: Any) -> Any:
        return self._local.tuned(how, input, *arguments) if how == "fill" else None

    def count(self) -> Tensor:
        if self._count is None:
            self._count = _all_reduce(self._local.count(), self._ranks, dist.ReduceOp.SUM)
        return self._count

    def reduce(
        self, input: Tensor, how: str, weights: Tensor | None = None, rounded: bool = False
    ) -> Tensor:
        if how in ("sum", "mean"):
            total = _Sum.apply(self._local.reduce(input, "sum", weights), self._ranks, True)
            return total / self.divisor() if how == "mean" else total
        if how == "prod":
            return _all_reduce(self._local.reduce(input, how), self._ranks, dist.ReduceOp.PRODUCT)
        position = self._arg_extreme(input, "argmax" if how.endswith("max") else "argmin")
        return position if how.startswith("arg") else self.pick(input, position)

    def sum_terms(
        self, input: Tensor, center: Tensor, terms: Terms, weights: Tensor | None = None
    ) -> Sequence[Tensor]:
        parts = torch.stack(list(self._local.sum_terms(input, center, terms, weights)))
        return _Sum.apply(parts, self._ranks, True).unbind()

    def _whole(self, position: Tensor) -> Tensor:
        """A local position as one in the whole input."""
        result = torch.zeros_like(position)
        places = tensors.coordinates(position, self._own)
        for place, start, size in zip(places, self._starts, self._sizes, strict=True):
            result = result * size + place + start
        return result

    def _first_of(self, position: Tensor, candidate: Tensor) -> Tensor:
        """The least of the candidates' positions. They may be negative, to come first."""
        length = shapes.product(self._sizes)
        offered = torch.where(candidate, position, length)
        return _all_reduce(offered, self._ranks, dist.ReduceOp.MIN) % length

    def _arg_extreme(self, input: Tensor, how: str) -> Tensor:
        position = self._local.reduce(input, how)
        values = self._local.pick(input, position).to(dtypes.accumulator(input.dtype))
        some, nan = self._local.count() > 0, values.isnan()
        offered = torch.where(some & ~nan, values, dtypes.identity(how, values.dtype))
        combine = dist.ReduceOp.MAX if how == "argmax" else dist.ReduceOp.MIN
        best = _all_reduce(offered, self._ranks, combine)
        position = self._whole(position) - nan * shapes.product(self._sizes)  # a NaN wins
        return self._first_of(position, some & (nan | (values == best)))

    def end(self, last: bool) -> tuple[Tensor, Tensor | None]:
        position, some = self._whole(self._local.end(last)[0]), self._local.count() > 0
        if not last:
            return self._first_of(position, some), self.nonempty()
        return _all_reduce(position * some, self._ranks, dist.ReduceOp.MAX), self.nonempty()

    def pick(self, input: Tensor, position: Tensor) -> Tensor:
        local = torch.zeros_like(position)
        owned = torch.full_like(position, self._has_part, dtype=torch.bool)
        places = tensors.coordinates(position, self._sizes)
        for place, start, size in zip(places, self._starts, self._own, strict=True):
            owned = owned & (place >= start) & (place < start + size)
            local = local * size + (place - start).clamp(0, size - 1)
        values = tensors.where(owned, self._local.pick(input, local), 0)
        return _FromOwner.apply(values, self._ranks)


def _across_ranks(
    op: str, types: Dtypes, input: Tensor, local: Selection, split: Split, shape: Shape
) -> Grouped:
    """The groups of an input of shape ``shape``, from this rank's part of each argument."""
    dims: Dims = local.dim
    if local.lengths is not None:
        columns = local.lengths.reshape(len(local.lengths) if local.lengths.ndim else 1, len(dims))
        ends = [masks.check_lengths(op, columns, shape[d], k) for k, d in enumerate(dims)]
        starts = [split.offset(d, shape[d]) for d in dims]
        own = [(n - s).clamp(0, input.shape[d]) for n, s, d in zip(ends, starts, dims, strict=True)]
        local = local._replace(lengths=torch.stack(own, 1))
    groups, input, weights = make_groups(op, input, local, types)
    missing = [d for d in dims if input.shape[d] == 0]
    if missing:  # this rank has no positions, but takes part with one that is padding

        def padded(t: Any) -> Any:
            return t if t is None else tensors.with_spare(t, [d for d in missing if not t.shape[d]])

        input, mask, weights = padded(input), padded(groups.mask()), padded(weights)
        nothing = input.new_zeros(
            [1] * input.ndim if mask is None else mask.shape, dtype=torch.bool
        )
        padding = Selection(nothing, dims, None, None, weights)
        groups, input, weights = make_groups(op, input, padding, types)
    return Sharded(groups, split, [shape[d] for d in dims], not missing), input, weights


def pool_shards(
    op: str, types: Dtypes, finish: Callable[..., list[Tensor]], input: Tensor, selection: Selection
) -> list[Tensor]:
    """Pool a DTensor where it lies. Only its segments' own dims are gathered first."""
    given = Selection(*converted(op, selection, types[1]))
    mask, lengths, weights = map(sharded.meta, (given.mask, given.lengths, given.weights))
    stand_ins = Selection(
        mask, given.dim, lengths, given.segments and given.segments.to("meta"), weights
    )
    whole = make_groups(op, sharded.meta(input), stand_ins, types)
    shape, dims, rank = finish(*whole)[0].shape, whole[0].plan.dims, input.ndim
    free = range(rank) if given.segments is None else range(dims[0] + 1, rank)

    def located(tensor: Any, covered: Any) -> tuple[Any, sharded.DimMap]:
        pairs = [] if tensor is None else enumerate(covered[: tensor.ndim])
        return tensor, {d: k for k, d in pairs if d in free and tensor.shape[k] == input.shape[d]}

    operands = [located(input, range(rank)), located(given.lengths, [shapes.batch_dim(rank, dims)])]
    for each in (given.mask, given.weights):
        operands.append(located(each, () if each is None else mask_dims(each.ndim, rank, dims)))
    split = sharded.split_of(operands)
    part = split.local(*operands[0])
    lengths, mask, weights = [t if t is None else split.local(t, own) for t, own in operands[1:]]
    local = Selection(mask, dims, lengths, given.segments, weights)
    if any([each in dims for each in split.dims]):
        grouped = _across_ranks(op, types, part, local, split, input.shape)
    else:
        grouped = make_groups(op, part, local, types)
    kept = [d for d in range(rank) if len(shape) == rank or d not in dims]
    own = {d: k for k, d in enumerate(kept) if d not in dims}
    return [split.whole(each, own, shape) for each in finish(*grouped)]
