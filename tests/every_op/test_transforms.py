"""``torch.func`` and ``functorch``, against plain autograd and Python loops.

The tuned route is forced throughout, so a transform that failed to rule it out would show. A slow
vmap fallback warns, and warnings are errors.
"""

import functorch
import pytest
import torch
from torch.testing import assert_close

from tests.helpers import for_each, listed, loss, on_route, spoiled
from tests.table import BY_NAME, CHECKING, DIFFERENTIABLE, STATIC, Inputs

pytestmark = pytest.mark.real_devices


@pytest.fixture(autouse=True)
def tuned():
    with on_route("listed"):
        yield


def of_floats(case, tensors):
    """The case as a function of its floating tensors alone, and those tensors."""
    floats = tuple(t for t in tensors if t.is_floating_point())

    def function(*values):
        return torch.cat(
            [
                t.flatten()
                for t in listed(case(*values, *tensors[len(floats) :]))
                if t.is_floating_point()
            ]
        )

    return function, floats


@for_each(DIFFERENTIABLE)
def test_derivatives(case, device, func=torch.func):
    function, floats = of_floats(case, case.make(Inputs(B=2, T=4, C=2, device=device)))
    every, plain = tuple(range(len(floats))), torch.autograd.functional

    def scalar(*values):
        return loss(function(*values))

    jacobian = plain.jacobian(function, floats)
    assert_close(func.jacrev(function, every)(*floats), jacobian)
    assert_close(func.jacfwd(function, every)(*floats), jacobian)
    assert_close(func.grad(scalar, every)(*floats), plain.jacobian(scalar, floats))
    assert_close(func.jvp(function, floats, floats), plain.jvp(function, floats, floats))
    result, pullback = func.vjp(function, *floats)
    assert_close(pullback(result), plain.vjp(function, floats, result)[1])
    expected = plain.hessian(lambda x: scalar(x, *floats[1:]), floats[0])
    assert_close(func.hessian(scalar)(*floats), expected)


def samples(case, device, **sizes):
    return [case.make(Inputs(device=device, seed=seed, **sizes)) for seed in range(3)]


def check_vmap(vmap, function, calls, mapped):
    calls = [[t if i in mapped else calls[0][i] for i, t in enumerate(call)] for call in calls]
    # Mapping over the last dim leaves each sample strided.
    inputs = [
        torch.stack(ts, -1) if i in mapped else ts[0]
        for i, ts in enumerate(zip(*calls, strict=True))
    ]
    result = vmap(function, tuple(-1 if i in mapped else None for i in range(len(inputs))))(*inputs)
    looped = zip(*[listed(function(*call)) for call in calls], strict=True)
    assert_close(listed(result), [torch.stack(each) for each in looped])


@for_each(STATIC)
def test_vmap_over_each_argument_and_all(case, device, func=torch.func):
    calls = samples(case, device)
    count = len(calls[0])
    for mapped in [*[{i} for i in range(count)], set(range(count))]:
        check_vmap(func.vmap, case, calls, mapped | {0} if case.in_place else mapped)


@for_each([case for case in DIFFERENTIABLE if not case.static])
def test_vmap_over_the_data_of_ops_with_dynamic_shapes(case, device, func=torch.func):
    check_vmap(func.vmap, case, samples(case, device), {0})


@for_each([case for case in DIFFERENTIABLE if case.static])
def test_per_sample_gradients(case, device, func=torch.func):
    calls = samples(case, device)
    gradient = func.grad(lambda *tensors: loss(case(*tensors)))
    check_vmap(func.vmap, gradient, calls, set(range(len(calls[0]))))


@for_each(
    [BY_NAME[n] for n in ("batch_gathering", "global_avg_pool", "global_max_pool", "batch_slice")]
)
def test_sizes_that_would_take_the_tuned_route(case):
    calls = samples(case, "cpu", B=32, T=8, C=1024)
    with on_route("default"):
        check_vmap(torch.vmap, case, calls, {0, 1})
        function, floats = of_floats(case, calls[0])
        expected = torch.autograd.functional.jvp(function, floats, floats)
        assert_close(torch.func.jvp(function, floats, floats), expected)


@for_each(CHECKING)
@pytest.mark.parametrize("value", [-1, 99])
def test_a_bad_value_fails_under_vmap(case, value):
    good = case.make(Inputs())
    inputs = [torch.stack(pair) for pair in zip(good, spoiled(good, value), strict=True)]
    with pytest.raises(RuntimeError, match=f"{case.op}: |out of bounds"):
        torch.vmap(case)(*inputs)
    with pytest.raises(RuntimeError, match=f"{case.op}: |out of bounds"):
        torch.vmap(torch.vmap(case))(*[tensor[None] for tensor in inputs])


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore:We've integrated functorch into PyTorch")
@for_each([BY_NAME[n] for n in ("batch_gathering", "global_std_pool", "batch_slice")])
def test_functorch_s_older_names_for_the_same_transforms(case):
    test_derivatives(case, "cpu", functorch)
    test_vmap_over_each_argument_and_all(case, "cpu", functorch)
    test_per_sample_gradients(case, "cpu", functorch)
