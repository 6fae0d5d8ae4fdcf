"""Softmax over the kept positions of each row or segment, its normaliser and its entropy."""

from functools import partial

import torch
from torch import Tensor

from torchops._core import arguments, dtype_rules, runtime, shapes, tensors
from torchops._core.arguments import Integer, Integers, Number, Scalar, TensorLike
from torchops._core.dtypes import EXP_UNDERFLOW
from torchops._core.kernels import Kernel, Table
from torchops._core.public import public
from torchops._groups.segments import Segments
from torchops._logits import scoring
from torchops._logits.rows import Operands, Options
from torchops._pools import softmax
from torchops._pools.pooling import Empty, Pooled, pool
from torchops._reduce.groups import Groups, Plan
from torchops._reduce.job import Terms
from torchops.ops import _groupwise as groupwise
from torchops.ops._groupwise import Selection

# On an accelerator, a smaller entropy gains less from blocks than their launches cost.
_MIN_BLOCKS_NUMEL = 2**21

EXPONENTIALS = Terms((torch.exp,), lambda d, grad, out: torch.mul(d.exp_(), grad, out=out))


@public()
def masked_softmax(
    input: Tensor,
    mask: TensorLike | None = None,
    *,
    dim: Integers | None = None,
    lengths: TensorLike | None = None,
    segments: Segments | TensorLike | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Turn the kept scores of each row or segment into weights that add up to 1.

    ``result[b, t] = exp(input[b, t]) / sum(exp(input[b, u]))`` over the kept ``u``, in the input's
    shape. What is not kept gets 0 and no gradient, and so does a whole row that keeps nothing or
    only -inf. Large scores do not overflow.

    Args:
        input: Floating scores.
        mask: Marks the data, and lines up as for :func:`global_avg_pool`.
        dim: The dim or dims to normalise over. By default the last, or the segments' own.
        lengths: In place of ``mask``, for right padding.
        segments: :class:`Segments` other than spans, or ids. Each is normalised apart.
        dtype: The result's dtype: by default the input's, or under autocast at least float32.

    Example:
        >>> torchops.masked_softmax(torch.full((2, 3), 135.0), lengths=[2, 0])
        tensor([[0.5000, 0.5000, 0.0000],
                [0.0000, 0.0000, 0.0000]])
        >>> torchops.masked_softmax(torch.zeros(3), segments=[0, 1, 0])
        tensor([0.5000, 1.0000, 0.5000])
    """
    return _softmax(
        "masked_softmax", input, Selection(mask, dim, lengths, segments), dtype, False, 0
    )


@public()
def masked_log_softmax(
    input: Tensor,
    mask: TensorLike | None = None,
    *,
    dim: Integers | None = None,
    lengths: TensorLike | None = None,
    segments: Segments | TensorLike | None = None,
    dtype: torch.dtype | None = None,
    fill_value: Number = -torch.inf,
) -> Tensor:
    """The logarithm of :func:`masked_softmax`, accurate for unlikely positions too.

    What is not kept gets ``fill_value`` and no gradient, and so does a whole row that keeps nothing
    or only -inf. A kept -inf stays -inf.

    Example:
        >>> torchops.masked_log_softmax(torch.zeros(1, 3), lengths=[2])
        tensor([[-0.6931, -0.6931,    -inf]])
    """
    selection = Selection(mask, dim, lengths, segments)
    return _softmax("masked_log_softmax", input, selection, dtype, True, fill_value)


def _softmax(
    op: str, input: Tensor, selection: Selection, dtype: torch.dtype | None, log: bool, fill: Number
) -> Tensor:
    arguments.check_dense(op, "input", input)
    types = dtype_rules.for_scores(op, input, dtype_rules.under_autocast(input, dtype))
    fill = arguments.number(op, "fill_value", fill, types.result)
    if selection.dim is None and selection.segments is None:
        selection = selection._replace(dim=-1)
    call = groupwise.plan(op, input, selection, types)
    return groupwise.run(call, partial(_softmax_of_groups, log=log, fill=fill))


def _softmax_of_groups(groups: Groups, input: Tensor, log: bool, fill: Scalar) -> Tensor:
    if 0 in input.shape:
        return input.to(groups.plan.result_dtype, copy=True)
    return _SOFTMAX.run(groups.plan, groups, input, log, fill)


def _by_sums(groups: Groups, input: Tensor, log: bool, fill: Scalar) -> Tensor:
    # A group of nothing but -inf counts as padding. One with +inf is NaN throughout, as in PyTorch.
    peak = tensors.to(groups.reduce(input.detach(), "amax"), groups.plan.acc_dtype)
    live = peak != -torch.inf
    scores = groups.fill(input - groups.broadcast(torch.where(live, peak, 0)), -torch.inf)
    terms = scores.exp()
    total = torch.threshold(groups.reduce(terms, "sum"), 0, 1)  # 1 in place of 0
    if log:
        result = scores - groups.broadcast(total.log())
    else:
        result = terms * groups.broadcast(total.reciprocal())
    if log or runtime.may_need_grad(result):  # otherwise such a group has its zeros already
        groups = groups.only(live)
    return groups.fill(tensors.to(result, groups.plan.result_dtype), fill)


_SOFTMAX: Table[Plan] = Table(
    "softmax",
    Kernel(
        "fused_softmax",
        softmax.softmax,
        ("cpu", "eager"),
        can=lambda plan: len(plan.dims) == 1 and not (plan.segmented or plan.across),
    ),
    portable=_by_sums,
)


@public()
def global_logsumexp_pool(
    input: Tensor,
    mask: TensorLike | None = None,
    *,
    dim: Integers | None = None,
    lengths: TensorLike | None = None,
    segments: Segments | TensorLike | None = None,
    indices: TensorLike | None = None,
    batch_dims: Integer = 0,
    keepdim: bool = False,
    empty: Empty = -torch.inf,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Take a smooth maximum of the kept positions of each row.

    ``result[b, c] = log(sum(exp(input[b, t, c])))`` over the kept ``t``, without overflow. A row
    that keeps only -inf gives -inf, with a zero gradient, and by default so does an empty one.
    ``input`` is floating, and under autocast half precision gives float32. The other
    arguments are those of :func:`global_avg_pool`.

    Example:
        >>> torchops.global_logsumexp_pool(torch.tensor([[500.0, 500.0, 9e9]]), dim=1, lengths=2)
        tensor([500.6931])
    """
    return pool(
        "global_logsumexp_pool",
        _log_sum_exp,
        dtype_rules.for_scores,
        input,
        mask,
        dim=dim,
        lengths=lengths,
        segments=segments,
        indices=indices,
        batch_dims=batch_dims,
        keepdim=keepdim,
        empty=empty,
        dtype=dtype_rules.under_autocast(input, dtype),
    )


def _peak(groups: Groups, input: Tensor) -> Tensor:
    """A finite shift that stops ``exp`` from overflowing."""
    peak = groups.reduce(input.detach(), "amax")
    return tensors.to(peak, groups.plan.acc_dtype).nan_to_num(0, 0, 0)


def _log_sum_exp(groups: Groups, input: Tensor) -> Pooled:
    peak = _peak(groups, input)
    (total,) = groups.sum_terms(input, peak, EXPONENTIALS)
    if not runtime.may_need_grad(total):
        return Pooled(total.log() + peak, groups.nonempty())
    # A group that keeps nothing above -inf adds up to 0, where the logarithm's slope is infinite.
    is_zero = total == 0
    values = ((total + is_zero).log() + peak).masked_fill(is_zero, -torch.inf)
    return Pooled(values, groups.nonempty())


@public()
def masked_entropy(
    input: Tensor,
    mask: TensorLike | None = None,
    *,
    dim: Integers | None = None,
    lengths: TensorLike | None = None,
    segments: Segments | TensorLike | None = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """The entropy, in nats, of :func:`masked_softmax` with the same arguments.

    ``result[b] = -sum(p[b, t] * log(p[b, t]))`` over the kept ``t``, shaped like a pool's. A score
    of -inf adds nothing to it, and no NaN to a gradient. A row that keeps nothing, or only -inf,
    gives 0. Half precision gives float32, unless ``dtype`` says otherwise.

    Example:
        >>> torchops.masked_entropy(torch.tensor([1.0, 0.0, -torch.inf]))
        tensor(0.5822)
    """
    if dim is None and segments is None and not getattr(input, "is_nested", False):
        dim = -1
    return pool(
        "masked_entropy",
        _entropy,
        dtype_rules.for_scores,
        input,
        mask,
        dim=dim,
        lengths=lengths,
        segments=segments,
        keepdim=keepdim,
        empty=0,
        dtype=dtype_rules.or_float32(input, dtype),
    )


def _times_exp(deviations: Tensor, out: Tensor | None = None) -> Tensor:
    finite = torch.clamp(deviations, min=EXP_UNDERFLOW, out=out)  # or -inf * 0 would be NaN
    return torch.mul(finite, finite.exp(), out=out)


def _entropy_gradient(deviations: Tensor, plain: Tensor, weighted: Tensor, out: Tensor) -> Tensor:
    factor = torch.addcmul(plain + weighted, deviations.clamp_min_(EXP_UNDERFLOW), weighted)
    return torch.mul(deviations.exp_(), factor, out=out)


ENTROPY_TERMS = Terms((torch.exp, _times_exp), _entropy_gradient)


def _entropy(groups: Groups, input: Tensor) -> Pooled:
    return Pooled(_ENTROPY.run(groups.plan, groups, input))


def _entropy_by_sums(groups: Groups, input: Tensor) -> Tensor:
    total, weighted = groups.sum_terms(input, _peak(groups, input), ENTROPY_TERMS)
    total = total + (total == 0)
    return total.log() - weighted / total


def _entropy_in_blocks(groups: Groups, input: Tensor) -> Tensor:
    no_labels = input.new_empty((*input.shape[:-1], 0), dtype=torch.int64)
    operands = Operands(input, no_labels, class_mask=groups.mask())
    entropy = scoring.score(operands, Options(groups.plan.acc_dtype, with_entropy=True)).entropy
    assert entropy is not None
    return entropy.clone()


_ENTROPY: Table[Plan] = Table(
    "entropy",
    Kernel(
        "entropy_blocks",
        _entropy_in_blocks,
        ("eager",),  # the CPU's sums work in blocks anyway
        can=lambda plan: (
            plan.dims == (len(plan.shape) - 1,) and not (plan.segmented or plan.across)
        ),
        pays=lambda plan: shapes.product(plan.shape) >= _MIN_BLOCKS_NUMEL,
    ),
    portable=_entropy_by_sums,
)
