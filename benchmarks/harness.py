"""Checking that contenders agree, timing them side by side, and measuring their memory."""

import itertools
import json
import platform
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.problem import Problem

Call = Callable[[], Any]

# Seconds. A call that takes this long is not worth warming up in each round.
_SLOW_CALL = 0.03
# glibc returns a rival's freed memory, which may be gigabytes, during one of the next few calls.
_WARM_UP_CALLS = 4
_CYCLES_PER_SECOND = 2e9  # about a GPU's clock


def bind(
    function: Callable[..., Tensor], problems: Sequence[Problem], slope: Tensor | None
) -> Call:
    """A call that takes the problems in turn, and returns the result and any gradients."""
    turns = itertools.cycle([(p.data, (*p.data, *p.positions)) for p in problems])

    def call() -> tuple[Tensor, ...]:
        data, arguments = next(turns)
        result = function(*arguments)
        return (result,) if slope is None else (result, *torch.autograd.grad(result, data, slope))

    return call


def check_agreement(
    name: str, ours: Sequence[Tensor], theirs: Sequence[Tensor], ties: bool
) -> None:
    """With ``ties``, a gradient may be shared among equal maxima, so only its total must agree."""
    for position, (mine, other) in enumerate(zip(ours, theirs, strict=True)):
        coarsest = max(torch.finfo(each.dtype).eps for each in (mine, other))
        tolerance = max(1e-4, 4 * coarsest)  # a scatter adds in sequence
        mine, other = (each.detach().to_dense().float() for each in (mine, other))
        if ties and position:
            mine, other = mine.abs().sum(), other.abs().sum()
        error = (mine - other).abs().max()
        if not error <= tolerance * mine.abs().max():
            raise RuntimeError(f"{name} disagrees with torchops by {error:.3g}; nothing was timed.")


def has_device(device: str) -> bool:
    return device == "cpu" or getattr(torch, device).is_available()


def _seconds(call: Call, count: int, device: str) -> float:
    """Wall time until the device is done, so a call costs its Python or its kernels, the longer."""
    synchronize = getattr(torch, device).synchronize
    synchronize()
    begin = time.perf_counter()
    for _ in range(count):
        call()
    synchronize()
    return (time.perf_counter() - begin) / count


def race(
    calls: dict[str, Call],
    rounds: int,
    device: str = "cpu",
    burst: float = 0.01,
    around: Callable[[str], AbstractContextManager[Any]] = nullcontext,
) -> dict[str, dict[str, float]]:
    """The median and quartiles, in ms, of interleaved bursts of about ``burst`` seconds each."""
    once: dict[str, float] = {}
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for name, call in [*calls.items()] * rounds:
        with around(name):
            if name not in once:
                once[name] = min(_seconds(call, 1, device) for _ in range(2))
            count = max(1, round(burst / once[name]))
            # Untimed, so that nobody pays for the last contender's busy threads or freed memory.
            if once[name] < _SLOW_CALL:
                _seconds(call, max(count, _WARM_UP_CALLS), device)
            samples[name].append(_seconds(call, count, device) * 1e3)
    quartiles = {
        name: statistics.quantiles(each, method="inclusive") for name, each in samples.items()
    }
    return {
        name: {key: float(f"{value:.4g}") for key, value in zip(("q1", "ms", "q3"), q, strict=True)}
        for name, q in quartiles.items()
    }


def host_and_device(call: Call, device: str, count: int = 4) -> dict[str, Any]:
    """The milliseconds that a call takes to queue, and that the device takes to run it.

    On CUDA the calls queue up behind a pause, so neither side waits for the other. ``apart`` is
    false where that did not work: the call synchronises, or filled the queue, or this is no GPU.
    """
    module = getattr(torch, device)
    pause = 4 * count * _seconds(call, 1, device) + 1e-3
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
    """The most that PyTorch has allocated at once during a call, beyond its inputs."""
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


def describe(device: str) -> dict[str, Any]:
    """The hardware and software of this run."""
    name = platform.processor()
    if device == "cuda":
        name = torch.cuda.get_device_name()
    elif Path("/proc/cpuinfo").exists():
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        name = next((line.split(": ")[1] for line in lines if line.startswith("model name")), name)
    wanted = (
        "torch",
        "numpy",
        "jax",
        "tensorflow",
        "tensorflow_cpu",
        "torch_scatter",
        "torch-geometric",
        "trl",
    )
    versions = {d.name: d.version for d in metadata.distributions() if d.name in wanted}
    return {
        "device": name,
        "threads": torch.get_num_threads(),
        "versions": {"python": platform.python_version(), **dict(sorted(versions.items()))},
    }


def save(path: Path, device: str, rows: list[dict[str, Any]]) -> None:
    """Write JSON with one row a line, which keeps the file small and its diffs readable."""
    lines = ",\n".join(json.dumps(row) for row in rows)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f'{{"machine": {json.dumps(describe(device))},\n"rows": [\n{lines}\n]}}\n')
