"""``Segments``: which positions of one dim belong together."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from torchops._core import (
    aliasing,
    arguments,
    bounds,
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
from torchops._groups import sharded_segments, stored
from torchops._groups.plan import segment_dim
from torchops._groups.sharded_segments import largest

Derived = TypeVar("Derived")

# Lengths are added up before their total is checked. Below this, the sum cannot overflow.
_MAX_LENGTH = 2**36
_BY_SLOTS: WeakValueDictionary[int, "Segments"] = WeakValueDictionary()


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
    _slots: Tensor  # (*batch, M): each member's segment, or `count` for none
    _lengths: Tensor  # (*batch, count)
    _members: Tensor | None = None  # (*batch, M): for spans, each member's position. Else M = size
    _extent: Tensor | None = None  # (*batch, size, 0), for spans
    _ordered = False  # whether `_slots` is known never to fall
    _unchecked = False  # whether it was loaded before its tensors had their values
    _made_in_capture = False  # whether a CUDA graph computes its tensors, and all that is derived
    _is_graph_input = False  # whether a CUDA graph reads its tensors, which may then be overwritten
    _derived: dict[str, Any]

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
        given = _checked(op, "lengths", lengths)
        size = _optional_size(op, "size", size, given)
        return sharded_segments.construct(
            op, _build_from_lengths, {"lengths": given}, size, _size_of, given.ndim - 1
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
        given = _checked(op, "offsets", offsets)
        if given.shape[-1] == 0:
            raise ValueError(f"{op}: offsets is empty. For no segments, pass [0].")
        size = _optional_size(op, "size", size, given)
        return sharded_segments.construct(
            op, _build_from_offsets, {"offsets": given}, size, _size_of, given.ndim - 1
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
        first, last = _checked(op, "starts", starts), _checked(op, "ends", ends)
        extent = _size(op, "size", size, first)
        if first.shape != last.shape:
            raise ValueError(
                f"{op}: starts {tuple(first.shape)} and ends {tuple(last.shape)} must have one "
                "shape. Give each span both."
            )
        # Rows are padded to the most members that any row has, so no dim stays sharded.
        return sharded_segments.construct(
            op, _build_from_spans, {"starts": first, "ends": last}, extent, _size_of, 0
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
        given = _checked(op, "position_ids", position_ids)
        keep = None if mask is None else masks.as_tensor(op, mask)
        if keep is not None and keep.shape != given.shape:
            raise ValueError(
                f"{op}: mask has shape {tuple(keep.shape)}. Give it the shape of position_ids, "
                f"{tuple(given.shape)}."
            )
        count = _optional_size(op, "count", count, given)
        operands = {"position_ids": given, "mask": keep}
        return sharded_segments.construct(
            op, _build_from_position_ids, operands, count, _count_of, given.ndim - 1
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
        return _kept(self, "max_length", lambda: largest("Segments.max_length", self._lengths))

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
        refuse_spans(op, checked(op, self))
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
        return self._mapped(lambda leaf: leaf.to(torch.device(device), non_blocking=non_blocking))

    def pin_memory(self) -> "Segments":
        """Copy the segments into pinned memory, as a ``DataLoader`` with ``pin_memory=True`` does.

        Returns:
            The same segments in pinned memory. Pinning needs an accelerator.

        Example:
            >>> segments = torchops.Segments.from_lengths([2, 1])
            >>> if torch.cuda.is_available():
            ...     segments = segments.pin_memory().to("cuda", non_blocking=True)
        """
        return self._mapped(Tensor.pin_memory)

    def _mapped(self, move: Callable[[Tensor], Tensor]) -> "Segments":
        moved = {name: move(leaf) for name, leaf in _leaves(_verified(self)).items()}
        return self if moved["_slots"] is self._slots else new(moved, self._ordered)

    def _labelled_tensors(self, labels: Labels) -> dict[str, tuple[Tensor, Labels]]:
        along = labels if self._members is None else labels[:-1]
        return {n: (t, along if n == "_slots" else labels[:-1]) for n, t in _leaves(self).items()}

    def _with_tensors(self, replacements: dict[str, Tensor]) -> "Segments":
        same = not runtime.in_compile_or_export() and all(
            [t is getattr(self, n) for n, t in replacements.items()]
        )
        return self if same else new(replacements, self._ordered)

    def _metadata(self) -> Hashable:
        """Their part in the key of a cached call."""
        if self._unchecked or type(self._slots) is not Tensor:
            raise TypeError
        spans = None if self._extent is None else self._extent.shape
        return self._slots.shape, self._slots.device, self._lengths.shape, spans

    def __getstate__(self) -> dict[str, Any]:
        return {**_leaves(self), "_ordered": self._ordered}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(new(stored.leaves(state), state.get("_ordered", False))))
        self._unchecked = True
        if not serialization.is_loading_legacy_file():
            _verified(self)

    def __repr__(self) -> str:
        batch = tuple(self._lengths.shape[:-1])
        return f"Segments(batch_shape={batch}, count={self.count}, size={self.size})"


def _offsets(segments: Segments) -> Tensor:
    return torch.nn.functional.pad(segments._lengths.cumsum(-1), (1, 0))


def _ids(segments: Segments) -> Tensor:
    return torch.where(segments._slots < segments.count, segments._slots, -1)


def _positions(segments: Segments) -> Tensor:
    _notice_capture(segments)
    slots, places = segments._slots, order(segments)
    places = places if segments._ordered else sorting.invert_permutation(places, slots.ndim - 1)
    rank = places - _offsets(segments).gather(-1, slots)
    return torch.where(slots < segments.count, rank, -1)


def _leaves(segments: Segments) -> dict[str, Tensor]:
    leaves = {"_slots": segments._slots, "_lengths": segments._lengths}
    if segments._members is not None and segments._extent is not None:
        leaves |= {"_members": segments._members, "_extent": segments._extent}
    return leaves


def _verified(segments: Segments) -> Segments:
    if segments._unchecked and not (runtime.is_traced() or is_dtensor(segments._slots)):
        stored.check_values(_leaves(segments), segments._ordered)
        segments._unchecked = runtime.in_dispatch_mode()  # as in _kept
    return segments


def new(leaves: dict[str, Tensor], ordered: bool = False) -> Segments:
    """Segments that autograd may save, even if they are made in ``inference_mode``."""
    if not runtime.in_compile_or_export() and any(
        [leaf.is_inference() for leaf in leaves.values()]
    ):
        with torch.inference_mode(False):
            leaves = {name: _normal_copy(leaf) for name, leaf in leaves.items()}
    segments = _from_leaves(leaves, ordered)
    segments._made_in_capture = runtime.is_capturing()
    if not runtime.in_compile_or_export() and segments._slots.is_cpu:
        _BY_SLOTS[id(segments._slots)] = segments
    return segments


def of_members(slots: Tensor, lengths: Tensor) -> Segments:
    """From the tensors that a compiled graph was given, with all that their owner has derived."""
    segments = _from_leaves({"_slots": slots, "_lengths": lengths})
    owner = _BY_SLOTS.get(id(slots))
    if owner is not None and owner._slots is slots and owner._lengths is lengths:
        segments._ordered, segments._derived = owner._ordered, owner._derived
    return segments


def _normal_copy(leaf: Tensor) -> Tensor:
    if not leaf.is_inference():
        return leaf
    return leaf.clone().pin_memory() if leaf.is_cpu and leaf.is_pinned() else leaf.clone()


def _from_leaves(leaves: dict[str, Any], ordered: bool = False) -> Segments:
    segments = object.__new__(Segments)
    segments._slots, segments._lengths = leaves["_slots"], leaves["_lengths"]
    segments._members, segments._extent = leaves.get("_members"), leaves.get("_extent")
    segments._ordered, segments._derived = ordered, {}
    return segments


serialization.register_pytree(Segments, _leaves, _from_leaves)
torch.serialization.add_safe_globals([Segments])


def _checked(op: str, name: str, value: TensorLike) -> Tensor:
    refuse_jit_trace(op, "the segments' sizes")
    hint = " For flags that end an episode, the ids are done.cumsum(1) - done, of done.long()."
    given = arguments.positions(op, name, value, hint if name == "ids" else "")
    if given.ndim == 0:
        raise ValueError(f"{op}: {name} is a scalar. Give it a last dim, as in [{name}].")
    return given


def _require(op: str, name: str, values: Tensor, condition: Tensor, rule: str) -> Tensor:
    return bounds.require_for(
        values,
        condition,
        f"{op}: {rule}.",
        lambda at: ValueError(
            f"{op}: {bounds.subscript(name, at)} is {int(values[tuple(at)])}, but {rule}."
        ),
    )


def _size(op: str, name: str, value: Any, like: Tensor) -> int:
    """``count`` or ``size``, if each row of ``like`` can afford that many positions."""
    size = arguments.size(op, name, value)
    if not runtime.is_traced():
        shapes.check_affordable(op, (*like.shape[:-1], size), 8, f"{name} and the values given")
    return size


def _optional_size(op: str, name: str, value: Integer | None, like: Tensor) -> int | None:
    return None if value is None else _size(op, name, value, like)


def _steps(like: Tensor) -> Tensor:
    return torch.arange(like.shape[-1], device=like.device).expand(like.shape)


def _runs(op: str, lengths: Tensor, ends: Tensor, size: int | None) -> Segments:
    total = _size(op, "size", largest(op, ends), ends) if size is None else size
    fits, summary = ends <= total, f"{op}: the segments end beyond size."
    lengths = bounds.require_for(
        lengths,
        fits,
        summary,
        lambda at: ValueError(
            f"{op}: segment {at[-1]} ends at {int(ends[tuple(at)])}, but size is {total}. "
            "Nothing is truncated: pass a larger size."
        ),
    )
    # A position's segment is the number of segments that end at or before it.
    ends = bounds.after_check(ends.clamp(0, total), fits, summary)
    slots = sorting.histogram(ends, total).cumsum(-1)
    return new({"_slots": slots, "_lengths": lengths}, ordered=True)


def _count_of(segments: Segments) -> int:
    return segments.count


def _size_of(segments: Segments) -> int:
    return segments.size


def _build_from_lengths(op: str, lengths: Tensor, size: int | None) -> Segments:
    lengths = _require(
        op,
        "lengths",
        lengths,
        (lengths >= 0) & (lengths < _MAX_LENGTH),
        "a length must be at least 0, and fit in memory",
    )
    return _runs(op, lengths.clone(), lengths.cumsum(-1), size)


def _build_from_offsets(op: str, offsets: Tensor, size: int | None) -> Segments:
    count = offsets.shape[-1] - 1
    first, starts = offsets.narrow(-1, 0, 1), offsets.narrow(-1, 0, count)
    ends = offsets.narrow(-1, 1, count)
    rule = "offsets must start at 0 and never fall"
    offsets = _require(op, "offsets", offsets, torch.cat([first == 0, ends >= starts], -1), rule)
    ends = offsets.narrow(-1, 1, count)
    return _runs(op, ends - starts, ends, size)


def _build_from_spans(op: str, first: Tensor, last: Tensor, extent: int) -> Segments:
    if first.is_cpu:
        first = arguments.to_device(op, "starts", first, last.device)
    elif last.is_cpu:
        last = arguments.to_device(op, "ends", last, first.device)
    checks.check_same_device(op, "ends", last, "starts", first.device)
    rule = "a span needs 0 <= start <= end <= size"
    first = _require(op, "starts", first, first >= 0, rule)
    last = _require(op, "ends", last, (first <= last) & (last <= extent), rule)
    totals = (last - first).cumsum(-1)
    runs = _runs(op, last - first, totals, None)
    shift = tensors.pad_one(last - totals, (-1,)).gather(-1, runs._slots)
    members = torch.where(runs._slots < runs.count, _steps(shift) + shift, 0)
    room = first.new_empty((*first.shape[:-1], extent, 0))
    return new({**_leaves(runs), "_members": members, "_extent": room}, ordered=True)


def _build_from_position_ids(
    op: str, ids: Tensor, keep: Tensor | None, count: int | None
) -> Segments:
    if keep is not None:
        ids = ids if keep.is_cpu else arguments.to_device(op, "ids", ids, keep.device)
        keep = masks.to_bool(op, keep, ids.device)
    seen = _steps(ids) + 1 if keep is None else keep.long().cumsum(-1)
    # The kept ids in sequence, from place 1. Place 0 takes the others.
    places = seen if keep is None else seen * keep
    sequence = tensors.pad_one(ids, (-1,)).scatter(-1, places, ids)
    previous = sequence.gather(-1, (seen - 1).clamp_min(0))
    repeats = (places > 1) & (ids == previous) & (ids != 0)
    rule = (
        "only an id of 0 may repeat the kept id before it. Leave padding out with mask=. If "
        "tokens share an id, as an image's do, use Segments.from_offsets"
    )
    ids = _require(op, "position_ids", ids, ~repeats, rule)
    starts = (seen == 1) | (ids != previous + 1)
    numbers = (starts if keep is None else starts & keep).long().cumsum(-1)
    total = _size(op, "count", largest(op, numbers), ids) if count is None else count
    slots = bounds.require_for(
        (numbers - 1).clamp_max(total),
        numbers <= total,
        f"{op}: the position ids hold more than count sequences.",
        lambda at: ValueError(
            f"{op}: {bounds.subscript('position_ids', at)} starts sequence {total + 1}, but "
            f"count is {total}. Pass a larger count, and a mask if there is padding."
        ),
    )
    slots = slots if keep is None else torch.where(keep, slots, total)
    return of_slots(slots, total, ordered=keep is None)


def _without_none(ids: Any) -> Any:
    if isinstance(ids, (list, tuple)):
        return [each if type(each) is int else _without_none(each) for each in ids]
    return -1 if ids is None else ids


def from_ids(op: str, ids: TensorLike, count: Integer | None = None) -> Segments:
    given = _checked(op, "ids", _without_none(ids) if isinstance(ids, (list, tuple)) else ids)
    count = _optional_size(op, "count", count, given)
    return sharded_segments.construct(
        op, _build_from_ids, {"ids": given}, count, _count_of, given.ndim
    )


def _build_from_ids(op: str, given: Tensor, count: int | None) -> Segments:
    if runtime.route(given) == "cpu" and given.ndim == 1 and given.numel():
        least, most = map(int, torch.aminmax(given))
        total = _size(op, "count", max(most + 1, 0), given) if count is None else count
        if least >= 0 and most < total:  # the usual case, in fewer passes
            return new({"_slots": given.clone(), "_lengths": given.bincount(minlength=total)})
    if count is None:
        count = _size(op, "count", largest(op, given.clamp_max(2**62) + 1), given)
    total = count
    rule = "an id must be within -1..count - 1, where -1 is in no segment"
    ids_from_one = bounds.require_range(
        given + 1,
        total,
        f"{op}: {rule}.",
        lambda at: IndexError(
            f"{op}: {bounds.subscript('ids', at)} is {int(given[tuple(at)])}, but count is "
            f"{total}, and {rule}."
        ),
    )
    # A compiled graph may run ahead of the check, and must not write out of bounds.
    return of_slots(torch.where(ids_from_one == 0, total, given.clamp(0, total)), total)


def of_slots(slots: Tensor, count: int, ordered: bool = False) -> Segments:
    """From each position's segment, or ``count`` for none. Nothing is checked."""
    return new({"_slots": slots, "_lengths": sorting.histogram(slots, count)}, ordered)


