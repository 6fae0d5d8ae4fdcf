"""Bad input gets the right exception, with the op, the values and a fix in its message."""

import re
from functools import partial

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import torchops
from tests.helpers import Allocations, on_route
from tests.table import Inputs

X, ROWS = torch.ones(2, 3, 4), torch.ones(2, 3)
INT8, META = ROWS.to(torch.int8), ROWS.to("meta")
IDS = torch.zeros(2, 3, dtype=torch.int64)
HUGE = 10**12
BAGS = torchops.Segments.from_offsets([0, 2, 4])
LATE = torchops.Segments.from_spans([2], [4], 4)
SPANS = torchops.Segments.from_spans([0], [1], 2)


def bad(error, says, op, *arguments, **options):
    return pytest.param(error, says, op, arguments, options, id=f"{op}-{says}")


BAD_CALLS = [
    bad(TypeError, "torch.as_tensor", "gathering", [1, 2], 0),
    bad(TypeError, "dense", "gathering", ROWS.to_sparse(), 0),
    bad(TypeError, "gathering_where", "gathering", X, [True]),
    bad(TypeError, "64 bits", "gathering", X, [2**70]),
    bad(TypeError, "torch.stack", "gathering", X, list(META.long())),
    bad(ValueError, "ragged", "gathering", X, [[0], [0, 1]]),
    bad(ValueError, "indices is on meta, but input is on cpu", "gathering", X, META.long()),
    bad(IndexError, "dim is 3, but input (2, 3, 4)", "gathering", X, 0, 3),
    bad(IndexError, 'pass out_of_range="fill"', "gathering", torch.tensor([10, 20, 30]), [1, -1]),
    bad(IndexError, "has size 0", "gathering", X[:0], 0, out_of_range="wrap"),
    bad(ValueError, "but is 'drop'", "gathering", X, 0, out_of_range="drop"),
    bad(ValueError, "fill_value is 300", "gathering", INT8, 0, fill_value=300),
    bad(ValueError, "fill_value is 1.5", "gathering", INT8, 0, fill_value=1.5),
    bad(ValueError, "fill_value is nan", "gathering", INT8, 0, fill_value=torch.nan),
    bad(ValueError, "torch.float16 cannot hold", "gathering", X.half(), 0, fill_value=-1e9),
    bad(ValueError, "fill_value is 1j", "gathering", X, 0, fill_value=1j),
    bad(ValueError, "(0,) of input (0, 3, 4) and (2,)", "batch_gathering", X[:0], [0, 0]),
    bad(ValueError, "dim 0 is one of the 1 batch dims", "batch_gathering", X, [0, 0], 0),
    bad(ValueError, "batch_dims is 2", "batch_gathering", X, [0, 0], batch_dims=2),
    bad(ValueError, "hold 3 coordinates", "batch_gathering_nd", X, [[0, 0, 0]]),
    bad(ValueError, "mask (3,)", "gathering_where", X, [1, 0, 1]),
    bad(TypeError, "updates is torch.int8", "batch_scattering", ROWS, [[0]], INT8[:, :1]),
    bad(ValueError, "rank of (2, 1)", "batch_scattering", ROWS, [[0]], ROWS[:, 0]),
    bad(ValueError, "updates is 0.5", "batch_scattering", INT8, [[0]], 0.5),
    bad(ValueError, "but is 'fill'", "batch_scattering", X, [[0]], 0, out_of_range="fill"),
    bad(ValueError, "but is 'mean'", "batch_scattering", X, [[0]], 0, reduce="mean"),
    bad(ValueError, "such as dim=1", "global_avg_pool", ROWS),
    bad(ValueError, "each once", "global_avg_pool", X, dim=(1, -2)),
    bad(ValueError, "pass dim=2", "global_avg_pool", X, torch.ones(2, 4)),
    bad(ValueError, "lengths=", "global_avg_pool", X, [3, 2]),
    bad(ValueError, "mask == 0", "global_avg_pool", X, [[0, 0, -torch.inf]]),
    bad(ValueError, "weights=", "global_avg_pool", X, [[1, 0.5, 0]]),
    bad(ValueError, "both mask and lengths", "global_avg_pool", X, ROWS, lengths=[1, 1]),
    bad(TypeError, "lengths must be integers", "global_avg_pool", X, lengths=[0.54]),
    bad(
        ValueError, "lengths[1] is 4, but must be within 0..3", "global_avg_pool", X, lengths=[1, 4]
    ),
    bad(ValueError, "shape (2, 2)", "global_avg_pool", X, dim=(1, 2), lengths=[1, 1]),
    bad(TypeError, "weights must be floating", "global_avg_pool", X, weights=INT8),
    bad(ValueError, "weights is on meta", "global_avg_pool", X, weights=META),
    bad(ValueError, "row 1 keeps", "global_max_pool", X, lengths=[1, 0], empty="raise"),
    bad(ValueError, "row 0 keeps", "global_var_pool", X, lengths=1, correction=1, empty="raise"),
    bad(ValueError, "empty is inf", "global_max_pool", INT8, dim=1, empty=torch.inf),
    bad(TypeError, "cannot order", "global_min_pool", X.cfloat()),
    *[bad(TypeError, ".float()", f"global_{n}_pool", INT8, dim=1) for n in ("avg", "var", "std")],
    bad(TypeError, ".float()", "global_sum_pool", INT8, dim=1, weights=ROWS),
    bad(ValueError, "lengths[0] is 3", "sequence_mask", [3], 2),
    bad(ValueError, "lengths[0] is -1", "sequence_mask", [-1]),
    bad(ValueError, "shape (1,)", "copy_element_to_slice", ROWS, torch.tensor([7.0]), 0),
    bad(ValueError, "shape (4, 3)", "copy_element_to_slice", X, X[0].T, 0),
    bad(ValueError, "no larger dim", "copy_element_to_larger_slice", X, X[0].T, 0),
    bad(ValueError, "element is on meta", "copy_element_to_slice", ROWS, META[0], 0),
    bad(TypeError, "one integer", "copy_slice_to_element", X, torch.tensor([0])),
    bad(IndexError, "no valid value", "copy_slice_to_element", X[:0], 0),
    bad(IndexError, "dst_offset is 1", "copy_contiguous_slices", X, X, dst_offset=1),
    bad(ValueError, "batch dim", "batch_slice", X, 0, 1, 0),
    bad(ValueError, "starts has shape (3,)", "batch_slice", X, [0, 0, 0], 1),
    bad(ValueError, "one size for each dim", "batch_slice", X, [[0, 0]], 1, (1, 2)),
    bad(ValueError, "at least 0", "batch_slice", X, 0, -1),
    bad(ValueError, "Nothing broadcasts", "batch_slice_update", X, 0, X[:1]),
    bad(ValueError, "ring", "batch_slice_update_", X[:, :2], 0, X, out_of_range="wrap"),
    bad(TypeError, "element 1 is torch.float32", "stack_padded", [INT8, ROWS]),
    bad(ValueError, "element 1 is on meta", "stack_padded", [ROWS, META]),
    bad(ValueError, "element 1 has shape (3, 2)", "stack_padded", [ROWS, ROWS.T]),
    bad(ValueError, "element 1 has shape (2, 3)", "stack_padded", [ROWS[:1], ROWS], size=1),
    bad(ValueError, "is empty", "stack_padded", []),
    bad(ValueError, "needs (2, 4)", "unstack_padded", X, ROWS, 1),
    bad(ValueError, "mask[0]", "unstack_padded", X[:1], torch.eye(3, 4)[None], (0, 1)),
    bad(ValueError, "segments=", "global_avg_pool", torch.ones(1, 6, 1), lengths=[2, 4]),
    bad(ValueError, "shape (1,). For", "global_avg_pool", torch.ones(1, 6, 1), lengths=[2, 4]),
    bad(
        ValueError,
        "(8, 4, 4), or pass mask[None]",
        "global_avg_pool",
        torch.zeros(8, 4, 4),
        torch.ones(4, 4),
        dim=(1, 2),
    ),
    bad(ValueError, "segments=batch", "global_max_pool", ROWS, torch.tensor([0, 1])),
    bad(ValueError, "dim=(0, 1)", "global_avg_pool", ROWS, ROWS),
    bad(IndexError, "pass batch_dims=2", "batch_gathering", X, [[0, 0, 3], [0, 0, 0]]),
    bad(IndexError, "is -7", "batch_gathering", ROWS, [[-100, -7]], ignore_index=-100),
    bad(TypeError, "ignore_index must be one integer", "gathering", X, 0, ignore_index=1.5),
    bad(ValueError, "both segments and lengths", "global_avg_pool", X, lengths=1, segments=[0, 0]),
    bad(ValueError, "keepdim", "global_avg_pool", X, segments=[0, 0], keepdim=True),
    bad(ValueError, "size 3 do not fit dim 0", "global_avg_pool", X, segments=[0, 0, 1]),
    bad(ValueError, "one dim", "global_avg_pool", X, dim=(0, 1), segments=[0, 0]),
    bad(IndexError, "ids[1] is -2", "global_avg_pool", X, segments=[0, -2]),
    bad(ValueError, "segment 0 keeps", "global_max_pool", ROWS, segments=[1, 1], empty="raise"),
    bad(TypeError, "floating torch.dtype", "global_sum_pool", X, dtype=torch.int64),
    bad(TypeError, "complex torch.dtype", "global_avg_pool", X.cfloat(), dtype=torch.float32),
    bad(TypeError, "True or False", "global_max_pool", X, return_indices=1),
    bad(TypeError, "must be floating", "masked_softmax", INT8),
    bad(ValueError, "spans may overlap", "masked_softmax", ROWS, segments=SPANS),
    bad(ValueError, "either segments or mask", "pad_packed", ROWS),
    bad(ValueError, "Nothing is truncated", "pad_packed", ROWS, [0, 0], size=1),
    bad(ValueError, "mask keeps 3", "pad_packed", ROWS, mask=[[1, 1, 1]]),
    bad(ValueError, "only with segments", "pad_packed", ROWS, mask=[[1, 1]], side="left"),
    bad(ValueError, "lengths=", "pack_padded", X, [1, 2]),
    bad(ValueError, "one window dim", "batch_slice_update", X, [[0, 0]], X, (1, 2), lengths=1),
    bad(ValueError, "but is 'reflect'", "batch_slice_update", X, 0, X, out_of_range="reflect"),
    bad(ValueError, "mask[..., None]", "masked_softmax", X, ROWS),
    bad(TypeError, "Pass it as segments=", "global_avg_pool", X, SPANS),
    bad(TypeError, "Number the strings", "global_avg_pool", X, segments=["a", "b"]),
    bad(IndexError, "ignore_index=-100", "batch_gathering", ROWS, [0, -100]),
    bad(ValueError, "append the total", "global_sum_pool", torch.ones(6), segments=BAGS),
    bad(ValueError, "append the total", "pad_packed", torch.ones(6), BAGS),
    bad(ValueError, "size=1", "global_avg_pool", X[:, :0], ROWS[:, :0]),
    bad(IndexError, "ignore_index=-100", "gathering_log_softmax", ROWS, [0, -100]),
    bad(
        IndexError, "labels[1, 0] is 3", "gathering_log_softmax", ROWS, [[-1], [3]], ignore_index=-1
    ),
    bad(IndexError, "0 classes", "gathering_log_softmax", ROWS[:, :0], [0, 0]),
    bad(ValueError, "logits[:, :-1] with labels[:, 1:]", "gathering_log_softmax", X, [[0, 0]] * 2),
    bad(ValueError, "mask has shape (2, 3)", "gathering_log_softmax", ROWS, [0, 0], ROWS),
    bad(ValueError, "temperature is 0", "gathering_log_softmax", ROWS, [0, 0], temperature=0),
    bad(TypeError, "logits must be floating", "gathering_log_softmax", INT8, [0, 0]),
    bad(ValueError, "k must be at least 0", "masked_topk", ROWS, k=-1),
    bad(ValueError, "row 1 keeps", "masked_topk", ROWS, lengths=[3, 1], k=2, empty="raise"),
    bad(TypeError, "dim must be one integer", "masked_topk", X, k=1, dim=(1, 2)),
    bad(ValueError, "within 0..1", "masked_cumsum", ROWS, discount=1.5),
    bad(TypeError, "integers take none", "masked_cumsum", INT8, discount=0.5),
    bad(ValueError, "Give it the shape (2, 3)", "masked_cumsum", ROWS, ROWS.T),
    bad(ValueError, "spans may overlap", "masked_shift", ROWS, by=1, segments=SPANS),
    bad(ValueError, "fill_value is 300", "masked_shift", INT8, by=1, fill_value=300),
    bad(ValueError, "dim=(0, 1)", "masked_standardize", ROWS),
    bad(ValueError, "std_eps is -1.0", "masked_standardize", X, std_eps=-1),
    bad(ValueError, "row 0 has 3 positions", "repad", X, ROWS, size=2),
    bad(
        IndexError, "indices[0, 1] is 2", "global_avg_pool", ROWS, [[1, 1, 0]], indices=[[0, 2, 9]]
    ),
    bad(IndexError, "input has 0 rows", "global_max_pool", ROWS[:0], indices=[[0]]),
    bad(
        IndexError, "indices[3] is 7", "global_sum_pool", ROWS, indices=[9, 9, 0, 7], segments=LATE
    ),
    bad(IndexError, "ignore_index=-1", "batch_scattering", ROWS, [[-1]], 0),
    bad(IndexError, "is -2", "batch_scattering_", ROWS, [[-1, -2]], 0, ignore_index=-1),
    bad(ValueError, "truncate=True", "pad_packed", ROWS, [0, 0], size=1),
    bad(ValueError, "keeps 3 positions, but its", "pack_padded", X, ROWS, segments=[0, 1]),
    bad(ValueError, "do not fit Segments", "pack_padded", X, ROWS.T, segments=BAGS),
    bad(ValueError, "pass the mask", "pack_padded", X, segments=BAGS),
    bad(ValueError, "shape (2, 5, 1)", "batch_slice", X, torch.zeros(2, 5, 2).long(), 1),
    bad(IndexError, "row 1, whose length in dim 1 is 2", "batch_slice", X, 1, 2, lengths=[3, 2]),
    bad(IndexError, '"fill"', "batch_slice", X, 0, 2, lengths=[3, 0], out_of_range="wrap"),
    bad(ValueError, "pass dim=(2, 3)", "global_max_pool", torch.ones(2, 3, 4, 4), (2, 3)),
    bad(ValueError, "pass dim=[-2, -1]", "global_avg_pool", torch.ones(5, 3, 4, 4), [-2, -1]),
    bad(ValueError, "each field apart", "stack_padded", [(ROWS, 0), (ROWS[:1], 1)]),
    bad(ValueError, "each field apart", "stack_padded", [[[1, 2], 0], [[3], 1]]),
    bad(ValueError, "each field apart", "stack_padded", [tuple(X[0, :2]), tuple(ROWS)]),
    bad(TypeError, "each field apart", "stack_padded", [{"x": ROWS, "label": 0}]),
    bad(ValueError, "element 0 is ragged", "stack_padded", [[[1, 2], [3]]]),
    # Arguments in another library's order.
    bad(TypeError, "(input, indices, dim=1). To line", "batch_gathering", ROWS, 1, IDS),
    bad(TypeError, "(input, indices, dim=1). It is like", "gathering", ROWS, 1, [0, 2]),
    bad(TypeError, "(input, indices, updates, dim=1)", "batch_scattering", ROWS, 1, IDS, ROWS),
    bad(TypeError, "(input, indices, updates, dim=-1)", "batch_scattering_", ROWS, -1, IDS, 0.5),
    bad(TypeError, "torch.scatter's order", "batch_scattering", ROWS, 1, IDS, 1),
    bad(TypeError, "look swapped", "batch_scattering", ROWS, ROWS, IDS),
    bad(TypeError, "(input, starts, updates, dim)", "batch_slice_update_", X, X, IDS[:, 0], 2),
    bad(TypeError, "look swapped", "batch_slice_update", IDS, IDS, [0, 0]),
    bad(TypeError, "is torch.int32", "batch_slice_update", IDS, IDS[:, :1], IDS.int(), (1,)),
    bad(TypeError, "(batch, element, index)", "copy_element_to_slice", X, 0, X[0]),
    # Absurd sizes.
    bad(ValueError, "512 GiB or more. Check indices", "gathering", X, range(HUGE)),
    bad(ValueError, "512 GiB or more. Check indices", "gathering", X, np.broadcast_to(0, HUGE)),
    bad(ValueError, "512 GiB or more. Check starts", "batch_slice", X, [range(HUGE**2)], 1),
    bad(ValueError, "512 GiB or more. Check lengths", "global_avg_pool", X, lengths=range(HUGE)),
    bad(ValueError, "512 GiB or more. Check ids", "global_avg_pool", X, segments=range(HUGE)),
    bad(ValueError, "512 GiB or more. Check element 0", "stack_padded", [range(HUGE)]),
    bad(ValueError, "does not fit in memory", "gathering", X, [[0], range(2**60)]),
    bad(TypeError, "must be a list of tensors", "stack_padded", range(HUGE)),
    bad(ValueError, "one size for each dim", "batch_slice", X, 0, range(HUGE**2)),
    bad(IndexError, "dim is 3", "global_avg_pool", X, dim=range(HUGE)),
    bad(ValueError, "512 GiB", "masked_topk", ROWS, k=HUGE),
    bad(ValueError, "512 GiB", "repad", X, ROWS, size=HUGE),
    bad(ValueError, "512 GiB", "global_sum_pool", X, segments=[0, HUGE]),
    bad(ValueError, "512 GiB", "pad_packed", ROWS, [0, 0], size=HUGE),
    bad(IndexError, f"size {HUGE}", "batch_slice", ROWS, [0, 1], HUGE),
    bad(ValueError, "512 GiB", "batch_slice", ROWS, [0, 1], HUGE, out_of_range="fill"),
    bad(ValueError, "512 GiB", "batch_slice", ROWS[:0], 0, HUGE),
    bad(ValueError, "512 GiB", "sequence_mask", [HUGE]),
    bad(ValueError, "512 GiB", "sequence_mask", [], HUGE),
    bad(ValueError, "512 GiB", "stack_padded", [ROWS], size=HUGE),
    bad(ValueError, "512 GiB", "stack_padded", [ROWS], multiple_of=HUGE),
    bad(ValueError, f"is {HUGE}", "global_sum_pool", X, lengths=[1, HUGE]),
    bad(IndexError, f"count is {HUGE}", "copy_contiguous_slices_", X, X, count=HUGE),
]


