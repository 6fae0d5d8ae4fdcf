"""The best few kept values of each row or segment."""

from functools import partial

import torch
from torch import Tensor

from torchops._core import arguments, checks, dtype_rules, runtime, shapes, tensors
from torchops._core.arguments import Integer, Scalar, TensorLike
from torchops._core.dtypes import identity
from torchops._core.kernels import Kernel, Table
from torchops._core.public import public
from torchops._core.results import ValuesIndices
from torchops._groups.segments import Segments
from torchops._pools.pooling import Empty, checked_empty, refuse_empty_rows
from torchops._reduce.groups import Groups, GroupsPlan
from torchops._sequences import topk
from torchops.ops import _groupwise as groupwise
from torchops.ops._groupwise import Selection

# With fewer elements, or with shorter rows, the CPU sorts in less time than it settles topk's ties.
_MIN_TOPK_NUMEL = 2**12
_MIN_TOPK_LENGTH = 32
# The keys that settle ties are int32, and run up to twice the length of a row with its padding.
_MAX_TOPK_LENGTH = 2**29


def _topk_can(plan: GroupsPlan) -> bool:
    """Return whether the call is on a padded batch, and ``torch.topk`` can be relied on there."""
    # ONNX leaves a NaN's place in a TopK open, and torch.jit.trace would fix the padding's size.
    if runtime.is_exporting() or runtime.is_jit_tracing():
        return False
    if plan.route != "traced" and plan.shape[plan.dims[0]] >= _MAX_TOPK_LENGTH:
        return False
    return not plan.segmented and 0 not in plan.shape


def _topk_pays(plan: GroupsPlan) -> bool:
    """Return whether ``torch.topk`` beats a sort, as it does except on a small CPU input."""
    if plan.route != "cpu":
        return True
    has_long_rows = plan.shape[plan.dims[0]] >= _MIN_TOPK_LENGTH
    return has_long_rows and shapes.product(plan.shape) >= _MIN_TOPK_NUMEL


_TOPK: Table[GroupsPlan] = Table(
    "topk",
    Kernel(name="one_topk", run=topk.by_one_topk, can=_topk_can, pays=_topk_pays),
    Kernel(
        name="two_topk",
        run=topk.by_two_topk,
        routes=("cpu", "device", "traced"),
        can=_topk_can,
        pays=_topk_pays,
    ),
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
    checks.check_dense(op, "input", input)
    checks.check_comparable(op, input.dtype)
    count = arguments.size(op, "k", k)
    largest = arguments.flag(op, "largest", largest)
    worst = identity("max" if largest else "min", input.dtype)
    fill = worst if empty is None else checked_empty(op, empty, input.dtype)
    selection = Selection(mask, groupwise.one_dim(op, dim), lengths, segments)
    call = groupwise.plan(op, input, selection, dtype_rules.unchanged(op, input), takes_spans=True)
    if not runtime.is_traced():
        shapes.check_affordable(op, _result_shape(call.plan, count), 8, "k")
    (topk_dim,) = call.plan.dims
    rank = len(call.plan.shape)
    new_dims = [None, None] if call.plan.segmented else [None]
    return groupwise.run(
        call,
        partial(_topk, count, largest, fill),
        needs_whole_groups=True,
        result_dims=[*range(topk_dim), *new_dims, *range(topk_dim + 1, rank)],
    )


def _result_shape(plan: GroupsPlan, k: int) -> list[int]:
    """Return the input's shape with its grouped dim replaced by ``k``, or by ``(segments, k)``."""
    (dim,) = plan.dims
    k_dim = dim + 1 if plan.segmented else dim
    return [*plan.reduced_shape[:k_dim], k, *plan.reduced_shape[dim + 1 :]]


def _topk(
    k: int, largest: bool, fill: Scalar | str, groups: Groups, input: Tensor
) -> ValuesIndices:
    """Return each group's ``k`` best values and their indices, with ``fill`` and -1 if missing."""
    plan = groups.plan
    (dim,) = plan.dims
    if input.shape[dim] == 0:
        # Every entry is missing, but the gather below still needs a position to read.
        positions = input.new_zeros(_result_shape(plan, k), dtype=torch.int64)
        input = tensors.pad_one(input, (dim,))
        is_kept = positions > 0
    elif k == 0:  # The other kernels need a k-th best value.
        positions, is_kept = topk.by_sorting(groups, input.detach(), 0, largest)
    else:
        positions, is_kept = _TOPK.run(plan, groups, input.detach(), k, largest)
    values = tensors.take(input, (positions,), dim)
    indices = groups.to_input_index(positions)
    if plan.segmented:
        sizes = plan.reduced_shape[dim], k
        values, indices, is_kept = [
            tensor.unflatten(dim, sizes) for tensor in (values, indices, is_kept)
        ]
    if isinstance(fill, str):  # The user passed empty="raise".
        refuse_empty_rows(plan.op, is_kept, (dim + 1 if plan.segmented else dim,))
    else:
        values = tensors.where(is_kept, values, fill)
    return ValuesIndices(values, torch.where(is_kept, indices, -1))
