"""Links under which normal effects can give a gamma response a negative mean."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import pgmm
from pgmm.structure.parameter_values import encode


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


def test_a_mode_is_found_from_effects_that_give_a_negative_mean():
    rng, g = np.random.default_rng(0), np.arange(300) // 6
    y = rng.lognormal(0, 0.7, 50)[g] * rng.gamma(8, 1 / 8, 300)
    model = pgmm.models.glmm("y ~ (1 | g)", pd.DataFrame({"y": y, "g": g}), "gamma", "inverse")
    solution = pgmm.fit(model).solution
    solution.integral.expand(solution.theta)  # from whose modes the next search starts
    theta = encode(solution.structure, {"beta": [0.2], "sd_g": 1.5, "alpha": 6})
    rates = np.linspace(1e-4, 15, 5000)
    rows = stats.gamma.pdf(y[:, None], 6, scale=1 / (6 * rates)).reshape(50, 6, -1).prod(axis=1)
    expected = np.log(np.trapezoid(rows * stats.norm.pdf(rates, 0.2, 1.5), rates)).sum()
    assert solution.integral.values(theta[None]).sum() == pytest.approx(expected, abs=0.01)
