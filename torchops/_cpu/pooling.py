"""Masked reductions that allocate nothing of the input's size."""

import functools
from typing import Any

import torch
from torch import Tensor

from torchops import _dtypes, _runtime
from torchops._cpu import blocks, dense, sparse
from torchops._cpu.blocks import Partial
from torchops._portable import pooling
from torchops._shapes import Dims, Shape

# With fewer channels, listing the kept rows costs more than reading the padding does.
SPARSE_CHANNELS = 16
# The sparse product's set-up pays from this many elements on: against the dense product for a sum,
# and against the blocks for a maximum.
SPARSE_ELEMENTS = 2**20
SPARSE_EXTREME_ELEMENTS = 2**17
# Up to this many elements, the way with the fewest operator calls is the fastest.
FEW = 2**16
# Elements in a run of memory, from which on two vectorised passes beat one that is not.
_VECTOR = 16


def _has_short_runs(input: Tensor) -> bool:
    """Whether the dim that is innermost in memory is too short to vectorise along."""
    dims = [dim for dim, size in enumerate(input.shape) if size > 1]
    return input.shape[min(dims, key=input.stride, default=0)] < _VECTOR


def _blanked(input: Tensor, mask: Tensor | None, fill: float = 0) -> Tensor:
    """``where(mask, input, fill)`` as integer arithmetic on the bits, which is vectorised."""
    if mask is None:
        return input
    if fill != 0 and input.numel() <= FEW:
        return torch.where(mask, input, fill)
    if fill != 0 and _has_short_runs(input):
        return input.masked_fill(~mask, fill)
    dtype = _dtypes.BITS[input.element_size()]
    keep = mask.to(dtype)
    bits = input.view(dtype) * keep
    if fill != 0:  # keep - 1 has all bits set in padding, and none elsewhere
        bits |= keep.sub_(1).bitwise_and_(input.new_full((), fill).view(dtype))
    return bits.view(input.dtype)


def _sparse_channel(
    input: Tensor, mask: Tensor, weights: Tensor | None, dims: Dims, elements: int
) -> int | None:
    if input.numel() < elements or not input.is_floating_point() or torch.is_warn_always_enabled():
        return None
    channel = sparse.channel_dim(input, mask, weights, dims)
    return channel if channel is not None and input.shape[channel] >= SPARSE_CHANNELS else None


def _sum_block(
    dims: Dims,
    dtype: torch.dtype,
    square: bool,
    input: Tensor,
    mask: Tensor | None,
    weights: Tensor | None,
    center: Tensor | None,
    position: int,
) -> Partial:
    terms = _blanked(input if center is None else input - center, mask)
    if square:
        terms = terms.mul_(terms)
    if weights is not None:
        terms = terms * _blanked(weights, mask).to(dtype)
    return (pooling.accurate_sum(terms, dims, dtype),)


def _join_sums(parts: Partial, dim: int) -> Partial:
    return (parts[0].sum(dim, True),)


def _product(
    input: Tensor, mask: Tensor | None, weights: Tensor | None, dims: Dims
) -> Tensor | None:
    """The masked sum as a matrix product, where the layout allows one."""
    if mask is not None:
        channel = _sparse_channel(input, mask, weights, dims, SPARSE_ELEMENTS)
        if channel is not None:
            return sparse.reduce(input, mask, weights, dims, channel, "sum")
    if weights is None:
        return None if mask is None else dense.weighted_sum(input, mask, dims)
    if weights.numel() * dense.CHANNELS > input.numel():
        return None
    return dense.weighted_sum(input, _blanked(weights.detach(), mask), dims)


def _widened_block(
    dims: Dims,
    dtype: torch.dtype,
    input: Tensor,
    mask: Tensor | None,
    weights: Tensor | None,
    center: None,
    position: int,
) -> Partial:
    wide = input.to(dtype)
    result = _product(wide, mask, weights, dims)
    if result is None:
        return _sum_block(dims, dtype, False, wide, mask, weights, center, position)
    return (result,)


def _sum(
    input: Tensor,
    mask: Tensor | None,
    weights: Tensor | None,
    center: Tensor | None,
    dims: Dims,
    square: bool,
) -> Tensor:
    dtype = pooling.sum_dtype(input, weights)
    if input.numel() <= FEW:
        return _sum_block(dims, dtype, square, input, mask, weights, center, 0)[0]
    block = functools.partial(_sum_block, dims, dtype, square)
    if center is None and dtype.is_floating_point:
        if dtype != input.dtype:  # a product would round its result to the input's dtype
            block = functools.partial(_widened_block, dims, dtype)
        elif (result := _product(input, mask, weights, dims)) is not None:
            return result
    copies = dtype != input.dtype or weights is not None or center is not None
    reduction = blocks.Reduction(dims, block, _join_sums, copies)
    return blocks.run(reduction, input, mask, weights, center)[0]


