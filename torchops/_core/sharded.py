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
    op, compiling = function.__name__, runtime.is_compiling()
    for batch in [tensor for tensor, _ in _leaves(given[first], ())] or [given[first]]:
        refuse_plain_input(op, first, batch)
    if given.get("group") is not None:
        raise TypeError(
            f"{op}: a DTensor has a mesh of its own. Pass group only with plain tensors."
        )
    if not compiling:
        _rehearse(function, given, mesh.device_type)
    labels, results, run, written = rule(op, given)
    names = [*labels, *[name for name in given if name not in labels]]
    every = [leaf for name in names for leaf in _leaves(given[name], labels.get(name, ()))]
    in_place = op.endswith("_")
    split = Split(op, mesh, every, 1 if in_place else len(every))
    own = {name: _mapped(split.local, given[name], labels.get(name, ())) for name in names}

    if compiling and runtime.LOSES_COPIES_INTO_PARTIAL:
        held = [p for n in written if is_sharded(given[n]) for p in given[n].placements]
        if any([each.is_partial() for each in held]):
            raise ValueError(
                f"{op}: torch 2.9 loses a compiled write into a Partial DTensor. "
                "Redistribute it first."
            )
    tracked = in_place and any([runtime.records_grad(tensor) for tensor, _ in every])
    copied = [
        n for n in written if compiling or tracked or not split.is_in_place(given[n], labels[n])
    ]
    own.update({name: own[name].clone() for name in copied})
    found = function(**own) if run is None else run(function, own, split)
    for name in written:
        if name in copied:
            split.assign(given[name], split.whole(own[name], labels[name]))
        elif is_sharded(given[name]):
            torch.autograd.graph.increment_version(given[name])
    if in_place or given.get("out") is not None:
        return given[written[0]]
    if not isinstance(found, tuple):
        return _mapped(split.whole, found, results[0])
    wholes = [
        _mapped(split.whole, each, results[min(number, len(results) - 1)])
        for number, each in enumerate(found)
    ]
    return tuple(wholes) if type(found) is tuple else type(found)(*wholes)
