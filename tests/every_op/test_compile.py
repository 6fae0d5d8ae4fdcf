"""``torch.compile``: one graph for all sizes, the same numbers, and catchable errors."""

import ast
import shutil

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchops
from tests.helpers import (
    ROOT,
    compiled_twice,
    edited_in_place,
    for_each,
    loss,
    peak,
    run_python,
    some,
    spoiled,
    with_gradients,
)
from tests.table import BY_NAME, CASES, STATIC, Inputs

pytestmark = pytest.mark.real_devices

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
    "global_max_pool-segments",
    "masked_softmax-segments",
    "gathering_log_softmax-a mask and the entropy",
    "masked_cumsum-segments",
    "masked_cumsum-a discount for each step, and initial",
    "masked_cumprod",
    "masked_topk",
    "masked_standardize",
    "linear_gathering_log_softmax-every option",
    "global_quantile_pool",
    "forward_fill",
]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def function_of(case):
    op, call, in_place = case.function, case.call, case.in_place
    return lambda x, *others: call(op, x.clone() if in_place else x, *others)


def check_compiled(case, backend, device):
    graphs, counts = [], []

    def counting(graph, inputs):
        # Only once it has compiled: Dynamo starts over when it finds that a float is a constant.
        graphs.append(torch._dynamo.lookup_backend(backend)(graph, inputs))
        return graphs[-1]

    compiled = compiled_twice(function_of(case), backend=counting, fullgraph=True, dynamic=True)
    for sizes in SIZES:
        tensors = case.make(Inputs(device=device, **sizes))
        assert_close(with_gradients(compiled, tensors), with_gradients(case, tensors))
        counts.append(len(graphs))
    assert counts[-1] == 1


@some(
    "case",
    STATIC,
    ["batch_gathering", "global_avg_pool", "batch_slice_update_"],
)
def test_one_graph_serves_all_sizes(case, device):
    check_compiled(case, "aot_eager", device)


def test_a_compiled_segment_sum_can_be_edited_in_place_on_every_call():
    segments = torchops.Segments.from_ids(torch.arange(256) % 8)
    pool = compiled_twice(torchops.global_sum_pool, backend="aot_eager", fullgraph=True)
    x = torch.ones(256, 16, requires_grad=True)
    pool(x, segments=segments).relu_().sum().backward()
    assert_close(x.grad, torch.ones_like(x))


@pytest.mark.thorough
@for_each(STATIC)
def test_fixed_sizes_compile_without_a_break(case, device):
    compiled = compiled_twice(function_of(case), backend="eager", fullgraph=True, dynamic=False)
    tensors = case.make(Inputs(device=device))
    assert_close(compiled(*tensors), case(*tensors))


@pytest.mark.thorough
@for_each([BY_NAME[name] for name in INDUCTOR])
def test_inductor(case, device):
    check_compiled(case, "inductor", device)


@pytest.mark.thorough
@for_each([case for case in CASES if not case.static])
def test_ops_with_dynamic_shapes_compile_with_breaks(case, device):
    tensors = case.make(Inputs(device=device))
    assert_close(compiled_twice(function_of(case), backend="aot_eager")(*tensors), case(*tensors))


@for_each([BY_NAME[n] for n in ("batch_gathering", "global_max_pool", "batch_slice")])
def test_compiled_transforms(case):
    function = function_of(case)
    per_sample = torch.vmap(torch.func.grad(lambda *tensors: loss(function(*tensors))))
    compiled = compiled_twice(per_sample, backend="aot_eager", fullgraph=True)
    tensors = [torch.stack([tensor, tensor]) for tensor in case.make(Inputs())]
    assert_close(compiled(*tensors), per_sample(*tensors))
    if case.checks:
        with pytest.raises(RuntimeError, match=f"{case.op}: "):
            compiled(*spoiled(tensors, -1))


@pytest.mark.thorough
def test_modules_lists_arrays_and_symbolic_options():
    pool = torchops.nn.GlobalStdPool(dim=-1, empty=torch.nan, correction=0.5)

    def model(x, lengths, fill):
        x = torchops.batch_gathering(x, [[0, 2, -1]], out_of_range="fill", fill_value=fill)
        x = torchops.batch_slice(x, 1, x.shape[2] - 1, dim=2)
        last = torchops.copy_slice_to_element(x, x.shape[0] - 1)
        return pool(x + last, lengths=lengths), torchops.sequence_mask(lengths, x.shape[2])

    compiled = compiled_twice(model, backend="aot_eager", fullgraph=True, dynamic=True)
    for sizes in SIZES:
        inputs = Inputs(**sizes)
        arguments = inputs.data(), inputs.index(0, 5, inputs.B).numpy(), inputs.B / 2
        assert_close(compiled(*arguments), model(*arguments), equal_nan=True)


