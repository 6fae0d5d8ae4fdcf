"""Masks and lengths: their checks, and the mask that lengths stand for."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchops._core import arguments, bounds, shapes, tensors
from torchops._core.shapes import Shape


def boolean(op: str, given: Tensor, device: torch.device) -> Tensor:
    """A mask of any accepted dtype as a bool tensor on ``device``.

    Its true bytes may be any but 0, as in Pillow's 1-bit images: never take one for its value.
    """
    if given.dtype == torch.bool:
        return arguments.on_device(op, "mask", given, device)
    if given.is_complex():
        raise TypeError(f"{op}: mask must be bool, integer or floating, but is {given.dtype}.")
    if given.is_floating_point():
        fix = "Pass soft weights as a pool's weights=, and an additive 0 / -inf mask as mask == 0."
        bounds.require(
            (given == 0) | (given == 1),
            f"{op}: a floating mask may hold only 0 and 1. {fix}",
            lambda at: ValueError(
                f"{op}: {bounds.subscript('mask', at)} is {given[tuple(at)].item()}, but a "
                f"floating mask may hold only 0 and 1. {fix}"
            ),
        )
    return arguments.on_device(op, "mask", given.bool(), device)


def as_bytes(mask: Tensor) -> Tensor:
    """A CPU mask as bytes of 0 and 1, which convert several times faster than bools."""
    return mask.view(torch.uint8).clamp_max(1)


def check_lengths(op: str, lengths: Tensor, size: int, column: int | None = None) -> Tensor:
    """Check that ``lengths``, or one column of it, is within ``0..size``, and return that."""
    values = lengths if column is None else lengths.select(1, column)
    bounds.require_range(
        values,
        size,
        f"{op}: a length is negative or exceeds the padded size.",
        lambda at: ValueError(
            f"{op}: {bounds.subscript('lengths', at if column is None else [*at, column])} is "
            f"{int(values[tuple(at)])}, but must be within 0..{size}, the padded size. "
            "If the input was cropped or downsampled, shorten the lengths to match."
        ),
    )
    return values


def from_lengths(lengths: Sequence[Tensor], sizes: Shape, left: bool = False) -> Tensor:
    """The ``(B, *sizes)`` mask for one ``(B,)`` tensor of lengths in each padded dim."""
    rank, mask = 1 + len(sizes), None
    for dim, (ends, size) in enumerate(zip(lengths, sizes, strict=True), 1):
        steps = tensors.steps(rank, dim, size, ends.device)
        ends = ends.view(*shapes.along(rank, 0, ends.shape[0]))
        mask = bounds.both(mask, steps >= size - ends if left else steps < ends)
    assert mask is not None
    return mask
