"""Importance sampling of the parameters, with the effects integrated out."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property, reduce

import numpy as np
from scipy.special import logsumexp, softmax

from pgmm.inference.bayes.proposal import Patched, Proposal, Source
from pgmm.inference.bayes.targets import NOTHING, Keep, Target
from pgmm.integrators.joint.weights import MAX_K, pareto_k

FEWEST = 2000  # proposals, however few draws are asked for, so that the checks have power
GUARD = 0.08  # the share of proposals with heavy tails
EFFICIENT = 0.9  # effective draws for each draw that was asked for
_PILOT_GUARD, _RETRY_GUARD = 0.4, 0.2
_PILOTS = 9
_PATCHES = 3  # Gaussians that join the proposal after a run whose weights have a long tail
_PATCH_SHARE = 0.04  # of the draws, for each of them
_NEGLIGIBLE = 5e-4  # the share of the heaviest draw, below which a long run has no tail to fear
_FITTED = 6000  # about the most draws to which a proposal is fitted
_LONG_RUN = 10_000  # draws, across which the likelihood is made good beforehand


@dataclass(frozen=True)
class Weighted:
    """Proposals, with their numbers and the log densities of the posterior and of the source."""

    thetas: np.ndarray
    log_target: np.ndarray
    numbers: np.ndarray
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
            np.concatenate([self.numbers, other.numbers]),
            np.concatenate([self.log_source, other.log_source]),
        )


def pilot_size(parameters: int) -> int:
    return 300 + 20 * parameters


class Importance:
    """A proposal that is refitted to all its runs so far, so that no tail it has met is lost.

    Answers come from fresh runs alone. Draws that shaped a proposal would bias its weights.
    """

    def __init__(self, target: Target, proposal: Source, rng: np.random.Generator) -> None:
        self.target, self.proposal, self.rng = target, proposal, rng
        self._runs: list[tuple[Weighted, Source, float]] = []

    @np.errstate(all="ignore")  # the heaviest tails overflow, and get no weight
    def run(self, size: int, guard: float = GUARD, keep: Keep = NOTHING) -> Weighted:
        thetas = self.proposal.draw(size, guard, self.rng)
        weighed = self.target.weigh(thetas, keep)
        run = Weighted(thetas, *weighed, self.proposal.log_density(thetas, guard))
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
        kept = (self.rng.random(len(chances)) < chances) & (
            abs(pool.thetas).max(axis=1, initial=0) < 1e30
        )
        kept &= np.isfinite(pool.log_source)
        weights = (weights / chances)[kept]
        self.proposal = self.proposal.fit(
            pool.thetas[kept], weights / weights.sum(), (pool.log_source + np.log(chances))[kept]
        )

    @np.errstate(all="ignore")
    def patch(self, run: Weighted) -> None:
        """Add a Gaussian wherever the weight is then heaviest, as Raftery and Bao (2010) do.

        One map cannot follow two arms, such as those of two sds that can stand in for each other.
        """
        weights = _tempered(run.log_ratios, len(run.thetas) / 10)
        is_live, leading = weights > 1e-12, ~self.target.structure.is_untransformed
        draws, weights = run.thetas[is_live], weights[is_live]
        offsets = draws - weights @ draws
        spread = offsets.T * weights @ offsets
        for _ in range(_PATCHES):
            at = np.argmax(run.log_target[is_live] - self.proposal.log_density(draws, GUARD))
            # It is stretched along the arm, of which that draw may be only the start.
            values, vectors = np.linalg.eigh(spread + np.outer(offsets[at], offsets[at]) / 2)
            part = Proposal.gaussian(draws[at], vectors * np.sqrt(abs(values)), leading)
            shares = np.array([1 - _PATCH_SHARE, _PATCH_SHARE])
            self.proposal = Patched((self.proposal, part), shares)

    def _settle(self, run: Weighted) -> None:
        self.target.settle(run.thetas[run.resample(_LONG_RUN, self.rng)])

    def _adapt(self, least: float) -> bool:
        """Fit to pilot runs, which grow for as long as the proposal is poor and still improving.

        It returns whether its efficiency may reach ``least``.
        """
        size, best = pilot_size(self.target.structure.parameters.size), 0.0
        for pilot in range(_PILOTS):
            run = self.run(size, _PILOT_GUARD)
            efficiency = run.effective_size / size
            if pilot > 1 and max(efficiency, best) * 2 ** (6 - pilot) < least:
                return False
            self.refit()
            own = efficiency * np.exp(self.target.noise)  # what the proposal is to blame for
            if own > (0.5 if pilot else 0.65) or (pilot > 2 and 0.1 < efficiency < best):
                break
            size, best = min(round(1.6 * size), _FITTED), max(best, 1.1 * efficiency)
        self._settle(run)
        return bool(np.isfinite(self.target.noise))

    def sample(self, draws: int, keep: Keep, most: float) -> Weighted | None:
        """A run that is worth so many ``draws``, unless each takes over ``most`` proposals.

        Proposals are added for as long as the weights are even. Otherwise the run starts anew.
        """
        size = spent = max(draws, FEWEST)
        budget = most * max(size, 2 * FEWEST)
        if not self._adapt(1 / most):
            return None
        run = self.run(size, keep=keep)
        while not run.is_enough(size):
            count = len(run.thetas)
            if spent >= budget:
                return None
            if run.pareto_k > MAX_K or run.effective_size < count / 10:
                self.refit()
                if run.pareto_k > MAX_K:
                    self.patch(run)
                    if spent > count:  # so an earlier refit has not helped
                        self.target.widen()
                self._settle(run)
                if np.isinf(self.target.noise):
                    return None
                length = round(max(size, min(1.5 * count, budget / 3)))
                run, spent = self.run(length, _RETRY_GUARD, keep), spent + length
            else:
                needed = min(size / run.effective_size * count, 4 * count)
                run = run.join(self.run(round(needed) - count, keep=keep))
                spent += len(run.thetas) - count
        return run


def _tempered(log_ratios: np.ndarray, least: float) -> np.ndarray:
    """Weights raised to the largest power up to 1 that leaves ``least`` effective draws."""
    for power in 0.8 ** np.arange(60):
        weights = softmax(power * log_ratios)
        if weights @ weights * least <= 1:
            break
    return weights
