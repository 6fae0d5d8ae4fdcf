"""Differentiable gathering, pooling and slices for padded and packed batches in PyTorch."""

from torchops import nn, ops
from torchops._groups.segments import Segments
from torchops.ops import *  # noqa: F403

__version__ = "0.4.0"

__all__ = ["Segments", "nn", "ops"]
__all__ += ops.__all__
