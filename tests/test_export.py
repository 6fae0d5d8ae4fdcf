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


@pytest.mark.thorough
@for_each(
    [
        BY_NAME[n]
        for n in (
            "batch_gathering",
            "batch_gathering_nd",
            "batch_scattering",
            "batch_slice",
            "batch_slice_update",
        )
    ]
)
def test_onnx_runtime_refuses_an_index_that_it_would_wrap(case, to_onnx):
    run, tensors = to_onnx(case)
    with pytest.raises(Exception, match=r"(?i)out of (range|data bounds)|invalid ind"):
        run(*spoiled(tensors, -1))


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
