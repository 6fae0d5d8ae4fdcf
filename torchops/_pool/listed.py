"""The kernels that list each group's rows, and what each does where a list will not serve."""

import torch
from torch import Tensor

from torchops._pool import bags, blocks, scatter
from torchops._pool.groups import Groups

# Half precision is added up in one float32 run, whose error must stay far below its last bit.
MAX_HALF_TERMS = 2**11


def _bags(groups: Groups) -> bags.Bags:
    listing = groups.listing()
    return bags.of_mask(groups) if listing is None else bags.of_segments(groups, *listing)


def total(groups: Groups, mean: bool) -> Tensor:
    if groups.plan.dtype == groups.plan.wide:
        return bags.total(_bags(groups), mean, bags.add_by_embedding_bag)
    result = bags.half_total(_bags(groups), mean, MAX_HALF_TERMS)
    if result is not None:
        return result
    redo = blocks.widened_total if groups.plan.segments is None else scatter.total_in_blocks
    return redo(groups, mean)


def total_by_sparse_mm(groups: Groups, mean: bool) -> Tensor:
    if bags.sparse_would_warn():
        return total(groups, mean)
    return bags.total(_bags(groups), mean, bags.add_by_sparse_mm)


def extreme(groups: Groups, largest: bool) -> Tensor:
    if not bags.sparse_would_warn():
        return bags.extreme(_bags(groups), largest)
    return (blocks.extreme if groups.plan.segments is None else scatter.extreme)(groups, largest)


def arg_extreme(groups: Groups, largest: bool) -> Tensor:
    result = None if bags.sparse_would_warn() else bags.arg_extreme(_bags(groups), largest)
    if result is None:
        return scatter.arg_extreme(groups, largest)
    groups.found = result
    return result[1]


def total_by_operator(groups: Groups, mean: bool) -> Tensor:
    """The eager kernels as one node of a compiled graph. ``operator.py`` defines the operator."""
    return torch.ops.torchops._masked_sum(groups.input, groups.mask(), groups.plan.dims, mean)