@pytest.mark.parametrize(("error", "says", "op", "arguments", "options"), BAD_CALLS)
def test_bad_calls(error, says, op, arguments, options):
    with Allocations() as made, pytest.raises(error, match=f"^{op}: .*{re.escape(says)}"):
        getattr(torchops, op)(*arguments, **options)
    assert max(made.sizes) < 1000


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors is in prototype")
def test_strided_nested_tensors():
    nested = torch.nested.nested_tensor([ROWS, ROWS[:1]])
    with pytest.raises(TypeError, match=r"^stack_padded: .*unbind"):
        torchops.stack_padded(nested)
    with pytest.raises(TypeError, match=r"^global_avg_pool: .*nested"):
        torchops.global_avg_pool(nested)


@pytest.mark.parametrize("name", ["avg", "max", "first", "var"])
def test_too_many_wide_segments_are_refused(name):
    with pytest.raises(ValueError, match="512 GiB"):
        getattr(torchops, f"global_{name}_pool")(torch.ones(2, 10**6), segments=[0, 10**6])


def refusal(call, error=ValueError):
    """Return the message with which ``call`` is refused."""
    with pytest.raises(error) as raised:
        call()
    return str(raised.value)


@pytest.mark.parametrize("op", ["batch_gathering", "batch_scattering", "batch_scattering_"])
@pytest.mark.parametrize(("shape", "dim"), [((2, 3, 4), -1), ((2, 3, 4, 5), 2), ((0, 3, 4), 2)])
def test_indices_laid_out_as_for_torch_gather_need_batch_dims(op, shape, dim):
    x, indices = torch.zeros(shape), torch.zeros(*shape[:2], 1, dtype=torch.int64)
    updates = [1.0] * (op != "batch_gathering")
    message = refusal(lambda: getattr(torchops, op)(x, indices, *updates, dim=dim))
    assert re.match(f"{op}: .*batch_dims=2.*batch_dims=1", message)
    assert not x.any()


