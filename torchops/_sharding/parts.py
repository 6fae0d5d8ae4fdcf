"""Calling an op on one rank's part of the grouped dims."""

from typing import Any

import torch
from torch import Tensor

from torchops._core import arguments, bounds, masks, shapes, tensors
from torchops._core.ranks import Ranks
from torchops._core.shapes import Dims
from torchops._core.sharded import Arguments, Function
from torchops._core.split import Split
from torchops._groups import segments
from torchops._groups.plan import mask_dims
from torchops._groups.sharded import Across


def lined_up(op: str, input: Tensor, mask: Tensor, covered: Dims, ranks: Ranks) -> Tensor:
    """A mask of the dims ``covered``, as bools of the input's rank."""
    checking = Ranks(()) if mask.dtype in (torch.bool, torch.uint8) else ranks
    keep = checking.together(op, input, lambda: masks.boolean(op, mask, input.device))
    return keep.view(shapes.resized([1] * input.ndim, covered, mask.shape))


def mask_of_lengths(
    op: str, input: Tensor, lengths: Tensor, batch: int | None, counted: Dims, split: Split
) -> Tensor | None:
    flat, mask = len(counted) == 1 and lengths.ndim < 2, None
    shape = [split.sizes.get(dim, size) for dim, size in enumerate(input.shape)]
    dims = counted if batch == 0 else ()
    for column, dim in enumerate(counted):
        ends = masks.check_lengths(
            op, lengths, shape[dim], None if flat else column, shape=shape, dims=dims
        )
        ends = arguments.on_device(op, "lengths", ends, input.device) - split.extent(dim)[0]
        ends = ends.view([ends.numel() if d == batch else 1 for d in range(input.ndim)])
        mask = bounds.both(
            mask, tensors.steps(input.ndim, dim, input.shape[dim], ends.device) < ends
        )
    return mask


def across(mask: Tensor | None, dims: Dims, split: Split) -> Across:
    extents, sizes = [split.extent(dim) for dim in dims], [split.sizes[dim] for dim in dims]
    starts, own = [each[0] for each in extents], [each[1] for each in extents]
    return Across(mask, split.ranks(*dims), starts, own, sizes)


def call(function: Function, own: Arguments, dims: Dims, across: Across, elementwise: bool) -> Any:
    """A rank with no positions takes part with one of padding."""
    input, own = own["input"], {name: each for name, each in own.items() if name != "lengths"}
    empty = [dim for dim in dims if input.shape[dim] == 0]
    if not empty:
        return function(**{**own, "mask": across})
    for name in ("input", "weights", "discount"):
        if isinstance(own.get(name), Tensor):
            covered = mask_dims(own[name].ndim, input.ndim, dims)
            spare = [k for k, d in enumerate(covered) if d in empty and own[name].shape[k] == 0]
            own[name] = tensors.with_spare(own[name], spare)
    if own.get("segments") is not None:
        own["segments"] = segments.with_spare(own["segments"])
    shape = [1] * input.ndim if across.mask is None else across.mask.shape  # which counts have too
    nothing = input.new_zeros(shapes.resized(shape, dims, [1] * len(dims)), dtype=torch.bool)
    result = function(**{**own, "mask": across._replace(mask=nothing)})
    for dim in empty if elementwise else ():
        result = result.narrow(dim, 0, 0)
    return result
