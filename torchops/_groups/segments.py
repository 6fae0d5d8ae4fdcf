"""The ``Segments`` class, which says which positions of one dim belong together.

However segments are made, they are stored as a list of *members* for each row. A member is one
position's part in one segment. Usually the members are just the positions, in order. Spans may
overlap, so they list their members one span after another, and ``_members`` holds their positions.

A member's *slot* is the number of its segment, which is where a scatter puts its value. A member
that is in no segment has the slot ``count``. A scatter into ``count + 1`` places, whose last place
is then cut off, thus needs no mask. For example, with two segments::

    ids [1, 0, 1, -1]         slots [1, 0, 1, 2]                           lengths [1, 2]
    spans [0, 2) and [1, 3)   slots [0, 0, 1, 1]   members [0, 1, 1, 2]    lengths [2, 2]

``segment_tensors.py`` computes these tensors from a user's arguments. This file holds the class,
and the functions by which the ops move it, sort it and cache what they derive from it.
"""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from torchops._core import (
    aliasing,
    arguments,
    checks,
    layout,
    masks,
    runtime,
    serialization,
    shapes,
    sorting,
    tensors,
)
from torchops._core.arguments import Integer, Number, TensorLike
from torchops._core.dtensors import Labels, TensorBundle, is_dtensor
from torchops._core.public import public, refuse_jit_trace
from torchops._gather import call as gathers
from torchops._groups import segment_tensors, sharded_segments, stored
from torchops._groups.plan import segment_dim
from torchops._groups.segment_tensors import arange_like, checked_size
from torchops._groups.sharded_segments import largest

Derived = TypeVar("Derived")

# A custom operator gets only the tensors of CPU segments. This leads back from their slots' id().
_SEGMENTS_BY_SLOTS: WeakValueDictionary[int, "Segments"] = WeakValueDictionary()


