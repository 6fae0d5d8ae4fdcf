"""How a mesh splits the labelled dims of one call, and each rank's part of its tensors."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchops._core import layout, runtime
from torchops._core.dtensors import Labels, is_dtensor
from torchops._core.ranks import Ranks


def _each_dim(tensor: Tensor, labels: Labels) -> list[tuple[Hashable, int]]:
    return [(labels[d] if d < len(labels) else None, n) for d, n in enumerate(tensor.shape)]


class Split:
    """Each axis of the mesh splits the first label that one of the ``leaders`` shards there."""

    def __init__(
        self, op: str, mesh: Any, labelled: Sequence[tuple[Any, Labels]], leaders: int
    ) -> None:
        self.mesh = mesh
        self.sizes: dict[Hashable, int] = {}
        for tensor, labels in labelled:
            if is_dtensor(tensor) and tensor.device_mesh != mesh:
                raise ValueError(f"{op}: the DTensors lie on different meshes. Put them on one.")
            for label, size in _each_dim(tensor, labels):
                known = 1 if label is None else self.sizes.get(label, 1)
                if known != 1 and size != 1 and known != size:
                    raise ValueError(f"{op}: dims that correspond have sizes {known} and {size}.")
                self.sizes[label] = size if known == 1 else known
        self.labels: list[Hashable] = [None] * mesh.ndim
        for tensor, labels in labelled[:leaders]:
            for axis, placement in enumerate(tensor.placements if is_dtensor(tensor) else ()):
                # No subclass, and by name, since Dynamo cannot compare these classes in torch 2.12.
                if self.labels[axis] is None and type(placement).__name__ == "Shard":
                    self.labels[axis] = self._own(tensor, labels)[placement.dim]

    def _own(self, tensor: Tensor, labels: Labels) -> Labels:
        """One for each dim, and None for those that broadcast."""
        pairs = _each_dim(tensor, labels)
        return [None if each is None or size != self.sizes[each] else each for each, size in pairs]

    def _placements(self, labels: Labels, otherwise: object) -> list[Any]:
        from torch.distributed.tensor import Replicate, Shard

        found = [Replicate() if each is None else otherwise for each in self.labels]
        for axis, each in enumerate(self.labels):
            if each is not None and each in labels:
                found[axis] = Shard(labels.index(each))
        return found

    def is_in_place(self, tensor: Any, labels: Labels) -> bool:
        """Whether ``local`` is all that this rank holds of ``tensor``, and in its own memory."""
        from torch.distributed.tensor import Replicate

        held = list(tensor.placements) if is_dtensor(tensor) else [Replicate()] * self.mesh.ndim
        return held == self._placements(self._own(tensor, labels), Replicate())

    def local(self, tensor: Any, labels: Labels) -> Tensor:
        """This rank's part. Of the gradient of what all ranks read, each has only its share."""
        from torch.distributed.tensor import Partial, Replicate

        labels = self._own(tensor, labels)
        if not is_dtensor(tensor):
            tensor = self.ranks(*self.labels).share(tensor)
            for dim, label in enumerate(labels):
                tensor = tensor.narrow(dim, *self.extent(label)) if self.splits(label) else tensor
            return tensor
        if not self.is_in_place(tensor, labels):
            tensor = tensor.redistribute(self.mesh, self._placements(labels, Replicate()))
        return tensor.to_local(grad_placements=self._placements(labels, Partial()))

    def whole(self, local: Tensor, labels: Labels) -> Any:
        """The DTensor whose part on this rank is ``local``."""
        from torch.distributed.tensor import DTensor, Replicate

        labels = labels[: local.ndim]
        shape = [self.sizes[k] if self.splits(k) else n for k, n in _each_dim(local, labels)]
        return DTensor.from_local(
            local.contiguous(),
            self.mesh,
            self._placements(labels, Replicate()),
            shape=torch.Size(shape),
            stride=tuple(layout.contiguous_strides(shape)),
        )

    def assign(self, target: Any, source: Any) -> None:
        """``target.copy_`` of a DTensor, for a target that keeps any placement or is plain."""
        from torch.distributed.tensor import Replicate

        if not is_dtensor(target):
            target.copy_(source.full_tensor())
            return
        placements = [Replicate() if each.is_partial() else each for each in target.placements]
        if list(source.placements) != placements:
            source = source.redistribute(self.mesh, placements)
        if runtime.records_grad(source) or runtime.records_grad(target) or runtime.is_compiling():
            target.copy_(source)
            if runtime.is_compiling() or placements == list(target.placements):
                return
        # DTensor divides a partial sum among the ranks, which rounds. Torch 2.9 loses the write.
        sums = [getattr(each, "reduce_op", "") == "sum" for each in target.placements]
        spare = any([adds and self.mesh.get_local_rank(axis) for axis, adds in enumerate(sums)])
        with torch.no_grad():
            target.to_local().zero_() if spare else target.to_local().copy_(source.to_local())
        torch.autograd.graph.increment_version(target)

    def splits(self, *labels: Hashable) -> bool:
        return any([each is not None and each in self.labels for each in labels])

    def ranks(self, *labels: Hashable) -> Ranks:
        """Those that hold the other parts along ``labels``."""
        axes = [k for k, each in enumerate(self.labels) if each is not None and each in labels]
        return Ranks([self.mesh.get_group(axis) for axis in axes])

    def extent(self, label: Hashable) -> tuple[int, int]:
        """Where this rank's part starts, and its size. DTensor cuts as ``torch.chunk`` does."""
        start, size = 0, self.sizes[label]
        for axis in [axis for axis, each in enumerate(self.labels) if each == label]:
            chunk = (size + self.mesh.size(axis) - 1) // self.mesh.size(axis)
            before = min(chunk * self.mesh.get_local_rank(axis), size)
            start, size = start + before, min(chunk, size - before)
        return start, size
