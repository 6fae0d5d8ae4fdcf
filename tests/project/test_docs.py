"""Every Python snippet in the README, docs and docstrings runs, and the tables are current."""

import doctest
import fnmatch
import json
import re

import pytest
import torch
import torch._inductor.config

import torchops
from benchmarks import report
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
# These sections of serving.md compile a model, so each has a test of its own in the thorough tier.
COSTLY_SECTIONS = {"AOTInductor", "ONNX Runtime"}
# PyTorch's exporters use this deprecated part of PyTorch themselves.
ignore_exporter_warning = pytest.mark.filterwarnings("ignore:.*LeafSpec.* is deprecated")


def run_examples(text, name):
    """Returns the names that the examples defined."""
    names = {"torch": torch, "torchops": torchops}
    test = doctest.DocTestParser().get_doctest(text, names, name, name, 0)
    runner = doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        assert runner.run(test, clear_globs=False).failed == 0
    return test.globs


def run_page(page, costly_section=None):
    """Run a page's snippets, and return the names that they defined.

    Of the ``COSTLY_SECTIONS``, only the one titled ``costly_section`` runs.
    """
    skipped = COSTLY_SECTIONS - {costly_section}
    sections = page.read_text().split("\n## ")
    titles = [section.partition("\n")[0] for section in sections]
    assert costly_section is None or costly_section in titles
    text = "".join(s for s, title in zip(sections, titles, strict=True) if title not in skipped)
    return run_examples("\n".join(re.findall(r"```pycon\n(.*?)```", text, re.DOTALL)), page.name)


@every_page
def test_snippets(page):
    assert "```python" not in page.read_text(), "write snippets as pycon, so that they run"
    run_page(page)


@pytest.mark.thorough
@ignore_exporter_warning
def test_serving_through_aotinductor(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # The C++ compiler takes most of the time, and one small model needs neither of these steps.
    cheap = {"compile_wrapper_opt_level": "O0", "precompile_headers": False}
    with torch._inductor.config.patch({f"aot_inductor.{key}": cheap[key] for key in cheap}):
        run_page(ROOT / "docs" / "serving.md", "AOTInductor")


@pytest.mark.thorough
@ignore_exporter_warning
def test_serving_through_onnx_runtime(extra, tmp_path, monkeypatch):
    extra("onnxruntime")
    extra("onnxscript")
    monkeypatch.chdir(tmp_path)
    run_page(ROOT / "docs" / "serving.md", "ONNX Runtime")


def test_porting_replacements_run_and_equal_plain_pytorch():
    page = ROOT / "docs" / "porting.md"
    text, names = page.read_text(), run_page(page)
    replacements = re.findall(r"\| `(torch[^`]*)` \|$", text, re.MULTILINE)
    assert len(replacements) == len(re.findall(r"^\| (?!Theirs|---)", text, re.MULTILINE))
    for replacement in replacements:
        eval(replacement, names)

    plain = text.split("\n## Plain PyTorch\n")[1].split("\n## ")[0]
    pairs = re.findall(r"^\| `([^`]*)` \| `([^`]*)` \|$", plain, re.MULTILINE)
    assert 0 < len(pairs) == len(re.findall(r"^\| (?!Theirs|---)", plain, re.MULTILINE))
    for theirs, ours in pairs:
        torch.testing.assert_close(eval(ours, names), eval(theirs, names), msg=ours)


@every_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
            assert anchor in anchors, path


@pytest.mark.parametrize("page", ["api.md", "features.md"])
def test_every_op_is_listed(page):
    patterns = set(re.findall(r"[\w*]*\w[\w*]*", (ROOT / "docs" / page).read_text()))
    listed = {name for each in patterns for name in fnmatch.filter(torchops.ops.__all__, each)}
    assert listed == set(torchops.ops.__all__)


@every_page
def test_figures_come_from_the_results_files(page):
    folder = ROOT / "benchmarks" / "results"
    results, sweep = (json.loads((folder / n).read_text()) for n in ("cpu.json", "sweep.json"))
    assert report.rewritten(page.read_text(), results, sweep) == page.read_text()
