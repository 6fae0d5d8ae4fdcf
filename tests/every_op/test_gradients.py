"""Derivatives against finite differences, and the routes against each other."""

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

from tests.helpers import ROUTES, for_each, leaves, listed, on_route, with_gradients
from tests.table import DIFFERENTIABLE, Inputs


def smooth(case):
    return lambda *tensors: tuple(
        t for t in listed(case(*tensors)) if t.is_floating_point() or t.is_complex()
    )


@for_each(DIFFERENTIABLE)
def test_first_and_second_derivatives(case, target):
    tensors = leaves(case.make(Inputs(B=2, T=4, C=2, device=target)))
    # CUDA adds up repeated indices in any order.
    options = {"nondet_tol": 1e-12 if target == "cuda" else 0.0}
    assert gradcheck(
        smooth(case), tensors, check_batched_grad=True, fast_mode=target != "cpu", **options
    )
    assert gradgradcheck(smooth(case), tensors, check_batched_grad=True, fast_mode=True, **options)


@pytest.mark.real_devices
@for_each(DIFFERENTIABLE)
def test_forward_mode(case, device):
    tensors = leaves(case.make(Inputs(device=device)))
    options = {"check_forward_ad": True, "check_backward_ad": False, "fast_mode": True}
    with on_route("listed"):
        assert gradcheck(
            smooth(case), tensors, check_batched_forward_grad=not case.in_place, **options
        )


@for_each([case for case in DIFFERENTIABLE if "c" in case.kinds])
def test_complex_derivatives(case, target):
    tensors = leaves(case.make(Inputs(dtype=torch.complex128, device=target)))
    assert gradcheck(smooth(case), tensors, fast_mode=True, nondet_tol=1e-12)


@for_each(DIFFERENTIABLE)
@pytest.mark.parametrize("route", [name for name in ROUTES if name != "portable"])
def test_routes_agree_on_ties(case, route):
    sizes = {"B": 6, "T": 150, "C": 128} if route == "default" else {"B": 4, "T": 9, "C": 17}
    if route == "default" and case.make(Inputs())[0].shape[2:] in ((7, 4), (4, 7)):
        sizes["T"] = 20  # these have two dims of that length
    tensors = [
        t.round() if t.ndim > 2 and t.is_floating_point() else t for t in case.make(Inputs(**sizes))
    ]
    with on_route("portable"):
        want = with_gradients(case, tensors)
    with on_route(route):
        torch.testing.assert_close(with_gradients(case, tensors), want)
        torch.testing.assert_close(case(*tensors), want[0])


@for_each(DIFFERENTIABLE)
def test_gradients_in_narrower_dtypes_match_those_in_float64(case, target):
    """Some kernels and branches serve these alone, which finite differences are too coarse for."""

    def gradients(tensors):
        tensors = leaves(tensors)
        results = [each for each in listed(case(*tensors)) if each.is_floating_point()]
        slopes = [Inputs(seed=1, device=target).data(1, *r.shape)[0].bfloat16() for r in results]
        return results, torch.autograd.grad(
            results, [t for t in tensors if t.requires_grad], slopes
        )

    for dtype, tolerance in ((torch.float32, 1e-4), (torch.bfloat16, 2**-6)):
        tensors = case.make(Inputs(dtype=dtype, device=target))
        found = gradients(tensors)
        with on_route("portable"):
            exact = gradients([t.double() if t.is_floating_point() else t for t in tensors])
        torch.testing.assert_close(found, exact, check_dtype=False, rtol=tolerance, atol=tolerance)


@for_each([case for case in DIFFERENTIABLE if case.op != "unstack_padded"])
def test_an_empty_batch_has_a_second_derivative_wherever_a_full_one_has(case):
    """Otherwise a rank with no rows would leave the others waiting in a gradient penalty."""

    def gradient_has_a_graph(rows):
        x, *others = leaves(case.make(Inputs(B=rows)))
        total = sum(result.sum() for result in listed(case(x, *others)) if result.requires_grad)
        return torch.autograd.grad(total, x, create_graph=True)[0].requires_grad

    assert gradient_has_a_graph(0) >= gradient_has_a_graph(3)
