"""Runs an op on each rank's own part of DTensors.

An op's rule labels the dims of its arguments and results. A dim whose label stays sharded needs no
communication, or only what the op combines across ranks. All other sharding is undone first.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from torchops._core import layout
from torchops._core.ranks import Ranks

# For each dim, a label that it shares with those that correspond, or None if it must be whole.
Labels: TypeAlias = Sequence[Hashable]
Arguments: TypeAlias = dict[str, Any]


class Layout(NamedTuple):
    arguments: Mapping[str, Labels]  # any other is made whole
    results: Sequence[Labels] = ()
    # The call on this rank's arguments, for an op that needs to know the split.
    run: Callable[[Callable[..., Any], Arguments, "Split"], Any] | None = None


Rule: TypeAlias = Callable[[str, Arguments], Layout]


def is_sharded(value: object) -> bool:
    """Whether ``value`` is a DTensor, without the slow import of its class."""
    return type(value) is not Tensor and isinstance(value, Tensor) and hasattr(value, "device_mesh")


class Split:
    """For each axis of a mesh, the label that it splits, or None. The first argument leads."""

    def __init__(self, mesh: Any, labelled: Sequence[tuple[Any, Labels]]) -> None:
        from torch.distributed.tensor import Shard

        self.mesh, self.sizes = mesh, dict[Hashable, int]()
        for tensor, labels in labelled:
            for label, size in zip(labels, tensor.shape, strict=True):
                self.sizes[label] = size if self.sizes.get(label, 1) == 1 else self.sizes[label]
        self.labels: list[Hashable] = [None] * mesh.ndim
        for tensor, labels in labelled:
            for axis, placement in enumerate(tensor.placements if is_sharded(tensor) else ()):
                if self.labels[axis] is None and type(placement) is Shard:
                    self.labels[axis] = self._own(tensor, labels)[placement.dim]

    def _own(self, tensor: Tensor, labels: Labels) -> Labels:
        """Without the dims that broadcast."""
        pairs = zip(labels, tensor.shape, strict=True)
        return [label if size == self.sizes[label] else None for label, size in pairs]

    def _placements(self, labels: Labels, otherwise: object) -> list[Any]:
        from torch.distributed.tensor import Replicate, Shard

        return [
            Replicate()
            if each is None
            else Shard(labels.index(each))
            if each in labels
            else otherwise
            for each in self.labels
        ]

    def local(self, tensor: Tensor, labels: Labels) -> Tensor:
        """This rank's part of ``tensor``. A plain tensor counts as replicated."""
        from torch.distributed.tensor import DTensor, Partial, Replicate

        labels = self._own(tensor, labels) if labels else ()
        if not isinstance(tensor, DTensor):
            everywhere = [Replicate()] * self.mesh.ndim
            tensor = DTensor.from_local(tensor, self.mesh, everywhere, run_check=False)
        placements = self._placements(labels, Replicate())
        if list(tensor.placements) != placements:
            tensor = tensor.redistribute(self.mesh, placements)
        # Every rank reads a broadcast argument, and holds only its own share of the gradient.
        return tensor.to_local(grad_placements=self._placements(labels, Partial()))

    def whole(self, local: Tensor, labels: Labels) -> Tensor:
        """The DTensor whose part on this rank is ``local``."""
        from torch.distributed.tensor import DTensor, Replicate

        shape, placements = list(local.shape), self._placements(labels, Replicate())
        for dim, label in enumerate(labels):
            shape[dim] = self.sizes[label] if self.splits(label) else shape[dim]
        strides = tuple(layout.contiguous_strides(shape))
        return DTensor.from_local(
            local.contiguous(), self.mesh, placements, shape=torch.Size(shape), stride=strides
        )

    def splits(self, label: Hashable) -> bool:
        return label is not None and label in self.labels

    def ranks(self, *labels: Hashable) -> Ranks:
        """Those that hold the other parts along ``labels``."""
        axes = [
            axis for axis, each in enumerate(self.labels) if each is not None and each in labels
        ]
        return Ranks([self.mesh.get_group(axis) for axis in axes])

    def start(self, label: Hashable) -> int:
        """Where this rank's part starts. DTensor cuts a dim as ``torch.chunk`` does."""
        start, size = 0, self.sizes[label]
        for axis in [axis for axis, each in enumerate(self.labels) if each == label]:
            chunk = (size + self.mesh.size(axis) - 1) // self.mesh.size(axis)
            before = min(chunk * self.mesh.get_local_rank(axis), size)
            start, size = start + before, min(chunk, size - before)
        return start


def call(function: Callable[..., Any], rule: Rule | None, given: Arguments, mesh: Any) -> Any:
    op = function.__name__
    if rule is None:
        raise TypeError(f"{op}: DTensors are not supported. Pass full_tensor().")
    arguments, results, run = rule(op, given)
    split = Split(mesh, [(given[name], labels) for name, labels in arguments.items()])
    own = {
        name: split.local(value, arguments.get(name, ()))
        if name in arguments or is_sharded(value)
        else value
        for name, value in given.items()
    }
    found = function(**own) if run is None else run(function, own, split)
    if isinstance(found, Tensor):
        return split.whole(found, results[0])
    return found._make([split.whole(each, results[0]) for each in found])
