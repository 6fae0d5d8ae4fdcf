"""Run the accelerator's tests and then its benchmark, offline, on the torch that is installed."""

import argparse
import importlib.util
import os
import subprocess
import sys
import time
from pathlib import Path

from benchmarks import harness

ROOT = Path(__file__).parents[1]
# No row of the benchmark starts after this many seconds, which ends the whole in eight minutes.
LAST_START = 420
# No test starts after this many seconds. One that then hangs is ended a little later.
LAST_TEST, GRACE = 150, 30
FURTHER_TESTS = "values", "indexing", "pooling", "segments", "slices", "sequences", "logits"


def run_tests(device: str) -> bool:
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--only-accelerator"]
    command += ["--seconds", str(LAST_TEST), "tests/test_accelerator.py"]
    workers = min(os.cpu_count() or 1, 12)
    if importlib.util.find_spec("xdist"):
        command += ["-n", str(workers), "--dist", "worksteal"]
    if device == "cuda":  # these use float64, which MPS lacks
        command += [f"tests/test_{name}.py" for name in FURTHER_TESTS]
    environment = {**os.environ, "TORCHOPS_TEST_DEVICE": device}
    try:
        done = subprocess.run(command, cwd=ROOT, env=environment, timeout=LAST_TEST + GRACE)
    except subprocess.TimeoutExpired:
        print(f"The tests did not end in {LAST_TEST + GRACE} seconds.")
        return False
    return not done.returncode


def main() -> None:
    parser = argparse.ArgumentParser(prog="python tasks.py gpu", description=__doc__)
    parser.add_argument(
        "--device", choices=("cuda", "mps", "cpu"), default="cuda", help="cpu is a rehearsal"
    )
    parser.add_argument("--output", help="default: benchmarks/results/DEVICE.json")
    options, start = parser.parse_args(), time.monotonic()
    if not harness.has_device(options.device):
        sys.exit(f"PyTorch sees no {options.device} device, so nothing was run.")
    passed = run_tests(options.device)
    seconds = str(LAST_START - (time.monotonic() - start))
    command = [sys.executable, "-m", "benchmarks", "--device", options.device, "--seconds", seconds]
    command += ["--quick"] * (options.device == "cpu")
    command += ["--output", options.output] if options.output else []
    timed = not subprocess.run(command, cwd=ROOT).returncode
    sys.exit(None if passed and timed else "The tests or the benchmark failed: see above.")


if __name__ == "__main__":
    main()
