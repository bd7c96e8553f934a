"""The expected response of some rows, as a function of the parameters."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, get_args

import numpy as np

from pgmm.arguments import check_choice
from pgmm.frames import as_frame
from pgmm.inference.fitted.link import InverseLink, Link, find_link
from pgmm.inference.fitted.new_data import Data, formula_data, given_data, traced
from pgmm.inference.fitted.new_levels import Interpolated, with_new_levels
from pgmm.inference.maximum.solution import Solution
from pgmm.integrators.conditional import ConditionalDistribution, Covariance
from pgmm.models import formula_of
from pgmm.structure.errors import StructureError
from pgmm.structure.pymc.dependence import distribution
from pgmm.structure.responses.predictors import is_linear
from pgmm.structure.structure import Structure
from pgmm.structure.tracing.arrays import Traced
from pgmm.structure.tracing.tracer import Tracer

Cluster = Literal["known", "new", "either", "population", "zero"]
CLUSTERS = {
    "zero": "for a cluster whose effects are zero",
    "population": "over the population of clusters",
    "known": "for each row's own cluster",
    "new": "for a new cluster",
    "either": "for each row's own cluster, or else a new one",
}
_NORMAL = ("normal", "multivariate_normal", "ZeroSumNormal", "structured_normal")

type Moments = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Expectation:
    """``x`` is the linear predictor of the rows in ``data``, or their mean if that takes more.

    Attributes
    ----------
    is_fitted : (effect,)
        The effects that are at their fitted values. The others are zero, or those of new clusters.
    interpolated
        The terms that have new places or times in these rows.
    """

    solution: Solution
    link: Link
    tracer: Tracer
    x: Traced
    data: Data
    cluster: Cluster
    is_fitted: np.ndarray
    interpolated: Sequence[Interpolated] = ()

    @property
    def needs_inverse(self) -> bool:
        """Whether ``x`` is not yet the mean."""
        return self.link.has_inverse and self.link.predictor is not self.link.mean

    def effects(self, theta: np.ndarray, with_uncertainty: bool = True) -> ConditionalDistribution:
        """The model's effects, then as many new ones. The fitted vary only ``with_uncertainty``."""
        if not self.is_fitted.any():
            return self._given(theta, np.zeros(0))
        fitted = self.solution.integral.conditional(theta)
        covariance = fitted.covariance if with_uncertainty else None
        return self._given(theta, fitted.mean[self.is_fitted], covariance)

    def moments(self, x: Traced, theta: np.ndarray, with_uncertainty: bool = True) -> Moments:
        return self.effects(theta, with_uncertainty).moments(self.solution.structure, x, theta)

    def average(self, theta: np.ndarray, fitted: np.ndarray | None = None) -> np.ndarray:
        """The mean of ``x`` over new effects, with the others at their ``fitted`` values."""
        effects = self.effects(theta, False) if fitted is None else self._given(theta, fitted)
        if self.cluster == "zero" or self._is_linear:
            return self.solution.structure.evaluate(self.x, theta, effects.mean)
        return effects.moments(self.solution.structure, self.x, theta)[0]

    def variance(self, theta: np.ndarray) -> np.ndarray:
        """That of a linear predictor over new effects."""
        if self.cluster == "zero" or (self.cluster == "known" and self.is_fitted.all()):
            return np.zeros(self.x.shape)
        unmoved = self._given(theta, np.zeros(self.is_fitted.sum()))
        return unmoved.moments(self.solution.structure, self.x, theta)[1]

    def mean(self, theta: np.ndarray, fitted: np.ndarray | None = None) -> np.ndarray:
        """The expected response."""
        if not self.needs_inverse:
            return self.average(theta, fitted)
        return self.inverse.average(theta, self.average(theta, fitted), self.variance(theta))

    @cached_property
    def inverse(self) -> InverseLink:
        theta, structure = self.solution.theta, self.solution.structure
        moments = self.average(theta), self.variance(theta)
        return InverseLink.near(self.link, structure, self.data, theta, *moments)

    @cached_property
    def _is_linear(self) -> bool:
        return is_linear(self.x)

    def _given(
        self, theta: np.ndarray, fitted: np.ndarray, their_covariance: Covariance | None = None
    ) -> ConditionalDistribution:
        """The effects, with those that are fitted at these values."""
        is_fitted = np.append(self.is_fitted, np.zeros_like(self.is_fitted))
        mean = np.zeros(len(is_fitted))
        mean[is_fitted] = fitted

        def covariance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
            found, first, second = np.zeros(len(a)), is_fitted[a], is_fitted[b]
            if self.cluster != "zero" and (new := ~first & ~second).any():
                found[new] = self.solution.structure.prior_covariance(theta, a[new], b[new])
            if their_covariance and (known := first & second).any():
                found[known] = their_covariance(a[known], b[known])
            return found

        def has_noise(name: str) -> bool:
            is_own = self.is_fitted[self.solution.structure.effects.slices[name].start]
            return their_covariance is not None if is_own else self.cluster != "zero"

        effects = ConditionalDistribution(mean, covariance)
        return with_new_levels(effects, self.interpolated, theta, has_noise)


