"""Time each CPU kernel against what would run without it, and the ops at many more shapes.

For each case, the sweep watches which kernels give a result. It then takes those out of their
tables, one at a time, and times the call again. A kernel's *win* is the time without it over the
time with it. A kernel that no case chooses by itself is moved to the top of its table instead, and
raced against the usual choice. The cases of the grid are also raced against an idiom.
"""

import argparse
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from benchmarks import harness, report, sweep_cases
from benchmarks.measure import Row
from benchmarks.problem import Problem
from benchmarks.sweep_cases import Case
from torchops._core import kernels

# Tables may share a kernel's name, so a kernel is known by its table's name and its own.
KernelName = tuple[str, str]

# A kernel earns its place with a win of this much, or by saving memory.
LEAST_WIN = 1.3
# The grid has hundreds of cells, so each gets less timing than a typical call does.
GRID_EFFORT = harness.Effort(rounds=5, burst=0.001, warm_up=1, limit=0.1)
TYPICAL_EFFORT = harness.Effort(rounds=9, burst=0.002, warm_up=1, limit=0.25)
# A kernel that no case chooses is forced on this many cases, spread over those that can run it.
MOST_FORCED_CASES = 8


def cpu_kernels() -> list[KernelName]:
    return [(t.name, k.name) for t in kernels.TABLES for k in t.kernels if "cpu" in k.routes]


@contextmanager
def _edited_table(name: KernelName, force: bool) -> Iterator[None]:
    """Take a kernel out of its table or, with ``force``, let it run first wherever it can."""
    (table,) = [table for table in kernels.TABLES if table.name == name[0]]
    (kernel,) = [kernel for kernel in table.kernels if kernel.name == name[1]]
    first = [replace(kernel, pays=lambda plan: True)] if force else []
    others = [other for other in table.kernels if other is not kernel]
    # With no names, `forced` only makes every call plan afresh, on the way in and on the way out.
    with mock.patch.object(table, "kernels", (*first, *others)), kernels.forced():
        yield


without = partial(_edited_table, force=False)
forcing = partial(_edited_table, force=True)


def kernels_run_by(
    call: harness.Call, context: Callable[[], AbstractContextManager[Any]] = kernels.forced
) -> set[KernelName]:
    """Return the kernels that give a result during ``call``, with the portable ones."""
    names = set()

    def watch(name: KernelName, run: Callable[..., Any], *arguments: Any) -> Any:
        result = run(*arguments)
        if result is not NotImplemented:
            names.add(name)
        return result

    with context(), ExitStack() as patches:
        for table in kernels.TABLES:
            for kernel in (*table.kernels, table.portable):
                watcher = partial(watch, (table.name, kernel.name), kernel.run)
                patches.enter_context(mock.patch.object(kernel, "run", watcher))
        call()
    return names


def bind_case(case: Case) -> tuple[Problem, harness.Call]:
    """Build a case, and return its problem and our call."""
    torch.manual_seed(0)
    problem = case.build()
    problem.require_gradients(case.backward)
    slope = harness.random_slope(problem) if case.backward else None
    return problem, harness.bind(problem.ours, [problem], slope)


