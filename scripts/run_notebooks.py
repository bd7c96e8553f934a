"""Renew the notebooks' stored outputs: python scripts/run_notebooks.py [NOTEBOOK ...]"""

import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import nbformat
from nbclient import NotebookClient
from rich.progress import track

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"


def run(path: Path) -> None:
    notebook = nbformat.read(path, as_version=4)
    with TemporaryDirectory() as folder:
        client = NotebookClient(notebook, record_timing=False, coalesce_streams=True)
        client.execute(cwd=folder)
    for cell in notebook.cells:
        if "outputs" in cell:  # a finished progress bar leaves an empty one
            cell.outputs = [each for each in cell.outputs if each.get("data") != {"text/plain": ""}]
    nbformat.write(notebook, path)


if __name__ == "__main__":
    os.environ["PYTHONWARNINGS"] = "ignore::FutureWarning"  # ArviZ's, to its own authors
    paths = [Path(name) for name in sys.argv[1:]] or sorted(NOTEBOOKS.glob("*.ipynb"))
    for path in track(paths, "Running notebooks"):
        run(path)
