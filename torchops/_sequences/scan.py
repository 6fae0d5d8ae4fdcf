"""``y[t] = x[t] + a[t] * y[t - 1]``, which running sums and products share. It doubles: after the
step of each distance, every place holds the terms of twice that many."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchops._core import accuracy, bounds, dtypes, opaque, runtime, tensors
from torchops._core.opaque import Tensors
from torchops._reduce.groups import Groups, Recurrence
from torchops._sequences.order import Order

# A graph that leaves PyTorch cannot be recorded again for a longer input, so it serves up to this.
_LONGEST_EXPORTED = 2**32


class _Steps(NamedTuple):
    dim: int
    distances: list[int]  # negative in reverse
    sign: int
    cuts: bool

    def backwards(self) -> "_Steps":
        return _Steps(self.dim, [-each for each in self.distances], -self.sign, self.cuts)


def _length(groups: Groups) -> int:
    """Spans have their own positions, and an empty input's segments a spare one."""
    plan = groups.plan
    return (groups.slots().shape if plan.segmented else plan.shape)[plan.dims[0]]


def _longest(groups: Groups) -> int:
    if groups.plan.route == "cpu" and groups.plan.segmented:
        return int(groups.count().max()) if groups.count().numel() else 0
    return _length(groups)


def _steps(dim: int, size: int, sign: int, cuts: bool) -> _Steps:
    """For the powers of two by which two of ``size`` positions may be apart."""
    distance, found = 1, []
    frozen = runtime.is_jit_tracing() or runtime.is_exporting()
    while distance < _LONGEST_EXPORTED:
        if runtime.is_surely(distance >= size) if frozen else distance >= size:
            break
        found.append(sign * distance)
        distance *= 2
    return _Steps(dim, found, sign, cuts)


def scan(groups: Groups, values: Tensor, recurrence: Recurrence) -> Tensor:
    plan, (dim,), (factors, reverse, initial, cuts) = groups.plan, groups.plan.dims, recurrence
    # Inductor takes long to compile a tensor's steps, and its CPU loops run them slowly.
    calls_eager = plan.route == "traced" and values.is_cpu and runtime.may_call_operator()
    sign = -1 if reverse else 1
    if isinstance(factors, Tensor) and initial is not None and not (cuts or plan.segmented):
        if calls_eager:
            return opaque.call("cumprod", [groups.fill(factors, 1)], (dim, sign))[0] * initial
        if plan.route == "cpu":
            products = _cumprod(groups.fill(factors, 1), dim, sign)
            # PyTorch's gradient divides, which goes wrong once a product has left the dtype.
            if not runtime.records_grad(products) or bounds.is_known_ordinary(products.detach()):
                return products * initial
    if initial is not None:
        values = values + carried_in(groups, recurrence, initial)
    if isinstance(factors, Tensor):
        factors = groups.fill(groups.spanning(factors))
    if not (isinstance(factors, Tensor) or factors != 1 or plan.segmented):
        return _cumsum(values, dim, reverse, plan.route)  # padding adds 0
    order = Order.of(groups)
    values, linked = order.arranged(values), order.linked(sign)
    if not isinstance(factors, Tensor):
        steps = _steps(dim, _longest(groups), sign, cuts)
        bounded = linked if plan.segmented else None
        return order.restored(_by_number(groups, values, factors, bounded, steps))
    if linked is None:
        every = groups.spanning(values.new_ones([1] * values.ndim, dtype=torch.bool))
        linked = tensors.shifted(every, sign, dim, 0)
    given = values, order.arranged(factors), linked
    if calls_eager:
        return order.restored(_by_operator(*given, _Steps(dim, [], sign, cuts)))
    return order.restored(_by_tensor(*given, _steps(dim, _longest(groups), sign, cuts)))


def carried_in(groups: Groups, recurrence: Recurrence, initial: Tensor) -> Tensor:
    """``factors * initial`` at each group's first position."""
    (dim,), shape, factors = groups.plan.dims, groups.plan.shape, recurrence.factors
    positions = tensors.steps(len(shape), dim, _length(groups), initial.device)
    first = groups.fill(positions == groups.broadcast(groups.end(recurrence.reverse)[0]))
    before = groups.broadcast(initial)
    if not isinstance(factors, Tensor):
        factors = before.new_full((), factors)
    factors = tensors.where(first, factors, 0)
    passes = first & (before.isfinite() | (factors != 0)) if recurrence.cuts else first
    return tensors.where(first, tensors.where(passes, before, 0) * factors, 0)


