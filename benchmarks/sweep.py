"""Check the routing: both routes and the idiom, at shapes that the benchmark does not use."""

import argparse
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

import torchops
from benchmarks import harness, report, workloads
from benchmarks.workloads import Problem
from torchops import _routes

# (batch, length, width): from just above tiny to large, with many short rows, one long row and
# one channel.
SHAPES = [
    (6, 50, 160),
    (12, 100, 96),
    (24, 200, 48),
    (20, 300, 320),
    (10, 1500, 640),
    (20_000, 4, 32),
    (3000, 30, 8),
    (1, 60_000, 64),
    (500, 2000, 1),
]
LAYOUTS: dict[str, Callable[[Tensor], Tensor]] = {
    "contiguous": lambda x: x,
    "channels first": lambda x: x.mT.contiguous().mT,
    "time major": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    "sliced": lambda x: torch.cat([x, x[..., :1]], 2)[..., :-1],
}
PATTERNS = ("right", "left", "holes 10%", "holes 90%", "all kept", "none kept", "no mask")


def make_mask(pattern: str, rows: int, size: int) -> Tensor:
    if pattern in ("right", "left"):
        mask = torch.arange(size) < workloads.lengths(rows, size)[:, None]
        return mask if pattern == "right" else mask.flip(1)
    dropped = {"holes 10%": 0.1, "holes 90%": 0.9, "none kept": 1.0}.get(pattern, 0.0)
    return torch.rand(rows, size) >= dropped


def pooling(kind: str, pattern: str, x: Tensor) -> Problem:
    """Unlike the benchmark's, these idioms also get empty rows and half precision right."""
    pool = getattr(torchops, f"global_{kind}_pool")
    if pattern == "no mask":
        return Problem(
            [x], [], pool, {"plain": lambda x: (x.mean if kind == "avg" else x.amax)(1)}, 0
        )

    def average(zeroed: Tensor, mask: Tensor) -> Tensor:
        return (zeroed.sum(1, dtype=torch.float32) / mask.sum(1, True).clamp_min(1)).to(x.dtype)

    def maximum(x: Tensor, mask: Tensor) -> Tensor:
        return x.masked_fill(~mask[..., None], -torch.inf).amax(1).where(mask.any(1, True), 0)

    averages = {
        "multiply": lambda x, m: average(x * m[..., None], m),
        "where": lambda x, m: average(x.where(m[..., None], 0), m),
    }
    idioms = averages if kind == "avg" else {"masked_fill": maximum}
    return Problem([x], [make_mask(pattern, *x.shape[:2])], pool, idioms, 0)


def cases() -> Iterator[tuple[str, str, Callable[[], Problem]]]:
    """Every shape in the usual setting, and then with one thing changed at a time."""
    forms = [(torch.float32, layout) for layout in LAYOUTS]
    forms += [(torch.bfloat16, "contiguous"), (torch.float16, "channels first")]
    for shape, (dtype, layout) in itertools.product(SHAPES, forms):
        x = LAYOUTS[layout](torch.randn(shape).to(dtype))
        name = f"{shape} {str(dtype).removeprefix('torch.')} {layout}"
        usual = dtype == torch.float32 and layout in ("contiguous", "channels first")
        for kind, pattern in itertools.product(("avg", "max"), PATTERNS):
            if usual or pattern in ("right", "no mask"):
                yield kind, f"{name}, {pattern}", partial(pooling, kind, pattern, x)
        for count in (max(shape[1] // 2, 1), shape[1]):
            index = torch.randint(shape[1], (shape[0], count))
            yield "gather", f"{name}, {count} each", partial(workloads.gathering, x, index)
        yield "windows", name, partial(workloads.windows_of, x, shape[1] * 3 // 4)


def time_cell(problem: Problem) -> dict[str, float]:
    def forced(route: Any) -> Callable[..., Tensor]:
        def call(*arguments: Tensor) -> Tensor:
            _routes.forced = route
            return problem.ours(*arguments)

        return call

    routes = {"default": forced(None), "portable": forced("portable"), "tuned": forced("tuned")}
    calls = {
        name: harness.bind(f, [problem], None) for name, f in (routes | problem.idioms).items()
    }
    for name, call in calls.items():
        harness.check_agreement(name, calls["default"](), call(), ties=False)
    ms = {name: each["ms"] for name, each in harness.race(calls, 5, burst=0.001).items()}
    return {**{name: ms[name] for name in routes}, "idiom": min(ms[n] for n in problem.idioms)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("--only", metavar="TEXT", default="", help="cells with TEXT in the name")
    parser.add_argument("--output", type=Path, help="default, for a full run: results/sweep.json")
    options = parser.parse_args()
    torch.manual_seed(0)
    cells = []
    for threads in sorted({1, torch.get_num_threads()}):
        torch.set_num_threads(threads)
        for op, case, build in tqdm(cases(), f"{threads} threads", unit="cell", disable=None):
            if options.only in f"{op} {case}":
                ms = time_cell(build())
                ratio = round(ms["idiom"] / ms["default"], 2)
                cells.append(
                    {"op": op, "case": case, "threads": threads, "ms": ms, "speedup": ratio}
                )
    print(report.sweep_tables(cells))
    if options.output or not options.only:
        harness.save(options.output or Path(__file__).parent / "results/sweep.json", "cpu", cells)


if __name__ == "__main__":
    main()
