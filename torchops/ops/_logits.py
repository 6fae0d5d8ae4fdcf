"""Log-probabilities of labels, straight from logits or from hidden states.

Each function's overloads tell type checkers that every ``return_`` flag which is ``True`` adds a
tensor to the result. A flag whose value is only known at run time gives ``Any``.
"""

from typing import Any, Literal, TypeAlias, overload

import torch
from torch import Tensor

from torchops._core.arguments import Integer, TensorLike
from torchops._core.dtensors import is_dtensor
from torchops._core.public import public
from torchops._logits import call
from torchops._sharding import vocabulary

Yes: TypeAlias = Literal[True]
No: TypeAlias = Literal[False]


# fmt: off
@overload
def gathering_log_softmax(
    logits: Tensor, labels: TensorLike, mask: TensorLike | None = None, *,
    ignore_index: Integer | None = None, temperature: float | TensorLike = 1.0,
    dtype: torch.dtype | None = None,
    return_entropy: No = False, return_logsumexp: No = False, return_argmax: No = False,
) -> Tensor: ...
@overload
def gathering_log_softmax(
    logits: Tensor, labels: TensorLike, mask: TensorLike | None = None, *,
    ignore_index: Integer | None = None, temperature: float | TensorLike = 1.0,
    dtype: torch.dtype | None = None,
    return_entropy: Yes, return_logsumexp: No = False, return_argmax: No = False,
) -> tuple[Tensor, Tensor]: ...
@overload
def gathering_log_softmax(
    logits: Tensor, labels: TensorLike, mask: TensorLike | None = None, *,
    ignore_index: Integer | None = None, temperature: float | TensorLike = 1.0,
    dtype: torch.dtype | None = None,
    return_entropy: No = False, return_logsumexp: Yes, return_argmax: No = False,
) -> tuple[Tensor, Tensor]: ...
@overload
def gathering_log_softmax(
    logits: Tensor, labels: TensorLike, mask: TensorLike | None = None, *,
    ignore_index: Integer | None = None, temperature: float | TensorLike = 1.0,
    dtype: torch.dtype | None = None,
    return_entropy: No = False, return_logsumexp: No = False, return_argmax: Yes,
) -> tuple[Tensor, Tensor]: ...
@overload
def gathering_log_softmax(
    logits: Tensor, labels: TensorLike, mask: TensorLike | None = None, *,
    ignore_index: Integer | None = None, temperature: float | TensorLike = 1.0,
    dtype: torch.dtype | None = None,
    return_entropy: Yes, return_logsumexp: Yes, return_argmax: No = False,
) -> tuple[Tensor, Tensor, Tensor]: ...
@overload
def gathering_log_softmax(
    logits: Tensor, labels: TensorLike, mask: TensorLike | None = None, *,
    ignore_index: Integer | None = None, temperature: float | TensorLike = 1.0,
    dtype: torch.dtype | None = None,
    return_entropy: Yes, return_logsumexp: No = False, return_argmax: Yes,
) -> tuple[Tensor, Tensor, Tensor]: ...
@overload
def gathering_log_softmax(
    logits: Tensor, labels: TensorLike, mask: TensorLike | None = None, *,
    ignore_index: Integer | None = None, temperature: float | TensorLike = 1.0,
    dtype: torch.dtype | None = None,
    return_entropy: No = False, return_logsumexp: Yes, return_argmax: Yes,
) -> tuple[Tensor, Tensor, Tensor]: ...
@overload
def gathering_log_softmax(
    logits: Tensor, labels: TensorLike, mask: TensorLike | None = None, *,
    ignore_index: Integer | None = None, temperature: float | TensorLike = 1.0,
    dtype: torch.dtype | None = None,
    return_entropy: Yes, return_logsumexp: Yes, return_argmax: Yes,
) -> tuple[Tensor, Tensor, Tensor, Tensor]: ...
@overload
def gathering_log_softmax(
    logits: Tensor, labels: TensorLike, mask: TensorLike | None = None, *,
    ignore_index: Integer | None = None, temperature: float | TensorLike = 1.0,
    dtype: torch.dtype | None = None,
    return_entropy: bool = False, return_logsumexp: bool = False, return_argmax: bool = False,
) -> Any: ...
# fmt: on
@public
def gathering_log_softmax(
    logits: Tensor,
    labels: TensorLike,
    mask: TensorLike | None = None,
    *,
    ignore_index: Integer | None = None,
    temperature: float | TensorLike = 1.0,
    dtype: torch.dtype | None = None,
    return_entropy: bool = False,
    return_logsumexp: bool = False,
    return_argmax: bool = False,
) -> Tensor | tuple[Tensor, ...]:
    """Return the log-probability of each label, without building the log-softmax.

    Logits ``(B, T, V)`` and labels ``(B, T)`` give ``(B, T)``, where
    ``result[b, t] = log_softmax(logits[b, t] / temperature)[labels[b, t]]``. That is the negative
    of each token's cross-entropy. The forward pass needs a small part of the logits' memory,
    whatever their strides, and the backward pass allocates little but their gradient. Half
    precision is computed in float32.

    A row whose labels are all skipped may hold NaN, and gets a gradient of 0. A logit may be -inf.
    A row of nothing but -inf has log-probabilities and a log-sum-exp of -inf, and an entropy, an
    argmax and a gradient of 0.

    Args:
        logits: Floating scores ``(*batch, V)``, with a row of ``V`` classes for each token.
        labels: The class to score in each row, as integers ``(*batch)``, or ``(*batch, K)`` for
            several in each row. A label outside ``0..V - 1`` is an ``IndexError``, unless it is
            skipped.
        mask: ``(*batch)``, with ``True`` or 1 for the rows to score. The labels of the other rows
            are skipped. By default, every row is scored.
        ignore_index: A label to skip, such as -100. Default: ``None``.
        temperature: What the logits are divided by. It is a positive number, or a tensor that
            broadcasts to ``(*batch)`` and may need a gradient. Default: 1.0.
        dtype: The dtype of the floating results. By default, it is that of ``logits``, but at
            least float32.
        return_entropy: Whether to also return the entropy of each row's softmax, in nats.
            Default: ``False``.
        return_logsumexp: Whether to also return each row's log-sum-exp, as z-loss and label
            smoothing need. Default: ``False``.
        return_argmax: Whether to also return each row's likeliest class, as int64. Of equal logits
            it takes the first. Default: ``False``.

    Returns:
        The log-probabilities, in the shape of ``labels``, with 0 for each skipped label. If more
        is asked for, it follows them in a tuple, in this order: the entropy, the log-sum-exp, the
        argmax. These three have the shape ``(*batch)``, and are 0, 0 and -1 for a row whose labels
        are all skipped. They describe the logits after the temperature.
        All results but the argmax are differentiable.

    Example:
        >>> logits = torch.tensor([[0.0, 0.0, -torch.inf], [torch.nan] * 3])
        >>> torchops.gathering_log_softmax(logits, [1, -100], ignore_index=-100)
        tensor([-0.6931,  0.0000])
        >>> torchops.gathering_log_softmax(
        ...     logits, [1, -100], ignore_index=-100, return_logsumexp=True, return_argmax=True
        ... )
        (tensor([-0.6931,  0.0000]), tensor([0.6931, 0.0000]), tensor([ 0, -1]))
    """
    common = call.CommonArguments(
        labels,
        mask,
        ignore_index,
        temperature,
        dtype,
        return_entropy,
        return_logsumexp,
        return_argmax,
    )
    plan, inputs = call.check_logits(logits, common)
    return vocabulary.score(plan, inputs) if is_dtensor(logits) else call.score(plan, inputs)


