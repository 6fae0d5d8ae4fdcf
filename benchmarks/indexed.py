"""Gathers, scatters, windows and stacks, and the idioms that give the same answer."""

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import torchops
from benchmarks import candidates
from benchmarks.problem import Function, Problem, Shape, lengths, values


def _bare_read(x: Tensor, index: Tensor) -> dict[str, Function]:
    """Return the fastest possible read: ``index_select`` with offsets worked out beforehand."""
    firsts = torch.arange(x.shape[0], device=x.device).unsqueeze(1) * x.shape[1]
    rows, shape = (index.flatten(1) + firsts).flatten(), (*index.shape, x.shape[2])
    return {"index_select": lambda x, _: x.flatten(0, 1).index_select(0, rows).view(shape)}


def _indexing(x: Tensor, index: Tensor) -> Tensor:
    return x[torch.arange(x.shape[0], device=x.device).view(-1, *[1] * (index.ndim - 1)), index]


def _gather(x: Tensor, index: Tensor) -> Tensor:
    flat = index.view(x.shape[0], -1, 1).expand(-1, -1, x.shape[2])
    return x.gather(1, flat).view(*index.shape, x.shape[2])


def gathering(x: Tensor, index: Tensor) -> Problem:
    index = index.to(x.device)
    return Problem(
        [x],
        [index],
        torchops.batch_gathering,
        {"indexing": _indexing, "gather": _gather},
        _bare_read(x, index),
        {"index_select": candidates.index_select, "scatter_add": candidates.flat_scatter_add},
        foreign=("gather", None),
    )


def tokens(shape: Shape, like: Tensor) -> Problem:
    """Read a random quarter of the positions of each row."""
    quarter = torch.rand(shape[:2]).argsort(1)[:, : shape[1] // 4].contiguous()
    return gathering(values(shape, like), quarter)


def neighbours(shape: Shape, like: Tensor) -> Problem:
    """Read 16 neighbours of each point."""
    return gathering(values(shape, like), torch.randint(shape[1], (*shape[:2], 16)))


def scattering(shape: Shape, like: Tensor) -> Problem:
    read = tokens(shape, like)
    index = read.positions[0]
    return Problem(
        [read.data[0], values((*index.shape, shape[2]), like)],
        [index],
        lambda x, new, i: torchops.batch_scattering(x, i, new),
        {"scatter": lambda x, new, i: x.scatter(1, i.unsqueeze(2).expand_as(new), new)},
    )


def interactions(shape: Shape, like: Tensor) -> Problem:
    """Read the upper triangle of a flattened square matrix in each row."""
    side = round(shape[1] ** 0.5)
    rows, columns = torch.triu_indices(side, side, 1, device=like.device)
    index = (rows * side + columns).clamp_max(shape[1] - 1)[None]
    idioms = {
        "indexing": lambda x, i: x[:, i[0]],
        "gather": lambda x, i: x.gather(1, i.expand(x.shape[0], -1)),
        "index_select": lambda x, i: x.index_select(1, i[0]),
    }
    return Problem(
        [values(shape, like)],
        [index],
        torchops.batch_gathering,
        idioms,
        foreign=("shared", None),
    )


def windows_of(x: Tensor, size: int) -> Problem:
    def index(starts: Tensor) -> Tensor:
        return starts[:, None] + torch.arange(size, device=starts.device)

    starts = torch.randint(x.shape[1] - size + 1, x.shape[:1], device=x.device)
    return Problem(
        [x],
        [starts],
        lambda x, starts: torchops.batch_slice(x, starts, size),
        {
            "indexing": lambda x, s: _indexing(x, index(s)),
            "gather": lambda x, s: _gather(x, index(s)),
        },
        _bare_read(x, index(starts)),
        foreign=("windows", size),
    )


def windows(shape: Shape, like: Tensor) -> Problem:
    return windows_of(values(shape, like), shape[1] // 4)


def cache_write(shape: Shape, like: Tensor) -> Problem:
    """Write one step into each row of a ``(B, heads, T, C)`` cache."""

    def indexing(cache: Tensor, step: Tensor, starts: Tensor) -> Tensor:
        cache[torch.arange(cache.shape[0], device=cache.device), :, starts] = step[:, :, 0]
        return cache

    def scatter(cache: Tensor, step: Tensor, starts: Tensor) -> Tensor:
        return cache.scatter_(2, starts.view(-1, 1, 1, 1).expand_as(step), step)

    step = values((*shape[:2], 1, shape[3]), like)
    return Problem(
        [values(shape, like), step],
        [torch.randint(shape[2], shape[:1], device=like.device)],
        lambda cache, step, starts: torchops.batch_slice_update_(cache, starts, step, dim=2),
        {"indexing": indexing, "scatter": scatter},
        in_place=True,
    )


def stacking(shape: Shape, like: Tensor) -> Problem:
    def padded_with_mask(*elements: Tensor) -> Tensor:
        batch = pad_sequence(list(elements), batch_first=True)
        ends = torch.tensor([element.shape[0] for element in elements], device=batch.device)
        return (batch, torch.arange(batch.shape[1], device=batch.device) < ends[:, None])[0]

    elements = [values((int(n), *shape[2:]), like) for n in lengths(*shape[:2])]
    return Problem(
        elements,
        [],
        lambda *e: torchops.stack_padded(e)[0],
        {"pad_sequence": padded_with_mask},
    )


def crops(shape: Shape, like: Tensor) -> Problem:
    """Read 32 crops of 32 by 32 pixels from each image."""
    rows = torch.arange(shape[0], device=like.device)[:, None]

    def by_unfolding(x: Tensor, starts: Tensor) -> Tensor:
        return x.unfold(2, 32, 1).unfold(3, 32, 1)[rows, :, starts[..., 0], starts[..., 1]]

    return Problem(
        [values(shape, like)],
        [torch.randint(shape[2] - 31, (shape[0], 32, 2), device=like.device)],
        lambda x, starts: torchops.batch_slice(x, starts, (32, 32), dim=(2, 3)),
        {"unfold": by_unfolding},
    )


def paged_write(shape: Shape, like: Tensor) -> Problem:
    """Write 32 slots of a cache. A quarter of the slots are -1, and are skipped."""

    def by_mask(cache: Tensor, new: Tensor, slots: Tensor) -> Tensor:
        live = slots >= 0
        cache[slots[live]] = new[live]
        return cache

    slots = torch.randperm(shape[0])[:32]
    slots[::4] = -1
    return Problem(
        [values(shape, like), values((32, *shape[1:]), like)],
        [slots.to(like.device)],
        lambda cache, new, slots: torchops.batch_scattering_(
            cache, slots, new, 0, 0, ignore_index=-1
        ),
        {"boolean indexing": by_mask},
        in_place=True,
    )
