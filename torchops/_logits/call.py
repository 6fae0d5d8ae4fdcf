"""Checks the arguments of the two public functions, scores the rows, and shapes the results.

A label is *skipped* if its row is masked or it equals ``ignore_index``. A row counts if at least
one of its labels is not skipped.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchops._core import arguments, bounds, dtype_rules, masks, runtime, tensors
from torchops._core.arguments import Integer, TensorLike
from torchops._core.shapes import Shape
from torchops._logits import scoring, sharded
from torchops._logits.rows import Operands, Options, Scores
from torchops._logits.sharded import VocabularyShard


class CommonArguments(NamedTuple):
    """The arguments that both public functions take, as the user passed them."""

    labels: TensorLike
    mask: TensorLike | None
    ignore_index: Integer | None
    temperature: float | TensorLike
    dtype: torch.dtype | None
    return_entropy: bool
    return_logsumexp: bool
    return_argmax: bool


class _Head(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    softcap: float | None
    matmul_dtype: torch.dtype


class _Labels(NamedTuple):
    values: Tensor  # These are (*batch, K), with 0 in place of each skipped label.
    keep: Tensor | None  # This marks the labels that are not skipped, and broadcasts to them.
    has_last_dim: bool  # It is False if the user passed (*batch).


def score_logits(
    logits: Tensor, common: CommonArguments, shard: VocabularyShard | None = None
) -> Tensor | tuple[Tensor, ...]:
    """Run ``gathering_log_softmax``. With ``shard``, the logits are those of its classes."""
    op = "gathering_log_softmax"
    arguments.check_dense(op, "logits", logits)
    return _score(op, logits, None, common, shard)


def score_hidden(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    softcap: float | None,
    common: CommonArguments,
    shard: VocabularyShard | None = None,
) -> Tensor | tuple[Tensor, ...]:
    """Run ``linear_gathering_log_softmax``. With ``shard``, the head is that of its classes."""
    op = "linear_gathering_log_softmax"
    arguments.check_dense(op, "hidden", hidden)
    head = _Head(weight, bias, softcap, _checked_head(op, hidden, weight, bias))
    return _score(op, hidden, head, common, shard)


def _score(
    op: str,
    input: Tensor,
    head: _Head | None,
    common: CommonArguments,
    shard: VocabularyShard | None,
) -> Tensor | tuple[Tensor, ...]:
    name = "logits" if head is None else "hidden"
    result_dtype, dtype = dtype_rules.for_scores(
        op, input, dtype_rules.or_float32(input, common.dtype), name
    )
    options = Options(
        dtype,
        matmul_dtype=dtype if head is None else head.matmul_dtype,
        with_entropy=arguments.flag(op, "return_entropy", common.return_entropy),
        with_log_total=arguments.flag(op, "return_logsumexp", common.return_logsumexp),
        with_argmax=arguments.flag(op, "return_argmax", common.return_argmax),
    )
    if input.ndim == 0:
        raise ValueError(f"{op}: logits is a scalar. It needs the shape (*batch, V).")
    classes = input.shape[-1] if head is None else head.weight.shape[0]
    logits_shape = (*input.shape[:-1], classes if shard is None else shard.total_size)
    labels = _checked_labels(op, logits_shape, input.device, common)
    row_mask = labels.keep
    if row_mask is not None and row_mask.shape[-1] != 1:
        row_mask = row_mask.any(-1, True)
    temperature = _checked_temperature(op, common.temperature, input, row_mask, dtype)

    operands = Operands(input, labels.values, row_mask, temperature)
    if head is not None:
        softcap, fix = head.softcap, "For none, pass None."
        cap = None if softcap is None else _positive(op, "softcap", softcap, input, dtype, fix)
        operands = operands._replace(weight=head.weight, bias=head.bias, softcap=cap)
    if classes == 0:
        operands = _with_one_class(operands)
    if shard is None:
        scores = scoring.score(operands, options)
    else:
        scores = sharded.score(operands, options, shard)

    results = [_as_result(scores.log_probs, labels.keep, result_dtype, not labels.has_last_dim)]
    if scores.entropy is not None:
        results.append(_as_result(scores.entropy, row_mask, result_dtype))
    if scores.log_total is not None:
        results.append(_as_result(_log_sum_exp(scores, operands, shard), row_mask, result_dtype))
    if scores.argmax is not None:
        results.append(_as_result(scores.argmax, row_mask, torch.int64, fill=-1))
    return results[0] if len(results) == 1 else tuple(results)


def _log_sum_exp(scores: Scores, operands: Operands, shard: VocabularyShard | None) -> Tensor:
    """Add back the peak that the kernels subtracted. An infinite peak is itself the result."""
    assert scores.log_total is not None
    is_infinite, shift = scores.peak.abs() == torch.inf, scores.peak
    if operands.temperature is not None:
        # An unused inf or NaN would still reach the temperature's gradient.
        is_used = ~is_infinite if operands.row_mask is None else operands.row_mask & ~is_infinite
        shift = torch.where(is_used, shift, 0) / operands.temperature
        shift = shift if shard is None else sharded.count_once(shift, shard)
    return torch.where(is_infinite, scores.peak, scores.log_total + shift)


def _with_one_class(operands: Operands) -> Operands:
    """Pad an empty vocabulary, so that the kernels need no special case. No label can name it."""
    if operands.weight is None:
        return operands._replace(
            input=tensors.with_spare(operands.input, (operands.input.ndim - 1,))
        )
    bias = None if operands.bias is None else tensors.with_spare(operands.bias, (0,))
    return operands._replace(weight=tensors.with_spare(operands.weight, (0,)), bias=bias)


def _as_result(
    values: Tensor, keep: Tensor | None, dtype: torch.dtype, squeeze: bool = True, fill: int = 0
) -> Tensor:
    """Return a new tensor and never a view, which would lose FSDP2's hooks when it is edited."""
    values = values.squeeze(-1) if squeeze else values
    if keep is None:
        return values.to(dtype, copy=True)
    return tensors.to(torch.where(keep.squeeze(-1) if squeeze else keep, values, fill), dtype)


