"""The mixed model equations, against dense algebra on the rows' covariance."""

import numpy as np
import precision_models as cases
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import optimize, stats

import pgmm
from pgmm.integrators.gaussian.equations.integral import EquationsIntegral
from pgmm.integrators.gaussian.equations.kenward_roger import equation_terms
from pgmm.precision import cholesky
from pgmm.structure.parameter_values import encode
from pgmm.structure.reading import read

AT = cases.AT | {"sigma": 0.7}
ROWS = np.eye(len(cases.X))


def bound(model):
    integral = pgmm.Laplace().bind(read(model, cases.effects_of(model)))
    assert isinstance(integral, EquationsIntegral)
    return integral


def differences(function, theta, step=1e-5):
    steps = step * np.eye(len(theta))
    return np.array([function(theta + h) - function(theta - h) for h in steps]) / (2 * step)


@pytest.mark.parametrize("name", cases.TERMS)
def test_the_likelihood_and_its_derivatives_are_exact(name):
    integral = bound(cases.declared(name))
    theta = encode(integral.structure, AT)
    covariance = cases.covariance(name, **AT) + 0.7**2 * ROWS
    normal = stats.multivariate_normal(cases.mean(**AT), covariance)
    found = integral.expand(theta)
    assert found.value == pytest.approx(normal.logpdf(cases.response(name, "gaussian")), abs=1e-9)
    assert np.allclose(found.gradient, differences(lambda x: integral.values(x[None]).sum(), theta))
    hessian = differences(lambda x: integral.expand(x, False).gradient, theta)
    assert np.allclose(integral.exact_hessian(theta), hessian, rtol=1e-3, atol=1e-3)
    hessian = differences(lambda x: integral.log_det_information(x, False).gradient, theta)
    assert np.allclose(integral.log_det_hessian(theta), hessian, rtol=1e-3, atol=1e-3)


def many_series(residual):
    """Three independent series, so three clusters."""
    with pm.Model() as model:
        eta = pm.Normal("a") + cases.series(pm.HalfNormal("sd"), pm.Uniform("other", 0, 1))
        pm.Normal("y", eta, residual(), observed=cases.response("series", "gaussian"))
    return model


@pytest.mark.parametrize("small", [200, 0], ids=["dense", "sparse"])
def test_independent_series_are_clusters_with_values_and_scores(small, monkeypatch):
    monkeypatch.setattr(cholesky, "_SMALL", small)
    monkeypatch.setattr(cholesky, "_FULL", 1 if small else 0)
    integral = bound(many_series(lambda: pt.exp(pm.Normal("c") * cases.X)))
    theta = encode(integral.structure, {"a": 0.2, "sd": 0.8, "other": 0.6, "c": 0.3})
    covariance = 0.64 * cases.series_covariance(0.6) + np.diag(np.exp(0.6 * cases.X))
    y, own = cases.response("series", "gaussian"), np.arange(3)[:, None] == cases.SERIES[cases.SITE]
    expected = [stats.multivariate_normal(cov=covariance[i][:, i]).logpdf(y[i] - 0.2) for i in own]
    assert np.allclose(integral.values(theta[None])[0], expected)
    scores = differences(lambda x: integral.values(x[None])[0], theta)
    assert np.allclose(integral.scores(theta), scores.T)


def restricted(covariance, design, y):
    """With lme4's constant."""
    white = np.linalg.solve(np.linalg.cholesky(covariance), np.column_stack([design, y]))
    pivots = np.abs(np.linalg.qr(white, mode="r").diagonal())
    logs = np.linalg.slogdet(covariance)[1] + 2 * np.log(pivots[:-1]).sum()
    return -(logs + pivots[-1] ** 2 + (len(y) - design.shape[1]) * np.log(2 * np.pi)) / 2


@pytest.mark.parametrize("name", ["series", "narrow smooths", "random walk"])
def test_the_fit_is_the_restricted_maximum(name):
    model, y = cases.declared(name), cases.response(name, "gaussian")
    fit, design = pgmm.fit(model, effects=cases.effects_of(model)), np.c_[0 * y + 1, cases.X]
    names = "sd", "other", "sd_g", "sigma"

    def loss(x):
        return -restricted(cases.covariance(name, *x[:3]) + x[3] ** 2 * ROWS, design, y)

    best = optimize.minimize(
        loss, [AT[n] for n in names], bounds=[(0, 5), (0, 1)] + [(1e-6, 5)] * 2
    )
    assert fit.log_restricted == pytest.approx(-best.fun, abs=1e-4)


@pytest.mark.parametrize("name", ["series", "tensor", "sparse slopes"])
def test_kenward_and_rogers_terms(name):
    structure = bound(cases.declared(name)).structure
    theta = encode(structure, AT)

    def covariance(theta):
        at = {key: float(x) for key, x in structure.values(theta).items()}
        return cases.covariance(name, **at) + at["sigma"] ** 2 * ROWS

    def mean(theta):
        return cases.mean(**structure.values(theta))

    axes, terms = equation_terms(structure, theta)
    inverse, design = np.linalg.inv(covariance(theta)), (axes @ differences(mean, theta)).T
    changes = differences(covariance, theta)[~structure.is_coefficient] @ inverse
    first = design.T @ inverse @ changes @ design
    second = design.T @ inverse @ changes[:, None] @ changes @ design
    assert np.allclose(design.T @ inverse @ design, np.eye(2))
    assert np.allclose(terms.first, first, atol=1e-7)
    assert np.allclose(terms.traces, np.einsum("aij,bji->ab", changes, changes))
    assert np.allclose(terms.second, np.trace(second, axis1=2, axis2=3), atol=1e-7)
    inflation = np.einsum("aaij->ij", second) - (first @ first).sum(axis=0)
    assert np.allclose(terms.inflation(np.eye(len(first))), inflation, atol=1e-7)


