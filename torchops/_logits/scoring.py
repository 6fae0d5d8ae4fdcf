"""Chooses how rows are scored, and connects the eager kernels to autograd and to the compiler.

An eager call reaches the kernels through an ``autograd.Function``, and a compiled graph through a
pair of custom operators. The two take the same arguments, which are the fields of ``Operands`` and
then of ``Options``, and they share one backward pass. Every other call runs the reference.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchops._core import bounds, custom_ops, kernels, runtime
from torchops._core.derivatives import by_autograd
from torchops._core.kernels import Kernel, Table
from torchops._logits import blockwise, head, reference
from torchops._logits.rows import (
    BackwardInputs,
    Gradients,
    Needs,
    Operands,
    Options,
    Scores,
    skips_masked_rows,
)


def score(operands: Operands, options: Options) -> Scores:
    """Score each row. Callers must clone the entropy, which the backward pass saves."""
    plan = kernels.CallPlan(*kernels.describe(*operands))
    plan.kind = "logits" if operands.weight is None else "head"
    return TABLE.run(plan, operands, options)


def _zero_scores(operands: Operands, options: Options) -> Scores:
    def zeros(width: int, dtype: torch.dtype = options.dtype) -> Tensor:
        # Selective checkpointing might save the result of new_zeros, which must then not change.
        return operands.input.new_empty((*operands.input.shape[:-1], width), dtype=dtype).zero_()

    return Scores(
        log_probs=zeros(operands.labels.shape[-1]),
        peak=zeros(1),
        entropy=zeros(1) if options.with_entropy else None,
        log_total=zeros(1) if options.with_log_total else None,
        argmax=zeros(1, torch.int64) if options.with_argmax else None,
    )


def _forward(operands: Operands, options: Options) -> Scores:
    scores = _zero_scores(operands, options)
    if operands.weight is None:
        blockwise.forward(operands, scores)
    else:
        head.forward(operands, scores, options.matmul_dtype)
    return scores


def _empty_gradients(operands: Operands, options: Options, needs: Needs) -> Gradients:
    """Allocate the gradients that are needed. The kernel for logits always writes the input's."""
    input, weight, bias = operands.input, operands.weight, operands.bias

    def wide(shape: Sequence[int]) -> Tensor:
        return input.new_empty(shape, dtype=options.dtype)

    return Gradients(
        input=input.new_empty(input.shape) if needs.input or weight is None else None,
        temperature=wide((*input.shape[:-1], 1)) if needs.temperature else None,
        weight=wide(weight.shape) if weight is not None and needs.weight else None,
        bias=wide(bias.shape) if bias is not None and needs.bias else None,
    )


def _backward(
    operands: Operands, inputs: BackwardInputs, options: Options, needs: Needs
) -> Gradients:
    """Return the gradients in ``needs``, computed one block of logits at a time."""
    # A row of nothing but -inf has a gradient of 0, so from here on it counts as masked.
    row_mask = bounds.intersect_masks(operands.row_mask, inputs.peak != -torch.inf)
    keeps_all = row_mask is None or bounds.is_known_true(row_mask)
    operands = operands._replace(row_mask=None if keeps_all else row_mask)
    gradients = _empty_gradients(operands, options, needs)
    for gradient in (
        gradients if skips_masked_rows(operands) else (gradients.weight, gradients.bias)
    ):
        if gradient is not None:
            gradient.zero_()
    if operands.weight is None:
        blockwise.backward(operands, inputs, gradients)
    else:
        head.backward(operands, inputs, gradients, options.matmul_dtype)
    return gradients


def _backward_by_autograd(
    operands: Operands, inputs: BackwardInputs, options: Options, needs: Needs
) -> Gradients:
    """Differentiate the reference, for a backward pass that is batched or itself differentiated."""

    def differentiable_scores(*values: Any) -> "tuple[Tensor | None, ...]":
        replaced = dict(zip(Gradients._fields, values, strict=True))
        scores = reference.score(operands._replace(**replaced), options)
        return scores.log_probs, scores.entropy, scores.log_total

    values = [getattr(operands, name) for name in Gradients._fields]
    grads = inputs.grad_log_probs, inputs.grad_entropy, inputs.grad_log_total
    return Gradients._make(by_autograd(differentiable_scores, values, grads))


def _parse(arguments: Sequence[Any]) -> tuple[Operands, Options]:
    """Group the flat arguments that autograd and the dispatcher pass."""
    named = dict(zip(Operands._fields + Options._fields, arguments, strict=True))
    operands = Operands._make([named[name] for name in Operands._fields])
    return operands, Options._make([named[name] for name in Options._fields])


def _setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Any]) -> None:
    (operands, ctx.options), scores = _parse(inputs), Scores._make(output)
    ctx.save_for_backward(*operands, scores.peak, scores.entropy)
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(scores.peak)


