"""Pools on the inputs that go wrong elsewhere, with the right values written out."""

import functools
import math

import pytest
import torch
from torch.testing import assert_close

import torchops
from tests.helpers import both_ways, leaves, loss, on_route
from tests.table import Inputs

NAN, INF = math.nan, math.inf
NAMES = ["avg", "sum", "max", "min", "var", "std", "first", "last"]
every_pool = pytest.mark.parametrize("name", NAMES)


def pool_named(name):
    return getattr(torchops, f"global_{name}_pool")


@pytest.fixture(params=["alone", "channels last", "channels first"])
def pool_line(request, target):
    """Pools one line of values, alone or repeated until users would get the tuned route."""
    copies = 1 if request.param == "alone" else 128

    def run(name, values, mask=None, dtype=torch.float64, weights=None, **options):
        x = torch.tensor(values, dtype=dtype)[None, :, None].repeat(copies, 1, copies)
        dim = 2 if request.param == "channels first" else 1
        x = x.transpose(1, dim).contiguous().requires_grad_()
        if weights is not None:
            options["weights"] = [weights]
        mask = None if mask is None else [mask]
        result = pool_named(name)(x, mask, dim=dim, **options)
        with torch.no_grad():
            plain = pool_named(name)(x, mask, dim=dim, **options)
        assert result.dtype == dtype
        (grad,) = torch.autograd.grad(result.sum(), x)
        grad = grad.transpose(1, dim)
        torch.testing.assert_close(
            [result, plain], [result[0, 0].expand_as(result)] * 2, equal_nan=True
        )
        torch.testing.assert_close(grad, grad[:1, :, :1].expand_as(grad), equal_nan=True)
        return result[0, 0].item(), grad[0, :, 0].tolist()

    return run


@pytest.mark.parametrize(
    ("name", "values", "mask", "result", "gradient"),
    [
        ("avg", [1, 3, NAN], [1, 1, 0], 2, [0.5, 0.5, 0]),
        ("sum", [1, 3, INF], [1, 1, 0], 4, [1, 1, 0]),
        ("var", [1, 3, NAN], [1, 1, 0], 1, [-1, 1, 0]),
        ("std", [1, 3, NAN], [1, 1, 0], 1, [-0.5, 0.5, 0]),
        ("std", [5], None, 0, [0]),
        ("std", [2, 2], None, 0, [0, 0]),
        ("std", [0.1, 0.1, 0.1, 7], [1, 1, 1, 0], 0, [0, 0, 0, 0]),
        ("max", [-3, 7], [1, 0], -3, [1, 0]),
        ("max", [2, 2, 1, 2], [0, 1, 1, 1], 2, [0, 1, 0, 0]),
        ("min", [1, 1, 2, 1], [0, 1, 1, 1], 1, [0, 1, 0, 0]),
        ("max", [-INF, -INF, -INF], [0, 1, 1], -INF, [0, 1, 0]),
        ("min", [0, INF, INF], [0, 1, 1], INF, [0, 1, 0]),
        ("last", [9, 9, 5, 6], [0, 0, 1, 1], 6, [0, 0, 0, 1]),
        ("first", [9, 9, 5, 6], [0, 0, 1, 1], 5, [0, 0, 1, 0]),
        ("last", [5, 9, 6, 9], [1, 0, 1, 0], 6, [0, 0, 1, 0]),
        *[(name, [NAN, 1], [0, 0], 0, [0, 0]) for name in NAMES],
    ],
)
def test_exact_values_and_gradients(pool_line, name, values, mask, result, gradient):
    for dtype in (torch.float64, torch.float16):
        assert pool_line(name, values, mask, dtype) == (result, gradient)


@pytest.mark.parametrize("name", ["max", "min"])
def test_the_first_kept_nan_wins(pool_line, name):
    result, gradient = pool_line(name, [NAN, 1, NAN, 5, NAN, -5], [0, 1, 1, 1, 1, 1])
    assert math.isnan(result)
    assert gradient == [0, 0, 1, 0, 0, 0]


