"""What every public function does about the tracers, DTensors and ``no_grad``."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from torchops._core import runtime, sharded
from torchops._core.split import is_sharded

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_ORDINARY = frozenset({Tensor, torch.nn.Parameter, type(None), bool, int, float, str, torch.dtype})


def public(
    rule: sharded.Rule | None = None,
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Make a function one node under ``torch.fx``, its results editable in place, and run it on
    DTensors by ``rule``."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        in_place = function.__name__.endswith("_")
        parameters = inspect.signature(function).parameters
        defaults = {name: p.default for name, p in parameters.items() if p.default is not p.empty}
        names = tuple(name for name, p in parameters.items() if p.kind != p.KEYWORD_ONLY)
        float_defaults = [
            (name, repr(value))
            for name, value in (function.__kwdefaults__ or {}).items()
            if type(value) is float
        ]
        first = "values" if "values" in names else names[0]

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            given, compiling = (*args, *kwargs.values()), runtime.is_compiling()
            if not compiling and runtime.in_selective_checkpoint():
                # A policy would save our buffers and blocks, which we overwrite or mean to free.
                with runtime.without_selective_checkpointing():
                    return wrapper(*args, **kwargs)
            if compiling:
                # With dynamic=True, a float default would become an input of the graph, on which
                # Dynamo fails if a checkpoint uses it too. One parsed from a string is a constant.
                kwargs = {**{name: float(text) for name, text in float_defaults}, **kwargs}
            special = None
            if compiling or not _ORDINARY.issuperset(map(type, given)):
                special = _first_special(given)
            if isinstance(special, torch.fx.Proxy):
                return special.tracer.create_proxy("call_function", wrapper, args, kwargs)
            if rule is not None and special is not None and len(args) <= len(names):
                named = {**defaults, **dict(zip(names[: len(args)], args, strict=True)), **kwargs}
                return sharded.call(function, rule, named, first, special.device_mesh)
            if not compiling and runtime.is_capturing():
                named = {**dict(zip(names, args, strict=False)), **kwargs}
                _refuse_host_tensors(function.__qualname__, named)
            result = function(*args, **kwargs)
            if compiling or in_place or kwargs.get("out") is not None:
                return result
            return _not_a_view(result)

        # Dynamo counts recompilations by code object, so each function needs one of its own.
        wrapper.__code__ = wrapper.__code__.replace(co_name=function.__name__)
        return functools.wraps(function)(wrapper)

    return decorate


def refuse_jit_trace(op: str, what: str) -> None:
    """Fail under ``torch.jit.trace``, which would record ``what`` as a constant."""
    if runtime.is_jit_tracing():
        raise TypeError(
            f"{op}: torch.jit.trace would record {what} as a constant, and be wrong for other "
            "inputs. Use torch.export or torch.compile."
        )


def _refuse_host_tensors(op: str, arguments: dict[str, Any]) -> None:
    """Fail if a call mixes host and device tensors, since a CUDA graph replays only the latter."""
    tensors = [(name, t) for name, value in arguments.items() for t in _tensors_in(value)]
    devices = [tensor.device for _, tensor in tensors if not tensor.is_cpu]
    for name, tensor in tensors:
        if devices and tensor.is_cpu and tensor.numel():
            raise ValueError(
                f"{op}: {'segments' if name == 'self' else name} is on the host, so a CUDA graph "
                f"would not see its later values. Put it on {devices[0]} before the capture, or "
                "pass a Python number if it is a constant."
            )


def _tensors_in(value: Any) -> list[Tensor]:
    """Return the tensors of one argument, which may be a nested list or ``Segments``."""
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in _tensors_in(item)]
    if isinstance(value, sharded.Parts):
        return [value._slots]
    return [value] if isinstance(value, Tensor) else []


def _first_special(values: Sequence[Any]) -> Any:
    """The first fx proxy or DTensor, or None."""
    for value in values:
        if isinstance(value, (list, tuple)):
            plain = not runtime.is_compiling() and _ORDINARY.issuperset(map(type, value))
            value = None if plain else _first_special(value)
        elif isinstance(value, sharded.Parts):
            value = value._slots
        if isinstance(value, torch.fx.Proxy) or is_sharded(value):
            return value
    return None


def _not_a_view(result: Any) -> Any:
    """Return a result as a tensor that autograd does not take for a view, without a copy.

    FSDP2 loses its backward hook when a view is edited in place, and a view that was made under
    ``no_grad`` refuses any later edit that needs a gradient.
    """
    if isinstance(result, Tensor):
        if result.requires_grad:
            return runtime.without_view_tracking(result)
        if torch.is_grad_enabled() or runtime.is_traced() or runtime.is_transformed(result):
            return result
        return result.detach()
    if isinstance(result, (tuple, list)):
        return getattr(result, "_make", type(result))(map(_not_a_view, result))
    return result
