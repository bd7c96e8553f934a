"""The random points for a posterior: as few as its weights can bear."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from pgmm.integrators.unbiased.likelihood import Estimates, Estimator, Start
from pgmm.integrators.unbiased.points import Points, choices
from pgmm.kernel.codegen.simd import LANES
from pgmm.structure.concavity import is_concave

OVERHEAD = 1.5e5  # what NumPy spends on a proposal, in the units of `Estimator.cost`
_FOLLOWED = 3.0  # sds of theta, up to which the start of a search follows the effects' mode
_MOST_SLOPES = 24  # axes along which it does, the first being the covariances'
_STARTS = 16  # from which other modes of the effects are looked for
_LIGHT = 7.0  # how much lower such a mode's log mass must be, for the points to ignore it
_CHUNK, _SECOND = 1 << 21, 3e10  # numbers held at once; the cost of a step of the progress bar


class RandomLikelihood:
    """An `Estimator` for ``theta`` near ``mean``, within a few columns of ``root``.

    Parameters
    ----------
    care
        A variance ``v`` of the log estimate counts as a factor ``exp(care * v)`` in the cost.
    given
        Typical values of the effects, if not all are free.

    Attributes
    ----------
    points, variance
        As last chosen by `tune`. The variance is infinite if no choice was good enough.
    reach
        How many sds the farthest other mode of the effects is from the first.
    wants_wide
        Whether the points must have long tails.
    """

    def __init__(
        self,
        estimator: Estimator,
        mean: np.ndarray,
        root: np.ndarray,
        rng: np.random.Generator,
        care: float = 2.0,
        given: np.ndarray | None = None,
    ) -> None:
        self.estimator, self.mean, self.root, self.rng, self.care = estimator, mean, root, rng, care
        self._whitening = np.linalg.inv(root)[:_MOST_SLOPES].T
        self._seed, self._given = int(rng.integers(2**62)), given
        self.points, self.variance, self.most_cost = Points(), 0.0, np.inf
        structure, self.reach = estimator.structure, 0.0
        # A little noise keeps the search off a saddle, as at zero for a product of effects.
        effects = structure.effects_start + 1e-3 * rng.normal(size=structure.effects.size)
        self.start = Start(effects, np.zeros((len(effects), 0)))
        # One step finds a Gaussian's mode. From zero it does so even under a huge sd.
        if estimator.is_gaussian:
            self.start = replace(self.start, effects=structure.effects_start.copy())
        else:
            self.start = replace(self.start, effects=self._modes(mean[None])[0])
        self.is_concave = estimator.is_gaussian or is_concave(structure, mean)
        if not self.is_concave:
            self._look_for_other_modes()
        self.wants_wide = self.has_several_modes
        if not estimator.is_gaussian:
            axes = root.T[:_MOST_SLOPES]
            up, down = np.split(self._modes(np.vstack([mean, mean + axes, mean - axes]))[1:], 2)
            self.start = replace(self.start, slopes=(up - down).T / 2)

    def _at(self, thetas: np.ndarray, *arguments: Any, **options: Any) -> Estimates:
        offsets = (thetas - self.mean) @ self._whitening[:, : self.start.slopes.shape[1]]
        if self._given is not None:
            options.setdefault("given", np.tile(self._given, (len(thetas), 1)))
        offsets = offsets.clip(-_FOLLOWED, _FOLLOWED)
        return self.estimator(thetas, self.start, offsets, *arguments, **options)

    def _modes(self, thetas: np.ndarray) -> np.ndarray:
        modes = np.tile(self.start.effects, (len(thetas), 1))
        modes[:, self.estimator.units.is_free] = self._at(thetas, effects=True).effects()
        return np.where(np.isfinite(modes), modes, self.start.effects)

    def _look_for_other_modes(self) -> None:
        """Move the start to each unit's heaviest mode, and measure the `reach`."""
        estimator, thetas = self.estimator, np.tile(self.mean, (_STARTS, 1))
        order, units = estimator.pattern.order, estimator.unit_of_effect
        given = None if self._given is None else np.tile(self._given, (_STARTS, 1))
        moves = self.rng.normal(size=(len(self.start.effects), _STARTS // 2))
        moves = np.hstack([moves, -moves]) * np.tile(np.geomspace(1, 4, _STARTS // 2), 2)
        moves[:, 1:] -= self.start.effects[:, None] * estimator.structure.is_standard[:, None]
        moves[:, 0] = 0
        start, options = replace(self.start, slopes=moves), {"values": True, "effects": True}
        found = estimator(thetas, start, np.eye(_STARTS), given=given, **options)  # type: ignore[arg-type]
        masses, modes = found.values(), found.effects()[:, np.argsort(np.argsort(order))]
        best = modes[masses.argmax(axis=0)[units], np.arange(len(units))]
        self.start.effects[order] = np.where(np.isfinite(best), best, self.start.effects[order])
        (factor,) = estimator.frames(thetas[:1], self.start, given)[1]
        squares = np.nan_to_num((modes - best) @ factor) ** 2
        distances = np.sqrt([np.bincount(units, each, masses.shape[1]) for each in squares])
        self.reach = float(distances[masses > masses.max(axis=0) - _LIGHT].max(initial=0))

    def smooth(self, thetas: np.ndarray) -> np.ndarray:
        """Laplace's value, or where it would jump between modes, that from fixed points."""
        if self.has_several_modes and self.points != Points():
            return self(thetas, np.zeros(len(thetas))).totals
        return self._at(thetas).totals

    @property
    def has_several_modes(self) -> bool:
        return self.reach > 1

    def __call__(self, thetas: np.ndarray, numbers: np.ndarray, **options: Any) -> Estimates:
        """A ``theta`` with the same number gets the same points again."""
        return self._at(thetas, self.points, (self._seed, numbers), **options)

    @property
    def cost(self) -> float:
        return self.estimator.cost(self.points) + OVERHEAD

    @property
    def step(self) -> int:
        """The thetas to take at once."""
        width = len(self.estimator.layout.given) + self.estimator.pattern.size + 1
        return LANES * int(max(1, min(_CHUNK / width, _SECOND / self.cost) // LANES))

    @property
    def choices(self) -> list[Points]:
        """Those that reach all modes of the effects."""
        pattern = self.estimator.pattern
        has_outer = pattern.inner_size < pattern.size
        found = choices(pattern.inner.dimension, has_outer, self.wants_wide)
        return [points for points in found if points.reach(pattern.inner.dimension) > self.reach]

    def tune_near_mean(self) -> None:
        offsets = self.rng.normal(size=(32, len(self.mean))).clip(-1.5, 1.5)
        self.tune(self.mean + offsets @ self.root.T)

    def tune(self, thetas: np.ndarray, within: float = np.inf) -> None:
        """Choose the points, by estimating the likelihood twice at some of these thetas.

        They may cost up to ``within`` times as much as the present ones.
        """
        estimator = self.estimator
        if estimator.is_gaussian:
            return
        count = 8 if estimator.units.count > 500 else 16 if estimator.units.count > 8 else 32
        twice = np.tile(thetas[np.linspace(0, len(thetas) - 1, count).astype(int)], (2, 1))
        best, self.variance, tried = self.most_cost, np.inf, dict[Points, float]()
        dearest = within * self.cost
        for points in sorted(self.choices, key=estimator.cost):
            cost = estimator.cost(points) + OVERHEAD
            if cost > dearest or cost * np.exp(min(self.care * points.forecast(tried), 99)) > best:
                continue
            keys = int(self.rng.integers(2**62)), np.arange(2 * count)
            one, other = np.split(self._at(twice, points, keys, values=True).values(), 2)
            with np.errstate(invalid="ignore"):
                halves = np.where(one == other, 0, (one - other) ** 2 / 2)
            tried[points] = variance = float(halves.sum(axis=1).mean())
            if (score := cost * np.exp(min(self.care * variance, 99))) < best:
                best, self.points, self.variance = score, points, variance
