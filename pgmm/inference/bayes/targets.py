"""The parameters' unnormalised posterior, with a method's likelihood or an unbiased estimate."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from pgmm.integrators.base import Integral
from pgmm.integrators.unbiased.tuning import RandomLikelihood
from pgmm.results.progress import track
from pgmm.structure.structure import Structure

_HOPELESS = 1e3  # a fall in the log prior that no likelihood makes up for
_FARTHEST = 4  # draws far from the centre at which the rules are checked
_CHUNK = 1 << 19  # parameter values times effects at once
_STORED = 1 << 26  # numbers that are held for proposals. Those of any more are computed again.


@dataclass(frozen=True)
class Keep:
    """What is wanted with each draw: its effects, and each cluster's log likelihood."""

    effects: bool = False
    values: bool = False


NOTHING = Keep()


class Weighed(Protocol):
    """Log likelihoods (theta,), and what was kept with them."""

    @property
    def totals(self) -> np.ndarray: ...
    def values(self, rows: Any) -> np.ndarray: ...
    def effects(self, rows: Any) -> np.ndarray: ...


class Target(ABC):
    """It serves one run. Each proposal gets a number, by which its effects can be fetched."""

    def __init__(self, structure: Structure, progressbar: bool) -> None:
        self.structure, self.progressbar = structure, progressbar
        self._count, self._stored = 0, list[tuple[np.ndarray, Weighed]]()

    @property
    def noise(self) -> float:
        """The variance of the log of a weight at a fixed ``theta``."""
        return 0.0

    @property
    @abstractmethod
    def step(self) -> int:
        """The proposals that are taken at once."""

    @abstractmethod
    def _smooth(self, thetas: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def _weigh(self, thetas: np.ndarray, numbers: np.ndarray, keep: Keep) -> Weighed: ...

    def settle(self, thetas: np.ndarray) -> None:
        """Make the likelihood good enough across these draws of the posterior."""
        self._stored.clear()

    def widen(self) -> None:  # noqa: B027
        """After weights with a long tail, which may be that of a likelihood's estimate."""

    def _chunks(self, rows: np.ndarray, label: str) -> Iterator[np.ndarray]:
        for start in track(range(0, len(rows), self.step), label, self.progressbar):
            yield rows[start : start + self.step]

    def _prior(self, thetas: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log prior, and the rows where it leaves the likelihood anything to say."""
        total = self.structure.log_prior(thetas)
        total[~np.isfinite(total)] = -np.inf
        # The wildest proposals are also the slowest to integrate.
        typical = np.median(total)
        total[total < typical - _HOPELESS - 10 * abs(typical)] = -np.inf
        return total, np.flatnonzero(np.isfinite(total))

    @np.errstate(all="ignore")
    def __call__(self, thetas: np.ndarray) -> np.ndarray:
        """A smooth log posterior. Where weights are noisy, it has Laplace's likelihood."""
        total, live = self._prior(thetas)
        for start in range(0, len(live), self.step):
            rows = live[start : start + self.step]
            total[rows] += self._smooth(thetas[rows])
        return total

    @np.errstate(all="ignore")
    def weigh(self, thetas: np.ndarray, keep: Keep = NOTHING) -> tuple[np.ndarray, np.ndarray]:
        """The log posterior at new proposals, and their numbers."""
        (total, live), numbers = self._prior(thetas), self.new_numbers(len(thetas))
        width = (
            keep.effects * self.structure.effects.size + keep.values * self.structure.cluster_count
        )
        for rows in self._chunks(live, "Sampling"):
            has_room = 0 < width * (len(rows) + sum(len(n) for n, _ in self._stored)) <= _STORED
            found = self._weigh(thetas[rows], numbers[rows], keep if has_room else NOTHING)
            total[rows] += found.totals
            self._stored += [(numbers[rows], found)] * has_room
        return total, numbers

    def new_numbers(self, count: int) -> np.ndarray:
        self._count += count
        return np.arange(self._count - count, self._count)

    @np.errstate(all="ignore")
    def fetch(
        self, thetas: np.ndarray, numbers: np.ndarray, keep: Keep
    ) -> tuple[np.ndarray, np.ndarray]:
        """The effects and the clusters' values of these proposals, whose numbers do not fall."""
        effects = np.empty((len(thetas), keep.effects * self.structure.effects.size))
        values = np.empty((len(thetas), keep.values * self.structure.cluster_count))
        is_missing = np.full(len(thetas), bool(effects.size or values.size))

        def fill(at: np.ndarray, found: Weighed, rows: Any) -> None:
            is_missing[at] = False
            if effects.size:
                effects[at] = found.effects(rows)
            if values.size:
                values[at] = found.values(rows)

        while self._stored:
            own, found = self._stored.pop()
            at = np.arange(*np.searchsorted(numbers, [own[0], own[-1] + 1]))
            fill(at, found, np.searchsorted(own, numbers[at]))
        for at in self._chunks(np.flatnonzero(is_missing), "Drawing the effects"):
            fill(at, self._weigh(thetas[at], numbers[at], keep), slice(None))
        return effects, values


class RandomTarget(Target):
    """With an unbiased estimate of the likelihood, so that the weighted draws are exact."""

    def __init__(self, likelihood: RandomLikelihood, progressbar: bool) -> None:
        super().__init__(likelihood.estimator.structure, progressbar)
        self.likelihood = likelihood

    @property
    def noise(self) -> float:
        return self.likelihood.variance

    @property
    def step(self) -> int:
        return self.likelihood.step

    def _smooth(self, thetas: np.ndarray) -> np.ndarray:
        return self.likelihood.smooth(thetas)

    def _weigh(self, thetas: np.ndarray, numbers: np.ndarray, keep: Keep) -> Weighed:
        return self.likelihood(thetas, numbers, values=keep.values, effects=keep.effects)

    def settle(self, thetas: np.ndarray) -> None:
        super().settle(thetas)
        self.likelihood.tune(thetas)

    def widen(self) -> None:
        self.likelihood.wants_wide = not self.likelihood.is_concave


@dataclass(frozen=True)
class _Arrays:
    all_values: np.ndarray
    all_effects: np.ndarray

    @property
    def totals(self) -> np.ndarray:
        return self.all_values.sum(axis=1)

    def values(self, rows: Any) -> np.ndarray:
        return self.all_values[rows]

    def effects(self, rows: Any) -> np.ndarray:
        return self.all_effects[rows]


class MethodTarget(Target):
    """With a method's own likelihood, and its own distribution of the effects."""

    def __init__(self, integral: Integral, rng: np.random.Generator, progressbar: bool) -> None:
        super().__init__(integral.structure, progressbar)
        self.integral, self.rng = integral, rng

    @property
    def step(self) -> int:
        step = max(1, _CHUNK // max(self.structure.effects.size, 1))
        # Nested and crossed effects are slow, and the bar must move.
        return step if self.structure.is_independent else min(step, 200)

    def _smooth(self, thetas: np.ndarray) -> np.ndarray:
        return self.integral.values(thetas).sum(axis=1)

    def _weigh(self, thetas: np.ndarray, numbers: np.ndarray, keep: Keep) -> Weighed:
        if keep.effects:
            return _Arrays(*self.integral.sample(thetas, self.rng))
        return _Arrays(self.integral.values(thetas), np.zeros(0))

    def settle(self, thetas: np.ndarray) -> None:
        super().settle(thetas)
        for theta in extremes(self.structure, thetas):
            self.integral = self.integral.refined(theta)
        self.integral.values(np.median(thetas, axis=0)[None])  # from where later searches start


def extremes(structure: Structure, thetas: np.ndarray) -> np.ndarray:
    """Where a rule is most likely to fall short: at either end of each transformed coordinate,
    and at the draws that are farthest from the centre in all coordinates together.
    """
    spreads = thetas[:, ~structure.is_untransformed]
    scaled = (thetas - thetas.mean(axis=0)) / np.maximum(thetas.std(axis=0), 1e-300)
    farthest = np.unique((scaled**2).sum(axis=1), return_index=True)[1][-_FARTHEST:]
    return thetas[np.unique([*spreads.argmin(axis=0), *spreads.argmax(axis=0), *farthest])]
