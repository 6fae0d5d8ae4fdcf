"""Pools of a table's rows, beside ``embedding_bag``, the scatter idiom and PyG."""

import importlib.util

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

import torchops
from benchmarks.padded import right_padding
from benchmarks.problem import Problem, Shape, values


def message_passing(shape: Shape, like: Tensor) -> Problem:
    """Add up each node's neighbours. ``shape`` holds the nodes, their mean degree and channels."""
    nodes, degree, channels = shape
    edges = torch.randint(nodes, (2, nodes * degree), device=like.device)
    sources, targets = edges
    incoming = torchops.Segments.from_ids(targets, nodes)
    in_order, offsets = sources[targets.argsort(stable=True)], incoming.offsets[:-1]

    def by_scatter(x: Tensor) -> Tensor:
        messages = x.index_select(0, sources)
        return torch.zeros_like(x).scatter_add_(0, targets[:, None].expand_as(messages), messages)

    def on_sorted_edges(x: Tensor) -> Tensor:
        return embedding_bag(in_order, x, offsets, mode="sum")

    problem = Problem(
        [values((nodes, channels), like)],
        [],
        lambda x: torchops.global_sum_pool(x, indices=sources, segments=incoming),
        {"scatter_add": by_scatter},
        rivals={"embedding_bag, presorted": on_sorted_edges},
        candidates={"embedding_bag, presorted": on_sorted_edges},
    )
    if importlib.util.find_spec("torch_geometric"):
        from torch_geometric.nn import SimpleConv

        layer = SimpleConv("sum")
        problem.rivals["PyG"] = lambda x: layer(x, edges)
    return problem


def bags(shape: Shape, like: Tensor) -> Problem:
    """Average a padded batch of ids into a table of 50,000 rows, the last of them for padding."""
    mask = right_padding(shape, (1,), like)
    ids = torch.randint(49_999, shape[:2], device=like.device).masked_fill(~mask, 49_999)

    def by_indexing(table: Tensor) -> Tensor:
        return (table[ids] * mask[..., None]).sum(1) / mask.sum(1, True)

    def by_lengths(table: Tensor) -> Tensor:
        counts = mask.sum(1)
        return embedding_bag(ids[mask], table, counts.cumsum(0) - counts)

    return Problem(
        [values((50_000, shape[2]), like)],
        [],
        lambda table: torchops.global_avg_pool(table, mask, indices=ids),
        {
            "indexing": by_indexing,
            "embedding_bag": by_lengths,
            "padding_idx": lambda table: embedding_bag(ids, table, padding_idx=49_999),
        },
    )


def huge_table(shape: Shape, like: Tensor) -> Problem:
    """Average bags of ids into a table of 5,000,000 rows, whose gradient is sparse."""
    ids = torch.randint(5_000_000, shape[:2], device=like.device)
    return Problem(
        [values((5_000_000, shape[2]), like)],
        [],
        lambda table: torchops.global_avg_pool(table, indices=ids, sparse_grad=True),
        {"embedding_bag": lambda table: embedding_bag(ids, table, sparse=True)},
    )


def spans(shape: Shape, like: Tensor) -> Problem:
    """Average spans of 512 positions, one of which starts at every 32nd position."""
    starts = list(range(0, shape[0] - 511, 32))
    segments = torchops.Segments.from_spans(starts, [s + 512 for s in starts], shape[0]).to(
        like.device
    )
    return Problem(
        [values(shape, like)],
        [],
        lambda x: torchops.global_avg_pool(x, segments=segments),
        {"loop": lambda x: torch.stack([x[s : s + 512].mean(0) for s in starts])},
        loops=True,
    )
