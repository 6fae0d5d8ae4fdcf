"""Pools and softmax over padded batches, and the idioms that give the same answer."""

import itertools

import torch
from torch import Tensor

import torchops
from benchmarks import candidates
from benchmarks.problem import Builder, Function, Problem, Shape, lengths, values


def right_padding(shape: Shape, dims: Shape, like: Tensor) -> Tensor:
    """Return a mask that has the batch dim and ``dims``, each of them padded at its end."""
    mask = torch.ones(shape[0], dtype=torch.bool)
    for dim in dims:
        kept = torch.arange(shape[dim]) < lengths(shape[0], shape[dim])[:, None]
        mask = mask[..., None] & kept.view(shape[0], *[1] * (mask.ndim - 1), -1)
    return mask.to(like.device)


def pooling(kind: str, x: Tensor, mask: Tensor, dims: Shape) -> Problem:
    shape = [size if d == 0 or d in dims else 1 for d, size in enumerate(x.shape)]
    pool = getattr(torchops, f"global_{kind}_pool")

    def multiply(x: Tensor, mask: Tensor) -> Tensor:
        m = mask.view(*shape)
        return (x * m).sum(dims) / m.sum(dims)

    def where(x: Tensor, mask: Tensor) -> Tensor:
        m = mask.view(*shape)
        return torch.where(m, x, 0).sum(dims) / m.sum(dims)

    def bmm(x: Tensor, mask: Tensor) -> Tensor:
        m = mask.view(shape[0], 1, -1).to(x.dtype)
        return (torch.bmm(m, x if dims == (1,) else x.flatten(2).mT) / m.sum(2, True)).squeeze(1)

    def filled(x: Tensor, mask: Tensor) -> Tensor:
        return x.masked_fill(~mask.view(*shape), -torch.inf)

    def two_pass(x: Tensor, mask: Tensor) -> Tensor:
        m = mask.view(*shape)
        count = m.sum(dims, True)
        deviations = (x - (x * m).sum(dims, True) / count) * m
        return (deviations.square().sum(dims, True) / count).sqrt().squeeze(dims)

    def two_pass_where(x: Tensor, mask: Tensor) -> Tensor:
        m = mask.view(*shape)
        count = m.sum(dims, True)
        deviations = torch.where(m, x - torch.where(m, x, 0).sum(dims, True) / count, 0)
        return (deviations.square().sum(dims, True) / count).sqrt().squeeze(dims)

    def max_where(x: Tensor, mask: Tensor) -> Tensor:
        return torch.where(mask.view(*shape), x, -torch.inf).amax(dims)

    def max_multiply(x: Tensor, mask: Tensor) -> Tensor:
        return (x + ~mask.view(*shape) * -1e30).amax(dims)

    def two_bmms(x: Tensor, mask: Tensor) -> Tensor:
        return bmm((x - bmm(x, mask).unsqueeze(1)).square(), mask).sqrt()

    idioms: dict[str, dict[str, Function]] = {
        "avg": {"multiply": multiply, "where": where, "bmm": bmm},
        "std": {"two passes": two_pass, "bmm": two_bmms},
        "max": {
            "masked_fill, amax": lambda x, m: filled(x, m).amax(dims),
            "masked_fill, max": lambda x, m: (
                filled(x, m).flatten(dims[0], dims[-1]).max(dims[0])[0]
            ),
            "where, amax": max_where,
        },
    }
    problem = Problem([x], [mask], lambda x, m: pool(x, m, dim=dims), idioms[kind])
    # Only the idioms that use `where` keep a NaN in the padding out of the result, as we do.
    problem.onnx_idioms = {
        "avg": {"where": where, "multiply": multiply},
        "std": {"where": two_pass_where, "multiply": two_pass},
        "max": {"where": max_where, "multiply": max_multiply},
    }[kind]
    if dims == (1,):
        problem.ours = pool
    if kind != "std":
        masked = torch.masked.mean if kind == "avg" else torch.masked.amax
        problem.rivals = {
            "torch.masked": lambda x, m: masked(x, dims, mask=m.view(shape).expand_as(x))
        }
        problem.foreign, problem.ties = (kind, (shape, dims)), kind == "max"
    if kind == "avg" and dims == (1,):
        problem.candidates = {"embedding_bag": candidates.masked_mean}
    return problem


def pool(kind: str, channels_first: bool = False) -> Builder:
    def build(shape: Shape, like: Tensor) -> Problem:
        dims = tuple(range(2, len(shape))) if channels_first else (1,)
        return pooling(kind, values(shape, like), right_padding(shape, dims, like), dims)

    return build


