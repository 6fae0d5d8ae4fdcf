"""Checks the arguments of the two public functions, scores the rows, and shapes the results.

``check_logits`` and ``check_hidden`` check all shapes and options, on the whole shapes of DTensors.
``line_up`` then checks the values of plain tensors, and makes the kernels' operands of them.

A label is *skipped* if its row is masked or it equals ``ignore_index``. A row counts if at least
one of its labels is not skipped.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchops._core import arguments, bounds, checks, dtype_rules, masks, runtime, symbolic, tensors
from torchops._core.arguments import Integer, TensorLike
from torchops._core.shapes import Shape
from torchops._logits import scoring
from torchops._logits.rows import Operands, Options, Scores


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


class Inputs(NamedTuple):
    """A call's tensors, whose shapes have been checked. Each is still on the user's device."""

    input: Tensor  # These are the logits, or the hidden states if there is a weight.
    weight: Tensor | None
    bias: Tensor | None
    labels: Tensor
    mask: Tensor | None
    temperature: Tensor | float | None  # None stands for a plain 1.


class ScorePlan(NamedTuple):
    """A call's checked options."""

    op: str
    classes: int  # This is the size of the whole vocabulary.
    options: Options
    result_dtype: torch.dtype
    ignore_index: int | None
    softcap: float | None


class LinedUp(NamedTuple):
    """The kernels' operands, and what is needed to shape their results."""

    operands: Operands  # Its labels are (*batch, K), with 0 in place of each skipped label.
    keep: Tensor | None  # This marks the labels that are not skipped, and broadcasts to them.
    labels_have_last_dim: bool  # It is False if the user passed (*batch).


