"""Which method answers."""

from __future__ import annotations

import pkgutil
from collections.abc import Iterator
from importlib import import_module
from inspect import isabstract, signature
from typing import Any

import numpy as np

from pgmm import integrators
from pgmm.integrators.aghq import AGHQ
from pgmm.integrators.base import Integral, Integrator, Method, Reference
from pgmm.integrators.clusters.framed import RuleIntegral
from pgmm.integrators.clusters.refinement import ErrorControl
from pgmm.integrators.collapsed import Collapsed
from pgmm.integrators.laplace import Laplace
from pgmm.integrators.linked.nested.quadrature import Nested
from pgmm.structure.concavity import is_quadratic
from pgmm.structure.errors import StructureError
from pgmm.structure.structure import Structure


def every_method() -> list[Method]:
    """Each method that needs no argument, by name: pgmm's own, and any that the user defined."""
    for module in pkgutil.iter_modules(integrators.__path__):
        import_module(f"{integrators.__name__}.{module.name}")
    kinds = {kind.__name__: kind for kind in _subclasses(Method) if _needs_no_argument(kind)}
    return [kinds[name]() for name in sorted(kinds)]


def _subclasses(kind: type[Method]) -> Iterator[type[Method]]:
    for child in kind.__subclasses__():
        yield child
        yield from _subclasses(child)


def _needs_no_argument(kind: type) -> bool:
    settings = signature(kind).parameters.values()
    return not isabstract(kind) and all(x.default is not x.empty for x in settings)


def applies(method: Method, structure: Structure) -> bool:
    try:
        method.check(structure)
    except StructureError:
        return False
    return True


def has_exact(structure: Structure) -> bool:
    """Whether error-controlled quadrature applies, against which other methods are measured."""
    return applies(AGHQ(), structure)


def default_method(structure: Structure) -> Integrator:
    """``AGHQ()`` where that applies, ``Laplace()`` where that is exact, else ``Collapsed()``."""
    if has_exact(structure):
        return AGHQ()
    return Laplace() if structure.derived(is_quadratic) else Collapsed()


def resolve(method: Method | None, structure: Structure, verb: str) -> Any:
    """The method asked for, or the default one. It is of a kind that answers the ``verb``."""
    if method is None:
        method = default_method(structure)
    if not isinstance(method, Method):
        raise TypeError(
            f"method must be a value such as pgmm.AGHQ() or pgmm.Laplace(), not {method!r}."
        )
    method.require(verb)
    method.check(structure)
    return method


def exact_integral(beside: Integral, theta: np.ndarray | None = None) -> Integral:
    """The default method's integral, on the same structure as another.

    Given ``theta``, it is only to measure the other's error there. On a large data set, it then
    need be no better than a small part of that error.
    """
    integral = default_method(beside.structure).bind(beside.structure)
    # The first rules show a Gaussian approximation's error, but not that of a finer rule.
    has_rule = isinstance(beside, RuleIntegral | Nested)
    if theta is None or has_rule or not isinstance(integral, ErrorControl):
        return integral
    return integral.for_checking(beside, theta)


def find_reference(integral: Integral, theta: np.ndarray) -> Reference:
    """The exact values, from the integral itself or from the best method that applies."""
    if reference := integral.reference(theta):
        return reference
    exact = exact_integral(integral, theta)
    return exact.reference(theta) or Reference(exact.values(theta[None])[0])  # Laplace is exact
