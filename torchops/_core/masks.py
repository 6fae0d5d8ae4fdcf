"""Masks and lengths: their checks, and the mask that lengths stand for."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchops._core import arguments, bounds, dtypes, runtime, shapes, tensors
from torchops._core.arguments import TensorLike
from torchops._core.shapes import Dims, Shape


def given(op: str, value: TensorLike) -> Tensor:
    """A mask as a tensor, of the dtype and on the device that it had."""
    if isinstance(value, (int, float, complex, np.generic)):
        raise TypeError(
            f"{op}: mask is the number {value}. To name a dim, pass it as dim=, and for one length "
            "that serves all rows, as lengths=."
        )
    mask = arguments.tensor(op, "mask", value)
    if mask.is_complex():
        raise TypeError(f"{op}: mask must be bool, integer or floating, but is {mask.dtype}.")
    return mask


def boolean(op: str, mask: Tensor, device: torch.device) -> Tensor:
    """A mask of any accepted dtype as a bool tensor on ``device``.

    Its true bytes may be any but 0, as in Pillow's 1-bit images: never take one for its value.
    """
    keep = mask if mask.dtype == torch.bool else mask.bool()
    if keep is not mask and mask.dtype != torch.uint8:
        _check_binary(op, mask, keep)
    return arguments.on_device(op, "mask", keep, device)


def _check_binary(op: str, mask: Tensor, keep: Tensor) -> None:
    """Check that ``mask`` holds only 0 and 1.

    For a batch with no padding, the additive mask ``(1 - mask) * -10000`` is -0.0 throughout. Only
    its sign tells it from a mask that keeps nothing, so -0.0 is refused too.
    """
    values = mask.float() if mask.dtype in dtypes.STORAGE_ONLY else mask
    floating = mask.is_floating_point()
    if runtime.is_readable(values) and (
        torch.equal(values, keep) and not (floating and values.signbit().any())
        if values.numel() <= tensors.MAX_COMPARED_NUMEL
        else not values.is_floating_point() and bounds.are_within(values, 1)
    ):
        return
    if floating:
        rule = "a floating mask may hold only 0 and 1, and no -0.0. Pass soft weights as a pool's "
        rule += "weights=, and an additive 0 / -inf mask as mask == 0. "
    else:
        rule = "an integer mask may hold only 0 and 1. Pass ids as segments=, lengths as lengths=, "
        rule += "and an additive 0 / -10000 mask as mask == 0. "
    rule += "To keep all but 0, pass mask != 0."
    bounds.require(
        (values == keep) & ~values.signbit() if floating else values == keep,
        f"{op}: {rule}",
        lambda at: ValueError(
            f"{op}: {bounds.subscript('mask', at)} is {mask[tuple(at)].item()}, but {rule}"
        ),
    )


def as_bytes(mask: Tensor) -> Tensor:
    """A CPU mask as bytes of 0 and 1, which convert several times faster than bools."""
    return mask.view(torch.uint8).clamp_max(1)


def refuse_dims(op: str, value: Any, rank: int) -> None:
    """Refuse a mask such as ``(2, 3)``, which names dims as PyTorch's second argument does."""
    if not isinstance(value, (tuple, list)) or len(value) > rank:
        return
    are_dims = all([type(dim) is int and -rank <= dim < rank for dim in value])
    if are_dims and any([dim not in (0, 1) for dim in value]):
        raise ValueError(
            f"{op}: mask is {value}, but a mask may hold only 0 and 1. If it names dims, pass "
            f"dim={value}. Pass lengths as lengths=, and ids as segments=."
        )


def check_lengths(
    op: str,
    lengths: Tensor,
    size: int,
    column: int | None = None,
    *,
    shape: Shape = (),
    dims: Dims = (),
) -> Tensor:
    """Check that ``lengths``, or one column of it, is within ``0..size``, and return that.

    For an op that takes ``dim``, ``shape`` is the input's and ``dims`` are those that the lengths
    count along. The error then names other dims that the lengths would fit.
    """
    values = lengths if column is None else lengths.select(1, column)

    def complaint(at: list[int]) -> Exception:
        length = int(values[tuple(at)])
        message = (
            f"{op}: {bounds.subscript('lengths', at if column is None else [*at, column])} is "
            f"{length}, but must be within 0..{size}, the padded size."
        )
        if length > size:
            message += _other_dims_advice(lengths, shape, dims)
            message += " If the input was cropped or downsampled, shorten the lengths to match."
        return ValueError(message)

    summary = f"{op}: a length is negative or exceeds the padded size."
    return bounds.require_range(values, size, summary + " Check dim." * bool(dims), complaint)


def _other_dims_advice(lengths: Tensor, shape: Shape, dims: Dims) -> str:
    """Suggest the last dims, or those just after the batch dim, if all ``lengths`` fit there."""
    count, rank = len(dims), len(shape)
    if not dims or 0 in dims:
        return ""
    longest = lengths.reshape(-1, count).amax(0).tolist()
    for first, layout in ((rank - count, "first"), (1, "last")):
        others = tuple(range(first, first + count))
        if all([length <= shape[dim] for length, dim in zip(longest, others, strict=True)]):
            dim = others if count > 1 else -1 if layout == "first" else first
            return f" If input {tuple(shape)} has its channels {layout}, pass dim={dim}."
    return ""


def from_lengths(lengths: Sequence[Tensor], sizes: Shape, left: bool = False) -> Tensor:
    """The ``(B, *sizes)`` mask for one ``(B,)`` tensor of lengths in each padded dim."""
    rank, mask = 1 + len(sizes), None
    for dim, (ends, size) in enumerate(zip(lengths, sizes, strict=True), 1):
        steps = tensors.steps(rank, dim, size, ends.device)
        ends = ends.view(*shapes.along(rank, 0, ends.shape[0]))
        mask = bounds.both(mask, steps >= size - ends if left else steps < ends)
    assert mask is not None
    return mask
