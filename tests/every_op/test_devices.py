"""No op reads a value or leaves its device: shown on meta and fake CUDA tensors."""

import itertools

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing import assert_close

import torchops
from tests.helpers import for_each, listed, run_python, spoiled, under_autocast, with_gradients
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
    """Some tensor methods select the real GPU before they dispatch. Their operators do not."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.Tensor.__getitem__:
            tensor, index = args
            return torch.ops.aten.index(tensor, list(index))
        if func is torch.Tensor.__invert__:
            func = torch.bitwise_not
        if func in (torch.Tensor.contiguous, torch.Tensor.copy_):
            func = getattr(torch.ops.aten, func.__name__)
        return func(*args, **(kwargs or {}))


def on_fake_cuda(case, tensors):
    with FakeTensorMode(), WithoutDeviceGuards():
        return case(*[torch.empty(t.shape, dtype=t.dtype, device="cuda") for t in tensors])


@for_each(STATIC)
def test_fake_cuda_tensors(case):
    tensors = case.make(Inputs())
    result = on_fake_cuda(case, tensors)
    assert all(each.is_cuda for each in listed(result))
    assert described(result) == described(case(*tensors))


@for_each(STATIC)
@pytest.mark.real_devices
def test_the_default_device_plays_no_part(case, target):
    tensors = case.make(Inputs(device=target))
    with torch.device("meta"):
        result = case(*tensors)
    assert_close(result, case(*tensors))


@for_each(CHECKING)
def test_a_bad_value_from_the_host_is_refused_on_the_host(case):
    tensors = spoiled(case.make(Inputs()), -1)
    if not tensors[0].is_floating_point():
        pytest.skip("it has no data to put on a device")
    with pytest.raises(case.checks, match=f"^{case.op}: .* is -1"):
        case(*[t.to("meta") if t.is_floating_point() else t.tolist() for t in tensors])


@pytest.mark.parametrize(
    ("error", "call"),
    [
        (ValueError, lambda x: torchops.global_avg_pool(x, [[1, 0.5, 0]])),
        (IndexError, lambda x: torchops.global_avg_pool(x, dim=1, segments=[0, -2, 1])),
        (ValueError, lambda x: torchops.pad_packed(x, mask=[[1, 1, 1]])),
        (ValueError, lambda x: torchops.pad_packed(x, [0, 0], size=1)),
        (IndexError, lambda x: torchops.batch_slice_update_(x, [0, 2], x, lengths=[3, 2])),
    ],
)
def test_other_bad_values_from_the_host(error, call):
    with pytest.raises(error):
        call(torch.ones(2, 3, 4, device="meta"))


@for_each(STATIC)
@pytest.mark.parametrize("dtypes", list(itertools.permutations([torch.float16, torch.bfloat16])))
def test_cuda_autocast_takes_the_other_half_dtype(case, dtypes):
    tensors = case.make(Inputs(dtype=dtypes[0]))
    before = torch.get_autocast_dtype("cuda")
    torch.set_autocast_enabled("cuda", True)  # torch.autocast would ask for a real GPU
    torch.set_autocast_dtype("cuda", dtypes[1])
    try:
        result = on_fake_cuda(case, tensors)
    finally:
        torch.set_autocast_enabled("cuda", False)
        torch.set_autocast_dtype("cuda", before)
    assert described(result) == described(under_autocast(case, tensors))


def test_a_write_in_place_on_the_lazy_backend():
    """Its tensors have no address, like XLA's."""
    script = """
import torch, torch._lazy.ts_backend, torchops
torch._lazy.ts_backend.init()
x = torch.arange(4.0).to("lazy")
print(torchops.copy_contiguous_slices_(x, x, dst_offset=1, count=3).cpu().tolist())
"""
    assert run_python("-c", script).stdout.strip() == "[0.0, 0.0, 1.0, 2.0]"
