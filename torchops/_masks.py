"""Masks, lengths and weights, checked and lined up with the input."""

import torch
from torch import Tensor

from torchops import _arguments, _bounds, _dtypes, _shapes
from torchops._arguments import TensorLike
from torchops._shapes import Dims


def boolean(op: str, given: Tensor, device: torch.device) -> Tensor:
    """A mask of any accepted dtype as a bool tensor on ``device``."""
    if given.dtype == torch.bool:
        return _arguments.on_device(op, "mask", given, device)
    if given.is_complex():
        raise TypeError(f"{op}: mask must be bool, integer or floating, but is {given.dtype}.")
    if given.is_floating_point():
        fix = "Pass soft weights as a pool's weights=, and an additive 0 / -inf mask as mask == 0."
        _bounds.require(
            (given == 0) | (given == 1),
            f"{op}: a floating mask may hold only 0 and 1. {fix}",
            lambda at: ValueError(
                f"{op}: {_bounds.subscript('mask', at)} is {given[tuple(at)].item()}, but a "
                f"floating mask may hold only 0 and 1. {fix}"
            ),
        )
    return _arguments.on_device(op, "mask", given.bool(), device)


def check_lengths(op: str, lengths: Tensor, size: int, column: int | None = None) -> None:
    """Check that ``lengths``, or one column of it, is within ``0..size``."""
    values = lengths if column is None else lengths[:, column]
    _bounds.require_range(
        values,
        size,
        f"{op}: a length is negative or exceeds the padded size.",
        lambda at: ValueError(
            f"{op}: {_bounds.subscript('lengths', at if column is None else [*at, column])} is "
            f"{int(values[tuple(at)])}, but must be within 0..{size}, the padded size. "
            "If the input was cropped or downsampled, shorten the lengths to match."
        ),
    )


def _from_lengths(op: str, input: Tensor, dims: Dims, given: TensorLike) -> Tensor:
    lengths = _arguments.positions(op, "lengths", given)
    rank, batch = input.ndim, _shapes.batch_dim(input.ndim, dims)
    flat = len(dims) == 1 and lengths.ndim < 2
    rows = 1 if batch is None else input.shape[batch]
    _arguments.per_row(op, "lengths", lengths, rows, None if flat else len(dims))
    given_rows = lengths.shape[0] if lengths.ndim else 1
    if not flat:
        lengths = lengths.reshape(given_rows, len(dims))
    for column, dim in enumerate(dims):
        check_lengths(op, lengths, input.shape[dim], None if flat else column)

    lengths = _arguments.on_device(op, "lengths", lengths, input.device)
    mask = None
    for column, dim in enumerate(dims):
        steps = torch.arange(input.shape[dim], device=input.device)
        ends = lengths if flat else lengths[:, column]
        kept = steps.view(_shapes.along(rank, dim, input.shape[dim])) < ends.reshape(
            _shapes.along(rank, batch or 0, given_rows)
        )
        mask = _bounds.both(mask, kept)
    assert mask is not None
    return mask


def aligned_mask(
    op: str, input: Tensor, dims: Dims, mask: TensorLike | None, lengths: TensorLike | None
) -> Tensor | None:
    """What a pool keeps, as a bool tensor of ``input``'s rank, or None for everything."""
    if lengths is not None:
        if mask is not None:
            raise ValueError(f"{op}: got both mask and lengths. Pass only one of them.")
        return _from_lengths(op, input, dims, lengths)
    if mask is None:
        return None
    given = _arguments.tensor(op, "mask", mask)
    shape = _shapes.align_mask(op, "mask", given.shape, input.shape, dims)
    return boolean(op, given, input.device).view(*shape)


def aligned_weights(op: str, input: Tensor, dims: Dims, weights: TensorLike) -> Tensor:
    """``weights`` as a floating tensor of ``input``'s rank."""
    given = _arguments.tensor(op, "weights", weights, empty=torch.float32)
    if not given.is_floating_point() or given.dtype in _dtypes.STORAGE_ONLY:
        raise TypeError(
            f"{op}: weights must be floating, with 16 bits or more, but are {given.dtype}. "
            "Convert them with .float(), or pass them as mask if they are 0 and 1."
        )
    shape = _shapes.align_mask(op, "weights", given.shape, input.shape, dims)
    if isinstance(weights, Tensor):
        _arguments.same_device(op, "weights", given, "input", input.device)
    return _arguments.on_device(op, "weights", given, input.device).view(shape)
