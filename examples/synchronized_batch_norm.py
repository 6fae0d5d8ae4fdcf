"""Masked batch norm under DDP, with statistics that span the ranks.

Start it with ``torchrun --nproc-per-node 2 examples/synchronized_batch_norm.py``. The ranks pad to
different widths, and on one step the last rank has no rows at all. Every rank checks its gradients
and running statistics against ``BatchNorm1d`` on the frames of all ranks in one process.
"""

import os
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import torchops

FEATURES, CHANNELS = 5, 8


class Encoder(torch.nn.Module):
    def __init__(self, norm):
        super().__init__()
        torch.manual_seed(0)  # so that all copies start from the same weights
        self.linear, self.norm = torch.nn.Linear(FEATURES, CHANNELS), norm

    def forward(self, frames, **padding):
        return self.norm(self.linear(frames), **padding).tanh()


def make_batch(rank, step, device):
    """Return one rank's padded frames ``(B, T, FEATURES)``, and their lengths."""
    generator = torch.Generator().manual_seed(100 * step + rank)
    is_empty = step == 1 and rank == dist.get_world_size() - 1
    rows, width = 0 if is_empty else 3 + rank, 20 + 7 * rank
    frames = torch.randn(rows, width, FEATURES, generator=generator, dtype=torch.float64) + rank
    return frames.to(device), torch.randint(1, width + 1, (rows,), generator=generator).to(device)


def check(device):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    norm = torchops.nn.MaskedBatchNorm(CHANNELS, channel_dim=-1, process_group=dist.group.WORLD)
    ours = Encoder(norm).to(device, torch.float64)
    alone = Encoder(torch.nn.BatchNorm1d(CHANNELS)).to(device, torch.float64)
    parallel = DistributedDataParallel(ours)

    for step in range(3):
        batches = [make_batch(each, step, device) for each in range(ranks)]
        frames, lengths = batches[rank]
        parallel(frames, lengths=lengths).pow(3).sum().backward()

        kept = [
            row[:n] for frames, lengths in batches for row, n in zip(frames, lengths, strict=True)
        ]
        (
            alone(torch.cat(kept)).pow(3).sum() / ranks
        ).backward()  # DDP averages the ranks' gradients

        assert_close([p.grad for p in ours.parameters()], [p.grad for p in alone.parameters()])
        assert_close(list(ours.buffers()), list(alone.buffers()))


def main():
    device = "cuda" if torch.cuda.device_count() >= int(os.environ["WORLD_SIZE"]) else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo", timeout=timedelta(minutes=2))
    check(device)
    print(f"Rank {dist.get_rank()}: gradients and running statistics match one process.")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
