"""Importance sampling of the parameters, with the effects integrated out."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import numpy as np
from scipy.special import logsumexp, softmax

from pgmm.inference.bayes.evidence import improper
from pgmm.inference.bayes.mode import Approximation, approximate, reflections, require_decay
from pgmm.inference.bayes.proposal import Mirrored, Mixture, Proposal, Source
from pgmm.inference.bayes.ridge import find_ridge
from pgmm.integrators.base import Integral
from pgmm.integrators.joint.weights import MAX_K, pareto_k
from pgmm.results.progress import track

type Density = Callable[[np.ndarray], np.ndarray]

GUARD = 0.08  # the share of proposals with heavy tails
EFFICIENT = 0.6  # effective draws for each draw that was asked for
_PILOT_GUARD, _RETRY_GUARD = 0.4, 0.2
_PILOTS = 9
_HOPELESS = 1e3  # a fall in the log prior that no likelihood makes up for
_NEGLIGIBLE = 5e-4  # the share of the heaviest draw, below which a long run has no tail to fear
_FITTED = 6000  # about the most draws to which a proposal is fitted
_LONG_RUN = 10_000  # draws, as far as whose extremes the rules are made good beforehand
_FARTHEST = 4  # draws far from the centre at which the rules are checked
_OUTWEIGHED = 15.0  # how much lower a region's log mass must be, for it to get no proposals
_MOST = 25  # proposals for each draw that was asked for
_MOST_WITH_OUTER = 4  # where each needs the outer effects' mode, so that NUTS soon costs less
_CHUNK = 1 << 19  # parameter values times effects at once


@dataclass
class Target:
    """The parameters' unnormalised posterior, evaluated in chunks under a progress bar.

    It serves one run, in the course of which it changes to integrals with finer rules.
    """

    integral: Integral
    progressbar: bool = False

    def refine(self, thetas: np.ndarray) -> bool:
        """Change to an integral that is good at all ``thetas``, and return whether it is new."""
        before = self.integral
        for theta in thetas:
            self.integral = self.integral.refined(theta)
        return self.integral is not before

    def approximate(self) -> Approximation:
        """The Gaussian at the mode. From now on the rules are good there."""
        mode = approximate(self.integral)
        self.integral = mode.integral
        return mode

    def chunks(self, size: int, label: str) -> Iterator[slice]:
        structure = self.integral.structure
        step = max(1, _CHUNK // max(structure.effects.size, 1))
        if not structure.is_independent:
            step = min(step, 200)  # nested and crossed effects are slow, and the bar must move
        for start in track(range(0, size, step), label, self.progressbar):
            yield slice(start, start + step)

    def prior(self, thetas: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log prior, and the rows where it leaves the likelihood anything to say."""
        total = self.integral.structure.log_prior(thetas)
        total[~np.isfinite(total)] = -np.inf
        # The wildest proposals are also the slowest to integrate.
        typical = np.median(total)
        total[total < typical - _HOPELESS - 10 * abs(typical)] = -np.inf
        return total, np.flatnonzero(np.isfinite(total))

    def __call__(self, thetas: np.ndarray, label: str = "Weighing") -> np.ndarray:
        with np.errstate(all="ignore"):
            total, live = self.prior(thetas)
            for at in self.chunks(len(live), label):
                total[live[at]] += self.integral.weigh(thetas[live[at]]).sum(axis=1)
        return total


@dataclass(frozen=True)
class Weighted:
    """Proposals, with the log densities of the posterior and of the proposal at each."""

    thetas: np.ndarray
    log_target: np.ndarray
    log_source: np.ndarray

    @cached_property
    def log_ratios(self) -> np.ndarray:
        ratios = self.log_target - self.log_source
        return np.where(np.isfinite(ratios), ratios, -np.inf)

    @cached_property
    def weights(self) -> np.ndarray:
        return softmax(self.log_ratios)

    @property
    def effective_size(self) -> float:
        return float(1 / (self.weights @ self.weights))

    @cached_property
    def pareto_k(self) -> float:
        return pareto_k(self.log_ratios)

    def is_enough(self, size: int) -> bool:
        # Pareto k knows no scale, so it can be high for weights that are all nearly equal.
        is_level = self.weights.max() < _NEGLIGIBLE and len(self.weights) > 4 * size
        return self.effective_size >= EFFICIENT * size and (self.pareto_k <= MAX_K or is_level)

    def log_total(self) -> tuple[float, float]:
        """The log of the target's integral, and its Monte Carlo standard error."""
        count = len(self.thetas)
        variance = max(1 / self.effective_size - 1 / count, 0)
        return float(logsumexp(self.log_ratios) - np.log(count)), float(np.sqrt(variance))

    def resample(self, size: int, rng: np.random.Generator) -> np.ndarray:
        """Indices by systematic resampling. Repeats are adjacent, where ArviZ's ess sees them."""
        edges = np.cumsum(self.weights)
        return np.searchsorted(edges, (np.arange(size) + rng.random()) / size * edges[-1], "right")

    def join(self, other: Weighted) -> Weighted:
        return Weighted(
            np.concatenate([self.thetas, other.thetas]),
            np.concatenate([self.log_target, other.log_target]),
            np.concatenate([self.log_source, other.log_source]),
        )


