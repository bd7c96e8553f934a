"""The closed Gaussian integral keeps its digits where sums of squares would cancel."""

from itertools import product

import mpmath
import numpy as np
import pytest
from gaussian_cases import columns, frame, same
from pgmm.models import glmm

import pgmm
from pgmm.structure.point import encode
from pgmm.structure.reading import read

DESIGNS = {
    "intercept": {"g": ["one"]},
    "slope": {"g": ["one", "z"]},
    "nested": {"g": ["one"], "outer": ["one"]},
    "crossed": {"g": ["one"], "h": ["one"]},
}


def simulated(design, mean, sigma):
    """A model, its true parameters, and its rows."""
    data, rng, terms = frame(24, g=6, h=3), np.random.default_rng(1), DESIGNS[design]
    data["outer"] = data["g"] % 3
    data["y"] = mean + 2 * data["x"] + sigma * rng.normal(size=24)
    at = {"beta": [mean, 2], "sigma": sigma or 1.0}
    for group, names in terms.items():
        effects = rng.normal(size=(6, len(names)))[data[group]]
        data["y"] += (effects * columns(data, names)).sum(axis=1)
        at[f"sd_{group}"] = np.ones(len(names)).squeeze()
    if design == "slope":
        at["chol_g"] = np.eye(2)
    bars = (
        f"({' + '.join(names).replace('one', '1')} | {group})" for group, names in terms.items()
    )
    return glmm("y ~ x + " + " + ".join(bars), data, "gaussian"), at, data


@mpmath.workdps(60)
def exact(design, at, data):
    covariance = mpmath.mpf(at["sigma"]) ** 2 * mpmath.eye(len(data))
    for group, names in DESIGNS[design].items():
        levels = np.unique(same(data[group]), axis=0).T
        z = mpmath.matrix(np.hstack([levels * x[:, None] for x in columns(data, names).T]))
        covariance += z * z.T
    fixed = mpmath.matrix(columns(data, ["one", "x"])) * mpmath.matrix(at["beta"])
    residual = mpmath.matrix(data["y"].to_numpy()) - fixed
    squares = (residual.T * mpmath.lu_solve(covariance, residual))[0]
    return float(-(mpmath.log(mpmath.det(2 * mpmath.pi * covariance)) + squares) / 2)


@pytest.mark.parametrize(
    ("design", "mean", "sigma"),
    [
        *product(DESIGNS, [1e8], [1]),
        *product(DESIGNS, [1e3], [1e-4]),
        *product(["intercept", "slope", "nested"], [0], [1e-8]),
    ],
)
def test_huge_mean_or_tiny_residual(design, mean, sigma):
    model, at, data = simulated(design, mean, sigma)
    structure = read(model)
    integral, theta = pgmm.Laplace().bind(structure), encode(structure, at)
    expected = exact(design, at, data)
    assert integral.expand(theta).value == pytest.approx(expected, abs=1e-6)
    assert integral.values(theta[None]).sum() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("design", DESIGNS)
def test_likelihood_of_an_exact_fit_rises_as_sigma_falls(design):
    model, at, _ = simulated(design, 5, 0)
    structure = read(model)
    integral = pgmm.Laplace().bind(structure)
    sigmas = 0.1 ** np.arange(1, 10 if design == "crossed" else 14)
    thetas = np.array([encode(structure, at | {"sigma": sigma}) for sigma in sigmas])
    for values in integral.values(thetas).sum(axis=1), [integral.expand(x).value for x in thetas]:
        assert (np.diff(values) > 20).all()
