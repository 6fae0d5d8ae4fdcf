"""Running sums and products, and shifts, along each row's or segment's kept positions."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from torchops._core import arguments, dtype_rules, tensors
from torchops._core.arguments import Integer, Number, Scalar, TensorLike
from torchops._core.dtypes import INTEGERS, is_fractional, real
from torchops._core.public import public
from torchops._groups.segments import Segments
from torchops._groups.selection import factors
from torchops._reduce.groups import Groups, Plan
from torchops.ops import _groupwise as groupwise
from torchops.ops._groupwise import Selection

# A position plus a shift must fit in int64.
_FARTHEST_SHIFT = 2**62 - 1


@public()
def masked_cumsum(
    input: Tensor,
    mask: TensorLike | None = None,
    *,
    dim: Integer | None = None,
    lengths: TensorLike | None = None,
    segments: Segments | TensorLike | None = None,
    discount: float | TensorLike = 1.0,
    reverse: bool = False,
    initial: TensorLike | None = None,
    exclusive: bool = False,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """The running sum of each row's or segment's kept positions: returns, GAE, position ids.

    ``result[t] = input[t] + discount[t] * result[the kept position before t]``, and 0 where nothing
    is kept. Dropped positions are skipped, and cost no discount. No NaN, inf or rounding error
    crosses into another segment. Half precision is added up in float32; integers give int64.

    Args:
        input: A tensor of numbers.
        mask: Marks the data, and lines up as for :func:`global_avg_pool`.
        dim: One dim. By default 1, or 0 for a vector, or the segments' own.
        lengths: In place of ``mask``, for right padding.
        segments: :class:`Segments` other than spans, or ids.
        discount: A number from 0 to 1, or a differentiable tensor of any real numbers that lines up
            like a mask. At exactly 0 nothing crosses, not even NaN. An integer result takes none.
        reverse: Whether to run from the end, as returns do.
        initial: The result before each group's first kept position, or after its last in
            ``reverse``: a number, or a differentiable tensor shaped like a pool's result.
        exclusive: Whether each position gets the result before it, instead of its own.
        dtype: The result's dtype. Under autocast, half precision gives float32 by default.

    Example:
        >>> rewards = torch.tensor([[0.0, 9.0, 1.0, 2.0]])
        >>> torchops.masked_cumsum(rewards, [[1, 0, 1, 1]], discount=0.5, reverse=True)
        tensor([[1., 0., 2., 2.]])
    """
    op = "masked_cumsum"
    arguments.check_dense(op, "input", input)
    types = dtype_rules.for_sum(op, input, dtype_rules.under_autocast(input, dtype))
    factor = _checked_discount(op, discount, input, types.acc)
    arguments.flag(op, "reverse", reverse)
    arguments.flag(op, "exclusive", exclusive)
    selection = Selection(mask, groupwise.one_dim(op, dim), lengths, segments)
    per_step = factor if isinstance(factor, Tensor) else None
    call = groupwise.plan(op, input, selection, types, weights=per_step, weights_name="discount")
    start = _checked_initial(call.plan, initial, call.plan.acc_dtype, cast=True)
    arithmetic = partial(_cumsum, 1.0 if isinstance(factor, Tensor) else factor, reverse, exclusive)
    return groupwise.run(call, arithmetic, per_group={"initial": start})


def _cumsum(
    constant_discount: float,
    reverse: bool,
    exclusive: bool,
    groups: Groups,
    input: Tensor,
    *,
    initial: Tensor | Scalar | None,
    weights: Tensor | None = None,
) -> Tensor:
    """``weights`` are the discounts, if each step has its own."""
    acc_dtype, start = groups.plan.acc_dtype, _lined_up_initial(groups.plan, initial)
    if 0 in input.shape:
        return _empty_result(input, groups.plan.result_dtype, weights, start)

    if start is not None and not isinstance(start, Tensor):
        start = input.new_full([1] * input.ndim, start, dtype=acc_dtype)
    groups = groups if start is None else groups.beside(start)
    factor = constant_discount if weights is None else tensors.to(weights, real(acc_dtype))
    if exclusive:
        # Shifting before the scan keeps each group's last step, which no result depends on, out of
        # the gradients. The initial value becomes the first value.
        step, input = -1 if reverse else 1, tensors.to(input, acc_dtype)
        input, start = groups.shift(input, step, 0 if start is None else start), None
        if isinstance(factor, Tensor):
            factor = groups.shift(groups.spanning(factor), step, 0)
    values = tensors.to(groups.fill(input), acc_dtype)
    return _fresh_result(groups, groups.running_sum(values, factor, reverse, start))


def _fresh_result(groups: Groups, results: Tensor) -> Tensor:
    """Round a scan's results, and zero their padding.

    This always copies, since the results may be the input itself, or be saved for backward.
    """
    mask, dtype = groups.mask(), groups.plan.result_dtype
    return groups.fill(results.to(dtype, copy=mask is None))


def _empty_result(input: Tensor, dtype: torch.dtype, *others: Tensor | Scalar | None) -> Tensor:
    """Return the result for an input with no values. Every tensor stays in the autograd graph."""
    result = input.to(dtype, copy=True)
    for other in others:
        if isinstance(other, Tensor) and is_fractional(other.dtype):
            result = result + other.sum().to(dtype)
    return result


def _checked_discount(op: str, value: object, input: Tensor, dtype: torch.dtype) -> Tensor | float:
    """Return the discount as a number from 0 to 1, or as a floating tensor beside the input."""
    discount: Tensor | float
    if isinstance(value, (Tensor, np.ndarray, list, tuple)):
        tensor = arguments.tensor(op, "discount", value, empty=torch.float32)
        if tensor.dtype == torch.bool:
            raise TypeError(
                f"{op}: discount is bool. For flags that end an episode, pass gamma * ~done."
            )
        if tensor.dtype in INTEGERS:
            value = arguments.on_device(op, "discount", tensor, input.device).float()
        discount = factors(op, "discount", value, dtype, input.device)
    else:
        discount = arguments.real(op, "discount", value)
        if not 0 <= discount <= 1:
            raise ValueError(
                f"{op}: discount is {discount}, but a number must be within 0..1, such as 0.99. "
                "A tensor may hold any."
            )
    if dtype == torch.int64 and (isinstance(discount, Tensor) or discount < 1):
        raise TypeError(
            f"{op}: got a discount, but integers take none. Convert input with .float(), or pass "
            "dtype=torch.float32."
        )
    return discount


def _checked_initial(
    plan: Plan, value: TensorLike | None, dtype: torch.dtype, cast: bool
) -> Tensor | Scalar | None:
    """Return ``initial`` as None, a number, or a tensor with a value for each group.

    A tensor of a narrower kind than ``dtype`` is converted only if ``cast`` allows it.
    """
    op, (dim,), reduced = plan.op, plan.dims, plan.reduced
    if not isinstance(value, (Tensor, np.ndarray, list, tuple)):
        return None if value is None else arguments.number(op, "initial", value, dtype)
    tensor = arguments.tensor(op, "initial", value, empty=dtype)
    narrower = (
        is_fractional(tensor.dtype) <= is_fractional(dtype)
        and tensor.is_complex() <= dtype.is_complex
    )
    if tensor.dtype != dtype and not (narrower and (cast or not isinstance(value, Tensor))):
        raise TypeError(
            f"{op}: initial is {tensor.dtype}, but needs {dtype}. Convert it with .to(dtype)."
        )
    if not isinstance(value, Tensor):
        tensor = arguments.cast_numbers(op, "initial", tensor, dtype)
    tensor = arguments.on_device(op, "initial", tensors.to(tensor, dtype), plan.device)
    usual = reduced if plan.segmented else [*reduced[:dim], *reduced[dim + 1 :]]
    shape = list(tensor.shape) if tensor.ndim else [1] * len(reduced)
    shape = [*shape[:dim], 1, *shape[dim:]] if len(shape) == len(usual) < len(reduced) else shape
    if len(shape) != len(reduced) or any(
        [a != 1 and a != b for a, b in zip(shape, reduced, strict=True)]
    ):
        raise ValueError(
            f"{op}: initial has shape {tuple(tensor.shape)}, but needs one value for each group of "
            f"input {tuple(plan.shape)} along dim {dim}. Give it the shape {tuple(usual)}."
        )
    return tensor


def _lined_up_initial(plan: Plan, initial: Tensor | Scalar | None) -> Tensor | Scalar | None:
    """Give a checked tensor ``initial`` the input's rank."""
    if not isinstance(initial, Tensor) or initial.ndim == len(plan.shape):
        return initial
    return initial.unsqueeze(plan.dims[0]) if initial.ndim else initial.view([1] * len(plan.shape))


