"""Check the kernel tables against the idiom, at shapes that the benchmark does not use."""

import argparse
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm

import torchops
from benchmarks import harness, indexed, packed, report
from benchmarks.problem import Problem, lengths
from torchops._core import kernels

# (batch, length, width): from just above tiny to large, with many short rows, one long row and
# one channel.
SHAPES = [
    (6, 50, 160),
    (12, 100, 96),
    (24, 200, 48),
    (20, 300, 320),
    (10, 1200, 512),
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
PATTERNS = ("right", "left", "holes 90%", "all kept", "none kept", "no mask")
# The tables whose kernels serve each op.
TABLES = {"gather": ("gather",), "windows": ("read windows",), "std": ("moments", "reduce")}


def kernels_of(op: str) -> tuple[str, ...]:
    tables = [table for table in kernels.TABLES if table.name in TABLES.get(op, ("pool", "reduce"))]
    return *[k.name for table in tables for k in table.kernels if "cpu" in k.routes], "portable"


def make_mask(pattern: str, rows: int, size: int) -> Tensor:
    if pattern in ("right", "left"):
        mask = torch.arange(size) < lengths(rows, size)[:, None]
        return mask if pattern == "right" else mask.flip(1)
    dropped = {"holes 90%": 0.9, "none kept": 1.0}.get(pattern, 0.0)
    return torch.rand(rows, size) >= dropped


def pooling(kind: str, pattern: str, x: Tensor) -> Problem:
    """Unlike the benchmark's, these idioms also get empty rows and half precision right."""
    pool = getattr(torchops, f"global_{kind}_pool")
    if pattern == "no mask":
        return Problem([x], [], pool, {"plain": lambda x: (x.mean if kind == "avg" else x.amax)(1)})

    def average(x: Tensor, mask: Tensor) -> Tensor:
        total = (x * mask[..., None]).sum(1, dtype=torch.float32)
        return (total / mask.sum(1, True).clamp_min(1)).to(x.dtype)

    def maximum(x: Tensor, mask: Tensor) -> Tensor:
        return x.masked_fill(~mask[..., None], -torch.inf).amax(1).where(mask.any(1, True), 0)

    def deviation(x: Tensor, mask: Tensor) -> Tensor:
        return average((x - average(x, mask)[:, None]).square(), mask).sqrt()

    idiom = {"avg": average, "max": maximum, "std": deviation}[kind]
    return Problem([x], [make_mask(pattern, *x.shape[:2])], pool, {"usual": idiom})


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
        yield "std", name, partial(pooling, "std", "right", x)
        index = torch.randint(shape[1], (shape[0], max(shape[1] // 2, 1)))
        yield "gather", name, partial(indexed.gathering, x, index)
        yield "windows", name, partial(indexed.windows_of, x, shape[1] * 3 // 4)
    for shape, kind, order in itertools.product(SHAPES, ("avg", "max"), ("ordered", "unordered")):
        build = partial(packed.pool(kind, order), shape, torch.empty(0))
        yield f"segment {kind}", f"{shape} float32 {order}", build


def time_cell(problem: Problem, forced: tuple[str, ...]) -> dict[str, float]:
    """A kernel that cannot run here leaves the call to the portable one."""
    functions = {name: problem.ours for name in ("default", *forced)}
    functions["idiom"] = next(iter(problem.idioms.values()))
    calls = {name: harness.bind(f, [problem], None) for name, f in functions.items()}
    harness.check_agreement("idiom", calls["default"](), calls["idiom"](), ties=False)
    times = harness.race(
        calls, 5, burst=0.001, around=lambda name: kernels.forced(*[name] * (name in forced))
    )
    return {name: each["ms"] for name, each in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("--only", metavar="TEXT", default="", help="cells with TEXT in the name")
    parser.add_argument("--output", type=Path, help="default, for a full run: results/sweep.json")
    parser.add_argument("--kernels", action="store_true", help="force each kernel too, and print")
    options = parser.parse_args()
    torch.manual_seed(0)
    cells = []
    for threads in sorted({1, torch.get_num_threads()}):
        torch.set_num_threads(threads)
        for op, case, build in tqdm(cases(), f"{threads} threads", unit="cell", disable=None):
            if options.only in f"{op} {case}":
                ms = time_cell(build(), kernels_of(op) * options.kernels)
                if options.kernels:
                    print(f"{op}, {case}, {threads} threads: {ms}")
                ratio = round(ms["idiom"] / ms["default"], 2)
                cells.append(
                    {"op": op, "case": case, "threads": threads, "ms": ms, "speedup": ratio}
                )
    print(report.sweep_summary(cells))
    if options.output or not (options.only or options.kernels):
        harness.save(options.output or Path(__file__).parent / "results/sweep.json", "cpu", cells)


if __name__ == "__main__":
    main()
