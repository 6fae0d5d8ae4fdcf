"""The rule of log-probabilities, and their scores where ranks share out the vocabulary."""

from typing import Any

import torch
from torch import Tensor

from torchops._core import arguments, masks
from torchops._core.sharded import Arguments, Function, Layout
from torchops._core.split import Labels, Split
from torchops._groups.sharded import Across
from torchops._reduce import scoring
from torchops._reduce.labels import Wanted
from torchops._reduce.scoring import Given, Scores


def rule(op: str, given: Arguments) -> Layout:
    """A head's weight comes first, since it is larger than the hidden states."""
    batch = range(given["hidden" if "hidden" in given else "logits"].ndim - 1)
    named: dict[str, Labels] = {"logits": [*batch, "classes"]}
    if "hidden" in given:
        named = {"weight": ["classes"], "hidden": batch, "bias": ["classes"]}
    given["labels"] = arguments.positions(op, "labels", given["labels"])
    given["mask"] = None if given["mask"] is None else masks.given(op, given["mask"])
    if arguments.is_array(given["temperature"]):
        given["temperature"] = arguments.tensor(op, "temperature", given["temperature"])
    rank = getattr(given["temperature"], "ndim", 0)
    named |= {"labels": batch, "mask": batch, "temperature": batch[len(batch) - rank :]}
    return Layout(named, [batch], _run)


def _run(function: Function, own: Arguments, split: Split) -> Any:
    scale, rank = own["temperature"], own["hidden" if "hidden" in own else "logits"].ndim - 1
    if isinstance(scale, Tensor):  # a part's sizes may be equal where the whole's are not
        own["temperature"] = scale.view([*[1] * (rank - scale.ndim), *scale.shape])
    if split.splits("classes"):
        (start, size), whole = split.extent("classes"), split.sizes["classes"]
        own["mask"] = Across(own["mask"], split.ranks("classes"), [start], [size], [whole])
    return function(**own)


def score(given: Given, wanted: Wanted, across: Across) -> Scores:
    """Each rank scores its own classes. Two collectives then give each part its share."""
    (start,), (size,), ranks = across.starts, across.own, across.ranks
    labels = given.labels - start
    owned = (labels >= 0) & (labels < size)
    found = scoring.score(given._replace(labels=labels * owned), wanted._replace(log_total=True))
    assert found.log_total is not None
    some = (found.peak != -torch.inf) & (size > 0)
    some = some if given.live is None else some & given.live
    peak = ranks.gather(torch.where(some, found.peak, -torch.inf)).amax(0)
    below = torch.where(some, found.peak - peak, 0)
    below = below if given.temperature is None else below / given.temperature
    log_share = below + torch.where(some, found.log_total, 0)
    share = torch.where(some, log_share.exp(), 0)
    counted = owned if given.live is None else owned & given.live
    parts = [torch.where(counted, found.log_probs + log_share, 0), share]
    if found.entropy is not None:
        parts.append(share * (torch.where(some, found.entropy, 0) - log_share))
    log_probs, total, *weighted = ranks.sum(torch.cat(parts, -1)).split(
        [t.shape[-1] for t in parts], -1
    )
    total = total + (total == 0)  # a row of nothing but -inf
    entropy = weighted[0] / total + total.log() if weighted else None
    return Scores(log_probs - total.log(), entropy, None, peak)
