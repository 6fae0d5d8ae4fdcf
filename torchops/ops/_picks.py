"""Pools that pick one kept position of each row: an extreme, the first or the last."""

from functools import partial

from torch import Tensor

from torchops._core import dtype_rules, results, runtime
from torchops._core.arguments import Integer, Integers, TensorLike
from torchops._core.public import public
from torchops._core.results import ValuesIndices
from torchops._groups.segments import Segments
from torchops._pools.pooling import Empty, Pooled, pool
from torchops._reduce.groups import Groups


@results.with_indices
@public()
def global_max_pool(
    input: Tensor,
    mask: TensorLike | None = None,
    *,
    dim: Integers | None = None,
    lengths: TensorLike | None = None,
    segments: Segments | TensorLike | None = None,
    indices: TensorLike | None = None,
    batch_dims: Integer = 0,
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
    return pool(
        "global_max_pool",
        partial(_extreme, "max", return_indices),
        dtype_rules.comparable,
        input,
        mask,
        dim=dim,
        lengths=lengths,
        segments=segments,
        indices=indices,
        batch_dims=batch_dims,
        keepdim=keepdim,
        empty=empty,
        return_indices=return_indices,
        shortcut_name="max",
    )


@results.with_indices
@public()
def global_min_pool(
    input: Tensor,
    mask: TensorLike | None = None,
    *,
    dim: Integers | None = None,
    lengths: TensorLike | None = None,
    segments: Segments | TensorLike | None = None,
    indices: TensorLike | None = None,
    batch_dims: Integer = 0,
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
    return pool(
        "global_min_pool",
        partial(_extreme, "min", return_indices),
        dtype_rules.comparable,
        input,
        mask,
        dim=dim,
        lengths=lengths,
        segments=segments,
        indices=indices,
        batch_dims=batch_dims,
        keepdim=keepdim,
        empty=empty,
        return_indices=return_indices,
        shortcut_name="min",
    )


@results.with_indices
@public()
def global_first_pool(
    input: Tensor,
    mask: TensorLike | None = None,
    *,
    dim: Integers | None = None,
    lengths: TensorLike | None = None,
    segments: Segments | TensorLike | None = None,
    indices: TensorLike | None = None,
    batch_dims: Integer = 0,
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
    return pool(
        "global_first_pool",
        partial(_end, "first", return_indices),
        dtype_rules.unchanged,
        input,
        mask,
        dim=dim,
        lengths=lengths,
        segments=segments,
        indices=indices,
        batch_dims=batch_dims,
        keepdim=keepdim,
        empty=empty,
        return_indices=return_indices,
        shortcut_name="first",
    )


@results.with_indices
@public()
def global_last_pool(
    input: Tensor,
    mask: TensorLike | None = None,
    *,
    dim: Integers | None = None,
    lengths: TensorLike | None = None,
    segments: Segments | TensorLike | None = None,
    indices: TensorLike | None = None,
    batch_dims: Integer = 0,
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
    return pool(
        "global_last_pool",
        partial(_end, "last", return_indices),
        dtype_rules.unchanged,
        input,
        mask,
        dim=dim,
        lengths=lengths,
        segments=segments,
        indices=indices,
        batch_dims=batch_dims,
        keepdim=keepdim,
        empty=empty,
        return_indices=return_indices,
        shortcut_name="last",
    )


def _extreme(which: str, return_indices: bool, groups: Groups, input: Tensor) -> Pooled:
    """Take the "max" or the "min". Reading it at its position gives that position the gradient."""
    if not (return_indices or (input.is_floating_point() and runtime.may_need_grad(input))):
        values = groups.reduce(input.detach(), "amax" if which == "max" else "amin")
        return Pooled(values, groups.nonempty())
    position = groups.reduce(input.detach(), "argmax" if which == "max" else "argmin")
    # Backward needs the position as it is now, so the caller gets a copy.
    indices = groups.locate(position).clone() if return_indices else None
    return Pooled(groups.pick(input, position), groups.nonempty(), indices)


def _end(which: str, return_indices: bool, groups: Groups, input: Tensor) -> Pooled:
    """Read the "first" or the "last" kept position."""
    position, valid = groups.end(last=which == "last")
    values = groups.pick(input, position)
    indices = groups.locate(position).expand(values.shape).clone() if return_indices else None
    return Pooled(values, valid, indices)
