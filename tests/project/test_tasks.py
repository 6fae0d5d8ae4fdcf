"""What tasks.py would run on a fresh machine and on a prepared one. No test starts a process."""

import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest

import tasks


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Return a machine with no environment, which records its commands and runs none.

    ``torch`` is the version that the active Python has. Each quiet step outlasts ``waits`` waits,
    and ends with ``status``.
    """
    machine = SimpleNamespace(commands=[], torch=None, waits=0, status=0)

    def run(command, **options):
        if tasks.TORCH_VERSION in command:
            return subprocess.CompletedProcess(command, machine.torch is None, f"{machine.torch}\n")
        machine.commands.append(" ".join(map(str, command)))
        return subprocess.CompletedProcess(command, 0, "the module's options")

    def start(command, **options):
        run(command)
        process, waits = mock.MagicMock(returncode=None), iter(range(machine.waits))

        def wait(seconds):
            if next(waits, None) is not None:
                raise subprocess.TimeoutExpired(command, seconds)
            process.returncode = machine.status

        process.wait, process.__enter__.return_value = wait, process
        return process

    monkeypatch.setattr(tasks, "ROOT", tmp_path)
    fake = SimpleNamespace(run=run, Popen=start, TimeoutExpired=subprocess.TimeoutExpired)
    monkeypatch.setattr(tasks, "subprocess", fake)
    return machine


@pytest.mark.parametrize("version", ["2.9.0", "2.13.0+cpu", "2.16.0a0+git1234", "3.0.0"])
def test_the_quick_start_uses_the_torch_that_is_installed(machine, version):
    machine.torch = version
    tasks.main(["quickstart"])
    assert machine.commands == [f"{sys.executable} -m examples.quickstart"]


@pytest.mark.parametrize("version", [None, "2.8.0"])
@pytest.mark.parametrize(("task", "module"), [("quickstart", "examples"), ("test", "pytest")])
def test_one_command_sets_up_a_fresh_machine(machine, version, task, module):
    machine.torch = version
    tasks.main([task])
    make, install, run = machine.commands
    python = tasks.python_in(".venv")
    assert make == f"{sys.executable} -m venv .venv"
    assert install.startswith(f"{python} -m pip install") and tasks.PINNED_TORCH in install
    assert run.startswith(f"{python} -m {module}")


@pytest.mark.parametrize("version", [None, "2.13.0"])
@pytest.mark.parametrize("arguments", [["--help"], ["-h"], ["--quick", "--help"]], ids=" ".join)
def test_help_installs_nothing(machine, version, arguments, capsys):
    machine.torch = version
    for name, task in tasks.TASKS.items():
        tasks.main([name, *arguments])
        printed = capsys.readouterr().out
        assert task.__doc__ in printed
        assert ("the module's options" in printed) == bool(version and name in tasks.MODULES)
    assert all(command.endswith(" --help") for command in machine.commands)


def test_a_long_step_shows_progress(machine, capsys):
    machine.waits = 2
    tasks.main(["install", "test"])
    printed = capsys.readouterr().out
    assert "Installing" in printed
    assert printed.count("still working") == 2 * len(machine.commands)


def test_docs_says_where_the_manual_is(machine, tmp_path, capsys):
    tasks.main(["docs"])
    assert (tmp_path / "build/docs/index.html").as_uri() in capsys.readouterr().out


def test_a_failed_step_ends_the_task_with_its_status(machine):
    machine.status = 3
    with pytest.raises(SystemExit, match="3"):
        tasks.main(["docs"])
    assert len(machine.commands) == 1
