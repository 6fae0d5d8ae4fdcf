"""Each pool's arithmetic, in terms of the few reductions that both routes provide.

Every function returns its values, with the pooled dims kept, and a mask of the rows that have an
answer, or None if all do. Other rows hold anything and pass no NaN to a gradient.
"""

from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from torchops import _bounds, _routes, _runtime, _shapes
from torchops._portable import pooling
from torchops._shapes import Dims


class Rows(NamedTuple):
    """A checked call. ``mask`` and ``weights`` have the input's rank."""

    input: Tensor
    mask: Tensor | None
    dims: Dims
    weights: Tensor | None
    # Whether the caller has a use for the mask of rows where those without an answer hold 0.
    flag_zeros: bool


Answer: TypeAlias = tuple[Tensor, Tensor | None]


def _sum(rows: Rows, center: Tensor | None = None, square: bool = False) -> Tensor:
    input, mask, dims, weights, _ = rows
    route = _routes.for_pool(input, mask, weights)
    return route.masked_sum(input, mask, dims, weights, center, square)


def _mass(rows: Rows) -> Tensor:
    """How many positions each row keeps, or the sum of their weights."""
    input, mask, dims, weights, _ = rows
    if weights is not None:
        terms = weights.to(pooling.sum_dtype(input.real if input.is_complex() else input, weights))
        if mask is not None:
            terms = torch.broadcast_tensors(terms, mask)[0]
        mass = _routes.for_pool(terms, mask).masked_sum(terms, mask, dims)
        return pooling.after_broadcast(mass, terms.shape, input.shape, dims)
    if mask is not None:
        return _routes.for_pool(mask, None).count(mask, input.shape, dims)
    return torch.full([1] * input.ndim, _positions(input, dims), device=input.device)


def _positions(input: Tensor, dims: Dims) -> int:
    return _shapes.product([input.shape[dim] for dim in dims])


def _any_kept(rows: Rows) -> Tensor | None:
    if rows.mask is None:
        return None
    return rows.mask.any(rows.dims, True)


def _only(rows: Rows, valid: Tensor) -> Rows:
    """Turn invalid rows into padding, so that a NaN in them cannot reach a gradient."""
    if _bounds.is_known_true(valid):
        return rows
    return Rows(rows.input, _bounds.both(rows.mask, valid), rows.dims, rows.weights, True)


def total(rows: Rows) -> Answer:
    return _sum(rows), _any_kept(rows) if rows.flag_zeros else None


def mean(rows: Rows) -> Answer:
    if rows.weights is not None:
        mass = _mass(rows)
        valid = mass != 0
        return _sum(_only(rows, valid)) / torch.where(valid, mass, 1), valid
    input, mask, dims, _, _ = rows
    if mask is None:
        if _routes.takes_plain_mean(input, dims):
            return input.mean(dims, True), None
        return _sum(rows) / _positions(input, dims), None
    values = _routes.for_pool(input, mask).masked_mean(input, mask, dims)
    return values, _any_kept(rows) if rows.flag_zeros else None


def _squared_deviations(rows: Rows, mass: Tensor) -> Tensor:
    """``sum(w * (x - mean) ** 2)``: exactly 0 for a constant row, and accurate far from 0."""
    input, mask, dims, weights, _ = rows
    if weights is None:
        pivot = first(Rows(input.detach(), mask, dims, None, False))[0]
    else:
        full = [input.shape[dim] for dim in dims]
        scale = weights.detach().expand(_shapes.resized(weights.shape, dims, full))
        scale = scale if mask is None else torch.broadcast_tensors(scale, mask)[0]
        heaviest = _routes.for_pool(scale, mask).winner(scale, mask, dims, True)
        pivot = pooling.pick(input.detach(), heaviest, dims)
    # An empty row's pivot is padding, and a row with an infinite one is NaN from any center.
    pivot = pivot.to(pooling.sum_dtype(input, weights))
    pivot = torch.where(pivot.isfinite(), pivot, 0)
    shift = _sum(rows, pivot) / mass
    center = (pivot + shift).detach()
    # What rounding took from the center. It carries the mean's gradient too.
    residual = (pivot - center) + shift
    return _sum(rows, center, square=True) - mass * residual * residual


def variance(rows: Rows, correction: float) -> Answer:
    input = rows.input
    parts = (input.real, input.imag) if input.is_complex() else (input,)
    mass = _mass(rows).to(pooling.sum_dtype(parts[0], rows.weights))
    valid = (mass != 0) & (mass > correction)
    _, mask, dims, weights, _ = _only(rows, valid)
    safe_mass = torch.where(valid, mass, 1)
    squares = [_squared_deviations(Rows(p, mask, dims, weights, True), safe_mass) for p in parts]
    return sum(squares[1:], squares[0]) / torch.where(valid, mass - correction, 1), valid


def deviation(rows: Rows, correction: float) -> Answer:
    values, valid = variance(rows, correction)
    flat = values == 0  # the square root's slope is infinite here
    return torch.where(flat, 0, torch.where(flat, 1, values).sqrt()), valid


def _extreme(rows: Rows, largest: bool) -> Answer:
    input, mask, dims, _, _ = rows
    route = _routes.for_pool(input, mask)
    if input.is_floating_point() and _runtime.may_need_grad(input):
        return pooling.pick(input, route.winner(input, mask, dims, largest), dims), _any_kept(rows)
    return route.extreme(input, mask, dims, largest), _any_kept(rows)


def maximum(rows: Rows) -> Answer:
    return _extreme(rows, largest=True)


def minimum(rows: Rows) -> Answer:
    return _extreme(rows, largest=False)


def _end(rows: Rows, last: bool) -> Answer:
    input, mask, dims, _, _ = rows
    if mask is None:
        for dim in dims:
            input = input.narrow(dim, input.shape[dim] - 1 if last else 0, 1)
        return input.clone(), None
    position = pooling.kept_end(mask, input.shape, dims, last)
    return pooling.pick(input, position, dims), _any_kept(rows)


def first(rows: Rows) -> Answer:
    return _end(rows, last=False)


def last(rows: Rows) -> Answer:
    return _end(rows, last=True)
