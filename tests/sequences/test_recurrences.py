"""Running sums with a discount for each step, and running products, against loops."""

import math
from fractions import Fraction
from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import torchops
from tests.helpers import (
    SIMULATED,
    allocations,
    by_autograd,
    by_func,
    leaves,
    on_target,
    peak,
    with_gradients,
)
from tests.table import Inputs
from torchops import Segments, masked_cumprod, masked_cumsum, masked_shift
from torchops._sequences import recurrences

nan, inf = torch.nan, torch.inf
close = partial(assert_close, rtol=1e-5, atol=0, equal_nan=True)


@pytest.fixture(params=["cpu-default", "cpu-blocks", "cpu-accelerator", f"{SIMULATED}-default"])
def every_kernel(request):
    """Run with the usual kernels, the CPU's scaled ones, and a device's."""
    with on_target(*request.param.split("-")):
        yield


@pytest.fixture(params=["default", "accelerator"])
def cpu_tensors(request):
    with on_target("cpu", request.param):
        yield


def loop(x, discount, initial):
    result = [initial]
    for value, factor in zip(x.unbind(1), discount.unbind(1), strict=True):
        result.append(value + factor * result[-1])
    return torch.stack(result[1:], 1)


@pytest.mark.parametrize("spread", [0.9, 1.5])
def test_a_long_recurrence_with_any_real_factors(spread, cpu_tensors):
    inputs = Inputs()
    given = inputs.data(3, 700), inputs.data(3, 700).tanh() * spread, inputs.data(3)
    result = with_gradients(lambda x, a, y: masked_cumsum(x, discount=a, initial=y), given)
    assert_close(result, with_gradients(loop, given))


def test_nothing_crosses_a_discount_of_zero(every_kernel):
    x, discount = torch.tensor([nan, inf, 1, 2]), torch.tensor([1, 1, 0, 0.5])
    for ordered, reverse in ((lambda t: t, False), (lambda t: t.flip(0), True)):
        given = leaves([ordered(x), ordered(discount)])
        result = ordered(masked_cumsum(given[0], discount=given[1], reverse=reverse, initial=nan))
        assert result[2:].tolist() == [1, 2.5]
        gradients = [ordered(each) for each in torch.autograd.grad(result[2:].sum(), given)]
        assert gradients[0].tolist() == [0, 0, 1.5, 1] and gradients[1][2:].tolist() == [0, 1]
    assert masked_cumsum(torch.ones(1), discount=torch.zeros(1), initial=nan).item() == 1


@pytest.mark.parametrize("layout", ["plain", "reversed", "mask"])
@pytest.mark.parametrize(("first_discount", "initial", "expected"), [(1, 0.0, inf), (0, 1.0, 0)])
def test_a_zero_at_the_first_step_stops_an_overflowed_gradient(
    first_discount, initial, expected, layout, every_kernel
):
    discount, initial = leaves(
        [torch.tensor([[first_discount, 1e30, 1e30]]), torch.tensor(initial)]
    )
    x = torch.tensor([[1e-30, 0, 0]])
    result = in_layout(masked_cumsum, layout, x, discount, initial=initial)
    grad_discount, grad_initial = torch.autograd.grad(result.sum(), [discount, initial])
    close([*grad_discount[0].tolist(), grad_initial.item()], [0.0, 1.0, 1.0, float(expected)])


def test_a_sum_may_cancel_an_initial_value_that_its_dtype_cannot_hold():
    for initial in (200, [200]):
        x = torch.tensor([[-100, -100]], dtype=torch.int8)
        assert masked_cumsum(x, initial=initial, dtype=torch.int8).tolist() == [[100, 0]]
    for initial in (70_000.0, [70_000.0]):
        assert masked_cumsum(torch.tensor([[-60_000.0]]).half(), initial=initial).item() == 10_000


def test_derivatives_at_zeros(cpu_tensors):
    x = torch.tensor([[2.0, 0, 3, 0, 5], [0, 0, 0, 1, 2]], dtype=torch.float64)
    options = {"segments": [[0, 0, 0, 0, 1]], "reverse": True}
    for function, given in (
        (masked_cumprod, leaves([x])),
        (lambda x: masked_cumprod(x, exclusive=True, **options), leaves([x])),
        (lambda x, a: masked_cumsum(x, discount=a, initial=1.5), leaves([x + 1, x])),
        (lambda a, y: masked_cumsum(x, discount=a, initial=y), leaves([x, x[:, 3]])),
    ):
        assert gradcheck(function, given, check_forward_ad=True)
        assert gradgradcheck(function, given, check_fwd_over_rev=True)