def factor_so_far(groups: Groups, values: Tensor, recurrence: Recurrence) -> Tensor:
    """By what an ``initial`` would be multiplied at each group's end. It is 0 or not finite only
    if one of the factors is."""
    factors, one = recurrence.factors, values.new_ones([1] * values.ndim)
    limits = torch.finfo(values.dtype) if dtypes.is_fractional(values.dtype) else None
    if not isinstance(factors, Tensor):
        if factors in (0, 1) or limits is None:
            return one * int(factors)
        powers = factors ** groups.count().to(accuracy.exact(torch.float32, one.device))
        return one * groups.broadcast(powers.to(dtypes.real(one.dtype)).clamp_min(limits.tiny))
    factors = groups.spanning(factors)
    products = groups.scan(torch.zeros_like(factors), recurrence._replace(initial=one))
    if limits is None:
        return products
    exact = groups.broadcast(groups.reduce((factors == 0) | ~factors.isfinite(), "sum") > 0)
    return torch.where(exact, products, products.nan_to_num() + (products == 0) * limits.tiny)


def _cumsum(values: Tensor, dim: int, reverse: bool, route: str) -> Tensor:
    values = values.flip(dim) if reverse else values
    if route == "cpu" or (route == "traced" and values.is_cpu) or dim == values.ndim - 1:
        sums = values.cumsum(dim)
    else:  # along any other dim, CUDA adds in sequence
        sums = values.movedim(dim, -1).cumsum(-1).movedim(-1, dim).contiguous()
    return sums.flip(dim) if reverse else sums


def _cumprod(factors: Tensor, dim: int, sign: int) -> Tensor:
    return factors.cumprod(dim) if sign > 0 else factors.flip(dim).cumprod(dim).flip(dim)


def _by_number(
    groups: Groups, values: Tensor, factor: float, linked: Tensor | None, steps: _Steps
) -> Tensor:
    tiny, power = torch.finfo(values.dtype).tiny if factor < 1 else 0, factor
    for by in steps.distances if factor > 0 else ():
        earlier = tensors.shifted(values, by, steps.dim, 0)
        if linked is not None:  # selected, since a factor of 0 would let NaN through
            earlier = groups.where(linked, earlier, 0)
            linked = linked & tensors.rolled(linked, by, steps.dim)
        if power < tiny:  # in three steps: a factor of 0 would turn inf into NaN
            root = max(factor ** (abs(by) / 3), tiny)
            values = torch.add(values, earlier * root * root, alpha=root)
        else:
            values = torch.add(values, earlier, alpha=power) if factor < 1 else values + earlier
        power = power * power
    return values


def _by_tensor(values: Tensor, factors: Tensor, linked: Tensor, steps: _Steps) -> Tensor:
    if runtime.route(values, factors, linked) != "traced":
        return _Solved.apply(values, factors, linked, steps)
    # The steps are linear in the values. Each round adds one order of the factors' derivatives,
    # through a term that is 0, so that they are right at zeros too.
    result = _solved(values, factors.detach(), linked, steps)
    if dtypes.is_fractional(factors.dtype) and runtime.may_need_grad(factors):
        finite = torch.where(factors.isfinite(), factors, 0)
        for _ in range(1 if runtime.may_call_operator() else 2):
            before = tensors.rolled(result, steps.sign, steps.dim)
            nothing = (finite - finite.detach()) * torch.where(
                linked & before.isfinite(), before, 0
            )
            result = _solved(values + nothing, factors.detach(), linked, steps)
    return result


def _solved(values: Tensor, factors: Tensor, linked: Tensor, steps: _Steps) -> Tensor:
    """A window's product is kept as a finite, positive size and a kind: a sign, 0, inf or NaN.

    So one that leaves the dtype makes no NaN of an inf or of a 0.
    """
    linked, kinds, sizes = linked & (factors != 0) if steps.cuts else linked, factors, None
    if dtypes.is_fractional(factors.dtype):
        sizes = tensors.to(
            factors.abs(), accuracy.exact(dtypes.real(factors.dtype), factors.device)
        )
        ordinary, limits = (sizes > 0) & (sizes < torch.inf), torch.finfo(sizes.dtype)
        kinds = torch.where(ordinary, factors.sgn(), factors)
        sizes = torch.where(ordinary, sizes, 1)
    for by in steps.distances:
        weights = tensors.where(linked, kinds if sizes is None else kinds * sizes, 0)
        earlier = tensors.where(linked, tensors.rolled(values, by, steps.dim), 0)
        values = tensors.to(values + weights * earlier, values.dtype)
        if by != steps.distances[-1]:
            linked = linked & tensors.rolled(linked, by, steps.dim)
            kinds = kinds * tensors.rolled(kinds, by, steps.dim)
            if sizes is not None:
                sizes = (sizes * tensors.rolled(sizes, by, steps.dim)).clamp(
                    limits.tiny, limits.max
                )
    return values


