"""Two gloo processes on loopback: DistributedDataParallel, and DTensors."""

import copy
import itertools
import os
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import torchops
from tests.helpers import leaves, listed, loss, with_gradients
from tests.table import DIFFERENTIABLE, Inputs

pytestmark = pytest.mark.skipif(not dist.is_available(), reason="needs torch.distributed")


def _rank_main(rank, store, work):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", init_method=store, rank=rank, world_size=2, timeout=timedelta(seconds=60)
    )
    try:
        work(rank)
        dist.barrier()
    finally:
        dist.destroy_process_group()
    # Gloo's threads can outlive the group, and abort the process if they free a tensor while the
    # interpreter shuts down. Only a rank that has passed gets here.
    os._exit(0)


def on_two_ranks(work, folder):
    torch.multiprocessing.spawn(_rank_main, ((folder / "store").as_uri(), work), nprocs=2)


class EveryOp(torch.nn.Module):
    """A parameter before each floating input of each op, so that a lost gradient shows."""

    def __init__(self):
        super().__init__()
        self.cases = [case for case in DIFFERENTIABLE if case.op != "unstack_padded"]
        ones = [
            torch.ones((), dtype=torch.float64) for _ in range(sum(map(count_floats, self.cases)))
        ]
        self.scales = torch.nn.ParameterList(ones)

    def forward(self, rows, seed):
        scales, total = iter(self.scales), 0
        for case in self.cases:
            tensors = case.make(Inputs(B=rows, C=128 if rows else 4, seed=seed))
            total += loss(
                case(*[t * next(scales) if t.is_floating_point() else t for t in tensors])
            )
        return total


def count_floats(case):
    return sum(tensor.is_floating_point() for tensor in case.make(Inputs()))


def train_with_an_empty_shard(rank):
    model = EveryOp()
    alone, parallel = copy.deepcopy(model), torch.nn.parallel.DistributedDataParallel(model)
    optimizers = [torch.optim.SGD(each.parameters(), 1e-7) for each in (model, alone)]
    for step, shards in enumerate([(48, 0), (0, 48), (48, 0)]):
        parallel(shards[rank], step).backward()
        (sum(alone(rows, step) for rows in shards) / 2).backward()
        assert_close([p.grad for p in model.parameters()], [p.grad for p in alone.parameters()])
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


@pytest.mark.thorough
def test_an_empty_shard_neither_hangs_nor_drifts(tmp_path):
    on_two_ranks(train_with_an_empty_shard, tmp_path)


def keep_row_shards(rank):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
    from torch.distributed.tensor.debug import CommDebugMode

    mesh = init_device_mesh("cpu", (2,))

    def spread(tensor, rows):
        placement = Shard(0) if len(tensor) == rows else Replicate()
        return distribute_tensor(tensor, mesh, [placement])

    def covered(case):
        if "batch norm" in case.name:  # whose rows are pooled
            return False
        reads = case.op.startswith(("batch_gathering", "global_", "masked_entropy"))
        reads = reads or case.op == "batch_slice"
        return (
            reads
            and not any(word in case.name for word in ("segments", "gathered"))
            and case.name[-7:] != "indices"
        )

    for case in filter(covered, DIFFERENTIABLE):
        for rows in (4, 5, 1):  # even shards, uneven ones, and an empty one
            tensors = case.make(Inputs(B=rows))
            expected, expected_gradients = with_gradients(case, tensors)
            inputs = leaves([spread(tensor, rows) for tensor in tensors])
            whole = expected.detach().requires_grad_()
            slope = spread(torch.autograd.grad(loss(whole), whole)[0], rows)
            with CommDebugMode() as communication:
                result = case(*inputs)
                gradients = torch.autograd.grad(
                    result, [t for t in inputs if t.requires_grad], slope
                )
            assert communication.get_total_counts() == 0, case.name
            assert result.placements == (Shard(0),), case.name
            assert len(tensors[0]) != rows or gradients[0].placements == (Shard(0),), case.name
            assert_close(result.full_tensor(), expected)
            assert_close([g.full_tensor() for g in gradients], list(expected_gradients))

    x, lengths = Inputs(B=4).data(), [1, 0, 6, 3]
    expected = torchops.global_avg_pool(x, lengths=lengths)
    for dim in range(3):  # plain lengths, and each sharding
        result = torchops.global_avg_pool(distribute_tensor(x, mesh, [Shard(dim)]), lengths=lengths)
        assert_close(result.full_tensor(), expected)
    time_major = distribute_tensor(x.transpose(0, 1), mesh, [Shard(1)])
    with CommDebugMode() as communication:
        result = torchops.global_avg_pool(time_major, torchops.sequence_mask(lengths).T, dim=0)
    assert (communication.get_total_counts(), result.placements) == (0, (Shard(0),))
    assert_close(result.full_tensor(), expected)


