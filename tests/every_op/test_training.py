"""The settings and habits of ordinary training loops."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchops
from tests.helpers import (
    SIMULATED,
    TARGETS,
    for_each,
    leaves,
    listed,
    loss,
    on_route,
    run_python,
    some,
    under_autocast,
    with_gradients,
)
from tests.table import CASES, STATIC, Inputs


def autocast_only_widens_the_results_of_sums(case, target, tensors, expected):
    if target == SIMULATED:  # which has no autocast
        return
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        tensors = case.make(Inputs(dtype=dtype, device=target))
        with torch.autocast(target):
            result = case(*tensors)
        assert_close(result, under_autocast(case, tensors))


def inference_mode(case, target, tensors, expected):
    given = leaves(tensors)
    with torch.inference_mode():
        frozen = [t.clone() for t in tensors]
        assert_close([case(*given), case(*frozen)], [expected[0]] * 2)
    floats = [t for t in tensors if t.is_floating_point()]
    if floats:  # with positions and masks that were made there
        assert_close(with_gradients(lambda *ts: case(*ts, *frozen[len(ts) :]), floats), expected)


def a_result_made_without_a_gradient_can_join_a_graph(case, target, tensors, expected):
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            results = [each for each in listed(case(*tensors)) if each.is_floating_point()]
            for result in results:
                result += 1
        for result in results:
            parameter = torch.ones((), dtype=result.dtype, requires_grad=True)
            result = result.clone() if result.is_inference() else result  # as for any operator
            result += parameter
            result.sum().backward()
            assert parameter.grad == result.numel()


def checkpointing_and_parameters(case, target, tensors, expected):
    for reentrant in (False, True) if expected[1] else ():
        inputs = [torch.nn.Parameter(t) if t.is_floating_point() else t for t in tensors]
        checkpoint(lambda *ts: loss(case(*ts)), *inputs, use_reentrant=reentrant).backward()
        assert_close([t.grad for t in inputs if t.requires_grad], list(expected[1]))


def deterministic_algorithms(case, target, tensors, expected):
    torch.use_deterministic_algorithms(True)
    try:
        assert_close(with_gradients(case, tensors), expected)
    finally:
        torch.use_deterministic_algorithms(False)


def a_result_can_be_edited_in_place(case, target, tensors, expected):
    def doubled(multiply):
        return lambda *ts: [multiply(t, 2) for t in listed(case(*ts)) if t.is_floating_point()]

    edited = with_gradients(doubled(torch.Tensor.mul_), tensors)
    assert_close(edited, with_gradients(doubled(torch.mul), tensors))


def arguments_and_results_can_still_be_resized(case, target, tensors, expected):
    """Loops reuse their buffers with ``out=`` or ``resize_``, which ``.numpy()`` rules out."""
    tensors = [t.clone() for t in tensors]
    for tensor in [*listed(case(*tensors)), *tensors]:
        assert tensor.untyped_storage().resizable()


def no_warning_even_if_pytorch_repeats_its_own(case, target, tensors, expected):
    torch.set_warn_always(True)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            with_gradients(case, tensors)
    finally:
        torch.set_warn_always(False)
    assert not caught


@for_each(CASES)
def test_the_habits_of_a_training_loop(case, target):
    tensors = case.make(Inputs(device=target))
    expected = with_gradients(case, tensors)
    for habit in (
        autocast_only_widens_the_results_of_sums,
        inference_mode,
        a_result_made_without_a_gradient_can_join_a_graph,
        checkpointing_and_parameters,
        deterministic_algorithms,
        a_result_can_be_edited_in_place,
        arguments_and_results_can_still_be_resized,
        no_warning_even_if_pytorch_repeats_its_own,
    ):
        habit(case, target, tensors, expected)


# The simulated device exists in one thread only.
THREADED = [f"{device}-{route}" for device, route in TARGETS if device != SIMULATED]


@some("target", THREADED, ["cpu-default"], indirect=True)
def test_calls_from_several_threads(target):
    def run(seed):
        return [with_gradients(c, c.make(Inputs(device=target, seed=seed))) for c in CASES]

    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(run, range(4)))
    assert_close(results, [run(seed) for seed in range(4)])


@pytest.mark.thorough
@for_each(STATIC)
def test_make_fx_does_not_record_values(case):
    with on_route("listed"):
        graph = make_fx(lambda tensors: case(*tensors))(case.make(Inputs(seed=0)))
    others = case.make(Inputs(seed=1))
    assert_close(graph(others), case(*others))


FIRST_CALL = """
import sys, warnings, torch

def state():
    settings = torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled()
    return list(warnings.filters), torch.get_rng_state().tolist(), settings

before, modules = state(), set(sys.modules)
import torchops
torchops.global_avg_pool(torch.ones(8, 256, 256), lengths=7)
assert state() == before
print({name.split(".")[0] for name in set(sys.modules) - modules} - sys.stdlib_module_names)
"""


def test_the_import_and_first_call_are_silent_and_change_nothing():
    done = run_python("-c", FIRST_CALL)
    assert (done.stdout.strip(), done.stderr) == ("{'torchops'}", "")


@pytest.mark.filterwarnings("ignore:Please use the new API settings to control TF32")
def test_a_lower_matmul_precision_does_not_reach_the_pools():
    x = Inputs(8, 256, 256, dtype=torch.float32).data() + 1
    expected = x[..., :200].double().mean(2)
    torch.set_float32_matmul_precision("medium")
    try:
        result = torchops.global_avg_pool(x, dim=2, lengths=200)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert_close(result.double(), expected, rtol=1e-5, atol=0)
