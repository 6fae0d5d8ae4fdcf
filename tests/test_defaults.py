"""Defaults that must not be silently wrong, and advice that must not lead to another model."""

import math
import pickle
import re

import pytest
import torch
from torch.testing import assert_close

import torchops
from tests.helpers import ROOT
from tests.table import Inputs
from torchops import Segments

INF = math.inf


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_log_probabilities_and_entropies_of_half_logits_keep_their_digits(dtype, target):
    logits = Inputs(dtype=dtype, device=target).data(5, 3000)
    log_p = logits.double().log_softmax(1)
    expected = [log_p[:, 7].float(), *[-(log_p.exp() * log_p).sum(1).float()] * 2]
    found = torchops.gathering_log_softmax(logits, [7] * 5, return_entropy=True)
    assert_close([*found, torchops.masked_entropy(logits)], expected)
    assert torchops.gathering_log_softmax(logits, [7] * 5, dtype=dtype).dtype == dtype
    assert torchops.masked_entropy(logits, dtype=dtype).dtype == dtype


@pytest.mark.real_devices
def test_a_half_sum_under_autocast_does_not_overflow(target):
    x = torch.full((1, 8192), -10, dtype=torch.float16)
    with torch.autocast(target, torch.float16):
        assert torchops.global_sum_pool(x, dim=1).item() == -81920
        assert torchops.masked_cumsum(x)[0, -1].item() == -81920
        assert torchops.global_sum_pool(x, dim=1, dtype=torch.float16).item() == -INF
        assert torchops.global_avg_pool(x, dim=1).dtype == torch.float16
    assert torchops.global_sum_pool(x, dim=1).dtype == torch.float16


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


def test_an_empty_log_sum_exp_is_minus_infinity_with_no_gradient(target):
    x = torch.full((2, 3, 1), -5.0, requires_grad=True)
    result = torchops.nn.GlobalLogSumExpPool()(x, lengths=[0, 1])
    result.sum().backward()
    assert (result.tolist(), x.grad[..., 0].tolist()) == ([[-INF], [-5]], [[0, 0, 0], [1, 0, 0]])


@pytest.mark.parametrize("release", ["0.2", "0.3"])
def test_a_stored_log_sum_exp_module_keeps_its_own_empty(release):
    stored = pickle.loads((ROOT / "tests" / "data" / f"modules-{release}.pickle").read_bytes())
    module = stored["GlobalLogSumExpPool"]
    assert module(torch.ones(1, 2, 1), lengths=0).item() == vars(module)["empty"] != -INF


@pytest.mark.parametrize("size", [3, 30_000])
@pytest.mark.parametrize("value", [2, -1, -10_000])
def test_an_integer_mask_holds_only_0_and_1(size, value):
    x, mask = torch.ones(2, size), torch.ones(2, size, dtype=torch.int64)
    mask[1, 2] = value
    for call in (
        lambda: torchops.global_avg_pool(x[..., None], mask),
        lambda: torchops.masked_softmax(x, mask.int()),
        lambda: torchops.masked_cumsum(x, mask.numpy()),
        lambda: torchops.gathering_log_softmax(x[..., None], mask * 0, mask),
        lambda: torchops.gathering_where(x, mask),
        lambda: torchops.pack_padded(x, mask),
        lambda: torchops.repad(x, mask),
        lambda: torchops.unstack_padded(x, mask),
        lambda: Segments.from_position_ids(mask * 0, mask=mask),
    ):
        with pytest.raises(ValueError, match=rf"mask\[1, 2\] is {value}.*segments=.*mask != 0"):
            call()


def test_pairs_of_values_and_indices_have_names():
    x = torch.tensor([[[1.0], [4.0]]])
    for name, index in (("max", 1), ("min", 0), ("first", 0), ("last", 1)):
        for mode in (torch.enable_grad, torch.no_grad):
            with mode():
                found = getattr(torchops, f"global_{name}_pool")(x, return_indices=True)
            assert (found.values.item(), found.indices.item()) == (x[0, index, 0], index)
    assert_close(pickle.loads(pickle.dumps(found)).values, found.values)


def test_the_columns_of_a_window_s_lengths_are_in_the_order_of_dim(target):
    x = torch.arange(1, 13).view(1, 3, 4)
    found = torchops.batch_slice(x, [[0, 0]], (4, 3), (2, 1), lengths=[[3, 1]], out_of_range="fill")
    assert found.tolist() == [[[1, 2, 3, 0], [0] * 4, [0] * 4]]


def test_dim_0_may_be_grouped_with_others(target):
    x = torch.tensor([[1.0, 3], [8, math.nan]])
    assert torchops.global_avg_pool(x, lengths=[2, 1], dim=(0, 1)) == 4
    channels = torch.stack([x, 2 * x], 1)
    assert torchops.global_avg_pool(channels, [[1, 1], [1, 0]], dim=(0, 2)).tolist() == [4, 8]


X = torch.ones(2, 3, 4)


@pytest.mark.parametrize(
    ("error", "says", "call"),
    [
        (TypeError, "dim=", lambda: torchops.global_avg_pool(X, 1)),
        (TypeError, "dim=", lambda: torchops.masked_softmax(X, -1)),
        (ValueError, "Pass dim", lambda: torchops.global_avg_pool(X, torch.ones(2, 1, 4))),
        (ValueError, "Pass dim", lambda: torchops.global_sum_pool(X, weights=X[:, :1])),
        (ValueError, "Pass dim", lambda: torchops.masked_cumsum(X, torch.ones(2, 1, 4))),
        (ValueError, "Pass dim", lambda: torchops.masked_standardize(X, torch.ones(2, 1, 4))),
        (ValueError, "Pass dim=1", lambda: torchops.masked_softmax(X[..., :1], X[..., 0])),
        (
            ValueError,
            "mask[None, None]",
            lambda: torchops.masked_softmax(torch.ones(2, 3, 5, 5), torch.ones(5, 5).tril()),
        ),
        (
            TypeError,
            "done.cumsum(1) - done",
            lambda: torchops.masked_cumsum(X, segments=torch.zeros(2, 3, dtype=torch.bool)),
        ),
    ],
)
def test_a_likely_mistake_gets_advice_that_keeps_the_model(error, says, call):
    with pytest.raises(error, match=re.escape(says)):
        call()
