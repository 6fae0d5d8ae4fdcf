"""Modules for the global pools, which have no parameters, and batch norm for padded batches."""

# Each constructor repeats the arguments from its class's docstring. Where a class is called,
# Pyright shows the docstring of its __init__, or else that of torch.nn.Module.__init__.

import copy
from typing import Any

import torch
from torch import Tensor

from torchops import ops
from torchops._core.arguments import Integers, TensorLike
from torchops._groups.segments import Segments
from torchops._pools.pooling import Empty
from torchops._sharding.groups import check_process_group
from torchops.ops._batch_norm import batch_norm
from torchops.ops._quantiles import Interpolation

__all__ = [
    "GlobalAvgPool",
    "GlobalFirstPool",
    "GlobalLastPool",
    "GlobalLogSumExpPool",
    "GlobalMaxPool",
    "GlobalMinPool",
    "GlobalProdPool",
    "GlobalQuantilePool",
    "GlobalStdPool",
    "GlobalSumPool",
    "GlobalVarPool",
    "MaskedBatchNorm",
]


_OPTIONAL_ATTRIBUTES = "dtype", "correction", "return_indices", "sparse_grad", "q", "interpolation"


# Pickles hold these classes' import paths and attribute names, so neither may change. An attribute
# that older pickles lack has a default in its class.
class _Pool(torch.nn.Module):
    """A module that stores the options of a pooling function, and passes them to each call."""

    _function: Any
    batch_dims: int = 0

    def __init__(self, dim: Integers | None, keepdim: bool, empty: Empty, batch_dims: int) -> None:
        super().__init__()
        self.dim, self.keepdim, self.empty, self.batch_dims = dim, keepdim, empty, batch_dims

    def _options(self) -> dict[str, Any]:
        """Return the function's keyword arguments, without those that it lacks or that are off."""
        options = {"dim": self.dim, "keepdim": self.keepdim, "empty": self.empty}
        for name in _OPTIONAL_ATTRIBUTES:
            value = getattr(self, name, None)
            if value is not None and value is not False:
                options[name] = value
        return options | ({"batch_dims": self.batch_dims} if self.batch_dims != 0 else {})

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self._options().items())

    def forward(
        self,
        input: Tensor,
        mask: TensorLike | None = None,
        *,
        lengths: TensorLike | None = None,
        segments: Segments | TensorLike | None = None,
        indices: TensorLike | None = None,
    ) -> Any:
        """Pool each row of a batch, ignoring its padding.

        Channels come last by default, so ``(B, T, C)`` gives ``(B, C)``. For ``(B, C, T)``, make
        the module with ``dim=-1``.

        Args:
            input: The padded batch, such as ``(B, T, C)`` or ``(B, H, W, C)``. A jagged nested
                tensor is pooled over its ragged dim.
            mask: ``True`` or 1 for data, and ``False`` or 0 for padding. Usually ``(B, T)``; see
                :ref:`masks` for other shapes. By default, every position is kept.
            lengths: In place of ``mask``, for right padding: how many positions each row keeps.
                Usually ``(B,)``; see :ref:`lengths` for several dims. Default: ``None``.
            segments: For a packed batch: each position's segment id, or a
                :class:`~torchops.Segments`. Each segment is pooled apart, so ``(N, C)`` with ids
                ``(N,)`` gives ``(S, C)``. See :ref:`segments-concept`. Default: ``None``.
            indices: Integers ``(B, K)`` that name entries of ``input``, which is then a table
                ``(N, C)``. What is pooled, and what the other arguments describe, is
                ``input[indices]``. An index that is not kept is neither read nor checked. See
                :ref:`indices`. Default: ``None``.

        Returns:
            The pooled values, in the input's shape without the pooled dims. With ``segments``, the
            pooled dim stays, with an entry for each segment. A module that was made with
            ``return_indices=True`` returns the named tuple ``(values, indices)``. One that was made
            with several quantiles ``q`` adds a leading dim for them.

        Example:
            >>> pool = torchops.nn.GlobalMaxPool(dim=1)
            >>> pool(torch.tensor([[1.0, 3.0, 9.0]]), lengths=[2])
            tensor([3.])
        """
        return self._function(
            input, mask, lengths=lengths, segments=segments, indices=indices, **self._options()
        )


class _WeightedPool(_Pool):
    """A pool whose calls also take ``weights``."""

    def forward(
        self,
        input: Tensor,
        mask: TensorLike | None = None,
        *,
        lengths: TensorLike | None = None,
        segments: Segments | TensorLike | None = None,
        weights: TensorLike | None = None,
        indices: TensorLike | None = None,
    ) -> Tensor:
        """Pool each row of a batch, ignoring its padding.

        Channels come last by default, so ``(B, T, C)`` gives ``(B, C)``. For ``(B, C, T)``, make
        the module with ``dim=-1``.

        Args:
            input: The padded batch, such as ``(B, T, C)`` or ``(B, H, W, C)``. A jagged nested
                tensor is pooled over its ragged dim.
            mask: ``True`` or 1 for data, and ``False`` or 0 for padding. Usually ``(B, T)``; see
                :ref:`masks` for other shapes. By default, every position is kept.
            lengths: In place of ``mask``, for right padding: how many positions each row keeps.
                Usually ``(B,)``; see :ref:`lengths` for several dims. Default: ``None``.
            segments: For a packed batch: each position's segment id, or a
                :class:`~torchops.Segments`. Each segment is pooled apart, so ``(N, C)`` with ids
                ``(N,)`` gives ``(S, C)``. See :ref:`segments-concept`. Default: ``None``.
            weights: A floating weight for each position, shaped like a mask. It may need a
                gradient. Unlike a mask, a weight of 0 does not hide a NaN. By default, every weight
                is 1.
            indices: Integers ``(B, K)`` that name entries of ``input``, which is then a table
                ``(N, C)``. What is pooled, and what the other arguments describe, is
                ``input[indices]``. An index that is not kept is neither read nor checked. See
                :ref:`indices`. Default: ``None``.

        Returns:
            The pooled values, in the input's shape without the pooled dims. With ``segments``, the
            pooled dim stays, with an entry for each segment.

        Example:
            >>> pool = torchops.nn.GlobalAvgPool(dim=1)
            >>> pool(torch.tensor([[1.0, 5.0, 9.0]]), lengths=[2], weights=[[3.0, 1.0, 1.0]])
            tensor([2.])
        """
        per_call = {"lengths": lengths, "segments": segments, "indices": indices}
        return self._function(input, mask, weights=weights, **per_call, **self._options())


