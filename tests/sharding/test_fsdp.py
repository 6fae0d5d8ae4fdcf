"""FSDP2: calls outside a module's ``forward`` are refused, and the recipe equals one process."""

import copy
import runpy
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.testing import assert_close

import torchops
from tests.helpers import ROOT, for_each, leaves, listed
from tests.project.test_docs import run_page
from tests.ranks import Traffic, mesh_of, on_ranks, spread
from tests.table import DIFFERENTIABLE, Inputs

pytestmark = pytest.mark.skipif(not dist.is_available(), reason="needs torch.distributed")


@for_each(DIFFERENTIABLE)
def test_no_result_is_a_view(case, target):
    """FSDP2 loses its backward hook when a module's result is a view and is edited in place."""
    results = listed(case(*leaves(case.make(Inputs(device=target)))))
    assert not any(result._is_view() for result in results if result.requires_grad)


def check_refusals(rank):
    from torch.distributed.fsdp import fully_shard

    mesh, head = mesh_of(2), torch.nn.Linear(2, 2, bias=False)
    table = fully_shard(head, mesh=mesh).weight
    hidden, ids = torch.ones(1 + rank, 2), torch.full((2 + rank, 2), rank)
    labels, row = torch.zeros(1 + rank, dtype=torch.int64), spread(torch.ones(1, 2, 2), mesh, 1)
    norm = fully_shard(torchops.nn.MaskedBatchNorm(2), mesh=mesh)
    segments = torchops.Segments.from_ids(spread(torch.tensor([0, 1]), mesh, 0), 2)
    number = spread(torch.tensor(1), mesh, "partial")
    manual_head = fully_shard(
        run_page(ROOT / "docs" / "sharding.md")["Head"](2, 2), mesh=mesh
    ).forward
    for call in (
        lambda: torchops.linear_gathering_log_softmax(hidden, table, labels),
        lambda: torchops.global_avg_pool(table, indices=ids),
        lambda: torchops.global_max_pool(table, indices=ids.tolist()),
        lambda: torchops.gathering(table, ids),
        lambda: torchops.gathering(table, ids.numpy()),
        lambda: torchops.gathering(table, range(2)),
        lambda: torchops.gathering(table, torch.tensor(rank)),
        lambda: torchops.batch_gathering(row, ids),
        lambda: torchops.batch_gathering(torch.nn.Parameter(row), ids[:1]),
        lambda: torchops.batch_slice(torch.nn.Parameter(row), [rank], 1),
        lambda: torchops.global_sum_pool(torch.nn.Parameter(row), indices=ids[:1], batch_dims=1),
        lambda: manual_head(hidden, labels),
        lambda: torchops.batch_gathering_nd(table, ids, batch_dims=0),
        lambda: torchops.batch_scattering(table, ids, 0, batch_dims=0),
        lambda: torchops.batch_slice(table, np.array(rank), 1),
        lambda: torchops.copy_slice_to_element(table, torch.tensor(rank)),
        lambda: torchops.copy_element_to_slice_(hidden, spread(hidden[0], mesh, 0), 0),
        lambda: torchops.masked_cumsum(torch.ones(2, 2), discount=table),
        lambda: torchops.stack_padded([table, hidden]),
        lambda: torchops.batch_slice(hidden, 0, size=number),
        lambda: torchops.masked_shift(input=hidden, by=number),
        lambda: torchops.sequence_mask([1, rank], number),
        lambda: segments.broadcast(hidden[0]),
        lambda: norm.forward(hidden),
    ):
        remedies = r"Under FSDP, make the call inside .* DTensor\.from_local"
        with Traffic() as traffic, pytest.raises(TypeError, match=remedies):
            call()
        assert traffic.count == 0
    assert hidden.eq(1).all()
    assert_close(torchops.gathering(table, 1).full_tensor(), table.full_tensor()[1])


class TiedModel(torch.nn.Module):
    def __init__(self, head):
        super().__init__()
        self.embedding, self.head = torch.nn.Embedding(11, 4), head(4, 11)
        self.head.weight = self.embedding.weight

    def forward(self, tokens, labels):
        return self.head(self.embedding(tokens).tanh(), labels)


def check_the_manual_s_head(mesh):
    """On a mesh with tensor parallelism, the head is not tied, since its input would be too."""
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Shard, distribute_tensor

    torch.manual_seed(0)
    model = TiedModel(run_page(ROOT / "docs" / "sharding.md")["Head"]).double()
    parallel = mesh["tp"].size() > 1
    if parallel:
        model.head.weight = torch.nn.Parameter(torch.randn(12, 4).double())
        model.head.bias = torch.nn.Parameter(torch.randn(12).double())
    alone = copy.deepcopy(model)
    batches = [torch.randint(11, (2, rows, width)) for rows, width in ((3, 5), (0, 2))]
    batches[0][1, 0, 2:] = -100
    losses = []
    for tokens, labels in batches:
        logits = F.linear(alone.embedding(tokens).tanh(), alone.head.weight, alone.head.bias)
        losses.append(F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum"))
    (sum(losses) / 2).backward()

    if parallel:
        model.head.tp_mesh = mesh["tp"]
        for name, value in list(model.head.named_parameters()):
            shards = distribute_tensor(value, mesh["tp"], [Shard(0)])
            model.head.register_parameter(name, torch.nn.Parameter(shards))
        fully_shard(model.head, mesh=mesh["dp"])
    fully_shard(model, mesh=mesh["dp"])
    rank = mesh["dp"].get_local_rank()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*view")
        loss = model(*batches[rank]).neg_().sum()
    loss.backward()
    assert_close(loss, losses[rank])
    gradients = [parameter.grad.full_tensor() for parameter in model.parameters()]
    assert_close(gradients, [parameter.grad for parameter in alone.parameters()])


def train(rank, shape):
    from torch.distributed.tensor import init_device_mesh

    if shape == (2, 1):
        check_refusals(rank)
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp"))
    check_the_manual_s_head(mesh)
    example = runpy.run_path(str(ROOT / "examples" / "fsdp_training.py"))
    for dtype in (torch.float32, torch.bfloat16):
        example["check"](mesh, dtype)


@pytest.mark.parametrize(
    "shape", [(2, 1), pytest.param((2, 2), marks=pytest.mark.thorough)], ids=str
)
def test_fsdp_equals_one_process_or_refuses(tmp_path, shape):
    on_ranks(shape[0] * shape[1], tmp_path, train, shape)
