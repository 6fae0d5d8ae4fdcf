"""Pools that pick one kept position of each row: an extreme, the first or the last.

Each function's overloads tell type checkers what ``return_indices`` makes it return.
"""

from functools import partial
from typing import Any, Literal, overload

from torch import Tensor

from torchops._core import dtype_rules, runtime
from torchops._core.arguments import Integer, Integers, TensorLike
from torchops._core.public import public
from torchops._core.results import ValuesIndices
from torchops._groups.segments import Segments
from torchops._pools.pooling import Empty, Pooled, pool
from torchops._reduce.groups import Groups


# fmt: off
@overload
def global_max_pool(
    input: Tensor, mask: TensorLike | None = None, *, dim: Integers | None = None,
    lengths: TensorLike | None = None, segments: Segments | TensorLike | None = None,
    indices: TensorLike | None = None, batch_dims: Integer = 0, keepdim: bool = False,
    empty: Empty = 0, return_indices: Literal[False] = False,
) -> Tensor: ...
@overload
def global_max_pool(
    input: Tensor, mask: TensorLike | None = None, *, dim: Integers | None = None,
    lengths: TensorLike | None = None, segments: Segments | TensorLike | None = None,
    indices: TensorLike | None = None, batch_dims: Integer = 0, keepdim: bool = False,
    empty: Empty = 0, return_indices: Literal[True],
) -> ValuesIndices: ...
@overload
def global_max_pool(
    input: Tensor, mask: TensorLike | None = None, *, dim: Integers | None = None,
    lengths: TensorLike | None = None, segments: Segments | TensorLike | None = None,
    indices: TensorLike | None = None, batch_dims: Integer = 0, keepdim: bool = False,
    empty: Empty = 0, return_indices: bool,
) -> Any: ...
# fmt: on
@public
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
    """Take the maximum of each row of a batch, ignoring its padding.

    Channels come last by default, so ``(B, T, C)`` gives ``(B, C)``. For ``(B, C, T)``, pass
    ``dim=-1``.

    ``result[b, c] = max(input[b, t, c])`` over the kept ``t``. What the padding holds, even NaN,
    reaches neither the result nor a gradient. A kept NaN wins. Of equal values, the earliest in
    row-major order takes the gradient. In a graph from ``torch.export`` they may share it.

    Args:
        input: The padded batch, such as ``(B, T, C)`` or ``(B, H, W, C)``. It is floating, integer
            or bool. A jagged nested tensor is pooled over its ragged dim.
        mask: ``True`` or 1 for data, and ``False`` or 0 for padding. Usually ``(B, T)``; see
            :ref:`masks` for other shapes. By default, every position is kept.
        dim: The dim or dims to pool. By default, all between the first and the last, or the dim
            that ``segments`` divide.
        lengths: In place of ``mask``, for right padding: how many positions each row keeps. Usually
            ``(B,)``; see :ref:`lengths` for several dims. Default: ``None``.
        segments: For a packed batch: each position's segment id, or a :class:`~torchops.Segments`.
            Each segment is pooled apart, so ``(N, C)`` with ids ``(N,)`` gives ``(S, C)``. See
            :ref:`segments-concept`. Default: ``None``.
        indices: Integers ``(B, K)`` that name entries of ``input``, which is then a table
            ``(N, C)``. What is pooled, and what the other arguments describe, is
            ``input[indices]``. On the CPU, that tensor is usually not built. An index that is not
            kept is neither read nor checked. See :ref:`indices`. Default: ``None``.
        batch_dims: How many leading dims ``indices`` shares with ``input``. With 1, each row has
            its own table, so ``(B, N, C)`` at ``(B, M, K)`` pools a tensor ``(B, M, K, C)``.
            Default: 0.
        keepdim: Whether the pooled dims stay, with size 1. It cannot be combined with ``segments``.
            Default: ``False``.
        empty: The result for a row that keeps nothing, which passes no gradient. ``"raise"`` makes
            such a row a ``ValueError``. Default: 0.
        return_indices: Whether to also return the position that each value came from.
            Default: ``False``.

    Returns:
        The maxima, in the input's shape without the pooled dims. With ``segments``, the pooled dim
        stays, with an entry for each segment. With ``return_indices``, the result is the named
        tuple ``(values, indices)``. The indices are int64 positions, counted row-major over the
        pooled dims, and -1 for a row that keeps nothing.

    Example:
        >>> x = torch.tensor([[[1.0], [3.0], [torch.nan]], [[4.0], [5.0], [6.0]]])  # (B, T, C)
        >>> torchops.global_max_pool(x, [[1, 1, 0], [1, 1, 1]])
        tensor([[3.],
                [6.]])

        A row that is all padding gives ``empty``, and the index -1:

        >>> torchops.global_max_pool(x[:, :, 0], dim=1, lengths=[2, 0], return_indices=True)
        ValuesIndices(values=tensor([3., 0.]), indices=tensor([ 1, -1]))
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


# fmt: off
@overload
def global_min_pool(
    input: Tensor, mask: TensorLike | None = None, *, dim: Integers | None = None,
    lengths: TensorLike | None = None, segments: Segments | TensorLike | None = None,
    indices: TensorLike | None = None, batch_dims: Integer = 0, keepdim: bool = False,
    empty: Empty = 0, return_indices: Literal[False] = False,
) -> Tensor: ...
@overload
def global_min_pool(
    input: Tensor, mask: TensorLike | None = None, *, dim: Integers | None = None,
    lengths: TensorLike | None = None, segments: Segments | TensorLike | None = None,
    indices: TensorLike | None = None, batch_dims: Integer = 0, keepdim: bool = False,
    empty: Empty = 0, return_indices: Literal[True],
) -> ValuesIndices: ...
@overload
def global_min_pool(
    input: Tensor, mask: TensorLike | None = None, *, dim: Integers | None = None,
    lengths: TensorLike | None = None, segments: Segments | TensorLike | None = None,
    indices: TensorLike | None = None, batch_dims: Integer = 0, keepdim: bool = False,
    empty: Empty = 0, return_indices: bool,
) -> Any: ...
# fmt: on
@public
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
    """Take the minimum of each row of a batch, ignoring its padding.

    Channels come last by default, so ``(B, T, C)`` gives ``(B, C)``. For ``(B, C, T)``, pass
    ``dim=-1``.

    ``result[b, c] = min(input[b, t, c])`` over the kept ``t``. What the padding holds, even NaN,
    reaches neither the result nor a gradient. A kept NaN wins. Of equal values, the earliest in
    row-major order takes the gradient. In a graph from ``torch.export`` they may share it.

    Args:
        input: The padded batch, such as ``(B, T, C)`` or ``(B, H, W, C)``. It is floating, integer
            or bool. A jagged nested tensor is pooled over its ragged dim.
        mask: ``True`` or 1 for data, and ``False`` or 0 for padding. Usually ``(B, T)``; see
            :ref:`masks` for other shapes. By default, every position is kept.
        dim: The dim or dims to pool. By default, all between the first and the last, or the dim
            that ``segments`` divide.
        lengths: In place of ``mask``, for right padding: how many positions each row keeps. Usually
            ``(B,)``; see :ref:`lengths` for several dims. Default: ``None``.
        segments: For a packed batch: each position's segment id, or a :class:`~torchops.Segments`.
            Each segment is pooled apart, so ``(N, C)`` with ids ``(N,)`` gives ``(S, C)``. See
            :ref:`segments-concept`. Default: ``None``.
        indices: Integers ``(B, K)`` that name entries of ``input``, which is then a table
            ``(N, C)``. What is pooled, and what the other arguments describe, is
            ``input[indices]``. On the CPU, that tensor is usually not built. An index that is not
            kept is neither read nor checked. See :ref:`indices`. Default: ``None``.
        batch_dims: How many leading dims ``indices`` shares with ``input``. With 1, each row has
            its own table, so ``(B, N, C)`` at ``(B, M, K)`` pools a tensor ``(B, M, K, C)``.
            Default: 0.
        keepdim: Whether the pooled dims stay, with size 1. It cannot be combined with ``segments``.
            Default: ``False``.
        empty: The result for a row that keeps nothing, which passes no gradient. ``"raise"`` makes
            such a row a ``ValueError``. Default: 0.
        return_indices: Whether to also return the position that each value came from.
            Default: ``False``.

    Returns:
        The minima, in the input's shape without the pooled dims. With ``segments``, the pooled dim
        stays, with an entry for each segment. With ``return_indices``, the result is the named
        tuple ``(values, indices)``. The indices are int64 positions, counted row-major over the
        pooled dims, and -1 for a row that keeps nothing.

    Example:
        >>> x = torch.tensor([[[1.0], [3.0], [torch.nan]], [[4.0], [5.0], [6.0]]])  # (B, T, C)
        >>> torchops.global_min_pool(x, [[1, 1, 0], [1, 1, 1]])
        tensor([[1.],
                [4.]])

        A row that is all padding gives ``empty``, and the index -1:

        >>> torchops.global_min_pool(x[:, :, 0], dim=1, lengths=[2, 0], return_indices=True)
        ValuesIndices(values=tensor([1., 0.]), indices=tensor([ 0, -1]))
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