def test_pooling_rows_changes_nothing(rng):
    """Weighted rows with two residual sds, a basis, and intercepts."""
    size = 400
    basis, group, arm = rng.normal(size=(size, 6)), rng.integers(5, size=size), np.arange(size) % 2
    y = rng.normal(basis.sum(axis=1) + group)
    with pm.Model() as model:
        smooth = pt.dot(basis, pm.Normal("u", 0, pm.HalfNormal("sd"), shape=6))
        eta = pm.Normal("a") + smooth + pm.Normal("g", 0, pm.HalfNormal("sd_g"), shape=5)[group]
        pm.Normal("y", eta, pm.HalfNormal("sigma", shape=2)[arm], observed=y)
    integral, sigma = bound(model), np.array([0.7, 1.3])
    assert len(integral.model.design.columns) < size / 2
    theta = encode(integral.structure, {"a": 0.2, "sd": 0.8, "sd_g": 0.5, "sigma": sigma})
    covariance = (
        0.64 * basis @ basis.T + 0.25 * (group[:, None] == group) + np.diag(sigma[arm] ** 2)
    )
    found = integral.expand(theta)
    assert found.value == pytest.approx(stats.multivariate_normal(cov=covariance).logpdf(y - 0.2))
    assert np.allclose(found.gradient, differences(lambda x: integral.values(x[None]).sum(), theta))
    own = np.linalg.inv(covariance)[np.ix_(arm == 1, arm == 1)] * 2 * 1.3**2
    assert equation_terms(integral.structure, theta)[1].traces[-1, -1] == pytest.approx(
        (own**2).sum()
    )


def test_a_smooth_that_is_not_there_ends_at_the_boundary(rng):
    basis, y = rng.normal(size=(60, 6)), rng.normal(size=60)
    y -= basis @ np.linalg.lstsq(basis, y)[0]
    with pm.Model() as model:
        smooth = pt.dot(basis, pm.Normal("u", 0, pm.HalfNormal("sd"), shape=6))
        pm.Normal("y", pm.Normal("a") + smooth, pm.HalfNormal("sigma"), observed=y)
    fit = pgmm.fit(model, effects="u")
    assert (fit.status, float(fit.estimates["sd"])) == ("boundary", 0)
    assert float(fit.estimates["sigma"]) == pytest.approx(y.std(ddof=1))


def test_several_narrow_smooths_keep_the_closed_form(rng):
    bases = rng.normal(size=(3, 40, 3))
    with pm.Model() as model:
        effects = [pm.Normal(name, 0, pm.HalfNormal(f"sd_{name}"), shape=3) for name in "uvg"]
        pm.Normal("y", sum(map(pt.dot, bases, effects)), 1, observed=(y := rng.normal(size=40)))
    integral = bound(model)
    theta = encode(integral.structure, {"sd_u": 1, "sd_v": 1, "sd_g": 1})
    normal = stats.multivariate_normal(cov=(bases @ bases.mT).sum(axis=0) + np.eye(40))
    assert integral.expand(theta).value == pytest.approx(normal.logpdf(y))


@pytest.mark.parametrize("sigma", [1e-3, 1e-7])
def test_a_series_with_no_residual_beside_intercepts_keeps_its_digits(sigma, rng):
    y, same = rng.normal(size=cases.N), cases.SERIES[:, None] == cases.SERIES
    with pm.Model() as model:
        series = cases.series(pm.HalfNormal("sd"), pm.Uniform("other", 0, 1))[: cases.N]
        groups = pm.Normal("g", 0, pm.HalfNormal("sd_g"), shape=3)[cases.SERIES]
        pm.Normal("y", series + groups, pm.HalfNormal("sigma"), observed=y)
    integral = bound(model)

    def dense(theta):
        at = integral.structure.values(theta)
        covariance = (at["sd"] ** 2 * at["other"] ** cases.LAGS + at["sd_g"] ** 2) * same
        return stats.multivariate_normal(cov=covariance + at["sigma"] ** 2 * np.eye(len(y))).logpdf(
            y
        )

    theta = encode(integral.structure, {"sd": 0.8, "other": 0.6, "sd_g": 2, "sigma": sigma})
    found = integral.expand(theta)
    assert found.value == pytest.approx(dense(theta), abs=1e-9)
    assert found.gradient == pytest.approx(differences(dense, theta), abs=1e-7)
    assert integral.scores(theta).sum(axis=0) == pytest.approx(found.gradient, abs=1e-7)


def test_a_random_walk_that_stands_still_ends_at_the_boundary(rng):
    y = rng.normal(size=(20, 8))
    with pm.Model() as model:
        start = pm.Normal.dist(0, 100)
        walk = pm.GaussianRandomWalk("u", 0, pm.HalfNormal("sd"), init_dist=start, shape=8)
        pm.Normal("y", pm.Normal("a") + walk, pm.HalfNormal("sigma"), observed=y - y.mean(axis=0))
    fit = pgmm.fit(model)
    assert (fit.status, float(fit.estimates["sd"])) == ("boundary", 0)
