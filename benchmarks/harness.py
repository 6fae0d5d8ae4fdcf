"""Check that contenders agree, time them side by side, and measure their memory.

A *contender* is one way to do a job, bound to its inputs. Contenders take turns in short bursts of
calls, so that a change in the machine's load falls on all of them, and each gets the median of its
bursts. This file does not import torchops, so that ``race.py`` can choose which version to load.
"""

import itertools
import json
import multiprocessing
import os
import platform
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

from benchmarks.problem import Function, Problem

Call = Callable[[], Any]
# A timer makes so many untimed calls and then so many timed ones. It returns the seconds per call.
Timer = Callable[[int, int], float]

RESULTS = Path(__file__).parent / "results"
# By default, glibc returns a large temporary to the system, and the next call pays page faults for
# it. That swings ratios severalfold, so most rows are timed with freed memory kept.
ALLOCATORS = {
    "keep": {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "8000000000"},
    "default": {},
}
_FEWEST_ROUNDS = 3
# A call that takes this many seconds is not worth warming up in each round.
_SLOW_CALL = 0.03
# This is about the clock rate of a GPU.
_CYCLES_PER_SECOND = 2e9


class Effort(NamedTuple):
    """How much timing a race gets.

    Attributes:
        rounds: The number of bursts for each contender.
        burst: The seconds that a burst should last.
        warm_up: The fewest untimed calls before a burst. They take up the cost of the previous
            contender's busy threads and freed memory.
        limit: After this many seconds, a race that has had three rounds starts no other.
    """

    rounds: int = 9
    burst: float = 0.005
    warm_up: int = 2
    limit: float = 1.0


FULL, SMOKE_TEST = Effort(), Effort(rounds=3, burst=0.001, warm_up=1)


@contextmanager
def worker(allocator: str = "keep") -> Iterator[ProcessPoolExecutor]:
    """Yield a new process to run functions in, since glibc only reads its settings at start-up."""
    # KINETO_LOG_LEVEL stops the memory profiler from logging each start and stop.
    variables = {"KINETO_LOG_LEVEL": "6", **ALLOCATORS[allocator]}
    context = multiprocessing.get_context("spawn")
    with mock.patch.dict(os.environ, variables), ProcessPoolExecutor(1, context) as process:
        yield process


def bind(function: Function, problems: Sequence[Problem], slope: Tensor | None) -> Call:
    """Return a call of ``function`` that takes the problems' inputs in turn.

    The call returns a tuple that starts with the result. If ``slope`` is the gradient of the
    result, the call also runs a backward pass, and the inputs' gradients follow.
    """
    turns = itertools.cycle([([*p.data, *p.parameters], (*p.data, *p.positions)) for p in problems])

    def call() -> tuple[Tensor, ...]:
        leaves, arguments = next(turns)
        result = function(*arguments)
        return (result,) if slope is None else (result, *torch.autograd.grad(result, leaves, slope))

    return call


def outputs(function: Function, problem: Problem, slope: Tensor | None = None) -> Sequence[Tensor]:
    """Return the result and any gradients of one call, and leave the problem's data unchanged."""
    if problem.in_place:
        return (function(problem.data[0].clone(), *problem.data[1:], *problem.positions),)
    return bind(function, [problem], slope)()


def random_slope(problem: Problem) -> Tensor:
    """Return a gradient for the problem's result, to start a backward pass with."""
    return torch.randn_like(outputs(problem.ours, problem)[0])


def check_agreement(
    name: str, ours: Sequence[Tensor], theirs: Sequence[Tensor], ties: bool
) -> None:
    """Raise unless two contenders gave the same result and gradients, up to rounding.

    With ``ties``, a gradient may be shared among equal values, so only its total must agree.
    """
    for position, (mine, other) in enumerate(zip(ours, theirs, strict=True)):
        coarsest = max(torch.finfo(tensor.dtype).eps for tensor in (mine, other))
        tolerance = max(1e-4, 4 * coarsest)  # A scatter adds in sequence, and loses digits.
        mine, other = (tensor.detach().to_dense().float() for tensor in (mine, other))
        if ties and position:
            mine, other = mine.abs().sum(), other.abs().sum()
        error = (mine - other).abs().max()
        if not error <= tolerance * mine.abs().max():
            raise RuntimeError(f"{name} disagrees with torchops by {error:.3g}; nothing was timed.")


def has_device(device: str) -> bool:
    return device == "cpu" or getattr(torch, device).is_available()


