"""Quadrature for the inner effects, and Laplace with importance sampling for the outer ones."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import takewhile
from typing import Any, Self

import numpy as np

from pgmm.integrators.base import Integral, Reference
from pgmm.integrators.clusters.control import STEEP_NODES, allowance, climb, ladder
from pgmm.integrators.clusters.other_modes import find_other_modes
from pgmm.integrators.conditional import ConditionalDistribution
from pgmm.integrators.graph import inputs_graph
from pgmm.integrators.linked.factors.selection import (
    COSTLY,
    Algebra,
    choose_algebra,
    factor_for_draws,
    is_direct,
    largest_block,
    sparse_order,
)
from pgmm.integrators.linked.offsets.fields import make_offsets
from pgmm.integrators.linked.offsets.linear_map import Offsets
from pgmm.integrators.linked.outer.density import OuterDensity
from pgmm.integrators.linked.outer.distribution import conditional_distribution, draw_effects
from pgmm.integrators.linked.outer.draw_count import UNEVEN, Goal, OuterSampler, Sample, most_pairs
from pgmm.integrators.linked.outer.importance import (
    GAUSSIAN,
    Draws,
    Proposal,
    Weights,
    block_sums,
    fixed_noise,
)
from pgmm.integrators.linked.outer.newton import Mode
from pgmm.integrators.linked.outer.outer_laplace import (
    OuterLaplace,
    Solved,
    laplace_values,
    repeats,
    unknown_distribution,
)
from pgmm.integrators.linked.pattern import split_pattern
from pgmm.integrators.linked.routine_graph import Points, compiled_graph
from pgmm.integrators.linked.sparse_laplace import SparseLaplace
from pgmm.kernel.rows.rules import Scheme
from pgmm.structure.concavity import is_concave
from pgmm.structure.structure import Structure

TARGET = 0.01  # the Monte Carlo error that is aimed at
# The inner rules' error as a multiple of that, by the effects in a cluster, with which their cost
# soars. For three or more, the outer effects are many too, and their draws miss the target anyway.
_RULES_SHARE = (0.1, 0.1, 1, 3, 3)
_CELLS = 1e7  # rows times nodes, beyond which rules are refined no further than `_NODES`
_NODES = 64
_ROOM = 1.5  # by which a choice that was made before may miss, since the measurements are noisy
_LARGE_ROOM = 0.3  # for uneven weights in a large field, whose rare large ones the draws would miss
_PART = 0.1  # of an error, within which it is measured
_EXPANSION_PAIRS = 4
_MANY_INNER = 3  # effects in a cluster, whose rules cost a hundred times what Laplace does
_NEAR_MODE = 1e-4  # a Newton decrement that is small enough for the next term
_NEARBY = 1e-2  # a change in theta that leaves the errors as they were


def _layout(structure: Structure) -> Offsets:
    return make_offsets(structure, structure.derived(split_pattern))


@dataclass(frozen=True)
class _RuleErrors:
    """By cluster of the structure: what the finest rules add, and what even they may miss."""

    gap: np.ndarray
    error: np.ndarray


class CollapsedIntegral(OuterLaplace):
    """``pairs`` of fixed draws correct Laplace's value for the outer effects.

    Parameters
    ----------
    draws
        Their number. By default `refined` chooses it, and chooses none if the weights are too
        uneven to average.
    target
        The Monte Carlo error at which it then aims.
    """

    engine = "collapsed integration"
    tolerance = 1e-14  # the rules' error makes Newton's last steps slow

    def __init__(self, structure: Structure, draws: int | None = None, target: float = TARGET):
        layout = structure.derived(_layout)
        self.kernel, inner = layout.kernel, layout.pattern.inner
        self.rules, scheme = self._affordable_rules(), None
        if inner.count:
            scheme = Scheme(self.rules, np.full(len(self.kernel.packs.cluster), 1))
        self._undrawn = layout.pattern.derived(choose_algebra)
        super().__init__(structure, OuterDensity(layout, scheme), self._undrawn)
        self.is_adaptive = draws is None
        self._aim_at(target)
        self._set_pairs(-(-(draws or 0) // 2))
        self.proposal, self.has_uneven_weights = GAUSSIAN, False
        self._checked: tuple[np.ndarray, _RuleErrors] | None = None

    def _affordable_rules(self) -> list[np.ndarray]:
        if not (d := self.kernel.form.dimension):
            return []
        most = max(_NODES, _CELLS / max(1, self.kernel.inner_size))
        count = sum(1 for _ in takewhile(lambda rule: len(rule) <= most, ladder(d)))
        return [ladder(d)[level] for level in range(max(count, 3))]

    def _aim_at(self, target: float) -> None:
        inner = self.pattern.inner
        share = _RULES_SHARE[inner.dimension]
        self.target = target
        self.budget = max(
            min(share, 1) * target, allowance(share * min(target, TARGET), inner.count)
        )

    def _set_pairs(self, pairs: int) -> None:
        """On an integral that no one else holds yet."""
        self.pairs, self._noise = pairs, fixed_noise(self.pattern.size, pairs)
        best = factor_for_draws(self.pattern) if pairs else self._undrawn.best
        self.algebra = Algebra(best, self._undrawn.quick)
        self._weights: tuple[np.ndarray, Weights] | None = None

    def with_pairs(self, pairs: int) -> Self:
        other = self._copy()
        other._set_pairs(pairs)
        return other

    @property
    def is_quick(self) -> bool:
        return super().is_quick and not self.pairs

    def coarse(self) -> Integral | None:
        if self.pattern.inner.dimension >= _MANY_INNER:
            return SparseLaplace(self.structure)
        return self._undrawn_copy() if self.is_adaptive or not self.is_quick else None

    def _undrawn_copy(self) -> Self:
        """The quick values."""
        other = self.with_pairs(0)
        other._undrawn = other.algebra = Algebra(self.algebra.quick, self.algebra.quick)
        other.is_adaptive = False
        return other

    def for_checking(self, other: Integral, theta: np.ndarray | None) -> Integral:
        """It need be no better than a small part of the other's error."""
        if theta is None:
            return self
        if (
            isinstance(other, OuterLaplace)
            and not other.pattern.inner.count
            and (solved := other.solve(theta))
        ):
            effects = solved.mode.point.effects
            self.start_at(theta, effects[self.pattern.outer], self.frames_at(effects))
        values = (self._undrawn_copy().values(theta[None]), other.values(theta[None]))
        gap = np.nan_to_num(abs(np.subtract(*values).sum()), posinf=0)
        result = self._copy()
        result._aim_at(max(self.target, _PART * gap / 2))
        if result.target > UNEVEN:
            result._undrawn = result.algebra = Algebra(self.algebra.quick, self.algebra.quick)
        return result

    def frames_at(self, effects: np.ndarray) -> np.ndarray | None:
        inner, own = self.pattern.inner, self.pattern.inner.of >= 0
        if not inner.count:
            return None
        centres = np.zeros((1, self.kernel.packs.count, inner.dimension))
        centres[0, inner.of[own], inner.slot[own]] = effects[own]
        return self.kernel.frames(centres)

    def weights(self, solved: Solved) -> Weights:
        known = self._weights
        if known is None or not np.array_equal(known[0], solved.theta):
            weights = Draws(self.density, self.best(solved), self._noise, self.proposal).weights()
            known = self._weights = solved.theta, weights
        return known[1]

    def best_values(self, solved: Solved) -> np.ndarray:
        return super().best_values(solved) + (self.weights(solved).correction if self.pairs else 0)

    def best_scores(self, solved: Solved) -> tuple[np.ndarray, np.ndarray]:
        if not self.pairs:
            return super().best_scores(solved)
        weights, scores = Draws(
            self.density, self.best(solved), self._noise, self.proposal
        ).scores()
        self._weights = solved.theta, weights
        return laplace_values(self.best(solved)) + weights.correction, scores

    def best_mcse(self, solved: Solved) -> float:
        return self.weights(solved).mcse if self.pairs else super().best_mcse(solved)

    @np.errstate(all="ignore")
    def refined(self, theta: np.ndarray) -> Self:
        checked = self._checked
        if checked is not None and np.abs(theta - checked[0]).max(initial=0) < _NEARBY:
            return self
        result, errors = self._with_good_rules(theta)
        has_draws_nearby = result._correction_at(theta) is not None and result.pairs > 0
        if self.is_adaptive and not has_draws_nearby and (solved := result.solve(theta)):
            result = result._with_enough_draws(solved)
        result._checked = theta.copy(), errors
        return result

    def _with_good_rules(self, theta: np.ndarray) -> tuple[Self, _RuleErrors]:
        """Rules only ever get finer, so a search cannot go in circles."""
        scheme, layout, last = self.density.scheme, self.density.layout, self._memory.solved
        if last and self._checked is None and last.density is not self.density:
            other = self._copy()  # a search on the quick values has already chosen rules
            other.density = last.density
            return other._with_good_rules(theta)
        if scheme is None or (solved := self.solve(theta)) is None:
            return self, _RuleErrors(*np.zeros((2, layout.count)))
        kernel, placed = self.kernel, solved.mode.point.placed
        given, frames = kernel.given(placed.offsets), placed.frames
        assert frames is not None
        lowest = scheme.levels
        missed: np.ndarray | float = 0.0
        if not is_concave(self.structure, theta):
            frames, needed, missed = find_other_modes(
                kernel, placed.inputs, frames, self.rules, **given
            )
            lowest = np.maximum(lowest, needed)

        def evaluate(scheme: Scheme) -> np.ndarray:
            return kernel.integrate(placed.inputs, frames, scheme, **given)[0][0]

        found = climb(evaluate, self.rules, kernel.packs, 0.8 * self.budget, lowest)
        levels = found.levels
        error = layout.by_cluster(found.error + missed)
        is_inaccurate, result = bool(error.sum() > self.budget), self
        if is_inaccurate != self.is_inaccurate or (levels != scheme.levels).any():
            result, scheme = self.with_pairs(self.pairs), Scheme(self.rules, levels)
            result.density, result.is_inaccurate = OuterDensity(layout, scheme), is_inaccurate
            result.is_steep = (
                is_inaccurate or scheme.most ** (1 / kernel.form.dimension) > STEEP_NODES
            )
            self.start_at(theta, solved.mode.point.effects, frames)
        gap = layout.by_cluster(np.nan_to_num(found.finest - evaluate(scheme)))
        return result, _RuleErrors(gap, error)

    def _with_enough_draws(self, solved: Solved) -> Self:
        room = _ROOM if self.pairs else 1
        found = self._sample(solved, lambda _: room * self.target, room)
        pairs = found.pairs if found else 0
        if pairs == self.pairs and self.has_uneven_weights == (found is None):
            return self
        result = self.with_pairs(pairs)
        result.has_uneven_weights = found is None
        if found:
            result.proposal = found.proposal
            result._weights = solved.theta, found.weights
        return result

    def _sample(self, solved: Solved, goal: Goal, room: float = 1) -> Sample | None:
        """This integral's draws, and as many more as the ``goal`` needs. None if too uneven."""
        if not self.pairs and not is_direct(self.pattern):
            return None
        room *= _LARGE_ROOM if largest_block(self.pattern) > COSTLY else 1
        drawing = self if self.pairs else self.with_pairs(1)
        sampler = OuterSampler(self.density, drawing.best(solved), room)
        known = Sample(self.proposal, self.weights(solved)) if self.pairs else None
        return sampler.sample(goal, known)

    @np.errstate(all="ignore")
    def reference(self, theta: np.ndarray) -> Reference:
        good = self.refined(theta)
        if (solved := good.solve(theta)) is None:
            return Reference(np.full(self.pattern.blocks, -np.inf), np.inf)
        assert good._checked is not None
        rules, messages = good._checked[1], []
        if (error := float(rules.error.sum())) > self.budget:
            messages.append(
                "The inner effects' integrands are too abrupt for the finest rule, so the log "
                f"marginal likelihood is uncertain by about {error:.2g}. Check it with NUTS()."
            )
        lacking, uncertainty = good._sampling_error(solved)
        values = good.values_at(solved) + rules.gap + lacking
        return Reference(values, error + uncertainty, tuple(messages))

    def _sampling_error(self, solved: Solved) -> tuple[np.ndarray | float, float]:
        """What endless draws would add to the values, and the error in the total of that."""
        if self.is_adaptive and self.pairs:
            return 0.0, self.mcse(solved.theta)
        own = self.weights(solved).correction if self.pairs else 0.0

        def goal(weights: Weights) -> float:
            return _PART * max(self.target, abs((weights.correction - own).sum()))

        if not self.has_uneven_weights and (found := self._sample(solved, goal)):
            return found.weights.correction - own, found.weights.mcse
        terms = self._next_term(solved.mode)
        spread = float(terms.sum(axis=1).std(ddof=1) / np.sqrt(len(terms)))
        return terms.mean(axis=0) - own, spread

    @np.errstate(all="ignore")
    def error_changes(self, theta: np.ndarray, steps: np.ndarray) -> np.ndarray | None:
        if not self.has_uneven_weights:
            return None
        modes = (self.find_mode(there, _NEAR_MODE) for there in (theta, *(theta + steps)))
        here, *there = (
            self._next_term(mode).sum(axis=1).mean() if mode else np.nan for mode in modes
        )
        return np.array(there) - here

    def outer_mode(self, theta: np.ndarray) -> np.ndarray | None:
        if (solved := self.solve(theta)) is None:
            return None
        effects = self.structure.effects_start.copy()
        effects[self.pattern.outer] = solved.mode.point.effects
        return effects

    def _next_term(self, mode: Mode) -> np.ndarray:
        noise = fixed_noise(self.pattern.size, _EXPANSION_PAIRS)
        return Draws(self.density, mode, noise).next_term()

    @property
    def _weighed_proposal(self) -> Proposal | None:
        return self.proposal if self.pairs else None

    def conditional(self, theta: np.ndarray) -> ConditionalDistribution:
        if (solved := self.solve(theta)) is None:
            return unknown_distribution(self.structure.effects.size)
        return conditional_distribution(
            self.density, self.best(solved), most_pairs(self.density), self._weighed_proposal
        )

    @np.errstate(all="ignore")
    def sample(self, thetas: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        values = np.full((len(thetas), self.pattern.blocks), -np.inf)
        effects = np.full((len(thetas), self.structure.effects.size), np.nan)
        for theta, at in repeats(thetas):
            if solved := self.solve(theta, keep=False):
                values[at] = self.values_at(solved)
                effects[at] = draw_effects(
                    self.density, self.best(solved), len(at), self._weighed_proposal, rng
                )
        return values, effects

    def graph(self, raw: Any) -> Any:
        ordered, solved = sparse_order(self.pattern, self.pairs > 0), self.last_solved()
        if ordered is None or solved is None:
            return super().graph(raw)
        points = None
        if self.pairs:
            noise, surprises = self.proposal.stretched(self._noise)
            logs = block_sums(self.pattern, surprises) - np.log(2 * self.pairs)
            points = Points(noise.T, logs, self.proposal.shift)
        inputs = inputs_graph(self.structure.inputs, raw)
        return compiled_graph(self.density, ordered, solved.mode.point, inputs, points)