def expectation(
    solution: Solution,
    new: Any,
    cluster: Cluster,
    name: str | None = None,
    *,
    of_predictor: bool = False,
    given: dict[Any, np.ndarray] | None = None,
) -> Expectation:
    """Trace the mean, or the predictor, of ``new`` rows or else of the fitted ones.

    ``given`` is as in ``Formula.encode``.
    """
    check_choice("cluster", cluster, get_args(Cluster))
    structure, link = solution.structure, find_link(solution.structure, name)
    is_fitted = shared_effects(structure) | (cluster in ("known", "either"))
    if cluster in ("new", "either", "population"):
        _check_normal(structure, cluster, ~shared_effects(structure))
    if of_predictor and link.predictor is None:
        raise StructureError(
            f"{link.name!r} has no single linear predictor. Use scale='response', or name a "
            "pm.Deterministic in var_name=."
        )
    tracer, interpolated = structure.tracer(), list[Interpolated]()
    graph: Any = link.predictor if of_predictor or link.has_inverse else link.mean
    if new is None:
        data: Data = {}
    elif formula := formula_of(structure.model):
        if structure.fields is None:  # a few rows of one cluster would pass for a field
            tracer = Tracer(tracer.known, tracer.arrays, tracer.theta)
        else:
            tracer = structure.tracer(cuts_only_products=True)
        data, interpolated = formula_data(
            structure, formula, tracer, graph, as_frame(new), cluster, given
        )
    else:
        data = given_data(structure, link, new)
    tracer.known |= data
    x = traced(structure, tracer, graph)
    data = structure.data | data
    return Expectation(solution, link, tracer, x, data, cluster, is_fitted, interpolated)


def shared_effects(structure: Structure) -> np.ndarray:
    """Which effects belong to no cluster, and stay as fitted whichever clusters are asked for.

    Those are a smooth's. By hand, that is effects behind a field of more values than they.
    """
    is_shared = np.zeros(structure.effects.size, bool)
    if formula := formula_of(structure.model):
        for name in formula.shared:
            is_shared[structure.effects.slices[name]] = True
    else:
        for field in structure.fields.members if structure.fields else ():
            is_shared[field.sources] |= field.size > len(field.sources)
    return is_shared


def _check_normal(structure: Structure, cluster: str, is_new: np.ndarray) -> None:
    for rv, form in structure.graphs.standard.items():
        is_normal = distribution(rv)[0] in _NORMAL
        is_averaged = is_new[structure.effects.slices[str(rv.name)]].any()
        if is_averaged and (not is_normal or form.variable is form.value):
            raise StructureError(
                f"cluster={cluster!r} is for normal effects, and {rv.name!r} is not. Average over "
                "fit.simulate(draws), which draws new effects from any distribution."
            )
