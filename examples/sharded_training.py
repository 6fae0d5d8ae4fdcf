"""A GRPO step with a head sharded by vocabulary, and returns over a sharded sequence.

Start it with ``torchrun --nproc-per-node 2 examples/sharded_training.py``. It uses NCCL
if each process has a GPU. Every rank checks its results against those of one process.
"""

import os
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
from torch.testing import assert_close

import torchops

VOCABULARY, WIDTH, PROMPTS, GROUP, LENGTH = 8001, 32, 2, 4, 101


def grpo_step(hidden, weight, tokens, mask, rewards):
    """The loss, and the gradients of the hidden states and of the head."""
    hidden, weight = hidden.detach().requires_grad_(), weight.detach().requires_grad_()
    log_probs = whole(torchops.linear_gathering_log_softmax(hidden, weight, tokens, mask))
    advantages = torchops.masked_standardize(rewards, dim=1, correction=1, eps=0, std_eps=1e-4)
    ratio = (log_probs - log_probs.detach()).exp()
    loss = torchops.global_avg_pool(-ratio * advantages.view(-1, 1), mask, dim=(0, 1))
    return loss, *torch.autograd.grad(loss, (hidden, weight))


def whitened_returns(rewards, mask):
    returns = torchops.masked_cumsum(rewards, mask, discount=0.99, reverse=True)
    return torchops.masked_standardize(returns, mask, dim=(0, 1))


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def main():
    ranks = int(os.environ["WORLD_SIZE"])
    device = "cuda" if torch.cuda.device_count() >= ranks else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo", timeout=timedelta(minutes=2))
    mesh, rows = init_device_mesh(device, (ranks,)), PROMPTS * GROUP
    torch.manual_seed(0)  # so that all ranks make the same data
    with torch.device(device):
        hidden, weight = torch.randn(rows, LENGTH, WIDTH), torch.randn(VOCABULARY, WIDTH) / 8
        mask = torchops.sequence_mask(torch.randint(10, LENGTH, (rows,)), LENGTH)
        batch = torch.randint(VOCABULARY, (rows, LENGTH)), mask, torch.randn(PROMPTS, GROUP)
        rewards = torch.randn(rows, LENGTH)

    replicated = distribute_tensor(hidden, mesh, [Replicate()])
    found = grpo_step(replicated, distribute_tensor(weight, mesh, [Shard(0)]), *batch)
    assert_close([whole(each) for each in found], list(grpo_step(hidden, weight, *batch)))
    returns = whitened_returns(*[distribute_tensor(t, mesh, [Shard(1)]) for t in (rewards, mask)])
    assert_close(whole(returns), whitened_returns(rewards, mask))
    print(
        f"Rank {dist.get_rank()} holds {tuple(found[2].to_local().shape)} of the head's gradient "
        f"and {tuple(returns.to_local().shape)} of the returns. Both match one process."
    )
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
