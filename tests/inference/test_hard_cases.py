"""Data that break GLMM software: the right answer, or the named cause."""

import json
import re

import numpy as np
import oracle
import pandas as pd
import pymc as pm
import pytest
from conftest import DATA
from pgmm.models import glmm
from scipy import optimize, stats

import pgmm

CASES = {case["name"]: case for case in json.loads((DATA / "hard/cases.json").read_text())}
STATUS = {
    "mle": "converged",
    "boundary": "boundary",
    "no_finite_mle": "diverged",
    "not_identified": "unidentified",
}
NAMED = {
    "zero_variance": "sd_g = 0",
    "nb_is_poisson": "alpha = inf",
    "complete_separation": "'beta[x]'",
    "constant_clusters": "'sd_g' diverges",
    "collinear_columns": "'beta[total]' is aliased",
    "singleton_bernoulli": "'sd_g' is not identified",
}
pytestmark = pytest.mark.filterwarnings("ignore:Dropped")


def declare(case):
    data = pd.read_csv(DATA / "hard" / case["file"], dtype={"g": str})
    return glmm(case["formula"], data, case["family"], case["link"])


@pytest.mark.parametrize("name", CASES)
def test_default_fit_is_right(name):
    case = CASES[name]
    model = declare(case)
    fit = pgmm.fit(model, reml=False)
    assert fit.status == STATUS[case["expect"]]
    assert NAMED[name] in " ".join(fit.messages) if name in NAMED else not fit.messages
    assert fit.log_marginal.value == pytest.approx(case["loglik"], abs=2e-4)
    if case["estimates"] is None:
        assert not np.isfinite(fit.estimates.to_stacked_array("all", [])).any()
        return
    for term, expected in case["estimates"].items():
        found, se = (float(x["beta"].sel(term=term.strip("()"))) for x in (fit.estimates, fit.se))
        if expected is None:
            assert np.isnan(found)
        else:
            assert found == pytest.approx(expected, abs=0.02 * case["se"][term])
            assert se == pytest.approx(case["se"][term], rel=5e-3)
    assert float(fit.estimates["sd_g"]) == pytest.approx(case["sigma"], rel=1e-3, abs=0)
    if case["dispersion"]:
        assert float(fit.estimates["alpha"]) == pytest.approx(float(case["dispersion"]), rel=1e-3)
    again = pgmm.log_marginal(model, at=fit.estimates)
    assert again.value == pytest.approx(case["loglik"], abs=2e-4)


@pytest.mark.parametrize("name", NAMED)
@pytest.mark.parametrize("method", [pgmm.Laplace(), pgmm.AGHQ(nodes=7), pgmm.GVA()], ids=repr)
def test_approximations_name_the_same_trouble(name, method):
    fit = pgmm.fit(declare(CASES[name]), method)
    assert fit.status == STATUS[CASES[name]["expect"]]
    assert NAMED[name] in " ".join(fit.messages)


@pytest.mark.parametrize("level", ["a", "c"])
@pytest.mark.parametrize(("family", "link"), [("poisson", "log"), ("bernoulli", "probit")])
def test_a_level_of_zeros_diverges_and_leaves_the_rest(rng, family, link, level):
    frame, _ = oracle.simulate(rng, family, link, [9] * 30, [0.3, 0.5], 0.8)
    frame["arm"] = np.tile(["a", "b", "c"], 90)
    frame.loc[frame["arm"] == level, "y"] = 0
    formula = "y ~ x + arm + (1 | g)"
    fit = pgmm.fit(glmm(formula, frame, family, link))
    rest = pgmm.fit(glmm(formula, frame[frame["arm"] != level], family, link))
    assert fit.status == "diverged"
    assert "'beta[arm[c]]'" in fit.messages[0]
    assert "'beta[x]'" not in fit.messages[0]
    assert float(fit.estimates["beta"].sel(term="arm[c]")) == (np.inf if level == "a" else -np.inf)
    assert fit.log_marginal.value == pytest.approx(rest.log_marginal.value, abs=2e-4)
    for table in ("estimates", "se"):
        ours, theirs = (getattr(f, table) for f in (fit, rest))
        assert ours["beta"].values[1] == pytest.approx(theirs["beta"].values[1], rel=1e-3)
        assert float(ours["sd_g"]) == pytest.approx(float(theirs["sd_g"]), rel=1e-3)


