"""Which inputs each pool takes. Each rule returns the dtypes of its result and of its sums."""

import torch
from torch import Tensor

from torchops._core import arguments, dtypes, runtime
from torchops._groups.plan import Dtypes


def _checked(op: str, input: Tensor) -> torch.dtype:
    if type(input) is Tensor or not isinstance(input, Tensor) or input.layout != torch.jagged:
        arguments.check_dense(op, "input", input)
    else:
        arguments.check_dtype(op, "input", input)
    return input.dtype


def or_float32(input: Tensor, wanted: torch.dtype | None) -> torch.dtype | None:
    """``wanted``, or by default float32 for half precision."""
    half = wanted is None and isinstance(input, Tensor) and input.dtype in dtypes.HALVES
    return torch.float32 if half else wanted


def under_autocast(input: Tensor, wanted: torch.dtype | None) -> torch.dtype | None:
    """``or_float32`` under autocast, for ops whose PyTorch counterparts it runs in float32."""
    widened = or_float32(input, wanted)
    return widened if widened is not wanted and runtime.is_autocasting(input) else wanted


def of_pick(op: str, input: Tensor) -> Dtypes:
    dtype = _checked(op, input)
    return Dtypes(dtype, dtypes.accumulator(dtype))


def of_sum(op: str, input: Tensor, wanted: torch.dtype | None, fractional: bool) -> Dtypes:
    dtype = _checked(op, input)
    if wanted is None and dtype in dtypes.ARITHMETIC:
        return Dtypes(dtype, dtypes.accumulator(dtype))
    if wanted is torch.float32 and dtype in dtypes.HALVES:
        return Dtypes(wanted, wanted)
    arguments.check_summable(op, dtype)
    if wanted is None:
        if fractional:
            raise TypeError(
                f"{op}: input is {dtype}, which cannot hold a fraction. Convert it with .float(), "
                "or pass dtype=torch.float32."
            )
        return Dtypes(torch.int64, torch.int64)
    fractional = fractional or dtypes.is_fractional(dtype)
    allowed = dtypes.ARITHMETIC if fractional else dtypes.ARITHMETIC | dtypes.INTEGERS
    if (
        not isinstance(wanted, torch.dtype)
        or wanted not in allowed
        or dtype.is_complex > wanted.is_complex
    ):
        kind = "complex" if dtype.is_complex else "floating" if fractional else "numeric"
        raise TypeError(
            f"{op}: dtype is {wanted!r:.60}, but for {dtype} it must be a {kind} torch.dtype."
        )
    if not dtypes.is_fractional(wanted):
        return Dtypes(wanted, torch.int64)
    # Float32 does not hold every integer of 32 bits.
    exact = dtype in dtypes.INTEGERS and dtype.itemsize > 2 and not input.is_mps
    acc_dtype = torch.promote_types(torch.float64 if exact else torch.float32, dtypes.real(wanted))
    if dtypes.is_fractional(dtype):
        acc_dtype = torch.promote_types(acc_dtype, dtype)
    return Dtypes(wanted, acc_dtype)


def of_variance(op: str, input: Tensor, wanted: torch.dtype | None) -> Dtypes:
    """A variance is real, whatever its input."""
    if wanted is None or not _checked(op, input).is_complex:
        result, acc_dtype = of_sum(op, input, wanted, fractional=True)
        return Dtypes(dtypes.real(result) if wanted is None else result, dtypes.real(acc_dtype))
    return of_sum(op, input.real, wanted, fractional=True)


def of_scores(op: str, input: Tensor, wanted: torch.dtype | None, name: str = "input") -> Dtypes:
    dtype = _checked(op, input)
    if dtype.is_complex or dtype not in dtypes.ARITHMETIC:
        raise TypeError(
            f"{op}: {name} must be floating, with 16 bits or more, but is {dtype}. "
            "Convert it with .float()."
        )
    result, acc_dtype = of_sum(op, input, wanted, fractional=True)
    if result.is_complex:
        raise TypeError(f"{op}: dtype is {result}, but must be floating.")
    return Dtypes(result, acc_dtype)
