"""The steps that every pool takes around its own statistic.

A pool is its public function and one *statistic*, which the function passes to ``pool``. The
statistic is written on ``Groups``, so it serves masks, lengths, segments, indices, jagged tensors
and DTensors alike. ``global_logsumexp_pool`` is a short example.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from torchops._core import arguments, bounds, plan_cache, tensors
from torchops._core.arguments import Integer, Integers, Number, Scalar, TensorLike
from torchops._core.dtype_rules import DtypeRule
from torchops._core.plain_rows import refuse_plain_positions
from torchops._core.results import ValuesIndices
from torchops._core.shapes import Dims
from torchops._groups import selection
from torchops._groups.local import Grouped
from torchops._groups.plan import check_has_positions
from torchops._groups.segments import Segments
from torchops._groups.selection import Operands
from torchops._pools.jagged import pool_jagged
from torchops._pools.shortcuts import SHORTCUTS
from torchops._reduce.groups import GroupsPlan
from torchops._sharding.groups import run_on_dtensors

Empty: TypeAlias = Number | Literal["raise"]


class Pooled(NamedTuple):
    """What a statistic returns. Its tensors keep the pooled dims, with size 1 or one a segment."""

    # A group that is not valid may hold anything here, but must pass no NaN to a gradient.
    values: Tensor
    # Which groups have a result. Leave it out if empty groups already hold 0: `pool` then finds
    # them itself, and only if `empty` is something else.
    valid: Tensor | None = None
    positions: Tensor | None = None  # Where each value came from, with return_indices.


def pool(
    op: str,
    statistic: Callable[..., Pooled],
    dtype_rule: DtypeRule,
    input: Tensor,
    mask: TensorLike | None,
    *,
    dim: Integers | None,
    lengths: TensorLike | None,
    segments: Segments | TensorLike | None,
    keepdim: bool,
    empty: Empty,
    weights: TensorLike | None = None,
    indices: TensorLike | None = None,
    batch_dims: Integer = 0,
    dtype: torch.dtype | None = None,
    sparse_grad: bool = False,
    return_indices: bool = False,
    shortcut_name: str = "",
    needs_whole_groups: bool = False,
    leading_shape: tuple[int, ...] = (),
    tensor_options: dict[str, Any] | None = None,
) -> Any:
    """Check a pool's arguments, take its statistic, and give groups without a result ``empty``.

    The arguments from ``input`` to ``return_indices`` are the public function's own.

    Args:
        op: The public function's name, for messages.
        statistic: Is called as ``statistic(groups, input)``. It also gets ``weights=`` if there
            are any, and ``tensor_options`` by name.
        dtype_rule: One of the functions in ``dtype_rules``.
        shortcut_name: The job's name in ``shortcuts.py``. A statistic that has one may read the
            input only through ``groups.reduce`` and ``groups.pick``, so that ``indices`` need no
            gathered tensor.
        needs_whole_groups: Whether each group must lie on one rank, as for a sort.
        leading_shape: The sizes of dims that the statistic puts in front of the input's.
        tensor_options: The statistic's own arguments that may be tensors, which need a gradient
            from every rank.
    """
    operands: Sequence[Any] = input, mask, lengths, segments, weights, indices
    options = dtype, dim, batch_dims, keepdim, empty, sparse_grad, return_indices, shortcut_name
    is_jagged = getattr(input, "is_nested", False)
    if not is_jagged:
        plan, operands = plan_cache.lookup(_plan, _convert, operands, (op, dtype_rule, *options))
        # A shortcut does the whole pool in a few operator calls, or returns None.
        result = SHORTCUTS.run(plan, plan, operands[0], operands[1]) if plan.kind else None
        if result is not None:
            return result

    take_statistic = partial(_take_statistic, statistic, leading_shape, return_indices)
    extras = tensor_options or {}
    if is_jagged:
        dtype_rule(op, input, dtype)

        def pool_packed(packed: Operands, packed_dim: int) -> Any:
            options = dtype, packed_dim, batch_dims, False, empty, sparse_grad, return_indices, ""
            plan, operands = plan_cache.lookup(_plan, _convert, packed, (op, dtype_rule, *options))
            return take_statistic(selection.make_groups(plan, operands), **extras)

        keepdim = arguments.flag(op, "keepdim", keepdim)
        return pool_jagged(op, pool_packed, operands, dim, keepdim, len(leading_shape))
    if not plan.has_dtensors:
        return take_statistic(selection.make_groups(plan, operands), **extras)

    operands, count = Operands._make(operands), plan.table_batch_dims
    if operands.indices is not None:
        refuse_plain_positions(op, "indices", indices, operands.indices.shape[:count], input)
    kept = [None if dim in plan.dims else dim for dim in range(len(plan.shape))]
    kept = kept if plan.keepdim or plan.segmented else [dim for dim in kept if dim is not None]
    return run_on_dtensors(
        plan,
        operands,
        take_statistic,
        [*[None] * len(leading_shape), *kept],
        combines_ranks=not needs_whole_groups,
        splits_table=shortcut_name in ("sum", "mean"),
        replicated=extras,
    )


def _convert(
    operands: Sequence[Any], op: str, dtype_rule: DtypeRule, dtype: torch.dtype | None, *_: Any
) -> Operands:
    return selection.convert(op, dtype_rule(op, operands[0], dtype).acc, operands)


def _plan(
    operands: Operands,
    op: str,
    dtype_rule: DtypeRule,
    dtype: torch.dtype | None,
    dim: Integers | None,
    batch_dims: Integer,
    keepdim: bool,
    empty: Empty,
    sparse_grad: bool,
    return_indices: bool,
    shortcut_name: str,
) -> GroupsPlan:
    """Check everything about a pool that does not depend on its tensors' values."""
    input, mask, lengths, segments, weights, indices = operands
    arguments.flag(op, "return_indices", return_indices)
    if arguments.flag(op, "keepdim", keepdim) and segments is not None:
        raise ValueError(f"{op}: with segments, dim stays in the result. Leave keepdim out.")
    if arguments.flag(op, "sparse_grad", sparse_grad) and indices is None:
        raise ValueError(
            f"{op}: sparse_grad is for a table that is read at indices. Pass them, or leave it out."
        )
    types = dtype_rule(op, input, dtype)
    plan = selection.plan_groups(op, operands, dim, types, batch_dims=batch_dims)
    if sparse_grad:
        _check_sparse_grad(plan)
    plan.empty = checked_empty(op, empty, plan.result_dtype)
    if not plan.segmented:
        check_has_positions(plan)
    plan.keepdim, plan.skips_gather = keepdim, bool(shortcut_name)
    plan.sparse_grad = sparse_grad and input.shape[0] > 0
    has_only_a_mask = lengths is None and segments is None and weights is None and indices is None
    if has_only_a_mask and not return_indices and (mask is None or mask.ndim == 2):
        plan.kind = shortcut_name
    return plan


