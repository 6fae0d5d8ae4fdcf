"""Project tasks. All but `gpu` set up what they need in a virtual environment.

Arguments after the task go to the tool that it runs.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent
PINNED_TORCH = "torch==2.13.0"
OLDEST_MINOR = 9  # of torch 2
XLA_VERSION = "2.9.0"  # torch_xla needs the torch of its own version
PYTEST = ("pytest", "-q", "-n", "2", "--dist", "worksteal")
SHORT_CHECK = ("tests/test_accelerator.py", "tests/test_docs.py", "tests/test_compile.py")
README_EXAMPLES = """
import doctest, pathlib, sys
text = pathlib.Path("README.md").read_text().replace("```", "\\n")
test = doctest.DocTestParser().get_doctest(text, {}, "README.md", None, 0)
result = doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE).run(test)
sys.exit(result.failed or not result.attempted)
"""
DISTRIBUTED_EXAMPLES = ["sharded_training", "fsdp_training"]
OFFLINE_EXAMPLES = [
    "quickstart",
    "dlrm_interaction",
    "masked_autoencoder",
    "attentive_statistics",
    "graph_attention",
    "graph_convolution",
    "mixture_of_experts",
    "fine_tuning_loss",
    "policy_optimization",
    "speech_encoder",
    *DISTRIBUTED_EXAMPLES,
]
TORCHRUN = ("-m", "torch.distributed.run", "--nproc-per-node", "2")


def run(*command: str | Path) -> None:
    code = subprocess.run(command, cwd=ROOT).returncode
    if code:
        sys.exit(code)


def interpreter(name: str) -> Path:
    """The Python of the virtual environment ``name``, which is made if it is missing."""
    python = ROOT / name / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    if not python.exists():
        run(sys.executable, "-m", "venv", name)
    return python


def environment(*extras: str) -> Path:
    """Install the project with ``extras`` and the pinned torch, and return that Python."""
    python, project = interpreter(".venv"), f".[{','.join(extras)}]" if extras else "."
    print(f"Installing {PINNED_TORCH} and {project} into .venv", flush=True)
    run(python, "-m", "pip", "install", "--quiet", PINNED_TORCH, "--editable", project)
    return python


def with_torch(name: str, *requirements: str) -> tuple[Path, str]:
    """An environment for the tests on another torch: its Python, and that torch's version."""
    uv, python = environment("versions").with_name("uv"), interpreter(f".venv-{name}")
    upgrade = ("--quiet", "--upgrade-package", "torch", "--python", python)
    run(uv, "pip", "install", *upgrade, *requirements, "--editable", ".[test]")
    script = "from importlib.metadata import version; print(version('torch'))"
    return python, subprocess.check_output([python, "-c", script], text=True).strip()


def install(arguments: list[str]) -> None:
    """install the named extras into .venv"""
    environment(*arguments)


def quickstart(arguments: list[str]) -> None:
    """train a small model, and time torchops beside the idioms"""
    run(environment(), "examples/quickstart.py", *arguments)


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
        run(python, "-m", "pip", "install", "--quiet", ".")
        # Isolated, so that these import the installed package and not the checkout.
        run(python, "-I", "-c", "import torch; print('torch', torch.__version__)")
        run(python, "-I", "-c", README_EXAMPLES)
        run(python, "-I", "examples/quickstart.py")
        run(python, "-m", "pip", "install", "--quiet", ".[test,lint]")
        run(python, "-m", *PYTEST, "--quick", *arguments)
        run(python, "-m", *PYTEST, "-m", "slow", "tests/test_packaging.py")


def lint(arguments: list[str]) -> None:
    """run ruff on all code, and mypy and the import rules on the package"""
    python = environment("lint")
    run(python, "-m", "ruff", "check", *arguments)
    run(python, "-m", "ruff", "format", "--check")
    run(python, "-m", "mypy")
    run(python.with_name("lint-imports"), "--no-cache")


def examples(arguments: list[str]) -> None:
    """run the named examples, or all that download no model"""
    names, extras = arguments or OFFLINE_EXAMPLES, ["graphs"]
    extras += ["trainers"] * ("policy_optimization" in names)
    extras += ["models"] * (not set(names) <= set(OFFLINE_EXAMPLES))
    python = environment(*extras)
    for name in names:
        run(python, *TORCHRUN * (name in DISTRIBUTED_EXAMPLES), f"examples/{name}.py")


def bench(arguments: list[str]) -> None:
    """run the benchmark"""
    run(environment("bench"), "-m", "benchmarks", *arguments)


def gpu(arguments: list[str]) -> None:
    """test and time an accelerator, offline, with this Python and the torch that it has"""
    run(sys.executable, "-m", "benchmarks.accelerator", *arguments)


def xla(arguments: list[str]) -> None:
    """run the table of cases on XLA's CPU backend, which is an install of several GB"""
    python, _ = with_torch("xla", f"torch=={XLA_VERSION}", f"torch_xla=={XLA_VERSION}")
    os.environ["PJRT_DEVICE"] = "CPU"
    run(python, "-m", *PYTEST, "-m", "xla", "tests/test_xla.py", *arguments)


def sweep(arguments: list[str]) -> None:
    """time each kernel over many shapes"""
    run(environment("bench"), "-m", "benchmarks.sweep", *arguments)


def report(arguments: list[str]) -> None:
    """redraw the chart and the docs' tables from the results files"""
    run(environment("bench"), "-m", "benchmarks.report", *arguments)


def docs(arguments: list[str]) -> None:
    """build the manual into build/docs"""
    run(environment("docs"), "-m", "sphinx", "-q", "-W", "docs", "build/docs", *arguments)


def main() -> None:
    every = (
        quickstart,
        test,
        lint,
        examples,
        bench,
        gpu,
        xla,
        sweep,
        report,
        docs,
        versions,
        fresh,
        install,
    )
    tasks = {task.__name__: task for task in every}
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="\n".join(f"  {name:12}{task.__doc__}" for name, task in tasks.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("task", choices=tasks, metavar="task")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    tasks[options.task](options.arguments)


if __name__ == "__main__":
    main()
