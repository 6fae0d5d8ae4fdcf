"""What is timed: the inputs, our call, and the idioms that give the same answer."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import torchops


@dataclass
class Problem:
    """Every function takes ``(*data, *positions)``. Only ``data`` is differentiated."""

    data: list[Tensor]
    positions: list[Tensor]
    ours: Callable[..., Tensor]
    idioms: dict[str, Callable[..., Tensor]]  # the first is the one that is compiled
    kept: int  # how many elements any implementation has to read
    rivals: dict[str, Callable[..., Any]] = field(default_factory=dict)
    foreign: tuple[str, Any] | None = None  # the job and its option, for JAX and TensorFlow
    in_place: bool = False


def values(shape: tuple[int, ...], like: Tensor) -> Tensor:
    return torch.randn(shape, device=like.device).to(like.dtype)


def lengths(rows: int, size: int) -> Tensor:
    """Drawn evenly from ``size / 8`` to ``size``."""
    return torch.randint(max(size // 8, 1), size + 1, (rows,))


def pooling(kind: str, x: Tensor, mask: Tensor, dims: tuple[int, ...]) -> Problem:
    """``mask`` has the batch dim and the pooled dims."""
    shape = [size if d == 0 or d in dims else 1 for d, size in enumerate(x.shape)]
    pool = getattr(torchops, f"global_{kind}_pool")

    def multiply(x: Tensor, mask: Tensor) -> Tensor:
        m = mask.view(shape)
        return (x * m).sum(dims) / m.sum(dims)

    def where(x: Tensor, mask: Tensor) -> Tensor:
        m = mask.view(shape)
        return torch.where(m, x, 0).sum(dims) / m.sum(dims)

    def filled(x: Tensor, mask: Tensor) -> Tensor:
        return x.masked_fill(~mask.view(shape), -torch.inf)

    idioms: dict[str, Callable[..., Tensor]] = {"multiply": multiply, "where": where}
    if kind == "max":
        idioms = {
            "masked_fill, amax": lambda x, m: filled(x, m).amax(dims),
            "masked_fill, max": lambda x, m: (
                filled(x, m).flatten(dims[0], dims[-1]).max(dims[0])[0]
            ),
        }
    masked = torch.masked.mean if kind == "avg" else torch.masked.amax
    return Problem(
        [x],
        [mask],
        lambda x, m: pool(x, m, dim=dims),
        idioms,
        int(mask.sum()) * (x.numel() // mask.numel()),
        {"torch.masked": lambda x, m: masked(x, dims, mask=m.view(shape).expand_as(x))},
        (kind, (shape, dims)),
    )


def padded(kind: str, channels_first: bool = False) -> Callable[..., Problem]:
    def build(shape: tuple[int, ...], like: Tensor) -> Problem:
        dims = tuple(range(2, len(shape))) if channels_first else (1,)
        mask = torch.ones(shape[0], dtype=torch.bool)
        for dim in dims:
            kept = torch.arange(shape[dim]) < lengths(shape[0], shape[dim])[:, None]
            mask = mask[..., None] & kept.view(shape[0], *[1] * (mask.ndim - 1), -1)
        return pooling(kind, values(shape, like), mask.to(like.device), dims)

    return build


def _brackets(x: Tensor, index: Tensor) -> Tensor:
    return x[torch.arange(x.shape[0], device=x.device).view(-1, *[1] * (index.ndim - 1)), index]


def _gather(x: Tensor, index: Tensor) -> Tensor:
    flat = index.view(x.shape[0], -1, 1).expand(-1, -1, x.shape[2])
    return x.gather(1, flat).view(*index.shape, x.shape[2])


def gathering(x: Tensor, index: Tensor) -> Problem:
    idioms = {"brackets": _brackets, "gather": _gather}
    kept = min(index.numel() * x.shape[2], x.numel())
    return Problem(
        [x], [index.to(x.device)], torchops.batch_gathering, idioms, kept, foreign=("gather", None)
    )


def tokens(shape: tuple[int, ...], like: Tensor) -> Problem:
    quarter = torch.rand(shape[:2]).argsort(1)[:, : shape[1] // 4].contiguous()
    return gathering(values(shape, like), quarter)


def neighbours(shape: tuple[int, ...], like: Tensor) -> Problem:
    return gathering(values(shape, like), torch.randint(shape[1], (*shape[:2], 16)))


def interactions(shape: tuple[int, ...], like: Tensor) -> Problem:
    side = round(shape[1] ** 0.5)
    rows, columns = torch.triu_indices(side, side, 1, device=like.device)
    index = (rows * side + columns).clamp_max(shape[1] - 1)[None]
    idioms = {
        "brackets": lambda x, i: x[:, i[0]],
        "gather": lambda x, i: x.gather(1, i.expand(x.shape[0], -1)),
    }
    kept = shape[0] * index.numel()
    return Problem(
        [values(shape, like)],
        [index],
        torchops.batch_gathering,
        idioms,
        kept,
        foreign=("shared", None),
    )


def windows_of(x: Tensor, size: int) -> Problem:
    def index(starts: Tensor) -> Tensor:
        return starts[:, None] + torch.arange(size, device=starts.device)

    return Problem(
        [x],
        [torch.randint(x.shape[1] - size + 1, x.shape[:1], device=x.device)],
        lambda x, starts: torchops.batch_slice(x, starts, size),
        {
            "brackets": lambda x, s: _brackets(x, index(s)),
            "gather": lambda x, s: _gather(x, index(s)),
        },
        x.shape[0] * size * x.shape[2],
        foreign=("windows", size),
    )


def windows(shape: tuple[int, ...], like: Tensor) -> Problem:
    return windows_of(values(shape, like), shape[1] // 4)


def cache_write(shape: tuple[int, ...], like: Tensor) -> Problem:
    def brackets(cache: Tensor, step: Tensor, starts: Tensor) -> Tensor:
        cache[torch.arange(cache.shape[0], device=cache.device), :, starts] = step[:, :, 0]
        return cache

    def scatter(cache: Tensor, step: Tensor, starts: Tensor) -> Tensor:
        return cache.scatter_(2, starts.view(-1, 1, 1, 1).expand_as(step), step)

    step = values((*shape[:2], 1, shape[3]), like)
    return Problem(
        [values(shape, like), step],
        [torch.randint(shape[2], shape[:1], device=like.device)],
        lambda cache, step, starts: torchops.batch_slice_update_(cache, starts, step, dim=2),
        {"brackets": brackets, "scatter": scatter},
        step.numel(),
        in_place=True,
    )


def stacking(shape: tuple[int, ...], like: Tensor) -> Problem:
    def padded_with_mask(*elements: Tensor) -> Tensor:
        batch = pad_sequence(list(elements), batch_first=True)
        ends = torch.tensor([element.shape[0] for element in elements], device=batch.device)
        return (batch, torch.arange(batch.shape[1], device=batch.device) < ends[:, None])[0]

    elements = [values((int(n), *shape[2:]), like) for n in lengths(*shape[:2])]
    kept = sum(element.numel() for element in elements)
    return Problem(
        elements,
        [],
        lambda *e: torchops.stack_padded(e)[0],
        {"pad_sequence": padded_with_mask},
        kept,
    )


@dataclass
class Workload:
    name: str
    build: Callable[[tuple[int, ...], Tensor], Problem]
    shape: tuple[int, ...]
    # The fastest idiom's time over ours that we aim for, in float32 on the CPU.
    forward_target: float | None = None
    backward_target: float | None = None
    length_dim: int = 1
    scales: bool = False  # whether it is also run at ten times the batch and the length


LARGE, MEDIUM, TINY = (64, 512, 768), (32, 128, 384), (8, 32, 64)
IMAGES, AUDIO = (32, 256, 56, 56), (16, 512, 3000)

WORKLOADS = [
    Workload("average, large", padded("avg"), LARGE, 10, 1.4, scales=True),
    Workload("max, large", padded("max"), LARGE, 15, 2.5, scales=True),
    Workload("average, medium", padded("avg"), MEDIUM, 1.2),
    Workload("max, medium", padded("max"), MEDIUM, 5),
    Workload("average, images", padded("avg", True), IMAGES, 5, length_dim=2),
    Workload("max, images", padded("max", True), IMAGES, 5, length_dim=2),
    Workload("average, audio", padded("avg", True), AUDIO, 5, length_dim=2),
    Workload("max, audio", padded("max", True), AUDIO, 5, length_dim=2),
    Workload("token gather", tokens, (64, 196, 768), 2.5, 1.1, scales=True),
    Workload("neighbour gather", neighbours, (16, 1024, 64), 1.2, 1.5),
    Workload("one index for all rows", interactions, (2048, 729), 0.9),
    Workload("windows", windows, (64, 512, 256), 1.5, scales=True),
    Workload("cache write", cache_write, (32, 8, 2048, 64), length_dim=2, scales=True),
    Workload("stack_padded", stacking, (256, 128, 128), None, 20, scales=True),
    Workload("average, tiny", padded("avg"), TINY, 0.4),
    Workload("max, tiny", padded("max"), TINY, 0.4),
    Workload("gather, tiny", tokens, TINY, 0.4),
    Workload("windows, tiny", windows, TINY, 0.4),
]
