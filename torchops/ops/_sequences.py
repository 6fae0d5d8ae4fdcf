"""Running sums and products, and shifts, along each row's or segment's kept positions."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from torchops._core import arguments, checks, dtype_rules, tensors
from torchops._core.arguments import Integer, Number, Scalar, TensorLike
from torchops._core.dtypes import INTEGERS, is_fractional, real
from torchops._core.public import public
from torchops._groups.segments import Segments
from torchops._groups.selection import factors
from torchops._reduce.groups import Groups, GroupsPlan
from torchops.ops import _groupwise as groupwise
from torchops.ops._groupwise import Selection

# A position plus a shift must fit in int64.
_FARTHEST_SHIFT = 2**62 - 1


@public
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
    """Take the running sum along each row, skipping its padding.

    It computes returns, GAE and position ids. ``(B, T)`` gives ``(B, T)``, where
    ``result[b, t] = input[b, t] + discount[b, t] * result[b, u]``, and ``u`` is the kept position
    before ``t``.

    Padding costs no discount. No NaN, inf or rounding error crosses into another segment. Half
    precision is added up in float32.

    Args:
        input: The padded batch, such as ``(B, T)`` or ``(B, T, C)``. It holds numbers or bools.
        mask: ``True`` or 1 for data, and ``False`` or 0 for padding. Usually ``(B, T)``; see
            :ref:`masks` for other shapes. By default, every position is kept.
        dim: The one dim to add up along. By default it is 1, or 0 for a vector, or the dim that
            ``segments`` divide.
        lengths: In place of ``mask``, for right padding: how many positions each row keeps,
            ``(B,)``. Default: ``None``.
        segments: For a packed batch: each position's segment id, such as ``(N,)`` for ``(N, C)``,
            or a :class:`~torchops.Segments` other than spans. Each segment is added up apart. See
            :ref:`segments-concept`. Default: ``None``.
        discount: What the previous result is multiplied by. It is a number from 0 to 1, or a tensor
            of any real numbers that is shaped like a mask and may need a gradient. At exactly 0
            nothing crosses, not even NaN. An integer result takes no discount. Default: 1.0.
        reverse: Whether to run from the end, as returns do. Default: ``False``.
        initial: The result before each row's first kept position, or after its last with
            ``reverse``. It is a number, or a tensor that may need a gradient, with a value for each
            row or segment: ``(B,)`` for ``(B, T)``, or ``(S, C)`` for a packed ``(N, C)``. By
            default, the sum starts at 0.
        exclusive: Whether each position gets the result before it, in place of its own.
            Default: ``False``.
        dtype: The result's dtype. By default it is the input's, except that integers and bools give
            int64, and half precision gives float32 under autocast.

    Returns:
        The running sums, in the input's shape, with 0 in the padding.

    Example:
        >>> torchops.masked_cumsum(torch.tensor([[1, 2, 4], [1, 2, 9]]), lengths=[3, 2])
        tensor([[1, 3, 7],
                [1, 3, 0]])

        The discount applies once for each kept position, so a gap costs none:

        >>> rewards = torch.tensor([[0.0, 9.0, 1.0, 2.0]])
        >>> torchops.masked_cumsum(rewards, [[1, 0, 1, 1]], discount=0.5, reverse=True)
        tensor([[1., 0., 2., 2.]])
    """
    op = "masked_cumsum"
    checks.check_dense(op, "input", input)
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
        result = _empty_result(input, groups.plan.result_dtype, weights, start)
        return result if weights is None else tensors.nonlinear_empty(result, result.dtype)

    if start is not None and not isinstance(start, Tensor):
        start = input.new_full([1] * input.ndim, start, dtype=acc_dtype)
    groups = groups if start is None else groups.for_operand(start)
    factor = constant_discount if weights is None else tensors.to(weights, real(acc_dtype))
    if exclusive:
        # Shifting before the scan keeps each group's last step, which no result depends on, out of
        # the gradients. The initial value becomes the first value.
        step, input = -1 if reverse else 1, tensors.to(input, acc_dtype)
        input, start = groups.shift(input, step, 0 if start is None else start), None
        if isinstance(factor, Tensor):
            factor = groups.shift(groups.expand_to_positions(factor), step, 0)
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
            value = arguments.to_device(op, "discount", tensor, input.device).float()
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
    plan: GroupsPlan, value: TensorLike | None, dtype: torch.dtype, cast: bool
) -> Tensor | Scalar | None:
    """Return ``initial`` as None, a number, or a tensor with a value for each group.

    A tensor of a narrower kind than ``dtype`` is converted only if ``cast`` allows it.
    """
    op, (dim,), reduced = plan.op, plan.dims, plan.reduced_shape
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
    tensor = arguments.to_device(op, "initial", tensors.to(tensor, dtype), plan.device)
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


def _lined_up_initial(plan: GroupsPlan, initial: Tensor | Scalar | None) -> Tensor | Scalar | None:
    """Give a checked tensor ``initial`` the input's rank."""
    if not isinstance(initial, Tensor) or initial.ndim == len(plan.shape):
        return initial
    return initial.unsqueeze(plan.dims[0]) if initial.ndim else initial.view([1] * len(plan.shape))


