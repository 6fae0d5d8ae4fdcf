"""What PyTorch is doing around a call: tracing, transforming, or just running it.

Every private PyTorch name that the package uses is in this file.
"""

import functools
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from torchops import _dtypes

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_HAS_EXPORT_FLAG = hasattr(torch.compiler, "_is_exporting_flag")
# Older Inductors can fuse a read into the loop that writes over it: pytorch#159855 and #177631.
_REORDERS_WRITES = torch.__version__ < "2.12"
_MODES = torch._C._TorchDispatchModeKey


def is_traced() -> bool:
    """Whether a graph is being recorded, so that values and strides may differ when it runs."""
    if torch.compiler.is_compiling() or torch._C._is_tracing():
        return True
    return torch._C._len_torch_dispatch_stack() > 0 and any(
        torch._C._get_dispatch_mode(key) is not None for key in (_MODES.FAKE, _MODES.PROXY)
    )


def is_exporting() -> bool:
    """Whether the graph being recorded is for ``torch.export``."""
    # In torch 2.9 the public function says yes under torch.compile too. By 2.16 the flag is gone.
    if _HAS_EXPORT_FLAG:
        return torch.compiler._is_exporting_flag
    return torch.compiler.is_exporting()


def is_compiled() -> bool:
    """Whether the graph being recorded is for ``torch.compile``."""
    return torch.compiler.is_dynamo_compiling() and not is_exporting()


def is_transformed() -> bool:
    """Whether ``torch.func`` or forward-mode autograd is active."""
    return (
        torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
    )


def is_eager(tensor: Tensor) -> bool:
    """Whether ``tensor`` is an ordinary tensor, on any device, whose operators run right now."""
    return (
        not is_traced()
        and type(tensor) in _PLAIN_TYPES
        and not torch._C._are_functorch_transforms_active()
    )


def is_readable(tensor: Tensor) -> bool:
    """Whether Python can read ``tensor``'s values without a stall or a broken graph."""
    return tensor.is_cpu and is_eager(tensor)


def is_tunable(*tensors: Tensor | None) -> bool:
    """Whether each tensor is readable, and its memory holds all there is to know about it."""
    if is_traced() or is_transformed():
        return False
    for tensor in tensors:
        if tensor is None:
            continue
        if type(tensor) not in _PLAIN_TYPES or not tensor.is_cpu:
            return False
        # PyTorch resolves a lazy sign by copying the view, and our overlapping views are vast.
        if tensor.is_neg() or tensor.is_conj():
            return False
    return True


def is_final_gradient(grad: Tensor) -> bool:
    """Whether a backward pass may treat ``grad`` as raw memory: no graph, no batched gradients."""
    return (
        not torch.is_grad_enabled()
        and is_tunable(grad)
        and not torch._C._functorch.is_legacy_batchedtensor(grad)
    )


def records_grad(tensor: Tensor | None) -> bool:
    """Whether autograd is recording what happens to ``tensor``."""
    return tensor is not None and tensor.requires_grad and torch.is_grad_enabled()


def may_need_grad(tensor: Tensor) -> bool:
    """Whether anyone could ask for a derivative with respect to ``tensor``."""
    if records_grad(tensor) or is_transformed():
        return True
    # torch.compile guards on requires_grad. Other graphs may be trained after they are recorded.
    return is_traced() and not is_compiled()


def _compares_sizes_freely() -> bool:
    """Whether ``max`` and ``min`` leave a graph free for sizes in any order."""
    # Dynamo makes them symbolic itself, and in torch 2.9 it refuses sym_max on plain ints.
    return torch.compiler.is_dynamo_compiling() or not is_traced()


def longest(sizes: Sequence[int]) -> int:
    """``max`` for sizes that may be symbolic."""
    return max(sizes) if _compares_sizes_freely() else functools.reduce(torch.sym_max, sizes)


def shortest(sizes: Sequence[int]) -> int:
    """``min`` for sizes that may be symbolic."""
    return min(sizes) if _compares_sizes_freely() else functools.reduce(torch.sym_min, sizes)


def has_exact_matmul() -> bool:
    """Whether CPU matrix products keep all the bits of float32."""
    # torch.get_float32_matmul_precision raises once any backend has a setting of its own.
    return torch._C._get_fp32_precision_getter("mkldnn", "matmul") in ("none", "ieee")


def without_autocast(tensor: Tensor) -> AbstractContextManager[Any]:
    """CPU autocast lowers ``bmm``'s precision, and refuses ``cat`` on the other half dtype."""
    if tensor.is_cpu and torch.is_autocast_enabled("cpu"):
        return torch.autocast("cpu", enabled=False)
    return nullcontext()


def assert_all(condition: Tensor, message: str) -> None:
    """Fail with ``message`` unless ``condition`` is all true, without reading it in Python."""
    message = message.replace('"', "'")  # Inductor pastes it into a C++ string as it is
    if torch._C._are_functorch_transforms_active():
        torch._assert_async(torch.ops.torchops._all_samples(condition), message)
    else:
        torch._assert_async(condition.all(), message)


def copy_in_graph(tensor: Tensor) -> Tensor:
    """A copy that is complete before any later write to ``tensor``. Inductor drops a ``clone``."""
    if _REORDERS_WRITES and is_compiled() and not is_transformed():
        return torch.ops.torchops._copy(tensor)
    # A computed value is kept where there is such a write, and compiled away where there is none.
    moved = tensor.dtype in _dtypes.STORAGE_ONLY
    bits = tensor.view(_dtypes.BITS[tensor.element_size()]) if moved else tensor
    copy = torch.where(bits.new_ones((), dtype=torch.bool), bits, bits)
    return copy.view(tensor.dtype) if moved else copy


def _all_samples_under_vmap(info: Any, in_dims: Any, condition: Tensor) -> tuple[Tensor, None]:
    return torch.ops.torchops._all_samples(condition), None


_library = torch.library.Library("torchops", "FRAGMENT")

# A clone that the compiler cannot see into.
_library.define("_copy(Tensor tensor) -> Tensor")
_library.impl("_copy", torch.clone, "CompositeExplicitAutograd")
torch.library.register_autograd("torchops::_copy", lambda ctx, grad: grad, lib=_library)

# vmap cannot batch an assertion. This `all` reduces over vmap's hidden dims as well, which leaves
# nothing to batch. It only ever sees bool tensors, so it needs no derivative.
_library.define("_all_samples(Tensor condition) -> Tensor")
_library.impl("_all_samples", torch.all, "CompositeExplicitAutograd")
torch.library.register_vmap("torchops::_all_samples", _all_samples_under_vmap, lib=_library)
