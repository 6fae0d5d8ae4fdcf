"""The cache of plans, which spares an eager call from repeating its checks of shapes and dtypes.

An op is split in two. ``prepare`` checks everything that the arguments' metadata shows, and returns
a plan. Running the plan checks values and does the tensor work. The plan is cached under that
metadata, the op's options and PyTorch's modes, so a repeated call costs one lookup. Under a trace
or a transform, where sizes may be symbolic, every call is planned afresh.
"""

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
_MAX_CACHED_PLANS = 4096
# Equal values of one of these types mean the same. That is not so for floats, where 0.0 == -0.0.
_EXACT_TYPES = frozenset({type(None), bool, int, str, torch.dtype, FunctionType})
CACHE: dict[Hashable, Any] = {}


class Call(Protocol[Result_co]):
    """This is the type of the function that ``cached`` returns."""

    def __call__(self, tensors: Sequence[object], *options: object) -> Result_co:
        """Run the op on its tensor arguments and its other options."""


def lookup(
    prepare: Callable[..., Result],
    convert: Callable[..., Sequence[Any]] | None,
    tensors: Sequence[Any],
    options: Sequence[object],
) -> tuple[Result, Sequence[Any]]:
    """Return ``prepare(tensors, *options)``, cached if possible, and the converted tensors.

    Args:
        prepare: Checks all that the tensors' metadata shows, and returns a plan. It runs no
            operator, and the plan keeps no tensor.
        convert: Takes the same arguments, and turns lists, arrays and other dtypes into the
            tensors that ``prepare`` expects. Tensors that need no change are returned as they are.
        tensors: The tensor arguments as the user gave them, with the input first.
        options: All other arguments that the plan depends on.
    """
    key = None if is_dynamo_compiling() else _cache_key(prepare, tensors, options)
    plan = None if key is None else CACHE.get(key)
    # A hit shows that the tensors needed no conversion, since only converted ones are stored.
    if plan is None and convert is not None:
        tensors = convert(tensors, *options)
        key = None if is_dynamo_compiling() else _cache_key(prepare, tensors, options)
        plan = None if key is None else CACHE.get(key)
    if plan is None:
        plan = prepare(tensors, *options)
        if key is not None:
            if len(CACHE) >= _MAX_CACHED_PLANS:
                CACHE.clear()
            CACHE[key] = plan
    return plan, tensors


def cached(
    prepare: Callable[..., Callable[..., Result]],
    convert: Callable[..., Sequence[object]] | None = None,
) -> Call[Result]:
    """Make an op from a ``prepare`` whose plan is a function of the converted tensors.

    The op looks up its plan and calls it. See ``lookup`` for the two arguments.
    """

    def call(tensors: Sequence[object], *options: object) -> Result:
        """Look up the plan for these arguments, and run it."""
        run, tensors = lookup(prepare, convert, tensors, options)
        return run(tensors)

    return call


def _cache_key(
    prepare: Hashable, tensors: Sequence[Any], options: Sequence[object]
) -> Hashable | None:
    """Return all that a plan may depend on, or None for a call that must not be cached."""
    option_types = tuple(map(type, options))
    try:
        key: list[Hashable] = [prepare, option_types, runtime.mode_cache_key(tensors[0])]
        if key[-1] is None:
            return None
        key += options if _EXACT_TYPES.issuperset(option_types) else map(_option_key, options)
        for tensor in tensors:
            if type(tensor) in runtime.PLAIN_TYPES:
                flags = tensor.is_neg(), tensor.is_conj(), tensor.is_inference()
                key += (
                    tensor.shape,
                    tensor.stride(),
                    tensor.dtype,
                    tensor.device,
                    tensor.layout,
                    tensor.requires_grad,
                    flags,
                )
            else:  # A Segments describes itself. Any other object raises AttributeError.
                key.append(None if tensor is None else tensor._metadata())
    except (AttributeError, RuntimeError, TypeError):
        # An argument is not a dense tensor, or an option is not a plain value.
        return None
    return tuple(key)


def _option_key(option: Any) -> Any:
    """Return a key that tells apart options such as 1, 1.0 and True, or raise ``TypeError``."""
    if type(option) in _EXACT_TYPES:
        return option
    if type(option) in (tuple, list):
        return tuple([(type(item), _option_key(item)) for item in option])
    if isinstance(option, (float, complex, np.generic)):
        return repr(option)
    raise TypeError
