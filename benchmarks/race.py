"""Time this checkout of torchops against another one, and list the workloads that got slower.

Two versions of a package cannot share a process, so each gets a worker of its own. Both workers
build this checkout's workloads from the same seed, and take turns at timing our own eager call.
"""

import argparse
import importlib.util
import math
import sys
from concurrent.futures import Executor
from functools import partial
from pathlib import Path

# Nothing that imports torchops may be imported up here, since each worker imports this file
# before it loads its own version.
from benchmarks import harness

ROOT = Path(__file__).parents[1]
# A ratio that is too low is timed again, for longer, before it is believed.
SECOND_OPINION = harness.Effort(rounds=21, burst=0.01, limit=3.0)

# In a worker, this holds the one call that is being timed.
_current: dict[str, harness.Call] = {}


def load_torchops(checkout: Path) -> None:
    """Make ``import torchops`` give the checkout's package in this process."""
    spec = importlib.util.spec_from_file_location("torchops", checkout / "torchops" / "__init__.py")
    sys.modules["torchops"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["torchops"])


def prepare(workload: str, backward: bool, scale: str) -> list[float]:
    """Build a workload's call in this worker, and return the norms of its result and gradients."""
    from benchmarks.measure import Setting, build

    _current.clear()
    problem = build(Setting(workload, backward=backward, scale=scale), "cpu")
    slope = harness.random_slope(problem) if backward else None
    _current["call"] = harness.bind(problem.ours, [problem], slope)
    return [tensor.detach().to_dense().norm().item() for tensor in _current["call"]()]


def time_current_call(untimed: int, count: int) -> float:
    return harness.time_calls(_current["call"], untimed, count)


def time_both(workers: dict[str, Executor], effort: harness.Effort) -> tuple[float, float]:
    """Return the milliseconds that the prepared call takes in the old version and in the new."""

    def time_in(worker: Executor, untimed: int, count: int) -> float:
        return worker.submit(time_current_call, untimed, count).result()

    timers = {version: partial(time_in, worker) for version, worker in workers.items()}
    figures = harness.interleave(timers, effort)
    return figures["old"]["ms"], figures["new"]["ms"]


def race(
    workers: dict[str, Executor], calls: list[tuple[str, bool]], least: float, quick: bool
) -> bool:
    """Race each workload, forward or with backward. Return whether all agree and keep up."""
    skipped, different, slower = [], [], []
    for workload, backward in calls:
        label = workload + " + backward" * backward
        arguments = workload, backward, "quick" if quick else "1x"
        try:
            old_norms = workers["old"].submit(prepare, *arguments).result()
        except (AttributeError, TypeError, ValueError, NotImplementedError) as error:
            skipped.append(f"{label}: {error}")
            continue
        new_norms = workers["new"].submit(prepare, *arguments).result()
        if not all(map(partial(math.isclose, rel_tol=1e-3), old_norms, new_norms)):
            different.append(f"{label}: the norms were {old_norms}, and are {new_norms}")
        old, new = time_both(workers, harness.SMOKE_TEST if quick else harness.FULL)
        if old / new < least and not quick:
            old, new = time_both(workers, SECOND_OPINION)
        print(f"{label:48} old {old:8.3g} ms   new {new:8.3g} ms   {old / new:.2f}x", flush=True)
        if old / new < least:
            slower.append(f"{label}: {old / new:.2f}x")
    for heading, lines in {
        "Skipped, since the old version cannot run them": skipped,
        "Results that differ": different,
        f"Below {least}x of the old speed": slower,
    }.items():
        print(f"\n{heading}: {len(lines) or 'none'}", *lines, sep="\n  ")
    return not (different or slower)


def main() -> None:
    from benchmarks.workloads import WORKLOADS

    parser = argparse.ArgumentParser(prog="python -m benchmarks.race", description=__doc__)
    parser.add_argument("checkout", type=Path, help="the folder that holds the other torchops/")
    parser.add_argument("--only", metavar="TEXT", nargs="+", help="workloads with TEXT in the name")
    parser.add_argument("--least", type=float, default=0.8, help="list the ratios below this")
    parser.add_argument("--quick", action="store_true", help="a smoke test at small sizes")
    options = parser.parse_args()
    if not (options.checkout / "torchops" / "__init__.py").is_file():
        parser.error(f"{options.checkout} is no checkout: it has no torchops/__init__.py")
    calls = [
        (workload.name, backward)
        for workload in WORKLOADS
        for backward in ([False, True] if workload.backward else [False])
        if any(text in workload.name for text in options.only or [""])
    ]
    if not calls:
        parser.error(f"--only matches none of: {'; '.join(w.name for w in WORKLOADS)}")
    with harness.worker() as old, harness.worker() as new:
        old.submit(load_torchops, options.checkout.resolve()).result()
        new.submit(load_torchops, ROOT).result()
        passed = race({"old": old, "new": new}, calls, options.least, options.quick)
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
