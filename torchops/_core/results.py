"""Results with named fields. Pickles hold this module's path, so it may not change."""

from typing import NamedTuple

from torch import Tensor

from torchops._core import serialization


class ValuesIndices(NamedTuple):
    """Values, and the int64 position in the input that each came from, or -1 for none."""

    values: Tensor
    indices: Tensor


serialization.register_named_tuple(ValuesIndices)
