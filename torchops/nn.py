"""Modules for the global pools, which have no parameters, and batch norm for padded batches."""

from typing import Any

import torch
from torch import Tensor

from torchops import ops
from torchops._core.arguments import Integers, TensorLike
from torchops._groups.segments import Segments
from torchops._pools.pooling import Empty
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


_OWN_OPTIONS = "dtype", "correction", "return_indices", "sparse_grad", "q", "interpolation"


# Pickles hold these classes' import paths and attribute names, so neither may change.
class _Pool(torch.nn.Module):
    _function: Any

    def __init__(
        self, dim: Integers | None = None, keepdim: bool = False, empty: Empty = 0
    ) -> None:
        super().__init__()
        self.dim, self.keepdim, self.empty = dim, keepdim, empty

    def _options(self) -> dict[str, Any]:
        """Without those that this pool lacks, or that are off."""
        own = {name: getattr(self, name, None) for name in _OWN_OPTIONS}
        given = {name: each for name, each in own.items() if each is not None and each is not False}
        return {"dim": self.dim, "keepdim": self.keepdim, "empty": self.empty, **given}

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
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(dim, keepdim, empty)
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
        dtype: torch.dtype | None = None,
        sparse_grad: bool = False,
    ) -> None:
        super().__init__(dim, keepdim, empty, dtype=dtype)
        self.sparse_grad = sparse_grad


class _VariancePool(_WeightedPool):
    def __init__(
        self,
        dim: Integers | None = None,
        keepdim: bool = False,
        empty: Empty = 0,
        *,
        correction: float = 0,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(dim, keepdim, empty, dtype=dtype)
        self.correction = correction


class _PickingPool(_Pool):
    return_indices: bool = False  # for pickles that lack it

    def __init__(
        self,
        dim: Integers | None = None,
        keepdim: bool = False,
        empty: Empty = 0,
        *,
        return_indices: bool = False,
    ) -> None:
        super().__init__(dim, keepdim, empty)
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
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(dim, keepdim, empty, dtype=dtype)


class GlobalProdPool(_TypedPool):
    """:func:`torchops.global_prod_pool` as a module."""

    _function = staticmethod(ops.global_prod_pool)

    def __init__(
        self,
        dim: Integers | None = None,
        keepdim: bool = False,
        empty: Empty = 1,
        *,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(dim, keepdim, empty, dtype=dtype)


class GlobalQuantilePool(_Pool):
    """:func:`torchops.global_quantile_pool` as a module."""

    _function = staticmethod(ops.global_quantile_pool)

    def __init__(
        self,
        dim: Integers | None = None,
        keepdim: bool = False,
        empty: Empty = 0,
        *,
        q: float | TensorLike = 0.5,
        interpolation: Interpolation = "linear",
    ) -> None:
        super().__init__(dim, keepdim, empty)
        self.q, self.interpolation = q, interpolation


# It is no _BatchNorm, which convert_sync_batchnorm would replace with one that takes no mask.
class MaskedBatchNorm(torch.nn.modules.batchnorm._NormBase):
    """``torch.nn.BatchNorm1d`` on the kept positions, for input of any rank.

    It shares that module's arguments and state dict, and gives 0 at padding. A batch that keeps
    fewer than two positions leaves the running statistics alone.

    Args:
        channel_dim: The dim that has ``num_features`` channels. Dim 0 is the batch.

    Example:
        >>> norm = torchops.nn.MaskedBatchNorm(1, affine=False)
        >>> norm(torch.tensor([[[1.0, 3.0, torch.nan]]]), lengths=[2])
        tensor([[[-1.0000,  1.0000,  0.0000]]])
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        *,
        channel_dim: int = 1,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats)
        self.channel_dim = channel_dim

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, channel_dim={self.channel_dim}"

    def forward(
        self, input: Tensor, mask: TensorLike | None = None, *, lengths: TensorLike | None = None
    ) -> Tensor:
        """``mask`` has the input's dims but the channels. ``lengths`` are as for a pool."""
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
        )