def test_both_choices_of_batch_dims_give_what_the_message_says():
    x, labels = Inputs().data(2, 3, 4), Inputs().index(0, 4, 2, 3, 1)
    assert_close(torchops.batch_gathering(x, labels, -1, 2), x.gather(-1, labels))
    assert_close(torchops.batch_scattering(x, labels, 7, -1, 2), x.scatter(-1, labels, 7))
    by_rows = torch.stack([row[:, index] for row, index in zip(x, labels, strict=True)])
    assert_close(torchops.batch_gathering(x, labels, -1, 1), by_rows)
    assert_close(torchops.batch_gathering(x, labels[..., 0], -1), by_rows[..., 0])


def additive(*shape, dtype=torch.float32):
    """Return the usual additive mask of a batch with no padding, which is -0.0 throughout."""
    return (1 - torch.ones(shape, dtype=dtype)) * -10000


MASKED_CALLS = {
    "global_avg_pool": lambda op, x, mask: op(x, mask),
    "global_max_pool": lambda op, x, mask: op(x, mask),
    "global_last_pool": lambda op, x, mask: op(x, mask),
    "masked_softmax": lambda op, x, mask: op(x, mask, dim=1),
    "masked_cumsum": lambda op, x, mask: op(x, mask, segments=[0] * x.shape[1], dim=1),
    "gathering_where": lambda op, x, mask: op(x, mask),
    "gathering_log_softmax": lambda op, x, mask: op(x, mask.long(), mask),
    "repad": lambda op, x, mask: op(x, mask),
    "unstack_padded": lambda op, x, mask: op(x, mask),
}


