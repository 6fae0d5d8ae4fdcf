"""The rules of the ops over groups. A dim's label is its number in what is grouped."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from torchops._core import arguments, bounds, dtypes, runtime, shapes
from torchops._core.dtype_rules import Dtypes
from torchops._core.plain_rows import refuse_plain_positions
from torchops._core.ranks import Ranks
from torchops._core.shapes import Dims
from torchops._core.sharded import Arguments, Function, Layout
from torchops._core.split import Labels, Split
from torchops._groups import gathered, segments, selection
from torchops._groups.plan import Dim, counted_dims, mask_dims
from torchops._groups.selection import Operands
from torchops._groups.sharded import Across
from torchops._reduce.groups import Plan
from torchops._sharding import parts

_NAMES = Operands._fields
_TYPES = Dtypes(torch.float32, torch.float32)  # which play no part in the shapes
# Ranks with plain tensors count their positions from multiples of this.
_FAR_APART = 2**40


def _planned(op: str, given: Arguments, default: Dim) -> Plan:
    """It leaves clean tensors and a named dim in ``given``."""
    input = given["input"]
    wide = dtypes.real(given.get("dtype") or input.dtype) == torch.float64
    acc_dtype = (
        torch.float64 if wide or dtypes.real(input.dtype) == torch.float64 else torch.float32
    )
    operands = selection.converted(op, acc_dtype, [given.get(name) for name in _NAMES])
    given.update({n: t for n, t in zip(_NAMES, operands, strict=True) if t is not None})
    for name in ("discount", "initial"):
        if arguments.is_array(given.get(name)):
            value = arguments.tensor(op, name, given[name], acc_dtype)
            if op == "masked_shift":
                value = arguments.cast_numbers(op, name, value, input.dtype)
            dtype = value.dtype
            given[name] = value.to(input.device, acc_dtype if dtype == torch.float64 else dtype)
    dim = default if given["dim"] is None and operands.segments is None else given["dim"]
    plan = selection.plan_groups(op, operands, dim, _TYPES)
    given["dim"] = plan.dims[0] if len(plan.dims) == 1 else plan.dims
    return plan


def _rule(
    default: Dim,
    result: Literal["pooled", "each", "best"],
    combines: bool,
    op: str,
    given: Arguments,
) -> Layout:
    """An op that ``combines`` works on its part of the grouped dims."""
    if given.get("sparse_grad"):
        raise ValueError(f"{op}: a DTensor has no sparse gradient. Leave sparse_grad out.")
    refuse_plain_positions(op, "indices", given.get("indices"))
    plan, index, ids = _planned(op, given, default), given.get("indices"), given["segments"]
    rank, dims = len(plan.shape), plan.dims
    combines = combines and index is None and (ids is None or ids._members is None)
    labels: Labels = [None if d in dims and not combines else d for d in range(rank)]
    pooled = [None if d in dims else d for d in range(rank)]
    squeezed = pooled if plan.segmented else [d for d in pooled if d is not None]
    named = {"input": labels}
    if index is not None:
        rows = "rows" if op in ("global_sum_pool", "global_avg_pool") else None
        named = {"input": [rows, *labels[index.ndim :]], "indices": labels}
    for name in ("mask", "weights", "discount"):
        if isinstance(given.get(name), Tensor):
            named[name] = [labels[d] for d in mask_dims(given[name].ndim, rank, dims)]
    if given.get("lengths") is not None:
        named["lengths"] = [counted_dims(given["lengths"].shape, rank, dims)[0]]
    if ids is not None:
        named["segments"] = [*range(ids._slots.ndim - 1), labels[dims[0]]]
    if isinstance(given.get("initial"), Tensor):
        named["initial"] = pooled if given["initial"].ndim == rank else squeezed
    found: Labels = labels
    if result == "pooled":
        several = arguments.is_sequence(given.get("q"))
        found = [*[None] * several, *(pooled if given["keepdim"] else squeezed)]
    elif result == "best":
        found = [*pooled[: dims[0]], *[None] * plan.segmented, *pooled[dims[0] :]]
    return Layout(named, [found], partial(_run, dims, result == "each"))


POOL = partial(_rule, None, "pooled", True)
ENTROPY = partial(_rule, -1, "pooled", True)
QUANTILE = partial(_rule, None, "pooled", False)
SOFTMAX = partial(_rule, -1, "each", True)
STANDARDIZE = partial(_rule, None, "each", True)
RUNNING = partial(_rule, "along", "each", True)
REORDERING = partial(_rule, "along", "each", False)
TOPK = partial(_rule, "along", "best", False)


def _lined_up_mask(op: str, own: Arguments, dims: Dims, split: Split) -> Tensor | None:
    input, mask, lengths = own["input"], own["mask"], own.get("lengths")
    if lengths is not None:
        batch, counted = counted_dims(lengths.shape, input.ndim, dims)
        ranks = split.ranks(batch if batch in dims else None)  # which have other lengths
        check = partial(parts.mask_of_lengths, op, input, lengths, batch, counted, split)
        return ranks.together(op, input, check)
    if mask is None:
        return None
    return parts.lined_up(
        op, input, mask, mask_dims(mask.ndim, input.ndim, dims), split.ranks(*dims)
    )


def _run(dims: Dims, elementwise: bool, function: Function, own: Arguments, split: Split) -> Any:
    op, ids = function.__name__, own["segments"]
    if split.splits("rows"):
        return function(**{**own, **_at_own_rows(op, own, split)})
    if not split.splits(*dims):
        return function(**own)
    own["segments"] = None if ids is None else segments.with_count(ids, ids.count)
    across = parts.across(_lined_up_mask(op, own, dims, split), dims, split)
    across = across._replace(ordered=ids is not None and ids._ordered)
    return parts.call(function, own, dims, across, elementwise)


def _at_own_rows(op: str, own: Arguments, split: Split) -> Arguments:
    """With a table that is split by rows, each position lies on the rank that has its row."""
    (start, size), table, index = split.extent("rows"), own["input"], own["indices"]
    whole = table.new_empty(()).expand(split.sizes["rows"], *table.shape[1:])
    operands = Operands._make([whole, *[own[name] for name in _NAMES[1:]]])
    plan = selection.plan_groups(op, operands, own["dim"], _TYPES)
    index = arguments.on_device(op, "indices", index, table.device)
    mask, lengths = own["mask"], own["lengths"]
    groups = selection.local_groups(plan, mask, lengths, operands.segments)
    gathered.lined_up_index(groups, index, whole)  # which checks it
    keep = selection.local_groups(plan, mask, lengths, None).mask()
    owned = ((index >= start) & (index < start + size)).view(*index.shape, *[1] * (table.ndim - 1))
    across = Across(bounds.both(keep, owned), split.ranks("rows"), (), (), ())
    return {"mask": across, "lengths": None, "indices": index - start}


def over_group(function: Function, given: Arguments, group: Any) -> Tensor:
    """An op with a result at each position, for ranks that hold plain tensors of any widths."""
    op, input, ranks = function.__name__, given["input"], Ranks([group])
    if not isinstance(group, torch.distributed.ProcessGroup):
        raise TypeError(
            f"{op}: group must be a process group, such as torch.distributed.group.WORLD or "
            f"mesh.get_group(), but is a {type(group).__name__}."
        )
    bare = not isinstance(given["segments"], segments.Segments)

    def checked() -> tuple[Plan, Tensor | None]:
        plan = _planned(op, given, None)
        if given["segments"] is not None:
            segments.refuse_spans(op, given["segments"])
        return plan, selection.local_groups(plan, given["mask"], given["lengths"], None).mask()

    plan, mask = ranks.together(op, input, checked)
    ids, readable = given["segments"], runtime.is_readable(input)
    if ids is not None and (bare or readable):
        given["segments"] = segments.with_count(ids, ranks.largest(ids.count, input.device))
    if readable:
        _check_same(op, [n for d, n in enumerate(input.shape) if d not in plan.dims], ranks)
    (own, count), length = ranks.own(), shapes.product([input.shape[d] for d in plan.dims])
    across = Across(mask, ranks, [own * _FAR_APART], [length], [count * _FAR_APART])
    return parts.call(function, given, plan.dims, across, elementwise=True)


def _check_same(op: str, sizes: Sequence[int], ranks: Ranks) -> None:
    counts = ranks.gather(torch.tensor(shapes.product(sizes), device="cpu")).tolist()
    if min(counts) != max(counts):
        raise ValueError(
            f"{op}: the ranks have {counts} groups, but with group= they share theirs. Pass a dim "
            "that holds every dim whose size differs, such as dim=(0, 1)."
        )
