"""Summaries, intervals and tests after a fit.

Stored values are from lme4 2.0.6 (``REML = FALSE``) and glmmTMB 1.1.14.
"""

from functools import cache

import declarations
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pgmm.models import glmm, load
from scipy import optimize, special, stats

import pgmm
from pgmm.results.facts import Support

CBPP = "cbind(incidence, size - incidence) ~ period + (1 | herd)"


@cache
def cbpp():
    return pgmm.fit(glmm(CBPP, load("cbpp"), "binomial"), pgmm.Laplace(), reml=False)


@cache
def sleep(terms):
    return pgmm.fit(glmm(f"reaction ~ {terms}", load("sleepstudy"), "gaussian"), reml=False)


def one_way(sd, seed, m=12, n=6):
    rng, g = np.random.default_rng(seed), np.repeat(np.arange(m), n)
    return pd.DataFrame({"g": g, "y": sd * rng.normal(size=m)[g] + rng.normal(size=m * n)})


def test_summary_agrees_with_glmmtmb():
    fit = cbpp()
    fixed = fit.summary().query("role == 'fixed'")
    assert (fit.aic, fit.bic) == pytest.approx((194.05256, 204.17932), abs=1e-4)
    assert list(fixed["z"]) == pytest.approx([-6.01592, -3.23612, -3.45542, -3.69719], abs=1e-4)
    assert list(fixed["p"]) == pytest.approx([1.78872e-9, 1.21166e-3, 5.4943e-4, 2.18e-4], rel=1e-3)
    assert fit.icc["u_herd"] == pytest.approx(0.642262**2 / (0.642262**2 + np.pi**2 / 3), abs=1e-5)
    for part in ("194.05, 204.18", "15 levels of 1 to 4 rows", "converged", "integration error"):
        assert part in str(fit)


def test_icc_is_given_only_where_it_is_one_number():
    assert sleep("days + (1 | subject)").icc["u_subject"] == pytest.approx(
        1296.87005 / (1296.87005 + 954.52783), abs=1e-5
    )
    assert sleep("days + (days | subject)").icc == {}


def test_robust_errors_are_glmmtmbs_with_the_small_sample_factor():
    theirs = np.array([0.28623963, 0.45431437, 0.51321436, 0.36181706])
    ours = np.sqrt(np.diag(cbpp().cov(robust=True)))[:4]
    assert ours == pytest.approx(theirs * np.sqrt(15 / 14), rel=1e-4)


def test_wald_and_profile_intervals_agree_with_glmmtmb():
    fit = cbpp()
    wald, profile = (fit.confint(method=how)[["lower", "upper"]] for how in ("wald", "profile"))
    assert list(wald.loc["sd_herd"]) == pytest.approx([0.37244322, 1.10755154], abs=1e-4)
    assert list(profile.loc["sd_herd"]) == pytest.approx(np.exp([-1.06105, 0.095258]), abs=1e-4)
    assert list(profile.iloc[3]) == pytest.approx([-2.5007488, -0.80075813], abs=1e-4)
    assert list(fit.confint()["method"]) == ["wald"] * 4 + ["profile"]


def test_profiles_of_a_covariance_matrix_agree_with_lme4():
    found = sleep("days + (days | subject)").confint(["sd_subject", "corr_subject", "sigma"])
    theirs = [[14.38147, 37.71595], [3.80116, 8.75339], [-0.4815, 0.68499], [22.89827, 28.858]]
    assert found[["lower", "upper"]].to_numpy() == pytest.approx(np.array(theirs), abs=5e-4)


@pytest.mark.parametrize(("sd", "seed", "status"), [(0, 2, "boundary"), (0.3, 3, "converged")])
def test_profile_is_right_at_zero(sd, seed, status):
    data = one_way(sd, seed)
    y = data["y"].to_numpy().reshape(12, 6)

    def profile(sd):
        def loss(sigma):
            cov = sigma**2 * np.eye(6) + sd**2
            return -stats.multivariate_normal(np.full(6, y.mean()), cov).logpdf(y).sum()

        return -optimize.minimize_scalar(loss, bounds=(0.2, 3)).fun

    fit = pgmm.fit(glmm("y ~ 1 + (1 | g)", data, "gaussian"), reml=False)
    level = fit.log_marginal.value - stats.chi2.ppf(0.95, 1) / 2
    found = fit.confint("sd_g").iloc[0]
    assert fit.status == status
    assert profile(0) > level
    assert found["lower"] == 0
    upper = optimize.brentq(lambda sd: profile(sd) - level, found["estimate"], 3)
    assert found["upper"] == pytest.approx(upper, abs=1e-4)
    assert ("on the boundary" in str(fit)) == (status == "boundary")


