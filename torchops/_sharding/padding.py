"""The rules of the ops that pad, pack and stack. Channels stay sharded, and so do most rows."""

import torch
from torch import Tensor

from torchops._core import arguments, masks
from torchops._core.sharded import Arguments, Function, Layout
from torchops._core.split import Labels, Split
from torchops._groups import segments


def _channels(tensor: Tensor, first: int) -> Labels:
    return [f"channel {number}" for number in range(tensor.ndim - first)]


def sequence_mask(op: str, given: Arguments) -> Layout:
    given["lengths"] = arguments.positions(op, "lengths", given["lengths"])
    labels = range(given["lengths"].ndim)
    return Layout({"lengths": labels}, [labels], _sequence_mask)


def _sequence_mask(function: Function, own: Arguments, split: Split) -> Tensor:
    if own["size"] is None:
        longest = segments.largest(own["lengths"])
        own["size"] = split.ranks(*split.labels).largest(longest, own["lengths"].device)
    return function(**own)


def repad(op: str, given: Arguments) -> Layout:
    given["mask"], labels = masks.given(op, given["mask"]), [0, None, *_channels(given["batch"], 2)]
    return Layout({"batch": labels, "mask": [0]}, [labels, [0]])


def pack(op: str, given: Arguments) -> Layout:
    rows: Labels = ()
    if given["segments"] is not None and given["mask"] is not None:
        given["mask"] = keep = masks.given(op, given["mask"])
        if not isinstance(given["segments"], segments.Segments):
            given["segments"] = segments.given_ids(op, given["segments"], keep.shape[-2])
        rows = range(keep.ndim - 2)
    channels, ids = _channels(given["batch"], len(rows) + 2), [*rows, None]
    named = {"batch": [*ids, None, *channels], "mask": rows, "segments": ids}
    return Layout(named, [[*ids, *channels], ids])


def pad(op: str, given: Arguments) -> Layout:
    rows: Labels = ()
    if given["segments"] is not None:
        given["segments"] = found = segments.checked(op, given["segments"])
        given["size"] = found.max_length if given["size"] is None else given["size"]
        rows = range(found._slots.ndim - 1)
    channels, ids = _channels(given["values"], len(rows) + 1), [*rows, None]
    return Layout({"values": [*ids, *channels], "segments": ids}, [[*ids, None, *channels], rows])


def _of_elements(op: str, given: Arguments, shape: torch.Size) -> Labels:
    dims = arguments.dims(op, given["dim"], shape)
    return [None if dim in dims else dim for dim in range(len(shape))]


def stack(op: str, given: Arguments) -> Layout:
    elements = given["elements"]
    if isinstance(elements, Tensor):
        labels = [None, *_of_elements(op, given, elements.shape[1:])]
        return Layout({"elements": labels}, [labels, ()])
    if not (isinstance(elements, (list, tuple)) and all([isinstance(e, Tensor) for e in elements])):
        return Layout({})
    own = _of_elements(op, given, elements[0].shape)
    return Layout({"elements": own}, [[None, *own], ()])


def unstack(op: str, given: Arguments) -> Layout:
    labels = _of_elements(op, given, given["batch"].shape[1:])
    return Layout({"batch": [None, *labels]}, [labels])
