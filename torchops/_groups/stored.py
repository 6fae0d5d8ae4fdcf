"""Checks of a ``Segments`` that was loaded from a pickle.

Kernels index memory by its tensors without checking bounds, so a damaged file must be refused here.
"""

from typing import Any

import torch
from torch import Tensor

from torchops._core import sorting

# Every Segments stores the segment id of each member, and the length of each segment.
_COMMON_TENSORS = ("_slots", "_lengths")
# Spans also store each member's position, and an empty tensor whose shape holds the input's size.
_SPAN_TENSORS = ("_members", "_extent")


def _require(condition: Any, fault: str) -> None:
    """Raise a ``ValueError`` that names ``fault``, unless ``condition`` is true."""
    if not condition:
        raise ValueError(
            f"Segments: the stored state is inconsistent: {fault}. The file is damaged or was "
            "edited, so make the segments again from their ids, lengths, offsets or spans."
        )


def leaves(state: Any) -> dict[str, Tensor]:
    """Check the dtypes, shapes and devices of a pickled state, and return its tensors by name."""
    _require(isinstance(state, dict), "it is not a dict")
    has_spans = any([name in state for name in _SPAN_TENSORS])
    names = _COMMON_TENSORS + _SPAN_TENSORS if has_spans else _COMMON_TENSORS
    by_name: dict[str, Any] = {name: state.get(name) for name in names}
    slots = by_name["_slots"]
    for name, leaf in by_name.items():
        dense = isinstance(leaf, Tensor) and leaf.layout == torch.strided and not leaf.is_nested
        _require(dense and leaf.dtype == torch.int64 and leaf.ndim, f"{name} is no int64 tensor")
        trailing_dims = 2 if name == "_extent" else 1
        fits = leaf.ndim >= trailing_dims and leaf.shape[:-trailing_dims] == slots.shape[:-1]
        _require(fits and leaf.device == slots.device, f"{name} has another batch shape or device")
    if has_spans:
        _require(by_name["_members"].shape == slots.shape, "_members has the wrong shape")
    return by_name


def check_values(leaves: dict[str, Tensor], ordered: Any) -> None:
    """Check that the tensors' values are in range and agree with each other.

    ``ordered`` is the stored claim that the segment ids never decrease.
    """
    if leaves["_slots"].is_meta:
        return
    slots, lengths = leaves["_slots"].cpu(), leaves["_lengths"].cpu()
    count = lengths.shape[-1]
    _require(((slots >= 0) & (slots <= count)).all(), "an id is out of range")
    _require(sorting.histogram(slots, count).equal(lengths), "the lengths do not count the ids")
    if ordered or "_members" in leaves:
        _require((slots.diff() >= 0).all(), "the ids are marked as ordered, but fall")
    if "_members" in leaves:
        members = leaves["_members"]
        size = leaves["_extent"].shape[-2]
        _require(((members >= 0) & (members < size)).all(), "a span is out of range")
