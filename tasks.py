"""Run one of the project's tasks.

Most tasks first install what they need into the virtual environment `.venv`, with the torch that
development is pinned to. `gpu` uses the Python that runs this script, and so does `quickstart` if
that Python has torch. Arguments after the task go to the tool that the task runs.
`python tasks.py TASK --help` describes a task, and installs nothing.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent
PINNED_TORCH = "torch==2.13.0"
OLDEST_MINOR = 9  # of torch 2
XLA_VERSION = "2.9.0"  # torch_xla needs the torch of its own version
H100_TORCH = "torch==2.16.0"  # benchmarks/h100_compiler.py uses its private names
PYTEST = ("pytest", "-q", "-n", "2", "--dist", "worksteal")
SHORT_CHECK = (
    "tests/every_op/test_accelerator.py",
    "tests/project/test_docs.py",
    "tests/every_op/test_compile.py",
)
README_EXAMPLES = """
import doctest, pathlib, sys
text = pathlib.Path("README.md").read_text().replace("```", "\\n")
test = doctest.DocTestParser().get_doctest(text, {}, "README.md", None, 0)
result = doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE).run(test)
sys.exit(result.failed or not result.attempted)
"""
DISTRIBUTED_EXAMPLES = ["sharded_training", "fsdp_training", "synchronized_batch_norm"]
OFFLINE_EXAMPLES = [
    "quickstart",
    "dlrm_interaction",
    "masked_autoencoder",
    "attentive_statistics",
    "graph_attention",
    "graph_convolution",
    "edge_convolution",
    "mixture_of_experts",
    "fine_tuning_loss",
    "policy_optimization",
    "speech_encoder",
    *DISTRIBUTED_EXAMPLES,
]
TORCHRUN = ("-m", "torch.distributed.run", "--nproc-per-node", "2")
# A step that prints nothing by itself is reported to be running this often.
PROGRESS_SECONDS = 15
# This script prints torch's version if numpy is there too. It imports neither, so it is quick.
TORCH_VERSION = "from importlib.metadata import version; version('numpy'); print(version('torch'))"
# These tasks pass their arguments to a module that has a --help of its own.
MODULES = {
    "test": "pytest",
    "bench": "benchmarks",
    "gpu": "benchmarks.accelerator",
    "h100": "benchmarks.h100",
    "sweep": "benchmarks.sweep",
    "race": "benchmarks.race",
    "report": "benchmarks.report",
}


def run(*command: str | Path) -> None:
    """Run a command in the project's folder, and exit with its status if it fails."""
    status = subprocess.run(command, cwd=ROOT).returncode
    if status:
        sys.exit(status)


def run_with_progress(step: str, *command: str | Path) -> None:
    """Run a quiet command as ``run`` does. Announce ``step``, and report while it goes on."""
    print(f"{step} ...", flush=True)
    start = time.monotonic()
    with subprocess.Popen(command, cwd=ROOT) as process:
        while process.returncode is None:
            try:
                process.wait(PROGRESS_SECONDS)
            except subprocess.TimeoutExpired:
                print(f"  still working after {time.monotonic() - start:.0f} seconds", flush=True)
    if process.returncode:
        sys.exit(process.returncode)


def python_in(folder: str) -> Path:
    """Return where a virtual environment in ``folder`` has its Python."""
    return ROOT / folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def interpreter(folder: str) -> Path:
    """Return the Python of the virtual environment in ``folder``, and make it if it is missing."""
    if not python_in(folder).exists():
        run_with_progress(f"Making the environment {folder}", sys.executable, "-m", "venv", folder)
    return python_in(folder)


def torch_version(python: str | Path) -> str | None:
    """Return the version of torch that ``python`` has, or None if it lacks torch or numpy."""
    if not Path(python).exists():
        return None
    probe = subprocess.run([python, "-c", TORCH_VERSION], capture_output=True, text=True)
    return None if probe.returncode else probe.stdout.strip()


