import importlib
import math
import os
import sys
import time
import zlib

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.helpers import ACCELERATOR, SIMULATED, TARGETS, on_device, on_target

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

START = time.monotonic()

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler logs each start and stop
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # the other cores belong to the other workers


def pytest_addoption(parser):
    parser.addoption(
        "--require-extras",
        action="store_true",
        help="fail, rather than skip, the tests that need the peers or onnx extra",
    )
    parser.addoption(
        "--only-accelerator",
        action="store_true",
        help="run only the tests that use the accelerator",
    )
    parser.addoption(
        "--seconds", type=float, help="skip what is left by then, and print failures as they come"
    )
    parser.addoption("--quick", action="store_true", help="run a fixed sample, in a minute or two")
    parser.addoption(
        "--thin", action="store_true", help="compile and export every op, and a third of its cases"
    )
    parser.addoption("--differential", type=int, default=360, metavar="N", help="seeds to run")


@pytest.hookimpl(trylast=True)  # after -m and -k, which spares the work for what they drop
def pytest_collection_modifyitems(config, items):
    items[:] = [item for item in items if not _is_spare_simulation(item)]
    if config.getoption("--only-accelerator"):
        items[:] = [item for item in items if _uses_accelerator(item)]
    if config.getoption("--quick"):
        items[:] = [item for item in items if _is_quick(item)]
    if config.getoption("--thin"):
        items[:] = [item for item in items if _survives_thinning(item)]


def pytest_runtest_setup(item):
    if time.monotonic() - START > (item.config.getoption("--seconds") or math.inf):
        pytest.skip("out of time")


class _EarlyFailures:
    def pytest_runtest_logreport(self, report):
        if report.failed:
            print(
                f"\nFailed: {report.nodeid}\n{report.longreprtext}", file=sys.__stdout__, flush=True
            )


def pytest_configure(config):
    if config.getoption("--seconds") and not hasattr(config, "workerinput"):
        config.pluginmanager.register(_EarlyFailures())


def _parameters(item):
    return getattr(getattr(item, "callspec", None), "params", {})


def _uses_accelerator(item):
    given = _parameters(item)
    devices = [given[name].split("-")[0] for name in ("device", "target") if name in given]
    return ACCELERATOR in devices if devices else item.path.name == "test_accelerator.py"


def _is_spare_simulation(item):
    """The simulated device is slow, so it runs one in four of the seeded calls at real sizes."""
    parameters = _parameters(item)
    is_seeded = item.path.stem == "test_differential"
    return is_seeded and parameters.get("device") == SIMULATED and parameters["seed"] % 4 != 0


def _is_quick(item):
    """Keep one check of every op, the docs and a fifth of the rest, but no graphs or ranks."""
    if item.path.stem in ("test_compile", "test_export", "test_distributed", "test_peers"):
        return False
    is_whole = item.path.stem == "test_accelerator" or item.path.parent.name == "project"
    return is_whole or zlib.crc32(item.nodeid.encode()) % 5 == 0


_THINNED = (
    "test_one_graph_serves_all_sizes",
    "test_fixed_sizes_compile_without_a_break",
    "test_export",
    "test_onnx",
    "test_jit_trace_is_right_unless_it_is_documented_to_refuse",
)


def _survives_thinning(item):
    """Keep each op's plain case, and a third of its others, in the tests that trace every case."""
    if item.originalname not in _THINNED:
        return True
    case = _parameters(item)["case"]
    return case.name == case.op or zlib.crc32(item.name.encode()) % 3 == 0


@pytest.fixture(scope="session")
def extra(request):
    """Imports a module of an optional extra."""
    if request.config.getoption("--require-extras"):
        return importlib.import_module
    return pytest.importorskip


def pytest_generate_tests(metafunc):
    """Give ``device`` and ``target`` their values, unless the test names its own."""
    targets = TARGETS
    if metafunc.definition.get_closest_marker("real_devices"):
        targets = [(device, route) for device, route in targets if device != SIMULATED]
    values = {
        "device": list(dict.fromkeys(device for device, _ in targets)),
        "target": ["-".join(target) for target in targets],
    }
    marks = list(metafunc.definition.iter_markers("parametrize"))
    for name in values:
        if name in metafunc.fixturenames and not any(name in mark.args[0] for mark in marks):
            metafunc.parametrize(name, values[name], indirect=True)


@pytest.fixture
def device(request):
    """Each device, on the route that users get. The mark ``real_devices`` omits the simulated."""
    with on_device(request.param):
        yield request.param


@pytest.fixture
def target(request):
    """Each device with each set of kernels forced. It is the default device for the test."""
    device, route = request.param.split("-")
    with on_target(device, route):
        yield device