@pytest.mark.parametrize("route", ["default", "small", "accelerator"])
@pytest.mark.parametrize("op", MASKED_CALLS)
def test_an_additive_mask_with_no_padding_is_refused(op, route):
    for length, dtype in [(3, torch.float32), (3, torch.bfloat16), (3000, torch.float16)]:
        x, mask = torch.ones(2, length, 4), additive(2, length, dtype=dtype)
        with on_route(route):
            with pytest.raises(ValueError, match=rf"^{op}: mask\[0, 0\] is -0.0, .*mask == 0"):
                MASKED_CALLS[op](getattr(torchops, op), x, mask)
            MASKED_CALLS[op](getattr(torchops, op), x, mask.abs())


@pytest.mark.parametrize(
    "trace", [torch.func.vmap, partial(torch.compile, backend="aot_eager", fullgraph=True)]
)
def test_a_graph_refuses_an_additive_mask_with_no_padding(trace):
    mean = trace(lambda x, mask: torchops.global_avg_pool(x, mask, dim=-1))
    assert mean(ROWS, ROWS).add_(1).tolist() == [2, 2]
    assert mean(ROWS, 0 * ROWS).add_(1).tolist() == [1, 1]
    assert "mask == 0" in refusal(lambda: mean(ROWS, additive(2, 3)), RuntimeError)


