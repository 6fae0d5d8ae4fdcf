"""The shape rule of every gather and scatter: integers in, integers out."""

from dataclasses import dataclass

from torchops._core import arguments, kernels, runtime, shapes
from torchops._core.arguments import Integer, Scalar
from torchops._core.kernels import Described
from torchops._core.shapes import Dims, Shape

# Advice for a call that was written as one writes torch.gather or torch.scatter.
LIKE_TORCH_GATHER = (
    "To line the dims up as torch.gather and torch.scatter do, pass the number of dims before dim "
    "as batch_dims, and do not expand indices over the dims after dim."
)


@dataclass
class Plan(kernels.Plan):
    """The input splits into batch dims, outer dims, ``depth`` indexed dims and inner dims."""

    index: Shape  # the shape of each coordinate
    dim: int  # the first indexed dim
    batch_dims: int
    depth: int
    batch: tuple[int, ...]  # after broadcasting
    shared: Dims  # the batch dims in which one row of the input serves many rows of the index
    result: tuple[int, ...]
    reads: int  # by each row of the index
    width: int  # elements in each read
    lined_up: list[int]  # a coordinate's shape with the reads at `dim`, as torch.gather takes it
    expanded: tuple[int, ...]  # and with the input's other sizes
    op: str
    columns: bool = False  # whether the user gave the coordinates along a last dim
    policy: str = "raise"
    fill: Scalar = 0
    ignored: int | None = None


def make_plan(
    op: str,
    call: Described,
    index: Shape,
    dim: Integer | None,
    batch_dims: Integer | None,
    depth: int = 1,
) -> Plan:
    """Plan a read or a write at ``depth`` coordinates, each of the shape ``index``."""
    shape = call.shape
    count = count_batch_dims(op, 1 if batch_dims is None else batch_dims, index, len(index))
    dim = _indexed_dim(op, shape, dim, count)
    if batch_dims is None:
        _check_one_batch_dim_is_meant(op, shape, index, dim)
    batch = _broadcast_batch(op, shape, index, count)
    picks, inner = index[count:], shape[dim + depth :]
    reads = shapes.product(picks)
    return Plan(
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
        expanded=(*shape[:dim], reads, *inner),
        op=op,
    )


def count_batch_dims(op: str, value: Integer, indices: Shape, most: int) -> int:
    """``batch_dims`` counted from the front."""
    given = arguments.integer(op, "batch_dims", value)
    count = arguments.static(given + len(indices) if given < 0 else given)
    if not 0 <= count <= most:
        raise ValueError(
            f"{op}: batch_dims is {given}, but indices {tuple(indices)} can have at most {most} "
            "batch dims. Add a batch dim to indices, or pass a smaller batch_dims."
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


def check_updates(op: str, updates: Shape, plan: Plan) -> None:
    if len(updates) != len(plan.result) or any(
        [ours != 1 and ours != theirs for ours, theirs in zip(updates, plan.result, strict=True)]
    ):
        raise ValueError(
            f"{op}: updates {tuple(updates)} must have the rank of {plan.result}, the shape that "
            "batch_gathering would read, and broadcast to it. Use size 1 for shared dims."
        )


def _indexed_dim(op: str, input: Shape, given: Integer | None, batch_dims: int) -> int:
    if given is None and batch_dims >= len(input):
        raise ValueError(
            f"{op}: batch_dims is {batch_dims}, which leaves no dim of input {tuple(input)} to "
            "index. Pass a smaller batch_dims."
        )
    dim = batch_dims if given is None else arguments.dim(op, given, input)
    if dim < batch_dims:
        raise ValueError(
            f"{op}: dim {dim} is one of the {batch_dims} batch dims of input {tuple(input)}. "
            "Pass a later dim or a smaller batch_dims."
        )
    return dim


def _broadcast_batch(op: str, input: Shape, indices: Shape, batch_dims: int) -> tuple[int, ...]:
    batch: tuple[int, ...] = ()
    for d in range(batch_dims):
        ours, theirs = input[d], indices[d]
        if ours != 1 and theirs != 1 and ours != theirs:
            raise ValueError(
                f"{op}: the batch shapes {tuple(input[:batch_dims])} of input {tuple(input)} and "
                f"{tuple(indices[:batch_dims])} of indices do not broadcast. To use one index for "
                "all rows, give it a batch dim of size 1 or pass batch_dims=0."
            )
        if runtime.is_jit_tracing():  # which has no guards, so either may be the 1 later
            batch += (ours + (ours == 1) * (theirs - 1),)
        else:
            batch += (theirs if ours == 1 else ours,)
    return batch
