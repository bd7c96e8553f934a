"""How many draws the outer effects need, and from which proposal."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pgmm.integrators.linked.factors.selection import largest_block
from pgmm.integrators.linked.outer.density import OuterDensity
from pgmm.integrators.linked.outer.importance import Draws, Proposal, Weights, fixed_noise
from pgmm.integrators.linked.outer.modes import skew
from pgmm.integrators.linked.outer.newton import Mode

FEWEST_PAIRS, MOST_PAIRS = 16, 1024
UNEVEN = 0.25  # a Monte Carlo error in one block, beyond which it cannot itself be estimated
_WORK = 3e7  # draws times rows times nodes, beyond which no more than the fewest pairs are taken
_HOPELESS = 6.0  # a variance of the log weights that no number of draws makes up for
_SKEWED = 0.25  # one from which heavier tails are worth trying
_TRIAL_PAIRS = 128
_TAILS = 1.0  # over the fourth root of the effects, which costs a normal density half its draws
_RARE_WEIGHTS = 1.5  # by which light tails must seem better, as they hide their largest weights

type Goal = Callable[[Weights], float]


def most_pairs(density: OuterDensity) -> int:
    nodes = density.scheme.mean if density.scheme else 1
    affordable = _WORK / (2 * density.layout.kernel.size * nodes)
    return int(np.clip(affordable, FEWEST_PAIRS, MOST_PAIRS))


@dataclass(frozen=True)
class Sample:
    """The weights of the first fixed draws from a proposal."""

    proposal: Proposal
    weights: Weights

    @property
    def pairs(self) -> int:
        return len(self.weights.logs) // 2


@dataclass(frozen=True)
class OuterSampler:
    """Draws about a mode. The limits on uneven weights are multiplied by ``room``."""

    density: OuterDensity
    mode: Mode
    room: float = 1.0

    def sample(self, goal: Goal, known: Sample | None) -> Sample | None:
        """Enough draws for an error within the ``goal``, or as many as are affordable.

        None if their weights are too uneven to average.
        """
        found, most = known or self._first(), most_pairs(self.density)
        while found.weights.spread < self.room * _HOPELESS:
            excess = found.weights.mcse / goal(found.weights)
            if excess <= 1 or found.pairs >= most:
                is_even = found.weights.variances.max() < (self.room * UNEVEN) ** 2
                return found if is_even else None
            pairs = int(min(found.pairs * np.clip(excess**2, 2, 8), most))
            more = self._weights(found.proposal, pairs, found.pairs)
            found = Sample(found.proposal, Weights(np.vstack([found.weights.logs, more.logs])))
        return None

    def _weights(self, proposal: Proposal, pairs: int, skipped: int = 0) -> Weights:
        noise = fixed_noise(self.density.layout.pattern.size, pairs)[:, 2 * skipped :]
        return Draws(self.density, self.mode, noise, proposal).weights()

    def _first(self) -> Sample:
        """The draws are centred on the mean, which takes most of a skew out of their weights."""
        shift = skew(self.density, self.mode)
        first = Sample(Proposal(shift), self._weights(Proposal(shift), FEWEST_PAIRS))
        if not _SKEWED < first.weights.spread < 3 * _HOPELESS:
            return first
        pairs = min(_TRIAL_PAIRS, most_pairs(self.density))
        tails = min(0.5, _TAILS / largest_block(self.density.layout.pattern) ** 0.25)
        light, heavy = (
            Sample(proposal, self._weights(proposal, pairs))
            for proposal in (first.proposal, Proposal(shift, tails))
        )
        return light if _RARE_WEIGHTS * light.weights.mcse < heavy.weights.mcse else heavy
