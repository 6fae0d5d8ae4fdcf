"""Copying elements into and out of a batch, with exact dtypes and shapes."""

from typing import Any

import torch
from torch import Tensor

from torchops import _arguments, _bounds, _runtime, _shapes
from torchops._arguments import Integer
from torchops._portable import indexing, windows


def copy_slice_to_element(batch: Tensor, index: Integer, *, out: Tensor | None = None) -> Tensor:
    """Return a copy of ``batch[index]``.

    Args:
        batch: A batch along dim 0, of any dtype.
        index: An integer or a 0-d integer tensor, in range and not negative.
        out: A tensor to write into and return, of exactly the element's dtype and shape.

    Example:
        >>> torchops.copy_slice_to_element(torch.tensor([[1, 2], [3, 4]]), 1)
        tensor([3, 4])
    """
    op = "copy_slice_to_element"
    _check_batch(op, "batch", batch)
    if out is not None:
        _check_element(op, "out", out, batch, larger=False)
        _arguments.writable(op, "out", out)
    element = _rows(batch, _index(op, index, batch), 1).squeeze(0)
    return element.clone() if out is None else out.copy_(_arguments.apart_from(element, out))


def copy_element_to_slice(batch: Tensor, element: Tensor, index: Integer) -> Tensor:
    """Return a copy of ``batch`` with ``result[index] = element``.

    ``element`` has exactly the dtype and shape of ``batch[index]``: nothing is cast and nothing
    broadcasts. ``index`` is an integer or a 0-d integer tensor, in range and not negative.

    Example:
        >>> torchops.copy_element_to_slice(torch.zeros(2, 2), torch.ones(2), 1)
        tensor([[0., 0.],
                [1., 1.]])
    """
    return _copy_element("copy_element_to_slice", batch, element, index, False, False)


def copy_element_to_slice_(batch: Tensor, element: Tensor, index: Integer) -> Tensor:
    """:func:`copy_element_to_slice` in place. Returns ``batch``."""
    return _copy_element("copy_element_to_slice_", batch, element, index, False, True)


def copy_element_to_larger_slice(batch: Tensor, element: Tensor, index: Integer) -> Tensor:
    """Return a copy of ``batch`` with ``element`` in the leading corner of ``batch[index]``.

    ``result[index, :element.shape[0], :element.shape[1], ...] = element``; the rest stays.
    ``element`` has the dtype and rank of ``batch[index]``, and no larger dim.

    Example:
        >>> torchops.copy_element_to_larger_slice(torch.zeros(2, 3), torch.ones(2), 0)
        tensor([[1., 1., 0.],
                [0., 0., 0.]])
    """
    return _copy_element("copy_element_to_larger_slice", batch, element, index, True, False)


def copy_element_to_larger_slice_(batch: Tensor, element: Tensor, index: Integer) -> Tensor:
    """:func:`copy_element_to_larger_slice` in place. Returns ``batch``."""
    return _copy_element("copy_element_to_larger_slice_", batch, element, index, True, True)


def copy_contiguous_slices(
    dst: Tensor,
    src: Tensor,
    *,
    dst_offset: Integer = 0,
    src_offset: Integer = 0,
    count: Integer | None = None,
) -> Tensor:
    """Return a copy of ``dst`` with a run of rows from ``src`` in it.

    ``result[dst_offset + i] = src[src_offset + i]`` for ``0 <= i < count``. The two batches have
    one dtype, and the same shape after dim 0. The offsets and ``count`` may be 0-d tensors, and
    never count from the end. ``count=None`` copies the rest of ``src``.

    Example:
        >>> torchops.copy_contiguous_slices(torch.zeros(4), torch.tensor([1.0, 2.0]), dst_offset=1)
        tensor([0., 1., 2., 0.])
    """
    return _copy_rows("copy_contiguous_slices", dst, src, dst_offset, src_offset, count, False)


def copy_contiguous_slices_(
    dst: Tensor,
    src: Tensor,
    *,
    dst_offset: Integer = 0,
    src_offset: Integer = 0,
    count: Integer | None = None,
) -> Tensor:
    """:func:`copy_contiguous_slices` in place. Returns ``dst``, which ``src`` may overlap.

    Example:
        >>> x = torch.arange(4)
        >>> torchops.copy_contiguous_slices_(x, x, dst_offset=1, count=3)
        tensor([0, 0, 1, 2])
    """
    return _copy_rows("copy_contiguous_slices_", dst, src, dst_offset, src_offset, count, True)


def _check_batch(op: str, name: str, batch: Tensor) -> None:
    _arguments.data(op, name, batch)
    if batch.ndim == 0:
        raise ValueError(f"{op}: {name} is a scalar. Give it a batch dim with {name}[None].")


def _check_element(op: str, name: str, element: Tensor, batch: Tensor, larger: bool) -> None:
    _arguments.data_like(op, name, element, "batch", batch)
    ours, theirs = tuple(element.shape), tuple(batch.shape[1:])
    if len(ours) != len(theirs) or any(
        [a > b if larger else a != b for a, b in zip(ours, theirs, strict=True)]
    ):
        rule = "the same rank and no larger dim" if larger else "the same shape"
        raise ValueError(
            f"{op}: {name} has shape {ours}, but a slice of batch {tuple(batch.shape)} has shape "
            f"{theirs}. It needs {rule}: nothing broadcasts, so reshape, expand or crop it."
        )


