"""Design matrices. formulaic chooses the columns; filling them here saves two copies of each."""

import re
from collections.abc import Mapping
from functools import lru_cache, reduce

import numpy as np
import pandas as pd
from formulaic import model_matrix

from pgmm.threads import by_chunks

from .columns import Values

# A product of variables, each with its level or column if it has several. The intercept is empty.
type Column = tuple[tuple[str, int | None], ...]

_CELLS = 100_000  # filled at a time, so that they stay in the cache
MAX_CELLS = 2 * 10**9


def layout(terms: tuple[tuple[str, ...], ...], values: Mapping[str, Values]) -> list[Column]:
    """The columns of these terms, in R's order and with treatment contrasts."""
    used = {key: values[key] for term in terms for key in term}
    factors = {k: len(v.categories) for k, v in used.items() if isinstance(v, pd.Categorical)}
    shapes = {key: value.shape[1:] for key, value in used.items() if key not in factors}
    return _layout(terms, tuple(factors.items()), tuple(shapes.items())) if terms else []


@lru_cache(maxsize=128)
def _layout(terms: tuple, factors: tuple, shapes: tuple) -> list[Column]:
    row = pd.DataFrame({key: pd.Categorical([0], range(size)) for key, size in factors}, index=[0])
    one = np.ones(1)
    numbers = {key: dict.fromkeys(range(*shape), one) if shape else one for key, shape in shapes}
    formula = " + ".join(["0", *(":".join(term) or "1" for term in terms)])
    names = model_matrix(formula, row, context=numbers, output="numpy").model_spec.column_names
    parts = [re.findall(r"(v\d+)(?:\[(?:T\.)?(\d+)\])?", name) for name in names]
    return [tuple((key, int(level) if level else None) for key, level in part) for part in parts]


def fill(columns: list[Column], values: Mapping[str, Values], rows: int) -> np.ndarray:
    """The matrix of these columns, of shape (row, column)."""
    if rows * len(columns) > MAX_CELLS:
        raise ValueError(
            f"The design matrix would have {rows} rows and {len(columns)} columns. "
            "Make a factor with so many levels a group, as in (1 | g)."
        )
    matrix = np.empty((rows, len(columns)))

    def part(key: str, level: int | None, at: slice) -> np.ndarray:
        value = values[key]
        if isinstance(value, pd.Categorical):
            return value.codes[at] == level
        return value[at] if level is None else value[at, level]

    def chunk(at: slice) -> None:
        block = np.empty(matrix[at].shape[::-1])
        for target, column in zip(block, columns, strict=True):
            target[:] = reduce(np.multiply, [part(*each, at) for each in column]) if column else 1
        matrix[at] = block.T

    by_chunks(chunk, rows, max(1024, _CELLS // max(len(columns), 1)))
    return matrix
