"""Design matrices, from variables that are already evaluated."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, reduce
from itertools import chain, product
from typing import Any

import formulaic
import numpy as np
import pandas as pd
from formulaic.parser.types import Factor
from formulaic.parser.types import Term as Product
from formulaic.transforms.contrasts import ContrastsRegistry
from scipy import sparse
from scipy.linalg import helmert

from pgmm.structure.sparsity import Entries, is_sparse_enough
from pgmm.threads import by_chunks

from .columns import spell
from .parser import Node
from .syntax import Term

MAX_CELLS = 2 * 10**9
_LEAST_ROWS = 1024  # made at a time, so that Python's time for a column stays small
_CACHED_CELLS = 100_000  # made at a time, so that they stay in the cache

type Block = list[tuple[Node, bool]]  # variables whose columns are multiplied; each may be reduced


@dataclass(frozen=True, eq=False)
class Coding:
    """How one variable becomes columns: a factor has `levels`, and a basis has a `width`."""

    label: str
    levels: pd.Index | None = None
    width: int | None = None
    contrast: str = "treatment"
    is_logical: bool = False
    is_ordered: bool = False

    def size(self, reduced: bool) -> int:
        """Its number of columns. A reduced factor has one less, since a margin spans the rest."""
        return (self.width or 1) if self.levels is None else len(self.levels) - reduced

    @property
    def entries(self) -> int:
        """The most of its columns that are not zero in one row."""
        has_indicators = self.levels is not None and self.contrast in ("treatment", "SAS")
        return 1 if has_indicators else self.size(False)

    def names(self, reduced: bool) -> list[str]:
        if self.levels is None:
            parts: Any = range(self.width or 0)
        elif reduced and self.is_logical:
            parts = []
        elif reduced and self.contrast == "poly":
            parts = [".L", ".Q", ".C", *(f"^{k}" for k in range(4, len(self.levels)))]
        else:
            drops_last = self.contrast in ("sum", "SAS")
            parts = map(spell, self.levels.tolist()[int(reduced and not drops_last) :])
        return [f"{self.label}[{part}]" for part in parts][: self.size(reduced)] or [self.label]

    def columns(self, values: np.ndarray, reduced: bool) -> list[np.ndarray]:
        """From numbers, or from a factor's codes."""
        if self.levels is None:
            return [values] if self.width is None else list(values.T)
        if not reduced or self.contrast == "treatment":
            return [values == code for code in range(reduced, len(self.levels))]
        return [column[values] for column in self._contrasts.T]

    def nonzero(self, values: np.ndarray, reduced: bool) -> tuple[np.ndarray, np.ndarray]:
        """Each row's `entries`, and their places among the columns: both (row, entry)."""
        if self.levels is None:
            entries = values.reshape(len(values), -1)
            return entries, np.broadcast_to(np.arange(entries.shape[1]), entries.shape)
        if not reduced or self.contrast == "treatment":
            return values[:, None] >= reduced, (values[:, None] - reduced).clip(0)
        places = np.argsort(self._contrasts == 0, axis=1, kind="stable")[:, : self.entries]
        return np.take_along_axis(self._contrasts, places, 1)[values], places[values]

    @cached_property
    def _contrasts(self) -> np.ndarray:
        if self.contrast == "orthonormal":
            return helmert(self.size(False)).T
        if self.contrast == "differences":  # from the level that sorts first, whatever its place
            assert self.levels is not None
            labels = self.levels if self.levels.dtype.kind in "iuf" else self.levels.astype(str)
            centred = np.eye(len(labels)) - 1 / len(labels)
            return np.delete(centred, np.argsort(labels.tolist())[0], axis=1)
        kind = getattr(ContrastsRegistry, self.contrast)
        return np.asarray(kind().get_coding_matrix(list(range(self.size(False)))), float)


