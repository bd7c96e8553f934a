"""The restricted likelihood, and the tests and means that rest on it.

``data/restricted.json`` holds the answers of lmerTest, pbkrtest and emmeans.
"""

import json
from functools import cache
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from pgmm.models import glmm, load
from scipy import optimize, special, stats

import pgmm

DATA = Path(__file__).parents[1] / "data"
R = json.loads((DATA / "restricted.json").read_text())
TRIAL = pd.read_csv(DATA / "unbalanced.csv")


@cache
def trial(fixed="arm * visit + x", reml=None, ddf=None):
    return pgmm.fit(glmm(f"y ~ {fixed} + (1 | site)", TRIAL, "gaussian"), reml=reml, ddf=ddf)


@cache
def counts(fixed="arm + visit + x", reml=None, method=None):
    return pgmm.fit(glmm(f"count ~ {fixed} + (1 | site)", TRIAL, "poisson"), method, reml=reml)


@cache
def sleep():
    data = load("sleepstudy").drop(index=np.arange(2, 75, 3))
    return pgmm.fit(glmm("reaction ~ days + (days | subject)", data, "gaussian"))


def fixed(table):
    return table[table["role"] == "fixed"]


def balanced(seed, clusters=8, size=5):
    rng, g = np.random.default_rng(seed), np.repeat(np.arange(clusters), size)
    y = 3 * rng.normal(size=clusters)[g] + 0.3 * rng.normal(size=len(g))
    return pd.DataFrame({"g": g, "arm": g % 2, "y": y})


@pytest.mark.parametrize(("fitted", "name"), [(trial, "unbalanced"), (sleep, "sleep")])
def test_a_gaussian_model_is_pbkrtests_and_on_request_lmertests(fitted, name):
    fit, theirs = fitted(), R[name]
    plain, inflated = fixed(fit.summary(ddf="satterthwaite")), fixed(fit.summary())
    assert fit.reml
    assert fit.log_restricted == pytest.approx(theirs["loglik"], abs=1e-5)
    assert list(fit.se["beta"].values) == list(inflated["se"])
    for table, prefix in [(plain, ""), (inflated, "kr_")]:
        assert list(table["estimate"]) == pytest.approx(theirs["beta"], rel=1e-4)
        assert list(table["se"]) == pytest.approx(theirs[prefix + "se"], rel=1e-4)
        assert list(table["df"]) == pytest.approx(theirs[prefix + "df"], rel=1e-3)
    for key, table in [
        ("type3", fit.anova(ddf="satterthwaite")),
        ("type2", fit.anova(2, ddf="satterthwaite")),
        ("kr_type3", fit.anova()),
    ]:
        assert list(table.index) == list(np.ravel(theirs[key]["term"]))
        for column in ("df", "den_df", "F"):
            assert list(table[column]) == pytest.approx(np.ravel(theirs[key][column]), rel=2e-3)


@settings(derandomize=True, max_examples=4, deadline=None, phases=[Phase.generate])
@given(st.integers(0, 99), st.sampled_from([4, 6, 10]))
def test_a_balanced_trial_has_the_t_test_of_its_cluster_means(seed, clusters):
    data = balanced(seed, clusters)
    means = data.groupby("g")["y"].mean()
    exact = stats.ttest_ind(means[1::2], means[::2])
    fit, null = (pgmm.fit(glmm(f"y ~ {x} + (1 | g)", data, "gaussian")) for x in ("arm", "1"))
    for table in (fit.summary(), fit.summary(True), fit.summary(ddf="satterthwaite")):
        found = table.loc["beta[arm]"]
        assert (found["df"], found["p"]) == pytest.approx((clusters - 2, exact.pvalue), rel=1e-3)
    ends = fit.confint("beta[arm]")[["lower", "upper"]].iloc[0]
    assert list(ends) == pytest.approx(exact.confidence_interval(), rel=1e-3)
    ratio = pgmm.likelihood_ratio(null, fit)
    assert ratio.pvalue == pytest.approx(exact.pvalue, rel=1e-3)
    assert ratio.pvalue_asymptotic == pytest.approx(stats.chi2.sf(ratio.statistic, 1))


