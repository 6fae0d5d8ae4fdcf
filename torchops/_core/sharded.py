"""Runs an op on each rank's own part of DTensors.

An op's rule labels the dims of its arguments and results. A dim whose label stays sharded needs no
communication, or only what the op combines across ranks. All other sharding is undone first.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from torchops._core import runtime
from torchops._core.plain_rows import refuse_plain_input
from torchops._core.split import Labels, Split, is_sharded

Arguments: TypeAlias = dict[str, Any]
Function: TypeAlias = Callable[..., Any]

_MOST_REHEARSED = 4096
_REHEARSED: set[Hashable] = set()


class Layout(NamedTuple):
    arguments: Mapping[
        str, Labels
    ]  # the earlier, the likelier to stay put. Any other is made whole
    results: Sequence[Labels] = ((),)  # the last serves all further ones
    # The call on this rank's arguments, for an op that needs to know the split.
    run: Callable[[Function, Arguments, Split], Any] | None = None
    written: tuple[str, ...] = ()


# It may replace arguments with cleaner ones.
Rule: TypeAlias = Callable[[str, Arguments], Layout]


class Parts:
    """An argument that is made of tensors, such as ``Segments``."""

    _slots: Tensor  # which is a DTensor if any is

    def _parts(self, labels: Labels) -> dict[str, tuple[Tensor, Labels]]:
        """Each tensor, with its labels if the whole has these."""
        raise NotImplementedError

    def _with_parts(self, parts: dict[str, Tensor]) -> "Parts":
        raise NotImplementedError


def _mapped(function: Callable[[Tensor, Labels], Any], value: Any, labels: Labels) -> Any:
    if isinstance(value, Parts):
        parts = value._parts(labels)
        return value._with_parts({name: function(*part) for name, part in parts.items()})
    if isinstance(value, (list, tuple)) and any([isinstance(each, Tensor) for each in value]):
        return [_mapped(function, each, labels) for each in value]
    return function(value, labels) if isinstance(value, Tensor) else value


def _leaves(value: Any, labels: Labels) -> list[tuple[Tensor, Labels]]:
    if isinstance(value, Parts):
        return list(value._parts(labels).values())
    listed = value if isinstance(value, (list, tuple)) else [value]
    return [(each, labels) for each in listed if isinstance(each, Tensor)]


def _described(value: Any) -> Hashable:
    if isinstance(value, Parts):
        value = [tensor for tensor, _ in _leaves(value, ())]
    if isinstance(value, (list, tuple)):
        return tuple(map(_described, value))
    return (value.shape, value.dtype) if isinstance(value, (Tensor, np.ndarray)) else repr(value)


def _rehearse(function: Function, given: Arguments, device: str) -> None:
    """On meta tensors of the whole shapes, a bad call fails alike on every rank, with no wait."""
    key = function, _described(list(given.values()))
    if key in _REHEARSED:
        return

    def blank(tensor: Tensor, _: Labels) -> Tensor:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

    with runtime.unwatched(), torch.no_grad():
        try:
            function(**{name: _mapped(blank, value, ()) for name, value in given.items()})
        except RuntimeError:  # its shapes have passed, and it has come to need a value
            pass
        except TypeError:  # meta tensors have no autocast, under which a head's dtypes may differ
            if not (torch.is_autocast_enabled(device) and "weight" in given):
                raise
    if len(_REHEARSED) >= _MOST_REHEARSED:
        _REHEARSED.clear()
    _REHEARSED.add(key)


def call(function: Function, rule: Rule, given: Arguments, first: str, mesh: Any) -> Any:
    """``first`` names the argument that holds the batch."""
    op = function.__name__
    for batch in [tensor for tensor, _ in _leaves(given[first], ())] or [given[first]]:
        refuse_plain_input(op, first, batch)
    if not runtime.is_compiling():
        _rehearse(function, given, mesh.device_type)
    labels, results, run, written = rule(op, given)
    names = [*labels, *[name for name in given if name not in labels]]
    in_place = op.endswith("_")
    result = run_on_shards(
        op,
        lambda split, **local: function(**local) if run is None else run(function, local, split),
        {name: (given[name], labels.get(name, ())) for name in names},
        results if not in_place and given.get("out") is None else None,
        batch=first,
        written=written,
        keeps_placement=in_place,
    )
    return given[written[0]] if result is None else result


def has_dtensor(*values: object) -> bool:
    """Return whether any of these arguments is a DTensor, or a list or ``Segments`` of them."""
    for value in values:
        if type(value) is Tensor or value is None:
            continue
        if isinstance(value, Parts):
            value = value._slots
        items = value if isinstance(value, (list, tuple)) else [value]
        if any([is_sharded(item) for item in items]):
            return True
    return False


def run_on_shards(
    op: str,
    function: Callable[..., Any],
    arguments: Mapping[str, tuple[Any, Labels]],
    result_labels: Sequence[Labels] | None,
    *,
    batch: str | None = None,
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
        batch: The argument that holds the batch, which must not be plain. By default, the first.
        written: The arguments that ``function`` edits in place.
        keeps_placement: Whether the first argument alone decides how the work is split, as the
            destination of an in-place op does. Autograd may then record the write.
    """
    batch = next(iter(arguments)) if batch is None else batch
    batch_tensors = [tensor for tensor, _ in _leaves(*arguments[batch])]
    for value in batch_tensors or [arguments[batch][0]]:
        refuse_plain_input(op, batch, value)
    labelled = [leaf for argument in arguments.values() for leaf in _leaves(*argument)]
    mesh = batch_tensors[0].device_mesh  # type: ignore[attr-defined]
    split = Split(op, mesh, labelled, 1 if keeps_placement else len(labelled))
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
    results = function(split, **local)
    for name in written:
        destination, labels = arguments[name]
        if name in copied:
            split.assign(destination, split.whole(local[name], labels))
        elif is_sharded(destination):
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
    placements = [p for tensor in destinations if is_sharded(tensor) for p in tensor.placements]
    if any([placement.is_partial() for placement in placements]):
        raise ValueError(
            f"{op}: torch 2.9 loses a compiled write into a Partial DTensor. Redistribute it first."
        )
