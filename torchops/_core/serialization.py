"""Making our classes known to pytrees, ``torch.export`` and ``torch.load``."""

import traceback
from collections.abc import Callable
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch import Tensor


def is_loading_legacy_file() -> bool:
    """Return whether ``torch.load`` is reading its old format, which fills tensors in last."""
    return any(frame.f_code.co_name == "_legacy_load" for frame, _ in traceback.walk_stack(None))


def register_pytree(
    cls: type, leaves: Callable[[Any], dict[str, Tensor]], build: Callable[[dict[str, Any]], Any]
) -> None:
    """Make ``cls`` a pytree whose children are the attributes that ``leaves`` returns."""
    pytree.register_pytree_node(
        cls,
        lambda value: (list(leaves(value).values()), list(leaves(value))),
        lambda children, names: build(dict(zip(names, children, strict=True))),
        serialized_type_name=f"{cls.__module__}.{cls.__name__}",
        flatten_with_keys_fn=lambda value: (
            [(pytree.GetAttrKey(name), leaf) for name, leaf in leaves(value).items()],
            list(leaves(value)),
        ),
    )


def register_named_tuple(cls: Any) -> None:
    """Let ``torch.export.save`` and ``torch.load`` take ``cls``, as they take a plain tuple."""
    pytree._register_namedtuple(cls, serialized_type_name=f"{cls.__module__}.{cls.__name__}")
    torch.serialization.add_safe_globals([cls])
