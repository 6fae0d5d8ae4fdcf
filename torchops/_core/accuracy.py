"""Choosing a dtype that is wide enough for terms that are added one by one.

``torch.sum`` adds pairwise, so its error grows slowly. A scatter adds in sequence, and its sum of
2,000,000 float32 terms can be 1.5% off. The functions here return the dtype for such a sum.
"""

import torch
from torch import Tensor

from torchops._core import dtypes, runtime, symbolic

# Adding n float32 terms in sequence gives a relative error of up to n * 6e-8. A run of this many
# terms stays within 1e-5, and leaves room for the error of then adding up the runs.
MAX_SEQUENTIAL_TERMS = 128
# An exported graph may be moved to a device without float64, so it keeps to float32 for up to this
# many terms. Inductor's own CPU sums add as many in sequence.
_MAX_EXPORTED_FLOAT32_TERMS = 4096


def exact(dtype: torch.dtype, device: torch.device, count: int | None = None) -> torch.dtype:
    """Return the dtype in which to add ``count`` terms, or any number of them, in sequence."""
    is_short_export = (
        count is not None
        and runtime.is_exporting()
        and symbolic.statically_known_true(count <= _MAX_EXPORTED_FLOAT32_TERMS)
    )
    # MPS has no float64.
    if dtype in dtypes.SINGLES and device.type != "mps" and not is_short_export:
        return torch.complex128 if dtype.is_complex else torch.float64
    return dtypes.accumulator(dtype)


def max_terms_in_float32(result_dtype: torch.dtype) -> int:
    """Return how many terms float32 may add in sequence, if the sum is rounded to this dtype.

    For half precision, the worst error is then half of that of the rounding itself.
    """
    return {torch.bfloat16: 2**15, torch.float16: 2**12}.get(result_dtype, MAX_SEQUENTIAL_TERMS)


def for_terms(dtype: torch.dtype, device: torch.device, count: int) -> torch.dtype:
    """Return the narrowest dtype in which ``count`` terms of ``dtype`` add up accurately."""
    limit = max_terms_in_float32(dtype)
    if dtype in dtypes.HALVES:
        # A symbolic count is taken to be small, or every such graph would move twice the bytes.
        is_long = symbolic.statically_known_true(count > limit)
        return exact(torch.float32, device, count) if is_long else torch.float32
    if dtype in dtypes.SINGLES and not symbolic.statically_known_true(count <= limit):
        return exact(dtype, device, count)
    return dtype


def for_index(dtype: torch.dtype, index: Tensor, dim: int) -> torch.dtype:
    """Return the dtype in which a scatter along ``dim`` adds up accurately.

    On the CPU, where the index can be read, it counts how many terms really meet at one place.
    """
    wide = for_terms(dtype, index.device, index.shape[dim])
    narrow = torch.float32 if dtype in dtypes.HALVES else dtype
    if wide == narrow or runtime.route(index) != "cpu":
        return wide
    if index.numel() == 0:
        return narrow
    shape = list(index.shape)
    shape[dim] = int(index.max()) + 1
    ones = torch.ones((), dtype=torch.int32, device="cpu").expand(index.shape)
    most_collisions = int(ones.new_zeros(shape).scatter_add_(dim, index, ones).max())
    return for_terms(dtype, index.device, most_collisions)
