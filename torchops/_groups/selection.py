"""From a mask, lengths, segments and weights as users give them, to ``Groups``."""

from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from torchops._core import arguments, dtypes, kernels, masks, runtime, shapes, sharded, tensors
from torchops._groups import gathered, segments
from torchops._groups.groups import Grouped, Groups
from torchops._groups.padded import Padded
from torchops._groups.plan import Plan, counted_dims, make_plan, segment_dim
from torchops._groups.segmented import Segmented
from torchops._groups.segments import Segments

Dtypes: TypeAlias = tuple[torch.dtype, torch.dtype]  # of the result, and of sums
ALONG = "along"


class Selection(NamedTuple):
    """The arguments that say which positions count, and how much. Each may be None."""

    mask: Any
    dim: Any
    lengths: Any
    segments: Any
    weights: Any = None
    indices: Any = None


def converted(op: str, selection: Selection, acc_dtype: torch.dtype) -> tuple[Any, ...]:
    """The same arguments as tensors and ``Segments``, on the devices where they were."""
    mask, dim, lengths, given, weights, indices = selection
    if lengths is not None:
        if mask is not None or given is not None:
            other = "segments" if mask is None else "mask"
            raise ValueError(f"{op}: got both {other} and lengths. Pass only one of them.")
        lengths = arguments.positions(op, "lengths", lengths)
    return (
        None if mask is None else masks.given(op, mask),
        dim if dim is None or dim is ALONG else arguments.integers(op, "dim", dim),
        lengths,
        None if given is None else segments.checked(op, given),
        None if weights is None else _weights(op, weights, acc_dtype),
        None if indices is None else arguments.positions(op, "indices", indices),
    )


def _weights(op: str, weights: Any, acc_dtype: torch.dtype) -> Tensor:
    given = arguments.tensor(op, "weights", weights, empty=torch.float32)
    if not given.is_floating_point() or given.dtype in dtypes.STORAGE_ONLY:
        raise TypeError(
            f"{op}: weights must be floating, with 16 bits or more, but are {given.dtype}. "
            "Convert them with .float(), or pass them as mask if they are 0 and 1."
        )
    # Python's and NumPy's floats are doubles. They would widen every product, and MPS has none.
    if given.dtype == torch.float64 and not isinstance(weights, Tensor):
        return given.to(dtypes.real(acc_dtype))
    return given


def make_groups(
    op: str, input: Tensor, selection: Selection, types: Dtypes, lazy: bool = False
) -> Grouped:
    """``lazy`` allows groups that read the input as a table, for indices or spans."""
    mask, dim, lengths, given, weights, index = converted(op, selection, types[1])
    if weights is not None:
        if isinstance(selection.weights, Tensor):
            arguments.check_same_device(op, "weights", weights, "input", input.device)
        types = types[0], torch.promote_types(types[1], weights.dtype)
    slots = None if given is None else given._slots
    call = kernels.describe(input, weights, mask, lengths, slots, index)
    if index is not None:
        if input.ndim == 0:
            raise ValueError(f"{op}: input is a scalar, so it has no rows to read at indices.")
        call = *call[:4], (*index.shape, *input.shape[1:]), ()
    shapes_given = (
        None if mask is None else mask.shape,
        None if lengths is None else lengths.shape,
        None if weights is None else weights.shape,
        None if given is None else (given._lengths.shape, given.size),
        None if weights is None else weights.dtype,
    )
    plan = make_plan(call, op, types, dim, *shapes_given)
    groups = _groups(op, plan, mask, lengths, given)
    if weights is not None:
        weights = arguments.on_device(op, "weights", weights, plan.device).view(*plan.weights)
        if runtime.may_need_grad(weights):  # whose parts cancel, so they are added before rounding
            weights = tensors.to(weights, dtypes.real(plan.acc_dtype))
        weights = groups.at_members(weights)
    if index is None and given is None:
        return groups, input, weights
    if index is None:
        return gathered.of_segments(groups, input, weights, lazy)

    on_host = all([t is None or t.is_cpu for t in (mask, lengths, slots)])
    if on_host and not input.is_cpu and runtime.is_readable(index):  # there a check is free
        host = make_plan(("cpu", index.device, *call[2:]), op, types, dim, *shapes_given)
        gathered.lined_up_index(op, _groups(op, host, mask, lengths, given), index, input)
    index = gathered.lined_up_index(
        op, groups, arguments.on_device(op, "indices", index, plan.device), input
    )
    table = input if input.shape[0] else tensors.with_spare(input, (0,))
    return gathered.of_table(groups, table, index, weights, lazy)


