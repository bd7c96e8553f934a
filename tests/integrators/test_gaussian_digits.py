"""The closed Gaussian integral keeps its digits where sums of squares would cancel."""

from itertools import product

import mpmath
import numpy as np
import pandas as pd
import pytest
from gaussian_cases import columns, frame, same, two_memberships
from hypothesis import given
from hypothesis import strategies as st
from pgmm.models import glmm
from scipy import stats

import pgmm
from pgmm.structure.parameter_values import encode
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


@pytest.mark.parametrize(("mean", "sigma"), [(0, 1), (1e8, 1), (0, 1e-6)])
def test_many_clusters_of_one_design_have_the_estimates_of_the_analysis_of_variance(mean, sigma):
    rng, clusters, size = np.random.default_rng(0), 6000, 4
    y = mean + rng.normal(size=(clusters, 1)) + sigma * rng.normal(size=(clusters, size))
    data = pd.DataFrame({"g": np.repeat(np.arange(clusters), size), "y": y.ravel()})
    fit = pgmm.fit(glmm("y ~ (1 | g)", data.sample(frac=1, random_state=0), "gaussian"))
    within, of_means = y.var(axis=1, ddof=1).mean(), y.mean(axis=1).var(ddof=1)
    assert fit.estimates["sigma"] == pytest.approx(within**0.5, rel=1e-6)
    assert fit.estimates["sd_g"] == pytest.approx((of_means - within / size) ** 0.5, rel=1e-6)
    for ddf in "satterthwaite", "kenward-roger":
        row = fit.summary(ddf=ddf).iloc[0]
        assert row["se"] == pytest.approx((of_means / clusters) ** 0.5, rel=1e-6)
        assert row["df"] == pytest.approx(clusters - 1, rel=1e-4)


@given(st.integers(0, 1000))
def test_fit_is_the_highest_point_of_the_profile(seed):
    """A few large clusters that agree, and a small one far from them, often make two peaks."""
    rng = np.random.default_rng(seed)
    sizes = np.append(rng.integers(15, 40, 4), 1)
    g = np.repeat(np.arange(5), sizes)
    y = rng.normal(size=len(g)) + rng.uniform(3, 6) * (g == 4)
    means = np.bincount(g, y) / sizes
    weights = sizes / (1 + np.geomspace(1e-8, 1e3, 3000)[:, None] * sizes)
    between = (weights * (means - (weights @ means / weights.sum(axis=1))[:, None]) ** 2).sum(
        axis=1
    )
    variances = (between + ((y - means[g]) ** 2).sum()) / len(y)
    profile = (
        np.log(weights / sizes).sum(axis=1) - len(y) * np.log(2 * np.pi * np.e * variances)
    ) / 2
    fit = pgmm.fit(glmm("y ~ (1 | g)", pd.DataFrame({"g": g, "y": y}), "gaussian"), reml=False)
    assert fit.log_marginal.value == pytest.approx(profile.max(), abs=1e-4)


def test_crossed_fit_says_when_rounding_has_reached_it():
    fits = [pgmm.fit(simulated("crossed", 0, sigma)[0]) for sigma in (1e-5, 5e-7)]
    assert [any("rounding" in text for text in fit.messages) for fit in fits] == [False, True]


def test_effects_that_no_grouping_separates_are_fitted():
    case = two_memberships()
    fit = pgmm.fit(case.model, reml=False)
    density = stats.multivariate_normal(
        *case.moments({k: x.values for k, x in fit.estimates.items()})
    )
    assert fit.log_marginal.value == pytest.approx(density.logpdf(case.y), abs=1e-6)
