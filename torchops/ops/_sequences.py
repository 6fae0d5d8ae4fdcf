"""Ops that follow the order of each row's or segment's kept positions."""

from typing import Any

import torch
from torch import Tensor

from torchops._core import arguments, runtime, tensors
from torchops._core.arguments import Integer, Number, TensorLike
from torchops._core.public import public
from torchops._groups import dtypes
from torchops._groups.segments import Segments
from torchops._groups.selection import Selection, along_one_dim, make_elementwise_groups
from torchops._reduce.groups import Groups

# A graph that leaves PyTorch cannot be recorded again for a longer input, so it serves up to this.
_LONGEST_EXPORTED = 2**32


@public()
def masked_cumsum(
    input: Tensor,
    mask: TensorLike | None = None,
    *,
    dim: Integer | None = None,
    lengths: TensorLike | None = None,
    segments: Segments | TensorLike | None = None,
    discount: float = 1.0,
    reverse: bool = False,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """The running sum of each row's or segment's kept positions: returns, GAE, position ids.

    ``result[t] = input[t] + discount * result[the kept position before t]``, and 0 where nothing is
    kept. Holes are skipped, and cost no discount. No NaN, inf or rounding error crosses into
    another segment. Half precision is added up in float32, and integers give int64.

    Args:
        input: A tensor of numbers.
        mask: Marks the data, and lines up as for :func:`global_avg_pool`.
        dim: One dim. By default 1, or 0 for a vector, or the segments' own.
        lengths: In place of ``mask``, for right padding.
        segments: :class:`Segments` other than spans, or ids.
        discount: A number from 0 to 1. An integer result takes none.
        reverse: Whether to run from the end, as returns do.
        dtype: The result's dtype. Under autocast, half precision gives float32 by default.

    Example:
        >>> rewards = torch.tensor([[0.0, 9.0, 1.0, 2.0]])
        >>> torchops.masked_cumsum(rewards, [[1, 0, 1, 1]], discount=0.5, reverse=True)
        tensor([[1., 0., 2., 2.]])
    """
    op = "masked_cumsum"
    arguments.check_dense(op, "input", input)
    types = dtypes.of_sum(op, input, dtypes.under_autocast(input, dtype), False)
    factor = arguments.real(op, "discount", discount)
    if not 0 <= factor <= 1:
        raise ValueError(f"{op}: discount is {factor}, but must be within 0..1, such as 0.99.")
    if factor < 1 and types.acc == torch.int64:
        raise TypeError(
            f"{op}: discount is {factor}, but integers take none. Convert input with .float(), or "
            "pass dtype=torch.float32."
        )
    arguments.flag(op, "reverse", reverse)
    selection = along_one_dim(op, Selection(mask, dim, lengths, segments))
    groups, input = make_elementwise_groups(op, input, selection, types)
    if 0 in input.shape:
        return input.to(types.result, copy=True)

    values, (along,) = tensors.to(groups.fill(input), types.acc), groups.plan.dims
    if factor >= 1 and segments is None:  # padding is 0, so the holes need no care
        sums = values.flip(along).cumsum(along).flip(along) if reverse else values.cumsum(along)
    else:
        sums = _by_doubling(groups, values, factor, reverse)
    return groups.fill(sums.to(types.result, copy=sums is input))


def _by_doubling(groups: Groups, values: Tensor, discount: float, reverse: bool) -> Tensor:
    """After the step of each distance, every place holds the sum of twice that many terms."""
    (dim,), (sequence, places, slots) = groups.plan.dims, groups.order()
    values = values if sequence is None else tensors.take(values, (sequence,), dim)
    distance, factor = 1, discount
    tiny = torch.finfo(values.dtype).tiny if discount < 1 else 0
    while discount > 0 and _reaches(groups, distance):
        by = -distance if reverse else distance
        earlier = tensors.shifted(values, by, dim, 0)
        if slots is not None:  # selected, since a factor of 0 would let NaN through
            earlier = groups.where(slots == tensors.shifted(slots, by, dim, -1), earlier, 0)
        if factor < tiny:  # in three steps: a factor of 0 would turn inf into NaN
            root = max(discount ** (distance / 3), tiny)
            values = torch.add(values, earlier * root * root, alpha=root)
        else:
            values = torch.add(values, earlier, alpha=factor) if factor < 1 else values + earlier
        distance, factor = 2 * distance, factor * factor
    return values if places is None else tensors.take(values, (places,), dim)


def _reaches(groups: Groups, distance: int) -> bool:
    """Whether two positions of one group may be this far apart."""
    size = groups.plan.shape[groups.plan.dims[0]]
    if groups.plan.route == "cpu":
        return distance < size and (
            groups.slots_shape is None or bool((distance < groups.count()).any())
        )
    if runtime.is_jit_tracing():
        return distance < _LONGEST_EXPORTED
    if runtime.is_exporting():
        return distance < _LONGEST_EXPORTED and not runtime.is_surely(distance >= size)
    return distance < size


@public()
def masked_shift(
    input: Tensor,
    mask: TensorLike | None = None,
    *,
    by: Integer,
    dim: Integer | None = None,
    lengths: TensorLike | None = None,
    segments: Segments | TensorLike | None = None,
    fill_value: Number = 0,
) -> Tensor:
    """Move each row's or segment's kept values along it: next-token labels, next values.

    Each kept position takes the value ``by`` kept places before it, or after it if ``by`` is
    negative. Nothing wraps: where there is no such place, and where nothing is kept, the result is
    ``fill_value``. ``input`` may have any dtype; the other arguments are those of
    :func:`masked_cumsum`.

    Example:
        >>> tokens = torch.tensor([5, 6, 7, 8, 9])
        >>> torchops.masked_shift(tokens, by=-1, segments=[0, 0, 0, 1, 1], fill_value=-100)
        tensor([   6,    7, -100,    9, -100])
    """
    op = "masked_shift"
    arguments.check_dense(op, "input", input)
    fill = arguments.number(op, "fill_value", fill_value, input.dtype)
    distance = arguments.integer(op, "by", by)
    arguments.number(op, "by", 2 * distance, torch.int64)
    selection = along_one_dim(op, Selection(mask, dim, lengths, segments))
    groups, input = make_elementwise_groups(op, input, selection, dtypes.of_pick(op, input))
    if 0 in input.shape:
        return input.clone()

    (along,), (sequence, places, slots), kept = groups.plan.dims, groups.order(), groups.mask()
    if sequence is None or places is None:
        moved = tensors.shifted(input, distance, along, fill)
    else:
        sources = tensors.shifted(sequence, distance, along, 0).gather(along, places)
        moved = tensors.take(input, (sources,), along)
    if slots is not None:
        linked = slots == tensors.shifted(slots, distance, along, -1)
    elif kept is not None:
        marks: Any = groups.spanning(kept)
        marks = marks if sequence is None else marks.gather(along, sequence)
        linked = tensors.shifted(marks, distance, along, 0)
    else:
        return moved
    linked = linked if places is None else linked.gather(along, places)
    return groups.where(linked if kept is None else kept & linked, moved, fill)
