"""The rules of gathers and windows."""

from torchops._core import arguments
from torchops._core.sharded import Arguments, Layout


def by_rows(op: str, given: Arguments) -> Layout:
    names = [name for name in ("indices", "starts", "lengths") if given.get(name) is not None]
    given.update({name: arguments.positions(op, name, given[name]) for name in names})
    rows = None if given.get("batch_dims") == 0 else 0
    labels = {n: [rows, *[None] * given[n].ndim][: given[n].ndim] for n in ("input", *names)}
    return Layout(labels, [[rows]])
