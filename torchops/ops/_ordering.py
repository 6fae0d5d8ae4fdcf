"""Ops that rearrange each row's or segment's kept values: flip, sort and forward fill."""

from functools import partial

import torch
from torch import Tensor

from torchops._core import arguments, dtype_rules, tensors
from torchops._core.arguments import Integer, Number, Scalar, TensorLike
from torchops._core.public import public
from torchops._core.results import ValuesIndices
from torchops._groups.segments import Segments
from torchops._reduce.groups import Groups
from torchops._sequences import order
from torchops.ops import _groupwise as groupwise
from torchops.ops._groupwise import Selection


def _plan(
    op: str, input: Tensor, selection: Selection, fill_value: Number
) -> tuple[groupwise.Call, Scalar]:
    """Check the arguments that these ops share, and return the call and its fill value."""
    arguments.check_dense(op, "input", input)
    fill = arguments.number(op, "fill_value", fill_value, input.dtype)
    return groupwise.plan(op, input, selection, dtype_rules.unchanged(op, input)), fill


@public()
def masked_flip(
    input: Tensor,
    mask: TensorLike | None = None,
    *,
    dim: Integer | None = None,
    lengths: TensorLike | None = None,
    segments: Segments | TensorLike | None = None,
    fill_value: Number = 0,
) -> Tensor:
    """Reverse each row's or segment's kept values, as for the backward half of a recurrent model.

    Of ``n`` kept positions, the one of rank ``r`` takes the value of rank ``n - 1 - r``. Where
    nothing is kept, the result is ``fill_value``. ``input`` may have any dtype; the other arguments
    are those of :func:`masked_cumsum`.

    Example:
        >>> torchops.masked_flip(torch.tensor([[1, 2, 3], [4, 5, 9]]), lengths=[3, 2])
        tensor([[3, 2, 1],
                [5, 4, 0]])
    """
    op = "masked_flip"
    selection = Selection(mask, groupwise.one_dim(op, dim), lengths, segments)
    call, fill = _plan(op, input, selection, fill_value)
    return groupwise.run(call, partial(_flip, fill), needs_whole_groups=True)


def _flip(fill: Scalar, groups: Groups, input: Tensor) -> Tensor:
    if 0 in input.shape:
        return input.clone()
    moves = order.Order.of(groups)
    (places, ranks), last = moves.ranks(), input.shape[moves.dim] - 1
    mirrored = torch.add(places + groups.broadcast(groups.count() - 1), ranks, alpha=-2)
    sources = mirrored.clamp(0, last)
    if moves.sequence is not None:
        sources = tensors.take(moves.sequence, (sources,), moves.dim)
    return groups.fill(tensors.take(input, (sources,), moves.dim), fill)


@public()
def masked_sort(
    input: Tensor,
    mask: TensorLike | None = None,
    *,
    dim: Integer | None = None,
    lengths: TensorLike | None = None,
    segments: Segments | TensorLike | None = None,
    descending: bool = False,
    fill_value: Number = 0,
) -> ValuesIndices:
    """Sort each row's or segment's kept values, onto its own kept positions.

    It is stable, and NaN is the largest value, as in ``torch.sort``. ``input`` is floating, integer
    or bool; the other arguments are those of :func:`masked_cumsum`.

    Returns:
        The named tuple ``(values, indices)``, in the input's shape. The indices count along ``dim``
        of ``input``. Where nothing is kept, they are -1 and the values are ``fill_value``.

    Example:
        >>> torchops.masked_sort(torch.tensor([7, 9, 3, 8, 5]), segments=[0, 1, 0, 1, -1])
        ValuesIndices(values=tensor([3, 8, 7, 9, 0]), indices=tensor([ 2,  3,  0,  1, -1]))
    """
    op = "masked_sort"
    selection = Selection(mask, groupwise.one_dim(op, dim), lengths, segments)
    call, fill = _plan(op, input, selection, fill_value)
    arguments.check_comparable(op, input.dtype)
    arguments.flag(op, "descending", descending)
    return groupwise.run(call, partial(_sort, descending, fill), needs_whole_groups=True)


def _sort(descending: bool, fill: Scalar, groups: Groups, input: Tensor) -> ValuesIndices:
    if 0 in input.shape:
        return ValuesIndices(input.clone(), torch.zeros_like(input, dtype=torch.int64))
    (along,), sources = groups.plan.dims, groups.ranked(input.detach(), descending)
    if groups.plan.segmented or groups.mask() is not None:
        places = groups.broadcast(order.starts(groups)) + order.Order.of(groups).ranks()[1]
        sources = tensors.take(sources, (places.clamp(0, input.shape[along] - 1),), along)
    values = groups.fill(tensors.take(input, (sources,), along), fill)
    indices = sources.clone() if groups.mask() is None else groups.fill(sources, -1)
    return ValuesIndices(values, indices)


@public()
def forward_fill(
    input: Tensor,
    mask: TensorLike,
    *,
    dim: Integer | None = None,
    segments: Segments | TensorLike | None = None,
    reverse: bool = False,
    fill_value: Number = 0,
) -> Tensor:
    """Give every position the nearest kept value at or before it, as for gaps in a time series.

    With ``reverse``, it is the nearest at or after it. Nothing crosses into another row or segment:
    where there is no such value, and at a position in no segment, the result is ``fill_value``.
    ``input`` may have any dtype; the other arguments are those of :func:`masked_cumsum`.

    Example:
        >>> x = torch.tensor([torch.nan, 1.0, torch.nan, torch.nan, 4.0])
        >>> torchops.forward_fill(x, ~x.isnan())
        tensor([0., 1., 1., 1., 4.])
    """
    op = "forward_fill"
    if mask is None:
        raise TypeError(f"{op}: mask is None. Mark the values that exist, as ~input.isnan() does.")
    selection = Selection(mask, groupwise.one_dim(op, dim), None, segments)
    call, fill = _plan(op, input, selection, fill_value)
    arguments.flag(op, "reverse", reverse)
    return groupwise.run(call, partial(_fill_gaps, reverse, fill))


def _fill_gaps(reverse: bool, fill: Scalar, groups: Groups, input: Tensor) -> Tensor:
    return input.clone() if 0 in input.shape else groups.nearest(input, reverse, fill)
