"""Writing entries of each row by index."""

from typing import Literal

from torch import Tensor

from torchops import _arguments, _bounds, _indices, _routes
from torchops._arguments import Integer, Number, TensorLike
from torchops._bounds import WritePolicy
from torchops._shapes import Shape


def batch_scattering(
    input: Tensor,
    indices: TensorLike,
    updates: Tensor | Number,
    dim: Integer | None = None,
    batch_dims: Integer = 1,
    *,
    reduce: Literal["sum", "amax", "amin"] | None = None,
    out_of_range: WritePolicy = "raise",
) -> Tensor:
    """Return a copy of ``input`` with ``updates`` at the places :func:`batch_gathering` reads.

    With one batch dim, ``result[b, ..., indices[b, i], ...] = updates[b, ..., i, ...]``. The
    result has ``input``'s shape, so a batch dim of size 1 in ``input`` takes every row's writes.

    Args:
        input: The tensor to start from. It is not changed.
        indices: Integer positions, as in :func:`batch_gathering`.
        updates: A Python number, or a tensor of ``input``'s dtype that has the rank of the
            gather's result and broadcasts to its shape.
        dim: The dim of ``input`` to index. By default, the first after the batch dims.
        batch_dims: How many leading dims ``input`` and ``indices`` share.
        reduce: ``None`` overwrites: whatever the device, a later update, counting row-major,
            replaces an earlier one, which then gets no gradient. ``"sum"``, ``"amax"`` and
            ``"amin"`` combine all writes with ``input``'s own value; ties share the gradient.
        out_of_range: What an index outside ``0 <= i < size`` does: ``"raise"``, ``"drop"`` or
            ``"wrap"``.

    Example:
        >>> x, updates = torch.zeros(1, 3), torch.tensor([[5.0, 6.0]])
        >>> torchops.batch_scattering(x, [[1, 1]], updates)
        tensor([[0., 6., 0.]])
        >>> torchops.batch_scattering(x, [[1, 1]], updates, reduce="sum")
        tensor([[ 0., 11.,  0.]])
    """
    op = "batch_scattering"
    _arguments.data(op, "input", input)
    _arguments.option(op, "out_of_range", out_of_range, _bounds.WRITE_POLICIES)
    _arguments.option(op, "reduce", reduce, (None, "sum", "amax", "amin"))
    if reduce == "sum":
        _arguments.summable(op, input)
    elif reduce is not None:
        _arguments.comparable(op, input)
    index = _arguments.positions(op, "indices", indices, input.device)
    plan = _indices.plan(op, input.shape, index.shape, dim, batch_dims)
    values = _checked_updates(op, input, updates, plan.result)
    (index,), live = _indices.resolve(op, input.shape, (index,), plan, out_of_range, "drop")
    route = _routes.for_scatter(input, index, values)
    return route.scatter(input, index, live, values, plan, reduce)


def _checked_updates(op: str, input: Tensor, updates: Tensor | Number, shape: Shape) -> Tensor:
    if not isinstance(updates, Tensor):
        return input.new_full((), _arguments.number(op, "updates", updates, input.dtype))
    _arguments.data_like(op, "updates", updates, "input", input)
    if updates.ndim != len(shape) or any(
        [ours != 1 and ours != theirs for ours, theirs in zip(updates.shape, shape, strict=True)]
    ):
        raise ValueError(
            f"{op}: updates {tuple(updates.shape)} must have the rank of {tuple(shape)}, the shape "
            "that batch_gathering would read, and broadcast to it. Use size 1 for shared dims."
        )
    return updates
