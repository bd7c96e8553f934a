"""How a model's effects are integrated out, in words."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

type Accuracy = Literal["exact", "controlled", "sampled", "approximate"]

_VERDICTS = {
    "exact": "The likelihood is exact.",
    "controlled": "The likelihood's error is controlled.",
    "sampled": "The likelihood is sampled, and has a Monte Carlo error.",
    "approximate": "The likelihood is approximate.",
}


@dataclass(frozen=True)
class Plan:
    """Which engine integrates the effects out, why, and how far its likelihood can be trusted.

    Attributes
    ----------
    engine
        Such as ``"closed form"``, ``"adaptive quadrature"`` or ``"sparse Laplace"``.
    reason
        What in the model calls for that engine.
    accuracy
        ``"exact"`` but for rounding; ``"controlled"`` to a tolerance; ``"sampled"`` by fixed
        draws; or ``"approximate"``, with an error that is measured but not removed.
    points
        The nodes or the draws at which the integrand is evaluated, if there are any.
    factorisation
        The linear algebra for linked effects, if there are any.

    Examples
    --------
    >>> import pgmm
    >>> plan = pgmm.describe(pgmm.models.cbpp()).plan
    >>> plan.engine, plan.accuracy
    ('adaptive quadrature', 'controlled')
    """

    engine: str
    reason: str
    accuracy: Accuracy
    points: str = ""
    factorisation: str = ""

    def __str__(self) -> str:
        details = "; ".join(filter(None, [self.points, self.factorisation]))
        engine = self.engine[0].upper() + self.engine[1:] + (f" ({details})" if details else "")
        return f"{engine}, because {self.reason}. {_VERDICTS[self.accuracy]}"
