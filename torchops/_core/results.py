"""Results with named fields, whose path pickles hold, and the types of ops with several."""

# The last overload of each protocol accepts every call, so the order of the overloads decides.
# mypy: disable-error-code="overload-overlap"

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, ParamSpec, Protocol, cast, overload

from torch import Tensor

from torchops._core import runtime

P = ParamSpec("P")
Yes = Literal[True]
No = Literal[False]


class ValuesIndices(NamedTuple):
    values: Tensor
    indices: Tensor


runtime.register_named_tuple(ValuesIndices)


class _Picking(Protocol[P]):
    @overload
    def __call__(self, *a: Any, return_indices: Yes, **k: Any) -> ValuesIndices: ...
    @overload
    def __call__(self, *a: Any, return_indices: bool, **k: Any) -> Any: ...
    @overload
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Tensor: ...


class _Scoring(Protocol[P]):
    """Each flag that is True adds a tensor to the result. One that is unknown gives ``Any``."""

    @overload
    def __call__(
        self,
        *a: Any,
        return_entropy: Yes,
        return_logsumexp: No = ...,
        return_argmax: No = ...,
        **k: Any,
    ) -> tuple[Tensor, Tensor]: ...
    @overload
    def __call__(
        self,
        *a: Any,
        return_entropy: No = ...,
        return_logsumexp: Yes,
        return_argmax: No = ...,
        **k: Any,
    ) -> tuple[Tensor, Tensor]: ...
    @overload
    def __call__(
        self,
        *a: Any,
        return_entropy: No = ...,
        return_logsumexp: No = ...,
        return_argmax: Yes,
        **k: Any,
    ) -> tuple[Tensor, Tensor]: ...
    @overload
    def __call__(
        self, *a: Any, return_entropy: Yes, return_logsumexp: Yes, return_argmax: No = ..., **k: Any
    ) -> tuple[Tensor, Tensor, Tensor]: ...
    @overload
    def __call__(
        self, *a: Any, return_entropy: Yes, return_logsumexp: No = ..., return_argmax: Yes, **k: Any
    ) -> tuple[Tensor, Tensor, Tensor]: ...
    @overload
    def __call__(
        self, *a: Any, return_entropy: No = ..., return_logsumexp: Yes, return_argmax: Yes, **k: Any
    ) -> tuple[Tensor, Tensor, Tensor]: ...
    @overload
    def __call__(
        self, *a: Any, return_entropy: Yes, return_logsumexp: Yes, return_argmax: Yes, **k: Any
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]: ...
    @overload
    def __call__(self, *a: Any, return_entropy: bool, **k: Any) -> Any: ...
    @overload
    def __call__(self, *a: Any, return_logsumexp: bool, **k: Any) -> Any: ...
    @overload
    def __call__(self, *a: Any, return_argmax: bool, **k: Any) -> Any: ...
    @overload
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Tensor: ...


def with_indices(function: Callable[P, object]) -> _Picking[P]:
    return cast("_Picking[P]", function)


def with_optional_scores(function: Callable[P, object]) -> _Scoring[P]:
    return cast("_Scoring[P]", function)
