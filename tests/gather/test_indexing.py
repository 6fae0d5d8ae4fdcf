"""Gathers and scatters on the inputs that go wrong elsewhere."""

import numpy as np
import pytest
import torch

from tests.table import Inputs
from torchops import (
    batch_gathering,
    batch_gathering_nd,
    batch_scattering,
    batch_scattering_,
    gathering,
)


def test_one_row_of_indices_serves_the_whole_batch(target):
    x = torch.tensor([[1, 2, 3, 4], [10, 20, 30, 40]])
    indices = torch.tensor([[0, 1, 3]], dtype=torch.int32)
    assert batch_gathering(x, indices).tolist() == [[1, 2, 4], [10, 20, 40]]


def test_an_empty_batch_reads_nothing(target):
    assert batch_gathering(torch.ones(0, 1), [0]).shape == (0,)
    assert batch_gathering(torch.ones(0, 0, 5), [[7]]).shape == (0, 1, 5)
    assert gathering(torch.ones(3, 2), []).shape == (0, 2)


@pytest.mark.parametrize("width", [(), (2**16,)], ids=["narrow", "wide"])
def test_a_bad_index_never_reads_another_row(width):
    x = torch.ones(2, 3, *width)
    with pytest.raises(IndexError, match=r"indices\[0, 0\] is 3, but dim 1 of input \(2, 3"):
        batch_gathering(x, [[3], [0]])
    with pytest.raises(IndexError, match=r"indices\[1, 0\] is -1"):
        batch_gathering(x, [[0], [-1]])
    with pytest.raises(IndexError, match=r"indices\[0, 1\] is 3"):
        batch_gathering_nd(x, [[0, 3]], 0)


def test_negative_indices_are_outside(target):
    x = torch.tensor([10.0, 20, 30], requires_grad=True)
    filled = gathering(x, [1, -1], out_of_range="fill")
    assert filled.tolist() == [20, 0]
    assert torch.autograd.grad(filled.sum(), x)[0].tolist() == [0, 1, 0]
    assert gathering(x, [-1, 4], out_of_range="wrap").tolist() == [30, 20]
    assert gathering(x, [-1, 4], out_of_range="clamp").tolist() == [10, 30]


def test_narrow_and_unsigned_indices_are_positions(target):
    x = torch.arange(600).view(3, 200, 1)
    indices = torch.tensor([[1], [0], [199]], dtype=torch.uint8)
    assert batch_gathering(x, indices).flatten().tolist() == [1, 200, 599]
    huge = torch.tensor([2**64 - 1], dtype=torch.uint64)
    assert gathering(x[:, 0, 0], huge, out_of_range="clamp").tolist() == [400]


@pytest.mark.parametrize("width", [1, 3, 128])
def test_repeated_reads_add_up_in_bfloat16(target, width):
    zeros = torch.zeros(1, 1000, dtype=torch.int64)
    reads = [
        lambda x: batch_gathering(x, zeros),
        lambda x: batch_gathering(x, zeros.T),
        lambda x: batch_gathering_nd(x.transpose(1, 2), torch.stack([zeros, zeros], -1)),
    ]
    for read in reads:
        x = torch.ones(1, 2, 2, width, dtype=torch.bfloat16, requires_grad=True)
        result = read(x)
        result.backward(torch.ones_like(result))
        assert x.grad[0, 0, 0].tolist() == [1000] * width


@pytest.mark.parametrize(("size", "width"), [(2, 1), (2, 8), (2**22, 1)])
def test_a_million_half_precision_terms_do_not_drift(device, size, width):
    """In float32, each 1 that is added to 2**24 is lost."""
    terms = torch.ones(1, 2**20 + 1, width, dtype=torch.bfloat16, device=device)
    terms[0, 0] = 2**24
    zeros = torch.zeros(terms.shape[:2], dtype=torch.int64, device=device)
    x = terms.new_zeros(1, size, width).requires_grad_()
    (grad,) = torch.autograd.grad(batch_gathering(x, zeros), x, terms)
    for total in (grad, batch_scattering(x, zeros, terms, reduce="sum")):
        assert total[0, :2, 0].tolist() == [2**24 + 2**20, 0]


