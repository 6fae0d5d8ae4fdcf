"""The shape rule of every gather and scatter. It works on sizes, and touches no tensor."""

from dataclasses import dataclass

from torchops._core import arguments, kernels, runtime, shapes
from torchops._core.arguments import Integer, Scalar
from torchops._core.kernels import CallInfo
from torchops._core.shapes import Dims, Shape

# Advice for a call that was written as one writes torch.gather or torch.scatter.
LIKE_TORCH_GATHER = (
    "To line the dims up as torch.gather and torch.scatter do, pass the number of dims before dim "
    "as batch_dims, and do not expand indices over the dims after dim."
)


@dataclass
class GatherPlan(kernels.CallPlan):
    """What the shapes and options of a gather or a scatter decide.

    The input's dims are, in order: the batch dims, any outer dims, ``depth`` indexed dims, and any
    inner dims. In the result, the index's dims after its batch dims replace the indexed dims.
    """

    index: Shape  # the shape of each coordinate
    dim: int  # the first indexed dim
    batch_dims: int
    depth: int
    batch: tuple[int, ...]  # the batch shape, after broadcasting
    shared: Dims  # the batch dims in which one row of the input serves many rows of the index
    result: tuple[int, ...]
    reads: int  # how many reads each row of the index makes
    width: int  # how many elements each read takes
    lined_up: list[int]  # a coordinate's shape with the reads at `dim`, as torch.gather takes it
    op: str
    columns: bool = False  # whether the user gave the coordinates along a last dim
    policy: str = "raise"
    fill: Scalar = 0
    ignored: int | None = None
    unchecked: bool = False  # whether the kernel refuses a bad index by itself


def make_plan(
    op: str,
    call: CallInfo,
    index: Shape,
    dim: Integer | None,
    batch_dims: Integer | None,
    depth: int = 1,
) -> GatherPlan:
    """Plan a read or a write at ``depth`` coordinates, each of the shape ``index``."""
    shape = call.shape
    count = count_batch_dims(op, 1 if batch_dims is None else batch_dims, index, len(index))
    dim = _indexed_dim(op, shape, dim, count)
    if batch_dims is None:
        _check_one_batch_dim_is_meant(op, shape, index, dim)
    batch = _broadcast_batch(op, shape, index, count)
    picks, inner = index[count:], shape[dim + depth :]
    reads = shapes.product(picks)
    return GatherPlan(
        *call,
        index=index,
        dim=dim,
        batch_dims=count,
        depth=depth,
        batch=batch,
        shared=tuple([d for d in range(count) if shape[d] == 1 and index[d] != 1]),
        result=(*batch, *shape[count:dim], *picks, *inner),
        reads=reads,
        width=shapes.product(inner),
        lined_up=[*index[:count], *[1] * (dim - count), reads, *[1] * len(inner)],
        op=op,
    )


def plan_part(plan: GatherPlan, call: CallInfo, indices: Shape) -> GatherPlan:
    """Plan the same gather or scatter for one rank's part of the input and of the indices."""
    index = indices[:-1] if plan.columns else indices
    part = make_plan(plan.op, call, index, plan.dim, plan.batch_dims, plan.depth)
    part.columns, part.policy = plan.columns, plan.policy
    part.fill, part.ignored = plan.fill, plan.ignored
    return part


def check_has_entries(plan: GatherPlan, skip_policy: str) -> None:
    """Refuse to index a dim of size 0, unless there are no indices or they may be skipped."""
    if plan.policy == skip_policy or plan.ignored is not None or 0 in plan.batch or 0 in plan.index:
        return
    for dim in range(plan.dim, plan.dim + plan.depth):
        if plan.shape[dim] == 0:
            raise IndexError(
                f"{plan.op}: dim {dim} of input {tuple(plan.shape)} has size 0, so every index is "
                f'out of range. If the indices mark padding, pass out_of_range="{skip_policy}".'
            )


def count_batch_dims(op: str, value: Integer, indices: Shape, most: int) -> int:
    """Return ``batch_dims`` counted from the front, and check that it is at most ``most``."""
    requested = arguments.integer(op, "batch_dims", value)
    count = arguments.static_int(requested + len(indices) if requested < 0 else requested)
    if not 0 <= count <= most:
        raise ValueError(
            f"{op}: batch_dims is {requested}, but indices {tuple(indices)} can have at most "
            f"{most} batch dims. Add a batch dim to indices, or pass a smaller batch_dims."
        )
    return count


def _check_one_batch_dim_is_meant(op: str, input: Shape, indices: Shape, dim: int) -> None:
    """Refuse to assume one batch dim for indices that may be laid out as ``torch.gather``'s are."""
    if dim <= 1 or len(indices) <= dim:
        return
    may_be_expanded = len(indices) == len(input) > dim + 1
    raise ValueError(
        f"{op}: dim is {dim} and indices {tuple(indices)} has more dims than that, so it is "
        f"unclear how many it shares with input {tuple(input)}. If its first {dim} dims are "
        f"input's own, as in torch.gather, pass batch_dims={dim}"
        + (f", and do not expand it over the dims after {dim}" if may_be_expanded else "")
        + ". If only its first is, pass batch_dims=1."
    )


def check_updates(op: str, updates: Shape, plan: GatherPlan) -> None:
    """Check that ``updates`` broadcasts to the shape that the same gather would read."""
    if len(updates) != len(plan.result) or any(
        [
            size != 1 and size != result_size
            for size, result_size in zip(updates, plan.result, strict=True)
        ]
    ):
        raise ValueError(
            f"{op}: updates {tuple(updates)} must have the rank of {plan.result}, the shape that "
            "batch_gathering would read, and broadcast to it. Use size 1 for shared dims."
        )


def _indexed_dim(op: str, input: Shape, requested: Integer | None, batch_dims: int) -> int:
    """Return the dim to index, counted from the front. It must come after the batch dims."""
    if requested is None and batch_dims >= len(input):
        raise ValueError(
            f"{op}: batch_dims is {batch_dims}, which leaves no dim of input {tuple(input)} to "
            "index. Pass a smaller batch_dims."
        )
    dim = batch_dims if requested is None else arguments.dim(op, requested, input)
    if dim < batch_dims:
        raise ValueError(
            f"{op}: dim {dim} is one of the {batch_dims} batch dims of input {tuple(input)}. "
            "Pass a later dim or a smaller batch_dims."
        )
    return dim


def _broadcast_batch(op: str, input: Shape, indices: Shape, batch_dims: int) -> tuple[int, ...]:
    """Return the batch shape to which those of the input and the indices broadcast."""
    batch: tuple[int, ...] = ()
    for d in range(batch_dims):
        input_size, index_size = input[d], indices[d]
        if input_size != 1 and index_size != 1 and input_size != index_size:
            raise ValueError(
                f"{op}: the batch shapes {tuple(input[:batch_dims])} of input {tuple(input)} and "
                f"{tuple(indices[:batch_dims])} of indices do not broadcast. To use one index for "
                "all rows, give it a batch dim of size 1 or pass batch_dims=0."
            )
        # A jit.trace graph has no guards, so either size may be the 1 when it runs.
        if runtime.is_jit_tracing():
            batch += (input_size + (input_size == 1) * (index_size - 1),)
        else:
            batch += (index_size if input_size == 1 else input_size,)
    return batch
