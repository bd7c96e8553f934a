"""What a method is, and what it must be able to do."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, fields
from typing import ClassVar, Literal, Self

import numpy as np

from pgmm.integrators.conditional import ConditionalDistribution
from pgmm.structure.errors import StructureError
from pgmm.structure.roles import quote
from pgmm.structure.structure import Structure


@dataclass(frozen=True, repr=False)
class Method:
    """A way to remove the effects: a small frozen value that holds its own settings."""

    kind: ClassVar[Literal["estimate", "lower_bound"]] = "estimate"
    # The verbs that it cannot answer, each with a method that can.
    refuses: ClassVar[Mapping[str, str]] = {}

    def __repr__(self) -> str:
        given = (f for f in fields(self) if getattr(self, f.name) != f.default)
        settings = ", ".join(f"{f.name}={getattr(self, f.name)!r}" for f in given)
        return f"{type(self).__name__}({settings})"

    @property
    def is_exact(self) -> bool:
        """Whether it controls its own error, so that no other method need check it."""
        return False

    def require(self, verb: str) -> None:
        if verb in self.refuses:
            raise ValueError(f"{self!r} cannot answer {verb}. Use {self.refuses[verb]}.")

    def check(self, structure: Structure) -> None:
        """Raise a `StructureError` if the method does not apply. This compiles nothing."""

    def bind(self, structure: Structure) -> Integral:
        """The method at work on one model."""
        raise NotImplementedError


def check_independent(method: Method, structure: Structure, most: int, instead: str) -> None:
    """Refuse a model whose clusters hold more than ``most`` effects, and say why they do."""
    size, names = structure.clusters.dimension, list(structure.effects.shapes)
    if size <= most:
        return
    if structure.is_independent:
        why = f"A cluster has {size} effects in {quote(names)}, and {method!r} takes up to {most}"
    else:
        if structure.nesting:
            link = f"{quote(names)} are nested"
        elif len(names) > 1:
            link = f"{names[-1]!r} is crossed with {quote(names[:-1])}"
        else:
            link = f"The model links {size} elements of {names[0]!r} together"
        why = f"{link}, so {method!r} has no independent clusters"
    raise StructureError(f"{why}. Use {instead}.")


@dataclass(frozen=True)
class Expansion:
    """A function near a point. A ``hessian`` that is not ``exact`` only guides the search."""

    value: float
    gradient: np.ndarray
    hessian: np.ndarray | None = None
    exact: bool = False


@dataclass(frozen=True)
class Reference:
    """Each cluster's exact log marginal likelihood, with the ``error`` left in the total."""

    values: np.ndarray
    error: float = 0.0
    messages: tuple[str, ...] = ()


class Integral(ABC):
    """A method bound to a structure: ``log p(y | theta)`` and ``p(effects | y, theta)``.

    Between calls of `refine` its value is a smooth function of ``theta``. It keeps its rules and
    its last modes as a warm start. Clusters are those of ``structure.clusters``, so crossed
    effects make a single one. Effects are flat vectors, as `Structure` lays them out.
    """

    # Whether the last `refine` needed the rules for a cliff, and whether the finest fell short.
    is_steep = is_inaccurate = False

    def __init__(self, structure: Structure) -> None:
        self.structure = structure

    def coarse(self) -> Integral | None:
        """A far cheaper integral that is good enough to explore with, if there is one."""
        return None

    def refined(self, theta: np.ndarray) -> Self:
        """An integral whose rules are good enough at ``theta``. This one is left as it is."""
        other = copy(self)
        other.refine(theta)
        return other

    def refine(self, theta: np.ndarray) -> bool:
        """Make the rules good enough at ``theta``, and return whether that changed them."""
        return False

    @abstractmethod
    def values(self, thetas: np.ndarray) -> np.ndarray:
        """(batch, cluster) from (batch, parameter). Minus infinity where there is no value."""

    @abstractmethod
    def expand(self, theta: np.ndarray, hessian: bool = True) -> Expansion:
        """The total and its exact gradient. The Hessian may be left out when it is not wanted."""

    def gradients(self, thetas: np.ndarray) -> np.ndarray:
        """The gradient at each of several points that lie close together."""
        return np.array([self.expand(theta, False).gradient for theta in thetas])

    @abstractmethod
    def scores(self, theta: np.ndarray) -> np.ndarray:
        """Each cluster's gradient: (cluster, parameter)."""

    @abstractmethod
    def conditional(self, theta: np.ndarray) -> ConditionalDistribution:
        """The method's conditional distribution of the effects."""

    @abstractmethod
    def sample(self, thetas: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """`values`, and one draw of the effects for each ``theta``: (batch, effect)."""

    def reference(self, theta: np.ndarray) -> Reference | None:
        """The exact values, if the method knows them itself. Otherwise quadrature is asked."""
        return None
