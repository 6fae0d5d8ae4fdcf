"""Batch normalisation over the kept positions, which ``nn.MaskedBatchNorm`` calls."""

import torch
from torch import Tensor

from torchops._core import arguments, tensors
from torchops._core.arguments import TensorLike
from torchops._core.public import public
from torchops._groups import dtypes
from torchops._groups.moments import SQUARE_UNITS, measure
from torchops._groups.selection import Selection, make_elementwise_groups
from torchops._groups.sharded import Across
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
    types = dtypes.of_scores(OP, input, None)
    channel = norm.checked_channel(OP, input, channels, channel_dim)
    keep = (
        mask if isinstance(mask, Across) else norm.checked_mask(OP, input, mask, lengths, channel)
    )
    for each in (weight, running_mean):
        if each is not None:
            arguments.check_same_device(OP, "the module", each, "input", input.device)
    dims = tuple([dim for dim in range(input.ndim) if dim != channel])
    groups, x, _ = make_elementwise_groups(OP, input, Selection(keep, dims, None, None), types)
    # Converted once, so that the parts of its gradient are added before they are rounded.
    x, shape = tensors.to(groups.fill(x), types.acc), groups.plan.reduced
    if not training and running_mean is not None and running_var is not None:
        mean, variance = running_mean.view(shape), running_var.view(shape)
    elif 0 in x.shape:
        mean = variance = x.new_ones(shape)
    else:
        groups = make_elementwise_groups(OP, x, Selection(keep, dims, None, None), types).groups
        found = measure(groups, x, None, groups.divisor(), SQUARE_UNITS)
        mean, variance = groups.reduce(x, "mean"), found.squares / groups.divisor()
        variance = variance if found.unit is None else variance / found.unit**2
        if (
            training
            and running_mean is not None
            and running_var is not None
            and batches is not None
        ):
            _update(running_mean, running_var, batches, mean, variance, groups.count(), momentum)
    scale = (tensors.to(variance, types.acc) + eps).rsqrt()
    if training or running_mean is None:
        mean, scale = groups.broadcast(mean), groups.broadcast(scale)
    result = (x - mean) * (scale if weight is None else scale * weight.view(shape))
    result = result if bias is None else result + bias.view(shape)
    return groups.fill(tensors.to(result, input.dtype))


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
