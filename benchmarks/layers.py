"""Batch norm and the pool of a point-cloud layer, beside what a model would use instead."""

import torch
from torch import Tensor

import torchops
from benchmarks.padded import right_padding
from benchmarks.problem import Builder, Problem, Shape, values

NEIGHBOURS = 24


def batch_norm(masked: bool = True, training: bool = True) -> Builder:
    """Normalize a ``(B, C, T)`` batch. Backward also gives the weight's and the bias's gradient."""

    def build(shape: Shape, like: Tensor) -> Problem:
        ours = torchops.nn.MaskedBatchNorm(shape[1]).to(like.device).train(training)
        norm = torch.nn.BatchNorm1d(shape[1]).to(like.device).train(training)
        norm.weight, norm.bias = ours.weight, ours.bias

        def on_kept(x: Tensor, mask: Tensor) -> Tensor:
            return torch.zeros_like(x.mT).index_put((mask,), norm(x.mT[mask])).mT

        if not masked:
            idioms = {"BatchNorm1d": norm}
        elif training:
            idioms = {"BatchNorm1d on the kept": on_kept}
        else:
            idioms = {"where": lambda x, mask: torch.where(mask[:, None], norm(x), 0)}
        masks = [right_padding(shape, (2,), like)] if masked else []
        return Problem([values(shape, like)], masks, ours, idioms, parameters=[*ours.parameters()])

    return build


def neighbour_max(shape: Shape, like: Tensor) -> Problem:
    """Take the maximum over 24 neighbours of each point, in clouds of shape ``(B, N, C)``."""

    def ours(points: Tensor, neighbours: Tensor) -> Tensor:
        return torchops.global_max_pool(points, indices=neighbours, batch_dims=1, dim=2)

    def by_indexing(points: Tensor, neighbours: Tensor) -> Tensor:
        clouds = torch.arange(len(points), device=points.device)[:, None, None]
        return points[clouds, neighbours].max(2).values

    neighbours = torch.randint(shape[1], (*shape[:2], NEIGHBOURS), device=like.device)
    return Problem([values(shape, like)], [neighbours], ours, {"indexing": by_indexing}, ties=True)
