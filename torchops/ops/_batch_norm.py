"""Batch normalisation over the kept positions, which ``nn.MaskedBatchNorm`` calls."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from torchops._core import arguments, bounds, checks, dtype_rules, masks, runtime, shapes, tensors
from torchops._core.arguments import TensorLike
from torchops._core.kernels import Kernel, Table
from torchops._core.public import public
from torchops._core.shapes import Shape
from torchops._pools import moments
from torchops._pools.normalize import Epsilons, normalize
from torchops._reduce.custom_vjp import CustomVJP
from torchops._reduce.groups import Groups, GroupsPlan
from torchops.ops import _groupwise as groupwise
from torchops.ops._groupwise import Call, Selection

OP = "MaskedBatchNorm"
# PyTorch's CPU kernel multiplies before it subtracts the mean. That loses no more than a few bits
# if the mean is within this many standard deviations of 0.
_MAX_MEAN_IN_DEVIATIONS = 16


class _Normalized(NamedTuple):
    """A result, and the batch's own statistics, which have no gradient."""

    result: Tensor
    mean: Tensor
    unbiased_variance: Tensor


@public
def batch_norm(
    input: Tensor,
    mask: TensorLike | None,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    batches: Tensor | None,
    *,
    lengths: TensorLike | None = None,
    channels: int,
    channel_dim: int,
    training: bool,
    momentum: float | None,
    eps: float,
    process_group: Any = None,
) -> Tensor:
    """Normalise each channel, and in training update the running statistics.

    They change last, so a call that fails leaves them alone. ``batches`` is the module's
    ``num_batches_tracked``.
    """
    checks.check_dense(OP, "input", input)
    state = {"weight": weight, "bias": bias}
    state |= {"running_mean": running_mean, "running_var": running_var}
    has_statistics = running_mean is not None and running_var is not None
    written = {}
    if training and has_statistics:
        written = {"running_mean": running_mean, "running_var": running_var}
        written |= {} if batches is None else {"batches": batches}

    def plan_call() -> Call:
        for name, tensor in {**state, **written}.items():
            if tensor is not None:
                checks.check_same_device(OP, "the module", tensor, "input", input.device)
                if name in written:
                    checks.check_writable(OP, "the module", tensor)
        return _plan(input, mask, lengths, channels, channel_dim)

    if has_statistics and not training:
        return groupwise.run(plan_call(), partial(_by_running_statistics, eps), per_group=state)
    arithmetic = partial(_by_batch_statistics, eps, momentum)
    per_group = {"weight": weight, "bias": bias, **written}
    if process_group is None or not training:
        return groupwise.run(plan_call(), arithmetic, per_group=per_group, written=list(written))
    arithmetic = partial(arithmetic, **per_group)
    return groupwise.run_across_ranks(OP, process_group, input, plan_call, arithmetic)


def _plan(
    input: Tensor,
    mask: TensorLike | None,
    lengths: TensorLike | None,
    channels: int,
    channel_dim: int,
) -> Call:
    """Check the shapes. Each channel is one group, which spans all other dims."""
    types = dtype_rules.for_scores(OP, input, None)
    channel = arguments.static_int(arguments.integer(OP, "channel_dim", channel_dim))
    channel = channel + input.ndim if channel < 0 else channel
    if not 0 < channel < input.ndim or input.shape[channel] != channels:
        raise ValueError(
            f"{OP}: with channel_dim={channel_dim}, input {tuple(input.shape)} needs a batch dim "
            f"first, and {channels} channels in dim {channel_dim}. Make the module with "
            "channel_dim=1 if they follow the batch dim, or channel_dim=-1 if they are last."
        )
    dims = tuple([dim for dim in range(input.ndim) if dim != channel])
    if lengths is not None:
        if mask is not None or len(dims) == 1:
            raise ValueError(f"{OP}: lengths needs a dim to count along, and no mask beside it.")
        lengths = arguments.positions(OP, "lengths", lengths)
        columns = None if len(dims) == 2 and lengths.ndim < 2 else len(dims) - 1
        arguments.check_per_row(OP, "lengths", lengths.shape, input.shape[0], columns)
        if lengths.ndim < 2 and columns is not None:  # An empty list shows no columns.
            lengths = lengths.reshape(0, columns)
    elif mask is not None:
        mask = masks.as_tensor(OP, mask)
        _check_mask_shape(mask.shape, input.shape, channel)
    return groupwise.plan(OP, input, Selection(mask, dims, lengths, None), types)


