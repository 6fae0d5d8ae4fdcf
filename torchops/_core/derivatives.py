"""Second derivatives for a hand-written backward pass, which is only ever a first one."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def by_autograd(
    reference: Callable[..., Tensor | Sequence[Tensor | None]],
    inputs: Sequence[Tensor | None],
    grads: Sequence[Tensor | None],
) -> list[Tensor | None]:
    """The gradients of ``reference(*inputs)``, with a graph if this backward pass builds one."""
    graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views, so that each gradient is a partial one even if one input comes from another.
        given = [t.view_as(t) if t is not None and t.requires_grad else t for t in inputs]
        results = reference(*given)
    pairs = zip([results] if isinstance(results, Tensor) else results, grads, strict=True)
    used = [(result, grad) for result, grad in pairs if result is not None and grad is not None]
    wanted = [t for t in given if t is not None and t.requires_grad]
    outputs, slopes = zip(*used, strict=True)
    found = iter(torch.autograd.grad(outputs, wanted, slopes, create_graph=graph))
    return [next(found) if t is not None and t.requires_grad else None for t in given]
