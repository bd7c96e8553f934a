"""A second proposal, for random slopes on a covariate far from zero, such as a calendar year.

A slope that matters then needs a huge intercept sd and a correlation of almost -1. In the model's
own parameters that is a thin, curved ridge. In the Cholesky factor for the whitened covariates it
is a round hill. The priors often leave a separate mode with next to no slope, so both are proposed.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pgmm.differences import Batched, jacobian, quadratic
from pgmm.inference.bayes.mode import Approximation, expand_prior
from pgmm.inference.bayes.proposal import Proposal
from pgmm.inference.maximum.newton import maximise
from pgmm.inference.maximum.space import SearchSpace
from pgmm.inference.maximum.step import spectrum
from pgmm.integrators.base import Expansion
from pgmm.structure.factors import FreeFactor

_COLLINEAR = 0.95  # a cosine of two covariates, beyond which the ridge is too thin to learn
_STEP = 0.02  # of the differences by which the hill is climbed
_NEWTON_STEPS = 40
_STEP_LENGTHS = np.array([1, 3, 10, 0.5, 0.1, 0.01])
_SOLVED = 1e-6  # a miss in the new coordinates, far below the posterior's width


def _is_collinear(factor: FreeFactor) -> bool:
    if not (factor.block.is_triangular and factor.signs.all()):
        return False
    covariates = factor.block.whitening / np.linalg.norm(factor.block.whitening, axis=0)
    return bool(np.abs(np.tril(covariates.T @ covariates, -1)).max() > _COLLINEAR)


@dataclass(frozen=True)
class Whitened:
    """``theta``, with whitened factors in place of their parameters, and logs on their diagonals.

    Their entries are in units of ``size``. ``near`` is a ``theta`` from which others are solved.
    """

    space: SearchSpace
    size: float
    near: np.ndarray

    @cached_property
    def _diagonal(self) -> tuple[np.ndarray, np.ndarray]:
        factors = self.space.factors
        places = np.concatenate([factor.coordinates.diagonal() for factor in factors])
        return places, np.concatenate([factor.signs for factor in factors])

    def from_own(self, thetas: np.ndarray) -> np.ndarray:
        points, (diagonal, signs) = self.space.from_own(thetas), self._diagonal
        points[..., self.space.replaced] /= self.size
        points[..., diagonal] = np.log(signs * points[..., diagonal])
        return points

    def _slopes(self, function: Batched, thetas: np.ndarray) -> np.ndarray:
        """Derivatives in the replaced coordinates: (point, value, coordinate)."""
        at = self.space.replaced
        units = np.maximum(1, np.abs(thetas))
        steps = 1e-5 * np.eye(thetas.shape[1])[at]
        slopes = jacobian(
            lambda moves: function(thetas + moves[:, None] * units), 0 * steps[0], steps
        )
        return np.nan_to_num(slopes / units[:, None, at], posinf=0, neginf=0)

    def log_jacobian(self, thetas: np.ndarray) -> np.ndarray:
        """Of `from_own`, for (point, parameter)."""
        slopes = self._slopes(lambda x: self.from_own(x)[..., self.space.replaced], thetas)
        return np.linalg.slogdet(slopes)[1]

    def _straightened(self, entries: np.ndarray) -> np.ndarray:
        parts = [f.straightened(f.read(entries), self.size) for f in self.space.factors]
        return np.concatenate(parts, axis=-1)

    def to_own(self, points: np.ndarray) -> np.ndarray:
        """By Newton's method for all points at once. NaN where the parameters cannot get there."""
        at, (diagonal, signs), entries = self.space.replaced, self._diagonal, points.copy()
        entries[:, diagonal] = signs * np.exp(points[:, diagonal])
        entries[:, at] *= self.size
        wanted, thetas = self._straightened(entries), points.copy()
        thetas[:, at] = self.near[at]

        def measure(x: np.ndarray) -> np.ndarray:
            return self._straightened(self.space.from_own(x))

        live = np.flatnonzero(np.isfinite(wanted).all(axis=1))
        for _ in range(_NEWTON_STEPS):
            here = thetas[live]
            miss, slopes = measure(here) - wanted[live], self._slopes(measure, here)
            units = np.abs(slopes).max(axis=1, keepdims=True).clip(1e-300)
            steps = (np.linalg.pinv(slopes / units) @ miss[..., None])[..., 0] / units[:, 0]
            trials = np.tile(here, (len(_STEP_LENGTHS), 1, 1))
            trials[..., at] -= _STEP_LENGTHS[:, None, None] * steps
            misses = np.linalg.norm(measure(trials) - wanted[live], axis=-1)
            misses = np.nan_to_num(misses, nan=np.inf)
            is_nearer = misses.min(axis=0) < np.linalg.norm(miss, axis=-1)
            thetas[live[is_nearer]] = trials[misses.argmin(axis=0), range(len(live))][is_nearer]
            if not len(live := live[is_nearer & (misses.min(axis=0) > 1e-11)]):
                break
        is_solved = np.abs(self.from_own(thetas) - points).max(axis=1) < _SOLVED
        return np.where(is_solved[:, None], thetas, np.nan)


