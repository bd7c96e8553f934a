"""Which method answers."""

from __future__ import annotations

import numpy as np

from pgmm.integrators.aghq import AGHQ, Controlled
from pgmm.integrators.base import Integral, Method
from pgmm.integrators.framed import Framed, RuleIntegral
from pgmm.integrators.laplace import Laplace
from pgmm.structure.errors import StructureError
from pgmm.structure.structure import Structure

_MANY_CLUSTERS = 5000


def applies(method: Method, structure: Structure) -> bool:
    try:
        method.check(structure)
    except StructureError:
        return False
    return True


def resolve(method: Method | None, structure: Structure, verb: str) -> Method:
    """The method asked for; by default ``AGHQ()``, or ``Laplace()`` where that does not apply."""
    if method is None:
        method = AGHQ() if applies(AGHQ(), structure) else Laplace()
    if not isinstance(method, Method):
        raise TypeError(
            f"method must be a value such as pgmm.AGHQ() or pgmm.Laplace(), not {method!r}."
        )
    method.require(verb)
    method.check(structure)
    return method


def exact_integral(beside: Integral, theta: np.ndarray | None = None) -> Integral:
    """The default method's integral, warm from another on the same structure.

    Given ``theta``, it is only to measure the other's error there. On a large data set, it then
    need be no better than a small part of that error.
    """
    integral = resolve(None, beside.structure, "log_marginal").bind(beside.structure)
    if isinstance(integral, Framed) and isinstance(beside, Framed) and not beside.options:
        integral.warm = beside.warm
    is_rough = (
        not isinstance(beside, RuleIntegral) and beside.structure.cluster_count > _MANY_CLUSTERS
    )
    if theta is not None and is_rough and isinstance(integral, Controlled):
        gap = (integral.values(theta[None]) - beside.values(theta[None])).sum()
        integral.budget = max(integral.budget, np.nan_to_num(abs(gap), posinf=0) / 10)
    return integral