def test_a_running_product_is_right_wherever_pytorch_s_is(cpu_tensors):
    x = torch.tensor(
        [[1e-30, 1e30, 1e30, 1e-30], [0, 1e30, 1e30, 2], [2, inf, -1, 0], [1, nan, 0, 1]]
    )
    assert_close(masked_cumprod(x), x.cumprod(1), equal_nan=True)
    near_one = 1 + Inputs(dtype=torch.float32).data(2, 50_000) / 300
    assert_close(masked_cumprod(near_one), near_one.double().cumprod(1).float(), rtol=1e-5, atol=0)


def test_state_carries_from_one_piece_to_the_next(cpu_tensors):
    x, gates = Inputs().data(2, 10, 3), Inputs().weights(2, 10, 3)
    first = masked_cumsum(x[:, :4], discount=gates[:, :4])
    rest = masked_cumsum(x[:, 4:], discount=gates[:, 4:], initial=first[:, -1])
    assert_close(torch.cat([first, rest], 1), masked_cumsum(x, discount=gates))


def test_offsets_of_segments(cpu_tensors):
    result = masked_cumsum(torch.tensor([3, 1, 2, 5]), segments=[0, 1, 0, 1], exclusive=True)
    assert result.tolist() == [0, 0, 3, 1]


def in_layout(op, layout, x, discount=None, **options):
    """Run ``op`` on the rows of ``x``, laid out in another way that must not change the result."""
    step = -1 if layout == "reversed" else 1
    size, operands = x.shape[1], [x] if discount is None else [x, discount]
    if layout == "reversed":
        operands, options["reverse"] = [t.flip(1) for t in operands], True
    elif layout != "plain":  # A NaN follows each value: as padding, or in another segment.
        operands = [torch.stack([t, torch.full_like(t, nan)], 2).flatten(1) for t in operands]
        options[layout], step = [[1, 0] * size], 2
    if discount is not None:
        options["discount"] = operands[1]
    result = op(operands[0], **options)
    return result.flip(1) if step < 0 else result[:, ::step]


layouts = pytest.mark.parametrize("layout", ["plain", "reversed", "mask", "segments"])


def exact_products(row, dtype):
    """Multiply as fractions, which neither overflow nor round."""
    products = [math.prod(map(Fraction, row[: end + 1])) for end in range(len(row))]
    rounded = [float(p) if abs(p) < 2**1024 else inf for p in products]
    return torch.tensor(rounded, dtype=dtype)


@layouts
@pytest.mark.parametrize(
    ("row", "dtype"),
    [
        ([1e30, 1e30, 0, 2], torch.float32),
        ([1e30, 1e-25, 1e-25], torch.float32),
        ([1e-30] * 12 + [1e30] * 12, torch.float32),
        ([1e30] * 12 + [0], torch.float32),
        ([1e-300, 1e200, 1e200], torch.float64),
        ([1e-200, -1e-200, 1e300, 3], torch.float64),
        ([5e-324, 1e308, 1e308, 1e308, 1e-308], torch.float64),
    ],
)
def test_a_product_may_leave_the_dtype_and_come_back(row, dtype, layout, every_kernel):
    x = torch.tensor([row, [1, 0] + [1] * (len(row) - 2)], dtype=dtype)
    expected = torch.stack([exact_products(values, dtype) for values in x.tolist()])
    for needs_grad in (False, True):
        close(in_layout(masked_cumprod, layout, x.requires_grad_(needs_grad)).detach(), expected)


PRODUCT_GRADIENTS = [
    # The factors, the result's gradient, whether it is exclusive, the result, and their gradient.
    ([2, 3, inf], [1, 1, 0], False, [2, 6, inf], [4, 2, 0]),
    ([2, 3, inf], [0, 0, 1], False, [2, 6, inf], [inf, inf, 6]),
    ([2, 3, inf], [1, 1, 1], True, [1, 2, 6], [4, 2, 0]),
    ([2, 3, nan], [1, 1, 1], True, [1, 2, 6], [4, 2, 0]),
    ([1e20, 1e17], [0, 1e4], False, [1e20, 1e37], [1e21, 1e24]),
    ([1e-20, 1e-17], [0, 1e-10], False, [1e-20, 1e-37], [1e-27, 1e-30]),
    ([1e-30, 1e-30, 2], [0, 0, 1], False, [1e-30, 0, 0], [2e-30, 2e-30, 0]),
    ([1e-5] * 9, [0] * 8 + [1e9], False, [10.0 ** (-5 * n) for n in range(1, 10)], [1e-31] * 9),
    ([1e-30, 1, 1e30, 1e30], [0, 0, 0, 1], False, [1e-30, 1e-30, 1, 1e30], [inf, 1e30, 1, 1]),
    ([0, 1e30, 1e30], [0, 0, 1], False, [0, 0, 0], [inf, 0, 0]),
]


