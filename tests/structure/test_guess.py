"""Which variables are taken for effects, when the user names none."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import optimize, stats

import pgmm

RNG = np.random.default_rng(0)
GROUP = np.repeat(np.arange(8), 5)
X = RNG.normal(size=40)
Y = RNG.normal(1 + RNG.normal(0, 1.2, 8)[GROUP] + RNG.normal(0, 0.9, 8)[GROUP] * X, 0.5)
SAME = GROUP[:, None] == GROUP


def exact(covariance):
    return stats.multivariate_normal(np.ones(40), covariance + 0.25 * np.eye(40)).logpdf(Y)


def normal(name, *shape):
    return pm.Normal(name, shape=shape)


POPULATIONS = {
    "centred scalar": lambda sd: pt.join(
        0, pm.Normal("u", 0, sd, shape=7), pm.Normal("v", 0, sd)[None]
    ),
    "scaled scalar": lambda sd: pt.join(0, sd * normal("u", 7), (sd * normal("v"))[None]),
    "one of each": lambda sd: pt.join(0, sd * normal("u", 7), pm.Normal("v", 0, sd)[None]),
    "concatenated": lambda sd: sd * pt.concatenate([normal("u", 5), normal("v", 3)]),
    "with a scalar": lambda sd: sd * pt.concatenate([normal("u", 7), normal("v")[None]]),
    "stacked": lambda sd: (pt.stack([normal("u", 4), normal("v", 4)]) * sd).ravel(),
    "set": lambda sd: pt.zeros(8)[:5].set(normal("u", 5))[5:].set(normal("v", 3)) * sd,
    "loop": lambda sd: pt.stack([pm.Normal(f"u{i}", 0, sd) for i in range(8)]),
}


def intercepts(population):
    with pm.Model() as model:
        u = POPULATIONS[population](pm.HalfNormal("sd"))
        pm.Normal("y", 1 + u[GROUP], 0.5, observed=Y)
    return model


@pytest.mark.parametrize("population", POPULATIONS)
def test_every_member_of_a_population_is_integrated_out(population):
    best = optimize.minimize_scalar(lambda sd: -exact(sd**2 * SAME), bounds=(0.1, 5))
    fit = pgmm.fit(intercepts(population))
    assert fit.status == "converged"
    assert fit.log_marginal.value == pytest.approx(-best.fun, abs=1e-6)
    assert fit.summary()["role"].to_dict() == {"sd": "random"}
    means = best.x**2 * 5 / (best.x**2 * 5 + 0.25) * (Y - 1).reshape(8, 5).mean(axis=1)
    assert fit.effects()["mean"].to_numpy() == pytest.approx(means, abs=1e-4)


def test_normals_that_are_stacked_and_then_correlated():
    with pm.Model() as model:
        sd, slope = pm.HalfNormal("sd", shape=2), normal("slope")
        factor = pt.stack([pt.stack([sd[0], 0]), pt.stack([slope, sd[1]])])
        u = factor @ pt.stack([normal("u", 8), normal("v", 8)])
        pm.Normal("y", 1 + u[0, GROUP] + u[1, GROUP] * X, 0.5, observed=Y)
    loadings = np.column_stack([1.2 + 0.3 * X, 0.7 * X])
    found = pgmm.log_marginal(model, at={"sd": [1.2, 0.7], "slope": 0.3})
    assert found.value == pytest.approx(exact(loadings @ loadings.T * SAME), abs=1e-8)


def test_a_further_member_with_a_response_of_its_own():
    rng = np.random.default_rng(0)
    y = rng.binomial(45, rng.beta(8, 22, 12))
    with pm.Model() as model:
        mean, size = pm.Uniform("mean", 0, 1), pm.LogNormal("size", 3, 1)
        shapes = mean * size, (1 - mean) * size
        pm.Binomial("y", 45, pm.Beta("p", *shapes, shape=12), observed=y)
        pm.Binomial("y_extra", 20, pm.Beta("p_extra", *shapes), observed=15)

    def loss(x):
        return -stats.betabinom.logpmf([*y, 15], [*[45] * 12, 20], *np.exp(x)).sum()

    a, b = np.exp(optimize.minimize(loss, [1, 2]).x)
    estimates = pgmm.fit(model).estimates
    assert float(estimates["size"]) == pytest.approx(a + b, rel=1e-3)
    assert float(estimates["mean"]) == pytest.approx(a / (a + b), rel=1e-3)


def test_a_scalar_with_another_spread_or_above_the_effects_is_a_parameter():
    with pm.Model() as model:
        sigma, ratio = pm.HalfNormal("sigma"), pm.HalfNormal("ratio")
        u = pm.Normal("u", pm.Normal("mean", 0, sigma * ratio), sigma * ratio, shape=8)
        pm.Normal("y", u[GROUP] + pm.Normal("b", 0, sigma) * X, sigma, observed=Y)
    assert set(pgmm.fit(model).estimates) == {"sigma", "ratio", "mean", "b"}


def test_a_scalar_of_the_population_that_acts_on_all_rows_must_be_named():
    with pm.Model() as model:
        sd = pm.HalfNormal("sd")
        eta = pm.Normal("a", 0, sd) + pm.Normal("u", 0, sd, shape=8)[GROUP]
        pm.Normal("y", eta, 0.5, observed=Y)
    with pytest.raises(pgmm.StructureError, match=r"'a' acts on all rows.*effects=\['u'\]"):
        pgmm.describe(model)


@pytest.mark.parametrize("names", [("loadings", "scores"), ("scores", "loadings")])
def test_the_hint_for_a_factor_model_names_the_scores(names):
    shapes = {"loadings": (4, 2), "scores": (2, 10)}
    with pm.Model() as model:
        arrays = {name: normal(name, *shapes[name]) for name in names}
        mean = arrays["loadings"] @ arrays["scores"]
        pm.Normal("y", mean, pm.HalfNormal("noise"), observed=Y.reshape(4, 10))
    with pytest.raises(pgmm.StructureError, match=r"effects=\['scores'\]"):
        pgmm.describe(model)
