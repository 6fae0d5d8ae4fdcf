"""Ranks that talk over loopback, and DTensors made without a collective."""

import os
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from tests.helpers import listed


def _rank_main(rank, count, store, backend, work, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    if backend == "nccl":
        torch.cuda.set_device(rank)
    dist.init_process_group(
        backend, init_method=store, rank=rank, world_size=count, timeout=timedelta(seconds=120)
    )
    try:
        work(rank, *arguments)
        dist.barrier()
    finally:
        dist.destroy_process_group()
    # Gloo's threads can outlive the group, and abort the process if they free a tensor while the
    # interpreter shuts down. Only a rank that has passed gets here.
    os._exit(0)


def on_ranks(count, folder, work, *arguments, seconds=900, backend="gloo"):
    given = count, (folder / "store").as_uri(), backend, work, arguments
    ranks, end = torch.multiprocessing.spawn(_rank_main, given, count, False), time.time() + seconds
    try:
        while not ranks.join(1):
            assert time.time() < end, "a rank hangs"
    finally:
        for process in ranks.processes:
            process.kill()


def mesh_of(*shape):
    from torch.distributed.tensor import init_device_mesh

    return init_device_mesh("cpu", shape)


def spread(tensor, mesh, *dims):
    """For each axis of the mesh: a dim to shard, None to replicate, or "partial"."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    part, placements = tensor.detach(), []
    for axis, dim in enumerate(dims):
        rank, count = mesh.get_local_rank(axis), mesh.size(axis)
        if dim == "partial" and tensor.dtype != torch.bool:
            part, placement = part * [2, -1, 0][rank], Partial()
        elif isinstance(dim, int) and tensor.ndim:
            dim = min(dim, tensor.ndim - 1)
            size, step = part.shape[dim], -(-part.shape[dim] // count)
            start = min(rank * step, size)
            part, placement = part.narrow(dim, start, min(step, size - start)), Shard(dim)
        else:
            placement = Replicate()
        placements.append(placement)
    whole = tensor.contiguous()
    return DTensor.from_local(
        part.clone(memory_format=torch.contiguous_format),
        mesh,
        placements,
        shape=whole.shape,
        stride=whole.stride(),
    )


def whole(value):
    if isinstance(value, (tuple, list)):
        return [whole(each) for each in value]
    return value.full_tensor() if hasattr(value, "full_tensor") else value


class Traffic(TorchDispatchMode):
    """Counts the collectives, and the bytes that this rank hands to them."""

    count = bytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented
        if "c10d" in func.namespace and not func.__name__.startswith(("wait", "_wrap")):
            self.count += 1
            self.bytes += sum(t.nbytes for t in listed(args[0]))
        return func(*args, **(kwargs or {}))
