"""Results with named fields, whose path pickles hold, and the types of ops that may return two."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, ParamSpec, Protocol, cast, overload

from torch import Tensor

from torchops._core import runtime

P = ParamSpec("P")
Yes = Literal[True]


class ValuesIndices(NamedTuple):
    values: Tensor
    indices: Tensor


runtime.register_named_tuple(ValuesIndices)


class _Picking(Protocol[P]):
    @overload
    def __call__(self, *a: Any, return_indices: Yes, **k: Any) -> ValuesIndices: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, *a: Any, return_indices: bool, **k: Any) -> Any: ...
    @overload
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Tensor: ...


class _Scoring(Protocol[P]):
    @overload
    def __call__(self, *a: Any, return_entropy: Yes, **k: Any) -> tuple[Tensor, Tensor]: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, *a: Any, return_entropy: bool, **k: Any) -> Any: ...
    @overload
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Tensor: ...


def with_indices(function: Callable[P, object]) -> _Picking[P]:
    return cast("_Picking[P]", function)


def with_entropy(function: Callable[P, object]) -> _Scoring[P]:
    return cast("_Scoring[P]", function)
