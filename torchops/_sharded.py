"""Runs an op on each rank's own rows of DTensors.

Rows are independent, so a batch sharded by rows needs no communication. DTensor's own rules do
not know that: they gather whole tensors for several of the operators that we use.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def is_sharded(value: object) -> bool:
    """Whether ``value`` is a DTensor, without the slow import of its class."""
    return type(value) is not Tensor and hasattr(value, "device_mesh")


def on_shards(
    function: Callable[..., Tensor],
    arguments: Sequence[tuple[Any, int | None]],
    result_dim: int | None,
) -> Tensor:
    """Call ``function`` on local shards. Each argument is a tensor or None, with its batch dim.

    Sharding along any other dim is undone first. Plain tensors count as replicated.
    """
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    # A dry run checks the whole shapes, so that every rank raises the same error.
    whole = function(*[_meta(tensor) for tensor, _ in arguments])

    def splits(tensor: Tensor, dim: int | None) -> bool:
        if dim is None or result_dim is None or dim >= tensor.ndim:
            return False
        return tensor.shape[dim] == whole.shape[result_dim]

    distributed = [(tensor, dim) for tensor, dim in arguments if isinstance(tensor, DTensor)]
    mesh = distributed[0][0].device_mesh
    by_rows = [
        any(splits(t, dim) and t.placements[axis].is_shard(dim) for t, dim in distributed)
        for axis in range(mesh.ndim)
    ]

    def spread(placement: Any) -> list[Any]:
        return [placement if sharded else Replicate() for sharded in by_rows]

    def local(tensor: Tensor, dim: int | None) -> Tensor:
        if not isinstance(tensor, DTensor):
            tensor = DTensor.from_local(tensor, mesh, spread(Replicate()), run_check=False)
        split = splits(tensor, dim)
        placements = spread(Shard(dim or 0) if split else Replicate())
        if list(tensor.placements) != placements:
            tensor = tensor.redistribute(mesh, placements)
        # Every rank reads a broadcast argument, and holds only its own share of the gradient.
        return tensor.to_local(grad_placements=placements if split else spread(Partial()))

    result = function(*[None if t is None else local(t, dim) for t, dim in arguments])
    return DTensor.from_local(
        result.contiguous(),
        mesh,
        spread(Shard(result_dim or 0)),
        run_check=False,
        shape=whole.shape,
        stride=whole.contiguous().stride(),
    )


def _meta(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
