"""How rows are scored: in blocks, with a gradient by hand, or by the reference."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchops._core import kernels, opaque, runtime
from torchops._core.derivatives import by_autograd
from torchops._core.kernels import Kernel, Table
from torchops._core.opaque import Tensors
from torchops._reduce import head, labels
from torchops._reduce.head import Head
from torchops._reduce.labels import Rows, Wanted


class Given(NamedTuple):
    """The differentiable tensors come first."""

    input: Tensor  # logits, or hidden states if there is a weight
    temperature: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    labels: Tensor
    live: Tensor | None = None
    classes: Tensor | None = None
    softcap: Tensor | None = None

    def rows(self, *results: Tensor | None) -> Rows:
        own = self.live, self.temperature, self.classes, self.softcap
        return Rows(self.input, self.labels, *own, *results)


class Scores(NamedTuple):
    log_probs: Tensor
    entropy: Tensor | None
    log_total: Tensor | None
    peak: Tensor


def _scores(rows: Rows) -> Scores:
    return Scores._make([getattr(rows, name) for name in labels.RESULTS])


def _reference(given: Given, wanted: Wanted) -> Scores:
    rows = given.rows()
    if given.weight is not None:
        rows = rows._replace(
            input=Head(given.weight, given.bias).to(wanted.product).logits(rows)[0]
        )
    return _scores(labels.reference(rows, wanted))


def _forward(given: Given, wanted: Wanted) -> Scores:
    rows = labels.with_results(given.rows(), wanted)
    if given.weight is None:
        labels.forward(rows)
    else:
        head.forward(rows, Head(given.weight, given.bias).to(wanted.product))
    return _scores(rows)


def _backward(
    given: Given, found: Tensors, grads: Tensors, needs: Tensors, wanted: Wanted
) -> Tensors:
    """The gradients of ``given``, with the temperature's for each row."""
    rows, shape = labels.with_live(given.rows(*found, *grads)), given.input.shape
    make = rows.input.new_zeros if labels.skips_rows(rows) else rows.input.new_empty
    rows = rows._replace(
        grad_input=make(shape) if needs[0] or given.weight is None else None,
        grad_temperature=make((*shape[:-1], 1), dtype=wanted.dtype) if needs[1] else None,
    )
    own: list[Any] = [
        each.new_empty(each.shape, dtype=wanted.dtype).zero_()
        if need and each is not None
        else None
        for each, need in zip((given.weight, given.bias), needs[2:4], strict=True)
    ]
    if given.weight is None:
        labels.backward(rows)
    else:
        head.backward(rows, Head(given.weight, given.bias).to(wanted.product), *own)
    return rows.grad_input if needs[0] else None, rows.grad_temperature, *own


class _InBlocks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, wanted: Wanted, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        found, ctx.wanted = _forward(Given._make(given), wanted), wanted
        ctx.save_for_backward(*given, *found[1:])
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(found.peak)
        return tuple(found)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *others: Tensor | None) -> tuple[object, ...]:
        saved, wanted = ctx.saved_tensors, ctx.wanted
        given, found = Given._make(saved[:-3]), (None, *saved[-3:])
        grad = torch.zeros_like(given.labels, dtype=wanted.dtype) if grad is None else grad
        grads, rest = (grad, *others[:2]), given[4:]
        if runtime.backward_route(*[each for each in grads if each is not None]) == "traced":
            own = by_autograd(
                lambda *t: _reference(Given._make(t + rest), wanted)[:3], given[:4], grads
            )
        else:
            own = list(_backward(given, found, grads, ctx.needs_input_grad[1:], wanted))
        return None, *own, *[None] * len(rest)


def _wanted(options: Sequence[int]) -> Wanted:
    dtype, entropy, log_total, product = options[:4]
    return Wanted(opaque.DTYPES[dtype], bool(entropy), bool(log_total), opaque.DTYPES[product])


def _present(tensors: Tensors) -> list[Tensor]:
    return [each for each in tensors if each is not None]


def _by_operator(given: Given, wanted: Wanted) -> Scores:
    dtype, product = opaque.DTYPES.index(wanted.dtype), opaque.DTYPES.index(wanted.product)
    options = dtype, int(wanted.entropy), int(wanted.log_total), product
    found = _with_absent(opaque.call("score", given, options), wanted)
    return found._replace(peak=found.peak.detach())


def _with_absent(found: Tensors, wanted: Wanted) -> Scores:
    entropy = found[1] if wanted.entropy else None
    log_total = found[-2] if wanted.log_total else None
    return Scores(found[0], entropy, log_total, found[-1])


def _graph_backward(
    given: Tensors, found: Tensors, grads: Tensors, needs: Tensors, *options: int
) -> Tensors:
    wanted, flags = _wanted(options), [int(bool(each)) for each in needs[:4]]
    tensors = *given, *_with_absent(found, wanted)[1:], *_with_absent(grads, wanted)[:3]
    results = iter(opaque.call("score backward", tensors, [*options, *flags]))
    return [
        next(results).sum_to_size(t.shape) if need else None
        for t, need in zip(given, flags, strict=False)
    ]


def _blank_gradients(tensors: Tensors, *options: int) -> list[Tensor]:
    given, dtype = Given._make(tensors[:-6]), _wanted(options).dtype
    every = [given.input, given.input[..., :1], given.weight, given.bias]
    dtypes = given.input.dtype, dtype, dtype, dtype
    return [
        t.new_empty(t.shape, dtype=d)
        for t, d, need in zip(every, dtypes, options[4:], strict=True)
        if need and t is not None
    ]


def _gradients(tensors: Tensors, *options: int) -> list[Tensor]:
    given, found, grads = Given._make(tensors[:-6]), (None, *tensors[-6:-3]), tensors[-3:]
    return _present(_backward(given, found, grads, options[4:], _wanted(options)))


opaque.ROUTINES["score"] = opaque.Routine(
    lambda given, *options: _present(_forward(Given(*given), _wanted(options))),
    lambda given, *options: _present(
        _scores(labels.with_results(Given(*given).rows(), _wanted(options)))
    ),
    _graph_backward,
)
opaque.ROUTINES["score backward"] = opaque.Routine(_gradients, _blank_gradients)


def _operator_pays(plan: kernels.Plan) -> bool:
    """Inductor builds all of a head's logits, and on the CPU its bits depend on the batch."""
    return plan.kind == "head" or plan.device.type == "cpu"


TABLE: Table[kernels.Plan] = Table(
    "labels",
    Kernel(
        "label_blocks",
        lambda given, wanted: Scores(*_InBlocks.apply(wanted, *given)),
        ("cpu", "eager"),
        can=lambda plan: 0 not in plan.shape,
        jobs=("logits", "head"),
    ),
    Kernel(
        "operator",
        _by_operator,
        ("traced",),
        can=lambda plan: 0 not in plan.shape and runtime.may_call_operator(),
        pays=_operator_pays,
        jobs=("logits", "head"),
    ),
    portable=_reference,
)


def score(given: Given, wanted: Wanted) -> Scores:
    """Backward needs the entropy as it is, so hand on a copy."""
    plan = kernels.Plan(*kernels.describe(given.input, given.temperature, *given[2:]))
    plan.kind = "logits" if given.weight is None else "head"
    return TABLE.run(plan, given, wanted)
