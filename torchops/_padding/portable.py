"""Stacking tensors of different sizes, in plain operators."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchops._core import masks, runtime, shapes, tensors
from torchops._padding.plan import StackPlan


def mask_of(plan: StackPlan, device: torch.device) -> Tensor:
    """Return the batch's mask.

    On an accelerator the lengths are made there, since a CUDA graph cannot copy from the host.
    """
    if plan.route == "cpu":
        ends = [torch.tensor(lengths, device=device) for lengths in plan.lengths]
    elif plan.route == "device":  # Views of one arange cost no launch for each element.
        numbers = torch.arange(max(plan.sizes) + 1, device=device)
        ends = [torch.stack([numbers.select(0, n) for n in lengths]) for lengths in plan.lengths]
    else:
        ends = [
            torch.stack([torch.full((), n, device=device) for n in lengths])
            for lengths in plan.lengths
        ]
    return masks.from_lengths(ends, plan.sizes, plan.left)


def stack(elements: Sequence[Tensor], mask: Tensor, plan: StackPlan) -> Tensor:
    """Join all the data and one filler, then read the batch out of that.

    No tensor has the size of one element's padding, so a graph does not depend on which element
    is the longest.
    """
    first, dims, dim = elements[0], plan.dims, plan.dims[0]
    pieces = [tensors.flatten_dims(element, dims) for element in elements]
    filler = first.new_full(shapes.resized(pieces[0].shape, (dim,), (1,)), plan.fill)
    with runtime.without_autocast(first):
        joined = torch.cat([filler, *pieces], dim)
    kept = mask.flatten().long()
    flat = tensors.indexable(joined).index_select(dim, kept.cumsum(0) * kept)
    batch = flat.unflatten(dim, mask.shape).movedim(
        tuple(range(dim, dim + mask.ndim)), (0, *[d + 1 for d in dims])
    )
    return tensors.view_as_dtype(batch.contiguous(), first.dtype)