@pytest.mark.parametrize("name", ["avg", "sum", "var", "std"])
def test_a_kept_nan_reaches_the_result_but_not_the_padding(pool_line, name):
    result, gradient = pool_line(name, [1, NAN, 2], [1, 1, 0])
    assert math.isnan(result)
    assert gradient[2] == 0


def test_weights(pool_line):
    assert pool_line("avg", [1, 5, 9], [1, 1, 0], weights=[3.0, 1.0, NAN]) == (2, [0.75, 0.25, 0])
    assert pool_line("avg", [1, NAN], weights=[1.0, -1.0], empty=7) == (7, [0, 0])
    assert pool_line("sum", [1, 5], weights=[1.0, -1.0], empty=7) == (-4, [1, -1])
    assert pool_line("var", [1, 5], weights=[3.0, 1.0], correction=1)[0] == 4
    assert pool_line("std", [9, 0.1, 0.1], weights=[0.0, 0.3, 0.7]) == (0, [0, 0, 0])


def test_a_divisor_that_is_not_positive_gives_empty(pool_line):
    assert pool_line("var", [NAN, 1], [1, 0], correction=1, empty=-1) == (-1, [0, 0])
    assert pool_line("std", [1, 3], correction=2.5, empty=INF) == (INF, [0, 0])


@pytest.mark.parametrize("name", ["avg", "var", "std"])
def test_an_empty_row_gives_its_weights_no_gradient(name, target):
    weights = torch.zeros(1, 2, requires_grad=True)
    pool_named(name)(torch.full((1, 2, 3), NAN), weights=weights).sum().backward()
    assert weights.grad.tolist() == [[0, 0]]


@every_pool
def test_an_empty_batch(name, target):
    for shape in [(0, 3, 4), (0, 0, 4)]:
        for options in ({"mask": torch.ones(shape[:2])}, {"mask": []}, {"lengths": []}):
            x = torch.ones(shape, requires_grad=True)
            result = pool_named(name)(x, empty="raise", **options)
            result.sum().backward()
            assert (result.shape, x.grad.shape) == ((0, 4), shape)


@every_pool
def test_a_pooled_dim_of_size_zero(name):
    with pytest.raises(ValueError, match=r"dim 2 of input \(10, 5, 0, 16, 16\)"):
        pool_named(name)(torch.ones(10, 5, 0, 16, 16))


def test_positions_are_counted_after_broadcasting(target):
    assert torchops.global_avg_pool(torch.ones(3, 2), [[1, 0]], dim=(0, 1)) == 1
    assert torchops.global_sum_pool(torch.ones(3, 2), [[1, 0]], dim=(0, 1)) == 3
    assert torchops.global_sum_pool(torch.ones(3, 2), torch.tensor(True), dim=(0, 1)) == 6


def test_a_mask_is_aligned_by_rank_when_all_sizes_match(target):
    x, mask = torch.arange(8).view(2, 2, 2), [[1, 0], [0, 1]]
    assert torchops.global_sum_pool(x, mask).tolist() == [[0, 1], [6, 7]]
    assert torchops.global_sum_pool(x, mask, dim=-1).tolist() == [[0, 2], [5, 7]]
    assert torchops.global_sum_pool(x, mask, dim=0).tolist() == [[0, 1], [6, 7]]


@pytest.fixture(params=["portable", "default"])
def route(request):
    with on_route(request.param):
        yield


