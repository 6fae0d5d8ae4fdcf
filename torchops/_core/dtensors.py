"""Recognising DTensors among a call's arguments, without the slow import of their class."""

from collections.abc import Hashable, Sequence
from typing import Any, TypeAlias

from torch import Tensor

# A label for each dim of a tensor. Dims that correspond, such as the rows of an input and of its
# mask, share a label. A dim that is labelled None, or lies beyond the last label, is made whole.
Labels: TypeAlias = Sequence[Hashable]


class TensorBundle:
    """The base class of an argument that consists of several tensors, such as ``Segments``."""

    _slots: Tensor  # This tensor is a DTensor if any of the others is.

    def _labelled_tensors(self, labels: Labels) -> dict[str, tuple[Tensor, Labels]]:
        """Return each tensor by name, with its labels if the bundle as a whole has ``labels``."""
        raise NotImplementedError

    def _with_tensors(self, replacements: dict[str, Tensor]) -> "TensorBundle":
        """Return a bundle like this one that consists of ``replacements``."""
        raise NotImplementedError


def is_dtensor(value: object) -> bool:
    """Return whether ``value`` is a DTensor."""
    return type(value) is not Tensor and isinstance(value, Tensor) and hasattr(value, "device_mesh")


def has_dtensor(*values: object) -> bool:
    """Return whether any of these arguments is a DTensor, or a bundle of DTensors."""
    for value in values:
        if type(value) is Tensor or value is None:
            continue
        if is_dtensor(value._slots if isinstance(value, TensorBundle) else value):
            return True
    return False


def full_tensor(value: Any) -> Any:
    """Return a small DTensor as the same plain tensor on every rank, and anything else as it is."""
    return value.full_tensor() if is_dtensor(value) else value
