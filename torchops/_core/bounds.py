"""Checks of tensors' values, and what each ``out_of_range`` policy does to a position.

Check a tensor where the caller left it, and move it afterwards. On the host, a check waits for no
device, and can raise an error that names the bad element.

Where values cannot be read, a check is an assertion. ONNX, ``torch.jit.trace`` and some builds of
Inductor drop assertions, since no result depends on them. So a check of positions returns those
positions, which then depend on an operator that does fail. Always go on with what it returns.
"""

from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
from torch import Tensor

from torchops._core import custom_ops, private_ops, runtime, symbolic

ReadPolicy: TypeAlias = Literal["raise", "fill", "wrap", "clamp", "reflect", "symmetric"]
WritePolicy: TypeAlias = Literal["raise", "drop", "wrap"]
READ_POLICIES = ("raise", "fill", "wrap", "clamp", "reflect", "symmetric")
WRITE_POLICIES = ("raise", "drop", "wrap")
PERIODIC = ("wrap", "reflect", "symmetric")
# A negative position may mark padding or count from the end, so its error names both fixes.
COUNT_FROM_END = 'To count a negative position from the end, pass out_of_range="wrap".'

# A make_error takes the index of the first bad element, and returns the exception to raise. It is
# only called where values can be read.
ErrorFactory: TypeAlias = Callable[[list[int]], Exception]

# This position is outside every tensor, but does not overflow when it is multiplied by a stride.
_FAR_OUTSIDE = 2**40
# Python compares this many values in less time than an operator takes to start.
_MAX_PYTHON_COMPARED = 64


def subscript(name: str, at: list[int]) -> str:
    """Format an element for a message, as ``name[0, 2]``, or as the bare name for a scalar."""
    return f"{name}{at}" if at else name


def is_known_true(condition: Tensor) -> bool:
    """Return whether ``condition`` can be read without waiting, and is all true.

    Never pass a user's tensor, since a tensor that NumPy has seen can no longer be resized.
    """
    return (
        runtime.is_readable(condition) and np.count_nonzero(condition.numpy()) == condition.numel()
    )


def is_known_finite_nonzero(values: Tensor) -> bool:
    """Return whether ``values`` can be read without waiting, and none is 0, infinite or NaN."""
    return runtime.is_readable(values) and is_known_true(values / values == 1)


def safe_divisor(divisors: Tensor, valid: Tensor) -> Tensor:
    """Return ``divisors`` with 1 wherever they are not ``valid``, which is safe to divide by."""
    return divisors if is_known_true(valid) else divisors.masked_fill(~valid, 1)


def is_checked_in_python(values: Tensor) -> bool:
    """Return whether a check of ``values`` reads them and raises, and does not assert.

    MPS lacks assertions, or reports them only after later writes, so there a check waits for it.
    """
    return (values.is_cpu or values.is_mps) and runtime.is_eager(values)


def gather_checks(device: torch.device) -> bool:
    """Return whether an eager ``gather`` on ``device`` refuses bad indices, negative ones too."""
    return device.type in ("cpu", "cuda", "meta")


def require(condition: Tensor, summary: str, make_error: ErrorFactory) -> None:
    """Fail unless ``condition`` is all true.

    Where it can be read, this raises the exception that ``make_error`` makes for the first false
    element. Elsewhere it asserts, with the message ``summary``.
    """
    if not is_checked_in_python(condition):
        private_ops.assert_all(condition, summary)
    elif not condition.all():
        raise make_error((~condition).nonzero()[0].tolist()) from None


def require_for(
    positions: Tensor, condition: Tensor, summary: str, make_error: ErrorFactory
) -> Tensor:
    """Require ``condition``, and return ``positions``, which in a graph depend on that check."""
    require(condition, summary, make_error)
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
    """Assert that ``condition`` is all true, and return a zero for later steps to depend on."""
    private_ops.assert_all(condition, message)
    return condition.new_zeros((), dtype=torch.int64)


