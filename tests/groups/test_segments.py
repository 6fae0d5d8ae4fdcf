"""``Segments`` itself, and segment pools on the inputs that go wrong elsewhere."""

import pickle

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader

import torchops
from tests import oracle
from tests.helpers import (
    assert_matches,
    compiled_twice,
    some,
    to_numpy,
    with_gradients,
)
from tests.table import Inputs
from torchops import Segments

POOLS = ["avg", "sum", "max", "min", "var", "std", "first", "last", "logsumexp"]
every_pool = pytest.mark.parametrize("name", [f"global_{name}_pool" for name in POOLS])


def described(segments):
    names = ("lengths", "offsets", "ids", "positions")
    return segments.count, segments.size, *[getattr(segments, name).tolist() for name in names]


def test_what_each_constructor_gives(target):
    expected = (3, 4, [2, 0, 1], [0, 2, 2, 3], [0, 0, 2, -1], [0, 1, 0, -1])
    assert described(Segments.from_lengths(torch.tensor([2, 0, 1]), 4)) == expected
    assert described(Segments.from_offsets(np.array([0, 2, 2, 3], np.int32), 4)) == expected
    assert described(Segments.from_ids([0, 0, 2, None])) == expected
    rows = Segments.from_ids(torch.tensor([[1, -1, 0, 1], [0, 0, 0, -1]]), 3)
    assert rows.positions.tolist() == [[0, -1, 0, 1], [0, 1, 2, -1]]
    assert repr(rows) == "Segments(batch_shape=(2,), count=3, size=4)"
    spans = Segments.from_spans([0, 1, 3], [3, 3, 3], 5)
    assert (spans.count, spans.size, spans.offsets.tolist()) == (3, 5, [0, 3, 5, 5])
    for name in ("ids", "positions"):
        with pytest.raises(ValueError, match="spans"):
            getattr(spans, name)
    for nothing in (Segments.from_ids([]), Segments.from_lengths([]), Segments.from_offsets([0])):
        assert described(nothing) == (0, 0, [], [0], [], [])


@pytest.mark.parametrize(
    ("error", "says", "maker", "arguments"),
    [
        (IndexError, r"ids\[1\] is 2", "ids", ([0, 2], 2)),
        (IndexError, r"ids\[0\] is -100", "ids", ([-100],)),
        (IndexError, "is 9223372036854775807", "ids", ([2**63 - 1], 2)),
        (TypeError, "integers", "ids", ([0.0],)),
        (ValueError, "scalar", "ids", (0,)),
        (ValueError, "512 GiB", "ids", ([2**63 - 1],)),
        (ValueError, "512 GiB", "ids", ([0], 10**12)),
        (ValueError, r"lengths\[1\] is -1", "lengths", ([2, -1],)),
        (ValueError, "memory", "lengths", ([2**62] * 4,)),
        (ValueError, "ends at 3, but size is 2", "lengths", ([2, 1], 2)),
        (ValueError, "512 GiB", "lengths", ([1], 10**12)),
        (ValueError, r"offsets\[0\] is 1", "offsets", ([1, 2],)),
        (ValueError, r"offsets\[2\] is 1", "offsets", ([0, 2, 1],)),
        (ValueError, "empty", "offsets", ([],)),
        (ValueError, "512 GiB", "offsets", ([0, 10**12],)),
        (ValueError, r"ids\[2\] is 1.*mask=.*from_offsets", "position_ids", ([0, 1, 1, 2],)),
        (ValueError, r"ids\[1, 1\] is 1", "position_ids", ([[0, 1, 2], [1, 1, 0]],)),
        (ValueError, r"starts\[0\] is -1", "spans", ([-1], [1], 3)),
        (ValueError, r"ends\[0\] is 1", "spans", ([2], [1], 3)),
        (ValueError, r"ends\[0\] is 4", "spans", ([2], [4], 3)),
        (ValueError, "one shape", "spans", ([0], [1, 1], 3)),
    ],
)
def test_bad_arguments(error, says, maker, arguments):
    with pytest.raises(error, match=rf"^Segments\.from_{maker}: .*{says}"):
        getattr(Segments, f"from_{maker}")(*arguments)


