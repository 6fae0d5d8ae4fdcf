"""One row of results: a workload in one setting, with all its contenders."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks import foreign, harness
from benchmarks.harness import Call
from benchmarks.workloads import WORKLOADS, Problem


class Setting(NamedTuple):
    workload: str
    dtype: str
    backward: bool
    scale: str  # "1x", "10x batch", "10x length" or "quick"
    allocator: str  # "default", or "keep" for glibc told to keep freed memory
    rivals: bool


def _problems(setting: Setting, device: str) -> list[Problem]:
    """One set of inputs on the CPU. On a GPU, enough sets to overflow its cache."""
    workload = next(each for each in WORKLOADS if each.name == setting.workload)
    shape = list(workload.shape)
    if setting.scale == "quick":
        shape[0] = max(shape[0] // 8, 2)
    elif setting.scale != "1x":
        shape[0 if setting.scale == "10x batch" else workload.length_dim] *= 10
    like = torch.empty(0, dtype=getattr(torch, setting.dtype), device=device)

    def build() -> Problem:
        torch.manual_seed(0)
        problem = workload.build(tuple(shape), like)
        for tensor in problem.data:
            tensor.requires_grad_(setting.backward)
        return problem

    first = build()
    if device == "cpu":
        return [first]
    cache = torch.cuda.get_device_properties(0).L2_cache_size
    return [first, *[build() for _ in range(min(2 * cache // _nbytes(first.data), 64))]]


def _nbytes(tensors: list[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def _floor(read: int, written: list[int], device: str) -> Call:
    """Reads and writes these many bytes, each once, and does nothing else."""
    source = torch.ones(read // 4, device=device)
    return lambda: (source.sum(), [torch.zeros(size // 4, device=device) for size in written])


def measure(setting: Setting, device: str, rounds: int) -> dict[str, Any]:
    problems = _problems(setting, device)
    problem = problems[0]
    result = problem.ours(*problem.data, *problem.positions).detach()
    slope = torch.randn_like(result) if setting.backward else None

    functions = {"torchops": problem.ours}
    # At ten times the size an idiom's backward can take a minute, and those rows are about ours.
    if not (setting.backward and setting.scale.startswith("10x")):
        functions |= {f"idiom: {name}": idiom for name, idiom in problem.idioms.items()}
    if setting.rivals:
        functions |= problem.rivals
        if problem.positions:  # compiling a list of hundreds of shapes takes minutes
            torch.compiler.reset()
            functions["torch.compile"] = torch.compile(next(iter(problem.idioms.values())))
    calls = {name: harness.bind(function, problems, slope) for name, function in functions.items()}
    outsiders = foreign.contenders(problem, slope) if setting.rivals and device == "cpu" else {}

    def answer(name: str) -> list[Tensor]:
        if name in outsiders:
            return [foreign.to_tensor(each) for each in outsiders[name]()]
        if problem.in_place:
            return [
                functions[name](torch.zeros_like(result), *problem.data[1:], *problem.positions)
            ]
        return calls[name]()

    ours = answer("torchops")
    for name in [*list(calls)[1:], *outsiders]:
        ties = setting.workload.startswith("max")
        harness.check_agreement(f"{setting.workload}: {name}", ours, answer(name), ties)
    del ours

    read = problem.kept * result.element_size()
    written = [read if problem.in_place else result.nbytes]
    if setting.backward:
        read, written = read + result.nbytes, [*written, _nbytes(problem.data)]
    extras = {"floor": _floor(read, written, device)}
    if device == "cuda":
        extras["device copy"] = torch.empty(2**28, dtype=torch.uint8, device=device).clone
    times = harness.race(calls | outsiders | extras, rounds, device)
    for name, call in calls.items():
        times[name]["mib"] = harness.peak_mib(call, device)

    row = {**setting._asdict(), "contenders": times}
    if device == "cuda":
        row["gb_per_s"] = round((read + sum(written)) / times["torchops"]["ms"] / 1e6, 1)
        row["copy_gb_per_s"] = round(2 * 2**28 / times.pop("device copy")["ms"] / 1e6, 1)
    return row


def speedup(row: dict[str, Any], over: str = "idiom") -> float | None:
    """The time of the fastest contender whose name starts with ``over``, divided by ours."""
    times = [each["ms"] for name, each in row["contenders"].items() if name.startswith(over)]
    return min(times) / row["contenders"]["torchops"]["ms"] if times else None
