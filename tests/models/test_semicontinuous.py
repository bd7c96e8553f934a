"""Tweedie and ordered beta responses, against their definitions in SciPy and mpmath."""

import mpmath
import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from pgmm.models import OrderedBeta, Tweedie, glmm
from scipy import integrate, special, stats

import pgmm
from pgmm.structure.pymc.wright import log_wright


def tweedie(y, mu, phi, power):
    """A Poisson number of gamma variables."""
    y, mu, phi = (x[:, None] for x in np.broadcast_arrays(np.atleast_1d(y), mu, phi))
    count, rate = np.arange(1, 1 + int(60 + 4 / phi.min())), mu ** (2 - power) / phi / (2 - power)
    shape, scale = count * (2 - power) / (power - 1), phi * (power - 1) * mu ** (power - 1)
    terms = stats.poisson.logpmf(count, rate) + stats.gamma.logpdf(y + (y == 0), shape, 0, scale)
    return np.where(y[:, 0] == 0, -rate[:, 0], special.logsumexp(terms, axis=1))


def ordered_beta(y, eta, cutpoints, phi):
    above_zero, one = special.expit(eta - cutpoints[0]), special.expit(eta - cutpoints[1])
    share = stats.beta.pdf(
        np.where(y % 1, y, 0.5), special.expit(eta) * phi, special.expit(-eta) * phi
    )
    return np.log(np.select([y == 0, y == 1], [1 - above_zero, one], (above_zero - one) * share))


def value_of(graph):
    return graph.eval(mode="FAST_COMPILE")


def draws_of(dist):
    return pm.draw(dist, random_seed=1, mode="FAST_COMPILE")


RNG = np.random.default_rng(3)
G, X, W = np.repeat(np.arange(12), 15), RNG.normal(size=180), RNG.integers(1, 4, 180)
ETA = 0.2 + 0.5 * X + 0.7 * RNG.normal(size=12)[G]
DATA = pd.DataFrame({"g": G, "x": X, "w": W}).assign(
    tweedie=draws_of(Tweedie.dist(np.exp(ETA), 1.5, 1.4)),
    ordered_beta=draws_of(OrderedBeta.dist(ETA, [-1.5, 2], 6)),
)


@pytest.mark.parametrize("power", [1.02, 1.3, 1.6, 1.9])
@pytest.mark.parametrize("phi", [0.001, 0.3, 20])
def test_tweedie_is_a_poisson_sum_of_gammas(power, phi):
    y = np.array([0, 1e-6, 0.4, 1.3, 2.5])
    count = 10 / (2 - power)  # enough terms for the oracle, whose bound is in phi
    expected = tweedie(np.append(y, 1), 1.2, np.append(0 * y + phi, min(phi, 1) / count), power)
    found = value_of(pm.logp(Tweedie.dist(1.2, phi, power), y))
    np.testing.assert_allclose(found, expected[:-1], rtol=1e-10, atol=1e-9)


@pytest.mark.parametrize(("x", "shape"), [(-3.0, 0.2), (1.5, 1.0), (9.0, 1.3), (40.0, 12.0)])
def test_the_derivatives_of_the_series_are_those_of_its_terms(x, shape):
    def series(x, shape):
        logs = (j * x - mpmath.loggamma(j + 1) - mpmath.loggamma(j * shape) for j in range(1, 110))
        return mpmath.log(mpmath.fsum(map(mpmath.exp, logs)))

    variables = pt.dscalar(), pt.dscalar()
    for orders in [(1, 0), (0, 1), (2, 0), (1, 1), (0, 2), (3, 1)]:
        graph = log_wright(*variables)
        for variable in np.repeat([0, 1], orders):
            graph = pt.grad(graph, variables[variable])
        found = graph.eval(dict(zip(variables, (x, shape), strict=True)), mode="FAST_COMPILE")
        expected = float(mpmath.diff(series, (x, shape), orders))
        assert found == pytest.approx(expected, rel=1e-9 if sum(orders) < 3 else 1e-4)


