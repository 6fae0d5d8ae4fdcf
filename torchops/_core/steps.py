"""Plan once and run straight: a warm eager call is one lookup on its metadata, then its steps."""

from collections.abc import Callable, Hashable, Sequence
from types import FunctionType
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from torch.compiler import is_dynamo_compiling

from torchops._core import runtime

Result = TypeVar("Result")
Result_co = TypeVar("Result_co", covariant=True)

# Padded lengths vary, so a model may show a few hundred shapes to each of its calls.
_MOST_CACHED = 4096
# Equal values of one of these types are the same option, as 0.0 and -0.0 are not.
_EXACT = frozenset({type(None), bool, int, str, torch.dtype, FunctionType})
CACHE: dict[Hashable, Any] = {}


class Call(Protocol[Result_co]):
    def __call__(self, tensors: Sequence[object], *options: object) -> Result_co: ...


def lookup(
    prepare: Callable[..., Result],
    convert: Callable[..., Sequence[Any]] | None,
    tensors: Sequence[Any],
    options: Sequence[object],
) -> tuple[Result, Sequence[Any]]:
    """Return ``prepare(tensors, *options)``, from the cache if possible, and the clean tensors.

    Args:
        prepare: Checks all that the tensors' metadata shows, and returns a plan. It runs no
            operator, and the plan keeps no tensor.
        convert: Takes the same arguments, and turns lists, arrays and other dtypes into the
            tensors that ``prepare`` expects. Tensors that need no change are returned as they are.
        tensors: The tensor arguments as the user gave them, with the input first.
        options: All other arguments that the plan depends on.
    """
    key = None if is_dynamo_compiling() else key_of(prepare, tensors, options)
    plan = None if key is None else CACHE.get(key)
    if plan is None and convert is not None:
        tensors = convert(tensors, *options)
        key = None if is_dynamo_compiling() else key_of(prepare, tensors, options)
        plan = None if key is None else CACHE.get(key)
    if plan is None:
        plan = prepare(tensors, *options)
        if key is not None:
            if len(CACHE) >= _MOST_CACHED:
                CACHE.clear()
            CACHE[key] = plan
    return plan, tensors


def cached(
    prepare: Callable[..., Callable[..., Result]],
    convert: Callable[..., Sequence[object]] | None = None,
) -> Call[Result]:
    """Wrap ``lookup`` for a plan that is a function of the clean tensors, and call that."""

    def call(tensors: Sequence[object], *options: object) -> Result:
        run, tensors = lookup(prepare, convert, tensors, options)
        return run(tensors)

    return call


def key_of(owner: Hashable, tensors: Sequence[Any], options: Sequence[object]) -> Hashable | None:
    """All that a plan may depend on, or None for a call that must not be looked up."""
    kinds = tuple(map(type, options))
    try:
        key: list[Hashable] = [owner, kinds, runtime.surroundings(tensors[0])]
        if key[-1] is None:
            return None
        key += options if _EXACT.issuperset(kinds) else map(_exactly, options)
        for t in tensors:
            if type(t) in runtime.PLAIN_TYPES:
                lazy = t.is_neg(), t.is_conj(), t.is_inference()
                key += t.shape, t.stride(), t.dtype, t.device, t.layout, t.requires_grad, lazy
            else:
                key.append(None if t is None else t._metadata())  # which Segments have
    except (AttributeError, RuntimeError, TypeError):  # no dense tensor, or no plain option
        return None
    return tuple(key)


def _exactly(option: Any) -> Any:
    if type(option) in _EXACT:
        return option
    if type(option) in (tuple, list):
        return tuple([(type(each), _exactly(each)) for each in option])
    if isinstance(option, (float, complex, np.generic)):
        return repr(option)
    raise TypeError