WRAP = 'out_of_range="wrap"'
STEPS = torch.arange(10.0).view(2, 5)
NEGATIVE_POSITIONS = {
    "batch_gathering": (partial(torchops.batch_gathering, STEPS, [-1]), [4, 9]),
    "batch_gathering_nd": (partial(torchops.batch_gathering_nd, STEPS, [[-1]]), [4, 9]),
    "batch_slice": (partial(torchops.batch_slice, STEPS, -3, 2), [[2, 3], [7, 8]]),
    "within lengths": (
        partial(torchops.batch_slice, STEPS, -2, 2, lengths=[5, 3]),
        [[3, 4], [6, 7]],
    ),
    "batch_scattering": (partial(torchops.batch_scattering, ROWS[:1], [-1], 7), [[1, 1, 7]]),
    "update": (partial(torchops.batch_slice_update, ROWS[:1], -2, STEPS[1:, :2]), [[1, 5, 6]]),
    "ragged update": (
        partial(torchops.batch_slice_update, ROWS[:1], -2, STEPS[1:], lengths=1),
        [[1, 5, 1]],
    ),
}


@pytest.mark.parametrize("name", NEGATIVE_POSITIONS)
def test_a_negative_position_is_offered_both_fixes(name):
    call, counted_from_the_end = NEGATIVE_POSITIONS[name]
    message = refusal(call, IndexError)
    assert WRAP in message and re.search('out_of_range="(fill|drop)"', message)
    assert call(out_of_range="wrap").tolist() == counted_from_the_end


