"""Stacking tensors of different sizes. ``dims`` is ascending and counts the elements' dims."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchops import _bounds, _runtime, _shapes
from torchops._portable import indexing, pooling
from torchops._shapes import Dims, Shape


def padding_mask(lengths: Sequence[Tensor], sizes: Shape, left: bool) -> Tensor:
    """The ``(B, *sizes)`` mask for one ``(B,)`` tensor of lengths in each padded dim."""
    rank, mask = 1 + len(sizes), None
    for dim, (ends, size) in enumerate(zip(lengths, sizes, strict=True), 1):
        steps = torch.arange(size, device=ends.device).view(_shapes.along(rank, dim, size))
        ends = ends.view(_shapes.along(rank, 0, ends.shape[0]))
        mask = _bounds.both(mask, steps >= size - ends if left else steps < ends)
    assert mask is not None
    return mask


def stack(
    elements: Sequence[Tensor], dims: Dims, sizes: Shape, left: bool, fill_value: Any
) -> tuple[Tensor, Tensor]:
    """Join all the data and one filler, then read the batch out of that.

    No tensor has the size of one element's padding, so a graph does not depend on which element
    is the longest. Lengths are made on the device, since a CUDA graph cannot copy from the host.
    """
    first, dim = elements[0], dims[0]
    lengths = [
        torch.stack([torch.full((), e.shape[d], device=first.device) for e in elements])
        for d in dims
    ]
    mask = padding_mask(lengths, sizes, left)

    pieces = [pooling.merged(element, dims) for element in elements]
    filler = first.new_full(_shapes.resized(pieces[0].shape, (dim,), (1,)), fill_value)
    with _runtime.without_autocast(first):
        joined = torch.cat([filler, *pieces], dim)
    kept = mask.flatten().long()
    flat = indexing.indexable(joined).index_select(dim, kept.cumsum(0) * kept)
    batch = flat.unflatten(dim, mask.shape).movedim(
        tuple(range(dim, dim + mask.ndim)), (0, *[d + 1 for d in dims])
    )
    return indexing.restored(batch.contiguous(), first.dtype), mask