def time_calls(call: Call, untimed: int, count: int, device: str = "cpu") -> float:
    """Make ``untimed`` calls, and return the mean seconds of ``count`` more.

    This is wall time until the device is done, so on a GPU a call costs its Python or its kernels,
    whichever takes longer.
    """
    synchronize = getattr(torch, device).synchronize
    for _ in range(untimed):
        call()
    synchronize()
    begin = time.perf_counter()
    for _ in range(count):
        call()
    synchronize()
    return (time.perf_counter() - begin) / count


def interleave(timers: dict[str, Timer], effort: Effort) -> dict[str, dict[str, float]]:
    """Let the timers take turns, and return the median and the quartiles of each, in ms.

    Each contender must have been called before, so that it has nothing left to compile or cache.
    """
    start = time.monotonic()
    estimates = {name: timer(0, 1) for name, timer in timers.items()}
    samples: dict[str, list[float]] = {name: [] for name in timers}
    for round_number in range(effort.rounds):
        if round_number >= _FEWEST_ROUNDS and time.monotonic() - start > effort.limit:
            break
        for name, timer in timers.items():
            if estimates[name] < _SLOW_CALL:
                count = max(1, round(effort.burst / estimates[name]))
                seconds = estimates[name] = timer(max(count, effort.warm_up), count)
            else:  # For a slow call, the estimate is as good as any other sample.
                seconds = timer(0, 1) if round_number else estimates[name]
            samples[name].append(seconds * 1e3)

    def summarize(times: list[float]) -> dict[str, float]:
        quartiles = [float(f"{ms:.4g}") for ms in statistics.quantiles(times, method="inclusive")]
        return dict(zip(("q1", "ms", "q3"), quartiles, strict=True))

    return {name: summarize(times) for name, times in samples.items()}


def race(calls: dict[str, Call], effort: Effort, device: str) -> dict[str, dict[str, float]]:
    """Time calls that run in this process, as ``interleave`` does."""
    timers = {name: partial(time_calls, call, device=device) for name, call in calls.items()}
    return interleave(timers, effort)


def host_and_device(call: Call, device: str, count: int = 4) -> dict[str, Any]:
    """Return the ms that a call takes to queue, and that the device takes to run it.

    On CUDA the calls queue up behind a pause, so neither side waits for the other. ``apart`` is
    false where that did not work: the call synchronises, or filled the queue, or this is no GPU.
    """
    module = getattr(torch, device)
    pause = 4 * count * time_calls(call, 0, 1, device) + 1e-3
    if device == "cuda":
        first, last = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(int(pause * _CYCLES_PER_SECOND))
        first.record()
    begin = time.perf_counter()
    for _ in range(count):
        call()
    host = time.perf_counter() - begin
    apart = device == "cuda" and not first.query()
    if device == "cuda":
        last.record()
    module.synchronize()
    busy = first.elapsed_time(last) if device == "cuda" else (time.perf_counter() - begin) * 1e3
    return {
        "host_ms": round(host * 1e3 / count, 4),
        "device_ms": round(busy / count, 4),
        "apart": apart,
    }


def peak_mib(call: Call, device: str) -> float:
    """Return the most MiB that PyTorch holds at once during a call, beyond the call's inputs."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return round((torch.cuda.max_memory_allocated() - before) / 2**20, 2)
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    changes = [event.nbytes() for event in events if event.name() == "[memory]"]
    return round(max(itertools.accumulate(changes, initial=0)) / 2**20, 2)


def saved_mib(function: Function, problem: Problem) -> float:
    """Return the MiB that a forward call saves for backward, including any input that it saves."""
    storages = {}

    def record(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        outputs(function, problem)
    return round(sum(storage.nbytes() for storage in storages.values()) / 2**20, 2)


def describe(device: str) -> dict[str, Any]:
    """Return the hardware and software of this run."""
    name = platform.processor()
    if device == "cuda":
        name = torch.cuda.get_device_name()
    elif Path("/proc/cpuinfo").exists():
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        name = next((line.split(": ")[1] for line in lines if line.startswith("model name")), name)
    packages = (
        "torch",
        "numpy",
        "jax",
        "tensorflow",
        "tensorflow_cpu",
        "torch_scatter",
        "torch-geometric",
        "trl",
        "onnxruntime",
    )
    versions = {d.name: d.version for d in metadata.distributions() if d.name in packages}
    return {
        "device": name,
        "threads": torch.get_num_threads(),
        "versions": {"python": platform.python_version(), **dict(sorted(versions.items()))},
    }


def save(path: Path, machine: dict[str, Any], rows: list[dict[str, Any]], **lists: Any) -> None:
    """Write JSON with one row a line, which keeps the file small and its diffs readable."""
    header = json.dumps({"machine": machine, **lists}).removesuffix("}")
    lines = ",\n".join(json.dumps(row) for row in rows)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f'{header},\n"rows": [\n{lines}\n]}}\n')