def weighted(shape: Shape, like: Tensor) -> Problem:
    def multiply(x: Tensor, weights: Tensor, mask: Tensor) -> Tensor:
        w = (weights * mask).unsqueeze(2)
        return (x * w).sum(1) / w.sum(1)

    def bmm(x: Tensor, weights: Tensor, mask: Tensor) -> Tensor:
        w = (weights * mask).unsqueeze(1)
        return (torch.bmm(w, x) / w.sum(2, True)).squeeze(1)

    return Problem(
        [values(shape, like), values(shape[:2], like).sigmoid()],
        [right_padding(shape, (1,), like)],
        lambda x, weights, mask: torchops.global_avg_pool(x, mask, weights=weights),
        {"multiply": multiply, "bmm": bmm},
    )


def last_token(shape: Shape, like: Tensor) -> Problem:
    """Unlike ours, these idioms are right for right padding alone."""

    def gather(x: Tensor, mask: Tensor) -> Tensor:
        return x.gather(1, (mask.sum(1) - 1).view(-1, 1, 1).expand(-1, 1, x.shape[2])).squeeze(1)

    idioms = {
        "indexing": lambda x, m: x[torch.arange(x.shape[0], device=x.device), m.sum(1) - 1],
        "gather": gather,
    }
    mask = right_padding(shape, (1,), like)
    return Problem([values(shape, like)], [mask], torchops.global_last_pool, idioms)


def new_shapes(shape: Shape, like: Tensor) -> Problem:
    """Average a batch of another shape on each call, with more shapes than any cache holds."""
    x = values(tuple(2 * size for size in shape), like)
    sizes = itertools.product(*[range(size * 3 // 4, size * 5 // 4 + 1) for size in shape])
    batches = []
    for size in sizes:
        mask = right_padding(size, (1,), like)
        batches.append((x.flatten()[: size[0] * size[1] * size[2]].view(size), mask))

    def in_turn(function: Function) -> Function:
        turns = itertools.cycle(batches)
        return lambda _: function(*next(turns))

    def multiply(x: Tensor, mask: Tensor) -> Tensor:
        return (x * mask.unsqueeze(2)).sum(1) / mask.sum(1, True)

    idioms = {"multiply": in_turn(multiply)}
    return Problem([x], [], in_turn(torchops.global_avg_pool), idioms, repeatable=False)


def softmax(shape: Shape, like: Tensor) -> Problem:
    """Normalize attention scores ``(B, heads, queries, keys)`` with padded keys."""
    mask = right_padding(shape, (len(shape) - 1,), like)

    def keys(mask: Tensor) -> Tensor:
        return mask[:, None, None]

    idioms = {
        "masked_fill": lambda x, m: x.masked_fill(~keys(m), -torch.inf).softmax(-1),
        "where": lambda x, m: torch.where(keys(m), x, -torch.inf).softmax(-1),
        "add": lambda x, m: (x + keys(m).to(x.dtype).log()).softmax(-1),
    }
    return Problem([values(shape, like)], [mask], torchops.masked_softmax, idioms)


def log_softmax(shape: Shape, like: Tensor) -> Problem:
    idioms = {"log_softmax": lambda x: x.log_softmax(-1)}
    return Problem([values(shape, like)], [], torchops.masked_log_softmax, idioms)


def product(shape: Shape, like: Tensor) -> Problem:
    return Problem(
        [1 + values(shape, like) / 64],
        [right_padding(shape, (1,), like)],
        torchops.global_prod_pool,
        {"prod": lambda x, mask: x.masked_fill(~mask[..., None], 1).prod(1)},
    )


def attentive(shape: Shape, like: Tensor) -> Problem:
    """Take the mean and the deviation of ``(B, C, T)`` audio, with a weight for each value."""
    mask = right_padding(shape, (2,), like)

    def ours(x: Tensor, weights: Tensor) -> Tensor:
        pools = torchops.global_avg_pool, torchops.global_std_pool
        return torch.cat([pool(x, mask, dim=2, weights=weights) for pool in pools], 1)

    def idiom(x: Tensor, weights: Tensor) -> Tensor:
        w = weights * mask[:, None]
        w = w / w.sum(2, True)
        mean = (w * x).sum(2)
        return torch.cat([mean, (w * (x - mean[..., None]).square()).sum(2).sqrt()], 1)

    return Problem(
        [values(shape, like), values(shape, like).sigmoid()], [], ours, {"multiply": idiom}
    )
