"""Checking masks and lengths, and making the mask that lengths stand for."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchops._core import arguments, bounds, dtypes, runtime, shapes, tensors
from torchops._core.arguments import TensorLike
from torchops._core.shapes import Dims, Shape


def as_tensor(op: str, value: TensorLike) -> Tensor:
    """Return the argument ``mask`` as a tensor, of the dtype and on the device that it had."""
    if isinstance(value, (int, float, complex, np.generic)):
        raise TypeError(
            f"{op}: mask is the number {value}. To name a dim, pass it as dim=, and for one length "
            "that serves all rows, as lengths=."
        )
    mask = arguments.tensor(op, "mask", value)
    if mask.is_complex():
        raise TypeError(f"{op}: mask must be bool, integer or floating, but is {mask.dtype}.")
    return mask


def to_bool(op: str, mask: Tensor, device: torch.device) -> Tensor:
    """Check a mask's values, and return it as a bool tensor on ``device``.

    A true bool may be any byte but 0, as in Pillow's 1-bit images, so never use its byte as a
    number. ``as_bytes`` is the safe way to do that.
    """
    keep = mask if mask.dtype == torch.bool else mask.bool()
    if keep is not mask and mask.dtype != torch.uint8:
        _check_binary(op, mask, keep)
    return arguments.to_device(op, "mask", keep, device)


def _check_binary(op: str, mask: Tensor, keep: Tensor) -> None:
    """Check that ``mask`` holds only 0 and 1.

    For a batch with no padding, the additive mask ``(1 - mask) * -10000.0`` is -0.0 throughout.
    Only its sign tells it from a mask that keeps nothing, so -0.0 is refused too.
    """
    values = mask.float() if mask.dtype in dtypes.STORAGE_ONLY else mask
    floating = mask.is_floating_point()
    if runtime.is_readable(values) and _is_surely_binary(values, keep, floating):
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


def _is_surely_binary(values: Tensor, keep: Tensor, floating: bool) -> bool:
    """Try a quick check of a readable mask. False means that the full check must decide."""
    if values.numel() <= tensors.MAX_COMPARED_NUMEL:
        return torch.equal(values, keep) and not (floating and values.signbit().any())
    return not values.is_floating_point() and bounds.are_within(values, 1)


def as_bytes(mask: Tensor) -> Tensor:
    """Return a CPU mask as bytes of 0 and 1, which convert several times faster than bools."""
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

    def make_error(at: list[int]) -> Exception:
        """Make the error for the bad length at the index ``at``."""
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
    if dims:
        summary += " Check dim."
    return bounds.require_range(values, size, summary, make_error)


def _other_dims_advice(lengths: Tensor, shape: Shape, dims: Dims) -> str:
    """Suggest the last dims, or those just after the batch dim, if all ``lengths`` fit there."""
    count, rank = len(dims), len(shape)
    if not dims or 0 in dims:
        return ""
    longest = lengths.reshape(-1, count).amax(0).tolist()
    for start, channels in ((rank - count, "first"), (1, "last")):
        others = tuple(range(start, start + count))
        if all([length <= shape[dim] for length, dim in zip(longest, others, strict=True)]):
            single_dim = -1 if channels == "first" else start
            dim = others if count > 1 else single_dim
            return f" If input {tuple(shape)} has its channels {channels}, pass dim={dim}."
    return ""


def from_lengths(lengths: Sequence[Tensor], sizes: Shape, left: bool = False) -> Tensor:
    """Return the ``(B, *sizes)`` mask for one ``(B,)`` tensor of lengths in each padded dim.

    The padding comes after the data, or before it if ``left`` is true.
    """
    rank = 1 + len(sizes)
    mask = None
    for dim, (dim_lengths, size) in enumerate(zip(lengths, sizes, strict=True), start=1):
        positions = tensors.arange_along(rank, dim, size, dim_lengths.device)
        per_row = dim_lengths.view(*shapes.along(rank, 0, dim_lengths.shape[0]))
        mask = bounds.intersect_masks(
            mask, positions >= size - per_row if left else positions < per_row
        )
    assert mask is not None
    return mask
