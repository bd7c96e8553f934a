"""Plain Gauss-Hermite quadrature, placed by the effects' distribution and blind to the data."""

from __future__ import annotations

from dataclasses import dataclass

from pgmm.arguments import check_count
from pgmm.integrators.aghq import MAX_RULE
from pgmm.integrators.base import Integral, Integrator
from pgmm.integrators.clusters.framed import OnNodes
from pgmm.integrators.design import check_rule
from pgmm.kernel.rows.rules import hermite_rule
from pgmm.structure.structure import Structure


@dataclass(frozen=True, repr=False)
class GHQ(Integrator):
    """Gauss-Hermite at the mode of the effects' own distribution, scaled by its curvature.

    It fails when a cluster is informative, because the integrand is then a spike between nodes.

    Examples
    --------
    >>> import pgmm
    >>> at = {"beta": [-1.4, -1.0, -1.1, -1.6], "sd_herd": 0.65}
    >>> found = pgmm.log_marginal(pgmm.models.cbpp(), pgmm.GHQ(nodes=5), at=at)
    >>> round(found.value, 2), round(found.error, 2)
    (-92.01, 0.02)
    """

    nodes: int = 20

    def __post_init__(self) -> None:
        check_count("nodes", self.nodes, MAX_RULE)

    def check(self, structure: Structure) -> None:
        check_rule(self, structure, self.nodes)

    def bind(self, structure: Structure) -> Integral:
        self.check(structure)
        return Blind(structure, hermite_rule(int(self.nodes), structure.clusters.dimension))


class Blind(OnNodes):
    """The frames are those of the effects' own distribution."""

    reads_data = False
