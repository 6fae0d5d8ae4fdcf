"""The entropy of each group's softmax, worked out without building the softmax.

With ``d = input - max(input)`` and ``z = sum(exp(d))``, it is ``log(z) - sum(d * exp(d)) / z``. So
it needs only two sums of terms over each group. On an accelerator, a large entropy along the last
dim is left to the code for logits instead, which works on a block of rows at a time.
"""

import torch
from torch import Tensor

from torchops._core import shapes
from torchops._core.dtypes import EXP_UNDERFLOW
from torchops._core.kernels import Kernel, Table
from torchops._logits import scoring
from torchops._logits.rows import Operands, Options
from torchops._pools.softmax import finite_maximum
from torchops._reduce.groups import Groups, GroupsPlan
from torchops._reduce.job import Terms

# On an accelerator, a smaller entropy gains less from blocks than their launches cost.
_MIN_BLOCKS_NUMEL = 2**21


def entropy(groups: Groups, input: Tensor) -> Tensor:
    """Return the entropy of each group's softmax, or 0 if the group keeps nothing above -inf."""
    return _ENTROPY.run(groups.plan, groups, input)


def _times_exp(deviations: Tensor, out: Tensor | None = None) -> Tensor:
    """Return ``deviations * exp(deviations)``, which is 0 and not NaN for -inf."""
    finite = torch.clamp(deviations, min=EXP_UNDERFLOW, out=out)
    return torch.mul(finite, finite.exp(), out=out)


def _terms_gradient(
    deviations: Tensor, grad_total: Tensor, grad_weighted: Tensor, out: Tensor
) -> Tensor:
    """Write the gradient of both ``sum(exp(d))`` and ``sum(d * exp(d))`` into ``out``."""
    factor = torch.addcmul(
        grad_total + grad_weighted, deviations.clamp_min_(EXP_UNDERFLOW), grad_weighted
    )
    return torch.mul(deviations.exp_(), factor, out=out)


_TERMS = Terms(functions=(torch.exp, _times_exp), gradient=_terms_gradient)


def _entropy_by_sums(groups: Groups, input: Tensor) -> Tensor:
    """Return the entropy from two sums of terms, for any kind of groups."""
    total, weighted = groups.sum_terms(input, finite_maximum(groups, input), _TERMS)
    total = total + (total == 0)  # A total of 1 gives an empty group an entropy of 0.
    return total.log() - weighted / total


def _entropy_in_blocks(groups: Groups, input: Tensor) -> Tensor:
    """Return the entropy along the last dim, by scoring the input as logits with no labels."""
    no_labels = input.new_empty((*input.shape[:-1], 0), dtype=torch.int64)
    operands = Operands(input, no_labels, class_mask=groups.mask())
    scores = scoring.score(operands, Options(groups.plan.acc_dtype, with_entropy=True))
    assert scores.entropy is not None
    return scores.entropy.clone()  # The caller may edit the result before the backward pass.


def _blocks_can(plan: GroupsPlan) -> bool:
    """Return whether each group is a whole row along the last dim, as logits are."""
    return plan.dims == (len(plan.shape) - 1,) and not (plan.segmented or plan.spans_ranks)


_ENTROPY: Table[GroupsPlan] = Table(
    "entropy",
    Kernel(
        name="entropy_blocks",
        run=_entropy_in_blocks,
        routes=("device",),  # The CPU's sums work in blocks anyway.
        can=_blocks_can,
        pays=lambda plan: shapes.product(plan.shape) >= _MIN_BLOCKS_NUMEL,
    ),
    portable=_entropy_by_sums,
)
