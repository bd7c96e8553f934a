"""The search finds the highest peak, and names the true cause where that is no ordinary one.

The stored values are lme4 2.0.6's from several random starts, clmm's, or closed forms.
"""

import numpy as np
import pandas as pd
import peaks
import pymc as pm
import pytensor.tensor as pt
import pytest
from conftest import DATA
from hypothesis import given
from hypothesis import strategies as st
from pgmm.models import glmm
from scipy import optimize, stats

import pgmm
from pgmm.inference.maximum.newton import maximise
from pgmm.inference.maximum.singular import triangular
from pgmm.inference.maximum.space import SearchSpace
from pgmm.integrators.base import Expansion
from pgmm.structure.factors import FreeFactor
from pgmm.structure.reading import read


def fit(model):
    return pgmm.fit(model, reml=False)


def stored(name, formula, family="gaussian"):
    return fit(glmm(formula, pd.read_csv(DATA / "peaks" / f"{name}.csv"), family))


@pytest.mark.parametrize(
    ("name", "formula", "family", "value", "status"),
    [
        ("slope_local_optimum", "y ~ x + (x | g)", "gaussian", -475.8720519, "converged"),
        ("zero_sd_is_higher", "y ~ 1 + (1 | g)", "gaussian", -212.9297087, "boundary"),
        (
            "zero_sd_is_higher_glmm",
            "cbind(k, n - k) ~ (1 | g)",
            "binomial",
            -23.1336909,
            "boundary",
        ),
        ("five_factor_slopes", "y ~ f + (f | g)", "gaussian", -318.5283993, "boundary"),
    ],
)
def test_the_higher_of_two_peaks_is_found(name, formula, family, value, status):
    found = stored(name, formula, family)
    assert found.status == status
    assert found.log_marginal.value == pytest.approx(value, abs=1e-5)


# Beyond one seed of each kind, those on which the nearest peak is not the highest.
@pytest.mark.parametrize("seed", [*range(7), 8, 44, 100, 134, 143, 170, 293, 446])
def test_no_start_of_an_independent_search_ends_higher(seed):
    case = peaks.make(seed)
    found = fit(case.model)
    assert found.status in ("converged", "boundary")
    highest = peaks.highest(case, np.random.default_rng(seed))
    assert found.log_marginal.value == pytest.approx(highest, abs=2e-4)


@pytest.mark.parametrize("seed", [180, 233, 267])
def test_a_higher_peak_in_another_direction_is_found_alone_and_among_many(seed):
    case = peaks.short_ranges(np.random.default_rng(seed))
    highest = peaks.highest(case, np.random.default_rng(seed))
    assert fit(case.model).log_marginal.value == pytest.approx(highest, abs=2e-4)
    fits = pgmm.fit_many(case.model, case.y[:, None], reml=False, n_jobs=1)
    assert fits.log_marginal.item() == pytest.approx(highest, abs=2e-4)


@pytest.mark.parametrize("seed", [0, 1, 3, 5, 100, 293])
def test_nor_does_one_of_the_restricted_likelihood(seed):
    case = peaks.make(seed)
    found, rng = pgmm.fit(case.model), np.random.default_rng(seed)
    highest = peaks.highest(case, rng, restricted=True)
    assert found.log_restricted == pytest.approx(highest, abs=2e-4)
    assert found.log_marginal.value == pgmm.fit(case.model, reml=False).log_marginal.value


def test_a_singular_covariance_is_described_once_by_its_rank_and_terms():
    (message,) = stored("five_factor_slopes", "y ~ f + (f | g)").messages
    assert "rank 2 of 5" in message
    assert "'u_g[Intercept]', 'u_g[f[b]]'" in message
    assert "chol" not in message


def test_a_response_that_is_constant_in_its_groups_has_no_residual_variance():
    found = stored("no_residual_variance", "y ~ x + (1 | g)")
    assert (found.status, found.log_marginal.value) == ("diverged", np.inf)
    assert "'y' does not vary within" in found.messages[0]
    assert "initval" not in found.messages[0]
    assert float(found.estimates["sigma"]) == 0
    assert float(found.estimates["beta"][0]) == pytest.approx(54.22, abs=1e-4)
    assert float(found.estimates["sd_g"]) == pytest.approx(7.3408174, abs=1e-4)


@pytest.mark.parametrize("unit", [1e-5, 1, 1e7])
def test_slopes_that_fit_exactly_are_told_from_precise_measurements(rng, unit):
    g, x = np.divmod(np.arange(60), 4)
    exact = unit * (3 + rng.normal(size=15)[g] + (1 + rng.normal(size=15))[g] * x)
    for noise, status in ((0, "diverged"), (1e-4, "converged")):
        y = exact + unit * noise * rng.normal(size=60)
        assert fit(glmm("y ~ x + (x | g)", {"y": y, "x": x, "g": g}, "gaussian")).status == status