@public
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
    """Take the running product along each row, skipping its padding.

    It computes transmittance, for example. ``(B, T)`` gives ``(B, T)``, where
    ``result[b, t] = input[b, t] * result[b, u]``, and ``u`` is the kept position before ``t``.

    The first and second derivatives are right at zeros too. Half precision is multiplied in
    float32.

    Args:
        input: The padded batch, such as ``(B, T)`` or ``(B, T, C)``. It holds numbers or bools.
        mask: ``True`` or 1 for data, and ``False`` or 0 for padding. Usually ``(B, T)``; see
            :ref:`masks` for other shapes. By default, every position is kept.
        dim: The one dim to multiply along. By default it is 1, or 0 for a vector, or the dim that
            ``segments`` divide.
        lengths: In place of ``mask``, for right padding: how many positions each row keeps,
            ``(B,)``. Default: ``None``.
        segments: For a packed batch: each position's segment id, such as ``(N,)`` for ``(N, C)``,
            or a :class:`~torchops.Segments` other than spans. Each segment is multiplied apart. See
            :ref:`segments-concept`. Default: ``None``.
        reverse: Whether to run from the end. Default: ``False``.
        exclusive: Whether each position gets the result before it, in place of its own. The first
            kept position then gets 1. Default: ``False``.
        dtype: The result's dtype. By default it is the input's, except that integers and bools give
            int64, and half precision gives float32 under autocast.

    Returns:
        The running products, in the input's shape, with 0 in the padding.

    Example:
        >>> x, mask = torch.tensor([[2, 3, 9, 5]]), [[1, 1, 0, 1]]
        >>> torchops.masked_cumprod(x, mask)
        tensor([[ 2,  6,  0, 30]])
        >>> torchops.masked_cumprod(x, mask, exclusive=True)
        tensor([[1, 2, 0, 6]])
    """
    op = "masked_cumprod"
    checks.check_dense(op, "input", input)
    types = dtype_rules.for_sum(op, input, dtype_rules.under_autocast(input, dtype))
    arguments.flag(op, "reverse", reverse)
    arguments.flag(op, "exclusive", exclusive)
    selection = Selection(mask, groupwise.one_dim(op, dim), lengths, segments)
    call = groupwise.plan(op, input, selection, types)
    return groupwise.run(call, partial(_cumprod, reverse, exclusive))


def _cumprod(reverse: bool, exclusive: bool, groups: Groups, input: Tensor) -> Tensor:
    if 0 in input.shape:
        return tensors.nonlinear_empty(input, groups.plan.result_dtype)
    values = tensors.to(input, groups.plan.acc_dtype)
    if exclusive:  # Shifting before the scan keeps each group's last factor out of the gradient.
        values = groups.shift(values, -1 if reverse else 1, 1)
    return _fresh_result(groups, groups.running_product(values, reverse))


@public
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
    """Move the values of each row along it, skipping its padding.

    It makes next-token labels and next-step values. ``(B, T)`` gives ``(B, T)``, where
    ``result[b, t] = input[b, u]``, and ``u`` is ``by`` kept positions before ``t``. Nothing wraps
    around.

    Args:
        input: The padded batch, such as ``(B, T)`` or ``(B, T, C)``. It may have any dtype.
        mask: ``True`` or 1 for data, and ``False`` or 0 for padding. Usually ``(B, T)``; see
            :ref:`masks` for other shapes. By default, every position is kept.
        by: How many kept positions to move each value towards the end. A negative number moves it
            towards the start.
        dim: The one dim to shift along. By default it is 1, or 0 for a vector, or the dim that
            ``segments`` divide.
        lengths: In place of ``mask``, for right padding: how many positions each row keeps,
            ``(B,)``. Default: ``None``.
        segments: For a packed batch: each position's segment id, such as ``(N,)`` for ``(N, C)``,
            or a :class:`~torchops.Segments` other than spans. Each segment is shifted apart. See
            :ref:`segments-concept`. Default: ``None``.
        fill_value: The result in the padding and, without ``initial``, where no value moves in.
            Default: 0.
        initial: The result where no value moves in. It is a number, or a tensor of the input's
            dtype with a value for each row or segment: ``(B,)`` for ``(B, T)``, or ``(S, C)`` for a
            packed ``(N, C)``. By default it is ``fill_value``.

    Returns:
        The shifted values, in the input's shape and dtype.

    Example:
        >>> torchops.masked_shift(torch.tensor([[5, 6, 7, 9]]), by=1, lengths=[3])
        tensor([[0, 5, 6, 0]])

        No label crosses into another segment:

        >>> tokens = torch.tensor([5, 6, 7, 8, 9])
        >>> torchops.masked_shift(tokens, by=-1, segments=[0, 0, 0, 1, 1], fill_value=-100)
        tensor([   6,    7, -100,    9, -100])
    """
    op = "masked_shift"
    checks.check_dense(op, "input", input)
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
    groups = groups.for_operand(start) if isinstance(start, Tensor) else groups
    return groups.fill(groups.shift(input, distance, start), fill)