@pytest.mark.thorough
@pytest.mark.parametrize("shape", [(2, 10**6), (2, 4000, 32)], ids=str)
def test_inductor_keeps_long_sums_accurate(shape, device):
    def means(x, mask):
        return (
            torchops.global_avg_pool(x, dim=1),
            torchops.global_avg_pool(x, mask, dim=1),
            torchops.global_avg_pool(x, dim=1, weights=mask * 0.3),
            torchops.global_sum_pool(x, mask, dim=1) / shape[1],
        )

    x = torch.full(shape, 0.1, device=device)
    mask = torch.ones(shape[:2], dtype=torch.int64, device=device)
    for mean in compiled_twice(means, fullgraph=True)(x, mask):
        assert_close(mean, x[:, 0], rtol=1e-5, atol=0)


@pytest.mark.thorough
def test_inductor_adds_up_repeated_half_reads_in_float32(device):
    x = torch.ones(1, 2, 4, dtype=torch.bfloat16, device=device, requires_grad=True)
    zeros = torch.zeros(1, 1000, dtype=torch.int64, device=device)
    compiled_twice(torchops.batch_gathering, fullgraph=True)(x, zeros).sum().backward()
    assert x.grad[0, 0].tolist() == [1000] * 4


@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.thorough)]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_one_graph_adds_up_repeated_reads_of_few_or_many_places(dtype, backend, device):
    compiled = compiled_twice(
        torchops.batch_gathering, backend=backend, fullgraph=True, dynamic=True
    )
    inputs = Inputs(dtype=dtype, device=device)
    for call, (size, reads) in enumerate([(9000, 6000), (7, 6000), (6000, 6000), (50, 5)]):
        x, indices = inputs.data(2, size, 8).requires_grad_(), inputs.index(0, 2, 2, reads) * 6
        grad = torch.full((2, reads, 8), 0.1, dtype=dtype, device=device)
        indices[0, 0], grad[0, 0, 0], grad[0, 0, 1] = 3, torch.nan, torch.inf
        with torch.compiler.set_stance("fail_on_recompile" if call else "default"):
            result = compiled(x, indices)
        expanded = indices[..., None].expand_as(grad)
        assert torch.equal(result, x.gather(1, expanded))
        expected = torch.zeros_like(x).double().scatter_add(1, expanded, grad.double()).to(dtype)
        assert_close(torch.autograd.grad(result, x, grad)[0], expected, equal_nan=True)


@pytest.mark.thorough
def test_inductor_keeps_deviations_accurate_and_stores_none_of_them():
    x = Inputs(dtype=torch.float32).data(6, 5000, 32)
    x[0], x[1], x[2], x[3], x[4, 0] = 0.1, x[1] * 1e30, x[2] * 1e-30, x[3] + 1e6, 1e6
    exact = x[:, :4500].double().std(1, correction=0).float()
    x[:, 4500:], mask = torch.nan, (torch.arange(5000) < 4500).expand(6, -1)
    compiled = compiled_twice(torchops.global_std_pool, fullgraph=True, dynamic=False)
    assert_close(compiled(x, mask), exact * (torch.arange(6) > 0)[:, None], rtol=1e-5, atol=0)
    assert peak(lambda: compiled(x, mask)) < x.nbytes / 10


@pytest.mark.thorough
def test_a_compiled_lookup_makes_no_wide_copy_of_its_table():
    table, ids = torch.ones(20_000, 64, requires_grad=True), torch.arange(300) % 7
    compiled = compiled_twice(torchops.gathering, fullgraph=True, dynamic=False)

    def gradient():
        return torch.autograd.grad(compiled(table, ids).sum(), table)[0]

    assert gradient()[:8, 0].tolist() == [43] * 6 + [42, 0]
    assert peak(gradient) < 1.2 * table.nbytes


def test_a_compiled_scatter_gives_the_last_write_the_value_and_both_derivatives():
    def write(updates):
        return torchops.batch_scattering(torch.zeros(1, 3), [[1, 1, 1, 0]], updates)

    def tangent(updates):
        return torch.func.jvp(write, (updates,), (updates,))[1]

    updates = torch.tensor([[5.0, torch.nan, 7.0, 8.0]], requires_grad=True)
    result = compiled_twice(write, backend="aot_eager", fullgraph=True)(updates)
    assert result.tolist() == [[8, 7, 0]]
    assert torch.autograd.grad(result.sum(), updates)[0].tolist() == [[0, 0, 1, 1]]
    compiled_tangent = compiled_twice(tangent, backend="aot_eager", fullgraph=True)
    assert compiled_tangent(updates.detach()).tolist() == [[8, 7, 0]]


