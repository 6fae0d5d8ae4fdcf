"""Pools and softmax over segments, beside ``scatter``, PyG and ``torch_scatter``."""

import importlib.util

import torch
from torch import Tensor

import torchops
from benchmarks import candidates
from benchmarks.problem import Builder, Function, Problem, Shape, lengths, values


def _ids(shape: Shape, order: str, like: Tensor) -> Tensor:
    """Return each position's segment, for ``shape[0]`` segments.

    ``shape[1]`` is the longest length of ordered segments, and the mean length of others.
    """
    count, length = shape[:2]
    if order == "ordered":
        ids = torch.repeat_interleave(lengths(count, length))
    elif order == "unordered":
        ids = torch.randint(count, (count * length,))
    else:  # one huge segment among empty ones
        ids = torch.full((count * length,), count // 2)
    return ids.to(like.device)


def _scatter(x: Tensor, ids: Tensor, count: int, how: str) -> Tensor:
    base, index = x.new_zeros(count, x.shape[1]), ids.unsqueeze(1).expand_as(x)
    if how == "sum":
        return base.scatter_add_(0, index, x)
    return base.scatter_reduce_(0, index, x, how, include_self=False)


def pool(kind: str, order: str, bare: bool = False) -> Builder:
    """Pool segments. With ``bare``, each call gets a tensor of ids, and not ``Segments``."""

    def build(shape: Shape, like: Tensor) -> Problem:
        ids, count = _ids(shape, order, like), shape[0]
        segments = torchops.Segments.from_ids(ids, count)
        offsets, pool = segments.offsets, getattr(torchops, f"global_{kind}_pool")

        def sizes(x: Tensor) -> Tensor:
            ones = torch.ones(len(ids), device=x.device)
            return ones.new_zeros(count).scatter_add_(0, ids, ones).clamp_min(1).unsqueeze(1)

        idioms: dict[str, Function] = {"scatter_reduce": lambda x: _scatter(x, ids, count, "amax")}
        if kind == "avg":
            idioms = {
                "scatter_add": lambda x: _scatter(x, ids, count, "sum") / sizes(x),
                "index_add": lambda x: (
                    x.new_zeros(count, x.shape[1]).index_add_(0, ids, x) / sizes(x)
                ),
            }
        problem = Problem(
            [values((len(ids), shape[2]), like)],
            [],
            lambda x: pool(x, segments=ids if bare else segments),
            idioms,
            ties=kind == "max",
        )
        if order == "ordered" and not bare:
            race = candidates.packed_mean if kind == "avg" else candidates.packed_max
            name = "embedding_bag" if kind == "avg" else "segment_reduce"
            problem.candidates = {name: lambda x: race(x, offsets)}
            if importlib.util.find_spec("torch_scatter") and ids.is_cpu:
                from torch_scatter import segment_csr

                how = "mean" if kind == "avg" else "max"
                problem.rivals = {"torch_scatter": lambda x: segment_csr(x, offsets, reduce=how)}
        return problem

    return build


def softmax(shape: Shape, like: Tensor) -> Problem:
    """Normalize attention scores over each node's incoming edges."""
    ids, count = _ids(shape, "unordered", like), shape[0]
    segments = torchops.Segments.from_ids(ids, count)

    def by_scatter(x: Tensor) -> Tensor:
        terms = (x - _scatter(x.detach(), ids, count, "amax").index_select(0, ids)).exp()
        return terms / _scatter(terms, ids, count, "sum").index_select(0, ids)

    problem = Problem(
        [values((len(ids), shape[2]), like)],
        [],
        lambda x: torchops.masked_softmax(x, segments=segments),
        {"scatter": by_scatter},
    )
    if importlib.util.find_spec("torch_geometric"):
        from torch_geometric.utils import softmax as theirs

        problem.rivals = {"PyG": lambda x: theirs(x, ids, num_nodes=count)}
    return problem
