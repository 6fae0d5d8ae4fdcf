"""One operator by which a compiled graph calls eager code, where Inductor cannot match that."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from torchops._core import runtime

Tensors: TypeAlias = Sequence[Any]  # of which any may be None
DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)  # to pass one by its number


class Routine(NamedTuple):
    """Each function takes the tensors and the integer options."""

    run: Callable[..., Sequence[Tensor]]
    blank: Callable[..., Sequence[Tensor]]  # tensors like the results
    # It also takes the results, their gradients, and which tensors need one. It is traced.
    backward: Callable[..., Tensors] | None = None


ROUTINES: dict[str, Routine] = {}


def call(name: str, tensors: Tensors, options: Sequence[int]) -> list[Tensor]:
    places = [place for place, each in enumerate(tensors) if each is not None]
    given = [tensors[place] for place in places]
    return torch.ops.torchops._call(name, given, [*places, len(tensors)], list(options))


def _spread(given: Sequence[object], places: Sequence[int]) -> Tensors:
    found = dict(zip(places, given, strict=False))
    return [found.get(place) for place in range(places[-1])]


def _run(name: str, given: Tensors, places: list[int], options: list[int]) -> list[Tensor]:
    detached = [each.detach() if each.requires_grad else each for each in given]
    return [each.contiguous() for each in ROUTINES[name].run(_spread(detached, places), *options)]


def _blank(name: str, given: Tensors, places: list[int], options: list[int]) -> list[Tensor]:
    return list(ROUTINES[name].blank(_spread(given, places), *options))


def _save(ctx: Any, inputs: Any, output: list[Tensor]) -> None:
    ctx.name, given, ctx.places, ctx.options = inputs
    ctx.needs = _spread([each.requires_grad for each in given], ctx.places)
    ctx.save_for_backward(*given, *output)


def _backward(ctx: Any, grads: list[Tensor]) -> tuple[object, ...]:
    backward, saved, count = ROUTINES[ctx.name].backward, ctx.saved_tensors, len(ctx.places) - 1
    assert backward is not None
    found = backward(
        _spread(saved[:count], ctx.places), saved[count:], grads, ctx.needs, *ctx.options
    )
    return None, [found[p] if p < len(found) else None for p in ctx.places[:-1]], None, None


runtime.library.define("_call(str name, Tensor[] given, int[] places, int[] options) -> Tensor[]")
runtime.library.impl("_call", _run, "CompositeExplicitAutograd")
torch.library.register_fake("torchops::_call", _blank, lib=runtime.library)
torch.library.register_autograd(
    "torchops::_call", _backward, setup_context=_save, lib=runtime.library
)
