"""Count and build the kernels that torch.compile would run on an H100. It needs no GPU.

The first part counts the kernels, fallbacks and bytes of some large calls and of their idioms. The
second builds the sm_90 binaries, forward and backward, of each op in the tests' table of cases.
Nothing runs, so none of the results is a timing. A run replaces only its own rows of the results.
"""

import argparse
import json
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from benchmarks import h100_compiler
from benchmarks.h100_calls import Call, calls
from tests.table import CASES, STATIC, Case, Inputs

RESULTS = Path(__file__).parent / "results" / "h100.json"
PASSES = {"forward": False, "with backward": True}

Row = dict[str, Any]


def count(call: Call, code_folder: Path | None) -> Row:
    """Return the counts of our call and of its idiom, forward and with backward."""
    data = call.tensors[0]
    row: Row = {"input": f"{str(data.dtype).removeprefix('torch.')} {tuple(data.shape)}"}
    for passes, backward in PASSES.items():
        row[passes] = {}
        for contender, function in (("torchops", call.ours), ("idiom", call.idiom)):
            graphs = h100_compiler.generate(function, call.tensors, backward)
            if len(graphs) != 1 + backward:
                raise RuntimeError(f"{call.name}: {contender} gave {len(graphs)} graphs {passes}.")
            row[passes][contender] = {
                "kernels": sum(graph.kernels for graph in graphs),
                "fallbacks": [name for graph in graphs for name in graph.fallbacks],
                "bytes": sum(graph.bytes for graph in graphs),
            }
            if code_folder is not None:
                path = code_folder / f"{call.name}, {contender}, {passes}.py"
                path.write_text("\n".join(graph.code for graph in graphs))
        ours, idiom = row[passes]["torchops"], row[passes]["idiom"]
        print(
            f"{call.name:26} {passes:14} bytes {ours['bytes'] / idiom['bytes']:.2f} of the "
            f"idiom's, kernels {ours['kernels']} against {idiom['kernels']}, "
            f"fallbacks {ours['fallbacks']} against {idiom['fallbacks']}",
            flush=True,
        )
    return row


def build(case: Case) -> Row:
    """Build a case's kernels, and return how many there are or why they failed."""
    tensors = case.make(Inputs(B=5, T=40, C=24, dtype=torch.float32, device="meta"))
    try:
        graphs = h100_compiler.generate(case.__call__, tensors, backward=True)
        row: Row = {"kernels": sum(map(h100_compiler.build, graphs))}
    except Exception as error:  # One failure must not hide the other cases.
        row = {"error": f"{type(error).__name__}: {str(error).strip()[:300]}"}
    outcome = row["error"] if "error" in row else f"built {row['kernels']} kernels"
    print(f"{case.name}: {outcome}", flush=True)
    return row


def cases_to_build(every_case: bool) -> list[Case]:
    """Return the cases whose shapes depend on no value: all of them, or the first of each op."""
    first_of_op = {case.op: case for case in reversed(STATIC)}
    return [case for case in STATIC if every_case or case is first_of_op[case.op]]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python tasks.py h100", description=__doc__)
    parser.add_argument("--only", choices=("counts", "builds"), help="run one of the two parts")
    parser.add_argument("--ops", nargs="+", metavar="OP", help="such as batch_gathering")
    parser.add_argument("--all-cases", action="store_true", help="build every case of each op")
    parser.add_argument("--code", type=Path, metavar="FOLDER", help="save the counted code there")
    parser.add_argument("--output", type=Path, default=RESULTS, help="the results file to update")
    options = parser.parse_args()
    unknown = set(options.ops or ()) - {entry.op for entry in (*calls(), *STATIC)}
    if unknown:
        parser.error(f"there is nothing to count or build for {', '.join(sorted(unknown))}")
    return options


def main() -> None:
    options = parse_arguments()
    h100_compiler.pretend_to_have_an_h100()
    if options.code is not None:
        options.code.mkdir(parents=True, exist_ok=True)
    earlier = json.loads(options.output.read_text()) if options.output.exists() else {}
    counts, builds = earlier.get("counts", {}), earlier.get("builds", {})

    def save() -> None:
        results = {
            "versions": {name: version(name) for name in ("torch", "triton")},
            "counts": {call.name: counts[call.name] for call in calls() if call.name in counts},
            "builds": {case.name: builds[case.name] for case in STATIC if case.name in builds},
            "shape depends on values": sorted({c.op for c in CASES} - {c.op for c in STATIC}),
        }
        options.output.write_text(json.dumps(results, indent=1) + "\n")

    for call in calls() if options.only != "builds" else ():
        if not options.ops or call.op in options.ops:
            counts[call.name] = count(call, options.code)
            save()
    failed = []
    for case in cases_to_build(options.all_cases) if options.only != "counts" else ():
        if not options.ops or case.op in options.ops:
            builds[case.name] = build(case)
            failed += [case.name] * ("error" in builds[case.name])
            save()
    sys.exit(f"These cases did not build: {', '.join(failed)}." if failed else None)


if __name__ == "__main__":
    main()