def test_only_a_negative_position_is_told_to_count_from_the_end():
    assert WRAP not in refusal(lambda: torchops.batch_gathering(STEPS, [5]), IndexError)
    assert WRAP not in refusal(lambda: torchops.batch_slice(STEPS, 4, 2), IndexError)
    assert "indices % 2" in refusal(
        lambda: torchops.global_sum_pool(STEPS, indices=[[-1]]), IndexError
    )


@pytest.mark.parametrize("lengths", [None, [6]])
def test_the_fix_for_a_write_longer_than_its_ring_fills_the_right_slots(lengths):
    values, one_by_one = torch.arange(1.0, 7)[None], torch.zeros(1, 4)
    for step in range(6):
        one_by_one[0, (1 + step) % 4] = values[0, step]
    write = partial(torchops.batch_slice_update, torch.zeros(1, 4), out_of_range="wrap")
    message = refusal(lambda: write(1, values, lengths=lengths))
    last, advance = map(int, re.search(r"last (\d+) .*advance .* by (\d+)", message).groups())
    assert_close(write(1 + advance, values[:, -last:]), one_by_one)


def test_a_cache_write_is_told_its_dim():
    write = partial(torchops.batch_slice_update_, torch.zeros(2, 3, 8, 4), [0, 5])
    assert refusal(lambda: write(torch.ones(2, 3, 1, 4))).endswith("pass dim=2.")
    assert refusal(lambda: write(torch.ones(2, 3, 4))).endswith("unsqueeze(2) and dim=2.")
    assert re.search(r"dim=\(2, 3\).*expand", refusal(lambda: write(torch.ones(2, 3, 2, 1))))


