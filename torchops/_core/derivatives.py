"""Second derivatives for a hand-written backward pass, which is only ever a first one."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def by_autograd(
    reference: Callable[..., Any], inputs: Sequence[Any], grads: Sequence[Tensor]
) -> list[Tensor | None]:
    """The gradients of ``reference(*inputs)``, with a graph if this backward pass builds one."""
    graph, needs = torch.is_grad_enabled(), [t is not None and t.requires_grad for t in inputs]
    with torch.enable_grad():
        # Views, so that each gradient is a partial one even if one input comes from another.
        given = [t.view_as(t) if need else t for t, need in zip(inputs, needs, strict=True)]
        results = reference(*given)
    wanted = [t for t, need in zip(given, needs, strict=True) if need]
    found = iter(torch.autograd.grad(results, wanted, grads, create_graph=graph))
    return [next(found) if need else None for need in needs]
