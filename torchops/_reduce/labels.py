"""Log-probabilities at labels, a block of rows at a time, so that no softmax is ever whole.

The groups are the rows of the logits, and their mask marks the rows that have a live label.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torchops._core import dtypes, tensors
from torchops._core.derivatives import by_autograd
from torchops._reduce.job import Groups, Job

# Elements in a block on the CPU. A small input gets smaller blocks, down to the least.
_BLOCK_NUMEL = 2**18
_LEAST_BLOCK_NUMEL = 2**15
_LEAST_CPU_BLOCKS = 48
# An accelerator gets this many blocks, or up to twice as many where the rows divide badly.
_ACCELERATOR_BLOCKS = 10
# With a logit in each row this close to 0, sums of exp need no shift unless they pass the limit.
_NEAR_ZERO = 40
_MAX_UNSHIFTED_SUM = 1e30


def _rows_per_block(job: Job) -> int:
    rows, least = job.numel // job.length, max(_LEAST_BLOCK_NUMEL // job.length, 1)
    if job.device.type != "cpu":
        return min(max(-(-rows // _ACCELERATOR_BLOCKS), least), rows)
    threads = torch.get_num_threads()
    even = max(_BLOCK_NUMEL // job.length // threads, 1) * threads
    return min(max(min(even, rows // _LEAST_CPU_BLOCKS), least), rows)


def _split(operands: Sequence[Any], most: int) -> Iterator[Sequence[Any]]:
    """Views of at most ``most`` rows, which need no particular strides."""
    shape = operands[0].shape[:-1]
    if shape.numel() <= most:
        yield operands
        return
    dim = next(d for d, size in enumerate(shape) if size > 1)
    step = max(most * shape[dim] // shape.numel(), 1)
    for pieces in tensors.split(operands, dim, shape[dim], step):
        yield from _split(pieces, most)


def _for_blocks(
    job: Job, rows: Tensor | None, work: Callable[..., None], reads: Sequence, writes: Sequence
) -> None:
    """Call ``work(buffer, *reads, *writes)`` on each block. The CPU skips all but ``rows``."""
    most, count = _rows_per_block(job), len(reads)
    memory = reads[0].new_empty(most * job.length, dtype=job.acc_dtype)
    skipping = rows if job.route == "cpu" else None
    buffers: dict[torch.Size, Tensor] = {}
    # The views come first, since Python is several times slower once a block has filled the cache.
    for *given, live in list(_split([*reads, *writes, skipping], most)):
        kept = None if live is None else int(live.count_nonzero())
        if kept == 0:
            continue
        at = None if kept is None or kept == live.numel() else live.squeeze(-1).nonzero().unbind(1)
        own: Any = given if at is None else [t if t is None else t[at] for t in given]
        shape = own[0].shape
        if shape not in buffers:
            buffers[shape] = memory[: shape.numel()].view(shape)
        work(buffers[shape], *own)
        for whole, part in zip(given[count:], own[count:], strict=True):
            if whole is not part:
                whole[at] = part


def _widened(block: Tensor, buffer: Tensor) -> Tensor:
    """On the CPU, an operator would convert half precision into a temporary of its own."""
    return block if block.dtype == buffer.dtype or not block.is_cpu else buffer.copy_(block)


def _deviations(block: Tensor, peak: Tensor, temperature: float, out: Tensor) -> Tensor:
    torch.sub(_widened(block, out), peak, out=out)
    return out if temperature == 1 else out.div_(temperature)


def _unshifted_sums(job: Job, rows: Any, logits: Tensor) -> Any:
    """``_sums`` in two passes less, or None if a sum overflows."""

    def work(buffer: Tensor, block: Tensor, total: Tensor) -> None:
        torch.sum(torch.exp(_widened(block, buffer), out=buffer), -1, True, out=total)

    total = logits.new_ones(job.reduced, dtype=job.acc_dtype)
    _for_blocks(job, rows, work, [logits], [total])
    if not total.max() < _MAX_UNSHIFTED_SUM:
        return None
    shift = total.log()
    return shift, (total / shift.double().exp()).to(job.acc_dtype), None


def _sums(job: Job, rows: Any, logits: Tensor, temperature: float, entropy: bool) -> Any:
    """Each row's shift, and the sums of ``exp(d)`` and ``d * exp(d)`` for deviations from it."""

    def work(buffer: Tensor, block: Tensor, peak: Tensor, total: Tensor, weighted: Any) -> None:
        block = _widened(block, buffer)
        peak.copy_(block.amax(-1, True)).clamp_min_(torch.finfo(job.acc_dtype).min)
        deviations = _deviations(block, peak, temperature, buffer)
        terms = deviations.exp() if entropy else deviations.exp_()
        torch.sum(terms, -1, True, out=total)
        if entropy:
            deviations.clamp_min_(dtypes.EXP_UNDERFLOW).mul_(terms)
            torch.sum(deviations, -1, True, out=weighted)

    peak, total, weighted = logits.new_empty((3, *job.reduced), dtype=job.acc_dtype).zero_()
    _for_blocks(job, rows, work, [logits], [peak, total, weighted if entropy else None])
    return peak, total, weighted if entropy else None