# fmt: off
@overload
def global_first_pool(
    input: Tensor, mask: TensorLike | None = None, *, dim: Integers | None = None,
    lengths: TensorLike | None = None, segments: Segments | TensorLike | None = None,
    indices: TensorLike | None = None, batch_dims: Integer = 0, keepdim: bool = False,
    empty: Empty = 0, return_indices: Literal[False] = False,
) -> Tensor: ...
@overload
def global_first_pool(
    input: Tensor, mask: TensorLike | None = None, *, dim: Integers | None = None,
    lengths: TensorLike | None = None, segments: Segments | TensorLike | None = None,
    indices: TensorLike | None = None, batch_dims: Integer = 0, keepdim: bool = False,
    empty: Empty = 0, return_indices: Literal[True],
) -> ValuesIndices: ...
@overload
def global_first_pool(
    input: Tensor, mask: TensorLike | None = None, *, dim: Integers | None = None,
    lengths: TensorLike | None = None, segments: Segments | TensorLike | None = None,
    indices: TensorLike | None = None, batch_dims: Integer = 0, keepdim: bool = False,
    empty: Empty = 0, return_indices: bool,
) -> Any: ...
# fmt: on
@public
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
    """Take the first position of each row of a batch that is not padding.

    Channels come last by default, so ``(B, T, C)`` gives ``(B, C)``. For ``(B, C, T)``, pass
    ``dim=-1``.

    ``result[b, c] = input[b, t, c]`` for the first kept ``t``, in row-major order. No other
    position of ``input`` is read.

    Args:
        input: The padded batch, such as ``(B, T, C)`` or ``(B, H, W, C)``. It may have any dtype. A
            jagged nested tensor is pooled over its ragged dim.
        mask: ``True`` or 1 for data, and ``False`` or 0 for padding. Usually ``(B, T)``; see
            :ref:`masks` for other shapes. By default, every position is kept.
        dim: The dim or dims to pool. By default, all between the first and the last, or the dim
            that ``segments`` divide.
        lengths: In place of ``mask``, for right padding: how many positions each row keeps. Usually
            ``(B,)``; see :ref:`lengths` for several dims. Default: ``None``.
        segments: For a packed batch: each position's segment id, or a :class:`~torchops.Segments`.
            Each segment is pooled apart, so ``(N, C)`` with ids ``(N,)`` gives ``(S, C)``. See
            :ref:`segments-concept`. Default: ``None``.
        indices: Integers ``(B, K)`` that name entries of ``input``, which is then a table
            ``(N, C)``. What is pooled, and what the other arguments describe, is
            ``input[indices]``. On the CPU, that tensor is usually not built. An index that is not
            kept is neither read nor checked. See :ref:`indices`. Default: ``None``.
        batch_dims: How many leading dims ``indices`` shares with ``input``. With 1, each row has
            its own table, so ``(B, N, C)`` at ``(B, M, K)`` pools a tensor ``(B, M, K, C)``.
            Default: 0.
        keepdim: Whether the pooled dims stay, with size 1. It cannot be combined with ``segments``.
            Default: ``False``.
        empty: The result for a row that keeps nothing, which passes no gradient. ``"raise"`` makes
            such a row a ``ValueError``. Default: 0.
        return_indices: Whether to also return the position that each value came from.
            Default: ``False``.

    Returns:
        The first kept values, in the input's shape without the pooled dims. With ``segments``, the
        pooled dim stays, with an entry for each segment. With ``return_indices``, the result is the
        named tuple ``(values, indices)``. The indices are int64 positions, counted row-major over
        the pooled dims, and -1 for a row that keeps nothing.

    Example:
        >>> x = torch.tensor([[[1.0], [3.0], [torch.nan]], [[4.0], [5.0], [6.0]]])  # (B, T, C)
        >>> torchops.global_first_pool(x, [[1, 1, 0], [1, 1, 1]])
        tensor([[1.],
                [4.]])

        The padding may be on either side:

        >>> tokens = torch.tensor([[0, 5, 6, 0]])
        >>> torchops.global_first_pool(tokens, tokens != 0, dim=1, return_indices=True)
        ValuesIndices(values=tensor([5]), indices=tensor([1]))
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


# fmt: off
@overload
def global_last_pool(
    input: Tensor, mask: TensorLike | None = None, *, dim: Integers | None = None,
    lengths: TensorLike | None = None, segments: Segments | TensorLike | None = None,
    indices: TensorLike | None = None, batch_dims: Integer = 0, keepdim: bool = False,
    empty: Empty = 0, return_indices: Literal[False] = False,
) -> Tensor: ...
@overload
def global_last_pool(
    input: Tensor, mask: TensorLike | None = None, *, dim: Integers | None = None,
    lengths: TensorLike | None = None, segments: Segments | TensorLike | None = None,
    indices: TensorLike | None = None, batch_dims: Integer = 0, keepdim: bool = False,
    empty: Empty = 0, return_indices: Literal[True],
) -> ValuesIndices: ...
@overload
def global_last_pool(
    input: Tensor, mask: TensorLike | None = None, *, dim: Integers | None = None,
    lengths: TensorLike | None = None, segments: Segments | TensorLike | None = None,
    indices: TensorLike | None = None, batch_dims: Integer = 0, keepdim: bool = False,
    empty: Empty = 0, return_indices: bool,
) -> Any: ...
# fmt: on
@public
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
    """Take the last position of each row of a batch that is not padding.

    Channels come last by default, so ``(B, T, C)`` gives ``(B, C)``. For ``(B, C, T)``, pass
    ``dim=-1``.

    ``result[b, c] = input[b, t, c]`` for the last kept ``t``, in row-major order. No other position
    of ``input`` is read.

    Args:
        input: The padded batch, such as ``(B, T, C)`` or ``(B, H, W, C)``. It may have any dtype. A
            jagged nested tensor is pooled over its ragged dim.
        mask: ``True`` or 1 for data, and ``False`` or 0 for padding. Usually ``(B, T)``; see
            :ref:`masks` for other shapes. By default, every position is kept.
        dim: The dim or dims to pool. By default, all between the first and the last, or the dim
            that ``segments`` divide.
        lengths: In place of ``mask``, for right padding: how many positions each row keeps. Usually
            ``(B,)``; see :ref:`lengths` for several dims. Default: ``None``.
        segments: For a packed batch: each position's segment id, or a :class:`~torchops.Segments`.
            Each segment is pooled apart, so ``(N, C)`` with ids ``(N,)`` gives ``(S, C)``. See
            :ref:`segments-concept`. Default: ``None``.
        indices: Integers ``(B, K)`` that name entries of ``input``, which is then a table
            ``(N, C)``. What is pooled, and what the other arguments describe, is
            ``input[indices]``. On the CPU, that tensor is usually not built. An index that is not
            kept is neither read nor checked. See :ref:`indices`. Default: ``None``.
        batch_dims: How many leading dims ``indices`` shares with ``input``. With 1, each row has
            its own table, so ``(B, N, C)`` at ``(B, M, K)`` pools a tensor ``(B, M, K, C)``.
            Default: 0.
        keepdim: Whether the pooled dims stay, with size 1. It cannot be combined with ``segments``.
            Default: ``False``.
        empty: The result for a row that keeps nothing, which passes no gradient. ``"raise"`` makes
            such a row a ``ValueError``. Default: 0.
        return_indices: Whether to also return the position that each value came from.
            Default: ``False``.

    Returns:
        The last kept values, in the input's shape without the pooled dims. With ``segments``, the
        pooled dim stays, with an entry for each segment. With ``return_indices``, the result is the
        named tuple ``(values, indices)``. The indices are int64 positions, counted row-major over
        the pooled dims, and -1 for a row that keeps nothing.

    Example:
        >>> x = torch.tensor([[[1.0], [3.0], [torch.nan]], [[4.0], [5.0], [6.0]]])  # (B, T, C)
        >>> torchops.global_last_pool(x, [[1, 1, 0], [1, 1, 1]])
        tensor([[3.],
                [6.]])

        The padding may be on either side:

        >>> tokens = torch.tensor([[0, 5, 6, 0]])
        >>> torchops.global_last_pool(tokens, tokens != 0, dim=1, return_indices=True)
        ValuesIndices(values=tensor([6]), indices=tensor([2]))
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
    # An exported graph mostly serves with no backward pass, where a position costs it dearly.
    ties_may_share = runtime.is_exporting() and not groups.plan.segmented
    needs_grad = input.is_floating_point() and runtime.may_need_grad(input)
    if not return_indices and (ties_may_share or not needs_grad):
        input = input if needs_grad else input.detach()
        return Pooled(groups.reduce(input, "amax" if which == "max" else "amin"), groups.nonempty())
    position = groups.reduce(input.detach(), "argmax" if which == "max" else "argmin")
    # Backward needs the position as it is now, so the caller gets a copy.
    indices = groups.to_input_index(position).clone() if return_indices else None
    return Pooled(groups.pick(input, position), groups.nonempty(), indices)


def _end(which: str, return_indices: bool, groups: Groups, input: Tensor) -> Pooled:
    """Read the "first" or the "last" kept position."""
    position, valid = groups.first_or_last(last=which == "last")
    values = groups.pick(input, position)
    indices = (
        groups.to_input_index(position).expand(values.shape).clone() if return_indices else None
    )
    return Pooled(values, valid, indices)
