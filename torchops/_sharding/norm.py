"""The shape rule of masked batch norm, which its sharding needs too."""

from torch import Tensor

from torchops._core import arguments, masks
from torchops._core.arguments import TensorLike
from torchops._core.sharded import Arguments, Layout


def checked_channel(op: str, input: Tensor, channels: int, channel_dim: int) -> int:
    channel = arguments.dim(op, channel_dim, input.shape)
    if input.ndim < 2 or channel == 0 or input.shape[channel] != channels:
        raise ValueError(
            f"{op}: input {tuple(input.shape)} needs a batch dim first, and {channels} channels in "
            f"dim {channel_dim}. If they are last, make the module with channel_dim=-1."
        )
    return channel


def checked_mask(
    op: str, input: Tensor, mask: TensorLike | None, lengths: TensorLike | None, channel: int
) -> Tensor | None:
    """The mask, or that of ``lengths``, with the input's rank."""
    rows, *sizes = [size for dim, size in enumerate(input.shape) if dim != channel]
    if lengths is not None:
        if mask is not None or not sizes:
            raise ValueError(f"{op}: lengths needs a dim to count along, and no mask beside it.")
        ends = arguments.positions(op, "lengths", lengths)
        flat = len(sizes) == 1 and ends.ndim < 2
        arguments.check_per_row(op, "lengths", ends.shape, rows, None if flat else len(sizes))
        ends = ends.flatten() if flat else ends.reshape(ends.shape[0], len(sizes))
        each = [masks.check_lengths(op, ends, n, None if flat else k) for k, n in enumerate(sizes)]
        each = [arguments.on_device(op, "lengths", column, input.device) for column in each]
        return masks.from_lengths(each, sizes).unsqueeze(channel)
    given = None if mask is None else masks.given(op, mask)
    if given is not None and given.ndim != input.ndim - 1:
        raise ValueError(
            f"{op}: mask has shape {tuple(given.shape)}. Give it the shape of input "
            f"{tuple(input.shape)} without the channels, {(rows, *sizes)}, or pass lengths=."
        )
    return None if given is None else given.unsqueeze(channel)


def rule(op: str, given: Arguments) -> Layout:
    op, input = "MaskedBatchNorm", given["input"]
    channel = checked_channel(op, input, given["channels"], given["channel_dim"])
    labels = [None if dim == channel else dim for dim in range(input.ndim)]
    return Layout({"input": labels}, [labels])