class Segments(TensorBundle):
    """Describe which positions of one dim belong together: packed sequences, graphs or words.

    ``N`` positions are divided among ``S`` segments, so a pool turns a packed batch ``(N, C)`` into
    ``(S, C)``. Make the segments once for each batch, and pass them as ``segments=`` in every
    layer. Use :meth:`from_ids`, :meth:`from_lengths`, :meth:`from_offsets`,
    :meth:`from_position_ids` or :meth:`from_spans`, and do not call the class itself. Leading dims
    of their arguments are batch dims, written ``*batch``, so that each row has its own segments.
    See :ref:`segments-concept`.

    The object is immutable, and is checked when it is made or loaded. It keeps what it derives,
    such as the sort of unordered ids. It is a pytree, and can be pickled.

    Example:
        >>> segments = torchops.Segments.from_lengths([2, 0, 1])
        >>> segments
        Segments(batch_shape=(), count=3, size=3)
        >>> torchops.global_sum_pool(torch.tensor([1, 2, 4]), segments=segments)
        tensor([3, 0, 4])
    """

    # Pickles hold this path and the attributes of `_leaves`, so neither may change.
    __module__ = "torchops"

    # Every size is the size of a tensor's dim, so that one graph serves them all.
    # M is the number of members in a row, which equals `size` unless the segments are spans.
    _slots: Tensor  # (*batch, M): each member's segment, or `count` for none
    _lengths: Tensor  # (*batch, count): the number of members of each segment
    _members: Tensor | None = None  # (*batch, M): each member's position, only for spans
    _extent: Tensor | None = None  # (*batch, size, 0): the holder of `size`, only for spans
    _ordered = False  # whether `_slots` is known never to fall
    _unchecked = False  # whether it was loaded before its tensors had their values
    _made_in_capture = False  # whether a CUDA graph computes its tensors, and all that is derived
    _is_graph_input = False  # whether a CUDA graph reads its tensors, which may then be overwritten
    _cache: dict[str, Any]  # what has been derived from the tensors, by name

    def __init__(self) -> None:
        raise TypeError(
            "Segments: make one with Segments.from_ids, from_lengths, from_offsets or from_spans."
        )

    @staticmethod
    @public
    def from_ids(ids: TensorLike, count: Integer | None = None) -> "Segments":
        """Make segments from each position's id, such as PyG's ``batch`` or a tokenizer's word ids.

        Ids ``(N,)`` put position ``n`` in segment ``ids[n]``.

        Args:
            ids: Integers ``(*batch, N)``, in any order. A position with -1, or with ``None`` in a
                list, is in no segment.
            count: How many segments there are, ``S``. By default it is the largest id plus 1, which
                synchronises an accelerator.

        Returns:
            The segments, on the device of ``ids``.

        Example:
            >>> torchops.Segments.from_ids([1, 0, 1, -1]).lengths
            tensor([1, 2])

            With ``count``, the last segments may be empty:

            >>> torchops.Segments.from_ids([1, 0, 1, -1], count=3).lengths
            tensor([1, 2, 0])
        """
        return from_ids("Segments.from_ids", ids, count)

    @staticmethod
    @public
    def from_lengths(lengths: TensorLike, size: Integer | None = None) -> "Segments":
        """Make segments from the lengths of runs that lie end to end.

        Lengths ``(S,)`` give segment ``s`` the ``lengths[s]`` positions from ``sum(lengths[:s])``
        on.

        Args:
            lengths: Integers ``(*batch, S)`` that are at least 0.
            size: How many positions there are, ``N``. Those beyond the last run are in no segment.
                By default it is the largest total length, which synchronises an accelerator.

        Returns:
            The segments, on the device of ``lengths``.

        Example:
            >>> torchops.Segments.from_lengths([2, 0, 1]).ids
            tensor([0, 0, 2])
            >>> torchops.Segments.from_lengths([2, 0, 1], size=4).ids
            tensor([ 0,  0,  2, -1])
        """
        op = "Segments.from_lengths"
        lengths = _integer_rows(op, "lengths", lengths)
        size = _optional_size(op, "size", size, lengths)
        return sharded_segments.construct(
            op, _build_from_lengths, {"lengths": lengths}, size, _size_of, lengths.ndim - 1
        )

    @staticmethod
    @public
    def from_offsets(offsets: TensorLike, size: Integer | None = None) -> "Segments":
        """Make segments from the bounds of runs, such as ``cu_seqlens`` or PyG's ``ptr``.

        Offsets ``(S + 1,)`` give segment ``s`` the positions ``offsets[s] <= n < offsets[s + 1]``.

        Args:
            offsets: Integers ``(*batch, S + 1)`` that start at 0 and never fall. The last is the
                end of the last run.
            size: How many positions there are, ``N``. Those beyond the last run are in no segment.
                By default it is the largest total length, which synchronises an accelerator.

        Returns:
            The segments, on the device of ``offsets``.

        Example:
            >>> torchops.Segments.from_offsets([0, 2, 2, 3]).ids
            tensor([0, 0, 2])
        """
        op = "Segments.from_offsets"
        offsets = _integer_rows(op, "offsets", offsets)
        if offsets.shape[-1] == 0:
            raise ValueError(f"{op}: offsets is empty. For no segments, pass [0].")
        size = _optional_size(op, "size", size, offsets)
        return sharded_segments.construct(
            op, _build_from_offsets, {"offsets": offsets}, size, _size_of, offsets.ndim - 1
        )

    @staticmethod
    @public
    def from_spans(starts: TensorLike, ends: TensorLike, size: Integer) -> "Segments":
        """Make segments from half-open spans, which may overlap.

        Starts and ends ``(S,)`` give segment ``s`` the positions ``starts[s] <= n < ends[s]``. This
        synchronises an accelerator. A position may be in several spans, so ops with a result at
        each position, such as a softmax, refuse spans.

        Args:
            starts: Each span's first position: integers ``(*batch, S)``.
            ends: The position after each span's last, in the shape of ``starts``. A span needs
                ``0 <= start <= end <= size``.
            size: How many positions there are, ``N``.

        Returns:
            The segments. They are on an accelerator if ``starts`` or ``ends`` is.

        Example:
            >>> spans = torchops.Segments.from_spans([0, 1], [2, 3], size=3)
            >>> torchops.global_sum_pool(torch.tensor([1, 2, 4]), segments=spans)
            tensor([3, 6])
        """
        op = "Segments.from_spans"
        starts, ends = _integer_rows(op, "starts", starts), _integer_rows(op, "ends", ends)
        size = checked_size(op, "size", size, starts)
        if starts.shape != ends.shape:
            raise ValueError(
                f"{op}: starts {tuple(starts.shape)} and ends {tuple(ends.shape)} must have one "
                "shape. Give each span both."
            )
        # Rows are padded to the most members that any row has, so no dim stays sharded.
        return sharded_segments.construct(
            op, _build_from_spans, {"starts": starts, "ends": ends}, size, _size_of, 0
        )

    @staticmethod
    @public
    def from_position_ids(
        position_ids: TensorLike, count: Integer | None = None, *, mask: TensorLike | None = None
    ) -> "Segments":
        """Make segments from the position ids of a padding-free batch.

        In position ids ``(N,)``, a segment starts wherever a kept id is not the kept id before it
        plus 1. So a sequence need not start at 0. Repeats of 0 are sequences of one token. Any
        other id that repeats the kept id before it, as image tokens' ids do, is a ``ValueError``.

        Args:
            position_ids: Integers ``(*batch, N)``.
            count: How many segments there are, ``S``. By default it is the largest number of
                sequences in a row, which synchronises an accelerator.
            mask: ``True`` or 1 for data, and ``False`` or 0 for padding. It has the shape of
                ``position_ids``. Padding is in no segment. By default, every position is kept.

        Returns:
            The segments. They are on an accelerator if ``position_ids`` or ``mask`` is.

        Example:
            >>> torchops.Segments.from_position_ids([0, 1, 2, 0, 1]).ids
            tensor([0, 0, 0, 1, 1])

            Padding with ids of 0 needs a mask, or each 0 would be a sequence:

            >>> torchops.Segments.from_position_ids([0, 1, 0, 0], mask=[1, 1, 0, 0]).ids
            tensor([ 0,  0, -1, -1])
        """
        op = "Segments.from_position_ids"
        position_ids = _integer_rows(op, "position_ids", position_ids)
        keep = None if mask is None else masks.as_tensor(op, mask)
        if keep is not None and keep.shape != position_ids.shape:
            raise ValueError(
                f"{op}: mask has shape {tuple(keep.shape)}. Give it the shape of position_ids, "
                f"{tuple(position_ids.shape)}."
            )
        count = _optional_size(op, "count", count, position_ids)
        operands = {"position_ids": position_ids, "mask": keep}
        return sharded_segments.construct(
            op, _build_from_position_ids, operands, count, _count_of, position_ids.ndim - 1
        )

    @property
    def count(self) -> int:
        """The number of segments in each row, ``S``, including the empty ones.

        Example:
            >>> torchops.Segments.from_lengths([2, 0, 3]).count
            3
        """
        return self._lengths.shape[-1]

    @property
    def size(self) -> int:
        """The number of positions in each row, ``N``, including those in no segment.

        Example:
            >>> torchops.Segments.from_ids([1, 0, 1, -1]).size
            4
        """
        return self._slots.shape[-1] if self._extent is None else self._extent.shape[-2]

    @property
    def lengths(self) -> Tensor:
        """The number of positions in each segment, as int64 ``(*batch, S)``.

        Example:
            >>> torchops.Segments.from_ids([1, 0, 1, -1]).lengths
            tensor([1, 2])
        """
        return self._lengths.clone()

    @property
    @public
    def max_length(self) -> int:
        """The length of the longest segment, or 0 if there is none.

        The first read synchronises an accelerator.

        Example:
            >>> torchops.Segments.from_lengths([2, 0, 3]).max_length
            3
        """
        return _cached(self, "max_length", lambda: largest("Segments.max_length", self._lengths))

    @property
    @public
    def offsets(self) -> Tensor:
        """The running total of ``lengths``, starting at 0, as int64 ``(*batch, S + 1)``.

        Example:
            >>> torchops.Segments.from_lengths([2, 0, 3]).offsets
            tensor([0, 2, 2, 5])
        """
        return sharded_segments.derive("Segments.offsets", _offsets, self, per_position=False)

    @property
    @public
    def ids(self) -> Tensor:
        """Each position's segment, or -1 for none, as int64 ``(*batch, N)``.

        Spans may overlap, so for them this is a ``ValueError``.

        Example:
            >>> torchops.Segments.from_lengths([2, 0, 1]).ids
            tensor([0, 0, 2])
        """
        refuse_spans("Segments.ids", self)
        return sharded_segments.derive("Segments.ids", _ids, self, per_position=True)

    @property
    @public
    def positions(self) -> Tensor:
        """Each position's place within its segment, or -1 for none, as int64 ``(*batch, N)``.

        The places count from 0. Spans may overlap, so for them this is a ``ValueError``.

        Example:
            >>> torchops.Segments.from_ids([1, 0, 1, -1]).positions
            tensor([ 0,  0,  1, -1])
        """
        refuse_spans("Segments.positions", self)
        return sharded_segments.derive(
            "Segments.positions", _positions, self, per_position=True, needs_whole_rows=True
        )

    @public
    def broadcast(
        self, values: Tensor, dim: Integer | None = None, fill_value: Number = 0
    ) -> Tensor:
        """Copy each segment's value to each of its positions.

        This leads from a pool's result back to its input's shape. Values ``(S, C)`` give
        ``(N, C)``, where ``result[n] = values[ids[n]]``. Spans may overlap, so for them this is a
        ``ValueError``.

        Args:
            values: A tensor with an entry for each segment along ``dim``, such as ``(S, C)``.
            dim: The dim of ``values`` that has the segments. By default, the first after the
                segments' batch dims.
            fill_value: The result at a position in no segment. Default: 0.

        Returns:
            A new tensor of the dtype and shape of ``values``, but with ``N`` entries along ``dim``.

        Example:
            >>> torchops.Segments.from_ids([1, -1, 0, 1]).broadcast(torch.tensor([5, 7]))
            tensor([7, 0, 5, 7])
        """
        op, batch = "Segments.broadcast", self._slots.shape[:-1]
        checks.check_dense(op, "values", values)
        refuse_spans(op, from_argument(op, self))
        fill = arguments.number(op, "fill_value", fill_value, values.dtype)
        along = segment_dim(op, values.shape, dim, batch, self.count, "count")
        if not runtime.is_traced():
            shape = shapes.resized(values.shape, (along,), (self.size,))
            shapes.check_affordable(op, shape, values.itemsize, "the segments' size")

        def read(values: Tensor, segments: Segments) -> Tensor:
            slots = aliasing.savable(on_device(op, segments, values.device)._slots)
            with_fill = tensors.pad_one(values, (along,), fill)
            return gathers.read(with_fill, [slots], along, len(batch))

        return sharded_segments.broadcast(op, read, values, self, along)

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Segments":
        """Move the segments to a device, as ``Tensor.to`` moves a tensor.

        Args:
            device: The device to move to, such as ``"cuda"``.
            non_blocking: Whether the copy may run asynchronously, as from pinned memory.
                Default: ``False``.

        Returns:
            The same segments on ``device``. If they are there already, the result is this object.

        Example:
            >>> torchops.Segments.from_lengths([2, 1]).to("meta").lengths.device
            device(type='meta')
        """
        return self._map_tensors(
            lambda leaf: leaf.to(torch.device(device), non_blocking=non_blocking)
        )

    def pin_memory(self) -> "Segments":
        """Copy the segments into pinned memory, as a ``DataLoader`` with ``pin_memory=True`` does.

        Returns:
            The same segments in pinned memory. Pinning needs an accelerator.

        Example:
            >>> segments = torchops.Segments.from_lengths([2, 1])
            >>> if torch.cuda.is_available():
            ...     segments = segments.pin_memory().to("cuda", non_blocking=True)
        """
        return self._map_tensors(Tensor.pin_memory)

    def _map_tensors(self, move: Callable[[Tensor], Tensor]) -> "Segments":
        """Apply ``move`` to every tensor. If that changes nothing, return this object."""
        moved = {name: move(leaf) for name, leaf in _leaves(_check_if_loaded(self)).items()}
        return self if moved["_slots"] is self._slots else from_tensors(moved, self._ordered)

    def _labelled_tensors(self, labels: Labels) -> dict[str, tuple[Tensor, Labels]]:
        along = labels if self._members is None else labels[:-1]
        return {
            name: (leaf, along if name == "_slots" else labels[:-1])
            for name, leaf in _leaves(self).items()
        }

    def _with_tensors(self, replacements: dict[str, Tensor]) -> "Segments":
        is_unchanged = not runtime.in_compile_or_export() and all(
            [leaf is getattr(self, name) for name, leaf in replacements.items()]
        )
        return self if is_unchanged else from_tensors(replacements, self._ordered)

    def _metadata(self) -> Hashable:
        """Return the segments' part of a plan's cache key, or raise if they cannot have one."""
        if self._unchecked or type(self._slots) is not Tensor:
            raise TypeError
        spans = None if self._extent is None else self._extent.shape
        return self._slots.shape, self._slots.device, self._lengths.shape, spans

    def __getstate__(self) -> dict[str, Any]:
        return {**_leaves(self), "_ordered": self._ordered}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(from_tensors(stored.leaves(state), state.get("_ordered", False))))
        self._unchecked = True
        if not serialization.is_loading_legacy_file():
            _check_if_loaded(self)

    def __repr__(self) -> str:
        batch = tuple(self._lengths.shape[:-1])
        return f"Segments(batch_shape={batch}, count={self.count}, size={self.size})"


