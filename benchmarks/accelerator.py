"""Run the accelerator's tests and then its benchmark, offline, on the torch that is installed.

The run ends within ten minutes. It leaves its files in one folder, and prints last what failed and
what did not run. Its exit status is 1 if something failed, and 2 if it only ran out of time.
"""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from benchmarks import harness

ROOT = Path(__file__).parents[1]
# These are seconds from the start. No test, or no row, starts after the first of a pair, and one
# that hangs is ended at the second.
LAST_TEST, TESTS_END = 200, 240
LAST_ROW, BENCHMARK_END = 500, 570
# On CUDA, the tests that take a device in these files run too. They use float64, which MPS lacks.
# test_training.py runs every op under autocast and in deterministic mode.
CUDA_TESTS = [
    "tests/every_op/test_training.py",
    "tests/every_op/test_values.py",
    "tests/gather/test_indexing.py",
    "tests/pools/test_pooling.py",
    "tests/groups/test_segments.py",
    "tests/slices/test_slices.py",
    "tests/sequences/test_sequences.py",
    "tests/logits/test_logits.py",
]
# The printed summary names this many of a kind, and the saved one names all.
MOST_PRINTED = 20


class Outcome(NamedTuple):
    """How many tests or rows passed, and the names of those that failed or did not run."""

    passed: int
    failed: list[str]
    not_run: list[str]


def _run(command: list[str], seconds: float, **variables: str) -> str | None:
    """Run a Python module. Return how it went wrong, or None if it succeeded."""
    command, environment = [sys.executable, "-m", *command], {**os.environ, **variables}
    try:
        status = subprocess.run(command, cwd=ROOT, env=environment, timeout=seconds).returncode
    except subprocess.TimeoutExpired:
        return f"{command[2]} did not end in {seconds:.0f} seconds"
    return f"{command[2]} exited with status {status}" if status else None


def read_tests(junit_file: Path) -> Outcome:
    """Return what pytest's report says. Tests that the device cannot run count for nothing."""
    if not junit_file.exists():
        return Outcome(0, [], ["an unknown number, since pytest wrote no report"])
    passed, failed, not_run = 0, [], []
    for test in ElementTree.parse(junit_file).iter("testcase"):
        name, skipped = f"{test.get('classname')}::{test.get('name')}", test.find("skipped")
        problem = next((child for child in test if child.tag in ("failure", "error")), None)
        if problem is not None:
            first_line = problem.get("message", "").partition("\n")[0]
            failed.append(f"{name}: {first_line[:120]}")
        elif skipped is None:
            passed += 1
        elif "out of time" in skipped.get("message", ""):
            not_run.append(name)
    return Outcome(passed, failed, not_run)


def read_rows(results_file: Path) -> Outcome:
    if not results_file.exists():
        return Outcome(0, [], ["all of them, since the benchmark wrote no results"])
    results = json.loads(results_file.read_text())
    return Outcome(len(results["rows"]), results["failed"], results["not_run"])


def _with_error(outcome: Outcome, error: str | None) -> Outcome:
    """Count a crash or a hang as a failure, if no single test or row explains it."""
    return outcome._replace(failed=[error]) if error and not outcome.failed else outcome


def run_tests(device: str, junit_file: Path) -> Outcome:
    junit_file.unlink(missing_ok=True)
    command = ["pytest", "-q", "--tb=short", "--only-accelerator", f"--junitxml={junit_file}"]
    command += ["--seconds", str(LAST_TEST), "tests/every_op/test_accelerator.py"]
    command += CUDA_TESTS if device == "cuda" else []
    if importlib.util.find_spec("xdist"):
        command += ["-n", str(min(os.cpu_count() or 1, 12)), "--dist", "worksteal"]
    # Some versions of cuBLAS refuse deterministic mode unless they have a fixed workspace.
    error = _run(command, TESTS_END, TORCHOPS_TEST_DEVICE=device, CUBLAS_WORKSPACE_CONFIG=":4096:8")
    return _with_error(read_tests(junit_file), error)


def run_benchmark(device: str, results_file: Path, elapsed: float) -> Outcome:
    results_file.unlink(missing_ok=True)
    command = ["benchmarks", "--device", device, "--output", str(results_file)]
    command += ["--seconds", str(LAST_ROW - elapsed)] + (["--quick"] if device == "cpu" else [])
    error = _run(command, BENCHMARK_END - elapsed)
    return _with_error(read_rows(results_file), error)


def summarize(outcomes: dict[str, Outcome], most_names: int | None = None) -> str:
    """Return the counts of what passed, then what failed, and last what did not run."""
    lines = [f"{kind} that passed: {outcome.passed}" for kind, outcome in outcomes.items()]
    for field, verb in (("failed", "failed"), ("not_run", "did not run")):
        for kind, outcome in outcomes.items():
            names = getattr(outcome, field)
            shown = names[:most_names]
            lines += [f"{kind} that {verb}: {len(names) or 'none'}", *[f"  {n}" for n in shown]]
            if len(shown) < len(names):
                lines.append(f"  and {len(names) - len(shown)} more, which summary.txt lists")
    return "\n".join(lines)


def main(command_line: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python tasks.py gpu", description=__doc__)
    parser.add_argument(
        "--device", choices=("cuda", "mps", "cpu"), default="cuda", help="cpu is a rehearsal"
    )
    parser.add_argument(
        "--output",
        type=Path,
        metavar="FOLDER",
        help="default: benchmarks/results/DEVICE, or build/rehearsal for the cpu",
    )
    options, start = parser.parse_args(command_line), time.monotonic()
    device = options.device
    if not harness.has_device(device):
        sys.exit(f"PyTorch sees no {device} device, so nothing was run.")
    usual_folder = ROOT / "build" / "rehearsal" if device == "cpu" else harness.RESULTS / device
    folder = (options.output or usual_folder).resolve()
    folder.mkdir(parents=True, exist_ok=True)

    tests = run_tests(device, folder / "tests.xml")
    rows = run_benchmark(device, folder / "benchmark.json", time.monotonic() - start)
    outcomes = {"Tests": tests, "Benchmark rows": rows}
    (folder / "summary.txt").write_text(summarize(outcomes) + "\n")
    print(f"\nThe results are in {folder}\n{summarize(outcomes, MOST_PRINTED)}")
    if tests.failed or rows.failed:
        sys.exit(1)
    sys.exit(2 if tests.not_run or rows.not_run else 0)


if __name__ == "__main__":
    main()