class _Sum(torch.autograd.Function):
    """``center`` is a constant to the callers, and gets no gradient."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        mask: Tensor | None,
        weights: Tensor | None,
        center: Tensor | None,
        dims: Dims,
        square: bool,
    ) -> Tensor:
        needs_input = square or ctx.needs_input_grad[2]
        ctx.save_for_backward(input if needs_input else None, mask, weights, center)
        ctx.shape, ctx.dtype, ctx.square = input.shape, input.dtype, square
        # Detached, since autograd forbids editing a view that was made in here.
        return _sum(input, mask, weights, center, dims, square).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, mask, weights, center = ctx.saved_tensors
        final = _runtime.is_final_gradient(grad)

        def kept(tensor: Tensor) -> Tensor:
            return _blanked(tensor, mask) if final or mask is None else torch.where(mask, tensor, 0)

        grad_input = grad_weights = terms = None
        if input is not None:
            terms = kept(input if center is None else input - center)
        if ctx.needs_input_grad[0]:
            slope = grad if weights is None else grad * kept(weights)
            if ctx.square and terms is not None:
                slope = 2 * slope * terms
            grad_input = kept(slope.to(ctx.dtype)).expand(ctx.shape)
        if terms is not None and ctx.needs_input_grad[2]:
            products = (terms * terms if ctx.square else terms) * grad
            grad_weights = kept(products).sum_to_size(weights.shape).to(weights.dtype)
        return grad_input, None, grad_weights, None, None, None


def masked_sum(
    input: Tensor,
    mask: Tensor | None,
    dims: Dims,
    weights: Tensor | None = None,
    center: Tensor | None = None,
    square: bool = False,
) -> Tensor:
    if _runtime.records_grad(input) or _runtime.records_grad(weights):
        return _Sum.apply(input, mask, weights, center, dims, square)
    return _sum(input, mask, weights, center, dims, square)


def count(mask: Tensor, shape: Shape, dims: Dims) -> Tensor:
    if mask.numel() <= FEW:
        return pooling.count(mask, shape, dims)
    # A sum first converts all of its input, so the narrowest dtype that holds a block's is fastest.
    reduction = blocks.Reduction(
        dims, lambda m, *_: (m.sum(dims, True, dtype=torch.int32),), _join_sums, copies=True
    )
    total = blocks.run(reduction, mask, None)[0].long()
    return pooling.after_broadcast(total, mask.shape, shape, dims)


def masked_mean(input: Tensor, mask: Tensor, dims: Dims) -> Tensor:
    if _runtime.records_grad(input):
        total = _Sum.apply(input, mask, None, None, dims, False)
        return total / count(mask, input.shape, dims).clamp_min_(1)
    channel = _sparse_channel(input, mask, None, dims, SPARSE_ELEMENTS)
    if channel is not None and input.dtype not in _dtypes.HALVES:
        return sparse.reduce(input, mask, None, dims, channel, "mean")
    total = _sum(input, mask, None, None, dims, False)
    return total.div_(count(mask, input.shape, dims).clamp_min_(1))


def extreme(input: Tensor, mask: Tensor | None, dims: Dims, largest: bool) -> Tensor:
    best = torch.amax if largest else torch.amin
    if mask is None:
        return best(input, dims, True)
    channel = _sparse_channel(input, mask, None, dims, SPARSE_EXTREME_ELEMENTS)
    if channel is not None:
        return sparse.reduce(input, mask, None, dims, channel, best.__name__)
    fill = _dtypes.worst(input.dtype, largest)
    reduction = blocks.Reduction(
        dims,
        lambda x, keep, _: (best(_blanked(x, keep, fill), dims, True),),
        lambda parts, dim: (best(parts[0], dim, True),),
        copies=False,
    )
    with _runtime.without_autocast(input):
        return blocks.run(reduction, input, mask)[0]


def _first_best(input: Tensor, dims: Dims, largest: bool) -> tuple[Tensor, Tensor]:
    """``max`` finds positions one value at a time. A pooling layer takes all channels at once."""
    flat, dim = pooling.merged(input, dims), dims[0]
    channels = flat.shape[dim + 1 :].numel()
    if channels >= SPARSE_CHANNELS and flat.is_floating_point() and flat.is_contiguous():
        length = flat.shape[dim]
        image = (flat if largest else -flat).view(-1, length, 1, channels).permute(0, 3, 1, 2)
        values, position = torch.nn.functional.max_pool2d(image, (length, 1), return_indices=True)
        if not values.isnan().any():  # among NaNs the layer picks the last
            shape = [1 if d in dims else size for d, size in enumerate(input.shape)]
            return (values if largest else -values).view(shape), position.view(shape)
    return pooling.first_best(input, dims, largest)


def winner(input: Tensor, mask: Tensor | None, dims: Dims, largest: bool) -> Tensor:
    fill = _dtypes.worst(input.dtype, largest)

    def block(x: Tensor, keep: Tensor | None, start: int) -> Partial:
        values, position = _first_best(_blanked(x, keep, fill), dims, largest)
        return values, position + start if start else position

    def join(parts: Partial, dim: int) -> Partial:
        values, which = pooling.first_best(parts[0], (dim,), largest)
        return values, parts[1].gather(dim, which)

    reduction = blocks.Reduction(dims, block, join, copies=len(dims) > 1 or not largest)
    with _runtime.without_autocast(input):
        values, position = blocks.run(reduction, input.detach(), mask)
    if mask is not None and (values == fill).any():
        return pooling.off_padding(values, position, mask, input.shape, dims, largest)
    return position