def _run_backward(kernel: Callable[..., Gradients], ctx: Any, grads: Scores) -> tuple[Any, ...]:
    """Call ``kernel`` on what ``_setup_context`` saved, and return each argument's gradient."""
    *saved_operands, peak, entropy = ctx.saved_tensors
    operands, options = Operands._make(saved_operands), ctx.options
    grads = _without_placeholders(grads, options)
    if grads.log_probs is None:
        grads = grads._replace(log_probs=torch.zeros_like(operands.labels, dtype=options.dtype))
    entropy = None if grads.entropy is None else entropy
    inputs = BackwardInputs(peak, entropy, grads.log_probs, grads.entropy, grads.log_total)
    needs_grad = dict(zip(Operands._fields + Options._fields, ctx.needs_input_grad, strict=True))
    needs = Needs._make([needs_grad[name] for name in Needs._fields])
    gradients = kernel(operands, inputs, options, needs)
    # Autograd adds up the rows of a shared temperature, and rounds the wide gradients.
    return tuple(getattr(gradients, name) if need else None for name, need in needs_grad.items())


class _ScoreRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor | None, ...]:
        scores = _forward(*_parse(arguments))
        _setup_context(ctx, arguments, scores)
        return tuple(scores)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        defined = [grad for grad in grads if grad is not None]
        is_traced = bool(defined) and runtime.backward_route(*defined) == "traced"
        kernel = _backward_by_autograd if is_traced else _backward
        return _run_backward(kernel, ctx, Scores._make(grads))


def _with_placeholders(results: Scores | Gradients, like: Tensor) -> Any:
    """Put an empty tensor in place of each None, which an operator cannot return."""
    return tuple(like.new_empty(0) if result is None else result for result in results)


def _without_placeholders(scores: Scores, options: Options) -> Scores:
    return scores._replace(
        entropy=scores.entropy if options.with_entropy else None,
        log_total=scores.log_total if options.with_log_total else None,
        argmax=scores.argmax if options.with_argmax else None,
    )


def _score_rows(
    input: Tensor,
    labels: Tensor,
    row_mask: Tensor | None,
    temperature: Tensor | None,
    class_mask: Tensor | None,
    softcap: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    dtype: torch.dtype,
    matmul_dtype: torch.dtype,
    with_entropy: bool,
    with_log_total: bool,
    with_argmax: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Return the fields of ``Scores``. The annotations are the operator's schema."""
    operands = Operands(input, labels, row_mask, temperature, class_mask, softcap, weight, bias)
    options = Options(dtype, matmul_dtype, with_entropy, with_log_total, with_argmax)
    return _with_placeholders(_forward(operands, options), input)


def _fake_score_rows(input: Tensor, *others: Any) -> Any:
    return _with_placeholders(_zero_scores(*_parse((input, *others))), input)


def _score_rows_backward(
    input: Tensor,
    labels: Tensor,
    row_mask: Tensor | None,
    temperature: Tensor | None,
    class_mask: Tensor | None,
    softcap: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    peak: Tensor,
    entropy: Tensor | None,
    grad_log_probs: Tensor,
    grad_entropy: Tensor | None,
    grad_log_total: Tensor | None,
    dtype: torch.dtype,
    matmul_dtype: torch.dtype,
    needs: Sequence[bool],
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the fields of ``Gradients``, for which ``needs`` has one flag each."""
    operands = Operands(input, labels, row_mask, temperature, class_mask, softcap, weight, bias)
    inputs = BackwardInputs(peak, entropy, grad_log_probs, grad_entropy, grad_log_total)
    gradients = _backward(operands, inputs, Options(dtype, matmul_dtype), Needs._make(needs))
    return _with_placeholders(gradients, input)


def _fake_score_rows_backward(*arguments: Any) -> Any:
    *tensors, dtype, matmul_dtype, needs = arguments
    operands = Operands(**dict(zip(Operands._fields, tensors, strict=False)))
    gradients = _empty_gradients(operands, Options(dtype, matmul_dtype), Needs._make(needs))
    return _with_placeholders(gradients, operands.input)


def _backward_by_operator(
    operands: Operands, inputs: BackwardInputs, options: Options, needs: Needs
) -> Gradients:
    arguments = *operands, *inputs, options.dtype, options.matmul_dtype, list(needs)
    return Gradients._make(_BACKWARD_OPERATOR(*arguments))


_BACKWARD_OPERATOR = custom_ops.define(_score_rows_backward, fake=_fake_score_rows_backward)
_OPERATOR = custom_ops.define(
    _score_rows,
    fake=_fake_score_rows,
    setup_context=_setup_context,
    backward=lambda ctx, *grads: _run_backward(_backward_by_operator, ctx, Scores._make(grads)),
)


def _score_eagerly(operands: Operands, options: Options) -> Scores:
    return Scores._make(_ScoreRows.apply(*operands, *options))


def _score_by_operator(operands: Operands, options: Options) -> Scores:
    return _without_placeholders(Scores(*_OPERATOR(*operands, *options)), options)


def _operator_pays(plan: kernels.CallPlan) -> bool:
    """Return whether a compiled graph should call the eager kernel through a custom operator.

    Inductor would build all of an output layer's logits at once. On the CPU, the last bits of its
    results would also depend on the other rows of the batch.
    """
    return plan.kind == "head" or plan.device.type == "cpu"


TABLE: Table[kernels.CallPlan] = Table(
    "labels",
    Kernel(
        "label_blocks",
        _score_eagerly,
        ("cpu", "device"),
        can=lambda plan: 0 not in plan.shape,
        kinds=("logits", "head"),
    ),
    Kernel(
        "operator",
        _score_by_operator,
        ("traced",),
        can=lambda plan: 0 not in plan.shape and runtime.may_call_operator(),
        pays=_operator_pays,
        kinds=("logits", "head"),
    ),
    portable=reference.score,
)
