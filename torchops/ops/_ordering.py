"""Ops that rearrange each row's or segment's kept values: flip, sort and forward fill."""

from functools import partial

import torch
from torch import Tensor

from torchops._core import arguments, checks, dtype_rules, tensors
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
    checks.check_dense(op, "input", input)
    fill = arguments.number(op, "fill_value", fill_value, input.dtype)
    return groupwise.plan(op, input, selection, dtype_rules.unchanged(op, input)), fill


@public
def masked_flip(
    input: Tensor,
    mask: TensorLike | None = None,
    *,
    dim: Integer | None = None,
    lengths: TensorLike | None = None,
    segments: Segments | TensorLike | None = None,
    fill_value: Number = 0,
) -> Tensor:
    """Reverse the values of each row, leaving its padding where it is.

    The backward half of a recurrent model needs this. ``(B, T)`` gives ``(B, T)``. With right
    padding, ``result[b, t] = input[b, lengths[b] - 1 - t]``. With any mask, the first kept position
    takes the last kept value, and so on.

    Args:
        input: The padded batch, such as ``(B, T)`` or ``(B, T, C)``. It may have any dtype.
        mask: ``True`` or 1 for data, and ``False`` or 0 for padding. Usually ``(B, T)``; see
            :ref:`masks` for other shapes. By default, every position is kept.
        dim: The one dim to reverse along. By default it is 1, or 0 for a vector, or the dim that
            ``segments`` divide.
        lengths: In place of ``mask``, for right padding: how many positions each row keeps,
            ``(B,)``. Default: ``None``.
        segments: For a packed batch: each position's segment id, such as ``(N,)`` for ``(N, C)``,
            or a :class:`~torchops.Segments` other than spans. Each segment is reversed apart. See
            :ref:`segments-concept`. Default: ``None``.
        fill_value: The result in the padding. Default: 0.

    Returns:
        The reversed values, in the input's shape and dtype.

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
    """Reverse each group's kept values, and put ``fill`` in the padding.

    A *place* is an index into the dim once each group's kept positions lie side by side.
    """
    if 0 in input.shape:
        return input.clone()
    group_order = order.Order.of(groups)
    dim = group_order.dim
    places, ranks = group_order.ranks()
    # The group begins at `place - rank`, and the mirror image lies `count - 1 - rank` after that.
    mirrored_places = torch.add(places + groups.broadcast(groups.count() - 1), ranks, alpha=-2)
    sources = mirrored_places.clamp(0, input.shape[dim] - 1)
    if group_order.sequence is not None:
        sources = tensors.take(group_order.sequence, (sources,), dim)
    return groups.fill(tensors.take(input, (sources,), dim), fill)


@public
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
    """Sort the values of each row, leaving its padding where it is.

    ``(B, T)`` gives values and indices ``(B, T)``, where ``values[b, t] = input[b, indices[b, t]]``
    at each kept ``t``. The sort is stable, and NaN is the largest value, as in ``torch.sort``.

    Args:
        input: The padded batch, such as ``(B, T)`` or ``(B, T, C)``. It is floating, integer or
            bool.
        mask: ``True`` or 1 for data, and ``False`` or 0 for padding. Usually ``(B, T)``; see
            :ref:`masks` for other shapes. By default, every position is kept.
        dim: The one dim to sort along. By default it is 1, or 0 for a vector, or the dim that
            ``segments`` divide.
        lengths: In place of ``mask``, for right padding: how many positions each row keeps,
            ``(B,)``. Default: ``None``.
        segments: For a packed batch: each position's segment id, such as ``(N,)`` for ``(N, C)``,
            or a :class:`~torchops.Segments` other than spans. Each segment is sorted apart. See
            :ref:`segments-concept`. Default: ``None``.
        descending: Whether the largest value comes first. Default: ``False``.
        fill_value: The value in the padding. Default: 0.

    Returns:
        The named tuple ``(values, indices)``, both in the input's shape. The indices are int64
        positions along ``dim`` of ``input``, and -1 in the padding.

    Example:
        >>> torchops.masked_sort(torch.tensor([[7, 3, 1]]), lengths=[2])
        ValuesIndices(values=tensor([[3, 7, 0]]), indices=tensor([[ 1,  0, -1]]))

        Each segment's values are sorted onto that segment's own positions:

        >>> torchops.masked_sort(torch.tensor([7, 9, 3, 8, 5]), segments=[0, 1, 0, 1, -1])
        ValuesIndices(values=tensor([3, 8, 7, 9, 0]), indices=tensor([ 2,  3,  0,  1, -1]))
    """
    op = "masked_sort"
    selection = Selection(mask, groupwise.one_dim(op, dim), lengths, segments)
    call, fill = _plan(op, input, selection, fill_value)
    checks.check_comparable(op, input.dtype)
    arguments.flag(op, "descending", descending)
    return groupwise.run(call, partial(_sort, descending, fill), needs_whole_groups=True)


def _sort(descending: bool, fill: Scalar, groups: Groups, input: Tensor) -> ValuesIndices:
    """Sort each group's kept values onto its kept positions, and say where each came from."""
    if 0 in input.shape:
        return ValuesIndices(input.clone(), torch.zeros_like(input, dtype=torch.int64))
    (dim,) = groups.plan.dims
    sources = groups.argsort(input.detach(), descending)
    if groups.plan.segmented or groups.mask() is not None:
        # The sorted groups lie side by side. A group's n-th kept position takes its n-th entry.
        _places, ranks = order.Order.of(groups).ranks()
        sorted_places = groups.broadcast(order.starts(groups)) + ranks
        sources = tensors.take(sources, (sorted_places.clamp(0, input.shape[dim] - 1),), dim)
    values = groups.fill(tensors.take(input, (sources,), dim), fill)
    # The gather saved `sources` for its backward pass, so the caller gets a copy to edit.
    indices = sources.clone() if groups.mask() is None else groups.fill(sources, -1)
    return ValuesIndices(values, indices)


@public
def forward_fill(
    input: Tensor,
    mask: TensorLike,
    *,
    dim: Integer | None = None,
    segments: Segments | TensorLike | None = None,
    reverse: bool = False,
    fill_value: Number = 0,
) -> Tensor:
    """Fill each gap in a row with the last value before it, as in a time series.

    ``(B, T)`` gives ``(B, T)``, where ``result[b, t] = input[b, u]``, and ``u`` is the nearest kept
    position at or before ``t``. Nothing crosses into another row or segment.

    Args:
        input: The batch, such as ``(B, T)`` or ``(B, T, C)``. It may have any dtype.
        mask: ``True`` or 1 for the values that exist, and ``False`` or 0 for the gaps. Usually
            ``(B, T)``; see :ref:`masks` for other shapes.
        dim: The one dim to fill along. By default it is 1, or 0 for a vector, or the dim that
            ``segments`` divide.
        segments: For a packed batch: each position's segment id, such as ``(N,)`` for ``(N, C)``,
            or a :class:`~torchops.Segments` other than spans. Each segment is filled apart. See
            :ref:`segments-concept`. Default: ``None``.
        reverse: Whether to take the nearest kept value at or after each position instead.
            Default: ``False``.
        fill_value: The result where there is no value to take, and at a position in no segment.
            Default: 0.

    Returns:
        The filled values, in the input's shape and dtype.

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
    """Give each position the nearest kept value of its group, or ``fill`` if there is none."""
    return input.clone() if 0 in input.shape else groups.forward_fill(input, reverse, fill)
