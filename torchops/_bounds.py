"""Checks of values, and what ``out_of_range`` does to a position."""

from collections.abc import Callable
from typing import Literal, TypeAlias

import numpy as np
import torch
from torch import Tensor

from torchops import _runtime

ReadPolicy: TypeAlias = Literal["raise", "fill", "wrap", "clamp"]
WritePolicy: TypeAlias = Literal["raise", "drop", "wrap"]
READ_POLICIES = ("raise", "fill", "wrap", "clamp")
WRITE_POLICIES = ("raise", "drop", "wrap")

# Makes the exception for the offender at a position. It is called only where values are readable.
Complaint: TypeAlias = Callable[[list[int]], Exception]

# Outside every tensor, and small enough to survive a multiplication by a stride.
_FAR_OUTSIDE = 2**40
# Python compares this many values sooner than an operator starts.
_SHORT_LIST = 64


def subscript(name: str, at: list[int]) -> str:
    """``name[0, 2]``, or the bare name for a scalar."""
    return f"{name}{at}" if at else name


def is_known_true(condition: Tensor) -> bool:
    """Whether ``condition`` can be read for free, and is all true."""
    return (
        _runtime.is_readable(condition) and np.count_nonzero(condition.numpy()) == condition.numel()
    )


def require(condition: Tensor, summary: str, complaint: Complaint) -> None:
    """Fail unless ``condition`` is all true: with details if they are free, else ``summary``."""
    if not _runtime.is_readable(condition):
        _runtime.assert_all(condition, summary)
    elif not condition.all():
        raise complaint((~condition).nonzero()[0].tolist()) from None


def require_range(values: Tensor, highest: int, summary: str, complaint: Complaint) -> Tensor:
    """Fail unless ``0 <= values <= highest``. Index with the result, not with ``values``."""
    if not _runtime.is_readable(values):
        return assert_range(values, highest, summary)
    if not _are_within(values, highest):
        require((values >= 0) & (values <= highest), summary, complaint)
    return values


def assert_range(values: Tensor, highest: int | Tensor, summary: str) -> Tensor:
    """``require_range`` for values that cannot be read."""
    inside = (values >= 0) & (values <= highest)
    _runtime.assert_all(inside, summary)
    # Inductor may run a read ahead of the assertion, and aborts the process on a bad one, so it
    # gets a harmless position. ONNX drops the assertion, so it gets one that its runtime refuses.
    return torch.where(inside, values, _FAR_OUTSIDE if _runtime.is_exporting() else 0)


def _are_within(values: Tensor, highest: int) -> bool:
    """Whether ``0 <= values <= highest``, for a readable tensor."""
    count = values.numel()
    if count == 0:
        return True
    if count <= _SHORT_LIST and values.ndim == 1:
        listed = values.tolist()
        return min(listed) >= 0 and max(listed) <= highest
    least, most = torch.aminmax(values)
    return least.item() >= 0 and most.item() <= highest


def resolve(positions: Tensor, size: int, policy: str) -> tuple[Tensor, Tensor | None]:
    """Apply any policy but "raise": usable positions and, where some are to be ignored, a mask."""
    if policy == "wrap":
        # ONNX's remainder takes no symbolic scalar.
        return positions % positions.new_full((), size), None
    usable = positions.clamp(0, _runtime.longest([size - 1, 0]))
    return usable, None if policy == "clamp" else (positions >= 0) & (positions < size)


def both(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    """The intersection of two masks, where None keeps everything."""
    if first is None or second is None:
        return second if first is None else first
    return first & second
