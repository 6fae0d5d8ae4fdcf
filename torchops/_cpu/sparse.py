"""Channels-last pooling as a sparse matrix product, which never touches padding."""

import functools
import math
import threading
import warnings

import numpy as np
import torch
from torch import Tensor

from torchops._cpu import layout
from torchops._shapes import Dims

# The kernel adds in sequence, so n terms may be n * 6e-8 off in float32. This many stay in 1e-5.
RUN = 128

_first_use = threading.Lock()


@functools.cache
def _silence_beta_notice() -> None:
    """PyTorch warns on the first CSR tensor of a process. Ours are no concern of the user's."""
    with _first_use, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.zeros(1, 1, device="cpu").to_sparse_csr()


def channel_dim(input: Tensor, mask: Tensor, weights: Tensor | None, dims: Dims) -> int | None:
    """The dim along which memory splits into rows that are kept or skipped whole, if any."""
    shape, strides = input.shape, input.stride()
    real = [dim for dim, size in enumerate(shape) if size > 1]
    channel = min(real, key=strides.__getitem__, default=dims[0])
    if channel in dims or strides[channel] != 1 or mask.shape[channel] != 1:
        return None
    if weights is not None and weights.shape[channel] != 1:
        return None
    return None if any([strides[d] % shape[channel] for d in real if d != channel]) else channel


def reduce(
    input: Tensor, mask: Tensor, weights: Tensor | None, dims: Dims, channel: int, how: str
) -> Tensor:
    """The "sum", "mean", "amax" or "amin" of the kept rows. Empty rows give 0."""
    shape, strides, width = input.shape, input.stride(), input.shape[channel]
    others = [dim for dim in range(input.ndim) if dim != channel and dim not in dims]
    order = [*others, *dims]
    sizes, steps = [shape[d] for d in order], [strides[d] // width for d in order]
    bags, length = math.prod(sizes[: len(others)]), math.prod(sizes[len(others) :])

    def per_position(tensor: Tensor) -> np.ndarray:
        array = layout.array(tensor).transpose(*order, channel)[..., 0]
        return (array if list(array.shape) == sizes else np.broadcast_to(array, sizes)).ravel()

    kept = per_position(mask).nonzero()[0]
    bounds = kept.searchsorted(np.arange(0, bags * length + 1, length))
    values = (
        input.new_ones(len(kept))
        if weights is None
        else torch.from_numpy(per_position(weights.detach().to(input.dtype))[kept])
    )
    if steps != layout.contiguous_strides(sizes):
        kept = layout.offsets(sizes, steps).ravel()[kept]

    runs = -(-length // RUN) if how in ("sum", "mean") else 1
    starts = bounds
    if runs > 1:
        cuts = np.minimum(bounds[:-1, None] + np.arange(runs) * RUN, bounds[1:, None])
        starts = np.append(cuts, bounds[-1])

    _silence_beta_notice()
    table = input.as_strided((layout.span(sizes, steps), width), (width, 1))
    selection = torch.sparse_csr_tensor(
        torch.from_numpy(starts),
        torch.from_numpy(kept),
        values,
        (bags * runs, table.shape[0]),
        device="cpu",
        check_invariants=False,
    )
    if runs == 1:
        result = torch.sparse.mm(selection, table, how)
    else:
        result = torch.sparse.mm(selection, table, "sum").view(bags, runs, width).sum(1)
        if how == "mean":
            result /= torch.from_numpy(np.maximum(np.diff(bounds), 1)[:, None])
    kept_shape = [1 if dim in dims else size for dim, size in enumerate(shape) if dim != channel]
    result = result.view(*kept_shape, width)
    return result if channel == input.ndim - 1 else result.movedim(-1, channel)
