"""Which dtypes an op over groups takes, which it returns, and in which it adds up.

Each rule takes the op's name, its input and the ``dtype`` argument, checks them, and returns
``Dtypes``.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from torchops._core import checks, dtypes, runtime


class Dtypes(NamedTuple):
    result: torch.dtype
    acc: torch.dtype  # Values are added up in this dtype.


DtypeRule: TypeAlias = Callable[[str, Tensor, torch.dtype | None], Dtypes]


def unchanged(op: str, input: Tensor, dtype: torch.dtype | None = None) -> Dtypes:
    """Take any dtype and return it, as ops that only move values do."""
    return Dtypes(_input_dtype(op, input), dtypes.accumulator(input.dtype))


def comparable(op: str, input: Tensor, dtype: torch.dtype | None = None) -> Dtypes:
    """Take any dtype that has an order, and return it."""
    checks.check_comparable(op, _input_dtype(op, input))
    return unchanged(op, input)


def for_sum(op: str, input: Tensor, dtype: torch.dtype | None) -> Dtypes:
    """Take any numbers. Integers and bools give int64 by default."""
    return _for_arithmetic(op, input, dtype, has_fractions=False)


def for_mean(op: str, input: Tensor, dtype: torch.dtype | None) -> Dtypes:
    """Take floating or complex numbers, or integers with a ``dtype`` that holds fractions."""
    return _for_arithmetic(op, input, dtype, has_fractions=True)


def for_variance(op: str, input: Tensor, dtype: torch.dtype | None) -> Dtypes:
    """Take what a mean takes. The result is real by default, even for a complex input."""
    if dtype is None or not _input_dtype(op, input).is_complex:
        result, acc_dtype = for_mean(op, input, dtype)
        return Dtypes(dtypes.real(result) if dtype is None else result, dtypes.real(acc_dtype))
    return for_mean(op, input.real, dtype)


def for_scores(op: str, input: Tensor, dtype: torch.dtype | None, name: str = "input") -> Dtypes:
    """Take real floating numbers, and return such numbers."""
    input_dtype = _input_dtype(op, input)
    if input_dtype.is_complex or input_dtype not in dtypes.ARITHMETIC:
        raise TypeError(
            f"{op}: {name} must be floating, with 16 bits or more, but is {input_dtype}. "
            "Convert it with .float()."
        )
    result, acc_dtype = for_mean(op, input, dtype)
    if result.is_complex:
        raise TypeError(f"{op}: dtype is {result}, but must be floating.")
    return Dtypes(result, acc_dtype)


def or_float32(input: Tensor, dtype: torch.dtype | None) -> torch.dtype | None:
    """Return ``dtype`` if it was given, and otherwise float32 for a half-precision input."""
    is_half = dtype is None and isinstance(input, Tensor) and input.dtype in dtypes.HALVES
    return torch.float32 if is_half else dtype


def under_autocast(input: Tensor, dtype: torch.dtype | None) -> torch.dtype | None:
    """Apply ``or_float32`` under autocast, for ops whose PyTorch counterparts it widens."""
    widened = or_float32(input, dtype)
    return widened if widened is not dtype and runtime.is_autocasting(input) else dtype


def _input_dtype(op: str, input: Tensor) -> torch.dtype:
    """Check that ``input`` is a dense or jagged tensor, and return its dtype."""
    if type(input) is Tensor or not isinstance(input, Tensor) or input.layout != torch.jagged:
        checks.check_dense(op, "input", input)
    else:
        checks.check_dtype(op, "input", input)
    return input.dtype


def _for_arithmetic(
    op: str, input: Tensor, dtype: torch.dtype | None, has_fractions: bool
) -> Dtypes:
    """Return the dtypes of the result and of the sums, given the user's ``dtype`` argument.

    With ``has_fractions``, the result need not be a whole number, as a mean need not.
    """
    input_dtype = _input_dtype(op, input)
    if dtype is None and input_dtype in dtypes.ARITHMETIC:
        return Dtypes(input_dtype, dtypes.accumulator(input_dtype))
    if dtype is torch.float32 and input_dtype in dtypes.HALVES:
        return Dtypes(dtype, dtype)
    checks.check_summable(op, input_dtype)
    if dtype is None:
        if has_fractions:
            raise TypeError(
                f"{op}: input is {input_dtype}, which cannot hold a fraction. Convert it with "
                ".float(), or pass dtype=torch.float32."
            )
        return Dtypes(torch.int64, torch.int64)

    has_fractions = has_fractions or dtypes.is_fractional(input_dtype)
    allowed = dtypes.ARITHMETIC if has_fractions else dtypes.ARITHMETIC | dtypes.INTEGERS
    if (
        not isinstance(dtype, torch.dtype)
        or dtype not in allowed
        or input_dtype.is_complex > dtype.is_complex
    ):
        kind = "complex" if input_dtype.is_complex else "floating" if has_fractions else "numeric"
        raise TypeError(
            f"{op}: dtype is {dtype!r:.60}, but for {input_dtype} it must be a {kind} torch.dtype."
        )
    if not dtypes.is_fractional(dtype):
        return Dtypes(dtype, torch.int64)
    # Float32 does not hold every integer of 32 bits.
    is_wide_integer = input_dtype in dtypes.INTEGERS and input_dtype.itemsize > 2
    narrowest = torch.float64 if is_wide_integer and not input.is_mps else torch.float32
    acc_dtype = torch.promote_types(narrowest, dtypes.real(dtype))
    if dtypes.is_fractional(input_dtype):
        acc_dtype = torch.promote_types(acc_dtype, input_dtype)
    return Dtypes(dtype, acc_dtype)
