"""Methods that work on the joint model."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

import numpy as np
import pymc as pm
import xarray as xr

from pgmm.integrators.base import Method
from pgmm.results.estimate import Estimate

if TYPE_CHECKING:  # These load nutpie and ArviZ, which a fit does not need.
    from pgmm.integrators.joint.clusters import ClusterDensity
    from pgmm.integrators.joint.runs import Run


@dataclass(frozen=True)
class Request:
    """What a sampler is asked for. ``fixed`` holds natural-scale values of some free variables."""

    draws: int
    chains: int
    rng: np.random.Generator
    progressbar: bool
    fixed: Mapping[str, np.ndarray] | None = None

    @property
    def options(self) -> dict[str, Any]:
        """As keyword arguments, with the names that PyMC uses."""
        sizes = {"draws": self.draws, "chains": self.chains, "fixed": self.fixed}
        return sizes | {"random_seed": self.rng, "progressbar": self.progressbar}


class Draws(Protocol):
    """A sampler's result. ``messages`` is empty when nothing speaks against it."""

    @property
    def tree(self) -> xr.DataTree: ...
    @property
    def unconstrained(self) -> dict[str, np.ndarray]: ...
    @property
    def messages(self) -> tuple[str, ...]: ...
    @property
    def compile_seconds(self) -> float: ...
    @property
    def run_seconds(self) -> float: ...


@dataclass(frozen=True, repr=False)
class Sampler(Method, ABC):
    """A method that draws the effects instead of summing over them, so it needs no clusters."""

    refuses: ClassVar[Mapping[str, str]] = {"fit": "AGHQ()", "marginalize": "AGHQ()"}

    @abstractmethod
    def sample(self, model: pm.Model, request: Request) -> Draws:
        """Draws of the model's free variables."""

    @abstractmethod
    def evidence(self, draws: Any, rng: np.random.Generator) -> Estimate:
        """log p(y) from what `sample` returned."""

    def cautions(self, draws: Any) -> tuple[str, ...]:
        """What the user should know of a run that is sound as far as the method goes."""
        return ()

    @property
    def draws_for_likelihood(self) -> int:
        """The draws in each chain from which ``log_marginal`` is estimated."""
        return 1000

    def by_cluster(self, density: ClusterDensity, draws: Any, rng: np.random.Generator) -> Run:
        """Draws at fixed parameters, cluster by cluster. By default they count as Markov chains."""
        from pgmm.integrators.joint.runs import Chains

        return Chains(density, self, draws, rng)
