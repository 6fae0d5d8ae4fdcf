"""Writing a result back into the destination of an in-place op, whatever its placement."""

from collections.abc import Sequence
from typing import Any

import torch

from torchops._core import runtime
from torchops._core.dtensors import is_dtensor


def copy_into(destination: Any, source: Any) -> None:
    """Copy the DTensor ``source`` into a plain tensor, or a DTensor that keeps its placement."""
    from torch.distributed.tensor import Replicate

    if not is_dtensor(destination):
        destination.copy_(source.full_tensor())
        return
    mesh, placements = destination.device_mesh, list(destination.placements)
    without_partial = [Replicate() if p.is_partial() else p for p in placements]
    if list(source.placements) != without_partial:
        source = source.redistribute(mesh, without_partial)
    if (
        runtime.records_grad(source)
        or runtime.records_grad(destination)
        or runtime.in_compile_or_export()
    ):
        destination.copy_(source)
        if runtime.in_compile_or_export() or without_partial == placements:
            return
    # DTensor's own copy divides a partial sum among the ranks, which rounds, and torch 2.9 loses
    # the write. So the first rank of a partial sum takes the whole value, and the others take 0.
    # In a partial product, they take 1.
    reductions = [getattr(placement, "reduce_op", "") for placement in placements]
    later_in = [reduction for axis, reduction in enumerate(reductions) if mesh.get_local_rank(axis)]
    with torch.no_grad():
        if "sum" in later_in or "product" in later_in:
            destination.to_local().fill_(0 if "sum" in later_in else 1)
        else:
            destination.to_local().copy_(source.to_local())
    mark_as_written(destination)


def mark_as_written(destination: Any) -> None:
    """Tell autograd of a write to a DTensor's shard, whose version counter is not the DTensor's.

    A backward pass that saved the DTensor before the write then fails, as for a plain tensor.
    """
    torch.autograd.graph.increment_version(destination)


def refuse_lost_writes(op: str, destinations: Sequence[Any]) -> None:
    """Refuse a compiled write into a ``Partial`` DTensor where PyTorch would lose it."""
    if not (runtime.LOSES_COPIES_INTO_PARTIAL and runtime.in_compile_or_export()):
        return
    placements = [p for tensor in destinations if is_dtensor(tensor) for p in tensor.placements]
    if any([placement.is_partial() for placement in placements]):
        raise ValueError(
            f"{op}: torch 2.9 loses a compiled write into a Partial DTensor. Redistribute it first."
        )
