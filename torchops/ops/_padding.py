"""Building a padded batch and its mask, and taking one apart."""

from collections.abc import Iterable, Sequence
from typing import Literal

import torch
from torch import Tensor

from torchops import _arguments, _masks, _routes, _runtime, _shapes
from torchops._arguments import Integer, Integers, Number, TensorLike
from torchops._portable import indexing
from torchops._shapes import Dims, Shape


def sequence_mask(lengths: TensorLike, size: Integer | None = None) -> Tensor:
    """Make the bool mask of right-padded rows: ``result[..., t] = t < lengths[...]``.

    The result has shape ``lengths.shape + (size,)`` and is on ``lengths``' device. A length outside
    ``0..size`` is a ``ValueError``. ``size=None`` is the longest length, which synchronises an
    accelerator.

    Example:
        >>> torchops.sequence_mask([1, 3])
        tensor([[ True, False, False],
                [ True,  True,  True]])
    """
    op = "sequence_mask"
    ends = _arguments.positions(op, "lengths", lengths)
    if size is not None:
        width = _arguments.size(op, "size", size)
    else:
        width = int(ends.max().clamp_min(0).item()) if ends.numel() else 0
    if not _runtime.is_traced():
        _shapes.check_affordable(op, (*ends.shape, width), 1, "lengths and size")
    _masks.check_lengths(op, ends, width)
    return torch.arange(width, device=ends.device) < ends.unsqueeze(-1)


