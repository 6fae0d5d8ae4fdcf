"""Collectives over a set of ranks, with their derivatives.

Every collective here is built on one all-reduce of sums. To gather values, for example, each rank
puts its own into an otherwise empty tensor, and those tensors are added up.

A value that all ranks hold is one value, and each rank holds its whole gradient, as for a
replicated DTensor. So a sum over the ranks passes its gradient back unchanged, and a shared value
that each rank goes on to use differently needs its gradient summed: that is ``all_reduce_grad``.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from torchops._core import dtypes, runtime, tensors

Result = TypeVar("Result")


def _all_reduce(tensor: Tensor, group: Any) -> Tensor:
    """Return the sum of ``tensor`` over a process group, in a way that a graph can record."""
    from torch.distributed import _functional_collectives  # This is slow to import.

    total = _functional_collectives.all_reduce(tensor, "sum", group)
    return total if runtime.in_compile_or_export() else total.wait()


class _SumOrCopy(torch.autograd.Function):
    """Adds up the ranks' tensors, or only copies one. Each of the two is the other's derivative."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, groups: Sequence[Any], adds: bool) -> Tensor:
        ctx.groups, ctx.adds = groups, adds
        for group in groups if adds else ():
            tensor = _all_reduce(tensor.contiguous(), group)
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _SumOrCopy.apply(grad, ctx.groups, not ctx.adds), None, None


class Ranks(NamedTuple):
    """The ranks along some axes of a mesh. All of them must make the same calls, in one order."""

    # There is a process group for each axis, outermost first. With none, this rank is alone.
    groups: Sequence[Any]

    def rank_and_count(self) -> tuple[int, int]:
        """Return this rank's number among the ranks, and how many they are."""
        rank, count = 0, 1
        for group in self.groups:
            rank, count = rank * group.size() + group.rank(), count * group.size()
        return rank, count

    def all_reduce_sum(self, part: Tensor) -> Tensor:
        """Return the sum of all ranks' ``part``."""
        if part.is_complex():
            pair = self.all_reduce_sum(torch.stack([part.real, part.imag]))
            return torch.complex(*pair.unbind())
        return _SumOrCopy.apply(part, self.groups, True)

    def all_reduce_grad(self, shared: Tensor) -> Tensor:
        """Return ``shared``, which all ranks hold, so that its gradient is summed over them.

        Call it before each rank uses the value in a different way.
        """
        if not (self.groups and runtime.records_grad(shared)):
            return shared
        if shared.is_complex():
            pair = self.all_reduce_grad(torch.stack([shared.real, shared.imag]))
            return torch.complex(*pair.unbind())
        return _SumOrCopy.apply(shared, self.groups, False)

    def select_from_owner(self, is_owner: Tensor, part: Tensor) -> Tensor:
        """Return each element of ``part`` from the one rank on which ``is_owner`` is true there.

        The result is exact in every dtype.
        """
        bits = tensors.indexable(part)
        wide = tensors.to(bits, dtypes.accumulator(bits.dtype))
        # The other ranks add -0.0, since adding 0.0 would turn the owner's -0.0 into 0.0.
        total = self.all_reduce_sum(torch.where(is_owner, wide, -wide.new_zeros(())))
        return tensors.view_as_dtype(tensors.to(total, bits.dtype), part.dtype)

    def all_gather(self, part: Tensor) -> Tensor:
        """Return every rank's ``part``, stacked along a new dim 0."""
        rank, count = self.rank_and_count()
        is_owner = tensors.arange_along(part.ndim + 1, 0, count, part.device) == rank
        return self.select_from_owner(is_owner, part)

    def all_reduce_max(self, number: int, device: torch.device) -> int:
        """Return the largest of the ranks' numbers. This synchronises an accelerator."""
        if not self.groups:
            return number
        return self.all_gather(torch.full((), number, device=device)).max().item()  # type: ignore[return-value]

    def raise_on_all_ranks(self, op: str, like: Tensor, check: Callable[[], Result]) -> Result:
        """Return ``check()``. If it fails on one rank, fail on all, so that none is left waiting.

        If the values of ``like`` cannot be read, as on an accelerator, the ranks do not confer. A
        bad value is then an assertion, which ends its rank's process.
        """
        if not (self.groups and runtime.is_readable(like)):
            return check()
        try:
            result = check()
        except (TypeError, ValueError, IndexError):
            self.all_reduce_max(1, like.device)
            raise
        if self.all_reduce_max(0, like.device):
            raise ValueError(f"{op}: another rank refused its part of the call. See its error.")
        return result
