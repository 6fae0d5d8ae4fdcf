"""Values and gradients at the ends of a dtype's range, and in sums of very many terms."""

import functools
import math
import runpy

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import torchops
from tests.helpers import ACCELERATOR, DEVICE_ROUTES, ROOT, peak
from tests.table import Inputs
from torchops import Segments

INF = math.inf
HALVES = [torch.float16, torch.bfloat16]


def by_autograd(function, x, slope):
    x = x.detach().requires_grad_()
    result = function(x)
    return result, torch.autograd.grad(result, x, slope.to(result.dtype))[0]


def by_func(function, x, slope):
    result, pullback = torch.func.vjp(function, x)
    return result, pullback(slope.to(result.dtype))[0]


both_ways = pytest.mark.parametrize("vjp", [by_autograd, by_func], ids=["autograd", "func"])


@pytest.mark.parametrize("saved", ["max", "sort"])
def test_selective_checkpointing_with_segments_that_have_derived_nothing_yet(saved):
    def model(x, segments):
        batch = torchops.pad_packed(x, segments)[0]
        top = batch.detach().max() if saved == "max" else batch.detach().flatten().sort()[0][-1]
        return (batch - top).exp()

    operators = [torch.ops.aten.max.default, torch.ops.aten.sort.default]
    contexts = functools.partial(create_selective_checkpoint_contexts, operators)
    for segments in (Segments.from_lengths([2, 3]), Segments.from_ids([1, 0, 1, 0, 1])):
        x = torch.arange(1.0, 6, requires_grad=True)
        checkpoint(model, x, segments, use_reentrant=False, context_fn=contexts).sum().backward()
        assert_close(x.grad, (x.detach() - 5).exp())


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
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_the_gradient_of_half_standardizing_is_rounded_once(dtype, vjp, target):
    inputs = Inputs(dtype=dtype, device=target)
    x, slope = inputs.data(4, 500), inputs.data(4, 500) + 10
    found = vjp(lambda x: torchops.masked_standardize(x, dim=1), x, slope)[1]
    exact = by_autograd(lambda x: torch.layer_norm(x, (500,)), x.double(), slope)[1]
    assert_close(found.double(), exact, rtol=0.51 * torch.finfo(dtype).eps, atol=1e-5)


@pytest.mark.parametrize("packed", [False, True])
def test_a_discount_wears_down_the_lowest_value(packed, target):
    x = torch.zeros(2049)
    x[0] = torch.finfo(torch.float32).min
    options = {"segments": [0] * 2049} if packed else {}
    exact = x[0].double() * 0.9 ** torch.arange(2049, dtype=torch.float64)
    found = torchops.masked_cumsum(x, discount=0.9, **options)
    assert_close(found.double(), exact, rtol=1e-5, atol=1e-30)


@both_ways
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("values", "gradient"), [([0, 0] + [2.0] * 200, [0] * 202), ([INF, 2], [2, INF])]
)
def test_the_product_s_gradient_beside_an_overflow(values, gradient, packed, vjp, target):
    options = {"segments": [0] * len(values)} if packed else {"dim": 0, "keepdim": True}
    product = functools.partial(torchops.global_prod_pool, **options)
    assert vjp(product, torch.tensor(values), torch.ones(1))[1].tolist() == gradient


