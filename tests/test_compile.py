"""``torch.compile``: one graph for all sizes, the same numbers, and catchable errors."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

import torchops
from tests.helpers import for_each, loss, run_python, spoiled, with_gradients
from tests.table import BY_NAME, CASES, STATIC, Inputs

# All different, since PyTorch takes sizes that are equal at first to be equal for good. The last
# would take the tuned route in eager mode.
SIZES = [{"B": 9, "T": 14, "C": 17}, {"B": 20, "T": 8, "C": 11}, {"B": 12, "T": 10, "C": 300}]

INDUCTOR = [
    "batch_gathering",
    "batch_gathering_nd-fill",
    "batch_scattering",
    "global_avg_pool",
    "global_max_pool",
    "global_last_pool",
    "global_std_pool-weights",
    "batch_slice",
    "batch_slice_update_",
    "stack_padded",
]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def function_of(case):
    op, call, in_place = getattr(torchops, case.op), case.call, case.in_place
    return lambda x, *others: call(op, x.clone() if in_place else x, *others)


def check_compiled(case, backend, device):
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(function_of(case), backend=counter, fullgraph=True, dynamic=True)
    for sizes in SIZES:
        tensors = case.make(Inputs(device=device, **sizes))
        assert_close(with_gradients(compiled, tensors), with_gradients(case, tensors))
    assert counter.frame_count == 1


@for_each(STATIC)
def test_one_graph_serves_all_sizes(case, device):
    check_compiled(case, "aot_eager", device)


@for_each([BY_NAME[name] for name in INDUCTOR])
def test_inductor(case, device):
    check_compiled(case, "inductor", device)


@for_each([case for case in CASES if not case.static])
def test_ops_with_dynamic_shapes_compile_with_breaks(case, device):
    tensors = case.make(Inputs(device=device))
    assert_close(torch.compile(function_of(case), backend="aot_eager")(*tensors), case(*tensors))


@for_each([BY_NAME[n] for n in ("batch_gathering", "global_max_pool", "batch_slice")])
def test_compiled_transforms(case):
    function = function_of(case)
    per_sample = torch.vmap(torch.func.grad(lambda *tensors: loss(function(*tensors))))
    compiled = torch.compile(per_sample, backend="aot_eager", fullgraph=True)
    tensors = [torch.stack([tensor, tensor]) for tensor in case.make(Inputs())]
    assert_close(compiled(*tensors), per_sample(*tensors))
    if case.checks:
        with pytest.raises(RuntimeError, match=f"{case.op}: "):
            compiled(*spoiled(tensors, -1))


def test_modules_lists_arrays_and_symbolic_options():
    pool = torchops.nn.GlobalStdPool(dim=-1, empty=torch.nan, correction=0.5)

    def model(x, lengths, fill):
        x = torchops.batch_gathering(x, [[0, 2, -1]], out_of_range="fill", fill_value=fill)
        x = torchops.batch_slice(x, 1, x.shape[2] - 1, dim=2)
        last = torchops.copy_slice_to_element(x, x.shape[0] - 1)
        return pool(x + last, lengths=lengths), torchops.sequence_mask(lengths, x.shape[2])

    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    for sizes in SIZES:
        inputs = Inputs(**sizes)
        arguments = inputs.data(), inputs.index(0, 5, inputs.B).numpy(), inputs.B / 2
        assert_close(compiled(*arguments), model(*arguments), equal_nan=True)


def test_inductor_with_overlap_int64_masks_and_long_sums():
    def model(x, cache, long, mask):
        torchops.copy_contiguous_slices_(x, x, dst_offset=1, count=3)
        torchops.batch_slice_update_(cache, 1, cache[:, :3])
        return torchops.global_avg_pool(long, mask, dim=1)

    x, cache = torch.arange(8).view(2, 4).T, torch.arange(4)[None]
    long, mask = torch.full((2, 10**6), 0.1), torch.ones(2, 10**6, dtype=torch.int64)
    result = torch.compile(model, fullgraph=True)(x, cache, long, mask)
    assert x.tolist() == [[0, 4], [0, 4], [1, 5], [2, 6]]
    assert cache.tolist() == [[0, 0, 1, 2]]
    assert_close(result, torch.full((2,), 0.1), rtol=1e-5, atol=0)


BAD_VALUES = """
import pytest, torch, torchops
from tests.helpers import spoiled
from tests.table import BY_NAME, Inputs

torch.set_num_threads(2)  # a failed bounds check aborts the process only in a parallel loop
for name in ["batch_gathering", "batch_scattering", "batch_slice", "batch_slice_update_"]:
    case, op = BY_NAME[name], getattr(torchops, name)
    compiled = torch.compile(case.call, fullgraph=True)
    good = case.make(Inputs(B=64, T=32, C=256))
    compiled(op, *good)
    for value in (-1, 32):
        before = good[0].clone()
        with pytest.raises(RuntimeError, match=f"^{name}: "):
            compiled(op, *spoiled(good, value))
        assert torch.equal(good[0], before)
print("survived")
"""


def test_a_bad_index_under_inductor_is_a_catchable_error():
    assert "survived" in run_python("-c", BAD_VALUES).stdout
