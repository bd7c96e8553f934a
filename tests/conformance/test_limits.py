"""At each limit of docs/limits.md a model has its exact likelihood. Just past it, it is refused."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from cases import same
from pgmm.models import glmm
from scipy import stats

import pgmm

RNG = np.random.default_rng(0)


def normal(y, covariance):
    return stats.multivariate_normal(cov=covariance + np.eye(len(y))).logpdf(y)


def visits(count):
    g, t = np.divmod(np.arange(3 * count), count)
    return pd.DataFrame({"g": g, "t": t, "y": RNG.normal(size=len(g))})


def repeated_measures(kind, count, **at):
    """With unit variances and correlations of one half."""
    data = visits(count)
    model = glmm(f"y ~ 1 + {kind}(0 + factor(t) | g)", data, "gaussian")
    exact = normal(data.y, same(data.g) * (1 + same(data.t)) / 2)
    return model, {"beta": [0], "sigma": 1, "sd_g": np.ones(count), **at}, exact


def unstructured(count):
    return repeated_measures("us", count, chol_g=np.linalg.cholesky((1 + np.eye(count)) / 2))


def exchangeable(count):
    return repeated_measures("cs", count, corr_g=0.5)


def toeplitz(count):
    return repeated_measures("toep", count, partial_corr_g=1 / np.arange(2, count + 1))


def ordered_levels(count):
    data, cuts = visits(count), np.linspace(-3, 3, count - 1)
    chances = np.diff(stats.logistic.cdf([-np.inf, *cuts, np.inf]))
    model = glmm("t ~ y", data, "ordinal")
    return model, {"beta": [0], "cutpoints": cuts}, 3 * np.log(chances).sum()


LIMITS = [(unstructured, 20), (exchangeable, 40), (toeplitz, 20), (ordered_levels, 100)]


@pytest.mark.parametrize(("declare", "limit"), LIMITS)
def test_a_model_at_its_limit_has_its_exact_likelihood(declare, limit):
    model, at, exact = declare(limit)
    assert pgmm.log_marginal(model, at=at).value == pytest.approx(exact, abs=1e-6)


@pytest.mark.parametrize(("declare", "limit"), LIMITS)
def test_a_model_past_its_limit_is_refused_with_the_number(declare, limit):
    with pytest.raises(ValueError, match=str(limit)):
        pgmm.describe(declare(limit + 1)[0])


@pytest.mark.parametrize("count", [4, 5, 20, 21, 40, 41, 64, 65])
def test_independent_slopes_are_exact_on_each_side_of_a_change_of_engine(count):
    slopes, g = RNG.normal(size=(30, count)), pd.Series(np.arange(30) % 3)
    y = RNG.normal(size=30)
    with pm.Model() as model:
        u = pm.Normal("u", 0, pm.HalfNormal("sd"), shape=(3, count))
        pm.Normal("y", (slopes * u[g]).sum(1), 1, observed=y)
    exact = normal(y, 0.25 * slopes @ slopes.T * same(g))
    assert pgmm.log_marginal(model, at={"sd": 0.5}).value == pytest.approx(exact, abs=1e-6)