class GlobalAvgPool(_WeightedPool):
    """Average each row of a batch, ignoring its padding.

    Channels come last by default, so ``(B, T, C)`` gives ``(B, C)``. For ``(B, C, T)``, pass
    ``dim=-1``.

    ``result[b, c] = sum(w[b, t] * input[b, t, c]) / sum(w[b, t])`` over the kept ``t``, where ``w``
    is a call's weights. What the padding holds, even NaN, reaches neither the result nor a
    gradient. Half precision is added up in float32 and rounded once. A row whose kept weights add
    up to 0 counts as empty.

    Call it as ``pool(input, mask)``. A call also takes the keywords ``lengths``, ``segments``,
    ``weights`` and ``indices``. The module has no parameters, and runs
    :func:`torchops.global_avg_pool`.

    Args:
        dim: The dim or dims to pool. By default, all between the first and the last, or the dim
            that a call's ``segments`` divide.
        keepdim: Whether the pooled dims stay, with size 1. It cannot be combined with ``segments``.
            Default: ``False``.
        empty: The result for a row that keeps nothing, which passes no gradient. ``"raise"`` makes
            such a row a ``ValueError``. Default: 0.
        batch_dims: How many leading dims a call's ``indices`` share with its ``input``. With 1,
            each row has its own table, so ``(B, N, C)`` at ``(B, M, K)`` pools a tensor
            ``(B, M, K, C)``. Default: 0.
        dtype: The result's dtype. An integer input needs a floating one. By default it is the
            input's.
        sparse_grad: With ``indices``, whether the table's gradient is a sparse tensor, as with
            ``EmbeddingBag(sparse=True)``. It is for eager mode, first derivatives and
            ``batch_dims=0``. Default: ``False``.

    Example:
        >>> x = torch.tensor([[[1.0], [3.0], [torch.nan]], [[4.0], [5.0], [6.0]]])  # (B, T, C)
        >>> pool = torchops.nn.GlobalAvgPool()
        >>> pool(x, [[1, 1, 0], [1, 1, 1]])
        tensor([[2.],
                [5.]])
    """

    _function = staticmethod(ops.global_avg_pool)
    dtype: torch.dtype | None = None
    sparse_grad: bool = False

    def __init__(
        self,
        dim: Integers | None = None,
        keepdim: bool = False,
        empty: Empty = 0,
        *,
        batch_dims: int = 0,
        dtype: torch.dtype | None = None,
        sparse_grad: bool = False,
    ) -> None:
        """Average each row of a batch, ignoring its padding.

        Channels come last by default, so ``(B, T, C)`` gives ``(B, C)``. For ``(B, C, T)``, pass
        ``dim=-1``.

        Args:
            dim: The dim or dims to pool. By default, all between the first and the last, or the dim
                that a call's ``segments`` divide.
            keepdim: Whether the pooled dims stay, with size 1. It cannot be combined with
                ``segments``. Default: ``False``.
            empty: The result for a row that keeps nothing, which passes no gradient. ``"raise"``
                makes such a row a ``ValueError``. Default: 0.
            batch_dims: How many leading dims a call's ``indices`` share with its ``input``. With 1,
                each row has its own table, so ``(B, N, C)`` at ``(B, M, K)`` pools a tensor
                ``(B, M, K, C)``. Default: 0.
            dtype: The result's dtype. An integer input needs a floating one. By default it is the
                input's.
            sparse_grad: With ``indices``, whether the table's gradient is a sparse tensor, as with
                ``EmbeddingBag(sparse=True)``. It is for eager mode, first derivatives and
                ``batch_dims=0``. Default: ``False``.
        """
        super().__init__(dim, keepdim, empty, batch_dims)
        self.dtype = dtype
        self.sparse_grad = sparse_grad


class GlobalSumPool(_WeightedPool):
    """Add up each row of a batch, ignoring its padding.

    Channels come last by default, so ``(B, T, C)`` gives ``(B, C)``. For ``(B, C, T)``, pass
    ``dim=-1``.

    ``result[b, c] = sum(w[b, t] * input[b, t, c])`` over the kept ``t``, where ``w`` is a call's
    weights. What the padding holds, even NaN, reaches neither the result nor a gradient. Half
    precision is added up in float32 and rounded once. A row is empty only if it keeps nothing, and
    not if its weights cancel.

    Call it as ``pool(input, mask)``. A call also takes the keywords ``lengths``, ``segments``,
    ``weights`` and ``indices``. The module has no parameters, and runs
    :func:`torchops.global_sum_pool`.

    Args:
        dim: The dim or dims to pool. By default, all between the first and the last, or the dim
            that a call's ``segments`` divide.
        keepdim: Whether the pooled dims stay, with size 1. It cannot be combined with ``segments``.
            Default: ``False``.
        empty: The result for a row that keeps nothing, which passes no gradient. ``"raise"`` makes
            such a row a ``ValueError``. Default: 0.
        batch_dims: How many leading dims a call's ``indices`` share with its ``input``. With 1,
            each row has its own table, so ``(B, N, C)`` at ``(B, M, K)`` pools a tensor
            ``(B, M, K, C)``. Default: 0.
        dtype: The result's dtype. By default it is the input's, except that integers and bools give
            int64, and half precision gives float32 under autocast. With ``weights``, integers and
            bools need a floating one.
        sparse_grad: With ``indices``, whether the table's gradient is a sparse tensor, as with
            ``EmbeddingBag(sparse=True)``. It is for eager mode, first derivatives and
            ``batch_dims=0``. Default: ``False``.

    Example:
        >>> x = torch.tensor([[[1.0], [3.0], [torch.nan]], [[4.0], [5.0], [6.0]]])  # (B, T, C)
        >>> pool = torchops.nn.GlobalSumPool()
        >>> pool(x, [[1, 1, 0], [1, 1, 1]])
        tensor([[ 4.],
                [15.]])
    """

    _function = staticmethod(ops.global_sum_pool)
    dtype: torch.dtype | None = None
    sparse_grad: bool = False

    def __init__(
        self,
        dim: Integers | None = None,
        keepdim: bool = False,
        empty: Empty = 0,
        *,
        batch_dims: int = 0,
        dtype: torch.dtype | None = None,
        sparse_grad: bool = False,
    ) -> None:
        """Add up each row of a batch, ignoring its padding.

        Channels come last by default, so ``(B, T, C)`` gives ``(B, C)``. For ``(B, C, T)``, pass
        ``dim=-1``.

        Args:
            dim: The dim or dims to pool. By default, all between the first and the last, or the dim
                that a call's ``segments`` divide.
            keepdim: Whether the pooled dims stay, with size 1. It cannot be combined with
                ``segments``. Default: ``False``.
            empty: The result for a row that keeps nothing, which passes no gradient. ``"raise"``
                makes such a row a ``ValueError``. Default: 0.
            batch_dims: How many leading dims a call's ``indices`` share with its ``input``. With 1,
                each row has its own table, so ``(B, N, C)`` at ``(B, M, K)`` pools a tensor
                ``(B, M, K, C)``. Default: 0.
            dtype: The result's dtype. By default it is the input's, except that integers and bools
                give int64, and half precision gives float32 under autocast. With ``weights``,
                integers and bools need a floating one.
            sparse_grad: With ``indices``, whether the table's gradient is a sparse tensor, as with
                ``EmbeddingBag(sparse=True)``. It is for eager mode, first derivatives and
                ``batch_dims=0``. Default: ``False``.
        """
        super().__init__(dim, keepdim, empty, batch_dims)
        self.dtype = dtype
        self.sparse_grad = sparse_grad


