"""A language model under FSDP2, whose head shares its embedding's weight and builds no logits.

Start it with ``torchrun --nproc-per-node 2 examples/fsdp_training.py``. With four processes, it
also shards the vocabulary over pairs of them. It uses NCCL if each process has a GPU. Every rank
checks the loss and every gradient against one process that runs ``F.cross_entropy`` on all batches.
"""

import copy
import os
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.testing import assert_close

import torchops

VOCABULARY, WIDTH = 1000, 32


class LanguageModel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.tp_mesh = None  # the ranks that share out the vocabulary, if any do
        self.table = torch.nn.Parameter(torch.randn(VOCABULARY, WIDTH) / 4)
        self.block = torch.nn.Sequential(torch.nn.Linear(WIDTH, WIDTH), torch.nn.Tanh())

    def forward(self, tokens, labels):
        """FSDP2 has gathered the table only while this runs, so both of its uses are in here."""
        if self.tp_mesh is None:
            hidden = self.block(torchops.gathering(self.table, tokens))
            return torchops.linear_gathering_log_softmax(
                hidden, self.table, labels, ignore_index=-100
            )

        # The ranks that share out the vocabulary hold the same batch, and say so.
        def replicated(tensor):
            return DTensor.from_local(tensor, self.tp_mesh, [Replicate()])

        hidden = self.block(torchops.gathering(self.table, replicated(tokens)).to_local())
        log_probs = torchops.linear_gathering_log_softmax(
            replicated(hidden), self.table, labels, ignore_index=-100
        )
        return log_probs.to_local().clone()  # FSDP2 warns of a result that is a view


def make_batch(rank, device):
    """Each data-parallel rank has its own number of rows and its own width."""
    generator = torch.Generator().manual_seed(rank)
    tokens, labels = torch.randint(VOCABULARY, (2, 2 + rank, 9 + 4 * rank), generator=generator)
    labels[0, 5:] = -100
    return tokens.to(device), labels.to(device)


def one_process(model, batches, dtype):
    """The summed loss of each batch, and the gradients of their mean."""
    model = copy.deepcopy(model).to(dtype)
    losses = []
    for tokens, labels in batches:
        logits = F.linear(model.block(F.embedding(tokens, model.table)), model.table).float()
        losses.append(F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum"))
    gradients = torch.autograd.grad(sum(losses) / len(losses), model.parameters())
    return losses, [gradient.float() for gradient in gradients]


def check(mesh, dtype):
    torch.manual_seed(0)  # so that all ranks start from the same model
    model = LanguageModel().to(mesh.device_type)
    batches = [make_batch(rank, mesh.device_type) for rank in range(mesh["dp"].size())]
    losses, gradients = one_process(model, batches, dtype)

    if mesh["tp"].size() > 1:
        model.tp_mesh = mesh["tp"]
        model.table = torch.nn.Parameter(distribute_tensor(model.table, mesh["tp"], [Shard(0)]))
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
    fully_shard(model.block, mesh=mesh["dp"], mp_policy=policy)
    fully_shard(model, mesh=mesh["dp"], mp_policy=policy)

    rank = mesh["dp"].get_local_rank()
    loss = -model(*batches[rank]).sum()
    loss.backward()

    assert_close(loss, losses[rank], rtol=1e-5 if dtype == torch.float32 else 1e-3, atol=0)
    for parameter, expected in zip(model.parameters(), gradients, strict=True):
        # In bfloat16, both sides round their gradients at several steps.
        error = 8 * torch.finfo(dtype).eps if dtype == torch.float32 else 2 * torch.finfo(dtype).eps
        limit = error * expected.abs().max().item()
        assert_close(parameter.grad.full_tensor(), expected, rtol=0, atol=limit)
    return loss.item()


def main():
    ranks = int(os.environ["WORLD_SIZE"])
    device = "cuda" if torch.cuda.device_count() >= ranks else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo", timeout=timedelta(minutes=2))
    shape = (ranks // 2, 2) if ranks % 4 == 0 else (ranks, 1)
    mesh = init_device_mesh(device, shape, mesh_dim_names=("dp", "tp"))
    for dtype in (torch.float32, torch.bfloat16):
        loss = check(mesh, dtype)
        print(f"Rank {dist.get_rank()}, {dtype}: the loss {loss:.3f} and all gradients match.")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
