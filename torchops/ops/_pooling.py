"""Where pickles of release 0.2 look for a pool that a model or a ``partial`` holds."""

from torchops import ops


def __getattr__(name: str) -> object:
    return getattr(ops, name)
