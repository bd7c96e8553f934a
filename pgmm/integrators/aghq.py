"""Adaptive Gauss-Hermite quadrature (Liu and Pierce, 1994)."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from pgmm.arguments import check_choice, check_count
from pgmm.integrators import plan
from pgmm.integrators.base import Integral, Integrator
from pgmm.integrators.design import check_budget, check_rule, check_symbolic
from pgmm.integrators.linked.nested.quadrature import is_nested
from pgmm.integrators.plan import ENGINES, Engine
from pgmm.structure.structure import Structure

MAX_RULE = 1000  # nodes along one axis


@dataclass(frozen=True, repr=False)
class AGHQ(Integrator):
    """Quadrature in a frame at each cluster's mode, scaled by its curvature.

    Parameters
    ----------
    nodes
        Exactly this Gauss-Hermite rule along each axis. By default each cluster gets the smallest
        rule that is good enough, and one for skewed shapes where Hermite's converges slowly.
    tol
        Without ``nodes``, the total is within ``tol * max(1, clusters / 1000)`` of the truth.
    engine
        ``"pytensor"`` is the same rule as a plain PyTensor graph on the model's own log density.
        It is slow, and needs ``nodes`` and independent clusters.

    Examples
    --------
    >>> AGHQ(nodes=9)
    AGHQ(nodes=9)
    """

    nodes: int | None = None
    tol: float = plan.TOLERANCE
    engine: Engine = "kernel"

    def __post_init__(self) -> None:
        if self.nodes is not None:
            check_count("nodes", self.nodes, MAX_RULE)
        if not 0 < self.tol < np.inf:
            raise ValueError(f"tol must be a positive number, not {self.tol!r}.")
        check_choice("engine", self.engine, ENGINES)
        if self.engine == "pytensor" and self.nodes is None:
            raise ValueError(
                "engine='pytensor' does not choose its own rule. Give a count, as in "
                "AGHQ(nodes=9, engine='pytensor')."
            )

    @property
    def needs_own_parameters(self) -> bool:
        return self.engine == "pytensor"

    @property
    def is_exact(self) -> bool:
        return self.nodes is None

    def check(self, structure: Structure) -> None:
        if self.engine == "pytensor":
            check_symbolic(self, structure)
        if self.engine == "pytensor" or not is_nested(structure):
            return check_rule(self, structure, self.nodes or 1)
        check_budget(self, self.nodes or 1, structure.width)

    def bind(self, structure: Structure) -> Integral:
        self.check(structure)
        if self.nodes is None:
            return plan.controlled(structure, self.tol)
        return plan.fixed_rule(structure, int(self.nodes), self.engine)
