"""The steps that every pool takes around its own arithmetic."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from torchops._core import arguments, bounds, sharded, tensors
from torchops._core.arguments import Number
from torchops._core.results import ValuesIndices
from torchops._core.shapes import Dims
from torchops._groups import operator, unmasked  # noqa: F401
from torchops._groups.groups import Groups
from torchops._groups.jagged import pool_jagged
from torchops._groups.plan import check_has_positions
from torchops._groups.selection import Dtypes, Selection, make_groups
from torchops._groups.sharded import pool_shards

Empty: TypeAlias = Number | Literal["raise"]

# A statistic's values with the pooled dims kept; which groups have an answer, or None if those that
# keep nothing hold 0; and the positions, if it was asked for them. A group without an answer holds
# anything, and passes no NaN to a gradient.
Answer: TypeAlias = tuple[Tensor, Tensor | None, Tensor | None]


class Pool(NamedTuple):
    """What is asked of a pool, apart from its tensors."""

    op: str
    statistic: Callable[[Groups, Tensor, Any], Answer]  # of the groups, the input and the weights
    dtypes: Dtypes
    keepdim: bool
    empty: Any
    return_indices: bool = False
    lazy: bool = False  # whether the statistic only reduces and picks, so needs no gathered tensor
    how: str = ""  # the reduction that the statistic comes down to without weights, if there is one


def pool(request: Pool, input: Tensor, selection: Selection) -> Any:
    """The pooled values or, with ``return_indices``, those and their positions."""
    op, _, types, keepdim, empty, return_indices, lazy, how = request
    if keepdim is not False:
        arguments.flag(op, "keepdim", keepdim)
        if selection.segments is not None:
            raise ValueError(f"{op}: with segments, dim stays in the result. Leave keepdim out.")
    if type(empty) is not int or empty != 0:
        request = request._replace(empty=checked_empty(op, empty, types[0]))
    mask, dim, lengths, segments, weights, indices = selection
    whole = how and mask is lengths is segments is weights is indices is None
    if whole and type(input) is Tensor:
        values = unmasked.pool(op, how, input, dim, types, keepdim)
        if values is not None:
            return values
    if type(input) is Tensor or not (input.is_nested or sharded.is_sharded(input)):
        results = _finish(request, *make_groups(op, input, selection, types, lazy))
    elif indices is not None:
        raise TypeError(f"{op}: with indices, input must be a plain dense tensor.")
    elif input.is_nested:

        def packed(values: Tensor, inner: Selection) -> list[Tensor]:
            return _finish(request, *make_groups(op, values, inner, types, lazy))

        results = pool_jagged(op, packed, input, selection, keepdim)
    else:
        results = pool_shards(op, types, partial(_finish, request), input, selection)
    return ValuesIndices(*results) if return_indices else results[0]


def checked_empty(op: str, empty: Any, dtype: torch.dtype) -> Any:
    if not isinstance(empty, str):
        return arguments.number(op, "empty", empty, dtype)
    arguments.check_choice(op, "empty, if not a number,", empty, ("raise",))
    return empty


def _finish(request: Pool, groups: Groups, input: Tensor, weights: Tensor | None) -> list[Tensor]:
    """Take the statistic, and give groups without an answer ``empty``."""
    op, statistic, (dtype, _), keepdim, empty, _, _, _ = request
    plan, segmented = groups.plan, groups.slots_shape is not None
    if 0 in plan.shape and not segmented:
        values, valid, position = _of_nothing(request, groups, input, weights)
    else:
        values, valid, position = statistic(groups, input, weights)
    if values.dtype != dtype:
        values = values.to(dtype)
    if valid is None and (isinstance(empty, str) or empty != 0):
        valid = groups.nonempty()
    if valid is not None and 0 not in plan.reduced:
        if isinstance(empty, str):
            refuse_empty_rows(op, valid, () if segmented else plan.dims)
        elif not bounds.is_known_true(valid):
            values = tensors.where(valid, values, empty)
            position = None if position is None else torch.where(valid, position, -1)
    results = [values] if position is None else [values, position]
    if segmented or keepdim:
        return [each.contiguous() for each in results] if segmented else results
    dims = plan.dims[0] if len(plan.dims) == 1 else plan.dims
    if position is None and plan.route == "cpu" and not plan.grad:
        return [values.squeeze_(dims)]  # a microsecond sooner than a view
    return [each.squeeze(dims) for each in results]


def _of_nothing(request: Pool, groups: Groups, input: Tensor, weights: Tensor | None) -> Answer:
    """Any reduction will do, as long as it keeps both tensors in the autograd graph."""
    check_has_positions(request.op, groups.plan)
    values = input if weights is None else input * weights
    if values.is_complex() and not request.dtypes[0].is_complex:
        values = values.real
    values = values.reshape(groups.plan.reduced).clone()
    position = torch.zeros_like(values, dtype=torch.int64) if request.return_indices else None
    return values, None, position


def refuse_empty_rows(op: str, valid: Tensor, dims: Dims) -> None:
    noun = "row" if dims else "segment"
    rule = 'keeps too little to pool, and empty="raise". Check the mask, or pass a number as empty.'

    def complaint(at: list[int]) -> Exception:
        free = [dim for dim in range(valid.ndim) if dim not in dims]
        row = [at[dim] for dim in free if (dims and dim == free[0]) or valid.shape[dim] > 1] or [0]
        return ValueError(f"{op}: {noun} {row[0] if len(row) == 1 else tuple(row)} {rule}")

    bounds.require(valid, f"{op}: a {noun} {rule}", complaint)


def or_one(values: Tensor, valid: Tensor) -> Tensor:
    """A divisor that is safe for groups that are not ``valid``."""
    return values if bounds.is_known_true(valid) else values.masked_fill(~valid, 1)
