"""The steps that the ops over groups share, apart from the pools: plan once, then run.

Such an op first calls ``plan``, which checks its mask, lengths or segments. It then hands its
arithmetic to ``run``, which works the same for plain tensors and for DTensors.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchops._core import arguments, plan_cache
from torchops._core.arguments import Integer, TensorLike
from torchops._core.dtensors import has_dtensor
from torchops._core.dtype_rules import Dtypes
from torchops._groups import segments, selection
from torchops._groups.local import Grouped
from torchops._groups.plan import Dim
from torchops._groups.segments import Segments
from torchops._groups.selection import Operands
from torchops._reduce.groups import GroupsPlan
from torchops._sharding import groups as sharding


class Selection(NamedTuple):
    """The arguments that say which positions count, as the user gave them."""

    mask: TensorLike | None
    dim: Dim
    lengths: TensorLike | None
    segments: Segments | TensorLike | None


class Call(NamedTuple):
    """A call whose shapes have been checked."""

    plan: GroupsPlan
    operands: Operands


def one_dim(op: str, dim: Integer | None) -> Dim:
    """Check the ``dim`` of an op that follows an order. ``"along"`` stands for its default."""
    return "along" if dim is None else arguments.integer(op, "dim", dim)


def plan(
    op: str,
    input: Tensor,
    chosen: Selection,
    types: Dtypes,
    *,
    weights: Tensor | None = None,
    weights_name: str = "weights",
    takes_spans: bool = False,
) -> Call:
    """Check the shapes of a call.

    Spans may overlap, so only an op that has no result at each position may set ``takes_spans``.
    """
    mask, dim, lengths, ids = chosen
    if isinstance(ids, Segments) and not takes_spans:
        segments.refuse_spans(op, ids)
    operands, options = (input, mask, lengths, ids, weights, None), (op, dim, *types, weights_name)
    planned, converted = plan_cache.lookup(_plan, _convert, operands, options)
    return Call(planned, Operands(*converted))


def _convert(operands: Sequence[Any], op: str, *options: Any) -> Operands:
    _dim, _result_dtype, acc_dtype, _weights_name = options
    return selection.convert(op, acc_dtype, operands)


def _plan(
    operands: Operands, op: str, dim: Dim, result: torch.dtype, acc: torch.dtype, weights_name: str
) -> GroupsPlan:
    return selection.plan_groups(op, operands, dim, Dtypes(result, acc), weights_name=weights_name)


def run(
    call: Call,
    arithmetic: Callable[..., Any],
    *,
    per_group: Mapping[str, Any] | None = None,
    written: Sequence[str] = (),
    needs_whole_groups: bool = False,
    result_dims: Sequence[int | None] | None = None,
) -> Any:
    """Return ``arithmetic(groups, input)``, which also gets ``weights=`` if there are any.

    Args:
        call: What ``plan`` returned.
        arithmetic: It gets plain tensors: for a DTensor, this rank's part.
        per_group: Its other arguments that may be tensors, with a value for each group.
        written: The names in ``per_group`` that it edits in place.
        needs_whole_groups: Whether each group must lie on one rank, as for a sort.
        result_dims: For each dim of the results, the input's dim that it stands for, or None. By
            default, the results have the input's shape.
    """
    (planned, operands), per_group = call, per_group or {}
    apply = partial(_apply, arithmetic, result_dims is None)
    if not (planned.has_dtensors or (per_group and has_dtensor(*per_group.values()))):
        return apply(selection.make_groups(planned, operands), **per_group)
    return sharding.run_on_dtensors(
        planned,
        operands,
        apply,
        range(len(planned.shape)) if result_dims is None else result_dims,
        combines_ranks=not needs_whole_groups,
        per_group=per_group,
        written=written,
    )


def run_across_ranks(
    op: str,
    group: Any,
    input: Tensor,
    plan_call: Callable[[], Call],
    arithmetic: Callable[..., Any],
    *,
    has_bare_ids: bool = False,
) -> Any:
    """Plan and run a call whose groups span the data-parallel ranks of the process ``group``."""
    if has_dtensor(input):
        raise TypeError(
            f"{op}: a DTensor has a mesh of its own. Pass a process group only with plain tensors."
        )
    apply = partial(_apply, arithmetic, True)
    return sharding.run_on_process_group(
        op, group, input, plan_call, apply, has_bare_ids=has_bare_ids
    )


def _apply(
    arithmetic: Callable[..., Any], is_elementwise: bool, grouped: Grouped, **others: Any
) -> Any:
    groups, input, weights = grouped
    # Segments that have no positions were given a spare one, which is dropped here.
    if is_elementwise and 0 in groups.plan.shape:
        input = input.expand(groups.plan.shape)
    if weights is not None:
        others["weights"] = weights
    return arithmetic(groups, input, **others)
