"""Windows along one dim in the fewest launches, for eager calls on any device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchops._core import aliasing, shapes, tensors
from torchops._slices.plan import WindowPlan


def _index(start: Tensor, plan: WindowPlan) -> Tensor:
    """Return the place in the input of each position of the windows, in the windows' shape."""
    window, (dim,), (size,) = plan.window, plan.dims, plan.sizes
    if size == 1:
        stride = start.stride(0) if start.shape[0] > 1 else 0
        return start.as_strided(window, (stride, *[0] * (len(window) - 1)))
    places = start.unsqueeze(1) + torch.arange(size, device=plan.device)
    return places.view(start.shape[0], *shapes.along(len(window), dim, size)[1:]).expand(*window)


def read(input: Tensor, starts: Sequence[Tensor], plan: WindowPlan) -> Tensor:
    """Read the windows with one ``gather``."""
    # Callers often advance their starts in place before the backward pass.
    start = starts[0].clone() if plan.needs_grad and plan.sizes[0] == 1 else starts[0]
    return input.gather(plan.dims[0], _index(start, plan))


def write(
    input: Tensor, starts: Sequence[Tensor], updates: Tensor, plan: WindowPlan, in_place: bool
) -> Tensor:
    """Write the windows with one ``scatter``. The call must record no gradient."""
    target, source = tensors.as_bits(input), tensors.as_bits(updates)
    if not in_place:
        result = target.scatter(plan.dims[0], _index(starts[0], plan), source)
        return tensors.view_as_dtype(result, input.dtype)
    start = aliasing.copy_if_aliased(starts[0], input) if plan.dtype == torch.int64 else starts[0]
    target.scatter_(plan.dims[0], _index(start, plan), source)
    return input
