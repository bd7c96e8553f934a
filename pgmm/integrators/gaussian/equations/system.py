"""The equations' solution at one value of the variance parameters, and its derivatives."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from pgmm.integrators.gaussian.equations.model import Equations
from pgmm.integrators.gaussian.equations.overlap import Traded
from pgmm.precision.base import Evaluated
from pgmm.precision.cholesky import Factor

# A diagonal entry of C, beside one or beside its pivot, from which a solution loses digits that a
# second solve wins back.
_STIFF = 1e5


@dataclass(frozen=True)
class Solved:
    """For columns ``Y``: ``V^-1 Y`` (row, n), and the ``effects`` (effect, n) that fit them."""

    residuals: np.ndarray
    effects: np.ndarray

    def combined(self, weights: np.ndarray) -> Solved:
        """For other columns, from their weights (n, new column)."""
        return Solved(self.residuals @ weights, self.effects @ weights)


class System:
    """The equations at some ``inputs``. Raises `LinAlgError` where they have no solution.

    A *direction* is a change in the inputs, and ``V_a`` is the change that it makes in ``V``.

    Attributes
    ----------
    columns, gram
        The solution for ``[X y]``, and their products through ``V^-1``.
    """

    def __init__(self, model: Equations, inputs: np.ndarray) -> None:
        self.model, self.design, self.slots = model, model.design, inputs[model.slots]
        self.variances = model.variances.expand(inputs)
        self.precisions = [prior.at(inputs) for prior in model.priors]
        self.row_variances = self.variances.values[self.design.group, None]
        self.loadings = model.factor_matrix(self.slots)
        self._transposed = self.loadings.T

        self._gram = model.gram(1 / self.variances.values)
        self._pairs, prior = np.outer(self.slots, self.slots), model.unit.copy()
        for here, places in zip(self.precisions, model.prior_places, strict=True):
            prior[places] = here.entries[:, None]
        of_rows = model.assembled(self._gram, self._pairs)
        self._entries, diagonal = of_rows + prior, of_rows[model.pattern.diagonal]
        self.is_stiff, self.traded = diagonal.max() > _STIFF, None
        if self.is_stiff and model.overlap and diagonal[model.overlap.effects].min() > 1:
            self.traded = Traded(model.overlap, self.slots, self.row_variances[:, 0], prior)
        else:  # the prior alone may all but lose a direction, as a random walk's does its start
            losses = self._entries[model.pattern.diagonal] * np.exp(-self.factor.log_pivots)
            self.is_stiff |= losses.max() > _STIFF
        self.columns = self.solve(self.design.columns)
        self.gram = self.products(self.columns)

    @cached_property
    def factor(self) -> Factor:
        return self.model.analysis.factor(self._entries)

    def _by_priors(self, operation: Callable[[Evaluated, Any], Any], x: np.ndarray) -> np.ndarray:
        """An operation of ``Q`` on (effect, n), which leaves independent effects as they are."""
        result = x.copy()
        for prior, here in zip(self.model.priors, self.precisions, strict=True):
            own = x[prior.effects]
            result[prior.effects] = operation(here, own.reshape(len(own), -1)).reshape(own.shape)
        return result

    def prior_times(self, x: np.ndarray) -> np.ndarray:
        return self._by_priors(lambda here, own: here.times(own), x)

    def solve(self, columns: np.ndarray) -> Solved:
        residuals, effects = columns / self.row_variances, np.zeros(())
        for number in range(3 if self.traded else 1 + self.is_stiff):
            gap = self._transposed @ self.design.transposed_times(residuals)
            step = (self.traded or self.factor).solve(
                gap - self.prior_times(effects) if number else gap
            )
            residuals -= self.design.times(self.loadings @ step) / self.row_variances
            effects = effects + step
        return Solved(residuals, effects)

    def products(self, x: Solved) -> np.ndarray:
        """``Y' V^-1 Y`` as a sum of squares, in which the solution's errors are of second order."""
        rows = x.residuals.T @ (self.row_variances * x.residuals)
        return rows + x.effects.T @ self.prior_times(x.effects)

    @cached_property
    def effect_deviances(self) -> np.ndarray:
        """Each effect's share of ``log det C - log det Q``, less twice the priors' constants."""
        shares = (self.traded or self).factor.log_pivots.copy()
        for prior, here in zip(self.model.priors, self.precisions, strict=True):
            shares[prior.effects] -= (
                here.log_pivots[:, None] + 2 * prior.constant / prior.effects.size
            )
        return shares

    @cached_property
    def log_determinant(self) -> float:
        return self.model.counts @ np.log(self.variances.values) + self.effect_deviances.sum()

    def group_slopes(self, directions: np.ndarray) -> np.ndarray:
        """``R_a``: (direction, group) from (direction, input)."""
        return directions[:, self.model.variances.inputs] @ self.variances.jacobian.T

    def _prior_slopes(self, direction: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Those of the entries of ``Q``, and of each effect's share of its log determinant."""
        model = self.model
        entries, logs = np.zeros(len(model.pattern)), np.zeros(model.size)
        for prior, here, at in zip(model.priors, self.precisions, model.prior_places, strict=True):
            if (moves := direction[prior.inputs]).any():
                entries[at] = (moves @ here.entry_slopes)[:, None]
                logs[prior.effects] = (moves @ here.log_pivot_slopes)[:, None]
        return entries, logs

    def determinant_slopes(self, directions: np.ndarray) -> np.ndarray:
        """Each effect's share of those of ``log det C - log det Q``: (direction, effect)."""
        model, shares = self.model, np.empty((len(directions), self.model.size))
        rates = self.group_slopes(directions) / self.variances.values
        for share, direction, rate in zip(shares, directions, rates, strict=True):
            moves, (entries, logs) = direction[model.slots], self._prior_slopes(direction)
            if self.traded:
                share[:] = self.traded.slope(moves, rate[self.design.group], entries) - logs
                continue
            if moves.any():
                pairs = np.outer(moves, self.slots)
                entries += model.assembled(self._gram, pairs + pairs.T)
            if rate.any():
                entries -= model.assembled(model.gram(rate / self.variances.values), self._pairs)
            share[:] = model.pattern.traces(self.factor.selected, entries) - logs
        return shares

    def _prior_changes(self, directions: np.ndarray, effects: np.ndarray) -> Any:
        """For each prior that moves: its effects, ``Q_k`` times theirs, and each ``k``'s move."""
        for prior, here in zip(self.model.priors, self.precisions, strict=True):
            if (moves := directions[:, prior.inputs]).any():
                own = effects[prior.effects]
                slopes = here.slopes_times(own.reshape(len(own), -1))
                yield prior.effects.ravel(), slopes.reshape(len(slopes), -1, own.shape[-1]), moves

    def changes_between(self, directions: np.ndarray, x: Solved) -> np.ndarray:
        """``Y' V^-1 V_a V^-1 Y``: (direction, n, n)."""
        model, pulls = self.model, self.design.transposed_times(x.residuals)
        pairs = zip(model.slot_rows, model.slot_effects, strict=True)
        halves = np.array([pulls[rows].T @ x.effects[own] for rows, own in pairs])
        result = np.tensordot(directions[:, model.slots], halves + halves.mT, 1)
        for a, change in enumerate(self.group_slopes(directions)):
            if change.any():
                result[a] += x.residuals.T @ (change[self.design.group, None] * x.residuals)
        for own, slopes, moves in self._prior_changes(directions, x.effects):
            result -= np.tensordot(moves, x.effects[own].T @ slopes, 1)
        return result

    def changes(self, directions: np.ndarray, residuals: np.ndarray, effects: Any = None) -> Any:
        """``V_a r`` (row, direction, n), for any ``r`` (row, n).

        The ``effects`` are ``Q^-1 L' W' r``, which a solution has already.
        """
        model, pulls = self.model, self.design.transposed_times(residuals)
        if effects is None:
            effects = self._by_priors(lambda here, own: here.solve(own), self._transposed @ pulls)
        shape = len(directions), residuals.shape[1]
        direct, pushed = np.zeros((len(pulls), *shape)), np.zeros((model.size, *shape))
        moves = directions[:, model.slots].T[:, :, None]
        for rows, own, move in zip(model.slot_rows, model.slot_effects, moves, strict=True):
            direct[rows] += move * effects[own, None]
            pushed[own] += move * pulls[rows, None]
        for own, slopes, moves in self._prior_changes(directions, effects):
            pushed[own] -= np.einsum("ak,ken->ean", moves, slopes)
        spread = self._by_priors(lambda here, own: here.solve(own), pushed.reshape(model.size, -1))
        total = self.design.times(direct.reshape(len(pulls), -1) + self.loadings @ spread)
        rows = self.group_slopes(directions).T[self.design.group, :, None] * residuals[:, None]
        return total.reshape(rows.shape) + rows

    def cluster_deviances(self, x: Solved) -> np.ndarray:
        """``log det V + r' V^-1 r`` by cluster, for the solution of one residual ``r``."""
        model, rows = self.model, self.model.rows
        logs = np.log(self.variances.values)[rows.group]
        squares = self.row_variances * x.residuals**2
        own = self.effect_deviances + (x.effects * self.prior_times(x.effects))[:, 0]
        return (
            np.bincount(rows.cluster, _counted(logs, rows.frequency), rows.clusters)
            + np.bincount(self.design.cluster, squares[:, 0], rows.clusters)
            + np.bincount(model.cluster, own, rows.clusters)
        )

    def cluster_slopes(self, directions: np.ndarray, x: Solved) -> np.ndarray:
        """Their slopes, while ``r`` stands still: (direction, cluster)."""
        model, rows = self.model, self.model.rows
        rates = (self.group_slopes(directions) / self.variances.values)[:, rows.group]
        squares = x.residuals * self.changes(directions, x.residuals, x.effects)[..., 0]
        shares = zip(rates, squares.T, self.determinant_slopes(directions), strict=True)
        return np.reshape(
            [
                np.bincount(rows.cluster, _counted(rate, rows.frequency), rows.clusters)
                - np.bincount(self.design.cluster, square, rows.clusters)
                + np.bincount(model.cluster, own, rows.clusters)
                for rate, square, own in shares
            ],
            (-1, rows.clusters),
        )


def _counted(values: np.ndarray, frequency: np.ndarray | None) -> np.ndarray:
    return values if frequency is None else values * frequency
