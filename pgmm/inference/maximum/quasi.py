"""Fit by quasi-likelihood: maximise the working model, linearise again, and repeat."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property

import numpy as np

from pgmm.inference.maximum.limits import Limit, find_maximum
from pgmm.inference.maximum.newton import Summit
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
) -> tuple[Integral, Summit, list[Limit]]:
    """The maximum of the working model that is linearised at that same maximum."""
    method.check(structure)
    # The iteration is not an ascent, and from a poor start it overflows. Laplace's fit is a good
    # one, and it shows separation, which the working model hides behind vanishing weights.
    guide, integral = Laplace().bind(structure), Scored(structure, method)
    summit, limits = find_maximum(guide, start)
    if not np.isfinite(summit.value):
        return guide, summit, limits
    separated = [limit for limit in limits if limit.kind == "separated"]
    ran_away = any(limit.kind == "runaway" for limit in limits)
    theta = structure.start if ran_away else summit.theta
    integral.begin(theta, guide)
    for _ in range(MAX_ROUNDS):
        summit, limits = find_maximum(integral.working, theta)
        theta = summit.theta
        if not integral.advance(theta) or not np.isfinite(summit.value):
            break
    else:
        summit = replace(summit, converged=False)
    return integral, summit, [*limits, *separated]
