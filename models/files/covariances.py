"""Known covariances from files, for the command."""

from collections.abc import Callable
from pathlib import Path

import pandas as pd

from ..formula.known import KnownCovariance
from ..formula.spelling import text_of
from ..terms.maps import neighbours
from ..terms.pedigrees import pedigree
from ..terms.trees import tree
from .reader import read, read_labels, read_text


def _matrix(path: Path) -> pd.DataFrame:
    """Row names that have no heading are not read, and are taken to be those of the columns."""
    table = read(path)
    if table.shape[1] == len(table) + 1:
        return table.iloc[:, 1:].set_axis(read_labels(path, 1).iloc[:, 0])
    if table.shape[1] != len(table):
        raise ValueError(
            f"{path.name} has {len(table):,} rows and {table.shape[1]:,} columns, so it is no "
            "square matrix with the labels in its header."
        )
    return table.set_axis(table.columns)


def _labels(path: Path, count: int) -> pd.DataFrame:
    table = read_labels(path, count)
    cells = set(map(text_of, pd.unique(table.to_numpy().ravel())))
    if found := [name for name in table.columns if name in cells or name.isdigit()]:
        raise ValueError(
            f"{path.name} needs a header, but its first line has the label {found[0]!r}."
        )
    return table


READERS: dict[str, Callable[[Path], KnownCovariance | pd.DataFrame]] = {
    "covariance": _matrix,
    "pedigree": lambda path: pedigree(_labels(path, 3)),
    "tree": lambda path: tree(read_text(path)),
    "neighbours": lambda path: neighbours(_labels(path, 2)),
}
