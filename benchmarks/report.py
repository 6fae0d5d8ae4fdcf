"""Draw the chart and rewrite the tables of the docs from the results files."""

import argparse
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from benchmarks.measure import speedup
from benchmarks.workloads import BY_NAME

ROOT = Path(__file__).parents[1]
USUAL = ("float32", "1x", "default")
RIVALS = ("torch.masked", "torch.compile", "JAX", "TensorFlow")
HEADLINES = (
    "average, large",
    "max, large",
    "max, medium",
    "token gather",
    "windows",
    "gather, tiny",
)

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


def target(row: Row) -> float | None:
    workload = BY_NAME[row["workload"]]
    return workload.backward_target if row["backward"] else workload.forward_target


def idiom_mib(row: Row) -> str:
    idioms = [each for name, each in row["contenders"].items() if name.startswith("idiom")]
    return f"{min(idioms, key=lambda each: each['ms'])['mib']:.1f}" if idioms else ""


def select(rows: list[Row], **wanted: Any) -> list[Row]:
    wanted = {"dtype": "float32", "scale": "1x", "allocator": "default", **wanted}
    return [row for row in rows if all(row[key] == value for key, value in wanted.items())]


def twin(rows: list[Row], row: Row, **changed: Any) -> Row | None:
    found = select(rows, workload=row["workload"], backward=row["backward"], **changed)
    return found[0] if found else None


def line(row: Row) -> str:
    """A row for the terminal."""
    own = ours(row)
    others = list(row["contenders"].items())[1:]
    ratios = ", ".join(
        f"{n.removeprefix('idiom: ')} {times(each['ms'] / own)}" for n, each in others
    )
    setting = " ".join(row[key] for key in ("dtype", "scale", "allocator") if row[key] not in USUAL)
    return f"{label(row)} {setting}".ljust(48) + f"{own:8.3g} ms  {ratios}"


def everything(rows: list[Row]) -> str:
    """Every row of a run, for the terminal."""
    header = ["workload", "setting", "ms", "quartiles", "MiB", "target", "idiom", *RIVALS, "floor"]
    on_gpu = "gb_per_s" in rows[0]
    lines = [
        [
            label(row),
            f"{row['dtype']}, {row['scale']}, {row['allocator']}",
            f"{ours(row):.3g}",
            f"{ours(row, 'q1'):.3g}-{ours(row, 'q3'):.3g}",
            f"{ours(row, 'mib'):.1f}",
            times(target(row)) if select([row]) and not on_gpu else "",
            *[times(speedup(row, name)) for name in ("idiom", *RIVALS, "floor")],
            *([f"{row['gb_per_s']} of {row['copy_gb_per_s']}"] if on_gpu else []),
        ]
        for row in rows
    ]
    legend = "Ratios are the other's time over ours: above 1x, torchops is faster.\n\n"
    return legend + table(header + ["GB/s beside a copy"] * on_gpu, lines)


def main_table(rows: list[Row]) -> str:
    def line(row: Row) -> list[str]:
        goal, ratio = target(row), speedup(row)
        missed = goal is not None and ratio is not None and ratio < goal
        return [
            label(row),
            f"{ours(row):.3g}",
            f"**{times(ratio)}**",
            "" if goal is None else f"{goal:g}x" + " (missed)" * missed,
            *[times(speedup(row, name)) for name in (*RIVALS, "floor")],
        ]

    return table(["Workload", "ms", "Idiom", "Target", *RIVALS, "Floor"], map(line, select(rows)))


def settings_table(rows: list[Row]) -> str:
    def line(row: Row) -> list[str]:
        changes = [{"dtype": "bfloat16"}, {"dtype": "float16"}, {"allocator": "keep"}]
        others = [twin(rows, row, **change) for change in changes]
        ratios = [times(speedup(other)) if other else "" for other in others]
        return [label(row), *ratios, f"{ours(row, 'mib'):.1f}", idiom_mib(row)]

    header = ["Workload", "bfloat16", "float16", "Memory kept", "Our MiB", "Idiom's MiB"]
    return table(header, map(line, select(rows)))


