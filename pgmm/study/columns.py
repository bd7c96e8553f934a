"""A matrix with a response in each column, read a few columns at a time."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy import sparse

from pgmm.frames import as_frame, is_foreign_frame
from pgmm.structure.pymc.roles import quote

# Numbers read at once. A matrix that is stored by rows takes a whole pass for any of its columns.
_SLAB = 1 << 22


@dataclass(frozen=True)
class Columns:
    """An array, a DataFrame, a sparse matrix or a Dask array, which is never copied whole."""

    matrix: Any
    names: pd.Index
    labels: pd.Index  # of the rows

    @classmethod
    def of(cls, responses: Any) -> Columns:
        if isinstance(responses, xr.DataArray):  # whose data may be Dask's
            found = cls.of(responses.data)
            labels, names = map(responses.get_index, responses.dims)
            return cls(found.matrix, _distinct(names), labels)
        matrix = as_frame(responses) if is_foreign_frame(responses) else responses
        if sparse.issparse(matrix):
            matrix = (
                matrix if matrix.format in ("csr", "csc") or matrix.ndim != 2 else matrix.tocsc()
            )
        elif not (isinstance(matrix, pd.DataFrame) or _is_dask(matrix)):
            matrix = matrix if np.ma.isMaskedArray(matrix) else np.asarray(matrix)
        if np.isnan(matrix.shape).any():
            raise ValueError("responses has an unknown shape. Call its compute_chunk_sizes().")
        if matrix.ndim != 2 or not matrix.shape[1]:
            raise ValueError(
                f"responses has the shape {matrix.shape}, and needs a row for each row of the data "
                "and a column for each response. For a single response, use pgmm.fit."
            )
        if not isinstance(matrix, pd.DataFrame):
            if matrix.dtype.kind not in "biuf":
                raise ValueError(f"responses must hold numbers, not {matrix.dtype}.")
            return cls(matrix, *map(pd.RangeIndex, matrix.shape[::-1]))
        if text := [name for name, dtype in matrix.dtypes.items() if dtype.kind not in "biuf"]:
            raise ValueError(
                f"responses must hold numbers, and {quote(map(str, text[:5]))} do not."
            )
        return cls(matrix, _distinct(matrix.columns), matrix.index)

    @property
    def rows(self) -> int:
        return self.matrix.shape[0]

    @property
    def is_dask(self) -> bool:
        return _is_dask(self.matrix)

    def spans(self, size: int) -> list[range]:
        """Runs of up to ``size`` columns. None straddles two chunks of a Dask array."""
        ends = np.cumsum([0, *(self.matrix.chunks[1] if self.is_dask else [len(self.names)])])
        return [range(a, b)[i : i + size] for a, b in pairwise(ends) for i in range(0, b - a, size)]

    def lazy(self, spans: list[range]) -> list[Any]:
        """The blocks of a Dask array, as Dask's delayed values. ``spans`` cover all columns."""
        return list(self.matrix.rechunk((-1, tuple(map(len, spans)))).to_delayed()[0])

    def blocks(self, spans: list[range]) -> Iterator[Any]:
        """These runs of columns, which are in order, each as an array or a sparse matrix."""
        filled = self.matrix.nnz / len(self.names) if sparse.issparse(self.matrix) else self.rows
        slab: Any
        held, slab = range(0), None
        for span in spans:
            if span.stop > held.stop:
                width = len(span) * max(1, int(_SLAB / (filled + 1) / len(span)))
                held, slab = range(span.start, span.start + width), None
                slab = self.read(held)
            yield slab[:, span.start - held.start : span.stop - held.start]

    def read(self, span: range) -> Any:
        at = slice(span.start, span.stop)
        if isinstance(self.matrix, pd.DataFrame):
            return self.matrix.iloc[:, at].to_numpy(float, na_value=np.nan)
        part = self.matrix[:, at].compute() if self.is_dask else self.matrix[:, at]
        return part.tocsc() if sparse.issparse(part) else part


def _distinct(names: pd.Index) -> pd.Index:
    if names.has_duplicates:
        raise ValueError(
            f"responses has several columns named {names[names.duplicated()][0]!r}. Give each a "
            "name of its own."
        )
    return names.to_flat_index()


def _is_dask(matrix: Any) -> bool:
    # Dask is optional. Whoever holds one of its arrays has imported it.
    return "dask.array" in sys.modules and isinstance(matrix, sys.modules["dask.array"].Array)


def dense(block: Any) -> np.ndarray:
    """(response, row) from a block (row, response). A masked value is missing."""
    values = block.T.toarray() if sparse.issparse(block) else block.T
    return np.ma.filled(values.astype(float, order="C"), np.nan)
