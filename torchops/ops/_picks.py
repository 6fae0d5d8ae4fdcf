"""Pools that pick one kept position of each row: an extreme, the first or the last."""

from functools import partial

from torch import Tensor

from torchops._core import arguments, dtype_rules, results, runtime
from torchops._core.arguments import Integers, TensorLike
from torchops._core.public import public
from torchops._core.results import ValuesIndices
from torchops._groups.segments import Segments
from torchops._pools.pooling import Answer, Empty, Request, pool
from torchops._reduce.groups import Groups
from torchops._sharding import groups as sharding


@results.with_indices
@public(sharding.POOL)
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
    given = input, mask, lengths, segments, None, indices
    return _POOLS["max"](given, dim, keepdim, empty, return_indices)


@results.with_indices
@public(sharding.POOL)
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
    given = input, mask, lengths, segments, None, indices
    return _POOLS["min"](given, dim, keepdim, empty, return_indices)


@results.with_indices
@public(sharding.POOL)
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
    given = input, mask, lengths, segments, None, indices
    return _POOLS["first"](given, dim, keepdim, empty, return_indices)


@results.with_indices
@public(sharding.POOL)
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
    given = input, mask, lengths, segments, None, indices
    return _POOLS["last"](given, dim, keepdim, empty, return_indices)


def _request(which: str, op: str, input: Tensor, weighted: bool, wanted: bool) -> Request:
    types, ordered = dtype_rules.unchanged(op, input), which in ("max", "min")
    if ordered:
        arguments.check_comparable(op, input.dtype)
    statistic = partial(_extreme if ordered else _end, which, wanted)
    return Request(statistic, types, which, arguments.flag(op, "return_indices", wanted))


_POOLS = {
    which: pool(f"global_{which}_pool")(partial(_request, which))
    for which in ("max", "min", "first", "last")
}


def _extreme(which: str, wanted: bool, groups: Groups, input: Tensor, _: None) -> Answer:
    if not (wanted or (input.is_floating_point() and runtime.may_need_grad(input))):
        values = groups.reduce(input.detach(), "amax" if which == "max" else "amin")
        return values, groups.nonempty(), None
    position = groups.reduce(input.detach(), "argmax" if which == "max" else "argmin")
    return (
        groups.pick(input, position),
        groups.nonempty(),
        groups.locate(position).clone() if wanted else None,  # backward needs its own
    )


def _end(which: str, wanted: bool, groups: Groups, input: Tensor, _: None) -> Answer:
    position, valid = groups.end(last=which == "last")
    values = groups.pick(input, position)
    return values, valid, groups.locate(position).expand(values.shape).clone() if wanted else None
