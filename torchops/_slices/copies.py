"""Copies of whole rows.

Each copy has a ``check_`` function, which sees the whole shapes of DTensors and returns the checked
offsets, and a function that copies plain tensors. An offset is an int or, where its value cannot be
read, a 0-d tensor.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchops._core import aliasing, arguments, bounds, checks, runtime, shapes, tensors
from torchops._core.arguments import Integer
from torchops._core.dtensors import full_tensor, is_dtensor
from torchops._core.plain_rows import refuse_plain_positions
from torchops._slices import portable


class RowRange(NamedTuple):
    """The checked offsets and length of a run of rows that is copied."""

    dst_offset: Any
    src_offset: Any
    length: Any


def _check_batch(op: str, name: str, batch: Tensor) -> None:
    checks.check_dense(op, name, batch)
    if batch.ndim == 0:
        raise ValueError(f"{op}: {name} is a scalar. Give it a batch dim with {name}[None].")


def _check_element(op: str, name: str, element: Tensor, batch: Tensor, larger: bool) -> None:
    """Check that ``element`` has a slice's shape or, if the slice may be ``larger``, fits in it."""
    checks.check_like(op, name, element, "batch", batch)
    element_shape, slice_shape = tuple(element.shape), tuple(batch.shape[1:])
    if len(element_shape) != len(slice_shape) or any(
        [a > b if larger else a != b for a, b in zip(element_shape, slice_shape, strict=True)]
    ):
        rule = "the same rank and no larger dim" if larger else "the same shape"
        raise ValueError(
            f"{op}: {name} has shape {element_shape}, but a slice of batch {tuple(batch.shape)} "
            f"has shape {slice_shape}. It needs {rule}: nothing broadcasts, so reshape, expand or "
            "crop it."
        )


def _checked_offset(op: str, name: str, value: Any, highest: Any, owner: str, batch: Tensor) -> Any:
    """Check that ``value`` is within ``0..highest``, and return it.

    The result is an int, or a 0-d tensor if reading it would stall a device or break a graph.
    """
    is_scalar_tensor = isinstance(value, Tensor) and value.ndim == 0
    value = full_tensor(value) if is_scalar_tensor else value
    if is_scalar_tensor and not bounds.is_checked_in_python(value):
        value = arguments.to_device(op, name, arguments.positions(op, name, value), batch.device)
    else:
        value = arguments.integer(op, name, value)
    if isinstance(highest, Tensor) or (isinstance(value, Tensor) and highest >= 0):
        if not isinstance(value, Tensor):
            value = torch.full((), value, device=batch.device)
        return bounds.assert_range(value, highest, f"{op}: {name} is out of range.")
    if isinstance(value, Tensor) or not 0 <= value <= highest:
        allowed = f"must be within 0..{highest}" if highest >= 0 else "has no valid value"
        raise IndexError(
            f"{op}: {name} is {value}, but {allowed} for {owner} {tuple(batch.shape)}. "
            "Negative values do not count from the end."
        )
    return value


def _checked_index(op: str, index: Integer, batch: Tensor) -> Any:
    if is_dtensor(batch):
        refuse_plain_positions(op, "index", index)
    return _checked_offset(op, "index", index, batch.shape[0] - 1, "batch", batch)


def _read_rows(batch: Tensor, offset: Any, count: int) -> Tensor:
    """Return ``batch[offset : offset + count]``, which is a view if ``offset`` is an int."""
    if isinstance(offset, Tensor):
        positions = portable.positions_from([offset.view(1)], [count])
        return portable.read_at(batch.unsqueeze(0), positions, (1,)).squeeze(0)
    return batch.narrow(0, offset, count)


def _write(dst: Tensor, rows: Tensor, offset: Any, in_place: bool) -> Tensor:
    """Write ``rows`` into the leading corner of ``dst[offset:]``."""
    if in_place or runtime.in_compile_or_export():  # A compiler may choose to write in place.
        rows = aliasing.copy_if_aliased(rows, dst)
    # Under vmap, a clone of an unbatched dst could not take batched rows.
    if not isinstance(offset, Tensor) and (in_place or not runtime.is_transformed(dst, rows)):
        result = dst if in_place else dst.clone()
        corner = result.narrow(0, offset, rows.shape[0])
        for dim in range(1, dst.ndim):
            if runtime.is_traced() or rows.shape[dim] != dst.shape[dim]:
                corner = corner.narrow(dim, 0, rows.shape[dim])
        corner.copy_(rows)
        return result
    index = [
        tensors.arange_along(dst.ndim, dim, size, dst.device) for dim, size in enumerate(rows.shape)
    ]
    return portable.put(dst, (index[0] + offset, *index[1:]), rows, in_place)


