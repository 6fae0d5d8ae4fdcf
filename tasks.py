"""Project tasks. All but `gpu` set up what they need in a virtual environment.

Arguments after the task go to the tool that it runs.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
PINNED_TORCH = "torch==2.13.0"
# The oldest and the newest that we support: (interpreter on PATH, requirement).
VERSIONS = [("python3.10", "torch==2.9.0"), ("python3.13", "torch")]
XLA_VERSION = "2.9.0"  # torch_xla needs the torch of its own version
PYTEST = ("pytest", "-q", "-n", "2", "--dist", "worksteal")
OFFLINE_EXAMPLES = [
    "quickstart",
    "dlrm_interaction",
    "masked_autoencoder",
    "attentive_statistics",
    "graph_attention",
    "graph_convolution",
    "mixture_of_experts",
    "policy_optimization",
]


def run(*command: str | Path) -> None:
    code = subprocess.run(command, cwd=ROOT).returncode
    if code:
        sys.exit(code)


def environment(
    *extras: str, name: str = ".venv", base: str = sys.executable, torch: str = PINNED_TORCH
) -> Path:
    """Install the project with ``extras`` into a virtual environment, and return its Python."""
    python = ROOT / name / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    if not python.exists():
        run(base, "-m", "venv", name)
    project = f".[{','.join(extras)}]" if extras else "."
    print(f"Installing {torch} and {project} into {name}", flush=True)
    run(python, "-m", "pip", "install", "--quiet", "--upgrade", torch, "--editable", project)
    return python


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
    """run the tests on the oldest and the newest torch and Python"""
    for base, torch in VERSIONS:
        python = environment("test", name=f".venv-{base}", base=base, torch=torch)
        run(python, "-c", "import sys, torch; print(sys.version, torch.__version__)")
        run(python, "-m", *PYTEST, *arguments)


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
        run(python, f"examples/{name}.py")


def bench(arguments: list[str]) -> None:
    """run the benchmark"""
    run(environment("bench"), "-m", "benchmarks", *arguments)


def gpu(arguments: list[str]) -> None:
    """test and time an accelerator, offline, with this Python and the torch that it has"""
    run(sys.executable, "-m", "benchmarks.accelerator", *arguments)


def xla(arguments: list[str]) -> None:
    """run the table of cases on XLA's CPU backend, which is an install of several GB"""
    python = environment("test", name=".venv-xla", torch=f"torch=={XLA_VERSION}")
    run(python, "-m", "pip", "install", "--quiet", f"torch_xla=={XLA_VERSION}")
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
