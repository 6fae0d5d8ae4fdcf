"""Higher derivatives for ops whose backward pass is written by hand.

A hand-written backward pass gives only first derivatives. When more is asked for, it runs the op
again in plain operators, and lets autograd differentiate those.
"""

from collections.abc import Callable, Sequence
from typing import TypeGuard

import torch
from torch import Tensor


def by_autograd(
    reference: Callable[..., Tensor | Sequence[Tensor | None]],
    inputs: Sequence[Tensor | None],
    grads: Sequence[Tensor | None],
) -> list[Tensor | None]:
    """Return the gradients of ``reference(*inputs)``, with a graph if grad mode is on.

    ``grads`` has a gradient or None for each result. An input that needs no gradient gets None.
    """
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # With views, each gradient is a partial one even if one input was computed from another.
        views = [tensor.view_as(tensor) if _requires_grad(tensor) else tensor for tensor in inputs]
        results = reference(*views)
    pairs = zip([results] if isinstance(results, Tensor) else results, grads, strict=True)
    used = [(result, grad) for result, grad in pairs if result is not None and grad is not None]
    outputs, grad_outputs = zip(*used, strict=True)
    differentiable = [view for view in views if _requires_grad(view)]
    gradients = iter(
        torch.autograd.grad(outputs, differentiable, grad_outputs, create_graph=create_graph)
    )
    return [next(gradients) if _requires_grad(view) else None for view in views]


def _requires_grad(tensor: Tensor | None) -> TypeGuard[Tensor]:
    """Return whether an optional input is a tensor that requires grad."""
    return tensor is not None and tensor.requires_grad
