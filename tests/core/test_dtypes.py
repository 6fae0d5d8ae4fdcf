"""Which dtypes the ops take, and which they return, under autocast too."""

import math

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import torchops
from tests.helpers import (
    for_each,
)
from tests.table import CASES, Inputs
from torchops._core import runtime


@for_each([case for case in CASES if case.make(Inputs())[0].is_floating_point()])
@pytest.mark.filterwarnings("ignore:ComplexHalf support is experimental")
@pytest.mark.parametrize("dtype", [torch.complex32, torch.float4_e2m1fn_x2, torch.bits8], ids=str)
def test_a_dtype_outside_the_manual_s_table_is_refused(case, dtype):
    tensors = [
        torch.empty(t.shape, dtype=dtype) if t.is_floating_point() else t
        for t in case.make(Inputs())
    ]
    with pytest.raises(TypeError, match=f"^{case.op}: .*{dtype}"):
        case.call(case.function, *tensors)


def test_exponent_only_floats_are_moved_but_not_added():
    x = torch.tensor([0.5, 0.25, 0.5]).to(torch.float8_e8m0fnu)
    assert torchops.gathering(x, [1, 0]).float().tolist() == [0.25, 0.5]
    for pool in (torchops.global_sum_pool, torchops.global_max_pool, torchops.global_var_pool):
        with pytest.raises(TypeError, match="float8_e8m0fnu"):
            pool(x, dim=0)
    with pytest.raises(ValueError, match="cannot hold"):
        torchops.gathering(x, [9], out_of_range="fill", fill_value=-1)


@pytest.mark.parametrize("device", ["mps", "xpu"])
@pytest.mark.real_devices
def test_autocast_is_switched_off_on_every_device(device):
    with FakeTensorMode():
        x = torch.empty(2, device="meta")
        x.fake_device = torch.device(device, 0)
    torch.set_autocast_enabled(device, True)
    try:
        with runtime.without_autocast(x):
            assert not torch.is_autocast_enabled(device)
        assert torch.is_autocast_enabled(device)
    finally:
        torch.set_autocast_enabled(device, False)


INF = math.inf


@pytest.mark.real_devices
def test_a_half_sum_under_autocast_does_not_overflow(target):
    x = torch.full((1, 8192), -10, dtype=torch.float16)
    with torch.autocast(target, torch.float16):
        assert torchops.global_sum_pool(x, dim=1).item() == -81920
        assert torchops.masked_cumsum(x)[0, -1].item() == -81920
        assert torchops.global_sum_pool(x, dim=1, dtype=torch.float16).item() == -INF
        assert torchops.global_avg_pool(x, dim=1).dtype == torch.float16
    assert torchops.global_sum_pool(x, dim=1).dtype == torch.float16
