"""The closed integral of linear Gaussian models, against dense matrices."""

from functools import cache

import numpy as np
import pytest
from gaussian_cases import CASES
from scipy import stats

from pgmm.inference.errors.small_sample import expected_axes, kenward_roger
from pgmm.integrators.gaussian.integral import GaussianIntegral
from pgmm.integrators.gaussian.kenward_roger import linear_terms
from pgmm.structure.reading import read

every_case = pytest.mark.parametrize("make", CASES, ids=lambda make: make.__name__)


@cache
def bound(make):
    case = make()
    structure = read(case.model)
    theta = structure.start + 0.3 * np.random.default_rng(1).normal(size=structure.start.size)
    return case, GaussianIntegral(structure), theta


def slopes(function, theta, step=1e-5):
    steps = step * np.eye(len(theta))
    return np.array([(function(theta + h) - function(theta - h)) / (2 * step) for h in steps])


def moments(make, theta):
    case, integral, _ = bound(make)
    return case.moments(integral.structure.values(theta))


def assert_close(found, expected, tolerance=1e-6):
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * np.abs(expected).max())


@every_case
def test_value_is_the_normal_density(make):
    case, integral, theta = bound(make)
    thetas = theta + np.array([[0], [0.2], [-0.1]])
    expected = [stats.multivariate_normal(*moments(make, x)).logpdf(case.y) for x in thetas]
    assert integral.expand(theta).value == pytest.approx(expected[0], abs=1e-8)
    assert integral.values(thetas).sum(axis=1) == pytest.approx(expected, abs=1e-8)


@every_case
def test_derivatives_are_exact(make):
    _, integral, theta = bound(make)
    found, scores = integral.expand(theta), slopes(lambda x: integral.values(x[None])[0], theta).T
    assert found.exact
    assert_close(found.gradient, scores.sum(axis=0))
    assert_close(integral.scores(theta), scores)
    assert_close(found.hessian, slopes(lambda x: integral.expand(x, False).gradient, theta))


@every_case
def test_information_and_its_derivatives(make):
    _, integral, theta = bound(make)
    x = slopes(lambda at: moments(make, at)[0], theta, 0.5)[integral.coefficients]

    def information(at):
        return x @ np.linalg.solve(moments(make, at)[1], x.T)

    found, rates = integral.log_det_information(theta), slopes(information, theta)
    assert found.value == pytest.approx(np.linalg.slogdet(information(theta))[1], abs=1e-8)
    assert_close(integral.information_slopes(theta, np.arange(len(theta))), rates)
    assert_close(found.gradient, np.einsum("ij,aji->a", np.linalg.inv(information(theta)), rates))
    assert_close(found.hessian, slopes(lambda at: integral.log_det_information(at).gradient, theta))


@every_case
def test_kenward_roger_follows_its_definition(make):
    _, integral, theta = bound(make)
    x = slopes(lambda at: moments(make, at)[0], theta, 0.5)[integral.coefficients].T
    precision = np.linalg.inv(moments(make, theta)[1])
    changes = np.delete(slopes(lambda at: moments(make, at)[1], theta), integral.coefficients, 0)
    phi = np.linalg.inv(x.T @ precision @ x)
    projected = (precision - precision @ x @ phi @ x.T @ precision) @ changes
    weights = np.linalg.inv(np.einsum("aij,bji->ab", projected, projected) / 2)
    moved = changes @ precision @ x
    first = x.T @ precision @ moved
    second = moved.mT[:, None] @ (precision @ moved) - first[:, None] @ phi @ first
    adjusted = phi + 2 * phi @ np.tensordot(weights, second, 2) @ phi

    axes, terms = linear_terms(integral, theta)
    found = kenward_roger(terms, expected_axes(terms), len(axes)).of(axes.T[integral.coefficients])
    assert_close(found.conditional, phi)
    assert_close(found.covariance, adjusted)
    rates = phi @ first @ phi
    assert_close(
        np.einsum("aij,akl->ijkl", found.slopes, found.slopes),
        np.einsum("ab,aij,bkl->ijkl", weights, rates, rates),
    )


@pytest.mark.parametrize("make", CASES[:-1], ids=lambda make: make.__name__)
def test_effects_have_the_moments_of_the_joint_density(make):
    _, integral, theta = bound(make)
    size = integral.structure.effects.size
    found, chosen = integral.conditional(theta), np.unique(np.linspace(0, size - 1, 25).astype(int))
    everywhere = np.tile(np.arange(size), len(chosen))
    columns = found.covariance(np.repeat(chosen, size), everywhere).reshape(-1, size)

    def gradient(effects):  # exact, for a quadratic
        up, down = (
            integral.structure.log_joint(theta, effects + s * np.eye(size)) for s in (1, -1)
        )
        return (up - down) / 2

    assert gradient(found.mean) == pytest.approx(0, abs=1e-9)
    # The precision times a column of the covariance is a unit vector.
    products = [-gradient(found.mean + column) for column in columns[::4]]
    assert_close(products, np.eye(size)[chosen[::4]], 1e-8)

    covariance = columns[:, chosen]
    for thetas in np.tile(theta, (3000, 1)), theta + 1e-9 * np.arange(300)[:, None]:
        _, draws = integral.sample(thetas, np.random.default_rng(0))
        white = np.linalg.solve(np.linalg.cholesky(covariance), (draws - found.mean)[:, chosen].T)
        assert (
            np.abs(white @ white.T / len(draws) - np.eye(len(chosen))).max() < 6 / len(draws) ** 0.5
        )
