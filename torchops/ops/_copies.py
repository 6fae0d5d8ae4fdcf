"""Copying elements into and out of a batch, with exact dtypes and shapes."""

from torch import Tensor

from torchops._core.arguments import Integer
from torchops._core.public import public
from torchops._sharding import indexing as sharding
from torchops._slices import copies


@public(sharding.read_element)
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
    return copies.read_element("copy_slice_to_element", batch, index, out)


@public(sharding.write_element)
def copy_element_to_slice(batch: Tensor, element: Tensor, index: Integer) -> Tensor:
    """Return a copy of ``batch`` with ``result[index] = element``.

    ``element`` has exactly the dtype and shape of ``batch[index]``: nothing is cast and nothing
    broadcasts. ``index`` is an integer or a 0-d integer tensor, in range and not negative.

    Example:
        >>> torchops.copy_element_to_slice(torch.zeros(2, 2), torch.ones(2), 1)
        tensor([[0., 0.],
                [1., 1.]])
    """
    return copies.write_element("copy_element_to_slice", batch, element, index, False, False)


@public(sharding.write_element)
def copy_element_to_slice_(batch: Tensor, element: Tensor, index: Integer) -> Tensor:
    """:func:`copy_element_to_slice` in place. Returns ``batch``."""
    return copies.write_element("copy_element_to_slice_", batch, element, index, False, True)


@public(sharding.write_element)
def copy_element_to_larger_slice(batch: Tensor, element: Tensor, index: Integer) -> Tensor:
    """Return a copy of ``batch`` with ``element`` in the leading corner of ``batch[index]``.

    ``result[index, :element.shape[0], :element.shape[1], ...] = element``; the rest stays.
    ``element`` has the dtype and rank of ``batch[index]``, and no larger dim.

    Example:
        >>> torchops.copy_element_to_larger_slice(torch.zeros(2, 3), torch.ones(2), 0)
        tensor([[1., 1., 0.],
                [0., 0., 0.]])
    """
    return copies.write_element("copy_element_to_larger_slice", batch, element, index, True, False)


@public(sharding.write_element)
def copy_element_to_larger_slice_(batch: Tensor, element: Tensor, index: Integer) -> Tensor:
    """:func:`copy_element_to_larger_slice` in place. Returns ``batch``."""
    return copies.write_element("copy_element_to_larger_slice_", batch, element, index, True, True)


@public(sharding.copy_rows)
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
    return copies.write_rows(
        "copy_contiguous_slices", dst, src, dst_offset, src_offset, count, False
    )


@public(sharding.copy_rows)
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
    return copies.write_rows(
        "copy_contiguous_slices_", dst, src, dst_offset, src_offset, count, True
    )
