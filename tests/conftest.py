import importlib
import os
from contextlib import nullcontext

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.helpers import KERNELS, on_route

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=400,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("thorough", settings.get_profile("quick"), max_examples=10_000)
settings.load_profile("quick")

ACCELERATOR = os.environ.get("TORCHOPS_TEST_DEVICE", "cuda" if torch.cuda.is_available() else "cpu")
DEVICES = list(dict.fromkeys(["cpu", ACCELERATOR]))
TARGETS = [f"cpu-{name}" for name in KERNELS if name != "default"]
TARGETS += [f"{device}-{name}" for device in DEVICES[1:] for name in ("default", "portable")]

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler logs each start and stop
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # the other cores belong to the other workers


def pytest_addoption(parser):
    parser.addoption(
        "--require-extras",
        action="store_true",
        help="fail, rather than skip, the tests that need the peers or onnx extra",
    )


@pytest.fixture(scope="session")
def extra(request):
    """Imports a module of an optional extra."""
    if request.config.getoption("--require-extras"):
        return importlib.import_module
    return pytest.importorskip


@pytest.fixture(params=DEVICES)
def device(request):
    """Each device, on the route that users get."""
    return request.param


@pytest.fixture(params=TARGETS)
def target(request):
    """Each device with each set of kernels forced. It is the default device for the test."""
    device, route = request.param.split("-")
    with on_route(route), torch.device(device) if device != "cpu" else nullcontext():
        yield device
