"""Building a padded batch and its mask, and taking one apart."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from torchops._core import arguments, checks, masks, runtime, shapes
from torchops._core.arguments import Integer, Integers, Number, TensorLike
from torchops._core.dtensors import has_dtensor, is_dtensor
from torchops._core.public import public, refuse_jit_trace
from torchops._groups import sharded_segments
from torchops._padding import kernels, packing
from torchops._padding.plan import make_plan
from torchops._sharding import padding as sharding

_STACK_FIELDS_APART = (
    "For samples such as (x, label), stack each field apart: stack_padded([x for x, _ in samples])."
)


@public
def sequence_mask(
    lengths: TensorLike, size: Integer | None = None, *, side: Literal["right", "left"] = "right"
) -> Tensor:
    """Make the mask of a padded batch from the lengths of its rows.

    Lengths ``(B,)`` give ``(B, size)``, where ``result[b, t] = t < lengths[b]``.

    Args:
        lengths: How many positions each row keeps: integers of any shape, usually ``(B,)``. A
            length outside ``0..size`` is a ``ValueError``.
        size: The padded size. By default it is the longest length, which synchronises an
            accelerator.
        side: Where the padding goes: ``"right"`` or ``"left"``. Default: ``"right"``.

    Returns:
        A bool tensor of the shape ``(*lengths.shape, size)``, on the device of ``lengths``. It is
        ``True`` for data and ``False`` for padding.

    Example:
        >>> torchops.sequence_mask([1, 3])
        tensor([[ True, False, False],
                [ True,  True,  True]])

        With the padding on the left, a row keeps its last positions:

        >>> torchops.sequence_mask([1], 3, side="left")
        tensor([[False, False,  True]])
    """
    op = "sequence_mask"
    ends = arguments.positions(op, "lengths", lengths)
    arguments.check_choice(op, "side", side, ("right", "left"))
    if isinstance(size, Tensor) and runtime.is_jit_tracing():
        width: Any = size  # which is how the tracer hands over another tensor's size
    elif size is not None:
        width = arguments.size(op, "size", size)
    else:
        refuse_jit_trace(op, "the longest length")
        width = int(sharded_segments.largest(op, ends))
    if not runtime.is_traced():
        shapes.check_affordable(op, (*ends.shape, width), 1, "lengths and size")
    if is_dtensor(ends):
        return sharding.sequence_mask(op, ends, width, side == "left")
    return packing.sequence_mask(op, ends, width, side == "left")


@public
def stack_padded(
    elements: Iterable[TensorLike],
    dim: Integers = 0,
    *,
    size: Integers | None = None,
    multiple_of: Integer = 1,
    side: Literal["right", "left"] = "right",
    fill_value: Number = 0,
) -> tuple[Tensor, Tensor]:
    """Stack tensors of different sizes into one padded batch, and make its mask.

    ``B`` elements ``(L, C)``, each with its own ``L``, give a batch ``(B, T, C)`` and a mask
    ``(B, T)``, where ``batch[b, :len(elements[b])] = elements[b]``. Unlike that loop, this takes
    linear time in the backward pass.

    Args:
        elements: One or more tensors of one dtype and device, whose shapes differ only in ``dim``.
            Lists and NumPy arrays are converted as by ``torch.as_tensor``, and an empty list takes
            the others' dtype.
        dim: The dim or dims whose sizes may differ. They are dims of the *elements*, so the batch
            dim does not count. Default: 0.
        size: The padded size of each of those dims. By default, the largest among the elements.
        multiple_of: Each padded size, even a given one, is rounded up to a multiple of this.
            Default: 1.
        side: Where the padding goes: ``"right"`` or ``"left"``. Default: ``"right"``.
        fill_value: What the padding holds. Default: 0.

    Returns:
        The batch, and a bool mask for the pools that is ``False`` for padding. The mask's shape is
        ``(B, *padded sizes)``, in the order of the elements' dims.

    Example:
        >>> batch, mask = torchops.stack_padded([torch.tensor([1, 2]), torch.tensor([3])])
        >>> batch
        tensor([[1, 2],
                [3, 0]])
        >>> mask
        tensor([[ True,  True],
                [ True, False]])
    """
    op = "stack_padded"
    if isinstance(elements, Iterable) and not isinstance(
        elements, (list, tuple, range, Tensor, np.ndarray)
    ):
        options: Any = {"size": size, "multiple_of": multiple_of, "side": side}
        # In a list, @public can see whether the elements are DTensors.
        return stack_padded(list(elements), dim, fill_value=fill_value, **options)
    checked = _checked_elements(op, elements)
    arguments.check_choice(op, "side", side, ("right", "left"))
    fill = arguments.number(op, "fill_value", fill_value, checked[0].dtype)
    are_tuples = isinstance(elements, (list, tuple)) and isinstance(elements[0], tuple)
    advice = f" {_STACK_FIELDS_APART}" if are_tuples else ""
    plan = make_plan(op, checked, dim, size, multiple_of, side == "left", fill, advice)
    if has_dtensor(elements, *checked):
        return sharding.stack(op, plan, elements if isinstance(elements, Tensor) else checked)
    return kernels.stack(plan, checked)


@public
def unstack_padded(batch: Tensor, mask: TensorLike, dim: Integers = 0) -> list[Tensor]:
    """Take a padded batch apart into a list of its rows, without their padding.

    A batch ``(B, T, C)`` with a mask ``(B, T)`` gives ``B`` tensors ``(L, C)``, where
    ``result[b] = batch[b][mask[b]]``. It is the inverse of :func:`stack_padded`. The results'
    shapes depend on the mask's values, so a mask on an accelerator synchronises it.

    Args:
        batch: The padded batch, of any dtype.
        mask: ``True`` or 1 for data, and ``False`` or 0 for padding. Its shape is
            ``(B, *padded sizes)``. With several padded dims, each row must keep whole lines, such
            as a rectangle.
        dim: The padded dim or dims. They are dims of the *elements*, so the batch dim does not
            count. Default: 0.

    Returns:
        A list with a new tensor for each row.

    Example:
        >>> torchops.unstack_padded(torch.tensor([[1, 2], [0, 3]]), [[1, 1], [0, 1]])
        [tensor([1, 2]), tensor([3])]
    """
    op = "unstack_padded"
    refuse_jit_trace(op, "the mask")
    checks.check_dense(op, "batch", batch)
    dims = tuple(sorted(arguments.dims(op, dim, batch.shape[1:], "an element")))
    mask_tensor = masks.as_tensor(op, mask)
    expected = (batch.shape[0], *[batch.shape[d + 1] for d in dims])
    if mask_tensor.shape != expected and not (mask_tensor.shape == (0,) and expected[0] == 0):
        raise ValueError(
            f"{op}: mask has shape {tuple(mask_tensor.shape)}, but batch {tuple(batch.shape)} with "
            f"element dims {dims} needs {expected}. Note that dim does not count the batch dim."
        )
    if not mask_tensor.is_cpu:
        checks.check_same_device(op, "mask", mask_tensor, "batch", batch.device)
    if is_dtensor(batch):
        return sharding.unstack(op, batch, mask_tensor, dims)
    return packing.unstack(op, batch, mask_tensor, dims)


def _checked_elements(op: str, elements: Any) -> list[Tensor]:
    """Return the elements as a list of dense tensors that share a dtype and a device."""
    if isinstance(elements, Tensor) and elements.is_nested and elements.layout == torch.strided:
        raise TypeError(f"{op}: elements is a strided nested tensor. Pass elements.unbind().")
    holds_no_tensors = isinstance(elements, range) or getattr(elements, "ndim", 1) == 0
    if holds_no_tensors or not isinstance(elements, (list, tuple, Iterable)):
        raise TypeError(f"{op}: elements must be a list of tensors, but is {elements!r:.60}.")
    if isinstance(elements, Tensor) and is_dtensor(elements):
        # Taking a DTensor apart could move data, so stand-ins for its slices are checked.
        one_value = torch.empty((), dtype=elements.dtype, device=elements.device)
        listed = [one_value.expand(elements.shape[1:])] * len(elements)
    else:
        listed = list(elements)
    if not listed:
        raise ValueError(
            f"{op}: elements is empty, so the batch's dtype and shape are unknown. "
            "Make an empty batch with torch.empty."
        )
    if not all([isinstance(element, Tensor) for element in listed]):
        listed = _converted(op, listed)
    first = listed[0]
    checks.check_dense(op, "element 0", first)
    dtype, device, layout = first.dtype, first.device, first.layout
    for number, element in enumerate(listed):
        # Spelled out, because a call for each of many short elements costs more than its copy.
        if (
            element.dtype != dtype
            or element.device != device
            or element.layout != layout
            or element.is_nested
        ):
            checks.check_like(op, f"element {number}", element, "element 0", first)
    return listed


def _has_fields(element: Any) -> bool:
    """Tell whether ``element`` may be a data set's sample, such as ``(x, label)`` or a dict."""
    if isinstance(element, (tuple, list)):
        nested = [isinstance(field, (list, tuple)) for field in element]
        has_arrays = any([isinstance(field, (Tensor, np.ndarray)) for field in element])
        return (any(nested) and (isinstance(element, tuple) or not all(nested))) or has_arrays
    return isinstance(element, Mapping)


