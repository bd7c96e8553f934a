"""Fit by quasi-likelihood: maximise the working model, linearise again, and repeat."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property

import numpy as np

from pgmm.inference.maximum.limits import Limit, find_maximum
from pgmm.inference.maximum.newton import Optimum
from pgmm.integrators.base import Integral
from pgmm.integrators.choice import exact_integral
from pgmm.integrators.laplace import Laplace
from pgmm.integrators.quasi import MAX_ROUNDS, Linearised, Quasi
from pgmm.structure.structure import Structure


class Scored(Linearised):
    """Having no likelihood, the method is scored by the exact one."""

    @cached_property
    def _exact(self) -> Integral:
        return exact_integral(self)

    def values(self, thetas: np.ndarray) -> np.ndarray:
        self._exact.refine(thetas[0])
        return self._exact.values(thetas)


def fixed_point(
    structure: Structure, method: Quasi, start: np.ndarray | None
) -> tuple[Integral, Optimum, list[Limit]]:
    """The maximum of the working model that is linearised at that same maximum."""
    method.check(structure)
    # The iteration is not an ascent, and from a poor start it overflows. Laplace's fit is a good
    # one, and it shows separation, which the working model hides behind vanishing weights.
    guide, integral = Laplace().bind(structure), Scored(structure, method)
    optimum, limits = find_maximum(guide, start)
    if not np.isfinite(optimum.value):
        return guide, optimum, limits
    separated = [limit for limit in limits if limit.kind == "separated"]
    ran_away = any(limit.kind == "runaway" for limit in limits)
    theta = structure.start if ran_away else optimum.theta
    integral.begin(theta, guide)
    for _ in range(MAX_ROUNDS):
        optimum, limits = find_maximum(integral.working, theta)
        theta = optimum.theta
        if not integral.advance(theta) or not np.isfinite(optimum.value):
            break
    else:
        optimum = replace(optimum, converged=False)
    return integral, optimum, [*limits, *separated]
