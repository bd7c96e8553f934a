"""A design in reduced rows, and a response on it. These are plain arrays, and know no model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
from scipy.linalg import lstsq

from pgmm.integrators.gaussian.columns import Columns, Matrix, pooled
from pgmm.integrators.gaussian.covariance import Covariance
from pgmm.integrators.gaussian.linked_covariance import LinkedCovariance
from pgmm.integrators.gaussian.outer_effects import Layout, Outer
from pgmm.integrators.gaussian.units import Loadings, Rotation, Rows, Units

_VAGUE = 1e4  # an effects' sd, over the residual sd, at which they are all but fixed effects
_MANY_ROWS = 20_000  # from which it is worth trying to save a pass over them
_CANCELLED = 1e-3  # a sum of squares that falls below this share is summed from the rows again


class Design:
    """The rows, and the blocks with the units' first. It serves any number of responses."""

    def __init__(self, rows: Rows, blocks: Sequence[Loadings], layout: Layout | None) -> None:
        self.blocks, self.widths = blocks, [block.width for block in blocks]
        self.levels = [len(block.cluster) for block in blocks]
        self.rows = len(rows.cluster) if rows.frequency is None else rows.frequency.sum()
        self.rotation = Rotation(rows, blocks[0])
        self.outer = Outer(self.rotation, blocks[1:], layout) if layout else None

    @cached_property
    def largest_levels(self) -> list[float]:
        """For each block, the largest sum of a level's squared covariates."""
        return [np.bincount(b.level, (b.covariates**2).sum(axis=1)).max() for b in self.blocks]

    def covariance(
        self, factors: Sequence[np.ndarray], variances: np.ndarray, units: Units | None = None
    ) -> Covariance:
        """By default for all the units; or for the pooled ``units`` of a `Regression`."""
        units, groups = units or self.rotation.units, self.rotation.within_groups
        if self.outer is None:
            return Covariance(units, groups, factors[0], variances)
        return LinkedCovariance(units, groups, self.outer, factors, variances)

    def within_rows(self, matrix: np.ndarray) -> np.ndarray:
        """What the units' covariates leave of (row, column)."""
        return self.rotation.within(matrix, self.rotation.between(matrix))


class Regression:
    """``[X y]`` on a design, with a first fit taken off ``y``.

    That fit treats the effects as fixed. What it leaves within the units is about as small as the
    residuals, so no digits cancel later, however large the mean or the effects are.

    Attributes
    ----------
    centre : (coefficient,)
        The coefficients of that fit.
    matrix, columns
        The rows, and the same reduced.
    units, pooled
        Fewer units, with their columns, that give the same totals.
    """

    def __init__(self, design: Design, matrix: Matrix) -> None:
        self.design, self.matrix, rotation, outer = design, matrix, design.rotation, design.outer
        between = np.column_stack(
            [rotation.between(matrix.design) @ matrix.mixing, rotation.between(matrix.response)]
        )
        is_one_group = rotation.rows.groups == len(rotation.within_groups) == 1
        # `sizes` are the lengths of the columns whose products were rounded.
        if outer is None and is_one_group and len(matrix.response) > _MANY_ROWS:
            given, sizes = Columns.by_difference(rotation, matrix, between)
        else:
            given, sizes = Columns.of(rotation, outer, matrix, between), np.zeros(between.shape[1])
        gram = between.T @ between + given.within.sum(axis=0)
        ordinary = _least_squares(gram)
        weights, fitted = self._first_fit(given.combined(ordinary))
        weights = weights @ ordinary
        self.centre = -weights[-1, :-1]
        self.matrix = replace(matrix, response=matrix.times(weights[-1:])[:, 0])
        self.columns = given.combined(weights)
        if outer is not None and fitted is not None:
            removed = np.zeros((len(weights), *fitted.shape))
            removed[-1] = fitted
            self.columns = self.columns.less(outer, removed)
            self.matrix.response[:] -= outer.rows @ fitted.ravel()

        before = np.maximum(given.within[:, -1, -1], (np.abs(weights[-1]) @ sizes) ** 2)
        has_cancelled = (self.columns.within[:, -1, -1] < _CANCELLED * before).any()
        if has_cancelled or (gram.diagonal() < _CANCELLED * sizes**2).any():
            between[:, -1] = rotation.between(self.matrix.response)
            again = Columns.of(rotation, outer, self.matrix, between)
            self.columns = replace(again, removed=self.columns.removed)
        self.units, self.pooled = rotation.units, self.columns
        if outer is None:
            self.units, self.pooled = pooled(self.units, self.columns)

    def _first_fit(self, columns: Columns) -> tuple[np.ndarray, np.ndarray | None]:
        """The weights that take the coefficients' part off ``y``, and the outer effects."""
        factors = [_VAGUE * np.eye(width) for width in self.design.widths]
        vague = self.design.covariance(factors, np.ones(self.design.rotation.rows.groups))
        residuals = vague.residuals(columns)
        weights, fitted = _least_squares(vague.gram(residuals)), residuals.columns.removed
        return weights, None if fitted is None else np.tensordot(weights[-1], fitted, 1)

    def weights(self, coefficients: np.ndarray) -> np.ndarray:
        """Those of the columns in ``y - X @ coefficients``: (..., 1, column)."""
        result = np.ones((*coefficients.shape[:-1], 1, len(self.centre) + 1))
        result[..., 0, :-1] = self.centre - coefficients
        return result


def _least_squares(gram: np.ndarray) -> np.ndarray:
    """The combinations that keep each column but the last, and take its fit off that one."""
    weights = np.eye(len(gram))
    if len(gram) > 1 and np.isfinite(gram).all():
        weights[-1, :-1] = -lstsq(gram[:-1, :-1], gram[:-1, -1], 1e-13, lapack_driver="gelsy")[0]
    return weights
