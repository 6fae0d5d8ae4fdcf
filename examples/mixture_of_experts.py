"""A mixture of experts with a capacity, in one batched product, beside a plain loop."""

import torch

import torchops
from torchops import Segments

TOKENS, CHANNELS, EXPERTS, CHOICES, CAPACITY = 200, 16, 8, 2, 48


def with_torchops(x, router, experts):
    scores, chosen = torchops.masked_topk(x @ router, k=CHOICES)
    routes = Segments.from_ids(chosen.flatten(), EXPERTS)
    copies = x.repeat_interleave(CHOICES, 0)
    batch, mask = torchops.pad_packed(copies, routes, size=CAPACITY, truncate=True)
    outputs, _ = torchops.pack_padded(torch.bmm(batch, experts).tanh(), mask, segments=routes)
    return torchops.global_sum_pool(outputs.view(TOKENS, CHOICES, -1), weights=scores.softmax(1))


def by_loop(x, router, experts):
    scores, chosen = (x @ router).topk(CHOICES)
    gates, loads, result = scores.softmax(1), [0] * EXPERTS, torch.zeros_like(x)
    for token in range(TOKENS):
        for gate, expert in zip(gates[token], chosen[token].tolist(), strict=True):
            loads[expert] += 1
            if loads[expert] <= CAPACITY:
                result[token] += gate * (x[token] @ experts[expert]).tanh()
    print(f"{sum(max(load - CAPACITY, 0) for load in loads)} choices were over capacity")
    return result


if __name__ == "__main__":
    torch.manual_seed(0)
    shapes = (TOKENS, CHANNELS), (CHANNELS, EXPERTS), (EXPERTS, CHANNELS, CHANNELS)
    tensors = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    outcomes = [
        (y, torch.autograd.grad(y.square().sum(), tensors))
        for y in (with_torchops(*tensors), by_loop(*tensors))
    ]
    torch.testing.assert_close(*outcomes)
    print("Results and gradients match the loop's")
