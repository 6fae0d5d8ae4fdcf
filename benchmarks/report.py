"""Draw the chart and rewrite the tables of the README and the manual from the results files.

A page marks the place of each table with ``<!-- name -->`` and ``<!-- end -->``.
"""

import argparse
import ast
import json
import math
import re
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from benchmarks import harness
from benchmarks.measure import Row, Setting, setting_of, speedup
from benchmarks.workloads import BY_NAME, SECTIONS, WORKLOADS, Workload

ROOT = Path(__file__).parents[1]
# These rows are in the README, under these titles.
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
# These contenders are in the table of other libraries, under these titles.
RIVALS = {
    "TRL": "TRL",
    "PyG": "PyG",
    "PyTorch": "`linear_cross_entropy`, default chunks",
    "PyTorch, chunks of 256": "`linear_cross_entropy`, chunks of 256",
    "embedding_bag, presorted": "`embedding_bag` on sorted edges",
}


def table(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    """Return a Markdown table whose columns also line up as plain text."""
    cells = [header, *lines]
    if len(cells) == 1:
        return "The results file has no rows for this table."
    widths = [max(3, *[len(line[i]) for line in cells]) for i in range(len(header))]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in cells)


def times(ratio: float | None) -> str:
    if ratio is None:
        return ""
    return f"{ratio:.{0 if ratio >= 20 else 1 if ratio >= 2 else 2}f}x"


def our_ms(row: Row) -> float:
    return row["contenders"]["torchops"]["ms"]


def milliseconds(row: Row) -> str:
    return f"{float(f'{our_ms(row):.3g}'):g}"


def mebibytes(figures: dict[str, float]) -> str:
    return f"{figures['mib']:.{1 if figures['mib'] < 10 else 0}f}"


def memory(row: Row) -> list[str]:
    """Return our peak memory, and the usual idiom's."""
    return [mebibytes(figures) for figures in list(row["contenders"].values())[:2]]


def find(rows: list[Row], workload: str, **setting: Any) -> Row | None:
    """Return the row of a workload in a setting, whether or not other libraries took part."""
    target = Setting(workload, **setting)
    return next((row for row in rows if setting_of(row)._replace(rivals=False) == target), None)


def ratio(rows: list[Row], workload: Workload, over: str = "idiom", **setting: Any) -> str:
    """Return a table's cell for a speed-up, which is empty if the results lack its row."""
    row = find(rows, workload.name, **setting)
    return times(row and speedup(row, over))


def title(workload: Workload, backward: bool = False) -> str:
    """Return a table's first cell: the op, and below it the workload's name and shape."""
    shape = str(workload.shape).replace(" ", "&nbsp;")
    return f"`{workload.op}`<br>{workload.name}{' + backward' * backward} {shape}"


def line(row: Row) -> str:
    """Return a row of results as a line for the terminal."""
    ratios = [
        f"{name.removeprefix('idiom: ')} {times(figures['ms'] / our_ms(row))}"
        for name, figures in list(row["contenders"].items())[1:]
    ]
    return f"{setting_of(row).label():56}{our_ms(row):8.3g} ms  {', '.join(ratios)}"


def main_tables(rows: list[Row]) -> str:
    header = ["Op and workload", "ms", "Usual", "Fastest", "With backward", "MiB"]
    parts = []
    for heading, workloads in SECTIONS.items():
        lines = [
            [
                title(workload),
                milliseconds(row),
                ratio(rows, workload, "usual"),
                ratio(rows, workload),
                ratio(rows, workload, backward=True),
                " / ".join(memory(row)),
            ]
            for workload in workloads
            if (row := find(rows, workload.name))
        ]
        parts.append(f"### {heading}\n\n{table(header, lines)}")
    return "\n\n".join(parts)


def ratio_table(rows: list[Row], workloads: list[Workload], columns: dict[str, Any]) -> str:
    """Return a table of speed-ups. ``columns`` maps each heading to the options of ``ratio``."""
    lines = [[title(w), *[ratio(rows, w, **c) for c in columns.values()]] for w in workloads]
    return table(["Op and workload", *columns], [line for line in lines if any(line[1:])])


def variant_table(rows: list[Row]) -> str:
    columns = {
        "float32": {},
        "bfloat16": {"dtype": "bfloat16"},
        "float16": {"dtype": "float16"},
        "Default malloc": {"allocator": "default"},
    }
    return ratio_table(rows, [workload for workload in WORKLOADS if workload.halves], columns)


