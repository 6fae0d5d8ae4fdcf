"""Copies that keep a tensor safe: from a write that overlaps it, or for autograd to save."""

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torchops._core import dtypes, runtime
from torchops._core.custom_ops import library

# Older Inductors can fuse a read into the loop that writes over it: pytorch#159855 and #177631.
_REORDERS_WRITES = torch.__version__ < "2.12"


def copy_in_graph(tensor: Tensor) -> Tensor:
    """Return a copy that is complete before any later write to ``tensor``.

    Inductor would drop a plain ``clone``.
    """
    if _REORDERS_WRITES and runtime.may_call_operator():
        return torch.ops.torchops._copy(tensor)
    if runtime.is_exporting() and not tensor.is_floating_point():
        return tensor.clone()  # ONNX Runtime has no Where for several of these dtypes
    # A computed value is kept where there is such a write, and compiled away where there is none.
    moved = tensor.dtype in dtypes.STORAGE_ONLY
    bits = tensor.view(dtypes.BITS[tensor.element_size()]) if moved else tensor
    copy = torch.where(bits.new_ones((), dtype=torch.bool), bits, bits)
    return copy.view(tensor.dtype) if moved else copy


def savable(tensor: Tensor) -> Tensor:
    """Return ``tensor``, or a copy that autograd may save if it was made in ``inference_mode``."""
    if torch.is_grad_enabled() and not is_dynamo_compiling() and tensor.is_inference():
        return tensor.clone()
    return tensor


def copy_if_aliased(source: Tensor, target: Tensor) -> Tensor:
    """Return ``source``, or a copy of it if a write to ``target`` could change it."""
    if runtime.in_compile_or_export():
        return copy_in_graph(source)
    # Lazy and XLA tensors have no address to compare.
    if (target.is_cpu or target.is_cuda) and runtime.route(source, target) != "traced":
        source_storage = source.untyped_storage()
        target_storage = target.untyped_storage()
        gap = source_storage.data_ptr() - target_storage.data_ptr()
        if gap >= target_storage.nbytes() or -gap >= source_storage.nbytes():
            return source
    # Every meta tensor has the address 0, so compare the storages themselves.
    if target.is_meta and runtime.route(source, target) != "traced":
        return source.clone() if source.untyped_storage() is target.untyped_storage() else source
    return source.clone()


# A clone that the compiler cannot see into.
library.define("_copy(Tensor tensor) -> Tensor")
library.impl("_copy", torch.clone, "CompositeExplicitAutograd")
torch.library.register_autograd("torchops::_copy", lambda ctx, grad: grad, lib=library)
