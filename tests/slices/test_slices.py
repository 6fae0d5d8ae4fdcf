"""Copies, windows and padded stacks on the inputs that go wrong elsewhere."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import torchops
from tests.table import Inputs
from torchops import batch_slice, batch_slice_update, batch_slice_update_, stack_padded

WRITERS = {
    "element": lambda dst, row: torchops.copy_element_to_slice_(dst, row, 0),
    "larger": lambda dst, row: torchops.copy_element_to_larger_slice_(dst, row, 0),
    "contiguous": lambda dst, row: torchops.copy_contiguous_slices_(dst, row[None]),
    "window": lambda dst, row: batch_slice_update_(dst, 0, row[None]),
    "out": lambda dst, row: torchops.copy_slice_to_element(row[None], 0, out=dst[0]),
}


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize(
    ("row", "dtype"),
    [(torch.full((65_536,), 300), torch.int8), (torch.tensor([0.5, 1.5]), torch.int64)],
)
def test_nothing_is_cast(writer, row, dtype):
    batch = torch.zeros(1, len(row), dtype=dtype)
    with pytest.raises(TypeError) as error:
        WRITERS[writer](batch, row)
    assert str(dtype) in str(error.value) and str(row.dtype) in str(error.value)
    assert not batch.any()


@pytest.mark.parametrize("writer", WRITERS)
def test_an_expanded_destination_is_refused(writer):
    with pytest.raises(ValueError, match="expanded"):
        WRITERS[writer](torch.zeros(1, 1).expand(1, 3), torch.ones(3))


def test_out_is_written_returned_and_differentiable(device):
    batch = torch.arange(4.0, device=device).view(2, 2).requires_grad_()
    out = torch.zeros(2, device=device)
    assert torchops.copy_slice_to_element(batch, np.int32(1), out=out) is out
    out.sum().backward()
    assert (out.tolist(), batch.grad.tolist()) == ([2, 3], [[0, 0], [1, 1]])


def shift(x, count):
    return torchops.copy_contiguous_slices_(x, x, dst_offset=1, count=count)


def test_overlapping_copies(target):
    for count in (3, torch.tensor(3)):
        assert shift(torch.arange(8).view(2, 4).T, count).tolist() == [
            [0, 4],
            [0, 4],
            [1, 5],
            [2, 6],
        ]
    x = torch.arange(4).view(2, 2)
    assert torchops.copy_element_to_slice_(x, x[:, 0], 1).tolist() == [[0, 1], [0, 2]]
    x = torch.arange(4).view(2, 2)
    assert torchops.copy_slice_to_element(x, 0, out=x[:, 1]).tolist() == [0, 1]
    x = torch.arange(4)[None]
    assert batch_slice_update_(x, 1, x[:, :3]).tolist() == [[0, 0, 1, 2]]
    x = torch.tensor([[1, 0, 0]])
    assert batch_slice_update_(x, x[:, 0], x[:, :2]).tolist() == [[1, 1, 0]]


def test_overlap_between_two_wrappers_of_one_array():
    array = np.arange(10.0)
    torchops.copy_contiguous_slices_(torch.from_numpy(array[2::2]), torch.from_numpy(array[:8:2]))
    assert array[::2].tolist() == [0, 0, 2, 4, 6]


def test_overlapping_copies_are_differentiable(device):
    for count in (2, torch.tensor(2, device=device)):
        x = torch.ones(3, device=device, requires_grad=True)
        shift(x.clone(), count).sum().backward()
        assert x.grad.tolist() == [2, 1, 0]


def test_each_row_has_its_own_window(target):
    x = torch.tensor([[10, 20, 30], [40, 50, 60]])
    assert batch_slice(x, [0, 1], 2).tolist() == [[10, 20], [50, 60]]
    assert batch_slice(x, 1, 2).tolist() == [[20, 30], [50, 60]]
    written = batch_slice_update(torch.zeros(2, 3), [0, 2], torch.tensor([[7.0], [8]]))
    assert written.tolist() == [[7, 0, 0], [0, 0, 8]]


def test_a_window_is_never_moved_to_fit():
    x = torch.zeros(1, 4)
    with pytest.raises(IndexError, match=r"starts\[0\] is 3"):
        batch_slice_update_(x, [3], torch.ones(1, 2))
    assert not x.any()
    assert batch_slice_update_(x, [3], torch.ones(1, 2), out_of_range="drop").tolist() == [
        [0, 0, 0, 1]
    ]


def test_far_starts_do_not_overflow(target):
    x, far = torch.tensor([[1, 2, 3]]), 2**63 - 1
    assert batch_slice(x, far, 2, out_of_range="clamp").tolist() == [[3, 3]]
    assert batch_slice(x, far, 2, out_of_range="wrap").tolist() == [[2, 3]]
    assert batch_slice_update(x, -far, x * 0, out_of_range="drop").tolist() == [[1, 2, 3]]


@pytest.mark.parametrize("policy", ["raise", "wrap"])
def test_window_reads_and_writes_undo_each_other(target, policy):
    inputs = Inputs(device=target)
    x, updates = inputs.data(4, 6, 2, 7), inputs.data(4, 3, 2, 4)
    starts = inputs.index(0, 4, 4, 2) if policy == "raise" else inputs.index(-9, 9, 4, 2)
    options = {"dim": (1, 3), "out_of_range": policy}
    written = batch_slice_update(x, starts, updates, **options)
    assert torch.equal(batch_slice(written, starts, (3, 4), **options), updates)
    old = batch_slice(x, starts, (3, 4), **options)
    assert torch.equal(batch_slice_update(written, starts, old, **options), x)


def test_a_stack_over_two_dims(target):
    elements = [torch.tensor([[1, 2]]), torch.tensor([[3], [4]])]
    batch, mask = stack_padded(elements, (0, 1), size=(2, 3))
    assert batch.tolist() == [[[1, 2, 0], [0, 0, 0]], [[3, 0, 0], [4, 0, 0]]]
    assert torch.equal(mask, batch != 0)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("dim", [(0,), (2,), (0, 2)])
def test_stack_and_unstack_undo_each_other_and_feed_the_pools(target, side, dim):
    inputs = Inputs(device=target)
    shapes = [[n + d if d in dim else 4 for d in range(3)] for n in (3, 1, 5)]
    elements = [inputs.data(*shape) for shape in shapes]
    batch, mask = stack_padded(iter(elements), dim, side=side, multiple_of=4, fill_value=torch.nan)
    torch.testing.assert_close(torchops.unstack_padded(batch, mask, dim), elements, rtol=0, atol=0)
    pooled = torchops.global_avg_pool(batch, mask, dim=[d + 1 for d in dim])
    torch.testing.assert_close(pooled, torch.stack([element.mean(dim) for element in elements]))


def test_a_stack_keeps_every_bit_of_a_large_fill(target):
    for fill in (2**53, 2**53 + 1, -(2**63)):
        batch, _ = stack_padded([torch.tensor([1]), torch.tensor([2, 3])], fill_value=fill)
        assert batch.tolist() == [[1, fill], [2, 3]]


def test_stack_padded_collates_in_workers():
    data = [torch.full((n, 2), float(n)) for n in (1, 3, 2, 4)]
    loader = DataLoader(
        data, 2, collate_fn=stack_padded, num_workers=1, multiprocessing_context="spawn"
    )
    sums = [torchops.global_sum_pool(batch, mask)[:, 0].tolist() for batch, mask in loader]
    assert sums == [[1, 9], [4, 16]]


def test_a_ragged_write_checks_only_what_it_writes(target):
    cache, new = torch.zeros(3, 3, dtype=torch.int64), torch.arange(1, 13).view(3, 4)
    written = batch_slice_update(cache, [2, 99, 0], new, lengths=[1, 0, 3])
    assert written.tolist() == [[0, 0, 1], [0, 0, 0], [9, 10, 11]]
    ring = batch_slice_update(cache, 2, new, out_of_range="wrap", lengths=[2, 0, 3])
    assert ring.tolist() == [[2, 0, 1], [0, 0, 0], [10, 11, 9]]


def test_lists_and_arrays_are_stacked():
    batch, mask = stack_padded([[], [1, 2], np.array([3])])
    assert (batch.tolist(), batch.dtype) == ([[0, 0], [1, 2], [3, 0]], torch.int64)
    assert torch.equal(mask, batch != 0)
    assert stack_padded([[0.5], []])[0].dtype == torch.get_default_dtype()
    assert stack_padded([[[1, 2]], []])[0].tolist() == [[[1, 2]], [[0, 0]]]
    assert stack_padded([[], []])[0].shape == (2, 0)


def test_the_columns_of_a_window_s_lengths_are_in_the_order_of_dim(target):
    x = torch.arange(1, 13).view(1, 3, 4)
    found = torchops.batch_slice(x, [[0, 0]], (4, 3), (2, 1), lengths=[[3, 1]], out_of_range="fill")
    assert found.tolist() == [[[1, 2, 3, 0], [0] * 4, [0] * 4]]
