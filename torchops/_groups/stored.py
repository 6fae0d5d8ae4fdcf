"""Checks of a stored ``Segments``. Kernels index memory by its tensors without looking."""

from typing import Any

import torch
from torch import Tensor

from torchops._core import tensors

_NAMES = ("_slots", "_lengths", "_members", "_extent")


def _require(condition: Any, fault: str) -> None:
    if not condition:
        raise ValueError(
            f"Segments: the stored state is inconsistent: {fault}. The file is damaged or was "
            "edited, so make the segments again from their ids, lengths, offsets or spans."
        )


def leaves(state: Any) -> dict[str, Tensor]:
    """The tensors of a pickled state, if they have the right dtypes and shapes."""
    _require(isinstance(state, dict), "it is not a dict")
    spans = "_members" in state or "_extent" in state
    found: dict[str, Any] = {name: state.get(name) for name in _NAMES[: 4 if spans else 2]}
    slots = found["_slots"]
    for name, leaf in found.items():
        dense = isinstance(leaf, Tensor) and leaf.layout == torch.strided and not leaf.is_nested
        _require(dense and leaf.dtype == torch.int64 and leaf.ndim, f"{name} is no int64 tensor")
        own = 2 if name == "_extent" else 1
        fits = leaf.ndim >= own and leaf.shape[:-own] == slots.shape[:-1]
        _require(fits and leaf.device == slots.device, f"{name} has another batch shape or device")
    _require(not spans or found["_members"].shape == slots.shape, "_members has the wrong shape")
    return found


def check_values(leaves: dict[str, Tensor], ordered: Any) -> None:
    if leaves["_slots"].is_meta:
        return
    slots, lengths = leaves["_slots"].cpu(), leaves["_lengths"].cpu()
    count = lengths.shape[-1]
    _require(((slots >= 0) & (slots <= count)).all(), "an id is out of range")
    _require(tensors.histogram(slots, count).equal(lengths), "the lengths do not count the ids")
    if ordered or "_members" in leaves:
        _require((slots.diff() >= 0).all(), "the ids are marked as ordered, but fall")
    if "_members" in leaves:
        members, size = leaves["_members"], leaves["_extent"].shape[-2]
        _require(((members >= 0) & (members < size)).all(), "a span is out of range")
