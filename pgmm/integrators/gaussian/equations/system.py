"""The equations' pattern, and their solution at one value of the variance parameters."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
from scipy import sparse

from pgmm.integrators.gaussian.equations.design import Layout
from pgmm.integrators.gaussian.normal_form import is_linear_gaussian
from pgmm.integrators.gaussian.responses import NotReducible, Responses
from pgmm.precision.base import Evaluated, Symmetric
from pgmm.precision.cholesky import TooDense, analyse
from pgmm.structure.errors import StructureError
from pgmm.structure.pymc.roles import quote
from pgmm.structure.sparsity import dense
from pgmm.structure.structure import Structure

_ORTHOGONAL = 1e-13  # a correlation between two columns that is only rounding, as of eigenvectors
_STIFF = 1e5  # a diagonal entry of C, from which a residual loses digits that a second solve wins


class Equations(Responses):
    """All that does not depend on the parameters.

    Attributes
    ----------
    slots : (slot,)
        The input of each entry of each block's factor. ``L`` repeats them for every level.
    slot_rows, slot_effects
        For each slot, the columns of ``W`` and the effects where it lies in ``L``.
    origin
        Coefficients whose fit has been taken from the response, so that it keeps its digits.
    """

    def __init__(self, structure: Structure) -> None:
        super().__init__(structure)
        uses = (use for block in structure.blocks for use in block.uses)
        if any(use.term not in self.responses for use in uses):
            raise NotReducible("its effects reach more than the responses")
        if not structure.blocks:
            raise NotReducible("its effects reach no row")
        self.priors, self.size = structure.priors, structure.effects.size
        self.cluster = structure.clusters.of
        self.layout, matrix = Layout(structure, self), self.matrix()
        gram = matrix.mixing.T @ dense(matrix.design.T @ matrix.design) @ matrix.mixing
        self.origin = np.linalg.lstsq(gram, matrix.response @ matrix.design @ matrix.mixing)[0]
        residuals = matrix.response - matrix.design @ (matrix.mixing @ self.origin)
        self.design = self.layout.design(replace(matrix, response=residuals))
        frequency = self.rows.frequency
        self.counts = np.bincount(self.rows.group, frequency, self.rows.groups)
        self._lay_factors()
        self._lay_pattern()
        self.varying = np.unique(
            np.concatenate([self.slots, self.variances.inputs, *(x.inputs for x in self.priors)])
        )

    def _lay_factors(self) -> None:
        slots, self.slot_rows, self.slot_effects = [], [], []
        for block, start in zip(self.layout.blocks, self.layout.starts, strict=True):
            for i, j in zip(*np.nonzero(block.entries >= 0), strict=True):
                slots.append(block.entries[i, j])
                self.slot_rows.append(
                    start + i + len(block.entries) * np.arange(len(block.effects))
                )
                self.slot_effects.append(block.effects[:, j])
        self.slots = np.array(slots, int)
        numbers = np.repeat(np.arange(len(slots)), list(map(len, self.slot_rows)))
        places = np.concatenate(self.slot_rows), np.concatenate(self.slot_effects)
        self._numbers = sparse.csr_array((numbers + 1, places), (self.layout.size, self.size))

    def factor_matrix(self, slots: np.ndarray) -> sparse.csr_array:
        """``L``, from the values of the slots."""
        own = self._numbers
        return sparse.csr_array((slots[own.data - 1], own.indices, own.indptr), own.shape)

    def _lay_pattern(self) -> None:
        """Each entry of ``L' A L`` is a sum of products of an entry of ``A`` and two slots."""
        a, b = self.design.gram_places()
        self._unweighted = self.design.gram(np.ones(len(self.design.group)))
        self.squares = np.bincount(a[a == b], self._unweighted[a == b])
        entries = np.arange(len(a))
        if self.rows.groups == 1:
            least = _ORTHOGONAL * np.sqrt(self.squares[a] * self.squares[b])
            entries = entries[np.abs(self._unweighted) > least]
        mirrored = entries[a[entries] != b[entries]]
        a, b = np.append(a[entries], b[mirrored]), np.append(b[entries], a[mirrored])
        entries, own, parts = np.append(entries, mirrored), self._numbers, []
        counts = np.diff(own.indptr)
        for u, v in product(range(counts.max()), repeat=2):
            chosen = np.flatnonzero((counts[a] > u) & (counts[b] > v))
            left, right = own.indptr[a[chosen]] + u, own.indptr[b[chosen]] + v
            is_lower = own.indices[left] >= own.indices[right]
            parts.append([entries[chosen[is_lower]], left[is_lower], right[is_lower]])
        self.entry, left, right = np.hstack(parts)
        self.left, self.right = own.data[left] - 1, own.data[right] - 1

        links = [(own.indices[left], own.indices[right]), *(x.links() for x in self.priors)]
        self.pattern = Symmetric(*np.hstack([np.reshape(x, (2, -1)) for x in links]), self.size)
        self.place, *places = np.split(self.pattern.places, np.cumsum([a.size for a, _ in links]))
        self.prior_places = [
            at.reshape(-1, x.effects.shape[1]) for x, at in zip(self.priors, places, strict=False)
        ]
        self.unit = np.zeros(len(self.pattern))  # the precision of the independent effects
        self.unit[self.pattern.diagonal] = 1
        for prior in self.priors:
            self.unit[self.pattern.diagonal[prior.effects]] = 0
        self.analysis = analyse(self.pattern.rows, self.pattern.columns, self.size)

    def gram(self, weights: np.ndarray) -> np.ndarray:
        """``W' diag(w) W`` for the groups' ``weights``, at each of the products."""
        if len(weights) == 1:
            return weights[0] * self._unweighted[self.entry]
        return self.design.gram(weights[self.design.group])[self.entry]


