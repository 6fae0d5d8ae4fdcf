"""Running sums with a discount for each step, and running products, against loops."""

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

from tests.helpers import leaves, on_route, with_gradients
from tests.table import Inputs
from torchops import Segments, masked_cumprod, masked_cumsum, masked_shift

nan, inf = torch.nan, torch.inf


@pytest.fixture(autouse=True, params=["default", "accelerator"])
def route(request):
    with on_route(request.param):
        yield


def loop(x, discount, initial):
    found = [initial]
    for value, factor in zip(x.unbind(1), discount.unbind(1), strict=True):
        found.append(value + factor * found[-1])
    return torch.stack(found[1:], 1)


@pytest.mark.parametrize("spread", [0.9, 1.5])
def test_a_long_recurrence_with_any_real_factors(spread):
    inputs = Inputs()
    given = inputs.data(3, 700), inputs.data(3, 700).tanh() * spread, inputs.data(3)
    found = with_gradients(lambda x, a, y: masked_cumsum(x, discount=a, initial=y), given)
    assert_close(found, with_gradients(loop, given))


def test_nothing_crosses_a_discount_of_zero():
    x, discount = torch.tensor([nan, inf, 1, 2]), torch.tensor([1, 1, 0, 0.5])
    for ordered, reverse in ((lambda t: t, False), (lambda t: t.flip(0), True)):
        given = leaves([ordered(x), ordered(discount)])
        result = ordered(masked_cumsum(given[0], discount=given[1], reverse=reverse, initial=nan))
        assert result[2:].tolist() == [1, 2.5]
        gradients = [ordered(each) for each in torch.autograd.grad(result[2:].sum(), given)]
        assert gradients[0].tolist() == [0, 0, 1.5, 1] and gradients[1][2:].tolist() == [0, 1]
    assert masked_cumsum(torch.ones(1), discount=torch.zeros(1), initial=nan).item() == 1


def test_derivatives_at_zeros():
    x = torch.tensor([[2.0, 0, 3, 0, 5], [0, 0, 0, 1, 2]], dtype=torch.float64)
    options = {"segments": [[0, 0, 0, 0, 1]], "reverse": True}
    for function, given in (
        (masked_cumprod, leaves([x])),
        (lambda x: masked_cumprod(x, exclusive=True, **options), leaves([x])),
        (lambda x, a: masked_cumsum(x, discount=a, initial=1.5), leaves([x + 1, x])),
    ):
        assert gradcheck(function, given, check_forward_ad=True)
        assert gradgradcheck(function, given, check_fwd_over_rev=True)


def test_a_running_product_is_right_wherever_pytorch_s_is():
    x = torch.tensor(
        [[1e-30, 1e30, 1e30, 1e-30], [0, 1e30, 1e30, 2], [2, inf, -1, 0], [1, nan, 0, 1]]
    )
    assert_close(masked_cumprod(x), x.cumprod(1), equal_nan=True)
    near_one = 1 + Inputs(dtype=torch.float32).data(2, 50_000) / 300
    assert_close(masked_cumprod(near_one), near_one.double().cumprod(1).float(), rtol=1e-5, atol=0)


def test_state_carries_from_one_piece_to_the_next():
    x, gates = Inputs().data(2, 10, 3), Inputs().weights(2, 10, 3)
    first = masked_cumsum(x[:, :4], discount=gates[:, :4])
    rest = masked_cumsum(x[:, 4:], discount=gates[:, 4:], initial=first[:, -1])
    assert_close(torch.cat([first, rest], 1), masked_cumsum(x, discount=gates))


def test_offsets_of_segments():
    found = masked_cumsum(torch.tensor([3, 1, 2, 5]), segments=[0, 1, 0, 1], exclusive=True)
    assert found.tolist() == [0, 0, 3, 1]


X = torch.ones(2, 3)


@pytest.mark.parametrize(
    ("error", "says", "call"),
    [
        (
            ValueError,
            r"discount \(2, 4\).*shape \(2, 3\)",
            lambda: masked_cumsum(X, discount=torch.ones(2, 4)),
        ),
        (TypeError, r"gamma \* ~done", lambda: masked_cumsum(X, discount=X > 0)),
        (TypeError, "integers take none", lambda: masked_cumsum(X.long(), discount=X)),
        (
            ValueError,
            r"initial has shape \(3,\).*shape \(2,\)",
            lambda: masked_cumsum(X, initial=X[0]),
        ),
        (TypeError, "initial is torch.float32", lambda: masked_cumsum(X.long(), initial=X[:, 0])),
        (
            TypeError,
            "initial is torch.int64",
            lambda: masked_shift(X, by=1, initial=X[:, 0].long()),
        ),
        (
            ValueError,
            r"initial has shape \(2,\).*shape \(2, 2\)",
            lambda: masked_shift(
                X, by=1, segments=Segments.from_lengths([[1, 2]]), initial=X[:, 0]
            ),
        ),
    ],
)
def test_bad_input(error, says, call):
    with pytest.raises(error, match=f"^masked_.*{says}"):
        call()
