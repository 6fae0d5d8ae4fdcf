"""The shape rules of masked batch norm, plain and sharded."""

from functools import partial

from torch import Tensor

from torchops._core import arguments, masks
from torchops._core.arguments import TensorLike
from torchops._core.shapes import Dims
from torchops._core.sharded import Arguments, Function, Layout
from torchops._core.split import Labels, Split
from torchops._sharding import parts

OP = "MaskedBatchNorm"
_STATE = "running_mean", "running_var", "batches"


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
    labels = range(given["input"].ndim)
    channel = checked_channel(OP, given["input"], given["channels"], given["channel_dim"])
    dims = tuple([dim for dim in labels if dim != channel])
    for name in [name for name in ("mask", "lengths") if given[name] is not None]:
        given[name] = arguments.tensor(OP, name, given[name])
    named: dict[str, Labels] = {"input": labels, "mask": dims, "lengths": [0], "batches": ()}
    named |= {name: [channel] for name in ("weight", "bias", *_STATE[:2])}
    written = [name for name in _STATE if given["training"] and given[name] is not None]
    return Layout(named, [labels], partial(_run, dims, channel), tuple(written))


def _run(dims: Dims, channel: int, function: Function, own: Arguments, split: Split) -> Tensor:
    input, mask, lengths, ranks = own["input"], own["mask"], own["lengths"], split.ranks(*dims)
    own["channels"] = input.shape[channel]
    if not split.splits(*dims):
        return function(**own)
    if mask is not None:
        mask = parts.lined_up(OP, input, mask, dims, ranks)
    elif lengths is not None:
        ends = arguments.positions(OP, "lengths", lengths)
        mask = ranks.together(
            OP, input, partial(parts.mask_of_lengths, OP, input, ends, 0, dims[1:], split)
        )
    return parts.call(function, own, dims, parts.across(mask, dims, split), elementwise=True)
