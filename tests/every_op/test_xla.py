"""The table of cases on XLA's CPU backend, a real device that needs no hardware."""

import pytest
import torch
from torch.testing import assert_close

from tests.helpers import for_each, listed, spoiled, with_gradients
from tests.table import CASES, CHECKING, Inputs

pytestmark = pytest.mark.xla


@pytest.fixture(scope="module")
def xla():
    return pytest.importorskip("torch_xla").device()


@for_each(CASES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_values_and_gradients_match_the_cpu_s(case, dtype, xla):
    tensors = case.make(Inputs(B=5, T=12, C=8, dtype=dtype))
    found = with_gradients(case, [t.to(xla) for t in tensors])
    assert all(each.device == xla for each in listed(found[0]))
    # The loss is in the same dtype, so its slope differs in the last bit.
    rtol = 4 * max(torch.finfo(dtype).eps, 1e-5)
    assert_close(found, with_gradients(case, tensors), rtol=rtol, atol=8 * rtol, check_device=False)


@for_each(CHECKING)
@pytest.mark.parametrize("value", [-1, 99])
def test_a_bad_value_fails(case, value, xla):
    tensors = [t.to(xla) for t in spoiled(case.make(Inputs(dtype=torch.float32)), value)]
    with pytest.raises(RuntimeError, match=f"{case.op}: "):
        [each.cpu() for each in listed(case(*tensors))]
