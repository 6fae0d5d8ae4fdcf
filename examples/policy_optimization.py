"""GRPO and PPO steps on a small causal model, padded and packed, beside TRL's helpers.

Needs the trainers extra. The model is built from a config, so nothing is downloaded.
"""

import itertools
import os
import timeit
from functools import partial
from typing import NamedTuple

import torch
from transformers import LlamaConfig, LlamaModel
from trl.trainer.utils import entropy_from_logits, flush_left, nanstd, selective_log_softmax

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
        return self.head(hidden), self.critic(hidden)[..., 0]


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
        logits, values = model(tokens, position_ids=position_ids)
        rows = Segments.from_position_ids(position_ids, len(rollouts.rewards))
    else:
        pairs = [torchops.repad(each, rollouts.mask) for each in columns]
        (tokens, mask), (labels, _), (old, _) = pairs
        logits, values = model(tokens, attention_mask=mask)
        rows = Segments.from_lengths(mask.sum(1, True), LENGTH)

    # Shifting the labels, and not the logits, saves the gradient of a slice.
    labels = torchops.masked_shift(labels, by=-1, segments=rows, fill_value=IGNORED)
    old, acts = torchops.masked_shift(old, by=-1, segments=rows), labels != IGNORED
    log_probs, entropy = torchops.gathering_log_softmax(
        logits, labels, ignore_index=IGNORED, temperature=TEMPERATURE, return_entropy=True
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
    logits, values = model(tokens, attention_mask=mask)
    logits, values, acts = logits[:, :-1] / TEMPERATURE, values[:, :-1], answer[:, 1:]
    log_probs = selective_log_softmax(logits, tokens[:, 1:])
    losses = -BONUS * entropy_from_logits(logits)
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


def measured(name, model, loss):
    """The loss and the gradients of a whole step, whose time and peak memory it prints."""

    def step():
        value = loss()
        return value, torch.autograd.grad(value, list(model.parameters()), materialize_grads=True)

    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        result = step()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    peak = max(itertools.accumulate(e.nbytes() for e in events if e.name() == "[memory]"))
    seconds = min(timeit.repeat(step, number=1, repeat=3))
    print(f"{name:24} loss {result[0].item():9.5f} {seconds * 1e3:6.0f} ms {peak / 2**20:6.0f} MiB")
    return result


def main():
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler logs each start and stop
    torch.manual_seed(0)
    model, rollouts = Policy(), make_rollouts()
    for method in ("GRPO", "PPO"):
        theirs = measured(f"{method}, TRL", model, partial(with_trl, model, rollouts, method))
        for layout in ("padded", "packed"):
            loss = partial(with_torchops, model, rollouts, method, layout == "packed")
            ours = measured(f"{method}, torchops {layout}", model, loss)
            torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-6)


if __name__ == "__main__":
    main()
