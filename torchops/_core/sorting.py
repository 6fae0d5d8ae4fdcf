"""Stable sorts and counts of ids, in forms that ONNX can express too."""

import torch
from torch import Tensor

from torchops._core import runtime, tensors


def stable_argsort(keys: Tensor, dim: int, descending: bool) -> Tensor:
    """Return the indices of a stable sort along ``dim``, in which NaN is the largest value."""
    if keys.is_floating_point():  # CUDA sorts a NaN by its sign bit, so all NaNs get one sign.
        keys = keys if keys.is_cpu else keys.masked_fill(keys != keys, torch.nan)
    keys = keys.int() if keys.dtype == torch.bool else keys
    if not runtime.is_exporting():
        return keys.sort(dim=dim, descending=descending, stable=True).indices
    # ONNX has no stable sort, so number the runs of equal keys, and sort each by position.
    values, positions = tensors.exportable(keys).sort(dim, descending)
    previous = tensors.shifted(values, 1, dim, 0)
    # Two NaNs differ by !=, but belong to one run.
    starts_run = (values != previous) & ((values == values) | (previous == previous))
    run_ids = starts_run.long().cumsum(dim)
    return positions.gather(dim, (run_ids * keys.shape[dim] + positions).argsort(dim))


def stable_argsort_ids(keys: Tensor, dim: int) -> Tensor:
    """Return a stable ``argsort`` of small integers, such as segment ids."""
    size = keys.shape[dim]
    if not runtime.is_exporting():
        return keys.sort(dim=dim, stable=True).indices
    # ONNX has no stable sort, so the keys are made distinct.
    return (keys * size + tensors.arange_along(keys.ndim, dim, size, keys.device)).argsort(dim)


def histogram(slots: Tensor, count: int) -> Tensor:
    """Count each of the values ``0..count - 1`` along the last dim, and ignore ``count``."""
    zeros = slots.new_zeros((*slots.shape[:-1], count + 1))
    # The result is cloned, since a compiled graph that is given a view would depend on its base.
    return zeros.scatter_add(-1, slots, torch.ones_like(slots)).narrow(-1, 0, count).clone()


def invert_permutation(permutation: Tensor, dim: int) -> Tensor:
    """Return the inverse of each permutation along ``dim``."""
    size = permutation.shape[dim]
    positions = tensors.arange_along(permutation.ndim, dim, size, permutation.device)
    return torch.zeros_like(permutation).scatter(dim, permutation, positions.expand_as(permutation))
