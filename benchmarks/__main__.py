"""Time torchops beside the plain PyTorch code that it replaces.

With --op, this times one op at a shape of your own, which takes a few seconds. Without, it runs
every workload of the performance page, and writes benchmarks/results/DEVICE.json.
"""

import argparse
import math
import re
import sys
from pathlib import Path

from benchmarks import harness, single_op, suite
from benchmarks.workloads import WORKLOADS

# On the CPU and on MPS, a failed allocation is a plain RuntimeError that only its text identifies.
_FAILED_ALLOCATION = "allocate memory|(out of|not enough) memory|buffer size|calculation overflowed"


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda", "mps"), default="cpu")
    one = parser.add_argument_group("one op")
    one.add_argument("--op", help=f"one of {', '.join(single_op.OPS)}")
    one.add_argument("--shape", help="the sizes of the op's input, such as 6,70,40")
    one.add_argument("--dtype", choices=single_op.DTYPES, help="default: float32")
    whole = parser.add_argument_group("the whole benchmark")
    whole.add_argument("--only", metavar="TEXT", nargs="+", help="workloads with TEXT in the name")
    whole.add_argument(
        "--parts",
        metavar="PART",
        nargs="+",
        choices=suite.PARTS,
        help="time only these parts, and keep the others in the results file: "
        + "; ".join(f"{name} ({meaning})" for name, meaning in suite.PARTS.items()),
    )
    whole.add_argument("--quick", action="store_true", help="a smoke test at small sizes")
    whole.add_argument("--seconds", type=float, default=math.inf, help="start no row after this")
    whole.add_argument("--output", type=Path, help="the results file; --only and --quick have none")
    return parser


def time_one_op(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    if options.only or options.parts or options.quick or options.output:
        parser.error("--only, --parts, --quick and --output do not go with --op")
    try:
        single_op.check_name(options.op)
        shape = single_op.parse_shape(options.op, options.shape)
    except ValueError as error:
        parser.exit(2, f"{error}\n")
    arguments = options.op, shape, options.dtype or "float32", options.device
    try:
        with harness.worker() as process:
            print(process.submit(single_op.compare, *arguments).result())
    except RuntimeError as error:
        if not re.search(_FAILED_ALLOCATION, str(error)):
            raise
        parser.exit(2, f"The shape {shape} does not fit in memory. Pass a smaller --shape.\n")


def time_workloads(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    if options.shape or options.dtype:
        parser.error("--shape and --dtype need --op")
    workloads = [w for w in WORKLOADS if any(text in w.name for text in options.only or [""])]
    if not workloads:
        parser.error(f"--only matches none of: {'; '.join(w.name for w in WORKLOADS)}")
    parts, output = options.parts or list(suite.PARTS), options.output
    if output is None and not (options.only or options.quick):
        output = harness.RESULTS / f"{options.device}.json"
    settings = suite.list_settings(workloads, options.device, options.quick)
    settings = [setting for setting in settings if suite.part_of(setting) in parts]
    if not settings:
        parser.error("those parts have no row to time; the part onnx needs the extra onnx")
    earlier_rows = suite.rows_of_other_parts(output, parts) if output and options.parts else []
    if not suite.run(settings, options.device, output, earlier_rows, options.seconds):
        sys.exit(1)


def main(command_line: list[str] | None = None) -> None:
    parser = make_parser()
    options = parser.parse_args(command_line)
    if not harness.has_device(options.device):
        parser.exit(2, f"PyTorch sees no {options.device} device.\n")
    (time_one_op if options.op else time_workloads)(parser, options)


if __name__ == "__main__":
    main()
