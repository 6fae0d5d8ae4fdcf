"""Padded stacks that copy each element once."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from torchops import _runtime, _shapes
from torchops._portable import padding
from torchops._shapes import Dims, Shape


def _corner(row: Tensor, dims: Dims, lengths: Shape, left: bool) -> Tensor:
    for dim, length in zip(dims, lengths, strict=True):
        row = row.narrow(dim, row.shape[dim] - length if left else 0, length)
    return row


class _Stack(torch.autograd.Function):
    """A loop of slice writes, without the whole-batch gradient that autograd makes for each."""

    @staticmethod
    def forward(
        ctx: Any, dims: Dims, sizes: Shape, left: bool, fill_value: Any, *elements: Tensor
    ) -> Tensor:
        ctx.dims, ctx.left = dims, left
        ctx.lengths = [[element.shape[dim] for dim in dims] for element in elements]
        shape = _shapes.resized(elements[0].shape, dims, sizes)
        batch = elements[0].new_full((len(elements), *shape), fill_value)
        for row, element, lengths in zip(batch.unbind(), elements, ctx.lengths, strict=True):
            _corner(row, dims, lengths, left).copy_(element)
        return batch

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows = zip(grad.unbind(), ctx.lengths, strict=True)
        return None, None, None, None, *[_corner(row, ctx.dims, n, ctx.left) for row, n in rows]


def _concatenate(
    elements: Sequence[Tensor], lengths: Shape, size: int, left: bool, fill_value: Any
) -> Tensor:
    """Padding along dim 0 lies between the elements in memory, so one ``cat`` does it all."""
    first = elements[0]
    block = first.new_full((size - min(lengths), *first.shape[1:]), fill_value)
    pads = {length: block.narrow(0, 0, size - length) for length in set(lengths)}
    pieces = [first] * (2 * len(elements))
    pieces[left::2] = elements
    pieces[not left :: 2] = [pads[length] for length in lengths]
    with _runtime.without_autocast(first):
        return torch.cat(pieces).view(len(elements), size, *first.shape[1:])


def stack(
    elements: Sequence[Tensor], dims: Dims, sizes: Shape, left: bool, fill_value: Any
) -> tuple[Tensor, Tensor]:
    lengths = [[element.shape[dim] for element in elements] for dim in dims]
    ends = [torch.from_numpy(np.array(each, np.int64)) for each in lengths]
    mask = padding.padding_mask(ends, sizes, left)
    if dims != (0,):
        return _Stack.apply(dims, sizes, left, fill_value, *elements), mask
    # pad_sequence has its loop in C++, but takes the fill as a double and has a quadratic backward.
    if (
        sizes[0] == max(lengths[0])
        and (type(fill_value) is float or (type(fill_value) is int and abs(fill_value) <= 2**53))
        and not any([element.requires_grad for element in elements])
    ):
        return pad_sequence(list(elements), True, fill_value, "left" if left else "right"), mask
    return _concatenate(elements, lengths[0], sizes[0], left, fill_value), mask
