"""A coefficient with a bounded prior is tested as any other, unless the bound is met."""

import numpy as np
import pymc as pm
import pytest

import pgmm

G = np.repeat(np.arange(8), 5)
ARM = G % 2
X = np.tile(np.arange(5.0), 8)
Y = 2 + X + np.random.default_rng(0).normal(size=8)[G] + np.random.default_rng(1).normal(size=40)


def declare(most_slope):
    with pm.Model() as model:
        u = pm.Normal("u", 0, pm.Uniform("sd", 0, 100), shape=8)
        mean = pm.HalfNormal("a", 10) + pm.Uniform("slope", 0, most_slope) * X + u[G]
        mean += pm.Uniform("arm", -10, 10) * ARM
        pm.Normal("y", mean, tau=pm.Gamma("tau", 1, 1), observed=Y)
    return model


def test_a_balanced_trial_has_the_t_test_of_its_cluster_means(tmp_path):
    fit, means = pgmm.fit(declare(10)), Y.reshape(4, 2, 5).mean(axis=2)
    row = fit.summary().loc["arm"]
    assert row["df"] == pytest.approx(6, abs=1e-3)
    assert row["se"] == pytest.approx(np.sqrt(means.var(axis=0, ddof=1).sum() / 4), rel=1e-4)
    fit.save(tmp_path / "fit.nc")
    again = pgmm.load(tmp_path / "fit.nc", declare(10))
    np.testing.assert_allclose(again.predict(), fit.predict())


def test_an_estimate_beyond_its_bound_is_a_boundary():
    fit = pgmm.fit(declare(0.5))
    assert (fit.status, float(fit.estimates["slope"])) == ("boundary", 0.5)