def _offsets(segments: Segments) -> Tensor:
    return torch.nn.functional.pad(segments._lengths.cumsum(-1), (1, 0))


def _ids(segments: Segments) -> Tensor:
    return torch.where(segments._slots < segments.count, segments._slots, -1)


def _positions(segments: Segments) -> Tensor:
    """Return each position's place in the sorted row, less the place where its segment starts."""
    _forget_if_captured(segments)
    slots, places = segments._slots, argsort(segments)
    places = places if segments._ordered else sorting.invert_permutation(places, slots.ndim - 1)
    rank = places - _offsets(segments).gather(-1, slots)
    return torch.where(slots < segments.count, rank, -1)


def _leaves(segments: Segments) -> dict[str, Tensor]:
    """Return the tensors that pytrees and pickles hold, by the names of their attributes."""
    leaves = {"_slots": segments._slots, "_lengths": segments._lengths}
    if segments._members is not None and segments._extent is not None:
        leaves |= {"_members": segments._members, "_extent": segments._extent}
    return leaves


def _check_if_loaded(segments: Segments) -> Segments:
    """Check the values of segments that came from a pickle, as soon as they can be read."""
    if segments._unchecked and not (runtime.is_traced() or is_dtensor(segments._slots)):
        stored.check_values(_leaves(segments), segments._ordered)
        # A dispatch mode may have faked the values, so the check is repeated outside it.
        segments._unchecked = runtime.in_dispatch_mode()
    return segments


