"""Runs an op on each rank's own part of DTensors.

Rows are independent, so a batch sharded by rows needs no communication. DTensor's own rules do
not know that: they gather whole tensors for several of the operators that we use.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from torchops._core.shapes import Shape

# For each dim of the input that may stay sharded, the dim of another tensor that stands for it.
DimMap: TypeAlias = dict[int, int]


def is_sharded(value: object) -> bool:
    """Whether ``value`` is a DTensor, without the slow import of its class."""
    return type(value) is not Tensor and hasattr(value, "device_mesh")


def refuse(op: str, input: object) -> None:
    if is_sharded(input):
        raise TypeError(
            f"{op}: DTensors are not supported. Pass to_local() if only the rows are sharded, and "
            "full_tensor() otherwise."
        )


def meta(tensor: Tensor | None) -> Any:
    """A stand-in for a dry run, which makes every rank raise the same error for a bad shape."""
    return None if tensor is None else torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


class Split:
    """For each axis of a mesh, the dim of the input that it splits, or None."""

    def __init__(self, mesh: Any, dims: Sequence[int | None]) -> None:
        self.mesh, self.dims = mesh, dims

    def _placements(self, own: DimMap, otherwise: Any) -> list[Any]:
        from torch.distributed.tensor import Replicate, Shard

        return [
            Replicate() if dim is None else Shard(own[dim]) if dim in own else otherwise
            for dim in self.dims
        ]

    def local(self, tensor: Tensor, own: DimMap) -> Tensor:
        """This rank's part of ``tensor``. A plain tensor counts as replicated."""
        from torch.distributed.tensor import DTensor, Partial, Replicate

        if not isinstance(tensor, DTensor):
            everywhere = [Replicate()] * self.mesh.ndim
            tensor = DTensor.from_local(tensor, self.mesh, everywhere, run_check=False)
        placements = self._placements(own, Replicate())
        if list(tensor.placements) != placements:
            tensor = tensor.redistribute(self.mesh, placements)
        # Every rank reads a broadcast argument, and holds only its own share of the gradient.
        return tensor.to_local(grad_placements=self._placements(own, Partial()))

    def whole(self, local: Tensor, own: DimMap, shape: Shape) -> Tensor:
        """The DTensor of shape ``shape`` whose part on this rank is ``local``."""
        from torch.distributed.tensor import DTensor, Replicate

        return DTensor.from_local(
            local.contiguous(),
            self.mesh,
            self._placements(own, Replicate()),
            run_check=False,
            shape=torch.Size(shape),
            stride=torch.empty(tuple(shape), device="meta").stride(),
        )

    def offset(self, dim: int, size: int) -> int:
        """Where this rank's part of ``dim`` starts. DTensor cuts a dim as ``torch.chunk`` does."""
        start = 0
        for axis in [axis for axis, each in enumerate(self.dims) if each == dim]:
            chunk = -(-size // self.mesh.size(axis))
            before = min(chunk * self.mesh.get_local_rank(axis), size)
            start, size = start + before, min(chunk, size - before)
        return start


def split_of(arguments: Sequence[tuple[Any, DimMap]]) -> Split:
    """The split that keeps the arguments' own sharding, where their maps allow. The first leads."""
    from torch.distributed.tensor import Shard

    distributed = [(tensor, own) for tensor, own in arguments if is_sharded(tensor)]
    mesh = distributed[0][0].device_mesh

    def dim_at(axis: int) -> int | None:
        for tensor, own in distributed:
            for dim, its in own.items():
                placement = tensor.placements[axis]
                if type(placement) is Shard and placement.dim == its:
                    return dim
        return None

    return Split(mesh, [dim_at(axis) for axis in range(mesh.ndim)])


def by_rows(function: Callable[..., Tensor], arguments: Sequence[Tensor], batched: bool) -> Tensor:
    """Call ``function`` on local rows, along dim 0 if ``batched``. Other sharding is undone."""
    shape = function(*map(meta, arguments)).shape
    located: list[tuple[Tensor, DimMap]] = [
        (each, {0: 0} if batched and each.shape[:1] == shape[:1] else {}) for each in arguments
    ]
    split = split_of(located)
    return split.whole(function(*[split.local(*each) for each in located]), {0: 0}, shape)
