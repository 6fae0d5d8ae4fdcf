"""Turning arguments, as users give them, into checked tensors and numbers.

Most functions here start with ``op`` and ``name``, the names of the public function and of its
argument, which open each error message. A ``check_*`` function only raises. A function that is
named after a kind of argument, such as ``tensor`` or ``dim``, returns the converted value.
"""

import operator
from collections.abc import Sequence
from typing import Any, SupportsIndex, TypeAlias

import numpy as np
import torch
from torch import Tensor

from torchops._core import (
    aliasing,
    bounds,
    checks,
    dtensors,
    dtypes,
    public,
    runtime,
    shapes,
)
from torchops._core.shapes import Dims, Shape

Scalar: TypeAlias = bool | int | float | complex
Number: TypeAlias = Scalar | np.number | np.bool_
Integer: TypeAlias = SupportsIndex
Integers: TypeAlias = Integer | Sequence[Integer]
TensorLike: TypeAlias = Tensor | np.ndarray | Sequence[Any] | Number

_INT64_MAX = 2**63 - 1
# This is NumPy's limit. Without one, measuring a list that contains itself would never end.
_MAX_DIMS = 64


def tensor(op: str, name: str, value: TensorLike, empty: torch.dtype = torch.int64) -> Tensor:
    """Return ``value`` as a dense tensor. A list with no numbers takes the dtype ``empty``."""
    if isinstance(value, Tensor):
        checks.check_dense(op, name, value)
        return aliasing.savable(value)
    is_array = isinstance(value, np.ndarray)
    if isinstance(value, (list, tuple)) and runtime.is_jit_tracing() and _contains(value, Tensor):
        public.refuse_jit_trace(op, f"the tensors or sizes in the list {name}")
    if not runtime.in_compile_or_export():
        _check_affordable(op, name, value)
    if torch.compiler.is_dynamo_compiling():
        result = torch.as_tensor(value) if is_array else torch.tensor(value)
    elif runtime.in_compile_or_export() and not is_array:
        result = torch.tensor(value)  # The list may hold symbolic sizes, which NumPy would refuse.
    else:
        result = _tensor_through_numpy(op, name, value)
    return result if is_array or result.numel() else result.to(empty)


def _tensor_through_numpy(op: str, name: str, value: Any) -> Tensor:
    """Copy a list, a number or an array into a new CPU tensor, and explain any failure."""
    try:
        array = np.asarray(value)
        # The copy also mends negative strides, read-only memory and foreign byte order.
        return torch.from_numpy(array.astype(array.dtype.newbyteorder("=").str, order="C"))
    except ValueError:
        raise ValueError(f"{op}: {name} is ragged. Pad its rows to one length.") from None
    except (MemoryError, OverflowError):
        raise ValueError(f"{op}: {name} does not fit in memory. Check its size.") from None
    except (TypeError, RuntimeError):
        raise TypeError(
            f"{op}: {name} must be a tensor, an array, a number or nested lists of numbers "
            f"of at most 64 bits, but is {value!r:.60}. {_conversion_advice(value)}"
        ) from None


