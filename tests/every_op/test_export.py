"""``torch.export`` and ONNX, run at other sizes than the traced ones."""

import warnings

import numpy as np
import pytest
import torch
from torch.export import Dim
from torch.testing import assert_close

import torchops
from tests.helpers import for_each, listed, some, spoiled, with_gradients
from tests.table import BY_NAME, STATIC, Inputs

pytestmark = pytest.mark.real_devices

TRACED, OTHER = {"B": 9, "T": 14, "C": 17}, {"B": 20, "T": 8, "C": 11}
OUT_OF_RANGE = r"(?i)out of (range|(data )?bounds)|invalid ind"
aten = torch.ops.aten
ONNX = [case for case in STATIC if not case.in_place]


class Model(torch.nn.Module):
    def __init__(self, case):
        super().__init__()
        self.case = case

    def forward(self, tensors):
        return self.case(*tensors)


def make(case, sizes, **options):
    """The case's tensors with int64 masks, as tokenizers give them."""
    return tuple(
        t.long() if t.dtype == torch.bool else t for t in case.make(Inputs(**sizes, **options))
    )


def export(case, longest=32, **options):
    """Export with every size free that differs between the two sets of sizes.

    A scan's are bounded by ``longest``, since it has a step for each power of two that they allow.
    """
    tensors, others = make(case, TRACED, **options), make(case, OTHER, **options)
    bounded = longest and case.op.startswith("masked_cum")
    dims = {size: Dim(name, max=longest) for name, size in TRACED.items()} if bounded else {}
    free = tuple(
        {d: dims.get(size, Dim.DYNAMIC) for d, size in enumerate(t.shape) if size != other.shape[d]}
        for t, other in zip(tensors, others, strict=True)
    )
    return torch.export.export(
        Model(case), (tensors,), dynamic_shapes=(free,), strict=False
    ), others


@some(
    "case",
    STATIC,
    ["batch_gathering", "global_std_pool", "global_max_pool-segments", "batch_slice"],
)
def test_export(case, device):
    program, tensors = export(case, device=device)
    assert "torchops" not in str(program.graph)
    module = program.module()
    assert_close(with_gradients(lambda *ts: module(ts), tensors), with_gradients(case, tensors))
    if case.checks and device == "cpu":
        with pytest.raises(RuntimeError, match=f"{case.op}: "):
            module(spoiled(tensors, -1))


@pytest.mark.parametrize("sign", [1, -1], ids=["max", "min"])
def test_an_exported_extreme_finds_no_position_and_ties_share_its_gradient(sign):
    pool = (torchops.nn.GlobalMaxPool if sign > 0 else torchops.nn.GlobalMinPool)(dim=1)
    x = (sign * torch.tensor([[2.0, 1, 2, torch.nan], [5, 5, 5, 5]])).requires_grad_()
    mask = torch.tensor([[1, 1, 1, 0], [0, 0, 0, 0]])
    program = torch.export.export(pool, (x, mask))
    assert "gather" not in str(program.graph)
    result = program.module()(x, mask)
    assert result.tolist() == [2 * sign, 0]
    assert torch.autograd.grad(result.sum(), x)[0].tolist() == [[0.5, 0, 0.5, 0], [0] * 4]


@pytest.mark.thorough
@for_each([BY_NAME[n] for n in ("masked_cumsum", "masked_cumprod")])
def test_a_scan_exported_with_no_bound_serves_a_long_row(case):
    module = export(case, longest=None)[0].module()
    x, mask = make(case, {"B": 2, "T": 5000, "C": 3})
    assert_close(module((1 + x / 100, mask)), case(1 + x / 100, mask))


@pytest.fixture(scope="module")
def to_onnx(extra):
    runtime = extra("onnxruntime")
    extra("onnxscript")

    def convert(case, dtype=torch.float32):
        program, tensors = export(case, dtype=dtype)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*LeafSpec.* is deprecated")  # inside the exporter
            model = torch.onnx.export(program, dynamo=True, verbose=False).model_proto
        session = runtime.InferenceSession(model.SerializeToString())
        names = [each.name for each in session.get_inputs()]
        return lambda *ts: session.run(
            None, dict(zip(names, map(torch.Tensor.numpy, ts), strict=True))
        ), tensors

    return convert


@pytest.mark.thorough
@for_each(ONNX)
def test_onnx(case, to_onnx):
    run, tensors = to_onnx(case)
    assert_close(
        [torch.from_numpy(np.array(each)) for each in run(*tensors)], listed(case(*tensors))
    )
    for value in (-1, 1000) if case.checks else ():  # ONNX would count -1 from the end
        with pytest.raises(Exception, match=OUT_OF_RANGE):
            run(*spoiled(tensors, value))


def segment_sums(make):
    return lambda x, n: torchops.global_sum_pool(x[0], segments=make(n, len(x[0])))


