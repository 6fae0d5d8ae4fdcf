"""One row of results: a workload in one setting, with all its contenders."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks import foreign, harness
from benchmarks.problem import Function, Problem
from benchmarks.workloads import BY_NAME


class Setting(NamedTuple):
    workload: str
    dtype: str = "float32"
    backward: bool = False
    scale: str = "1x"  # or "10x" the batch, or "quick"
    allocator: str = "default"  # or "keep", for glibc told to keep freed memory
    rivals: bool = False
    compiled: bool = False  # ours and the usual idiom, beside our own eager call


def _problems(setting: Setting, device: str) -> list[Problem]:
    """One set of inputs or, on a GPU, enough sets to overflow its cache."""
    workload = BY_NAME[setting.workload]
    rows, *rest = workload.shape
    rows = {"1x": rows, "10x": 10 * rows, "quick": max(rows // 8, 2)}[setting.scale]
    like = torch.empty(0, dtype=getattr(torch, setting.dtype), device=device)
    torch.manual_seed(0)
    first = workload.build((rows, *rest), like)
    problems = [first]
    if device == "cuda":
        cache = torch.cuda.get_device_properties(0).L2_cache_size
        for _ in range(min(2 * cache // sum(each.nbytes for each in first.data), 16)):
            data = [each.clone() for each in first.data]
            problems.append(Problem(data, first.positions, first.ours, first.idioms))
    for tensor in [tensor for problem in problems for tensor in problem.data]:
        tensor.requires_grad_(setting.backward)
    return problems


def _functions(setting: Setting, problem: Problem, device: str) -> dict[str, Function]:
    functions = {"torchops": problem.ours}
    if setting.compiled:
        functions = {"torchops": torch.compile(problem.ours), "eager": problem.ours}
        usual = {} if problem.loops else dict(list(problem.idioms.items())[:1])
        return functions | {f"idiom: {name}": torch.compile(each) for name, each in usual.items()}
    if setting.scale == "10x":  # those rows are about our own growth
        return functions
    functions |= {f"idiom: {name}": idiom for name, idiom in problem.idioms.items()}
    if setting.rivals:
        functions |= problem.rivals
    if device != "cpu" or setting.scale == "quick":
        functions |= {f"candidate: {name}": each for name, each in problem.candidates.items()}
    return functions


def measure(setting: Setting, device: str, rounds: int) -> dict[str, Any]:
    torch.compiler.reset()
    problems = _problems(setting, device)
    problem, functions = problems[0], _functions(setting, problems[0], device)

    def answer(function: Function, slope: Tensor | None = None) -> tuple[Tensor, ...]:
        if problem.in_place:
            cache = torch.zeros_like(problem.data[0])
            return (function(cache, *problem.data[1:], *problem.positions),)
        return harness.bind(function, [problem], slope)()

    slope = torch.randn_like(answer(problem.ours)[0]) if setting.backward else None
    answers = {name: lambda f=function: answer(f, slope) for name, function in functions.items()}
    calls = {name: harness.bind(function, problems, slope) for name, function in functions.items()}
    outsiders = foreign.contenders(problem, slope) if setting.rivals else {}
    answers |= {
        name: lambda c=call: map(foreign.to_tensor, c()) for name, call in outsiders.items()
    }
    if setting.workload != "average, new shapes":  # whose every call has another answer
        ours = answers.pop("torchops")()
        for name, theirs in answers.items():
            harness.check_agreement(
                f"{setting.workload}: {name}", ours, list(theirs()), problem.ties
            )
        del ours

    times = harness.race(calls | outsiders, rounds, device)
    for name, call in calls.items():
        if device != "mps":
            times[name]["mib"] = harness.peak_mib(call, device)
        if device != "cpu" or setting.scale == "quick":
            times[name] |= harness.host_and_device(call, device)
    return {**setting._asdict(), "contenders": times}


def speedup(row: dict[str, Any], over: str = "idiom") -> float | None:
    """The time of the fastest contender whose name starts with ``over``, divided by ours.

    "usual" is the first idiom, and "" any other contender.
    """
    prefix = "idiom" if over == "usual" else over
    others = list(row["contenders"].items())[1:]
    times = [each["ms"] for name, each in others if name.startswith(prefix)]
    if not times:
        return None
    return (times[0] if over == "usual" else min(times)) / row["contenders"]["torchops"]["ms"]