@pytest.mark.thorough
@pytest.mark.parametrize("weighted", [False, True])
def test_compiled_gathered_pools_build_no_gathered_tensor(weighted):
    inputs = Inputs(dtype=torch.float32)
    sources, targets = inputs.index(0, 500, 2, 40_000)
    segments = torchops.Segments.from_ids(targets, 500)

    def messages(x, weights=None):
        return torchops.global_avg_pool(x, indices=sources, segments=segments, weights=weights)

    compiled = compiled_twice(messages, fullgraph=True, dynamic=True)
    tensors = [inputs.data(500, 256), inputs.weights(40_000)][: 1 + weighted]
    assert_close(
        with_gradients(compiled, tensors), with_gradients(messages, tensors), rtol=1e-4, atol=1e-4
    )
    assert peak(lambda: with_gradients(compiled, tensors)) < 40_000 * 256 * 4 / 4


# Each writes a part of x over another part of it. The second argument is the tensor 1.
OVERLAPPING = [
    lambda x, one: torchops.batch_slice_update_(x, 1, x[:, :-1]),
    lambda x, one: torchops.batch_slice_update_(x, one, x[:, :-1]),
    lambda x, one: torchops.batch_slice_update_(x.T, one, x.T[:, :-1]),
    lambda x, one: torchops.batch_slice_update_(x, one, x, out_of_range="wrap"),
    lambda x, one: torchops.batch_slice_update_(x, one, x, out_of_range="drop"),
    lambda x, one: torchops.batch_slice_update(x, one, x[:, :-1]),
    lambda x, one: torchops.copy_contiguous_slices_(x, x[:-1], dst_offset=1),
    lambda x, one: torchops.copy_contiguous_slices_(x, x[:-1], dst_offset=one),
    lambda x, one: torchops.copy_contiguous_slices(x, x[:-1], dst_offset=one),
    lambda x, one: torchops.copy_element_to_slice_(x, x[:, 0], 20),
    lambda x, one: torchops.copy_slice_to_element(x, 20, out=x[:, 39]),
    lambda x, one: torchops.batch_scattering_(x, torch.arange(1, 40)[None], x[:, :-1]),
    lambda x, one: torchops.batch_scattering(x, torch.arange(1, 40)[None], x[:, :-1]),
]


@pytest.mark.thorough
@pytest.mark.parametrize("prepare", [lambda x: x, lambda x: x * 2], ids=["input", "temporary"])
def test_inductor_reads_a_source_before_it_writes_over_it(prepare, device):
    def model(batches, one):
        return [write(prepare(x), one) for write, x in zip(OVERLAPPING, batches, strict=True)]

    def run(function):
        # Longer than a vector, which would be read whole before any of it is written.
        batches = [torch.arange(1600, device=device).view(40, 40).clone() for _ in OVERLAPPING]
        return edited_in_place(function(batches, torch.tensor(1, device=device))), batches

    compiled = torch.compile(model, fullgraph=True)
    assert_close([run(compiled), run(compiled)], [run(model)] * 2)


BAD_VALUES = """
import pytest, torch, torchops
from tests.helpers import compiled_twice, spoiled
from tests.table import BY_NAME, Inputs

torch.set_num_threads(2)  # a failed bounds check aborts the process only in a parallel loop
for name in ["batch_gathering", "batch_scattering", "batch_slice", "batch_slice_update_"]:
    case, op = BY_NAME[name], getattr(torchops, name)
    compiled = compiled_twice(case.call, fullgraph=True)
    good = case.make(Inputs(B=64, T=32, C=256))
    compiled(op, *good)
    for value in (-1, 32):
        before = good[0].clone()
        with pytest.raises(RuntimeError, match=f"^{name}: "):
            compiled(op, *spoiled(good, value))
        assert torch.equal(good[0], before)
print("survived")
"""


@pytest.mark.thorough
def test_a_bad_index_under_inductor_is_a_catchable_error():
    assert "survived" in run_python("-c", BAD_VALUES).stdout


@pytest.fixture(params=["ROCm", "setting"])
def assertions_off(request, monkeypatch):
    from torch._inductor import config

    monkeypatch.setattr(torch.version, "hip", "7.0" if request.param == "ROCm" else None)
    with config.patch(assert_indirect_indexing=request.param == "ROCm"):
        yield


