"""The best few kept values of each row or segment."""

from functools import partial

import torch
from torch import Tensor

from torchops._core import arguments, dtype_rules, runtime, shapes, tensors
from torchops._core.arguments import Integer, Scalar, TensorLike
from torchops._core.dtypes import identity
from torchops._core.kernels import Kernel, Table
from torchops._core.public import public
from torchops._core.results import ValuesIndices
from torchops._groups.segments import Segments
from torchops._pools.pooling import Empty, checked_empty, refuse_empty_rows
from torchops._reduce.groups import Groups, Plan
from torchops._sequences import topk
from torchops.ops import _groupwise as groupwise
from torchops.ops._groupwise import Selection

# Fewer elements, or shorter rows, are sorted sooner than topk's ties are mended.
_MIN_TOPK_NUMEL = 2**12
_MIN_TOPK_LENGTH = 32


def _topk_can(plan: Plan) -> bool:
    """ONNX leaves a NaN's place in a TopK open, and torch.jit.trace would fix the padding."""
    size, traced = plan.shape[plan.dims[0]], plan.route == "traced"
    if runtime.is_exporting() or runtime.is_jit_tracing() or not (traced or size < 2**29):
        return False
    return not plan.segmented and 0 not in plan.shape


def _topk_pays(plan: Plan) -> bool:
    if plan.route != "cpu":
        return True
    long = plan.shape[plan.dims[0]] >= _MIN_TOPK_LENGTH
    return long and shapes.product(plan.shape) >= _MIN_TOPK_NUMEL


_TOPK: Table[Plan] = Table(
    "topk",
    Kernel("one_topk", topk.by_one_topk, ("cpu",), _topk_can, _topk_pays),
    Kernel("two_topk", topk.by_two_topk, ("cpu", "eager", "traced"), _topk_can, _topk_pays),
    portable=topk.by_sorting,
)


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
    empty: Empty | None = None,
) -> ValuesIndices:
    """Take the ``k`` largest values of each row and their positions, ignoring its padding.

    ``(B, T)`` gives values and indices ``(B, k)``, best first, where
    ``values[b, i] = input[b, indices[b, i]]``. Ties go to the earlier position, and a kept NaN
    wins.

    Args:
        input: The padded batch, such as ``(B, T)`` or ``(B, T, C)``. It is floating, integer or
            bool.
        mask: ``True`` or 1 for data, and ``False`` or 0 for padding. Usually ``(B, T)``; see
            :ref:`masks` for other shapes. By default, every position is kept.
        k: How many values to take. It may exceed what a row keeps, and the size of ``dim``.
        dim: The one dim to search along. By default it is 1, or 0 for a vector, or the dim that
            ``segments`` divide.
        lengths: In place of ``mask``, for right padding: how many positions each row keeps,
            ``(B,)``. Default: ``None``.
        segments: For a packed batch: each position's segment id, such as ``(N,)`` for ``(N, C)``,
            or a :class:`~torchops.Segments`. Each segment is searched apart. See
            :ref:`segments-concept`. Default: ``None``.
        largest: Whether to take the largest values, and not the smallest. Default: ``True``.
        empty: The value of each missing entry, in a row that keeps fewer than ``k``. ``"raise"``
            makes such a row a ``ValueError``. By default it is the dtype's worst, such as -inf.

    Returns:
        The named tuple ``(values, indices)``. In both, ``dim`` has size ``k`` or, with ``S``
        segments, becomes the two dims ``(S, k)``. The indices are int64 positions along ``dim`` of
        ``input``, and -1 for a missing entry.

    Example:
        >>> torchops.masked_topk(torch.tensor([[3.0, 1.0, 7.0, 9.0]]), k=2, lengths=[3])
        ValuesIndices(values=tensor([[7., 3.]]), indices=tensor([[2, 0]]))

        Segment 1 has only one value here, so its second entry is missing:

        >>> torchops.masked_topk(torch.tensor([3.0, 9, 1, 7]), k=2, segments=[0, 1, 0, 0]).indices
        tensor([[ 3,  0],
                [ 1, -1]])
    """
    op = "masked_topk"
    arguments.check_dense(op, "input", input)
    arguments.check_comparable(op, input.dtype)
    count, largest = arguments.size(op, "k", k), arguments.flag(op, "largest", largest)
    worst = identity("max" if largest else "min", input.dtype)
    fill = worst if empty is None else checked_empty(op, empty, input.dtype)
    selection = Selection(mask, groupwise.one_dim(op, dim), lengths, segments)
    call = groupwise.plan(op, input, selection, dtype_rules.unchanged(op, input), takes_spans=True)
    if not runtime.is_traced():
        shapes.check_affordable(op, _result_shape(call.plan, count), 8, "k")
    (along,), rank = call.plan.dims, len(call.plan.shape)
    new_dims = [None, None] if call.plan.segmented else [None]
    return groupwise.run(
        call,
        partial(_topk, count, largest, fill),
        needs_whole_groups=True,
        result_dims=[*range(along), *new_dims, *range(along + 1, rank)],
    )


def _result_shape(plan: Plan, count: int) -> list[int]:
    (along,), reduced = plan.dims, plan.reduced
    return [*reduced[: along + plan.segmented], count, *reduced[along + 1 :]]


def _topk(
    count: int, largest: bool, fill: Scalar | str, groups: Groups, input: Tensor
) -> ValuesIndices:
    plan, along = groups.plan, groups.plan.dims[0]
    if input.shape[along] == 0:
        positions = input.new_zeros(_result_shape(plan, count), dtype=torch.int64)
        input, kept = tensors.with_spare(input, (along,)), positions > 0
    elif count == 0:
        positions, kept = topk.by_sorting(groups, input.detach(), 0, largest)
    else:
        positions, kept = _TOPK.run(plan, groups, input.detach(), count, largest)
    values, indices = tensors.take(input, (positions,), along), groups.locate(positions)
    if plan.segmented:
        sizes = plan.reduced[along], count
        values, indices, kept = [t.unflatten(along, sizes) for t in (values, indices, kept)]
    if isinstance(fill, str):
        refuse_empty_rows(plan.op, kept, (along + plan.segmented,))
    else:
        values = tensors.where(kept, values, fill)
    return ValuesIndices(values, torch.where(kept, indices, -1))
