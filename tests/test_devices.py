"""No op reads a value or leaves its device: on meta and fake tensors, and on CUDA if present."""

import warnings

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing import assert_close

from tests.helpers import for_each, listed, needs_cuda, run_python, with_gradients
from tests.table import CHECKING, STATIC, Inputs


def described(result):
    return [(tuple(each.shape), each.dtype) for each in listed(result)]


@for_each(STATIC)
def test_meta_tensors(case):
    tensors = case.make(Inputs())
    result, gradients = with_gradients(case, [t.to("meta") for t in tensors])
    assert all(each.is_meta for each in [*listed(result), *gradients])
    assert described(result) == described(case(*tensors))


class WithoutDeviceGuards(torch.overrides.TorchFunctionMode):
    """Three tensor methods select the real GPU before they dispatch. Their operators do not."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.Tensor.__getitem__:
            tensor, index = args
            if isinstance(index[0], slice):
                return tensor.select(1, index[1])
            return torch.ops.aten.index(tensor, list(index))
        if func in (torch.Tensor.contiguous, torch.Tensor.copy_):
            func = getattr(torch.ops.aten, func.__name__)
        return func(*args, **(kwargs or {}))


@for_each(STATIC)
def test_fake_cuda_tensors(case):
    tensors = case.make(Inputs())
    with FakeTensorMode(), WithoutDeviceGuards():
        result = case(*[torch.empty(t.shape, dtype=t.dtype, device="cuda") for t in tensors])
    assert all(each.is_cuda for each in listed(result))
    assert described(result) == described(case(*tensors))


@for_each(STATIC)
def test_the_default_device_plays_no_part(case, target):
    tensors = case.make(Inputs(device=target))
    with torch.device("meta"):
        result = case(*tensors)
    assert_close(result, case(*tensors))


@needs_cuda
@for_each(STATIC)
def test_cuda_never_synchronises(case):
    tensors = case.make(Inputs(device="cuda"))
    from_host = [t if t.is_floating_point() else t.cpu() for t in tensors]
    expected = with_gradients(case, tensors)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
    try:
        results = [with_gradients(case, tensors), with_gradients(case, from_host)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close(results, [expected] * 2, check_device=case.op != "sequence_mask")


@needs_cuda
@for_each(STATIC)
def test_cuda_graph_capture(case):
    tensors, others = (case.make(Inputs(device="cuda", seed=seed)) for seed in range(2))
    expected, graph = case(*others), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = case(*tensors)
    for tensor, other in zip(tensors, others, strict=True):
        tensor.copy_(other)
    graph.replay()
    assert_close(result, expected)


BAD_VALUE = """
import sys, torch
from tests.helpers import spoiled
from tests.table import BY_NAME, Inputs

case = BY_NAME[sys.argv[1]]
case(*spoiled(case.make(Inputs(device="cuda")), -1))
torch.cuda.synchronize()
"""


@needs_cuda
@for_each(list({case.op: case for case in CHECKING}.values()))
def test_cuda_fails_on_a_bad_value(case):
    # A failed assertion ruins the process's CUDA context.
    done = run_python("-c", BAD_VALUE, case.name, check=False)
    assert done.returncode != 0
    assert "device-side assert" in done.stderr
