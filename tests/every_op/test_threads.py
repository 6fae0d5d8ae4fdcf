"""No other thread changes what an op does, and no op changes another thread's state."""

import threading
from contextlib import contextmanager

import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close

import torchops
from tests.helpers import (
    run_python,
    with_gradients,
)
from tests.table import CASES, Inputs
from torchops import Segments
from torchops._core import runtime


@contextmanager
def elsewhere(activity):
    """Holds another thread inside ``activity`` for as long as the block runs."""
    inside, done = threading.Event(), threading.Event()

    def pause():
        inside.set()
        done.wait(120)

    thread = threading.Thread(target=activity, args=(pause,))
    thread.start()
    try:
        assert inside.wait(120)
        yield
    finally:
        done.set()
        thread.join()


def compiling(pause):
    torch.compiler.reset()
    torch.compile(lambda x: x + 1, backend=lambda graph, _: pause() or graph)(torch.ones(1))


def exporting(pause):
    class Model(torch.nn.Module):
        def forward(self, x):
            return pause() or x + 1

    torch.export.export(Model(), (torch.ones(1),), strict=False)


def differentiating_forward(pause):
    with forward_ad.dual_level():
        pause()


@pytest.mark.parametrize("activity", [compiling, exporting, differentiating_forward])
def test_another_thread_changes_nothing(activity):
    x = torch.full((2_000_000,), 0.1)
    calls = [(case, case.make(Inputs(6, 40, 30, dtype=torch.float32))) for case in CASES]
    expected = [with_gradients(*call) for call in calls]
    with elsewhere(activity):
        assert runtime.route(x) == "cpu"
        total = torchops.global_sum_pool(x, segments=Segments.from_lengths([len(x)]))
        with pytest.raises(IndexError, match="is 9"):
            torchops.gathering(torch.ones(3), [9])
        results = [with_gradients(*call) for call in calls]
    assert_close(total, torch.tensor([200_000.0]), rtol=1e-5, atol=0)
    assert_close(results, expected, rtol=0, atol=0)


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
