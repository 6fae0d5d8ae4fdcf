"""Small tools that several test files use."""

import functools
import inspect
import itertools
import os
import subprocess
import sys
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests import oracle, simulated_device
from tests.table import BY_NAME, Inputs
from torchops._core import kernels, runtime

ROOT = Path(__file__).parents[1]
SIMULATED = simulated_device.DEVICE
ACCELERATOR = os.environ.get("TORCHOPS_TEST_DEVICE", "cuda" if torch.cuda.is_available() else "cpu")
if ACCELERATOR == "cpu":
    ACCELERATOR = SIMULATED
needs_cuda = pytest.mark.skipif(ACCELERATOR != "cuda", reason="needs a CUDA device")


def for_each(cases):
    """Parametrize by case. A test that takes a ``target`` runs on each route that differs there."""

    def decorate(test):
        signature = inspect.signature(test)
        if "target" not in signature.parameters:
            return pytest.mark.parametrize("case", cases, ids=str)(test)

        @functools.wraps(test)
        def on_each_route(case, device, **others):
            for route in distinct_routes(case.name, device):
                print(f"On the route {route}.")  # which pytest shows if the test fails
                with on_target(device, route):
                    test(case=case, target=device, **others)

        renamed = [
            p.replace(name="device") if n == "target" else p
            for n, p in signature.parameters.items()
        ]
        on_each_route.__signature__ = signature.replace(parameters=renamed)
        return pytest.mark.parametrize("case", cases, ids=str)(on_each_route)

    return decorate


def some(name, values, usual, **options):
    """Parametrize, with all values but those named in ``usual`` left to the thorough tier."""
    marked = [pytest.param(v, marks=[pytest.mark.thorough] * (str(v) not in usual)) for v in values]
    return pytest.mark.parametrize(name, marked, ids=str, **options)


def listed(result):
    return list(result) if isinstance(result, (tuple, list)) else [result]


def to_numpy(value):
    """Tensors as arrays of the widest dtype of their kind. Anything else stays."""
    if isinstance(value, list):
        return [to_numpy(each) for each in value]
    if not isinstance(value, torch.Tensor):
        return value
    value = value.detach().cpu()
    if value.is_complex():
        return value.to(torch.complex128).resolve_conj().numpy().copy()
    if value.is_floating_point():
        return value.double().resolve_neg().numpy().copy()
    return (value if value.dtype == torch.bool else value.long()).numpy().copy()


def assert_matches(result, expected):
    """Compare with the oracle's arrays, rounded once, at PyTorch's tolerance for the dtype."""
    assert len(listed(result)) == len(listed(expected))
    for ours, theirs in zip(listed(result), listed(expected), strict=True):
        theirs = torch.from_numpy(np.array(theirs)).to(ours.dtype)
        if ours.dtype.is_floating_point and ours.dtype.itemsize == 1:
            ours, theirs = ours.float(), theirs.float()
        torch.testing.assert_close(ours.detach().cpu(), theirs, equal_nan=True)


def expected(case, tensors):
    return case.call(getattr(oracle, case.op), *to_numpy(list(tensors)))


def leaves(tensors):
    """Fresh copies, of which the floating ones require a gradient."""
    return [
        t.detach().clone().requires_grad_(t.is_floating_point() or t.is_complex()) for t in tensors
    ]


def loss(result):
    """A scalar with a different slope, and some curvature, at each element of a result."""
    total = 0
    for each in listed(result):
        if each.is_floating_point():
            steps = torch.arange(each.numel(), device=each.device).view(each.shape)
            total = total + (each + (steps % 7).to(each.dtype)).square().sum()
    return total


def with_gradients(function, tensors):
    """The result of ``function``, and the gradient of ``loss`` for each floating tensor."""
    tensors = leaves(tensors)
    result = function(*tensors)
    wanted = [t for t in tensors if t.requires_grad]
    is_differentiable = wanted and any(each.is_floating_point() for each in listed(result))
    return result, torch.autograd.grad(loss(result), wanted) if is_differentiable else ()


def edited_in_place(result):
    """Return ``result`` after a write to each of its tensors that leaves their values alone."""
    for tensor in listed(result):
        tensor.mul_(True)
    return result


def compiled_twice(function, **options):
    """``torch.compile``, where each call runs twice and has its results edited in place.

    A graph's first run takes another path through PyTorch than its later ones, and only a later
    one may return a view that cannot be edited.
    """
    compiled = torch.compile(function, **options)

    def run(*arguments, **keywords):
        edited_in_place(compiled(*arguments, **keywords))
        return edited_in_place(compiled(*arguments, **keywords))

    return run


# Under autocast, these give float32 for half precision.
WIDENED = ("sum_pool", "prod_pool", "logsumexp_pool", "cumsum", "cumprod", "softmax", "standardize")


def under_autocast(case, tensors):
    """What ``case`` must give under autocast, worked out without it."""
    op = case.function
    if not case.op.endswith(WIDENED) or "dtype" in case.name or tensors[0].itemsize > 2:
        return case(*tensors)
    return case.call(functools.partial(op, dtype=torch.float32), *tensors)


def spoiled(tensors, value):
    """The same arguments, with ``value`` in the first place of the last one."""
    bad = tensors[-1].clone()
    bad.view(-1)[0] = value
    return (*tensors[:-1], bad)


