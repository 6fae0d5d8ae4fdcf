"""Every op under checkpoints, saved-tensor hooks, inference mode and other dispatch modes."""

import functools
from contextlib import nullcontext

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import torchops
from tests.helpers import (
    for_each,
    listed,
    producers,
    with_gradients,
)
from tests.table import CASES, DIFFERENTIABLE, Inputs
from torchops import Segments


@pytest.mark.parametrize("saved", ["max", "sort"])
def test_selective_checkpointing_with_segments_that_have_derived_nothing_yet(saved):
    def model(x, segments):
        batch = torchops.pad_packed(x, segments)[0]
        top = batch.detach().max() if saved == "max" else batch.detach().flatten().sort()[0][-1]
        return (batch - top).exp()

    operators = [torch.ops.aten.max.default, torch.ops.aten.sort.default]
    contexts = functools.partial(create_selective_checkpoint_contexts, operators)
    for segments in (Segments.from_lengths([2, 3]), Segments.from_ids([1, 0, 1, 0, 1])):
        x = torch.arange(1.0, 6, requires_grad=True)
        checkpoint(model, x, segments, use_reentrant=False, context_fn=contexts).sum().backward()
        assert_close(x.grad, (x.detach() - 5).exp())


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