def _as_tensor(op: str, name: str, element: Any) -> Tensor:
    try:
        return arguments.tensor(op, name, element)
    except (TypeError, ValueError) as error:
        if not _has_fields(element):
            raise
        raise type(error)(
            f"{op}: {name} is a {type(element).__name__} whose fields do not make one tensor. "
            f"{_STACK_FIELDS_APART} If they are the rows of one element, pad and stack those first."
        ) from None


def _converted(op: str, elements: list[Any]) -> list[Tensor]:
    """Convert lists and arrays as ``torch.as_tensor`` does.

    An empty list takes its dtype and its later dims from the first element that is not one.
    """
    converted = [_as_tensor(op, f"element {n}", element) for n, element in enumerate(elements)]
    empty_lists = [isinstance(element, (list, tuple)) and len(element) == 0 for element in elements]
    for number, element in enumerate(elements):
        tensor = converted[number]
        # NumPy makes Python's floats double, where PyTorch makes them its default dtype.
        widened = tensor.dtype in (torch.float64, torch.complex128)
        if widened and not isinstance(element, (Tensor, np.ndarray)):
            converted[number] = torch.as_tensor(element, device="cpu")
    if all(empty_lists):
        return [torch.as_tensor(element, device="cpu") for element in elements]
    template = converted[empty_lists.index(False)]
    empty = template.new_empty((0, *template.shape[1:]))
    return [
        empty if is_empty else element
        for element, is_empty in zip(converted, empty_lists, strict=True)
    ]
