"""Importance sampling of the parameters, with the effects integrated out."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from arviz_stats.base import array_stats
from rich.progress import Progress
from scipy.special import logsumexp, softmax

from pgmm.inference.mode import Approximation, approximate
from pgmm.inference.proposal import Proposal
from pgmm.integrators.base import Integral

__all__ = ["Approximation", "Target", "Weighted", "adapt", "approximate", "extend"]

GUARD = 0.08  # the share of proposals with heavy tails
MAX_K = 0.7  # the Pareto k beyond which weights cannot be trusted (Vehtari et al., 2024)
EFFICIENT = 0.6  # effective draws for each draw that was asked for
MAX_ADAPTED = 150  # parameters
_PILOT_GUARD = 0.4
_PILOTS = 9
_MOST = 25  # proposals for each draw that was asked for
_CHUNK = 1 << 19  # parameter values times effects at once


@dataclass(frozen=True)
class Target:
    """The parameters' unnormalised posterior, evaluated in chunks under a progress bar."""

    integral: Integral
    progress: Progress = field(default_factory=lambda: Progress(disable=True))

    def chunks(self, size: int, label: str) -> Iterator[slice]:
        structure = self.integral.structure
        step = max(1, _CHUNK // structure.effects.size)
        step = min(step, 25) if structure.clusters.count == 1 else step  # crossed effects are slow
        task = self.progress.add_task(label, total=size)
        for start in range(0, size, step):
            yield slice(start, start + step)
            self.progress.advance(task, step)
        self.progress.remove_task(task)

    def __call__(self, thetas: np.ndarray, label: str = "Weighing") -> np.ndarray:
        with np.errstate(all="ignore"):
            total = self.integral.structure.log_prior(thetas)
            live = np.flatnonzero(np.isfinite(total))
            for at in self.chunks(len(live), label):
                total[live[at]] += self.integral.values(thetas[live[at]]).sum(axis=1)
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
        """The shape of the largest weights' tail. Weights that are all but equal have none."""
        if np.ptp(np.sort(self.weights)[-len(self.weights) // 50 :]) < 1e-9 / len(self.weights):
            return 0.0
        ratios = np.maximum(self.log_ratios - self.log_ratios.max(), -700)
        with np.errstate(all="ignore"):
            return float(np.nan_to_num(array_stats.psislw(-ratios)[1], nan=np.inf, posinf=np.inf))

    def is_enough(self, size: int) -> bool:
        return self.effective_size >= EFFICIENT * size and self.pareto_k <= MAX_K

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


def weigh(
    target: Target, proposal: Proposal, size: int, rng: np.random.Generator, guard: float = GUARD
) -> Weighted:
    thetas = proposal.draw(size, guard, rng)
    return Weighted(thetas, target(thetas), proposal.log_density(thetas, guard))


def adapt(target: Target, start: Approximation, rng: np.random.Generator) -> Proposal:
    """Fit a proposal to pilot runs, which grow for as long as it is poor and still improving.

    The rules are refined at the extremes of each run, so they hold across the posterior.
    """
    structure = target.integral.structure
    proposal = Proposal.gaussian(start.mean, start.root, ~structure.plain)
    size, best = 300 + 20 * len(start.mean), 0.0
    for pilot in range(_PILOTS):
        run = weigh(target, proposal, size, rng, _PILOT_GUARD)
        if not np.isfinite(run.log_ratios).any():
            break
        weights = _tempered(run.log_ratios, size / 8)
        proposal = proposal.fit(run.thetas, weights, run.log_source)
        efficiency = run.effective_size / size
        if efficiency > (0.5 if pilot else 0.7) or (pilot > 2 and 0.1 < efficiency < 1.1 * best):
            break
        size, best = min(round(1.6 * size), 8000), max(best, efficiency)
    if np.isfinite(run.log_ratios).any():
        for theta in extremes(target.integral, run.thetas[run.resample(200, rng)]):
            target.integral.refine(theta)
        target.integral.values(start.mean[None])  # so that the warm start is the mode's
    return proposal


def extremes(integral: Integral, thetas: np.ndarray) -> np.ndarray:
    """The draws at either end of each transformed coordinate, where a rule is most strained."""
    spreads = thetas[:, ~integral.structure.plain]
    return thetas[np.union1d(spreads.argmin(axis=0), spreads.argmax(axis=0))]


def _tempered(log_ratios: np.ndarray, least: float) -> np.ndarray:
    """Weights raised to the largest power up to 1 that leaves ``least`` effective draws."""
    for power in 0.8 ** np.arange(60):
        weights = softmax(power * log_ratios)
        if weights @ weights * least <= 1:
            break
    return weights


def extend(
    target: Target, proposal: Proposal, run: Weighted, size: int, rng: np.random.Generator
) -> Weighted:
    """Add proposals until the run is worth ``size`` draws, refitting to it if its tail is heavy.

    It gives up, with a run that is not enough, when that would take too many.
    """
    spent, budget = len(run.thetas), _MOST * max(size, 4000)
    while not run.is_enough(size) and spent < budget and np.isfinite(run.log_ratios).any():
        count = len(run.thetas)
        needed = min(size / run.effective_size * count, 4 * count)
        if run.pareto_k > MAX_K or run.effective_size < count / 10:
            weights = _tempered(run.log_ratios, 200)
            proposal = proposal.fit(run.thetas, weights, run.log_source)
            run = weigh(target, proposal, round(min(max(needed, 1.5 * count), budget / 3)), rng)
            spent += len(run.thetas)
        else:
            run = run.join(weigh(target, proposal, round(needed) - count, rng))
            spent += len(run.thetas) - count
    return run