def from_tensors(leaves: dict[str, Tensor], ordered: bool = False) -> Segments:
    """Wrap tensors as segments that autograd may save, even if made in ``inference_mode``.

    Nothing is checked. Pass ``ordered=True`` if the slots never fall along a row.
    """
    if not runtime.in_compile_or_export() and any(
        [leaf.is_inference() for leaf in leaves.values()]
    ):
        with torch.inference_mode(False):
            leaves = {name: _non_inference_copy(leaf) for name, leaf in leaves.items()}
    segments = _from_leaves(leaves, ordered)
    segments._made_in_capture = runtime.is_capturing()
    if not runtime.in_compile_or_export() and segments._slots.is_cpu:
        _SEGMENTS_BY_SLOTS[id(segments._slots)] = segments
    return segments


def from_operator_inputs(slots: Tensor, lengths: Tensor) -> Segments:
    """Rebuild segments inside a custom operator, which receives only their tensors.

    If the original object still exists, the two share one cache, so ids are sorted only once.
    """
    segments = _from_leaves({"_slots": slots, "_lengths": lengths})
    owner = _SEGMENTS_BY_SLOTS.get(id(slots))
    if owner is not None and owner._slots is slots and owner._lengths is lengths:
        segments._ordered, segments._cache = owner._ordered, owner._cache
    return segments


