"""Adaptive Gauss-Hermite quadrature (Liu and Pierce, 1994)."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from pgmm.arguments import check_count
from pgmm.integrators.base import Integral, Method, Reference, check_independent
from pgmm.integrators.control import (
    MAX_NODES,
    STEEP_NODES,
    Climb,
    allowance,
    climb,
    jittered,
    ladder,
)
from pgmm.integrators.framed import RuleIntegral
from pgmm.integrators.laplace import Laplace
from pgmm.integrators.linked.nested import Nested, is_nested
from pgmm.integrators.linked.nested_control import NestedControlled
from pgmm.integrators.modes import find_other_modes
from pgmm.kernel.kernel import LOOSE, TIGHT
from pgmm.kernel.rules import Plan
from pgmm.structure.concavity import is_concave
from pgmm.structure.errors import StructureError
from pgmm.structure.structure import Structure

MAX_DIMENSION = 4
_COARSE = 0.1  # the tolerance of an integral that only explores
MAX_RULE = 1000  # nodes along one axis
# Changes in a parameter, and in a cluster's value, that leave the errors within their margin.
_SAME_THETA, _SAME_VALUE = 1e-2, 5e-2


@dataclass(frozen=True, repr=False)
class AGHQ(Method):
    """Quadrature in a frame at each cluster's mode, scaled by its curvature.

    Parameters
    ----------
    nodes
        Exactly this Gauss-Hermite rule along each axis. By default each cluster gets the smallest
        rule that is good enough, and one for skewed shapes where Hermite's converges slowly.
    tol
        Without ``nodes``, the total is within ``tol * max(1, clusters / 1000)`` of the truth.

    Examples
    --------
    >>> AGHQ(nodes=9)
    AGHQ(nodes=9)
    """

    nodes: int | None = None
    tol: float = 1e-4

    def __post_init__(self) -> None:
        if self.nodes is not None:
            check_count("nodes", self.nodes, MAX_RULE)
        if not 0 < self.tol < np.inf:
            raise ValueError(f"tol must be a positive number, not {self.tol!r}.")

    @property
    def is_exact(self) -> bool:
        return self.nodes is None

    def check(self, structure: Structure) -> None:
        if not is_nested(structure):
            return check_rule(self, structure, self.nodes or 1)
        check_budget(self, self.nodes or 1, structure.width)

    def bind(self, structure: Structure) -> Integral:
        self.check(structure)
        if self.nodes == 1:
            return Laplace().bind(structure)
        if is_nested(structure):
            if self.nodes is None:
                return NestedControlled(structure, self.tol)
            return Nested(structure, int(self.nodes))
        return (
            Controlled(structure, self.tol) if self.nodes is None else Fixed(structure, self.nodes)
        )


def check_rule(method: Method, structure: Structure, nodes: int) -> None:
    """Refuse a model without independent clusters, or a product rule past the budget of nodes."""
    instead = "Laplace() or GVA()" if structure.is_independent else "Laplace()"
    check_independent(method, structure, MAX_DIMENSION, instead)
    check_budget(method, nodes, structure.clusters.dimension)


def check_budget(method: Method, nodes: int, size: int) -> None:
    if nodes**size > MAX_NODES:
        raise StructureError(
            f"{method!r} needs {nodes**size:,} nodes for a cluster's {size} effects, and the "
            f"budget is {MAX_NODES:,}. Use fewer nodes, Laplace() or GVA()."
        )


class Fixed(RuleIntegral):
    def __init__(self, structure: Structure, nodes: int) -> None:
        super().__init__(structure)
        self.plan = self.kernel.hermite(nodes)


class Controlled(RuleIntegral):
    """Each pack has its own rule. Rules only ever get finer, so a search cannot go in circles."""

    def __init__(self, structure: Structure, tol: float) -> None:
        super().__init__(structure)
        # A good rule does not care where exactly its frame lies.
        self.tolerance = LOOSE if tol < _COARSE else TIGHT
        self.tol, self.budget = tol, allowance(tol, structure.clusters.count)
        self.plan = Plan(ladder(self.kernel.form.dimension), np.zeros(len(self.packs.cluster), int))
        self._checked: tuple[np.ndarray, Climb, np.ndarray] | None = None
        self._is_multimodal = False

    def coarse(self) -> Integral | None:
        # With three or four effects, the last digits take most of the nodes.
        is_dear = self.kernel.form.dimension > 2 and self.tol < _COARSE / 10
        return Controlled(self.structure, _COARSE) if is_dear else None

    def draw(self, inputs: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        if not self._is_multimodal:
            return super().draw(inputs, rng)
        # A short Metropolis chain would miss narrow modes.
        plans = (jittered(self.plan, self.kernel.form.dimension, rng) for _ in inputs)
        pairs = [self.draw_nodes(x[None], plan, rng) for x, plan in zip(inputs, plans, strict=True)]
        values, effects = map(np.concatenate, zip(*pairs, strict=True))
        return values, effects

    def _is_checked(self, theta: np.ndarray) -> bool:
        """Whether every cluster's integrand is all but the one whose error was last measured."""
        if self._checked is None:
            return False
        before, found, _ = self._checked
        if np.abs(theta - before).max(initial=0) > _SAME_THETA:
            return False
        self.known = theta[None].copy(), self.values(theta[None])
        return np.allclose(self.known[1], found.values, rtol=0, atol=_SAME_VALUE)

    def refine(self, theta: np.ndarray) -> bool:
        if self._is_checked(theta):
            return False
        inputs, before = self.structure.inputs(theta[None]), self.plan.levels
        frames, rules = self.frames(inputs), self.plan.rules
        lowest, missed = before, np.zeros(self.packs.count)
        if not is_concave(self.structure, theta):
            frames, needed, missed = find_other_modes(self.kernel, inputs, frames, rules)
            self.warm = np.where(np.isfinite(frames), frames, self.warm)
            lowest = np.maximum(before, needed)
            self._is_multimodal |= bool(needed.any())

        def evaluate(plan: Plan) -> np.ndarray:
            return self.kernel.integrate(inputs, frames, plan)[0][0]

        found = climb(evaluate, rules, self.packs, 0.8 * self.budget, lowest)
        self._checked, self.known = (
            (theta.copy(), found, missed),
            (theta[None].copy(), found.values[None]),
        )
        self.plan = Plan(rules, found.levels)
        self.is_steep = self.plan.most ** (1 / self.kernel.form.dimension) > STEEP_NODES
        self.is_inaccurate = found.error.sum() > self.budget
        return bool((self.plan.levels != before).any())

    def reference(self, theta: np.ndarray) -> Reference:
        self.refine(theta)
        assert self._checked is not None
        _, found, missed = self._checked
        with np.errstate(invalid="ignore"):
            exact = self.values(theta[None])[0] + np.nan_to_num(found.finest - found.values)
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