def check_product_gradients(vjp, layout):
    for row, slope, exclusive, *expected in PRODUCT_GRADIENTS:
        x, slope, *expected = [torch.tensor([t]).float() for t in (row, slope, *expected)]
        function = partial(in_layout, masked_cumprod, layout, exclusive=exclusive)
        close(list(vjp(function, x, slope)), expected, msg=f"{{}} for {row}".format)


@layouts
def test_the_product_s_gradient_beside_overflows(layout, every_kernel):
    check_product_gradients(by_autograd, layout)


@layouts
def test_the_product_s_gradient_beside_overflows_under_a_transform(layout):
    check_product_gradients(by_func, layout)


EXTREME_DISCOUNTS = [
    # The values, the discounts, their dtype, and the last sum.
    ([1, 0, 0], [1, 1, inf], torch.float32, inf),
    ([1, 0, 0, 0, 1], [1, inf, -1, inf, 1], torch.float32, -inf),
    ([1, 0, 0, 0], [1, 1, nan, 1], torch.float32, nan),
    ([1, 0, 0, 5], [1, nan, 0, 1], torch.float32, 5),
    ([1e30] + [0] * 128, [0.4] * 129, torch.float32, 1e30 * 0.4**128),
    ([1e300, 0, 0, 0], [1, 1, 1e-200, 1e-200], torch.float64, 1e-100),
    ([1e-300, 0, 0, 0], [1, 1, 1e200, 1e200], torch.float64, 1e100),
    (
        [1e-300, 0, 0, 0, 0, 0, 0, 0],
        [1, 1e300, 1e300, 1, 1e-200, 1e-200, 1e200, 1e200],
        torch.float64,
        1e300,
    ),
    ([1e15, 0, 0, 0, 0], [1, 1, 1e-160, 1e-161, 1e150], torch.float64, 1e-156),
    ([inf] + [0] * 16, [1e-30] * 17, torch.float32, inf),
]


@layouts
def test_discounts_whose_product_leaves_the_dtype(layout, every_kernel):
    for values, discounts, dtype, last in EXTREME_DISCOUNTS:
        x, discount = torch.tensor([[values], [discounts]], dtype=dtype)
        assert in_layout(masked_cumsum, layout, x, discount)[0, -1].item() == pytest.approx(
            last, rel=1e-5, abs=0, nan_ok=True
        )


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("route", ["default", "blocks"])
def test_the_scan_by_pairs_at_every_small_length(route, reverse):
    for size in range(1, 19):
        x, discount = Inputs().data(2, 2, size, 3)
        ordered = (lambda t: t.flip(1)) if reverse else (lambda t: t)
        with on_target("cpu", route):
            result = masked_cumsum(x, discount=discount, reverse=reverse)
        assert_close(result, ordered(loop(ordered(x), ordered(discount), 0 * x[:, 0])))


def test_an_exclusive_sum_s_gradient_ignores_its_last_step(every_kernel):
    operands = leaves(torch.tensor([[1.0, 2, nan], [3, 0.5, nan]]))
    result = masked_cumsum(operands[0], discount=operands[1], initial=1, exclusive=True)
    gradients = torch.autograd.grad(result.sum(), operands)
    assert [t.tolist() for t in (result, *gradients)] == [[1, 4, 4], [1.5, 1, 0], [1.5, 4, 0]]


@pytest.mark.parametrize(("gate", "copies"), [(1.0001, 8), (1.5, 14)], ids=["finite", "overflows"])
def test_a_scan_with_discounts_above_one_takes_linear_time_and_memory(gate, copies):
    def scan_of(size):
        x, discount = torch.ones(2, size), torch.full((2, size), gate)
        return lambda: masked_cumsum(x, discount=discount)

    assert peak(scan_of(30_000)) <= copies * torch.ones(2, 30_000).nbytes
    assert sum(allocations(scan_of(30_000))) <= 10.1 * sum(allocations(scan_of(3000)))