def test_the_fix_for_slices_between_starts_and_ends():
    starts, ends = torch.tensor([1, 2]), torch.tensor([4, 3])
    for call in (
        lambda: torchops.batch_slice(STEPS, starts, ends),
        lambda: torchops.batch_slice(X, IDS[:, :2], IDS[:, :2] + 1, (1, 2)),
    ):
        assert 'lengths=ends and out_of_range="fill"' in refusal(call)
    windows = torchops.batch_slice(STEPS, starts, 3, lengths=ends, out_of_range="fill")
    assert windows.tolist() == [[1, 2, 3], [7, 0, 0]]


@pytest.mark.parametrize(
    ("call", "shape", "lengths", "dim"),
    [
        (torchops.global_avg_pool, (2, 3, 8), [8, 5], -1),
        (torchops.masked_cumsum, (2, 3, 8), [8, 5], -1),
        (torchops.masked_softmax, (2, 8, 3), [8, 5], 1),
        (torchops.global_max_pool, (2, 3, 6, 8), [[6, 8], [2, 2]], (2, 3)),
        (partial(torchops.batch_slice, starts=0, size=2), (2, 3, 8), [8, 5], -1),
    ],
)
def test_lengths_that_fit_another_dim_name_it(call, shape, lengths, dim):
    x = torch.ones(shape)
    assert f"pass dim={dim}." in refusal(lambda: call(x, lengths=lengths))
    call(x, lengths=lengths, dim=dim)
    message = refusal(lambda: call(x, lengths=torch.tensor(lengths) + 1))
    assert "dim=" not in message and "shorten the lengths" in message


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
