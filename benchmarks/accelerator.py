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
TEST_SECONDS = 300


def run_tests(device: str) -> bool:
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--only-accelerator"]
    command += ["-m", "not slow and not xla"]
    workers = min(os.cpu_count() or 1, 12)
    if importlib.util.find_spec("xdist"):
        command += ["-n", str(workers), "--dist", "worksteal"]
    # The other tests are in float64, which MPS lacks, and take many cores to end in time.
    if device != "cuda" or workers < 8 or "-n" not in command:
        command += ["tests/test_accelerator.py"]
    environment = {**os.environ, "TORCHOPS_TEST_DEVICE": device}
    try:
        return not subprocess.run(
            command, cwd=ROOT, env=environment, timeout=TEST_SECONDS
        ).returncode
    except subprocess.TimeoutExpired:
        print(f"The tests did not end in {TEST_SECONDS} seconds.")
        return False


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
