"""Starts for a search whose coordinates are the entries of the factors and any residual sd."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from scipy.linalg import lstsq

from pgmm.integrators.gaussian.fisher_scoring import Guess, Scoring
from pgmm.integrators.gaussian.grid_search import survey

if TYPE_CHECKING:
    from pgmm.integrators.gaussian.integral import GaussianIntegral

_MAX_STEPS = 20
_SAME = 1e-6  # the share of a factor within which two peaks are one


class Starts:
    """Turns the guesses of `scoring` and `survey` into ``theta``."""

    def __init__(
        self, integral: GaussianIntegral, places: list[np.ndarray], residual: int | None
    ) -> None:
        self.integral, self.model, self.inputs = integral, integral.model, integral.structure.inputs
        self.places, self.residual = places, residual
        self.chosen = integral.design(integral.structure.start)
        variance = self.model.variances(self.inputs(integral.structure.start))[0]
        floor = float(variance) if residual is None else None
        self.scoring = Scoring(self.model.regression, [p >= 0 for p in places], self.chosen, floor)
        self._guesses: dict[bool, Guess] = {}

    @classmethod
    def of(cls, integral: GaussianIntegral) -> Starts | None:
        """``None`` unless those are all the parameters, beside the mean's coefficients."""
        structure, model = integral.structure, integral.model
        coordinate = np.full(structure.inputs.size + 1, -1)
        for factor in structure.free_factors.values():
            coordinate[factor.block.entries] = factor.coordinates
        places = [coordinate[block.entries] for block in model.blocks]
        taken = np.concatenate([place[place >= 0] for place in places]).tolist()
        others = {*range(len(structure.start))} - {
            *taken,
            *integral.coefficients,
            *structure.aliased,
        }
        is_whole = len(set(taken)) == sum((block.entries >= 0).sum() for block in model.blocks)
        if not (is_whole and model.design.levels[0] and model.rows.groups == 1):
            return None
        # Repeated measures have no residual sd: each row has an effect of its own.
        has_no_residual = not others and not len(model.design.rotation.within_groups)
        if len(others) != 1 and not (has_no_residual and model.design.widths[0] > 1):
            return None
        # The free entries must be those of a Cholesky factor, or of several along the diagonal.
        if not all(np.array_equal(np.tril((p >= 0) @ (p >= 0).T), p >= 0) for p in places):
            return None
        return cls(integral, places, others.pop() if others else None)

    def first(self, restricted: bool) -> np.ndarray | None:
        return self._theta(self._guess(restricted), self.integral.structure.start)

    def _guess(self, restricted: bool) -> Guess:
        if restricted not in self._guesses:
            self._guesses[restricted] = self.scoring.first(self.integral.is_dear, restricted)
        return self._guesses[restricted]

    def _is_only_peak(self, theta: np.ndarray, restricted: bool) -> bool:
        guess = self._guess(restricted)
        return guess.is_explicit and all(
            np.abs(np.where(place >= 0, theta[place], 0) - factor).max() < _SAME * factor.max()
            for place, factor in zip(self.places, guess.factors, strict=True)
        )

    def step(self, theta: np.ndarray, restricted: bool) -> np.ndarray | None:
        point = self.integral.point(theta)
        here = Guess(point.factors, point.variances.values[0], np.zeros(0))
        return self._theta(
            self.scoring.step(point.covariance, point.residuals, here, restricted), theta
        )

    def other_peaks(self, theta: np.ndarray, restricted: bool) -> list[np.ndarray] | None:
        if self._is_only_peak(theta, restricted):
            return []
        if self.residual is None:
            return None
        sd = self.model.variances(self.inputs(theta))[0] ** 0.5
        known = np.abs([theta[place[0, 0]] for place in self.places]) / sd
        if (guesses := survey(self.model.regression, self.chosen, known, restricted)) is None:
            return None
        found = [self._theta(guess, theta) for guess in guesses]
        starts = [x for x in found if x is not None]
        return starts if len(starts) == len(found) else None

    def _theta(self, guess: Guess, near: np.ndarray) -> np.ndarray | None:
        """``None`` if the model's residual sd cannot have the guess's value."""
        theta, model, own = near.copy(), self.model, self.integral.coefficients
        for place, factor in zip(self.places, guess.factors, strict=True):
            theta[place[place >= 0]] = factor[place >= 0]
        wanted = model.regression.centre + guess.coefficients @ self.chosen[:, :-1]
        gap = wanted - self.inputs(theta)[model.mean_inputs]
        theta[own] += lstsq(self.chosen[:, :-1].T, gap, check_finite=False, lapack_driver="gelsy")[
            0
        ]
        for _ in range(_MAX_STEPS):  # Newton's method, of which one step serves a log sd
            variance = model.variances.expand(self.inputs(theta))
            miss = np.log(guess.variance / variance.values[0])
            if abs(miss) < 1e-9:
                return theta if np.isfinite(theta).all() else None
            slope = self.inputs.jacobian(theta)[model.variances.inputs, self.residual]
            theta[self.residual] += miss * variance.values[0] / (variance.jacobian[0] @ slope)
        return None