@both_ways
@pytest.mark.parametrize("form", ["plain", "mask", "segments", "weights"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("scale", [1e20, 1e-25, 4e-23, 1e37, 1e-36])
def test_a_deviation_whose_square_leaves_the_dtype(scale, dtype, form, vjp, target):
    x = torch.tensor(
        [[1, -1, 1, -1], [0, 0, 0, 1], [1 / scale, 0, 0, 3 / scale]], dtype=torch.float64
    )
    x, slope = (x * scale).to(dtype), torch.tensor([[1.0, 0, 2, 5]] * 3)
    options = {"mask": [[1] * 4], "segments": [0] * 4, "weights": [[1.0] * 4]}
    options = {"dim": 1} if form == "plain" else {"dim": 1, form: options[form]}
    pairs = [(lambda x: torchops.global_std_pool(x, **options).view(3, 1), slope[:, :1])]
    exact = [lambda x: x.std(1, correction=0, keepdim=True)]
    if form != "weights":
        pairs.append((lambda x: torchops.masked_standardize(x, eps=0, **options), slope))
        exact.append(lambda x: (x - x.mean(1, True)) / exact[0](x))
    for (ours, grad), theirs in zip(pairs, exact, strict=True):
        for mine, other in zip(
            vjp(ours, x, grad), by_autograd(theirs, x.double(), grad), strict=True
        ):
            size = other.detach().abs().amax(1, True)
            assert_close(mine / size, other / size, rtol=0, atol=8 * torch.finfo(dtype).eps)


def test_a_variance_whose_sum_of_squares_overflows(target):
    x = torch.tensor([[1e19, -1e19] * 50])
    assert_close(torchops.global_var_pool(x, dim=1), torch.tensor([1e38]))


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


@both_ways
def test_the_entropy_has_no_gradient_at_a_tiny_temperature(vjp, target):
    def entropy(x):
        return torchops.gathering_log_softmax(x, [2], temperature=1e-38, return_entropy=True)[1]

    result, grad = vjp(entropy, torch.tensor([[1.0, 2, 3]]), torch.ones(1))
    assert (result.tolist(), grad.tolist()) == ([0], [[0, 0, 0]])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("temperature", [1, 0.7])
def test_a_log_probability_has_the_same_bits_in_any_batch(dtype, temperature):
    inputs = Inputs(dtype=dtype)
    logits, labels = inputs.data(50, 5000), inputs.index(0, 5000, 50)
    score = functools.partial(torchops.gathering_log_softmax, temperature=temperature)
    expected, other = score(logits, labels), logits.clone()
    other[-1] += 500
    found = [
        score(other, labels),
        score(logits, labels, return_entropy=True)[0],
        score(logits, labels, torch.arange(50) != 49),
        score(logits.clone().requires_grad_(), labels),
        torch.cat([score(*row) for row in zip(logits.split(1), labels.split(1), strict=True)]),
    ]
    if temperature == 1:
        found.append(logits.float().log_softmax(1)[torch.arange(50), labels])
    assert all(torch.equal(each[:-1], expected[:-1]) for each in found)


def test_attentive_statistics_in_half_precision():
    example = runpy.run_path(ROOT / "examples" / "attentive_statistics.py")
    features, mask = torch.tensor([[[1.0, 3]]]).half(), torch.ones(1, 2, dtype=torch.bool)
    given = features, mask, lambda _: torch.tensor([[[12.0, 11]]]).half()
    assert_close(example["with_torchops"](*given), example["by_hand"](*given))


def test_a_running_sum_with_no_segment(target):
    assert torchops.masked_cumsum(torch.ones(3), segments=[-1, -1, -1]).tolist() == [0, 0, 0]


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


def test_a_narrow_padded_batch_does_not_copy_the_input():
    x, mask = torch.ones(8, 4096, 64), torch.zeros(8, 4096, dtype=torch.bool)
    spans, runs = Segments.from_spans([0, 9], [4, 11], 8 * 4096), Segments.from_lengths([4096] * 8)
    for call in (
        lambda: torchops.pad_packed(x.flatten(0, 1), runs, size=4, truncate=True),
        lambda: torchops.pad_packed(x.flatten(0, 1), spans),
        lambda: torchops.repad(x, mask, size=4),
    ):
        assert peak(call) < x.nbytes / 8


@pytest.mark.parametrize("name", ["sum", "avg", "max"])
def test_backward_into_a_large_table_allocates_one_gradient(name):
    table, inputs = torch.ones(200_000, 16, requires_grad=True), Inputs(dtype=torch.float32)
    weights = {} if name == "max" else {"weights": inputs.weights(10, 10, 16)}
    pool = getattr(torchops, f"global_{name}_pool")
    total = pool(table, indices=inputs.index(0, 200_000, 10, 10), **weights).sum()
    assert peak(total.backward) < 1.1 * table.nbytes


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int64, torch.bool], ids=str)
def test_a_tie_does_not_make_top_k_sort_the_row(dtype, monkeypatch):
    x, sort, lengths = Inputs(dtype=dtype).data(4, 20_000), torch.Tensor.sort, []
    expected = x.sort(dim=1, descending=True, stable=True).indices[:, :50]
    monkeypatch.setattr(
        torch.Tensor, "sort", lambda t, *a, **k: lengths.append(t.shape[-1]) or sort(t, *a, **k)
    )
    assert torch.equal(torchops.masked_topk(x, k=50).indices, expected)
    assert 0 < max(lengths) < 100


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
