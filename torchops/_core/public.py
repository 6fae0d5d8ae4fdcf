"""The ``@public`` decorator, which does what every public function needs around its own work.

Before the function runs, the decorator:

- hides the function's operators from selective checkpointing, so that they are recomputed;
- passes float defaults on as constants, under ``torch.compile``;
- records the call as a single node if an argument is a ``torch.fx`` proxy;
- refuses a plain first argument if any other argument is a DTensor (see ``plain_rows.py``). The
  function then only has to look at its first argument to know whether the call is sharded;
- refuses a host tensor beside device tensors while a CUDA graph is being captured.

Afterwards, it makes sure that the results can be edited in place.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from torchops._core import private_ops, runtime
from torchops._core.dtensors import TensorBundle, is_dtensor
from torchops._core.plain_rows import refuse_plain_input

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# A value of one of these types is no proxy or DTensor, and holds none.
_ORDINARY = frozenset({Tensor, torch.nn.Parameter, type(None), bool, int, float, str, torch.dtype})


def public(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Wrap a public function or method. An in-place one has a name that ends in an underscore."""
    op, in_place = function.__qualname__, function.__name__.endswith("_")
    parameters = inspect.signature(function).parameters
    names = tuple(name for name, p in parameters.items() if p.kind != p.KEYWORD_ONLY)
    float_defaults = [
        (name, repr(value))
        for name, value in (function.__kwdefaults__ or {}).items()
        if type(value) is float
    ]
    # The batch is the first argument, and in a method the first after `self`.
    batch_position = 1 if names[0] == "self" else 0

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        values, compiling = (*args, *kwargs.values()), runtime.in_compile_or_export()
        if not compiling and runtime.in_selective_checkpoint():
            # A policy would save our buffers and blocks, which we overwrite or mean to free.
            with runtime.without_selective_checkpointing():
                return wrapper(*args, **kwargs)
        if compiling:
            # With dynamic=True, a float default would become an input of the graph, on which
            # Dynamo fails if a checkpoint uses it too. One parsed from a string is a constant.
            kwargs = {**{name: float(text) for name, text in float_defaults}, **kwargs}
        if compiling or not _ORDINARY.issuperset(map(type, values)):
            special = _first_proxy_or_dtensor(values)
            if isinstance(special, torch.fx.Proxy):
                return special.tracer.create_proxy("call_function", wrapper, args, kwargs)
            if special is not None and batch_position < len(names):
                name = names[batch_position]
                if batch_position < len(args) or name in kwargs:
                    batch = args[batch_position] if batch_position < len(args) else kwargs[name]
                    for value in _tensors_in(batch) or [batch]:
                        refuse_plain_input(op, name, value)
        if not compiling and runtime.is_capturing():
            _refuse_host_tensors(op, {**dict(zip(names, args, strict=False)), **kwargs})
        result = function(*args, **kwargs)
        if compiling or in_place or kwargs.get("out") is not None:
            return result
        return _not_a_view(result)

    # Dynamo counts recompilations by code object, so each function needs one of its own.
    wrapper.__code__ = wrapper.__code__.replace(co_name=function.__name__)
    return functools.wraps(function)(wrapper)


def refuse_jit_trace(op: str, subject: str) -> None:
    """Fail under ``torch.jit.trace``, which would record ``subject`` as a constant."""
    if runtime.is_jit_tracing():
        raise TypeError(
            f"{op}: torch.jit.trace would record {subject} as a constant, and be wrong for other "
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
    if isinstance(value, TensorBundle):
        return [value._slots]
    return [value] if isinstance(value, Tensor) else []


def _first_proxy_or_dtensor(values: Sequence[Any]) -> Any:
    """Return the first fx proxy or DTensor among arguments, their lists and bundles, or None."""
    for value in values:
        if isinstance(value, (list, tuple)):
            plain = not runtime.in_compile_or_export() and _ORDINARY.issuperset(map(type, value))
            value = None if plain else _first_proxy_or_dtensor(value)
        elif isinstance(value, TensorBundle):
            value = value._slots
        if isinstance(value, torch.fx.Proxy) or is_dtensor(value):
            return value
    return None


def _not_a_view(result: Any) -> Any:
    """Return a result as a tensor that autograd does not take for a view, without a copy.

    FSDP2 loses its backward hook when a view is edited in place, and a view that was made under
    ``no_grad`` refuses any later edit that needs a gradient.
    """
    if isinstance(result, Tensor):
        if result.requires_grad:
            return private_ops.without_view_tracking(result)
        if torch.is_grad_enabled() or runtime.is_traced() or runtime.is_transformed(result):
            return result
        return result.detach()
    if isinstance(result, (tuple, list)):
        return getattr(result, "_make", type(result))(map(_not_a_view, result))
    return result