@pytest.mark.parametrize("shape", [(2, -1, 32), (2, 32, -1)], ids=["last", "first"])
@pytest.mark.parametrize(
    ("dtype", "steps", "value"), [(torch.float16, 4096, 100), (torch.bfloat16, 257, 1)]
)
def test_half_precision_neither_overflows_nor_stalls(route, device, shape, dtype, steps, value):
    x = torch.full((2 * 32 * (steps + 1),), value, dtype=dtype, device=device).view(shape)
    for options in (
        {},
        {"lengths": [steps, steps]},
        {"weights": torch.ones(1, steps + 1, device=device)},
    ):
        result = torchops.global_avg_pool(x, dim=shape.index(-1), **options)
        assert result.dtype == dtype
        assert (result == value).all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_is_rounded_once(route, device, dtype):
    x = torch.randint(100, (8, 300, 64), generator=torch.Generator().manual_seed(0)).to(device)
    exact = (x[:, :299].sum(1).float() / 299).to(dtype)
    assert torch.equal(torchops.global_avg_pool(x.to(dtype), lengths=299), exact)


@pytest.mark.parametrize(
    ("shape", "dim"),
    [
        ((1, 10**6, 16), 1),
        ((2, 4096, 12), 1),
        ((2, 8, 65_536), 2),
        ((4, 64, 2048), 2),
        ((1, 10**6, 1), 1),
        ((2, 2, 10**6), 2),
        ((1, 500_000, 2, 1), (1, 2)),
    ],
)
def test_float32_stays_accurate_at_any_length(route, device, shape, dim):
    dense = torch.full(shape, 0.1, device=device)
    strided = torch.full((*shape[:2], shape[2] + 1, *shape[3:]), 0.1, device=device)[:, :, 1:]
    for x in (dense, strided):
        for mask in (None, torch.ones(shape[:-1] if dim != 2 else shape[::2], dtype=torch.bool)):
            result = torchops.global_avg_pool(x, mask, dim=dim)
            assert (result.double() - 0.1).abs().max() < 1e-5 * 0.1


def test_variance_far_from_zero(route, device):
    x = (torch.randn(4, 500, 32, generator=torch.Generator().manual_seed(0)) + 1e6).to(device)
    exact = x[:, :400].double().var(1, correction=0)
    result = torchops.global_var_pool(x, lengths=400)
    torch.testing.assert_close(result.double(), exact, rtol=1e-5, atol=0)


def test_integer_extremes_and_sums_are_exact(target):
    big = 2**62 + 1
    x = torch.tensor([[big, -(2**63), 2]])
    assert torchops.global_sum_pool(x, [[1, 0, 1]], dim=1).tolist() == [big + 2]
    assert torchops.global_max_pool(x, [[0, 1, 0]], dim=1).tolist() == [-(2**63)]
    assert torchops.global_min_pool(x, [[0, 0, 0]], dim=1, empty=big).tolist() == [big]


@pytest.mark.parametrize("name", ["avg", "sum", "max", "min", "first", "last"])
def test_an_infinite_gradient_stays_out_of_padding(name, target):
    x = torch.ones(1, 2, 4, requires_grad=True)
    pool_named(name)(x, [[0, 1]]).backward(torch.full((1, 4), INF))
    assert x.grad.tolist() == [[[0] * 4, [INF] * 4]]


@every_pool
@pytest.mark.parametrize("byte", [2, 128, 255])
def test_any_true_byte_is_true(name, byte, target):
    """Pillow hands over a 1-bit image with 255 for true."""
    x = torch.randn(2, 16, 96, 96, generator=torch.Generator().manual_seed(0), device="cpu").to(
        target
    )
    mask = x[:, 0] > -1
    odd = (mask * byte).to(torch.uint8).view(torch.bool)
    for data, dim in ((x, (2, 3)), (x.permute(0, 2, 3, 1).contiguous(), (1, 2))):
        pool = pool_named(name)
        torch.testing.assert_close(pool(data, odd, dim=dim), pool(data, mask, dim=dim))


def test_an_outlier_costs_the_variance_s_gradient_nothing(route, device):
    x = torch.randn(1, 10**6, generator=torch.Generator().manual_seed(0)).to(device)
    x[0, 0] = 1e6
    x, exact = x.requires_grad_(), x.detach().double().requires_grad_()
    torchops.global_var_pool(x, dim=1).backward()
    exact.var(1, correction=0).backward()
    assert (x.grad - exact.grad)[0, 1:].abs().max() < 1e-5 * exact.grad[0, 1:].abs().max()


