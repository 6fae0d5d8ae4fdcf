"""GRPO and PPO steps on a small causal model, padded and packed, beside TRL's fused head.

Needs the trainers extra. The model is built from a config, so nothing is downloaded.
"""

import itertools
import os
import timeit
from functools import partial
from typing import NamedTuple

import torch
from transformers import LlamaConfig, LlamaModel
from trl.kernels import ChunkedLogProbFunction
from trl.trainer.utils import flush_left, nanstd

import torchops
from torchops import Segments

VOCABULARY, WIDTH, PROMPTS, GROUP, LENGTH = 16_000, 64, 2, 4, 96
TEMPERATURE, GAMMA, LAMBDA, CLIP, BONUS, IGNORED = 0.8, 0.99, 0.95, 0.2, 0.01, -100


class Policy(torch.nn.Module):
    def __init__(self):
        super().__init__()
        sizes = {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "num_attention_heads": 4}
        self.body = LlamaModel(LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=2, **sizes))
        self.head, self.critic = torch.nn.Linear(WIDTH, VOCABULARY), torch.nn.Linear(WIDTH, 1)

    def forward(self, tokens, **layout):
        hidden = self.body(tokens, use_cache=False, **layout).last_hidden_state
        return hidden, self.critic(hidden)[..., 0].float()


class Rollouts(NamedTuple):
    """As generation leaves them: prompts padded on the left, and answers on the right."""

    tokens: torch.Tensor
    mask: torch.Tensor
    answer: torch.Tensor  # which tokens the policy chose
    old_log_probs: torch.Tensor  # of each token
    rewards: torch.Tensor


def make_rollouts():
    rows, steps = PROMPTS * GROUP, torch.arange(LENGTH)
    starts = torch.randint(16, (PROMPTS,)).repeat_interleave(GROUP)[:, None]
    mask = (steps >= starts) & (steps < torch.randint(40, LENGTH + 1, (rows, 1)))
    old = -torch.tensor(float(VOCABULARY)).log() + 0.3 * torch.randn(rows, LENGTH)
    tokens = torch.randint(VOCABULARY, (rows, LENGTH))
    return Rollouts(tokens, mask, mask & (steps >= 24), old, torch.randn(rows))


def clipped(log_probs, old_log_probs, advantages):
    ratio = (log_probs - old_log_probs).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)


def with_torchops(model, rollouts, method, packed):
    """One code for both layouts: a padded batch is a batch whose segments are its rows."""
    labels = rollouts.tokens.where(rollouts.answer, IGNORED)
    columns = rollouts.tokens, labels, rollouts.old_log_probs
    if packed:
        pairs = [torchops.pack_padded(each, rollouts.mask) for each in columns]
        tokens, labels, old = (values[None] for values, _ in pairs)
        position_ids = pairs[0][1].positions[None]
        hidden, values = model(tokens, position_ids=position_ids)
        rows = Segments.from_position_ids(position_ids, len(rollouts.rewards))
    else:
        pairs = [torchops.repad(each, rollouts.mask) for each in columns]
        (tokens, mask), (labels, _), (old, _) = pairs
        hidden, values = model(tokens, attention_mask=mask)
        rows = Segments.from_lengths(mask.sum(1, True), LENGTH)

    labels = torchops.masked_shift(labels, by=-1, segments=rows, fill_value=IGNORED)
    old, acts = torchops.masked_shift(old, by=-1, segments=rows), labels != IGNORED
    options = {"ignore_index": IGNORED, "temperature": TEMPERATURE, "return_entropy": True}
    log_probs, entropy = torchops.linear_gathering_log_softmax(
        hidden, model.head.weight, labels, bias=model.head.bias, **options
    )
    losses = -BONUS * entropy
    if method == "GRPO":
        prompts = torch.arange(PROMPTS).repeat_interleave(GROUP)
        scores = torchops.masked_standardize(
            rollouts.rewards, segments=prompts, correction=1, eps=0, std_eps=1e-4
        )
        advantages = rows.broadcast(scores.view(rows.lengths.shape))
    else:
        fixed, within = values.detach(), {"mask": acts, "segments": rows}
        is_last = ~torchops.masked_shift(acts, by=-1, **within)
        rewards = rows.broadcast(rollouts.rewards.view(rows.lengths.shape)) * is_last
        errors = rewards + GAMMA * torchops.masked_shift(fixed, by=-1, **within) - fixed
        gae = torchops.masked_cumsum(errors, discount=GAMMA * LAMBDA, reverse=True, **within)
        advantages = torchops.masked_standardize(gae, acts, dim=(0, 1), correction=1, eps=0)
        losses = losses + (values - fixed - gae).square()
    return torchops.global_avg_pool(losses + clipped(log_probs, old, advantages), acts, dim=(0, 1))


