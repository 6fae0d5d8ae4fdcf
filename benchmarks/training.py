"""The helpers of language-model trainers, beside the idioms and TRL's own."""

import importlib.util
from collections.abc import Callable

import torch
from torch import Tensor

import torchops
from benchmarks.padded import right_padding
from benchmarks.problem import Builder, Function, Problem, Shape, values

DISCOUNT = 0.99


def _trl(**rivals: Callable[..., Tensor]) -> dict[str, Function]:
    """Return the rivals with TRL's module of helpers as their first argument, if TRL is there."""
    if not importlib.util.find_spec("trl"):
        return {}
    from trl.trainer import utils

    return {name: lambda *inputs, f=f: f(utils, *inputs) for name, f in rivals.items()}


def log_probabilities(masked: bool = False) -> Builder:
    def build(shape: Shape, like: Tensor) -> Problem:
        labels = torch.randint(shape[2], shape[:2], device=like.device)
        mask = right_padding(shape, (1,), like) if masked else None

        def idiom(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
            picked = x.log_softmax(2, dtype=dtype).gather(2, labels[..., None])[..., 0]
            return picked if mask is None else picked * mask

        problem = Problem(
            [values(shape, like)],
            [],
            lambda x: torchops.gathering_log_softmax(x, labels, mask),
            {"log_softmax": idiom},
            _trl(TRL=lambda trl, x: trl.selective_log_softmax(x, labels, row_mask=mask)),
        )
        if like.dtype != torch.float32:
            problem.idioms["in float32"] = lambda x: idiom(x, torch.float32)
        return problem

    return build


def with_entropy(shape: Shape, like: Tensor) -> Problem:
    labels = torch.randint(shape[2], shape[:2], device=like.device)

    def idiom(x: Tensor) -> Tensor:
        log_p = x.log_softmax(2)
        return torch.cat(
            [log_p.gather(2, labels[..., None])[..., 0], -(log_p.exp() * log_p).sum(2)]
        )

    return Problem(
        [values(shape, like)],
        [],
        lambda x: torch.cat(torchops.gathering_log_softmax(x, labels, return_entropy=True)),
        {"log_softmax": idiom},
        _trl(TRL=lambda trl, x: torch.cat(trl.selective_log_softmax_and_entropy(x, labels))),
    )


def head(summed: bool = False) -> Builder:
    """Score labels from hidden states. ``shape`` holds the tokens, the width and the vocabulary.

    With ``summed``, the result is the total over all tokens, as in a plain cross-entropy loss.
    """

    def finish(log_probabilities: Tensor) -> Tensor:
        return log_probabilities.sum() if summed else log_probabilities

    def build(shape: Shape, like: Tensor) -> Problem:
        rows, width, classes = shape
        labels = torch.randint(classes, (rows,), device=like.device)

        def ours(hidden: Tensor, weight: Tensor) -> Tensor:
            return finish(torchops.linear_gathering_log_softmax(hidden, weight, labels))

        def whole(hidden: Tensor, weight: Tensor) -> Tensor:
            log_p = torch.nn.functional.linear(hidden, weight).log_softmax(1, dtype=torch.float32)
            return finish(log_p.gather(1, labels[:, None])[:, 0])

        def by_trl(_: object, hidden: Tensor, weight: Tensor) -> Tensor:
            from trl.kernels import ChunkedLogProbFunction as Head

            return Head.apply(hidden, weight, None, labels, 1.0, 32_768, None, 1.0, ())[0]

        def by_pytorch(**chunks: int | None) -> Function:
            options = torch.nn.LinearCrossEntropyOptions(**chunks)
            return lambda hidden, weight: (
                -torch.nn.functional.linear_cross_entropy(
                    hidden, weight, labels, reduction="sum" if summed else "none", options=options
                )
            )

        data = [values((rows, width), like), values((classes, width), like) / width**0.5]
        rivals = {} if summed else _trl(TRL=by_trl)
        if hasattr(torch.nn, "LinearCrossEntropyOptions"):
            if not summed:
                rivals["PyTorch"] = by_pytorch()
            rivals["PyTorch, chunks of 256"] = by_pytorch(
                batch_chunk_size=256, chunking_method=None
            )
        return Problem(data, [], ours, {"whole logits": whole}, rivals)

    return build


def entropy(shape: Shape, like: Tensor) -> Problem:
    def idiom(x: Tensor, mask: Tensor) -> Tensor:
        log_p = x.masked_fill(~mask, -1e4).log_softmax(1)
        return -(log_p.exp() * log_p).sum(1)

    inputs = [values(shape, like)], [right_padding(shape, (1,), like)]
    return Problem(*inputs, torchops.masked_entropy, {"log_softmax": idiom})


def returns(holes: bool) -> Builder:
    def build(shape: Shape, like: Tensor) -> Problem:
        mask = (torch.rand(shape) < 0.7).to(like.device) if holes else None

        def loop(rewards: Tensor) -> Tensor:
            running, steps = rewards.new_zeros(len(rewards)), []
            for t, reward in reversed(list(enumerate(rewards.unbind(1)))):
                step = torch.add(reward, running, alpha=DISCOUNT)
                running = step if mask is None else torch.where(mask[:, t], step, running)
                steps.append(running)
            result = torch.stack(steps[::-1], 1)
            return result if mask is None else result * mask

        return Problem(
            [values(shape, like)],
            [],
            lambda x: torchops.masked_cumsum(x, mask, discount=DISCOUNT, reverse=True),
            {"loop": loop},
            loops=True,
        )

    return build


def gated(shape: Shape, like: Tensor) -> Problem:
    """Add up returns with a discount for each step. One step in fifty ends an episode."""

    def loop(rewards: Tensor, discount: Tensor) -> Tensor:
        running, steps = rewards.new_zeros(len(rewards)), []
        for reward, factor in zip(rewards.unbind(1)[::-1], discount.unbind(1)[::-1], strict=True):
            running = torch.addcmul(reward, factor, running)
            steps.append(running)
        return torch.stack(steps[::-1], 1)

    return Problem(
        [values(shape, like), DISCOUNT * (torch.rand(shape) > 0.02).to(like)],
        [],
        lambda x, discount: torchops.masked_cumsum(x, discount=discount, reverse=True),
        {"loop": loop},
        loops=True,
    )


def standardize(shape: Shape, like: Tensor) -> Problem:
    def two_passes(x: Tensor, mask: Tensor) -> Tensor:
        m = mask[..., None]
        count = m.sum(1, True)
        deviations = (x - (x * m).sum(1, True) / count) * m
        return deviations * (deviations.square().sum(1, True) / count + 1e-5).rsqrt()

    inputs = [values(shape, like)], [right_padding(shape, (1,), like)]
    return Problem(*inputs, torchops.masked_standardize, {"two passes": two_passes})


def shift(shape: Shape, like: Tensor) -> Problem:
    """Unlike ours, the idiom is wrong for a mask with gaps."""

    def roll(x: Tensor, mask: Tensor) -> Tensor:
        keep = mask & mask.roll(-1, 1)
        keep[:, -1] = False
        return torch.where(keep, x.roll(-1, 1), 0)

    inputs = [values(shape, like)], [right_padding(shape, (1,), like)]
    return Problem(*inputs, lambda x, m: torchops.masked_shift(x, m, by=-1), {"roll": roll})


def repad(shape: Shape, like: Tensor) -> Problem:
    def by_sorting(x: Tensor, mask: Tensor) -> Tensor:
        order = (~mask).argsort(dim=1, stable=True)
        return x.gather(1, order) * mask.gather(1, order)

    left = right_padding(shape, (1,), like).flip(1)
    left[0] = True  # TRL cuts off the columns that no row uses
    return Problem(
        [values(shape, like) * left],
        [left],
        lambda x, mask: torchops.repad(x, mask)[0],
        {"argsort": by_sorting},
        _trl(TRL=lambda trl, x, mask: trl.flush_left(mask.long(), x)[1]),
    )


def top_k(shape: Shape, like: Tensor) -> Problem:
    return Problem(
        [values(shape, like)],
        [right_padding(shape, (1,), like)],
        lambda x, mask: torchops.masked_topk(x, mask, k=16)[0],
        {"topk": lambda x, mask: x.masked_fill(~mask, -torch.inf).topk(16)[0]},
    )