def scaling_table(rows: list[Row]) -> str:
    lines = []
    for row in select(rows):
        larger = [twin(rows, row, scale=scale) for scale in ("10x batch", "10x length")]
        if all(larger):
            # A write in place allocates nothing, so it has no growth in memory to show.
            growth = [
                ours(other, key) / ours(row, key) if other and ours(row, key) else None
                for key in ("ms", "mib")
                for other in larger
            ]
            lines.append([label(row), *map(times, growth)])
    header = [f"{what}, 10x {dim}" for what in ("Time", "Memory") for dim in ("batch", "length")]
    return table(["Workload", *header], lines)


def losses_table(rows: list[Row]) -> str:
    """Wherever a contender is more than 10% faster, tiny calls apart."""
    lines = []
    for row in [row for row in select(rows) if "tiny" not in row["workload"]]:
        cells = []
        for dtype in ("float32", "bfloat16", "float16"):
            other = twin(rows, row, dtype=dtype)
            ratios = {name: other and speedup(other, name) for name in ("idiom", *RIVALS)}
            cells.append(", ".join(f"{n} {times(r)}" for n, r in ratios.items() if r and r < 0.9))
        if any(cells):
            lines.append([label(row), *cells])
    return table(["Workload", "float32", "bfloat16", "float16"], lines)


def headline_table(rows: list[Row]) -> str:
    chosen = [row for row in select(rows, backward=False) if row["workload"] in HEADLINES]
    lines = [[label(r), f"`{BY_NAME[r['workload']].shape}`", times(speedup(r))] for r in chosen]
    return table(["Workload", "Shape", "Speed against the fastest idiom"], lines)


def sweep_tables(cells: list[Row]) -> str:
    summary = []
    for op in dict.fromkeys(cell["op"] for cell in cells):
        ratios = sorted(cell["speedup"] for cell in cells if cell["op"] == op)
        slow = sum(ratio < 0.9 for ratio in ratios)
        figures = [ratios[0], ratios[len(ratios) // 2], ratios[-1]]
        summary.append([op, str(len(ratios)), str(slow), *map(times, figures)])
    worst = [
        [c["op"], c["case"], str(c["threads"]), f"{c['ms']['default']:.3g}", times(c["speedup"])]
        for c in sorted(cells, key=lambda cell: cell["speedup"])[:5]
    ]
    return (
        table(["Op", "Cells", "Below 0.9x", "Worst", "Median", "Best"], summary)
        + "\n\n"
        + table(["Op", "Worst cells", "Threads", "ms", "Idiom"], worst)
    )


def machine_line(machine: Row) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    return f"Measured on {machine['device']} with {machine['threads']} threads; {versions}."


def draw(rows: list[Row], machine: Row, path: Path) -> None:
    from matplotlib.figure import Figure

    chosen = [row for row in select(rows) if target(row)]
    ratios = [speedup(row) or 1 for row in chosen]
    figure = Figure(figsize=(8, 0.27 * len(chosen) + 1.3), layout="constrained")
    axes, places = figure.subplots(), range(len(chosen))
    colours = ["#2b7bba" if ratio >= 1 else "#d1603d" for ratio in ratios]
    axes.barh(places, [ratio - 1 for ratio in ratios], 0.65, left=1, color=colours)
    axes.plot([target(row) for row in chosen], places, "|", color="black", ms=11, label="target")
    for place, ratio in zip(places, ratios, strict=True):
        axes.text(1.01, place, times(ratio), transform=axes.get_yaxis_transform(), va="center")
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set_xscale("log")
    ticks = [tick for tick in (0.25, 0.5, 1, 2, 5, 10, 20, 50, 100) if tick < 1.5 * max(ratios)]
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.minorticks_off()
    axes.set_yticks(places, [label(row) for row in chosen])
    axes.set_ylim(len(chosen) - 0.4, -0.6)
    axes.set_xlabel("fastest eager idiom's time / torchops' time")
    axes.set_title(f"float32 on {machine['device']}, {machine['threads']} threads", fontsize=11)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower left", frameon=False)
    figure.savefig(path, dpi=110)


def rewritten(text: str, results: Row, sweep: Row) -> str:
    """``text`` with fresh content between each ``<!-- name -->`` and the next ``<!-- end -->``."""
    rows = results["rows"]
    parts = {
        "machine": machine_line(results["machine"]),
        "headlines": headline_table(rows),
        "main": main_table(rows),
        "settings": settings_table(rows),
        "scaling": scaling_table(rows),
        "losses": losses_table(rows),
        "sweep": machine_line(sweep["machine"]) + "\n\n" + sweep_tables(sweep["rows"]),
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
