"""The steps that every pool takes around its own arithmetic."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from torchops._core import arguments, bounds, masks, runtime, sharded, tensors
from torchops._core.arguments import Number
from torchops._core.shapes import Dims
from torchops._groups import segments
from torchops._groups.segments import Segments
from torchops._pool import grouping, kernels, operator  # noqa: F401
from torchops._pool import plan as plans
from torchops._pool.grouping import Selection
from torchops._pool.groups import Groups
from torchops._pool.sharded import across_ranks
from torchops._pool.statistics import Answer, Options

Empty: TypeAlias = Number | Literal["raise"]


class Pool(NamedTuple):
    """What is asked of a pool, apart from its tensors."""

    op: str
    statistic: Callable[[Groups, Options], Answer]
    dtype: torch.dtype  # of the result
    wide: torch.dtype  # of sums
    keepdim: bool
    empty: Any
    correction: float = 0
    needs_position: bool = False


def pool(request: Pool, input: Tensor, dim: Any, selection: Selection) -> list[Tensor]:
    """The pooled values and, if they were asked for, their positions."""
    op, keepdim, empty = request.op, request.keepdim, request.empty
    if keepdim is not False:
        arguments.flag(op, "keepdim", keepdim)
    if type(empty) is not int or empty != 0:
        request = request._replace(empty=_checked_empty(op, empty, request.dtype))
    elif keepdim is False and (result := _directly(request, input, dim, selection)) is not None:
        return [result]
    if input.is_nested:
        return _pool_jagged(request, input, dim, selection)
    if keepdim and selection.segments is not None:
        raise ValueError(f"{op}: with segments, dim stays in the result. Leave keepdim out.")
    if sharded.is_sharded(input):
        return _pool_shards(request, input, dim, selection)
    return _finish(request, grouping.of(op, input, dim, selection, request.wide, request.dtype))


def _directly(request: Pool, input: Tensor, dim: Any, selection: Selection) -> Tensor | None:
    """The result of one of ``kernels.DIRECT``, if the call is plain enough for that."""
    mask, lengths, weights, given = selection
    table = None if runtime.is_compiling() else kernels.DIRECT.get(request.statistic)
    if table is None or type(input) is not Tensor or not input.is_cpu:
        return None
    if lengths is not None or weights is not None or given is not None or request.needs_position:
        return None
    if request.dtype != input.dtype or (input.requires_grad and torch.is_grad_enabled()):
        return None
    if mask is not None and (
        type(mask) is not Tensor or mask.is_nested or mask.ndim != 2 or mask.layout != torch.strided
    ):
        return None
    if dim is not None:
        dim = arguments.integers(request.op, "dim", dim)
    plan = plans.of(request.op, input, dim, request.wide, may_round=True, mask=mask)
    kernel = table.choose(plan).run
    if kernel is table.portable.run:
        return None
    if mask is not None and mask.dtype != torch.bool:
        mask = masks.boolean(request.op, mask, plan.device)
    return kernel(input, mask, plan)


def _checked_empty(op: str, empty: Any, dtype: torch.dtype) -> Any:
    if not isinstance(empty, str):
        return arguments.number(op, "empty", empty, dtype)
    arguments.check_choice(op, "empty, if not a number,", empty, ("raise",))
    return empty


def _finish(request: Pool, groups: Groups) -> list[Tensor]:
    """Take the statistic, and give groups without an answer ``empty``."""
    op, statistic, dtype, _, keepdim, empty, correction, needs_position = request
    plan = groups.plan
    if 0 in plan.shape and plan.segments is None:
        values, valid, position = _empty_result(op, groups, dtype, needs_position)
    else:
        is_zero = type(empty) in (int, float) and empty == 0
        values, valid, position = statistic(
            groups, Options(not is_zero, correction, needs_position)
        )
    values = tensors.to(values, dtype)
    if 0 in plan.reduced:
        valid = None
    if valid is not None and isinstance(empty, str):
        _refuse_empty_rows(op, valid, plan.dims if plan.segments is None else ())
    elif valid is not None and not bounds.is_known_true(valid):
        values = tensors.where(valid, values, empty)
        position = None if position is None else torch.where(valid, position, -1)
    results = [values] if position is None else [values, position]
    if plan.segments is not None:
        return [each.contiguous() for each in results]
    if keepdim:
        return results
    dims = plan.dims[0] if len(plan.dims) == 1 else plan.dims
    return [values.squeeze(dims)] if position is None else [each.squeeze(dims) for each in results]


def _empty_result(op: str, groups: Groups, dtype: torch.dtype, needs_position: bool) -> Answer:
    """Any reduction will do, as long as it keeps both tensors in the autograd graph."""
    plans.check_has_positions(op, groups.plan)
    values = groups.input if groups.weights is None else groups.input * groups.weights
    if values.is_complex() and not dtype.is_complex:
        values = values.real
    values = values.reshape(groups.plan.reduced).clone()
    return Answer(
        values, None, torch.zeros_like(values, dtype=torch.int64) if needs_position else None
    )


def _refuse_empty_rows(op: str, valid: Tensor, dims: Dims) -> None:
    noun = "row" if dims else "segment"
    rule = 'keeps too little to pool, and empty="raise". Check the mask, or pass a number as empty.'

    def complaint(at: list[int]) -> Exception:
        free = [dim for dim in range(valid.ndim) if dim not in dims]
        row = [at[dim] for dim in free if (dims and dim == free[0]) or valid.shape[dim] > 1] or [0]
        return ValueError(f"{op}: {noun} {row[0] if len(row) == 1 else tuple(row)} {rule}")

    bounds.require(valid, f"{op}: a {noun} {rule}", complaint)


def _rows(jagged: Any) -> tuple[Tensor, Tensor]:
    offsets, lengths = jagged.offsets(), jagged.lengths()
    return offsets[:-1], offsets.diff() if lengths is None else lengths


def _pool_jagged(request: Pool, input: Any, dim: Any, selection: Selection) -> list[Tensor]:
    """A jagged tensor is a packed batch with its offsets."""
    op, ragged = request.op, runtime.ragged_dim(input)
    if dim is not None and arguments.dims(op, dim, [0] * input.ndim) != (ragged,):
        raise ValueError(
            f"{op}: a jagged input pools over its ragged dim, {ragged}, but dim is {dim}."
        )
    if selection.lengths is not None or selection.segments is not None:
        raise ValueError(f"{op}: a jagged input has its own lengths. Pass no lengths or segments.")

    def packed(name: str, value: Any) -> Any:
        if value is None:
            return None
        message = f"{op}: {name} must be jagged, with the input's offsets and lengths."
        if getattr(value, "layout", None) != torch.jagged:
            raise ValueError(message)
        for ours, theirs in zip(_rows(input), _rows(value), strict=True):
            if ours.shape != theirs.shape or ours.device != theirs.device:
                raise ValueError(message)
            bounds.require(ours == theirs, message, lambda at: ValueError(message))
        return value.values()

    values, offsets, lengths = input.values(), input.offsets(), input.lengths()
    size, starts = values.shape[ragged - 1], offsets[:-1]
    if lengths is None:
        rows = Segments.from_offsets(offsets, size)
    else:
        rows = Segments.from_spans(starts, starts + lengths, size)
    inner = Selection(
        packed("mask", selection.mask), None, packed("weights", selection.weights), rows
    )
    results = pool(request._replace(keepdim=False), values, ragged - 1, inner)
    results = [each.movedim(ragged - 1, 0).contiguous() for each in results]
    if request.needs_position:
        before = starts.view(-1, *[1] * (values.ndim - 1))
        results[1] = (results[1] - before).clamp_min(-1)
    return [each.unsqueeze(ragged) for each in results] if request.keepdim else results


def _pool_shards(request: Pool, input: Tensor, dim: Any, selection: Selection) -> list[Tensor]:
    """Pool a DTensor where it lies. Only its segments' own dims are gathered first."""
    op, given = request.op, grouping.converted(request.op, selection, request.wide)
    mask, lengths, weights = map(sharded.meta, given[:3])
    stand_ins = Selection(mask, lengths, weights, given.segments and given.segments.to("meta"))
    whole = grouping.of(op, sharded.meta(input), dim, stand_ins, request.wide, request.dtype)
    shape, plan = _finish(request, whole)[0].shape, whole.plan
    dims, rank, batch = plan.dims, input.ndim, plans.batch_dim(input.ndim, plan.dims)

    def located(tensor: Any, covered: Any) -> tuple[Any, sharded.DimMap]:
        pairs = [] if tensor is None else enumerate(covered[: tensor.ndim])
        return tensor, {d: k for k, d in pairs if d in free and tensor.shape[k] == input.shape[d]}

    free = range(rank)
    if given.segments is not None:
        free = range(dims[0] + 1, rank)
    operands = [located(input, range(rank)), located(given.lengths, (batch,))]
    for each in (given.mask, given.weights):
        operands.append(
            located(each, () if each is None else plans.mask_dims(each.ndim, rank, dims))
        )
    split = sharded.split_of(operands)
    x = split.local(*operands[0])
    lengths, mask, weights = [t if t is None else split.local(t, own) for t, own in operands[1:]]
    local = Selection(mask, lengths, weights, given.segments)
    if any([each in dims for each in split.dims]):
        groups: Groups = across_ranks(op, request.wide, x, dims, local, split, input.shape)
    else:
        groups = grouping.of(op, x, dims, local, request.wide, request.dtype)
    stays = request.keepdim or given.segments is not None
    kept = [d for d in range(rank) if stays or d not in dims]
    own = {d: k for k, d in enumerate(kept) if d not in dims}
    return [split.whole(each, own, shape) for each in _finish(request, groups)]


def softmax(
    op: str,
    input: Tensor,
    dim: Any,
    selection: Selection,
    log: bool,
    fill: Any,
    dtype: torch.dtype,
    wide: torch.dtype,
) -> Tensor:
    if selection.segments is not None:
        given = segments.checked(op, selection.segments)
        segments.refuse_spans(op, given)
        selection = selection._replace(segments=given)
    elif dim is None:
        dim = -1
    groups = grouping.of(op, input, dim, selection, wide, None)
    if 0 in input.shape:
        shape = [
            0 if n == 0 else size for n, size in zip(input.shape, groups.plan.shape, strict=True)
        ]
        return input.expand(shape).to(dtype, copy=True)
    return kernels.SOFTMAX.choose(groups.plan).run(groups, log, fill, dtype)
