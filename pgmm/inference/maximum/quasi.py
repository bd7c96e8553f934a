"""Fit by quasi-likelihood: maximise the working model, linearise again, and repeat."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property

import numpy as np

from pgmm.inference.maximum.locate import Located, locate
from pgmm.inference.maximum.records import Maximum
from pgmm.inference.maximum.space import SearchSpace
from pgmm.integrators.base import Expansion, Integral
from pgmm.integrators.choice import exact_integral
from pgmm.integrators.conditional import ConditionalDistribution
from pgmm.integrators.laplace import Laplace
from pgmm.integrators.quasi import MAX_ROUNDS, Linearised, Quasi
from pgmm.structure.structure import Structure


class Scored(Integral):
    """What stands for the integral of a fit by quasi-likelihood.

    Its likelihood is the exact one, by which the fit is scored. Its effects, and the estimating
    equations in `scores`, are the working model's.
    """

    engine = "a working linear model"

    def __init__(self, model: Linearised) -> None:
        super().__init__(model.structure)
        self.model = model

    @cached_property
    def _exact(self) -> Integral:
        return exact_integral(self)

    def values(self, thetas: np.ndarray) -> np.ndarray:
        return self._exact.refined(thetas[0]).values(thetas)

    def expand(self, theta: np.ndarray, hessian: bool = True) -> Expansion:
        return self._exact.refined(theta).expand(theta, hessian)

    def scores(self, theta: np.ndarray) -> np.ndarray:
        return self.model.working.scores(theta)

    def conditional(self, theta: np.ndarray) -> ConditionalDistribution:
        return self.model.conditional(theta)

    def sample(self, thetas: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        return self.model.sample(thetas, rng)


def fixed_point(structure: Structure, method: Quasi, start: np.ndarray | None) -> Located:
    """The maximum of the working model that is linearised at that same maximum."""
    method.check(structure)
    # The iteration is not an ascent, and from a poor start it overflows. Laplace's fit is a good
    # one, and it shows separation, which the working model hides behind vanishing weights.
    found = locate(structure, Laplace(), start)
    if not np.isfinite(found.optimum.value):
        return found
    separated = [limit for limit in found.limits if limit.kind == "separated"]
    has_run_away = any(limit.kind == "runaway" for limit in found.limits)
    theta = structure.start if has_run_away else found.theta
    model = method.linearised(structure, theta)
    for _ in range(MAX_ROUNDS):
        found = locate(model.working.structure, Laplace(), theta, rivals=[])
        optimum, theta = found.optimum, found.theta
        before, model = model, model.advanced(theta)
        if model is before or not np.isfinite(optimum.value):
            break
    else:
        optimum = replace(optimum, converged=False)
    limits = (*found.limits, *separated)
    space = SearchSpace(structure, structure)
    return Located(space, Maximum(Scored(model), optimum, limits), optimum, limits)