def test_dtensors_keep_their_sharding_and_communicate_nothing(tmp_path):
    on_two_ranks(keep_row_shards, tmp_path)


POOLS = ["avg", "sum", "max", "min", "var", "std", "first", "last", "logsumexp", "prod"]


class Traffic(TorchDispatchMode):
    """Adds up the bytes that this rank hands to collectives."""

    bytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented
        if "c10d" in func.namespace and "wait" not in func.__name__:
            self.bytes += sum(t.nbytes for t in listed(args[0]))
        return func(*args, **(kwargs or {}))


def selections(steps, inputs):
    """Rows that keep nothing, and rows that keep nothing on one rank or the other."""
    lengths = torch.tensor([0, 1, steps, steps // 2])
    mask = torchops.sequence_mask(lengths, steps)
    yield {}
    yield {"lengths": lengths, "empty": 1}
    yield {"mask": mask.flip(1), "keepdim": True}
    yield {"mask": mask, "weights": inputs.weights(4, steps)}


def pool_across_shards(rank):
    from torch.distributed.tensor import (
        DTensor,
        Replicate,
        Shard,
        distribute_tensor,
        init_device_mesh,
    )

    mesh = init_device_mesh("cpu", (2,))
    for name, steps, dim in itertools.product(POOLS, (201, 1), (1, 2)):
        inputs = Inputs(4, steps, 33, dtype=torch.float32)
        x = inputs.data().round()  # with ties, within a rank and between them
        x = torch.where(x > 2, 0, 1 + x / 64) if name == "prod" else x
        for options in selections(steps, inputs):
            if "weights" in options and name not in ("avg", "sum", "var", "std"):
                continue
            weights = [options.pop("weights")] if "weights" in options else []

            def pool(x, weights=None, name=name, options=options):
                more = {} if weights is None else {"weights": weights}
                return getattr(torchops, f"global_{name}_pool")(x, **options, **more)

            expected, expected_gradients = with_gradients(pool, [x, *weights])
            whole = expected.detach().requires_grad_()
            shards = [distribute_tensor(x, mesh, [Shard(dim)])]
            placement = Shard(1) if dim == 1 else Replicate()
            shards = leaves(shards + [distribute_tensor(w, mesh, [placement]) for w in weights])
            placement = Replicate() if dim == 1 else Shard(whole.ndim - 1)
            slope = distribute_tensor(torch.autograd.grad(loss(whole), whole)[0], mesh, [placement])
            with Traffic() as traffic:
                result = pool(*shards)
                gradients = torch.autograd.grad(result, shards, slope)
            assert result.placements == (placement,) and gradients[0].placements == (Shard(dim),)
            assert (0 < traffic.bytes <= 20 * whole.nbytes) if dim == 1 else traffic.bytes == 0
            assert_close(result.full_tensor(), expected)
            assert_close(
                [g.full_tensor() for g in gradients], list(expected_gradients), rtol=1e-4, atol=1e-4
            )

    x = Inputs(3, 5, 4).data(3, 5, 7, 2).round()
    x[0, 4, 1], x[0, 1, 6], x[1] = torch.nan, torch.nan, -torch.inf
    options = {"lengths": [[5, 7], [4, 2], [0, 3]], "return_indices": True}
    for dim, data in itertools.product(
        (1, 2), (x, x.bfloat16(), x.nan_to_num(0, 0, 0).short(), x > 0)
    ):
        part = data.chunk(2, dim)[rank]  # gloo cannot scatter every dtype
        shards = DTensor.from_local(part, mesh, [Shard(dim)], shape=x.shape, stride=x.stride())
        results = torchops.global_max_pool(shards, **options)
        expected = torchops.global_max_pool(data, **options)
        assert_close([each.to_local() for each in results], list(expected), equal_nan=True)

    shards = distribute_tensor(torch.ones(4, 3), mesh, [Shard(0)])
    for refused in (
        lambda: torchops.gathering_log_softmax(shards, [0] * 4),
        lambda: torchops.masked_standardize(shards, dim=1),
        lambda: torchops.masked_cumsum(shards),
        lambda: torchops.masked_shift(shards, by=1),
        lambda: torchops.masked_topk(shards, k=1),
        lambda: torchops.repad(shards, torch.ones(4, 3)),
        lambda: torchops.global_sum_pool(shards, indices=[[0]]),
    ):
        with pytest.raises(TypeError, match=r"DTensors are not supported|plain dense tensor"):
            refused()

    x, ids = Inputs(6, 5, 4).data(6, 4), [0, 2, 2, -1, 0, 2]
    for dim in range(2):
        result = torchops.global_std_pool(distribute_tensor(x, mesh, [Shard(dim)]), segments=ids)
        assert_close(result.full_tensor(), torchops.global_std_pool(x, segments=ids))


def test_pooling_across_shards_exchanges_only_results(tmp_path):
    on_two_ranks(pool_across_shards, tmp_path)