def test_the_variance_of_huge_equal_values(route):
    assert torchops.global_var_pool(torch.full((1, 2), 2e38), dim=1) == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_normalised_weights_leave_nothing_to_correct_by(target, dtype):
    for length in range(2, 40):
        x, weights = torch.arange(length, dtype=dtype)[None], torch.zeros(1, length, dtype=dtype)
        std = torchops.global_std_pool(x, dim=1, weights=weights.softmax(1), correction=1, empty=-1)
        assert std == -1


def test_unsigned_sums(target):
    x = torch.tensor([[60_000, 60_000, 7]]).to(torch.uint16)
    assert torchops.global_sum_pool(x, [[1, 1, 0]], dim=1).tolist() == [120_000]


def test_a_wider_dtype_keeps_a_margin(target):
    x = torch.tensor([[-1000, -1000, 0], [-1000, -1000, -3]], dtype=torch.bfloat16)
    assert torchops.global_sum_pool(x, dim=1).tolist() == [-2000, -2000]
    assert torchops.global_sum_pool(x, dim=1, dtype=torch.float32).tolist() == [-2000, -2003]
    stamps = torch.tensor([[10**15, 10**15 + 2]])
    assert torchops.global_std_pool(stamps, dim=1, dtype=torch.float32).tolist() == [1]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_means_are_within_half_a_unit_at_any_length(target, dtype):
    lengths = torch.arange(1, 2400, 37)
    x = torch.rand(1, 2400, 16, generator=torch.Generator().manual_seed(0), device="cpu").to(target)
    for scale in (1, 60_000):
        data = (x * scale).to(dtype)
        for some in (lengths[:50], lengths):
            exact = data[0].double().cumsum(0)[some - 1] / some[:, None]
            result = torchops.global_avg_pool(data.repeat(len(some), 1, 1), lengths=some)
            unit = torch.finfo(dtype).eps * 2 ** exact.log2().floor()
            assert ((result - exact).abs() <= 0.51 * unit).all()


def test_log_sum_exp_of_infinities(pool_line):
    assert pool_line("logsumexp", [-INF, -INF, NAN], [1, 1, 0]) == (-INF, [0, 0, 0])
    assert pool_line("logsumexp", [1000, -INF, NAN], [1, 1, 0]) == (1000, [1, 0, 0])
    assert pool_line("logsumexp", [1, INF])[0] == INF


@pytest.mark.parametrize("padding", [7.0, NAN, INF, -INF])
@pytest.mark.parametrize("slope", [7.0, 1e308, NAN, INF])
@pytest.mark.parametrize("shared", [False, True])
def test_softmax_ignores_padding_in_scores_and_in_gradients(target, padding, slope, shared):
    mask = torch.tensor([[True, False, True]] * (1 if shared else 2))
    x = torch.tensor([[0, padding, math.log(3)]] * 2, dtype=torch.float64, requires_grad=True)
    result = torchops.masked_softmax(x, mask, dim=1)
    torch.testing.assert_close(result, x.new_tensor([[0.25, 0, 0.75]] * 2))
    result.mul_(2).backward(x.new_tensor([[8, slope, 0]] * 2))
    torch.testing.assert_close(x.grad, x.new_tensor([[3, 0, -3]] * 2))
    assert not result[:, 1].any() and not x.grad[:, 1].any()


@pytest.mark.parametrize("row", [[0, 1, 0, 1], [0, 0, 0, 0]])
def test_softmax_derivatives_with_finite_padding(target, row):
    """With no NaN, no kernel hands the work on."""
    x = torch.randn(
        2, 4, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0), device="cpu"
    ).to(target)
    mask = torch.tensor([[1, 1, 0, 0], row])

    def softmax(x):
        return torchops.masked_softmax(x, mask, dim=1)

    assert not softmax(x)[mask == 0].any()
    assert torch.autograd.gradcheck(softmax, x.requires_grad_(), check_batched_grad=True)
    assert torch.autograd.gradgradcheck(softmax, x)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("padding", [9.0, NAN])