def test_separation_in_an_ordinal_base_level_keeps_the_other_estimates():
    found = stored("ordinal_base_separation", "y ~ a + (1 | g)", "ordinal")
    assert found.status == "diverged"
    assert found.messages[0].startswith("Separation")
    assert found.log_marginal.value == pytest.approx(-107.3335851, abs=1e-4)
    assert float(found.estimates["sd_g"]) == pytest.approx(0.0934978, abs=1e-3)


def test_crossed_effects_with_a_mean_each_are_unidentified(rng):
    row, column = np.divmod(np.arange(40), 8)
    y = rng.normal(0.44 + rng.normal(0, 0.3, 8)[column] + rng.normal(0, 0.3, 5)[row], 0.22)
    with pm.Model() as model:
        a = pm.Normal("a", 10 * pm.Normal("mean_a"), pm.Uniform("sd_a", 0, 100), shape=5)
        b = pm.Normal("b", 10 * pm.Normal("mean_b"), pm.Uniform("sd_b", 0, 100), shape=8)
        pm.Normal("y", a[row] + b[column], pm.Uniform("sd_y", 0, 100), observed=y)
    found = fit(model)
    assert found.status == "unidentified"
    assert "'mean_b' is aliased" in found.messages[0]
    assert 10 * float(found.estimates["mean_a"]) == pytest.approx(y.mean())


def test_a_frailty_with_a_free_mean_is_a_ridge_and_no_separation(rng):
    g, period = np.divmod(np.arange(90), 3)
    y = rng.poisson(rng.gamma(2, 0.5, 30)[g] * np.array([2, 3, 4])[period])
    with pm.Model() as model:
        base = pm.Gamma("base", 0.01, 0.01, shape=3)
        frailty = pm.Gamma("frailty", pm.Normal("shape", 3), pm.Normal("rate", 3), shape=30)
        pm.Poisson("y", frailty[g] * base[period], observed=y)
    found = fit(model)
    assert found.status == "unidentified"
    assert np.isnan(found.estimates["base"]).all()
    assert np.isfinite(found.se["shape"])


def test_a_slope_on_what_is_constant_in_each_group_is_unidentified(rng):
    g = np.repeat(np.arange(30), 4)
    y = rng.normal(size=30)[g] * (1 + g % 2) + rng.normal(size=120)
    found = fit(glmm("y ~ arm + (arm | g)", {"y": y, "arm": g % 2, "g": g}, "gaussian"))
    assert found.status == "unidentified"
    assert np.isfinite(found.se["beta"]).all()
    assert "chol" not in " ".join(found.messages)


def by_hand(y, g, x, spelling, family):
    count = g.max() + 1
    with pm.Model() as model:
        z = pm.Normal("z", shape=(2, count))
        if spelling == "lkj":
            root, _, sd = pm.LKJCholeskyCov("root", n=2, eta=2, sd_dist=pm.HalfNormal.dist(1000))
            u = root @ z
        else:
            sd, rho = pm.HalfNormal("sd", [1000, 1]), pm.Uniform("rho", -1, 1)
            u = pt.stack([sd[0] * z[0], sd[1] * (rho * z[0] + pt.sqrt(1 - rho**2) * z[1])])
        pm.Deterministic("slope_sd", sd[1])
        eta = pm.Normal("a", 0, 1000) + u[0, g] + (pm.Normal("b", 0, 5) + u[1, g]) * x
        if family == "gaussian":
            pm.Normal("y", eta, pm.HalfNormal("sigma", 2), observed=y)
        else:
            pm.Poisson("y", pt.exp(eta), observed=y)
    return model


@pytest.mark.parametrize("spelling", ["lkj", "correlation"])
@pytest.mark.parametrize(("family", "origin"), [("gaussian", 2020), ("poisson", 19000)])
def test_an_uncentred_slope_by_hand_is_fitted_as_the_centred_formula(rng, spelling, family, origin):
    g, t = np.divmod(np.arange(75), 5)
    eta = 1 + rng.normal(0, 0.8, 15)[g] + (0.2 + rng.normal(0, 0.4, 15)[g]) * (t - 2)
    y = rng.normal(eta, 0.5) if family == "gaussian" else rng.poisson(np.exp(eta))
    centred = fit(glmm("y ~ t + (t | g)", {"y": y, "t": t - 2.0, "g": g}, family))
    found = fit(by_hand(y, g, t + float(origin), spelling, family))
    assert (found.status, centred.status) == ("converged", "converged")
    assert found.log_marginal.value == pytest.approx(centred.log_marginal.value, abs=1e-4)
    for ours, theirs in ((found.estimates, centred.estimates), (found.se, centred.se)):
        assert float(ours["b"]) == pytest.approx(float(theirs["beta"][1]), rel=1e-3)
        assert float(ours["slope_sd"]) == pytest.approx(float(theirs["sd_g"][1]), rel=1e-3)


