"""Run the whole benchmark: list its rows, time them in worker processes, and save the results."""

import json
import math
import time
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks import exporting, harness, report
from benchmarks.measure import Row, Setting, measure, setting_of
from benchmarks.workloads import Workload

# A run can be split into these parts.
PARTS = {
    "eager": "float32, beside the idioms and other libraries",
    "variants": "half precision, and glibc's default malloc",
    "larger": "ten times the batch",
    "compiled": "torch.compile",
    "exported": "torch.export, then Inductor",
    "onnx": "ONNX Runtime",
}
# The smoke test runs other libraries and the compiler on this workload alone.
_SMOKE_TESTED = "max, tiny"


def part_of(setting: Setting) -> str:
    if setting.mode != "eager":
        return setting.mode
    if setting.scale == "10x":
        return "larger"
    return "eager" if (setting.dtype, setting.allocator) == ("float32", "keep") else "variants"


def _settings_of(workload: Workload, backward: bool, device: str) -> Iterator[Setting]:
    usual = Setting(workload.name, backward=backward)
    if device == "cpu":
        yield usual._replace(rivals=True)
        if workload.halves:
            yield usual._replace(dtype="bfloat16")
        if workload.halves and not backward:
            yield usual._replace(dtype="float16")
            yield usual._replace(allocator="default")
        if workload.scales:
            yield usual._replace(scale="10x")
        if workload.onnx and not backward and exporting.has_onnx():
            yield usual._replace(mode="onnx")
    else:
        if workload.halves or workload.gpu_halves:
            yield usual._replace(dtype="bfloat16")
        yield usual
    if workload.compiles >= (2 if backward else 1):
        yield usual._replace(mode="compiled")
    if workload.exports and not backward:
        yield usual._replace(mode="exported")


def _smoke_test_settings(workload: Workload, backward: bool, device: str) -> list[Setting]:
    usual = Setting(workload.name, backward=backward, scale="quick")
    if workload.name == _SMOKE_TESTED and not backward:
        return [usual._replace(rivals=device == "cpu"), usual._replace(mode="compiled")]
    return [usual]


def list_settings(workloads: Sequence[Workload], device: str, quick: bool = False) -> list[Setting]:
    """Return the rows to time, in order. Graphs are slow to compile, so they come last."""
    settings = [
        setting
        for workload in workloads
        for backward in ([False, True] if workload.backward else [False])
        for setting in (_smoke_test_settings if quick else _settings_of)(workload, backward, device)
    ]
    return sorted(settings, key=lambda s: (s.mode != "eager", s.allocator != "keep"))


def _measure_in_workers(settings: Sequence[Setting], device: str) -> Iterator[Row | None]:
    """Yield each setting's row, or None if it failed.

    A new process takes over where the allocator changes, and after a failure, which may have left
    the device unusable.
    """
    waiting = list(settings)
    while waiting:
        allocator = waiting[0].allocator
        with harness.worker(allocator) as process:
            while waiting and waiting[0].allocator == allocator:
                setting = waiting.pop(0)
                try:
                    row = process.submit(measure, setting, device).result()
                except Exception:
                    print(f"Failed: {setting.label()}\n{traceback.format_exc()}", flush=True)
                    yield None
                    break
                yield row


def rows_of_other_parts(path: Path, parts: Sequence[str]) -> list[Row]:
    """Return the rows of a results file that a run of ``parts`` does not replace."""
    rows = json.loads(path.read_text())["rows"] if path.exists() else []
    return [row for row in rows if part_of(setting_of(row)) not in parts]


def run(
    settings: Sequence[Setting],
    device: str,
    output: Path | None,
    earlier_rows: Sequence[Row] = (),
    seconds: float = math.inf,
) -> bool:
    """Time and print each setting, and return whether none failed. No row starts after ``seconds``.

    ``output`` is rewritten after every row. Beside ``earlier_rows`` and the new rows, it lists what
    failed and what has not run, so that it is complete even if the process is killed.
    """
    start, machine = time.monotonic(), harness.describe(device)
    rows, failed, not_run = list(earlier_rows), [], [setting.label() for setting in settings]

    def save() -> None:
        if output:
            harness.save(output, machine, rows, failed=failed, not_run=not_run)

    save()
    for row in _measure_in_workers(settings, device):
        label = not_run.pop(0)
        if row is None:
            failed.append(label)
        else:
            rows.append(row)
            print(
                f"[{len(settings) - len(not_run)}/{len(settings)}] {report.line(row)}", flush=True
            )
        save()
        if time.monotonic() - start > seconds:
            break
    timed, elapsed = len(rows) - len(earlier_rows), time.monotonic() - start
    print(
        f"Timed {timed} of {len(settings)} rows in {elapsed:.0f} s. Above 1x, torchops is faster."
    )
    if output:
        print(f"Wrote {output}")
    if failed:
        print(f"Failed: {'; '.join(failed)}")
    return not failed