class GlobalProdPool(_Pool):
    """Multiply the values of each row of a batch, ignoring its padding.

    Channels come last by default, so ``(B, T, C)`` gives ``(B, C)``. For ``(B, C, T)``, pass
    ``dim=-1``.

    ``result[b, c] = prod(input[b, t, c])`` over the kept ``t``. What the padding holds, even NaN,
    reaches neither the result nor a gradient. The first and second derivatives are right at zeros
    too.

    Call it as ``pool(input, mask)``. A call also takes the keywords ``lengths``, ``segments`` and
    ``indices``. The module has no parameters, and runs :func:`torchops.global_prod_pool`.

    Args:
        dim: The dim or dims to pool. By default, all between the first and the last, or the dim
            that a call's ``segments`` divide.
        keepdim: Whether the pooled dims stay, with size 1. It cannot be combined with ``segments``.
            Default: ``False``.
        empty: The result for a row that keeps nothing, which passes no gradient. ``"raise"`` makes
            such a row a ``ValueError``. Default: 1.
        batch_dims: How many leading dims a call's ``indices`` share with its ``input``. With 1,
            each row has its own table, so ``(B, N, C)`` at ``(B, M, K)`` pools a tensor
            ``(B, M, K, C)``. Default: 0.
        dtype: The result's dtype. By default it is the input's, except that integers and bools give
            int64, and half precision gives float32 under autocast.

    Example:
        >>> x = torch.tensor([[[1.0], [3.0], [torch.nan]], [[4.0], [5.0], [6.0]]])  # (B, T, C)
        >>> pool = torchops.nn.GlobalProdPool()
        >>> pool(x, [[1, 1, 0], [1, 1, 1]])
        tensor([[  3.],
                [120.]])
    """

    _function = staticmethod(ops.global_prod_pool)
    dtype: torch.dtype | None = None

    def __init__(
        self,
        dim: Integers | None = None,
        keepdim: bool = False,
        empty: Empty = 1,
        *,
        batch_dims: int = 0,
        dtype: torch.dtype | None = None,
    ) -> None:
        """Multiply the values of each row of a batch, ignoring its padding.

        Channels come last by default, so ``(B, T, C)`` gives ``(B, C)``. For ``(B, C, T)``, pass
        ``dim=-1``.

        Args:
            dim: The dim or dims to pool. By default, all between the first and the last, or the dim
                that a call's ``segments`` divide.
            keepdim: Whether the pooled dims stay, with size 1. It cannot be combined with
                ``segments``. Default: ``False``.
            empty: The result for a row that keeps nothing, which passes no gradient. ``"raise"``
                makes such a row a ``ValueError``. Default: 1.
            batch_dims: How many leading dims a call's ``indices`` share with its ``input``. With 1,
                each row has its own table, so ``(B, N, C)`` at ``(B, M, K)`` pools a tensor
                ``(B, M, K, C)``. Default: 0.
            dtype: The result's dtype. By default it is the input's, except that integers and bools
                give int64, and half precision gives float32 under autocast.
        """
        super().__init__(dim, keepdim, empty, batch_dims)
        self.dtype = dtype


