"""What matters most on an accelerator. Without one, the first test rehearses on the CPU."""

import warnings

import pytest
import torch
from torch.testing import assert_close

import torchops
from tests.helpers import ACCELERATOR, for_each, needs_cuda, run_python, with_gradients
from tests.table import CASES, CHECKING, STATIC, Inputs


@for_each([case for case in CASES if "dtype" not in case.name])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_values_and_gradients_match_the_cpu_s(case, dtype):
    tensors = case.make(Inputs(B=5, T=12, C=40, dtype=dtype))
    expected = with_gradients(case, tensors)
    # The loss is in the same dtype, so its slope differs in the last bit.
    tolerance = {"rtol": 4 * max(torch.finfo(dtype).eps, 1e-5), "check_device": False}
    tolerance["atol"] = 8 * tolerance["rtol"]
    everything = [t.to(ACCELERATOR) for t in tensors]
    from_host = [t.to(ACCELERATOR) if t.is_floating_point() else t for t in tensors]
    for given in (everything, from_host):
        assert_close(with_gradients(case, given), expected, **tolerance)


@needs_cuda
@for_each(STATIC)
def test_cuda_never_synchronises(case):
    tensors = case.make(Inputs(device="cuda"))
    from_host = [t if t.is_floating_point() else t.cpu() for t in tensors]
    expected = with_gradients(case, tensors)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
    try:
        results = [with_gradients(case, tensors), with_gradients(case, from_host)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close(results, [expected] * 2, check_device=case.op != "sequence_mask")


@needs_cuda
@for_each(STATIC)
def test_cuda_graph_capture(case):
    tensors, others = (case.make(Inputs(device="cuda", seed=seed)) for seed in range(2))
    expected, graph = case(*others), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = case(*tensors)
    for tensor, other in zip(tensors, others, strict=True):
        tensor.copy_(other)
    graph.replay()
    assert_close(result, expected)


@needs_cuda
def test_plain_ints_can_be_captured():
    x, graph = torch.ones(2, 4, 3, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = torchops.global_sum_pool(torchops.batch_slice(x, 1, 3), lengths=2)
    x.fill_(2)
    graph.replay()
    assert result.tolist() == [[4] * 3] * 2


@needs_cuda
def test_pinned_indices_may_change_after_the_call():
    x, indices = torch.arange(4, device="cuda"), torch.tensor([1, 2]).pin_memory()
    torch.cuda._sleep(10**8)  # so that a copy would still be waiting
    result = torchops.gathering(x, indices)
    indices.zero_()
    assert result.tolist() == [1, 2]


@needs_cuda
def test_segments_are_pinned_and_moved():
    segments = torchops.Segments.from_ids([1, 0, 1]).pin_memory()
    assert all(leaf.is_pinned() for leaf in torch.utils._pytree.tree_leaves(segments))
    assert segments.to("cuda").positions.tolist() == [0, 0, 1]


@needs_cuda
def test_masks_with_any_true_byte():
    x = torch.randn(3, 5, 4, device="cuda")
    bytes = torch.tensor([[0, 2, 255, 128, 0], [1, 0, 0, 7, 3], [0] * 5], dtype=torch.uint8)
    for name in ("avg", "max", "std", "first", "last", "logsumexp"):
        pool = getattr(torchops, f"global_{name}_pool")
        odd = with_gradients(pool, [x, bytes.view(torch.bool).cuda()])
        assert_close(odd, with_gradients(pool, [x, (bytes != 0).cuda()]))


BAD_VALUE = """
import sys, torch
from tests.helpers import spoiled
from tests.table import BY_NAME, Inputs

case = BY_NAME[sys.argv[1]]
case(*spoiled(case.make(Inputs(device="cuda")), -1))
torch.cuda.synchronize()
"""


@needs_cuda
@for_each(list({case.op: case for case in CHECKING}.values()))
def test_cuda_fails_on_a_bad_value(case):
    # A failed assertion ruins the process's CUDA context.
    done = run_python("-c", BAD_VALUE, case.name, check=False)
    assert done.returncode != 0
    assert "device-side assert" in done.stderr
