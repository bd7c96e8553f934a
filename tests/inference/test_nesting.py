"""Which models are special cases of others, and which of those lie on the boundary."""

from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from pgmm.models import glmm

import pgmm

RNG, G = np.random.default_rng(0), np.repeat(np.arange(30), 15)
X, Z = RNG.normal(size=(2, 450))
ETA = 0.3 + 0.5 * X + RNG.normal(0, 0.6, 30)[G] + RNG.normal(0, 0.4, 30)[G] * X
DATA = pd.DataFrame({"g": G, "h": RNG.integers(6, size=450), "a": [*"abc"] * 150, "x": X, "z": Z})
DATA["year"], DATA["almost_g"] = 2000 + RNG.integers(9, size=450), np.append(G[:-1], 0)
DATA["y"], DATA["b"] = 1e4 * RNG.normal(ETA), ETA + RNG.logistic(size=450) > 0
DATA["k"] = RNG.poisson(np.exp(ETA) * RNG.gamma(3, 1 / 3, 450))


@cache
def fitted(formula, family="gaussian", link=None, zero=None):
    return pgmm.fit(glmm(formula, DATA, family, link, zero=zero), pgmm.Laplace())


def outcome(small, large):
    try:
        test = pgmm.likelihood_ratio(small, large)
    except ValueError as error:
        assert "special case" in str(error)
        return None
    assert not any("could not check" in message for message in test.messages)
    return test.df, test.boundary


@pytest.mark.parametrize(
    ("small", "large", "expected"),
    [
        ("x + (1|g)", "poly(x, 2) + (1|g)", (1, 0)),
        ("x + (1|g)", "x + (x|g)", (2, 1)),
        ("x + (1|g)", "x + (year|g)", (2, 1)),
        ("x + (1|g)", "x + (0 + a|g)", (5, 2)),
        ("x + (1|g)", "x + (1|g) + (1|h)", (1, 1)),
        ("x + (0 + x|g)", "x + (x|g)", (2, 1)),
        ("x + (1|g)", "x + (0 + x + z|g)", None),
        ("x + (1|g)", "x + z + (1|almost_g)", None),
        ("z + (1|g)", "poly(x, 2) + (1|g)", None),
    ],
)
def test_gaussian_terms(small, large, expected):
    assert outcome(fitted(f"y ~ {small}"), fitted(f"y ~ {large}")) == expected


@pytest.mark.parametrize(
    ("small", "large", "expected"),
    [
        (["k ~ x + (1|g)", "poisson"], ["k ~ x + z + (1|g)", "nb2"], (2, 1)),
        (["k ~ x + (1|g)", "poisson"], ["k ~ x + (1|g)", "poisson", None, "~ 1"], (1, 1)),
        (["k ~ 1 + (1|g)", "poisson", None, "~ 1"], ["k ~ x + z + (1|g)", "nb2"], None),
        (["b ~ 1 + (1|g)", "bernoulli"], ["b ~ x + (1|g)", "bernoulli", "probit"], None),
    ],
)
def test_families(small, large, expected):
    assert outcome(fitted(*small), fitted(*large)) == expected


def test_compound_symmetry_is_inside_an_unstructured_covariance():
    data = pd.read_csv(Path(__file__).parents[1] / "data" / "compound_symmetry.csv")
    fits = (pgmm.fit(glmm(f"y ~ a + {u}", data, "gaussian")) for u in ("(1|g/a)", "(0 + a|g)"))
    test = pgmm.likelihood_ratio(*fits)
    assert (test.df, test.boundary) == (4, 0)
    assert test.statistic == pytest.approx(2.385716, abs=1e-4)  # as in lme4 2.0.6


@pytest.mark.parametrize(
    ("terms", "dispersion", "expected"),
    [("(1|g)", None, (4, 0)), ("ar1(0 + a|g)", "~ 0", (4, 0)), ("1", None, (5, 0))],
)
def test_a_residual_is_within_repeated_measures_that_have_none(terms, dispersion, expected):
    def fit(terms, dispersion):
        data = DATA.drop_duplicates(["g", "a"]).iloc[:-1]
        return pgmm.fit(glmm(f"y ~ a + {terms}", data, "gaussian", dispersion=dispersion))

    assert outcome(fit(terms, dispersion), fit("us(0 + a|g)", "~ 0")) == expected


def by_hand(loading):
    with pm.Model() as model:
        u = pm.HalfNormal("tau", 1e4) * pm.Normal("z", shape=30)
        mean = pm.Normal("b", 0, 1e4, shape=2) @ np.stack([X**0, X]) + u[G] * loading
        pm.Normal("seen", mean, pm.HalfNormal("noise", 1e4), observed=DATA["y"])
    return pgmm.fit(model)


def test_a_model_by_hand_against_a_formula():
    assert outcome(by_hand(1), fitted("y ~ x + (x|g)")) == (2, 1)
    assert outcome(by_hand(Z), fitted("y ~ x + (x|g)")) is None


def test_without_the_models_the_test_says_what_it_could_not_check(tmp_path):
    fitted("y ~ x + (1|g)").save(tmp_path / "fit.nc")
    test = pgmm.likelihood_ratio(pgmm.load(tmp_path / "fit.nc"), fitted("y ~ x + (x|g)"))
    assert (test.df, test.boundary) == (2, 1)
    assert "loaded without its model" in test.messages[0]
