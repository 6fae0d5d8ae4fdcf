"""How masks, lengths and dims are read."""

import math

import pytest
import torch

import torchops
from torchops import Segments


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


def test_dim_0_may_be_grouped_with_others(target):
    x = torch.tensor([[1.0, 3], [8, math.nan]])
    assert torchops.global_avg_pool(x, lengths=[2, 1], dim=(0, 1)) == 4
    channels = torch.stack([x, 2 * x], 1)
    assert torchops.global_avg_pool(channels, [[1, 1], [1, 0]], dim=(0, 2)).tolist() == [4, 8]
