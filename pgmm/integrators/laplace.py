"""Laplace's method: the Gaussian at the mode, with the observed curvature."""

from __future__ import annotations

from dataclasses import dataclass

from pgmm.arguments import check_choice
from pgmm.integrators import plan
from pgmm.integrators.base import Integral, Integrator
from pgmm.integrators.design import check_symbolic
from pgmm.integrators.gaussian.equations.integral import has_equations
from pgmm.integrators.linked.offsets.fields import check_fields
from pgmm.integrators.plan import ENGINES, Engine
from pgmm.structure.structure import Structure


@dataclass(frozen=True, repr=False)
class Laplace(Integrator):
    """``h(c) + log(sqrt(2 pi) s)`` at each cluster's mode ``c``: quadrature with one node.

    Crossed, nested and other linked effects have one joint mode and a sparse curvature. For a
    linear Gaussian model it is exact, and is computed from the cross-products of the rows.

    Parameters
    ----------
    engine
        ``"pytensor"`` is the same method as a plain PyTensor graph on the model's own log density,
        with an Op for the mode and the Hessian. It is slow, and needs independent clusters.

    Examples
    --------
    >>> import pgmm
    >>> at = {"beta": [-1.4, -1.0, -1.1, -1.6], "sd_herd": 0.65}
    >>> found = pgmm.log_marginal(pgmm.models.cbpp(), pgmm.Laplace(), at=at)
    >>> round(found.value, 2), round(found.error, 2)
    (-92.03, 0.04)
    """

    engine: Engine = "kernel"

    def __post_init__(self) -> None:
        check_choice("engine", self.engine, ENGINES)

    @property
    def needs_own_parameters(self) -> bool:
        return self.engine == "pytensor"

    def check(self, structure: Structure) -> None:
        if self.engine == "pytensor":
            check_symbolic(self, structure)
        if not has_equations(structure):
            check_fields(self, structure)

    def bind(self, structure: Structure) -> Integral:
        self.check(structure)
        return plan.fixed_rule(structure, 1, self.engine)
