"""From a mask, lengths, weights and segments as users give them, to ``Groups``."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchops._core import arguments, dtypes, masks, tensors
from torchops._groups import segments
from torchops._groups.segments import Segments
from torchops._pool import plan as plans
from torchops._pool import scatter, segmented
from torchops._pool.groups import Groups
from torchops._pool.masked import Masked
from torchops._pool.plan import Plan


class Selection(NamedTuple):
    """The arguments that say which positions count, and how much. Each may be None."""

    mask: Any
    lengths: Any
    weights: Any
    segments: Any


def converted(op: str, selection: Selection, wide: torch.dtype) -> Selection:
    """The same arguments as tensors and ``Segments``, on the devices where they were."""
    mask, lengths, weights, given = selection
    if lengths is not None:
        if mask is not None or given is not None:
            other = "segments" if mask is None else "mask"
            raise ValueError(f"{op}: got both {other} and lengths. Pass only one of them.")
        lengths = arguments.positions(op, "lengths", lengths)
    return Selection(
        None if mask is None else arguments.tensor(op, "mask", mask),
        lengths,
        None if weights is None else _weights(op, weights, wide),
        None if given is None else segments.checked(op, given),
    )


def _weights(op: str, weights: Any, wide: torch.dtype) -> Tensor:
    given = arguments.tensor(op, "weights", weights, empty=torch.float32)
    if not given.is_floating_point() or given.dtype in dtypes.STORAGE_ONLY:
        raise TypeError(
            f"{op}: weights must be floating, with 16 bits or more, but are {given.dtype}. "
            "Convert them with .float(), or pass them as mask if they are 0 and 1."
        )
    # Python's and NumPy's floats are doubles. They would widen every product, and MPS has none.
    if given.dtype == torch.float64 and not isinstance(weights, Tensor):
        return given.to(dtypes.real(wide))
    return given


def of(
    op: str,
    input: Tensor,
    dim: Any,
    selection: Selection,
    wide: torch.dtype,
    result: torch.dtype | None,
) -> Groups:
    """``wide`` is the dtype of sums, and ``result`` the one that they are rounded to, if any."""
    mask, lengths, weights, given = converted(op, selection, wide)
    if dim is not None:
        dim = arguments.integers(op, "dim", dim)
    if weights is not None:
        if isinstance(selection.weights, Tensor):
            arguments.check_same_device(op, "weights", weights, "input", input.device)
        wide = torch.promote_types(wide, weights.dtype)
    if given is not None:
        theirs = given._slots.shape[:-1]
        dim = plans.segment_dim(op, input.shape, dim, theirs, given.size)
        batch = [size if input.shape[d] == 1 else input.shape[d] for d, size in enumerate(theirs)]
        input = input.expand(*batch, *input.shape[len(batch) :]) if batch else input
    may_round = result == input.dtype
    plan = plans.of(
        op, input, dim, wide, may_round=may_round, mask=mask, lengths=lengths, weights=weights
    )
    if weights is not None:
        assert plan.weights is not None
        weights = arguments.on_device(op, "weights", weights, plan.device).view(*plan.weights)
    if lengths is not None:
        return _by_lengths(op, plan, input, lengths, weights)
    if mask is not None:
        assert plan.mask is not None
        if plan.route != "cpu" or mask.dtype != torch.bool:
            mask = masks.boolean(op, mask, plan.device)
        mask = mask.view(*plan.mask)
    if given is None:
        return Masked(plan, input, mask, weights)
    return _by_segments(op, plan, input, mask, weights, segments.on_device(op, given, plan.device))


def _by_lengths(
    op: str, plan: Plan, input: Tensor, lengths: Tensor, weights: Tensor | None
) -> Groups:
    assert plan.mask is not None
    dims, shape = plan.dims, plan.mask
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
    if len(dims) == 1:
        return Masked(plan, input, None, weights, ends[0])
    mask = tensors.steps(len(shape), dims[0], shape[dims[0]], plan.device) < ends[0]
    for dim, each in zip(dims[1:], ends[1:], strict=True):
        mask = mask & (tensors.steps(len(shape), dim, shape[dim], plan.device) < each)
    return Masked(plan, input, mask, weights)


def _by_segments(
    op: str, plan: Plan, input: Tensor, mask: Tensor | None, weights: Tensor | None, given: Segments
) -> Groups:
    (dim,) = plan.dims
    operands: list[Any] = [input, mask, weights]
    varies = [each is not None and (each is input or each.shape[dim] != 1) for each in operands]
    if plan.shape[dim] == 0:  # one position in no segment makes this case ordinary
        operands = [
            tensors.with_spare(t, (dim,)) if v else t for t, v in zip(operands, varies, strict=True)
        ]
    if given._slots.shape[-1] == 0:
        given = segments.with_spare(given)
    if given._members is not None:
        members = segmented.aligned(given._members, input.ndim, dim)
        operands = [
            scatter.read(t, members, dim) if v else t for t, v in zip(operands, varies, strict=True)
        ]
    input, mask, weights = operands
    return segmented.of(op, input, dim, plan.wide, plan.may_round, mask, weights, given)
