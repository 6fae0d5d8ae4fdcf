"""How a mesh splits the labelled dims of one call, and each rank's part of the call's tensors.

Dims that correspond share a label, such as the rows of an input, of its mask and of its result.
Each axis of the mesh splits at most one label: the first that an argument is already sharded along
on that axis. Every tensor is then placed to agree. On each axis, it is sharded along its dim with
that axis's label, and replicated if it has no such dim.

For example, take an input ``(B, T, C)`` that is ``Shard(0)``, and a plain mask ``(B, T)``. The axis
splits the label of ``B``, so the input stays as it is, and each rank cuts its rows from the mask.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchops._core import layout, runtime
from torchops._core.dtensors import Labels, is_dtensor
from torchops._mesh.ranks import Ranks


def _labels_and_sizes(tensor: Tensor, labels: Labels) -> list[tuple[Hashable, int]]:
    """Return the label and the size of each dim. Dims beyond the last label get None."""
    return [(labels[d] if d < len(labels) else None, size) for d, size in enumerate(tensor.shape)]


class Split:
    """Which label each axis of a mesh splits in one call.

    Args:
        op: The op's name, for messages.
        mesh: The device mesh that all the call's DTensors must lie on.
        labelled: The call's tensors, plain or not, each with the labels of its dims.
        deciding_count: How many of those tensors, from the first on, may decide what is split.

    Attributes:
        axis_labels: For each axis of the mesh, the label that it splits, or None.
        whole_sizes: For each label, the size of its dims over all ranks.
    """

    def __init__(
        self, op: str, mesh: Any, labelled: Sequence[tuple[Any, Labels]], deciding_count: int
    ) -> None:
        self.mesh = mesh
        self.whole_sizes: dict[Hashable, int] = {}
        for tensor, labels in labelled:
            if is_dtensor(tensor) and tensor.device_mesh != mesh:
                raise ValueError(f"{op}: the DTensors lie on different meshes. Put them on one.")
            for label, size in _labels_and_sizes(tensor, labels):
                known = 1 if label is None else self.whole_sizes.get(label, 1)
                if known != 1 and size != 1 and known != size:
                    raise ValueError(f"{op}: dims that correspond have sizes {known} and {size}.")
                self.whole_sizes[label] = size if known == 1 else known
        self.axis_labels: list[Hashable] = [None] * mesh.ndim
        for tensor, labels in labelled[:deciding_count]:
            for axis, placement in enumerate(tensor.placements if is_dtensor(tensor) else ()):
                # A subclass of Shard cuts differently. The class is compared by name, because
                # Dynamo cannot compare these classes in torch 2.12.
                if self.axis_labels[axis] is None and type(placement).__name__ == "Shard":
                    self.axis_labels[axis] = self._splittable_labels(tensor, labels)[placement.dim]

    def is_split(self, *labels: Hashable) -> bool:
        """Return whether an axis of the mesh splits any of ``labels``."""
        return any([label is not None and label in self.axis_labels for label in labels])

    def ranks_along(self, *labels: Hashable) -> Ranks:
        """Return the ranks that hold the parts along ``labels``, this rank among them."""
        axes = [
            axis
            for axis, label in enumerate(self.axis_labels)
            if label is not None and label in labels
        ]
        return Ranks([self.mesh.get_group(axis) for axis in axes])

    def start_and_size(self, label: Hashable) -> tuple[int, int]:
        """Return where this rank's part of ``label`` lies. DTensor cuts as ``torch.chunk`` does."""
        start, size = 0, self.whole_sizes[label]
        for axis in [axis for axis, other in enumerate(self.axis_labels) if other == label]:
            chunk = (size + self.mesh.size(axis) - 1) // self.mesh.size(axis)
            before = min(chunk * self.mesh.get_local_rank(axis), size)
            start, size = start + before, min(chunk, size - before)
        return start, size

    def is_already_placed(self, tensor: Any, labels: Labels) -> bool:
        """Return whether ``to_local`` gives all of this rank's memory of ``tensor``, uncopied."""
        from torch.distributed.tensor import Replicate

        current = list(tensor.placements) if is_dtensor(tensor) else [Replicate()] * self.mesh.ndim
        return current == self._placements(self._splittable_labels(tensor, labels), Replicate())

    def to_local(self, tensor: Any, labels: Labels) -> Tensor:
        """Return this rank's part of a DTensor, or of a plain tensor that all ranks hold.

        If ranks with different work read the same values, each gets a part of their gradient. For
        a DTensor that gradient usually comes back ``Partial``. Otherwise it is added up.
        """
        from torch.distributed.tensor import Partial, Replicate

        labels = self._splittable_labels(tensor, labels)
        if not is_dtensor(tensor):
            tensor = self.ranks_along(*self.axis_labels).all_reduce_grad(tensor)
            for dim, label in enumerate(labels):
                if self.is_split(label):
                    tensor = tensor.narrow(dim, *self.start_and_size(label))
            return tensor
        # PyTorch cannot pass a Partial gradient back to every Partial tensor, so that is added up.
        may_come_from_partial = any(
            [placement.is_partial() for placement in tensor.placements]
        ) or (runtime.MISREADS_PARTIAL_GRADIENTS and not tensor.is_leaf)
        if not self.is_already_placed(tensor, labels):
            tensor = tensor.redistribute(self.mesh, self._placements(labels, Replicate()))
        if may_come_from_partial:
            other_labels = [label for label in self.axis_labels if label not in labels]
            return self.ranks_along(*other_labels).all_reduce_grad(tensor.to_local())
        return tensor.to_local(grad_placements=self._placements(labels, Partial()))

    def from_local(self, local: Tensor, labels: Labels) -> Any:
        """Return the DTensor whose part on this rank is ``local``."""
        from torch.distributed.tensor import DTensor, Replicate

        labels = labels[: local.ndim]
        shape = [
            self.whole_sizes[label] if self.is_split(label) else size
            for label, size in _labels_and_sizes(local, labels)
        ]
        return DTensor.from_local(
            local.contiguous(),
            self.mesh,
            self._placements(labels, Replicate()),
            shape=torch.Size(shape),
            stride=tuple(layout.contiguous_strides(shape)),
        )

    def _splittable_labels(self, tensor: Tensor, labels: Labels) -> Labels:
        """Return a label for each dim, with None for a dim of size 1 that broadcasts."""
        return [
            None if label is None or size != self.whole_sizes[label] else label
            for label, size in _labels_and_sizes(tensor, labels)
        ]

    def _placements(self, labels: Labels, if_missing: object) -> list[Any]:
        """Return a tensor's placements, with ``if_missing`` where it lacks the axis's label."""
        from torch.distributed.tensor import Replicate, Shard

        placements = [Replicate() if label is None else if_missing for label in self.axis_labels]
        for axis, label in enumerate(self.axis_labels):
            if label is not None and label in labels:
                placements[axis] = Shard(labels.index(label))
        return placements
