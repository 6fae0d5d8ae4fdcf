"""Sorts, quantiles, flips and fills, against PyTorch's own on the kept values."""

from fractions import Fraction

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import torchops
from tests.helpers import on_route, peak, with_gradients
from tests.table import Inputs
from torchops import Segments, global_quantile_pool, masked_sort
from torchops.ops._quantiles import _fixed_point_ranks

nan, inf = torch.nan, torch.inf
INTERPOLATIONS = ["linear", "lower", "higher", "midpoint", "nearest"]


@pytest.fixture(autouse=True, params=["default", "accelerator"])
def route(request):
    with on_route(request.param):
        yield


def groupings(inputs):
    """The options, and a mask of each group in a ``(6, 40)`` batch."""
    mask, ids = inputs.mask(6, 40), inputs.index(-1, 3, 40)
    lengths = torch.tensor([0, 1, 2, 7, 40, 39])
    yield {"mask": mask}, [mask]
    yield {"lengths": lengths}, [torchops.sequence_mask(lengths)]
    yield {"segments": ids, "mask": mask}, [mask & (ids == n) for n in range(3)]


@pytest.mark.parametrize("descending", [False, True])
def test_sort_with_ties_infinities_and_nan(descending):
    special = torch.tensor([nan, -nan, inf, -inf, 0.0, -0.0, 1, 1, 2])
    x = special[Inputs().index(0, 9, 6, 40)]
    for options, groups in groupings(Inputs()):
        values, indices = masked_sort(x, dim=1, descending=descending, **options)
        for keep, row in [(each[row], row) for each in groups for row in range(6)]:
            expected = x[row, keep].sort(stable=True, descending=descending)
            assert_close(values[row, keep], expected.values, equal_nan=True)
            assert torch.equal(indices[row, keep], keep.nonzero()[expected.indices, 0])
        assert (indices[sum(groups) == 0] == -1).all()


