"""The steps that every pool takes around its own arithmetic."""

from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

from torchops import _arguments, _bounds, _masks, _shapes, _sharded
from torchops._arguments import Integers, Number, TensorLike
from torchops._portable import indexing
from torchops._shapes import Dims, Shape
from torchops._statistics import Answer, Rows

Empty: TypeAlias = Number | Literal["raise"]


def pool(
    op: str,
    statistic: Callable[[Rows], Answer],
    dtype: torch.dtype,
    input: Tensor,
    mask: TensorLike | None,
    dim: Integers | None,
    lengths: TensorLike | None,
    weights: TensorLike | None,
    keepdim: bool,
    empty: Any,
) -> Tensor:
    """Check the arguments, take ``statistic``, and give rows without an answer ``empty``."""
    dims = _pooled_dims(op, input.shape, dim)
    if not isinstance(keepdim, bool):
        raise TypeError(f"{op}: keepdim must be True or False, but is {keepdim!r}.")
    if isinstance(empty, str):
        _arguments.option(op, "empty, if not a number,", empty, ("raise",))
    else:
        empty = _arguments.number(op, "empty", empty, dtype)
    if _sharded.is_sharded(input):
        return _on_shards(
            op,
            lambda x, m, n, w: pool(op, statistic, dtype, x, m, dims, n, w, keepdim, empty),
            (input, mask, lengths, weights),
            dims,
            keepdim,
        )

    is_empty = input.numel() == 0
    if is_empty:
        _check_sizes(op, input.shape, dims)
    keep = _masks.aligned_mask(op, input, dims, mask, lengths)
    scale = None if weights is None else _masks.aligned_weights(op, input, dims, weights)
    if is_empty:
        # Any reduction will do, as long as it keeps both tensors in the autograd graph.
        values = _nothing(input if scale is None else input * scale, dims, dtype)
        valid = None
    else:
        zero = type(empty) in (int, float) and empty == 0
        values, valid = statistic(Rows(input, keep, dims, scale, not zero))
    if values.dtype != dtype:
        values = values.to(dtype)
    if valid is not None and isinstance(empty, str):
        _refuse_empty_rows(op, valid, dims)
    elif valid is not None and not _bounds.is_known_true(valid):
        values = indexing.where(valid, values, empty)
    return values if keepdim else values.squeeze(dims[0] if len(dims) == 1 else dims)


def _pooled_dims(op: str, shape: Shape, dim: Integers | None) -> Dims:
    if dim is not None:
        return tuple(sorted(_arguments.dims(op, dim, shape)))
    if len(shape) < 3:
        raise ValueError(
            f"{op}: dim=None pools the dims between the first and the last, but input "
            f"{tuple(shape)} has none. Name the dim to pool, such as dim={max(len(shape) - 1, 0)}."
        )
    return tuple(range(1, len(shape) - 1))


def _check_sizes(op: str, shape: Shape, dims: Dims) -> None:
    """Refuse to pool over nothing, unless the result is empty too."""
    zeros = [dim for dim, size in enumerate(shape) if size == 0]
    if all([dim in dims for dim in zeros]):
        raise ValueError(
            f"{op}: dim {zeros[0]} of input {tuple(shape)} is pooled but has size 0. "
            "Pad it to at least one position and mask that out, or check dim."
        )


def _nothing(input: Tensor, dims: Dims, dtype: torch.dtype) -> Tensor:
    if input.is_complex() and not dtype.is_complex:
        input = input.real
    return input.reshape(_shapes.resized(input.shape, dims, [1] * len(dims))).clone()


def _refuse_empty_rows(op: str, valid: Tensor, dims: Dims) -> None:
    rule = 'keeps too little to pool, and empty="raise". Check the mask, or pass a number as empty.'

    def complaint(at: list[int]) -> Exception:
        free = [dim for dim in range(valid.ndim) if dim not in dims]
        row = [at[dim] for dim in free if dim == free[0] or valid.shape[dim] > 1] or [0]
        return ValueError(f"{op}: row {row[0] if len(row) == 1 else tuple(row)} {rule}")

    _bounds.require(valid, f"{op}: a row {rule}", complaint)


def _on_shards(
    op: str, function: Callable[..., Tensor], arguments: tuple[Any, ...], dims: Dims, keepdim: bool
) -> Tensor:
    input = arguments[0]
    batch = _shapes.batch_dim(input.ndim, dims)
    located: list[tuple[Any, int | None]] = [(input, batch)]
    for name, value in zip(("mask", "lengths", "weights"), arguments[1:], strict=True):
        if value is None:
            located.append((None, None))
            continue
        tensor = _arguments.tensor(op, name, value)
        covered = (
            (batch,) if name == "lengths" else _shapes.mask_dims(tensor.ndim, input.ndim, dims)
        )
        located.append((tensor, covered.index(batch) if batch in covered else None))
    return _sharded.on_shards(function, located, batch if keepdim or batch is None else 0)