def can_run_torchops(python: str | Path) -> bool:
    """Tell whether ``python`` already has numpy, and a torch that is new enough."""
    version = torch_version(python)
    return version is not None and tuple(map(int, version.split(".")[:2])) >= (2, OLDEST_MINOR)


def environment(*extras: str) -> Path:
    """Install the project with ``extras`` and the pinned torch in .venv, and return its Python."""
    python, project = interpreter(".venv"), f".[{','.join(extras)}]" if extras else "."
    step = f"Installing {PINNED_TORCH} and {project} into .venv, which takes minutes the first time"
    pip_install = (python, "-m", "pip", "install", "--quiet")
    run_with_progress(step, *pip_install, PINNED_TORCH, "--editable", project)
    return python


def with_torch(name: str, *requirements: str) -> tuple[Path, str]:
    """Set up .venv-NAME for the tests on another torch. Return its Python and torch's version."""
    uv, python = environment("versions").with_name("uv"), interpreter(f".venv-{name}")
    step = f"Installing {' '.join(requirements)} into .venv-{name}"
    upgrade = ("--quiet", "--upgrade-package", "torch", "--python", python)
    run_with_progress(step, uv, "pip", "install", *upgrade, *requirements, "--editable", ".[test]")
    return python, str(torch_version(python))


def install(arguments: list[str]) -> None:
    """install the named extras into .venv"""
    environment(*arguments)


def quickstart(arguments: list[str]) -> None:
    """train a small model, and time torchops beside plain PyTorch"""
    python = sys.executable if can_run_torchops(sys.executable) else environment()
    print(f"Running examples/quickstart.py with {python}", flush=True)
    # As a module, the example imports this checkout, whether or not torchops is installed.
    run(python, "-m", "examples.quickstart", *arguments)


def test(arguments: list[str]) -> None:
    """run the tests"""
    run(environment("test"), "-m", *PYTEST, *arguments)


def versions(arguments: list[str]) -> None:
    """run the tests on the oldest and the newest torch, and a short check on each between"""
    newest = with_torch("newest", "torch")
    minors = range(OLDEST_MINOR + 1, int(newest[1].split(".")[1]))
    runs = [(*with_torch("oldest", f"torch==2.{OLDEST_MINOR}.0"), ())]
    runs += [(*with_torch(f"2.{minor}", f"torch==2.{minor}.*"), SHORT_CHECK) for minor in minors]
    failed = []
    for python, version, tests in [*runs, (*newest, ())]:
        print(f"torch {version}", flush=True)
        if subprocess.run([python, "-m", *PYTEST, *tests, *arguments], cwd=ROOT).returncode:
            failed.append(version)
    sys.exit(f"The tests failed on torch {', '.join(failed)}." if failed else None)


def fresh(arguments: list[str]) -> None:
    """install as the README says, with the torch that pip picks, and run the quick tests"""
    with tempfile.TemporaryDirectory() as folder:
        python = interpreter(str(Path(folder, "env")))
        pip_install = (python, "-m", "pip", "install", "--quiet")
        run_with_progress("Installing the project and torch", *pip_install, ".")
        # Isolated, so that these import the installed package and not the checkout.
        run(python, "-I", "-c", "import torch; print('torch', torch.__version__)")
        run(python, "-I", "-c", README_EXAMPLES)
        run(python, "-I", "examples/quickstart.py")
        run_with_progress("Installing the tools for the tests", *pip_install, ".[test,lint]")
        run(python, "-m", *PYTEST, "--quick", *arguments)
        run(python, "-m", *PYTEST, "-m", "slow", "tests/project/test_packaging.py")


def lint(arguments: list[str]) -> None:
    """run ruff on all code, and mypy and the import rules on the package"""
    python = environment("lint")
    run(python, "-m", "ruff", "check", *arguments)
    run(python, "-m", "ruff", "format", "--check")
    run_with_progress("Checking types", python, "-m", "mypy")
    run(python.with_name("lint-imports"), "--no-cache")


