"""Sums of very many terms, and half-precision gradients that are rounded once."""

import itertools

import pytest
import torch
from torch.testing import assert_close

import torchops
from tests.helpers import (
    ACCELERATOR,
    DEVICE_ROUTES,
    both_ways,
)
from torchops import Segments


def test_half_precision_gradients_of_repeated_reads_add_up_in_float32(target):
    zeros = torch.zeros(1000, dtype=torch.int64)
    spans = Segments.from_spans(zeros, zeros + 2, 4)
    reads = [
        lambda x: torchops.global_sum_pool(x, segments=spans),
        lambda x: torchops.global_max_pool(x, segments=spans),
        lambda x: torchops.global_first_pool(x, segments=spans),
        lambda x: torchops.global_sum_pool(
            x.new_ones(4), segments=spans, weights=x.view(4, -1)[:, 0]
        ),
        lambda x: torchops.pad_packed(x, spans)[0],
        lambda x: torchops.gathering(x, zeros),
        lambda x: torchops.batch_gathering(x[None], zeros[:, None]),
        lambda x: torchops.batch_slice(x[None], -999, 1000, out_of_range="clamp"),
    ]
    for read, shape in itertools.product(reads, [(4,), (4, 64)]):
        x = torch.ones(shape, dtype=torch.bfloat16)
        by_func = torch.func.grad(lambda x, read=read: read(x).sum())(x)
        (by_autograd,) = torch.autograd.grad(read(x.requires_grad_()).sum(), x)
        assert by_func.flatten()[0] == by_autograd.flatten()[0] == 1000


HALVES = [torch.float16, torch.bfloat16]


@both_ways
@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("name", ["avg", "var", "std"])
@pytest.mark.parametrize("packed", [False, True])
def test_the_gradient_of_half_weights_is_rounded_once(name, dtype, packed, vjp, target):
    x, pool = torch.tensor([100.0, 101, 102])[:, None].expand(3, 64), f"global_{name}_pool"
    options = {"segments": [0, 0, 0]} if packed else {"dim": 0, "keepdim": True}

    def pooled(weights):
        return getattr(torchops, pool)(x.to(weights.dtype), weights=weights, **options)

    found = vjp(pooled, torch.ones(3, dtype=dtype), torch.ones(1, 64))[1]
    curved = torch.tensor([64, -128, 64]) / 9
    expected = {
        "avg": torch.tensor([-64, 0, 64]) / 3,
        "var": curved,
        "std": curved / (8 / 3) ** 0.5,
    }
    assert_close(found.float(), expected[name], rtol=torch.finfo(dtype).eps, atol=1e-3)


@both_ways
def test_millions_of_terms_on_one_place(vjp, target):
    terms, index = torch.full((2_000_000,), 0.1), torch.zeros(2_000_000, dtype=torch.int64)
    totals = [
        torchops.batch_scattering(torch.zeros(2), index, terms, 0, 0, reduce="sum"),
        torchops.batch_scattering_(torch.zeros(2), index, terms, 0, 0, reduce="sum"),
        torchops.global_sum_pool(terms, segments=Segments.from_ids(index, 2)),
        vjp(lambda x: torchops.gathering(x, index), torch.zeros(2), terms)[1],
        vjp(Segments.from_ids(index, 2).broadcast, torch.zeros(2), terms)[1],
    ]
    assert_close(totals, [torch.tensor([200_000.0, 0])] * len(totals), rtol=1e-5, atol=0)


@pytest.mark.parametrize("target", [f"{ACCELERATOR}-{r}" for r in DEVICE_ROUTES], indirect=True)
def test_long_segment_sums_on_an_accelerator(target):
    """With bags, these take three levels of runs."""
    lengths = torch.tensor([0, 1, 128, 0, 129, 2_000_000, 5, 0])
    ids = torch.cat([torch.repeat_interleave(lengths), torch.full((9,), -1)])
    segments = torchops.Segments.from_ids(ids[torch.randperm(len(ids))], len(lengths))
    x = torch.where(segments.ids >= 0, 0.1, torch.nan)[:, None]
    table = torch.tensor([[0.1], [torch.nan]], requires_grad=True)
    gathered = torchops.global_sum_pool(table, indices=x[:, 0].isnan().long(), segments=segments)
    for sums in (torchops.global_sum_pool(x, segments=segments), gathered):
        assert_close(sums[:, 0], lengths * 0.1, rtol=1e-5, atol=0)
    gathered.backward(torch.full_like(gathered, 0.1))
    assert_close(table.grad[:, 0], torch.tensor([int(lengths.sum()) * 0.1, 0]), rtol=1e-5, atol=0)
