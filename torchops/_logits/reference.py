"""The scores in plain, differentiable operators, which are the specification of the kernels.

Second derivatives, ``torch.func`` and exported graphs run this code, and a compiler for an
accelerator fuses it. Masked rows and logits of -inf are replaced before any arithmetic that would
turn them into a gradient of NaN.
"""

import torch
from torch import Tensor
from torch.nn.functional import linear

from torchops._core import runtime, tensors
from torchops._core.dtypes import EXP_UNDERFLOW
from torchops._logits.rows import Operands, Options, Scores
from torchops._reduce.reference import accurate_sum


def score(operands: Operands, options: Options) -> Scores:
    """Score all rows at once."""
    logits, temperature = _logits(operands, options), operands.temperature
    peak = logits.detach().amax(-1, True)
    all_minus_inf = peak == -torch.inf
    shifted = torch.where(all_minus_inf, 0, logits - peak)
    at_labels = shifted.gather(-1, operands.labels)
    if temperature is not None:  # Dividing -inf would make the temperature's gradient NaN.
        floor = EXP_UNDERFLOW * temperature.detach()
        shifted = torch.where(shifted < floor, floor, shifted) / temperature
        divisor = torch.where(at_labels == -torch.inf, temperature.detach(), temperature)
        at_labels = at_labels / divisor
    exponentials, class_dim = shifted.exp(), (shifted.ndim - 1,)
    total = accurate_sum(exponentials, class_dim, options.dtype)
    log_total, entropy = total.log(), None
    if options.with_entropy:
        weighted = exponentials * shifted.clamp_min(EXP_UNDERFLOW)
        entropy = log_total - accurate_sum(weighted, class_dim, options.dtype) / total
        entropy = entropy.masked_fill(all_minus_inf, 0)
    return Scores(
        log_probs=(at_labels - log_total).masked_fill(all_minus_inf, -torch.inf),
        peak=peak,
        entropy=entropy,
        log_total=log_total if options.with_log_total else None,
    )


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
