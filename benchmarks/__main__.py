"""Time torchops beside the idioms and its rivals, print a table, and write a results file."""

import argparse
import multiprocessing
import os
import platform
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from benchmarks import harness, report
from benchmarks.measure import Setting, measure
from benchmarks.workloads import WORKLOADS

DTYPES = ("float32", "bfloat16", "float16")
ALLOCATORS = {
    "default": {},
    "keep": {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "8000000000"},
}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument(
        "--only", metavar="TEXT", default="", help="workloads with TEXT in the name"
    )
    parser.add_argument("--quick", action="store_true", help="a smoke test at small sizes")
    parser.add_argument("--targets", action="store_true", help="only float32 beside the idioms")
    parser.add_argument("--output", type=Path, help="default, for a full run: results/DEVICE.json")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and PyTorch sees none")
    if not any(options.only in workload.name for workload in WORKLOADS):
        parser.error(f"--only matches none of: {'; '.join(w.name for w in WORKLOADS)}")
    if options.output is None and not (options.only or options.quick or options.targets):
        options.output = Path(__file__).parent / "results" / f"{options.device}.json"
    return options


def settings(options: argparse.Namespace) -> list[Setting]:
    result = []
    for workload in [each for each in WORKLOADS if options.only in each.name]:
        for backward in (False,) if workload.name == "cache write" else (False, True):
            usual = Setting(workload.name, "float32", backward, "1x", "default", rivals=False)
            if options.quick:
                result.append(usual._replace(scale="quick", rivals=workload.name == "max, tiny"))
            elif options.targets:
                result.append(usual)
            else:
                # Rivals take long to compile, so in half precision they only race forward.
                for dtype in DTYPES:
                    rivals = dtype == "float32" or not (backward or "tiny" in workload.name)
                    result.append(usual._replace(dtype=dtype, rivals=rivals))
                if workload.scales:
                    result += [usual._replace(scale=s) for s in ("10x batch", "10x length")]
                if options.device == "cpu" and platform.libc_ver()[0] == "glibc":
                    result.append(usual._replace(allocator="keep"))
    return result


def run(todo: list[Setting], device: str, rounds: int) -> list[dict[str, Any]]:
    """glibc reads its settings at start-up, so each allocator gets a process of its own."""
    rows = []
    with tqdm(total=len(todo), unit="row", disable=None) as progress:
        for allocator, variables in ALLOCATORS.items():
            os.environ.update(variables)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
                for setting in [each for each in todo if each.allocator == allocator]:
                    progress.set_description(setting.workload)
                    rows.append(worker.submit(measure, setting, device, rounds).result())
                    progress.update()
    return rows


def main() -> None:
    options = parse()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the memory profiler logs each start and stop
    rows = run(settings(options), options.device, rounds=3 if options.quick else 9)
    print(report.everything(rows))
    if options.output:
        harness.save(options.output, options.device, rows)
        print(f"\nWrote {options.output}")


if __name__ == "__main__":
    main()