SDS = {
    "precision": (lambda: pm.Gamma("it", 1, 1) ** -0.5, np.inf),
    "log": (lambda: pt.exp(pm.Normal("it")), -np.inf),
    "either sign": (lambda: pm.Normal("it", 1), 0),
    "uniform": (lambda: pm.Uniform("it", 0, 50), 0),
    "uniform that ends too soon": (lambda: pm.Uniform("it", np.pi / 10, 50), np.pi / 10),
}


@pytest.mark.parametrize("name", SDS)
def test_each_way_to_write_an_sd_ends_at_its_own_boundary(name):
    g, y = np.repeat(np.arange(12), 4), np.tile([0.3, -1.2, 0.8, 0.1], 12)
    with pm.Model() as model:
        u = SDS[name][0]() * pm.Normal("z", shape=12)
        pm.Normal("y", pm.Normal("mean") + u[g], pm.HalfNormal("sigma"), observed=y)
    found = pgmm.fit(model, effects="z", reml=False)
    assert found.status == "boundary"
    assert float(found.estimates["it"]) == pytest.approx(SDS[name][1], abs=1e-7)


def test_a_correlation_is_any_value_once_an_sd_may_be_zero():
    ends = stored("corr_profile", "y ~ x + (x | g)").confint(["corr_g", "sd_g[x]"])
    assert ends.loc["corr_g[Intercept, x]", ["lower", "upper"]].tolist() == [-1, 1]
    assert ends.loc["sd_g[x]", "lower"] == 0


def test_a_correlation_is_rejected_just_beyond_its_interval():
    data = pd.read_csv(DATA / "peaks" / "slope_local_optimum.csv")
    found = fit(glmm("y ~ x + (x | g)", data, "gaussian"))
    z, g = np.c_[np.ones(len(data)), data["x"]], data["g"].to_numpy()

    def loss(x, rho):
        sd = np.exp(x[2:4])
        covariance = z @ (np.outer(sd, sd) * [[1, rho], [rho, 1]]) @ z.T * (g[:, None] == g)
        root = np.linalg.cholesky(covariance + np.exp(x[4]) * np.eye(len(g)))
        return -stats.multivariate_normal.logpdf(
            data["y"] - z @ x[:2], cov=stats.Covariance.from_cholesky(root)
        )

    for rho in found.confint("corr_g").iloc[0][["lower", "upper"]]:
        best = -optimize.minimize(loss, [-1, 0.8, 1.2, 0.7, 1.4], args=(rho,)).fun
        assert 2 * (found.log_marginal.value - best) == pytest.approx(3.8415, abs=0.01)


@given(st.integers(0, 10**6), st.integers(2, 5))
def test_a_root_of_any_rank_has_a_triangular_one_with_that_many_columns(seed, size):
    rng = np.random.default_rng(seed)
    rank = rng.integers(size + 1)
    root = rng.normal(size=(size, rank)) * (rng.random((size, 1)) < 0.8)
    factor = triangular(root)
    np.testing.assert_allclose(factor @ factor.T, root @ root.T, atol=1e-9)
    assert not np.triu(factor, 1).any()
    assert factor.any(axis=0).sum() == (np.linalg.matrix_rank(root) if rank else 0)


