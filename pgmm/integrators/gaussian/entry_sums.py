"""The sums over units for many changes in ``G``, as an unstructured covariance has.

Ten visits have 55 directions ``G_a``, and to move every unit along each is slow. But with
``M = Z' V^-1 Z`` and ``S = Z' V^-1 W`` for a unit, all that is needed of them is linear in

    the sum over units of M[i, j] M[k, l], or of S[i, c] S[j, d]

Each of those is one product of two matrices, after which the units are gone.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pgmm.integrators.gaussian.columns import flat


def pair_traces(directions: np.ndarray, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """The sum over units of ``tr(G_a left G_b right)``, for symmetric (unit, covariate, same)."""
    return flat(directions) @ _regrouped(flat(left).T @ flat(right)) @ flat(directions).T


def _regrouped(pairs: np.ndarray) -> np.ndarray:
    """A matrix over (i, j) and (k, l), as one over (i, k) and (j, l)."""
    width = round(len(pairs) ** 0.5)
    return pairs.reshape((width,) * 4).swapaxes(1, 2).reshape(pairs.shape)


@dataclass(frozen=True)
class EntryProducts:
    """What `covariance.Products` gives.

    Attributes
    ----------
    directions : (direction, covariate, covariate)
    information : (unit, covariate, covariate)
        ``M``.
    scores, chosen : (unit, covariate, column)
        ``S``, for the columns ``W`` and for their combinations ``U``.
    """

    directions: np.ndarray
    information: np.ndarray
    scores: np.ndarray
    chosen: np.ndarray

    @cached_property
    def first(self) -> np.ndarray:
        sums = flat(self.chosen).T @ flat(self.scores)
        sums = sums.reshape(*self.chosen.shape[1:], *self.scores.shape[1:])
        return np.tensordot(self.directions, sums, ((1, 2), (0, 2)))

    def traces(self) -> np.ndarray:
        return pair_traces(self.directions, self.information, self.chosen @ self.chosen.mT)

    def weighted(self, weights: np.ndarray) -> np.ndarray:
        directions = flat(self.directions)
        middle = flat(self.information) @ _regrouped(directions.T @ weights @ directions).T
        right = middle.reshape(self.information.shape) @ self.chosen
        return np.tensordot(self.chosen, right, ((0, 1), (0, 1)))