def _non_inference_copy(leaf: Tensor) -> Tensor:
    """Copy an inference tensor into an ordinary one, which is pinned if the original is."""
    if not leaf.is_inference():
        return leaf
    return leaf.clone().pin_memory() if leaf.is_cpu and leaf.is_pinned() else leaf.clone()


def _from_leaves(leaves: dict[str, Any], ordered: bool = False) -> Segments:
    """Wrap ``leaves`` without looking at them, since a pytree's leaves need not be tensors."""
    segments = object.__new__(Segments)
    segments._slots, segments._lengths = leaves["_slots"], leaves["_lengths"]
    segments._members, segments._extent = leaves.get("_members"), leaves.get("_extent")
    segments._ordered, segments._cache = ordered, {}
    return segments


serialization.register_pytree(Segments, _leaves, _from_leaves)
torch.serialization.add_safe_globals([Segments])


def _integer_rows(op: str, name: str, value: TensorLike) -> Tensor:
    """Return a constructor's argument as an int64 tensor that has at least one dim."""
    refuse_jit_trace(op, "the segments' sizes")
    hint = " For flags that end an episode, the ids are done.cumsum(1) - done, of done.long()."
    integers = arguments.positions(op, name, value, hint if name == "ids" else "")
    if integers.ndim == 0:
        raise ValueError(f"{op}: {name} is a scalar. Give it a last dim, as in [{name}].")
    return integers


