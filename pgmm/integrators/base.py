"""What a method is, and what it must be able to do.

There are three kinds. An `Integrator` gives a smooth likelihood, `quasi.Quasi` a working model in
its place, and a `sampler.Sampler` draws from the joint model.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Literal, Self

import numpy as np

from pgmm.integrators.conditional import ConditionalDistribution
from pgmm.integrators.graph import total_graph
from pgmm.pickling import Portable
from pgmm.structure.structure import Structure

_INFORMATION_STEP = 1e-3  # in a whitened coefficient, which moves the predictors by as much


@dataclass(frozen=True, repr=False)
class Method:
    """A way to remove the effects: a small frozen value that holds its own settings."""

    kind: ClassVar[Literal["estimate", "lower_bound"]] = "estimate"
    has_likelihood: ClassVar[bool] = True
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

    @property
    def needs_own_parameters(self) -> bool:
        """Whether it must have the structure as it was read, and not one in other coordinates."""
        return False

    def require(self, verb: str) -> None:
        if verb in self.refuses:
            raise ValueError(f"{self!r} cannot answer {verb}. Use {self.refuses[verb]}.")

    def check(self, structure: Structure) -> None:
        """Raise a `StructureError` if the method does not apply. This compiles nothing."""


@dataclass(frozen=True, repr=False)
class Integrator(Method, ABC):
    """A method that sums over the effects. With `bind`, it answers every verb."""

    @abstractmethod
    def bind(self, structure: Structure) -> Integral:
        """The method at work on one model."""

    def at(self, structure: Structure, theta: np.ndarray) -> Integral:
        """The integral, with rules that are good enough at ``theta``."""
        return self.bind(structure).refined(theta)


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


class Integral(Portable, ABC):
    """A method bound to a structure: ``log p(y | theta)`` and ``p(effects | y, theta)``.

    Its rules never change, so its value is a smooth function of ``theta``; `refined` makes another
    with better ones. It may remember its last modes, but only as a start for the next search, so
    its methods can be called in any order and from several threads. Clusters are those of
    ``structure.clusters``. Effects are flat vectors, as `Structure` lays them out.

    Five methods are required, and the others have defaults. What only some engines can do is in
    `abilities`.
    """

    engine: ClassVar[str] = "a rule of the method's own"  # its name in a `Plan`
    # Whether it was refined to the rules for a cliff, and whether even the finest fell short.
    is_steep = is_inaccurate = False
    budget = 0.0  # the error that it allows itself in the total, if it controls its error
    resolution = 0.0  # about how far its fixed draws move a maximum, in standard errors

    def __init__(self, structure: Structure) -> None:
        self.structure = structure

    def coarse(self) -> Integral | None:
        """A far cheaper integral that is good enough to explore with, if there is one."""
        return None

    def refined(self, theta: np.ndarray) -> Self:
        """An integral whose rules are good enough at ``theta``: this same one, if they are."""
        return self

    @abstractmethod
    def values(self, thetas: np.ndarray) -> np.ndarray:
        """(batch, cluster) from (batch, parameter). Minus infinity where there is no value."""

    @abstractmethod
    def expand(self, theta: np.ndarray, hessian: bool = True) -> Expansion:
        """The total and its exact gradient. The Hessian may be left out when it is not wanted."""

    def gradients(self, thetas: np.ndarray) -> np.ndarray:
        """The gradient at each of several points that lie close together."""
        return np.array([self.expand(theta, False).gradient for theta in thetas])

    def exact_hessian(self, theta: np.ndarray) -> np.ndarray | None:
        """Where `expand` gives only a guide: the Hessian, if it has a way to it that is quicker
        than central differences.
        """
        return None

    def information(self, theta: np.ndarray, which: np.ndarray) -> np.ndarray:
        """Minus the Hessian in ``theta[which]``, smooth enough for the restricted likelihood.

        Rules that control their error give a good Hessian. Otherwise gradients are differenced.
        """
        found = self.expand(theta)
        if found.hessian is not None and (found.exact or self.budget):
            return -found.hessian[np.ix_(which, which)]
        steps = _INFORMATION_STEP * np.eye(len(theta))[which]
        gradients = self.gradients(theta + np.vstack([steps, -steps]))[:, which]
        slopes = (gradients[: len(steps)] - gradients[len(steps) :]) / (2 * _INFORMATION_STEP)
        return -(slopes + slopes.T) / 2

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

    def mcse(self, theta: np.ndarray) -> float:
        """The Monte Carlo error of the total, where it rests on fixed draws."""
        return 0.0

    def graph(self, raw: Any) -> Any:
        """log p(y | parameters) as a differentiable PyTensor graph, whose elements sum to it.

        ``raw`` holds PyMC's unconstrained values of the parameters, end to end. By default the
        graph calls `expand`.
        """
        return total_graph(self, raw)
