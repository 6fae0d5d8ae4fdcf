"""Copying elements into and out of a batch, with exact dtypes and shapes."""

from torch import Tensor

from torchops._core.arguments import Integer
from torchops._core.dtensors import is_dtensor
from torchops._core.public import public
from torchops._sharding import indexing as sharding
from torchops._slices import copies


@public
def copy_slice_to_element(batch: Tensor, index: Integer, *, out: Tensor | None = None) -> Tensor:
    """Copy one row out of a batch.

    A batch ``(B, T, C)`` gives ``(T, C)``, where ``result = batch[index]``.

    Args:
        batch: A batch along dim 0, of any dtype.
        index: Which row: an integer or a 0-d integer tensor, from 0 to ``B - 1``. It never counts
            from the end.
        out: A tensor to write into, of exactly the row's dtype and shape. By default, a new one is
            made.

    Returns:
        The copy, which is ``out`` if that was given.

    Example:
        >>> torchops.copy_slice_to_element(torch.tensor([[1, 2], [3, 4]]), 1)
        tensor([3, 4])
    """
    op = "copy_slice_to_element"
    row = copies.check_read(op, batch, index, out)
    if is_dtensor(batch):
        return sharding.read_element(op, batch, row, out)
    return copies.read_element(batch, row, out)


@public
def copy_element_to_slice(batch: Tensor, element: Tensor, index: Integer) -> Tensor:
    """Write an element into one row of a batch, and return the result as a copy.

    A batch ``(B, T, C)`` takes an element ``(T, C)``, where ``result[index] = element``.

    Args:
        batch: A batch along dim 0, of any dtype. It is not changed.
        element: A tensor of exactly the dtype and shape of ``batch[index]``. Nothing is cast, and
            nothing broadcasts.
        index: Which row: an integer or a 0-d integer tensor, from 0 to ``B - 1``. It never counts
            from the end.

    Returns:
        A new tensor of the batch's shape and dtype.

    Example:
        >>> batch = torch.zeros(2, 2)
        >>> torchops.copy_element_to_slice(batch, torch.ones(2), 1)
        tensor([[0., 0.],
                [1., 1.]])
    """
    op = "copy_element_to_slice"
    return _write_element(op, batch, element, index, larger=False, in_place=False)


@public
def copy_element_to_slice_(batch: Tensor, element: Tensor, index: Integer) -> Tensor:
    """Write an element into one row of a batch, in place.

    A batch ``(B, T, C)`` takes an element ``(T, C)``, where ``batch[index] = element``.

    Args:
        batch: The batch to write into, along dim 0 and of any dtype.
        element: A tensor of exactly the dtype and shape of ``batch[index]``. Nothing is cast, and
            nothing broadcasts. It may share memory with ``batch``.
        index: Which row: an integer or a 0-d integer tensor, from 0 to ``B - 1``. It never counts
            from the end.

    Returns:
        ``batch`` itself.

    Example:
        >>> batch = torch.zeros(2, 2)
        >>> torchops.copy_element_to_slice_(batch, torch.ones(2), 1)
        tensor([[0., 0.],
                [1., 1.]])
    """
    op = "copy_element_to_slice_"
    return _write_element(op, batch, element, index, larger=False, in_place=True)


@public
def copy_element_to_larger_slice(batch: Tensor, element: Tensor, index: Integer) -> Tensor:
    """Write an element into the start of a larger row, and return the result as a copy.

    A batch ``(B, T, C)`` takes an element ``(L, C)`` with ``L <= T``. In general,
    ``result[index, :element.shape[0], :element.shape[1], ...] = element``. The rest of the row
    stays as it was.

    Args:
        batch: A batch along dim 0, of any dtype. It is not changed.
        element: A tensor of the dtype and rank of ``batch[index]``, and no larger in any dim.
            Nothing is cast, and nothing broadcasts.
        index: Which row: an integer or a 0-d integer tensor, from 0 to ``B - 1``. It never counts
            from the end.

    Returns:
        A new tensor of the batch's shape and dtype.

    Example:
        >>> batch = torch.zeros(2, 3)
        >>> torchops.copy_element_to_larger_slice(batch, torch.ones(2), 0)
        tensor([[1., 1., 0.],
                [0., 0., 0.]])
    """
    op = "copy_element_to_larger_slice"
    return _write_element(op, batch, element, index, larger=True, in_place=False)


