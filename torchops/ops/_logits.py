"""Log-probabilities of labels, straight from logits or from hidden states."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchops._core import arguments, bounds, masks, results, runtime, tensors
from torchops._core.arguments import Integer, TensorLike
from torchops._core.public import public
from torchops._core.shapes import Shape
from torchops._groups import dtypes
from torchops._groups.sharded import Across
from torchops._reduce import scoring
from torchops._reduce.labels import Wanted
from torchops._reduce.scoring import Given
from torchops._sharding import vocabulary


@results.with_entropy
@public(vocabulary.rule)
def gathering_log_softmax(
    logits: Tensor,
    labels: TensorLike,
    mask: TensorLike | None = None,
    *,
    ignore_index: Integer | None = None,
    temperature: float | TensorLike = 1.0,
    dtype: torch.dtype | None = None,
    return_entropy: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """The log-probability of each label, without building the log-softmax.

    ``result[b, t] = log_softmax(logits[b, t] / temperature)[labels[b, t]]``. The
    forward pass needs a small part of the logits' memory, whatever their strides, and the backward
    pass allocates the one gradient. Half precision is computed in float32.

    A label that is masked or ``ignore_index`` gives 0. A row with no other label may hold NaN, and
    gets a gradient of 0. A logit of -inf is ordinary; a row of nothing else gives -inf, with an
    entropy and a gradient of 0.

    Args:
        logits: Floating scores ``(*batch, V)``.
        labels: Integers ``(*batch)``, or ``(*batch, K)`` for several in each row. The result has
            their shape. One outside ``0..V - 1`` is an ``IndexError`` unless it is skipped.
        mask: ``(*batch)``, marking the rows that count.
        ignore_index: A label to skip, such as -100.
        temperature: A positive number, or a differentiable tensor that broadcasts to ``(*batch)``
            and is positive on the rows that count.
        dtype: The results' dtype: by default the logits', but at least float32.
        return_entropy: Whether to also return each row's entropy ``(*batch)``, which is
            differentiable, and 0 for a row whose labels are all skipped.

    Example:
        >>> logits = torch.tensor([[0.0, 0.0, -torch.inf], [torch.nan] * 3])
        >>> torchops.gathering_log_softmax(logits, [1, -100], ignore_index=-100)
        tensor([-0.6931,  0.0000])
    """
    op = "gathering_log_softmax"
    arguments.check_dense(op, "logits", logits)
    types = dtypes.of_scores(op, logits, dtypes.or_float32(logits, dtype), "logits")
    wanted = Wanted(types.acc, arguments.flag(op, "return_entropy", return_entropy))
    given = _checked(
        op, logits, logits.shape, _Labelled(labels, mask, ignore_index, temperature), wanted
    )
    return _score(given, wanted, types.result)


@results.with_entropy
@public(vocabulary.rule)
def linear_gathering_log_softmax(
    hidden: Tensor,
    weight: Tensor,
    labels: TensorLike,
    mask: TensorLike | None = None,
    *,
    bias: Tensor | None = None,
    ignore_index: Integer | None = None,
    temperature: float | TensorLike = 1.0,
    softcap: float | None = None,
    dtype: torch.dtype | None = None,
    return_entropy: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """:func:`gathering_log_softmax` of ``F.linear(hidden, weight, bias)``, without those logits.

    Only a block of them exists at a time, forward and backward, and under ``torch.compile`` too.
    The product runs as ``F.linear`` would, also under autocast. All after it is at least float32,
    and so is the sum over blocks of the weight's gradient. A row with no live label may hold NaN,
    which reaches no gradient. The arguments not listed are those of :func:`gathering_log_softmax`.

    Args:
        hidden: Floating states ``(*batch, H)``.
        weight: ``(V, H)``, as in ``torch.nn.Linear``. A frozen one costs no gradient.
        bias: ``(V,)``.
        softcap: If given, the logits first become ``softcap * tanh(logits / softcap)``.

    Example:
        >>> hidden, head = torch.zeros(2, 8), torch.nn.Linear(8, 4, bias=False)
        >>> torchops.linear_gathering_log_softmax(hidden, head.weight, [3, 0], [1, 0]).detach()
        tensor([-1.3863,  0.0000])
    """
    op = "linear_gathering_log_softmax"
    arguments.check_dense(op, "hidden", hidden)
    product = _checked_head(op, hidden, weight, bias)
    types = dtypes.of_scores(op, hidden, dtypes.or_float32(hidden, dtype), "hidden")
    wanted = Wanted(types.acc, arguments.flag(op, "return_entropy", return_entropy), False, product)
    cap = None
    if softcap is not None:
        cap = _positive(op, "softcap", softcap, hidden, types.acc, "For none, pass None.")
    shape = (*hidden.shape[:-1], weight.shape[0])
    call = _checked(op, hidden, shape, _Labelled(labels, mask, ignore_index, temperature), wanted)
    if weight.shape[0] == 0:  # no label is live, and one more class makes this case ordinary
        weight = tensors.with_spare(weight, (0,))
        bias = None if bias is None else tensors.with_spare(bias, (0,))
    given = call.given._replace(weight=weight, bias=bias, softcap=cap)
    return _score(call._replace(given=given), wanted, types.result)


def _checked_head(op: str, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> torch.dtype:
    """The dtype in which ``F.linear`` would multiply."""
    named = {"hidden": hidden, "weight": weight, **({} if bias is None else {"bias": bias})}
    lowered = runtime.is_autocasting(hidden) and hidden.dtype != torch.float64
    for name, each in named.items():
        if isinstance(each, torch.nn.Module) and name != "hidden":
            raise TypeError(
                f"{op}: {name} must be a tensor, but is {type(each).__name__}. Pass the module's "
                "parameters: head.weight, and bias=head.bias if it has one."
            )
        arguments.check_dense(op, name, each)
        dtypes.of_scores(op, each, None, name)
        arguments.check_same_device(op, name, each, "hidden", hidden.device)
        if not lowered or each.dtype == torch.float64:
            arguments.check_like(op, name, each, "hidden", hidden)
    if hidden.ndim == 0 or weight.ndim != 2 or weight.shape[1] != hidden.shape[-1]:
        turned = weight.ndim == 2 and weight.shape[:1] == hidden.shape[-1:]
        fix = "It looks transposed: pass weight.T." if turned else "Pass the output head's weight."
        raise ValueError(
            f"{op}: weight has shape {tuple(weight.shape)}, but hidden {tuple(hidden.shape)} needs "
            f"(V, H), where H is its last size. {fix}"
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(
            f"{op}: bias has shape {tuple(bias.shape)}, but weight {tuple(weight.shape)} needs "
            f"({weight.shape[0]},)."
        )
    return torch.get_autocast_dtype(hidden.device.type) if lowered else hidden.dtype


class _Labelled(NamedTuple):
    labels: TensorLike
    mask: Any  # or an Across, for a sharded vocabulary
    ignored: Integer | None
    temperature: float | TensorLike


class _Call(NamedTuple):
    given: Given
    live: Tensor | None  # for each label
    shape: Shape  # of the labels, as they were given
    across: Across | None


def _checked(op: str, input: Tensor, logits: Shape, labelled: _Labelled, wanted: Wanted) -> _Call:
    across = labelled.mask if isinstance(labelled.mask, Across) else None
    if across is not None:
        logits, labelled = (*logits[:-1], *across.sizes), labelled._replace(mask=across.mask)
    index, live, shape = _live_labels(op, logits, input.device, labelled)
    rows = None if live is None else live if live.shape[-1] == 1 else live.any(-1, True)
    temperature = _temperature(op, labelled.temperature, input, rows, wanted.dtype)
    if input.shape[-1] == 0 and op == "gathering_log_softmax":  # one logit makes this case ordinary
        input = tensors.with_spare(input, (input.ndim - 1,))
    return _Call(Given(input, temperature, None, None, index, rows), live, shape, across)


def _score(call: _Call, wanted: Wanted, dtype: torch.dtype) -> Tensor | tuple[Tensor, Tensor]:
    given, live, rows = call.given, call.live, call.given.live
    if call.across is None:
        found = scoring.score(given, wanted)
    else:
        found = vocabulary.score(given, wanted, call.across)
    log_probs = _as_result(found.log_probs, live, dtype, len(call.shape) < given.labels.ndim)
    if found.entropy is None:
        return log_probs
    return log_probs, _as_result(found.entropy, rows, dtype, True)


def _as_result(values: Tensor, keep: Tensor | None, dtype: torch.dtype, squeeze: bool) -> Tensor:
    """Return a new tensor and never a view, which would lose FSDP2's hooks when it is edited."""
    values = values.squeeze(-1) if squeeze else values
    if keep is None:
        return values.to(dtype, copy=True)
    return tensors.to(torch.where(keep.squeeze(-1) if squeeze else keep, values, 0), dtype)