@pytest.mark.parametrize("rows", [1, 25])
def test_a_rare_level_of_zeros_in_a_large_data_set(rng, rows):
    frame, _ = oracle.simulate(rng, "bernoulli", "logit", [10] * 20000, [0.3, 0.5], 0.8)
    frame["rare"] = frame.index.isin(frame.index[frame["y"] == 0][:rows]) * 1.0
    fit = pgmm.fit(glmm("y ~ x + rare + (1 | g)", frame, "bernoulli"))
    assert fit.status == "diverged"
    assert np.isfinite(fit.estimates["beta"]).values.tolist() == [True, True, False]


@pytest.mark.parametrize("log_mean", [10, 14, 18])
def test_huge_counts_have_the_standard_errors_of_known_effects(rng, log_mean):
    u = rng.normal(size=50)
    frame = pd.DataFrame({"g": np.arange(2000) % 50})
    frame["y"] = rng.poisson(np.exp(log_mean + u[frame["g"]]))
    model = glmm("y ~ 1 + (1 | g)", frame, "poisson")
    fit, restricted = pgmm.fit(model, reml=False), pgmm.fit(model).summary().iloc[0]
    assert list(restricted[["se", "df"]]) == pytest.approx([stats.sem(u), 49], rel=2e-3)
    assert fit.status == "converged"
    assert float(fit.estimates["sd_g"]) == pytest.approx(u.std(), rel=1e-3)
    assert float(fit.se["beta"][0]) == pytest.approx(u.std() / np.sqrt(50), rel=2e-3)
    assert float(fit.se["sd_g"]) == pytest.approx(u.std() / 10, rel=2e-4)
    with pytest.raises(ValueError, match=r"'y' has counts up to.*32 bits"):
        pgmm.fit(glmm("y ~ 1 + (1 | g)", frame.assign(y=frame["y"] + 2**32), "poisson"))