@pytest.mark.parametrize("interpolation", INTERPOLATIONS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_quantiles_and_their_gradients(interpolation, dtype):
    # PyTorch's releases round a float32 rank in different ways, so there the ranks are exact.
    shares = [0.1, 0.77] if dtype == torch.float64 else [3 / 32, 49 / 64]
    x, q = Inputs(dtype=dtype).data(6, 40), torch.tensor([0, 0.25, 0.5, 1, *shares], dtype=dtype)
    for options, groups in groupings(Inputs()):

        def ours(x, options=options):
            return global_quantile_pool(x, q=q, interpolation=interpolation, dim=1, **options)

        def theirs(x, groups=groups):
            kept = [x[row, each[row]] for row in range(6) for each in groups]
            found = [v.quantile(q, interpolation=interpolation) if len(v) else 0 * q for v in kept]
            return torch.stack(found, 1).view(6, 6, -1).squeeze(2)

        assert_close(with_gradients(ours, [x]), with_gradients(theirs, [x]))


@pytest.mark.parametrize("interpolation", INTERPOLATIONS)
def test_a_kept_nan_gives_nan_and_infinities_stay(interpolation):
    x = torch.tensor([[1, nan, 2, 3], [1, 2, 3, nan], [inf, inf, inf, 0], [-3e38, 3e38, 3e38, 0]])
    found = global_quantile_pool(x, dim=1, lengths=[4, 3, 3, 3], interpolation=interpolation)
    assert_close(found, torch.tensor([nan, 2, inf, 3e38]), equal_nan=True)


def test_the_quartiles_of_values_whose_difference_overflows():
    found = global_quantile_pool(torch.tensor([[-3e38, 3e38]]), dim=1, q=[0.25, 0.75])
    assert_close(found, torch.tensor([[-1.5e38], [1.5e38]]))


@pytest.mark.parametrize("interpolation", INTERPOLATIONS)
@pytest.mark.parametrize("as_tensor", [False, True])
def test_the_quantiles_of_a_long_row_are_numpy_s(interpolation, as_tensor):
    """Around 0, values that are their own ranks show the whole of a rank's fraction."""
    for share, length in [
        (0.1, 50_001),
        (0.3, 49_999),
        (0.5, 49_996),
        (0.99999, 50_000),
        (1, 5000),
    ]:
        x = torch.arange(50_001.0) - int(share * (length - 1))
        q = torch.tensor(share, dtype=torch.float64, requires_grad=True) if as_tensor else share
        found = global_quantile_pool(x, dim=0, lengths=length, q=q, interpolation=interpolation)
        expected = np.quantile(x[:length].double().numpy(), share, method=interpolation)
        assert found.item() == pytest.approx(expected, abs=1e-6)
        if as_tensor and interpolation == "linear" and 0 < expected < 1:
            assert torch.autograd.grad(found, q)[0] == length - 1


@pytest.mark.parametrize("last", [2**24 + 1, 2**31 + 3, 2**33 - 1])
def test_ranks_beyond_float32_are_exact_with_no_float64(last):
    q = torch.tensor([0, 1e-9, 0.3, 0.5, 0.77, 1 - 2**-24, 1])
    whole, fraction = _fixed_point_ranks((q * 2.0**60).long(), torch.tensor(last))
    for share, ours, our_fraction in zip(
        q.tolist(), whole.tolist(), fraction.tolist(), strict=True
    ):
        assert abs(Fraction(share) * last - ours - Fraction(our_fraction)) < 2**-24


@pytest.mark.thorough
def test_the_last_of_more_values_than_float32_counts():
    x = torch.zeros(2, 2**24 + 2)
    x[:, -1] = torch.tensor([100, nan])
    assert global_quantile_pool(x[0], dim=0, q=1) == 100
    assert global_quantile_pool(x[1], dim=0).isnan()


@pytest.mark.parametrize("shape", [(0, 3, 2), (2, 3, 0)])
def test_q_stays_in_the_graph_of_an_empty_batch(shape):
    q = torch.tensor([0.3, 0.5], requires_grad=True)
    global_quantile_pool(torch.ones(shape), q=q).sum().backward()
    assert q.grad.tolist() == [0, 0]
    with pytest.raises(ValueError, match="q holds 50"):
        global_quantile_pool(torch.ones(shape), q=torch.tensor(50))
    # A rank with rows would not take part in this gradient, so a rank with none may not either.
    assert not global_quantile_pool(torch.ones(shape), q=q, interpolation="lower").requires_grad


def test_too_many_quantiles_are_refused_before_they_are_built():
    rows = torch.ones(()).expand(10**6, 2)
    for q in (torch.zeros(10**6), [0.5] * 10**6):
        with pytest.raises(ValueError, match=r"512 GiB or more\. Check the number of values in q"):
            global_quantile_pool(rows, dim=1, q=q)
    with pytest.raises(ValueError, match="q is 2"):
        global_quantile_pool(rows, dim=1, q=range(10**12))


def test_quantiles_of_empty_batches_and_of_no_q():
    assert global_quantile_pool(torch.ones(0, 3, 2), q=[0.1, 0.9]).shape == (2, 0, 2)
    assert global_quantile_pool(torch.ones(4, 3, 2), q=[]).shape == (0, 4, 2)
    jagged = torch.nested.nested_tensor_from_jagged(
        torch.arange(5.0)[:, None], torch.tensor([0, 2, 5])
    )
    assert global_quantile_pool(jagged, q=[0, 1]).tolist() == [[[0], [2]], [[1], [4]]]


@pytest.mark.parametrize(
    ("error", "says", "options"),
    [
        (ValueError, "q is 50.0, but must be within 0..1. Divide a percentile", {"q": 50}),
        (ValueError, "q holds -0.5", {"q": torch.tensor([0.5, -0.5])}),
        (ValueError, "q is nan", {"q": [nan]}),
        (ValueError, "one real number or a vector", {"q": torch.ones(1, 1)}),
        (ValueError, "interpolation must be one of", {"interpolation": "median"}),
        (TypeError, "cannot hold a fraction.*lower", {"input": torch.ones(1, 2, 3).long()}),
    ],
)
def test_bad_input(error, says, options):
    with pytest.raises(error, match=f"^global_quantile_pool: .*{says}"):
        global_quantile_pool(**{"input": torch.ones(1, 2, 3), **options})


OPS = {
    "flip": torchops.masked_flip,
    "sort": masked_sort,
    "cumprod": torchops.masked_cumprod,
    "fill": lambda x, segments: torchops.forward_fill(x, x > 0, segments=segments),
    "median": global_quantile_pool,
}


@pytest.mark.parametrize("name", OPS)
def test_memory_goes_with_positions_plus_segments(name):
    def used(count):
        segments = Segments.from_lengths([1] * count + [count])
        x = Inputs(dtype=torch.float32).data(2 * count)
        return peak(lambda: OPS[name](x, segments=segments)) / x.numel()

    assert used(20_000) <= 1.05 * used(2000) < 200


@pytest.mark.parametrize("name", list(OPS)[:4])
def test_spans_are_refused(name):
    with pytest.raises(ValueError, match="spans may overlap"):
        OPS[name](torch.ones(3), segments=Segments.from_spans([0], [2], 3))


def test_the_gradient_of_a_value_that_fills_a_long_gap_is_accurate():
    x = torch.ones(2_000_000, requires_grad=True)
    torchops.forward_fill(x, torch.arange(len(x)) == 0).backward(torch.full_like(x, 0.1))
    assert_close(x.grad[0], torch.tensor(200_000.0), rtol=1e-5, atol=0)