def test_profiles_of_a_restricted_fit():
    data = balanced(0)
    fit, means = (
        pgmm.fit(glmm("y ~ arm + (1 | g)", data, "gaussian")),
        data.groupby("g")["y"].mean(),
    )
    found = fit.confint(["beta[arm]", "sigma"], method="profile")[["lower", "upper"]].to_numpy()
    assert found[0] == pytest.approx(
        stats.ttest_ind(means[1::2], means[::2]).confidence_interval(), rel=1e-3
    )
    ratios = (fit.estimates["sigma"].item() / found[1]) ** 2  # on 32 degrees of freedom
    assert 32 * (ratios - 1 - np.log(ratios)) == pytest.approx(
        [stats.chi2.ppf(0.95, 1)] * 2, abs=1e-2
    )


def poisson_log_likelihood(beta, sd):
    """By the trapezoid rule, for ``count ~ arm + (1 | site)``."""
    u, step = np.linspace(-7, 7, 401, retstep=True)
    eta = beta[0] + np.array([0, *beta[1:]])[TRIAL["site"] % 3][:, None] + sd * u
    rows = stats.poisson.logpmf(TRIAL["count"].to_numpy()[:, None], np.exp(eta))
    sites = np.add.reduceat(rows, np.unique(TRIAL["site"], return_index=True)[1])
    return special.logsumexp(sites + stats.norm.logpdf(u), axis=1, b=step).sum()


def test_cox_and_reids_adjustment_of_the_exact_likelihood():
    fit, default, plain = counts("arm", True), counts("arm"), counts("arm", False)
    sd, start, steps = (
        fit.estimates["sd_site"].item(),
        fit.estimates["beta"].values,
        np.eye(3) / 200,
    )

    def restricted(sd):
        beta = optimize.minimize(lambda b: -poisson_log_likelihood(b, sd), start).x

        def mixed(a, b):
            corners = [
                poisson_log_likelihood(beta + s * a + t * b, sd) for s in (1, -1) for t in (1, -1)
            ]
            return -np.dot([1, -1, -1, 1], corners) * 100**2

        information = np.array([[mixed(a, b) for a in steps] for b in steps])
        value = poisson_log_likelihood(beta, sd) - np.linalg.slogdet(information / 2 / np.pi)[1] / 2
        return value, beta, np.linalg.inv(information)

    (low, b0, v0), (top, beta, v), (high, b1, v1) = (restricted(sd + h) for h in (-0.01, 0, 0.01))
    w = -(0.01**2) / (low - 2 * top + high)
    variance = v.diagonal() + w * ((b1 - b0) / 0.02) ** 2
    df = 2 * v.diagonal() ** 2 / (w * ((v1 - v0).diagonal() / 0.02) ** 2)
    assert abs((high - low) / 0.02 * w) < 1e-3
    assert list(start) == pytest.approx(beta, abs=1e-3)
    for each in (fit, default):
        assert each.log_restricted == pytest.approx(top, abs=2e-3)
        table = fixed(each.summary(ddf="satterthwaite"))
        assert list(table["se"]) == pytest.approx(np.sqrt(variance), rel=3e-3)
        assert list(table["df"]) == pytest.approx(df, rel=0.03)
        assert (each.aic, each.log_marginal.value) == (plain.aic, plain.log_marginal.value)
    assert (fit.reml, default.reml, plain.reml) == (True, False, False)
    assert default.estimates.equals(plain.estimates)
    assert np.isinf(fixed(plain.summary())["df"]).all()


@pytest.mark.parametrize("method", [pgmm.Laplace(), pgmm.GVA(), pgmm.AGHQ(3), pgmm.PQL()], ids=repr)
def test_other_methods_have_nearly_the_same_errors(method):
    ours, exact = (fixed(counts("arm", None, each).summary()) for each in (method, None))
    assert list(ours["se"]) == pytest.approx(list(exact["se"]), rel=0.03)
    assert list(ours["df"]) == pytest.approx(list(exact["df"]), rel=0.15)


