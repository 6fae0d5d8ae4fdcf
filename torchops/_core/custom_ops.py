"""Custom operators, by which a compiled graph calls our eager kernels.

A graph calls one where Inductor cannot match the kernel's speed, or would undo its saving of
memory. Exported graphs and ``torch.func`` never do: see ``runtime.may_call_operator``.
"""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def _source_fingerprint() -> str:
    """Return a short hash of all the package's source files."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]


# PyTorch's disk cache holds an operator's traced backward pass, but knows the operator only by its
# name and arguments. With our source in the overload's name, an upgrade never gets a stale graph.
_OVERLOAD = f"source_{_source_fingerprint()}"


library = torch.library.Library("torchops", "FRAGMENT")


def define(
    kernel: Callable[Arguments, Result],
    *,
    fake: Callable[..., Result],
    setup_context: Callable[..., None] | None = None,
    backward: Callable[..., Any] | None = None,
) -> Callable[Arguments, Result]:
    """Define the operator ``torchops::<name of kernel>``, and return it.

    Args:
        kernel: The eager function. Its annotations become the schema, as in
            ``torch.library.custom_op``, whose own wrapper costs too much on each call. It gets
            detached tensors, and returns one tensor or several, none of them an argument.
        fake: Takes the same arguments, and returns empty, contiguous tensors like the results.
        setup_context: As in ``torch.library.register_autograd``.
        backward: As in ``torch.library.register_autograd``. The compiler traces it.
    """
    name = f"{kernel.__name__.lstrip('_')}.{_OVERLOAD}"

    def run(*arguments: Any) -> Any:
        """Run the kernel outside autograd, and give its results the layout that the fake has."""
        detached = [_without_grad(argument) for argument in arguments]
        results: Any = kernel(*detached)  # type: ignore[call-arg]
        if isinstance(results, Tensor):
            return _as_result(results)
        return type(results)([_as_result(result) for result in results])

    library.define(name + torch.library.infer_schema(kernel, mutates_args=()))
    library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"torchops::{name}", fake, lib=library)
    if backward is not None:
        torch.library.register_autograd(
            f"torchops::{name}", backward, setup_context=setup_context, lib=library
        )
    return getattr(getattr(torch.ops.torchops, kernel.__name__.lstrip("_")), _OVERLOAD)


def _without_grad(argument: Any) -> Any:
    """Detach ``argument`` if it is a tensor that requires grad."""
    needs_grad = isinstance(argument, Tensor) and argument.requires_grad
    return argument.detach() if needs_grad else argument


def _as_result(tensor: Tensor) -> Tensor:
    """Match the fake's strides. A view is detached, or the graph's caller could not edit it."""
    return tensor.contiguous().detach()