def _check_mask_shape(mask: Shape, input: Shape, channel: int) -> None:
    """Check that the mask has the input's shape, without the channels or with 1 for them."""
    expected = list(input)
    expected[channel : channel + 1] = [1] if len(mask) == len(input) else []
    sizes = list(zip(mask, expected, strict=False))
    if len(mask) == len(expected) and all([size == 1 or size == full for size, full in sizes]):
        return
    if input[0] == 0 and tuple(mask) == (0,):  # An empty list shows no other dims.
        return
    without_channels = (*input[:channel], *input[channel + 1 :])
    advice = (
        f"Give it the input's shape without the channels, {without_channels}, or pass lengths=."
    )
    if tuple(mask) == tuple(input[:-1]):
        advice += " If the channels are last, make the module with channel_dim=-1."
    raise ValueError(f"{OP}: mask {tuple(mask)} does not fit input {tuple(input)}. {advice}")


def _channel_dim(plan: GroupsPlan) -> int:
    return sum(range(len(plan.shape))) - sum(plan.dims)


def _widened(plan: GroupsPlan, vector: Tensor | None) -> Tensor | None:
    """Return a parameter or a buffer in the dtype of sums."""
    return None if vector is None else tensors.to(vector, plan.acc_dtype)


def _lined_up(plan: GroupsPlan, vector: Tensor | None) -> Any:
    return None if vector is None else vector.view(plan.reduced_shape)


def _is_centered(mean: Tensor, variance: Tensor, eps: float) -> bool:
    """Return whether PyTorch's CPU kernel is accurate for these statistics."""
    limit = (variance + eps) * _MAX_MEAN_IN_DEVIATIONS**2
    return bounds.is_known_true((mean * mean < limit) & (limit < torch.inf))


def _by_batch_statistics(
    eps: float,
    momentum: float | None,
    groups: Groups,
    input: Tensor,
    *,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    batches: Tensor | None = None,
) -> Tensor:
    """Normalise by the kept positions' statistics, and update any running statistics in place."""
    plan = groups.plan
    weight, bias = _widened(plan, weight), _widened(plan, bias)
    if 0 in input.shape:  # The parameters stay in the autograd graph.
        result = input
        if weight is not None:
            result = _affine(groups, input, _lined_up(plan, weight), _lined_up(plan, bias))
        return tensors.nonlinear_empty(result, plan.result_dtype)
    result, mean, variance = _TRAINING.run(plan, groups, input, weight, bias, eps)
    if running_mean is None or running_var is None:
        return result

    is_counted = groups.count().reshape(()) > 1  # One position has no variance.
    share: Tensor | float = momentum or 0
    if batches is not None:
        batches.add_(is_counted)
        share = 1 / batches.clamp_min(1).to(mean.dtype) if momentum is None else momentum
    for running, latest in ((running_mean, mean), (running_var, variance)):
        updated = tensors.to(running, latest.dtype) * (1 - share) + latest * share
        running.copy_(torch.where(is_counted, updated, running))
    return result