def _groups(op: str, plan: Plan, mask: Any, lengths: Any, given: Segments | None) -> Groups:
    if lengths is not None:
        return _by_lengths(op, plan, lengths)
    if mask is not None and (plan.route != "cpu" or mask.dtype != torch.bool):
        mask = masks.boolean(op, mask, plan.device)
    if given is None:
        return Padded(plan, None, None, mask)
    given = segments.on_device(op, given, plan.device)
    if given._slots.shape[-1] == 0:  # one position in no segment makes this case ordinary
        given = segments.with_spare(given)
    groups = Segmented(plan, given, None)
    return groups if mask is None else groups.with_mask(groups.at_members(mask.view(*plan.mask)))


def along_one_dim(op: str, input: Tensor, selection: Selection) -> Selection:
    """For an op that follows an order: dim 1 by default, or 0 for a vector, or the segments'."""
    sharded.refuse(op, input)
    if selection.dim is not None:
        return selection._replace(dim=arguments.integer(op, "dim", selection.dim))
    return selection._replace(dim=ALONG)


def make_elementwise_groups(
    op: str, input: Tensor, selection: Selection, types: Dtypes
) -> tuple[Groups, Tensor]:
    """For an op with a result at each position. The input has the result's shape."""
    if selection.segments is not None:
        selection = selection._replace(segments=segments.checked(op, selection.segments))
        segments.refuse_spans(op, selection.segments)
    groups, lined_up, _ = make_groups(op, input, selection, types)
    return groups, input.expand(groups.plan.shape) if 0 in input.shape else lined_up


def _by_lengths(op: str, plan: Plan, lengths: Tensor) -> Groups:
    dims, shape = counted_dims(lengths.shape, len(plan.shape), plan.dims)[1], plan.mask
    flat = len(dims) == 1 and lengths.ndim < 2
    if not flat:
        lengths = lengths.reshape(lengths.shape[0], len(dims))
    per_row = [1 if dim in dims else size for dim, size in enumerate(shape)]
    ends = [
        masks.check_lengths(op, lengths, shape[d], None if flat else k) for k, d in enumerate(dims)
    ]
    ends = [
        arguments.on_device(op, "lengths", each, plan.device).reshape(*per_row) for each in ends
    ]
    if len(plan.dims) == 1:
        return Padded(plan, None, ends[0])
    mask = tensors.steps(len(shape), dims[0], shape[dims[0]], plan.device) < ends[0]
    for dim, each in zip(dims[1:], ends[1:], strict=True):
        mask = mask & (tensors.steps(len(shape), dim, shape[dim], plan.device) < each)
    return Padded(plan, mask)


def broadcast(op: str, given: Segments, values: Tensor, dim: Any, fill_value: Any) -> Tensor:
    """``Segments.broadcast``: the groups are those of its result."""
    arguments.check_dense(op, "values", values)
    sharded.refuse(op, values)
    segments.refuse_spans(op, segments.checked(op, given))
    fill = arguments.number(op, "fill_value", fill_value, values.dtype)
    dim = None if dim is None else arguments.integers(op, "dim", dim)
    dim = segment_dim(op, values.shape, dim, given._slots.shape[:-1], given.count, "count")
    route, device, dtype, grad, shape, _ = kernels.describe(values, None, given._slots)
    call = route, device, dtype, grad, tuple(shapes.resized(shape, (dim,), (given.size,))), ()
    sizes = given._lengths.shape, given.size
    plan = make_plan(call, op, (dtype, dtypes.accumulator(dtype)), dim, None, None, None, sizes)
    if route != "traced":
        shapes.check_affordable(op, plan.shape, dtype.itemsize, "the segments' size")
    return Segmented(plan, segments.on_device(op, given, device), None).broadcast(values, fill)
