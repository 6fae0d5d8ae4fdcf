"""The steps that every pool takes around its own arithmetic."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from torchops._core import arguments, bounds, steps, tensors
from torchops._core.arguments import Number, Scalar
from torchops._core.dtype_rules import Dtypes
from torchops._core.results import ValuesIndices
from torchops._core.shapes import Dims
from torchops._groups.plan import check_has_positions
from torchops._groups.selection import Operands, converted, grouped, plan_groups
from torchops._pools import shortcuts
from torchops._pools.jagged import pool_jagged
from torchops._reduce.groups import Groups, Plan

Empty: TypeAlias = Number | Literal["raise"]

# A statistic's values with the pooled dims kept; which groups have an answer, or None if those that
# keep nothing hold 0; and the positions, if it was asked for them. A group without an answer holds
# anything, and passes no NaN to a gradient.
Answer: TypeAlias = tuple[Tensor, Tensor | None, Tensor | None]


class Request(NamedTuple):
    """What a pool makes of its own options."""

    statistic: Callable[..., Answer]  # of the groups, the input and the weights
    dtypes: Dtypes
    # Its name, if it only reduces and picks. It then needs no gathered tensor, and has shortcuts.
    simple: str = ""
    return_indices: bool = False
    sparse: bool = False
    leading: tuple[int, ...] = ()  # dims that the result has in front of the input's


def pool(op: str) -> Callable[[Callable[..., Request]], steps.Call[Any]]:
    """Make a pool of ``ask(op, input, whether there are weights, *options)``.

    Call it with the six tensors of ``Operands``, and then ``dim, keepdim, empty, *options``.
    """
    return lambda ask: steps.cached(partial(_prepare, op, ask), partial(_convert, op, ask))


def _convert(
    op: str, ask: Callable[..., Request], given: Sequence[Any], *options: object
) -> Operands:
    raw = Operands(*given)
    request = ask(op, raw.input, raw.weights is not None, *options[3:])
    return raw if raw.input.is_nested else converted(op, request.dtypes.acc, given)


def _prepare(op: str, ask: Callable[..., Request], given: Operands, *options: Any) -> Callable:
    dim, keepdim, empty, *own = options
    request = ask(op, given.input, given.weights is not None, *own)
    if arguments.flag(op, "keepdim", keepdim) and given.segments is not None:
        raise ValueError(f"{op}: with segments, dim stays in the result. Leave keepdim out.")
    if arguments.flag(op, "sparse_grad", request.sparse) and given.indices is None:
        raise ValueError(
            f"{op}: sparse_grad is for a table that is read at indices. Pass them, or leave it out."
        )
    if given.input.is_nested:

        def packed(raw: Operands, along: int) -> object:
            inner = _convert(op, ask, raw, *options)
            return _prepare(op, ask, inner, along, False, empty, *own)(inner)

        return partial(pool_jagged, op, packed, dim, keepdim, len(request.leading))
    plan = plan_groups(op, given, dim, request.dtypes)
    if request.sparse and plan.route == "traced":
        raise ValueError(
            f"{op}: sparse_grad is for eager mode, and not for graphs or torch.func. Leave it out."
        )
    plan.lazy, plan.keepdim = bool(request.simple), keepdim
    plan.sparse = request.sparse and given.input.shape[0] > 0
    plain = given.lengths is given.segments is given.weights is given.indices is None
    plain = plain and not plan.across
    if plain and not request.return_indices and getattr(given.mask, "ndim", 2) == 2:
        plan.kind = request.simple
    by_groups = partial(_by_groups, request, checked_empty(op, empty, plan.result_dtype))
    return partial(shortcuts.TABLE.run, plan, plan, by_groups)


def checked_empty(op: str, empty: Empty, dtype: torch.dtype) -> Scalar | str:
    if not isinstance(empty, str):
        return arguments.number(op, "empty", empty, dtype)
    arguments.check_choice(op, "empty, if not a number,", empty, ("raise",))
    return empty


def _by_groups(request: Request, empty: Scalar | str, plan: Plan, given: Operands) -> object:
    """Take the statistic, and give groups without an answer ``empty``."""
    groups, input, weights = grouped(plan, given)
    if 0 in plan.shape and not plan.segmented:
        values, valid, position = _of_nothing(request, groups, input, weights)
    else:
        values, valid, position = request.statistic(groups, input, weights)
    if values.dtype != plan.result_dtype:
        values = values.to(plan.result_dtype)
    if valid is None and (isinstance(empty, str) or empty != 0):
        valid = groups.nonempty()
    if valid is not None and 0 not in plan.reduced:
        if isinstance(empty, str):
            refuse_empty_rows(plan.op, valid, () if plan.segmented else plan.dims)
        elif not bounds.is_known_true(valid):
            values = tensors.where(valid, values, empty)
            position = None if position is None else torch.where(valid, position, -1)
    if plan.segmented:
        values, position = values.contiguous(), None if position is None else position.contiguous()
    elif not plan.keepdim:
        dims: Any = tuple([dim + len(request.leading) for dim in plan.dims])
        dims = dims[0] if len(dims) == 1 else dims
        values = values.squeeze(dims)
        position = None if position is None else position.squeeze(dims)
    return values if position is None else ValuesIndices(values, position)


def _of_nothing(request: Request, groups: Groups, input: Tensor, weights: Tensor | None) -> Answer:
    """Any reduction will do, as long as it keeps both tensors in the autograd graph."""
    check_has_positions(groups.plan)
    values = input if weights is None else input * weights
    if values.is_complex() and not request.dtypes.result.is_complex:
        values = values.real
    values = values.reshape(*request.leading, *groups.plan.reduced).clone()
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