def checked(op: str, given: "Segments | TensorLike") -> Segments:
    """An op's ``segments`` argument."""
    refuse_jit_trace(op, "the segments")
    return _verified(given) if isinstance(given, Segments) else from_ids(op, given)


def on_device(op: str, segments: Segments, device: torch.device) -> Segments:
    """Bring ``segments`` to ``device`` from the host, once for all the calls that use them."""
    if segments._slots.device == device:
        _notice_capture(segments)
        return segments

    def move(leaf: Tensor) -> Tensor:
        return arguments.to_device(op, "segments", leaf, device, immutable=True)

    return _kept(segments, f"on {device}", lambda: segments._mapped(move))


def _notice_capture(segments: Segments) -> None:
    """Forget for good what is known of the values of segments that a CUDA graph takes as input.

    Before each replay, ``make_graphed_callables`` copies other segments' tensors over theirs.
    """
    if runtime.is_capturing() and not (segments._made_in_capture or segments._slots.is_cpu):
        segments._is_graph_input, segments._derived = True, {}
        segments._ordered = segments._members is not None  # the members of spans are always so


def pad_one(segments: Segments) -> Segments:
    """The same segments, with one more member that is in none."""
    leaves = {
        **_leaves(segments),
        "_slots": tensors.pad_one(segments._slots, (-1,), segments.count),
    }
    if segments._members is not None:
        leaves["_members"] = tensors.pad_one(segments._members, (-1,))
    return new(leaves, segments._ordered)


