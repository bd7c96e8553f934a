"""Kenward and Roger's adjustment of the coefficients' covariance (Biometrics 53, 1997).

With ``Phi = (X' V^-1 X)^-1`` and ``V_a`` the derivatives of ``V`` in its parameters,

    P_a = X' V^-1 V_a V^-1 X        Q_ab = X' V^-1 V_a V^-1 V_b V^-1 X
    adjusted = Phi + 2 Phi (sum of W_ab (Q_ab - P_a Phi P_b)) Phi

``W`` is the inverse of the restricted likelihood's expected information. As in pbkrtest, there is
no term in the second derivatives of ``V``, so the result does not depend on the parametrisation.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.linalg import block_diag, pinvh

from pgmm.integrators.gaussian.columns import flat
from pgmm.integrators.gaussian.covariance import Directions
from pgmm.integrators.gaussian.integral import GaussianIntegral
from pgmm.integrators.gaussian.linear_model import MAX_OUTER, is_linear_gaussian, linear_model
from pgmm.integrators.gaussian.variance_point import Point
from pgmm.structure.structure import Structure

_ROUNDING = 1e-9  # a singular value, beside the largest, that adds no dimension to a span


@dataclass(frozen=True)
class KenwardRoger:
    """Over the mean's coefficients, as ``theta`` holds them.

    Attributes
    ----------
    covariance, adjusted : (coefficient, coefficient)
    slopes : (variance parameter, coefficient, coefficient)
        The derivatives of ``covariance``.
    weights : (variance parameter, variance parameter)
        The inverse of their expected information.
    """

    covariance: np.ndarray
    adjusted: np.ndarray
    slopes: np.ndarray
    weights: np.ndarray


def kenward_roger(structure: Structure, theta: np.ndarray) -> KenwardRoger:
    """At the restricted estimates ``theta``, in time linear in the rows."""
    if not is_linear_gaussian(structure):
        raise ValueError(
            "Kenward and Roger's adjustment is for linear Gaussian models. Use ddf='satterthwaite'."
        )
    if linear_model(structure) is None:
        raise ValueError(
            "Kenward and Roger's adjustment needs effects that are independent between the levels "
            f"of a group, at most {MAX_OUTER:,} of them linked beside the largest group's, and "
            "small clusters if the residual sd differs by row. Use ddf='satterthwaite'."
        )
    integral = GaussianIntegral(structure)
    point, design = integral.point(theta), integral.design(theta)
    root = np.linalg.inv(np.linalg.cholesky(design @ point.gram @ design.T))

    # In columns whose information is the identity, so that Phi drops out of the formulas.
    columns = root @ design
    directions, mixing = _directions(point, integral)
    changes = point.covariance.changes(directions)
    products = point.covariance.products(changes, point.residuals, columns)
    first = products.first @ columns.T
    information = point.covariance.traces(changes) / 2 - products.traces()
    information = mixing @ (information + flat(first) @ flat(first).T / 2) @ mixing.T
    scales = 1 / np.sqrt(information.diagonal().clip(np.finfo(float).tiny))
    weights = pinvh(information * scales * scales[:, None], rtol=_ROUNDING)
    weights, first = weights * scales * scales[:, None], np.tensordot(mixing, first, 1)
    bias = products.weighted(mixing.T @ weights @ mixing)
    bias -= (first @ np.tensordot(weights, first, 1)).sum(axis=0)
    adjusted = np.eye(len(root)) + bias + bias.T
    return KenwardRoger(root.T @ root, root.T @ adjusted @ root, root.T @ first @ root, weights)


def _directions(point: Point, integral: GaussianIntegral) -> tuple[Directions, np.ndarray]:
    """The ways in which ``V`` can move, and the combinations of them that are the parameters.

    A singular factor cannot move ``V`` in every way that its model allows. So where the model is
    linear, as an unstructured covariance is, they are taken at a generic point.
    """
    structure = integral.structure
    generic = Point(integral.model, structure.inputs, point.coordinates, structure.generic_theta)
    here, there = (_table(each) for each in (point, generic))
    is_linear = _rank(np.vstack([here, there])) == _rank(there)
    chosen = generic if is_linear else point
    return chosen.directions, chosen.placement.T[chosen.placement.any(axis=0)]


def _table(point: Point) -> np.ndarray:
    """Each parameter's changes in the variances and every ``G``, end to end."""
    directions = point.directions
    parts = np.hstack([flat(directions.inner), directions.variances]), *map(flat, directions.outer)
    return point.placement.T @ block_diag(*parts)


def _rank(table: np.ndarray) -> int:
    lengths = np.linalg.norm(table, axis=1, keepdims=True)
    return int(np.linalg.matrix_rank(table / lengths.clip(np.finfo(float).tiny), rtol=_ROUNDING))
