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
# A line passes mypy only if it has exactly the type that it asserts, or the error that it ignores.
TYPED_CALLS = """
from typing import Any
from typing_extensions import assert_type
from torch import Tensor
import torchops
from torchops import gathering_log_softmax as score, linear_gathering_log_softmax as score_hidden

def use(x: Tensor, flag: bool) -> None:
    assert_type(score(x, x, return_entropy=False), Tensor)
    assert_type(score(x, x, return_entropy=True, return_argmax=False), tuple[Tensor, Tensor])
    assert_type(score(x, x, return_argmax=flag), Any)
    assert_type(score_hidden(x, x, x, return_argmax=False), Tensor)
    assert_type(score_hidden(x, x, x, softcap=1.0, return_logsumexp=True), tuple[Tensor, Tensor])
    score(x, x, softcap=1.0, return_entropy=True)  # type: ignore[call-overload]
    torchops.nn.GlobalMaxPool(dtype=x.dtype)  # type: ignore[call-arg]
    torchops.nn.GlobalMaxPool().forward(x, weights=x)  # type: ignore[call-arg]
"""
TYPED_PICK = """
    assert_type(torchops.{op}(x), Tensor)
    assert_type(torchops.{op}(x, return_indices=False), Tensor)
    assert_type(torchops.{op}(x, return_indices=True).indices, Tensor)
    assert_type(torchops.{op}(x, return_indices=flag), Any)
    torchops.{op}(x, weights=x, return_indices=True)  # type: ignore[call-overload]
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

    picks = [TYPED_PICK.format(op=f"global_{op}_pool") for op in ("max", "min", "first", "last")]
    (tmp_path / "typed.py").write_text(TYPED_CALLS + "".join(picks))
    python("-m", "mypy", "--warn-unused-ignores", "typed.py")
