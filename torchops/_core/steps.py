"""Plan once and run straight: a warm eager call is one lookup on its metadata, then its steps."""

from collections.abc import Callable, Hashable, Sequence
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
_EXACT = frozenset({type(None), bool, int, str, torch.dtype})
CACHE: dict[Hashable, Callable[..., Any]] = {}


class Call(Protocol[Result_co]):
    def __call__(self, tensors: Sequence[object], *options: object) -> Result_co: ...


def cached(
    prepare: Callable[..., Callable[..., Result]],
    convert: Callable[..., Sequence[object]] | None = None,
) -> Call[Result]:
    """Both take ``(tensors, *options)``, as the result does.

    ``convert`` returns the tensors clean, and those that were so already as they are. ``prepare``
    checks all that their metadata shows, and returns the steps: a function of the clean tensors,
    which checks their values. It runs no operator, and its steps keep no tensor of its own.
    """

    def call(tensors: Sequence[object], *options: object) -> Result:
        key = None if is_dynamo_compiling() else key_of(prepare, tensors, options)
        steps = None if key is None else CACHE.get(key)
        if steps is None and convert is not None:
            tensors = convert(tensors, *options)
            key = None if is_dynamo_compiling() else key_of(prepare, tensors, options)
            steps = None if key is None else CACHE.get(key)
        if steps is None:
            steps = prepare(tensors, *options)
            if key is not None:
                if len(CACHE) >= _MOST_CACHED:
                    CACHE.clear()
                CACHE[key] = steps
        return steps(tensors)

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