class Layout:
    """The columns of some terms, in R's order. Within a term the first variable varies fastest."""

    def __init__(self, terms: tuple[Term, ...], codings: Mapping[Node, Coding], most: int) -> None:
        self.terms = terms
        self.codings = {variable: codings[variable] for term in terms for variable in term}
        self._least = self._least_columns(most)

    @cached_property
    def _blocks(self) -> list[list[Block]]:
        """By term. One whose margins are absent needs several to span its cells."""
        variables = list(self.codings)
        found = _reductions(
            tuple(tuple(map(variables.index, term)) for term in self.terms),
            tuple(coding.levels is not None for coding in self.codings.values()),
        )
        return [[[(variables[i], x) for i, x in block] for block in term] for term in found]

    def _least_columns(self, most: int) -> int:
        """The matrix spans each term's cells, and also has each term's reduced columns."""
        cells, reduced = (
            [math.prod(self.codings[x].size(is_reduced) for x in term) for term in self.terms]
            for is_reduced in (False, True)
        )
        if (count := max([*cells, sum(reduced)])) > most:
            raise TooWide(term_name(self.terms[cells.index(max(cells))]), count)
        return count

    @cached_property
    def is_sparse(self) -> bool:
        """Whether its rows are mostly zeros, whatever the data are."""
        entries = sum(math.prod(self.codings[x].entries for x in term) for term in self.terms)
        return is_sparse_enough(self._least, entries)

    def matrix(self, values: Mapping[Node, np.ndarray], rows: int) -> np.ndarray:
        """(row, column), from each variable's numbers or codes."""
        if rows * self._least > MAX_CELLS:
            raise ValueError(
                f"The design matrix would have {rows} rows and {self._least} columns. "
                "Make a factor with so many levels a group, as in (1 | g)."
            )
        matrix = np.empty((rows, len(self.names)))

        def write(at: slice) -> None:
            own, columns = matrix[at], list[np.ndarray]()
            for block in chain.from_iterable(self._blocks):
                parts = [self.codings[x].columns(values[x][at], reduced) for x, reduced in block]
                choices = product(*parts[::-1]) if block else [[np.ones(len(own))]]
                columns += (reduce(np.multiply, each) for each in choices)
            own[:] = np.array(columns, float).T

        if matrix.size:
            by_chunks(write, rows, max(_LEAST_ROWS, _CACHED_CELLS // matrix.shape[1]))
        return matrix

    def sparse(self, values: Mapping[Node, np.ndarray], rows: int) -> sparse.csr_array:
        """The same matrix, in memory that follows its entries that are not zero."""
        parts = []
        for block in chain.from_iterable(self._blocks):
            entries, places, width = np.ones((rows, 1)), np.zeros((rows, 1), int), 1
            for x, reduced in block:
                own, at = self.codings[x].nonzero(values[x], reduced)
                entries = (own[:, :, None] * entries[:, None]).reshape(rows, -1)
                places = (at[:, :, None] * width + places[:, None]).reshape(rows, -1)
                width *= self.codings[x].size(reduced)
            parts += [Entries(entries, places).matrix(width)] if width else []
        return sparse.hstack(parts, format="csr")

    @cached_property
    def names_by_term(self) -> list[list[str]]:
        """Each term's columns, such as ``arm[drug]:time``."""

        def names(block: Block) -> list[str]:
            parts = [self.codings[x].names(reduced) for x, reduced in block]
            return [":".join(each[::-1]) or "Intercept" for each in product(*parts[::-1])]

        return [[name for block in blocks for name in names(block)] for blocks in self._blocks]

    @property
    def names(self) -> list[str]:
        return [name for names in self.names_by_term for name in names]

    def with_contrasts(self, contrast: str) -> "Layout":
        codings = {x: replace(coding, contrast=contrast) for x, coding in self.codings.items()}
        return Layout(self.terms, codings, len(self.names))


@lru_cache
def _reductions(terms: tuple[tuple[int, ...], ...], is_factor: tuple[bool, ...]) -> list[Any]:
    """Where formulaic reduces each numbered variable, by term and block.

    It sees only made-up names and rows, since it would run a term's text as Python.
    """
    one = Factor("1", eval_method="literal")
    products = (Product([Factor(f"v{i}", eval_method="lookup") for i in t] or [one]) for t in terms)
    rows = {f"v{i}": pd.Categorical([0, 1]) if x else [0.0, 1.0] for i, x in enumerate(is_factor)}
    formula = formulaic.SimpleFormula(list(products), _ordering="none")
    built: Any = formula.get_model_matrix(pd.DataFrame(rows, range(2)), output="numpy")
    return [
        [
            [(int(x.factor.expr[1:]), x.reduced) for x in block.factors]
            for block in term.scoped_terms
        ]
        for term in built.model_spec.structure
    ]


class TooWide(Exception):
    """The name of the widest term, and the least number of columns in all."""


def term_name(term: Term) -> str:
    return ":".join(variable.label for variable in term) or "Intercept"
