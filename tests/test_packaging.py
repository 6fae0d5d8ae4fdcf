"""Clean installs outside the checkout, with the torch that pip picks. They need a package index."""

import subprocess
import sys
import zipfile

import pytest

from tests.helpers import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform == "win32", reason="POSIX paths")]

USER_CODE = """
import torch, torchops
reveal_type(torchops.stack_padded([torch.ones(1)]))
torchops.gathering(torch.ones(1), [0], out_of_range="drop")
"""


def test_a_wheel_and_a_git_url_install_and_work(tmp_path):
    def python(*arguments, check=True):
        command = [tmp_path / "env" / "bin" / "python", "-I", *arguments]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert not check or done.returncode == 0, done.stdout + done.stderr
        return done

    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    python("-m", "pip", "install", "mypy")
    python("-m", "pip", "wheel", "--no-deps", ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        shipped = {name for name in archive.namelist() if ".dist-info/" not in name}
    sources = {path.relative_to(ROOT).as_posix() for path in (ROOT / "torchops").rglob("*.py")}
    assert shipped == sources | {"torchops/py.typed"}

    example = (ROOT / "README.md").read_text().split("```pycon\n")[1].split("```")[0]
    (tmp_path / "example.txt").write_text(example)
    for source in (wheel, f"git+{ROOT.as_uri()}"):
        python("-m", "pip", "uninstall", "-y", "torchops")
        python("-m", "pip", "install", source)
        assert "Test passed" in python("-m", "doctest", "-v", "example.txt").stdout

    (tmp_path / "user.py").write_text(USER_CODE)
    verdict = python("-m", "mypy", "user.py", check=False).stdout
    assert "tuple[torch._tensor.Tensor, torch._tensor.Tensor]" in verdict
    assert 'Argument "out_of_range" to "gathering" has incompatible type' in verdict
