"""The gradients of weighted sums and of sums of terms, without a temporary of the input's size.

The forward pass was ``sum(weights * function(input - center))`` over each group, for each of the
job's functions. Written as whole-tensor formulas, its backward pass would hold several float32
tensors of the input's size. Here the two gradients are allocated first, and are then written with
``out=``, one piece of the input at a time. Autograd cannot follow that, so it only serves an eager
first derivative.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchops._core import dtypes, tensors
from torchops._reduce import bitwise, blocks, scatter
from torchops._reduce.groups import Groups
from torchops._reduce.job import MOMENTS, Job

# On an accelerator, this many pieces keep several float32 temporaries within the size of one.
_ACCELERATOR_PIECES = 4
# A padded batch is cut along its first dim of at least this size, so that the pieces can be small.
_MIN_CUT_SIZE = 8


class SumsBackward(NamedTuple):
    """Everything that the backward pass of a sum with weights or with a center is given.

    Attributes:
        job: The job of the forward pass.
        groups: The groups of the forward pass, on the route of the backward pass.
        input: The input, or None if no gradient depends on it.
        weights: The weights. They can only be None if there is a center.
        center: Each group's center, if the job has terms.
        grads: The gradient of each sum.
        needs_grad_input: Whether the input needs a gradient.
        needs_grad_weights: Whether the weights need a gradient.
    """

    job: Job
    groups: Groups
    input: Any
    weights: Any
    center: Tensor | None
    grads: Sequence[Tensor]
    needs_grad_input: bool
    needs_grad_weights: bool


class _Piece(NamedTuple):
    """One piece of each tensor of the backward pass, or None where there is no such tensor.

    ``deviations`` is the input minus the center. It and ``grads`` are lined up with the positions.
    """

    grad_input: Any
    grad_weights: Any
    deviations: Any
    weights: Any
    mask: Tensor | None
    grads: Sequence[Tensor]


def gradients_in_pieces(backward: SumsBackward) -> tuple[Tensor | None, Tensor | None]:
    """Return the gradients of the input and of the weights, or None for one that is not needed."""
    job, groups, weights = backward.job, backward.groups, backward.weights
    on_cpu = groups.plan.route == "cpu"
    dim = _dim_to_cut(job)
    center, grads = _center_and_grads(backward, dim)

    grad_input = grad_weights = None
    if backward.needs_grad_input:
        grad_input = grads[0].new_empty(job.shape, dtype=job.dtype)
    # Weights that broadcast along the cut dim get a part of their gradient from every piece.
    accumulates = backward.needs_grad_weights and weights.shape[dim] != job.shape[dim]
    if backward.needs_grad_weights:
        allocate = weights.new_zeros if accumulates else weights.new_empty
        grad_weights = allocate(weights.shape, dtype=job.acc_dtype)

    for piece in _pieces(backward, dim, center, grads, grad_input, grad_weights):
        # The weights go first, since the input's gradient may overwrite the deviations.
        if grad_weights is not None:
            _write_weights_gradient(job, piece, accumulates, on_cpu)
        if grad_input is not None:
            _write_input_gradient(job, piece)
            if on_cpu:  # The piece is still in the cache.
                _clear_padding(piece.grad_input, piece.mask, on_cpu)
        del piece  # Its temporaries are freed before the next piece makes its own.
    if grad_input is not None and not on_cpu:  # One launch serves all pieces.
        grad_input = _clear_padding(grad_input, groups.mask(), on_cpu)
    return grad_input, grad_weights


def _dim_to_cut(job: Job) -> int:
    """Return the dim along which the tensors are cut into pieces."""
    if job.slots_shape is not None:
        return job.dims[0]
    return next((dim for dim, size in enumerate(job.shape) if size >= _MIN_CUT_SIZE), 0)


def _piece_count(backward: SumsBackward) -> int:
    """Return the number of pieces: enough to fit the CPU's cache, but few on an accelerator."""
    job = backward.job
    if backward.groups.plan.route == "cpu":
        return math.ceil(2 * job.numel / blocks.BLOCK_NUMEL)
    has_several_temporaries = job.slots_shape is not None or backward.weights is not None
    return _ACCELERATOR_PIECES if job.dtype in dtypes.HALVES and has_several_temporaries else 1


