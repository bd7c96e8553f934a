"""Effects with a sparse precision or a basis, under a response that is not Gaussian."""

import numpy as np
import precision_models as cases
import pytest
from scipy import stats

import pgmm
from pgmm.structure.parameter_values import encode
from pgmm.structure.reading import read


def dense_laplace(name, y):
    """In the coordinates of a root of the predictor's covariance."""
    values, vectors = np.linalg.eigh(cases.covariance(name, **cases.AT))
    root, z = vectors * np.sqrt(values.clip(0)), np.zeros(len(y))
    for _ in range(30):
        rate = np.exp(cases.mean(**cases.AT) + root @ z)
        curvature = np.eye(len(z)) + root.T * rate @ root
        step = np.linalg.solve(curvature, root.T @ (y - rate) - z)
        z += step / max(1, np.abs(root @ step).max())
    return stats.poisson.logpmf(y, rate).sum() - z @ z / 2 - np.linalg.slogdet(curvature)[1] / 2


@pytest.mark.parametrize("name", cases.TERMS)
def test_laplace_is_that_of_the_dense_covariance(name):
    model = cases.declared(name, "poisson")
    structure = read(model, cases.effects_of(model))
    theta = encode(structure, cases.AT)
    found = pgmm.Laplace().bind(structure).values(theta[None]).sum()
    assert found == pytest.approx(dense_laplace(name, cases.response(name, "poisson")), abs=1e-7)


@pytest.mark.parametrize("name", ["series", "tensor", "kinship slopes"])
@pytest.mark.parametrize("method", [pgmm.Laplace(), pgmm.Collapsed(draws=8)], ids=repr)
def test_the_gradient_is_that_of_the_value(name, method):
    model = cases.declared(name, "poisson")
    structure = read(model, cases.effects_of(model))
    theta = structure.generic_theta
    integral, steps = method.at(structure, theta), 1e-4 * np.eye(len(theta))
    up, down = (integral.values(theta + sign * steps).sum(axis=1) for sign in (1, -1))
    # Quadrature's gradient holds the inner nodes still, which the term's parameters hardly move.
    own, error = (slice(None), 1e-5) if method == pgmm.Laplace() else (slice(2), 3e-3)
    found = integral.expand(theta, False).gradient
    assert found[own] == pytest.approx((up - down)[own] / 2e-4, abs=error)


def test_clusters_keep_their_quadrature_beside_a_precision():
    model = cases.declared("series", "poisson")
    assert "quadrature for 'g'" in str(pgmm.describe(model).plan)


@pytest.mark.parametrize("name", ["series", "narrow smooths"])
@pytest.mark.parametrize("method", [pgmm.Laplace(), pgmm.Collapsed(draws=0)], ids=repr)
def test_the_gradient_of_the_coefficients_information(name, method):
    model = cases.declared(name, "poisson")
    structure = read(model, cases.effects_of(model))
    theta, which = encode(structure, cases.AT), structure.is_coefficient
    integral, unit = method.at(structure, theta), np.eye(len(theta))
    up, down = (
        [integral.information(x, which).trace() for x in theta + h * unit] for h in (1e-4, -1e-4)
    )
    expected = np.subtract(up, down) / 2e-4
    error = 1e-5 if method == pgmm.Laplace() else 0.02 * np.abs(expected).max()
    assert integral.information_gradient(theta, unit[which]) == pytest.approx(expected, abs=error)