class GlobalMaxPool(_Pool):
    """Take the maximum of each row of a batch, ignoring its padding.

    Channels come last by default, so ``(B, T, C)`` gives ``(B, C)``. For ``(B, C, T)``, pass
    ``dim=-1``.

    ``result[b, c] = max(input[b, t, c])`` over the kept ``t``. What the padding holds, even NaN,
    reaches neither the result nor a gradient. A kept NaN wins. Of equal values, the earliest in
    row-major order takes the gradient.

    Call it as ``pool(input, mask)``. A call also takes the keywords ``lengths``, ``segments`` and
    ``indices``. The module has no parameters, and runs :func:`torchops.global_max_pool`.

    Args:
        dim: The dim or dims to pool. By default, all between the first and the last, or the dim
            that a call's ``segments`` divide.
        keepdim: Whether the pooled dims stay, with size 1. It cannot be combined with ``segments``.
            Default: ``False``.
        empty: The result for a row that keeps nothing, which passes no gradient. ``"raise"`` makes
            such a row a ``ValueError``. Default: 0.
        batch_dims: How many leading dims a call's ``indices`` share with its ``input``. With 1,
            each row has its own table, so ``(B, N, C)`` at ``(B, M, K)`` pools a tensor
            ``(B, M, K, C)``. Default: 0.
        return_indices: Whether to also return the position that each value came from.
            Default: ``False``.

    Example:
        >>> x = torch.tensor([[[1.0], [3.0], [torch.nan]], [[4.0], [5.0], [6.0]]])  # (B, T, C)
        >>> pool = torchops.nn.GlobalMaxPool()
        >>> pool(x, [[1, 1, 0], [1, 1, 1]])
        tensor([[3.],
                [6.]])
    """

    _function = staticmethod(ops.global_max_pool)
    return_indices: bool = False

    def __init__(
        self,
        dim: Integers | None = None,
        keepdim: bool = False,
        empty: Empty = 0,
        *,
        batch_dims: int = 0,
        return_indices: bool = False,
    ) -> None:
        """Take the maximum of each row of a batch, ignoring its padding.

        Channels come last by default, so ``(B, T, C)`` gives ``(B, C)``. For ``(B, C, T)``, pass
        ``dim=-1``.

        Args:
            dim: The dim or dims to pool. By default, all between the first and the last, or the dim
                that a call's ``segments`` divide.
            keepdim: Whether the pooled dims stay, with size 1. It cannot be combined with
                ``segments``. Default: ``False``.
            empty: The result for a row that keeps nothing, which passes no gradient. ``"raise"``
                makes such a row a ``ValueError``. Default: 0.
            batch_dims: How many leading dims a call's ``indices`` share with its ``input``. With 1,
                each row has its own table, so ``(B, N, C)`` at ``(B, M, K)`` pools a tensor
                ``(B, M, K, C)``. Default: 0.
            return_indices: Whether to also return the position that each value came from.
                Default: ``False``.
        """
        super().__init__(dim, keepdim, empty, batch_dims)
        self.return_indices = return_indices


class GlobalMinPool(_Pool):
    """Take the minimum of each row of a batch, ignoring its padding.

    Channels come last by default, so ``(B, T, C)`` gives ``(B, C)``. For ``(B, C, T)``, pass
    ``dim=-1``.

    ``result[b, c] = min(input[b, t, c])`` over the kept ``t``. What the padding holds, even NaN,
    reaches neither the result nor a gradient. A kept NaN wins. Of equal values, the earliest in
    row-major order takes the gradient.

    Call it as ``pool(input, mask)``. A call also takes the keywords ``lengths``, ``segments`` and
    ``indices``. The module has no parameters, and runs :func:`torchops.global_min_pool`.

    Args:
        dim: The dim or dims to pool. By default, all between the first and the last, or the dim
            that a call's ``segments`` divide.
        keepdim: Whether the pooled dims stay, with size 1. It cannot be combined with ``segments``.
            Default: ``False``.
        empty: The result for a row that keeps nothing, which passes no gradient. ``"raise"`` makes
            such a row a ``ValueError``. Default: 0.
        batch_dims: How many leading dims a call's ``indices`` share with its ``input``. With 1,
            each row has its own table, so ``(B, N, C)`` at ``(B, M, K)`` pools a tensor
            ``(B, M, K, C)``. Default: 0.
        return_indices: Whether to also return the position that each value came from.
            Default: ``False``.

    Example:
        >>> x = torch.tensor([[[1.0], [3.0], [torch.nan]], [[4.0], [5.0], [6.0]]])  # (B, T, C)
        >>> pool = torchops.nn.GlobalMinPool()
        >>> pool(x, [[1, 1, 0], [1, 1, 1]])
        tensor([[1.],
                [4.]])
    """

    _function = staticmethod(ops.global_min_pool)
    return_indices: bool = False

    def __init__(
        self,
        dim: Integers | None = None,
        keepdim: bool = False,
        empty: Empty = 0,
        *,
        batch_dims: int = 0,
        return_indices: bool = False,
    ) -> None:
        """Take the minimum of each row of a batch, ignoring its padding.

        Channels come last by default, so ``(B, T, C)`` gives ``(B, C)``. For ``(B, C, T)``, pass
        ``dim=-1``.

        Args:
            dim: The dim or dims to pool. By default, all between the first and the last, or the dim
                that a call's ``segments`` divide.
            keepdim: Whether the pooled dims stay, with size 1. It cannot be combined with
                ``segments``. Default: ``False``.
            empty: The result for a row that keeps nothing, which passes no gradient. ``"raise"``
                makes such a row a ``ValueError``. Default: 0.
            batch_dims: How many leading dims a call's ``indices`` share with its ``input``. With 1,
                each row has its own table, so ``(B, N, C)`` at ``(B, M, K)`` pools a tensor
                ``(B, M, K, C)``. Default: 0.
            return_indices: Whether to also return the position that each value came from.
                Default: ``False``.
        """
        super().__init__(dim, keepdim, empty, batch_dims)
        self.return_indices = return_indices


