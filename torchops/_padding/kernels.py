"""Which kernel stacks a padded batch, and why. Packing and unpacking use the gathers' kernels."""

import math
from collections.abc import Sequence

from torch import Tensor

from torchops._core.kernels import Kernel, Table
from torchops._padding import any_device, portable
from torchops._padding.plan import StackPlan

# For a batch with more elements than this, one concatenation is faster.
MAX_PAD_SEQUENCE_NUMEL = 2**21


def _pad_sequence_can(plan: StackPlan) -> bool:
    """Return whether ``pad_sequence`` gives the planned batch.

    It pads only dim 0, and only to the longest element. It takes the fill value as a double.
    """
    is_fill_exact = type(plan.fill) is float or (type(plan.fill) is int and abs(plan.fill) <= 2**53)
    return is_fill_exact and plan.dims == (0,) and plan.sizes[0] == max(plan.lengths[0])


def _pad_sequence_pays(plan: StackPlan) -> bool:
    """Its loop is in C++, but it writes the data twice, and its backward pass is quadratic."""
    numel = len(plan.lengths[0]) * plan.sizes[0] * math.prod(plan.shape[1:])
    return not plan.needs_grad and numel <= MAX_PAD_SEQUENCE_NUMEL


STACK: Table[StackPlan] = Table(
    "stack",
    Kernel(
        "pad_sequence",
        any_device.by_pad_sequence,
        can=_pad_sequence_can,
        pays=_pad_sequence_pays,
    ),
    Kernel("cat", any_device.by_cat, routes=("cpu", "device"), can=lambda plan: plan.dims == (0,)),
    Kernel("copy", any_device.by_copies),
    portable=portable.stack,
)


def stack(plan: StackPlan, elements: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Run a planned stack, and return the batch and its mask."""
    mask = portable.mask_of(plan, elements[0].device)
    return STACK.run(plan, elements, mask, plan), mask