@pytest.mark.parametrize("name", ["batch_scattering_", "batch_slice_update_"])
def test_a_bad_write_fails_where_inductor_drops_assertions(name, assertions_off):
    def without_assertions(graph, _):
        for node in graph.graph.find_nodes(op="call_function", target=torch._assert_async):
            graph.graph.erase_node(node)
        graph.recompile()
        return graph

    write = torch.compile(getattr(torchops, name), backend=without_assertions, fullgraph=True)
    cache, new = torch.zeros(1, 3), torch.ones(1, 1)
    shape = (1, 1) if name == "batch_scattering_" else (1,)
    for place in (1, 2):
        write(cache, torch.full(shape, place), new).mul_(2)
    with pytest.raises(RuntimeError, match=f"^{name}: .* is out of range"):
        write(cache, torch.full(shape, 3), new)
    assert cache.tolist() == [[0, 4, 2]]


@pytest.mark.parametrize("name", ["global_sum_pool", "global_avg_pool", "global_max_pool"])
@pytest.mark.parametrize("gathered", [False, True], ids=["segments", "indices"])
def test_the_custom_operators_and_their_gradients(name, gathered):
    inputs = Inputs()
    segments = torchops.Segments.from_ids(inputs.index(-1, 9, 300), 10)
    mask, indices = inputs.mask(1, 300)[0], inputs.index(0, 300, 300) if gathered else None
    options = {"segments": segments, "indices": indices}

    def pool(x, *weights):
        weighted = {"weights": weights[0]} if weights else {}
        return getattr(torchops, name)(x, mask, **options, **weighted)

    compiled = compiled_twice(pool, backend="aot_eager", fullgraph=True, dynamic=False)
    tensors = [inputs.data(300, 16), inputs.weights(300)][: 1 + (name == "global_sum_pool")]
    assert_close(with_gradients(compiled, tensors), with_gradients(pool, tensors))


@pytest.mark.parametrize(
    "name", ["global_var_pool", "global_quantile_pool", "masked_entropy", "masked_standardize"]
)
def test_an_op_inside_and_outside_a_checkpoint_compiles(name):
    """These have float defaults or constants, which Dynamo must not take for inputs."""
    op = getattr(torchops, name)

    def model(x):
        return checkpoint(op, x, use_reentrant=False) + op(2 * x)

    compiled = compiled_twice(model, backend="eager", fullgraph=True, dynamic=True)
    tensors = [Inputs(**SIZES[2]).data()]
    assert_close(with_gradients(compiled, tensors), with_gradients(model, tensors))


SEGMENT_AVERAGE = """
import os, sys
os.environ["TORCHINDUCTOR_CACHE_DIR"] = sys.argv[1] + "/cache"
sys.path.insert(0, sys.argv[1])
import torch, torchops

segments, x = torchops.Segments.from_lengths([256]), torch.ones(256, 16, requires_grad=True)
average = torch.compile(lambda x: torchops.global_avg_pool(x, segments=segments))
for _ in range(2):
    average(x).mul_(0.5).sum().backward()
print(x.grad.sum().item())
"""


@pytest.mark.thorough
def test_an_upgrade_gets_no_old_backward_pass_from_the_disk_cache(tmp_path):
    shutil.copytree(ROOT / "torchops", tmp_path / "torchops")
    assert run_python("-c", SEGMENT_AVERAGE, str(tmp_path)).stdout.strip() == "16.0"
    source = tmp_path / "torchops" / "_groups" / "segmented.py"
    source.write_text(source.read_text().replace("return grad_input,", "return 2 * grad_input,"))
    assert run_python("-c", SEGMENT_AVERAGE, str(tmp_path)).stdout.strip() == "32.0"


def test_no_nested_function_evaluates_a_union_of_types():
    """Its annotations run during the call, and torch 2.9 cannot trace ``Tensor | None``."""

    def functions_in(tree):
        return [n for n in ast.walk(tree) if isinstance(n, ast.FunctionDef) and n is not tree]

    offenders = []
    for path in (ROOT / "torchops").rglob("*.py"):
        source = path.read_text()
        if "from __future__ import annotations" in source:
            continue
        for outer in functions_in(ast.parse(source)):
            for nested in functions_in(outer):
                signature = [*ast.walk(nested.args), *ast.walk(nested.returns)]
                if any(isinstance(node, ast.BitOr) for node in signature):
                    offenders.append(f"{path.name}: {nested.name}")
    assert not offenders