def equations(structure: Structure) -> Equations | str:
    """For `Structure.derived`. In their place, what keeps a linear Gaussian model from them."""
    if structure.is_row_wise or not is_linear_gaussian(structure):
        return ""
    try:
        return Equations(structure)
    except NotReducible as error:
        return str(error)
    except TooDense as error:
        raise StructureError(f"{quote(structure.effects.shapes)}: {error}") from None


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
        self._products = self.slots[model.left] * self.slots[model.right]
        entries = model.unit + np.bincount(
            model.place, self._gram * self._products, len(model.unit)
        )
        self.is_stiff = entries[model.pattern.diagonal].max() > _STIFF
        for here, places in zip(self.precisions, model.prior_places, strict=True):
            entries[places] += here.entries[:, None]
        self.factor = model.analysis.factor(entries)
        self.columns = self.solve(self.design.columns)
        self.gram = self.products(self.columns)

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
        residuals, effects = columns / self.row_variances, 0.0
        for is_refining in (False, True)[: 1 + self.is_stiff]:
            gap = self._transposed @ self.design.transposed_times(residuals)
            step = self.factor.solve(gap - self.prior_times(effects) if is_refining else gap)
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
        shares = self.factor.log_pivots.copy()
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

    def determinant_slopes(self, directions: np.ndarray, is_summed: bool = True) -> np.ndarray:
        """Those of ``log det C - log det Q``: (direction,), or each effect's share of them."""
        model, pattern = self.model, self.model.pattern
        inverse = self.factor.selected * pattern.multiplicity
        own, owners = inverse[model.place], pattern.rows

        def total(shares: np.ndarray, effects: Callable[[], np.ndarray]) -> Any:
            if is_summed:
                return shares.sum()
            return np.bincount(effects().ravel(), shares.ravel(), model.size)

        slopes = np.zeros(len(directions) if is_summed else (len(directions), model.size))
        weighted, moves = own * self._gram, directions[:, model.slots]
        by_side = (model.left, model.right), (model.right, model.left)
        for moved, still in by_side:
            shares = weighted * self.slots[still]
            if is_summed:
                slopes += moves @ np.bincount(moved, shares, len(self.slots))
            else:
                slopes += [total(shares * x[moved], lambda: owners[model.place]) for x in moves]
        for a, change in enumerate(self.group_slopes(directions)):
            if change.any():
                shares = own * self._products * model.gram(change / self.variances.values**2)
                slopes[a] -= total(shares, lambda: owners[model.place])
        for prior, here, at in zip(model.priors, self.precisions, model.prior_places, strict=True):
            for k, j in enumerate(prior.inputs):
                logs = np.broadcast_to(here.log_pivot_slopes[k, :, None], prior.effects.shape)
                slope = total(inverse[at] * here.entry_slopes[k, :, None], lambda: owners[at])  # noqa: B023
                slope -= total(logs, prior.effects.copy)
                slopes += np.multiply.outer(directions[:, j], slope)
        return slopes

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
        shares = zip(rates, squares.T, self.determinant_slopes(directions, False), strict=True)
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
