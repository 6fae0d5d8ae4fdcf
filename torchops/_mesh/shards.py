"""Running a function on each rank's part of DTensors.

The caller labels the dims of its arguments and results, and ``Split`` decides which labels stay
sharded. Along those, nothing moves but what the function itself exchanges with other ranks. Any
other sharding is undone before the function runs.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from torchops._core import runtime
from torchops._core.checks import check_writable
from torchops._core.dtensors import Labels, TensorBundle, is_dtensor
from torchops._mesh import writes
from torchops._mesh.split import Split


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

    The caller has checked the whole shapes, so a bad call has failed on every rank by now. At least
    one argument must be a DTensor. Every rank must hold the same values of the plain tensors.

    Args:
        op: The op's name, for messages.
        function: Is called as ``function(split, **local_arguments)``. It returns a tensor, a list
            of tensors, ``Segments``, or a tuple of those. Anything else is passed on as it is.
        arguments: For each name, a value and the labels of its dims. Dims that correspond share a
            label. A dim that is labelled None, or has no label, is made whole. A value may be a
            tensor, a list of them, or ``Segments``; anything else is passed on as it is. Where
            placements disagree, the earlier argument keeps its placement.
        result_labels: The labels of each result. The last entry serves all further results. With
            None, the results are dropped, as for an op that returns what it wrote to.
        written: The arguments that ``function`` edits in place.
        keeps_placement: Whether the first argument alone decides how the work is split, as the
            destination of an in-place op does. Autograd may then record the write.
    """
    labelled = [pair for argument in arguments.values() for pair in _labelled_tensors(*argument)]
    meshes = [tensor.device_mesh for tensor, _ in labelled if is_dtensor(tensor)]
    split = Split(op, meshes[0], labelled, 1 if keeps_placement else len(labelled))
    writes.refuse_lost_writes(op, [arguments[name][0] for name in written])
    local = {name: _map_tensors(split.to_local, *argument) for name, argument in arguments.items()}

    # A write goes straight into the local shard where it can. It goes to a copy if the destination
    # had to move, or if autograd or a compiler must see a write to the DTensor itself.
    is_recorded = runtime.in_compile_or_export() or (
        keeps_placement and any([runtime.records_grad(tensor) for tensor, _ in labelled])
    )
    copied = [n for n in written if is_recorded or not split.is_already_placed(*arguments[n])]
    for name in written:
        if name in copied:
            local[name] = local[name].clone()
        else:  # A DTensor's own strides do not show whether its shard is expanded.
            check_writable(op, name, local[name])
    results = function(split, **local)
    for name in written:
        destination, labels = arguments[name]
        if name in copied:
            writes.copy_into(destination, split.from_local(local[name], labels))
        elif is_dtensor(destination):
            writes.mark_as_written(destination)

    if result_labels is None:
        return None
    if not isinstance(results, tuple):
        return _map_tensors(split.from_local, results, result_labels[0])
    dtensors = [
        _map_tensors(split.from_local, result, result_labels[min(number, len(result_labels) - 1)])
        for number, result in enumerate(results)
    ]
    return tuple(dtensors) if type(results) is tuple else type(results)(*dtensors)


def _labelled_tensors(value: Any, labels: Labels) -> list[tuple[Any, Labels]]:
    """Return the tensors that one argument consists of, each with its labels."""
    if isinstance(value, TensorBundle):
        return list(value._labelled_tensors(labels).values())
    items = value if isinstance(value, (list, tuple)) else [value]
    return [(item, labels) for item in items if isinstance(item, Tensor)]


def _map_tensors(function: Callable[[Tensor, Labels], Any], value: Any, labels: Labels) -> Any:
    """Return an argument or a result with ``function(tensor, labels)`` in place of each tensor."""
    if isinstance(value, TensorBundle):
        labelled = value._labelled_tensors(labels)
        return value._with_tensors({name: function(*pair) for name, pair in labelled.items()})
    if isinstance(value, (list, tuple)) and any([isinstance(item, Tensor) for item in value]):
        return [_map_tensors(function, item, labels) for item in value]
    return function(value, labels) if isinstance(value, Tensor) else value
