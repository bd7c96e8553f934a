"""The responses' covariance ``V`` at one value of the parameters, where units are independent.

It gives ``log det V`` and ``W' V^-1 W`` for any columns ``W``, and their first two derivatives.
Those are taken in the variances and in the entries of each ``G``, in which ``V`` is linear, so
nothing is special about a singular factor. Values take leading batch axes; derivatives do not.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pgmm.integrators.gaussian.columns import Columns, combine, flat
from pgmm.integrators.gaussian.entry_sums import EntryProducts, pair_traces
from pgmm.integrators.gaussian.units import Units


@dataclass(frozen=True)
class Directions:
    """Changes ``V_a`` in ``V``: those of the units and the residuals, then each outer block's.

    Attributes
    ----------
    inner : (direction, covariate, covariate)
    variances : (direction, group)
    outer
        For each outer block, (direction, covariate, covariate).
    """

    inner: np.ndarray
    variances: np.ndarray
    outer: Sequence[np.ndarray] = ()


@dataclass(frozen=True)
class Gradient:
    """Derivatives in each block's ``G``, the units' first, and in each group's variance."""

    blocks: Sequence[np.ndarray]
    variances: np.ndarray


@dataclass(frozen=True)
class Residuals:
    """Columns less the fit of the outer effects, with their between rows whitened.

    ``modes`` (..., column, bin, outer column) are the standardised outer effects of that fit.
    """

    columns: Columns
    modes: np.ndarray | None = None

    def combined(self, weights: np.ndarray) -> Residuals:
        modes = None if self.modes is None else combine(weights, self.modes)
        return Residuals(self.columns.combined(weights), modes)


# Arrays (direction, column, n) whose products ``left[a] @ right[b].T`` sum to a matrix.
type Pairs = list[tuple[slice, np.ndarray, np.ndarray]]


class Covariance:
    """``V`` for the units' ``factor`` (..., covariate, effect) and the ``variances`` (..., group).

    Attributes
    ----------
    whitener : (..., slot, slot, unit)
        The inverse of a triangular root of the covariance of each unit's between rows.
    loadings : (..., slot, effect, unit)
        Those of the whitened rows on the unit's standardised effects.
    """

    def __init__(
        self, units: Units, within_groups: np.ndarray, factor: np.ndarray, variances: np.ndarray
    ) -> None:
        self.units, self.within_groups = units, within_groups
        self.factor, self.variances = factor, variances
        self.within_precisions = 1 / variances[..., within_groups]
        self.sds = self.by_slot(np.sqrt(variances), 1.0)
        self.scaled = factor.mT[..., None, :, :] @ units.covariates
        self.roots, self.whitener, self.loadings = whiten(self.scaled, self.sds)

    def by_slot(self, by_group: np.ndarray, spare: float) -> np.ndarray:
        """(..., slot, unit) from (..., group)."""
        padded = np.full((*by_group.shape[:-1], by_group.shape[-1] + 1), spare)
        padded[..., :-1] = by_group
        return padded.take(self.units.group, axis=-1)

    def log_determinant(self) -> np.ndarray:
        between = 2 * np.log(self.roots).sum(axis=-2) @ self.units.multiplicity
        return between + np.log(self.variances) @ self.units.within_counts

    def whitened(self, x: np.ndarray) -> np.ndarray:
        """Of between rows (..., column, slot, unit)."""
        return np.einsum("...stu,...ctu->...csu", self.whitener, x)

    def residuals(self, columns: Columns) -> Residuals:
        return Residuals(Columns(self.whitened(columns.between), columns.within))

    def gram(self, residuals: Residuals) -> np.ndarray:
        """``W' V^-1 W``: (..., column, column)."""
        between, within = flat(residuals.columns.between), residuals.columns.within
        total = between @ between.mT + np.einsum(
            "...g,...gij->...ij", self.within_precisions, within
        )
        return total if residuals.modes is None else total + (u := flat(residuals.modes)) @ u.mT

    @cached_property
    def covariates(self) -> np.ndarray:
        """Those of the whitened between rows: (slot, covariate, unit)."""
        return np.einsum("stu,tku->sku", self.whitener, self.units.covariates)

    @cached_property
    def precision(self) -> np.ndarray:
        """Each unit's own part of ``V^-1``, in the whitened between rows: (slot, slot, unit)."""
        return np.eye(len(self.whitener))[..., None] * self.units.multiplicity

    @cached_property
    def within_counts(self) -> np.ndarray:
        """The trace of ``V^-1`` over each group's within rows, times its variance."""
        return self.units.within_counts

    def gradient(self, residuals: Residuals, determinant: bool) -> Gradient:
        """Of the trace of the columns' `gram`, and of ``log det V`` too if that is asked for."""
        between, within = residuals.columns.between, residuals.columns.within
        weights = np.einsum("csu,ctu->stu", between, between)
        weights = self.precision - weights if determinant else -weights
        weighted = np.einsum("stu,tku->sku", weights, self.covariates)
        inner = (self.covariates @ weighted.mT).sum(axis=0)
        weighted = np.einsum("stu,tku->sku", weights, self.whitener)
        rows = np.einsum("sku,sku->ku", self.whitener, weighted)
        variances = np.bincount(self.units.group.ravel(), rows.ravel(), len(self.variances) + 1)[
            :-1
        ]
        variances[self.within_groups] -= np.einsum("gii->g", within) * self.within_precisions**2
        if determinant:
            variances += self.within_counts / self.variances
        return Gradient([inner], variances)

    @cached_property
    def unit_information(self) -> np.ndarray:
        """Each unit's ``Z' V^-1 Z``: (unit, covariate, covariate)."""
        by_unit = np.ascontiguousarray(self.covariates.transpose(2, 0, 1))
        return by_unit.mT @ by_unit

    def changes(self, directions: Directions) -> Changes:
        return Changes(self, directions, directions.variances / self.variances, directions.outer)

    def whitened_changes(self, directions: Directions) -> np.ndarray:
        """(direction, slot, slot, unit)."""
        between = np.zeros((len(directions.inner), *self.whitener.shape))
        for i in flat(directions.inner).any(axis=1).nonzero()[0]:
            moved = directions.inner[i] @ self.covariates
            np.einsum("sku,tku->stu", self.covariates, moved, out=between[i])
        for i in directions.variances.any(axis=1).nonzero()[0]:
            moved = self.whitener * self.by_slot(directions.variances[i], 0.0)
            between[i] += np.einsum("sku,tku->stu", self.whitener, moved)
        return between

    def traces(self, changes: Changes) -> np.ndarray:
        """``tr(V^-1 V_a V^-1 V_b)``: twice the expected information."""
        if changes.are_many:
            weighted = self.unit_information * self.units.multiplicity[:, None, None]
            return pair_traces(changes.directions.inner, self.unit_information, weighted)
        shape = len(changes.between), self.whitener.size
        weighted = (changes.between * self.units.multiplicity).reshape(shape)
        within = changes.within * self.units.within_counts @ changes.within.T
        return weighted @ changes.between.reshape(shape).T + within

    def products(
        self, changes: Changes, residuals: Residuals, weights: np.ndarray
    ) -> Products | EntryProducts:
        """With the columns ``W`` of ``residuals``, and ``U = W @ weights.T``."""
        if changes.are_many:
            left, right = (
                np.ascontiguousarray(x.T) for x in (self.covariates, residuals.columns.between)
            )
            scores, inner = left @ right, changes.directions.inner
            return EntryProducts(inner, self.unit_information, scores, scores @ weights.T)
        chosen = residuals.combined(weights)
        moved = np.einsum("astu,ctu->acsu", changes.between, chosen.columns.between)
        rates = changes.within[:, self.within_groups]
        within = weights @ residuals.columns.within * self.within_precisions[:, None, None]
        first = flat(moved) @ flat(residuals.columns.between).T + combine(rates, within)
        left = rates[:, None, :, None] * np.eye(len(weights))[:, None]
        right = rates[:, None, :, None] * (within @ weights.T).transpose(1, 0, 2)
        own = slice(len(moved))
        pairs = [(own, flat(moved), flat(moved)), (own, flat(left), flat(right))]
        return self._with_outer(Products(first, pairs), changes, residuals, chosen, moved)

    def _with_outer(
        self,
        products: Products,
        changes: Changes,
        residuals: Residuals,
        chosen: Residuals,
        moved: np.ndarray,
    ) -> Products:
        return products


