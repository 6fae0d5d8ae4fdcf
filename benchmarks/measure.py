"""Make one row of results: a workload in one setting, with all its contenders."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks import exporting, foreign, harness
from benchmarks.problem import Function, Problem
from benchmarks.workloads import BY_NAME, SECTIONS

# A row has the fields of its setting, and "contenders". Those map each contender's name to its
# figures, with torchops first and the usual idiom second.
Row = dict[str, Any]


class Setting(NamedTuple):
    """What a row of results measures.

    Attributes:
        workload: The workload's name.
        dtype: The dtype of its data.
        backward: Whether each call includes a backward pass.
        scale: "1x" for the workload's batch, "10x" for ten times that, or "quick" for an eighth.
        allocator: One of ``harness.ALLOCATORS``.
        rivals: Whether other libraries take part.
        mode: "eager", "compiled", "exported" or "onnx". The idioms run in the same mode as ours.
    """

    workload: str
    dtype: str = "float32"
    backward: bool = False
    scale: str = "1x"
    allocator: str = "keep"
    rivals: bool = False
    mode: str = "eager"

    def label(self) -> str:
        """Return the workload's name, with whatever is unusual about the setting."""
        fields = ("dtype", "scale", "allocator", "mode")
        unusual = [getattr(self, f) for f in fields if getattr(self, f) != self._field_defaults[f]]
        words = ["default malloc" if word == "default" else word for word in unusual]
        name = self.workload + " + backward" * self.backward
        return f"{name} ({', '.join(words)})" if words else name


def setting_of(row: Row) -> Setting:
    return Setting(*[row[field] for field in Setting._fields])


def build(setting: Setting, device: str) -> Problem:
    """Return the setting's problem, with the same random inputs on every run."""
    workload = BY_NAME[setting.workload]
    rows, *rest = workload.shape
    rows = {"1x": rows, "10x": 10 * rows, "quick": max(rows // 8, 2)}[setting.scale]
    like = torch.empty(0, dtype=getattr(torch, setting.dtype), device=device)
    torch.manual_seed(0)
    problem = workload.build((rows, *rest), like)
    problem.require_gradients(setting.backward)
    return problem


def with_copies(problem: Problem, device: str) -> list[Problem]:
    """Return the problem and, on CUDA, enough copies of its data to overflow the GPU's cache."""
    if device != "cuda":
        return [problem]
    cache = torch.cuda.get_device_properties(0).L2_cache_size
    count = min(2 * cache // sum(tensor.nbytes for tensor in problem.data), 16)

    def copy_of_data() -> list[Tensor]:
        return [t.detach().clone().requires_grad_(t.requires_grad) for t in problem.data]

    return [problem] + [replace(problem, data=copy_of_data()) for _ in range(count)]


def _contenders(setting: Setting, problem: Problem, device: str) -> dict[str, Function]:
    """Return the functions that compete in PyTorch or in ONNX Runtime, with ours first."""
    if setting.scale == "10x":  # These rows are only about how our own time grows.
        idioms = {}
    elif setting.mode == "eager":
        idioms = problem.idioms
    elif setting.mode == "onnx":
        idioms = problem.onnx_idioms
    else:
        idioms = {} if problem.loops else dict(list(problem.idioms.items())[:1])
    functions = {"torchops": problem.ours} | {f"idiom: {name}": f for name, f in idioms.items()}
    if setting.mode != "eager":
        convert = {
            "compiled": lambda function, _: torch.compile(function),
            "exported": exporting.by_inductor,
            "onnx": exporting.by_onnx_runtime,
        }[setting.mode]
        return {name: convert(function, problem) for name, function in functions.items()}
    if setting.rivals:
        functions |= problem.rivals
    if device != "cpu" or setting.scale == "quick":
        functions |= {f"candidate: {name}": f for name, f in problem.candidates.items()}
    return functions


def measure(setting: Setting, device: str) -> Row:
    """Check that the contenders agree, and then return their times and their memory."""
    torch.compiler.reset()
    problem, is_quick = build(setting, device), setting.scale == "quick"
    problems, functions = with_copies(problem, device), _contenders(setting, problem, device)
    slope = harness.random_slope(problem) if setting.backward else None
    outsiders = foreign.contenders(problem, slope) if setting.rivals else {}

    ours = harness.outputs(functions["torchops"], problem, slope)
    for name in [*functions, *outsiders][1:] if problem.repeatable else []:
        if name in outsiders:
            theirs = [foreign.to_tensor(array) for array in outsiders[name]()]
        else:
            theirs = harness.outputs(functions[name], problem, slope)
        harness.check_agreement(f"{setting.workload}: {name}", ours, theirs, problem.ties)
    ours = theirs = None  # The results may be large, and the race does not need them.

    calls = {name: harness.bind(function, problems, slope) for name, function in functions.items()}
    figures = harness.race(
        calls | outsiders, harness.SMOKE_TEST if is_quick else harness.FULL, device
    )
    row = {**setting._asdict(), "contenders": figures}
    for name, call in calls.items():
        if device != "mps" and setting.mode != "onnx":  # PyTorch cannot see those allocations.
            figures[name]["mib"] = harness.peak_mib(call, device)
        if device != "cpu" or is_quick:
            figures[name] |= harness.host_and_device(call, device, count=1 if is_quick else 4)
        if setting.backward and BY_NAME[setting.workload] in SECTIONS["Layers"]:
            figures[name]["saved_mib"] = harness.saved_mib(functions[name], problem)
            row["input_mib"] = round(problem.data[0].nbytes / 2**20, 2)
    return row


def speedup(row: Row, over: str = "idiom") -> float | None:
    """Return a contender's time divided by ours, or None if the row has no such contender.

    ``over`` is "usual" for the first idiom. Otherwise, it picks the fastest of the contenders whose
    names start with it.
    """
    prefix = "idiom" if over == "usual" else over
    times = [
        figures["ms"] for name, figures in row["contenders"].items() if name.startswith(prefix)
    ]
    if not times:
        return None
    return (times[0] if over == "usual" else min(times)) / row["contenders"]["torchops"]["ms"]
