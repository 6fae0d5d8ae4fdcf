"""The eager kernel, which scores logits a block of rows at a time.

Each block goes through PyTorch's own ``log_softmax`` into a reused buffer, from which the labels
are read. So no softmax is ever whole, and a row's bits do not depend on the rest of its batch. The
backward pass computes each block's softmax again, turns it into the gradient in place, and rounds
that once as it writes it out.
"""

import torch
from torch import Tensor

from torchops._core import runtime, tensors
from torchops._core.dtypes import EXP_UNDERFLOW
from torchops._logits.rows import (
    BackwardInputs,
    Gradients,
    Operands,
    Scores,
    in_blocks,
    skips_masked_rows,
)

# A block on the CPU fits the cache. A small input gets smaller blocks, to keep the buffers small.
_MAX_CPU_BLOCK_NUMEL = 2**19
_MIN_CPU_BLOCK_NUMEL = 2**15
_MIN_CPU_BLOCKS = 48
# An accelerator gets this many blocks, or up to twice as many where the rows divide badly.
_DEVICE_BLOCKS = 10
_MIN_DEVICE_BLOCK_NUMEL = 2**20
# CUDA's softmax gives each row about one multiprocessor, and an H100 has this many.
_MULTIPROCESSORS = 132
# To fill them, blocks grow until the two buffers take this share of the logits' memory.
_MAX_BUFFER_SHARE = 0.48


