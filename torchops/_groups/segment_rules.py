"""``Segments`` of DTensors. They take a label for each batch dim, and one for the positions."""

from functools import partial
from typing import Any

from torchops._core import arguments
from torchops._core.sharded import Arguments, Function, Layout
from torchops._core.split import Labels, Split
from torchops._groups.plan import segment_dim


def maker(op: str, given: Arguments) -> Layout:
    """Only ids say a position's segment without the positions before it."""
    name = "starts" if op == "from_spans" else op.removeprefix("from_")
    given[name] = first = arguments.tensor(op, name, given[name])
    batch: Labels = () if op == "from_spans" else range(first.ndim - 1)
    labels = [*batch, "positions" if op == "from_ids" else None]
    named = {name: labels}
    if given.get("mask") is not None:
        given["mask"], named["mask"] = arguments.tensor(op, "mask", given["mask"]), labels
    return Layout(named, [labels], partial(_make, name, "count" if "count" in given else "size"))


def _make(name: str, free: str, function: Function, own: Arguments, split: Split) -> Any:
    """A count or a size that was left out is the largest on any rank."""
    op, first = f"Segments.{function.__name__}", own[name]
    ranks = split.ranks(*split.labels) if own[free] is None else split.ranks("positions")
    made = ranks.together(op, first, lambda: function(**own))
    if own[free] is None:
        made = function(**{**own, free: ranks.largest(getattr(made, free), first.device)})
    if not split.splits("positions"):
        return made
    lengths = split.ranks("positions").sum(made._lengths)
    return made._with_parts({"_slots": made._slots, "_lengths": lengths})


def view(op: str, given: Arguments) -> Layout:
    batch = range(given["self"]._slots.ndim - 1)
    labels = [*batch, None if op == "positions" else "positions"]
    return Layout({"self": labels}, [labels if op == "ids" else batch], _view)


def _view(function: Function, own: Arguments, split: Split) -> Any:
    found, slots = function(**own), own["self"]._slots
    if function.__name__ != "max_length":
        return found
    return split.ranks(*range(slots.ndim - 1)).largest(found, slots.device)


def broadcast(op: str, given: Arguments) -> Layout:
    segments, shape = given["self"], given["values"].shape
    batch = segments._slots.shape[:-1]
    along = segment_dim("Segments.broadcast", shape, given["dim"], batch, segments.count, "count")
    values = [None if dim == along else dim for dim in range(len(shape))]
    return Layout({"values": values, "self": [*range(len(batch)), along]}, [range(len(shape))])