def _positive(
    op: str, name: str, value: object, like: Tensor, dtype: torch.dtype, fix: str
) -> Tensor:
    number, info = arguments.real(op, name, value), torch.finfo(dtype)
    if not 0 < number < torch.inf:
        raise ValueError(f"{op}: {name} is {number}, but must be positive and finite. {fix}")
    if number < info.tiny * info.eps:
        number = info.tiny * info.eps
    elif number > info.max:
        number = info.max
    if runtime.is_compiled():  # a float stays an input of the graph only in arithmetic
        return like.new_ones([1] * like.ndim, dtype=dtype) * number
    return like.new_full([1] * like.ndim, number, dtype=dtype)


def _temperature(
    op: str, value: Any, input: Tensor, rows: Tensor | None, dtype: torch.dtype
) -> Tensor | None:
    fix = "For greedy decoding, take the argmax, and score it at a temperature of 1."
    if not isinstance(value, (Tensor, np.ndarray, list, tuple)):
        plain = arguments.real(op, "temperature", value) == 1
        return None if plain else _positive(op, "temperature", value, input, dtype, fix)
    given, batch = arguments.tensor(op, "temperature", value, empty=dtype), input.shape[:-1]
    if given.is_complex() or given.dtype == torch.bool:
        raise TypeError(f"{op}: temperature must hold real numbers, but is {given.dtype}.")
    rank, missing = given.ndim, len(batch) - given.ndim
    fits = missing >= 0 and all(
        [a == 1 or a == b for a, b in zip(given.shape, batch[missing:], strict=True)]
    )
    # A (B,) for (B, T) would broadcast along the samples whenever the two sizes happen to be equal.
    if not fits or (missing and rank and given.shape == batch[:rank] and given.numel() > 1):
        raise ValueError(
            f"{op}: temperature has shape {tuple(given.shape)}. Give it the rank of "
            f"{tuple(batch)}, with 1 where it is shared: temperature[:, None] is each sample's."
        )
    given = arguments.on_device(op, "temperature", tensors.to(given, dtype), input.device)
    given = given.view(*[1] * missing, *given.shape, 1)
    scale = given if rows is None else torch.where(rows, given, 1)
    rule = f"must be positive and finite on the rows that count. {fix}"
    bounds.require(
        (scale > 0) & (scale < torch.inf),
        f"{op}: temperature {rule}",
        lambda at: ValueError(
            f"{op}: temperature is {scale[tuple(at)].item()} for row {at[:-1]}, but {rule}"
        ),
    )
    return scale


