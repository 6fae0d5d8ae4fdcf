"""Running the log-probability ops on DTensors, sharded along the batch dims or the vocabulary.

Ranks with different rows exchange nothing. Where ranks share out the vocabulary, each scores its
own classes as if they were all. The ranks then agree on each row's largest logit, relative to which
every rank knows its share of the row's sum of exponentials. One sum over the ranks gives that
total, and with it the scores of the whole row. So only a few numbers a row are exchanged.
"""

# In torch 2.9, Dynamo cannot evaluate some annotations of nested functions, such as unions.
from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchops._core import runtime
from torchops._core.dtensors import Labels
from torchops._logits import call, scoring
from torchops._logits.call import Inputs, ScorePlan
from torchops._logits.rows import Operands, Options, Scores
from torchops._mesh.ranks import Ranks
from torchops._mesh.shards import run_on_shards
from torchops._mesh.split import Split

_CLASSES = "classes"


class _VocabularyShard(NamedTuple):
    """The classes ``start..start + size - 1`` that this rank holds."""

    ranks: Ranks  # These ranks hold the other classes of the same rows.
    start: int
    size: int  # If this is 0, the rank takes part with one class of padding.


def score(plan: ScorePlan, inputs: Inputs) -> Tensor | tuple[Tensor, ...]:
    """Run a checked call whose logits or hidden states are a DTensor."""
    batch, temperature = range(inputs.input.ndim - 1), inputs.temperature
    temperature_rank = temperature.ndim if isinstance(temperature, Tensor) else 0
    # The weight comes first, so that the smaller hidden states move if their placements disagree.
    labelled: dict[str, tuple[Any, Labels]] = {
        "weight": (inputs.weight, [_CLASSES]),
        "input": (inputs.input, [*batch, _CLASSES] if inputs.weight is None else batch),
        "bias": (inputs.bias, [_CLASSES]),
        "labels": (inputs.labels, batch),
        "mask": (inputs.mask, batch),
        "temperature": (temperature, batch[len(batch) - temperature_rank :]),
    }

    def run_on_this_rank(split: Split, **local: Any) -> Tensor | tuple[Tensor, ...]:
        if not split.is_split(_CLASSES):
            return call.score(plan, Inputs(**local))
        shard = _VocabularyShard(split.ranks_along(_CLASSES), *split.start_and_size(_CLASSES))
        lined_up = call.line_up(plan, Inputs(**local))
        scores = _score_across_ranks(lined_up.operands, plan.options, shard)
        return call.shape_results(plan, lined_up, scores, partial(_count_once, shard))

    return run_on_shards(plan.op, run_on_this_rank, labelled, [batch])


def _score_across_ranks(operands: Operands, options: Options, shard: _VocabularyShard) -> Scores:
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

    peaks = shard.ranks.all_gather(torch.where(has_share, local.peak, -torch.inf))
    peak, argmax = peaks.amax(0), None
    if local.argmax is not None:  # Of equal peaks, the first rank's has the first class.
        candidates = shard.ranks.all_gather(local.argmax + shard.start)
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
    summed = shard.ranks.all_reduce_sum(torch.cat(list(terms.values()), -1))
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


def _count_once(shard: _VocabularyShard, value: Tensor) -> Tensor:
    """Return ``value``, which all ranks computed alike, so that only one passes its gradient on.

    The ranks' gradients of a shared operand, such as the temperature, are added up afterwards.
    """
    return (
        shard.ranks.all_reduce_sum(value * (shard.start == 0))
        if runtime.records_grad(value)
        else value
    )