def test_draws_have_the_right_zeros_and_moments():
    y = draws_of(Tweedie.dist(2.0, 1.5, 1.4, size=40_000))
    assert (y == 0).mean() == pytest.approx(np.exp(tweedie(0, 2.0, 1.5, 1.4)[0]), abs=0.007)
    assert [y.mean(), y.var()] == pytest.approx([2, 1.5 * 2**1.4], rel=0.04)
    y = draws_of(OrderedBeta.dist(0.5, [-1, 2], 0.05, size=40_000))  # shares that would round
    ends = np.exp(ordered_beta(np.array([0.0, 1.0]), 0.5, [-1, 2], 1))
    assert [(y == 0).mean(), (y == 1).mean()] == pytest.approx(ends, abs=0.007)


@pytest.mark.parametrize("family", ["tweedie", "ordered_beta"])
def test_the_marginal_likelihood_with_a_dispersion_formula_and_precisions(family):
    options = {"dispersion": "~ x", "weights": "w", "weights_are": "precision"}
    model = glmm(f"{family} ~ x + (1 | g)", DATA, family, **options)
    own = {"power": 1.45} if family == "tweedie" else {"cutpoints": [-1.2, 1.8]}
    at = {"beta": [0.1, 0.4], "beta_dispersion": [0.8, 0.1], "sd_g": 0.6} | own
    y, phi, u = DATA[family].to_numpy(), np.exp(0.8 + 0.1 * X), np.linspace(-4, 4, 81)

    def rows(eta):
        if family == "tweedie":
            return tweedie(y, np.exp(eta), phi / W, 1.45)
        return ordered_beta(y, eta, own["cutpoints"], phi * W)

    joint = [np.bincount(G, rows(0.1 + 0.4 * X + v)) + stats.norm.logpdf(v, 0, 0.6) for v in u]
    expected = np.log(integrate.trapezoid(np.exp(joint), u, axis=0)).sum()
    assert pgmm.log_marginal(model, at=at).value == pytest.approx(expected, abs=2e-3)


def test_an_ordered_beta_predicts_its_mean_and_keeps_its_intercept():
    fit = pgmm.fit(glmm("ordered_beta ~ x + (1 | g)", DATA, "ordered_beta"))
    eta = float(fit.estimates["beta"].sum())
    above_zero, one = special.expit(eta - fit.estimates["cutpoints"].values)
    found = fit.predict(pd.DataFrame({"x": [1.0]}), cluster="zero")["mean"]
    assert found.item() == pytest.approx(one + (above_zero - one) * special.expit(eta))
    assert fit.status == "converged"


def test_a_tweedie_by_hand_is_the_formula():
    with pm.Model() as model:
        u = pm.Normal("u", 0, pm.HalfNormal("sd"), shape=12)
        mu = pm.math.exp(pm.Flat("a") + pm.Flat("b") * X + u[G])
        Tweedie("y", mu, pm.HalfFlat("phi"), pm.Uniform("power", 1, 2), observed=DATA.tweedie)
    by_hand, formula = pgmm.fit(model), pgmm.fit(glmm("tweedie ~ x + (1 | g)", DATA, "tweedie"))
    assert by_hand.log_marginal.value == pytest.approx(formula.log_marginal.value, abs=1e-4)
    assert abs(formula.estimates["power"] - 1.4) < 3 * formula.se["power"]


@pytest.mark.parametrize(
    ("response", "family", "message"),
    [
        ("x", "tweedie", "zero or positive"),
        ("tweedie", "ordered_beta", "from 0 to 1"),
        ("pmax(ordered_beta, 0.1)", "beta", "ordered_beta"),
    ],
)
def test_a_response_out_of_range_is_refused(response, family, message):
    with pytest.raises(ValueError, match=message):
        glmm(f"{response} ~ 1", DATA, family)