def _checked_head(op: str, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> torch.dtype:
    """Check the head's tensors, and return the dtype in which ``F.linear`` would multiply."""
    named = {"hidden": hidden, "weight": weight, **({} if bias is None else {"bias": bias})}
    autocasts = runtime.is_autocasting(hidden) and hidden.dtype != torch.float64
    for name, tensor in named.items():
        if isinstance(tensor, torch.nn.Module) and name != "hidden":
            raise TypeError(
                f"{op}: {name} must be a tensor, but is {type(tensor).__name__}. Pass the module's "
                "parameters: head.weight, and bias=head.bias if it has one."
            )
        arguments.check_dense(op, name, tensor)
        dtype_rules.for_scores(op, tensor, None, name)
        arguments.check_same_device(op, name, tensor, "hidden", hidden.device)
        if not autocasts or tensor.dtype == torch.float64:
            arguments.check_like(op, name, tensor, "hidden", hidden)
    if hidden.ndim == 0 or weight.ndim != 2 or weight.shape[1] != hidden.shape[-1]:
        transposed = weight.ndim == 2 and weight.shape[:1] == hidden.shape[-1:]
        fix = (
            "It looks transposed: pass weight.T."
            if transposed
            else "Pass the output head's weight."
        )
        raise ValueError(
            f"{op}: weight has shape {tuple(weight.shape)}, but hidden {tuple(hidden.shape)} needs "
            f"(V, H), where H is its last size. {fix}"
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(
            f"{op}: bias has shape {tuple(bias.shape)}, but weight {tuple(weight.shape)} needs "
            f"({weight.shape[0]},)."
        )
    return torch.get_autocast_dtype(hidden.device.type) if autocasts else hidden.dtype


def _positive(
    op: str, name: str, value: object, like: Tensor, dtype: torch.dtype, fix: str
) -> Tensor:
    """Check a positive number, and return it as a tensor that broadcasts against ``like``."""
    number, info = arguments.real(op, name, value), torch.finfo(dtype)
    if not 0 < number < torch.inf:
        raise ValueError(f"{op}: {name} is {number}, but must be positive and finite. {fix}")
    if number < info.tiny * info.eps:
        number = info.tiny * info.eps
    elif number > info.max:
        number = info.max
    if runtime.is_compiled():  # Only in arithmetic does a float stay an input of the graph.
        return like.new_ones([1] * like.ndim, dtype=dtype) * number
    return like.new_full([1] * like.ndim, number, dtype=dtype)


def _checked_temperature(
    op: str, value: Any, input: Tensor, row_mask: Tensor | None, dtype: torch.dtype
) -> Tensor | None:
    """Return the temperature as ``(*batch, 1)``, with 1 on masked rows, or None for a plain 1."""
    fix = "For greedy decoding, take the argmax, and score it at a temperature of 1."
    if not isinstance(value, (Tensor, np.ndarray, list, tuple)):
        is_one = arguments.real(op, "temperature", value) == 1
        return None if is_one else _positive(op, "temperature", value, input, dtype, fix)
    temperature, batch = arguments.tensor(op, "temperature", value, empty=dtype), input.shape[:-1]
    if temperature.is_complex() or temperature.dtype == torch.bool:
        raise TypeError(f"{op}: temperature must hold real numbers, but is {temperature.dtype}.")
    rank, missing = temperature.ndim, len(batch) - temperature.ndim
    fits = missing >= 0 and all(
        [a == 1 or a == b for a, b in zip(temperature.shape, batch[missing:], strict=True)]
    )
    # A (B,) for (B, T) would broadcast along the samples whenever the two sizes happen to be equal.
    if not fits or (
        missing and rank and temperature.shape == batch[:rank] and temperature.numel() > 1
    ):
        raise ValueError(
            f"{op}: temperature has shape {tuple(temperature.shape)}. Give it the rank of "
            f"{tuple(batch)}, with 1 where it is shared: temperature[:, None] is each sample's."
        )
    temperature = arguments.on_device(
        op, "temperature", tensors.to(temperature, dtype), input.device
    )
    temperature = temperature.view(*[1] * missing, *temperature.shape, 1)
    temperature = temperature if row_mask is None else torch.where(row_mask, temperature, 1)
    rule = f"must be positive and finite on the rows that count. {fix}"
    bounds.require(
        (temperature > 0) & (temperature < torch.inf),
        f"{op}: temperature {rule}",
        lambda at: ValueError(
            f"{op}: temperature is {temperature[tuple(at)].item()} for row {at[:-1]}, but {rule}"
        ),
    )
    return temperature


def _with_batch_shape(
    op: str, name: str, tensor: Tensor, logits_shape: Shape, allow_last_dim: bool
) -> Tensor:
    """Check that ``tensor`` is ``(*batch)``, or ``(*batch, K)`` if that is allowed."""
    batch = tuple(logits_shape[:-1])
    if tensor.shape == (0,) and len(batch) > 1 and batch[0] == 0:  # An empty list has only one dim.
        return tensor.view(batch)
    if tuple(tensor.shape[: len(batch)]) == batch and tensor.ndim <= len(batch) + allow_last_dim:
        return tensor
    raise ValueError(
        f"{op}: {name} has shape {tuple(tensor.shape)}, but logits {logits_shape} need {batch}"
        f"{', or that and a last dim' * allow_last_dim}. For next-token labels, cut all alike: "
        f"logits[:, :-1] with {name}[:, 1:]."
    )


def _checked_labels(
    op: str, logits_shape: Shape, device: torch.device, common: CommonArguments
) -> _Labels:
    """Find the labels to skip, check the range of the others, and bring both to ``device``."""
    labels = arguments.positions(op, "labels", common.labels)
    labels = _with_batch_shape(op, "labels", labels, logits_shape, allow_last_dim=True)
    if not labels.is_cpu:
        arguments.check_same_device(op, "labels", labels, "logits", device)
    has_last_dim, classes = labels.ndim == len(logits_shape), logits_shape[-1]
    index, keep = labels if has_last_dim else labels.unsqueeze(-1), None
    if common.mask is not None:
        mask = masks.given(op, common.mask)
        mask = _with_batch_shape(op, "mask", mask, logits_shape, allow_last_dim=False)
        check_device = index.device if mask.is_cpu else device  # On the host, a check is free.
        index = arguments.on_device(op, "labels", index, check_device)
        keep = masks.boolean(op, mask, check_device).unsqueeze(-1)
    if (ignore_index := arguments.ignored(op, common.ignore_index)) is not None:
        keep = bounds.both(keep, index != ignore_index)
    if index.shape[-1] == 0:
        keep = torch.zeros_like(index, dtype=torch.bool)

    def complaint(at: list[int]) -> Exception:
        at = at[: labels.ndim]
        value = int(labels[tuple(at)])
        return IndexError(
            f"{op}: {bounds.subscript('labels', at)} is {value}, but logits {logits_shape} "
            f"have {classes} classes. To skip it, pass ignore_index={value} or a mask."
        )

    summary = f"{op}: a label is out of range. To skip it, pass ignore_index or a mask."
    if classes == 0:
        skipped = torch.zeros_like(index, dtype=torch.bool) if keep is None else ~keep
        bounds.require(skipped.expand_as(index), summary, complaint)
    index = index if keep is None else torch.where(keep, index, 0)
    index = bounds.require_range(index, runtime.longest([classes - 1, 0]), summary, complaint)
    keep = None if keep is None else arguments.on_device(op, "mask", keep, device)
    return _Labels(arguments.on_device(op, "labels", index, device), keep, has_last_dim)
