"""Additive relationships from a table of parents (Henderson, Biometrics 1976)."""

import warnings
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from typing import Any

import numpy as np
import pandas as pd

from pgmm.precision import Innovations, Regressions

from ..formula.known import KnownCovariance
from ..formula.spelling import rough_text_of, text_of
from .labels import coded_labels

MOST_INDIVIDUALS = 2_000_000
# Codes for an unknown parent, unless one has a row of its own. So is any negative number.
UNKNOWN = {"0", ".", "*", "-", "?", "na", "n/a", "nan", "none", "null", "unknown"}
_COLUMN_ORDER = "The first column must be the individuals, and the next two their parents."


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Pedigree(KnownCovariance):
    """Also has each individual's coefficient of ``inbreeding``."""

    inbreeding: pd.Series


def pedigree(table: Any) -> Pedigree:
    """The additive relationships of a pedigree, for ``glmm(..., covariance={"animal": ...})``.

    An individual's effect is the mean of its parents' effects plus its own Mendelian sample, whose
    variance falls as they are inbred. The relationship matrix is never formed.

    Parameters
    ----------
    table : DataFrame
        Its first three columns are an individual and its two parents, with rows in any order. An
        unknown parent is missing or 0. A parent with no row of its own is a founder.

    Returns
    -------
    KnownCovariance
        Its attribute ``inbreeding`` has each individual's coefficient.

    Examples
    --------
    >>> rows = [("calf", "cow", "bull"), ("inbred", "calf", "bull")]
    >>> herd = pedigree(pd.DataFrame(rows, columns=["animal", "dam", "sire"]))
    >>> herd.matrix(["inbred", "bull"]).to_numpy()
    array([[1.25, 0.75],
           [0.75, 1.  ]])
    """
    from .inbreeding import inbreeding_of  # which imports Numba

    labels, parents = _parents(table)
    order = _parents_first(parents, labels)
    inbreeding, variances = inbreeding_of(parents, order)
    precision = Innovations(parents, Regressions(0.5, variances), order)
    series = pd.Series(inbreeding, labels, name="inbreeding")
    return Pedigree("pedigree", labels, precision, inbreeding=series)


def _parents(table: Any) -> tuple[pd.Index, np.ndarray]:
    """All individuals, and their parents' positions, (individual, 2), with -1 for unknown."""
    needs = "A pedigree needs three columns, an individual and its two parents"
    codes, labels = coded_labels(table, 3, MOST_INDIVIDUALS, needs)
    if (codes[:, 0] < 0).any():
        raise ValueError(
            f"Row {codes[:, 0].argmin() + 1} of the pedigree has no individual. {_COLUMN_ORDER}"
        )
    count = codes[:, 0].max() + 1  # those with rows of their own come first
    is_real = np.ones(len(labels), bool)
    is_real[count:] = [not _is_unknown(text_of(x)) for x in labels[count:].tolist()]
    renumbered = np.append(np.where(is_real, is_real.cumsum() - 1, -1), -1)
    own, given, labels = codes[:, 0], np.sort(renumbered[codes[:, 1:]]), labels[is_real]
    parents = np.full((len(labels), 2), -1)
    parents[own] = renumbered[codes[:, 1:]]
    if (differs := (np.sort(parents[own]) != given).any(axis=1)).any():
        twice = labels.tolist()[own[differs.argmax()]]
        raise ValueError(
            f"The pedigree has two rows for {twice!r}, with different parents. {_COLUMN_ORDER}"
        )
    if labels.dtype.kind not in "iuf" and len(labels) > count:
        _warn_of_misspelt(labels[count:].tolist(), labels[:count].tolist())
    return labels, parents


def _warn_of_misspelt(founders: list[str], individuals: list[str]) -> None:
    """A misspelt parent has no row, so it would pass for a founder."""
    by_rough_text = {rough_text_of(label): label for label in individuals}
    if alike := [label for label in founders if rough_text_of(label) in by_rough_text]:
        more = f" The same holds for {len(alike) - 1:,} more." * (len(alike) > 1)
        warnings.warn(
            f"The pedigree has no row for the parent {alike[0]!r}, so it is taken for a founder, "
            f"and not for {by_rough_text[rough_text_of(alike[0])]!r}.{more} "
            "Spell them alike, or give it a row.",
            stacklevel=4,
        )


def _is_unknown(text: str) -> bool:
    return text.lower() in UNKNOWN or (text[0] == "-" and text[1:].isdigit())


def _parents_first(parents: np.ndarray, labels: pd.Index) -> np.ndarray:
    own = np.arange(len(parents))
    if (parents < own[:, None]).all():
        return own
    try:
        order = np.fromiter(
            TopologicalSorter(dict(enumerate(parents.tolist()))).static_order(), int
        )
    except CycleError as error:
        line = labels[error.args[1][::-1]].tolist()
        shown = [*map(repr, line[1:5]), *["..."] * (len(line) > 5)]
        advice = "Correct one of those rows."
        if any(text_of(x) == "0" for x in line):
            advice = "As 0 has a row, it is an individual. Leave unknown parents empty."
        raise ValueError(
            f"In the pedigree, {line[0]!r} is its own ancestor: it is a child of "
            f"{', a child of '.join(shown)}. {advice}"
        ) from None
    return order[order >= 0]