def examples(arguments: list[str]) -> None:
    """run the named examples, or all that download no model"""
    names, extras = arguments or OFFLINE_EXAMPLES, ["graphs"]
    extras += ["trainers"] * ("policy_optimization" in names)
    extras += ["models"] * (not set(names) <= set(OFFLINE_EXAMPLES))
    python = environment(*extras)
    for name in names:
        print(f"Running examples/{name}.py", flush=True)
        run(python, *TORCHRUN * (name in DISTRIBUTED_EXAMPLES), f"examples/{name}.py")


def bench(arguments: list[str]) -> None:
    """run the benchmark or, with --op and --shape, time one op"""
    run(environment("bench"), "-m", "benchmarks", *arguments)


def gpu(arguments: list[str]) -> None:
    """test and time an accelerator, offline, with this Python and the torch that it has"""
    run(sys.executable, "-m", "benchmarks.accelerator", *arguments)


def h100(arguments: list[str]) -> None:
    """count and build the kernels that torch.compile makes for an H100, on Linux with no GPU"""
    python, _ = with_torch("h100", H100_TORCH, "triton")
    run(python, "-m", "benchmarks.h100", *arguments)


def xla(arguments: list[str]) -> None:
    """run the table of cases on XLA's CPU backend, which is an install of several GB"""
    python, _ = with_torch("xla", f"torch=={XLA_VERSION}", f"torch_xla=={XLA_VERSION}")
    os.environ["PJRT_DEVICE"] = "CPU"
    run(python, "-m", *PYTEST, "-m", "xla", "tests/every_op/test_xla.py", *arguments)


def sweep(arguments: list[str]) -> None:
    """time each kernel against what would run without it, over many shapes"""
    run(environment("bench"), "-m", "benchmarks.sweep", *arguments)


def race(arguments: list[str]) -> None:
    """time this checkout against the one in the named folder"""
    run(environment("bench"), "-m", "benchmarks.race", *arguments)


def report(arguments: list[str]) -> None:
    """redraw the chart and the docs' tables from the results files"""
    run(environment("bench"), "-m", "benchmarks.report", *arguments)


def docs(arguments: list[str]) -> None:
    """build the manual into build/docs"""
    sphinx = (environment("docs"), "-m", "sphinx", "-q", "-W", "docs", "build/docs")
    run_with_progress("Building the manual", *sphinx, *arguments)
    print(f"The manual is at {(ROOT / 'build' / 'docs' / 'index.html').as_uri()}")


TASKS = {
    task.__name__: task
    for task in (
        quickstart,
        test,
        lint,
        examples,
        bench,
        gpu,
        h100,
        xla,
        sweep,
        race,
        report,
        docs,
        versions,
        fresh,
        install,
    )
}


def describe(name: str) -> None:
    """Print a task's help. Its module's options follow if a Python at hand can list them."""
    print(f"python tasks.py {name}: {TASKS[name].__doc__}", flush=True)
    if name not in MODULES:
        return
    command = ("-m", MODULES[name], "--help")
    for python in filter(can_run_torchops, (python_in(".venv"), sys.executable)):
        options = subprocess.run([python, *command], cwd=ROOT, capture_output=True, text=True)
        if not options.returncode:
            print(f"\n{options.stdout}")
            return
    print(f"Its options are those of `python {' '.join(command)}`, once the task has been set up.")


def main(command_line: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="\n".join(f"  {name:12}{task.__doc__}" for name, task in TASKS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("task", choices=TASKS, metavar="task", help="one of the tasks below")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on to the task's tool")
    options = parser.parse_args(command_line)
    if {"-h", "--help"} & set(options.arguments):
        describe(options.task)
    else:
        TASKS[options.task](options.arguments)


if __name__ == "__main__":
    main()
