"""Runs an op on each rank's own part of DTensors.

An op's rule labels the dims of its arguments and results. A dim whose label stays sharded needs no
communication, or only what the op combines across ranks. All other sharding is undone first.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torchops._core import arguments as checks
from torchops._core import runtime
from torchops._core.dtensors import Labels, TensorBundle, is_dtensor
from torchops._core.split import Split


def _mapped(function: Callable[[Tensor, Labels], Any], value: Any, labels: Labels) -> Any:
    if isinstance(value, TensorBundle):
        parts = value._labelled_tensors(labels)
        return value._with_tensors({name: function(*part) for name, part in parts.items()})
    if isinstance(value, (list, tuple)) and any([isinstance(each, Tensor) for each in value]):
        return [_mapped(function, each, labels) for each in value]
    return function(value, labels) if isinstance(value, Tensor) else value


def _leaves(value: Any, labels: Labels) -> list[tuple[Tensor, Labels]]:
    if isinstance(value, TensorBundle):
        return list(value._labelled_tensors(labels).values())
    listed = value if isinstance(value, (list, tuple)) else [value]
    return [(each, labels) for each in listed if isinstance(each, Tensor)]


def run_on_shards(
    op: str,
    function: Callable[..., Any],
    arguments: Mapping[str, tuple[Any, Labels]],
    result_labels: Sequence[Labels] | None,
    *,
    written: Sequence[str] = (),
    keeps_placement: bool = False,
) -> Any:
    """Run ``function`` on this rank's part of each argument, and return its results as DTensors.

    The caller has checked the whole shapes, so a bad call has failed on every rank by now.

    Args:
        op: The op's name, for messages.
        function: Is called as ``function(split, **local_arguments)``. It returns a tensor, a list
            of tensors, ``Segments``, or a tuple of those. Anything else is passed on as it is.
        arguments: For each name, a value and the labels of its dims. Dims that correspond share a
            label. A dim that is labelled None, or has no label, is made whole. A value may be a
            tensor, a list of them, or ``Segments``; anything else is passed on as it is. Where
            placements disagree, the earlier argument keeps its own.
        result_labels: The labels of each result. The last entry serves all further results. With
            None, the results are dropped, as for an op that returns what it wrote to.
        written: The arguments that ``function`` edits in place.
        keeps_placement: Whether the first argument alone decides how the work is split, as the
            destination of an in-place op does. Autograd may then record the write.
    """
    labelled = [leaf for argument in arguments.values() for leaf in _leaves(*argument)]
    meshes = [tensor.device_mesh for tensor, _ in labelled if is_dtensor(tensor)]  # type: ignore[attr-defined]
    split = Split(op, meshes[0], labelled, 1 if keeps_placement else len(labelled))
    local = {name: _mapped(split.local, *argument) for name, argument in arguments.items()}

    # A write goes straight into a local shard where it can. Otherwise it goes to a copy, which is
    # then assigned to the DTensor.
    compiling = runtime.is_compiling()
    if compiling and runtime.LOSES_COPIES_INTO_PARTIAL:
        _refuse_partial(op, [arguments[name][0] for name in written])
    is_recorded = keeps_placement and any([runtime.records_grad(t) for t, _ in labelled])
    copied = [
        name
        for name in written
        if compiling or is_recorded or not split.is_in_place(*arguments[name])
    ]
    local.update({name: local[name].clone() for name in copied})
    for name in [name for name in written if name not in copied]:
        checks.check_writable(op, name, local[name])
    results = function(split, **local)
    for name in written:
        destination, labels = arguments[name]
        if name in copied:
            split.assign(destination, split.whole(local[name], labels))
        elif is_dtensor(destination):
            torch.autograd.graph.increment_version(destination)

    if result_labels is None:
        return None
    if not isinstance(results, tuple):
        return _mapped(split.whole, results, result_labels[0])
    wholes = [
        _mapped(split.whole, result, result_labels[min(number, len(result_labels) - 1)])
        for number, result in enumerate(results)
    ]
    return tuple(wholes) if type(results) is tuple else type(results)(*wholes)


def _refuse_partial(op: str, destinations: Sequence[Any]) -> None:
    placements = [p for tensor in destinations if is_dtensor(tensor) for p in tensor.placements]
    if any([placement.is_partial() for placement in placements]):
        raise ValueError(
            f"{op}: torch 2.9 loses a compiled write into a Partial DTensor. Redistribute it first."
        )