@pytest.mark.parametrize("clusters", [60, 400])
def test_one_conflicting_response_keeps_the_sd_finite(clusters):
    y = np.repeat(np.arange(clusters) % 2, 5)
    y[0] = 1
    frame = pd.DataFrame({"g": np.arange(len(y)) // 5, "y": y})
    fit = pgmm.fit(glmm("y ~ 1 + (1 | g)", frame, "bernoulli"))
    # At an sd of hundreds the finest rule may fall short, which is the only failure allowed.
    assert fit.status == "converged" or "too abrupt" in " ".join(fit.messages)
    # By a trapezoid rule on the predictor's scale, with the normal tails in closed form.
    expected = {60: 99.75, 400: 664.9}[clusters]
    assert float(fit.estimates["sd_g"]) == pytest.approx(expected, rel=0.01)


def gaussian(rng, sizes, slope_sd=0.0):
    g = np.repeat(np.arange(len(sizes)), sizes)
    x = rng.normal(size=len(g))
    u, v = rng.normal(size=(2, len(sizes)))
    y = 1 + x + u[g] + slope_sd * v[g] * x + rng.normal(size=len(g))
    return pd.DataFrame({"g": g, "x": x, "y": y, "u": u[g]})


def test_gaussian_singletons_cannot_split_their_variance(rng):
    fit = pgmm.fit(glmm("y ~ x + (1 | g)", gaussian(rng, [1] * 80), "gaussian"))
    assert fit.status == "unidentified"
    assert np.isnan([fit.estimates["sd_g"], fit.estimates["sigma"]]).all()
    assert np.isfinite(fit.se["beta"]).all()


def test_a_correlation_of_one_is_a_boundary(rng):
    frame = gaussian(rng, [6] * 30)
    frame["x"] = np.tile(np.linspace(-1, 1, 6), 30)
    noise = np.tile([1, -1, 0, 0, -1, 1], 30) * np.repeat(rng.normal(size=30), 6)
    frame["y"] = frame["u"] * (1 - 0.5 * frame["x"]) + noise
    model = glmm("y ~ x + (1 + x | g)", frame, "gaussian")
    fit = pgmm.fit(model, reml=False)
    assert fit.status == "boundary"
    assert fit.estimates["corr_g"].values[0, 1] == -1
    assert "corr_g" in fit.messages[0]
    assert np.isfinite(fit.se["sd_g"]).all()
    assert pgmm.log_marginal(model, at=fit.estimates).value == pytest.approx(fit.log_marginal.value)


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_the_unit_of_a_gaussian_response_raises_no_alarm(rng, unit):
    frame = gaussian(rng, [5] * 30)

    def fit(y):
        with pm.Model() as model:
            u = pm.Normal("u", pm.Flat("a"), pm.HalfNormal("sd"), shape=30)
            mean = u[frame["g"].to_numpy()] + pm.Flat("b") * frame["x"].to_numpy()
            pm.Normal("y", mean, pm.HalfNormal("noise"), observed=y)
        return pgmm.fit(model)

    plain, scaled = fit(frame["y"]), fit(frame["y"] * unit)
    assert scaled.status == "converged"
    for name in ("a", "b", "sd", "noise"):
        assert float(scaled.estimates[name]) / unit == pytest.approx(
            float(plain.estimates[name]), rel=1e-4
        )


def test_parameters_that_only_enter_together_are_unidentified(rng):
    frame, _ = oracle.simulate(rng, "poisson", "log", [6] * 30, [0.3, 0.5], 0.8)
    with pm.Model() as model:
        u = pm.Normal("u", 0, pm.HalfNormal("sd"), shape=30)
        rate = pm.LogNormal("dose") * pm.math.exp(pm.Normal("a") + u[frame["g"].factorize()[0]])
        pm.Poisson("y", rate, observed=frame["y"])
    fit = pgmm.fit(model)
    assert fit.status == "unidentified"
    assert np.isnan([fit.estimates["a"], fit.estimates["dose"]]).all()
    assert np.isfinite(fit.se["sd"])


@pytest.mark.parametrize("kind", ["gamma", "inverse gamma", "beta"])
@pytest.mark.parametrize(
    ("pattern", "clusters"),
    [([1, 3, 2, 2], 20), ([0, 1, 1, 0], 50), ([5, 3, 2, 4], 200), ([2, 1, 2, 3], 3000)],
)
def test_frailty_without_variation_is_a_boundary(kind, pattern, clusters):
    y, g = np.tile(pattern, clusters), np.arange(4 * clusters) // 4
    with pm.Model() as model:
        kappa = pm.Gamma("kappa", 2, 1)
        if kind == "beta":
            mu = pm.Beta("mu", 1, 1)
            chance = pm.Beta("chance", mu * kappa, (1 - mu) * kappa, shape=clusters)
            pm.Binomial("y", 20, chance[g], observed=y)
            expected = stats.binom.logpmf(y, 20, y.mean() / 20).sum()
        else:
            family = pm.Gamma if kind == "gamma" else pm.InverseGamma
            frailty = family("frailty", kappa, kappa, shape=clusters)
            pm.Poisson("y", frailty[g] * pm.math.exp(pm.Normal("a")), observed=y)
            expected = stats.poisson.logpmf(y, y.mean()).sum()
    fit = pgmm.fit(model)
    assert (fit.status, float(fit.estimates["kappa"])) == ("boundary", np.inf)
    assert abs(fit.log_marginal.value - expected) < max(2e-4, fit.log_marginal.error)
    assert fit.log_marginal.error < 1e-5 * clusters


@pytest.mark.parametrize("link", ["logit", "probit", "cloglog"])
def test_clusters_that_are_all_alike_have_the_supremum_of_one_coin_each(link):
    g = np.arange(300) // 5
    fit = pgmm.fit(glmm("y ~ 1 + (1 | g)", {"y": 1 * (g < 20), "g": g}, "bernoulli", link))
    assert (fit.status, float(fit.estimates["sd_g"])) == ("diverged", np.inf)
    assert fit.log_marginal.value == pytest.approx(
        20 * np.log(1 / 3) + 40 * np.log(2 / 3), abs=1e-3
    )


@pytest.mark.parametrize(("seed", "link"), [(1201, "probit"), (2108, "cloglog")])
def test_a_maximum_at_a_huge_sd_is_no_divergence(seed, link):
    """No cluster's responses conflict, and yet the likelihood falls again beyond an sd of 20."""
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, rng.choice([2, 4, 12]), size=rng.choice([4, 10, 25]), endpoint=True)
    sd, beta = rng.choice([0, 0.3, 1, 2, 5]), rng.normal(size=2) * [1.5, 1]
    frame, formula = oracle.simulate(rng, "bernoulli", link, sizes, beta, sd, rng.choice(3))
    fit = pgmm.fit(glmm(formula, frame, "bernoulli", link))
    (a, b), sd = fit.estimates["beta"].values, float(fit.estimates["sd_g"])
    assert fit.status == "converged" and 15 < sd < 25
    eta = a + b * frame["x"].to_numpy()
    less, here, more = (
        oracle.log_marginal(frame, "bernoulli", link, k * eta, k * sd) for k in (0.7, 1, 1.5)
    )
    assert fit.log_marginal.value == pytest.approx(here, abs=2e-4)
    assert here > max(less, more)


def test_a_ridge_that_is_met_twice_ends_the_search():
    """A larger sd with larger coefficients fits these rows as well."""
    x = [0.161, -0.582, -0.246, -1.018, 0.391, 1.811, 0.279, 1.071, -1.688, 0.533, -0.034, -0.586]
    y, g = [0, 0, 1, 1, 0, 0, 0, 0, 1, 0, 0, 1, 0], [0, 1, 2, 3, 3, 4, 4, 5, 6, 7, 7, 8, 9]
    frame = pd.DataFrame({"g": g, "x": [*x, 0.41], "y": y})
    fit = pgmm.fit(glmm("y ~ x + (1 | g)", frame, "bernoulli"))
    assert fit.status in ("unidentified", "diverged")
    assert not np.isfinite(fit.estimates["sd_g"])


def test_a_higher_peak_at_zero_whose_coefficients_are_much_smaller():
    """A lower one lies at an sd of 2. At zero the model is a logistic regression."""
    x = np.array([
        1.495, -1.352, 1.119, -0.938, -0.276, -0.213, -0.338, -1.273, -0.023, 0.317, 0.609, 1.308,
        -1.098, 0.526, -0.601, 0.398, 0.421, -0.233, 0.246, -0.058, -0.158, 2.133, -0.951, -0.575,
        -0.644, 0.559, -0.157, 0.145, 1.487, -0.521, -0.679, 2.328, -1.641, -0.529, -2.506, -1.159,
        0.206,
    ])  # fmt: skip
    y = 1 * np.isin(np.arange(37), [0, 2, 11, 20, 21, 28, 29, 31])
    g = np.repeat(np.arange(25), [int(size) for size in "1121121212122112122121212"])
    fit = pgmm.fit(glmm("y ~ x + (1 | g)", {"g": g, "x": x, "y": y}, "bernoulli"))
    plain = optimize.minimize(
        lambda b: np.logaddexp(0, (1 - 2 * y) * (b[0] + b[1] * x)).sum(), [0, 0]
    )
    assert fit.estimates["sd_g"] == 0
    assert fit.log_marginal.value == pytest.approx(-plain.fun, abs=1e-6)


REDUNDANT = {
    "y ~ visit + us(0 + visit | id)": ("gaussian", "'sigma' is not.*dispersion='~ 0'"),
    "y ~ visit + cs(0 + visit | id) + (1 | row)": ("gaussian", "'sigma' is not identified"),
    "count ~ 1 + (1 | id) + (1 | same)": ("poisson", "'sd_(id|same)' is not identified"),
    "count ~ arm + (arm | id)": ("poisson", "is not identified"),
}


@pytest.mark.parametrize("formula", REDUNDANT)
def test_redundant_variances_are_named_whatever_the_responses(formula):
    (family, message), subject = REDUNDANT[formula], np.repeat(np.arange(40), 3)
    data = pd.DataFrame({"id": subject, "same": -subject, "arm": subject % 2, "row": range(120)})
    for rng in map(np.random.default_rng, range(6)):
        eta = rng.normal(size=40)[subject]
        data = data.assign(visit=[*"abc"] * 40, y=rng.normal(eta), count=rng.poisson(np.exp(eta)))
        fit = pgmm.fit(glmm(formula, data, family))
        assert fit.status == "unidentified"
        assert re.search(message, " ".join(fit.messages))
        assert np.isfinite(fit.se["beta"]).all()