def _center_and_grads(backward: SumsBackward, dim: int) -> tuple[Tensor | None, Sequence[Tensor]]:
    """Return each group's center, if one must be subtracted, and the gradients of its sums.

    For segments, each tensor gets a spare slot along ``dim``, for the positions in no segment.
    """
    job, center, grads = backward.job, backward.center, backward.grads
    is_unweighted_half = job.dtype in dtypes.HALVES and backward.weights is None
    if job.terms is MOMENTS and is_unweighted_half and center is not None:
        # The gradient is `grad_sum + 2 * (input - center) * grad_squares`. Float32 has digits to
        # spare beside half precision, so the center can move into the constant term.
        grad_sum, grad_squares = grads
        grads = torch.addcmul(grad_sum, center, grad_squares, value=-2), grad_squares
        center = None
    center = None if center is None else tensors.to(center, job.acc_dtype)
    if job.slots_shape is not None:
        center = None if center is None else tensors.pad_one(center, (dim,))
        grads = [tensors.pad_one(grad, (dim,)) for grad in grads]
    return center, grads


def _pieces(
    backward: SumsBackward,
    dim: int,
    center: Tensor | None,
    grads: Sequence[Tensor],
    grad_input: Tensor | None,
    grad_weights: Tensor | None,
) -> Iterator[_Piece]:
    """Cut all tensors along ``dim``, and line each group's values up with each piece."""
    job, groups = backward.job, backward.groups
    size = job.shape[dim]
    piece_size = math.ceil(size / _piece_count(backward))
    per_position = grad_input, grad_weights, backward.input, backward.weights, groups.mask()
    # A padded batch's centers and gradients broadcast, so they are cut with the other tensors.
    # Those of segments are read at each piece's segment ids.
    per_group = (center, *grads) if job.slots_shape is None else (groups.slots(),)
    for parts in tensors.split_together((*per_position, *per_group), dim, size, piece_size):
        out_input, out_weights, input, weights, mask, *group_parts = parts
        if job.slots_shape is None:
            centers, *piece_grads = group_parts
        else:
            (slots,) = group_parts
            centers = None if center is None else scatter.gather(center, slots, dim)
            piece_grads = [scatter.gather(grad, slots, dim) for grad in grads]
        input = input if centers is None else input - centers
        yield _Piece(out_input, out_weights, input, weights, mask, piece_grads)


def _write_weights_gradient(job: Job, piece: _Piece, accumulates: bool, on_cpu: bool) -> None:
    """Write, or add, each term times the gradient of its sum to the weights' gradient."""
    terms = [piece.deviations]
    if job.terms is not None:
        terms = [function(piece.deviations) for function in job.terms.functions]
    (first_term, first_grad), *other_pairs = zip(terms, piece.grads, strict=True)
    products = first_term * first_grad
    for term, grad in other_pairs:
        products.addcmul_(term, grad)
    products = _clear_padding(products, piece.mask, on_cpu).sum_to_size(piece.weights.shape)
    if accumulates:
        piece.grad_weights.add_(products)
    else:
        piece.grad_weights.copy_(products)


def _write_input_gradient(job: Job, piece: _Piece) -> None:
    """Write one piece of the input's gradient, whose padding is still to be cleared."""
    out, deviations = piece.grad_input, piece.deviations
    if job.terms is None:
        (grad,) = piece.grads
        torch.mul(grad.expand(out.shape), piece.weights, out=out)
    elif piece.weights is None:
        job.terms.gradient(deviations, *piece.grads, out)
    else:
        torch.mul(job.terms.gradient(deviations, *piece.grads, deviations), piece.weights, out=out)


def _clear_padding(values: Tensor, mask: Tensor | None, on_cpu: bool) -> Tensor:
    """Return ``values`` with 0 in the padding. On the CPU, they are changed in place."""
    if on_cpu:
        return bitwise.fill_padding(values, mask, out=values)
    return values if mask is None else torch.where(mask, values, 0)
