"""Log-probabilities at labels, a block of rows at a time, so that no softmax is ever whole.

A row's results come from PyTorch's ``log_softmax`` of that row, whatever else is in its batch.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from torchops._core import bounds, dtypes, runtime, tensors
from torchops._reduce.reference import accurate_sum

# Elements in a block on the CPU. A small input gets smaller blocks, down to the least.
_BLOCK_NUMEL = 2**19
_LEAST_BLOCK_NUMEL = 2**15
_LEAST_CPU_BLOCKS = 48
# An accelerator gets this many blocks, or up to twice as many where the rows divide badly.
_ACCELERATOR_BLOCKS = 10
_LEAST_ACCELERATOR_BLOCK_NUMEL = 2**20


class Rows(NamedTuple):
    """Every operand, as ``(*batch, n)``. A size of 1 broadcasts."""

    input: Tensor  # the logits, or the hidden states that they are made of
    labels: Tensor  # all in range
    live: Tensor | None = None  # the rows that count. Others may hold NaN, and give anything
    temperature: Tensor | None = None
    classes: Tensor | None = None  # a mask along the last dim
    softcap: Tensor | None = None
    # The results.
    log_probs: Tensor | None = None
    entropy: Tensor | None = None
    log_total: Tensor | None = None  # of exp((logits - peak) / temperature)
    peak: Tensor | None = None  # which has no derivative, and is -inf for a row of nothing else
    # The gradients of those, and then of the arguments.
    grad_log_probs: Tensor | None = None
    grad_entropy: Tensor | None = None
    grad_log_total: Tensor | None = None
    grad_input: Tensor | None = None
    grad_temperature: Tensor | None = None  # for each row


RESULTS = ("log_probs", "entropy", "log_total", "peak")
GRADIENTS = ("grad_input", "grad_temperature")


class Wanted(NamedTuple):
    dtype: torch.dtype  # of all the arithmetic
    entropy: bool
    log_total: bool = False
    product: torch.dtype = torch.float32  # in which a head multiplies


def reference(rows: Rows, wanted: Wanted) -> Rows:
    """The specification, in differentiable operators."""
    scores = tensors.to(rows.input, wanted.dtype)
    scores = scores if rows.live is None else torch.where(rows.live, scores, 0)
    scores = scores if rows.softcap is None else (scores / rows.softcap).tanh() * rows.softcap
    scores = scores if rows.classes is None else torch.where(rows.classes, scores, -torch.inf)
    peak = scores.detach().amax(-1, True)
    dead, scale = peak == -torch.inf, rows.temperature
    scores = torch.where(dead, 0, scores - peak)
    picked = scores.gather(-1, rows.labels)
    if scale is not None:  # -inf would make NaN of the temperature's gradient
        floor = dtypes.EXP_UNDERFLOW * scale.detach()
        scores = torch.where(scores < floor, floor, scores) / scale
        picked = picked / torch.where(picked == -torch.inf, scale.detach(), scale)
    terms, last = scores.exp(), (scores.ndim - 1,)
    total = accurate_sum(terms, last, wanted.dtype)
    log_total, entropy = total.log(), None
    if wanted.entropy:
        weighted = terms * scores.clamp_min(dtypes.EXP_UNDERFLOW)
        entropy = log_total - accurate_sum(weighted, last, wanted.dtype) / total
        entropy = entropy.masked_fill(dead, 0)
    log_probs = (picked - log_total).masked_fill(dead, -torch.inf)
    kept = log_total if wanted.log_total else None
    return rows._replace(log_probs=log_probs, entropy=entropy, log_total=kept, peak=peak)


def _split(rows: Rows, most: int) -> Iterator[Rows]:
    """Views of at most ``most`` rows, which need no particular strides."""
    shape = rows.input.shape[:-1]
    if shape.numel() <= most:
        yield rows
        return
    dim = next(d for d, size in enumerate(shape) if size > 1)
    step = max(most * shape[dim] // shape.numel(), 1)
    for pieces in tensors.split(rows, dim, shape[dim], step):
        yield from _split(Rows._make(pieces), most)


def in_blocks(rows: Rows, most: int, written: tuple[str, ...]) -> Iterator[Rows]:
    """``most`` rows at a time, whose ``written`` the caller fills. The CPU skips all but live."""
    skips = skips_rows(rows)
    # The views come first, since Python is several times slower once a block has filled the cache.
    for views in list(_split(rows, most)):
        if not skips or views.live is None or views.live.all():
            yield views._replace(live=None) if skips else views
        elif views.live.any():
            batch = views.input.shape[:-1]
            at = views.live.squeeze(-1).expand(batch).nonzero().unbind(1)
            own = Rows._make(t if t is None else t.expand(*batch, -1)[at] for t in views)
            yield own._replace(live=None)
            for name in written:
                if getattr(own, name) is not None:
                    getattr(views, name)[at] = getattr(own, name)


def skips_rows(rows: Rows) -> bool:
    return rows.live is not None and runtime.route(rows.live) == "cpu"


class _Buffers:
    """Tensors of a block's size. Selective checkpointing may save any that is not ``empty``."""

    def __init__(self, logits: Tensor, dtype: torch.dtype) -> None:
        rows, size = logits.shape[:-1].numel(), logits.shape[-1]
        if runtime.route(logits) == "cpu":
            most = min(_BLOCK_NUMEL // size, rows // _LEAST_CPU_BLOCKS)
            most = max(most - most % torch.get_num_threads(), _LEAST_BLOCK_NUMEL // size, 1)
        else:
            most = max(-(-rows // _ACCELERATOR_BLOCKS), _LEAST_ACCELERATOR_BLOCK_NUMEL // size)
        self.rows, self._dtype = min(most, rows), dtype
        self._memory: dict[int, Tensor] = {}
        self._views: dict[tuple[int, torch.Size], Tensor] = {}

    def like(self, block: Tensor, number: int) -> Tensor:
        if number not in self._memory:
            self._memory[number] = block.new_empty(self.rows * block.shape[-1], dtype=self._dtype)
        if (key := (number, block.shape)) not in self._views:
            self._views[key] = self._memory[number][: block.numel()].view(block.shape)
        return self._views[key]

    def scores(self, rows: Rows, find_peak: bool) -> Tensor:
        """What the softmax is taken of: the logits themselves, or buffer 0."""
        scores = rows.input
        if scores.dtype != self._dtype or not (rows.classes is rows.softcap is None):
            scores = self.like(scores, 0).copy_(scores)
        if rows.softcap is not None:
            scores.div_(rows.softcap).tanh_().mul_(rows.softcap)
        if rows.classes is not None:
            scores.masked_fill_(~rows.classes, -torch.inf)
        if find_peak:
            torch.amax(scores, -1, True, out=rows.peak)
        if rows.temperature is None or rows.peak is None:
            return scores
        return torch.sub(scores, rows.peak, out=self.like(scores, 0)).div_(rows.temperature)


def with_results(rows: Rows, wanted: Wanted) -> Rows:
    """``rows`` with tensors for ``forward`` to fill."""

    def blank(width: int) -> Tensor:
        return rows.input.new_empty((*rows.input.shape[:-1], width), dtype=wanted.dtype).zero_()

    return rows._replace(
        log_probs=blank(rows.labels.shape[-1]),
        entropy=blank(1) if wanted.entropy else None,
        log_total=blank(1) if wanted.log_total else None,
        peak=blank(1),
    )


def forward(rows: Rows) -> None:
    assert rows.log_probs is not None and rows.peak is not None
    buffers = _Buffers(rows.input, rows.peak.dtype)
    peaks = not (rows.temperature is rows.entropy is rows.log_total is None)
    # log_softmax gives NaN for a row of nothing but -inf, as it does for a row that holds NaN.
    unsure = not peaks and rows.softcap is None
    lifts = unsure and rows.input.dtype != rows.peak.dtype and runtime.route(rows.input) != "cpu"
    if lifts:  # in the wider copy, a label's -inf becomes finite and far below every logit
        picked = rows.input.gather(-1, rows.labels)
        rows.log_probs.copy_(picked).clamp_min_(torch.finfo(rows.peak.dtype).min)
    for block in in_blocks(rows, buffers.rows, RESULTS):
        scores = buffers.scores(block, peaks)
        if lifts and block.log_probs is not None:
            scores.scatter_(-1, block.labels, block.log_probs)
        log_p = torch.log_softmax(scores, -1, out=buffers.like(scores, 1))
        torch.gather(log_p, -1, block.labels, out=block.log_probs)
        if block.log_total is not None:
            torch.amax(log_p, -1, True, out=block.log_total).neg_()
        if block.entropy is not None:
            p = torch.softmax(scores, -1, out=buffers.like(scores, 0))
            # The CPU's softmax adds in sequence. Its total tells how far off that left both.
            total = p.sum(-1, True)
            weighted = p.mul_(log_p.clamp_min_(dtypes.EXP_UNDERFLOW)).sum(-1, True)
            torch.addcdiv(total.log(), weighted, total, value=-1, out=block.entropy)
    if lifts:
        lifted = picked == -torch.inf
        likely = rows.log_probs > dtypes.EXP_UNDERFLOW
        rows.peak.masked_fill_((lifted & likely).any(-1, True), -torch.inf)
        rows.log_probs.masked_fill_(lifted & ~rows.log_probs.isnan(), -torch.inf)
    elif unsure and (runtime.route(rows.input) != "cpu" or tensors.may_hold_nan(rows.log_probs)):
        rows.peak.copy_(rows.input.amax(-1, True))
    dead = rows.peak == -torch.inf
    rows.log_probs.masked_fill_(dead, -torch.inf)
    if rows.entropy is not None:
        rows.entropy.masked_fill_(dead, 0)
    if rows.log_total is not None:
        rows.log_total.masked_fill_(dead, 0)


def with_live(rows: Rows) -> Rows:
    """For ``backward``: a row of nothing but -inf no longer counts."""
    assert rows.peak is not None
    live = bounds.both(rows.live, rows.peak != -torch.inf)
    return rows._replace(live=None if live is None or bounds.is_known_true(live) else live)


def backward(rows: Rows) -> None:
    """``grad_input`` may be the logits themselves. Rows that are skipped keep what it holds."""
    assert rows.peak is not None and rows.grad_input is not None
    buffers = _Buffers(rows.input, rows.peak.dtype)
    options = rows.temperature, rows.classes, rows.softcap, rows.grad_entropy, rows.grad_log_total
    plain = all([each is None for each in options])
    minus_one = rows.peak.new_full((), -1) if plain and rows.labels.shape[-1] == 1 else None
    if minus_one is not None and rows.grad_log_probs is not None:
        rows = rows._replace(grad_log_probs=-rows.grad_log_probs)
    for block in in_blocks(rows, buffers.rows, GRADIENTS):
        assert block.grad_log_probs is not None and block.grad_input is not None
        scores = buffers.scores(block, find_peak=False)
        if minus_one is None:
            _gradient(block, scores, buffers)
            continue
        p = torch.softmax(scores, -1, out=buffers.like(scores, 1))
        p.scatter_add_(-1, block.labels, minus_one.expand(block.labels.shape))
        torch.mul(p, block.grad_log_probs, out=block.grad_input)
    if rows.live is not None and not skips_rows(rows):
        for grad in (rows.grad_input, rows.grad_temperature):
            if grad is not None:
                grad.masked_fill_(~rows.live, 0)


def _gradient(block: Rows, scores: Tensor, buffers: _Buffers) -> None:
    """``p * (level - grad_entropy * log_p)`` and each label's own, all over the temperature."""
    grad, out, log_p = block.grad_log_probs, block.grad_input, None
    assert grad is not None and out is not None
    level = -grad.sum(-1, True)
    level = level if block.grad_log_total is None else level + block.grad_log_total
    if block.grad_temperature is not None:
        log_p = torch.log_softmax(scores, -1, out=buffers.like(scores, 1))
        picked = log_p.gather(-1, block.labels)
        picked = picked.masked_fill(picked == -torch.inf, 0)
        log_p.clamp_min_(dtypes.EXP_UNDERFLOW)
    unused = 1 if log_p is None else 0 if block.grad_entropy is None else 2
    values = torch.softmax(scores, -1, out=buffers.like(scores, unused))
    if block.grad_entropy is not None and block.entropy is not None and block.peak is not None:
        # Without a second exponential: log_p is the distance from the peak, plus the peak's log_p.
        below, top = scores, values.amax(-1, True).log()
        if block.temperature is None:
            below = torch.sub(scores, block.peak, out=buffers.like(scores, 0))
        level = torch.addcmul(level, block.entropy + top, block.grad_entropy, value=-1)
        below.clamp_min_(dtypes.EXP_UNDERFLOW)
        level = torch.addcmul(level, below, block.grad_entropy, value=-1, out=below)
    values.mul_(level)
    if block.grad_temperature is not None and block.temperature is not None and log_p is not None:
        moment = log_p.mul_(values).sum(-1, True) + (grad * picked).sum(-1, True)
        if block.grad_log_total is not None and block.log_total is not None:
            moment = torch.addcmul(moment, block.grad_log_total, block.log_total)
        torch.div(moment, -block.temperature, out=block.grad_temperature)
    values.scatter_add_(-1, block.labels, grad)
    if block.softcap is not None:  # the slope of tanh
        free = buffers.like(scores, 0 if log_p is None else 1)
        values.mul_(free.copy_(block.input).div_(block.softcap).tanh_().square_().neg_().add_(1))
    if block.classes is not None:
        values.masked_fill_(~block.classes, 0)
    if block.temperature is None:
        out.copy_(values)
    else:  # last, since a tiny one would make inf of the factors of 0
        torch.div(values, block.temperature, out=out)