def _with_shape(op: str, name: str, given: Tensor, logits: Shape, several: bool) -> Tensor:
    batch = tuple(logits[:-1])
    if given.shape == (0,) and len(batch) > 1 and batch[0] == 0:  # the empty list has no other dims
        return given.view(batch)
    if tuple(given.shape[: len(batch)]) == batch and given.ndim <= len(batch) + several:
        return given
    raise ValueError(
        f"{op}: {name} has shape {tuple(given.shape)}, but logits {tuple(logits)} need {batch}"
        f"{', or that and a last dim' * several}. For next-token labels, cut all alike: "
        f"logits[:, :-1] with {name}[:, 1:]."
    )


def _live_labels(
    op: str, logits: Shape, device: torch.device, labelled: _Labelled
) -> tuple[Tensor, Tensor | None, Shape]:
    """Checked labels ``(*batch, K)`` with 0 for those to skip, which are live, and their shape."""
    labels, mask, ignored, _ = labelled
    if len(logits) == 0:
        raise ValueError(f"{op}: logits is a scalar. It needs the shape (*batch, V).")
    given = _with_shape(op, "labels", arguments.positions(op, "labels", labels), logits, True)
    if not given.is_cpu:
        arguments.check_same_device(op, "labels", given, "logits", device)
    index, size = given if given.ndim == len(logits) else given.unsqueeze(-1), logits[-1]
    live = None
    if mask is not None:
        keep = _with_shape(op, "mask", masks.given(op, mask), logits, False)
        where = index.device if keep.is_cpu else device  # the host checks what it can
        index = arguments.on_device(op, "labels", index, where)
        live = masks.boolean(op, keep, where).unsqueeze(-1)
    if (skipped := arguments.ignored(op, ignored)) is not None:
        live = bounds.both(live, index != skipped)
    if index.shape[-1] == 0:
        live = torch.zeros_like(index, dtype=torch.bool)

    def complaint(at: list[int]) -> Exception:
        at = at[: given.ndim]
        value = int(given[tuple(at)])
        return IndexError(
            f"{op}: {bounds.subscript('labels', at)} is {value}, but logits {tuple(logits)} "
            f"have {size} classes. To skip it, pass ignore_index={value} or a mask."
        )

    summary = f"{op}: a label is out of range. To skip it, pass ignore_index or a mask."
    if size == 0:
        dropped = torch.zeros_like(index, dtype=torch.bool) if live is None else ~live
        bounds.require(dropped.expand_as(index), summary, complaint)
    index = index if live is None else torch.where(live, index, 0)
    index = bounds.require_range(index, runtime.longest([size - 1, 0]), summary, complaint)
    live = None if live is None else arguments.on_device(op, "mask", live, device)
    return arguments.on_device(op, "labels", index, device), live, given.shape
