"""Tables of kernels, and what every plan knows of its call."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from torchops._core import runtime, steps
from torchops._core.runtime import Route
from torchops._core.shapes import Shape

TABLES: list["Table"] = []
_forced: list[str] = []


class Described(NamedTuple):
    """The first fields of a plan. Under a trace there are no strides."""

    route: Route
    device: torch.device
    dtype: torch.dtype
    grad: bool  # whether autograd may be recording
    shape: Shape
    strides: Shape


@dataclass
class Plan:
    route: Route
    device: torch.device
    dtype: torch.dtype
    grad: bool
    shape: Shape
    strides: Shape
    chosen: dict[str, "Kernel"] = field(default_factory=dict, kw_only=True)  # by each table
    kind = ""  # in a table with several kinds of job, the one that kernels must name


def describe(input: Tensor, data: Tensor | None, *positions: Tensor | None) -> Described:
    """For a call on ``input``, a second differentiable tensor, and those that hold positions."""
    route = runtime.route(input, data, *positions)
    grad = input.requires_grad or (data is not None and data.requires_grad)
    if route == "traced":
        grad = grad or runtime.is_transformed()  # vmap hides requires_grad
    strides, grad = () if route == "traced" else input.stride(), grad and torch.is_grad_enabled()
    return Described(route, input.device, input.dtype, grad, input.shape, strides)


AnyPlan = TypeVar("AnyPlan", bound=Plan)


def _always(plan: object) -> bool:
    return True


@dataclass
class Kernel(Generic[AnyPlan]):
    """A row of a table. It is correct on ``routes`` where it ``can``, and faster where it ``pays``.

    On the "traced" route, neither condition may compare a size. Neither may assume the other.
    """

    name: str
    run: Callable[..., Any]
    routes: tuple[Route, ...] = ("cpu",)
    can: Callable[[AnyPlan], bool] = _always
    pays: Callable[[AnyPlan], bool] = _always
    jobs: tuple[str, ...] = ("",)


class Table(Generic[AnyPlan]):
    """The first kernel that can and pays runs, and ``portable`` if none does.

    An eager kernel that meets values which it cannot handle returns ``NotImplemented``, and the
    search goes on below it.
    """

    def __init__(self, name: str, *kernels: Kernel[AnyPlan], portable: Callable[..., Any]) -> None:
        self.name, self.kernels = name, kernels
        self.portable: Kernel[AnyPlan] = Kernel("portable", portable)
        TABLES.append(self)

    def choose(self, plan: AnyPlan) -> Kernel[AnyPlan]:
        if self.name not in plan.chosen:
            plan.chosen[self.name] = self._first(plan, self.kernels)
        return plan.chosen[self.name]

    def run(self, plan: AnyPlan, *arguments: Any) -> Any:
        kernel = plan.chosen.get(self.name) or self.choose(plan)
        result = kernel.run(*arguments)
        while plan.route != "traced" and result is NotImplemented:
            kernel = self._first(plan, self.kernels[self.kernels.index(kernel) + 1 :])
            result = kernel.run(*arguments)
        return result

    def _first(self, plan: AnyPlan, kernels: Sequence[Kernel[AnyPlan]]) -> Kernel[AnyPlan]:
        for kernel in kernels:
            if plan.kind not in kernel.jobs or plan.route not in kernel.routes:
                continue
            # `pays` comes first, since for a small call it is the quicker to say no.
            if (kernel.name in _forced if _forced else kernel.pays(plan)) and kernel.can(plan):
                return kernel
        return self.portable


@contextmanager
def forced(*names: str) -> Iterator[None]:
    """For tests and the sweep: these kernels run wherever they can, and portable ones elsewhere.

    It acts on all threads. With no names, the tables choose as usual.
    """
    known = {"portable", *[kernel.name for table in TABLES for kernel in table.kernels]}
    if not known.issuperset(names):
        raise ValueError(f"No table has a kernel named {sorted(set(names) - known)}.")

    def switch(to: list[str]) -> None:
        _forced[:] = to
        steps.CACHE.clear()

    before = list(_forced)
    switch(list(names))
    try:
        yield
    finally:
        switch(before)
