"""The rules of gathers, scatters, windows and copies. A label is a dim's number in the input."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from torchops._core import arguments, bounds, masks, tensors
from torchops._core.kernels import describe
from torchops._core.plain_rows import refuse_plain_positions
from torchops._core.sharded import Arguments, Function, Layout
from torchops._core.split import Labels, Split
from torchops._gather import call, indices
from torchops._gather.plan import GatherPlan, count_batch_dims, make_plan


def _planned(op: str, given: Arguments) -> GatherPlan:
    given["indices"] = index = arguments.positions(op, "indices", given["indices"])
    described, shape = describe(given["input"], None), index.shape
    if op != "batch_gathering_nd":
        return make_plan(op, described, shape, given["dim"], given.get("batch_dims", 0))
    count = count_batch_dims(op, given["batch_dims"], shape, index.ndim - 1)
    if shape[-1] == 0:  # which indexes no dim, and so is planned as if there were one more
        described = described._replace(shape=(*described.shape, 1))
    return replace(make_plan(op, described, shape[:-1], count, count, shape[-1]), columns=True)


def _checked_plan(op: str, given: Arguments) -> GatherPlan:
    indices, plan = given["indices"], _planned(op, given)
    batches = plan.index[: plan.batch_dims], plan.shape[: plan.batch_dims]
    refuse_plain_positions(op, "indices", indices, *batches)
    return plan


def _indexed(plan: GatherPlan) -> range:
    return range(plan.dim, plan.dim + plan.depth)


def _of_reads(plan: GatherPlan, labels: Labels, picks: Labels) -> Labels:
    return [*labels[: plan.dim], *picks, *labels[plan.dim + plan.depth :]]


def gather(op: str, given: Arguments) -> Layout:
    plan, labels = _checked_plan(op, given), range(given["input"].ndim)
    picks = [f"pick {number}" for number in range(len(plan.index) - plan.batch_dims)]
    named: dict[str, Labels] = {"input": labels, "indices": [*labels[: plan.batch_dims], *picks]}
    return Layout(named, [_of_reads(plan, labels, picks)], partial(_gather, _indexed(plan)))


def _gather(indexed: range, function: Function, own: Arguments, split: Split) -> Tensor:
    if not split.splits(*indexed):
        return function(**own)
    op, input, index = function.__name__, own["input"], own["indices"]
    shape = [split.sizes[d] if d in indexed else size for d, size in enumerate(input.shape)]
    plan = _planned(op, {**own, "input": input.new_empty(()).expand(shape)})
    plan.policy, plan.ignored = own["out_of_range"], arguments.ignored(op, own.get("ignore_index"))
    usable, inside = indices.resolve(index.unbind(-1) if plan.columns else [index], plan, "fill")
    result = _from_owners(input, usable, plan, split)
    if inside is None:
        return result
    fill = arguments.number(op, "fill_value", own["fill_value"], input.dtype)
    return tensors.where(call.lined_up(inside, plan), result, fill)


def _from_owners(
    input: Tensor, coordinates: Sequence[Tensor], plan: GatherPlan, split: Split
) -> Tensor:
    """Each read is made by the rank that holds its place."""
    places: list[Tensor] = []
    owned = torch.ones_like(coordinates[0], dtype=torch.bool)
    for dim, each in zip(_indexed(plan), coordinates, strict=True):
        start, size = split.extent(dim)
        place, inside = bounds.resolve(each - start, size, "fill")
        owned, places = owned if inside is None else owned & inside, [*places, place]
    source = tensors.with_spare(input, [dim for dim in _indexed(plan) if input.shape[dim] == 0])
    part = call.read(source, places, plan.dim, plan.batch_dims)
    return split.ranks(*_indexed(plan)).from_owner(call.lined_up(owned, plan), part)


def where(op: str, given: Arguments) -> Layout:
    shape, given["mask"] = given["input"].shape, masks.given(op, given["mask"])
    first, labels = arguments.dim(op, given["dim"], shape), range(len(shape))
    indexed = range(first, first + given["mask"].ndim)
    result = [*labels[:first], None, *labels[indexed.stop :]]
    return Layout({"input": labels}, [result], partial(_where, indexed))


def _where(indexed: range, function: Function, own: Arguments, split: Split) -> Tensor:
    if not split.splits(*indexed):
        return function(**own)
    op, input, mask = function.__name__, own["input"], own["mask"]
    found = arguments.on_device(
        op, "mask", masks.boolean(op, mask, mask.device).nonzero(), input.device
    )
    plan = make_plan(op, describe(input, None), found.shape[:1], indexed[0], 0, len(indexed))
    return _from_owners(input, found.unbind(1), plan, split)


def _destination(op: str, name: str) -> tuple[str, ...]:
    return (name,) if op.endswith("_") else ()


def scatter(op: str, given: Arguments) -> Layout:
    plan = _checked_plan(op, given)
    labels = [None if d == plan.dim or d in plan.shared else d for d in range(len(plan.shape))]
    updates = _of_reads(plan, labels, [None] * (len(plan.index) - plan.batch_dims))
    named = {"input": labels, "updates": updates, "indices": labels[: plan.batch_dims]}
    return Layout(named, [labels], written=_destination(op, "input"))


def window(op: str, given: Arguments) -> Layout:
    shape = given["input"].shape
    dims = arguments.dims(op, given["dim"], shape)
    labels = [None if dim in dims else dim for dim in range(len(shape))]
    named: dict[str, Labels] = {
        "input": labels,
        **({"updates": labels} if "updates" in given else {}),
    }
    rows = arguments.positions(op, "starts", given["starts"]).shape[:1]
    refuse_plain_positions(op, "starts", given["starts"], rows, shape[:1])
    for name in [name for name in ("starts", "lengths") if given[name] is not None]:
        given[name], named[name] = arguments.positions(op, name, given[name]), [0]
    result = [0, None, *labels[1:]] if given["starts"].ndim == 3 else labels
    return Layout(named, [result], written=_destination(op, "input"))


def copy_rows(op: str, given: Arguments) -> Layout:
    for name in ("dst_offset", "src_offset"):
        refuse_plain_positions(op, name, given[name])
    labels = [None, *range(1, given["dst"].ndim)]
    return Layout({"dst": labels, "src": labels}, [labels], written=_destination(op, "dst"))


def write_element(op: str, given: Arguments) -> Layout:
    refuse_plain_positions(op, "index", given["index"])
    sizes = zip(given["batch"].shape[1:], given["element"].shape, strict=True)
    labels = [dim if ours == theirs else None for dim, (ours, theirs) in enumerate(sizes, 1)]
    named = {"batch": [None, *labels], "element": labels}
    return Layout(named, [named["batch"]], written=_destination(op, "batch"))


def read_element(op: str, given: Arguments) -> Layout:
    refuse_plain_positions(op, "index", given["index"])
    labels = range(1, given["batch"].ndim)
    written = () if given["out"] is None else ("out",)
    return Layout({"batch": [None, *labels], "out": labels}, [labels], written=written)
