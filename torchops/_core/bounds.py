"""Checks of values, and what ``out_of_range`` does to a position.

Check a tensor where the caller left it, and move it afterwards: on the host a check is free.

Where values cannot be read, a check is an assertion. ONNX, ``torch.jit.trace`` and some builds of
Inductor drop assertions, since no result depends on them. So a check of positions returns those
positions, which then depend on an operator that does fail. Always go on with what it returns.
"""

from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
from torch import Tensor

from torchops._core import custom_ops, runtime

ReadPolicy: TypeAlias = Literal["raise", "fill", "wrap", "clamp", "reflect", "symmetric"]
WritePolicy: TypeAlias = Literal["raise", "drop", "wrap"]
READ_POLICIES = ("raise", "fill", "wrap", "clamp", "reflect", "symmetric")
WRITE_POLICIES = ("raise", "drop", "wrap")
PERIODIC = ("wrap", "reflect", "symmetric")
# A negative position may mark padding or count from the end, so its error names both fixes.
COUNT_FROM_END = 'To count a negative position from the end, pass out_of_range="wrap".'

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
    """Whether ``condition``, a tensor of our own, can be read for free and is all true."""
    return (
        runtime.is_readable(condition) and np.count_nonzero(condition.numpy()) == condition.numel()
    )


def is_known_ordinary(values: Tensor) -> bool:
    """Whether ``values`` can be read for free, and none is 0, infinite or NaN."""
    return runtime.is_readable(values) and is_known_true(values / values == 1)


def or_one(divisors: Tensor, valid: Tensor) -> Tensor:
    """Return ``divisors`` with 1 wherever they are not ``valid``, which is safe to divide by."""
    return divisors if is_known_true(valid) else divisors.masked_fill(~valid, 1)


def is_checked_in_python(values: Tensor) -> bool:
    """MPS lacks assertions, or reports them only after later writes, so there we wait."""
    return (values.is_cpu or values.is_mps) and runtime.is_eager(values)


def gather_checks(device: torch.device) -> bool:
    """Whether an eager ``gather`` on ``device`` refuses every bad index, negative ones too."""
    return device.type in ("cpu", "cuda", "meta")


def require(condition: Tensor, summary: str, complaint: Complaint) -> None:
    """Fail unless ``condition`` is all true: with details if they are free, else ``summary``."""
    if not is_checked_in_python(condition):
        runtime.assert_all(condition, summary)
    elif not condition.all():
        raise complaint((~condition).nonzero()[0].tolist()) from None


def require_for(positions: Tensor, condition: Tensor, summary: str, complaint: Complaint) -> Tensor:
    """``require`` the ``condition``, and return ``positions`` as ``after_check`` does."""
    require(condition, summary, complaint)
    return after_check(positions, condition, summary)


def after_check(positions: Tensor, condition: Tensor, summary: str) -> Tensor:
    """Return ``positions``, which a graph can only compute if ``condition`` is all true."""
    if runtime.is_exporting() or runtime.is_jit_tracing():
        # A single zero is read at the number of failures, which every runtime's gather checks.
        failures = (~condition).long().sum().view(1)
        zero = torch.zeros_like(failures).gather(0, failures).view(())
    elif runtime.inductor_drops_assertions():
        zero = _zero_if_all_true(condition, summary)
    else:
        return positions
    return positions + zero.to(positions.device)


def _eager_assertion(condition: Tensor, message: str) -> Tensor:
    runtime.assert_all(condition, message)
    return condition.new_zeros((), dtype=torch.int64)


# Inductor calls a custom operator as it is, so the assertion runs in PyTorch's own kernel.
_zero_if_all_true = custom_ops.define(
    _eager_assertion, fake=lambda condition, message: condition.new_empty((), dtype=torch.int64)
)


def require_range(values: Tensor, highest: int, summary: str, complaint: Complaint) -> Tensor:
    """Fail unless ``0 <= values <= highest``. Index with the result, not with ``values``."""
    if not is_checked_in_python(values):
        return assert_range(values, highest, summary)
    if not are_within(values, highest):
        require((values >= 0) & (values <= highest), summary, complaint)
    return values


def assert_range(values: Tensor, highest: int | Tensor, summary: str) -> Tensor:
    """``require_range`` for values that cannot be read."""
    if runtime.is_eager(values) and gather_checks(values.device) and type(highest) is int:
        if values.numel():  # a read of one value, repeated, is the check in a single launch
            values.as_strided((highest + 1,), (0,)).gather(0, values.reshape(-1))
        return values
    inside = (values >= 0) & (values <= highest)
    runtime.assert_all(inside, summary)
    # Inductor may run a read ahead of the assertion, and aborts the process on a bad one, so it
    # gets a harmless position. ONNX Runtime's gather on CUDA skips a bad index and does not fail,
    # so an exported graph gets a position that no write can land on.
    harmless = _FAR_OUTSIDE if runtime.is_exporting() else 0
    return after_check(torch.where(inside, values, harmless), inside, summary)


def are_within(values: Tensor, highest: int) -> bool:
    """Whether ``0 <= values <= highest``, for a readable tensor."""
    count = values.numel()
    if count == 0:
        return True
    if count <= _SHORT_LIST and values.ndim == 1:
        listed = values.tolist()
        return min(listed) >= 0 and max(listed) <= highest
    least, most = torch.aminmax(values)
    return least.item() >= 0 and most.item() <= highest


def _at_least(size: Any, least: int) -> Any:
    per_row = isinstance(size, Tensor)
    return size.clamp_min(least) if per_row else runtime.longest([size, least])


def within_period(positions: Tensor, size: int | Tensor, policy: str) -> Tensor:
    """``positions`` modulo the period of a policy in ``PERIODIC``."""
    period = _at_least(size if policy == "wrap" else 2 * size - 2 * (policy == "reflect"), 1)
    # ONNX's remainder takes no symbolic scalar.
    return positions % (period if isinstance(period, Tensor) else positions.new_full((), period))


def resolve(positions: Tensor, size: int | Tensor, policy: str) -> tuple[Tensor, Tensor | None]:
    """Apply any policy but "raise": usable positions and, where some are to be ignored, a mask.

    ``size`` may be a tensor that gives each row its own.
    """
    if policy in PERIODIC:
        near = within_period(positions, size, policy)
        if policy == "wrap":
            return near, None
        return torch.minimum(near, 2 * size - (2 if policy == "reflect" else 1) - near), None
    last = _at_least(size - 1, 0)
    usable = (
        positions.clamp_min(0).minimum(last)
        if isinstance(last, Tensor)
        else positions.clamp(0, last)
    )
    return usable, None if policy == "clamp" else (positions >= 0) & (positions < size)


def both(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    """The intersection of two masks, where None keeps everything."""
    if first is None or second is None:
        return second if first is None else first
    return first & second