@public
def copy_element_to_larger_slice_(batch: Tensor, element: Tensor, index: Integer) -> Tensor:
    """Write an element into the start of a larger row, in place.

    A batch ``(B, T, C)`` takes an element ``(L, C)`` with ``L <= T``. In general,
    ``batch[index, :element.shape[0], :element.shape[1], ...] = element``. The rest of the row stays
    as it was.

    Args:
        batch: The batch to write into, along dim 0 and of any dtype.
        element: A tensor of the dtype and rank of ``batch[index]``, and no larger in any dim.
            Nothing is cast, and nothing broadcasts. It may share memory with ``batch``.
        index: Which row: an integer or a 0-d integer tensor, from 0 to ``B - 1``. It never counts
            from the end.

    Returns:
        ``batch`` itself.

    Example:
        >>> batch = torch.zeros(2, 3)
        >>> torchops.copy_element_to_larger_slice_(batch, torch.ones(2), 0)
        tensor([[1., 1., 0.],
                [0., 0., 0.]])
    """
    op = "copy_element_to_larger_slice_"
    return _write_element(op, batch, element, index, larger=True, in_place=True)


@public
def copy_contiguous_slices(
    dst: Tensor,
    src: Tensor,
    *,
    dst_offset: Integer = 0,
    src_offset: Integer = 0,
    count: Integer | None = None,
) -> Tensor:
    """Write a run of rows from one batch into another, and return the result as a copy.

    A batch ``(B, ...)`` takes rows from a batch ``(M, ...)``, where
    ``result[dst_offset + i] = src[src_offset + i]`` for ``0 <= i < count``. The offsets and
    ``count`` are integers or 0-d integer tensors, and never count from the end.

    Args:
        dst: A batch along dim 0, of any dtype. It is not changed.
        src: The batch to read. It has the dtype of ``dst``, and the same shape after dim 0.
        dst_offset: The first row of ``dst`` to write. Default: 0.
        src_offset: The first row of ``src`` to read. Default: 0.
        count: How many rows to copy. By default, all of ``src`` from ``src_offset`` on.

    Returns:
        A new tensor of the shape and dtype of ``dst``.

    Example:
        >>> torchops.copy_contiguous_slices(torch.zeros(4), torch.tensor([1.0, 2.0]), dst_offset=1)
        tensor([0., 1., 2., 0.])
    """
    op = "copy_contiguous_slices"
    return _write_rows(op, dst, src, dst_offset, src_offset, count, in_place=False)


@public
def copy_contiguous_slices_(
    dst: Tensor,
    src: Tensor,
    *,
    dst_offset: Integer = 0,
    src_offset: Integer = 0,
    count: Integer | None = None,
) -> Tensor:
    """Write a run of rows from one batch into another, in place.

    A batch ``(B, ...)`` takes rows from a batch ``(M, ...)``, where
    ``dst[dst_offset + i] = src[src_offset + i]`` for ``0 <= i < count``. The offsets and ``count``
    are integers or 0-d integer tensors, and never count from the end.

    Args:
        dst: The batch to write into, along dim 0 and of any dtype.
        src: The batch to read. It has the dtype of ``dst``, and the same shape after dim 0. It may
            overlap ``dst``.
        dst_offset: The first row of ``dst`` to write. Default: 0.
        src_offset: The first row of ``src`` to read. Default: 0.
        count: How many rows to copy. By default, all of ``src`` from ``src_offset`` on.

    Returns:
        ``dst`` itself.

    Example:
        >>> x = torch.arange(4)
        >>> torchops.copy_contiguous_slices_(x, x, dst_offset=1, count=3)
        tensor([0, 0, 1, 2])
    """
    op = "copy_contiguous_slices_"
    return _write_rows(op, dst, src, dst_offset, src_offset, count, in_place=True)


def _write_element(
    op: str, batch: Tensor, element: Tensor, index: Integer, larger: bool, in_place: bool
) -> Tensor:
    row = copies.check_write(op, batch, element, index, larger, in_place)
    if is_dtensor(batch):
        return sharding.write_element(op, batch, element, row, in_place)
    return copies.write_element(batch, element, row, in_place)


def _write_rows(
    op: str,
    dst: Tensor,
    src: Tensor,
    dst_offset: Integer,
    src_offset: Integer,
    count: Integer | None,
    in_place: bool,
) -> Tensor:
    run = copies.check_rows(op, dst, src, dst_offset, src_offset, count, in_place)
    if is_dtensor(dst):
        return sharding.write_rows(op, dst, src, run, in_place)
    return copies.write_rows(dst, src, run, in_place)
