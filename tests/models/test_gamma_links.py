"""Links under which normal effects can give a gamma response a negative mean."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import pgmm


def test_new_effects_are_those_that_leave_the_mean_positive():
    rng, g = np.random.default_rng(0), np.arange(300) // 6
    data = pd.DataFrame({"y": rng.gamma(3, 1, 50)[g] * rng.gamma(8, 1 / 8, 300), "g": g})
    fit = pgmm.fit(pgmm.models.glmm("y ~ (1 | g)", data, "gamma", "identity"))
    mean, sd = float(fit.estimates["beta"][0]), float(fit.estimates["sd_g"])
    draws = fit.simulate(400, random_seed=0)["y"].values
    assert stats.norm.cdf(0, mean, sd) > 0.02
    assert draws.min() > 0
    assert draws.mean() == pytest.approx(stats.truncnorm.mean(-mean / sd, np.inf, mean, sd), 0.015)


def test_no_mean_is_given_across_the_pole_of_the_inverse_link():
    rng, g = np.random.default_rng(0), np.arange(300) // 6
    data = pd.DataFrame({"y": rng.lognormal(0, 0.7, 50)[g] * rng.gamma(8, 1 / 8, 300), "g": g})
    fit = pgmm.fit(pgmm.models.glmm("y ~ (1 | g)", data, "gamma", "inverse"))
    with pytest.raises(ValueError, match="over new clusters does not exist"):
        fit.predict(cluster="population")
    assert fit.predict(cluster="zero")["mean"].values == pytest.approx(
        1 / fit.estimates["beta"].item()
    )
