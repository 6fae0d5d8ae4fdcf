"""Pools that pick one kept position of each row: an extreme, the first or the last."""

from functools import partial
from typing import Any, Literal, Protocol, overload

from torch import Tensor

from torchops._core import arguments, runtime
from torchops._core.arguments import Integers, TensorLike
from torchops._core.public import public
from torchops._core.results import ValuesIndices
from torchops._groups import dtypes
from torchops._groups.groups import Groups
from torchops._groups.pooling import Answer, Empty, Pool, pool
from torchops._groups.segments import Segments
from torchops._groups.selection import Selection


class _Picking(Protocol):
    @overload
    def __call__(
        self,
        input: Tensor,
        mask: TensorLike | None = None,
        *,
        dim: Integers | None = None,
        lengths: TensorLike | None = None,
        segments: Segments | TensorLike | None = None,
        indices: TensorLike | None = None,
        keepdim: bool = False,
        empty: Empty = 0,
        return_indices: Literal[False] = False,
    ) -> Tensor: ...

    @overload
    def __call__(
        self,
        input: Tensor,
        mask: TensorLike | None = None,
        *,
        dim: Integers | None = None,
        lengths: TensorLike | None = None,
        segments: Segments | TensorLike | None = None,
        indices: TensorLike | None = None,
        keepdim: bool = False,
        empty: Empty = 0,
        return_indices: Literal[True],
    ) -> ValuesIndices: ...

    @overload
    def __call__(
        self,
        input: Tensor,
        mask: TensorLike | None = None,
        *,
        dim: Integers | None = None,
        lengths: TensorLike | None = None,
        segments: Segments | TensorLike | None = None,
        indices: TensorLike | None = None,
        keepdim: bool = False,
        empty: Empty = 0,
        return_indices: bool,
    ) -> Tensor | ValuesIndices: ...


def _typed_by_return_indices(function: Any) -> _Picking:
    return function


@_typed_by_return_indices
@public
def global_max_pool(
    input: Tensor,
    mask: TensorLike | None = None,
    *,
    dim: Integers | None = None,
    lengths: TensorLike | None = None,
    segments: Segments | TensorLike | None = None,
    indices: TensorLike | None = None,
    keepdim: bool = False,
    empty: Empty = 0,
    return_indices: bool = False,
) -> Tensor | ValuesIndices:
    """Take the largest kept value of each row.

    ``result[b, c] = max(input[b, t, c])`` over the kept ``t``. A kept NaN wins. Of equal values,
    the earliest, counting row-major, takes the gradient. ``input`` is floating, integer or bool;
    the other arguments are those of :func:`global_avg_pool`.

    With ``return_indices``, it returns the named tuple ``(values, indices)``. An index is that
    position, row-major over the pooled dims, or -1 for an empty row.

    Example:
        >>> torchops.global_max_pool(torch.tensor([[-3.0, -5.0, 7.0]]), [[1, 1, 0]], dim=1)
        tensor([-3.])
    """
    selection = Selection(mask, dim, lengths, segments, None, indices)
    return _pick("global_max_pool", "max", input, selection, keepdim, empty, return_indices)


@_typed_by_return_indices
@public
def global_min_pool(
    input: Tensor,
    mask: TensorLike | None = None,
    *,
    dim: Integers | None = None,
    lengths: TensorLike | None = None,
    segments: Segments | TensorLike | None = None,
    indices: TensorLike | None = None,
    keepdim: bool = False,
    empty: Empty = 0,
    return_indices: bool = False,
) -> Tensor | ValuesIndices:
    """Take the smallest kept value of each row.

    ``result[b, c] = min(input[b, t, c])`` over the kept ``t``. A kept NaN wins. Of equal values,
    the earliest, counting row-major, takes the gradient. ``input`` is floating, integer or bool;
    the other arguments are those of :func:`global_avg_pool`.

    With ``return_indices``, it returns the named tuple ``(values, indices)``. An index is that
    position, row-major over the pooled dims, or -1 for an empty row.

    Example:
        >>> torchops.global_min_pool(torch.tensor([[-3.0, -5.0, -7.0]]), [[1, 1, 0]], dim=1)
        tensor([-5.])
    """
    selection = Selection(mask, dim, lengths, segments, None, indices)
    return _pick("global_min_pool", "min", input, selection, keepdim, empty, return_indices)


