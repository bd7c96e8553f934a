"""The fixed terms of a predictor, for tests of terms and for marginal means."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.linalg import qr_multiply, solve_triangular

from pgmm.structure.sparsity import Entries

from ..formula.matrix import Layout, term_name
from ..formula.parser import Node
from .contents import tagged
from .design import Encoder


@dataclass(frozen=True)
class FixedTerm:
    """A term's columns of the design matrix, and the labels of the variables that it multiplies."""

    columns: np.ndarray
    variables: tuple[str, ...]
    numbers: tuple[str, ...]  # those of the variables that are not factors


class FixedPart:
    """The fixed part of one linear predictor. ``containers`` name the model's data, by role."""

    def __init__(self, encoder: Encoder, part: str, containers: Mapping[str, str]) -> None:
        self._encoder, self._part, self._containers = encoder, part, containers
        self._layout: Layout = encoder.layouts[part]
        self._hidden = encoder.hidden_columns(part)
        self._offsets = encoder.syntax.predictors[part].offsets

    @property
    def names(self) -> tuple[str, ...]:
        """The labels of the coefficients."""
        return tuple(self._layout.names[self._hidden :])

    @property
    def has_hidden_intercept(self) -> bool:
        """Whether cutpoints stand for the intercept, as in an ordinal model."""
        return bool(self._hidden)

    @cached_property
    def terms(self) -> dict[str, FixedTerm]:
        """By their names in the formula, without the intercept."""
        terms, start = {}, -self._hidden
        for term, names in zip(self._layout.terms, self._layout.names_by_term, strict=True):
            if term and names:
                labels = tuple(variable.label for variable in term)
                numbers = tuple(x.label for x in term if self._layout.codings[x].levels is None)
                terms[term_name(term)] = FixedTerm(start + np.arange(len(names)), labels, numbers)
            start += len(names)
        return terms

    def matrix(self, frame: pd.DataFrame) -> np.ndarray:
        """The design matrix of new rows, (row, coefficient)."""
        values = self._values(frame, list(self._layout.codings))
        return self._encoder.fixed_matrix(self._part, values, len(frame), is_sparse=False)

    def sparse_matrix(self, frame: pd.DataFrame) -> sparse.csr_array:
        """The same, without ever being dense."""
        values = self._values(frame, list(self._layout.codings))
        return self._encoder.fixed_matrix(self._part, values, len(frame), is_sparse=True)

    def fitted_matrix(self, data: Callable[[str], np.ndarray]) -> Any:
        """The matrix of the model's own rows, sparse or not, from its ``data`` by name."""
        values = data(self._containers[tagged("X", self._part)])
        if not self._layout.is_sparse:
            return values
        columns = data(self._containers[tagged("X_columns", self._part)])
        return Entries(values, columns).matrix(len(self.names))

    def offset(self, frame: pd.DataFrame) -> np.ndarray:
        found = self._encoder.offset(self._part, self._values(frame, list(self._offsets)))
        return np.zeros(len(frame)) if found is None else found

    def _values(self, frame: pd.DataFrame, variables: list[Node]) -> dict[Node, np.ndarray]:
        columns = self._encoder.columns(frame, variables)
        return {x: self._encoder.covariate(x, columns, frame.index) for x in variables}

    @cached_property
    def sum_coding(self) -> np.ndarray:
        """T such that ``T @ beta`` are the coefficients under orthonormal sum-to-zero contrasts."""
        return self._coding("orthonormal")

    @cached_property
    def difference_coding(self) -> np.ndarray:
        """The same for sum-to-zero contrasts whose coefficients are differences between levels."""
        return self._coding("differences")

    @cached_property
    def constant(self) -> np.ndarray:
        """The coefficients that add one to every row, or zeros if there are none."""
        values, rows = _spanning_values(self._layout)
        matrix = self._layout.matrix(values, rows)[:, self._hidden :]
        found = np.linalg.lstsq(matrix, np.ones(rows))[0]
        return found * np.allclose(matrix @ found, 1)

    def _coding(self, contrast: str) -> np.ndarray:
        values, rows = _spanning_values(self._layout)
        summed = self._layout.with_contrasts(contrast).matrix(values, rows)
        products, root = qr_multiply(summed, self._layout.matrix(values, rows).T)
        change = solve_triangular(root, products.T)
        change[np.abs(change) < 1e-10] = 0  # the rounding error of exact zeros
        return change[self._hidden :, self._hidden :]


def _spanning_values(layout: Layout) -> tuple[dict[Node, np.ndarray], int]:
    """Made-up rows that keep the columns independent: each term's cells, with all else random."""
    rng = np.random.default_rng(0)
    parts: dict[Node, list[Any]] = {variable: [] for variable in layout.codings}
    total = 0
    for term in layout.terms:
        sizes = [layout.codings[variable].size(False) for variable in term]
        rows = 2 * int(np.prod(sizes))  # twice, so that chance leaves no column dependent
        cells = dict(zip(term, np.indices([2, *sizes]).reshape(-1, rows)[1:], strict=True))
        for variable, coding in layout.codings.items():
            if coding.levels is None:
                parts[variable].append(rng.normal(size=(rows, *filter(None, [coding.width]))))
            else:
                parts[variable].append(
                    cells.get(variable, rng.integers(coding.size(False), size=rows))
                )
        total += rows
    return {variable: np.concatenate(each) for variable, each in parts.items()}, total
