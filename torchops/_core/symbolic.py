"""Comparing sizes that may be symbolic, without tying a graph to the outcome."""

import functools
from collections.abc import Sequence

import torch
from torch.compiler import is_dynamo_compiling

from torchops._core import runtime


def _compares_sizes_freely() -> bool:
    """Return whether Python's ``max`` and ``min`` leave a graph valid for sizes in any order."""
    # Dynamo makes them symbolic itself, and in torch 2.9 it refuses sym_max on plain ints.
    return is_dynamo_compiling() or not runtime.is_traced()


def sym_max(sizes: Sequence[int]) -> int:
    """Return the largest of sizes that may be symbolic."""
    if runtime.is_jit_tracing():
        return functools.reduce(lambda a, b: (a + b + abs(a - b)) // 2, sizes)
    return max(sizes) if _compares_sizes_freely() else functools.reduce(torch.sym_max, sizes)


def sym_min(sizes: Sequence[int]) -> int:
    """Return the smallest of sizes that may be symbolic."""
    if runtime.is_jit_tracing():
        return -sym_max([-size for size in sizes])
    return min(sizes) if _compares_sizes_freely() else functools.reduce(torch.sym_min, sizes)


def holds_or_is_checked(condition: bool) -> bool:
    """Return whether a condition on sizes holds.

    If it depends on a tensor's values, it is taken to hold, and the graph checks it when it runs.
    """
    if not runtime.in_compile_or_export():
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_true  # This import is slow.

    if not guard_or_true(condition):
        return False
    torch._check(condition)
    return True


def statically_known_true(condition: bool) -> bool:
    """Return whether ``condition`` holds for all sizes that a graph may see, and add no guard."""
    if not runtime.is_traced():
        return condition
    if runtime.is_jit_tracing():
        return False
    from torch.fx.experimental import symbolic_shapes  # It is slow to import.

    return symbolic_shapes.statically_known_true(condition)
