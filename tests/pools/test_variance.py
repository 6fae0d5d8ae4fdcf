"""Variances, deviations and standardizing at the ends of a dtype's range."""

import math
import runpy

import pytest
import torch
from torch.testing import assert_close

import torchops
from tests.helpers import (
    ACCELERATOR,
    ROOT,
    both_ways,
    by_autograd,
    compiled_twice,
    on_device,
)
from tests.table import Inputs
from torchops import Segments


@pytest.mark.parametrize("pool", [torchops.global_var_pool, torchops.global_std_pool])
def test_a_correction_of_nan_is_refused(pool):
    with pytest.raises(ValueError, match="correction is nan"):
        pool(torch.ones(1, 3, 1), correction=math.nan)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("way", ["compiled", "exported", "vmap", "accelerator"])
def test_a_long_constant_segment_has_no_deviation(way, weighted):
    class Deviation(torch.nn.Module):
        def forward(self, x):
            weights = torch.full_like(x, 0.3, dtype=torch.float32) if weighted else None
            segments = Segments.from_ids(torch.zeros_like(x, dtype=torch.int64), 1)
            return torchops.global_std_pool(x, segments=segments, weights=weights)

    x = torch.full((500_000,), 1.9, dtype=torch.float16)
    torch.compiler.reset()
    ways = {
        "compiled": lambda: compiled_twice(Deviation(), backend="aot_eager", fullgraph=True)(x),
        "exported": lambda: torch.export.export(Deviation(), (x,), strict=False).module()(x),
        "vmap": lambda: torch.vmap(Deviation())(x[None])[0],
        "accelerator": lambda: Deviation()(x.to(ACCELERATOR)),
    }
    with on_device(ACCELERATOR if way == "accelerator" else "cpu"):
        assert ways[way]().tolist() == [0]


@pytest.mark.parametrize("shape", [(2, 30, 4), (8, 300, 64)], ids=str)
def test_the_variance_of_bools(shape, target):
    x, ids = Inputs(*shape, dtype=torch.bool, device=target).data(), [0] * shape[1]
    expected = x.float().var(1, correction=0)
    assert_close(torchops.global_var_pool(x, dtype=torch.float32), expected)
    packed = torchops.global_var_pool(x, dim=1, segments=ids, dtype=torch.float32)
    assert_close(packed[:, 0], expected)


HALVES = [torch.float16, torch.bfloat16]


@both_ways
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_the_gradient_of_half_standardizing_is_rounded_once(dtype, vjp, target):
    inputs = Inputs(dtype=dtype, device=target)
    x, slope = inputs.data(4, 500), inputs.data(4, 500) + 10
    found = vjp(lambda x: torchops.masked_standardize(x, dim=1), x, slope)[1]
    exact = by_autograd(lambda x: torch.layer_norm(x, (500,)), x.double(), slope)[1]
    assert_close(found.double(), exact, rtol=0.51 * torch.finfo(dtype).eps, atol=1e-5)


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


def test_attentive_statistics_in_half_precision():
    example = runpy.run_path(ROOT / "examples" / "attentive_statistics.py")
    features, mask = torch.tensor([[[1.0, 3]]]).half(), torch.ones(1, 2, dtype=torch.bool)
    given = features, mask, lambda _: torch.tensor([[[12.0, 11]]]).half()
    assert_close(example["with_torchops"](*given), example["by_hand"](*given))