class GlobalVarPool(_WeightedPool):
    """Take the variance of each row of a batch, ignoring its padding.

    Channels come last by default, so ``(B, T, C)`` gives ``(B, C)``. For ``(B, C, T)``, pass
    ``dim=-1``.

    ``result[b, c] = sum(w * (input[b, t, c] - mean) ** 2) / (sum(w) - correction)`` over the kept
    ``t``, where ``w`` is a call's weights. What the padding holds, even NaN, reaches neither the
    result nor a gradient. A large mean costs no accuracy. A row with ``sum(w) <= correction``
    counts as empty.

    Call it as ``pool(input, mask)``. A call also takes the keywords ``lengths``, ``segments``,
    ``weights`` and ``indices``. The module has no parameters, and runs
    :func:`torchops.global_var_pool`.

    Args:
        dim: The dim or dims to pool. By default, all between the first and the last, or the dim
            that a call's ``segments`` divide.
        keepdim: Whether the pooled dims stay, with size 1. It cannot be combined with ``segments``.
            Default: ``False``.
        empty: The result for a row that keeps nothing, which passes no gradient. ``"raise"`` makes
            such a row a ``ValueError``. Default: 0.
        batch_dims: How many leading dims a call's ``indices`` share with its ``input``. With 1,
            each row has its own table, so ``(B, N, C)`` at ``(B, M, K)`` pools a tensor
            ``(B, M, K, C)``. Default: 0.
        correction: What is subtracted from the number of kept positions, or from their total
            weight, before dividing. Pass 1 for the unbiased estimate, which is PyTorch's default.
            Default: 0.
        dtype: The result's dtype. An integer input needs a floating one. By default it is the
            input's, but real for a complex input.

    Example:
        >>> x = torch.tensor([[[1.0], [3.0], [torch.nan]], [[4.0], [5.0], [6.0]]])  # (B, T, C)
        >>> pool = torchops.nn.GlobalVarPool()
        >>> pool(x, [[1, 1, 0], [1, 1, 1]])
        tensor([[1.0000],
                [0.6667]])
    """

    _function = staticmethod(ops.global_var_pool)
    dtype: torch.dtype | None = None

    def __init__(
        self,
        dim: Integers | None = None,
        keepdim: bool = False,
        empty: Empty = 0,
        *,
        batch_dims: int = 0,
        correction: float = 0,
        dtype: torch.dtype | None = None,
    ) -> None:
        """Take the variance of each row of a batch, ignoring its padding.

        Channels come last by default, so ``(B, T, C)`` gives ``(B, C)``. For ``(B, C, T)``, pass
        ``dim=-1``.

        Args:
            dim: The dim or dims to pool. By default, all between the first and the last, or the dim
                that a call's ``segments`` divide.
            keepdim: Whether the pooled dims stay, with size 1. It cannot be combined with
                ``segments``. Default: ``False``.
            empty: The result for a row that keeps nothing, which passes no gradient. ``"raise"``
                makes such a row a ``ValueError``. Default: 0.
            batch_dims: How many leading dims a call's ``indices`` share with its ``input``. With 1,
                each row has its own table, so ``(B, N, C)`` at ``(B, M, K)`` pools a tensor
                ``(B, M, K, C)``. Default: 0.
            correction: What is subtracted from the number of kept positions, or from their total
                weight, before dividing. Pass 1 for the unbiased estimate, which is PyTorch's
                default. Default: 0.
            dtype: The result's dtype. An integer input needs a floating one. By default it is the
                input's, but real for a complex input.
        """
        super().__init__(dim, keepdim, empty, batch_dims)
        self.correction = correction
        self.dtype = dtype


class GlobalStdPool(_WeightedPool):
    """Take the standard deviation of each row of a batch, ignoring its padding.

    Channels come last by default, so ``(B, T, C)`` gives ``(B, C)``. For ``(B, C, T)``, pass
    ``dim=-1``.

    ``result[b, c] = sqrt(sum(w * (input[b, t, c] - mean) ** 2) / (sum(w) - correction))`` over the
    kept ``t``, where ``w`` is a call's weights. What the padding holds, even NaN, reaches neither
    the result nor a gradient. A large mean costs no accuracy. A row with ``sum(w) <= correction``
    counts as empty. A constant row gives exactly 0 and a zero gradient, so no epsilon is needed.

    Call it as ``pool(input, mask)``. A call also takes the keywords ``lengths``, ``segments``,
    ``weights`` and ``indices``. The module has no parameters, and runs
    :func:`torchops.global_std_pool`.

    Args:
        dim: The dim or dims to pool. By default, all between the first and the last, or the dim
            that a call's ``segments`` divide.
        keepdim: Whether the pooled dims stay, with size 1. It cannot be combined with ``segments``.
            Default: ``False``.
        empty: The result for a row that keeps nothing, which passes no gradient. ``"raise"`` makes
            such a row a ``ValueError``. Default: 0.
        batch_dims: How many leading dims a call's ``indices`` share with its ``input``. With 1,
            each row has its own table, so ``(B, N, C)`` at ``(B, M, K)`` pools a tensor
            ``(B, M, K, C)``. Default: 0.
        correction: What is subtracted from the number of kept positions, or from their total
            weight, before dividing. Pass 1 for the unbiased estimate, which is PyTorch's default.
            Default: 0.
        dtype: The result's dtype. An integer input needs a floating one. By default it is the
            input's, but real for a complex input.

    Example:
        >>> x = torch.tensor([[[1.0], [3.0], [torch.nan]], [[4.0], [5.0], [6.0]]])  # (B, T, C)
        >>> pool = torchops.nn.GlobalStdPool()
        >>> pool(x, [[1, 1, 0], [1, 1, 1]])
        tensor([[1.0000],
                [0.8165]])
    """

    _function = staticmethod(ops.global_std_pool)
    dtype: torch.dtype | None = None

    def __init__(
        self,
        dim: Integers | None = None,
        keepdim: bool = False,
        empty: Empty = 0,
        *,
        batch_dims: int = 0,
        correction: float = 0,
        dtype: torch.dtype | None = None,
    ) -> None:
        """Take the standard deviation of each row of a batch, ignoring its padding.

        Channels come last by default, so ``(B, T, C)`` gives ``(B, C)``. For ``(B, C, T)``, pass
        ``dim=-1``.

        Args:
            dim: The dim or dims to pool. By default, all between the first and the last, or the dim
                that a call's ``segments`` divide.
            keepdim: Whether the pooled dims stay, with size 1. It cannot be combined with
                ``segments``. Default: ``False``.
            empty: The result for a row that keeps nothing, which passes no gradient. ``"raise"``
                makes such a row a ``ValueError``. Default: 0.
            batch_dims: How many leading dims a call's ``indices`` share with its ``input``. With 1,
                each row has its own table, so ``(B, N, C)`` at ``(B, M, K)`` pools a tensor
                ``(B, M, K, C)``. Default: 0.
            correction: What is subtracted from the number of kept positions, or from their total
                weight, before dividing. Pass 1 for the unbiased estimate, which is PyTorch's
                default. Default: 0.
            dtype: The result's dtype. An integer input needs a floating one. By default it is the
                input's, but real for a complex input.
        """
        super().__init__(dim, keepdim, empty, batch_dims)
        self.correction = correction
        self.dtype = dtype


