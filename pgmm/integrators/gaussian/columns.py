"""The columns of ``X`` and ``y`` in reduced rows."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pgmm.integrators.gaussian.outer_effects import Outer, times
from pgmm.integrators.gaussian.units import Index, Rotation, Units, distinct, select

_EQUAL = 1e-14  # the rounding between the covariates of two units with one design
_MANY_UNITS = 2000  # with fewer, pooling takes longer than it saves


@dataclass(frozen=True)
class Matrix:
    """``[design @ mixing, response]``. It is never formed whole, which saves passes over memory.

    The ``design`` may be sparse.
    """

    design: Any
    mixing: np.ndarray
    response: np.ndarray

    def rows(self, rows: Index) -> np.ndarray:
        part = self.design[rows] @ np.column_stack([self.mixing, np.zeros(len(self.mixing))])
        part[:, -1] = self.response[rows]
        return part

    def times(self, weights: np.ndarray) -> np.ndarray:
        """(row, batch) from the columns' weights (batch, column)."""
        result = self.design @ (self.mixing @ weights[:, :-1].T)
        result += self.response[:, None] * weights[:, -1]
        return result


@dataclass(frozen=True)
class Columns:
    """Some columns of data, less a multiple of the outer effects' columns.

    Attributes
    ----------
    between : (..., column, slot, unit)
    within : (..., group, column, column)
        The cross-products of the within rows, for the groups that have any.
    with_outer : (..., group, column, bin, outer column)
        Those with the outer effects' within rows.
    removed : (..., column, bin, outer column)
        The multiple that was taken off. The last two are ``None`` without outer effects.
    """

    between: np.ndarray
    within: np.ndarray
    with_outer: np.ndarray | None = None
    removed: np.ndarray | None = None

    @classmethod
    def of(
        cls, rotation: Rotation, outer: Outer | None, matrix: Matrix, between: np.ndarray
    ) -> Columns:
        """From the rows, and the ``between`` rows (slot * unit, column) that they give."""
        groups, count = len(rotation.within_groups), between.shape[1]
        within = np.zeros((groups, count, count))
        with_outer = np.zeros((groups, count, *(outer.has_within.shape if outer else (0, 0))))
        for group, chunks in enumerate(rotation.within_rows):
            for rows in chunks:
                part = rotation.within(matrix.rows(rows), between, rows)
                within[group] += part.T @ part
                if outer and outer.has_within.any():
                    sums = (select(outer.rows, rows).T @ part).T
                    with_outer[group] += sums.reshape(with_outer.shape[1:]) * outer.has_within
        by_column = np.ascontiguousarray(between.T).reshape(count, *rotation.units.group.shape)
        if outer is None:
            return cls(by_column, within)
        return cls(by_column, within, with_outer, np.zeros(with_outer.shape[1:]))

    @classmethod
    def by_difference(
        cls, rotation: Rotation, matrix: Matrix, between: np.ndarray
    ) -> tuple[Columns, np.ndarray]:
        """The quick way for one group, with the lengths to which its rounding is relative."""
        design, mixing, response = matrix.design, matrix.mixing, matrix.response
        raw, total = design.T @ design, np.empty((between.shape[1], between.shape[1]))
        total[:-1, :-1], total[-1, -1] = mixing.T @ raw @ mixing, response @ response
        total[-1, :-1] = total[:-1, -1] = response @ design @ mixing
        within = (total - between.T @ between)[None]
        by_column = np.ascontiguousarray(between.T).reshape(-1, *rotation.units.group.shape)
        sizes = np.append(raw.diagonal() ** 0.5 @ np.abs(mixing), total[-1, -1] ** 0.5)
        return cls(by_column, within), sizes

    def combined(self, weights: np.ndarray) -> Columns:
        """The combinations that the rows of ``weights`` (..., new column, column) give."""
        by_group = weights[..., None, :, :]
        between, within = combine(weights, self.between), by_group @ self.within @ by_group.mT
        if self.with_outer is None or self.removed is None:
            return Columns(between, within)
        with_outer, removed = combine(by_group, self.with_outer), combine(weights, self.removed)
        return Columns(between, within, with_outer, removed)

    def less(self, outer: Outer, removed: np.ndarray) -> Columns:
        """With this multiple of the outer effects' columns taken off, in place of the last."""
        assert self.with_outer is not None and self.removed is not None
        step = self.removed - removed
        steps = step[..., None, :, :, :]
        with_outer = self.with_outer + times(steps, outer.within)
        within = self.within + flat(steps) @ flat(self.with_outer).mT
        within += flat(with_outer) @ flat(steps).mT
        return Columns(self.between + outer.spread(step), within, with_outer, removed)


def flat(x: np.ndarray) -> np.ndarray:
    """With its last two axes as one."""
    return x.reshape(*x.shape[:-2], x.shape[-2] * x.shape[-1])


def combine(weights: np.ndarray, x: np.ndarray) -> np.ndarray:
    """(..., new, a, b) from weights (..., new, column) and (..., column, a, b)."""
    result = weights @ flat(x)
    return result.reshape(*result.shape[:-1], *x.shape[-2:])


def pooled(units: Units, columns: Columns) -> tuple[Units, Columns]:
    """Fewer units with the same total likelihood, where there are no outer effects.

    Units with one design have one covariance, so only the cross-products of their between rows
    matter. The rows of the triangular root of those stand in for the units.
    """
    count, width = len(units.multiplicity), columns.between[..., 0].size
    if count < _MANY_UNITS:
        return units, columns
    design = np.vstack([units.covariates.reshape(-1, count), units.group])
    if len(distinct(design[:, :_MANY_UNITS], _EQUAL)[0]) > _MANY_UNITS / 2:
        return units, columns
    first, kind = distinct(design, _EQUAL)
    sizes = np.bincount(kind)
    is_common = sizes > 4 * width
    values = columns.between.reshape(width, count)
    rare = np.flatnonzero(~is_common[kind])
    order, ends = np.argsort(kind), np.cumsum(sizes)
    roots = [
        np.linalg.qr(values.take(order[ends[i] - sizes[i] : ends[i]], axis=1).T, mode="r").T
        for i in np.flatnonzero(is_common)
    ]
    kept = np.concatenate([rare, np.repeat(first[is_common], width)])
    multiplicity = np.concatenate([np.ones(len(rare)), np.repeat(sizes[is_common] / width, width)])
    between = np.hstack([values[:, rare], *roots]).reshape(*columns.between.shape[:-1], -1)
    covariates, group = units.covariates.take(kept, axis=-1), units.group.take(kept, axis=-1)
    fewer = Units(covariates, group, multiplicity, units.within_counts)
    return fewer, replace(columns, between=between)
