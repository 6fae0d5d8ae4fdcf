"""A job, and the different ways to do it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

Function = Callable[..., Tensor]


@dataclass
class Problem:
    """Every function takes ``(*data, *positions)``. Only ``data`` is differentiated."""

    data: list[Tensor]
    positions: list[Any]
    ours: Function
    idioms: dict[str, Function]  # the first is the usual one
    rivals: dict[str, Function] = field(default_factory=dict)
    candidates: dict[str, Function] = field(default_factory=dict)  # raced on accelerators
    foreign: tuple[str, Any] | None = None  # the job and its option, for JAX and TensorFlow
    loops: bool = False  # whether the usual idiom is a Python loop, too long to compile
    in_place: bool = False
    ties: bool = False  # whether others share a gradient among equal maxima


def values(shape: tuple[int, ...], like: Tensor) -> Tensor:
    return torch.randn(shape, device=like.device).to(like.dtype)


def lengths(rows: int, size: int) -> Tensor:
    """Drawn evenly from ``size / 8`` to ``size``."""
    return torch.randint(max(size // 8, 1), size + 1, (rows,))
