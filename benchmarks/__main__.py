"""Time torchops beside the idioms and its rivals, print a table, and write a results file."""

import argparse
import multiprocessing
import os
import platform
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks import harness, report
from benchmarks.measure import Setting, measure
from benchmarks.workloads import WORKLOADS, Workload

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
    parser.add_argument("--seconds", type=float, help="start no row after this long")
    parser.add_argument("--output", type=Path, help="default, for a full run: results/DEVICE.json")
    options = parser.parse_args()
    if not harness.has_device(options.device):
        parser.error(f"PyTorch sees no {options.device} device")
    options.workloads = [w for w in WORKLOADS if any(t in w.name for t in options.only or [""])]
    if not options.workloads:
        parser.error(f"--only matches none of: {'; '.join(w.name for w in WORKLOADS)}")
    if options.output is None and not (options.only or options.quick or options.idioms):
        options.output = Path(__file__).parent / "results" / f"{options.device}.json"
    return options


def settings(workload: Workload, backward: bool, options: argparse.Namespace) -> list[Setting]:
    usual = Setting(workload.name, backward=backward)
    if options.quick:
        return [usual._replace(scale="quick", rivals=workload.name == "max, tiny")]
    if options.device != "cpu":
        return [usual._replace(dtype="bfloat16")] * workload.halves + [usual]
    halves = ["bfloat16"] + ["float16"] * (not backward)
    plain = [usual] + [usual._replace(dtype=dtype) for dtype in halves if workload.halves]
    kept = [each._replace(allocator="keep") for each in plain]
    if options.idioms:
        return kept
    larger = [usual._replace(scale="10x", allocator="keep")] * workload.scales
    return [usual._replace(rivals=True), *plain[1:] * (not backward), *kept, *larger]


def main() -> None:
    options, start = parse(), time.monotonic()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the memory profiler logs each start and stop
    todo = [
        setting
        for workload in options.workloads
        for backward in (False, True)[: 1 + workload.backward]
        for setting in settings(workload, backward, options)
    ]
    if platform.libc_ver()[0] != "glibc" and not options.idioms:
        todo = [each for each in todo if each.allocator == "default"]
    rows = []
    # glibc reads its settings at start-up, so each allocator gets a process of its own.
    for allocator, variables in ALLOCATORS.items():
        os.environ.update(variables)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
            for setting in [each for each in todo if each.allocator == allocator]:
                if options.seconds and time.monotonic() - start > options.seconds:
                    break
                rounds = 3 if options.quick else 9
                rows.append(worker.submit(measure, setting, options.device, rounds).result())
                print(report.line(rows[-1]), flush=True)
                if options.output:
                    harness.save(options.output, options.device, rows)
    print(f"Timed {len(rows)} of {len(todo)} rows. Above 1x, torchops is faster.")
    if options.output:
        print(f"Wrote {options.output}")


if __name__ == "__main__":
    main()
