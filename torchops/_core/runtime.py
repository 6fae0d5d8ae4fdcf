"""What PyTorch is doing around a call: tracing it, transforming it, or just running it.

The answers need private names of PyTorch and checks of its version, which are gathered here. The
most important answer is a call's *route*, which says what its kernels may assume.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.jit import is_tracing
from torch.utils import _python_dispatch, checkpoint

# What a kernel may assume of a call:
# "cpu":    ordinary CPU tensors, whose values and memory it may read.
# "device": operators run right now, but on an accelerator or under someone's dispatch mode.
# "traced": a graph or a transform, where sizes may be symbolic and strides mean nothing.
Route: TypeAlias = Literal["cpu", "device", "traced"]

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_HAS_EXPORT_FLAG = hasattr(torch.compiler, "_is_exporting_flag")
# A compiled copy into a Partial DTensor is lost.
LOSES_COPIES_INTO_PARTIAL = torch.__version__ < "2.10"
# A redistribution from Partial takes a Partial gradient for a whole one. It is right by torch 2.13.
MISREADS_PARTIAL_GRADIENTS = torch.__version__ < "2.13"
_HAS_MPS_BAGS = torch.__version__ >= "2.10"
_MODES = torch._C._TorchDispatchModeKey
are_transforms_active = torch._C._are_functorch_transforms_active
_is_batched_gradient: Any = torch._C._functorch.is_legacy_batchedtensor
_CHECKPOINT_MODES = checkpoint._CachingTorchDispatchMode, checkpoint._CachedTorchDispatchMode
_count_dispatch_modes = torch._C._len_torch_dispatch_stack


def in_compile_or_export() -> bool:
    """Return whether this thread is under ``torch.compile`` or ``torch.export``."""
    # PyTorch's flag is for the whole process. The thread that set it also has fake tensors on.
    return is_dynamo_compiling() or (
        _count_dispatch_modes() > 0
        and torch._C._get_dispatch_mode(_MODES.FAKE) is not None
        and torch.compiler.is_compiling()
    )


def route(*tensors: Tensor | None) -> Route:
    """Return the route of a call on these tensors, of which the first is its input."""
    if is_dynamo_compiling() or is_tracing() or are_transforms_active():
        return "traced"
    if _is_batched_gradient(tensors[0]) or (
        forward_ad._current_level >= 0 and is_transformed(*tensors)
    ):
        return "traced"
    result: Route = "cpu"
    if _count_dispatch_modes():
        if is_traced():
            return "traced"
        result = "device"  # A mode would see, cache or copy our sparse and overlapping views.
    for tensor in tensors:
        if tensor is None:
            continue
        if type(tensor) not in PLAIN_TYPES:
            return "traced"
        # A lazy sign is not in the tensor's memory.
        if not tensor.is_cpu or tensor.is_neg() or tensor.is_conj():
            result = "device"
    return result


def mode_cache_key(input: object) -> tuple[bool, bool, bool] | None:
    """Return the global modes that a cached plan depends on, or None if it must not be cached."""
    if is_tracing() or are_transforms_active() or forward_ad._current_level >= 0:
        return None
    has_mode = _count_dispatch_modes() > 0
    if _is_batched_gradient(input) or (has_mode and is_traced()):
        return None
    return has_mode, torch.is_grad_enabled(), torch.is_inference_mode_enabled()


def in_dispatch_mode() -> bool:
    """Return whether a ``TorchDispatchMode``, such as a FLOP counter, sees each operator."""
    return _count_dispatch_modes() > 0


def in_selective_checkpoint() -> bool:
    """Return whether eager selective checkpointing is saving or replaying operators' results."""
    if _count_dispatch_modes() == 0 or is_traced():
        return False
    modes = _python_dispatch._get_current_dispatch_mode_stack()
    return any(isinstance(mode, _CHECKPOINT_MODES) for mode in modes)


@contextmanager
def without_selective_checkpointing() -> Iterator[None]:
    """Hide operators from selective checkpointing, which then recomputes them in backward.

    Other dispatch modes stay in force.
    """
    modes = _python_dispatch._get_current_dispatch_mode_stack()
    others = [mode for mode in modes if not isinstance(mode, _CHECKPOINT_MODES)]
    _replace_dispatch_modes(others)
    try:
        yield
    finally:
        _replace_dispatch_modes(modes)


def _replace_dispatch_modes(modes: Sequence[Any]) -> None:
    """Make ``modes`` the whole stack of dispatch modes, outermost first."""
    while _count_dispatch_modes():
        _python_dispatch._pop_mode()
    for mode in modes:
        _python_dispatch._push_mode(mode)


def is_jit_tracing() -> bool:
    """Return whether ``torch.jit.trace`` is recording. Sizes are then 0-d tensors."""
    return not is_dynamo_compiling() and is_tracing()


