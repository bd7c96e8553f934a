"""The terms of Kenward and Roger's adjustment, from a linear model's closed form."""

from __future__ import annotations

import numpy as np

from pgmm.integrators.base import Integral
from pgmm.integrators.gaussian.adjustment_terms import Terms
from pgmm.integrators.gaussian.columns import flat
from pgmm.integrators.gaussian.covariance import Directions
from pgmm.integrators.gaussian.equations.integral import has_equations
from pgmm.integrators.gaussian.equations.kenward_roger import equation_terms
from pgmm.integrators.gaussian.integral import GaussianIntegral
from pgmm.integrators.gaussian.linear_model import linear_model
from pgmm.integrators.gaussian.variance_point import Point
from pgmm.stacks import inverse_lower
from pgmm.structure.structure import Structure
from pgmm.structure.terms.dense_products import chain

_ROUNDING = 1e-9  # a singular value, beside the largest, that adds no dimension to a span
_NEARLY_SINGULAR = 1e-2  # one whose square would cost the information its digits


def has_linear_terms(structure: Structure) -> bool:
    return linear_model(structure) is not None or has_equations(structure)


def linear_terms(
    fitted: Integral, theta: np.ndarray, steps: np.ndarray | None = None
) -> tuple[np.ndarray, Terms]:
    """The changes in ``theta`` that the columns ``X`` stand for, and the terms.

    The variance parameters are these ``steps`` in ``theta``. By default they span all the ways in
    which ``V`` can change. The time is linear in the rows.
    """
    if has_equations(structure := fitted.structure):
        return equation_terms(structure, theta, steps)
    # The search's own integral still has the covariance at its maximum.
    integral = fitted if isinstance(fitted, GaussianIntegral) else GaussianIntegral(structure)
    point, design = integral.point(theta), integral.design(theta)
    root = inverse_lower(np.linalg.cholesky(chain(design, point.gram, design.T)))
    if steps is None:
        directions, mixing = _directions(point, integral)
    else:
        directions, mixing = point.directions, steps @ point.placement.T
    is_own, columns = directions is point.directions, chain(root, design)
    changes = point.changes if is_own else point.covariance.changes(directions)
    squares = point.traces if is_own else point.covariance.traces(changes)
    products = point.covariance.products(changes, point.residuals, columns)
    first = np.tensordot(mixing, products.first @ columns.T, 1)

    def inflation(weights: np.ndarray) -> np.ndarray:
        of_first = (first @ np.tensordot(weights, first, 1)).sum(axis=0)
        return products.weighted(mixing.T @ weights @ mixing) - of_first

    traces, second = (mixing @ x @ mixing.T for x in (squares, products.traces()))
    axes = np.zeros((len(root), len(theta)))
    axes[:, integral.coefficients] = root
    return axes, Terms(first, traces, second, inflation)


def _directions(point: Point, integral: GaussianIntegral) -> tuple[Directions, np.ndarray]:
    """The ways in which ``V`` can move, and the combinations of them that are the parameters.

    A singular factor cannot move ``V`` in every way that its model allows. So where the model is
    linear, as an unstructured covariance is, they are taken at a generic point.
    """
    structure, chosen, here = integral.structure, point, _table(point)
    is_moved = point.placement.any(axis=0)
    if (rank := _rank(here, _NEARLY_SINGULAR)) < is_moved.sum():
        generic = Point(point.model, structure.inputs, point.coordinates, structure.generic_theta)
        there = _table(generic)
        if rank < _rank(there) == _rank(np.vstack([here, there])):
            chosen = generic
    return chosen.directions, point.placement.T[is_moved]


def _table(point: Point) -> np.ndarray:
    """Each parameter's changes in the variances and every ``G``, end to end."""
    directions, unit = point.directions, np.eye(len(point.theta))
    parts = np.hstack([flat(directions.inner), directions.variances]), *map(flat, directions.outer)
    pairs = zip(point.coordinates, parts, strict=True)
    return np.hstack([unit[:, own] @ part for own, part in pairs])


def _rank(table: np.ndarray, negligible: float = _ROUNDING) -> int:
    lengths = np.linalg.norm(table, axis=1, keepdims=True)
    return int(np.linalg.matrix_rank(table / lengths.clip(np.finfo(float).tiny), rtol=negligible))
