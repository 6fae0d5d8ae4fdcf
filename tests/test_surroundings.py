"""Every op inside what PyTorch can put around a call: modes, checkpoints and tracers."""

import functools
import warnings
from contextlib import nullcontext

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import torchops
from tests.helpers import for_each, leaves, listed, loss, producers, run_python, with_gradients
from tests.table import BY_NAME, CASES, DIFFERENTIABLE, Inputs
from torchops.ops._batch_norm import batch_norm

# Large enough for the tuned kernels.
REAL = {"B": 6, "T": 40, "C": 300, "dtype": torch.float32}
aten = torch.ops.aten


@for_each([case for case in CASES if case.in_place])
def test_a_cache_made_in_inference_mode_is_refused_unchanged_outside_it(case):
    first, *others = case.make(Inputs())
    with torch.inference_mode():
        cache = first.clone()
    with pytest.raises(ValueError, match=f"^{case.op}: .*inference_mode"):
        case.call(case.function, cache, *others)
    assert torch.equal(cache, first)


@for_each(DIFFERENTIABLE)
@pytest.mark.real_devices
def test_selective_checkpointing(case, device):
    """The policy saves ``out=`` overloads too: all but the clone that an in-place case edits."""
    contexts = functools.partial(
        create_selective_checkpoint_contexts, lambda _, op, *__, **___: op != aten.clone.default
    )
    tensors = case.make(Inputs(device=device, **REAL))

    def selective(*tensors):
        return checkpoint(case, *tensors, use_reentrant=False, context_fn=contexts)

    assert_close(
        with_gradients(selective, tensors), with_gradients(case, tensors), rtol=1e-4, atol=1e-3
    )


def checkpointed(function):
    return functools.partial(checkpoint, function, use_reentrant=False)


def dense_copy(tensor):
    """Like offloading, it needs an ordinary tensor, and gives back other strides."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


SURROUNDINGS = {
    "saved-tensor hooks": lambda: torch.autograd.graph.saved_tensors_hooks(dense_copy, lambda t: t),
    "sparse checks": torch.sparse.check_sparse_tensor_invariants,
}


@for_each(DIFFERENTIABLE)
@pytest.mark.parametrize("around", [*SURROUNDINGS, "checkpoint", "inference mode"])
@pytest.mark.real_devices
def test_surroundings_at_sizes_that_reach_the_tuned_kernels(case, around, device):
    tensors = case.make(Inputs(device=device, **REAL))
    expected = with_gradients(case, tensors)
    if around == "inference mode":
        with torch.inference_mode():
            frozen = [t.clone() for t in tensors]
            result = case(*frozen)
        assert_close([result, case(*frozen)], [expected[0]] * 2)
        return
    with SURROUNDINGS.get(around, nullcontext)():
        found = with_gradients(checkpointed(case) if around == "checkpoint" else case, tensors)
    assert_close(found, expected, rtol=1e-4, atol=1e-3)


def test_those_sizes_reach_the_kernels_for_segments():
    with producers() as seen:
        for case in DIFFERENTIABLE:
            if "segments" in case.name:
                with_gradients(case, case.make(Inputs(**REAL)))
    assert {("reduce", name) for name in ("embedding_bag", "sparse_mm", "listed_blocks")} <= seen


def test_the_sparse_checks_with_rows_that_are_out_of_order():
    x = Inputs(dtype=torch.float32).data(8, 16, 16, 128).transpose(1, 2)
    mask = Inputs().index(0, 2, 8, 16, 16).bool()
    with torch.sparse.check_sparse_tensor_invariants():
        result = torchops.global_max_pool(x, mask)
    assert torch.equal(result, x.masked_fill(~mask[..., None], -torch.inf).amax((1, 2)))


class LooksAtEveryResult(TorchDispatchMode):
    """Like a search for NaN, which reads each result as an ordinary dense tensor."""

    largest = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for each in listed(result):
            if isinstance(each, torch.Tensor):
                assert each.layout == torch.strided
                self.largest = max(self.largest, each.numel())
        return result


@for_each(DIFFERENTIABLE)
@pytest.mark.real_devices
def test_a_foreign_dispatch_mode_sees_ordinary_tensors(case, device):
    tensors = case.make(Inputs(device=device, **REAL))
    expected = with_gradients(case, tensors)
    with LooksAtEveryResult() as mode:
        results = with_gradients(case, tensors), case(*tensors)
    assert_close(results, (expected, expected[0]), rtol=1e-4, atol=1e-3)
    assert mode.largest <= 4 * max(t.numel() for t in [*tensors, *listed(expected[0])])


def test_pytorch_s_memory_tracker():
    from torch.distributed._tools.mem_tracker import MemTracker

    x = Inputs(16, 256, 256, dtype=torch.float32).data()
    with MemTracker():
        result = torchops.global_max_pool(x, lengths=100)
    assert torch.equal(result, x[:, :100].amax(1))


INVARIANTS = """
from concurrent.futures import ThreadPoolExecutor
import torch, torchops