def is_traced() -> bool:
    """Return whether a graph is being recorded, so that values and strides may differ later."""
    if is_dynamo_compiling() or is_tracing():
        return True
    return _count_dispatch_modes() > 0 and any(
        torch._C._get_dispatch_mode(key) is not None for key in (_MODES.FAKE, _MODES.PROXY)
    )


def is_exporting() -> bool:
    """Return whether a graph is being recorded for ``torch.export``."""
    if not in_compile_or_export():
        return False
    # In torch 2.9 the public function says yes under torch.compile too. By 2.16 the flag is gone.
    if _HAS_EXPORT_FLAG:
        return torch.compiler._is_exporting_flag
    return torch.compiler.is_exporting()


def in_torch_compile() -> bool:
    """Return whether a graph is being recorded for ``torch.compile``, and not for export."""
    return is_dynamo_compiling() and not is_exporting()


def may_call_operator() -> bool:
    """Return whether the graph being recorded may call a custom operator of ours.

    An exported graph must run without torchops, and ``torch.func`` has no rules for our operators.
    """
    return in_torch_compile() and not is_transformed()


def inductor_drops_assertions() -> bool:
    """Return whether this graph is for ``torch.compile``, and its kernels will assert nothing."""
    if not may_call_operator():
        return False
    from torch._inductor import config  # This import is slow.

    return torch.version.hip is not None or not config.assert_indirect_indexing


def is_transformed(*tensors: Tensor | None) -> bool:
    """Return whether ``torch.func`` is active, or one of ``tensors`` has a forward tangent."""
    if are_transforms_active():
        return True
    # The level is for the whole process, so it may be another thread's.
    return forward_ad._current_level >= 0 and (
        is_dynamo_compiling()
        or any([t is not None and forward_ad.unpack_dual(t).tangent is not None for t in tensors])
    )


def is_eager(tensor: Tensor) -> bool:
    """Return whether ``tensor`` is an ordinary tensor whose operators run right now."""
    return not is_traced() and type(tensor) in PLAIN_TYPES and not are_transforms_active()


def is_readable(tensor: Tensor) -> bool:
    """Return whether Python can read ``tensor``'s values without a stall or a broken graph."""
    return tensor.is_cpu and is_eager(tensor)


def may_overwrite(result: Tensor) -> bool:
    """Return whether an operator's ``result`` may be edited, since no graph or mode holds it."""
    return not result.requires_grad and route(result) != "traced" and not in_dispatch_mode()


def backward_route(*grads: Tensor) -> Route:
    """Return the route of a backward pass that was given ``grads``.

    It is also "traced" if the pass builds a graph for a second derivative, or has batched
    gradients.
    """
    if torch.is_grad_enabled() or any(map(_is_batched_gradient, grads)):
        return "traced"
    return route(*grads)


def records_grad(tensor: Tensor | None) -> bool:
    """Return whether autograd is recording what happens to ``tensor``."""
    return tensor is not None and tensor.requires_grad and torch.is_grad_enabled()


def may_need_grad(tensor: Tensor) -> bool:
    """Return whether anyone could ask for a derivative with respect to ``tensor``."""
    if records_grad(tensor) or is_transformed(tensor):
        return True
    # torch.compile guards on requires_grad. Other graphs may be trained after they are recorded.
    return is_traced() and not in_torch_compile()


def has_exact_matmul() -> bool:
    """Return whether CPU matrix products keep all the bits of float32."""
    # torch.get_float32_matmul_precision raises once any backend has a setting of its own.
    return torch.backends.mkldnn.matmul.fp32_precision in ("none", "ieee")  # type: ignore[attr-defined]


def has_embedding_bag(device: torch.device) -> bool:
    """Return whether ``embedding_bag`` runs on ``device`` in this release of PyTorch."""
    return device.type != "lazy" and (device.type != "mps" or _HAS_MPS_BAGS)


def is_capturing() -> bool:
    """Return whether this thread's operators are being captured in a CUDA graph."""
    if is_dynamo_compiling():
        return False
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def is_autocasting(tensor: Tensor) -> bool:
    """Return whether autocast is on for ``tensor``'s device."""
    device = "cpu" if tensor.is_cpu else tensor.device.type
    return device not in ("meta", "lazy") and torch.is_autocast_enabled(device)


def without_autocast(tensor: Tensor) -> AbstractContextManager[Any]:
    """Return a context that switches autocast off for ``tensor``'s device.

    Autocast would lower ``bmm``'s precision, and refuses the other half dtype in some operators.
    """
    if is_autocasting(tensor):
        return torch.autocast(tensor.device.type, enabled=False)
    return nullcontext()
