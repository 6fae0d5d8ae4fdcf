"""The shape rule of a padded stack.

Its plans are not cached, since making a key of all the shapes would take as long as planning does.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from torchops._core import arguments, kernels, runtime, shapes, symbolic
from torchops._core.arguments import Integer, Integers
from torchops._core.shapes import Dims, Shape


@dataclass
class StackPlan(kernels.CallPlan):
    """What the elements' shapes and the options of ``stack_padded`` decide."""

    dims: Dims  # the elements' padded dims, ascending
    sizes: list[int]  # the padded size of each of `dims`
    lengths: list[list[int]]  # for each of `dims`, every element's own size
    left: bool
    fill: Any


def make_plan(
    op: str,
    elements: Sequence[Tensor],
    dim: Integers,
    size: Integers | None,
    multiple_of: Integer,
    left: bool,
    fill: Any,
    advice: str,
) -> StackPlan:
    """Plan a stack. ``advice`` ends the error for elements whose shapes do not fit."""
    first, element_shapes = elements[0], [element.shape for element in elements]
    user_dims = arguments.dims(op, dim, first.shape, "element 0")
    _check_shapes(op, element_shapes, user_dims, advice)
    step = arguments.size(op, "multiple_of", multiple_of, least=1)
    lengths = {d: [shape[d] for shape in element_shapes] for d in user_dims}
    if size is None:
        sizes: Shape = [symbolic.sym_max(lengths[d]) for d in user_dims]
    else:
        sizes = arguments.sizes(op, size, len(user_dims))
        _check_fit(op, element_shapes, user_dims, sizes)
    shape = shapes.resized(first.shape, user_dims, [(s + step - 1) // step * step for s in sizes])
    if not runtime.is_traced():
        shapes.check_affordable(
            op, (len(element_shapes), *shape), first.itemsize, "size and multiple_of"
        )
    dims = tuple(sorted(user_dims))
    call = _describe(elements)
    return StackPlan(*call, dims, [shape[d] for d in dims], [lengths[d] for d in dims], left, fill)


def plan_part(plan: StackPlan, elements: Sequence[Tensor]) -> StackPlan:
    """Plan the same stack for one rank's part of the elements, whose padded dims are whole."""
    return StackPlan(
        *_describe(elements), plan.dims, plan.sizes, plan.lengths, plan.left, plan.fill
    )


def _describe(elements: Sequence[Tensor]) -> kernels.CallInfo:
    # The elements share a device, and PyTorch's modes are the same for all of them.
    with_grad = next((element for element in elements if element.requires_grad), None)
    return kernels.describe(elements[0], with_grad)


def _check_shapes(op: str, element_shapes: Sequence[Shape], dims: Dims, advice: str) -> None:
    """Check that the elements' shapes differ only in ``dims``."""
    first, rank = element_shapes[0], len(element_shapes[0])
    misfits = [number for number, shape in enumerate(element_shapes) if len(shape) != rank]
    for dim in range(rank):
        if not misfits and dim not in dims:
            misfits = [
                number for number, shape in enumerate(element_shapes) if shape[dim] != first[dim]
            ]
    if misfits:
        number = misfits[0]
        raise ValueError(
            f"{op}: element {number} has shape {tuple(element_shapes[number])} and element 0 has "
            f"{tuple(first)}, but only dims {dims} may differ. Name every ragged dim in dim."
            + advice
        )


def _check_fit(op: str, element_shapes: Sequence[Shape], dims: Dims, sizes: Shape) -> None:
    """Check that no element is larger than ``sizes`` in ``dims``."""
    for dim, limit in zip(dims, sizes, strict=True):
        for number, shape in enumerate(element_shapes):
            if not symbolic.holds_or_is_checked(shape[dim] <= limit):
                raise ValueError(
                    f"{op}: element {number} has shape {tuple(shape)}, which exceeds size {limit} "
                    f"in dim {dim}. Nothing is truncated: crop it or pass a larger size."
                )
