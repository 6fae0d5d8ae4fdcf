"""Tables of kernels, and the cache that keeps each plan with the kernels chosen for it."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, TypeVar, cast

from torchops._core.runtime import Route

# Plans that each planner keeps. Padded lengths vary, so a model may show a few hundred shapes.
_CACHED_PLANS = 2048

_caches: list[Any] = []
_forced: list[str] = []


class Planned(Protocol):
    route: Route
    chosen: dict[str, Any]  # for each table's name, the kernel that it chose


Plan = TypeVar("Plan", bound=Planned)
Run = TypeVar("Run")
Arguments = ParamSpec("Arguments")


def _always(plan: object) -> bool:
    return True


class Kernel(Generic[Plan, Run]):
    """A row of a table. It is correct on ``routes`` where it ``can``, and faster where it ``pays``.

    On the "traced" route, neither condition may compare a size. Neither may assume the other.
    """

    def __init__(
        self,
        name: str,
        run: Run,
        routes: tuple[Route, ...] = ("cpu",),
        can: Callable[[Plan], bool] = _always,
        pays: Callable[[Plan], bool] = _always,
    ) -> None:
        self.name, self.run, self.routes, self.can, self.pays = name, run, routes, can, pays


class Table(Generic[Plan, Run]):
    """Kernels for one job. The first that can and pays runs, and ``portable`` if none does."""

    def __init__(self, name: str, *kernels: Kernel[Plan, Run], portable: Run) -> None:
        self.name, self.kernels, self.portable = name, kernels, portable

    def choose(self, plan: Plan) -> Run:
        if self.name not in plan.chosen:
            plan.chosen[self.name] = self._first(plan)
        return plan.chosen[self.name]

    def _first(self, plan: Plan) -> Run:
        for kernel in self.kernels:
            if plan.route not in kernel.routes:
                continue
            # `pays` comes first, since for a small call it is the quicker to say no.
            if (kernel.name in _forced if _forced else kernel.pays(plan)) and kernel.can(plan):
                return kernel.run
        return self.portable


def planner(
    make: Callable[Concatenate[Route, Arguments], Plan],
) -> Callable[Concatenate[Route, Arguments], Plan]:
    """Cache ``make``, a pure function of hashables, except under a trace.

    Pass it no tensor, which the cache would keep alive, and no bool for an int, since True == 1.
    """
    cached: Any = functools.lru_cache(_CACHED_PLANS)(make)
    _caches.append(cached)

    def plan(route: Route, *arguments: Any) -> Plan:
        return (
            cast(Any, make)(route, *arguments) if route == "traced" else cached(route, *arguments)
        )

    return cast(Any, plan)


@contextmanager
def forced(*names: str) -> Iterator[None]:
    """For tests and the sweep: these kernels run wherever they can, and portable ones elsewhere.

    It acts on all threads. With no names, the tables choose as usual.
    """

    def switch(to: list[str]) -> None:
        _forced[:] = to
        for cache in _caches:
            cache.cache_clear()

    before = list(_forced)
    switch(list(names))
    try:
        yield
    finally:
        switch(before)