def _optional_size(op: str, name: str, value: Integer | None, like: Tensor) -> int | None:
    return None if value is None else checked_size(op, name, value, like)


def _count_of(segments: Segments) -> int:
    return segments.count


def _size_of(segments: Segments) -> int:
    return segments.size


def _build_from_ids(op: str, ids: Tensor, count: int | None) -> Segments:
    return from_tensors(segment_tensors.from_ids(op, ids, count))


def _build_from_lengths(op: str, lengths: Tensor, size: int | None) -> Segments:
    return from_tensors(segment_tensors.from_lengths(op, lengths, size), ordered=True)


def _build_from_offsets(op: str, offsets: Tensor, size: int | None) -> Segments:
    return from_tensors(segment_tensors.from_offsets(op, offsets, size), ordered=True)


def _build_from_spans(op: str, starts: Tensor, ends: Tensor, size: int) -> Segments:
    return from_tensors(segment_tensors.from_spans(op, starts, ends, size), ordered=True)


def _build_from_position_ids(
    op: str, ids: Tensor, keep: Tensor | None, count: int | None
) -> Segments:
    leaves = segment_tensors.from_position_ids(op, ids, keep, count)
    return from_tensors(leaves, ordered=keep is None)


def _replace_none(ids: Any) -> Any:
    """Replace each ``None`` in nested lists of ids with -1."""
    if isinstance(ids, (list, tuple)):
        return [entry if type(entry) is int else _replace_none(entry) for entry in ids]
    return -1 if ids is None else ids


def from_ids(op: str, ids: TensorLike, count: Integer | None = None) -> Segments:
    """Do what ``Segments.from_ids`` does, but name ``op`` in any error."""
    ids = _integer_rows(op, "ids", _replace_none(ids) if isinstance(ids, (list, tuple)) else ids)
    count = _optional_size(op, "count", count, ids)
    return sharded_segments.construct(op, _build_from_ids, {"ids": ids}, count, _count_of, ids.ndim)


def from_slots(slots: Tensor, count: int, ordered: bool = False) -> Segments:
    """Make segments from each position's segment, or ``count`` for none. Nothing is checked."""
    return from_tensors({"_slots": slots, "_lengths": sorting.histogram(slots, count)}, ordered)


def from_argument(op: str, value: "Segments | TensorLike") -> Segments:
    """Return an op's ``segments`` argument as a checked ``Segments``. It may also be ids."""
    refuse_jit_trace(op, "the segments")
    return _check_if_loaded(value) if isinstance(value, Segments) else from_ids(op, value)