class GlobalFirstPool(_Pool):
    """Take the first position of each row of a batch that is not padding.

    Channels come last by default, so ``(B, T, C)`` gives ``(B, C)``. For ``(B, C, T)``, pass
    ``dim=-1``.

    ``result[b, c] = input[b, t, c]`` for the first kept ``t``, in row-major order. No other
    position of ``input`` is read.

    Call it as ``pool(input, mask)``. A call also takes the keywords ``lengths``, ``segments`` and
    ``indices``. The module has no parameters, and runs :func:`torchops.global_first_pool`.

    Args:
        dim: The dim or dims to pool. By default, all between the first and the last, or the dim
            that a call's ``segments`` divide.
        keepdim: Whether the pooled dims stay, with size 1. It cannot be combined with ``segments``.
            Default: ``False``.
        empty: The result for a row that keeps nothing, which passes no gradient. ``"raise"`` makes
            such a row a ``ValueError``. Default: 0.
        batch_dims: How many leading dims a call's ``indices`` share with its ``input``. With 1,
            each row has its own table, so ``(B, N, C)`` at ``(B, M, K)`` pools a tensor
            ``(B, M, K, C)``. Default: 0.
        return_indices: Whether to also return the position that each value came from.
            Default: ``False``.

    Example:
        >>> x = torch.tensor([[[1.0], [3.0], [torch.nan]], [[4.0], [5.0], [6.0]]])  # (B, T, C)
        >>> pool = torchops.nn.GlobalFirstPool()
        >>> pool(x, [[1, 1, 0], [1, 1, 1]])
        tensor([[1.],
                [4.]])
    """

    _function = staticmethod(ops.global_first_pool)
    return_indices: bool = False

    def __init__(
        self,
        dim: Integers | None = None,
        keepdim: bool = False,
        empty: Empty = 0,
        *,
        batch_dims: int = 0,
        return_indices: bool = False,
    ) -> None:
        """Take the first position of each row of a batch that is not padding.

        Channels come last by default, so ``(B, T, C)`` gives ``(B, C)``. For ``(B, C, T)``, pass
        ``dim=-1``.

        Args:
            dim: The dim or dims to pool. By default, all between the first and the last, or the dim
                that a call's ``segments`` divide.
            keepdim: Whether the pooled dims stay, with size 1. It cannot be combined with
                ``segments``. Default: ``False``.
            empty: The result for a row that keeps nothing, which passes no gradient. ``"raise"``
                makes such a row a ``ValueError``. Default: 0.
            batch_dims: How many leading dims a call's ``indices`` share with its ``input``. With 1,
                each row has its own table, so ``(B, N, C)`` at ``(B, M, K)`` pools a tensor
                ``(B, M, K, C)``. Default: 0.
            return_indices: Whether to also return the position that each value came from.
                Default: ``False``.
        """
        super().__init__(dim, keepdim, empty, batch_dims)
        self.return_indices = return_indices


class GlobalLastPool(_Pool):
    """Take the last position of each row of a batch that is not padding.

    Channels come last by default, so ``(B, T, C)`` gives ``(B, C)``. For ``(B, C, T)``, pass
    ``dim=-1``.

    ``result[b, c] = input[b, t, c]`` for the last kept ``t``, in row-major order. No other position
    of ``input`` is read.

    Call it as ``pool(input, mask)``. A call also takes the keywords ``lengths``, ``segments`` and
    ``indices``. The module has no parameters, and runs :func:`torchops.global_last_pool`.

    Args:
        dim: The dim or dims to pool. By default, all between the first and the last, or the dim
            that a call's ``segments`` divide.
        keepdim: Whether the pooled dims stay, with size 1. It cannot be combined with ``segments``.
            Default: ``False``.
        empty: The result for a row that keeps nothing, which passes no gradient. ``"raise"`` makes
            such a row a ``ValueError``. Default: 0.
        batch_dims: How many leading dims a call's ``indices`` share with its ``input``. With 1,
            each row has its own table, so ``(B, N, C)`` at ``(B, M, K)`` pools a tensor
            ``(B, M, K, C)``. Default: 0.
        return_indices: Whether to also return the position that each value came from.
            Default: ``False``.

    Example:
        >>> x = torch.tensor([[[1.0], [3.0], [torch.nan]], [[4.0], [5.0], [6.0]]])  # (B, T, C)
        >>> pool = torchops.nn.GlobalLastPool()
        >>> pool(x, [[1, 1, 0], [1, 1, 1]])
        tensor([[3.],
                [6.]])
    """

    _function = staticmethod(ops.global_last_pool)
    return_indices: bool = False

    def __init__(
        self,
        dim: Integers | None = None,
        keepdim: bool = False,
        empty: Empty = 0,
        *,
        batch_dims: int = 0,
        return_indices: bool = False,
    ) -> None:
        """Take the last position of each row of a batch that is not padding.

        Channels come last by default, so ``(B, T, C)`` gives ``(B, C)``. For ``(B, C, T)``, pass
        ``dim=-1``.

        Args:
            dim: The dim or dims to pool. By default, all between the first and the last, or the dim
                that a call's ``segments`` divide.
            keepdim: Whether the pooled dims stay, with size 1. It cannot be combined with
                ``segments``. Default: ``False``.
            empty: The result for a row that keeps nothing, which passes no gradient. ``"raise"``
                makes such a row a ``ValueError``. Default: 0.
            batch_dims: How many leading dims a call's ``indices`` share with its ``input``. With 1,
                each row has its own table, so ``(B, N, C)`` at ``(B, M, K)`` pools a tensor
                ``(B, M, K, C)``. Default: 0.
            return_indices: Whether to also return the position that each value came from.
                Default: ``False``.
        """
        super().__init__(dim, keepdim, empty, batch_dims)
        self.return_indices = return_indices


