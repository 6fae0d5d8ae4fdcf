"""Choosing among several implementations of one computation.

A ``Table`` lists kernels in order of preference, and ends with a portable one, made of plain
operators, that always works. It chooses by a ``CallPlan``, which describes a call without holding
its data. The plan remembers the choice, so a call whose plan is cached does not choose again.

A plan's route says what a kernel may assume. On ``"cpu"`` it may read values. On ``"device"``,
which is for accelerators and dispatch modes, it may not. On ``"traced"``, sizes may be symbolic.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from torchops._core import plan_cache, runtime
from torchops._core.runtime import Route
from torchops._core.shapes import Shape

# Every table is listed here, so that tests and benchmarks can reach all kernels.
TABLES: list["Table"] = []
_forced_names: list[str] = []


class CallInfo(NamedTuple):
    """This describes a call's input, and gives a ``CallPlan`` its first fields, in order.

    On the traced route ``strides`` is empty, since a graph may run on any layout.
    """

    route: Route
    device: torch.device
    dtype: torch.dtype
    needs_grad: bool  # Whether autograd may be recording.
    shape: Shape
    strides: Shape


@dataclass
class CallPlan:
    """This is what a table chooses by. Each family of ops adds its own fields in a subclass."""

    route: Route
    device: torch.device
    dtype: torch.dtype
    needs_grad: bool
    shape: Shape
    strides: Shape
    # Each table remembers its choice here, under its own name.
    chosen: dict[str, "Kernel"] = field(default_factory=dict, kw_only=True)
    # If a table serves several kinds of job, a kernel runs only if its `kinds` include this one.
    kind = ""


def describe(input: Tensor, data: Tensor | None, *positions: Tensor | None) -> CallInfo:
    """Describe a call on ``input``.

    ``data`` is a second differentiable tensor, such as weights. ``positions`` are the tensors that
    are not differentiable, such as indices and masks, and they only affect the route.
    """
    route = runtime.route(input, data, *positions)
    grad = input.requires_grad or (data is not None and data.requires_grad)
    if route == "traced":
        grad = grad or runtime.is_transformed()  # vmap hides requires_grad.
    grad = grad and torch.is_grad_enabled()
    strides = () if route == "traced" else input.stride()
    return CallInfo(route, input.device, input.dtype, grad, input.shape, strides)


AnyPlan = TypeVar("AnyPlan", bound=CallPlan)


def _always(plan: object) -> bool:
    """Accept every plan. This is the default for both of a kernel's conditions."""
    return True


@dataclass
class Kernel(Generic[AnyPlan]):
    """This is one row of a table: an implementation, and the calls that it should get.

    On the traced route, neither condition may compare a size, since that would tie the graph to the
    outcome. Neither condition may assume that the other holds.

    Attributes:
        name: The name by which tests and benchmarks force this kernel.
        run: The implementation. It has the signature of the table's portable kernel.
        routes: The routes on which it may run.
        can: Tells whether it gives the right result for a plan.
        pays: Tells whether it is faster, or saves memory, for a plan.
        kinds: The values of ``CallPlan.kind`` that it serves.
    """

    name: str
    run: Callable[..., Any]
    routes: tuple[Route, ...] = ("cpu",)
    can: Callable[[AnyPlan], bool] = _always
    pays: Callable[[AnyPlan], bool] = _always
    kinds: tuple[str, ...] = ("",)


class Table(Generic[AnyPlan]):
    """A table runs the first kernel that can and pays, or ``portable`` if there is none.

    An eager kernel that meets values which it cannot handle returns ``NotImplemented``, and the
    search goes on below it.
    """

    def __init__(self, name: str, *kernels: Kernel[AnyPlan], portable: Callable[..., Any]) -> None:
        """List ``kernels`` in order of preference, and add the table to ``TABLES``."""
        self.name = name
        self.kernels = kernels
        self.portable: Kernel[AnyPlan] = Kernel(name="portable", run=portable)
        TABLES.append(self)

    def choose(self, plan: AnyPlan) -> Kernel[AnyPlan]:
        """Return the kernel for ``plan``, which remembers it."""
        if self.name not in plan.chosen:
            plan.chosen[self.name] = self._first_that_applies(plan, self.kernels)
        return plan.chosen[self.name]

    def run(self, plan: AnyPlan, *arguments: Any) -> Any:
        """Call the kernel for ``plan`` with ``arguments``, and try later ones if it declines."""
        kernel = plan.chosen.get(self.name) or self.choose(plan)
        result = kernel.run(*arguments)
        while plan.route != "traced" and result is NotImplemented:
            later_kernels = self.kernels[self.kernels.index(kernel) + 1 :]
            kernel = self._first_that_applies(plan, later_kernels)
            result = kernel.run(*arguments)
        return result

    def _first_that_applies(
        self, plan: AnyPlan, kernels: Sequence[Kernel[AnyPlan]]
    ) -> Kernel[AnyPlan]:
        """Return the first of ``kernels`` that suits ``plan``, or else the portable one."""
        for kernel in kernels:
            if plan.kind not in kernel.kinds or plan.route not in kernel.routes:
                continue
            # `pays` comes first, since for a small call it is the quicker to say no.
            preferred = kernel.name in _forced_names if _forced_names else kernel.pays(plan)
            if preferred and kernel.can(plan):
                return kernel
        return self.portable


@contextmanager
def forced(*names: str) -> Iterator[None]:
    """Run the named kernels wherever they can, and the portable ones everywhere else.

    This is for tests and benchmarks, and acts on all threads. With no names, the tables choose as
    usual.
    """
    known = {"portable", *[kernel.name for table in TABLES for kernel in table.kernels]}
    if not known.issuperset(names):
        raise ValueError(f"No table has a kernel named {sorted(set(names) - known)}.")

    def force(kernel_names: list[str]) -> None:
        """Set the forced kernels, and drop the cached plans, which remember earlier choices."""
        _forced_names[:] = kernel_names
        plan_cache.CACHE.clear()

    previous = list(_forced_names)
    force(list(names))
    try:
        yield
    finally:
        force(previous)
