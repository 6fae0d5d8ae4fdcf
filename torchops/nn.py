"""Modules for the global pools. They have no parameters and work for any rank."""

from typing import Any

import torch
from torch import Tensor

from torchops import ops
from torchops._core.arguments import Integers, TensorLike
from torchops._groups.pooling import Empty
from torchops._groups.segments import Segments

__all__ = [
    "GlobalAvgPool",
    "GlobalFirstPool",
    "GlobalLastPool",
    "GlobalLogSumExpPool",
    "GlobalMaxPool",
    "GlobalMinPool",
    "GlobalProdPool",
    "GlobalStdPool",
    "GlobalSumPool",
    "GlobalVarPool",
]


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
        own = {
            name: getattr(self, name, None) for name in ("dtype", "correction", "return_indices")
        }
        given = {
            name: value for name, value in own.items() if value is not None and value is not False
        }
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


class GlobalAvgPool(_WeightedPool):
    """:func:`torchops.global_avg_pool` as a module.

    Example:
        >>> pool = torchops.nn.GlobalAvgPool(dim=-1)
        >>> pool(torch.ones(2, 8, 100), lengths=[100, 40]).shape
        torch.Size([2, 8])
    """

    _function = staticmethod(ops.global_avg_pool)


class GlobalSumPool(_WeightedPool):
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