# Each call takes ones of shape (2, 3), and integers that are first valid and then not.
BAD_POSITIONS = {
    "length": (lambda x, n: torchops.global_avg_pool(x, dim=1, lengths=n), [3, 1], [6, 1]),
    "start within a length": (
        lambda x, n: torchops.batch_slice(x, n, 2, lengths=3 - n),
        [0, 0],
        [0, 1],
    ),
    "ragged write": (lambda x, n: torchops.batch_slice_update(x, n, x, lengths=n), [1, 0], [2, 0]),
    "ring": (
        lambda x, n: torchops.batch_slice_update(x[:, :2], n, x, lengths=n, out_of_range="wrap"),
        [2, 0],
        [3, 0],
    ),
    "row to repad": (lambda x, n: torchops.repad(x, n, size=2)[0], [[1, 0, 1]], [[1, 1, 1]]),
    "mask to pad by": (lambda x, n: torchops.pad_packed(x, mask=n)[0], [[1, 0, 1]], [[1, 1, 1]]),
    "segment id": (segment_sums(torchops.Segments.from_ids), [0, 2, -1], [0, 3, -2]),
    "segment length": (segment_sums(torchops.Segments.from_lengths), [1, 2], [-1, 2]),
    "segment offset": (segment_sums(torchops.Segments.from_offsets), [0, 1, 3], [0, 2, 1]),
    "segment end": (segment_sums(torchops.Segments.from_offsets), [0, 1, 3], [0, 1, 4]),
    "segment to pad": (
        lambda x, n: torchops.pad_packed(x[0], torchops.Segments.from_ids(n, 2), size=2)[0],
        [0, 1, 1],
        [1, 1, 1],
    ),
}


def check_fails_with_no_assertion(name, trace):
    call, good, bad = BAD_POSITIONS[name]
    x, good, bad = torch.ones(2, 3), torch.tensor(good), torch.tensor(bad)
    traced = trace(call, (x, good))
    assert_close(traced(x, good), call(x, good))
    with pytest.raises(Exception, match=OUT_OF_RANGE):
        traced(x, bad)


@pytest.mark.parametrize("name", BAD_POSITIONS)
def test_a_bad_position_fails_in_a_graph_without_its_assertions(name):
    """ONNX drops them in the same way."""

    def without_assertions(call, tensors):
        module = torch.export.export(Model(call), (tensors,), strict=False).module()
        for node in module.graph.find_nodes(op="call_function", target=aten._assert_async.msg):
            module.graph.erase_node(node)
        module.graph.eliminate_dead_code()
        module.recompile()
        return lambda *tensors: module(tensors)

    check_fails_with_no_assertion(name, without_assertions)


@pytest.mark.parametrize("name", [name for name in BAD_POSITIONS if "segment" not in name])
@pytest.mark.filterwarnings("ignore")  # the tracer warns about every comparison of sizes
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no jit.trace")
def test_a_bad_position_fails_after_jit_trace(name):
    check_fails_with_no_assertion(name, torch.jit.trace)


@pytest.mark.thorough
def test_gathering_where_exports_with_a_size_that_depends_on_values(to_onnx):
    case = BY_NAME["gathering_where"]
    run, tensors = to_onnx(case)
    assert_close(torch.from_numpy(run(*tensors)[0]), case(*tensors))


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.int16], ids=str)
@for_each([BY_NAME[n] for n in ("batch_gathering-fill", "global_max_pool", "global_last_pool")])
def test_onnx_with_dtypes_that_its_runtime_cannot_select(case, dtype, to_onnx):
    run, tensors = to_onnx(case, dtype)
    assert_close(torch.from_numpy(run(*tensors)[0]), case(*tensors))


def test_a_stack_of_sizes_that_depend_on_values_exports():
    class Split(torch.nn.Module):
        def forward(self, packed, lengths):
            return torchops.stack_padded(packed.split(lengths.tolist()), size=4)

    x = torch.arange(6.0)
    module = torch.export.export(Split(), (x, torch.tensor([2, 4])), strict=False).module()
    assert_close(module(x, torch.tensor([3, 3])), Split()(x, torch.tensor([3, 3])))
    with pytest.raises(RuntimeError):
        module(x, torch.tensor([5, 1]))


@pytest.mark.parametrize(("longest", "needs_float64"), [(4096, False), (None, True)])
def test_an_exported_segment_mean_is_accurate_at_any_length(longest, needs_float64):
    class Mean(torch.nn.Module):
        def forward(self, x, ids):
            return torchops.global_avg_pool(x, segments=torchops.Segments.from_ids(ids, 2))

    def inputs(size):
        return torch.full((size,), 0.1), torch.zeros(size, dtype=torch.int64)

    length = {0: torch.export.Dim("length", max=longest)}
    program = torch.export.export(Mean(), inputs(9), dynamic_shapes=(length, length))
    assert ("float64" in program.graph_module.code) == needs_float64
    mean = program.module()(*inputs(longest or 2_000_000))
    assert_close(mean, torch.tensor([0.1, 0]), rtol=1e-5 if needs_float64 else 3e-4, atol=0)
