"""A way to give an op on groups a hand-written first derivative, as ``jax.custom_vjp`` does."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchops._core import runtime
from torchops._core.derivatives import by_autograd
from torchops._reduce.groups import Groups


class CustomVJP(NamedTuple):
    """An op on groups whose first derivative costs far less by hand than by autograd.

    Graphs, transforms and higher derivatives all differentiate ``reference`` instead.

    Attributes:
        reference: ``reference(groups, *inputs)`` returns the result by differentiable operators.
        forward: ``forward(groups, *inputs)`` returns the result, and the tensors other than the
            inputs that ``backward`` needs.
        backward: ``backward(groups, grad, *inputs, *saved)`` returns a gradient for each input.
    """

    reference: Callable[..., Tensor]
    forward: Callable[..., tuple[Tensor, Sequence[Tensor | None]]]
    backward: Callable[..., Sequence[Tensor | None]]

    @staticmethod
    def needs_reference(groups: Groups, *inputs: Tensor | None) -> bool:
        """Return whether a graph or a transform may differentiate a call on these inputs."""
        needs_grad = [tensor is not None and runtime.may_need_grad(tensor) for tensor in inputs]
        return groups.plan.route == "traced" and any(needs_grad)

    def apply(self, groups: Groups, *inputs: Tensor | None) -> Tensor:
        """Run the op in the cheapest way that still gives every derivative that may be needed."""
        if self.needs_reference(groups, *inputs):
            return self.reference(groups, *inputs)
        if any([runtime.records_grad(tensor) for tensor in inputs]):
            return _WithCustomVJP.apply(self, groups, *inputs)
        result, _saved = self.forward(groups, *inputs)
        return result


class _WithCustomVJP(torch.autograd.Function):
    """This connects the functions of a ``CustomVJP`` to eager autograd."""

    @staticmethod
    def forward(ctx: Any, vjp: CustomVJP, groups: Groups, *inputs: Tensor | None) -> Tensor:
        """Run the op, and save its tensors where saved-tensor hooks can see them."""
        result, saved = vjp.forward(groups, *inputs)
        ctx.save_for_backward(groups.user_mask(), *inputs, *saved)
        ctx.groups = groups.with_mask(None)
        ctx.input_count = len(inputs)
        # The forward function is not kept, since it may hold tensors that hooks would not see.
        ctx.reference = vjp.reference
        ctx.first_derivative = vjp.backward
        return result.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Run the hand-written derivative, unless this pass is itself differentiated or traced."""
        mask, *inputs_and_saved = ctx.saved_tensors
        groups = ctx.groups.for_backward(mask, grad)
        if groups.plan.route == "traced":
            inputs = inputs_and_saved[: ctx.input_count]
            return None, None, *by_autograd(partial(ctx.reference, groups), inputs, [grad])
        return None, None, *ctx.first_derivative(groups, grad, *inputs_and_saved)
