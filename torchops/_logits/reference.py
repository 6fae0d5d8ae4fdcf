"""The scores in plain, differentiable operators, which are the specification of the kernels.

Second derivatives, ``torch.func`` and exported graphs run this code, and a compiler for an
accelerator fuses it. Masked rows and logits of -inf are replaced before any arithmetic that would
turn them into a gradient of NaN.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint

from torchops._core import runtime, tensors
from torchops._core.dtypes import EXP_UNDERFLOW
from torchops._logits.rows import Operands, Options, Scores
from torchops._reduce.reference import accurate_sum


class _RowSums(NamedTuple):
    """The reductions along each row, where ``x`` is ``(logits - peak) / temperature``."""

    peak: Tensor
    argmax: Tensor | None
    at_labels: Tensor  # This is x at the labels.
    total: Tensor  # This is sum(exp(x)).
    weighted_total: Tensor | None  # This is sum(x * exp(x)), which only the entropy needs.


def score(operands: Operands, options: Options) -> Scores:
    """Score all rows at once."""
    if runtime.may_call_operator() and runtime.records_grad(operands.input):
        # Left to itself, the compiler would keep a float32 tensor of the logits' size for backward.
        sums = checkpoint(lambda: _row_sums(operands, options), use_reentrant=False)
    else:
        sums = _row_sums(operands, options)
    all_minus_inf, log_total, entropy = sums.peak == -torch.inf, sums.total.log(), None
    if sums.weighted_total is not None:
        entropy = (log_total - sums.weighted_total / sums.total).masked_fill(all_minus_inf, 0)
    return Scores(
        log_probs=(sums.at_labels - log_total).masked_fill(all_minus_inf, -torch.inf),
        peak=sums.peak,
        entropy=entropy,
        log_total=log_total if options.with_log_total else None,
        argmax=sums.argmax,
    )


def _row_sums(operands: Operands, options: Options) -> _RowSums:
    """Return each row's peak, and the sums of exponentials from which its scores follow."""
    logits, temperature = _logits(operands, options), operands.temperature
    peak = logits.detach().amax(-1, True)
    argmax = logits.argmax(-1, True) if options.with_argmax else None
    shifted = torch.where(peak == -torch.inf, 0, logits - peak)
    at_labels = _pick_labels(shifted, operands.labels)
    if temperature is not None:  # Dividing -inf would make the temperature's gradient NaN.
        floor = EXP_UNDERFLOW * temperature.detach()
        shifted = torch.where(shifted < floor, floor, shifted) / temperature
        divisor = torch.where(at_labels == -torch.inf, temperature.detach(), temperature)
        at_labels = at_labels / divisor
    exponentials, class_dim = shifted.exp(), (shifted.ndim - 1,)
    total, weighted_total = accurate_sum(exponentials, class_dim, options.dtype), None
    if options.with_entropy:
        weighted = exponentials * shifted.clamp_min(EXP_UNDERFLOW)
        weighted_total = accurate_sum(weighted, class_dim, options.dtype)
    return _RowSums(peak, argmax, at_labels, total, weighted_total)


def _pick_labels(logits: Tensor, labels: Tensor) -> Tensor:
    """Return ``logits.gather(-1, labels)``, in a form whose gradient a compiler can fuse.

    The gradient of ``gather`` is a scatter, for which Inductor builds a tensor of the logits' size.
    That of a comparison is pointwise, but costs a pass over the logits for each label.
    """
    if not (runtime.in_torch_compile() and labels.shape[-1] == 1):
        return logits.gather(-1, labels)
    classes = torch.arange(logits.shape[-1], device=logits.device)
    return torch.where(classes == labels, logits, 0).sum(-1, True)


def _logits(operands: Operands, options: Options) -> Tensor:
    """Return the logits after the head, the masks and the softcap, but before the temperature."""
    logits, row_mask, softcap = operands.input, operands.row_mask, operands.softcap
    if operands.weight is not None:
        hidden = operands.input if row_mask is None else torch.where(row_mask, operands.input, 0)
        hidden, weight = hidden.to(options.matmul_dtype), operands.weight.to(options.matmul_dtype)
        bias = None if operands.bias is None else operands.bias.to(options.matmul_dtype)
        with runtime.without_autocast(hidden):
            logits = linear(hidden, weight, bias)
    logits = tensors.to(logits, options.dtype)
    if row_mask is not None:
        logits = torch.where(row_mask, logits, 0)
    if softcap is not None:
        logits = (logits / softcap).tanh() * softcap
    if operands.class_mask is not None:
        logits = torch.where(operands.class_mask, logits, -torch.inf)
    return logits
