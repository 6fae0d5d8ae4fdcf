"""Time torchops beside the idioms and its rivals, print a table, and write a results file."""

import argparse
import multiprocessing
import os
import platform
import sys
import time
import traceback
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks import harness, report
from benchmarks.measure import Setting, measure
from benchmarks.report import Row
from benchmarks.workloads import WORKLOADS, Workload

EARLY_COMPILED_ROWS = 6
ALLOCATORS = {
    "default": {},
    "keep": {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "8000000000"},
}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda", "mps"), default="cpu")
    parser.add_argument("--only", metavar="TEXT", nargs="+", help="workloads with TEXT in the name")
    parser.add_argument("--quick", action="store_true", help="a smoke test at small sizes")
    parser.add_argument("--idioms", action="store_true", help="only the idioms, with memory kept")
    parser.add_argument("--compiled", action="store_true", help="only the compiled rows")
    parser.add_argument("--seconds", type=float, help="start no row after this long")
    parser.add_argument("--output", type=Path, help="default, for a full run: results/DEVICE.json")
    options = parser.parse_args()
    if not harness.has_device(options.device):
        parser.error(f"PyTorch sees no {options.device} device")
    options.workloads = [w for w in WORKLOADS if any(t in w.name for t in options.only or [""])]
    if not options.workloads:
        parser.error(f"--only matches none of: {'; '.join(w.name for w in WORKLOADS)}")
    if options.output is None and not (
        options.only or options.quick or options.idioms or options.compiled
    ):
        options.output = Path(__file__).parent / "results" / f"{options.device}.json"
    return options


def settings(workload: Workload, backward: bool, options: argparse.Namespace) -> list[Setting]:
    usual = Setting(workload.name, backward=backward)
    compiles = workload.compiles > backward
    if options.quick:
        tried = [usual._replace(rivals=True), usual._replace(compiled=True)]
        chosen = tried if workload.name == "max, tiny" and not backward else [usual]
        return [each._replace(scale="quick") for each in chosen]
    if options.device != "cpu":
        compiled = [usual._replace(compiled=True)] * compiles
        eager = [usual._replace(dtype="bfloat16")] * workload.halves + [usual]
        return compiled if options.compiled else eager + compiled
    kept = usual._replace(allocator="keep")
    compiled = [kept._replace(compiled=True)] * compiles
    halves = ["bfloat16"] + ["float16"] * (not backward)
    eager = [kept] + [kept._replace(dtype=dtype) for dtype in halves if workload.halves]
    if options.idioms or options.compiled:
        return eager * options.idioms + compiled * options.compiled
    larger = [kept._replace(scale="10x")] * workload.scales
    return [usual._replace(rivals=True), *eager, *larger, *compiled]


def in_worker(settings: list[Setting], options: argparse.Namespace) -> Iterator[Row | None]:
    """Each row, or None if it failed. That may have ruined the device, so a new worker goes on."""
    left = list(settings)
    while left:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
            while left:
                setting, rounds = left.pop(0), 3 if options.quick else 9
                try:
                    row = worker.submit(measure, setting, options.device, rounds).result()
                except Exception:
                    print(f"Failed: {setting}\n{traceback.format_exc()}", flush=True)
                    yield None
                    break
                yield row


def main() -> None:
    options, start = parse(), time.monotonic()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the memory profiler logs each start and stop
    todo = [
        setting
        for workload in options.workloads
        for backward in (False, True)[: 1 + workload.backward]
        for setting in settings(workload, backward, options)
    ]
    if platform.libc_ver()[0] != "glibc" and not (options.idioms or options.compiled):
        todo = [each for each in todo if each.allocator == "default"]
    # Compiling is slow, so it comes last, but a run that is cut short should have some of it.
    late = [each for each in todo if each.compiled][EARLY_COMPILED_ROWS:]
    todo.sort(key=late.__contains__)
    rows, failures = [], 0
    # glibc reads its settings at start-up, so each allocator gets a process of its own.
    for allocator, variables in ALLOCATORS.items():
        os.environ.update(variables)
        for row in in_worker([each for each in todo if each.allocator == allocator], options):
            failures += row is None
            if row is not None:
                rows.append(row)
                print(report.line(row), flush=True)
            if options.output:
                harness.save(options.output, options.device, rows)
            if options.seconds is not None and time.monotonic() - start > options.seconds:
                break
    print(f"Timed {len(rows)} of {len(todo)} rows. Above 1x, torchops is faster.")
    if options.output:
        print(f"Wrote {options.output}")
    sys.exit(f"{failures} rows failed: see above." if failures else None)


if __name__ == "__main__":
    main()