def test_half_precision_means_of_long_channels_first_rows(device, dtype, padding):
    """Large enough that each row is cropped, and converted a block at a time."""
    x = torch.rand(4, 300, 3000, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    mask = torch.zeros(4, 3000, dtype=torch.bool, device=device)
    mask[0, :2500] = mask[1, 700:] = mask[2, 100:2900:3] = True
    exact = (x.double() * mask[:, None]).sum(2) / mask.sum(1, True).clamp_min(1)
    result = torchops.global_avg_pool(x.masked_fill(~mask[:, None], padding), mask, dim=2)
    assert ((result - exact).abs() <= 0.51 * torch.finfo(dtype).eps * exact).all()


@pytest.mark.parametrize("name", [*NAMES, "logsumexp"])
@pytest.mark.parametrize("mask_shape", [(8, 4, 32), (8, 1, 32)], ids=str)
def test_pooled_dims_on_both_sides_of_a_kept_one(name, mask_shape):
    random = {"generator": torch.Generator().manual_seed(0)}
    x, mask = torch.randn(8, 4, 32, 256, **random), torch.rand(mask_shape, **random) < 0.5
    full = mask.expand(8, 4, 32)
    rows = [x[:, n][full[:, n]].double()[None] for n in range(4)]
    exact = torch.cat([pool_named(name)(row) for row in rows])
    result = pool_named(name)(x.masked_fill(~full[..., None], NAN), mask, dim=(0, 2))
    torch.testing.assert_close(result, exact.float(), rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize("options", [{"dim": 0}, {"segments": [0, 0, 0, 0]}], ids=str)
def test_a_partial_product_may_overflow_on_the_cpu(options):
    for last, expected in ((0, 0), (1e-30, 2e30)):
        product = torchops.global_prod_pool(torch.tensor([1e30, 1e30, last, 2]), **options)
        assert product.item() == pytest.approx(expected)


@pytest.mark.parametrize("options", [{"dim": 0}, {"segments": [0, 0]}], ids=str)
def test_the_product_times_its_gradient_may_overflow_on_the_cpu(options):
    x = torch.tensor([1e20, 1e17], requires_grad=True)
    (1e4 * torchops.global_prod_pool(x, **options)).sum().backward()
    assert x.grad.tolist() == pytest.approx([1e21, 1e24])


@pytest.mark.parametrize("options", [{"dim": 1}, {"segments": [[0, 0, 0]]}], ids=str)
@pytest.mark.parametrize(
    ("values", "slope", "gradient", "dtype"),
    [
        ([1e30, 1e30, 0], 0, [0, 0, 0], torch.float32),
        ([1e300, 1e300, 0], 0, [0, 0, 0], torch.float64),
        ([INF, 2, 3], 0, [0, 0, 0], torch.float32),
        ([1e30, 1e30, 0], 1e-30, [0, 0, 1e30], torch.float32),
        ([1e20, 1e20, 1e20], 1e-20, [1e20, 1e20, 1e20], torch.float32),
        ([1e30, 1e-30, 1e30], 1e-30, [1e-30, 1e30, 1e-30], torch.float32),
        ([1e-20, 1e-17, 1], 1e-10, [1e-27, 1e-30, 0], torch.float32),
    ],
)
def test_a_small_gradient_undoes_a_product_s_overflow_on_the_cpu(
    values, slope, gradient, dtype, options
):
    x = torch.tensor([values, [0, 2, 3]], dtype=dtype, requires_grad=True)
    product = torchops.global_prod_pool(x, **options).flatten()
    product.backward(torch.tensor([slope, 1], dtype=dtype))
    expected = torch.tensor([gradient, [6, 0, 0]], dtype=dtype)
    torch.testing.assert_close(x.grad, expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize("options", [{"dim": 0}, {"segments": [0] * 200}], ids=["dim", "segments"])
def test_double_precision_saves_a_partial_product_from_underflow(options):
    x = torch.tensor([0.25] * 100 + [4.0] * 100)
    assert torchops.global_prod_pool(x, dtype=torch.float64, **options).item() == 1


def test_the_product_s_gradient_at_zeros(pool_line):
    assert pool_line("prod", [0, 3, 5, NAN], [1, 1, 1, 0]) == (0, [15, 0, 0, 0])
    assert pool_line("prod", [0, 3, 0]) == (0, [0, 0, 0])
    assert pool_line("prod", [2, -4]) == (-8, [-4, 2])
    assert pool_line("prod", [NAN, 1], [0, 0]) == (1, [0, 0])
    assert pool_line("prod", [0, 1e300, 1e300])[0] == 0
    assert pool_line("prod", [2, INF])[0] == INF


@pytest.mark.parametrize("values", [[0, 3, 5, 2], [0, 0, 5, 2], [0, 0, 0, 2]], ids=str)
def test_the_product_of_segments_has_two_derivatives_at_zeros(values, target):
    def ours(x):
        return torchops.global_prod_pool(x, segments=[0, 0, 0, 1]).sum()

    x, plain = torch.tensor(values, dtype=torch.float64), torch.autograd.functional
    for derivative in (plain.jacobian, plain.hessian):
        expected = derivative(lambda x: x[0] * x[1] * x[2] + x[3], x)
        torch.testing.assert_close(derivative(ours, x), expected)


def test_the_product_of_spans_and_of_an_empty_input(target):
    x, spans = torch.tensor([2.0, 3, 5, 7]), torchops.Segments.from_spans([0, 1, 2], [3, 4, 2], 4)
    assert torchops.global_prod_pool(x, segments=spans).tolist() == [30, 105, 1]
    assert torchops.global_prod_pool(x, [1, 0, 1, 1], segments=spans).tolist() == [10, 35, 1]
    nothing = torchops.Segments.from_ids([], 2)
    assert torchops.global_prod_pool(x[:0], segments=nothing).tolist() == [1, 1]


def test_entropy_with_minus_infinity(target):
    x = torch.tensor([[1, 0, -INF, NAN], [-INF, -INF, -INF, 1], [0, 0, 0, 0]], requires_grad=True)
    ids = [[0, 0, 0, -1]] * 2 + [[-1] * 4]
    for options in ({"lengths": [3, 3, 0]}, {"segments": ids}):
        result = torchops.masked_entropy(x, **options).flatten()
        torch.testing.assert_close(result, torch.tensor([0.5822, 0, 0]), rtol=0, atol=1e-4)
        (grad,) = torch.autograd.grad(result.sum(), x)
        expected = torch.tensor([[-0.1966, 0.1966, 0, 0], [0] * 4, [0] * 4])
        torch.testing.assert_close(grad, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("rows", [1, 64])
def test_a_large_mask_is_counted_whatever_its_true_bytes(rows):
    x, kept = torch.randn(64, 2**16 // rows), torch.rand(rows, 2**16 // rows) < 0.6
    mask = (kept.byte() * 255).view(torch.bool)
    expected = (x.double() * kept).sum(1) / kept.sum(1)
    torch.testing.assert_close(torchops.global_avg_pool(x, mask, dim=1), expected.float())
    indices = torchops.masked_topk(x[:rows], mask, k=x.shape[1])[1]
    assert torch.equal((indices >= 0).sum(1), kept.sum(1))


@pytest.mark.parametrize("masked", [False, True])
def test_an_outlier_in_front_costs_the_other_values_no_digits(masked, target):
    exact = torch.randn(1, 200_000, generator=torch.Generator().manual_seed(0), device="cpu")
    exact[0, 0] = 1e6
    x = exact.to(target, copy=True).requires_grad_()
    kept = 150_000 if masked else 200_000
    options = {"dim": 1, "lengths": [kept]} if masked else {"dim": 1}
    deviations = exact.double()[:, :kept] - exact.double()[:, :kept].mean()
    deviation = deviations.square().mean().sqrt()

    result = torchops.masked_standardize(x, eps=0, **options).detach().cpu()[:, :kept]
    torch.testing.assert_close(result.double(), deviations / deviation, rtol=1e-5, atol=1e-8)
    (gradient,) = torch.autograd.grad(torchops.global_var_pool(x, **options), x)
    torch.testing.assert_close(
        gradient.cpu()[:, :kept].double() * kept / 2, deviations, rtol=1e-5, atol=1e-5
    )


@pytest.mark.parametrize("outlier", [1e15, 1e20, -1e30])
@pytest.mark.parametrize("scale", [1, 1e-25])
@pytest.mark.parametrize("packed", [False, True])
def test_a_huge_value_of_weight_0_does_not_change_a_deviation(outlier, scale, packed, target):
    x = torch.tensor([outlier, scale, 2 * scale], requires_grad=True)
    options = {"segments": [0, 0, 0]} if packed else {"dim": 0, "keepdim": True}
    deviation = torchops.global_std_pool(x, weights=[0.0, 1, 1], **options)
    torch.testing.assert_close(deviation, torch.tensor([scale / 2]), rtol=1e-6, atol=0)
    torch.testing.assert_close(torch.autograd.grad(deviation, x)[0], torch.tensor([0, -0.5, 0.5]))


@both_ways
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("values", "gradient"), [([0, 0] + [2.0] * 200, [0] * 202), ([INF, 2], [2, INF])]
)
def test_the_product_s_gradient_beside_an_overflow(values, gradient, packed, vjp, target):
    options = {"segments": [0] * len(values)} if packed else {"dim": 0, "keepdim": True}
    product = functools.partial(torchops.global_prod_pool, **options)
    assert vjp(product, torch.tensor(values), torch.ones(1))[1].tolist() == gradient


@pytest.mark.parametrize("form", [{}, {"segments": [[0, 0]]}, {"lengths": [2]}], ids=str)
def test_returned_indices_may_be_edited_before_backward(form, target):
    pools = [getattr(torchops, f"global_{name}_pool") for name in ("max", "min", "first", "last")]
    calls = [functools.partial(pool, return_indices=True) for pool in pools]
    for call in [*calls, functools.partial(torchops.masked_topk, k=1)]:
        x = torch.tensor([[[1.0], [4.0]]], requires_grad=True)
        values, indices = call(x, **form)
        position = indices.item()
        indices.fill_(7)
        values.sum().backward()
        assert x.grad.flatten().tolist() == [position == 0, position == 1]


@pytest.mark.parametrize("padding", [3.0, torch.nan])
@pytest.mark.parametrize("shape", [(6, 16, 500), (3, 8, 9000), (5, 12, 30, 31)], ids=str)
def test_a_weighted_average_over_the_batch_too_with_channels_first(shape, padding):
    """These sizes reach the matrix products, whose sums for the rows are then added up."""
    inputs, dims = Inputs(), (0, *range(2, len(shape)))
    mask = inputs.index(0, 3, shape[0], 1, *shape[2:]) > 0
    x, weights = leaves([inputs.data(*shape).where(mask, padding), inputs.weights(*mask.shape)])
    kept, kept_weights = x.where(mask, 0), weights.where(mask, 0)
    assert_close(torchops.global_avg_pool(x, mask, dim=dims), kept.sum(dims) / mask.sum())
    found = torchops.global_avg_pool(x, mask, dim=dims, weights=weights)
    expected = (kept * kept_weights).sum(dims) / kept_weights.sum()
    assert_close(found, expected)
    assert_close(*[torch.autograd.grad(loss(each), [x, weights]) for each in (found, expected)])
