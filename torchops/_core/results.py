"""Results with named fields. Pickles and exported programs hold this path."""

from typing import NamedTuple

from torch import Tensor

from torchops._core import runtime


class ValuesIndices(NamedTuple):
    values: Tensor
    indices: Tensor


runtime.register_named_tuple(ValuesIndices)