class GlobalLogSumExpPool(_Pool):
    """Take the log-sum-exp, a smooth maximum, of each row of a batch, ignoring its padding.

    Channels come last by default, so ``(B, T, C)`` gives ``(B, C)``. For ``(B, C, T)``, pass
    ``dim=-1``.

    ``result[b, c] = log(sum(exp(input[b, t, c])))`` over the kept ``t``. What the padding holds,
    even NaN, reaches neither the result nor a gradient. A row that keeps only -inf gives -inf, with
    a zero gradient.

    Call it as ``pool(input, mask)``. A call also takes the keywords ``lengths``, ``segments`` and
    ``indices``. The module has no parameters, and runs :func:`torchops.global_logsumexp_pool`.

    Args:
        dim: The dim or dims to pool. By default, all between the first and the last, or the dim
            that a call's ``segments`` divide.
        keepdim: Whether the pooled dims stay, with size 1. It cannot be combined with ``segments``.
            Default: ``False``.
        empty: The result for a row that keeps nothing, which passes no gradient. ``"raise"`` makes
            such a row a ``ValueError``. Default: -inf.
        batch_dims: How many leading dims a call's ``indices`` share with its ``input``. With 1,
            each row has its own table, so ``(B, N, C)`` at ``(B, M, K)`` pools a tensor
            ``(B, M, K, C)``. Default: 0.
        dtype: The result's floating dtype. By default it is the input's, but at least float32 under
            autocast.

    Example:
        >>> x = torch.tensor([[[1.0], [3.0], [torch.nan]], [[4.0], [5.0], [6.0]]])  # (B, T, C)
        >>> pool = torchops.nn.GlobalLogSumExpPool()
        >>> pool(x, [[1, 1, 0], [1, 1, 1]])
        tensor([[3.1269],
                [6.4076]])
    """

    _function = staticmethod(ops.global_logsumexp_pool)
    dtype: torch.dtype | None = None

    def __init__(
        self,
        dim: Integers | None = None,
        keepdim: bool = False,
        empty: Empty = -torch.inf,
        *,
        batch_dims: int = 0,
        dtype: torch.dtype | None = None,
    ) -> None:
        """Take the log-sum-exp, a smooth maximum, of each row of a batch, ignoring its padding.

        Channels come last by default, so ``(B, T, C)`` gives ``(B, C)``. For ``(B, C, T)``, pass
        ``dim=-1``.

        Args:
            dim: The dim or dims to pool. By default, all between the first and the last, or the dim
                that a call's ``segments`` divide.
            keepdim: Whether the pooled dims stay, with size 1. It cannot be combined with
                ``segments``. Default: ``False``.
            empty: The result for a row that keeps nothing, which passes no gradient. ``"raise"``
                makes such a row a ``ValueError``. Default: -inf.
            batch_dims: How many leading dims a call's ``indices`` share with its ``input``. With 1,
                each row has its own table, so ``(B, N, C)`` at ``(B, M, K)`` pools a tensor
                ``(B, M, K, C)``. Default: 0.
            dtype: The result's floating dtype. By default it is the input's, but at least float32
                under autocast.
        """
        super().__init__(dim, keepdim, empty, batch_dims)
        self.dtype = dtype


class GlobalQuantilePool(_Pool):
    """Take the median, or another quantile, of each row of a batch, ignoring its padding.

    Channels come last by default, so ``(B, T, C)`` gives ``(B, C)``. For ``(B, C, T)``, pass
    ``dim=-1``.

    ``result[b, c] = torch.quantile(input[b, t, c], q)`` over the kept ``t``. What the padding
    holds, even NaN, reaches neither the result nor a gradient. A kept NaN gives NaN.

    Call it as ``pool(input, mask)``. A call also takes the keywords ``lengths``, ``segments`` and
    ``indices``. The module has no parameters, and runs :func:`torchops.global_quantile_pool`.

    Args:
        dim: The dim or dims to pool. By default, all between the first and the last, or the dim
            that a call's ``segments`` divide.
        keepdim: Whether the pooled dims stay, with size 1. It cannot be combined with ``segments``.
            Default: ``False``.
        empty: The result for a row that keeps nothing, which passes no gradient. ``"raise"`` makes
            such a row a ``ValueError``. Default: 0.
        batch_dims: How many leading dims a call's ``indices`` share with its ``input``. With 1,
            each row has its own table, so ``(B, N, C)`` at ``(B, M, K)`` pools a tensor
            ``(B, M, K, C)``. Default: 0.
        q: The quantile, from 0 to 1, or a sequence or a vector of ``Q`` quantiles. With
            ``"linear"``, a tensor may need a gradient. Default: 0.5.
        interpolation: What to take between two values: ``"linear"``, ``"midpoint"``, ``"lower"``,
            ``"higher"`` or ``"nearest"``. The last three take integer input too.
            Default: ``"linear"``.

    Example:
        >>> x = torch.tensor([[[1.0], [3.0], [torch.nan]], [[4.0], [5.0], [6.0]]])  # (B, T, C)
        >>> pool = torchops.nn.GlobalQuantilePool()
        >>> pool(x, [[1, 1, 0], [1, 1, 1]])
        tensor([[2.],
                [5.]])
    """

    _function = staticmethod(ops.global_quantile_pool)

    def __init__(
        self,
        dim: Integers | None = None,
        keepdim: bool = False,
        empty: Empty = 0,
        *,
        batch_dims: int = 0,
        q: float | TensorLike = 0.5,
        interpolation: Interpolation = "linear",
    ) -> None:
        """Take the median, or another quantile, of each row of a batch, ignoring its padding.

        Channels come last by default, so ``(B, T, C)`` gives ``(B, C)``. For ``(B, C, T)``, pass
        ``dim=-1``.

        Args:
            dim: The dim or dims to pool. By default, all between the first and the last, or the dim
                that a call's ``segments`` divide.
            keepdim: Whether the pooled dims stay, with size 1. It cannot be combined with
                ``segments``. Default: ``False``.
            empty: The result for a row that keeps nothing, which passes no gradient. ``"raise"``
                makes such a row a ``ValueError``. Default: 0.
            batch_dims: How many leading dims a call's ``indices`` share with its ``input``. With 1,
                each row has its own table, so ``(B, N, C)`` at ``(B, M, K)`` pools a tensor
                ``(B, M, K, C)``. Default: 0.
            q: The quantile, from 0 to 1, or a sequence or a vector of ``Q`` quantiles. With
                ``"linear"``, a tensor may need a gradient. Default: 0.5.
            interpolation: What to take between two values: ``"linear"``, ``"midpoint"``,
                ``"lower"``, ``"higher"`` or ``"nearest"``. The last three take integer input too.
                Default: ``"linear"``.
        """
        super().__init__(dim, keepdim, empty, batch_dims)
        self.q = q
        self.interpolation = interpolation