# Between them these reach every kernel, which tests/core/test_kernels.py checks.
KERNELS = {
    "default": (),
    "portable": ("portable",),
    "listed": (
        "embedding_bag",
        "sparse_mm",
        "index_select",
        "index_copy",
        "pad_sequence",
        "around_mean",
    ),
    "dense": (
        "bmm",
        "lines",
        "scatter",
        "index_put",
        "copy",
        "fused_softmax",
        "native_batch_norm",
        "one_topk",
        "pairs",
        "bitwise",
    ),
    "small": (
        "small_mean",
        "small_extreme",
        "small_end",
        "unmasked",
        "one_buffer",
        "gather",
    ),
    "blocks": (
        "blocks",
        "listed_blocks",
        "bitwise",
        "index_select",
        "pieces",
        "around_mean",
        "label_blocks",
        "scaled_pairs",
        "scaled_cumprod",
    ),
    "at scale": ("device_bags", "device_pieces", "entropy_blocks"),
}
ROUTES = [name for name in KERNELS if name != "at scale"]
DEVICE_ROUTES = ["default", "at scale"]
# Each device with each set of kernels that it has.
TARGETS = [("cpu", route) for route in ROUTES] + [(SIMULATED, route) for route in DEVICE_ROUTES]
if ACCELERATOR == "cuda":
    TARGETS += [("cuda", route) for route in (*DEVICE_ROUTES, "portable")]


@contextmanager
def on_route(name):
    """Force a set of kernels wherever they are correct, and the portable ones elsewhere.

    On "accelerator", CPU tensors take the kernels that read no values. That serves tests that need
    what the simulated device lacks, such as autocast, sparse tensors or the memory profiler.
    """
    with pytest.MonkeyPatch.context() as patch, kernels.forced(*KERNELS.get(name, ())):
        if name == "accelerator":
            patch.setattr(runtime, "_count_dispatch_modes", lambda: 1)
            patch.setattr(
                runtime, "in_dispatch_mode", lambda: torch._C._len_torch_dispatch_stack() > 0
            )
            patch.setattr(runtime, "is_readable", lambda tensor: False)
        yield


def on_device(device):
    """Return a context in which tensors on ``device`` have values, and which yields its name."""
    return simulated_device.simulated() if device == SIMULATED else nullcontext(device)


@contextmanager
def on_target(device, route="default"):
    """Make ``device`` the default device, and force the kernels of ``route``."""
    default_device = nullcontext() if device == "cpu" else torch.device(device)
    with on_route(route), default_device, on_device(device):
        yield device


@functools.cache
def distinct_routes(name, device):
    """The routes whose kernels, for this case, are not just those of an earlier one."""
    case, found = BY_NAME[name], {}
    kinds = {"f": [torch.float32, torch.bfloat16], "c": [torch.complex64], "i": [torch.int64]}
    dtypes = [dtype for kind in case.kinds for dtype in kinds.get(kind, [])]
    for route in [route for on, route in TARGETS if on == device]:
        with on_target(device, route), producers(declined=True) as seen:
            inputs = [case.make(Inputs(dtype=dtype, device=device)) for dtype in dtypes]
            for tensors in inputs:
                case(*tensors)
            for tensors in inputs[:2]:
                with_gradients(case, tensors)
        if route != "at scale" or any(kernel in KERNELS[route] for _, kernel in seen):
            found.setdefault(frozenset(seen), route)
    return list(found.values())


@contextmanager
def producers(declined=False):
    """Yields a set that gets (table, kernel) for each kernel that gives a result, or also each that
    ``declined``."""
    seen = set()

    def watched(table, kernel, run):
        def watcher(*arguments):
            result = run(*arguments)
            if declined or result is not NotImplemented:
                seen.add((table.name, kernel.name))
            return result

        return watcher

    with pytest.MonkeyPatch.context() as patch:
        for table in kernels.TABLES:
            for kernel in (*table.kernels, table.portable):
                patch.setattr(kernel, "run", watched(table, kernel, kernel.run))
        yield seen


@contextmanager
def profiled():
    """Yields a list that gets each operator's event. A dispatch mode would change the route."""
    events = []
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        yield events
    events += profile.kineto_results.events()


def allocations(function):
    """The bytes of each CPU allocation that ``function`` makes."""
    with profiled() as events:
        function()
    return [0] + [e.nbytes() for e in events if e.name() == "[memory]" and e.nbytes() > 0]


def peak(function):
    """The most bytes that ``function`` holds at once on the CPU."""
    with profiled() as events:
        function()
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    return max(itertools.accumulate((change for _, change in changes), initial=0))


class Allocations(TorchDispatchMode):
    """Records the bytes of all storage that operators make, and the operators' names."""

    def __init__(self):
        super().__init__()
        self.sizes, self.operators = [0], set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        def storages(values):
            tensors = [t for v in values for t in listed(v) if isinstance(t, torch.Tensor)]
            dense = [t.untyped_storage() for t in tensors if t.layout == torch.strided]
            return {storage._cdata: storage.nbytes() for storage in dense}

        result = func(*args, **(kwargs or {}))
        old = storages([*args, *(kwargs or {}).values()])
        self.sizes += [size for at, size in storages([result]).items() if at not in old]
        self.operators.add(func.overloadpacket.__name__)
        return result


def run_python(*arguments, check=True, timeout=300):
    done = subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True, timeout=timeout
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def by_autograd(function, x, slope):
    x = x.detach().requires_grad_()
    result = function(x)
    return result, torch.autograd.grad(result, x, slope.to(result.dtype))[0]


def by_func(function, x, slope):
    result, pullback = torch.func.vjp(function, x)
    return result, pullback(slope.to(result.dtype))[0]


both_ways = pytest.mark.parametrize("vjp", [by_autograd, by_func], ids=["autograd", "func"])
