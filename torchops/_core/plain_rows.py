"""A plain tensor may describe a DTensor's rows, but may not bring rows of its own.

Under FSDP2 a parameter is a DTensor outside its module's ``forward``, while each rank holds a
different plain batch. Taking those batches for one replicated tensor would mix them. These checks
read only types and shapes, so they fail on every rank before any data moves.
"""

import numpy as np
from torch import Tensor
from torch.nn import Parameter

from torchops._core.dtensors import is_dtensor
from torchops._core.shapes import Shape

_REMEDIES = (
    "Under FSDP, make the call inside the forward of the module that owns the parameter. If all "
    "ranks do hold the same {name}, as in tensor parallelism, wrap it with "
    "DTensor.from_local({name}, mesh, [Replicate()])."
)


def refuse_plain_input(op: str, name: str, value: object) -> None:
    """Check the argument that holds the batch, in a call that has a DTensor."""
    if not is_dtensor(value):
        raise TypeError(
            f"{op}: {name} is not a DTensor, but another argument is, so each rank may hold a "
            f"batch of its own. {_REMEDIES.format(name=name)}"
        )


def refuse_plain_positions(
    op: str, name: str, value: object, batch: Shape = (), input: Tensor | None = None
) -> None:
    """Check indices or starts into a DTensor.

    Args:
        op: The op's name, for the message.
        name: The argument's name.
        value: The argument as the user gave it. A number is the same on every rank.
        batch: The sizes of its batch dims.
        input: The DTensor, if they have batch dims.
    """
    if is_dtensor(value) or not isinstance(value, (Tensor, np.ndarray, list, tuple, range)):
        return
    input_batch = () if input is None else input.shape[: len(batch)]
    # A parameter with one row, such as position embeddings, serves every rank's own batch.
    is_shared_table = isinstance(input, Parameter) and all([size == 1 for size in input_batch])
    if len(batch) == 0 or is_shared_table:
        reason = "has no batch dim in common with it"
    elif any([rows != 1 and limit == 1 for rows, limit in zip(batch, input_batch, strict=True)]):
        reason = f"has the rows {tuple(batch)}, where the DTensor has {tuple(input_batch)}"
    else:
        return
    raise TypeError(
        f"{op}: {name} points into a DTensor, but is not one and {reason}, so each rank may hold "
        f"a batch of its own. {_REMEDIES.format(name=name)}"
    )
