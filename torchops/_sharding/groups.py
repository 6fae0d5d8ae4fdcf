"""The rules of the ops over groups. A dim's label is its number in the input."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from torchops._core import masks, tensors
from torchops._core.shapes import Dims, resized
from torchops._core.sharded import Arguments, Labels, Layout, Split
from torchops._groups.plan import Dtypes, counted_dims, mask_dims
from torchops._groups.selection import converted, plan_groups
from torchops._groups.sharded import Across


def pool(op: str, given: Arguments) -> Layout:
    names = "input", "mask", "lengths", "segments", "weights", "indices"
    operands = converted(op, torch.float32, [given.get(name) for name in names])
    if operands.indices is not None:
        raise TypeError(f"{op}: with indices, input must be a plain dense tensor.")
    last = op == "masked_entropy" and given["dim"] is operands.segments is None
    plan = plan_groups(op, operands, -1 if last else given["dim"], Dtypes(*[torch.float32] * 2))
    given.update(
        {n: t for n, t in zip(names, operands, strict=True) if t is not None}, dim=plan.dims
    )
    rank, dims = len(plan.shape), plan.dims
    labels: Labels = [None if plan.segmented and d <= dims[0] else d for d in range(rank)]
    arguments = {"input": labels}
    for name in ("mask", "weights"):
        if given.get(name) is not None:
            arguments[name] = [labels[d] for d in mask_dims(given[name].ndim, rank, dims)]
    if operands.lengths is not None:
        batch = counted_dims(operands.lengths.shape, rank, dims)[0]
        arguments["lengths"] = [batch, None][: operands.lengths.ndim]
    kept = plan.segmented or given["keepdim"]
    result = [None if d in dims else labels[d] for d in range(rank) if kept or d not in dims]
    return Layout(arguments, [result], partial(_run, dims))


def _run(dims: Dims, function: Callable[..., Any], own: Arguments, split: Split) -> Any:
    if not any([split.splits(dim) for dim in dims]):
        return function(**own)
    input, mask, lengths, op = own["input"], own["mask"], own["lengths"], function.__name__
    if mask is not None:
        covered = mask_dims(mask.ndim, input.ndim, dims)
        shape = [mask.shape[covered.index(d)] if d in covered else 1 for d in range(input.ndim)]
        mask = masks.boolean(op, mask, input.device).view(shape)
    if lengths is not None:
        batch, counted = counted_dims(lengths.shape, input.ndim, dims)
        columns = lengths.reshape(lengths.shape[0] if lengths.ndim else 1, len(counted))
        for column, dim in enumerate(counted):
            ends = masks.check_lengths(op, columns, split.sizes[dim], column) - split.start(dim)
            ends = ends.view([len(ends) if d == batch else 1 for d in range(input.ndim)])
            inside = tensors.steps(input.ndim, dim, input.shape[dim], input.device) < ends
            mask = inside if mask is None else mask & inside
    sizes = [input.shape[dim] for dim in dims]
    if 0 in sizes:
        shape = [1] * input.ndim if mask is None else list(mask.shape)  # which counts have too
        mask = input.new_zeros(resized(shape, dims, [1] * len(dims)), dtype=torch.bool)
        for name in [name for name in ("input", "weights") if own.get(name) is not None]:
            covered = mask_dims(own[name].ndim, input.ndim, dims)
            empty = [k for k, d in enumerate(covered) if d in dims and own[name].shape[k] == 0]
            own[name] = tensors.with_spare(own[name], empty)
    starts, whole = [split.start(dim) for dim in dims], [split.sizes[dim] for dim in dims]
    across = Across(mask, split.ranks(*dims), starts, sizes, whole)
    return function(**{**own, "mask": across, "lengths": None})
