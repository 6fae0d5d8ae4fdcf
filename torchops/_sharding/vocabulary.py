"""How log-probabilities are sharded: along the batch dims, and along the vocabulary."""

from typing import Any

from torch import Tensor

from torchops._core import arguments, masks
from torchops._core.sharded import Arguments, Function, Layout
from torchops._core.split import Labels, Split
from torchops._logits import call
from torchops._logits.sharded import VocabularyShard


def _batch_rank(named: Arguments) -> int:
    return named["hidden" if "hidden" in named else "logits"].ndim - 1


def rule(op: str, named: Arguments) -> Layout:
    """Label the dims. A head's weight comes first, so that the smaller hidden states move."""
    batch = range(_batch_rank(named))
    dims: dict[str, Labels] = {"logits": [*batch, "classes"]}
    if "hidden" in named:
        dims = {"weight": ["classes"], "hidden": batch, "bias": ["classes"]}
    named["labels"] = arguments.positions(op, "labels", named["labels"])
    named["mask"] = None if named["mask"] is None else masks.given(op, named["mask"])
    if arguments.is_array(named["temperature"]):
        named["temperature"] = arguments.tensor(op, "temperature", named["temperature"])
    rank = getattr(named["temperature"], "ndim", 0)
    dims |= {"labels": batch, "mask": batch, "temperature": batch[len(batch) - rank :]}
    return Layout(dims, [batch], _run_on_local_parts)


def _run_on_local_parts(function: Function, local: Arguments, split: Split) -> Any:
    """Call the private form of ``function``, which can be told this rank's classes."""
    common = call.CommonArguments._make([local[name] for name in call.CommonArguments._fields])
    if isinstance(common.temperature, Tensor):
        # With fewer dims it would be refused as ambiguous if two local sizes happened to be equal.
        shape = [*[1] * (_batch_rank(local) - common.temperature.ndim), *common.temperature.shape]
        common = common._replace(temperature=common.temperature.view(shape))
    shard = None
    if split.splits("classes"):
        start, size = split.extent("classes")
        shard = VocabularyShard(split.ranks("classes"), start, size, split.sizes["classes"])
    if "logits" in local:
        return call.score_logits(local["logits"], common, shard)
    head = local["weight"], local["bias"], local["softcap"]
    return call.score_hidden(local["hidden"], *head, common, shard)