def test_a_profile_is_followed_toward_a_slope_without_variance():
    """The fit is singular, and searches stall as the slope's sd nears zero."""
    rng = np.random.default_rng(157)
    x = rng.normal(size=(8, 6))
    y = rng.normal(0, 1.5, (8, 1)) + rng.normal(0, 0.5, (8, 1)) * x + rng.normal(size=(8, 6))
    design = np.stack([np.ones_like(x), x], axis=-1)

    def loss(free, slope_sd):
        intercept, slope, sigma, sd, angle = free
        root = np.array([[sd, 0], [slope_sd * np.cos(angle), slope_sd * np.sin(angle)]])
        cov = design @ root @ root.T @ design.mT + sigma**2 * np.eye(6)
        errors = (y - intercept - slope * x)[..., None]
        squares = errors.mT @ np.linalg.solve(cov, errors)
        return (np.linalg.slogdet(2 * np.pi * cov)[1].sum() + squares.sum()) / 2

    data = pd.DataFrame({"g": np.repeat(range(8), 6), "x": x.ravel(), "y": y.ravel()})
    fit = pgmm.fit(glmm("y ~ x + (x | g)", data, "gaussian"), reml=False)
    lower = fit.confint("sd_g[x]")["lower"].item()
    least = optimize.minimize(loss, [0, 0, 1, 1, 1.5], args=(lower,)).fun
    assert 2 * (fit.log_marginal.value + least) == pytest.approx(stats.chi2.ppf(0.95, 1), abs=0.01)


def test_profile_of_a_deterministic_is_that_of_its_parameter():
    found = pgmm.fit(declarations.deterministic_wrappers()).confint(prob=0.5)
    variance = found.loc["sigma", ["lower", "upper"]].to_numpy(float) ** 2
    icc = variance / (variance + np.pi**2 / 3)
    assert list(found.loc["icc", ["lower", "upper"]]) == pytest.approx(icc, abs=1e-4)


def test_bootstrap_of_a_mean_has_its_normal_quantiles():
    fit = pgmm.fit(glmm("y ~ 1 + (1 | g)", one_way(1, 0), "gaussian"))
    found = fit.confint("beta", method="bootstrap", prob=0.8, replicates=200, random_seed=0)
    sd = np.sqrt(float(fit.estimates["sd_g"] ** 2 + fit.estimates["sigma"] ** 2 / 6) / 12)
    ends = (found[["lower", "upper"]].to_numpy() - found[["estimate"]].to_numpy()) / sd
    assert ends.ravel() == pytest.approx(
        [-1.2816, 1.2816], abs=3 * 0.121
    )  # three Monte Carlo errors


def test_likelihood_ratio_agrees_with_lme4_and_knows_a_boundary():
    small, middle = sleep("days + (1 | subject)"), sleep("days + (days || subject)")
    large = sleep("days + (days | subject)")
    inside, slope = pgmm.likelihood_ratio(large, middle), pgmm.likelihood_ratio(small, middle)
    assert (inside.statistic, inside.pvalue) == pytest.approx((0.06391, 0.80042), abs=1e-4)
    assert slope.pvalue == pytest.approx(8.7822e-11 / 2, rel=1e-3)
    both = pgmm.likelihood_ratio(small, large)
    assert both.pvalue == pytest.approx(stats.chi2.sf(42.1393, [1, 2]).mean(), rel=1e-3)


@pytest.mark.parametrize(
    ("terms", "change", "message"),
    [
        ("1", lambda data: data.iloc[1:], "different rows"),
        ("1", lambda data: data.assign(reaction=data["reaction"] + 1), "rows or responses"),
        (
            "other + I(other**2)",
            lambda data: data.assign(other=data["days"] ** 0.9),
            "special case",
        ),
    ],
)
def test_likelihood_ratio_refuses(terms, change, message):
    other = glmm(f"reaction ~ {terms} + (1 | subject)", change(load("sleepstudy")), "gaussian")
    with pytest.raises(ValueError, match=message):
        pgmm.likelihood_ratio(sleep("days + (1 | subject)"), pgmm.fit(other))


def test_quasi_likelihood_is_neither_profiled_nor_tested():
    fit = pgmm.fit(glmm(CBPP, load("cbpp"), "binomial"), pgmm.PQL())
    assert "not a maximum" in str(fit)
    with pytest.raises(ValueError, match="no likelihood"):
        fit.confint()
    with pytest.raises(ValueError, match="cannot answer"):
        pgmm.likelihood_ratio(fit, cbpp())