# Inductor calls a custom operator as it is, so the assertion runs in PyTorch's own kernel.
_zero_if_all_true = custom_ops.define(
    _eager_assertion, fake=lambda condition, message: condition.new_empty((), dtype=torch.int64)
)


def require_range(values: Tensor, highest: int, summary: str, make_error: ErrorFactory) -> Tensor:
    """Fail unless ``0 <= values <= highest``. Index with the result, not with ``values``."""
    if not is_checked_in_python(values):
        return assert_range(values, highest, summary)
    if not are_within(values, highest):
        require((values >= 0) & (values <= highest), summary, make_error)
    return values


def assert_range(values: Tensor, highest: int | Tensor, summary: str) -> Tensor:
    """Assert ``0 <= values <= highest`` without reading them. Index with the result."""
    if runtime.is_eager(values) and gather_checks(values.device) and type(highest) is int:
        # Gathering from one element, repeated highest + 1 times, checks them in a single launch.
        if values.numel():
            values.as_strided((highest + 1,), (0,)).gather(0, values.reshape(-1))
        return values
    inside = (values >= 0) & (values <= highest)
    private_ops.assert_all(inside, summary)
    # Inductor may run a read ahead of the assertion, and aborts the process on a bad one, so it
    # gets a harmless position. ONNX Runtime's gather on CUDA skips a bad index and does not fail,
    # so an exported graph gets a position that no write can land on.
    harmless = _FAR_OUTSIDE if runtime.is_exporting() else 0
    return after_check(torch.where(inside, values, harmless), inside, summary)


def are_within(values: Tensor, highest: int) -> bool:
    """Return whether ``0 <= values <= highest``. The tensor must be readable in Python."""
    count = values.numel()
    if count == 0:
        return True
    if count <= _MAX_PYTHON_COMPARED and values.ndim == 1:
        listed = values.tolist()
        return min(listed) >= 0 and max(listed) <= highest
    smallest, largest = torch.aminmax(values)
    return smallest.item() >= 0 and largest.item() <= highest


def _at_least(size: Any, least: int) -> Any:
    """Return ``max(size, least)`` for a size that may be symbolic, or a tensor of sizes."""
    per_row = isinstance(size, Tensor)
    return size.clamp_min(least) if per_row else symbolic.sym_max([size, least])


def within_period(positions: Tensor, size: int | Tensor, policy: str) -> Tensor:
    """Return ``positions`` modulo the period of ``policy``, which is one of ``PERIODIC``."""
    # A mirrored period runs there and back. "reflect" does not repeat the two edges.
    period = size if policy == "wrap" else 2 * size - (2 if policy == "reflect" else 0)
    period = _at_least(period, 1)
    # ONNX's remainder takes no symbolic scalar.
    return positions % (period if isinstance(period, Tensor) else positions.new_full((), period))


def apply_policy(
    positions: Tensor, size: int | Tensor, policy: str
) -> tuple[Tensor, Tensor | None]:
    """Map ``positions`` into ``0..size - 1`` by any ``out_of_range`` policy but ``"raise"``.

    ``size`` may be a tensor that gives each row a size of its own.

    Returns:
        The mapped positions, and for ``"fill"`` and ``"drop"`` a mask of those that were in range.
        For the other policies the mask is None.
    """
    if policy in PERIODIC:
        wrapped = within_period(positions, size, policy)
        if policy == "wrap":
            return wrapped, None
        mirrored = 2 * size - (2 if policy == "reflect" else 1) - wrapped
        return torch.minimum(wrapped, mirrored), None
    last = _at_least(size - 1, 0)
    if isinstance(last, Tensor):
        clamped = positions.clamp_min(0).minimum(last)
    else:
        clamped = positions.clamp(0, last)
    if policy == "clamp":
        return clamped, None
    return clamped, (positions >= 0) & (positions < size)


def intersect_masks(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    """Return the intersection of two masks, where None stands for a mask that keeps everything."""
    if first is None or second is None:
        return second if first is None else first
    return first & second
