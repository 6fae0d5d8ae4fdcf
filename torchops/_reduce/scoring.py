"""How rows of logits are scored: in blocks, with a gradient by hand, or by the reference."""

from typing import Any

import torch
from torch import Tensor

from torchops._core import kernels, runtime
from torchops._core.derivatives import by_autograd
from torchops._core.kernels import Kernel, Table
from torchops._reduce import labels
from torchops._reduce.labels import Rows, Wanted


def _results(rows: Rows) -> tuple[Tensor | None, ...]:
    return rows.log_probs, rows.entropy, rows.log_total, rows.peak


class _InBlocks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, temperature: Any, rows: Rows, wanted: Wanted) -> Any:
        rows = labels.with_results(rows, wanted)
        labels.forward(rows)
        ctx.save_for_backward(*rows._replace(log_probs=None))
        ctx.wanted = wanted
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(rows.peak)
        return _results(rows)

    @staticmethod
    def backward(ctx: Any, grad: Any, *others: Any) -> tuple[Tensor | None, ...]:
        rows, wanted = Rows._make(ctx.saved_tensors), ctx.wanted
        grads = [torch.zeros_like(rows.labels, dtype=wanted.dtype) if grad is None else grad]
        grads += others[:2]
        if runtime.backward_route(*[each for each in grads if each is not None]) == "traced":

            def plain(input: Tensor, temperature: Tensor | None) -> tuple[Tensor | None, ...]:
                given = rows._replace(input=input, temperature=temperature)
                return _results(labels.reference(given, wanted))[:3]

            return *by_autograd(plain, [rows.input, rows.temperature], grads), None, None
        rows = labels.with_live(rows)
        make = rows.input.new_zeros if labels.skips_rows(rows) else rows.input.new_empty
        each = (*rows.input.shape[:-1], 1)
        rows = rows._replace(
            grad_log_probs=grads[0],
            grad_entropy=grads[1],
            grad_log_total=grads[2],
            grad_input=make(rows.input.shape),
            grad_temperature=make(each, dtype=wanted.dtype) if ctx.needs_input_grad[1] else None,
        )
        labels.backward(rows)
        return rows.grad_input, rows.grad_temperature, None, None


def _in_blocks(rows: Rows, wanted: Wanted) -> Rows:
    found = _InBlocks.apply(rows.input, rows.temperature, rows, wanted)
    return rows._replace(**dict(zip(labels.RESULTS, found, strict=True)))


TABLE: Table[kernels.Plan] = Table(
    "labels",
    Kernel("label_blocks", _in_blocks, ("cpu", "eager"), can=lambda plan: 0 not in plan.shape),
    portable=labels.reference,
)


def score(rows: Rows, wanted: Wanted) -> Rows:
    """``rows`` with its results. Backward needs the entropy as it is, so hand on a copy."""
    plan = kernels.Plan(*kernels.describe(rows.input, rows.temperature, rows.labels, rows.live))
    return TABLE.run(plan, rows, wanted)