class Importance:
    """A proposal that is refitted to all its runs so far, so that no tail it has met is lost.

    Answers come from fresh runs alone. Draws that shaped a proposal would bias its weights.
    """

    def __init__(self, target: Target, rng: np.random.Generator) -> None:
        self.target, self.rng = target, rng
        self.mode = mode = target.approximate()
        integral, structure = mode.integral, mode.integral.structure
        if improper(structure.model, list(structure.effects.shapes)):
            require_decay(integral, mode)
        gaussian = Proposal.gaussian(mode.mean, mode.root, ~structure.is_untransformed)
        source: Source = gaussian
        self.is_placed = mode.converged
        if ridge := find_ridge(mode, target):
            log_mass = target(mode.mean[None])[0] + np.linalg.slogdet(mode.root)[1]
            if ridge.log_mass > log_mass - _OUTWEIGHED:
                target.refine(ridge.theta[None])
                source, self.is_placed = Mixture((gaussian, ridge.proposal), np.full(2, 0.5)), True
        self.proposal = Mirrored(source, reflections(integral, mode))
        self._runs: list[tuple[Weighted, Mirrored, float]] = []

    @np.errstate(all="ignore")  # the heaviest tails overflow, and get no weight
    def run(self, size: int, guard: float = GUARD, density: Density | None = None) -> Weighted:
        """Fresh proposals, weighed by the target or by a ``density`` that equals it."""
        thetas = self.proposal.draw(size, guard, self.rng)
        log_densities = (density or self.target)(thetas)
        run = Weighted(thetas, log_densities, self.proposal.log_density(thetas, guard))
        if not np.isfinite(run.log_ratios).any():
            raise ValueError("The posterior has no density near its mode. Check it with NUTS().")
        self._runs.append((run, self.proposal, guard))
        return run

    @np.errstate(all="ignore")
    def refit(self) -> None:
        pool = reduce(Weighted.join, (run for run, *_ in self._runs))
        parts = [
            np.log(len(run.thetas)) + proposal.log_density(pool.thetas, guard)
            for run, proposal, guard in self._runs
        ]
        pool = replace(pool, log_source=np.logaddexp.reduce(parts))
        weights = _tempered(pool.log_ratios, min(len(pool.thetas) / 10, 300))
        # A large pool is thinned, but for its heavy draws.
        chances = np.minimum(_FITTED * (weights + 1 / len(weights)) / 2, 1)
        kept = (self.rng.random(len(chances)) < chances) & (abs(pool.thetas).max(axis=1) < 1e30)
        kept &= np.isfinite(pool.log_source)
        weights = (weights / chances)[kept]
        self.proposal = self.proposal.fit(
            pool.thetas[kept], weights / weights.sum(), (pool.log_source + np.log(chances))[kept]
        )

    def adapt(self) -> None:
        """Fit to pilot runs, which grow for as long as the proposal is poor and still improving.

        The rules are then refined at the last run's extremes, so they hold across the posterior.
        """
        integral, size, best = self.target.integral, 300 + 20 * len(self.mode.mean), 0.0
        for pilot in range(_PILOTS):
            run = self.run(size, _PILOT_GUARD)
            self.refit()
            efficiency = run.effective_size / size
            if efficiency > (0.6 if pilot else 0.75) or (pilot > 2 and 0.1 < efficiency < best):
                break
            size, best = min(round(1.6 * size), _FITTED), max(best, 1.1 * efficiency)
        self.target.refine(extremes(integral, run.thetas[run.resample(_LONG_RUN, self.rng)]))
        self.start_at_mode()

    def start_at_mode(self) -> None:
        """Let the integral's searches start from the effects' modes at the parameters' own."""
        self.target.integral.values(self.mode.mean[None])

    def extend(self, run: Weighted) -> Weighted:
        """Add proposals until the run is worth its length, or start anew if it is very uneven.

        It gives up, with a run that is not enough, when that would take too many.
        """
        size = spent = len(run.thetas)
        budget = (_MOST_WITH_OUTER if self.target.integral.is_unbiased else _MOST) * max(size, 4000)
        while not run.is_enough(size) and spent < budget:
            count = len(run.thetas)
            needed = min(size / run.effective_size * count, 4 * count)
            if run.pareto_k > MAX_K or run.effective_size < count / 10:
                self.refit()
                run = self.run(round(min(max(needed, 1.5 * count), budget / 3)), _RETRY_GUARD)
                spent += len(run.thetas)
            else:
                run = run.join(self.run(round(needed) - count))
                spent += len(run.thetas) - count
        return run


def extremes(integral: Integral, thetas: np.ndarray) -> np.ndarray:
    """Where a rule is most likely to fall short: at either end of each transformed coordinate,
    and at the draws that are farthest from the centre in all coordinates together.
    """
    spreads = thetas[:, ~integral.structure.is_untransformed]
    distinct = np.unique(thetas, axis=0, return_index=True)[1]
    scaled = (thetas[distinct] - thetas.mean(axis=0)) / np.maximum(thetas.std(axis=0), 1e-300)
    farthest = distinct[np.argsort((scaled**2).sum(axis=1))[-_FARTHEST:]]
    return thetas[np.unique([*spreads.argmin(axis=0), *spreads.argmax(axis=0), *farthest])]


def _tempered(log_ratios: np.ndarray, least: float) -> np.ndarray:
    """Weights raised to the largest power up to 1 that leaves ``least`` effective draws."""
    for power in 0.8 ** np.arange(60):
        weights = softmax(power * log_ratios)
        if weights @ weights * least <= 1:
            break
    return weights
