"""The shape rule of every window. It works on sizes, and reads no tensor's values."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torchops._core import arguments, kernels, runtime, shapes
from torchops._core.arguments import Integers, Scalar
from torchops._core.shapes import Dims, Shape


@dataclass
class WindowPlan(kernels.CallPlan):
    """What the shapes and options of a read or a write of windows decide."""

    window: Shape  # the shape of all rows' windows together
    dims: Dims  # the window dims, ascending
    sizes: list[int]  # the window's size in each of `dims`
    columns: list[int | None]  # which column of the starts each of `dims` has
    has_positions: bool  # whether the batch, the windows and their count are all non-empty
    count: int | None  # windows in each row, if they have a dim of their own
    op: str
    policy: str
    fill: Scalar = 0


def make_plan(
    op: str, tensors: Sequence[Any], dim: Integers, size: Integers | None, policy: str
) -> WindowPlan:
    """Plan a read of windows of ``size``, or a write if ``tensors`` holds updates."""
    input, starts, lengths, updates = tensors
    call = kernels.describe(input, updates, starts)
    ragged = not (lengths is None or updates is None)
    shape, starts = call.shape, starts.shape
    user_dims = arguments.dims(op, dim, shape)
    if 0 in user_dims:
        raise ValueError(
            f"{op}: dim 0 of input {tuple(shape)} is the batch dim, and has no window. "
            "Pass a later dim, or add a batch dim with input[None]."
        )
    if ragged and len(user_dims) > 1:
        raise ValueError(f"{op}: lengths needs one window dim, but dim is {dim}. Pass one dim.")
    count = starts[1] if len(starts) == 3 and updates is None else None
    if count is None:
        width = len(user_dims) if arguments.is_sequence(dim) else None
        hint = " Several windows a row take (B, K, n)." if updates is None else ""
        arguments.check_per_row(op, "starts", starts, shape[0], width, hint)
    elif (starts[0] != 1 and starts[0] != shape[0]) or starts[2] != len(user_dims):
        raise ValueError(
            f"{op}: starts has shape {tuple(starts)}. For {count} windows a row, give it the shape "
            f"{(shape[0], count, len(user_dims))}: one column for each dim."
        )
    if updates is None:
        window: Shape = shapes.resized(
            shape, user_dims, _checked_sizes(op, size, shape[0], len(user_dims))
        )
    else:
        window = _checked_updates(op, shape, updates.shape, user_dims)

    dims = tuple(sorted(user_dims))
    sizes = [window[d] for d in dims]
    has_positions = shape[0] != 0 and 0 not in sizes and count != 0
    skip_policy = "fill" if updates is None else "drop"
    if has_positions and policy != skip_policy and not ragged:
        for d in dims:
            _check_length(op, shape, d, window[d], policy, skip_policy)
    if (policy != "raise" or not has_positions or count) and not runtime.is_traced():
        shapes.check_affordable(
            op, (*window, count) if count else window, input.itemsize, "the window's size"
        )
    if lengths is not None:
        flat = len(dims) == 1 and (ragged or lengths.ndim < 2)
        arguments.check_per_row(op, "lengths", lengths.shape, shape[0], None if flat else len(dims))
    columns = [user_dims.index(d) if len(starts) > 1 else None for d in dims]
    return WindowPlan(*call, window, dims, sizes, columns, has_positions, count, op, policy)


def plan_part(plan: WindowPlan, tensors: Sequence[Any]) -> WindowPlan:
    """Plan the same windows for one rank's part of the tensors, whose window dims are whole."""
    input, starts, _, updates = tensors
    return WindowPlan(
        *kernels.describe(input, updates, starts),
        window=shapes.resized(input.shape, plan.dims, plan.sizes),
        dims=plan.dims,
        sizes=plan.sizes,
        columns=plan.columns,
        has_positions=plan.has_positions and input.shape[0] != 0,
        count=plan.count,
        op=plan.op,
        policy=plan.policy,
        fill=plan.fill,
    )


def _checked_sizes(op: str, size: Any, rows: int, dim_count: int) -> tuple[int, ...]:
    """Return the window's size in each of its dims. A size for each row gets its own error."""
    one_for_each_row = arguments.has_dims(size) and len(size) == rows
    if one_for_each_row and not (arguments.is_sequence(size) and rows == dim_count):
        raise ValueError(
            f"{op}: size has an entry for each of the {rows} rows, but all windows have one size. "
            "If these are their ends, pass the longest window's size, with lengths=ends and "
            'out_of_range="fill". If they are their sizes, the ends are starts + sizes. For a '
            "crop, give one size for each dim, and name those dims in dim."
        )
    return arguments.sizes(op, size, dim_count)


def _checked_updates(op: str, input: Shape, updates: Shape, dims: Dims) -> Shape:
    """Check that ``updates`` differs from the input only in ``dims``, and return its shape."""
    if len(updates) != len(input) or any(
        [d not in dims and size != input[d] for d, size in enumerate(updates)]
    ):
        raise ValueError(
            f"{op}: updates {tuple(updates)} must have the shape of input {tuple(input)} in "
            f"all dims but {dims}. {_updates_advice(tuple(input), tuple(updates), dims)}"
        )
    return updates


def _updates_advice(input: Dims, updates: Dims, dims: Dims) -> str:
    """Name the window dims that the shapes suggest, which a cache write often leaves out."""
    if len(updates) == len(input):
        differing = tuple([dim for dim in range(len(input)) if updates[dim] != input[dim]])
        suggested = differing[0] if len(differing) == 1 else differing
        if 0 not in differing and len(differing) == len(dims):
            return f"They differ in dim {suggested}, so pass dim={suggested}."
        if 0 not in differing:
            return f"For a crop, pass dim={suggested}. Nothing broadcasts: to repeat, use expand."
    missing = [dim for dim in range(1, len(input)) if input[:dim] + input[dim + 1 :] == updates]
    if missing:
        dim = dims[0] if dims[0] in missing else missing[0]
        return f"To write one position of dim {dim}, pass updates.unsqueeze({dim}) and dim={dim}."
    return "Nothing broadcasts: use unsqueeze or expand."


def _check_length(
    op: str, input: Shape, dim: int, length: int, policy: str, skip_policy: str
) -> None:
    """Check that a window of this length can fit ``dim`` at some start."""
    if policy == "wrap" and skip_policy == "drop" and length > input[dim]:
        raise ValueError(
            f"{op}: a write of length {length} would overwrite itself in the ring at dim {dim} of "
            f"input {tuple(input)}. Write only the last {input[dim]} positions, and advance the "
            f"starts by {length - input[dim]}."
        )
    if input[dim] == 0 or (policy == "raise" and length > input[dim]):
        raise IndexError(
            f"{op}: a window of size {length} does not fit dim {dim} of input {tuple(input)}. "
            f'Make it smaller, or pass out_of_range="{skip_policy}".'
        )
