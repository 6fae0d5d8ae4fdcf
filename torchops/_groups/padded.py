"""Groups that are the rows of a padded batch."""

import numpy as np
import torch
from torch import Tensor

from torchops._core import dtypes, masks, runtime, shapes, tensors
from torchops._core.arguments import Scalar
from torchops._groups.local import Local
from torchops._reduce.groups import Plan
from torchops._sequences import order

# On the CPU, a mask of this many elements is counted sooner as bytes.
_MIN_BYTE_COUNT_NUMEL = 2**16


class Padded(Local):
    """Until someone asks for the mask, ``lengths`` stay lengths."""

    def __init__(self, plan: Plan, mask: Tensor | None, lengths: Tensor | None = None) -> None:
        self.plan, self._mask, self._lengths = plan, mask, lengths
        self.mask_shape = plan.mask if lengths is not None else None if mask is None else mask.shape

    def mask(self) -> Tensor | None:
        if self._mask is None and self._lengths is not None:
            shape, (dim,) = self.plan.shape, self.plan.dims
            steps = tensors.steps(len(shape), dim, shape[dim], self.plan.device)
            self._mask = steps < self._lengths
        return self._mask

    given_mask = mask

    def with_mask(self, mask: Tensor | None, plan: Plan | None = None) -> "Padded":
        return Padded(plan or self.plan, mask)

    def locate(self, position: Tensor) -> Tensor:
        return position

    def broadcast(self, values: Tensor) -> Tensor:
        return values

    def _along_groups(self, values: Tensor) -> Tensor:
        """``values``, expanded in the grouped dims."""
        plan, own = self.plan, values.shape
        sizes = shapes.resized(own, plan.dims, [plan.shape[dim] for dim in plan.dims])
        return values if plan.route != "traced" and list(own) == sizes else values.expand(*sizes)

    def spanning(self, values: Tensor) -> Tensor:
        values, mask = self._along_groups(values), self.mask()
        return values if mask is None else torch.broadcast_tensors(values, mask)[0]

    def count(self) -> Tensor:
        plan = self.plan
        if self._lengths is not None:
            return self._lengths
        if self._mask is None:
            length = shapes.product([plan.shape[dim] for dim in plan.dims])
            return torch.full([1] * len(plan.shape), length, device=plan.device)
        if self._count is None:
            self._count = self._sum_of(self._mask, torch.int64)
        return self._count

    def _sum_of(self, mask: Tensor, dtype: torch.dtype) -> Tensor:
        """The CPU's ``sum`` converts all of its input first, which for bools is slow."""
        mask, dims = self._along_groups(mask), self.plan.dims
        if self.plan.route == "cpu" and _MIN_BYTE_COUNT_NUMEL <= mask.numel() < 2**31:
            return masks.as_bytes(mask).sum(dims, True, dtype=torch.int32).to(dtype)
        return mask.sum(dims, True, dtype=dtype)

    def divisor(self) -> Tensor:
        plan, mask = self.plan, self._mask if self._lengths is None else None
        if self._divisor is None and mask is not None and plan.route != "traced":  # a launch less
            self._divisor = self._sum_of(mask, dtypes.real(plan.acc_dtype)).clamp_min(1)
        return super().divisor()

    def nonempty(self) -> Tensor | None:
        if self._lengths is not None or self._mask is None:
            return None if self._lengths is None else self._lengths > 0
        if self.plan.route == "cpu" and self._mask.numel():  # where `any` is five times slower
            return self._mask.amax(self.plan.dims, True)
        return tensors.to(tensors.exportable(self._mask).any(self.plan.dims, True), torch.bool)

    def end(self, last: bool) -> tuple[Tensor, Tensor | None]:
        if self._lengths is not None or self._mask is None:
            count = self.count()
            return (count - 1).clamp_min(0) if last else torch.zeros_like(count), self.nonempty()
        # On bytes, the argmax that torch 2.16 compiles for AVX2 can point past the end.
        traced, dims, mask = runtime.is_traced(), self.plan.dims, self._along_groups(self._mask)
        flat = tensors.merged(mask.int() if traced else mask, dims)
        some, position = (flat.flip(dims[0]) if last else flat).max(dims[0], True)
        if last:
            position = flat.shape[dims[0]] - 1 - position
        some = some.bool() if traced else some
        return tensors.unmerged(position, dims), tensors.unmerged(some, dims)

    def pick(self, input: Tensor, position: Tensor) -> Tensor:
        dims = self.plan.dims
        source, together = tensors.adjacent(input, dims), range(dims[0], dims[0] + len(dims))
        where = [position.squeeze(dims[1:]) if dims[1:] else position]
        if dims[1:] and tensors.may_flatten(source, together):
            source = source.flatten(together[0], together[-1])
        elif dims[1:]:
            where = tensors.coordinates(where[0], [input.shape[dim] for dim in dims])
        # The backward of the CPU's gather would make a float32 copy of the whole gradient.
        half = input.dtype in dtypes.HALVES and self.plan.route == "cpu"
        take = tensors.take_by_indexing if half and runtime.records_grad(input) else tensors.take
        return tensors.unmerged(take(source, where, dims[0]), dims)

    def leaves(self) -> tuple[None, None]:
        return None, None

    def _with_holes(self) -> Tensor | None:
        """The mask, unless each row is known to keep one run."""
        if self._lengths is not None or self._mask is None:
            return None
        mask, dim = self._along_groups(self._mask), self.plan.dims[0]
        return None if self.plan.route == "cpu" and not _has_holes(mask, dim) else mask

    def sequence(self) -> Tensor | None:
        mask = self._with_holes()
        return None if mask is None else order.kept_first(mask, self.plan.dims[0])

    def ranked(self, values: Tensor, descending: bool) -> Tensor:
        dims, mask = self.plan.dims, self.mask()
        readable = self.plan.route == "cpu" and values.is_floating_point()
        if mask is not None and readable and self.reduce(values, "sum").isfinite().all():
            values, mask = self.fill(values, -torch.inf if descending else torch.inf), None
        best = tensors.stable_argsort(tensors.merged(values, dims), dims[0], descending)
        if mask is not None:
            kept = tensors.merged(self._along_groups(mask), dims).expand_as(best)
            best = best.gather(dims[0], order.kept_first(kept.gather(dims[0], best), dims[0]))
        return tensors.unmerged(best, dims)

    def shift(self, values: Tensor, by: int, before: Tensor | Scalar) -> Tensor:
        if abs(by) != 1 or self.plan.route == "cpu" or (mask := self._with_holes()) is None:
            return super().shift(values, by, before)
        sources, found = order.last_kept(mask, self.plan.dims[0], by < 0, step=1)
        moved = tensors.take(values, (sources,), self.plan.dims[0])
        return order.selected(self, found.logical_and(mask), moved, before)

    def nearest(self, values: Tensor, reverse: bool, before: Tensor | Scalar) -> Tensor:
        (dim,), mask = self.plan.dims, self.mask()
        assert mask is not None
        sources, found = order.last_kept(self._along_groups(mask), dim, reverse, step=0)
        return order.selected(self, found > 0, order.read_often(values, sources, dim), before)


def _has_holes(mask: Tensor, dim: int) -> bool:
    """Whether some row keeps more than one run of positions."""
    kept = masks.as_bytes(mask).numpy().view(bool).swapaxes(0, dim)
    runs = np.count_nonzero(kept[1:] > kept[:-1]) + np.count_nonzero(kept[0])
    return bool(runs > np.count_nonzero(kept.any(0)))
