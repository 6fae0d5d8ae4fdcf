"""Differentiable gathering, pooling and slices for padded and packed batches in PyTorch.

Each row of a batch may have its own indices, length or window:

- Gathers, such as ``batch_gathering``, read each row at its own indices.
- Pools, such as ``global_avg_pool``, reduce each row and ignore its padding. Channels come last by
  default, so ``(B, T, C)`` with a mask ``(B, T)`` gives ``(B, C)``.
- Slices, such as ``batch_slice`` and ``stack_padded``, cut windows from a batch and build one.
- The ``masked_*`` ops take a softmax, a running sum, a sort and more, without the padding.

``Segments`` describes a packed batch, and ``torchops.nn`` has the pools and batch norm as modules.

Example:
    >>> x = torch.tensor([[1.0, 3.0, torch.nan], [4.0, 5.0, 6.0]])
    >>> torchops.global_avg_pool(x, dim=1, lengths=[2, 3])
    tensor([2., 5.])
"""

from torchops import nn, ops
from torchops._groups.segments import Segments
from torchops.ops import *  # noqa: F403

__version__ = "0.5.0"

__all__ = ["Segments", "nn", "ops"]
__all__ += ops.__all__