def test_effects_agree_with_glmmtmb():
    found = cbpp().effects().loc["u_herd"].loc[[1, 2, 3]]
    assert list(found["mean"]) == pytest.approx([0.5900202, -0.29889724, 0.40625569], abs=1e-5)
    assert list(found["sd"]) == pytest.approx([0.39392217, 0.39312388, 0.34509042], abs=1e-4)


def test_intervals_for_a_gaussian_intercept_have_their_closed_forms():
    fit = pgmm.fit(glmm("y ~ 1 + (1 | g)", one_way(1, 0), "gaussian"))
    between, within = float(fit.estimates["sd_g"]) ** 2, float(fit.estimates["sigma"]) ** 2 / 6
    naive = 1 / (1 / between + 1 / within)
    variances = {"naive": naive, "adjusted": naive + between / 12, "mixture": within + between / 12}
    for kind, variance in variances.items():
        found = fit.effects(kind, 0.8)
        assert list(found["upper"] - found["mean"]) == pytest.approx(
            [stats.norm.ppf(0.9) * np.sqrt(variance)] * 12, rel=1e-5
        )


def test_mixture_interval_is_the_quantile_of_its_mixture():
    fit = pgmm.fit(declarations.centred())
    b0, b1, sigma = (float(fit.estimates[name]) for name in ("beta0", "beta1", "sigma"))
    found = fit.effects("mixture", 0.9).iloc[0]

    def covered(u):
        p = special.expit(b0 + b1 * declarations.X[:5] + u)
        sd = np.sqrt(1 / np.sum(p * (1 - p)) + sigma**2 / 12)
        return 2 * stats.norm.cdf((found["upper"] - found["mean"]) / sd) - 1

    assert stats.norm(0, sigma).expect(covered, lb=-9, ub=9) == pytest.approx(0.9, abs=5e-4)


def test_non_centred_effects_are_on_the_users_scale():
    ours = pgmm.fit(declarations.deterministic_wrappers()).effects().loc["u"]
    assert list(ours.index) == declarations.LABELS
    assert ours.to_numpy() == pytest.approx(
        pgmm.fit(declarations.centred()).effects().to_numpy(), abs=1e-3
    )


def test_special_intervals_refuse_other_models():
    data = one_way(1, 0).assign(arm=lambda d: d["g"] % 2, hit=lambda d: d["y"] > 0)
    for model, kind, message in [
        (glmm("y ~ arm + (1 | g)", data, "gaussian"), "adjusted", "cluster-level"),
        (glmm("hit ~ 1 + (1 | g)", data, "bernoulli", "probit"), "mixture", "canonical"),
        (declarations.mean_inside(), "adjusted", "mean of zero"),
    ]:
        with pytest.raises(pgmm.StructureError, match=message):
            pgmm.fit(model).effects(kind)
    with pytest.raises(pgmm.StructureError, match="single random intercept"):
        sleep("days + (days | subject)").effects("adjusted")


def test_a_diverged_fit_shows_no_ordinary_numbers():
    data = one_way(1, 0).assign(y=lambda d: d["g"] % 2)
    fit = pgmm.fit(glmm("y ~ 1 + (1 | g)", data, "bernoulli"))
    assert "no finite estimate" in str(fit)
    assert fit.effects().isna().all(axis=None)
    with pytest.raises(ValueError, match="diverged"):
        fit.predict()


def test_labels_stay_text_in_html():
    data = one_way(1, 0).assign(kind=["<b>", "<script>"] * 36)
    page = pgmm.fit(glmm("y ~ kind + (1 | g)", data, "gaussian"))._repr_html_()
    assert "&lt;script&gt;" in page
    assert "<script>" not in page


def test_a_fit_ignores_later_changes_of_the_data():
    model = declarations.data_containers()
    before, after = pgmm.fit(model), pgmm.fit(model)

    def results(fit):
        tables = fit.predict(), fit.residuals(5, random_seed=0), fit.confint(), fit.effects()
        return [str(fit), *(table.round(5).to_csv() for table in tables)]

    expected = results(before)
    pm.set_data({"x": np.zeros(3), "group": [0, 1, 2], "y_data": [0, 1, 0]}, model=model)
    assert results(after) == expected


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.sampled_from([(0, np.inf), (-1, 1), (-np.inf, 2), (-np.inf, np.inf)]), st.floats(-9, 9))
def test_a_support_maps_to_the_line_and_back(ends, h):
    support = Support(*ends)
    x = support.back(h)
    assert ends[0] < x < ends[1]
    assert support.free(x) == pytest.approx(h, abs=1e-9)
    rise = support.back(h + 1e-4) - support.back(h - 1e-4)
    assert support.slope(x) * rise == pytest.approx(2e-4, rel=1e-5)
