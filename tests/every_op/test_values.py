"""Every op against the oracle, on every route, dtype and layout."""

import numpy as np
import pytest
import torch

import torchops
from tests.helpers import assert_matches, expected, for_each, leaves, listed, loss, spoiled
from tests.table import CASES, CHECKING, DIFFERENTIABLE, Inputs

DTYPES = {
    "f": [torch.float64, torch.float32, torch.bfloat16, torch.float16],
    "c": [torch.complex64, torch.complex128],
    "i": [torch.int64, torch.int8, torch.uint8],
    "b": [torch.bool],
}
POSITIONAL = [c for c in CASES if not c.make(Inputs())[-1].is_floating_point()]


def result_dtype(case, dtype):
    if case.returns_bools:
        return torch.bool
    if "dtype" in case.name:
        return torch.float64
    if case.op.endswith(("gathering_log_softmax", "entropy")):
        return torch.promote_types(dtype, torch.float32)
    totals = ("global_sum_pool", "global_prod_pool", "masked_cumsum", "masked_cumprod")
    if case.op in totals and not (dtype.is_floating_point or dtype.is_complex):
        return torch.int64
    return dtype.to_real() if case.op in ("global_var_pool", "global_std_pool") else dtype


def test_the_table_has_every_op():
    assert {case.op for case in CASES} == {*torchops.ops.__all__, "MaskedBatchNorm"}


@for_each(CASES)
def test_values_and_dtypes(case, target):
    for dtype in [dtype for kind in case.kinds for dtype in DTYPES[kind]]:
        tensors = case.make(Inputs(dtype=dtype, device=target))
        result = case(*tensors)
        assert_matches(result, expected(case, tensors))
        assert listed(result)[0].dtype == result_dtype(case, dtype)
        assert all(each.device.type == target for each in listed(result))


@for_each([case for case in DIFFERENTIABLE if case.kinds == "fcib" and "sum" not in case.name])
@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint64, torch.float8_e4m3fn], ids=str)
def test_dtypes_that_pytorch_only_stores_are_moved(case, target, dtype):
    tensors = case.make(Inputs(dtype=dtype, device=target))
    result = case(*tensors)
    assert listed(result)[0].dtype == dtype
    assert_matches(result, expected(case, tensors))


@for_each(CASES)
def test_results_are_fresh_and_inputs_unchanged(case, target):
    tensors = case.make(Inputs(device=target))
    before = [tensor.clone() for tensor in tensors]
    result = case.call(case.function, *tensors)
    assert (result is tensors[0]) == case.in_place
    for each in listed(result):
        each.zero_()
    first = int(case.in_place)
    torch.testing.assert_close(list(tensors[first:]), before[first:], rtol=0, atol=0)


@for_each(CASES)
def test_an_empty_batch_stays_in_the_graph(case, target):
    tensors = leaves(case.make(Inputs(B=0, device=target)))
    result = case(*tensors)
    assert_matches(result, expected(case, tensors))
    if not case.returns_bools and case.op != "unstack_padded":  # whose result is the empty list
        loss(result).backward()
        assert all(t.grad.shape == t.shape for t in tensors if t.requires_grad)


def reversed_in_memory(tensor):
    order = list(range(tensor.ndim))[::-1]
    return tensor.permute(order).contiguous().permute(order)


def every_other(tensor):
    return torch.stack([torch.zeros_like(tensor), tensor], -1)[..., 1]


def cut_from_more(tensor):
    if tensor.ndim < 2:
        return tensor
    return torch.cat([tensor, tensor], 1)[:, tensor.shape[1] :]


def channels_last(tensor):
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor


def expanded(tensor):
    return tensor[:1].expand_as(tensor) if tensor.ndim else tensor


def negated_lazily(tensor):
    return torch.complex(tensor, -tensor).conj().imag if tensor.is_floating_point() else tensor


@for_each(CASES)
def test_any_strides(case, target):
    layouts = [reversed_in_memory, every_other, cut_from_more, channels_last, negated_lazily]
    for layout in layouts if case.in_place else [*layouts, expanded]:
        tensors = [layout(tensor) for tensor in case.make(Inputs(device=target))]
        want = expected(case, tensors)
        assert_matches(case.call(case.function, *tensors), want)


def awkward_array(tensor):
    """Negative strides, foreign byte order and read-only, all at once."""
    array = tensor.numpy()
    array = np.array(np.flip(array), array.dtype.newbyteorder("S"))
    array = np.flip(array) if array.ndim else array
    array.flags.writeable = False
    return array


@for_each(POSITIONAL)
def test_positions_and_masks_in_any_form(case, target):
    *others, given = case.make(Inputs(device=target))
    want = expected(case, (*others, given))
    given = given.cpu()
    forms = [given, given.tolist(), awkward_array(given), given.int(), given.to(torch.int8)]
    if given.dtype == torch.bool:
        forms += [given.long(), given.float(), given.half().numpy(), given.to(torch.uint8) * 255]
    elif given.min() >= 0:
        forms += [given.to(torch.uint8), given.numpy().astype("uint16"), given.to(torch.uint64)]
    for form in forms:
        assert_matches(case(*others, form), want)


@for_each(CHECKING)
@pytest.mark.parametrize("value", [-1, 99, 2**63 - 1, -(2**63)])
@pytest.mark.real_devices
def test_a_bad_value_is_named_and_nothing_is_written(case, target, value):
    if target != "cpu":
        pytest.skip("a bad value on an accelerator ends its context")
    tensors = spoiled(case.make(Inputs()), value)
    before = tensors[0].clone()
    with pytest.raises(case.checks, match=rf"^{case.op}: \w+(\[0(, 0)*\])? is {value}, but"):
        case.call(case.function, *tensors)
    assert torch.equal(tensors[0], before)


@for_each(CHECKING)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bool], ids=str)
def test_positions_must_be_integers(case, dtype):
    *others, given = case.make(Inputs())
    with pytest.raises(TypeError, match=f"^{case.op}: .*integer"):
        case(*others, given.to(dtype))
