"""Every Python snippet in the README, docs and docstrings runs, and the tables are current."""

import doctest
import fnmatch
import json
import re

import pytest
import torch

import torchops
from benchmarks import report
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def run_examples(text, name):
    """Returns the names that the examples defined."""
    names = {"torch": torch, "torchops": torchops}
    test = doctest.DocTestParser().get_doctest(text, names, name, name, 0)
    runner = doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE)
    assert runner.run(test, clear_globs=False).failed == 0
    return test.globs


def run_page(page):
    snippets = re.findall(r"```pycon\n(.*?)```", page.read_text(), re.DOTALL)
    return run_examples("\n".join(snippets), page.name)


@every_page
def test_snippets(page):
    text = page.read_text()
    assert "```python" not in text, "write snippets as pycon, so that they run"
    names = run_page(page)
    if page.name == "porting.md":
        replacements = re.findall(r"\| `(torch[^`]*)` \|$", text, re.MULTILINE)
        assert len(replacements) == len(re.findall(r"^\| (?!Theirs|---)", text, re.MULTILINE))
        for replacement in replacements:
            eval(replacement, names)


@pytest.mark.parametrize(
    "documented",
    [getattr(module, name) for module in (torchops.ops, torchops.nn) for name in module.__all__],
    ids=lambda each: each.__name__,
)
def test_docstrings(documented):
    run_examples(documented.__doc__, documented.__name__)


@every_page
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\(([\w./-]+)[)#]", page.read_text()):
        assert (page.parent / target).exists(), target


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
