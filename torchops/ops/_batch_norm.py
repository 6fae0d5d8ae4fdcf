"""Batch normalisation over the kept positions, which ``nn.MaskedBatchNorm`` calls."""

import torch
from torch import Tensor

from torchops._core import arguments, dtype_rules, tensors
from torchops._core.arguments import TensorLike
from torchops._core.public import public
from torchops._groups.selection import Selection, make_elementwise_groups
from torchops._groups.sharded import Across
from torchops._pools.moments import FOR_VARIANCE, measure
from torchops._reduce.groups import Groups
from torchops._sharding import norm
from torchops._sharding.norm import OP


@public(norm.rule)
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
) -> Tensor:
    """The running statistics change last, and only if two or more positions are kept."""
    arguments.check_dense(OP, "input", input)
    types = dtype_rules.for_scores(OP, input, None)
    channel = norm.checked_channel(OP, input, channels, channel_dim)
    if not isinstance(mask, Across):
        mask = norm.checked_mask(OP, input, mask, lengths, channel)
    for each in (weight, running_mean):
        if each is not None:
            arguments.check_same_device(OP, "the module", each, "input", input.device)
    dims = tuple([dim for dim in range(input.ndim) if dim != channel])
    # Converted once, so that the parts of its gradient are added before they are rounded.
    wide, selection = tensors.to(input, types.acc), Selection(mask, dims, None, None)
    groups, x, _ = make_elementwise_groups(OP, wide, selection, types)
    x, shape = groups.fill(x), groups.plan.reduced
    if not training and running_mean is not None and running_var is not None:
        mean, scale = running_mean.view(shape), (running_var.view(shape).to(x.dtype) + eps).rsqrt()
    else:
        mean, variance = (x.new_ones(shape),) * 2 if 0 in x.shape else _moments(groups, x)
        if not (running_mean is None or running_var is None or batches is None or 0 in x.shape):
            _update(running_mean, running_var, batches, mean, variance, groups.count(), momentum)
        mean, scale = groups.broadcast(mean), groups.broadcast((variance + eps).rsqrt())
    scale = scale if weight is None else scale * weight.view(shape)
    result = (
        (x - mean) * scale if bias is None else torch.addcmul(bias.view(shape), x - mean, scale)
    )
    return groups.fill(tensors.to(result, input.dtype))


def _moments(groups: Groups, x: Tensor) -> tuple[Tensor, Tensor]:
    found = measure(groups, x, None, groups.divisor(), FOR_VARIANCE)
    variance = found.squares / groups.divisor()
    return groups.reduce(x, "mean"), variance if found.unit is None else variance / found.unit**2


def _update(
    means: Tensor,
    variances: Tensor,
    batches: Tensor,
    mean: Tensor,
    variance: Tensor,
    count: Tensor,
    momentum: float | None,
) -> None:
    count = count.flatten()[0]
    counted = count > 1
    batches.add_(counted)
    share = 1 / batches.clamp_min(1).to(mean.dtype) if momentum is None else momentum
    unbiased = variance.detach() * count / (count - 1).clamp_min(1)
    for old, new in ((means, mean.detach().flatten()), (variances, unbiased.flatten())):
        old.copy_(torch.where(counted, tensors.to(old, new.dtype) * (1 - share) + new * share, old))