class _Head(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    softcap: float | None
    matmul_dtype: torch.dtype


_GREEDY_ADVICE = "For greedy decoding, take the argmax, and score it at a temperature of 1."


def check_logits(logits: Tensor, common: CommonArguments) -> tuple[ScorePlan, Inputs]:
    """Check the shapes and options of ``gathering_log_softmax``."""
    op = "gathering_log_softmax"
    checks.check_dense(op, "logits", logits)
    return _check(op, logits, None, common)


def check_hidden(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    softcap: float | None,
    common: CommonArguments,
) -> tuple[ScorePlan, Inputs]:
    """Check the shapes and options of ``linear_gathering_log_softmax``."""
    op = "linear_gathering_log_softmax"
    checks.check_dense(op, "hidden", hidden)
    head = _Head(weight, bias, softcap, _checked_head(op, hidden, weight, bias))
    return _check(op, hidden, head, common)


def _check(
    op: str, input: Tensor, head: _Head | None, common: CommonArguments
) -> tuple[ScorePlan, Inputs]:
    """Check the arguments' shapes, dtypes and options, and return a plan and its tensors."""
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
    logits_shape = (*input.shape[:-1], classes)

    labels, mask = arguments.positions(op, "labels", common.labels), None
    labels = _with_batch_shape(op, "labels", labels, logits_shape, allow_last_dim=True)
    if not labels.is_cpu:
        checks.check_same_device(op, "labels", labels, "logits", input.device)
    if common.mask is not None:
        mask = masks.as_tensor(op, common.mask)
        mask = _with_batch_shape(op, "mask", mask, logits_shape, allow_last_dim=False)
    ignore_index = arguments.ignore_index(op, common.ignore_index)
    temperature = _checked_temperature(op, common.temperature, input.shape[:-1], dtype)

    weight, bias, softcap = (
        (None, None, None) if head is None else (head.weight, head.bias, head.softcap)
    )
    if softcap is not None:
        softcap = _positive(op, "softcap", softcap, dtype, "For none, pass None.")
    plan = ScorePlan(op, classes, options, result_dtype, ignore_index, softcap)
    return plan, Inputs(input, weight, bias, labels, mask, temperature)


def score(plan: ScorePlan, inputs: Inputs) -> Tensor | tuple[Tensor, ...]:
    """Run a checked call on plain tensors that hold the whole vocabulary."""
    lined_up = line_up(plan, inputs)
    return shape_results(plan, lined_up, scoring.score(lined_up.operands, plan.options))


def line_up(plan: ScorePlan, inputs: Inputs) -> LinedUp:
    """Check the values of plain tensors, which may hold only some of the classes."""
    input, weight, dtype = inputs.input, inputs.weight, plan.options.dtype
    labels, keep = _labels_in_range(plan, inputs)
    row_mask = keep if keep is None or keep.shape[-1] == 1 else keep.any(-1, True)
    temperature = inputs.temperature
    if isinstance(temperature, Tensor):
        temperature = _temperature_of_rows(plan.op, temperature, input, row_mask, dtype)
    elif temperature is not None:
        temperature = _as_tensor(temperature, input, dtype)

    operands = Operands(input, labels, row_mask, temperature)
    if weight is not None:
        softcap = None if plan.softcap is None else _as_tensor(plan.softcap, input, dtype)
        operands = operands._replace(weight=weight, bias=inputs.bias, softcap=softcap)
    if (input.shape[-1] if weight is None else weight.shape[0]) == 0:
        operands = _with_one_class(operands)
    return LinedUp(operands, keep, inputs.labels.ndim == input.ndim)


def shape_results(
    plan: ScorePlan,
    lined_up: LinedUp,
    scores: Scores,
    count_once: Callable[[Tensor], Tensor] | None = None,
) -> Tensor | tuple[Tensor, ...]:
    """Return the scores that were asked for, with 0 or -1 for what is skipped.

    Where ranks share out the vocabulary, ``count_once`` is applied to a term that all of them
    compute alike, so that its gradient is not counted once for each rank.
    """
    (operands, keep, labels_have_last_dim), dtype = lined_up, plan.result_dtype
    row_mask = operands.row_mask
    results = [_as_result(scores.log_probs, keep, dtype, not labels_have_last_dim)]
    if scores.entropy is not None:
        results.append(_as_result(scores.entropy, row_mask, dtype))
    if scores.log_total is not None:
        results.append(_as_result(_log_sum_exp(scores, operands, count_once), row_mask, dtype))
    if scores.argmax is not None:
        results.append(_as_result(scores.argmax, row_mask, torch.int64, fill=-1))
    return results[0] if len(results) == 1 else tuple(results)


def _log_sum_exp(
    scores: Scores, operands: Operands, count_once: Callable[[Tensor], Tensor] | None
) -> Tensor:
    """Add back the peak that the kernels subtracted. An infinite peak is itself the result."""
    assert scores.log_total is not None
    is_infinite, shift = scores.peak.abs() == torch.inf, scores.peak
    if operands.temperature is not None:
        # An unused inf or NaN would still reach the temperature's gradient.
        is_used = ~is_infinite if operands.row_mask is None else operands.row_mask & ~is_infinite
        shift = torch.where(is_used, shift, 0) / operands.temperature
        shift = shift if count_once is None else count_once(shift)
    return torch.where(is_infinite, scores.peak, scores.log_total + shift)


def _with_one_class(operands: Operands) -> Operands:
    """Pad an empty vocabulary, so that the kernels need no special case. No label can name it."""
    if operands.weight is None:
        return operands._replace(input=tensors.pad_one(operands.input, (operands.input.ndim - 1,)))
    bias = None if operands.bias is None else tensors.pad_one(operands.bias, (0,))
    return operands._replace(weight=tensors.pad_one(operands.weight, (0,)), bias=bias)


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
        checks.check_dense(op, name, tensor)
        dtype_rules.for_scores(op, tensor, None, name)
        checks.check_same_device(op, name, tensor, "hidden", hidden.device)
        if not autocasts or tensor.dtype == torch.float64:
            checks.check_like(op, name, tensor, "hidden", hidden)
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


def _positive(op: str, name: str, value: object, dtype: torch.dtype, fix: str) -> float:
    """Check a positive number, and return the nearest that ``dtype`` holds as finite and not 0."""
    number, info = arguments.real(op, name, value), torch.finfo(dtype)
    if not 0 < number < torch.inf:
        raise ValueError(f"{op}: {name} is {number}, but must be positive and finite. {fix}")
    if number < info.tiny * info.eps:
        number = info.tiny * info.eps
    elif number > info.max:
        number = info.max
    return number


def _as_tensor(number: float, like: Tensor, dtype: torch.dtype) -> Tensor:
    """Return ``number`` as a tensor that broadcasts against ``like``."""
    if runtime.in_torch_compile():  # Only in arithmetic does a float stay an input of the graph.
        return like.new_ones([1] * like.ndim, dtype=dtype) * number
    return like.new_full([1] * like.ndim, number, dtype=dtype)


def _checked_temperature(
    op: str, value: Any, batch: Shape, dtype: torch.dtype
) -> Tensor | float | None:
    """Return the temperature as a tensor that broadcasts to ``batch``, a number, or None for 1."""
    if not isinstance(value, (Tensor, np.ndarray, list, tuple)):
        is_one = arguments.real(op, "temperature", value) == 1
        return None if is_one else _positive(op, "temperature", value, dtype, _GREEDY_ADVICE)
    temperature = arguments.tensor(op, "temperature", value, empty=dtype)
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
    return temperature


def _temperature_of_rows(
    op: str, temperature: Tensor, input: Tensor, row_mask: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """Check the temperature's values, and return it as ``(*batch, 1)`` with 1 on masked rows."""
    missing = input.ndim - 1 - temperature.ndim
    temperature = arguments.to_device(
        op, "temperature", tensors.to(temperature, dtype), input.device
    )
    temperature = temperature.view(*[1] * missing, *temperature.shape, 1)
    temperature = temperature if row_mask is None else torch.where(row_mask, temperature, 1)
    rule = f"must be positive and finite on the rows that count. {_GREEDY_ADVICE}"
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
        return tensor.new_empty(batch)
    if tuple(tensor.shape[: len(batch)]) == batch and tensor.ndim <= len(batch) + allow_last_dim:
        return tensor
    raise ValueError(
        f"{op}: {name} has shape {tuple(tensor.shape)}, but logits {logits_shape} need {batch}"
        f"{', or that and a last dim' * allow_last_dim}. For next-token labels, cut all alike: "
        f"logits[:, :-1] with {name}[:, 1:]."
    )


def _labels_in_range(plan: ScorePlan, inputs: Inputs) -> tuple[Tensor, Tensor | None]:
    """Check the labels that are not skipped, and return all labels with a mask of those.

    Both are on the input's device. The labels are ``(*batch, K)``, with 0 for each skipped one.
    """
    op, classes, labels, mask = plan.op, plan.classes, inputs.labels, inputs.mask
    device, logits_shape = inputs.input.device, (*inputs.input.shape[:-1], classes)
    index, keep = labels if labels.ndim == len(logits_shape) else labels.unsqueeze(-1), None
    if mask is not None:
        check_device = index.device if mask.is_cpu else device  # On the host, a check is free.
        index = arguments.to_device(op, "labels", index, check_device)
        keep = masks.to_bool(op, mask, check_device).unsqueeze(-1)
    if plan.ignore_index is not None:
        keep = bounds.intersect_masks(keep, index != plan.ignore_index)
    if index.shape[-1] == 0:
        keep = torch.zeros_like(index, dtype=torch.bool)

    def make_error(at: list[int]) -> Exception:
        at = at[: labels.ndim]
        value = int(labels[tuple(at)])
        return IndexError(
            f"{op}: {bounds.subscript('labels', at)} is {value}, but logits {logits_shape} "
            f"have {classes} classes. To skip it, pass ignore_index={value} or a mask."
        )

    summary = f"{op}: a label is out of range. To skip it, pass ignore_index or a mask."
    if classes == 0:
        skipped = torch.zeros_like(index, dtype=torch.bool) if keep is None else ~keep
        bounds.require(skipped.expand_as(index), summary, make_error)
    index = index if keep is None else torch.where(keep, index, 0)
    index = bounds.require_range(index, symbolic.sym_max([classes - 1, 0]), summary, make_error)
    keep = None if keep is None else arguments.to_device(op, "mask", keep, device)
    return arguments.to_device(op, "labels", index, device), keep
