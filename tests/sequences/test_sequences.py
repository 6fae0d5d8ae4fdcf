"""Standardizing, running sums, shifts and top-k on the inputs that go wrong when hand-written."""

import math

import pytest
import torch
from torch.testing import assert_close

import torchops
from tests import oracle
from tests.helpers import (
    assert_matches,
    producers,
    to_numpy,
)
from tests.table import Inputs
from torchops import Segments

NAN, INF = math.nan, math.inf
REAL = [torch.float64, torch.float32, torch.bfloat16, torch.float16]


@pytest.mark.parametrize("dtype", REAL, ids=str)
@pytest.mark.parametrize("eps", [(1e-5, 0), (0, 1e-8), (0, 0), (1e-30, 0), (0, 1e-40)], ids=str)
def test_a_constant_group_is_standardized_to_exactly_zero(target, dtype, eps):
    for size, value in [(8, 0.9), (1, 5), (3000, 1.9), (7, 6e4)]:
        x = torch.full((size,), value, dtype=dtype, requires_grad=True)
        for options in ({"dim": 0}, {"segments": [0] * size}, {"dim": 0, "correction": 1}):
            options |= {"eps": eps[0], "std_eps": eps[1]}
            result = torchops.masked_standardize(x, **options)
            (grad,) = torch.autograd.grad(result, x, torch.linspace(-2, 2, size).to(dtype))
            assert not result.any() and grad.isfinite().all()
            assert not torchops.masked_standardize(x.detach(), **options).any()


def test_a_constant_row_has_layer_norm_s_gradient(target):
    x, slope = torch.full((1, 4), 0.9, requires_grad=True), torch.tensor([[1.0, 0, 2, 5]])
    results = torchops.masked_standardize(x, dim=1), torch.nn.functional.layer_norm(x, (4,))
    assert_close(*[torch.autograd.grad(each, x, slope) for each in results])


def test_whitening_with_nan_in_padding(target):
    x = torch.tensor([[1, 3, NAN], [INF, 5, 7]], requires_grad=True)
    mask = torch.tensor([[1, 1, 0], [0, 1, 1]]).bool()
    result = torchops.masked_standardize(x, mask, dim=(0, 1), correction=1, eps=1e-8)
    expected = (x[mask] - x[mask].mean()) * torch.rsqrt(x[mask].var() + 1e-8)
    assert_close(result[mask], expected)
    assert not result[~mask].any()
    assert_close(*[torch.autograd.grad(each.exp().sum(), x) for each in (result, expected)])


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("offset", [0, 10, 1e6])
def test_standardizing_at_real_sizes_far_from_zero(device, grad, offset):
    x = (Inputs(8, 300, 64, dtype=torch.float32, device=device).data() + offset).requires_grad_(
        grad
    )
    kept = x[:, :250].double()
    expected = (kept - kept.mean(1, True)) / (kept.var(1, correction=0, keepdim=True) + 1e-5).sqrt()
    result = torchops.masked_standardize(x, lengths=250)
    assert_close(result[:, :250].double(), expected, rtol=0, atol=1e-5)


def test_returns_cross_holes(target):
    rewards, mask = torch.tensor([0.0, 0, 0, 0, 2]), [1, 0, 0, 1, 1]
    assert torchops.masked_cumsum(rewards, mask, reverse=True).tolist() == [2, 0, 0, 2, 2]
    halved = torchops.masked_cumsum(rewards, mask, reverse=True, discount=0.5)
    assert halved.tolist() == [0.5, 0, 0, 1, 2]