def _max_block_rows(logits: Tensor, dtype: torch.dtype, save_memory: bool) -> int:
    """Choose the size of a block whose buffers have ``dtype``.

    Without ``save_memory``, an accelerator's buffers may be larger than ``logits``.
    """
    rows, classes = logits.shape[:-1].numel(), logits.shape[-1]
    if runtime.route(logits) == "cpu":
        limit = min(_MAX_CPU_BLOCK_NUMEL // classes, rows // _MIN_CPU_BLOCKS)
        limit = max(limit - limit % torch.get_num_threads(), _MIN_CPU_BLOCK_NUMEL // classes, 1)
        return min(limit, rows)
    limit = 2 * _MULTIPROCESSORS - 1  # Any more rows can be cut in two, and still fill the device.
    if save_memory:
        limit = min(limit, int(_MAX_BUFFER_SHARE * rows * logits.itemsize / (2 * dtype.itemsize)))
    return min(max(limit, -(-rows // _DEVICE_BLOCKS), _MIN_DEVICE_BLOCK_NUMEL // classes), rows)


class _Buffer:
    """Memory for one block, which is allocated on first use and then serves every block.

    It comes from ``new_empty``, since selective checkpointing may save another operator's result.
    """

    def __init__(self, max_rows: int, dtype: torch.dtype) -> None:
        self._max_rows, self._dtype = max_rows, dtype
        self._memory: Tensor | None = None
        self._views: dict[torch.Size, Tensor] = {}

    def like(self, block: Tensor) -> Tensor:
        """Return a view of the memory that has the shape of ``block``."""
        if self._memory is None:
            self._memory = block.new_empty(self._max_rows * block.shape[-1], dtype=self._dtype)
        if block.shape not in self._views:
            self._views[block.shape] = self._memory[: block.numel()].view(block.shape)
        return self._views[block.shape]


def _capped_logits(block: Operands, dtype: torch.dtype, buffer: _Buffer) -> Tensor:
    """Widen, cap and mask the logits in ``buffer``. If nothing changes, return the input itself."""
    if block.input.dtype == dtype and block.softcap is None and block.class_mask is None:
        return block.input
    logits = buffer.like(block.input).copy_(block.input)
    if block.softcap is not None:
        logits.div_(block.softcap).tanh_().mul_(block.softcap)
    if block.class_mask is not None:
        logits.masked_fill_(~block.class_mask, -torch.inf)
    return logits


def _tempered(logits: Tensor, peak: Tensor, temperature: Tensor | None, buffer: _Buffer) -> Tensor:
    """Divide by the temperature, if there is one. Subtracting the peak first prevents overflow."""
    if temperature is None:
        return logits
    return torch.sub(logits, peak, out=buffer.like(logits)).div_(temperature)


def forward(operands: Operands, scores: Scores, *, save_memory: bool = True) -> None:
    """Fill in ``scores``, which must hold zeros."""
    logits, on_cpu = operands.input, runtime.route(operands.input) == "cpu"
    max_rows = _max_block_rows(logits, scores.peak.dtype, save_memory)
    uses_of_peak = operands.temperature, scores.entropy, scores.log_total, scores.argmax
    needs_peak = any(use is not None for use in uses_of_peak)
    # log_softmax gives NaN for a row of nothing but -inf, as it does for a row that holds NaN. The
    # peak tells the two apart, but costs a pass over the logits, which the other branches avoid.
    if needs_peak or operands.softcap is not None:  # A softcap leaves no logit at -inf.
        _score_blocks(operands, scores, max_rows, find_peak=needs_peak)
    elif not on_cpu and logits.dtype != scores.peak.dtype:
        _score_blocks_with_finite_labels(operands, scores, max_rows)
    else:
        _score_blocks(operands, scores, max_rows)
        if not on_cpu or tensors.may_hold_nan(scores.log_probs):
            scores.peak.copy_(logits.amax(-1, True))
    all_minus_inf = scores.peak == -torch.inf
    scores.log_probs.masked_fill_(all_minus_inf, -torch.inf)
    for score in (scores.entropy, scores.log_total):
        if score is not None:
            score.masked_fill_(all_minus_inf, 0)


def _score_blocks(
    operands: Operands,
    scores: Scores,
    max_rows: int,
    *,
    find_peak: bool = False,
    replace_labels: bool = False,
) -> None:
    """Score each block. With ``replace_labels``, ``log_probs`` brings the labels' new logits."""
    dtype = scores.peak.dtype
    logits_buffer, softmax_buffer = _Buffer(max_rows, dtype), _Buffer(max_rows, dtype)
    for block, out in in_blocks(max_rows, operands, outputs=scores):
        logits = _capped_logits(block, dtype, logits_buffer)
        if replace_labels:
            logits.scatter_(-1, block.labels, out.log_probs)
        if out.argmax is not None:
            torch.max(logits, -1, True, out=(out.peak, out.argmax))
        elif find_peak:
            torch.amax(logits, -1, True, out=out.peak)
        logits = _tempered(logits, out.peak, block.temperature, logits_buffer)
        log_probs = torch.log_softmax(logits, -1, out=softmax_buffer.like(logits))
        torch.gather(log_probs, -1, block.labels, out=out.log_probs)
        if out.log_total is not None:  # The peak's log-probability is -log_total.
            torch.amax(log_probs, -1, True, out=out.log_total).neg_()
        if out.entropy is not None:
            probs = torch.softmax(logits, -1, out=logits_buffer.like(logits))
            # The CPU's softmax adds in sequence, so its total is not quite 1. We correct for that.
            total = probs.sum(-1, True)
            weighted = probs.mul_(log_probs.clamp_min_(EXP_UNDERFLOW)).sum(-1, True)
            torch.addcdiv(total.log(), weighted, total, value=-1, out=out.entropy)


def _score_blocks_with_finite_labels(operands: Operands, scores: Scores, max_rows: int) -> None:
    """Score logits that get widened, and find the rows of nothing but -inf with no extra pass.

    In the wide copy, a label's -inf is replaced by the lowest finite number, which is far below
    every finite logit of the narrow dtype. Such a label comes out as likely only if its whole row
    is -inf, and as NaN only if its row holds NaN or +inf.
    """
    label_logits = operands.input.gather(-1, operands.labels)
    scores.log_probs.copy_(label_logits).clamp_min_(torch.finfo(scores.log_probs.dtype).min)
    _score_blocks(operands, scores, max_rows, replace_labels=True)
    replaced, likely = label_logits == -torch.inf, scores.log_probs > EXP_UNDERFLOW
    scores.peak.masked_fill_((replaced & likely).any(-1, True), -torch.inf)
    scores.log_probs.masked_fill_(replaced & ~scores.log_probs.isnan(), -torch.inf)


def backward(
    operands: Operands, inputs: BackwardInputs, gradients: Gradients, *, save_memory: bool = True
) -> None:
    """Fill in ``gradients``, whose ``input`` is required and may be the logits themselves.

    Rows that the CPU skips are not written. Other masked rows get 0.
    """
    max_rows = _max_block_rows(operands.input, inputs.peak.dtype, save_memory)
    extras = operands.temperature, operands.softcap, operands.class_mask
    is_plain = all(extra is None for extra in (*extras, inputs.grad_entropy, inputs.grad_log_total))
    if is_plain and operands.labels.shape[-1] == 1:
        _cross_entropy_backward(operands, inputs, gradients, max_rows)
    else:
        _general_backward(operands, inputs, gradients, max_rows)
    if operands.row_mask is not None and not skips_masked_rows(operands):
        for gradient in (gradients.input, gradients.temperature):
            if gradient is not None:
                gradient.masked_fill_(~operands.row_mask, 0)


def _cross_entropy_backward(
    operands: Operands, inputs: BackwardInputs, gradients: Gradients, max_rows: int
) -> None:
    """Write ``(softmax - one_hot) * -grad``, in one pass fewer than the general formula takes."""
    dtype = inputs.peak.dtype
    logits_buffer, softmax_buffer = _Buffer(max_rows, dtype), _Buffer(max_rows, dtype)
    minus_one = inputs.peak.new_full((), -1)
    inputs = inputs._replace(grad_log_probs=-inputs.grad_log_probs)
    for block, negated, out in in_blocks(max_rows, operands, inputs, outputs=gradients):
        logits = _capped_logits(block, dtype, logits_buffer)
        probs = torch.softmax(logits, -1, out=softmax_buffer.like(logits))
        probs.scatter_add_(-1, block.labels, minus_one.expand(block.labels.shape))
        torch.mul(probs, negated.grad_log_probs, out=out.input)


def _general_backward(
    operands: Operands, inputs: BackwardInputs, gradients: Gradients, max_rows: int
) -> None:
    """Apply the chain rule from the softmax back through the temperature and the softcap."""
    dtype = inputs.peak.dtype
    logits_buffer, softmax_buffer = _Buffer(max_rows, dtype), _Buffer(max_rows, dtype)

    def softmax_input(block: Operands, peak: Tensor) -> Tensor:
        logits = _capped_logits(block, dtype, logits_buffer)
        return _tempered(logits, peak, block.temperature, logits_buffer)

    for block, upstream, out in in_blocks(max_rows, operands, inputs, outputs=gradients):
        # The gradient at the softmax's input is probs * factor, plus each label's own gradient, for
        # factor = grad_log_total - sum(grad_log_probs) - grad_entropy * (log(probs) + entropy).
        logits = softmax_input(block, upstream.peak)
        probs = torch.softmax(logits, -1, out=softmax_buffer.like(logits))
        factor = -upstream.grad_log_probs.sum(-1, True)
        if upstream.grad_log_total is not None:
            factor = factor + upstream.grad_log_total
        if upstream.grad_entropy is not None:
            # log(probs) is the distance from the peak plus the peak's log-probability, so we need
            # no logarithm of the whole block.
            distance = logits
            if block.temperature is None:
                distance = torch.sub(logits, upstream.peak, out=logits_buffer.like(logits))
            offset = upstream.entropy + probs.amax(-1, True).log()
            factor = torch.addcmul(factor, offset, upstream.grad_entropy, value=-1)
            distance.clamp_min_(EXP_UNDERFLOW)
            factor = torch.addcmul(factor, distance, upstream.grad_entropy, value=-1, out=distance)
        grad = probs.mul_(factor).scatter_add_(-1, block.labels, upstream.grad_log_probs)

        if out.temperature is not None:
            if upstream.grad_entropy is not None:  # The factor has overwritten the logits.
                logits = softmax_input(block, upstream.peak)
            # A logit of -inf stays -inf at any temperature, so it adds nothing here.
            moment = logits.nan_to_num_(0, 0, 0).mul_(grad).sum(-1, True)
            torch.div(moment, -block.temperature, out=out.temperature)
        if block.softcap is not None:  # The derivative of tanh is 1 - tanh**2.
            tanh = logits_buffer.like(grad).copy_(block.input).div_(block.softcap).tanh_()
            grad.mul_(tanh.square_().neg_().add_(1))
        if block.class_mask is not None:
            grad.masked_fill_(~block.class_mask, 0)
        if block.temperature is None:
            out.input.copy_(grad)
        else:  # Dividing earlier by a tiny temperature could give inf, and then inf * 0.
            torch.div(grad, block.temperature, out=out.input)