def _solved_if_finite(
    values: Tensor, factors: Tensor, linked: Tensor, steps: _Steps
) -> Tensor | None:
    """In three operators a step, for the usual factors within -1..1 and values that stay finite."""
    dim, size = steps.dim, values.shape[steps.dim]
    if not (values.is_floating_point() and runtime.route(values, factors) == "cpu"):
        return None
    products = torch.where(linked, factors, 0).double()
    if not -1 <= float(products.min()) <= float(products.max()) <= 1:
        return None
    spare, values, result = products.clone(), values.clone(), torch.empty_like(values)
    for by in steps.distances:
        late, early, count = max(by, 0), max(-by, 0), size - abs(by)
        weights, edge = products.narrow(dim, late, count), count if by < 0 else 0
        given = (
            values.narrow(dim, late, count),
            weights.to(values.dtype),
            values.narrow(dim, early, count),
        )
        torch.addcmul(*given, out=result.narrow(dim, late, count))
        result.narrow(dim, edge, abs(by)).copy_(values.narrow(dim, edge, abs(by)))
        torch.mul(weights, products.narrow(dim, early, count), out=spare.narrow(dim, late, count))
        values, result, products, spare = result, values, spare, products
    return values if bounds.is_known_true(values.sum().isfinite()) else None


def _solved_eagerly(values: Tensor, factors: Tensor, linked: Tensor, steps: _Steps) -> Tensor:
    result = _solved_if_finite(values, factors, linked, steps)
    return _solved(values, factors, linked, steps).detach() if result is None else result


def _gradients(
    solve: Callable[[Tensor, Tensor, Tensor, _Steps], Tensor],
    grad: Tensor,
    saved: Tensors,
    steps: _Steps,
) -> tuple[Tensor, Tensor | None]:
    """The values' is the same recurrence, backwards. The factors' needs the result saved."""
    factors, linked, result = saved
    later = [tensors.shifted(t, -steps.sign, steps.dim, 0) for t in (factors.conj(), linked)]
    total = solve(grad, later[0], later[1], steps.backwards())
    if result is None:
        return total, None
    before = tensors.rolled(result, steps.sign, steps.dim).conj()
    passes = linked & (before.isfinite() | (factors != 0)) if steps.cuts else linked
    products = total * torch.where(passes, before, 0)
    return total, (products if factors.is_complex() else products.real).sum_to_size(factors.shape)


class _Solved(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, factors: Tensor, linked: Tensor, steps: _Steps) -> Tensor:
        result, ctx.steps = _solved_eagerly(values, factors, linked, steps), steps
        ctx.save_for_backward(factors, linked, result if ctx.needs_input_grad[1] else None)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *_gradients(_by_tensor, grad, ctx.saved_tensors, ctx.steps), None, None


def _by_operator(values: Tensor, factors: Tensor, linked: Tensor, steps: _Steps) -> Tensor:
    """The distances are found as the graph runs, so it serves every length."""
    options = steps.dim, steps.sign, int(steps.cuts)
    return opaque.call("scan", (values, factors, linked), options)[0]


def _run_scan(given: Tensors, dim: int, sign: int, cuts: int) -> list[Tensor]:
    values, factors, linked = given
    steps = _steps(dim, values.shape[dim], sign, bool(cuts))
    return [_solved_eagerly(values, factors, linked, steps) if steps.distances else values.clone()]


def _scan_backward(
    given: Tensors, results: Tensors, grads: Tensors, needs: Tensors, dim: int, sign: int, cuts: int
) -> Tensors:
    saved = *given[1:], results[0] if needs[1] else None
    return _gradients(_by_operator, grads[0], saved, _Steps(dim, [], sign, bool(cuts)))


def _cumprod_backward(
    given: Tensors, results: Tensors, grads: Tensors, _: Tensors, dim: int, sign: int
) -> Tensors:
    saved = given[0], torch.ones_like(given[0], dtype=torch.bool), None
    total = _gradients(_by_operator, grads[0], saved, _Steps(dim, [], sign, False))[0]
    return [total * tensors.shifted(results[0], sign, dim, 1).conj()]


def _blank(given: Tensors, *_: int) -> list[Tensor]:
    return [given[0].new_empty(given[0].shape)]


opaque.ROUTINES["scan"] = opaque.Routine(_run_scan, _blank, _scan_backward)
opaque.ROUTINES["cumprod"] = opaque.Routine(
    lambda given, dim, sign: [_cumprod(given[0], dim, sign)], _blank, _cumprod_backward
)