def test_a_model_by_hand_has_the_formulas_tests():
    x = np.column_stack([TRIAL["arm"] == "b", TRIAL["arm"] == "c"]).astype(float)
    with pm.Model() as model:
        u = pm.Normal("u", pm.Normal("mean"), pm.HalfNormal("sd"), shape=12)
        mu = u[TRIAL["site"].to_numpy() - 1] + x @ pm.Normal("arm", shape=2)
        pm.Normal("y", mu, pm.HalfNormal("sigma"), observed=TRIAL["y"])
    fit = pgmm.fit(model)
    assert fit.log_restricted == pytest.approx(trial("arm").log_restricted, abs=1e-6)
    assert list(fit.anova().index) == ["mean", "arm"]
    assert list(fit.anova().loc["arm"]) == pytest.approx(
        list(trial("arm").anova().iloc[0]), rel=1e-3
    )
    with pytest.raises(ValueError, match="need the terms of a formula"):
        fit.means("arm")


@pytest.mark.parametrize("kind", [2, 3])
def test_terms_do_not_depend_on_the_coding(kind):
    order = {"arm": ["c", "a", "b"], "visit": ["v3", "v2", "v1"]}
    data = TRIAL.assign(**{k: pd.Categorical(TRIAL[k], levels) for k, levels in order.items()})
    for terms in ("arm * visit", "C(arm, contr.sum) * C(visit, contr.helmert)"):
        other = pgmm.fit(glmm(f"y ~ {terms} + x + (1 | site)", data, "gaussian")).anova(kind)
        assert other.to_numpy() == pytest.approx(trial().anova(kind).to_numpy(), rel=1e-5)


def test_hypotheses_in_words_and_as_matrices_agree():
    fit = trial("arm")
    whole = fit.anova().to_numpy()
    for same in (
        "arm[b] = arm[c] = 0",
        ["beta[arm[b]]", "arm[c] == 0"],
        [[0, 1, 0], [0, 0, 1]],
        pd.DataFrame({"arm[b]": [1, 0], "beta[arm[c]]": [0, 1]}),
    ):
        assert fit.test(same).to_numpy() == pytest.approx(whole, rel=1e-3)
    assert fit.test("arm[b], arm[c], arm[b] - arm[c]")["df"].item() == 2
    row = fit.summary().loc["beta[arm[b]]"]
    assert fit.test(f"-2 * arm[b] = {-2 * row['upper']}")["p"].item() == pytest.approx(0.05)
    for bad, message in [
        ("dose = 0", "'dose' is not a coefficient"),
        ("arm[b] * arm[c] = 0", "not a linear equation"),
        ("__import__('os')", "not a linear equation"),
        ("arm[b] = 1, arm[b] = 2", "contradict"),
        ([[1, 0]], "a column for each of the 3"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit.test(bad)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("means", lambda fit: fit.means("arm")),
        ("means_by", lambda fit: fit.means("visit", by="arm", at={"x": 4})),
        ("pairs", lambda fit: fit.contrasts("arm")),
        ("pairs_by", lambda fit: fit.contrasts("visit", by="arm")),
        ("against", lambda fit: fit.contrasts("arm", against="b", adjust="sidak")),
    ],
)
def test_means_and_contrasts_are_those_of_emmeans(name, call):
    found, theirs = call(trial(ddf="satterthwaite")), R[name]
    pairs = {"mean": "emmean", "estimate": "estimate", "se": "SE", "df": "df", "p": "p.value"}
    pairs |= {"lower": "lower.CL", "upper": "upper.CL"}
    for column in found:
        assert list(found[column]) == pytest.approx(theirs[pairs[column]], rel=1e-3, abs=1e-4)
    for level in found.index.names:
        assert list(found.index.get_level_values(level)) == theirs[level]


def test_rates_are_those_of_emmeans_and_their_average_has_its_closed_form():
    fit, theirs = counts(reml=False), R["rates"]
    rates, differences = fit.means("arm"), fit.contrasts("arm", scale="response")
    for ours, other in [("mean", "rate"), ("se", "SE"), ("upper", "asymp.UCL")]:
        assert list(rates[ours]) == pytest.approx(theirs[other], rel=2e-3)
    assert list(differences["p"]) == pytest.approx(R["rate_pairs"]["p.value"], abs=2e-3)
    average = rates["mean"] * np.exp(fit.estimates["sd_site"].item() ** 2 / 2)
    assert list(fit.means("arm", cluster="population")["mean"]) == pytest.approx(list(average))
    ratio = fit.contrasts("arm", against="a", adjust="none", exponentiate=True).loc["b / a"]
    row = fit.summary(exponentiate=True).loc["beta[arm[b]]", ratio.index]
    assert list(ratio) == pytest.approx(list(row), rel=1e-6)


