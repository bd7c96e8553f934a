"""Quadrature in independent clusters, with the smallest rules that are good enough."""

from __future__ import annotations

from copy import copy
from dataclasses import dataclass
from typing import Self

import numpy as np

from pgmm.integrators.base import Integral, Reference
from pgmm.integrators.clusters import sobol
from pgmm.integrators.clusters.control import (
    MANY_CLUSTERS,
    SAME_THETA,
    SAME_VALUE,
    STEEP_NODES,
    Climb,
    allowance,
    climb,
    jittered,
    ladder,
)
from pgmm.integrators.clusters.framed import RuleIntegral
from pgmm.integrators.clusters.other_modes import find_other_modes
from pgmm.kernel.rows.kernel import LOOSE, TIGHT
from pgmm.kernel.rows.rules import Scheme
from pgmm.structure.concavity import is_concave
from pgmm.structure.structure import Structure

_COARSE = 0.1  # the tolerance of an integral that only explores


@dataclass(frozen=True)
class _Check:
    """The errors of the rules at ``theta``, and the log mass of any modes that they leave out."""

    theta: np.ndarray
    found: Climb
    missed: np.ndarray


class Controlled(RuleIntegral):
    """Each pack has its own rule. Rules only ever get finer, so a search cannot go in circles."""

    engine = "adaptive quadrature"

    def __init__(
        self,
        structure: Structure,
        tol: float,
        start: np.ndarray | None = None,
        batch_tolerance: float = 0.0,
    ) -> None:
        super().__init__(structure, start=start)
        # A good rule does not care where exactly its frame lies.
        self.tolerance, self.batch_tolerance = LOOSE if tol < _COARSE else TIGHT, batch_tolerance
        self.tol, self.budget = tol, allowance(tol, structure.clusters.count)
        self.scheme = Scheme(
            ladder(self.kernel.form.dimension), np.zeros(len(self.packs.cluster), int)
        )
        self._checked: _Check | None = None
        self._is_multimodal = False

    def for_checking(self, other: Integral, theta: np.ndarray | None) -> Integral:
        """On a large data set, it need be no better than a tenth of the other's error."""
        exact = Controlled(self.structure, self.tol, other.start_for_others())
        is_large = self.structure.cluster_count > MANY_CLUSTERS
        # The first rules show a Gaussian approximation's error, but not that of a finer rule.
        if theta is None or not is_large or isinstance(other, RuleIntegral):
            return exact
        gap = np.nan_to_num(
            abs((exact.values(theta[None]) - other.values(theta[None])).sum()), posinf=0
        )
        return Controlled(self.structure, self.tol * max(1, gap / 10 / self.budget), exact.warm)

    def finer(self) -> Self:
        """With the next rule for every pack, unchecked."""
        other, rules = copy(self), self.scheme.rules
        other.scheme = Scheme(rules, np.minimum(self.scheme.levels + 1, len(rules) - 1))
        other.known = other._checked = None
        return other

    def coarse(self) -> Integral | None:
        # With three or four effects, the last digits take most of the nodes.
        is_dear = self.kernel.form.dimension > 2 and self.tol < _COARSE / 10
        if not is_dear:
            return None
        # For two digits, Sobol points are fewer than a product rule's nodes from four effects on.
        is_four = self.kernel.form.dimension > 3
        return sobol.explorer(self.structure) if is_four else Controlled(self.structure, _COARSE)

    def draw(self, inputs: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        if not self._is_multimodal:
            return super().draw(inputs, rng)
        # A short Metropolis chain would miss narrow modes.
        schemes = (jittered(self.scheme, self.kernel.form.dimension, rng) for _ in inputs)
        pairs = [
            self.draw_nodes(x[None], scheme, rng) for x, scheme in zip(inputs, schemes, strict=True)
        ]
        values, effects = map(np.concatenate, zip(*pairs, strict=True))
        return values, effects

    def _still_holds(self, check: _Check, theta: np.ndarray) -> bool:
        """Whether every cluster's integrand is all but the one whose error was measured."""
        if np.abs(theta - check.theta).max(initial=0) > SAME_THETA:
            return False
        values = self.values(theta[None])
        return np.allclose(values, check.found.values, rtol=0, atol=SAME_VALUE)

    def _check(self, theta: np.ndarray) -> tuple[Self, _Check]:
        """The integral with good rules at ``theta``, and the measurement that shows it."""
        if (check := self._checked) is not None and self._still_holds(check, theta):
            return self, check
        inputs, rules = self.structure.inputs(theta[None]), self.scheme.rules
        frames, is_multimodal = self.frames(inputs), self._is_multimodal
        lowest, missed = self.scheme.levels, np.zeros(self.packs.count)
        if not is_concave(self.structure, theta):
            frames, needed, missed = find_other_modes(self.kernel, inputs, frames, rules)
            self.warm = np.where(np.isfinite(frames), frames, self.warm)
            lowest, is_multimodal = np.maximum(lowest, needed), is_multimodal or bool(needed.any())

        def evaluate(scheme: Scheme) -> np.ndarray:
            return self.kernel.integrate(inputs, frames, scheme)[0][0]

        found = climb(evaluate, rules, self.packs, 0.8 * self.budget, lowest)
        is_inaccurate = bool(found.error.sum() > self.budget)
        has_same_flags = (is_inaccurate, is_multimodal) == (self.is_inaccurate, self._is_multimodal)
        result = self
        if not (has_same_flags and np.array_equal(found.levels, self.scheme.levels)):
            result = copy(self)
            result.scheme = Scheme(rules, found.levels)
            result.is_steep = result.scheme.most ** (1 / self.kernel.form.dimension) > STEEP_NODES
            result.is_inaccurate, result._is_multimodal = is_inaccurate, is_multimodal
        result._checked = check = _Check(theta.copy(), found, missed)
        result.known = theta[None].copy(), found.values[None]
        return result, check

    def refined(self, theta: np.ndarray) -> Self:
        return self._check(theta)[0]

    def reference(self, theta: np.ndarray) -> Reference:
        good, check = self._check(theta)
        found, missed = check.found, check.missed
        with np.errstate(invalid="ignore"):
            exact = good.values(theta[None])[0] + np.nan_to_num(found.finest - found.values)
        error, messages = found.error + missed, []
        if error.sum() > self.budget:
            dim, labels = self.structure.cluster_labels
            cause = "has modes too far apart" if missed.sum() > self.budget else "is too abrupt"
            messages.append(
                f"The integrand of {dim} {labels[error.argmax()]} {cause} for the finest rule, so "
                f"the log marginal likelihood is uncertain by about {error.sum():.2g}. "
                "Check it with NUTS()."
            )
        return Reference(exact, float(error.sum()), tuple(messages))