class MaskedBatchNorm(torch.nn.modules.batchnorm._BatchNorm):
    """Batch normalisation whose statistics ignore the padding, for input of any rank.

    It replaces ``torch.nn.BatchNorm1d``, ``2d`` and ``3d``, and has their state dict. As there,
    channels come first by default: ``(B, C, T)`` with a mask ``(B, T)``. Padding gives 0.
    A batch that keeps fewer than two positions leaves the running statistics alone.

    To span ranks, pass ``process_group``. Do not use ``SyncBatchNorm.convert_sync_batchnorm``,
    which replaces this module with one that takes no mask.

    Args:
        num_features: The number of channels, ``C``.
        eps: Added to the variance. Default: 1e-5.
        momentum: The latest batch's share of the running statistics, or None for a plain average
            of all batches. Default: 0.1.
        affine: Whether to learn a scale and a shift for each channel. Default: True.
        track_running_stats: Whether to keep running statistics for ``eval()``. Without them, it
            too uses the batch's own. Default: True.
        device: The device of the parameters and buffers. Default: PyTorch's default.
        dtype: Their floating dtype. The input may have another. Default: PyTorch's default.
        bias: With ``affine``, whether to learn the shift. Default: True.
        channel_dim: The dim that has the channels, such as -1 for ``(B, T, C)``. Dim 0 is the
            batch. Default: 1.
        process_group: Data-parallel ranks, such as ``torch.distributed.group.WORLD``. In training
            the statistics span them, and gradients flow as in ``SyncBatchNorm``. Their widths may
            differ, and a rank may have no rows. Default: None, for this process alone.

    Example:
        >>> norm = torchops.nn.MaskedBatchNorm(1, affine=False)
        >>> norm(torch.tensor([[[1.0, 3.0, torch.nan]]]), lengths=[2])
        tensor([[[-1.0000,  1.0000,  0.0000]]])
    """

    process_group: Any = None  # Pickles from before 0.5 lack it.

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
        channel_dim: int = 1,
        process_group: Any = None,
    ) -> None:
        """Batch normalisation whose statistics ignore the padding, for input of any rank.

        Channels come first by default: ``(B, C, T)`` with a mask ``(B, T)``. Padding gives 0.

        Args:
            num_features: The number of channels, ``C``.
            eps: Added to the variance. Default: 1e-5.
            momentum: The latest batch's share of the running statistics, or None for a plain
                average of all batches. Default: 0.1.
            affine: Whether to learn a scale and a shift for each channel. Default: True.
            track_running_stats: Whether to keep running statistics for ``eval()``. Without them, it
                too uses the batch's own. Default: True.
            device: The device of the parameters and buffers. Default: PyTorch's default.
            dtype: Their floating dtype. The input may have another. Default: PyTorch's default.
            bias: With ``affine``, whether to learn the shift. Default: True.
            channel_dim: The dim that has the channels, such as -1 for ``(B, T, C)``. Dim 0 is the
                batch. Default: 1.
            process_group: Data-parallel ranks, such as ``torch.distributed.group.WORLD``. In
                training the statistics span them, and gradients flow as in ``SyncBatchNorm``. Their
                widths may differ, and a rank may have no rows. Default: None, for this process
                alone.
        """
        if process_group is not None:
            check_process_group("MaskedBatchNorm", "process_group", process_group)
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype)
        if not bias:  # Older releases of PyTorch have no such argument.
            self.register_parameter("bias", None)
        self.channel_dim, self.process_group = channel_dim, process_group

    def reset_parameters(self) -> None:
        """Reset the running statistics, the scale to 1, and the shift to 0."""
        self.reset_running_stats()
        if self.weight is not None:
            torch.nn.init.ones_(self.weight)
        if self.bias is not None:
            torch.nn.init.zeros_(self.bias)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, channel_dim={self.channel_dim}"

    def __deepcopy__(self, memo: dict[int, Any]) -> "MaskedBatchNorm":
        """Copy the module but share its process group, as ``AveragedModel`` needs."""
        memo[id(self)] = clone = self.__new__(type(self))
        memo[id(self.process_group)] = self.process_group
        clone.__dict__ = copy.deepcopy(self.__dict__, memo)
        return clone

    def forward(
        self, input: Tensor, mask: TensorLike | None = None, *, lengths: TensorLike | None = None
    ) -> Tensor:
        """Normalise the kept positions of ``input``.

        Channels come first by default. For each channel,
        ``result = (input - mean) / sqrt(var + eps) * weight + bias``.

        Args:
            input: A floating batch, such as ``(B, C, T)`` or ``(B, C, H, W)``.
            mask: ``True`` or 1 for data, and ``False`` or 0 for padding. It has the input's shape
                without the channels, such as ``(B, T)``, or with a size of 1 for them. By default,
                every position is kept.
            lengths: In place of ``mask``, for right padding: ``(B,)``, or ``(B, 2)`` for images.
                Default: ``None``.

        Returns:
            A tensor of the input's shape and dtype, with 0 in the padding.

        Example:
            >>> norm = torchops.nn.MaskedBatchNorm(1, affine=False)
            >>> norm(torch.tensor([[[9.0, 1.0, 3.0]]]), [[0, 1, 1]])
            tensor([[[ 0.0000, -1.0000,  1.0000]]])
        """
        if self.process_group is not None:  # It may have been assigned after the constructor ran.
            check_process_group("MaskedBatchNorm", "process_group", self.process_group)
        state = (
            self.weight,
            self.bias,
            self.running_mean,
            self.running_var,
            self.num_batches_tracked,
        )
        if self.training and not self.track_running_stats:
            state = self.weight, self.bias, None, None, None
        return batch_norm(
            *(input, mask, *state),
            lengths=lengths,
            channels=self.num_features,
            channel_dim=self.channel_dim,
            training=self.training,
            momentum=self.momentum,
            eps=self.eps,
            process_group=self.process_group,
        )
