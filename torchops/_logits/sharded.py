"""Scores where the ranks share out the vocabulary. Only a few numbers a row are exchanged.

Each rank scores its own classes as if they were the whole vocabulary. The ranks then agree on each
row's largest logit, relative to which every rank knows its share of the row's sum of exponentials.
One sum over the ranks gives that total, and with it the scores of the whole row.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from torchops._core import runtime
from torchops._core.ranks import Ranks
from torchops._logits import scoring
from torchops._logits.rows import Operands, Options, Scores


class VocabularyShard(NamedTuple):
    """The classes ``start..start + size - 1`` that this rank holds, of ``total_size`` in all."""

    ranks: Ranks
    start: int
    size: int  # If this is 0, the rank takes part with one class of padding.
    total_size: int


def score(operands: Operands, options: Options, shard: VocabularyShard) -> Scores:
    """Return the same scores on every rank, for labels that count through the whole vocabulary."""
    labels = operands.labels - shard.start
    is_local = (labels >= 0) & (labels < shard.size)
    local = scoring.score(
        operands._replace(labels=labels * is_local), options._replace(with_log_total=True)
    )
    assert local.log_total is not None
    has_share = (local.peak != -torch.inf) & (shard.size > 0)
    if operands.row_mask is not None:
        has_share, is_local = has_share & operands.row_mask, is_local & operands.row_mask

    peaks = shard.ranks.gather(torch.where(has_share, local.peak, -torch.inf))
    peak, argmax = peaks.amax(0), None
    if local.argmax is not None:  # Of equal peaks, the first rank's has the first class.
        candidates = shard.ranks.gather(local.argmax + shard.start)
        argmax = candidates.gather(0, peaks.argmax(0, True)).squeeze(0)
    below_peak = torch.where(has_share, local.peak - peak, 0)
    if operands.temperature is not None:
        below_peak = below_peak / operands.temperature
    log_share = below_peak + torch.where(has_share, local.log_total, 0)
    share = torch.where(has_share, log_share.exp(), 0)

    terms = {"share": share, "log_probs": torch.where(is_local, local.log_probs + log_share, 0)}
    if local.entropy is not None:
        terms["entropy"] = share * (torch.where(has_share, local.entropy, 0) - log_share)
    widths = [term.shape[-1] for term in terms.values()]
    summed = shard.ranks.sum(torch.cat(list(terms.values()), -1))
    sums = dict(zip(terms, summed.split(widths, -1), strict=True))

    total = sums["share"] + (sums["share"] == 0)  # No rank has a share of a row that is all -inf.
    log_total = total.log()
    return Scores(
        log_probs=sums["log_probs"] - log_total,
        peak=peak,
        entropy=sums["entropy"] / total + log_total if options.with_entropy else None,
        log_total=log_total if options.with_log_total else None,
        argmax=argmax,
    )


def count_once(value: Tensor, shard: VocabularyShard) -> Tensor:
    """Return ``value``, which all ranks computed alike, so that only one passes its gradient on.

    The ranks' gradients of a shared operand, such as the temperature, are added up afterwards.
    """
    return shard.ranks.sum(value * (shard.start == 0)) if runtime.records_grad(value) else value
