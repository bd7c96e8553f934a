"""Each independent cluster's share of the log likelihood, and of its gradient."""

from __future__ import annotations

import numpy as np

from pgmm.integrators.gaussian.covariance import Covariance, Residuals
from pgmm.integrators.gaussian.linear_model import LinearModel
from pgmm.integrators.gaussian.linked_covariance import LinkedCovariance
from pgmm.integrators.gaussian.outer_effects import apply
from pgmm.integrators.gaussian.variance_point import Point
from pgmm.integrators.sums import Sums


class Shares:
    """The within rows are pooled over the clusters in the totals, so these go back to the rows."""

    def __init__(self, model: LinearModel) -> None:
        self.model, self.design, self.regression = model, model.design, model.regression
        self.rotation, count = model.design.rotation, model.rows.clusters
        self.by_unit = Sums(self.rotation.cluster, count)
        self.by_cell = Sums(self.rotation.cell_cluster, count)
        self.by_row = Sums(model.rows.cluster, count)
        self.by_column = Sums(model.layout.cluster if model.layout else np.zeros(0, int), count)

    def _within_rows(self, weights: np.ndarray, residuals: Residuals) -> np.ndarray:
        """The residuals (batch, row) of the ``weights`` (batch, column)."""
        rows, outer = self.regression.matrix.times(weights), self.design.outer
        if outer is not None and outer.has_within.any():
            assert self.regression.columns.removed is not None
            assert residuals.columns.removed is not None
            removed = np.tensordot(weights, self.regression.columns.removed, 1)
            step = removed - residuals.columns.removed[..., 0, :, :]
            rows += apply(outer.rows, step * outer.has_within).T
        return self.design.within_rows(rows).T

    def _row_precisions(self, covariance: Covariance) -> np.ndarray:
        """Zero in a group without within rows, whose rounding errors are then left out."""
        precisions = np.zeros(covariance.variances.shape)
        precisions[..., self.rotation.within_groups] = covariance.within_precisions
        return precisions[..., self.model.rows.group] if self.model.rows.groups > 1 else precisions

    def deviances(
        self, covariance: Covariance, weights: np.ndarray, residuals: Residuals
    ) -> np.ndarray:
        """``log det V + r' V^-1 r`` as (batch, cluster), for a batch of covariances."""
        if self.model.rows.clusters == 1:
            return covariance.log_determinant()[:, None] + covariance.gram(residuals)[:, 0]
        between = residuals.columns.between[:, 0] ** 2 + 2 * np.log(covariance.roots)
        logs = np.log(covariance.variances)[:, self.rotation.cell_group]
        within = self._within_rows(weights[:, 0], residuals)
        within *= within
        within *= self._row_precisions(covariance)
        total = self.by_unit(between.sum(axis=1)) + self.by_cell(logs * self.rotation.cell_count)
        total += self.by_row(within)
        if isinstance(covariance, LinkedCovariance):
            assert residuals.modes is not None
            outer = residuals.modes[:, 0] ** 2 + 2 * np.log(covariance.cholesky.roots)
            total += self.by_column(outer.reshape(len(outer), -1))
        return total

    def scores(self, point: Point, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log likelihood's gradients (coefficient, cluster) and (direction, cluster)."""
        covariance, changes = point.covariance, point.changes
        residuals = point.residuals.combined(weights)
        between, within = residuals.columns.between[0], self._within_rows(weights, residuals)
        weighted = within * self._row_precisions(covariance)
        design = covariance.whitened(self.regression.columns.between[:-1])
        coefficients = self.by_unit(np.einsum("csu,su->cu", design, between))
        matrix = self.regression.matrix
        coefficients += matrix.mixing.T @ self.by_row(matrix.design.T * weighted)

        slopes = covariance.precision - between * between[:, None]
        inner = self.by_unit(np.einsum("astu,stu->au", changes.between, slopes))
        inner += self.by_cell(
            changes.within[:, self.rotation.cell_group] * self.rotation.cell_count
        )
        inner -= self.by_row(changes.within[:, self.model.rows.group] * (within * weighted))
        if not isinstance(covariance, LinkedCovariance):
            return coefficients, -inner / 2

        layout, scores = covariance.layout, covariance.outer_scores(residuals)[0]
        leverage = covariance.within_leverage.reshape(-1, scores.size)
        parts = [inner - self.by_column(changes.within[:, self.rotation.within_groups] @ leverage)]
        for i, directions in enumerate(changes.outer):
            own = layout.by_level(scores, i)
            slopes = covariance.level_precisions(i) - own[..., None] * own[..., None, :]
            columns = np.zeros((len(directions), *scores.shape))
            layout.by_level(columns, i)[..., 0] = np.einsum("ast,bist->abi", directions, slopes)
            parts.append(self.by_column(columns.reshape(len(directions), scores.size)))
        return coefficients, -np.concatenate(parts) / 2
