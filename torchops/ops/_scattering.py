"""Writing entries of each row by index."""

from typing import Literal

from torch import Tensor

from torchops._core import arguments, bounds
from torchops._core.arguments import Integer, Number, TensorLike
from torchops._core.bounds import WritePolicy
from torchops._core.public import public
from torchops._gather import call
from torchops._gather.plan import check_updates, make_plan


@public
def batch_scattering(
    input: Tensor,
    indices: TensorLike,
    updates: Tensor | Number,
    dim: Integer | None = None,
    batch_dims: Integer = 1,
    *,
    reduce: Literal["sum", "amax", "amin"] | None = None,
    out_of_range: WritePolicy = "raise",
    ignore_index: Integer | None = None,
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
        ignore_index: Writes to this one index, such as a slot of -1, are dropped. Any other
            follows ``out_of_range``.

    Example:
        >>> x, updates = torch.zeros(1, 3), torch.tensor([[5.0, 6.0]])
        >>> torchops.batch_scattering(x, [[1, 1]], updates)
        tensor([[0., 6., 0.]])
        >>> torchops.batch_scattering(x, [[1, 1]], updates, reduce="sum")
        tensor([[ 0., 11.,  0.]])
    """
    op = "batch_scattering"
    return _scatter(
        op, input, indices, updates, dim, batch_dims, reduce, out_of_range, ignore_index, False
    )


@public
def batch_scattering_(
    input: Tensor,
    indices: TensorLike,
    updates: Tensor | Number,
    dim: Integer | None = None,
    batch_dims: Integer = 1,
    *,
    reduce: Literal["sum", "amax", "amin"] | None = None,
    out_of_range: WritePolicy = "raise",
    ignore_index: Integer | None = None,
) -> Tensor:
    """:func:`batch_scattering` in place: the write into a paged key-value cache.

    It returns ``input``, and costs what the updates cost, however large the cache is. A refused
    call has written nothing. ``updates`` may share memory with ``input``.

    Example:
        >>> cache, new = torch.zeros(4), torch.tensor([7.0, 8.0])
        >>> torchops.batch_scattering_(cache, [2, -1], new, batch_dims=0, ignore_index=-1)
        tensor([0., 0., 7., 0.])
    """
    op = "batch_scattering_"
    return _scatter(
        op, input, indices, updates, dim, batch_dims, reduce, out_of_range, ignore_index, True
    )


def _scatter(
    op: str,
    input: Tensor,
    indices: TensorLike,
    updates: Tensor | Number,
    dim: Integer | None,
    batch_dims: Integer,
    reduce: str | None,
    policy: str,
    ignored: Integer | None,
    in_place: bool,
) -> Tensor:
    arguments.check_dense(op, "input", input)
    arguments.check_choice(op, "out_of_range", policy, bounds.WRITE_POLICIES)
    arguments.check_choice(op, "reduce", reduce, (None, "sum", "amax", "amin"))
    if reduce == "sum":
        arguments.check_summable(op, input.dtype)
    elif reduce is not None:
        arguments.check_comparable(op, input.dtype)
    if in_place:
        arguments.check_writable(op, "input", input)
    index = arguments.positions(op, "indices", indices)
    if isinstance(updates, Tensor):
        arguments.check_like(op, "updates", updates, "input", input)
        values = updates
    else:
        values = input.new_full((), arguments.number(op, "updates", updates, input.dtype))
    skipped = None if ignored is None else arguments.ignored(op, ignored)
    given = None if dim is None else arguments.integer(op, "dim", dim)
    count = arguments.integer(op, "batch_dims", batch_dims)
    plan = make_plan(op, input, index, given, count, updates=values)
    if isinstance(updates, Tensor):
        check_updates(op, values.shape, plan)
    return call.scatter(op, input, index, values, plan, reduce, policy, skipped, in_place)
