"""Quadrature for the inner effects, and Laplace with importance sampling for the outer ones."""

from __future__ import annotations

from contextlib import suppress
from itertools import takewhile
from typing import Any, Self

import numpy as np
from scipy.linalg import LinAlgError

from pgmm.integrators.base import Integral, Reference
from pgmm.integrators.clusters.control import allowance, ladder
from pgmm.integrators.clusters.refinement import (
    CHECKED_SHARE,
    ErrorControl,
    RuleErrors,
    distance,
    is_steep,
    refine,
)
from pgmm.integrators.conditional import ConditionalDistribution
from pgmm.integrators.graph import inputs_graph
from pgmm.integrators.linked.factors.lanczos import Probed, Rough
from pgmm.integrators.linked.factors.selection import (
    COSTLY,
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
from pgmm.integrators.linked.outer.hessian import Hessian, hessian_by_gradients
from pgmm.integrators.linked.outer.importance import (
    GAUSSIAN,
    Draws,
    Proposal,
    Weights,
    fixed_noise,
)
from pgmm.integrators.linked.outer.modes import Modes, Solved
from pgmm.integrators.linked.outer.next_term import (
    REMAINING_SHARE,
    is_small,
    monte_carlo_error,
    next_term,
    next_term_scores,
)
from pgmm.integrators.linked.outer.outer_laplace import (
    Correction,
    OuterLaplace,
    repeats,
    unknown_distribution,
)
from pgmm.integrators.linked.pattern import split_pattern
from pgmm.integrators.linked.routine_graph import Points, compiled_graph
from pgmm.integrators.linked.sparse_laplace import SparseLaplace
from pgmm.kernel.rows.offsets import OffsetKernel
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
_TERM_REACH = 0.5  # in standard errors, over which the next term is all but linear
_TOLERANCE = 1e-14  # the Newton decrement at the mode; the rules' error makes the last steps slow
_BESIDE = 1e-3  # a step in the parameters that only a difference quotient takes
_HESSIAN_PAIRS = 128
_MANY_INNER = 3  # effects in a cluster, whose rules cost a hundred times what Laplace does


def _layout(structure: Structure) -> Offsets:
    return make_offsets(structure, structure.derived(split_pattern))


def _next_terms(solved: Solved) -> np.ndarray:
    return solved.derived(next_term)


def _affordable_rules(kernel: OffsetKernel) -> list[np.ndarray]:
    rules, most = ladder(kernel.form.dimension), max(_NODES, _CELLS / max(1, kernel.inner_size))
    count = sum(1 for _ in takewhile(lambda rule: len(rule) <= most, rules))
    return [rules[level] for level in range(max(count, 3))]


class CollapsedIntegral(ErrorControl, OuterLaplace):
    """``pairs`` of fixed draws correct Laplace's value for the outer effects.

    Parameters
    ----------
    draws
        Their number. By default `refined` chooses it. If the weights are too uneven to average, it
        takes the next term of Laplace's expansion instead.
    target
        The Monte Carlo error at which it then aims.
    """

    engine = "collapsed integration"

    def __init__(self, structure: Structure, draws: int | None = None, target: float = TARGET):
        layout = structure.derived(_layout)
        inner, scheme = layout.pattern.inner, None
        if inner.count:
            levels = np.full(len(layout.kernel.packs.cluster), 1)
            scheme = Scheme(_affordable_rules(layout.kernel), levels)
        algebra = layout.pattern.derived(choose_algebra)
        modes = Modes(structure, OuterDensity(layout, scheme), algebra.quick, _TOLERANCE)
        self.is_adaptive, self._undrawn = draws is None, algebra.best
        if self.is_adaptive and algebra.quick is Rough:
            self._undrawn = Probed  # whose error is far below that of the next term
        OuterLaplace.__init__(self, structure, modes, self._undrawn)
        self._aim_at(target)
        self._set_pairs(-(-(draws or 0) // 2))
        self.proposal, self.has_uneven_weights, self.has_next_term = GAUSSIAN, False, False
        self._may_expand = True
        # The anchor's and the last, by their parameters and whether they are rough.
        self._distributions: dict[tuple[bytes, bool], ConditionalDistribution] = {}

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
        self.resolution = TARGET if pairs else 0.0
        self.best_factor = factor_for_draws(self.pattern) if pairs else self._undrawn
        self._weights: tuple[np.ndarray, Weights] | None = None

    def _copy(self) -> Self:
        other = super()._copy()
        other._distributions = {}
        return other

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_distributions": {}}

    def with_pairs(self, pairs: int) -> Self:
        other = self._copy()
        other._set_pairs(pairs)
        return other

    @property
    def is_quick(self) -> bool:
        return super().is_quick and not self.pairs and not self.has_next_term

    def coarse(self) -> Integral | None:
        if self.pattern.inner.dimension >= _MANY_INNER:
            return SparseLaplace(self.structure)
        return self._quick_copy() if self.is_adaptive or not self.is_quick else None

    def _quick_copy(self) -> Self:
        other = self.with_pairs(0)
        other._undrawn = other.best_factor = self.modes.factorise
        other.is_adaptive = other.has_next_term = False
        return other

    def for_checking(self, other: Integral, theta: np.ndarray) -> Self:
        if isinstance(other, SparseLaplace) and (solved := other.modes.solve(theta)):
            self.modes.warm.last = theta, *self.modes.split(solved.mode.point.effects)
        result = self._copy()
        result._aim_at(max(self.target, CHECKED_SHARE * distance(self._quick_copy(), other, theta)))
        if result.target > UNEVEN:
            result._undrawn = result.best_factor = self.modes.factorise
            result._may_expand = False
        return result

    def weights(self, solved: Solved) -> Weights:
        known = self._weights
        if known is None or not np.array_equal(known[0], solved.theta):
            weights = Draws(self.density, self.best(solved), self._noise, self.proposal).weights()
            known = self._weights = solved.theta, weights
        return known[1]

    def _added(self, solved: Solved) -> np.ndarray | float:
        """What the draws, or the next term, add to Laplace's value."""
        if self.pairs:
            return self.weights(solved).correction
        return _next_terms(solved).mean(axis=0) if self.has_next_term else 0.0

    def best_values(self, solved: Solved) -> np.ndarray:
        return super().best_values(solved) + self._added(solved)

    def best_scores(self, solved: Solved) -> tuple[np.ndarray, np.ndarray]:
        if self.pairs:
            draws = Draws(self.density, self.best(solved), self._noise, self.proposal)
            weights, scores = draws.scores()
            self._weights = solved.theta, weights
            return self.best_values(solved), scores @ self.structure.inputs.jacobian(solved.theta)
        values, scores = super().best_scores(solved)
        if self.has_next_term:
            return values + self._added(solved), scores + self._next_term_scores(solved)
        return values, scores

    def _next_term_scores(self, solved: Solved) -> np.ndarray:
        here, hessian = _next_terms(solved).mean(axis=0), self.hessian(solved, _TERM_REACH)
        return next_term_scores(self.modes, solved, here, hessian)

    def best_mcse(self, solved: Solved) -> float:
        if self.pairs:
            return self.weights(solved).mcse
        of_term = monte_carlo_error(_next_terms(solved)) if self.has_next_term else 0.0
        return float(np.hypot(super().best_mcse(solved), of_term))

    def reach(self, shift: float) -> float:
        return _TERM_REACH if self.has_next_term else super().reach(shift)

    def continued(self, theta: np.ndarray) -> Correction | None:
        """The next term has no exact gradient, so a search needs it to be continued everywhere."""
        is_away = self.anchor is not None and not np.array_equal(theta, self.anchor.theta)
        if self.has_next_term and is_away and self.tangent:
            return self.tangent.correction
        return super().continued(theta)

    def bends_little(self, solved: Solved, found: Hessian) -> bool:
        return self.has_next_term or super().bends_little(solved, found)

    @np.errstate(all="ignore")
    def exact_hessian(self, theta: np.ndarray) -> np.ndarray | None:
        """Where the draws bend the likelihood, a part of them is enough to measure how."""
        if (quick := super().exact_hessian(theta)) is not None or self.pairs <= _HESSIAN_PAIRS:
            return quick
        return hessian_by_gradients(self.with_pairs(max(_HESSIAN_PAIRS, self.pairs // 8)), theta)

    def rule_values(self, theta: np.ndarray) -> np.ndarray:
        solved = self.modes.solve(theta)
        return solved.mode.point.values if solved else np.full(self.pattern.blocks, -np.inf)

    def with_good_rules(self, theta: np.ndarray) -> tuple[Self, RuleErrors]:
        scheme, layout, result = self.density.scheme, self.density.layout, self
        if scheme is None or (solved := self.modes.solve(theta)) is None:
            return self, RuleErrors.none(layout.count)
        kernel, point = layout.kernel, solved.mode.point
        assert point.placed.frames is not None
        arguments = kernel, point.placed.inputs, point.placed.frames, scheme, self.budget
        given = kernel.given(point.placed.offsets)
        found = refine(*arguments, is_concave(self.structure, theta), **given)
        is_too_steep = is_steep(found.scheme.most, kernel.form.dimension) or bool(
            found.errors.doubt.sum() > self.budget
        )
        if found.scheme is not scheme or is_too_steep != self.is_steep:
            result = self.with_pairs(self.pairs)
            result.modes = self.modes.of(OuterDensity(layout, found.scheme))
            result.is_steep = is_too_steep
            self.modes.warm.last = solved.theta, point.effects, found.frames
        return result, found.errors.within(layout.parent)

    @np.errstate(all="ignore")
    def refined(self, theta: np.ndarray) -> Self:
        was_checked = self.is_checked_at(theta)
        result = self if was_checked else self.checked(theta)[0]
        needs_draws = self.is_adaptive and not was_checked and not result.is_anchored_near(theta)
        if needs_draws and (solved := result.modes.solve(theta)):
            result = result._with_enough_draws(solved)
        return OuterLaplace.refined(result, theta)

    def _with_enough_draws(self, solved: Solved) -> Self:
        """Once the weights have been too uneven they count as such, so a search cannot circle."""
        room = _ROOM if self.pairs else 1
        if not self.has_uneven_weights and (
            found := self._sample(solved, lambda _: room * self.target, room)
        ):
            if found.pairs == self.pairs:
                return self
            result = self.with_pairs(found.pairs)
            result.proposal, result._weights = found.proposal, (solved.theta, found.weights)
            return result
        has_next_term = self._may_expand and is_small(_next_terms(solved), self.pattern.size)
        if self.has_uneven_weights and has_next_term == self.has_next_term:
            return self
        result = self.with_pairs(0)
        result.has_uneven_weights = True
        result.has_next_term = result._may_expand = has_next_term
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
        if (solved := good.modes.solve(theta)) is None:
            return Reference(np.full(self.pattern.blocks, -np.inf), np.inf)
        by_rules = ErrorControl.reference(good, theta)
        lacking, uncertainty = good._sampling_error(solved)
        return Reference(by_rules.values + lacking, by_rules.error + uncertainty, by_rules.messages)

    def _sampling_error(self, solved: Solved) -> tuple[np.ndarray | float, float]:
        """What endless draws would add to the values, and the error in the total of that."""
        if self.is_adaptive and self.pairs:
            return 0.0, self.mcse(solved.theta)
        if self.has_next_term:
            term = _next_terms(self.anchor or solved).mean(axis=0).sum()
            return 0.0, REMAINING_SHARE * abs(term) + self.mcse(solved.theta)
        own = self._added(solved)

        def goal(weights: Weights) -> float:
            return _PART * max(self.target, abs((weights.correction - own).sum()))

        if not self.has_uneven_weights and (found := self._sample(solved, goal)):
            return found.weights.correction - own, found.weights.mcse
        terms = _next_terms(solved)
        return terms.mean(axis=0) - own, monte_carlo_error(terms)

    @np.errstate(all="ignore")
    def error_slope(self, theta: np.ndarray) -> np.ndarray | None:
        if self.has_next_term and self.tangent:
            return REMAINING_SHARE * self.tangent.correction.scores.sum(axis=0)
        with suppress(LinAlgError):
            if self.has_uneven_weights and (solved := self.modes.solve(theta)):
                return self._next_term_scores(solved).sum(axis=0)
        return None

    def outer_mode(self, theta: np.ndarray) -> np.ndarray | None:
        if (solved := self.modes.solve(theta)) is None:
            return None
        effects = self.structure.effects_start.copy()
        effects[self.pattern.outer] = solved.mode.point.effects
        return effects

    @property
    def _weighed_proposal(self) -> Proposal | None:
        return self.proposal if self.pairs else None

    def conditional(self, theta: np.ndarray) -> ConditionalDistribution:
        """A difference quotient at the anchor takes its slope from a few unweighted draws."""
        anchor = self.anchor
        is_at_anchor = anchor is not None and np.array_equal(theta, anchor.theta)
        if (solved := anchor if is_at_anchor else self.modes.solve(theta)) is None:
            return unknown_distribution(self.structure.effects.size)
        if is_at_anchor or anchor is None or np.abs(theta - anchor.theta).max() > _BESIDE:
            return self._distribution(solved, is_rough=False)
        here, there = (self._distribution(x, is_rough=True) for x in (anchor, solved))
        return self._distribution(anchor, is_rough=False).moved_as(here, there)

    def _distribution(self, solved: Solved, is_rough: bool) -> ConditionalDistribution:
        key = solved.theta.tobytes(), is_rough
        if (found := self._distributions.get(key)) is None:
            pairs = 0 if is_rough else most_pairs(self.density)
            proposal = None if is_rough else self._weighed_proposal
            found = conditional_distribution(self.density, self.best(solved), pairs, proposal)
            at = self.anchor and self.anchor.theta.tobytes()
            kept = {known: x for known, x in self._distributions.items() if known[0] == at}
            self._distributions = kept | {key: found}
        return found

    @np.errstate(all="ignore")
    def sample(self, thetas: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        values = np.full((len(thetas), self.pattern.blocks), -np.inf)
        effects = np.full((len(thetas), self.structure.effects.size), np.nan)
        for theta, at in repeats(thetas):
            if solved := self.modes.solve(theta, keep=False):
                values[at] = self.values_at(solved)
                effects[at] = draw_effects(
                    self.density, self.best(solved), len(at), self._weighed_proposal, rng
                )
        return values, effects

    def graph(self, raw: Any) -> Any:
        ordered, solved = sparse_order(self.pattern, self.pairs > 0), self.modes.last_solved()
        if ordered is None or solved is None:
            return super().graph(raw)
        points = None
        if self.pairs:
            noise, surprises = self.proposal.stretched(self._noise)
            logs = self.pattern.block_sums(surprises.T) - np.log(2 * self.pairs)
            points = Points(noise.T, logs, self.proposal.shift)
        inputs = inputs_graph(self.structure.inputs, raw)
        return compiled_graph(self.density, ordered, solved.mode.point, inputs, points)