@dataclass(frozen=True)
class Changes:
    """`Directions` in whitened rows: (direction, slot, slot, unit), and (direction, group)."""

    covariance: Covariance
    directions: Directions
    within: np.ndarray
    outer: Sequence[np.ndarray]

    @cached_property
    def between(self) -> np.ndarray:
        return self.covariance.whitened_changes(self.directions)

    @cached_property
    def are_many(self) -> bool:
        """Whether they move only the units' ``G``, in more ways than it has rows."""
        count, width, _ = self.directions.inner.shape
        return count > width and not self.outer and not self.within.any()


@dataclass(frozen=True)
class Products:
    """``first[a] = U' V^-1 V_a V^-1 W``, and in parts ``Q_ab = U' V^-1 V_a V^-1 V_b V^-1 U``."""

    first: np.ndarray
    pairs: Pairs

    def traces(self) -> np.ndarray:
        """The trace of each ``Q_ab``."""
        total = np.zeros((len(self.first), len(self.first)))
        for own, left, right in self.pairs:
            total[own, own] += flat(left) @ flat(right).T
        return total

    def weighted(self, weights: np.ndarray) -> np.ndarray:
        """The sum of ``weights[a, b] * Q_ab``."""
        parts = (
            left @ np.tensordot(weights[own, own], right, 1).mT for own, left, right in self.pairs
        )
        return np.sum([part.sum(axis=0) for part in parts], axis=0)


def whiten(loadings: np.ndarray, sds: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For ``loadings @ loadings.T + diag(sds)^2 = L L'``: diag(L), ``L^-1`` and ``L^-1 loadings``.

    The shapes are (..., row, effect, unit) and (..., row, unit). Gram-Schmidt on the rows of
    ``[loadings, diag(sds)]`` never forms that sum, in which a tiny sd would be lost.
    """
    size, width = loadings.shape[-3:-1]
    rows = np.zeros((*loadings.shape[:-2], width + size, loadings.shape[-1]))
    rows[..., :width, :] = loadings
    np.einsum("...ssu->...su", rows[..., width:, :])[...] = sds
    roots = np.empty(rows[..., 0, :].shape)
    for i in range(size):
        row, later = rows[..., i, : width + i + 1, :], rows[..., i + 1 :, : width + i + 1, :]
        np.sqrt(np.einsum("...ju,...ju->...u", row, row), out=roots[..., i, :])
        row /= roots[..., i, None, :]
        if later.size:
            overlaps = np.einsum("...sju,...ju->...su", later, row)
            later -= overlaps[..., None, :] * row[..., None, :, :]
    return roots, rows[..., width:, :] / sds[..., None, :, :], rows[..., :width, :]
