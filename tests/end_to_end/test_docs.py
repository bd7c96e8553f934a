"""Every example in the manual, the docstrings and the notebooks runs."""

import doctest
import importlib
import pkgutil
import re
from pathlib import Path

import matplotlib.pyplot as plt
import nbformat
import pytest

import pgmm
from pgmm.integrators import choice

ROOT = Path(__file__).parents[2]
PAGES = [
    *(ROOT / name for name in ("README.md", "CONTRIBUTING.md", "notebooks/README.md")),
    *sorted((ROOT / "docs").glob("*.md")),
]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
# Some code, and what it prints if the page shows that.
EXAMPLE = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.MULTILINE | re.DOTALL)
NUMBER = re.compile(r"-?\d+\.?\d*(?:e-?\d+)?")


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    plt.close("all")


@pytest.fixture(autouse=True)
def only_our_methods(monkeypatch):
    """`describe` also lists those that other tests have defined."""
    every = choice._subclasses
    ours = lambda kind: (x for x in every(kind) if x.__module__.startswith("pgmm."))  # noqa: E731
    monkeypatch.setattr(choice, "_subclasses", ours)


def text(page):
    return page.read_text(encoding="utf-8")


def code_cells(path):
    return [cell for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code"]


def assert_shown(shown, printed):
    """The same words, and numbers that differ by rounding. A last line of dots omits the rest."""
    if shown.endswith("...\n"):
        shown = shown.removesuffix("...\n")
        printed = "\n".join(printed.splitlines()[: shown.count("\n")])
    assert NUMBER.sub(" ", printed).split() == NUMBER.sub(" ", shown).split()
    found, expected = ([*map(float, NUMBER.findall(each))] for each in (printed, shown))
    assert found == pytest.approx(expected, rel=0.01, abs=0.0015)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if EXAMPLE.search(text(p))], ids=lambda p: p.name
)
def test_examples_print_what_the_page_shows(page, capsys):
    namespace = {"__name__": "example"}
    for code, shown in EXAMPLE.findall(text(page)):
        exec(compile(code, page.name, "exec"), namespace)
        printed = capsys.readouterr().out
        if shown:
            assert_shown(shown, printed)


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", text(page))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_docstrings():
    found = [*pkgutil.walk_packages(pgmm.__path__, "pgmm.")]
    found += pkgutil.walk_packages(pgmm.models.__path__, "pgmm.models.")
    modules = [importlib.import_module(m.name) for m in found if not m.name.endswith("__main__")]
    tests = (test for module in modules for test in doctest.DocTestFinder().find(module))
    results = [doctest.DocTestRunner(verbose=False).run(test) for test in tests if test.examples]
    assert sum(result.attempted for result in results) > 20
    assert not any(result.failed for result in results)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda p: p.stem)
def test_notebook_has_outputs(path):
    assert all(cell.execution_count for cell in code_cells(path))
    assert "site-packages" not in text(path)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda p: p.stem)
def test_notebook_runs(path):
    """A cell's ``quick`` metadata maps parts of its code to cheaper ones."""
    namespace = {"__name__": "example"}
    for cell in code_cells(path):
        code = cell.source
        for slow, quick in cell.metadata.get("quick", {}).items():
            assert slow in code
            code = code.replace(slow, quick)
        exec(compile(code, path.name, "exec"), namespace)
        plt.close("all")