def stack_padded(
    elements: Iterable[Tensor],
    dim: Integers = 0,
    *,
    size: Integers | None = None,
    multiple_of: Integer = 1,
    side: Literal["right", "left"] = "right",
    fill_value: Number = 0,
) -> tuple[Tensor, Tensor]:
    """Stack tensors of different sizes into one padded batch.

    ``batch[b, :len(elements[b])] = elements[b]``. Unlike that loop, it takes linear time in the
    backward pass.

    Args:
        elements: One or more tensors of one dtype and device, whose shapes differ only in ``dim``.
        dim: The *elements'* dim or dims whose sizes may differ.
        size: The padded size of each of those dims. By default, the largest among the elements.
        multiple_of: Each padded size, given or not, is rounded up to a multiple of this.
        side: Where the padding goes.
        fill_value: What the padding holds.

    Returns:
        The batch, and a bool mask for the pools, false on padding. The
        mask's shape is ``(B, *padded sizes)``, in the order of the elements' dims.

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
    tensors = _checked_elements(op, elements)
    first = tensors[0]
    given_dims = _arguments.dims(op, dim, first.shape, "element 0")
    shapes = [tensor.shape for tensor in tensors]
    _check_shapes(op, shapes, given_dims)
    _arguments.option(op, "side", side, ("right", "left"))
    fill = _arguments.number(op, "fill_value", fill_value, first.dtype)
    step = _arguments.size(op, "multiple_of", multiple_of, least=1)
    sizes = _unrounded_sizes(op, shapes, given_dims, size)
    shape = _shapes.resized(shapes[0], given_dims, [(s + step - 1) // step * step for s in sizes])
    if not _runtime.is_traced():
        _shapes.check_affordable(
            op, (len(tensors), *shape), first.element_size(), "size and multiple_of"
        )
    dims = tuple(sorted(given_dims))
    route = _routes.for_stack(tensors)
    return route.stack(tensors, dims, [shape[d] for d in dims], side == "left", fill)


def unstack_padded(batch: Tensor, mask: TensorLike, dim: Integers = 0) -> list[Tensor]:
    """Take a padded batch apart: the inverse of :func:`stack_padded`.

    ``result[b] = batch[b][mask[b]]``, as fresh tensors. ``dim`` names the *elements'* padded dim or
    dims, and ``mask`` has shape ``(B, *padded sizes)``. With several dims, each row must keep whole
    lines, such as a rectangle. The results' shapes depend on the mask's values, so this op
    synchronises an accelerator.

    Example:
        >>> torchops.unstack_padded(torch.tensor([[1, 2], [0, 3]]), [[1, 1], [0, 1]])
        [tensor([1, 2]), tensor([3])]
    """
    op = "unstack_padded"
    _arguments.data(op, "batch", batch)
    dims = tuple(sorted(_arguments.dims(op, dim, batch.shape[1:], "an element")))
    given = _arguments.tensor(op, "mask", mask)
    expected = (batch.shape[0], *[batch.shape[d + 1] for d in dims])
    if given.shape != expected and not (given.shape == (0,) and expected[0] == 0):
        raise ValueError(
            f"{op}: mask has shape {tuple(given.shape)}, but batch {tuple(batch.shape)} with "
            f"element dims {dims} needs {expected}. Note that dim does not count the batch dim."
        )
    keep = _masks.boolean(op, given, given.device).reshape(expected)
    # One unbind has one gradient of the batch's size, where indexing has one for each row.
    elements = list(indexing.indexable(batch).unbind())
    for d, lines in zip(dims, _kept_lines(op, keep), strict=True):
        kept = _arguments.on_device(op, "mask", lines.nonzero()[:, 1].contiguous(), batch.device)
        # tolist fails under torch.func in torch 2.9.
        per_row = kept.split([int(count) for count in lines.sum(1)]) if elements else ()
        elements = [e.index_select(d, index) for e, index in zip(elements, per_row, strict=True)]
    return [indexing.restored(element, batch.dtype) for element in elements]


def _checked_elements(op: str, elements: Iterable[Tensor]) -> list[Tensor]:
    if not isinstance(elements, (list, tuple, Iterable)) or (
        isinstance(elements, Tensor) and elements.ndim == 0
    ):
        raise TypeError(f"{op}: elements must be a list of tensors, but is {elements!r:.60}.")
    tensors = list(elements)
    if not tensors:
        raise ValueError(
            f"{op}: elements is empty, so the batch's dtype and shape are unknown. "
            "Make an empty batch with torch.empty."
        )
    first = tensors[0]
    _arguments.data(op, "element 0", first)
    dtype, device, layout = first.dtype, first.device, first.layout
    for number, each in enumerate(tensors):
        # Spelled out, because a call for each of many short elements costs more than its copy.
        if not (
            isinstance(each, Tensor)
            and each.dtype == dtype
            and each.device == device
            and each.layout == layout
        ):
            _arguments.data_like(op, f"element {number}", each, "element 0", first)
    return tensors


def _check_shapes(op: str, shapes: Sequence[Shape], dims: Dims) -> None:
    first, rank = shapes[0], len(shapes[0])
    odd = [number for number, shape in enumerate(shapes) if len(shape) != rank]
    for dim in range(rank):
        if not odd and dim not in dims:
            odd = [number for number, shape in enumerate(shapes) if shape[dim] != first[dim]]
    if odd:
        raise ValueError(
            f"{op}: element {odd[0]} has shape {tuple(shapes[odd[0]])} and element 0 has "
            f"{tuple(first)}, but only dims {dims} may differ. Name every ragged dim in dim."
        )


def _unrounded_sizes(op: str, shapes: Sequence[Shape], dims: Dims, size: Integers | None) -> Shape:
    if size is None:
        return [_runtime.longest([shape[dim] for shape in shapes]) for dim in dims]
    sizes = _arguments.sizes(op, size, len(dims))
    for dim, limit in zip(dims, sizes, strict=True):
        for number, shape in enumerate(shapes):
            if shape[dim] > limit:
                raise ValueError(
                    f"{op}: element {number} has shape {tuple(shape)}, which exceeds size {limit} "
                    f"in dim {dim}. Nothing is truncated: crop it or pass a larger size."
                )
    return sizes


def _kept_lines(op: str, mask: Tensor) -> list[Tensor]:
    """For each padded dim, a ``(B, size)`` mask of the lines that each row keeps."""
    dims = range(1, mask.ndim)
    if len(dims) == 1:
        return [mask]
    lines = [mask.any([other for other in dims if other != dim]) for dim in dims]
    areas = torch.stack([each.sum(1) for each in lines]).prod(0)
    ragged = (areas != mask.sum(list(dims))).nonzero()
    if len(ragged):
        raise ValueError(
            f"{op}: what mask[{int(ragged[0])}] keeps is not a rectangle, so it has no shape. "
            "To get a flat list of the kept entries, use gathering_where."
        )
    return lines
