"""The operators of PyTorch that we need, and that have no public name."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchops._core import runtime
from torchops._core.custom_ops import library


def assert_all(condition: Tensor, message: str) -> None:
    """Fail with ``message`` unless ``condition`` is all true, without reading it in Python."""
    message = message.replace('"', "'")  # Inductor pastes it into a C++ string as it is
    if runtime.are_transforms_active():
        torch._assert_async(torch.ops.torchops._all_samples(condition), message)
    else:
        torch._assert_async(condition.all(), message)


def without_view_tracking(tensor: Tensor) -> Tensor:
    """Return a view of our own temporary as an ordinary tensor, as ``torch.matmul`` does."""
    if not tensor._is_view() or runtime.is_traced():
        return tensor
    return torch.ops.aten._unsafe_view.default(tensor, tensor.shape)


def unchecked_csr(bounds: Tensor, columns: Tensor, values: Tensor, shape: Sequence[int]) -> Tensor:
    """Return a sparse CSR tensor on the CPU, without checking its indices.

    ``torch.sparse_csr_tensor`` sets a global flag around its work, which other threads then lose.
    """
    return torch.ops.aten._sparse_csr_tensor_unsafe(
        bounds, columns, values, shape, dtype=values.dtype, layout=torch.sparse_csr, device="cpu"
    )


def unchecked_coo(indices: Tensor, values: Tensor, shape: Sequence[int]) -> Tensor:
    """Return a sparse COO tensor, without checking its indices or touching a global flag."""
    options = {"dtype": values.dtype, "layout": torch.sparse_coo, "device": values.device}
    return torch.ops.aten._sparse_coo_tensor_unsafe(indices, values, shape, **options)


def sparse_mm_winners(selection: Tensor, table: Tensor, reduce: str) -> tuple[Tensor, Tensor]:
    """Return the maxima or minima of ``torch.sparse.mm``, and the entry that gave each."""
    # The operator finds winners only for a backward pass. Below autograd nothing is saved for
    # one, so no saved-tensor hook is handed a sparse tensor.
    selection.requires_grad_()
    with torch.enable_grad(), torch._C._AutoDispatchBelowAutograd():
        return torch.ops.aten._sparse_mm_reduce_impl(selection, table, reduce)


def softmax_backward(grad: Tensor, result: Tensor, dim: int, log: bool = False) -> Tensor:
    """Return the fused gradient of a softmax or its logarithm, which is itself differentiable."""
    fused = torch._log_softmax_backward_data if log else torch._softmax_backward_data
    return fused(grad, result, dim, result.dtype)


def ragged_dim(jagged: Any) -> int:
    """Return the dim of a jagged nested tensor whose size varies from row to row."""
    return jagged._ragged_idx


def _all_samples_under_vmap(info: Any, in_dims: Any, condition: Tensor) -> tuple[Tensor, None]:
    """Reduce the condition over all samples, and tell vmap that the result is not batched."""
    return torch.ops.torchops._all_samples(condition), None


# vmap cannot batch an assertion. This `all` reduces over vmap's hidden dims as well, which leaves
# nothing to batch. It only ever sees bool tensors, so it needs no derivative.
library.define("_all_samples(Tensor condition) -> Tensor")
library.impl("_all_samples", torch.all, "CompositeExplicitAutograd")
torch.library.register_vmap("torchops::_all_samples", _all_samples_under_vmap, lib=library)
