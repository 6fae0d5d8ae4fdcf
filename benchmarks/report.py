"""Draw the chart and rewrite the tables of the docs from the results files."""

import argparse
import ast
import json
import math
import re
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from benchmarks.measure import speedup
from benchmarks.workloads import BY_NAME, JOBS

ROOT = Path(__file__).parents[1]
USUAL = ("float32", "1x", "default")
HEADLINES = {
    "token gather": "batched gather",
    "average, large": "masked average",
    "max, large": "masked max",
    "windows": "batch slice",
    "message passing": "message passing",
    "label log-probabilities": "log-probabilities from logits",
    "fused head + backward": "from hidden states, with backward",
    "returns": "discounted returns",
    "top-k": "masked top 16",
    "average, tiny": "masked average, tiny",
}
RIVALS = ("TRL", "PyG", "PyTorch")

Row = dict[str, Any]


def table(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    cells = [header, *lines]
    widths = [max(3, *[len(line[i]) for line in cells]) for i in range(len(header))]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in cells)


def times(ratio: float | None) -> str:
    if ratio is None:
        return ""
    return f"{ratio:.{0 if ratio >= 20 else 1 if ratio >= 2 else 2}f}x"


def label(row: Row) -> str:
    return row["workload"] + (" + backward" if row["backward"] else "")


def ours(row: Row, key: str = "ms") -> float:
    return row["contenders"]["torchops"][key]


def milliseconds(row: Row) -> str:
    return f"{float(f'{ours(row):.3g}'):g}"


def memory(row: Row) -> list[str]:
    """Our peak, and the usual idiom's."""
    return [
        f"{each['mib']:.{1 if each['mib'] < 10 else 0}f}" for each in row["contenders"].values()
    ][:2]


def select(rows: list[Row], **wanted: Any) -> list[Row]:
    wanted = {"dtype": "float32", "scale": "1x", "allocator": "default", "compiled": False} | wanted
    return [row for row in rows if all(row[key] == value for key, value in wanted.items())]


def twin(rows: list[Row], row: Row, **changed: Any) -> Row | None:
    found = select(rows, **{"workload": row["workload"], "backward": row["backward"], **changed})
    return found[0] if found else None


def line(row: Row) -> str:
    """A row for the terminal."""
    own = ours(row)
    others = list(row["contenders"].items())[1:]
    ratios = ", ".join(
        f"{n.removeprefix('idiom: ')} {times(each['ms'] / own)}" for n, each in others
    )
    setting = " ".join(row[key] for key in ("dtype", "scale", "allocator") if row[key] not in USUAL)
    setting += " compiled" * row["compiled"]
    return f"{label(row)} {setting}".ljust(56) + f"{own:8.3g} ms  {ratios}"


def main_tables(rows: list[Row]) -> str:
    def cells(row: Row) -> list[str]:
        both = twin(rows, row, allocator="keep", backward=True)
        half = twin(rows, row, allocator="keep", dtype="bfloat16")
        compiled = [twin(rows, row, allocator="keep", compiled=True, backward=b) for b in (0, 1)]
        return [
            row["workload"],
            f"`{BY_NAME[row['workload']].shape}`",
            milliseconds(row),
            times(speedup(row, "usual")),
            *[times(each and speedup(each)) for each in (row, both, half, twin(rows, row))],
            " / ".join(times(speedup(each, "")) for each in compiled if each),
            " / ".join(memory(row)),
        ]

    header = ["Workload", "Shape", "ms", "Usual", "Fastest", "With backward", "bfloat16"]
    header += ["Default malloc", "Compiled", "MiB"]
    by_job: dict[str, list[list[str]]] = {job: [] for job in JOBS}
    for row in select(rows, allocator="keep", backward=False):
        job = next(j for j, words in JOBS.items() if any(w in row["workload"] for w in words))
        by_job[job].append(cells(row))
    jobs = [*list(JOBS)[1:], next(iter(JOBS))]
    return "\n\n".join(f"### {job}\n\n{table(header, by_job[job])}" for job in jobs)


def headline_table(rows: list[Row]) -> str:
    lines = []
    for name, title in HEADLINES.items():
        (row,) = [row for row in select(rows, allocator="keep") if label(row) == name]
        ratios = [times(speedup(row, over)) for over in ("usual", "idiom")]
        lines.append([title, f"`{BY_NAME[row['workload']].shape}`", *ratios, *memory(row)])
    return table(
        ["Call", "Shape", "Speed-up over usual", "Over fastest", "Our MiB", "Usual MiB"], lines
    )


def rival_table(rows: list[Row]) -> str:
    """The ops for which another library has a helper."""
    lines = []
    for row in select(rows, rivals=True):
        found = {name: each for name, each in row["contenders"].items() if name in RIVALS}
        if found:
            cells = [
                f"{times(found[name]['ms'] / ours(row))}, {found[name]['mib']:.0f} MiB"
                if name in found
                else ""
                for name in RIVALS
            ]
            lines.append([label(row), milliseconds(row), memory(row)[0], *cells])
    return table(["Workload", "ms", "MiB", *RIVALS], lines)