def test_only_a_kept_position_id_other_than_0_may_not_repeat(device):
    def ids(position_ids, mask):
        position_ids, mask = torch.tensor([position_ids, mask], device=device)
        return Segments.from_position_ids(position_ids, mask=mask).ids.tolist()

    assert ids([0, 0, 0, 1], [1, 1, 1, 1]) == [0, 1, 2, 2]
    assert ids([1, 1, 1, 2, 2], [0, 0, 1, 1, 0]) == [-1, -1, 0, 0, -1]
    if device != "cuda":  # where a failed assertion ends the context
        with pytest.raises((ValueError, RuntimeError), match="may repeat"):
            ids([0, 1, 7, 1], [1, 1, 0, 1])


@pytest.mark.parametrize("maker", [Segments.from_ids, Segments.from_lengths, Segments.from_offsets])
def test_nothing_outside_changes_it(maker):
    given = torch.tensor([0, 1, 2])
    segments = maker(given)
    before = described(segments)
    for tensor in (given, segments.ids, segments.lengths, segments.offsets, segments.positions):
        tensor.zero_()
    assert described(segments) == before
    with pytest.raises(AttributeError):
        segments.count = 1


def test_unordered_ids_are_sorted_once(monkeypatch):
    segments, x = Segments.from_ids(torch.arange(5000) % 7), torch.ones(5000, 8)
    expected = torchops.global_sum_pool(x, segments=segments)
    monkeypatch.setattr(torch.Tensor, "argsort", None)
    assert torch.equal(torchops.global_sum_pool(x, segments=segments), expected)
    assert b"numpy" not in pickle.dumps(segments)  # what it derived stays out of its state


def collate(rows):
    return torch.cat(rows), Segments.from_lengths([len(row) for row in rows])


def test_it_survives_a_data_loader_s_workers():
    rows = [torch.ones(n) for n in (1, 3, 2, 4)]
    loader = DataLoader(rows, 2, collate_fn=collate, num_workers=1, multiprocessing_context="spawn")
    assert [torchops.global_sum_pool(x, segments=s).tolist() for x, s in loader] == [[1, 3], [2, 4]]


class Readout(torch.nn.Module):
    def forward(self, x, segments):
        weights = torchops.masked_softmax(x, segments=segments)
        return torchops.global_max_pool(x * weights, segments=segments)


def graphs(size, count):
    inputs = Inputs(seed=size)
    return inputs.data(size, 3), Segments.from_ids(inputs.index(-1, count, size), count)


def test_it_is_an_input_of_one_compiled_graph():
    torch.compiler.reset()
    made = []
    compiled = compiled_twice(
        Readout(),
        backend=lambda graph, _: made.append(graph) or graph,
        fullgraph=True,
        dynamic=True,
    )
    for sizes in ((20, 5), (33, 7), (9, 12)):
        assert_close(compiled(*graphs(*sizes)), Readout()(*graphs(*sizes)))
    assert len(made) == 1


