"""Design matrices, which formulaic builds from variables that are already evaluated."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from itertools import product
from typing import Any

import formulaic
import numpy as np
import pandas as pd
from formulaic.materializers import FactorValues, PandasMaterializer
from formulaic.parser.types import Factor
from formulaic.parser.types import Term as Product
from formulaic.transforms.contrasts import ContrastsRegistry
from interface_meta import override
from scipy import sparse
from scipy.linalg import helmert

from pgmm.structure.sparsity import is_sparse_enough
from pgmm.threads import by_chunks

from .columns import spell
from .parser import Node
from .syntax import Term

MAX_CELLS = 2 * 10**9
_CELLS_AT_ONCE = 2**24  # of the columns that formulaic holds before they are written
_LEAST_ROWS = 4096  # in each of its calls, so that Python's time for a column stays small
_CACHED_CELLS = 100_000  # turned from columns into rows at a time, so that they stay in the cache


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

    def sparse_columns(self, values: np.ndarray, reduced: bool) -> list[sparse.csc_matrix]:
        if self.levels is None:
            matrix = sparse.csc_matrix(values.reshape(len(values), -1), dtype=float)
        elif not reduced or self.contrast == "treatment":
            matrix = sparse.eye(len(self.levels), format="csr")[values].tocsc()[:, int(reduced) :]
        else:
            matrix = sparse.csr_matrix(self._contrasts)[values].tocsc()
        return [matrix[:, j] for j in range(matrix.shape[1])]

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
    """The columns of some terms, in R's order.

    formulaic decides where a factor is reduced, and multiplies the columns. It sees only keys and
    arrays, since it would run a term's text as Python.
    """

    def __init__(self, terms: tuple[Term, ...], codings: Mapping[Node, Coding], most: int) -> None:
        self.terms = terms
        self.codings = {variable: codings[variable] for term in terms for variable in term}
        self._keys = {variable: f"v{i}" for i, variable in enumerate(self.codings)}
        self._least = self._least_columns(most)
        one = Factor("1", eval_method="literal")
        products = [
            Product([Factor(self._keys[x], eval_method="lookup") for x in t] or [one])
            for t in terms
        ]
        self._formula = formulaic.SimpleFormula(products, _ordering="none")
        self._structure: Any = None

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
        step = max(_LEAST_ROWS, _CELLS_AT_ONCE // max(self._least, 1))
        columns = self._build(values, slice(0, min(step, rows)), "numpy")
        matrix = np.empty((rows, len(columns)))
        for start in range(0, rows, step):
            at = slice(start, min(start + step, rows))
            _write(matrix[at], self._build(values, at, "numpy") if start else columns)
        return matrix

    def sparse(self, values: Mapping[Node, np.ndarray], rows: int) -> sparse.csr_array:
        """The same matrix, in memory that follows its entries that are not zero."""
        return sparse.csr_array(self._build(values, slice(0, rows), "sparse"))

    def _build(self, values: Mapping[Node, np.ndarray], rows: slice, output: str) -> Any:
        context = {
            key: FactorValues(
                values[variable][rows],
                kind="categorical",
                spans_intercept=self.codings[variable].levels is not None,
                encoder=partial(_encode, self.codings[variable], values[variable][rows], output),
            )
            for variable, key in self._keys.items()
        }
        spec = formulaic.ModelSpec(self._formula, output=output, na_action="ignore")
        frame = pd.DataFrame(index=pd.RangeIndex(rows.stop - rows.start))
        built = (_Columns if output == "numpy" else PandasMaterializer)(
            frame, context
        ).get_model_matrix(spec)
        self._structure = built.model_spec.structure
        return built.__wrapped__

    @cached_property
    def names_by_term(self) -> list[list[str]]:
        """Each term's columns, such as ``arm[drug]:time``. The first variable varies fastest."""
        if self._structure is None:
            blank = {
                x: np.zeros((1, *filter(None, [c.width])), int) for x, c in self.codings.items()
            }
            self._build(blank, slice(0, 1), "numpy")
        codings = {key: self.codings[variable] for variable, key in self._keys.items()}
        found = []
        for term in self._structure:
            names: list[str] = []
            for scoped in term.scoped_terms:
                parts = [codings[x.factor.expr].names(x.reduced) for x in scoped.factors]
                names += (":".join(each[::-1]) or "Intercept" for each in product(*parts[::-1]))
            found.append(names)
        return found

    @property
    def names(self) -> list[str]:
        return [name for names in self.names_by_term for name in names]

    def with_contrasts(self, contrast: str) -> "Layout":
        codings = {x: replace(coding, contrast=contrast) for x, coding in self.codings.items()}
        return Layout(self.terms, codings, len(self.names))


class _Columns(PandasMaterializer):
    """Gives a list of columns. formulaic's own class would copy each three times to stack them."""

    @override
    def _get_columns_for_term(self, factors: list, spec: Any, scale: float = 1) -> dict[str, Any]:
        choices = product(*(factor.items() for factor in factors[::-1]))
        return {
            ":".join(name for name, _ in each): reduce(np.multiply, (x for _, x in each))
            for each in choices
        }

    @override
    def _encode_constant(
        self, value: Any, metadata: Any, encoder_state: Any, spec: Any, drop_rows: Any
    ) -> Any:
        return np.broadcast_to(float(value), self.nrows)

    @override
    def _combine_columns(self, cols: Any, spec: Any, drop_rows: Any) -> Any:
        return [column for _, column in cols]


def _write(matrix: np.ndarray, columns: list[np.ndarray]) -> None:
    def write(at: slice) -> None:
        matrix[at] = np.array([column[at] for column in columns], float).T

    if columns:
        by_chunks(write, len(matrix), max(1024, _CACHED_CELLS // len(columns)))


class TooWide(Exception):
    """The name of the widest term, and the least number of columns in all."""


def term_name(term: Term) -> str:
    return ":".join(variable.label for variable in term) or "Intercept"


def _encode(
    coding: Coding, values: np.ndarray, output: str, _: Any, reduced_rank: bool, **unused: Any
) -> FactorValues:
    columns = (coding.sparse_columns if output == "sparse" else coding.columns)(
        values, reduced_rank
    )
    return FactorValues(dict(enumerate(columns)), spans_intercept=False)  # already reduced