def survey(cases: Sequence[Case], force_all: bool = False) -> dict[Case, list[KernelName]]:
    """Return the kernels to force on each case, so that every CPU kernel is timed on some case.

    With ``force_all``, a case gets every kernel that can run it and is not its usual choice.
    """
    usual = {case: kernels_run_by(bind_case(case)[1]) for case in cases}
    chosen_somewhere = set().union(*usual.values())
    to_force: dict[Case, list[KernelName]] = {case: [] for case in cases}
    for name in cpu_kernels():
        if name in chosen_somewhere and not force_all:
            continue
        able = [
            case
            for case, names in usual.items()
            if name not in names
            and any(table == name[0] for table, _ in names)
            and name in kernels_run_by(bind_case(case)[1], partial(forcing, name))
        ]
        step = 1 if force_all else max(1, -(-len(able) // MOST_FORCED_CASES))
        for case in able[::step]:
            to_force[case].append(name)
    return to_force


def time_case(
    case: Case,
    effort: harness.Effort,
    to_force: Iterable[KernelName] = (),
    with_idiom: bool = False,
    with_kernels: bool = True,
) -> Row:
    """Return a cell of results. Its "kernels" has each kernel's win, and the MiB that it saves."""
    problem, call = bind_case(case)
    chosen = sorted(kernels_run_by(call) & set(cpu_kernels()))
    edits = {name: partial(without, name) for name in chosen if with_kernels}
    edits |= {name: partial(forcing, name) for name in to_force}
    contexts = {"default": nullcontext} | {"/".join(name): edit for name, edit in edits.items()}
    peaks = {}
    for label, context in contexts.items() if edits else ():
        with context():
            peaks[label] = harness.peak_mib(call, "cpu")  # This also warms the call up.

    def time_in(context: Callable[[], Any], untimed: int, count: int) -> float:
        with context():
            # Any edit of a table empties the cache of plans, which an untimed call fills again.
            return harness.time_calls(call, max(untimed, 1), count)

    timers = {label: partial(time_in, context) for label, context in contexts.items()}
    if with_idiom:
        idiom = harness.bind(next(iter(problem.idioms.values())), [problem], None)
        harness.check_agreement(f"{case.op} {case.name}", call(), idiom(), ties=False)
        timers["idiom"] = partial(harness.time_calls, idiom)
    ms = {label: figures["ms"] for label, figures in harness.interleave(timers, effort).items()}

    cell = {"op": case.op, "case": case.name, "backward": case.backward, "ms": ms["default"]}
    cell |= {"threads": torch.get_num_threads(), "kernels": {}}
    if with_idiom:
        cell["speedup"] = round(ms["idiom"] / ms["default"], 2)
    for name in edits:
        label = "/".join(name)
        present, absent = ("default", label) if name in chosen else (label, "default")
        win, saved = ms[absent] / ms[present], peaks[absent] - peaks[present]
        figures = {"win": round(win, 2), "saved_mib": round(saved, 2), "forced": name not in chosen}
        cell["kernels"][label] = figures
    return cell


def _describe_wins(label: str, cells: list[Row]) -> list[str]:
    """Return lines on the best, median and worst wins of one kernel, and on its memory."""
    cells = sorted(cells, key=lambda cell: cell["kernels"][label]["win"])
    wins = [cell["kernels"][label]["win"] for cell in cells]
    saved = max(cell["kernels"][label]["saved_mib"] for cell in cells)

    def where(cell: Row) -> str:
        return f"{cell['op']} {cell['case']}{', forced' * cell['kernels'][label]['forced']}"

    return [
        f"best {wins[-1]:.2f}x: {where(cells[-1])}",
        f"worst {wins[0]:.2f}x: {where(cells[0])}",
        f"median {statistics.median(wins):.2f}x of {len(wins)} cases; saves up to {saved:g} MiB",
    ]


def kernel_report(cells: list[Row]) -> str:
    """Return each kernel's wins, and then the kernels that never win enough."""
    lines, weak, untimed = [], [], []
    for label in map("/".join, cpu_kernels()):
        timed = [cell for cell in cells if label in cell["kernels"]]
        (lines if timed else untimed).append(label)
        for backward, title in ((False, "forward"), (True, "with backward")):
            if of_pass := [cell for cell in timed if cell["backward"] == backward]:
                first, *rest = _describe_wins(label, of_pass)
                lines += [f"  {title:15}{first}", *[f"  {'':15}{line}" for line in rest]]
                best = max(cell["kernels"][label]["win"] for cell in of_pass)
                if best < LEAST_WIN:
                    weak.append(f"  {label}, {title}: {best:.2f}x")
    lines += ["", f"Best win under {LEAST_WIN}x: {len(weak) or 'none'}", *weak]
    lines += [f"Not run by these cases: {', '.join(untimed)}"] if untimed else []
    lines += ["A forced kernel is never the CPU's first choice. It is a fallback, or serves GPUs."]
    return "\n".join(lines)


def sweep(options: argparse.Namespace) -> None:
    """Time the cases that the options select, print the reports, and save the results."""
    torch.manual_seed(0)
    cells, counts, start = [], Counter(), time.monotonic()

    def selected(cases: Iterable[Case]) -> Iterator[Case]:
        return (case for case in cases if options.only in f"{case.op} {case.name}")

    def record(part: str, cell: Row) -> None:
        cells.append(cell)
        counts[part] += 1
        if options.only or options.kernels:
            wins = ", ".join(f"{name} {k['win']}x" for name, k in cell["kernels"].items())
            print(f"{cell['op']} {cell['case']}{' + backward' * cell['backward']}: {wins}")
        elif counts[part] % 50 == 0:
            print(f"{part}: {counts[part]} cells, {time.monotonic() - start:.0f} s", flush=True)

    if options.part != "grid":
        typical = list(selected(sweep_cases.typical_calls()))
        for case, to_force in survey(typical, options.kernels).items():
            record("typical calls", time_case(case, TYPICAL_EFFORT, to_force))
    if options.part != "calls":
        all_threads = torch.get_num_threads()
        for threads in sorted({all_threads, 1}, reverse=True):
            torch.set_num_threads(threads)
            for case in selected(sweep_cases.grid()):
                to_force = survey([case], force_all=True)[case] if options.kernels else []
                cell = time_case(case, GRID_EFFORT, to_force, True, threads == all_threads)
                record(f"grid, threads: {threads}", cell)
        torch.set_num_threads(all_threads)
    print(kernel_report(cells), report.sweep_summary(cells), sep="\n\n", flush=True)
    if options.output:
        harness.save(options.output, harness.describe("cpu"), cells)
        print(f"Wrote {options.output}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("--only", metavar="TEXT", default="", help="cases with TEXT in the name")
    parser.add_argument(
        "--part", choices=("calls", "grid"), help="only the typical calls, or only the grid"
    )
    parser.add_argument(
        "--kernels", action="store_true", help="also force every kernel that can run each case"
    )
    parser.add_argument("--output", type=Path, help="default, with the grid: results/sweep.json")
    options = parser.parse_args()
    if not (options.output or options.only or options.kernels or options.part == "calls"):
        options.output = harness.RESULTS / "sweep.json"
    with harness.worker() as process:
        process.submit(sweep, options).result()


if __name__ == "__main__":
    main()
