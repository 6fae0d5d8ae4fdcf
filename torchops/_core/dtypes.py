"""The families of dtypes that the ops tell apart, and the dtypes that are derived from one."""

import torch

HALVES = (torch.float16, torch.bfloat16)
SINGLES = (torch.float32, torch.complex64)
# These are the floating and complex dtypes that PyTorch can compute with.
ARITHMETIC = frozenset({*HALVES, torch.float32, torch.float64, torch.complex64, torch.complex128})
INTEGERS = frozenset(
    {torch.int8, torch.int16, torch.int32, torch.int64}
    | {torch.uint8, torch.uint16, torch.uint32, torch.uint64}
)
_REAL = {torch.complex64: torch.float32, torch.complex128: torch.float64}
# The exponential of this is 0 in every dtype. It is an int because Dynamo would make a global float
# an input of the graph.
EXP_UNDERFLOW = -10_000

# This maps an element's size in bytes to the integer dtype that can hold its bit pattern.
BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

# PyTorch stores these but cannot index or compare them, so we move their bit patterns.
STORAGE_ONLY = frozenset(
    {torch.uint16, torch.uint32, torch.uint64, torch.float8_e8m0fnu}
    | {torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz}
)
SUPPORTED = ARITHMETIC | INTEGERS | STORAGE_ONLY | {torch.bool}
COMPUTABLE = SUPPORTED - STORAGE_ONLY


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which values of ``dtype`` are added up."""
    if dtype in HALVES:
        return torch.float32
    return dtype if dtype.is_floating_point or dtype.is_complex else torch.int64


def identity(reduction: str, dtype: torch.dtype) -> float:
    """Return the value that never wins ``reduction``, which ends in "max" or in "min"."""
    largest = reduction.endswith("max")
    if dtype.is_floating_point:
        return -torch.inf if largest else torch.inf
    if dtype == torch.bool:
        return int(not largest)  # torch.jit.trace cannot fill a tensor with a Python bool.
    return torch.iinfo(dtype).min if largest else torch.iinfo(dtype).max


def is_fractional(dtype: torch.dtype) -> bool:
    """Return whether ``dtype`` is floating or complex."""
    return dtype.is_floating_point or dtype.is_complex


def real(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype of the real part. This is ``dtype.to_real``, which Dynamo cannot trace."""
    return _REAL.get(dtype, dtype)
