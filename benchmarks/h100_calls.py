"""The calls whose kernels for an H100 are counted, each beside its usual idiom."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import torchops

B, T, C = 48, 480, 1024
READS = 64
EPS = 1e-5


class Call(NamedTuple):
    """Two functions of the same meta tensors, which give the same result."""

    op: str
    name: str
    tensors: tuple[Tensor, ...]
    ours: Callable[..., Tensor]
    idiom: Callable[..., Tensor]


def meta(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def average(x: Tensor, mask: Tensor) -> Tensor:
    return (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def deviation(x: Tensor, mask: Tensor) -> Tensor:
    return average((x - average(x, mask)[:, None]) ** 2, mask).sqrt()


def standardized(x: Tensor, mask: Tensor) -> Tensor:
    centered = x - average(x, mask)[:, None]
    return centered * (average(centered**2, mask)[:, None] + EPS).rsqrt() * mask[..., None]


def gathered(x: Tensor, indices: Tensor) -> Tensor:
    return x.gather(1, indices[..., None].expand(-1, -1, x.shape[2]))


def batch_norm() -> Call:
    """Return a training step's batch norm. The idiom masks, since packing breaks the graph."""
    norm = torchops.nn.MaskedBatchNorm(256).to("meta")

    def idiom(x: Tensor, mask: Tensor) -> Tensor:
        keep, count = mask[:, None], mask.sum()
        mean = (x * keep).sum((0, 2)) / count
        centered = x - mean[:, None]
        variance = (centered**2 * keep).sum((0, 2)) / count
        norm.running_mean.lerp_(mean.detach(), norm.momentum)
        norm.running_var.lerp_(variance.detach() * count / (count - 1), norm.momentum)
        scale = norm.weight * (variance + EPS).rsqrt()
        return (centered * scale[:, None] + norm.bias[:, None]) * keep

    tensors = meta(32, 256, 1000, dtype=torch.float32), meta(32, 1000, dtype=torch.bool)
    return Call("MaskedBatchNorm", "batch norm", tensors, lambda x, mask: norm(x, mask), idiom)


def calls() -> list[Call]:
    x, indices = meta(B, T, C), meta(B, READS, dtype=torch.int64)
    padded = x, meta(B, T, dtype=torch.bool)
    return [
        Call("global_avg_pool", "average", padded, torchops.global_avg_pool, average),
        Call(
            "global_max_pool",
            "max",
            padded,
            torchops.global_max_pool,
            lambda x, mask: x.masked_fill(~mask[..., None], -torch.inf).amax(1),
        ),
        Call("global_std_pool", "standard deviation", padded, torchops.global_std_pool, deviation),
        Call(
            "masked_standardize", "standardizing", padded, torchops.masked_standardize, standardized
        ),
        batch_norm(),
        Call(
            "masked_softmax",
            "softmax",
            (x, meta(B, C, dtype=torch.bool)),
            lambda x, mask: torchops.masked_softmax(x, mask, dim=-1),
            lambda x, mask: x.masked_fill(~mask[:, None], -torch.inf).softmax(-1),
        ),
        Call(
            "batch_slice",
            f"windows of {READS}",
            (x, meta(B, dtype=torch.int64)),
            lambda x, starts: torchops.batch_slice(x, starts, READS),
            lambda x, starts: gathered(x, starts[:, None] + torch.arange(READS, device=x.device)),
        ),
        Call(
            "batch_gathering",
            f"gather, {READS} reads a row",
            (x, indices),
            torchops.batch_gathering,
            gathered,
        ),
        Call(
            "batch_gathering",
            "gather, 4,096 reads a row",
            (x, meta(B, 4096, dtype=torch.int64)),
            torchops.batch_gathering,
            gathered,
        ),
        Call(
            "gathering",
            "4,000 rows of a table",
            (meta(500_000, 128, dtype=torch.float32), meta(4000, dtype=torch.int64)),
            torchops.gathering,
            lambda table, ids: F.embedding(ids, table),
        ),
        Call(
            "batch_scattering",
            f"scatter, {READS} writes a row",
            (x, indices, meta(B, READS, C)),
            torchops.batch_scattering,
            lambda x, indices, updates: x.scatter(
                1, indices[..., None].expand_as(updates), updates
            ),
        ),
        Call(
            "gathering_log_softmax",
            "log-probabilities",
            (meta(2048, 131_072), meta(2048, dtype=torch.int64)),
            torchops.gathering_log_softmax,
            lambda logits, labels: -F.cross_entropy(logits.float(), labels, reduction="none"),
        ),
    ]