@pytest.mark.parametrize("inner", [(8,), (3, 4)])
def test_a_great_many_repeated_reads_add_up(device, inner):
    rng = np.random.default_rng(0)
    indices = rng.integers(1, 49, (2, 2**15))  # the first and the last position are never read
    slope = rng.integers(-9, 10, (2, 2**15, *inner)).astype(np.float32)
    slope[1, 7] = np.nan
    expected = np.zeros((2, 50, *inner), np.float32)
    np.add.at(expected, (np.arange(2)[:, None], indices), slope)

    x = torch.zeros(expected.shape, device=device, requires_grad=True)
    result = batch_gathering(x, indices)
    given = torch.tensor(slope, device=device, requires_grad=True)
    for each in (given, given.mT.contiguous().mT):
        for create_graph in (False, True):
            (grad,) = torch.autograd.grad(result, x, each, True, create_graph)
            np.testing.assert_array_equal(grad.detach().cpu(), expected)
            assert grad.requires_grad == create_graph


def test_scattered_sums_add_up_in_bfloat16(target):
    x = torch.zeros(1, 1, dtype=torch.bfloat16)
    assert batch_scattering(x, [[0] * 1000], 1, reduce="sum").item() == 1000


def test_the_last_write_wins_and_gets_the_gradient(target):
    x, updates = torch.zeros(1, 2, requires_grad=True), torch.tensor([[5.0, 6]], requires_grad=True)
    result = batch_scattering(x, [[1, 1]], updates)
    result.sum().backward()
    assert (result.tolist(), x.grad.tolist(), updates.grad.tolist()) == (
        [[0, 6]],
        [[1, 0]],
        [[0, 1]],
    )


@pytest.mark.parametrize("width", [1, 64])
def test_the_last_write_wins_among_threads(target, width):
    updates = torch.arange(20_000.0)[None, :, None].repeat(1, 1, width)
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        result = batch_scattering(torch.zeros(1, 2, width), torch.arange(20_000)[None] % 2, updates)
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(result, updates[:, -2:])


@pytest.mark.parametrize("rows", [(3, 3), (1, 3), (3, 1)])
@pytest.mark.parametrize(("read", "write"), [("fill", "drop"), ("wrap", "wrap")])
def test_gather_and_scatter_sum_are_adjoint(target, rows, read, write):
    inputs = Inputs(device=target)
    x, indices = inputs.data(rows[0], 2, 5, 4), inputs.index(-2, 7, rows[1], 3, 3)
    gathered = batch_gathering(x, indices, 2, 1, out_of_range=read)
    y = inputs.data(*gathered.shape)
    scattered = batch_scattering(
        torch.zeros_like(x), indices, y, 2, 1, reduce="sum", out_of_range=write
    )
    torch.testing.assert_close((gathered * y).sum(), (x * scattered).sum())


@pytest.mark.parametrize("reduce", [None, "sum", "amax", "amin"])
@pytest.mark.parametrize("scatter", [batch_scattering, batch_scattering_])
def test_a_dropped_nan_gets_no_gradient(target, reduce, scatter):
    value = -1.0 if reduce == "amin" else 1.0
    updates = torch.tensor([[value, torch.nan]], requires_grad=True)
    result = scatter(torch.zeros(1, 3), [[0, -1]], updates, reduce=reduce, out_of_range="drop")
    result.sum().backward()
    assert (result.tolist(), updates.grad.tolist()) == ([[value, 0, 0]], [[1, 0]])


def test_a_scatter_in_place_may_read_its_own_input(target):
    x = torch.tensor([[1, 2, 0]])
    assert batch_scattering_(x, x, x).tolist() == [[0, 1, 2]]


def test_ignore_index_is_one_value_only(target):
    x = torch.tensor([10, 20])
    options = {"ignore_index": -100, "fill_value": 7}
    assert gathering(x, [1, -100, -1], out_of_range="wrap", **options).tolist() == [20, 7, 20]
    assert gathering(x[:0], [-100], **options).tolist() == [7]


@pytest.mark.parametrize("mode", ["reflect", "symmetric"])
@pytest.mark.parametrize("size", [1, 2, 5])
def test_mirrored_reads_match_numpy_at_any_distance(target, mode, size):
    x = torch.arange(size)
    assert gathering(x, range(-23, size + 23), out_of_range=mode).tolist() == (
        np.pad(np.arange(size), 23, mode).tolist()
    )