def check_read(op: str, batch: Tensor, index: Integer, out: Tensor | None) -> Any:
    """Check the arguments of a read of one element, and return its index."""
    _check_batch(op, "batch", batch)
    if out is not None:
        _check_element(op, "out", out, batch, larger=False)
        checks.check_writable(op, "out", out)
    return _checked_index(op, index, batch)


def read_element(batch: Tensor, index: Any, out: Tensor | None) -> Tensor:
    """Copy ``batch[index]`` into ``out`` or a new tensor."""
    element = _read_rows(batch, index, 1).squeeze(0)
    return element.clone() if out is None else out.copy_(aliasing.copy_if_aliased(element, out))


def check_write(
    op: str, batch: Tensor, element: Tensor, index: Integer, larger: bool, in_place: bool
) -> Any:
    """Check the arguments of a write of one element, and return its index."""
    _check_batch(op, "batch", batch)
    if isinstance(element, int) and arguments.has_dims(index):
        raise TypeError(
            f"{op}: element is the number {element} and index holds values, so the two look "
            f"swapped. Call {op}(batch, element, index)."
        )
    _check_element(op, "element", element, batch, larger)
    if in_place:
        checks.check_writable(op, "batch", batch)
    return _checked_index(op, index, batch)


def write_element(batch: Tensor, element: Tensor, index: Any, in_place: bool) -> Tensor:
    """Write ``element`` into the leading corner of ``batch[index]``."""
    return _write(batch, element.unsqueeze(0), index, in_place)


def check_rows(
    op: str, dst: Tensor, src: Tensor, dst_offset: Any, src_offset: Any, count: Any, in_place: bool
) -> RowRange:
    """Check the arguments of a copy of ``count`` rows, and return where those rows lie."""
    _check_batch(op, "dst", dst)
    _check_batch(op, "src", src)
    checks.check_like(op, "src", src, "dst", dst)
    if src.shape[1:] != dst.shape[1:]:
        raise ValueError(
            f"{op}: src {tuple(src.shape)} and dst {tuple(dst.shape)} must have the same shape "
            "after dim 0. Nothing broadcasts: reshape or expand src."
        )
    if in_place:
        checks.check_writable(op, "dst", dst)
    if is_dtensor(dst):
        refuse_plain_positions(op, "dst_offset", dst_offset)
        refuse_plain_positions(op, "src_offset", src_offset)
    src_rows, dst_rows = src.shape[0], dst.shape[0]
    if count is None:
        src_offset = _checked_offset(op, "src_offset", src_offset, src_rows, "src", src)
        count = src_rows - src_offset
    else:
        count = _checked_offset(op, "count", count, src_rows, "src", src)
        src_offset = _checked_offset(
            op, "src_offset", src_offset, src_rows - count, "this count and src", src
        )
    count = _checked_offset(op, "count", count, dst_rows, "dst", dst)
    dst_offset = _checked_offset(
        op, "dst_offset", dst_offset, dst_rows - count, "this count and dst", dst
    )
    return RowRange(dst_offset, src_offset, count)


def write_rows(dst: Tensor, src: Tensor, run: RowRange, in_place: bool) -> Tensor:
    """Copy a ``run`` of the rows of ``src`` into ``dst``."""
    (dst_offset, src_offset, count), src_rows, dst_rows = run, src.shape[0], dst.shape[0]
    if in_place and (isinstance(count, Tensor) or isinstance(src_offset, Tensor)):
        src = aliasing.copy_if_aliased(src, dst)  # A gather saves its input for backward.
    if not isinstance(count, Tensor):
        return _write(dst, _read_rows(src, src_offset, count), dst_offset, in_place)

    # No shape may depend on the count, so every row of dst chooses between itself and src.
    ranks_in_run = (torch.arange(dst_rows, device=dst.device) - dst_offset).view(
        shapes.along(dst.ndim, 0, dst_rows)
    )
    source = src if src_rows else tensors.pad_one(src, (0,))
    rows = tensors.take(source, [(ranks_in_run + src_offset).clamp(0, source.shape[0] - 1)], 0)
    result = tensors.where((ranks_in_run >= 0) & (ranks_in_run < count), rows, dst)
    return dst.copy_(result) if in_place else result