def test_it_is_an_input_of_an_exported_program():
    free = {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(Readout(), graphs(20, 5), dynamic_shapes=(free, [free, free]))
    assert_close(program.module()(*graphs(33, 7)), Readout()(*graphs(33, 7)))


def test_vmap_maps_over_its_batch_dim():
    inputs = Inputs()
    x, starts = inputs.data(), inputs.index(0, 3, 3, 4)
    for segments in (
        Segments.from_ids(inputs.index(-1, 4, 3, 6)),
        Segments.from_spans(starts, starts * 2, 6),
    ):
        mapped = torch.vmap(lambda x, s: torchops.global_std_pool(x, segments=s))(x, segments)
        assert_close(mapped, torchops.global_std_pool(x, segments=segments))


def test_values_that_peers_get_wrong(target):
    def pool(name, values, segments, dtype=torch.float32):
        x = torch.tensor(values, dtype=dtype, requires_grad=True)
        result = getattr(torchops, name)(x, segments=segments)
        return result.tolist(), torch.autograd.grad(result.sum(), x)[0].tolist()

    assert pool("global_max_pool", [-4, -2, -7], [0, 0, 2]) == ([-2, 0, -7], [0, 1, 1])
    assert pool("global_avg_pool", [1, 3], Segments.from_lengths([2, 0])) == ([2, 0], [0.5, 0.5])
    assert pool("global_max_pool", [0, -1], [0, 0]) == ([0], [1, 0])
    assert pool("global_max_pool", [5, 5, 5], [1, 0, 0]) == ([5, 5], [1, 1, 0])
    assert pool("global_sum_pool", [1] * 5000, [0] * 5000, torch.bfloat16)[0] == [4992]
    assert pool("global_avg_pool", [100] * 5000, [0] * 5000, torch.float16)[0] == [100]
    assert pool("global_sum_pool", [1, 2, 4], Segments.from_offsets([0, 3, 3, 3]))[0] == [7, 0, 0]
    assert pool("masked_softmax", [135, 135, torch.nan], [0, 0, -1]) == ([0.5, 0.5, 0], [0] * 3)


@pytest.mark.parametrize(
    "target", ["cpu-default", "cpu-portable", "cpu-blocks", "cpu-listed"], indirect=True
)
def test_a_long_segment_stays_accurate(target):
    x = torch.full((2_000_000, 2), 0.1)
    total = torchops.global_sum_pool(x, segments=Segments.from_lengths([len(x)]))
    assert_close(total, torch.full((1, 2), 200_000.0), rtol=1e-5, atol=0)


@pytest.mark.parametrize("softmax", [torchops.masked_softmax, torchops.masked_log_softmax])
@pytest.mark.parametrize("packed", [False, True])
def test_a_softmax_of_nothing_or_of_minus_infinity(target, softmax, packed):
    x = torch.tensor([[-torch.inf, -torch.inf, 1], [torch.nan] * 3], requires_grad=True)
    segments = [[0, 0, -1], [-1] * 3]
    options = {"segments": segments} if packed else {"lengths": [2, 0]}
    result = softmax(x, **options)
    result.backward(torch.full_like(result, torch.inf))
    fill = 0 if softmax is torchops.masked_softmax else -torch.inf
    assert result.tolist() == softmax(x.detach(), **options).tolist() == [[fill] * 3] * 2
    assert x.grad.tolist() == [[0] * 3] * 2


@every_pool
def test_no_positions(name, target):
    for segments in (Segments.from_ids([], 2), Segments.from_spans([0, 0], [0, 0], 0)):
        x = torch.ones(0, 3, requires_grad=True)
        result = getattr(torchops, name)(x, torch.ones(0), segments=segments, empty=7)
        result.sum().backward()
        assert (result.tolist(), x.grad.shape) == ([[7] * 3] * 2, (0, 3))


@every_pool
@pytest.mark.parametrize("length", [0, 3])
def test_overlapping_spans(name, target, length):
    inputs = Inputs(device=target)
    x, mask, starts = inputs.data(), inputs.mask(), inputs.index(0, 4, 3, 5)
    ends = starts + inputs.index(0, length + 1, 3, 5)
    theirs = oracle.Segments.from_spans(to_numpy(starts), to_numpy(ends), 6)
    assert_matches(
        getattr(torchops, name)(x, mask, segments=Segments.from_spans(starts, ends, 6)),
        getattr(oracle, name)(to_numpy(x), to_numpy(mask), segments=theirs),
    )


def test_spans_are_padded(target):
    batch, _ = torchops.pad_packed(torch.tensor([1, 2, 3]), Segments.from_spans([0, 1], [2, 2], 3))
    assert batch.tolist() == [[1, 2], [2, 0]]


def test_packing_and_padding_undo_each_other(target):
    inputs = Inputs(device=target)
    x, mask = inputs.data(), inputs.mask()
    values, segments = torchops.pack_padded(x, mask)
    assert_close(torchops.pad_packed(values, mask=mask), (x * mask[..., None], mask))
    assert_close(torchops.pack_padded(*torchops.pad_packed(values, segments))[0], values)
    assert_close(
        torchops.global_std_pool(values, segments=segments), torchops.global_std_pool(x, mask)
    )
    assert torch.equal(torchops.pack_padded(x, lengths=[1, 0, 2])[0], x[[0, 2, 2], [0, 0, 1]])
    assert torch.equal(torchops.pack_padded(x)[0], x.flatten(0, 1))


@every_pool
@pytest.mark.real_devices
def test_jagged_tensors(name, device):
    pool, inputs = getattr(torchops, name), Inputs(device=device)
    offsets, x = torch.tensor([0, 2, 2, 7], device=device), inputs.data(7, 3, 4)

    def jagged(x):
        return torch.nested.nested_tensor_from_jagged(x, offsets)

    expected = with_gradients(lambda x: pool(x, segments=Segments.from_offsets(offsets)), [x])
    assert_close(with_gradients(lambda x: pool(jagged(x)), [x]), expected)
    assert_close(pool(jagged(x).transpose(1, 2), dim=2, keepdim=True), expected[0].unsqueeze(2))
    holes = torch.nested.nested_tensor_from_jagged(
        x, offsets, torch.tensor([1, 0, 3], device=device)
    )
    assert_close(pool(holes), pool(x, segments=[0, -1, 2, 2, 2, -1, -1]))


def test_a_jagged_tensor_s_options():
    offsets = torch.tensor([0, 2, 2, 4])
    x, weights = (
        torch.nested.nested_tensor_from_jagged(torch.tensor(each), offsets)
        for each in ([[1.0], [5], [3], [2]], [3.0, 1, 1, 1])
    )
    assert torchops.global_avg_pool(x, weights=weights).tolist() == [[2], [0], [2.5]]
    assert torchops.global_max_pool(x, return_indices=True)[1].tolist() == [[1], [-1], [0]]
    for options in ({"dim": 2}, {"lengths": [1, 0, 1]}, {"mask": [[1, 1]]}):
        with pytest.raises(ValueError, match=r"^global_avg_pool: .*jagged"):
            torchops.global_avg_pool(x, **options)


@some("compiled", [False, True], ["False"])
@pytest.mark.parametrize("name", ["global_avg_pool", "global_max_pool", "masked_softmax"])
def test_segments_made_in_inference_mode(name, compiled):
    makers = [
        lambda: Segments.from_ids(torch.arange(64) % 5),
        lambda: Segments.from_lengths([60, 3], 64),
        lambda: torchops.pack_padded(torch.ones(8, 8))[1],
        lambda: Segments.from_spans([0, 9], [40, 64], 64),
    ]
    op, x = getattr(torchops, name), Inputs().data(64, 64)
    torch.compiler.reset()
    run = compiled_twice(op, backend="aot_eager", fullgraph=True) if compiled else op
    for make in makers[: 3 if name == "masked_softmax" else 4][:: 3 if compiled else 1]:
        with torch.inference_mode():
            frozen = make()
            op(x, segments=frozen)  # so that what they derive is made there too
        assert_close(
            with_gradients(lambda x, given=frozen: run(x, segments=given), [x]),
            with_gradients(lambda x, make=make: op(x, segments=make()), [x]),
        )


def test_a_jagged_input_and_mask_that_were_moved_apart():
    def jagged(values, offsets):
        return torch.nested.nested_tensor_from_jagged(values, torch.tensor(offsets))

    x, mask = torch.tensor([[1.0], [3], [5]]), torch.tensor([True, False, True])
    assert torchops.global_sum_pool(jagged(x, [0, 2, 3]), jagged(mask, [0, 2, 3])).tolist() == [
        [1],
        [5],
    ]
    for offsets in ([0, 1, 3], [0, 3]):
        with pytest.raises(ValueError, match="input's offsets"):
            torchops.global_sum_pool(jagged(x, [0, 2, 3]), jagged(mask, offsets))
    with pytest.raises(TypeError, match=r"values\(\), with Segments.from_offsets"):
        torchops.masked_softmax(jagged(x, [0, 2, 3]))


@pytest.mark.thorough
def test_spans_do_not_compile_again_for_each_size():
    def pool(x, starts, ends):
        return torchops.global_sum_pool(x, segments=Segments.from_spans(starts, ends, x.shape[0]))

    graphs, counts = [], []
    torch.compiler.reset()
    compiled = compiled_twice(pool, backend=lambda g, _: graphs.append(g) or g, dynamic=True)
    for size in (11, 12, 13, 14, 15):
        given = torch.ones(size, 3), torch.tensor([0, 1]), torch.tensor([4, size])
        assert_close(compiled(*given), pool(*given))
        counts.append(len(graphs))
    assert counts[-1] == counts[1]


def test_segments_move_without_a_copy_on_the_host(monkeypatch):
    segments = Segments.from_lengths([2, 1])
    monkeypatch.setattr(torch.Tensor, "clone", None)
    assert segments.to("cpu", non_blocking=True) is segments
    assert segments.to("meta", non_blocking=True).offsets.is_meta
