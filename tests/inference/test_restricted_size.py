"""What keeps the tests' size where Satterthwaite's formula alone would not."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pgmm.models import glmm
from scipy import optimize, stats

import pgmm
from pgmm.inference.restricted.stacks import widened

CLUSTERS, SIZE = 8, 12
G = np.repeat(np.arange(CLUSTERS), SIZE)
DESIGN = pd.DataFrame({"g": G, "arm": G % 2, "x": np.tile(np.linspace(-1.6, 1.6, SIZE), CLUSTERS)})


def slopes(seed, count=1):
    u, v = np.random.default_rng(seed).normal(size=(2, CLUSTERS, count))[:, G]
    return 0.7 * u + 0.5 * v * DESIGN[["x"]].to_numpy()


@settings(derandomize=True, max_examples=20, deadline=None)
@given(st.integers(0, 999), st.integers(0, 3))
def test_a_widened_factor_gains_the_outer_product(seed, rank):
    rng = np.random.default_rng(seed)
    root, vector = np.tril(rng.normal(size=(3, 3))) * (np.arange(3) < rank), rng.normal(size=3)
    found = widened(root, vector)
    np.testing.assert_allclose(
        found @ found.T, root @ root.T + np.outer(vector, vector), atol=1e-12
    )
    assert not np.triu(found, 1).any()


def test_a_variance_of_zero_costs_the_information_that_one_standard_error_of_it_would():
    noise = np.random.default_rng(0).normal(size=(CLUSTERS, SIZE))
    y = (noise - 0.4 * noise.mean(axis=1, keepdims=True)).ravel()
    fit = pgmm.fit(glmm("y ~ arm + (1 | g)", DESIGN.assign(y=y), "gaussian"))
    residuals = y - pd.Series(y).groupby(G % 2).transform("mean")
    variance = (residuals**2).sum() / (len(y) - 2)
    between = SIZE * (residuals.groupby(G).mean() ** 2).sum() / variance

    def drop(ratio):  # when a cluster's mean has this many times the variance
        return ((CLUSTERS - 2) * np.log(ratio) + between * (1 / ratio - 1)) / 2

    lost = 1 - 1 / optimize.brentq(lambda ratio: drop(ratio) - 0.5, 1, 10)
    found = fit.summary().loc["beta[arm]"]
    assert fit.status == "boundary"
    assert found["se"] == pytest.approx(np.sqrt(4 * variance / len(y)))
    assert found["df"] == pytest.approx(1 / (1 / (len(y) - 2) + lost**2 / 2), rel=0.03)


def test_a_linear_fit_says_when_its_correlations_make_a_test_liberal():
    data = DESIGN.assign(y=slopes(1)[:, 0] + 0.3 * np.random.default_rng(2).normal(size=len(G)))
    corrected, plain = (
        pgmm.fit(glmm(f"y ~ {terms} + (x | g)", data, "gaussian"))
        for terms in ("arm + x", "arm * x")
    )
    assert "'beta[arm]' may reject too often" in " ".join(corrected.messages)
    assert plain.messages == ()


def test_large_counts_have_the_error_of_the_regression_of_intercepts_on_slopes():
    """Each cluster's own line is all but known, so the arms' test is an analysis of covariance."""
    eta = slopes(3)[:, 0]
    data = DESIGN.assign(y=np.random.default_rng(0).poisson(np.exp(6 + eta)))
    lines = np.polyfit(DESIGN["x"][:SIZE], eta.reshape(CLUSTERS, SIZE).T, 1)
    columns = np.column_stack([np.ones(CLUSTERS), np.arange(CLUSTERS) % 2, lines[0]])
    variance = np.linalg.lstsq(columns, lines[1])[1].item() / (CLUSTERS - 3)
    exact = np.sqrt(variance * np.linalg.inv(columns.T @ columns)[1, 1])
    found = pgmm.fit(glmm("y ~ arm + x + (x | g)", data, "poisson")).se["beta"][1].item()
    assert found == pytest.approx(exact, rel=0.04)


def test_many_responses_with_slopes_get_the_errors_of_single_fits():
    y = np.random.default_rng(0).poisson(np.exp(slopes(4, 4) * [1, 0.3, 0.1, 0]))
    models = [glmm("y ~ arm + x + (x | g)", DESIGN.assign(y=x), "poisson") for x in y.T]
    table = pgmm.fit_many(models[0], y).summary("arm")
    alone = pd.DataFrame([pgmm.fit(x).summary().loc["beta[arm]"] for x in models])
    assert {"converged", "boundary"} == set(table["status"])
    np.testing.assert_allclose(table["se"], alone["se"], rtol=3e-3)
    np.testing.assert_allclose(table["df"], alone["df"], rtol=3e-2)


def test_small_p_values_are_as_rare_as_they_say_with_few_clusters():
    rng = np.random.default_rng(0)
    y = 0.3 * rng.normal(size=(CLUSTERS, 3000))[G] + rng.normal(size=(len(G), 3000))
    model = glmm("y ~ arm + (1 | g)", DESIGN.assign(y=y[:, 0]), "gaussian")
    p = pgmm.fit_many(model, y, n_jobs=1).summary("arm")["p"]
    assert 0.03 < (p < 0.05).mean() < 0.065
    assert (p < 0.002).sum() <= stats.binom.isf(0.05, len(p), 0.002)


def test_a_known_sd_leaves_the_z_test_of_maximum_likelihood():
    y = np.random.default_rng(0).poisson(np.exp(slopes(5)[:, 0]))
    with pm.Model() as model:
        u = pm.Normal("u", 0, 0.7, shape=CLUSTERS)
        pm.Poisson("y", pm.math.exp(pm.Normal("a") + u[G]), observed=y)
    default, plain = (pgmm.fit(model, reml=x, effects=["u"]).summary() for x in (None, False))
    pd.testing.assert_frame_equal(default, plain, rtol=1e-4)
