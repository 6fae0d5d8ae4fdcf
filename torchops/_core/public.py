"""What every public function does about the tracers and ``no_grad``."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar, cast

import torch
from torch import Tensor

from torchops._core import runtime

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_ORDINARY = frozenset({Tensor, torch.nn.Parameter, type(None), bool, int, float, str, torch.dtype})


def public(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Make ``function`` one node under ``torch.fx``, and its results editable in place."""
    in_place = function.__name__.endswith("_")

    def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if runtime.is_compiling():
            return function(*args, **kwargs)
        if (proxy := _first_proxy((*args, *kwargs.values()))) is not None:
            return cast(Result, proxy.tracer.create_proxy("call_function", wrapper, args, kwargs))
        result = function(*args, **kwargs)
        if torch.is_grad_enabled() or in_place or kwargs.get("out") is not None:
            return result
        return result if runtime.is_traced() else _detached(result)

    # Dynamo counts recompilations by code object, so each function needs one of its own.
    wrapper.__code__ = wrapper.__code__.replace(co_name=function.__name__)
    return functools.wraps(function)(wrapper)


def refuse_jit_trace(op: str, what: str) -> None:
    """Fail under ``torch.jit.trace``, which would record ``what`` as a constant."""
    if runtime.is_jit_tracing():
        raise TypeError(
            f"{op}: torch.jit.trace would record {what} as a constant, and be wrong for other "
            "inputs. Use torch.export or torch.compile."
        )


def _first_proxy(values: Sequence[Any]) -> torch.fx.Proxy | None:
    if _ORDINARY.issuperset(map(type, values)):
        return None
    for value in values:
        found = _first_proxy(value) if isinstance(value, (list, tuple)) else value
        if isinstance(found, torch.fx.Proxy):
            return found
    return None


def _detached(result: Any) -> Any:
    """A view made under ``no_grad`` refuses a later edit that needs a gradient."""
    if isinstance(result, Tensor):
        return result if runtime.is_transformed(result) else result.detach()
    if isinstance(result, (tuple, list)):
        return getattr(result, "_make", type(result))(map(_detached, result))
    return result