def test_each_packed_segment_is_as_accurate_as_if_alone(device):
    x = Inputs(dtype=torch.float32, device=device).data(500, 1000) + 3
    result = torchops.masked_cumsum(x.flatten(), segments=Segments.from_lengths([1000] * 500))
    assert_close(result.view_as(x).double(), x.double().cumsum(1), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("discount", [1, 0.5, 0])
@pytest.mark.parametrize("reverse", [False, True])
def test_no_nan_crosses_into_another_segment(target, discount, reverse):
    x = torch.tensor([NAN, INF, 1, 2, NAN, -INF], requires_grad=True)
    options = {"discount": discount, "reverse": reverse}
    result = torchops.masked_cumsum(x, segments=[0, 0, 1, 1, 2, 2], **options)
    alone = torchops.masked_cumsum(x[2:4], **options)
    (grad,) = torch.autograd.grad(result, x, x.detach())
    assert torch.equal(result[2:4], alone) and grad[2:4].isfinite().all()


def test_a_long_discounted_sum_neither_underflows_nor_loses_infinity(device):
    x = torch.ones(2, 5000, device=device)
    x[1, 0] = INF
    result = torchops.masked_cumsum(x, discount=0.5)
    assert result[0, -1] == 2 and (result[1] == INF).all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_half_precision_running_sum_does_not_stall(target, dtype):
    x, expected = torch.ones(5000, dtype=dtype), torch.arange(1, 5001).to(dtype)
    for options in ({}, {"segments": [0] * 5000}):
        assert torch.equal(torchops.masked_cumsum(x, **options), expected)


def test_position_ids_from_a_mask(target):
    mask = torch.tensor([[0, 1, 1, 0, 1]], dtype=torch.bool)
    assert torchops.masked_cumsum(mask, mask).tolist() == [[0, 1, 2, 0, 3]]


def test_segments_from_position_ids(target):
    segments = Segments.from_position_ids(torch.tensor([4, 5, 0, 1, 2, 0]))
    assert torchops.global_last_pool(torch.arange(1, 7), segments=segments).tolist() == [2, 5, 6]
    assert (segments.max_length, Segments.from_position_ids([]).max_length) == (3, 0)
    padded = Segments.from_position_ids([[1, 0, 1, 9, 2, 0]], 3, mask=[[0, 1, 1, 0, 1, 1]])
    assert padded.ids.tolist() == [[-1, 0, 0, -1, 0, 1]]
    with pytest.raises(ValueError, match=r"position_ids\[2\] starts sequence 2, but count is 1"):
        Segments.from_position_ids([0, 1, 0], 1)
    with pytest.raises(ValueError, match=r"mask has shape \(1,\)"):
        Segments.from_position_ids([0, 1], mask=[1])


def test_broadcasting_back(target):
    segments, values = Segments.from_ids([1, -1, 0, 1]), torch.tensor([[5, 7], [1, 2]])
    assert segments.broadcast(values, 1, -9).tolist() == [[7, -9, 5, 7], [2, -9, 1, 2]]
    assert Segments.from_ids([-1], 0).broadcast(torch.ones(0, 2)).tolist() == [[0, 0]]
    half = torch.ones(1, dtype=torch.bfloat16, requires_grad=True)
    Segments.from_lengths([1000]).broadcast(half).mul_(2).sum().backward()
    assert half.grad == 2000
    with pytest.raises(ValueError, match="one value for each segment"):
        segments.broadcast(torch.ones(4))
    with pytest.raises(ValueError, match="spans may overlap"):
        Segments.from_spans([0], [1], 1).broadcast(torch.ones(1))


def test_top_k_of_segments_and_spans(target):
    x = torch.tensor([3, 9, 1, 7, 5])
    values, indices = torchops.masked_topk(x, k=2, segments=[0, 1, 0, 0, 2])
    assert indices.tolist() == [[3, 0], [1, -1], [4, -1]]
    assert values.tolist() == [[7, 3], [9, -(2**63)], [5, -(2**63)]]
    spans = Segments.from_spans([0, 2, 4], [4, 5, 4], 5)
    assert torchops.masked_topk(x, k=2, segments=spans)[1].tolist() == [[1, 3], [3, 4], [-1, -1]]


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_top_k_by_the_tuned_kernel_with_ties_nan_and_short_rows(largest, dtype):
    inputs = Inputs(dtype=dtype)
    x, mask = inputs.data(24, 200), inputs.mask(24, 200)
    x[1:8] = x[1:8].round()
    x[8, ::50], x[9, ::3], x[10, 5:], x[11, 5:] = NAN, NAN, -INF, INF
    mask[12:16, 4:], x[13, 1], x[14, 1] = False, -INF, INF
    with producers() as seen:
        result = torchops.masked_topk(x, mask, k=8, largest=largest)
    assert ("topk", "one_topk") in seen
    assert_matches(result, oracle.masked_topk(to_numpy(x), to_numpy(mask), k=8, largest=largest))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int64, torch.bool], ids=str)
def test_a_tie_does_not_make_top_k_sort_the_row(dtype, monkeypatch):
    x, sort, lengths = Inputs(dtype=dtype).data(4, 20_000), torch.Tensor.sort, []
    expected = x.sort(dim=1, descending=True, stable=True).indices[:, :50]
    monkeypatch.setattr(
        torch.Tensor, "sort", lambda t, *a, **k: lengths.append(t.shape[-1]) or sort(t, *a, **k)
    )
    assert torch.equal(torchops.masked_topk(x, k=50).indices, expected)
    assert 0 < max(lengths) < 100


@pytest.mark.parametrize(
    ("dtype", "worst", "best"),
    [
        (torch.float16, -INF, INF),
        (torch.int8, -128, 127),
        (torch.uint8, 0, 255),
        (torch.bool, 0, 1),
    ],
)
def test_a_missing_top_k_entry_is_the_worst_value(dtype, worst, best, target):
    x = torch.ones(1, 2, dtype=dtype)
    for largest, missing in ((True, worst), (False, best)):
        found = torchops.masked_topk(x, [[0, 1]], k=2, largest=largest)
        assert (found.values.tolist(), found.indices.tolist()) == ([[1, missing]], [[1, -1]])