def graph_table(rows: list[Row]) -> str:
    columns = {
        "Compiled": {"mode": "compiled"},
        "Compiled, with backward": {"mode": "compiled", "backward": True},
        "Exported": {"mode": "exported"},
    }
    return ratio_table(rows, [workload for workload in WORKLOADS if workload.compiles], columns)


def onnx_table(rows: list[Row]) -> str:
    columns = {
        "Against `where`": {"mode": "onnx", "over": "idiom: where"},
        "Against multiplying": {"mode": "onnx", "over": "idiom: multiply"},
    }
    return ratio_table(rows, WORKLOADS, columns)


def layer_memory_table(rows: list[Row]) -> str:
    lines = []
    for workload in SECTIONS["Layers"]:
        row = find(rows, workload.name, backward=True)
        if row and "input_mib" in row:
            saved = [f"{f['saved_mib'] / row['input_mib']:.2f}" for f in row["contenders"].values()]
            lines.append([title(workload), " / ".join(memory(row)), " / ".join(saved[:2])])
    return table(["Op and workload", "Peak MiB", "Saved for backward"], lines)


def headline_table(rows: list[Row]) -> str:
    lines = []
    for name, caption in HEADLINES.items():
        (row,) = [row for row in rows if setting_of(row).label() == name]
        ratios = [times(speedup(row, over)) for over in ("usual", "idiom")]
        lines.append([caption, f"`{BY_NAME[row['workload']].shape}`", *ratios, *memory(row)])
    return table(
        ["Call", "Shape", "Speed-up over usual", "Over fastest", "Our MiB", "Usual MiB"], lines
    )


def rival_table(rows: list[Row]) -> str:
    """Return a line for each library that has a helper for a workload, and say which malloc ran."""
    lines, allocators = [], set()
    for row in rows:
        for name, figures in row["contenders"].items():
            if name in RIVALS:
                workload = title(BY_NAME[row["workload"]], row["backward"])
                peaks = f"{memory(row)[0]} / {mebibytes(figures)}"
                lines.append([workload, RIVALS[name], times(figures["ms"] / our_ms(row)), peaks])
                allocators.add(row["allocator"])
    note = "\n\nThese rows were timed with the default malloc." if "default" in allocators else ""
    return table(["Op and workload", "Rival", "Speed-up", "MiB"], lines) + note


def sweep_summary(cells: list[Row]) -> str:
    """Sum up the sweep's cells that were raced against an idiom, on over 250,000 elements."""

    def elements(cell: Row) -> int:
        return math.prod(ast.literal_eval(cell["case"].split(")")[0] + ")"))

    large = [cell for cell in cells if "speedup" in cell and elements(cell) > 250_000]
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
        lines.append([f"{name}<br>{row['input']}", *ratios, *launches])
    header = ["Call and input", "Bytes over the idiom's", "With backward"]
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
    return f"Measured on {machine['device']} with {_threads(machine)}; {versions}."


def _threads(machine: Row) -> str:
    return "1 thread" if machine["threads"] == 1 else f"{machine['threads']} threads"


def draw(rows: list[Row], machine: Row, path: Path) -> None:
    from matplotlib.figure import Figure

    chosen = [row for workload in WORKLOADS if (row := find(rows, workload.name))]
    chosen.sort(key=speedup, reverse=True)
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
    axes.set_yticks(places, [row["workload"] for row in chosen], fontsize=9)
    axes.set_ylim(len(chosen) - 0.4, -0.6)
    axes.set_xlabel("fastest idiom's time / torchops' time")
    axes.set_title(f"float32 forward, {machine['device']}, {_threads(machine)}", fontsize=11)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower left", frameon=False)
    figure.savefig(path, dpi=100)


def rewritten(text: str, results: Row, sweep: Row) -> str:
    """Return ``text`` with fresh content after each ``<!-- name -->``, up to ``<!-- end -->``."""
    rows = results["rows"]
    parts = {
        "machine": machine_line(results["machine"]),
        "headlines": headline_table(rows),
        "main": main_tables(rows),
        "layer memory": layer_memory_table(rows),
        "variants": variant_table(rows),
        "graphs": graph_table(rows),
        "onnx": onnx_table(rows),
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
    files = harness.RESULTS / "cpu.json", harness.RESULTS / "sweep.json"
    results, sweep = (json.loads(path.read_text()) for path in files)
    draw(results["rows"], results["machine"], ROOT / "docs" / "images" / "speed.png")
    for page in (ROOT / "README.md", ROOT / "docs" / "performance.md"):
        page.write_text(rewritten(page.read_text(), results, sweep))
        print(f"Rewrote the tables of {page}")


if __name__ == "__main__":
    main()
