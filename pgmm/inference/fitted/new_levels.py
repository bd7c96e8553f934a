"""Effects at new places and times, which are a regression on the fitted ones, plus noise."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy import sparse

from pgmm.integrators.conditional import ConditionalDistribution, Covariance, effect_slopes
from pgmm.models.formula.timeline import NewLevels
from pgmm.structure.structure import Structure


@dataclass(frozen=True)
class Interpolated:
    """The new levels of the variable ``name``, each as a standard effect: over the term's sd."""

    structure: Structure
    name: str
    levels: NewLevels
    _last: dict[float, Any] = field(default_factory=dict)

    def parameter(self, key: str, theta: np.ndarray) -> float:
        variable = self.structure.named[f"{key}_{self.name.removeprefix('u_')}"]
        return float(self.structure.evaluate(variable, theta))

    def regression(self, theta: np.ndarray) -> tuple[sparse.csr_array, np.ndarray]:
        """The weights (new level, effect), and the variance that they leave."""
        structure, value = self.structure, self.parameter(self.levels.parameter, theta)
        if value not in self._last:  # most steps in theta leave it alone
            self._last.clear()
            self._last[value] = self.levels.regression(value)
        weights, variances = self._last[value]
        slopes = effect_slopes(structure, structure.named[self.name], theta)
        return weights @ (slopes / (self.parameter("sd", theta) or 1)), variances


def with_new_levels(
    effects: ConditionalDistribution,
    terms: Sequence[Interpolated],
    theta: np.ndarray,
    has_noise: Callable[[str], bool],
) -> ConditionalDistribution:
    """The distribution of the ``effects``, and after them of each term's new levels."""
    if not terms:
        return effects
    size, found = len(effects.mean), [term.regression(theta) for term in terms]
    weights = sparse.vstack([each for each, _ in found], format="csr")
    weights.resize((weights.shape[0], size))
    mixing = sparse.vstack([sparse.eye_array(size), weights], format="csr")
    own = (has_noise(term.name) * each for term, (_, each) in zip(terms, found, strict=True))
    noise = np.concatenate([np.zeros(size), *own])

    def covariance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        pairs, place = np.unique(a.astype(np.int64) * len(noise) + b, return_inverse=True)
        first, second = np.divmod(pairs, len(noise))
        shared = _of_combinations(effects.covariance, mixing[first], mixing[second])
        return (shared + (first == second) * noise[first])[place]

    return ConditionalDistribution(mixing @ effects.mean, covariance)


def new_level_moments(
    effects: ConditionalDistribution, term: Interpolated, theta: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the variance of each new level, on the scale of the fitted ones."""
    whole, sd = with_new_levels(effects, [term], theta, lambda _: True), term.parameter("sd", theta)
    own = np.arange(len(effects.mean), len(whole.mean))
    return sd * whole.mean[own], sd**2 * whole.covariance(own, own)


def _of_combinations(covariance: Covariance, left: Any, right: Any) -> np.ndarray:
    """The covariance of each row of ``left`` with that of ``right``, from the entries it needs."""
    rows, columns = np.unique(left.indices), np.unique(right.indices)
    left, right = left[:, rows], right[:, columns]
    if 10 * left.nnz > np.prod(left.shape):  # as with the weights of an exact field
        left, right = left.toarray(), right.toarray()
    needed = sparse.coo_array(abs(left).T @ abs(right))
    if not needed.nnz:
        return np.zeros(left.shape[0])
    needed.data = covariance(rows[needed.row], columns[needed.col])
    return ((left @ (needed if sparse.issparse(left) else needed.toarray())) * right).sum(axis=1)
