"""What a search finds: a maximum, and the limits at which it is not an ordinary one."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np

from pgmm.inference.maximum.newton import Optimum
from pgmm.inference.maximum.peaks import Peaks
from pgmm.integrators.base import Integral

NEGLIGIBLE_DROP = 2e-5  # a fall in the log likelihood that does not count
CLEAR_DROP = 1e-3  # one that does, even after other parameters and the rules' errors have moved

type Kind = Literal["aliased", "separated", "singular", "edge", "exact", "runaway", "ridge", "idle"]


@dataclass(frozen=True)
class Supremum:
    """The limit of a log likelihood that no finite parameters reach."""

    value: float
    error: float


@dataclass(frozen=True)
class Limit:
    """A ``direction`` in the parameters along which the likelihood does not fall.

    - ``aliased``: a column that is a combination of earlier ones;
    - ``separated``: coefficients that grow without end, within the ``null_space``;
    - ``singular``: a factor of lower ``rank``, whose zero columns are the ``null_space``;
    - ``edge``: a transformed coordinate whose best value is at the end of its range;
    - ``exact``: an edge at which the responses are fitted exactly, so the likelihood is infinite;
    - ``runaway``: an sd that grows without end, and the ``null_space`` along with it;
    - ``ridge``: other parameters make up for this one, along the ``null_space``;
    - ``idle``: it has no influence where the others stand.
    """

    kind: Kind
    direction: np.ndarray
    null_space: np.ndarray = field(default_factory=lambda: np.zeros((0, 0)))  # a row to a direction
    supremum: Supremum | None = None
    block: int = -1  # of a singular factor, among the structure's
    rank: int = 0

    @property
    def held(self) -> list[np.ndarray]:
        """The directions that the search no longer takes."""
        return list(self.null_space) if self.kind in ("separated", "singular") else [self.direction]

    @property
    def coordinate(self) -> int:
        return int(np.abs(self.direction).argmax())

    @property
    def is_boundary(self) -> bool:
        """Whether the parameters reach it, so that every estimate stands."""
        return self.kind in ("singular", "edge")


@dataclass(frozen=True)
class Maximum:
    """An ``optimum`` of an ``integral`` whose rules are good enough there.

    ``rivals`` are the other peaks that were seen on the way.
    """

    integral: Integral
    optimum: Optimum
    limits: tuple[Limit, ...] = ()
    rivals: tuple[np.ndarray, ...] = ()

    @property
    def theta(self) -> np.ndarray:
        return self.optimum.theta

    @property
    def value(self) -> float:
        return self.optimum.value

    @property
    def held(self) -> list[np.ndarray]:
        return [row for limit in self.limits for row in limit.held]

    @cached_property
    def peak(self) -> Peaks:
        """As the only member of a batch."""
        optimum = self.optimum
        is_held = (optimum.directions**2).sum(axis=1) < 0.5
        parts = self.theta, self.value, optimum.covariance(), optimum.curvatures(), is_held
        return Peaks(self.integral.structure, *(np.asarray(x)[None] for x in parts))

    @property
    def least_se(self) -> float:
        return self.peak.least_se.item()
