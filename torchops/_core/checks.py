"""Checks of a tensor argument's layout, dtype and device, with messages that name the fix."""

import torch
from torch import Tensor

from torchops._core import dtypes, runtime


def check_dense(op: str, name: str, value: Tensor) -> None:
    """Check that ``value`` is a dense tensor of a supported dtype."""
    if not isinstance(value, Tensor):
        raise TypeError(
            f"{op}: {name} must be a tensor, but is {type(value).__name__}. "
            "Convert it with torch.as_tensor."
        )
    if value.layout != torch.strided or value.is_nested:
        if value.layout == torch.jagged:
            raise TypeError(
                f"{op}: {name} is a jagged nested tensor, which this op does not take. Use its "
                "values(), with Segments.from_offsets of its offsets()."
            )
        raise TypeError(f"{op}: {name} is sparse or nested. Convert it to a dense tensor.")
    if value.dtype not in dtypes.COMPUTABLE:
        check_dtype(op, name, value)


def check_dtype(op: str, name: str, value: Tensor) -> None:
    """Check that the ops support ``value``'s dtype, and its gradient if it requires one."""
    dtype = value.dtype
    if dtype not in dtypes.SUPPORTED:
        raise TypeError(
            f"{op}: {name} is {dtype}, which PyTorch can neither index nor compute with. "
            "Convert it to a wider dtype."
        )
    if value.requires_grad and dtype in dtypes.STORAGE_ONLY:
        raise TypeError(f"{op}: there are no gradients in {dtype}. Detach or convert {name}.")


def check_like(op: str, name: str, value: Tensor, other_name: str, other: Tensor) -> None:
    """Check that ``value`` is a dense tensor with ``other``'s dtype and device."""
    check_dense(op, name, value)
    if value.dtype != other.dtype:
        raise TypeError(
            f"{op}: {name} is {value.dtype}, but {other_name} is {other.dtype}. "
            "Nothing is cast for you: convert one of them with .to(dtype)."
        )
    check_same_device(op, name, value, other_name, other.device)


def check_same_device(
    op: str, name: str, value: Tensor, other_name: str, device: torch.device
) -> None:
    """Check that ``value`` is on ``device``, where the argument ``other_name`` is."""
    if value.device != device:
        raise ValueError(
            f"{op}: {name} is on {value.device}, but {other_name} is on {device}. "
            "Move one of them with .to(device)."
        )


def check_comparable(op: str, dtype: torch.dtype) -> None:
    """Check that values of ``dtype`` have a maximum and a minimum."""
    if dtype.is_complex or dtype in dtypes.STORAGE_ONLY:
        raise TypeError(
            f"{op}: PyTorch cannot order values of {dtype}. "
            "Convert input to a real floating or signed integer dtype."
        )


def check_summable(op: str, dtype: torch.dtype) -> None:
    """Check that values of ``dtype`` can be added."""
    if dtype in dtypes.STORAGE_ONLY and dtype.is_floating_point:
        raise TypeError(f"{op}: PyTorch cannot add values of {dtype}. Convert input first.")


def check_writable(op: str, name: str, target: Tensor) -> None:
    """Check that ``target`` may be written, and that each element has memory of its own."""
    # PyTorch refuses this too, but only after it has written.
    is_inference_tensor = not runtime.in_compile_or_export() and target.is_inference()
    if is_inference_tensor and not torch.is_inference_mode_enabled():
        raise ValueError(
            f"{op}: {name} was made in inference_mode, so it cannot change outside that mode. "
            "Write to it under torch.inference_mode(), or clone it first."
        )
    strides = target.stride()
    if 0 in strides and target.numel():
        for length, stride in zip(target.shape, strides, strict=True):
            if stride == 0 and length > 1:
                raise ValueError(
                    f"{op}: {name} {tuple(target.shape)} is expanded, so its elements share "
                    "memory. Clone it before writing to it."
                )
