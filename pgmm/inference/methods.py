"""Which method answers."""

from __future__ import annotations

from pgmm.integrators.aghq import AGHQ
from pgmm.integrators.base import Integral, Method
from pgmm.integrators.framed import Framed
from pgmm.integrators.laplace import Laplace
from pgmm.structure.errors import StructureError
from pgmm.structure.structure import Structure


def applies(method: Method, structure: Structure) -> bool:
    try:
        method.check(structure)
    except StructureError:
        return False
    return True


def resolve(method: Method | None, structure: Structure, verb: str) -> Method:
    """The method that was asked for; by default ``AGHQ()``, or ``Laplace()`` if it does not apply."""
    if method is None:
        method = AGHQ() if applies(AGHQ(), structure) else Laplace()
    if not isinstance(method, Method):
        raise TypeError(
            f"method must be a value such as pgmm.AGHQ() or pgmm.Laplace(), not {method!r}."
        )
    method.require(verb)
    method.check(structure)
    return method


def exact_integral(beside: Integral) -> Integral:
    """The default method's integral, warm from another on the same structure."""
    integral = resolve(None, beside.structure, "log_marginal").bind(beside.structure)
    if isinstance(integral, Framed) and isinstance(beside, Framed) and not beside.options:
        integral.warm = beside.warm
    return integral