def _check_sparse_grad(plan: GroupsPlan) -> None:
    if plan.has_dtensors:
        reason = "a DTensor has no sparse gradient"
    elif plan.route == "traced":
        reason = "sparse_grad is for eager mode, and not for graphs or torch.func"
    elif plan.table_batch_dims:
        reason = "sparse_grad is for one table that all rows share, and not for batch_dims"
    else:
        return
    raise ValueError(f"{plan.op}: {reason}. Leave sparse_grad out.")


def checked_empty(op: str, empty: Empty, dtype: torch.dtype) -> Scalar | str:
    """Return ``empty`` as a number that ``dtype`` holds, or as ``"raise"``."""
    if not isinstance(empty, str):
        return arguments.number(op, "empty", empty, dtype)
    arguments.check_choice(op, "empty, if not a number,", empty, ("raise",))
    return empty


def _take_statistic(
    statistic: Callable[..., Pooled],
    leading_shape: tuple[int, ...],
    return_indices: bool,
    grouped: Grouped,
    **extras: Any,
) -> Tensor | ValuesIndices:
    """Take the statistic, fill in ``empty``, and drop the pooled dims."""
    (groups, input, weights), plan = grouped, grouped.groups.plan
    if 0 in plan.shape and not plan.segmented:
        values, valid, positions = _of_empty_batch(grouped, leading_shape, return_indices, extras)
    elif weights is None:
        values, valid, positions = statistic(groups, input, **extras)
    else:
        values, valid, positions = statistic(groups, input, weights=weights, **extras)
    values, empty = tensors.to(values, plan.result_dtype), plan.empty

    if valid is None and (isinstance(empty, str) or empty != 0):
        valid = groups.nonempty()
    if valid is not None and 0 not in plan.reduced_shape:
        if isinstance(empty, str):
            refuse_empty_rows(plan.op, valid, () if plan.segmented else plan.dims)
        elif not bounds.is_known_true(valid):
            values = tensors.where(valid, values, empty)
            positions = None if positions is None else torch.where(valid, positions, -1)

    if plan.segmented:
        values = values.contiguous()
        positions = None if positions is None else positions.contiguous()
    elif not plan.keepdim:
        dims: Any = tuple([dim + len(leading_shape) for dim in plan.dims])
        dims = dims[0] if len(dims) == 1 else dims
        values = values.squeeze(dims)
        positions = None if positions is None else positions.squeeze(dims)
    return values if positions is None else ValuesIndices(values, positions)


def _of_empty_batch(
    grouped: Grouped, leading_shape: tuple[int, ...], return_indices: bool, extras: dict[str, Any]
) -> Pooled:
    """Return an empty result that keeps every tensor in the autograd graph."""
    (groups, input, weights), plan = grouped, grouped.groups.plan
    values = input if weights is None else input * weights
    if values.is_complex() and not plan.result_dtype.is_complex:
        values = values.real
    values = values.reshape(*leading_shape, *groups.plan.reduced_shape).clone()
    for option in extras.values():
        if isinstance(option, Tensor) and option.is_floating_point() and values.is_floating_point():
            values = values + option.sum().to(values)
    if weights is not None or not plan.skips_gather:  # The pools that only add or pick are linear.
        values = tensors.nonlinear_empty(values, values.dtype)
    positions = torch.zeros_like(values, dtype=torch.int64) if return_indices else None
    return Pooled(values, positions=positions)


def refuse_empty_rows(op: str, valid: Tensor, dims: Dims) -> None:
    """Fail unless every group is ``valid``. ``dims`` are the pooled dims, or none for segments."""
    noun = "row" if dims else "segment"
    rule = 'keeps too little to pool, and empty="raise". Check the mask, or pass a number as empty.'

    def make_error(at: list[int]) -> Exception:
        free = [dim for dim in range(valid.ndim) if dim not in dims]
        row = [at[dim] for dim in free if (dims and dim == free[0]) or valid.shape[dim] > 1] or [0]
        return ValueError(f"{op}: {noun} {row[0] if len(row) == 1 else tuple(row)} {rule}")

    bounds.require(valid, f"{op}: a {noun} {rule}", make_error)