torch.sparse.check_sparse_tensor_invariants.enable()
x, mask = torch.randn(8, 1024, 16), torch.rand(8, 1024) > 0.5
for layout in (x, x.transpose(0, 1).contiguous().transpose(0, 1)):
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda _: torchops.global_max_pool(layout, mask), range(200)))
    assert torch.equal(results[-1], x.masked_fill(~mask[..., None], -torch.inf).amax(1))
assert torch.sparse.check_sparse_tensor_invariants.is_enabled()
"""


def test_threads_leave_the_sparse_checks_switched_on():
    assert run_python("-c", INVARIANTS).stderr == ""


@for_each(CASES)
def test_symbolic_trace_makes_one_node(case):
    tensors, op = case.make(Inputs()), getattr(torchops, case.op, batch_norm)
    traced = torch.fx.symbolic_trace(
        lambda tensors: case(*tensors), {"tensors": (torch.fx.PH,) * len(tensors)}
    )
    assert [node.target for node in traced.graph.nodes].count(op) == 1
    others = case.make(Inputs(B=5, T=9, seed=1))
    assert_close(traced(others), case(*others))


def test_symbolic_trace_of_modules():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torchops.nn.GlobalStdPool(dim=1))
    x = Inputs(dtype=torch.float32).data()
    assert_close(torch.fx.symbolic_trace(model)(x), model(x))


def jit_trace(function, tensors):
    if not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no jit.trace")
    with warnings.catch_warnings():
        # The tracer warns about every comparison of sizes, such as those in our checks.
        warnings.simplefilter("ignore")
        return torch.jit.trace(function, tuple(tensors), check_trace=False)


@pytest.mark.thorough
@for_each(CASES)
@pytest.mark.parametrize("sizes", [{}, {"B": 1, "T": 3, "C": 1}], ids=["usual", "sizes of 1"])
def test_jit_trace_is_right_unless_it_is_documented_to_refuse(case, sizes):
    def trace():
        return jit_trace(lambda *ts: tuple(listed(case(*ts))), case.make(Inputs(**sizes)))

    if "segments" in case.name or case.name in ("pack_padded", "unstack_padded"):
        with pytest.raises(TypeError, match=r"torch\.jit\.trace"):
            trace()
        return
    traced = trace()
    for other in ({"B": 5, "T": 9, "C": 7}, {"B": 2, "T": 4, "C": 11}):
        tensors = case.make(Inputs(seed=1, **other))
        assert_close(list(traced(*leaves(tensors))), listed(case(*tensors)))


@for_each([BY_NAME[name] for name in ("batch_gathering", "batch_slice", "batch_scattering")])
def test_a_bad_index_still_fails_after_jit_trace(case):
    tensors = case.make(Inputs())
    traced = jit_trace(lambda *ts: loss(case(*ts)), tensors)
    with pytest.raises(RuntimeError):
        traced(*tensors[:-1], tensors[-1] - 100)


def test_jit_trace_follows_a_size_or_refuses_it():
    traced = jit_trace(
        lambda x, n: torchops.sequence_mask(n, x.shape[1]), (torch.ones(1, 3), torch.tensor([2]))
    )
    assert traced(torch.ones(1, 5), torch.tensor([4])).tolist() == [[True] * 4 + [False]]
    for call in (
        lambda x: torchops.batch_slice(x, 0, x.shape[1] - 1),
        lambda x: torchops.sequence_mask(x[0].long()),
        lambda x: torchops.global_sum_pool(x, dim=1, lengths=[x.shape[1]]),
    ):
        with pytest.raises(TypeError, match=r"torch\.jit\.trace"):
            jit_trace(call, (torch.ones(1, 3),))