def test_an_empty_cell_is_nan_with_its_reason():
    data = TRIAL.query("not (arm == 'c' and visit == 'v3')")
    fit = pgmm.fit(glmm("y ~ arm * visit + (1 | site)", data, "gaussian"))
    with pytest.warns(match="do not determine 1 of the 3 rows, such as 'c'.*aliased"):
        assert list(fit.means("arm")["mean"].isna()) == [False, False, True]
    with pytest.warns(match="do not determine"):
        assert list(fit.contrasts("arm")["p"].isna()) == [False, True, True]
    assert list(fit.anova()["df"]) == [2, 2, 3]
    assert list(fit.anova(2)["df"]) == [2, 2, 3]
    assert fit.anova(2)["p"].notna().all()


@pytest.mark.parametrize(("response", "family"), [("y", "gaussian"), ("count", "poisson")])
def test_one_cluster_in_each_arm_gives_no_test_of_the_arms(response, family):
    fit = pgmm.fit(glmm(f"{response} ~ arm + x + (1 | site)", TRIAL.query("site < 4"), family))
    assert list(fit.anova()["p"].isna()) == [True, False]
    assert "more clusters than cluster-level coefficients" in " ".join(fit.messages)


def test_a_saved_fit_keeps_its_tests(tmp_path):
    for fit in (trial(), counts()):
        fit.save(tmp_path / "fit.nc")
        bare = pgmm.load(tmp_path / "fit.nc")
        assert (bare.reml, bare.log_restricted) == (fit.reml, fit.log_restricted)
        for table in (
            lambda x: x.summary(),
            lambda x: x.summary(True),
            lambda x: x.anova(2),
            lambda x: x.test("x = 1"),
            lambda x: x.effects(prob=0.8),
        ):
            pd.testing.assert_frame_equal(table(bare), table(fit))
    whole = pgmm.load(
        tmp_path / "fit.nc", glmm("count ~ arm + visit + x + (1 | site)", TRIAL, "poisson")
    )
    pd.testing.assert_frame_equal(whole.means("arm"), counts().means("arm"))