def on_device(op: str, segments: Segments, device: torch.device) -> Segments:
    """Bring ``segments`` to ``device`` from the host, once for all the calls that use them."""
    if segments._slots.device == device:
        _forget_if_captured(segments)
        return segments

    def move(leaf: Tensor) -> Tensor:
        return arguments.to_device(op, "segments", leaf, device, immutable=True)

    return _cached(segments, f"on {device}", lambda: segments._map_tensors(move))


def _forget_if_captured(segments: Segments) -> None:
    """Forget for good what is known of the values of segments that a CUDA graph takes as input.

    Before each replay, ``make_graphed_callables`` copies other segments' tensors over theirs.
    """
    if runtime.is_capturing() and not (segments._made_in_capture or segments._slots.is_cpu):
        segments._is_graph_input, segments._cache = True, {}
        segments._ordered = segments._members is not None  # Spans always list members in order.


def pad_one(segments: Segments) -> Segments:
    """Return the segments with one more member at the end of each row, which is in no segment."""
    leaves = {
        **_leaves(segments),
        "_slots": tensors.pad_one(segments._slots, (-1,), segments.count),
    }
    if segments._members is not None:
        leaves["_members"] = tensors.pad_one(segments._members, (-1,))
    return from_tensors(leaves, segments._ordered)


def with_count(segments: Segments, count: int) -> Segments:
    """Recount the lengths, and add empty segments until there are ``count``. It takes no spans."""
    slots = segments._slots
    return from_slots(torch.where(slots < segments.count, slots, count), count, segments._ordered)


def refuse_spans(op: str, segments: Segments) -> None:
    """Fail for spans, in an op that needs each position to be in at most one segment."""
    if segments._members is not None:
        raise ValueError(
            f"{op}: spans may overlap, so a position has no one segment. "
            "Make the segments from ids, lengths or offsets."
        )


def _cached(segments: Segments, name: str, derive: Callable[[], Derived]) -> Derived:
    """Return the result of ``derive``, which is cached under ``name`` wherever that is safe."""
    _forget_if_captured(segments)
    # What a tracer or a dispatch mode returns may be of no use outside it.
    is_recorded = runtime.route(segments._slots) == "traced" or runtime.in_dispatch_mode()
    if is_recorded or segments._is_graph_input:
        return derive()
    if name not in segments._cache:
        segments._cache[name] = derive()
    return segments._cache[name]


def argsort(segments: Segments) -> Tensor:
    """Return the indices that sort each row's members by segment, and then by position."""
    slots = segments._slots
    if segments._ordered:
        return arange_like(slots)
    sort = _cached(segments, "argsort", lambda: sorting.stable_argsort_ids(slots, slots.ndim - 1))
    return aliasing.savable(sort)


def indices_and_offsets(segments: Segments) -> tuple[np.ndarray, np.ndarray]:
    """List the members of all rows by segment, as the CPU's kernels take them.

    Return ``(indices, offsets)``. The members of segment ``s``, counted through all rows, are at
    ``indices[offsets[s] : offsets[s + 1]]`` in the flattened slots.
    """

    def derive() -> tuple[np.ndarray, np.ndarray]:
        lengths, count = layout.to_numpy(segments._lengths), segments.count
        keys = segments._slots
        if keys.ndim > 1:
            rows = torch.arange(lengths[..., 0].size, device="cpu").view(*keys.shape[:-1], 1)
            keys = torch.where(keys < count, keys + count * rows, lengths.size)
        # PyTorch's radix sort is several times faster than NumPy's, and more so on int32.
        keys = keys.flatten().to(torch.int32 if lengths.size < 2**31 else torch.int64, copy=True)
        flat_keys, offsets = keys.numpy(), np.append(0, lengths.cumsum())
        if (flat_keys[1:] < flat_keys[:-1]).any():
            return keys.argsort(stable=True).numpy()[: offsets[-1]], offsets
        return np.arange(offsets[-1]), offsets

    return _cached(segments, "indices_and_offsets", derive)
