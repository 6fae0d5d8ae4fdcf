"""Flips, sorts, running products, fills and medians, beside their idioms."""

import torch
from torch import Tensor

import torchops
from benchmarks.padded import right_padding
from benchmarks.problem import Problem, Shape, lengths, values


def _masked(shape: Shape, like: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    return [values(shape, like)], [right_padding(shape, (1,), like)]


def flip(shape: Shape, like: Tensor) -> Problem:
    def gather(x: Tensor, ends: Tensor) -> Tensor:
        sources = (ends[:, None] - 1 - torch.arange(x.shape[1], device=x.device))[..., None]
        return x.gather(1, sources.clamp_min(0).expand_as(x)) * (sources >= 0)

    inputs = [values(shape, like)], [lengths(*shape[:2]).to(like.device)]
    return Problem(
        *inputs, lambda x, ends: torchops.masked_flip(x, lengths=ends), {"gather": gather}
    )


def sort(shape: Shape, like: Tensor) -> Problem:
    """Unlike ours, the idiom is for right padding and finite values alone."""

    def idiom(x: Tensor, mask: Tensor) -> Tensor:
        return x.masked_fill(~mask, torch.inf).sort(dim=1, stable=True).values.where(mask, 0)

    return Problem(
        *_masked(shape, like), lambda x, m: torchops.masked_sort(x, m)[0], {"sort": idiom}
    )


def running_product(shape: Shape, like: Tensor) -> Problem:
    (x,), mask = _masked(shape, like)
    idioms = {"cumprod": lambda x, mask: x.where(mask, 1).cumprod(1) * mask}
    return Problem([(x + 4).sigmoid()], mask, torchops.masked_cumprod, idioms)


def fill(shape: Shape, like: Tensor) -> Problem:
    def cummax(x: Tensor, mask: Tensor) -> Tensor:
        sources = torch.arange(x.shape[1], device=x.device).where(mask, -1).cummax(1).values
        return x.gather(1, sources.clamp_min(0)).where(sources >= 0, 0)

    inputs = [values(shape, like)], [(torch.rand(shape) < 0.7).to(like.device)]
    return Problem(*inputs, torchops.forward_fill, {"cummax": cummax})


def median(shape: Shape, like: Tensor) -> Problem:
    idioms = {"nanquantile": lambda x, mask: x.where(mask, torch.nan).nanquantile(0.5, 1)}
    return Problem(
        *_masked(shape, like),
        lambda x, mask: torchops.global_quantile_pool(x, mask, dim=1),
        idioms,
        ties=True,
    )
