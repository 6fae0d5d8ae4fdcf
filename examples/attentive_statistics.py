"""Attentive statistics pooling, as in speaker models, over channels-first audio features."""

from functools import partial

import torch
from torch.utils.data import DataLoader

import torchops

CHANNELS = 40


def with_torchops(features, mask, attention):
    weights = torchops.masked_softmax(attention(features), mask)
    mean = torchops.global_avg_pool(features, mask, dim=-1, weights=weights)
    std = torchops.global_std_pool(features, mask, dim=-1, weights=weights)
    return torch.cat([mean, std], 1)


def by_hand(features, mask, attention):
    weights = attention(features).masked_fill(~mask[:, None], -torch.inf).softmax(2)
    mean = (weights * features).sum(2)
    variance = (weights * (features - mean[..., None]).square()).sum(2)
    return torch.cat([mean, variance.clamp_min(1e-12).sqrt()], 1)


if __name__ == "__main__":
    torch.manual_seed(0)
    utterances = [torch.randn(CHANNELS, frames) for frames in torch.randint(20, 400, (24,))]
    loader = DataLoader(
        utterances, 8, collate_fn=partial(torchops.stack_padded, dim=-1), num_workers=1
    )
    attention = torch.nn.Sequential(
        torch.nn.Conv1d(CHANNELS, 16, 1), torch.nn.Tanh(), torch.nn.Conv1d(16, CHANNELS, 1)
    )

    for features, mask in loader:
        outcomes = []
        for pool in (with_torchops, by_hand):
            pooled = pool(features, mask, attention)
            outcomes.append((pooled, torch.autograd.grad(pooled.mean(), attention.parameters())))
        torch.testing.assert_close(*outcomes)
        print(f"{tuple(features.shape)} -> {tuple(pooled.shape)}: results and gradients match")
