"""Groups whose positions lie on several ranks. Only tensors of the result's size are exchanged."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torchops._core import bounds, dtypes, masks, shapes, tensors
from torchops._core.shapes import Dims, Shape
from torchops._core.sharded import Split
from torchops._pool import grouping, portable
from torchops._pool.grouping import Selection
from torchops._pool.groups import Groups, Terms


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
        self.plan, self.input, self.weights = local.plan, local.input, local.weights
        self._local, self._split, self._sizes = local, split, sizes
        dims = local.plan.dims
        self._ranks = [split.mesh.get_group(a) for a, dim in enumerate(split.dims) if dim in dims]
        self._starts = [split.offset(dim, size) for dim, size in zip(dims, sizes, strict=True)]
        self._own = [local.plan.shape[dim] for dim in dims]
        self._has_part = has_part  # if not, `local` is one position of padding
        self._count: Tensor | None = None

    def mask(self) -> Tensor | None:
        return self._local.mask()

    def over(self, input: Tensor, weights: Tensor | None = None) -> "Sharded":
        return Sharded(self._local.over(input, weights), self._split, self._sizes, self._has_part)

    def only(self, valid: Tensor) -> "Sharded":
        return Sharded(self._local.only(valid), self._split, self._sizes, self._has_part)

    def count(self) -> Tensor:
        if self._count is None:
            self._count = _all_reduce(self._local.count(), self._ranks, dist.ReduceOp.SUM)
        return self._count

    def sum(self, mean: bool = False) -> Tensor:
        total = _Sum.apply(self._local.sum(), self._ranks, True)
        return total / self.divisor() if mean else total

    def centered_sums(self, center: Tensor, terms: Terms) -> list[Tensor]:
        local = self._local
        plain = self.records_grad()  # the kernels' own derivatives are for whole groups
        parts = (
            Groups.centered_sums(local, center, terms)
            if plain
            else local.centered_sums(center, terms)
        )
        return list(_Sum.apply(torch.stack(parts), self._ranks, True).unbind())

    def _whole(self, position: Tensor) -> Tensor:
        """A local position as one in the whole input."""
        result = torch.zeros_like(position)
        places = portable.coordinates(position, self._own)
        for place, start, size in zip(places, self._starts, self._sizes, strict=True):
            result = result * size + place + start
        return result

    def _first_of(self, position: Tensor, candidate: Tensor) -> Tensor:
        """The least of the candidates' positions. They may be negative, to come first."""
        length = shapes.product(self._sizes)
        offered = torch.where(candidate, position, length)
        return _all_reduce(offered, self._ranks, dist.ReduceOp.MIN) % length

    def extreme(self, largest: bool) -> Tensor:
        return self.pick(self.arg_extreme(largest)).detach()

    def arg_extreme(self, largest: bool) -> Tensor:
        position = self._local.arg_extreme(largest)
        values = self._local.pick(position).detach()
        values = values.to(dtypes.accumulator(values.dtype))
        some, nan = self._local.count() > 0, values.isnan()
        offered = torch.where(some & ~nan, values, dtypes.reduction_identity(values.dtype, largest))
        best = _all_reduce(
            offered, self._ranks, dist.ReduceOp.MAX if largest else dist.ReduceOp.MIN
        )
        position = self._whole(position) - nan * shapes.product(self._sizes)  # a NaN wins
        return self._first_of(position, some & (nan | (values == best)))

    def end(self, last: bool) -> Tensor:
        position, some = self._whole(self._local.end(last)), self._local.count() > 0
        if not last:
            return self._first_of(position, some)
        return _all_reduce(position * some, self._ranks, dist.ReduceOp.MAX)

    def pick(self, position: Tensor) -> Tensor:
        local, owned = (
            torch.zeros_like(position),
            torch.full_like(position, self._has_part, dtype=torch.bool),
        )
        places = portable.coordinates(position, self._sizes)
        for place, start, size in zip(places, self._starts, self._own, strict=True):
            owned = owned & (place >= start) & (place < start + size)
            local = local * size + (place - start).clamp(0, size - 1)
        return _FromOwner.apply(tensors.where(owned, self._local.pick(local), 0), self._ranks)


def across_ranks(
    op: str,
    wide: torch.dtype,
    input: Tensor,
    dims: Dims,
    local: Selection,
    split: Split,
    shape: Any,
) -> Groups:
    """The groups of an input of shape ``shape``, from this rank's part of each argument."""
    mask, lengths, weights, _ = local
    if lengths is not None:
        columns = lengths.reshape(lengths.shape[0] if lengths.ndim else 1, len(dims))
        ends = [masks.check_lengths(op, columns, shape[d], k) for k, d in enumerate(dims)]
        starts = [split.offset(d, shape[d]) for d in dims]
        own = [(n - s).clamp(0, input.shape[d]) for n, s, d in zip(ends, starts, dims, strict=True)]
        lengths = torch.stack(own, 1)
    groups = grouping.of(op, input, dims, Selection(mask, lengths, weights, None), wide, None)
    missing = [d for d in dims if input.shape[d] == 0]
    if missing:  # this rank has no positions, but takes part with one that is padding

        def padded(tensor: Any) -> Any:
            return (
                tensor
                if tensor is None
                else tensors.with_spare(tensor, [d for d in missing if tensor.shape[d] == 0])
            )

        nothing = torch.zeros([1] * input.ndim, dtype=torch.bool, device=input.device)
        groups = groups.part(
            padded(input), bounds.both(padded(groups.mask()), nothing), padded(groups.weights)
        )
    return Sharded(groups, split, [shape[d] for d in dims], not missing)
