"""Modules for the global pools, which have no parameters, and batch norm for padded batches."""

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


# Pickles hold these classes' import paths and attribute names, so neither may change.
class _Pool(torch.nn.Module):
    _function: Any
    batch_dims: int = 0  # Pickles from before 0.5 lack it.

    def __init__(
        self,
        dim: Integers | None = None,
        keepdim: bool = False,
        empty: Empty = 0,
        *,
        batch_dims: int = 0,
    ) -> None:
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
        return self._function(
            input, mask, lengths=lengths, segments=segments, indices=indices, **self._options()
        )


class _TypedPool(_Pool):
    dtype: torch.dtype | None = None  # for pickles that lack it

    def __init__(
        self,
        dim: Integers | None = None,
        keepdim: bool = False,
        empty: Empty = 0,
        *,
        batch_dims: int = 0,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(dim, keepdim, empty, batch_dims=batch_dims)
        self.dtype = dtype


class _WeightedPool(_TypedPool):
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
        given = {"lengths": lengths, "segments": segments, "weights": weights, "indices": indices}
        return self._function(input, mask, **given, **self._options())


class _LinearPool(_WeightedPool):
    sparse_grad: bool = False  # for pickles that lack it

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
        super().__init__(dim, keepdim, empty, batch_dims=batch_dims, dtype=dtype)
        self.sparse_grad = sparse_grad


class _VariancePool(_WeightedPool):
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
        super().__init__(dim, keepdim, empty, batch_dims=batch_dims, dtype=dtype)
        self.correction = correction


class _PickingPool(_Pool):
    return_indices: bool = False  # for pickles that lack it

    def __init__(
        self,
        dim: Integers | None = None,
        keepdim: bool = False,
        empty: Empty = 0,
        *,
        batch_dims: int = 0,
        return_indices: bool = False,
    ) -> None:
        super().__init__(dim, keepdim, empty, batch_dims=batch_dims)
        self.return_indices = return_indices


class GlobalAvgPool(_LinearPool):
    """:func:`torchops.global_avg_pool` as a module.

    Example:
        >>> pool = torchops.nn.GlobalAvgPool(dim=-1)
        >>> pool(torch.ones(2, 8, 100), lengths=[100, 40]).shape
        torch.Size([2, 8])
    """

    _function = staticmethod(ops.global_avg_pool)


class GlobalSumPool(_LinearPool):
    """:func:`torchops.global_sum_pool` as a module."""

    _function = staticmethod(ops.global_sum_pool)


class GlobalMaxPool(_PickingPool):
    """:func:`torchops.global_max_pool` as a module."""

    _function = staticmethod(ops.global_max_pool)


class GlobalMinPool(_PickingPool):
    """:func:`torchops.global_min_pool` as a module."""

    _function = staticmethod(ops.global_min_pool)


class GlobalVarPool(_VariancePool):
    """:func:`torchops.global_var_pool` as a module."""

    _function = staticmethod(ops.global_var_pool)


class GlobalStdPool(_VariancePool):
    """:func:`torchops.global_std_pool` as a module."""

    _function = staticmethod(ops.global_std_pool)


class GlobalFirstPool(_PickingPool):
    """:func:`torchops.global_first_pool` as a module."""

    _function = staticmethod(ops.global_first_pool)


class GlobalLastPool(_PickingPool):
    """:func:`torchops.global_last_pool` as a module."""

    _function = staticmethod(ops.global_last_pool)


class GlobalLogSumExpPool(_TypedPool):
    """:func:`torchops.global_logsumexp_pool` as a module."""

    _function = staticmethod(ops.global_logsumexp_pool)

    def __init__(
        self,
        dim: Integers | None = None,
        keepdim: bool = False,
        empty: Empty = -torch.inf,
        *,
        batch_dims: int = 0,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(dim, keepdim, empty, batch_dims=batch_dims, dtype=dtype)


class GlobalProdPool(_TypedPool):
    """:func:`torchops.global_prod_pool` as a module."""

    _function = staticmethod(ops.global_prod_pool)

    def __init__(
        self,
        dim: Integers | None = None,
        keepdim: bool = False,
        empty: Empty = 1,
        *,
        batch_dims: int = 0,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(dim, keepdim, empty, batch_dims=batch_dims, dtype=dtype)


class GlobalQuantilePool(_Pool):
    """:func:`torchops.global_quantile_pool` as a module."""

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
        super().__init__(dim, keepdim, empty, batch_dims=batch_dims)
        self.q, self.interpolation = q, interpolation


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

        Args:
            input: A floating batch, such as ``(B, C, T)`` or ``(B, C, H, W)``.
            mask: ``True`` or 1 for data, and ``False`` or 0 for padding. It has the input's shape
                without the channels, such as ``(B, T)``, or with a size of 1 for them. By default
                all positions are data.
            lengths: In place of ``mask``, for right padding: ``(B,)``, or ``(B, 2)`` for images.

        Returns:
            A tensor of the input's shape and dtype.
        """
        if self.process_group is not None:  # It may have been assigned after the constructor ran.
            check_process_group("MaskedBatchNorm", "process_group", self.process_group)
        batches = self.num_batches_tracked if self.track_running_stats else None
        state = self.weight, self.bias, self.running_mean, self.running_var, batches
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
