"""Error control for nested quadrature: both levels climb the ladder of rules."""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Self

import numpy as np

from pgmm.integrators.clusters.control import Climb, allowance, climb, ladder
from pgmm.integrators.clusters.other_modes import find_other_modes
from pgmm.integrators.clusters.refinement import (
    ErrorControl,
    RuleErrors,
    is_steep,
)
from pgmm.integrators.linked.nested.levels import Outer
from pgmm.integrators.linked.nested.quadrature import Nested
from pgmm.kernel.rows.kernel import LOOSE
from pgmm.kernel.rows.rules import Scheme
from pgmm.structure.concavity import is_concave
from pgmm.structure.structure import Structure

_MOST = 2000  # nodes for one outer effect, each of which costs all the inner integrals
_PAIRS = 400_000  # of an outer and an inner node, for one effect at each level
_COSTLY = 250  # inner nodes
_WIDE = 20.0  # the reach, in sds, of an outer rule for an integrand that may have several modes
_STENCIL = 0.25  # of the differences that find the outer mode, in sds
_MOVES = 16
_ASIDE = 0.3  # how far a rule may lie from that mode, in sds, and its width from theirs, in log


def _within(rules: Sequence[np.ndarray], nodes: float) -> list[np.ndarray]:
    return list(takewhile(lambda rule: len(rule) <= nodes, rules))


@dataclass
class _OnePack:
    """The outer clusters as `climb` sees them. They share a rule, as they share the batch axis."""

    count: int
    pack_of: np.ndarray
    constants: np.ndarray


class NestedControlled(ErrorControl, Nested):
    """Each level has half of the error that is allowed. The rules only get finer, except that
    inner rules which have become very costly are chosen afresh.
    """

    tolerance = LOOSE

    def __init__(self, structure: Structure, tol: float) -> None:
        Nested.__init__(self, structure, 1)
        self.budget = allowance(tol, structure.clusters.count)
        d = self.shift.shape[1]
        self.rules = _within(ladder(d), _MOST * d**3)
        self.rule, self.level = self.rules[0], 0
        self.scheme = Scheme(ladder(self.kernel.form.dimension), self.scheme.levels)

    def with_good_rules(self, theta: np.ndarray) -> tuple[Self, RuleErrors]:
        other = copy(self)
        other.shift, other.stretch = self.shift.copy(), self.stretch.copy()
        has_changed, errors = other._choose_rules(theta)
        return other if has_changed else self, errors

    def _choose_rules(self, theta: np.ndarray) -> tuple[bool, RuleErrors]:
        """On a copy that no one else holds yet. It returns whether the rules have changed."""
        if not (outer := self.outer(theta)):
            return False, RuleErrors.none(self.levels.count)
        before, missed = (self.level, self.scheme.levels), np.zeros(self.packs.count)
        # Inner rules that an earlier point needed would now cost too much.
        if self.is_inaccurate or self.scheme.most > _COSTLY:
            self.scheme = Scheme(self.scheme.rules, 0 * self.scheme.levels)
        if not is_concave(self.structure, theta):
            missed = self._find_other_modes(outer)
        moved = self._centre(outer)
        while True:
            inner, levels = self._climb_inner(outer), self.scheme.levels
            self.scheme = Scheme(self.scheme.rules, inner.levels)
            moved |= (inner.levels > levels + 1).any() and self._centre(outer)
            above, level = self._climb_outer(outer), self.level
            self.level, self.rule = above.levels[0], self.rules[above.levels[0]]
            # The inner errors are a mean over the outer nodes, which a like rule hardly changes.
            if self.level <= level + 2:
                break
        parts = np.ones(len(missed))
        below = RuleErrors(inner.gap, inner.error, missed, parts).within(self.levels.parent)
        errors = replace(below, gap=below.gap + above.gap, unsettled=below.unsettled + above.error)
        self.is_steep = is_steep(len(self.rule), self.shift.shape[1]) or is_steep(
            self.scheme.most, self.kernel.form.dimension
        )
        has_new_rules = self.level != before[0] or (self.scheme.levels != before[1]).any()
        return bool(moved or has_new_rules), errors

    def _find_other_modes(self, outer: Outer) -> np.ndarray:
        """Widen the rules for further modes, and return the log mass of those left out."""
        ((_, given, frames),) = self.runs(outer, self.shift[None])
        _, needed, missed = find_other_modes(
            self.kernel, outer.inputs, frames, self.scheme.rules, given=given
        )
        self.scheme = Scheme(self.scheme.rules, np.maximum(self.scheme.levels, needed))
        while self.shift.shape[1] == 1 and self.rule[:, 0].max() < _WIDE:
            self.level += 1
            self.rule = self.rules[self.level]
        return missed

    def _centre(self, outer: Outer) -> bool:
        """Move the outer rules to the modes of their own integrands, and return whether any moved.

        The joint mode ignores the skew of each inner cluster. Over thousands of them that adds up
        to many sds.
        """
        d, before = self.shift.shape[1], (self.shift.copy(), self.stretch.copy())
        stencil = _STENCIL * np.vstack([np.zeros(d), np.eye(d), -np.eye(d)])[:, None]
        for _ in range(_MOVES):
            here, up, down = np.split(
                self.log_densities(outer, self.shift + self.stretch * stencil), [1, 1 + d]
            )
            with np.errstate(invalid="ignore", divide="ignore"):
                curvature = ((2 * here - up - down) / _STENCIL**2).T
                step = (up - down).T / (2 * _STENCIL * curvature)
                aside = np.maximum(np.abs(step), np.abs(np.log(curvature) / 2)) > _ASIDE
            aside &= np.isfinite(step)
            if not aside.any():
                break
            self.shift[aside] += (self.stretch * step.clip(-8, 8))[aside]
            self.stretch[aside] /= np.sqrt(curvature[aside].clip(0.5, 2))
        # On a cliff the steps go in circles. There the joint mode is as good a place as any.
        lost = aside.any(axis=1)
        self.shift[lost], self.stretch[lost] = before[0][lost], before[1][lost]
        return not np.array_equal((self.shift, self.stretch), before)

    def _climb_inner(self, outer: Outer) -> Climb:
        """An inner cluster's error reaches the total as its mean over the outer nodes."""
        nodes = self.outer_sum(outer, self.rule)

        def evaluate(scheme: Scheme) -> np.ndarray:
            mean = np.zeros(self.packs.count)
            for at, given, frames in self.runs(outer, nodes.z):
                (values,) = self.kernel.integrate(outer.inputs, frames, scheme, given=given)
                shares = nodes.shares[at, self.levels.parent]
                mean += (shares * np.where(shares > 0, values, 0)).sum(axis=0)
            return mean

        most = _PAIRS * (self.shift.shape[1] * self.kernel.form.dimension) ** 2 / len(self.rule)
        count = len(_within(self.scheme.rules, most))
        rules = [self.scheme.rules[k] for k in range(max(count, self.scheme.levels.max() + 1, 3))]
        return climb(evaluate, rules, self.packs, 0.4 * self.budget, self.scheme.levels)

    def _climb_outer(self, outer: Outer) -> Climb:
        count, constants = self.levels.count, np.bincount(self.levels.parent, self.packs.constants)
        return climb(
            lambda scheme: self.outer_sum(outer, self.rules[scheme.levels[0]]).values,
            self.rules,
            _OnePack(count, np.zeros(count, int), constants),
            0.4 * self.budget,
            np.array([self.level]),
        )
