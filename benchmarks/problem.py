"""A job with its inputs and the different ways to do it, and helpers that make random inputs."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

Function = Callable[..., Tensor]
Shape = tuple[int, ...]


@dataclass
class Problem:
    """The inputs of a job, and the functions that compete on it.

    Every function is called with ``(*data, *positions)``.

    Attributes:
        data: The floating inputs, whose gradients a backward pass computes.
        positions: The masks, indices and lengths.
        ours: The call of torchops.
        idioms: Plain PyTorch code for the same job, by name. The first is what most people write.
        rivals: Other libraries' functions, and calls that need their input prepared beforehand.
        candidates: Further contenders, which are only timed on accelerators.
        onnx_idioms: The idioms that are raced in ONNX Runtime.
        parameters: A layer's parameters, whose gradients a backward pass computes too.
        foreign: The job's name and its option in ``foreign.py``, if JAX and TensorFlow have it.
        loops: Whether the first idiom is a Python loop, which takes too long to compile.
        in_place: Whether the functions write into the first tensor of ``data``.
        ties: Whether the functions may share a gradient differently among equal values.
        repeatable: Whether each call gives the same result, so that results can be compared.
    """

    data: list[Tensor]
    positions: list[Any]
    ours: Function
    idioms: dict[str, Function] = field(default_factory=dict)
    rivals: dict[str, Function] = field(default_factory=dict)
    candidates: dict[str, Function] = field(default_factory=dict)
    onnx_idioms: dict[str, Function] = field(default_factory=dict)
    parameters: list[Tensor] = field(default_factory=list)
    foreign: tuple[str, Any] | None = None
    loops: bool = False
    in_place: bool = False
    ties: bool = False
    repeatable: bool = True

    def require_gradients(self, required: bool) -> None:
        for tensor in (*self.data, *self.parameters):
            tensor.requires_grad_(required)


# A builder takes a shape, and an empty tensor that has the dtype and the device of the data.
Builder = Callable[[Shape, Tensor], Problem]


def values(shape: Shape, like: Tensor) -> Tensor:
    """Return normally distributed values with the dtype and the device of ``like``."""
    return torch.randn(shape, device=like.device).to(like.dtype)


def lengths(rows: int, size: int) -> Tensor:
    """Return a length for each row, drawn evenly from ``size / 8`` to ``size``."""
    return torch.randint(max(size // 8, 1), size + 1, (rows,))
