"""The best few kept values of each row or segment."""

import torch
from torch import Tensor

from torchops._core import arguments, runtime, shapes, tensors
from torchops._core.arguments import Integer, TensorLike
from torchops._core.public import public
from torchops._groups import dtypes
from torchops._groups.groups import Groups
from torchops._groups.pooling import Empty, checked_empty, refuse_empty_rows
from torchops._groups.segments import Segments
from torchops._groups.selection import Selection, along_one_dim, make_groups
from torchops._reduce.topk import best_first


@public
def masked_topk(
    input: Tensor,
    mask: TensorLike | None = None,
    *,
    k: Integer,
    dim: Integer | None = None,
    lengths: TensorLike | None = None,
    segments: Segments | TensorLike | None = None,
    largest: bool = True,
    empty: Empty = 0,
) -> tuple[Tensor, Tensor]:
    """The ``k`` largest kept values of each row or segment, best first, and their positions.

    ``dim`` gets ``k`` entries or, with ``S`` segments, becomes the two dims ``(S, k)``. As in
    :func:`global_max_pool`, ties go to the earlier position and a kept NaN wins.

    Args:
        input: A floating, integer or bool tensor.
        mask: Marks the data, and lines up as for :func:`global_avg_pool`.
        k: How many to take. It may exceed what a row keeps, and the size of ``dim``.
        dim: One dim. By default 1, or 0 for a vector, or the segments' own.
        lengths: In place of ``mask``, for right padding.
        segments: :class:`Segments`, or ids.
        largest: Whether the largest values are best, or the smallest.
        empty: The value of a missing entry, whose index is -1. ``"raise"`` makes a row with
            fewer than ``k`` values an error.

    Returns:
        The values, and int64 indices along ``dim`` of ``input``.

    Example:
        >>> torchops.masked_topk(torch.tensor([3, 9, 1, 7]), k=2, segments=[0, 1, 0, 0])
        (tensor([[7, 3],
                [9, 0]]), tensor([[ 3,  0],
                [ 1, -1]]))
    """
    op = "masked_topk"
    arguments.check_dense(op, "input", input)
    arguments.check_comparable(op, input.dtype)
    count, fill = arguments.size(op, "k", k), checked_empty(op, empty, input.dtype)
    arguments.flag(op, "largest", largest)
    selection = along_one_dim(op, input, Selection(mask, dim, lengths, segments))
    groups, input, _ = make_groups(op, input, selection, dtypes.of_pick(op, input))
    (along,), reduced = groups.plan.dims, groups.plan.reduced
    shape = [*reduced[: along + 1], count, *reduced[along + 1 :]]
    if not runtime.is_traced():
        shapes.check_affordable(op, shape, 8, "k")

    ranks = tensors.steps(len(shape), along + 1, count, input.device)
    valid = ranks < groups.count().unsqueeze(along + 1)
    if input.shape[along] == 0:
        input, positions = (
            tensors.with_spare(input, (along,)),
            ranks.new_zeros(shape).squeeze(along),
        )
    else:
        positions = groups.tuned("topk", input.detach(), count, largest)
    if positions is None:
        positions = _by_sorting(groups, input.detach(), ranks, largest)
    values = tensors.take(input, (positions,), along).view(shape)
    if isinstance(fill, str):
        refuse_empty_rows(op, valid, (along + 1,) if segments is not None else (along, along + 1))
    else:
        values = tensors.where(valid, values, fill)
    indices = torch.where(valid, groups.locate(positions).view(shape), -1)
    return (
        (values.squeeze(along), indices.squeeze(along)) if segments is None else (values, indices)
    )


def _by_sorting(groups: Groups, input: Tensor, ranks: Tensor, largest: bool) -> Tensor:
    """Each group's positions of these ranks, group after group along the dim."""
    (dim,), counts = groups.plan.dims, groups.count()
    best = best_first(input, groups.slots(), dim, largest)
    places = (counts.cumsum(dim) - counts).unsqueeze(dim + 1) + ranks
    return tensors.take(best, (places.clamp_max(input.shape[dim] - 1).flatten(dim, dim + 1),), dim)
