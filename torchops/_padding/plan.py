"""The shape rule of a padded stack. It is not cached: the key would be as long as the work."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from torchops._core import arguments, kernels, runtime, shapes
from torchops._core.arguments import Integer, Integers
from torchops._core.shapes import Dims, Shape


@dataclass
class Plan(kernels.Plan):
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
) -> Plan:
    """Plan a stack. ``advice`` ends the error for elements whose shapes do not fit."""
    first, every = elements[0], [element.shape for element in elements]
    given = arguments.dims(op, dim, first.shape, "element 0")
    _check_shapes(op, every, given, advice)
    step = arguments.size(op, "multiple_of", multiple_of, least=1)
    lengths = {d: [shape[d] for shape in every] for d in given}
    if size is None:
        sizes: Shape = [runtime.longest(lengths[d]) for d in given]
    else:
        sizes = arguments.sizes(op, size, len(given))
        _check_fit(op, every, given, sizes)
    shape = shapes.resized(first.shape, given, [(s + step - 1) // step * step for s in sizes])
    if not runtime.is_traced():
        shapes.check_affordable(op, (len(every), *shape), first.itemsize, "size and multiple_of")
    dims = tuple(sorted(given))
    # The elements share a device, and what surrounds the call is the same for all of them.
    call = kernels.describe(first, next((each for each in elements if each.requires_grad), None))
    return Plan(*call, dims, [shape[d] for d in dims], [lengths[d] for d in dims], left, fill)


def _check_shapes(op: str, every: Sequence[Shape], dims: Dims, advice: str) -> None:
    first, rank = every[0], len(every[0])
    odd = [number for number, shape in enumerate(every) if len(shape) != rank]
    for dim in range(rank):
        if not odd and dim not in dims:
            odd = [number for number, shape in enumerate(every) if shape[dim] != first[dim]]
    if odd:
        raise ValueError(
            f"{op}: element {odd[0]} has shape {tuple(every[odd[0]])} and element 0 has "
            f"{tuple(first)}, but only dims {dims} may differ. Name every ragged dim in dim."
            + advice
        )


def _check_fit(op: str, every: Sequence[Shape], dims: Dims, sizes: Shape) -> None:
    for dim, limit in zip(dims, sizes, strict=True):
        for number, shape in enumerate(every):
            if not runtime.holds(shape[dim] <= limit):
                raise ValueError(
                    f"{op}: element {number} has shape {tuple(shape)}, which exceeds size {limit} "
                    f"in dim {dim}. Nothing is truncated: crop it or pass a larger size."
                )