def _check_affordable(op: str, name: str, value: Any) -> None:
    """Refuse a range or a broadcast array that is small itself, but absurdly large as a tensor."""
    shape: list[int] = []
    while isinstance(value, (list, tuple)) and value and len(shape) < _MAX_DIMS:
        shape.append(len(value))
        value = value[0]
    if isinstance(value, range):  # The len() of a huge range overflows.
        shapes.check_affordable(op, [*shape, (value.stop - value.start) // value.step], 8, name)
    elif isinstance(value, np.ndarray) and 0 in value.strides and value.size:
        shapes.check_affordable(op, [*shape, *value.shape], value.itemsize, name)


def _contains(value: Any, kind: type) -> bool:
    """Return whether ``value``, or an item of its nested lists and tuples, is a ``kind``."""
    nested = isinstance(value, (list, tuple))
    return any([_contains(item, kind) for item in value]) if nested else isinstance(value, kind)


def _conversion_advice(value: Any) -> str:
    """Suggest what to do with a ``value`` that NumPy could not make into numbers."""
    if type(value).__name__ == "Segments":
        return "Pass it as segments=."
    if _contains(value.tolist() if isinstance(value, np.ndarray) else value, str):
        return "Number the strings first, as numpy.unique(..., return_inverse=True) does."
    return "Join tensors with torch.stack."


def to_device(
    op: str, name: str, value: Tensor, device: torch.device, immutable: bool = False
) -> Tensor:
    """Copy ``value`` from the host to ``device``. A tensor on any other device is refused.

    Pass ``immutable=True`` if nobody will write to ``value``, which saves a copy on the host.
    """
    if value.device == device:
        return value
    if not value.is_cpu:
        checks.check_same_device(op, name, value, "input", device)
    if not runtime.is_readable(value):
        return value.to(device)
    # A CUDA graph can capture a fill, unlike a copy from the host. But a fill has no derivative.
    if value.numel() == 1 and not runtime.may_need_grad(value):
        return torch.full(value.shape, value.item(), dtype=value.dtype, device=device)
    if device.type != "cuda":  # MPS may read the source after it is freed: pytorch#139550
        return value.to(device)
    if value.numel() and torch.cuda.is_current_stream_capturing():
        raise ValueError(
            f"{op}: {name} is on the host, and a CUDA graph would replay its copy from memory "
            f"that is gone by then. Put it on {device} before the capture."
        )
    # CUDA has read pageable memory when the call returns. It reads pinned memory later, when the
    # caller may have changed it, and a clone is not pinned.
    return (value if immutable else value.clone()).to(device, non_blocking=True)


def positions(op: str, name: str, value: TensorLike, hint: str = "") -> Tensor:
    """Return indices, starts or lengths as an int64 tensor, on the device where they were."""
    result = tensor(op, name, value)
    dtype = result.dtype
    if dtype != torch.int64:
        if dtype not in dtypes.INTEGERS:
            fix = (
                "To select with a mask, use gathering_where or mask=."
                if dtype == torch.bool
                else "Round them as you intend, then call .long()."
            )
            raise TypeError(f"{op}: {name} must be integers, but are {dtype}. {fix}{hint}")
        result = result.long()
        if dtype == torch.uint64:  # Values of 2**63 and more have wrapped to negative ones.
            result = torch.where(result < 0, _INT64_MAX, result)
    return result


def check_per_row(
    op: str, name: str, shape: Shape, rows: int, columns: int | None, hint: str = ""
) -> None:
    """Check that ``shape`` is ``(rows,)``, or ``(rows, columns)`` if ``columns`` is not None.

    A size of 1 in place of ``rows`` serves all rows, and so does a scalar if there are no columns.
    """
    row_shape = () if columns is None else (columns,)
    if (
        len(shape) == 1 + len(row_shape)
        and shape[1:] == row_shape
        and (shape[0] == 1 or shape[0] == rows)
    ):
        return
    if (shape == () and columns is None) or (shape == (0,) and rows == 0):
        return
    shared_option = "" if rows == 1 else f", or {(1, *row_shape)} to use the same for all rows"
    raise ValueError(
        f"{op}: {name} has shape {tuple(shape)}. Give it the shape "
        f"{(rows, *row_shape)}{shared_option}.{hint}"
    )


def flag(op: str, name: str, value: Any) -> bool:
    """Check that ``value`` is ``True`` or ``False``, and return it."""
    if not isinstance(value, bool):
        raise TypeError(f"{op}: {name} must be True or False, but is {value!r:.60}.")
    return value


def integer(op: str, name: str, value: Any) -> int:
    """Return an integer, or a 0-d tensor or array of one, as an int. A ``SymInt`` stays one."""
    if type(value) is int or isinstance(value, torch.SymInt):
        return value  # type: ignore[return-value]
    if isinstance(value, Tensor):
        if value.ndim == 0 and value.dtype in dtypes.INTEGERS:
            public.refuse_jit_trace(op, f"the tensor or size given as {name}")
            return dtensors.full_tensor(value).item()
    elif isinstance(value, (int, np.integer)) and not isinstance(value, bool):
        return int(value)
    elif isinstance(value, np.ndarray) and value.ndim == 0:
        return integer(op, name, value.item())
    raise TypeError(f"{op}: {name} must be one integer, but is {value!r:.60}.")


def ignore_index(op: str, value: object) -> int | None:
    """Return the argument ``ignore_index`` as None, or as an int that fits in int64."""
    name = "ignore_index"
    return None if value is None else number(op, name, integer(op, name, value), torch.int64)


def size(op: str, name: str, value: Any, least: int = 0) -> int:
    """Return ``value`` as an int, and check that it is at least ``least``."""
    result = integer(op, name, value)
    if result < least:
        raise ValueError(f"{op}: {name} must be at least {least}, but is {result}.")
    return result


def has_dims(value: object) -> bool:
    """Return whether ``value`` is a list, a tuple, or a tensor or array that is not 0-d."""
    return isinstance(value, (list, tuple)) or (
        isinstance(value, (Tensor, np.ndarray)) and value.ndim > 0
    )


def is_integer_tensor(value: object) -> bool:
    """Return whether ``value`` is a tensor of integers. Bools do not count."""
    return isinstance(value, Tensor) and value.dtype in dtypes.INTEGERS


def is_sequence(value: Any) -> bool:
    """Return whether ``value`` is a tuple, a list, a range, or a 1-d tensor or array."""
    if isinstance(value, (tuple, list, range)):
        return True
    return isinstance(value, (np.ndarray, Tensor)) and value.ndim == 1


def sizes(op: str, value: Any, count: int) -> tuple[int, ...]:
    """Return the argument ``size`` as a tuple, with one size for each of ``count`` dims."""
    values = dtensors.full_tensor(value) if is_sequence(value) else (value,)
    if len(values[: count + 1]) != count:  # The len() of a huge range would overflow.
        raise ValueError(
            f"{op}: size is {value!s:.60}, but dim names {count} dims. Give one size for each dim."
        )
    return tuple([size(op, "size", entry) for entry in values])


def static_int(value: int) -> int:
    """Return ``value`` as a plain int, since a dim or a number of dims may not stay symbolic."""
    return operator.index(value)


def dim(op: str, value: Any, shape: Shape, of: str = "input") -> int:
    """Return ``value`` as a non-negative dim of ``shape``. ``of`` names the tensor in messages."""
    result = static_int(integer(op, "dim", value))
    rank = len(shape)
    if not -rank <= result < rank:
        raise IndexError(f"{op}: dim is {result}, but {of} {tuple(shape)} has {rank} dims.")
    return result + rank if result < 0 else result


def dims(op: str, value: Any, shape: Shape, of: str = "input") -> Dims:
    """Return one dim, or several distinct ones, as non-negative dims in the order given."""
    if not is_sequence(value):
        return (dim(op, value, shape, of),)
    result = tuple([dim(op, entry, shape, of) for entry in dtensors.full_tensor(value)])
    if not result or len(set(result)) != len(result):
        raise ValueError(f"{op}: dim must name one or more dims, each once, but is {value}.")
    return result


def check_choice(op: str, name: str, value: Any, choices: tuple[str | None, ...]) -> None:
    """Check that ``value`` is one of ``choices``."""
    if not (value is None or isinstance(value, str)) or value not in choices:
        raise ValueError(f"{op}: {name} must be one of {choices}, but is {value!r}.")


def number(op: str, name: str, value: Any, dtype: torch.dtype) -> Any:
    """Return ``value`` as a Python number that ``dtype`` holds. Floating dtypes may round it."""
    if type(value) is int and value == 0:  # This is the usual default, so it skips the checks.
        return value
    if isinstance(value, np.generic):
        value = value.item()
    if not isinstance(value, (int, float, complex, torch.SymInt, torch.SymFloat)):
        raise TypeError(f"{op}: {name} must be a Python number, but is {value!r:.60}.")
    real, imag = (value.real, value.imag) if isinstance(value, complex) else (value, 0)
    if dtype.is_complex:
        if _can_represent(dtype, real) and _can_represent(dtype, imag):
            return complex(real, imag)
    elif imag == 0 and _can_represent(dtype, real):
        return torch.sym_float(real) if dtype.is_floating_point else torch.sym_int(real)
    raise ValueError(
        f"{op}: {name} is {value}, which {dtype} cannot hold. Pass another value or a wider dtype."
    )


def cast_numbers(op: str, name: str, numbers: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert the tensor of a list or array to ``dtype``, and refuse what ``number`` refuses."""
    if numbers.dtype == dtype:
        return numbers
    result = numbers.to(dtype)
    message = f"which {dtype} cannot hold"
    if dtypes.is_fractional(dtype):  # A value may be rounded, but may not overflow.
        fits = (result if dtype.is_complex else result.double()).isfinite() == numbers.isfinite()
    else:
        fits = result.double() == numbers.double()
    bounds.require(
        fits,
        f"{op}: {name} has a value {message}.",
        lambda at: ValueError(
            f"{op}: {bounds.subscript(name, at)} is {numbers[tuple(at)].item()}, {message}. Pass "
            "another value or a wider dtype."
        ),
    )
    return result


def real(op: str, name: str, value: Any) -> float:
    """Return ``value`` as a float, and check that it is not NaN."""
    result = number(op, name, value, torch.float64)
    if result != result:
        raise ValueError(f"{op}: {name} is nan. Pass a number.")
    return result


def _can_represent(dtype: torch.dtype, value: Any) -> bool:
    """Return whether ``dtype`` holds the real number ``value``, rounded if it is floating."""
    if dtype.is_floating_point or dtype.is_complex:
        if dtype == torch.float8_e8m0fnu and value < 0:  # This dtype has no sign bit.
            return False
        if abs(value) > torch.finfo(dtype).max:
            finite_only = dtype in dtypes.STORAGE_ONLY and dtype != torch.float8_e5m2
            return abs(value) == torch.inf and not finite_only
        return True
    if dtype == torch.bool:
        return value == 0 or value == 1
    return torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max and value % 1 == 0
