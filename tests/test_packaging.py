"""A wheel and a git URL, used outside the checkout. Building them needs a package index."""

import os
import subprocess
import sys
import zipfile

import pytest

from tests.helpers import ROOT

pytestmark = pytest.mark.slow

USER_CODE = """
import torch, torchops
reveal_type(torchops.stack_padded([torch.ones(1)]))
torchops.gathering(torch.ones(1), [0], out_of_range="drop")
scores = torchops.gathering_log_softmax(torch.ones(1), 0, return_entropy=True, return_argmax=True)
reveal_type(scores)
"""


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_runs_the_readme_s_example_and_has_types(source, tmp_path, tmp_path_factory):
    site = tmp_path_factory.mktemp("site")

    def python(*arguments, check=True):
        options = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(site)}, "text": True}
        done = subprocess.run([sys.executable, *arguments], capture_output=True, **options)
        assert not check or done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    project = ROOT if source == "wheel" else f"git+{ROOT.as_uri()}"
    if source == "wheel":
        python("-m", "pip", "wheel", "--no-deps", project)
        (project,) = tmp_path.glob("*.whl")
        with zipfile.ZipFile(project) as archive:
            shipped = {name for name in archive.namelist() if ".dist-info/" not in name}
        sources = {path.relative_to(ROOT).as_posix() for path in (ROOT / "torchops").rglob("*.py")}
        assert shipped == sources | {"torchops/py.typed"}
    python("-m", "pip", "install", "--no-deps", "--target", site, project)
    assert str(site) in python("-c", "import torchops; print(torchops.__file__)")

    example = (ROOT / "README.md").read_text().split("```pycon\n")[1].split("```")[0]
    (tmp_path / "example.txt").write_text(example)
    assert "Test passed" in python("-m", "doctest", "-v", "example.txt")

    (tmp_path / "user.py").write_text(USER_CODE)
    verdict = python("-m", "mypy", "user.py", check=False)
    assert "tuple[torch._tensor.Tensor, torch._tensor.Tensor]" in verdict
    assert f"tuple[{', '.join(['torch._tensor.Tensor'] * 3)}]" in verdict
    assert 'Argument "out_of_range" to "gathering" has incompatible type' in verdict