def with_trl(model, rollouts, method):
    mask, tokens, answer, old = flush_left(
        rollouts.mask.long(), rollouts.tokens, rollouts.answer, rollouts.old_log_probs
    )
    hidden, values = model(tokens, attention_mask=mask)
    values, acts = values[:, :-1], answer[:, 1:]
    given = (
        hidden[:, :-1].flatten(0, 1),
        model.head.weight,
        model.head.bias,
        tokens[:, 1:].flatten(),
    )
    scores = ChunkedLogProbFunction.apply(*given, TEMPERATURE, 32_768, None, 1.0, ("entropy",))
    log_probs, losses = scores[0].view_as(acts), -BONUS * scores[1].view_as(acts)
    if method == "GRPO":
        groups = rollouts.rewards.view(PROMPTS, GROUP)
        scores = (groups - groups.mean(1, True)) / (nanstd(groups, 1, keepdim=True) + 1e-4)
        advantages = scores.view(-1, 1)
    else:
        fixed, gae = values.detach(), torch.full_like(values, torch.nan)
        for row, reward in enumerate(rollouts.rewards):
            target, running = reward, 0
            for step in acts[row].nonzero()[:, 0].flip(0):
                running = gae[row, step] = target - fixed[row, step] + GAMMA * LAMBDA * running
                target = GAMMA * fixed[row, step]
        advantages = ((gae - gae.nanmean()) / nanstd(gae)).nan_to_num()
        losses = losses + (values - fixed - gae.nan_to_num()).square()
    return (losses + clipped(log_probs, old[:, 1:], advantages))[acts].mean()


def measured(name, model, loss, half):
    """The loss and the gradients of a whole step, whose time and peak memory it prints."""

    def step():
        with torch.autocast("cpu", enabled=half):
            value = loss()
        return value, *torch.autograd.grad(value, list(model.parameters()), materialize_grads=True)

    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        result = step()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    peak = max(itertools.accumulate(e.nbytes() for e in events if e.name() == "[memory]"))
    seconds = min(timeit.repeat(step, number=1, repeat=3))
    print(f"{name:34} loss {result[0].item():9.5f} {seconds * 1e3:6.0f} ms {peak / 2**20:6.0f} MiB")
    return result


def main():
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler logs each start and stop
    torch.manual_seed(0)
    model, rollouts = Policy(), make_rollouts()
    for method, half in itertools.product(("GRPO", "PPO"), (False, True)):
        name = f"{method} in {'bfloat16' if half else 'float32'}"
        theirs = measured(f"{name}, TRL", model, partial(with_trl, model, rollouts, method), half)
        for layout in ("padded", "packed"):
            loss = partial(with_torchops, model, rollouts, method, layout == "packed")
            ours = measured(f"{name}, torchops {layout}", model, loss, half)
            for mine, other in zip(ours, theirs, strict=True):
                error = (mine - other).norm() / other.norm().clamp_min(1e-6)
                assert error < (2**-5 if half else 1e-4), error


if __name__ == "__main__":
    main()
