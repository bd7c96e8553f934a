"""Importance sampling of the outer effects, from Laplace's Gaussian at their mode.

A draw is ``mode + correlate(noise)``. Draws come in opposite pairs, in which a skew cancels to
first order. Each block of linked effects has its own weights.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pgmm.integrators.linked.factors.dense import Dense
from pgmm.integrators.linked.factors.sparse import Cholesky
from pgmm.integrators.linked.outer.density import OuterDensity
from pgmm.integrators.linked.outer.newton import Mode
from pgmm.kernel.rows.offsets import Placed

_BATCH = 1 << 18  # numbers in the largest array for a run of draws, which stays in the cache
_FRAMES = 1e-4  # the Newton decrement of the inner frames, whose exact place a good rule ignores


def opposite_pairs(half: np.ndarray) -> np.ndarray:
    """(effect, draw) from (pair, effect), with each draw beside its opposite."""
    return np.stack([half, -half], axis=1).reshape(-1, half.shape[1]).T


def fixed_noise(size: int, pairs: int) -> np.ndarray:
    """Standard normal `opposite_pairs`, the same at each call. More pairs extend them."""
    return opposite_pairs(np.random.default_rng(0).standard_normal((pairs, size)))


@dataclass(frozen=True)
class Weights:
    """``logs`` (draw, block) of opposite pairs, relative to Laplace's value."""

    logs: np.ndarray

    @cached_property
    def correction(self) -> np.ndarray:
        """What the draws add to Laplace's value: (block,)."""
        return np.logaddexp.reduce(self.logs) - np.log(len(self.logs))

    @cached_property
    def ratios(self) -> np.ndarray:
        """The weights over their mean."""
        return np.exp(self.logs - self.correction)

    @cached_property
    def variances(self) -> np.ndarray:
        """Of the `correction`."""
        pairs = (self.ratios[0::2] + self.ratios[1::2]) / 2
        return pairs.var(axis=0, ddof=1) / len(pairs)

    @property
    def mcse(self) -> float:
        return float(np.sqrt(self.variances.sum()))

    @property
    def spread(self) -> float:
        """The variance of the logs, from their upper half, in the block where it is largest."""
        above = np.maximum(self.logs - np.median(self.logs, axis=0), 0)
        return float(2 * (above**2).mean(axis=0).max())


@dataclass(frozen=True)
class Run:
    """Some draws: their ``places`` in the noise, ``effects`` (draw, effect), nodes and weights."""

    places: slice
    effects: np.ndarray
    placed: Placed
    integrals: np.ndarray | None
    log_weights: np.ndarray


@dataclass(frozen=True, eq=False)
class Proposal:
    """Laplace's Gaussian, moved by ``shift``.

    With ``tails``, each standard normal ``z`` becomes ``sinh(tails z) / tails``. That covers a
    density which falls off more slowly than its curvature at the mode says.
    """

    shift: np.ndarray | float = 0.0
    tails: float = 0.0

    def stretched(self, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The stretched noise, and minus the log of its density, less the normal's constant."""
        if not self.tails:
            return noise, noise**2 / 2
        scaled = self.tails * noise
        return np.sinh(scaled) / self.tails, noise**2 / 2 + np.log(np.cosh(scaled))


GAUSSIAN = Proposal()


class Draws:
    """The draws that standard normal ``noise`` (effect, draw) makes about a mode."""

    def __init__(
        self, density: OuterDensity, mode: Mode, noise: np.ndarray, proposal: Proposal = GAUSSIAN
    ) -> None:
        self.density, self.mode, self.pattern = density, mode, density.layout.pattern
        self.noise, surprises = proposal.stretched(noise)
        self._surprises = self.pattern.block_sums(surprises.T)
        self.steps, self.centre = (
            mode.factor.correlate(self.noise),
            mode.point.effects + proposal.shift,
        )

    def runs(self) -> Iterator[Run]:
        density, point = self.density, self.mode.point
        shares = 0 if point.placed.shares is None else point.placed.shares.size
        length = max(1, _BATCH // max(density.layout.kernel.size, shares))
        for first in range(0, self.noise.shape[1], length):
            at = slice(first, first + length)
            effects = self.centre + self.steps[:, at].T
            placed, integrals = density.place(point.map, effects, point.placed.frames, _FRAMES)
            values = (
                density.differentiate(placed, None)[0]
                if integrals is None
                else density.total(integrals)
            )
            log_weights = values - point.values + self._surprises[at]
            yield Run(at, effects, placed, integrals, log_weights)

    def chosen(self, picks: np.ndarray) -> np.ndarray:
        """Outer effects (n, effect), from the draw that each block picks: (n, block)."""
        return self.centre + self.steps[np.arange(self.pattern.size), picks[:, self.pattern.block]]

    def weights(self) -> Weights:
        return Weights(np.vstack([run.log_weights for run in self.runs()]))

    def scores(self) -> tuple[Weights, np.ndarray]:
        """The weights, and the gradient (cluster, input) of Laplace's value with its correction.

        The draws move with the mode and with the factor, which must be a direct one.
        """
        density, layout, point = self.density, self.density.layout, self.mode.point
        factor = self.mode.factor
        assert isinstance(factor, Dense | Cholesky)
        block_of_offset = layout.parent[layout.owner]
        logs: list[np.ndarray] = []
        total = density.zero(point.map)
        of_draws = np.empty(self.noise.shape)
        for run in self.runs():
            _, rows = density.differentiate(run.placed, run.integrals)
            weights = np.exp(run.log_weights)
            slopes = _weighted(rows.slopes, weights, block_of_offset)
            of_draws[:, run.places] = point.map.z_transposed @ slopes.T
            total.offsets[...] += slopes.sum(axis=0)
            total.loadings[...] += point.map.z_vjp(slopes, run.effects)
            total.direct[...] += _weighted(rows.scores, weights[..., None], layout.parent).sum(0)
            logs.append(run.log_weights)
        found = Weights(np.vstack(logs))
        totals = np.exp(found.logs).sum(axis=0)
        of_draws /= totals[self.pattern.block, None]
        matrix = factor.draws_vjp(self.noise, of_draws, point.curvature.links)
        through, _ = density.through_mode(point, factor, matrix, of_draws.sum(axis=1))
        direct = density.scores(point, total) / totals[:, None]
        return found, direct + density.scores(point, through)


def _weighted(x: np.ndarray, weights: np.ndarray, block: np.ndarray) -> np.ndarray:
    """Each draw's ``x`` times the weight of its block. One of no weight may have overflowed."""
    own = weights if weights.shape[1] == 1 else weights[:, block]
    return x * own if weights.all() else np.where(own > 0, x * own, 0)