@pytest.mark.parametrize("calls_operator", [True, False], ids=["operator", "device's steps"])
def test_few_graphs_serve_a_discount_at_all_lengths(calls_operator, monkeypatch):
    if not calls_operator:
        monkeypatch.setattr(recurrences, "_calls_operator", lambda input: False)
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager" if calls_operator else "eager")
    compiled = torch.compile(
        lambda x: masked_cumsum(x, discount=0.9), backend=counter, fullgraph=True
    )
    for size in (12, 12, 20, 40, 70, 130, 300, 600, 1100, 2100, 4000):
        x = Inputs().data(2, size)
        assert_close(
            with_gradients(lambda x: compiled(x).mul_(2), [x]),
            with_gradients(lambda x: masked_cumsum(x, discount=0.9) * 2, [x]),
        )
    assert counter.frame_count <= 3


def test_a_compiled_product_s_gradient_beside_overflows():
    torch.compiler.reset()
    compiled = torch.compile(masked_cumprod, backend="aot_eager", fullgraph=True, dynamic=True)
    for row, slope, exclusive, *expected in PRODUCT_GRADIENTS:
        x, slope, *expected = [torch.tensor(t).float() for t in (row, slope, *expected)]
        if not exclusive:
            close(list(by_autograd(lambda x: compiled(x).mul_(1), x, slope)), expected)


def test_a_device_scans_only_the_last_dim():
    """Along any other dim, CUDA gives each row one thread."""
    dims_from_last = []

    class Scans(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.overloadpacket.__name__.startswith("cum"):
                dims_from_last.append(args[0].ndim - 1 - args[1] % args[0].ndim)
            return func(*args, **(kwargs or {}))

    x = torch.empty(2, 5, 3, device="meta")
    mask, ids = x[..., 0] > 0, Segments.from_ids(x[..., 0].long(), 4)
    with Scans():
        for op in (masked_cumsum, masked_cumprod, torchops.masked_sort, torchops.masked_flip):
            op(x, mask), op(x, segments=ids)
        masked_cumsum(x, mask, discount=x), torchops.forward_fill(x, mask)
        masked_shift(x, mask, by=1), masked_shift(x, mask, by=2)
    assert set(dims_from_last) == {0}


X = torch.ones(2, 3)


@pytest.mark.parametrize(
    ("error", "says", "call"),
    [
        (
            ValueError,
            r"discount \(2, 4\).*shape \(2, 3\)",
            lambda: masked_cumsum(X, discount=torch.ones(2, 4)),
        ),
        (
            ValueError,
            r"discount\[None\] to use it for all rows.*discount\[:, None\] if it has one value",
            lambda: masked_cumsum(X[:, :2], discount=X[:, 0]),
        ),
        (ValueError, r"discount\[:, None\]", lambda: masked_cumsum(X, discount=X[:, 0])),
        (ValueError, f"by is {2**62},", lambda: masked_shift(X, by=2**62)),
        (
            ValueError,
            r"initial\[1\] is 300, which torch.int8 cannot hold",
            lambda: masked_shift(X.char(), by=1, initial=[1, 300]),
        ),
        (
            ValueError,
            r"initial\[0\] is 100000.0, which torch.float16 cannot hold",
            lambda: masked_shift(X.half(), by=1, initial=[1e5, inf]),
        ),
        (
            ValueError,
            r"initial\[0\] is 1e\+40, which torch.float32 cannot hold",
            lambda: masked_cumsum(X.half(), initial=[1e40, 0]),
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


@pytest.mark.parametrize("packed", [False, True])
def test_a_discount_wears_down_the_lowest_value(packed, target):
    x = torch.zeros(2049)
    x[0] = torch.finfo(torch.float32).min
    options = {"segments": [0] * 2049} if packed else {}
    exact = x[0].double() * 0.9 ** torch.arange(2049, dtype=torch.float64)
    found = torchops.masked_cumsum(x, discount=0.9, **options)
    assert_close(found.double(), exact, rtol=1e-5, atol=1e-30)


def test_a_running_sum_with_no_segment(target):
    assert torchops.masked_cumsum(torch.ones(3), segments=[-1, -1, -1]).tolist() == [0, 0, 0]
