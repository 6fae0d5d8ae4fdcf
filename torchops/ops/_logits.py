"""Log-probabilities of labels, straight from logits."""

from typing import Any

import torch
from torch import Tensor

from torchops._core import arguments, bounds, masks, results, runtime, tensors
from torchops._core.arguments import Integer, TensorLike
from torchops._core.public import public
from torchops._core.shapes import Shape
from torchops._groups import dtypes
from torchops._reduce import scoring
from torchops._reduce.labels import Rows, Wanted


@results.with_entropy
@public()
def gathering_log_softmax(
    logits: Tensor,
    labels: TensorLike,
    mask: TensorLike | None = None,
    *,
    ignore_index: Integer | None = None,
    temperature: float = 1.0,
    dtype: torch.dtype | None = None,
    return_entropy: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """The log-probability of each label, without building the log-softmax.

    ``result[b, t] = log_softmax(logits[b, t] / temperature)[labels[b, t]]``. In eager mode the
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
        temperature: A positive number.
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
    scale = arguments.real(op, "temperature", temperature)
    if not 0 < scale < torch.inf:
        raise ValueError(
            f"{op}: temperature is {scale}, but must be positive and finite. For greedy decoding, "
            "take the argmax, and score it at a temperature of 1."
        )
    arguments.flag(op, "return_entropy", return_entropy)
    index, live, shape = _live_labels(op, logits, labels, mask, ignore_index)
    if logits.shape[-1] == 0:  # no label is live, and one more logit makes this case ordinary
        logits = tensors.with_spare(logits, (logits.ndim - 1,))
    rows = None if live is None else live if live.shape[-1] == 1 else live.any(-1, True)
    info = torch.finfo(types.acc)
    scale = min(max(scale, info.tiny * info.eps), info.max)
    divisor = None if scale == 1 else logits.new_full([1] * logits.ndim, scale, dtype=types.acc)
    found = scoring.score(Rows(logits, index, rows, divisor), Wanted(types.acc, return_entropy))
    assert found.log_probs is not None
    log_probs = found.log_probs if live is None else torch.where(live, found.log_probs, 0)
    log_probs = tensors.to(log_probs, types.result).reshape(shape)
    if found.entropy is None:
        return log_probs
    entropy = found.entropy.clone() if rows is None else torch.where(rows, found.entropy, 0)
    return log_probs, tensors.to(entropy, types.result).squeeze(-1)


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
    op: str, logits: Tensor, labels: Any, mask: Any, ignored: Any
) -> tuple[Tensor, Tensor | None, Shape]:
    """Checked labels ``(*batch, K)`` with 0 for those to skip, which are live, and their shape."""
    if logits.ndim == 0:
        raise ValueError(f"{op}: logits is a scalar. It needs the shape (*batch, V).")
    given = _with_shape(op, "labels", arguments.positions(op, "labels", labels), logits.shape, True)
    if not given.is_cpu:
        arguments.check_same_device(op, "labels", given, "logits", logits.device)
    index, size = given if given.ndim == logits.ndim else given.unsqueeze(-1), logits.shape[-1]
    live = None
    if mask is not None:
        keep = _with_shape(op, "mask", masks.given(op, mask), logits.shape, False)
        device = index.device if keep.is_cpu else logits.device  # the host checks what it can
        index = arguments.on_device(op, "labels", index, device)
        live = masks.boolean(op, keep, device).unsqueeze(-1)
    if (skipped := arguments.ignored(op, ignored)) is not None:
        live = bounds.both(live, index != skipped)
    if index.shape[-1] == 0:
        live = torch.zeros_like(index, dtype=torch.bool)

    def complaint(at: list[int]) -> Exception:
        at = at[: given.ndim]
        value = int(given[tuple(at)])
        return IndexError(
            f"{op}: {bounds.subscript('labels', at)} is {value}, but logits {tuple(logits.shape)} "
            f"have {size} classes. To skip it, pass ignore_index={value} or a mask."
        )

    summary = f"{op}: a label is out of range. To skip it, pass ignore_index or a mask."
    if size == 0:
        dropped = torch.zeros_like(index, dtype=torch.bool) if live is None else ~live
        bounds.require(dropped.expand_as(index), summary, complaint)
    index = index if live is None else torch.where(live, index, 0)
    index = bounds.require_range(index, runtime.longest([size - 1, 0]), summary, complaint)
    live = None if live is None else arguments.on_device(op, "mask", live, logits.device)
    return arguments.on_device(op, "labels", index, logits.device), live, given.shape
