"""What is installed, and what a first fit loads."""

import ast
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

import pgmm

ROOT = Path(__file__).parents[2]
FOLDERS = {"pgmm": "pgmm", "models": "pgmm/models"}


def run(code, folder):
    done = subprocess.run([sys.executable, "-c", code], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_wheel_holds_every_module_and_data_file(tmp_path):
    expected = set()
    for folder, place in FOLDERS.items():
        copy = tmp_path / folder
        shutil.copytree(ROOT / folder, copy, ignore=shutil.ignore_patterns("__pycache__", ".*"))
        files = (path for path in copy.rglob("*") if path.is_file())
        expected |= {f"{place}/{path.relative_to(copy).as_posix()}" for path in files}
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    shutil.copytree(ROOT / "LICENSES", tmp_path / "LICENSES")
    run("from setuptools import build_meta; build_meta.build_wheel('dist')", tmp_path)
    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info" not in name} == expected
        about = {name.partition(".dist-info/")[2]: name for name in wheel.namelist()}
        assert b"License-Expression: MIT AND GPL-2.0-or-later" in wheel.read(about["METADATA"])
        assert {"licenses/LICENSES/GPL-2.0.txt", "licenses/LICENSES/GPL-3.0.txt"} <= set(about)
    assert {"pgmm/py.typed", "pgmm/__init__.pyi", "pgmm/models/data/epil.csv"} <= expected


def test_python_that_starts_in_a_clone_finds_the_models():
    code = """
import sys
sys.meta_path[:] = [finder for finder in sys.meta_path if "editable" not in repr(finder)]
import pgmm
print(pgmm.models.__file__)
"""
    assert Path(run(code, ROOT).strip()).samefile(ROOT / "models" / "__init__.py")


def test_every_imported_package_is_a_dependency():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    declared = {re.match(r"[\w-]+", line)[0] for line in project["dependencies"]}
    declared |= {"bambi", "dask", "distributed", "ipython"}  # only for those who use them
    imported = set()
    for path in (path for folder in FOLDERS for path in (ROOT / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                imported |= {alias.name.split(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.split(".")[0])
    owners = packages_distributions()
    foreign = imported - sys.stdlib_module_names - {"pgmm"}
    assert {owners[name][0].lower().replace("_", "-") for name in foreign} <= declared


def test_a_fit_loads_no_sampler_and_no_plotting(tmp_path):
    code = """
import sys
import pgmm
data = pgmm.models.load("epil")
repr(pgmm.fit(pgmm.models.glmm("seizures ~ lbase + (1 | subject)", data, "poisson")))
print(*sys.modules)
"""
    loaded = set(run(code, tmp_path).split())
    assert "pgmm.inference.fitted.fit" in loaded
    slow = {"arviz", "arviz_stats", "arviz_plots", "nutpie", "matplotlib", "joblib", "h5netcdf"}
    assert not loaded & {*slow, "numba", "scipy.stats", "scipy.optimize"}


@pytest.mark.parametrize("module", ["models", "plots", "precision", "quadrature", "study", None])
def test_every_public_name_has_an_example(module):
    owner = getattr(pgmm, module) if module else pgmm
    found = {name: getattr(owner, name) for name in owner.__all__}
    lacking = [
        name for name, each in found.items() if callable(each) and ">>>" not in (each.__doc__ or "")
    ]
    assert lacking == []