def _train_on_groups(
    groups: Groups, input: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> _Normalized:
    plan, divisors = groups.plan, moments.divisors(groups, None, 0)
    result, measured = normalize(
        groups, input, divisors, Epsilons(eps), _lined_up(plan, weight), _lined_up(plan, bias)
    )
    mean = measured.center + measured.shift.detach()
    variance = measured.squares.detach() / (divisors.mass - 1).clamp_min(1)
    if measured.unit is not None:  # The unit's square may underflow.
        mean, variance = mean / measured.unit, variance / measured.unit / measured.unit
    return _Normalized(result, mean.flatten(), variance.flatten())


def _train_natively(
    groups: Groups, input: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> _Normalized:
    """Run PyTorch's kernel. With a momentum of 1, its running statistics are the batch's own."""
    if eps <= 0:
        return NotImplemented
    mean, variance = input.new_zeros(input.shape[1]), input.new_zeros(input.shape[1])
    result = functional.batch_norm(input, mean, variance, weight, bias, True, 1.0, eps)
    is_accurate = _is_centered(mean, variance, eps)
    return _Normalized(result, mean, variance) if is_accurate else NotImplemented


def _native_training_can(plan: GroupsPlan) -> bool:
    """Return whether PyTorch's CPU kernel is right for an input of this dtype and layout.

    It adds up in float64 only for contiguous channels-first input of full precision. Where a dim
    has size 1, its backward pass can mistake the gradient's layout.
    """
    rank = len(plan.shape)
    is_plain = plan.mask_shape is None and not plan.spans_ranks and plan.dtype == plan.acc_dtype
    is_contiguous = plan.strides[-1] == 1 and shapes.are_flat(plan.shape, plan.strides, range(rank))
    is_channels_first = _channel_dim(plan) == 1 and rank > 2
    return is_plain and is_contiguous and is_channels_first and 1 not in plan.shape


def _by_running_statistics(
    eps: float, groups: Groups, input: Tensor, **state: Tensor | None
) -> Tensor:
    state = {name: _widened(groups.plan, tensor) for name, tensor in state.items()}
    vectors = state["running_mean"], state["running_var"], state["weight"], state["bias"]
    for vector in vectors:
        groups = groups if vector is None else groups.for_operand(vector)
    return _EVALUATION.run(groups.plan, groups, input, *vectors, eps)


def _evaluate_on_groups(
    groups: Groups,
    input: Tensor,
    mean: Tensor,
    variance: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> Tensor:
    """Normalise the kept positions by a stored mean and variance."""
    scale = (variance + eps).rsqrt()
    scale = scale if weight is None else scale * weight
    mean, scale, bias = [_lined_up(groups.plan, vector) for vector in (mean, scale, bias)]
    if not runtime.may_need_grad(scale):  # With a frozen scale, autograd saves no large tensor.
        return _affine(groups, input - mean, scale, bias)
    # A CustomVJP saves its inputs, and an optimizer may change the bias before the backward pass.
    bias = None if bias is None else bias.clone()
    return _AFFINE_WITH_TRAINED_SCALE.apply(groups, input - mean, scale, bias)


def _affine(groups: Groups, values: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    """Return ``values * scale + bias`` in the result's dtype, with 0 in the padding."""
    result = values * scale if bias is None else torch.addcmul(bias, values, scale)
    return groups.clear_padding(tensors.to(result, groups.plan.result_dtype))


def _affine_backward(
    groups: Groups, grad: Tensor, values: Tensor, scale: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the gradients of ``_affine``, with only one new tensor of the input's size.

    The sums skip the padding. They cover this rank's positions, and DDP or DTensor adds them up.
    """
    this_rank = groups.local()
    products = values * grad
    grad_scale = this_rank.reduce(products, "sum")
    grad_bias = None if bias is None else this_rank.reduce(grad, "sum")
    grad_values = torch.mul(grad, scale, out=products)  # The products are no longer needed.
    return groups.clear_padding(grad_values), grad_scale, grad_bias


_AFFINE_WITH_TRAINED_SCALE = CustomVJP(
    # Autograd sums over the padding too, so without the fill a NaN there would reach the scale.
    reference=lambda groups, values, *vectors: _affine(groups, groups.fill(values), *vectors),
    forward=lambda *arguments: (_affine(*arguments), []),  # Backward needs only the inputs.
    backward=_affine_backward,
)


def _evaluate_natively(
    groups: Groups,
    input: Tensor,
    mean: Tensor,
    variance: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> Tensor:
    """Run PyTorch's kernel, if no gradient is needed and it is accurate for these statistics.

    Its backward pass can misread a strided gradient where a dim has size 1. It would also save the
    running statistics, which a later call in training overwrites.
    """
    needs_grad = any(map(runtime.records_grad, (input, mean, variance, weight, bias)))
    if needs_grad or eps <= 0 or not _is_centered(mean.detach(), variance.detach(), eps):
        return NotImplemented
    result = functional.batch_norm(input, mean, variance, weight, bias, False, 0.0, eps)
    return groups.clear_padding(result)


_TRAINING: Table[GroupsPlan] = Table(
    "batch norm",
    Kernel("native_batch_norm", _train_natively, can=_native_training_can),
    portable=_train_on_groups,
)
_EVALUATION: Table[GroupsPlan] = Table(
    "batch norm in eval",
    Kernel(
        "native_batch_norm",
        _evaluate_natively,
        can=lambda plan: _channel_dim(plan) == 1 and 0 not in plan.shape,
    ),
    portable=_evaluate_on_groups,
)
