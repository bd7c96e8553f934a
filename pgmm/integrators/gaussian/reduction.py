"""A design in reduced rows, and a response on it. These are plain arrays, and know no model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pgmm.integrators.gaussian.columns import Columns, flat, pooled
from pgmm.integrators.gaussian.covariance import Covariance
from pgmm.integrators.gaussian.linked import LinkedCovariance
from pgmm.integrators.gaussian.outer import Layout, Outer, apply
from pgmm.integrators.gaussian.units import Loadings, Rotation, Rows, Units

_VAGUE = 1e4  # an effects' sd, over the residual sd, at which they are all but fixed effects


class Design:
    """The rows, and the blocks with the units' first. It serves any number of responses."""

    def __init__(self, rows: Rows, blocks: Sequence[Loadings], layout: Layout | None) -> None:
        self.widths = [block.width for block in blocks]
        self.rotation = Rotation(rows, blocks[0])
        self.outer = layout and Outer(self.rotation, blocks[1:], layout)

    def covariance(
        self, factors: Sequence[np.ndarray], variances: np.ndarray, units: Units | None = None
    ) -> Covariance:
        """By default for all the units; or for the pooled ``units`` of a `Regression`."""
        units, groups = units or self.rotation.units, self.rotation.within_groups
        if self.outer is None:
            return Covariance(units, groups, factors[0], variances)
        return LinkedCovariance(units, groups, self.outer, factors, variances)

    def within_rows(self, effects: np.ndarray) -> np.ndarray:
        """What outer ``effects`` (..., bin, column) add to the within rows: (row, batch)."""
        assert self.outer is not None
        return self.rotation.split(apply(self.outer.rows, effects * self.outer.has_within).T)[1]


class Regression:
    """``[X y]`` on a design, with a first fit taken off ``y``.

    That fit treats the effects as fixed. What it leaves within the units is about as small as the
    residuals, so no digits cancel later, however large the mean or the effects are.

    Attributes
    ----------
    centre : (coefficient,)
        The coefficients of that fit.
    columns, rest
        The reduced columns, and their within rows (row, column).
    units, pooled
        Fewer units, with their columns, that give the same totals.
    """

    def __init__(self, design: Design, matrix: np.ndarray) -> None:
        self.design, rotation, outer = design, design.rotation, design.outer
        between, self.rest = rotation.split(matrix)
        columns = Columns.of(rotation, outer, between, self.rest)
        ordinary = _least_squares(flat(between) @ flat(between).T + columns.within.sum(axis=0))
        columns = columns.combined(ordinary)

        factors = [_VAGUE * np.eye(width) for width in design.widths]
        vague = design.covariance(factors, np.ones(rotation.rows.groups))
        residuals = vague.residuals(columns)
        weights = _least_squares(vague.gram(residuals))
        response = weights[-1] @ ordinary
        self.centre = -response[:-1]

        between[-1] = np.tensordot(weights[-1], columns.between, 1)
        self.rest[:, -1] = self.rest @ response
        if outer is not None:
            fitted = np.tensordot(weights[-1], residuals.columns.removed, 1)
            between[-1] -= outer.spread(fitted)
            if outer.has_within.any():
                self.rest[:, -1] -= design.within_rows(fitted)[:, 0]
        self.columns = Columns.of(rotation, outer, between, self.rest)
        self.units, self.pooled = rotation.units, self.columns
        if outer is None:
            self.units, self.pooled = pooled(self.units, self.columns)
        else:
            removed = np.zeros((len(between), *fitted.shape))
            removed[-1] = fitted
            self.columns = self.pooled = replace(self.columns, removed=removed)

    def weights(self, coefficients: np.ndarray) -> np.ndarray:
        """Those of the columns in ``y - X @ coefficients``: (..., 1, column)."""
        result = np.ones((*coefficients.shape[:-1], 1, len(self.centre) + 1))
        result[..., 0, :-1] = self.centre - coefficients
        return result


def _least_squares(gram: np.ndarray) -> np.ndarray:
    """The combinations that keep each column but the last, and take its fit off that one."""
    weights = np.eye(len(gram))
    if len(gram) > 1 and np.isfinite(gram).all():
        weights[-1, :-1] = -np.linalg.lstsq(gram[:-1, :-1], gram[:-1, -1], rcond=1e-13)[0]
    return weights