@_typed_by_return_indices
@public
def global_first_pool(
    input: Tensor,
    mask: TensorLike | None = None,
    *,
    dim: Integers | None = None,
    lengths: TensorLike | None = None,
    segments: Segments | TensorLike | None = None,
    indices: TensorLike | None = None,
    keepdim: bool = False,
    empty: Empty = 0,
    return_indices: bool = False,
) -> Tensor | ValuesIndices:
    """Take the first kept position of each row, wherever its padding is.

    ``result[b, c] = input[b, t, c]`` for the first kept ``t`` in row-major order. Nothing else of
    ``input`` is read, and it may have any dtype. The other arguments are those of
    :func:`global_max_pool`.

    Example:
        >>> x = torch.tensor([[9, 9, 5, 6], [1, 2, 9, 9]])
        >>> torchops.global_first_pool(x, [[0, 0, 1, 1], [1, 1, 0, 0]], dim=1)
        tensor([5, 1])
    """
    selection = Selection(mask, dim, lengths, segments, None, indices)
    return _pick("global_first_pool", "first", input, selection, keepdim, empty, return_indices)


@_typed_by_return_indices
@public
def global_last_pool(
    input: Tensor,
    mask: TensorLike | None = None,
    *,
    dim: Integers | None = None,
    lengths: TensorLike | None = None,
    segments: Segments | TensorLike | None = None,
    indices: TensorLike | None = None,
    keepdim: bool = False,
    empty: Empty = 0,
    return_indices: bool = False,
) -> Tensor | ValuesIndices:
    """Take the last kept position of each row, wherever its padding is.

    ``result[b, c] = input[b, t, c]`` for the last kept ``t`` in row-major order. Nothing else of
    ``input`` is read, and it may have any dtype. The other arguments are those of
    :func:`global_max_pool`.

    Example:
        >>> x = torch.tensor([[9, 9, 5, 6], [1, 2, 9, 9]])
        >>> torchops.global_last_pool(x, [[0, 0, 1, 1], [1, 1, 0, 0]], dim=1)
        tensor([6, 2])
    """
    selection = Selection(mask, dim, lengths, segments, None, indices)
    return _pick("global_last_pool", "last", input, selection, keepdim, empty, return_indices)


def _pick(
    op: str,
    which: str,
    input: Tensor,
    selection: Selection,
    keepdim: bool,
    empty: Empty,
    wanted: bool,
) -> Any:
    types, statistic, how = dtypes.of_pick(op, input), _end, ""
    arguments.flag(op, "return_indices", wanted)
    if which in ("max", "min"):
        arguments.check_comparable(op, input.dtype)
        statistic, how = _extreme, "" if wanted else f"a{which}"
    request = Pool(op, partial(statistic, which, wanted), types, keepdim, empty, wanted, True, how)
    return pool(request, input, selection)


def _extreme(which: str, wanted: bool, groups: Groups, input: Tensor, _: None) -> Answer:
    if not (wanted or (input.is_floating_point() and runtime.may_need_grad(input))):
        values = groups.reduce(input.detach() if input.requires_grad else input, f"a{which}")
        return values, groups.nonempty(), None
    position = groups.reduce(input.detach(), f"arg{which}")
    return (
        groups.pick(input, position),
        groups.nonempty(),
        groups.locate(position).clone() if wanted else None,  # backward needs its own
    )


def _end(which: str, wanted: bool, groups: Groups, input: Tensor, _: None) -> Answer:
    if not wanted and (values := groups.tuned(which, input)) is not None:
        return values, None, None
    position, valid = groups.end(last=which == "last")
    values = groups.pick(input, position)
    return values, valid, groups.locate(position).expand(values.shape).clone() if wanted else None