@dataclass(frozen=True)
class OnRidge:
    """A ``proposal`` in the whitened ``coordinates``, as one for ``theta``."""

    proposal: Proposal
    coordinates: Whitened

    def draw(self, size: int, guard: float, rng: np.random.Generator) -> np.ndarray:
        return self.coordinates.to_own(self.proposal.draw(size, guard, rng))

    def log_density(self, thetas: np.ndarray, guard: float) -> np.ndarray:
        inner = self.proposal.log_density(self.coordinates.from_own(thetas), guard)
        return np.nan_to_num(inner + self.coordinates.log_jacobian(thetas), nan=-np.inf)

    def fit(self, thetas: np.ndarray, weights: np.ndarray, log_source: np.ndarray) -> OnRidge:
        points = self.coordinates.from_own(thetas)
        log_source = log_source - self.coordinates.log_jacobian(thetas)
        kept = np.isfinite(log_source) & (np.abs(points).max(axis=1) < 1e30)
        weights = weights[kept] / weights[kept].sum()
        return replace(self, proposal=self.proposal.fit(points[kept], weights, log_source[kept]))


@dataclass(frozen=True)
class Ridge:
    """The proposal, the ``theta`` at its top, and about the log of the posterior's mass there."""

    proposal: OnRidge
    theta: np.ndarray
    log_mass: float


@np.errstate(all="ignore")
def find_ridge(mode: Approximation, log_posterior: Batched) -> Ridge | None:
    """Climb the hill from uncorrelated whitened effects, if the model has such a slope."""
    structure = mode.integral.structure
    whole = SearchSpace.of(structure)
    if not (factors := tuple(filter(_is_collinear, whole.factors))):
        return None
    numbered = {i: x for i, x in whole.structure.free_factors.items() if x in factors}
    space = SearchSpace(
        structure, structure.in_factors(structure.inputs, numbered, mode.mean), factors
    )
    size = np.abs(space.from_own(mode.mean)[space.replaced]).max()
    coordinates, start = Whitened(space, size, mode.mean), mode.mean.copy()
    start[space.replaced] = 0
    # The coefficients hardly depend on the rest, so they stay where they are.
    is_free = ~structure.is_coefficient
    free = np.eye(len(start))[is_free]

    def height(moves: np.ndarray) -> np.ndarray:
        thetas = coordinates.to_own(start + moves @ free)
        return log_posterior(thetas) - coordinates.log_jacobian(thetas)

    def objective(x: np.ndarray, hessian: bool) -> Expansion:
        return Expansion(*quadratic(height, x, np.full(len(x), _STEP)), exact=True)

    top = maximise(objective, np.zeros(len(free)), np.ones(len(free), bool), None, 0.05, 30)
    centre = start + top.theta @ free
    (theta,) = coordinates.to_own(centre[None])
    if not np.isfinite(top.value + top.hessian.sum() + theta.sum()):
        return None
    information = free.T @ -top.hessian @ free
    own = mode.integral.information(theta, np.flatnonzero(~is_free))
    prior = expand_prior(
        structure, theta, np.linalg.norm(structure.inputs.basis @ mode.root, axis=1)
    ).hessian
    assert prior is not None
    information[np.ix_(~is_free, ~is_free)] = own - prior[np.ix_(~is_free, ~is_free)]
    values, vectors = spectrum(information)
    root = vectors / np.sqrt(np.maximum(abs(values), 1e-14))
    proposal = OnRidge(Proposal.gaussian(centre, root, is_free), replace(coordinates, near=theta))
    return Ridge(proposal, theta, top.value + np.linalg.slogdet(root)[1])