def sweep_summary(cells: list[Row]) -> str:
    """Over the cells of more than 250,000 elements."""
    large = [
        c for c in cells if math.prod(ast.literal_eval(c["case"].split(")")[0] + ")")) > 250_000
    ]
    if not large:
        return "No cell has over 250,000 elements."
    ratios, worst = sorted(c["speedup"] for c in large), min(large, key=lambda c: c["speedup"])
    return textwrap.fill(
        f"Of {len(large)} cells with over 250,000 elements, the median is "
        f"{times(ratios[len(ratios) // 2])} the usual idiom, and {sum(r < 0.9 for r in ratios)} "
        f"are below 0.9x. The worst is {times(worst['speedup'])}: {worst['op']}, {worst['case']}, "
        f"threads: {worst['threads']}.",
        100,
    )


def h100_counts() -> str:
    """Return the table of the compiled calls' counts for an H100, and a summary of the builds."""
    results = json.loads((ROOT / "benchmarks" / "results" / "h100.json").read_text())
    lines = []
    for name, row in results["counts"].items():
        ratios, launches = [], []
        for passes in ("forward", "with backward"):
            pair = row[passes]["torchops"], row[passes]["idiom"]
            ratios.append(f"{pair[0]['bytes'] / pair[1]['bytes']:.2f}")
            launches.append(" / ".join(str(c["kernels"] + len(c["fallbacks"])) for c in pair))
        lines.append([name, f"`{row['input']}`", *ratios, *launches])
    header = ["Call", "Input", "Bytes over the idiom's", "With backward"]
    header += ["Launches: ours / the idiom's", "With backward"]
    built = [row["kernels"] for row in results["builds"].values() if "error" not in row]
    summary = (
        f"Counted with torch {results['versions']['torch']} and Triton "
        f"{results['versions']['triton']}. Of {len(results['builds'])} cases from the tests, "
        f"{len(built)} were built for sm_90, which made {sum(built)} kernels."
    )
    return f"{table(header, lines)}\n\n{textwrap.fill(summary, 100)}"


def machine_line(machine: Row) -> str:
    versions = ", ".join(f"{name} {machine['versions'][name]}" for name in ("python", "torch"))
    return f"Measured on {machine['device']} with {machine['threads']} threads; {versions}."


def draw(rows: list[Row], machine: Row, path: Path) -> None:
    from matplotlib.figure import Figure

    chosen = sorted(select(rows, allocator="keep", backward=False), key=speedup, reverse=True)
    ratios, usual = ([speedup(row, over) or 1 for row in chosen] for over in ("idiom", "usual"))
    figure = Figure(figsize=(8, 0.22 * len(chosen) + 1.3), layout="constrained")
    axes, places = figure.subplots(), range(len(chosen))
    colours = ["#2b7bba" if ratio >= 1 else "#d1603d" for ratio in ratios]
    axes.barh(places, [ratio - 1 for ratio in ratios], 0.65, left=1, color=colours)
    axes.plot(usual, places, "o", color="black", ms=3, label="against the usual idiom")
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set_xscale("log")
    ticks = [tick for tick in (0.25, 0.5, 1, 2, 5, 10, 20, 50) if tick < 1.5 * max(usual)]
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.minorticks_off()
    axes.set_yticks(places, [label(row) for row in chosen], fontsize=9)
    axes.set_ylim(len(chosen) - 0.4, -0.6)
    axes.set_xlabel("fastest idiom's time / torchops' time")
    axes.set_title(
        f"float32 forward, {machine['device']}, {machine['threads']} threads", fontsize=11
    )
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower left", frameon=False)
    figure.savefig(path, dpi=100)


def rewritten(text: str, results: Row, sweep: Row) -> str:
    """``text`` with fresh content between each ``<!-- name -->`` and the next ``<!-- end -->``."""
    rows = results["rows"]
    parts = {
        "machine": machine_line(results["machine"]),
        "headlines": headline_table(rows),
        "main": main_tables(rows),
        "rivals": rival_table(rows),
        "h100": h100_counts(),
        "sweep": f"{machine_line(sweep['machine'])}\n{sweep_summary(sweep['rows'])}",
    }
    return re.sub(
        rf"<!-- ({'|'.join(parts)}) -->.*?<!-- end -->",
        lambda match: f"<!-- {match[1]} -->\n\n{parts[match[1]]}\n\n<!-- end -->",
        text,
        flags=re.DOTALL,
    )


def main() -> None:
    argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__).parse_args()
    folder = ROOT / "benchmarks" / "results"
    results, sweep = (json.loads((folder / n).read_text()) for n in ("cpu.json", "sweep.json"))
    draw(results["rows"], results["machine"], ROOT / "docs" / "images" / "speed.png")
    for page in (ROOT / "README.md", ROOT / "docs" / "performance.md"):
        page.write_text(rewritten(page.read_text(), results, sweep))


if __name__ == "__main__":
    main()
