"""Error control, for any engine whose rules can be made finer."""

from __future__ import annotations

from abc import abstractmethod
from copy import copy
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from pgmm.integrators.base import Integral, Reference
from pgmm.integrators.clusters.control import STEEP_NODES, climb
from pgmm.integrators.clusters.other_modes import find_other_modes
from pgmm.kernel.rows.kernel import Kernel
from pgmm.kernel.rows.rules import Scheme

_MANY_EFFECTS = 5000  # from which a check of another method is worth making cheaper
# Changes in a parameter, and in a cluster's value, that leave the errors within their margin.
SAME_THETA, SAME_VALUE = 1e-2, 5e-2
CHECKED_SHARE = 0.05  # of another method's error, to within which that is measured
_MARGIN = 0.8  # the share of the budget that the rules may use


def is_steep(nodes: int, dimension: int) -> bool:
    return bool(nodes ** (1 / dimension) > STEEP_NODES)


@dataclass(frozen=True)
class RuleErrors:
    """How far the rules are from the truth, in the log integral of each cluster.

    Attributes
    ----------
    gap
        What the finest rule that was tried adds.
    unsettled
        How far even the finest rule still moved, where none was good enough.
    missed
        The log mass of modes that no rule takes in.
    parts
        The integrals that make up the cluster's.
    """

    gap: np.ndarray
    unsettled: np.ndarray
    missed: np.ndarray
    parts: np.ndarray

    @classmethod
    def none(cls, clusters: int) -> RuleErrors:
        zeros = np.zeros(clusters)
        return cls(zeros, zeros, zeros, zeros + 1)

    def within(self, parent: np.ndarray) -> RuleErrors:
        """The errors of larger clusters, given the one that each lies in."""
        return RuleErrors(*(np.bincount(parent, x) for x in vars(self).values()))

    @property
    def doubt(self) -> np.ndarray:
        return self.unsettled + self.missed


@dataclass(frozen=True)
class Refinement:
    """Good rules for a kernel's clusters, with the ``values`` in the heaviest modes' ``frames``."""

    scheme: Scheme
    frames: np.ndarray
    values: np.ndarray
    errors: RuleErrors
    is_multimodal: bool


def refine(
    kernel: Kernel,
    inputs: np.ndarray,
    frames: np.ndarray,
    scheme: Scheme,
    budget: float,
    is_concave: bool,
    **given: Any,
) -> Refinement:
    """Rules only ever get finer than the ``scheme``'s, so a search cannot go in circles."""
    rules, needed, missed = scheme.rules, 0 * scheme.levels, np.zeros(kernel.packs.count)
    if not is_concave:
        frames, needed, missed = find_other_modes(kernel, inputs, frames, rules, **given)

    def evaluate(trial: Scheme) -> np.ndarray:
        return kernel.integrate(inputs, frames, trial, **given)[0][0]

    found = climb(
        evaluate, rules, kernel.packs, _MARGIN * budget, np.maximum(scheme.levels, needed)
    )
    if not np.array_equal(found.levels, scheme.levels):
        scheme = Scheme(rules, found.levels)
    errors = RuleErrors(found.gap, found.error, missed, np.ones(len(missed)))
    return Refinement(scheme, frames, found.values, errors, bool(needed.any()))


@dataclass(frozen=True)
class _Check:
    theta: np.ndarray
    values: np.ndarray
    errors: RuleErrors


class ErrorControl(Integral):
    """An integral that keeps its rules' error within its ``budget``, or says that it cannot."""

    _checked: _Check | None = None

    @abstractmethod
    def with_good_rules(self, theta: np.ndarray) -> tuple[Self, RuleErrors]:
        """This integral if its rules are good at ``theta``, or else a copy with better ones."""

    def rule_values(self, theta: np.ndarray) -> np.ndarray:
        """(cluster,), by which to tell whether the integrands have changed."""
        return self.values(theta[None])[0]

    @np.errstate(invalid="ignore")
    def is_checked_at(self, theta: np.ndarray) -> bool:
        """Whether every integrand is all but the one whose error was last measured."""
        if (check := self._checked) is None:
            return False
        if np.array_equal(theta, check.theta):
            return True
        if np.abs(theta - check.theta).max() > SAME_THETA:
            return False
        changes = np.abs(self.rule_values(theta) - check.values)
        return bool((changes < SAME_VALUE * np.sqrt(check.errors.parts)).all())

    def checked(self, theta: np.ndarray) -> tuple[Self, RuleErrors]:
        """The integral with good rules at ``theta``, and the measurement that shows it."""
        if (check := self._checked) is not None and self.is_checked_at(theta):
            return self, check.errors
        result, errors = self.with_good_rules(theta)
        is_inaccurate = bool(errors.doubt.sum() > self.budget)
        if is_inaccurate != result.is_inaccurate:
            result = copy(result)
            result.is_inaccurate = is_inaccurate
        result._checked = _Check(theta.copy(), result.rule_values(theta), errors)
        return result, errors

    def refined(self, theta: np.ndarray) -> Self:
        return self.checked(theta)[0]

    def for_checking(self, other: Integral, theta: np.ndarray) -> Self:
        """This integral, made no dearer than it need be to measure the error of ``other``."""
        if self.structure.effects.size <= _MANY_EFFECTS:
            return self
        rough = copy(self)
        rough.budget = max(self.budget, CHECKED_SHARE * distance(self, other, theta))
        return rough

    def reference(self, theta: np.ndarray) -> Reference:
        good, errors = self.checked(theta)
        values, error = good.values(theta[None])[0] + errors.gap, float(errors.doubt.sum())
        if error <= self.budget:
            return Reference(values, error)
        dim, labels = self.structure.cluster_labels
        where = f"{dim} {labels[errors.doubt.argmax()]}" if len(labels) > 1 else "some effects"
        cause = "has modes too far apart" if errors.missed.sum() > self.budget else "is too abrupt"
        text = (
            f"The integrand of {where} {cause} for the finest rule, so the log marginal "
            f"likelihood is uncertain by about {error:.2g}. Check it with NUTS()."
        )
        return Reference(values, error, (text,))


def distance(one: Integral, other: Integral, theta: np.ndarray) -> float:
    """How far apart two integrals' totals are. Zero if either has no value."""
    with np.errstate(invalid="ignore"):
        gap = (one.values(theta[None]) - other.values(theta[None])).sum()
    return float(np.nan_to_num(abs(gap), posinf=0))
