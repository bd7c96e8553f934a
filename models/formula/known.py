"""A known covariance between the levels of a group."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import cached_property
from itertools import chain
from typing import Any, Self

import numpy as np
import pandas as pd

from pgmm.precision import Covariance
from pgmm.precision.base import Precision

from .columns import Values, factor
from .matrix import term_name
from .parser import Node
from .random_terms import Clusters, Members
from .spelling import text_of
from .syntax import Bar, Predictor, Syntax, Term, TermCall

MOST_SHOWN = 5000  # levels of the dense matrix that `KnownCovariance.matrix` gives


@dataclass(frozen=True, eq=False, repr=False)
class KnownCovariance:
    """A covariance for ``glmm(..., covariance=)``, from `pedigree`, `tree` or `neighbours`.

    Attributes
    ----------
    labels
        The levels, each of which gets an effect.
    precision
        The same for `pgmm.precision.StructuredNormal`, in a model that is written by hand.

    Examples
    --------
    >>> from pgmm.models import tree
    >>> tree("((human:1, chimp:1):3, mouse:4);").matrix(["human", "chimp"]).to_numpy()
    array([[1.  , 0.75],
           [0.75, 1.  ]])
    """

    source: str  # such as "pedigree", for messages
    labels: pd.Index
    precision: Precision
    aliases: dict[str, int] = field(default_factory=dict)  # further labels of some levels
    typical_variance: float = 1.0

    def __repr__(self) -> str:
        return f"<The covariance of a {self.source} with {len(self.labels):,} levels>"

    def matrix(self, labels: Any = None) -> pd.DataFrame:
        """The covariance between some of the levels, or all of them.

        Examples
        --------
        >>> import pgmm
        >>> apes = pgmm.models.tree("((human:6, chimp:6):3, gorilla:9);")
        >>> apes.matrix(["human", "chimp"]).round(2)
               human  chimp
        human   1.00   0.33
        chimp   0.33   1.00
        """
        labels = self.labels if labels is None else pd.Index(labels)
        if len(labels) > MOST_SHOWN:
            raise ValueError(f"Give the labels of at most {MOST_SHOWN:,} levels.")
        if ((at := self.positions(labels)) < 0).any():
            raise ValueError(f"The {self.source} has no {labels.tolist()[at.argmin()]!r}.")
        basis, columns = self.precision.basis, []
        for part in np.array_split(at, 1 + len(at) * len(self.labels) // 2**22):
            units = 1.0 * (np.arange(len(self.labels))[:, None] == part)
            solved = self.precision.at().solve(units if basis is None else basis.T @ units)
            columns.append((solved if basis is None else basis @ solved)[at])
        return pd.DataFrame(np.hstack(columns), labels, labels)

    def positions(self, labels: pd.Index) -> np.ndarray:
        """Those of some labels among the levels, or -1. The number 7 finds the text "7"."""
        if labels.dtype.kind in "iuf" and self.labels.dtype.kind in "iuf":
            return self.labels.get_indexer(labels)
        return np.array([self._by_text.get(text_of(x), -1) for x in labels.tolist()], int)

    @cached_property
    def _by_text(self) -> dict[str, int]:
        own = zip(self.labels.tolist(), range(len(self.labels)), strict=True)
        return {text_of(label): at for label, at in chain(self.aliases.items(), own)}

    def covering(self, labels: pd.Index, group: str) -> tuple[Self, str | None]:
        """A covariance that has all these labels of a ``group``, and a note on how it got them."""
        lacking = labels[self.positions(labels) < 0].tolist()
        if not lacking:
            return self, None
        close = get_close_matches(text_of(lacking[0]), list(self._by_text)[:20_000], 1, 0.8)
        more = f", and {len(lacking) - 1:,} more" if len(lacking) > 1 else ""
        raise ValueError(
            f"Group {group!r} has the label {lacking[0]!r}{more}, which the {self.source} lacks."
            + (f" It has {close[0]!r}." if close else "")
            + f" Spell them alike, add them to the {self.source}, or drop their rows."
        )


class RelatedClusters(Clusters):
    """A group with a ``known`` covariance has all its levels, whether or not they have rows."""

    def __init__(self, known: Mapping[str, KnownCovariance]) -> None:
        super().__init__()
        self.known = dict(known)
        self.notes: list[str | None] = []

    def index(self, group: Term, values: Mapping[Node, Values]) -> Members:
        if (name := term_name(group)) not in self.known:
            return super().index(group, values)
        if name not in self.clusters:
            super().index(group, values)
            self.known[name], note = self.known[name].covering(self.clusters[name], name)
            self.clusters[name] = self.known[name].labels
            self.notes.append(note)
        labels = factor(values[group[0]])
        positions = np.append(self.known[name].positions(labels.categories), -1)
        return Members(name, positions[labels.codes].astype(np.int32))

    def check_terms(self, predictor: Predictor) -> None:
        terms: list[Bar | TermCall] = [*predictor.calls, *(x for x in predictor.bars if x.by)]
        for term in terms:
            if term.group and (name := term_name(term.group)) in self.known:
                raise ValueError(
                    f"{term.label!r} cannot have the known covariance of {name!r}. If its clusters "
                    "are independent, give it a copy of that column under another name."
                )


def known_covariances(given: Any, syntax: Syntax) -> dict[str, KnownCovariance]:
    """The argument ``covariance=``, checked against the formula."""
    if not isinstance(given, Mapping):
        raise TypeError("covariance must map groups to covariances, as in {'animal': kinship}.")
    bars = [bar for part in syntax.predictors.values() for bar in part.bars]
    groups = list(dict.fromkeys(term_name(bar.group) for bar in bars if len(bar.group) == 1))
    if unknown := [name for name in given if name not in groups]:
        raise ValueError(
            f"covariance names {unknown[0]!r}, but the formula has no term such as "
            f"(1 | {unknown[0]}) whose group is that one column. Its groups are {groups}."
        )
    return {name: _as_known(each, name) for name, each in given.items()}


def _as_known(given: Any, group: str) -> KnownCovariance:
    if isinstance(given, KnownCovariance):
        return given
    subject = f"The covariance of {group!r}"
    if not isinstance(given, pd.DataFrame):
        raise TypeError(
            f"{subject} must be a DataFrame with the labels on its rows and columns, or come from "
            f"models.pedigree, models.tree or models.neighbours. It is a {type(given).__name__}."
        )
    rows, columns = (pd.Index(map(text_of, x.tolist())) for x in (given.index, given.columns))
    for labels in (rows, columns):
        if not labels.is_unique:
            raise ValueError(f"{subject} has the label {labels[labels.duplicated()][0]!r} twice.")
    if len(stray := rows.symmetric_difference(columns)) or not len(rows):
        example = f", but only one of them has {stray[0]!r}" if len(stray) else ""
        raise ValueError(
            f"{subject} needs the same labels on its rows and its columns{example}. Read its file "
            "with index_col=0, or pass a table of parents through models.pedigree()."
        )
    ordered = given.iloc[:, columns.get_indexer(rows)]
    try:
        matrix = ordered.to_numpy(float, na_value=np.nan)
    except ValueError as error:
        raise ValueError(f"{subject} must hold numbers ({error}).") from None
    with np.errstate(invalid="ignore"):
        is_bad = ~(np.abs(matrix - matrix.T) <= 1e-6 * np.abs(np.nan_to_num(matrix)).max())
    if is_bad.any():
        i, j = divmod(int(is_bad.argmax()), len(rows))
        raise ValueError(
            f"{subject} must be finite and symmetric, but has {matrix[i, j]:g} for {rows[i]!r} "
            f"with {rows[j]!r}, and {matrix[j, i]:g} the other way round."
        )
    try:
        precision = Covariance(matrix)
    except ValueError as error:
        advice = " If its entries were rounded, save them with more digits."
        text = str(error).replace("The covariance", subject)
        raise ValueError(text + advice * ("semi-definite" in text)) from None
    return KnownCovariance("matrix", given.index, precision, {}, float(matrix.diagonal().mean()))