@pytest.fixture(scope="module")
def space():
    rng = np.random.default_rng(0)
    data = {name: rng.normal(5, 1, 60) for name in "yxw"} | {"g": np.arange(60) // 5}
    return SearchSpace.of(read(glmm("y ~ x + (x + w | g)", data, "gaussian")))


@given(seed=st.integers(0, 10**6))
def test_any_factor_is_solved_for_the_parameters_that_give_it(space, seed):
    theta = np.random.default_rng(seed).normal(size=len(space.own.start))
    point = space.from_own(theta)
    point[space.factors[0].coordinates[1:, 1]] *= -1  # which leaves the covariance as it is
    np.testing.assert_allclose(space.to_own(point, se=1e-3), theta, atol=1e-6)


def test_newton_steps_off_a_column_of_zeros_that_is_a_saddle():
    def objective(theta, hessian):
        (x,) = theta
        return Expansion(
            x**2 - x**4, np.array([2 * x - 4 * x**3]), np.array([[2 - 12 * x**2]]), True
        )

    lone_sd = FreeFactor(None, np.zeros((1, 1), int), np.zeros(1, int), np.ones(1))
    found = maximise(objective, np.zeros(1), np.zeros(1, bool), factors=[lone_sd])
    assert abs(found.theta[0]) == pytest.approx(0.5**0.5)


@pytest.mark.parametrize("zero", ["~ 1", "~ arm"])
def test_a_probability_of_zeros_that_vanishes_is_a_boundary(rng, zero):
    g = np.repeat(np.arange(20), 6)
    y = 1 + rng.poisson(np.exp(rng.normal(0.5, 0.5, 20))[g])
    data = {"y": y, "g": g, "arm": g % 2}
    found = pgmm.fit(glmm("y ~ 1 + (1 | g)", data, "poisson", zero=zero))
    plain = pgmm.fit(glmm("y ~ 1 + (1 | g)", data, "poisson"))
    assert (found.status, float(found.estimates["beta_zero"][0])) == ("boundary", -np.inf)
    assert found.log_marginal.value == pytest.approx(plain.log_marginal.value, abs=2e-4)
    assert float(found.se["beta"][0]) == pytest.approx(float(plain.se["beta"][0]), rel=1e-3)
    np.testing.assert_allclose(found.predict()["mean"], plain.predict()["mean"], rtol=1e-3)


def test_one_cluster_in_each_arm_leaves_no_error_beside_a_crossed_factor():
    y = [63.74, 63.44, 64.87, 65.38, 64.14, -13.03, -13.02, -11.54, -11.45]
    data = {"arm": [0] * 5 + [1] * 4, "h": [1, 2, 0, 2, 0, 0, 1, 2, 2], "y": y}
    model = pgmm.models.glmm("y ~ arm + (1 | g) + (1 | h)", data | {"g": data["arm"]}, "gaussian")
    found = pgmm.fit(model)
    assert found.reml
    assert found.summary().loc["beta[arm]", ["se", "p"]].isna().all()


def uncorrelated_slopes(x, g, y):
    """The fit, and the log likelihood of the intercept, the residual sd and the effects' sds."""
    data = pd.DataFrame(x).add_prefix("x")
    model = glmm(f"y ~ (1 + {' + '.join(data)} || g)", data.assign(y=y, g=g), "gaussian")
    z = np.column_stack([np.ones(len(y)), x])

    def log_likelihood(p):
        covariance = (z * p[2:] ** 2) @ z.T * (g == g[:, None]) + p[1] ** 2 * np.eye(len(y))
        residuals, (_, volume) = y - p[0], np.linalg.slogdet(2 * np.pi * covariance)
        return -(volume + residuals @ np.linalg.solve(covariance, residuals)) / 2

    found = fit(model)
    rows = found.summary()["estimate"]
    sds = rows[rows.index.str.startswith("sd_")]
    return found, log_likelihood, np.r_[rows.iloc[0], rows["sigma"], sds]


def test_over_forty_uncorrelated_slopes_reach_the_top_of_the_dense_likelihood():
    rng, g = np.random.default_rng(0), np.repeat(np.arange(4), 60)
    x = rng.normal(size=(len(g), 41))
    y = (x[:, :9] * rng.normal(size=(4, 9))[g]).sum(axis=1) + rng.normal(size=len(g))
    found, log_likelihood, top = uncorrelated_slopes(x, g, y)
    assert found.log_marginal.value == pytest.approx(log_likelihood(top), abs=1e-6)
    assert max(map(log_likelihood, top + 0.02 * np.eye(len(top)))) < log_likelihood(top)


def test_each_of_many_sds_gets_its_own_starts_if_the_clusters_are_uneven():
    rng, g = np.random.default_rng(2), np.repeat(np.arange(8), [30, 30, 1, 1, 1, 2, 2, 3])
    x, effects = rng.normal(size=(len(g), 8)), rng.normal(size=(8, 8)) * (np.arange(8) > 1)[:, None]
    y = 3 * (x * effects[g])[:, :4].sum(axis=1) + rng.normal(size=len(g))
    found, log_likelihood, top = uncorrelated_slopes(x, g, y)
    for j in range(2, len(top)):
        start = np.where(np.arange(len(top)) == j, 4.0, top)
        other = optimize.minimize(lambda p: -log_likelihood(p), start, tol=1e-2)
        assert -other.fun < found.log_marginal.value + 1e-3