# fmt: off
@overload
def linear_gathering_log_softmax(
    hidden: Tensor, weight: Tensor, labels: TensorLike, mask: TensorLike | None = None, *,
    bias: Tensor | None = None, ignore_index: Integer | None = None,
    temperature: float | TensorLike = 1.0, softcap: float | None = None,
    dtype: torch.dtype | None = None,
    return_entropy: No = False, return_logsumexp: No = False, return_argmax: No = False,
) -> Tensor: ...
@overload
def linear_gathering_log_softmax(
    hidden: Tensor, weight: Tensor, labels: TensorLike, mask: TensorLike | None = None, *,
    bias: Tensor | None = None, ignore_index: Integer | None = None,
    temperature: float | TensorLike = 1.0, softcap: float | None = None,
    dtype: torch.dtype | None = None,
    return_entropy: Yes, return_logsumexp: No = False, return_argmax: No = False,
) -> tuple[Tensor, Tensor]: ...
@overload
def linear_gathering_log_softmax(
    hidden: Tensor, weight: Tensor, labels: TensorLike, mask: TensorLike | None = None, *,
    bias: Tensor | None = None, ignore_index: Integer | None = None,
    temperature: float | TensorLike = 1.0, softcap: float | None = None,
    dtype: torch.dtype | None = None,
    return_entropy: No = False, return_logsumexp: Yes, return_argmax: No = False,
) -> tuple[Tensor, Tensor]: ...
@overload
def linear_gathering_log_softmax(
    hidden: Tensor, weight: Tensor, labels: TensorLike, mask: TensorLike | None = None, *,
    bias: Tensor | None = None, ignore_index: Integer | None = None,
    temperature: float | TensorLike = 1.0, softcap: float | None = None,
    dtype: torch.dtype | None = None,
    return_entropy: No = False, return_logsumexp: No = False, return_argmax: Yes,
) -> tuple[Tensor, Tensor]: ...
@overload
def linear_gathering_log_softmax(
    hidden: Tensor, weight: Tensor, labels: TensorLike, mask: TensorLike | None = None, *,
    bias: Tensor | None = None, ignore_index: Integer | None = None,
    temperature: float | TensorLike = 1.0, softcap: float | None = None,
    dtype: torch.dtype | None = None,
    return_entropy: Yes, return_logsumexp: Yes, return_argmax: No = False,
) -> tuple[Tensor, Tensor, Tensor]: ...
@overload
def linear_gathering_log_softmax(
    hidden: Tensor, weight: Tensor, labels: TensorLike, mask: TensorLike | None = None, *,
    bias: Tensor | None = None, ignore_index: Integer | None = None,
    temperature: float | TensorLike = 1.0, softcap: float | None = None,
    dtype: torch.dtype | None = None,
    return_entropy: Yes, return_logsumexp: No = False, return_argmax: Yes,
) -> tuple[Tensor, Tensor, Tensor]: ...
@overload
def linear_gathering_log_softmax(
    hidden: Tensor, weight: Tensor, labels: TensorLike, mask: TensorLike | None = None, *,
    bias: Tensor | None = None, ignore_index: Integer | None = None,
    temperature: float | TensorLike = 1.0, softcap: float | None = None,
    dtype: torch.dtype | None = None,
    return_entropy: No = False, return_logsumexp: Yes, return_argmax: Yes,
) -> tuple[Tensor, Tensor, Tensor]: ...
@overload
def linear_gathering_log_softmax(
    hidden: Tensor, weight: Tensor, labels: TensorLike, mask: TensorLike | None = None, *,
    bias: Tensor | None = None, ignore_index: Integer | None = None,
    temperature: float | TensorLike = 1.0, softcap: float | None = None,
    dtype: torch.dtype | None = None,
    return_entropy: Yes, return_logsumexp: Yes, return_argmax: Yes,
) -> tuple[Tensor, Tensor, Tensor, Tensor]: ...
@overload
def linear_gathering_log_softmax(
    hidden: Tensor, weight: Tensor, labels: TensorLike, mask: TensorLike | None = None, *,
    bias: Tensor | None = None, ignore_index: Integer | None = None,
    temperature: float | TensorLike = 1.0, softcap: float | None = None,
    dtype: torch.dtype | None = None,
    return_entropy: bool = False, return_logsumexp: bool = False, return_argmax: bool = False,
) -> Any: ...
# fmt: on
@public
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
    return_logsumexp: bool = False,
    return_argmax: bool = False,
) -> Tensor | tuple[Tensor, ...]:
    """Return the log-probability of each label from hidden states, without building the logits.

    Hidden states ``(B, T, H)``, a weight ``(V, H)`` and labels ``(B, T)`` give ``(B, T)``. The
    result is :func:`gathering_log_softmax` of the logits ``F.linear(hidden, weight, bias)``, but
    only a few hundred rows of those logits exist at a time. That holds in the backward pass and
    under ``torch.compile`` too.

    The matrix product runs as ``F.linear`` would, also under autocast. Everything after it is at
    least float32, and so is the sum of the weight's gradient over the blocks of rows. A row whose
    labels are all skipped may hold NaN, which reaches no gradient.

    Args:
        hidden: Floating hidden states ``(*batch, H)``, with a row for each token.
        weight: The output layer's weight ``(V, H)``, as ``torch.nn.Linear`` holds it. A frozen
            weight costs no gradient.
        labels: The class to score in each row, as integers ``(*batch)``, or ``(*batch, K)`` for
            several in each row. A label outside ``0..V - 1`` is an ``IndexError``, unless it is
            skipped.
        mask: ``(*batch)``, with ``True`` or 1 for the rows to score. The labels of the other rows
            are skipped. By default, every row is scored.
        bias: The output layer's bias ``(V,)``. Default: ``None``.
        ignore_index: A label to skip, such as -100. Default: ``None``.
        temperature: What the logits are divided by. It is a positive number, or a tensor that
            broadcasts to ``(*batch)`` and may need a gradient. Default: 1.0.
        softcap: A positive number that turns the logits into ``softcap * tanh(logits / softcap)``,
            before the temperature applies. Default: ``None``.
        dtype: The dtype of the floating results. By default, it is that of ``hidden``, but at
            least float32.
        return_entropy: Whether to also return the entropy of each row's softmax, in nats.
            Default: ``False``.
        return_logsumexp: Whether to also return each row's log-sum-exp, as z-loss and label
            smoothing need. Default: ``False``.
        return_argmax: Whether to also return each row's likeliest class, as int64. Of equal logits
            it takes the first. Default: ``False``.

    Returns:
        The log-probabilities, in the shape of ``labels``, with 0 for each skipped label. If more
        is asked for, it follows them in a tuple, in this order: the entropy, the log-sum-exp, the
        argmax. These three have the shape ``(*batch)``, and are 0, 0 and -1 for a row whose labels
        are all skipped. They describe the logits after the softcap and the temperature.
        All results but the argmax are differentiable.

    Example:
        >>> hidden, head = torch.zeros(2, 8), torch.nn.Linear(8, 4, bias=False)
        >>> torchops.linear_gathering_log_softmax(hidden, head.weight, [3, 0], [1, 0]).detach()
        tensor([-1.3863,  0.0000])
    """
    common = call.CommonArguments(
        labels,
        mask,
        ignore_index,
        temperature,
        dtype,
        return_entropy,
        return_logsumexp,
        return_argmax,
    )
    plan, inputs = call.check_hidden(hidden, weight, bias, softcap, common)
    return vocabulary.score(plan, inputs) if is_dtensor(hidden) else call.score(plan, inputs)
