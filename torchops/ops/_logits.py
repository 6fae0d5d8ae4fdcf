"""Log-probabilities of labels, straight from logits or from hidden states."""

import torch
from torch import Tensor

from torchops._core import results
from torchops._core.arguments import Integer, TensorLike
from torchops._core.public import public
from torchops._logits import call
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
) -> Tensor | tuple[Tensor, ...]:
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
    common = call.CommonArguments(labels, mask, ignore_index, temperature, dtype, return_entropy)
    return call.score_logits(logits, common)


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
) -> Tensor | tuple[Tensor, ...]:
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
    common = call.CommonArguments(labels, mask, ignore_index, temperature, dtype, return_entropy)
    return call.score_hidden(hidden, weight, bias, softcap, common)