def test_ordinary_residuals_are_the_response_less_its_prediction():
    found = trial().residuals(kind="ordinary")
    assert list(found["residual"]) == pytest.approx(list(TRIAL["y"] - trial().predict()["mean"]))
    assert list(found["scaled"] * R["unbalanced"]["sigma"]) == pytest.approx(
        list(found["residual"]), rel=1e-4
    )
    with pytest.raises(ValueError, match="for a Gaussian response"):
        counts().residuals(kind="ordinary")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: counts().summary(ddf="kenward-roger"), "linear Gaussian"),
        (lambda: trial("arm", False).anova(ddf="kenward-roger"), "reml=True"),
        (lambda: counts("arm", True, pgmm.PQL()), "no likelihood to restrict"),
        (lambda: trial().anova(1), "type must be"),
        (lambda: trial().means("site"), "no variable of the formula"),
        (lambda: trial().means("arm", at={"visit": "v9"}), "must be among"),
        (lambda: trial().contrasts("x"), "several with at="),
        (lambda: trial().contrasts("arm", against="z"), "must be a level"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_r2_has_nakagawas_formulas():
    for fit in (trial("x"), counts("x")):
        intercept, slope = fit.estimates["beta"].values
        between = fit.estimates["sd_site"].item() ** 2
        mean = np.exp(intercept + slope * TRIAL["x"] + between / 2).mean()
        residual = fit.estimates["sigma"].item() ** 2 if fit.reml else np.log1p(1 / mean)
        parts = np.cumsum([slope**2 * TRIAL["x"].var(), between, residual])
        assert [fit.r2.marginal, fit.r2.conditional] == pytest.approx(parts[:2] / parts[2])


def test_the_figures_show_the_tables():
    def lines(collection):
        figure = collection.viz["figure"].item()
        plt.close(figure)
        return [np.array(each.get_segments()) for each in figure.axes[0].collections]

    (shown,) = lines(pgmm.plots.parameters(counts(), exponentiate=True))
    table = fixed(counts().summary(exponentiate=True)).iloc[1:]
    assert shown[:, :, 0] == pytest.approx(table[["lower", "upper"]].to_numpy())
    shown = np.concatenate(lines(pgmm.plots.means(trial(), "visit", by="arm")))
    table = trial().means("visit", by="arm")
    assert shown[:, :, 1] == pytest.approx(table[["lower", "upper"]].to_numpy())


def test_a_perfect_correlation_does_not_pass_for_many_degrees_of_freedom():
    """The slopes predict the intercepts exactly, but only given the arms of these six clusters."""
    g, x = np.repeat(np.arange(6), 20), np.tile(np.linspace(-1.7, 1.7, 20), 6)
    slopes = np.array([-0.5, 0.1, -0.3, 0.5, 0, 0.3])
    y = (1.5 * slopes - 0.7 * (np.arange(6) % 2))[g] + slopes[g] * x + np.tile([1, -1, -1, 1], 30)
    data = pd.DataFrame({"g": g, "x": x, "arm": g % 2, "y": y})
    fit = pgmm.fit(glmm("y ~ arm + x + (x | g)", data, "gaussian"))
    assert fit.status == "boundary"
    assert fit.summary().loc["beta[arm]", "df"] < 6


def test_a_ridge_among_the_variances_leaves_the_exact_test():
    data = TRIAL.assign(row=range(len(TRIAL)))
    found = pgmm.fit(glmm("y ~ x + (1 | row)", data, "gaussian"))
    exact = stats.linregress(TRIAL["x"], TRIAL["y"])
    assert (found.status, found.reml) == ("unidentified", True)
    assert list(found.summary().loc["beta[x]", ["se", "df", "p"]]) == pytest.approx(
        [exact.stderr, len(TRIAL) - 2, exact.pvalue], rel=1e-3
    )


def test_a_bent_ridge_leaves_the_weighted_mean_and_its_error():
    y = np.random.default_rng(3).normal(size=(9, 6))
    data = {"y": y.ravel(), "t": np.tile(list("abcdef"), 9), "g": np.repeat(np.arange(9), 6)}
    found = pgmm.fit(glmm("y ~ 1 + diag(0 + t | g)", data, "gaussian"), ddf="satterthwaite")
    found = found.summary().iloc[0]
    variances = y.var(axis=0, ddof=1)
    for _ in range(200):  # the restricted likelihood's fixed point
        error = 1 / np.sum(9 / variances)
        mean = error * np.sum(y / variances)
        variances = ((y - mean) ** 2).mean(axis=0) + error
    assert [found["estimate"], found["se"]] == pytest.approx([mean, np.sqrt(error)], rel=1e-3)


def test_coefficients_in_the_mean_of_an_effect_are_restricted_too():
    arms = np.eye(3)[np.arange(1, 13) % 3][:, 1:]
    with pm.Model() as model:
        mean = pm.Normal("mean") + arms @ pm.Normal("arm", shape=2)
        u = pm.Normal("u", mean, pm.HalfNormal("sd"))
        pm.Poisson("count", pm.math.exp(u[TRIAL["site"].to_numpy() - 1]), observed=TRIAL["count"])
    ours, theirs = (fixed(x.summary())[["se", "df"]] for x in (pgmm.fit(model), counts("arm")))
    assert ours.to_numpy() == pytest.approx(theirs.to_numpy(), rel=5e-3)


def test_a_separated_level_has_no_mean_and_leaves_the_others_their_tests():
    data = TRIAL.assign(count=TRIAL["count"] * (TRIAL["visit"] != "v3"))
    fit, rest = (
        pgmm.fit(glmm("count ~ arm + visit + (1 | site)", rows, "poisson"))
        for rows in (data, data.query("visit != 'v3'"))
    )
    assert list(fit.anova().loc["arm"]) == pytest.approx(list(rest.anova().loc["arm"]), rel=5e-3)
    with pytest.warns(match="do not determine 1 of the 3.*Separation"):
        assert list(fit.means("visit")["mean"].isna()) == [False, False, True]
