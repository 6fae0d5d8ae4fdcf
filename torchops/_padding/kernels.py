"""Which kernel stacks a padded batch, and why. Packing and unpacking use the gathers' kernels."""

from torchops._core.kernels import Kernel, Table
from torchops._padding import eager, portable
from torchops._padding.plan import Plan


def _pad_sequence_can(plan: Plan) -> bool:
    """It pads dim 0 to the longest element, and takes the fill as a double."""
    exact = type(plan.fill) is float or (type(plan.fill) is int and abs(plan.fill) <= 2**53)
    return exact and plan.dims == (0,) and plan.sizes[0] == max(plan.lengths[0])


STACK: Table[Plan] = Table(
    "stack",
    # Its loop is in C++, but its backward is quadratic.
    Kernel("pad_sequence", eager.by_pad_sequence, can=_pad_sequence_can, pays=lambda p: not p.grad),
    Kernel("cat", eager.by_cat, routes=("cpu", "eager"), can=lambda plan: plan.dims == (0,)),
    Kernel("copy", eager.by_copies),
    portable=portable.stack,
)