def _offset(op: str, name: str, value: Any, highest: Any, owner: str, batch: Tensor) -> Any:
    """A checked int or, if the value cannot be read here, a checked 0-d tensor."""
    if isinstance(value, Tensor) and value.ndim == 0 and not _runtime.is_readable(value):
        value = _arguments.positions(op, name, value, batch.device)
    else:
        value = _arguments.integer(op, name, value)
    if isinstance(highest, Tensor) or (isinstance(value, Tensor) and highest >= 0):
        if not isinstance(value, Tensor):
            value = torch.full((), value, device=batch.device)
        return _bounds.assert_range(value, highest, f"{op}: {name} is out of range.")
    if isinstance(value, Tensor) or not 0 <= value <= highest:
        allowed = f"must be within 0..{highest}" if highest >= 0 else "has no valid value"
        raise IndexError(
            f"{op}: {name} is {value}, but {allowed} for {owner} {tuple(batch.shape)}. "
            "Negative values do not count from the end."
        )
    return value


def _index(op: str, index: Integer, batch: Tensor) -> Any:
    return _offset(op, "index", index, batch.shape[0] - 1, "batch", batch)


def _rows(batch: Tensor, offset: Any, count: int) -> Tensor:
    if isinstance(offset, Tensor):
        return windows.read(batch.unsqueeze(0), [offset.view(1)], [count], (1,)).squeeze(0)
    return batch.narrow(0, offset, count)


def _write(dst: Tensor, rows: Tensor, offset: Any, in_place: bool) -> Tensor:
    """Write ``rows`` into the leading corner of ``dst[offset:]``."""
    if in_place or torch.compiler.is_compiling():  # a compiler may choose to write in place
        rows = _arguments.apart_from(rows, dst)
    # Under vmap, a clone of an unbatched dst could not take batched rows.
    if not isinstance(offset, Tensor) and (in_place or not _runtime.is_transformed()):
        result = dst if in_place else dst.clone()
        corner = result.narrow(0, offset, rows.shape[0])
        for dim in range(1, dst.ndim):
            if _runtime.is_traced() or rows.shape[dim] != dst.shape[dim]:
                corner = corner.narrow(dim, 0, rows.shape[dim])
        corner.copy_(rows)
        return result
    zero = torch.zeros(1, dtype=torch.int64, device=dst.device)
    positions = windows.positions_from([zero + offset, *[zero] * (dst.ndim - 1)], rows.shape)
    dims = tuple(range(1, dst.ndim + 1))
    result = windows.write_at(dst.unsqueeze(0), positions, rows.unsqueeze(0), dims, in_place)
    return dst if in_place else result.squeeze(0)


def _copy_element(
    op: str, batch: Tensor, element: Tensor, index: Integer, larger: bool, in_place: bool
) -> Tensor:
    _check_batch(op, "batch", batch)
    _check_element(op, "element", element, batch, larger)
    if in_place:
        _arguments.writable(op, "batch", batch)
    return _write(batch, element.unsqueeze(0), _index(op, index, batch), in_place)


def _copy_rows(
    op: str, dst: Tensor, src: Tensor, dst_offset: Any, src_offset: Any, count: Any, in_place: bool
) -> Tensor:
    _check_batch(op, "dst", dst)
    _check_batch(op, "src", src)
    _arguments.data_like(op, "src", src, "dst", dst)
    if src.shape[1:] != dst.shape[1:]:
        raise ValueError(
            f"{op}: src {tuple(src.shape)} and dst {tuple(dst.shape)} must have the same shape "
            "after dim 0. Nothing broadcasts: reshape or expand src."
        )
    if in_place:
        _arguments.writable(op, "dst", dst)
    have, room = src.shape[0], dst.shape[0]
    if count is None:
        src_offset = _offset(op, "src_offset", src_offset, have, "src", src)
        count = have - src_offset
    else:
        count = _offset(op, "count", count, have, "src", src)
        src_offset = _offset(op, "src_offset", src_offset, have - count, "this count and src", src)
    count = _offset(op, "count", count, room, "dst", dst)
    dst_offset = _offset(op, "dst_offset", dst_offset, room - count, "this count and dst", dst)
    if in_place and (isinstance(count, Tensor) or isinstance(src_offset, Tensor)):
        src = _arguments.apart_from(src, dst)  # a gather saves its input for backward
    if not isinstance(count, Tensor):
        return _write(dst, _rows(src, src_offset, count), dst_offset, in_place)

    # No shape may depend on the count, so every row of dst chooses between itself and src.
    steps = (torch.arange(room, device=dst.device) - dst_offset).view(
        _shapes.along(dst.ndim, 0, room)
    )
    source = src if have else indexing.with_spare(src, (0,))
    rows = indexing.take(source, [(steps + src_offset).clamp(0, source.shape[0] - 1)], 0)
    result = indexing.where((steps >= 0) & (steps < count), rows, dst)
    return dst.copy_(result) if in_place else result
