"""Collectives with their derivatives. Every rank holds the whole gradient of what they share."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from torchops._core import dtypes, runtime, tensors

Result = TypeVar("Result")


class _Sum(torch.autograd.Function):
    """Adds up the ranks' parts, or passes a whole on as it is. Each is the other's derivative."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, groups: Sequence[Any], add: bool) -> Tensor:
        ctx.groups, ctx.add = groups, add
        for group in groups if add else ():
            tensor = runtime.all_sum(tensor.contiguous(), group)
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Sum.apply(grad, ctx.groups, not ctx.add), None, None


class Ranks(NamedTuple):
    groups: Sequence[Any]  # a process group for each axis of a mesh, outermost first

    def own(self) -> tuple[int, int]:
        """This rank's number among them, and how many they are."""
        number, count = 0, 1
        for group in self.groups:
            number, count = number * group.size() + group.rank(), count * group.size()
        return number, count

    def sum(self, part: Tensor) -> Tensor:
        if part.is_complex():
            return torch.complex(*self.sum(torch.stack([part.real, part.imag])).unbind())
        return _Sum.apply(part, self.groups, True)

    def share(self, whole: Tensor) -> Tensor:
        """A value that all hold, before each uses it in a way of its own."""
        if not (self.groups and runtime.records_grad(whole)):
            return whole
        if whole.is_complex():
            return torch.complex(*self.share(torch.stack([whole.real, whole.imag])).unbind())
        return _Sum.apply(whole, self.groups, False)

    def from_owner(self, owned: Tensor, part: Tensor) -> Tensor:
        """Exactly the ``part`` of the one rank that has ``owned``, in any dtype."""
        bits = tensors.indexable(part)
        wide = tensors.to(bits, dtypes.accumulator(bits.dtype))
        total = self.sum(torch.where(owned, wide, -wide.new_zeros(())))  # -0.0 changes no value
        return tensors.restored(tensors.to(total, bits.dtype), part.dtype)

    def gather(self, part: Tensor) -> Tensor:
        """Every rank's ``part``, along a new dim 0."""
        number, count = self.own()
        return self.from_owner(tensors.steps(part.ndim + 1, 0, count, part.device) == number, part)

    def largest(self, value: int, device: torch.device) -> int:
        """Of a number that each rank has. It synchronises an accelerator."""
        if not self.groups:
            return value
        return self.gather(torch.full((), value, device=device)).max().item()  # type: ignore[return-value]

    def together(self, op: str, like: Tensor, check: Callable[[], Result]) -> Result:
        """``check()``, which fails on all ranks if it does on one, so that none is left waiting.

        Where values cannot be read, a bad one is an assertion, which ends the rank's process.
        """
        if not (self.groups and runtime.is_readable(like)):
            return check()
        try:
            result = check()
        except (TypeError, ValueError, IndexError):
            self.largest(1, like.device)
            raise
        if self.largest(0, like.device):
            raise ValueError(f"{op}: another rank refused its part of the call. See its error.")
        return result