def with_count(segments: Segments, count: int) -> Segments:
    """Segments other than spans, counted afresh, and with empty ones added up to ``count``."""
    slots = segments._slots
    return of_slots(torch.where(slots < segments.count, slots, count), count, segments._ordered)


def refuse_spans(op: str, segments: Segments) -> None:
    if segments._members is not None:
        raise ValueError(
            f"{op}: spans may overlap, so a position has no one segment. "
            "Make the segments from ids, lengths or offsets."
        )


def _kept(segments: Segments, name: str, derive: Callable[[], Derived]) -> Derived:
    """Return the result of ``derive``, which is cached under ``name`` wherever that is safe."""
    _notice_capture(segments)
    # What a tracer or a dispatch mode returns may be of no use outside it.
    is_recorded = runtime.route(segments._slots) == "traced" or runtime.in_dispatch_mode()
    if is_recorded or segments._is_graph_input:
        return derive()
    if name not in segments._derived:
        segments._derived[name] = derive()
    return segments._derived[name]


def order(segments: Segments) -> Tensor:
    """Each row's members, sorted by segment and then by position."""
    slots = segments._slots
    if segments._ordered:
        return _steps(slots)
    sort = _kept(segments, "order", lambda: sorting.stable_argsort_ids(slots, slots.ndim - 1))
    return aliasing.savable(sort)


def listing(segments: Segments) -> tuple[np.ndarray, np.ndarray]:
    """For CPU kernels: all rows' members in order of segment, and each segment's bounds there."""

    def derive() -> tuple[np.ndarray, np.ndarray]:
        lengths, count = layout.to_numpy(segments._lengths), segments.count
        keys = segments._slots
        if keys.ndim > 1:
            firsts = count * torch.arange(lengths[..., 0].size, device="cpu").view(
                *keys.shape[:-1], 1
            )
            keys = torch.where(keys < count, keys + firsts, lengths.size)
        # PyTorch's radix sort is several times faster than NumPy's, and more so on int32.
        keys = keys.flatten().to(torch.int32 if lengths.size < 2**31 else torch.int64, copy=True)
        listed, bounds = keys.numpy(), np.append(0, lengths.cumsum())
        if (listed[1:] < listed[:-1]).any():
            return keys.argsort(stable=True).numpy()[: bounds[-1]], bounds
        return np.arange(bounds[-1]), bounds

    return _kept(segments, "listing", derive)