@public()
def masked_cumprod(
    input: Tensor,
    mask: TensorLike | None = None,
    *,
    dim: Integer | None = None,
    lengths: TensorLike | None = None,
    segments: Segments | TensorLike | None = None,
    reverse: bool = False,
    exclusive: bool = False,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """The running product of each row's or segment's kept positions, as for transmittance.

    ``result[t] = input[t] * result[the kept position before t]``, and 0 where nothing is kept.
    With ``exclusive``, a group's first position gets 1. The first and second derivatives are right
    at zeros. The arguments and the dtypes are those of :func:`masked_cumsum`.

    Example:
        >>> torchops.masked_cumprod(torch.tensor([2, 3, 9, 5]), [1, 1, 0, 1], exclusive=True)
        tensor([1, 2, 0, 6])
    """
    op = "masked_cumprod"
    arguments.check_dense(op, "input", input)
    types = dtype_rules.for_sum(op, input, dtype_rules.under_autocast(input, dtype))
    arguments.flag(op, "reverse", reverse)
    arguments.flag(op, "exclusive", exclusive)
    selection = Selection(mask, groupwise.one_dim(op, dim), lengths, segments)
    call = groupwise.plan(op, input, selection, types)
    return groupwise.run(call, partial(_cumprod, reverse, exclusive))


def _cumprod(reverse: bool, exclusive: bool, groups: Groups, input: Tensor) -> Tensor:
    if 0 in input.shape:
        return _empty_result(input, groups.plan.result_dtype)
    values = tensors.to(input, groups.plan.acc_dtype)
    if exclusive:  # Shifting before the scan keeps each group's last factor out of the gradient.
        values = groups.shift(values, -1 if reverse else 1, 1)
    return _fresh_result(groups, groups.running_product(values, reverse))


@public()
def masked_shift(
    input: Tensor,
    mask: TensorLike | None = None,
    *,
    by: Integer,
    dim: Integer | None = None,
    lengths: TensorLike | None = None,
    segments: Segments | TensorLike | None = None,
    fill_value: Number = 0,
    initial: TensorLike | None = None,
) -> Tensor:
    """Move each row's or segment's kept values along it: next-token labels, next values.

    Each kept position takes the value ``by`` kept places before it, or after it if ``by`` is
    negative. Nothing wraps: where there is no such place, the result is ``initial``, a number or a
    tensor of the input's dtype shaped like a pool's result. Without that, and where nothing is
    kept, it is ``fill_value``. ``input`` may have any dtype; the other arguments are those of
    :func:`masked_cumsum`.

    Example:
        >>> tokens = torch.tensor([5, 6, 7, 8, 9])
        >>> torchops.masked_shift(tokens, by=-1, segments=[0, 0, 0, 1, 1], fill_value=-100)
        tensor([   6,    7, -100,    9, -100])
    """
    op = "masked_shift"
    arguments.check_dense(op, "input", input)
    fill = arguments.number(op, "fill_value", fill_value, input.dtype)
    distance = arguments.integer(op, "by", by)
    if not -_FARTHEST_SHIFT <= distance <= _FARTHEST_SHIFT:
        raise ValueError(
            f"{op}: by is {distance}, but must be less than 2**62 in size. Any shift by at least "
            "the length of dim gives the same result."
        )
    selection = Selection(mask, groupwise.one_dim(op, dim), lengths, segments)
    call = groupwise.plan(op, input, selection, dtype_rules.unchanged(op, input))
    start = _checked_initial(call.plan, initial, input.dtype, cast=False)
    return groupwise.run(call, partial(_shift, distance, fill), per_group={"initial": start})


def _shift(
    distance: int, fill: Scalar, groups: Groups, input: Tensor, *, initial: Tensor | Scalar | None
) -> Tensor:
    start = _lined_up_initial(groups.plan, initial)
    if 0 in input.shape:
        return _empty_result(input, input.dtype, start)
    if start is None:
        return groups.shift(input, distance, fill)
    groups = groups.beside(start) if isinstance(start, Tensor) else groups
    return groups.fill(groups.shift(input, distance, start), fill)
