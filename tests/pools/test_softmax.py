"""The softmax, the log-sum-exp and the entropy on infinities, empty rows and long segments."""

import functools
import math

import pytest
import torch

import torchops
from tests.helpers import (
    on_route,
)
from tests.table import Inputs
from torchops import Segments


@pytest.mark.parametrize("op", [torchops.masked_softmax, torchops.masked_log_softmax])
@pytest.mark.parametrize("way", ["default", "portable", "func"])
def test_the_gradient_of_a_softmax_over_a_long_segment(op, way):
    inputs = Inputs(dtype=torch.float32)
    x, slope = inputs.data(2_000_000), 1 + 0.01 * inputs.data(2_000_000)
    exact = torch.softmax if op is torchops.masked_softmax else torch.log_softmax
    expected = torch.autograd.functional.vjp(lambda x: exact(x, 0), x.double(), slope.double())[1]
    packed = functools.partial(op, segments=Segments.from_lengths([len(x)]))
    if way == "func":
        (grad,) = torch.func.vjp(packed, x)[1](slope)
    else:
        with on_route(way):
            grad = torch.autograd.functional.vjp(packed, x, slope)[1]
    assert (grad - expected).abs().max() <= 1e-5 * expected.abs().max()


@pytest.mark.parametrize("op", [torchops.masked_softmax, torchops.masked_log_softmax])
def test_a_softmax_with_infinity_is_nan_throughout(op, target):
    x = torch.tensor([1, math.inf, 2])
    results = [op(x), op(x, [1, 1, 1]), op(x, segments=[0, 0, 0]), op(x[None], dim=(0, 1))]
    assert all(each.isnan().all() for each in [*results, torch.vmap(op)(x[None])])


INF = math.inf


def test_an_empty_log_sum_exp_is_minus_infinity_with_no_gradient(target):
    x = torch.full((2, 3, 1), -5.0, requires_grad=True)
    result = torchops.nn.GlobalLogSumExpPool()(x, lengths=[0, 1])
    result.sum().backward()
    assert (result.tolist(), x.grad[..., 0].tolist()) == ([[-INF], [-5]], [[0, 0, 0], [1, 0, 0]])
