"""The collapsed integral for a posterior, which needs weights that are right only on average.

Each ``theta`` gets a few draws of the outer effects of its own. Their mean weight is an unbiased
estimate of the likelihood, so importance sampling of ``theta`` with it is exact, and so is a draw
that is picked among them by its weight (Tran, Scharth, Pitt and Kohn, 2013).
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import Self

import numpy as np
from scipy.linalg import LinAlgError
from scipy.special import logsumexp

from pgmm.integrators.linked.collapsed import CollapsedIntegral
from pgmm.integrators.linked.factors.selection import SMALL, largest_block
from pgmm.integrators.linked.factors.sparse import Cholesky
from pgmm.integrators.linked.outer.distribution import with_inner
from pgmm.integrators.linked.outer.importance import (
    Draws,
    Proposal,
    Weights,
    fixed_noise,
    opposite_pairs,
)
from pgmm.integrators.linked.outer.modes import laplace_values, skew
from pgmm.integrators.linked.outer.newton import Mode
from pgmm.integrators.linked.outer.outer_laplace import repeats
from pgmm.structure.structure import Structure

# Variances of a log estimate, which costs a share 1 - exp(-variance) of the parameters' draws.
_QUIET, _NOISY = 0.03, 1.0
# The effective share of a block's draws, below which the rare large weights would be missed.
_UNEVEN = 0.1
_MOST_PAIRS = 128
_WORK = 1e6  # draws times rows times nodes for one theta: about the cost of finding its mode
_REPLICATES = 16  # from which the variance is measured
_ROUGH = 0.5  # the Newton decrement of a centre for draws, which are unbiased about any centre


class UnbiasedIntegral(CollapsedIntegral):
    """`values` and its derivatives take no draws, and are smooth. `weigh` and `sample` do."""

    is_unbiased = True

    def __init__(self, structure: Structure) -> None:
        super().__init__(structure, draws=0)
        self.own_pairs = 1

    @property
    def _affordable_pairs(self) -> int:
        nodes = self.density.scheme.mean if self.density.scheme else 1
        return int(np.clip(_WORK / (2 * self.density.kernel.size * nodes), 1, _MOST_PAIRS))

    @np.errstate(all="ignore")
    def refined(self, theta: np.ndarray) -> Self:
        before = self._checked
        result = super().refined(theta)
        is_known = result._checked is before or result.has_uneven_weights
        if is_known or (solved := result.modes.solve(theta)) is None:
            return result
        pairs, most = result.own_pairs, max(result.own_pairs, result._affordable_pairs)
        is_uneven = not self.is_quick  # a rough factor's log determinant is not that of its draws
        while not is_uneven:
            variance, share = result._measure(solved.mode, pairs)
            if variance <= _QUIET or pairs >= most:
                is_uneven = not (variance < _NOISY and share > _UNEVEN)
                break
            pairs = min(2 * pairs, most)
        if pairs != result.own_pairs or is_uneven:
            result = result._copy()
            result.own_pairs, result.has_uneven_weights = pairs, is_uneven
        return result

    def _about(self, mode: Mode, noise: np.ndarray, pairs: int) -> Draws:
        """Draws about a rough mode. If one pair is not enough, finding their mean pays."""
        shift = mode.factor.solve(mode.point.slope[:, None])[:, 0]
        shift += skew(self.density, mode) if pairs > 1 else 0
        return Draws(self.density, mode, noise, Proposal(shift))

    def _measure(self, mode: Mode, pairs: int) -> tuple[float, float]:
        """The variance of the log estimate from so many pairs, and the least effective share."""
        noise = fixed_noise(self.pattern.size, pairs * _REPLICATES)
        weights = self._about(mode, noise, pairs).weights()
        means = logsumexp(weights.logs.reshape(_REPLICATES, 2 * pairs, -1), axis=1)
        share = 1 / (weights.ratios**2).mean(axis=0).max()
        return float(means.var(axis=0, ddof=1).sum()), float(share)

    def _draws(self, theta: np.ndarray) -> tuple[np.ndarray, Draws, Weights] | None:
        """The values, and the draws behind them. The same ``theta`` gets the same noise again."""
        rng = np.random.default_rng([1, *np.ascontiguousarray(theta).view(np.uint32)])
        with suppress(LinAlgError):
            if mode := self.modes.find(theta, _ROUGH):
                noise = opposite_pairs(rng.standard_normal((self.own_pairs, self.pattern.size)))
                draws = self._about(mode, noise, self.own_pairs)
                logs = draws.weights().logs
                weights = Weights(np.where(logs < np.inf, logs, -np.inf))
                return laplace_values(mode) + weights.correction, draws, weights
        return None

    @np.errstate(all="ignore")
    def weigh(self, thetas: np.ndarray) -> np.ndarray:
        missing = np.full(self.pattern.blocks, -np.inf)
        return np.array([found[0] if found else missing for found in map(self._draws, thetas)])

    @np.errstate(all="ignore")
    def sample(self, thetas: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        values = np.full((len(thetas), self.pattern.blocks), -np.inf)
        effects = np.full((len(thetas), self.structure.effects.size), np.nan)
        for theta, at in repeats(thetas):
            if found := self._draws(theta):
                values[at], draws, weights = found
                bids = weights.logs + rng.gumbel(size=(len(at), *weights.logs.shape))
                outer = draws.chosen(bids.argmax(axis=1))
                effects[at] = with_inner(self.density, draws.mode, outer, rng)
        return values, effects


class GivenOuter:
    """log p(y, outer effects | theta), for a sampler that moves both.

    Every search for the inner effects' modes starts from those at ``theta``.
    """

    def __init__(self, integral: CollapsedIntegral, theta: np.ndarray) -> None:
        solved = integral.modes.solve(theta)
        assert solved is not None
        self.inputs, self.density = integral.structure.inputs, integral.density
        self._mode = solved.mode
        self.start, factor = solved.mode.point.effects, solved.mode.factor
        # A large sparse field has long waves, along which a sampler of single effects would creep.
        is_large = largest_block(integral.pattern) > SMALL
        self.whitening = factor if isinstance(factor, Cholesky) and is_large else None

    def expand(self, theta: np.ndarray, outer: np.ndarray) -> tuple[float, np.ndarray]:
        """The value, and its gradient in ``theta`` followed by that in the outer effects."""
        density, frames = self.density, self._mode.point.placed.frames
        map = density.layout.at(self.inputs(theta))
        values, rows = density.differentiate(*density.place(map, outer[None], frames, 1e-6))
        scores = map.scores(rows.slopes[0], map.z_vjp(rows.slopes, outer[None]), rows.scores[0])
        of_theta = scores.sum(axis=0) @ self.inputs.jacobian(theta)
        return float(values.sum()), np.append(of_theta, map.z_transposed @ rows.slopes[0])

    def complete(
        self, theta: np.ndarray, outer: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """All the effects, with the inner ones drawn given these outer ones."""
        if self.density.scheme is None:
            return outer
        point = replace(self._mode.point, map=self.density.layout.at(self.inputs(theta)))
        return with_inner(self.density, Mode(point, self._mode.factor), outer[None], rng)[0]