class _LogProbabilities(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, index: Tensor, job: Job, groups: Groups, options: Any
    ) -> tuple[Tensor, Tensor]:
        (temperature, wants_entropy, _), rows = options, groups.mask()
        picked, sums = tensors.to(logits.gather(-1, index), job.acc_dtype), None
        plain = job.route == "cpu" and temperature == 1 and not wants_entropy
        if plain and groups.fill(picked).abs().amin(-1).max() < _NEAR_ZERO:
            sums = _unshifted_sums(job, rows, logits)
        sums = sums or _sums(job, rows, logits, temperature, wants_entropy)
        peak, total, weighted = sums
        dead = total == 0  # nothing is above -inf
        total = total + dead
        log_total = total.log()
        log_probs = ((picked - peak) / temperature - log_total).clamp_max(0)
        entropy = log_total - weighted / total if wants_entropy else log_total
        ctx.save_for_backward(logits, index, rows, peak, total, dead, weighted)
        ctx.job, ctx.groups, ctx.options = job, groups.with_mask(None), options
        ctx.set_materialize_grads(False)
        return log_probs, entropy

    @staticmethod
    def backward(ctx: Any, grad: Any, grad_entropy: Any) -> tuple[Tensor | None, ...]:
        logits, index, rows, peak, total, dead, weighted = ctx.saved_tensors
        job, (temperature, _, reference) = ctx.job, ctx.options
        grad = torch.zeros_like(index, dtype=job.acc_dtype) if grad is None else grad
        grads = [grad] if grad_entropy is None else [grad, grad_entropy]
        groups = ctx.groups.for_backward(rows, *grads)
        if groups.plan.route == "traced":  # a second derivative, or batched gradients
            found = by_autograd(
                lambda x: reference(groups, x, index)[: len(grads)], [logits], grads
            )
            return *found, None, None, None, None

        # The gradient is exp(d) * (level + slope * d), and each label's own on top.
        grad = grad.masked_fill(dead, 0) / temperature
        level, slope = -grad.sum(-1, True) / total, None
        if grad_entropy is not None:
            slope = rate = grad_entropy.masked_fill(dead, 0) / (-temperature * total)
            level = level - weighted / total * rate

        def work(buffer: Tensor, block: Tensor, *small: Any) -> None:
            peak, level, slope, index, grad, out = small
            values = _deviations(
                block, peak, temperature, out if out.dtype == buffer.dtype else buffer
            )
            if slope is not None:
                level = torch.addcmul(level, values.clamp_min_(dtypes.EXP_UNDERFLOW), slope)
            values.exp_().mul_(level).scatter_add_(-1, index, grad)
            if values is not out:
                out.copy_(values)

        skips = rows is not None and job.route == "cpu"
        result = logits.new_zeros(job.shape) if skips else logits.new_empty(job.shape)
        _for_blocks(job, rows, work, [logits, peak, level, slope, index, grad], [result])
        if rows is not None and not skips:
            result.masked_fill_(~rows, 0)
        return result, None, None, None, None


def log_probabilities(
    job: Job, groups: Groups, logits: Tensor, index: Tensor, *options: Any
) -> tuple[Tensor, Tensor]:
    """``options`` are the temperature, whether the entropy is wanted, and the op's reference."""
    if index.numel() == 0:
        return NotImplemented
    return _LogProbabilities.apply(logits, index, job, groups, options)
