"""Families, zeros, dispersion, weights and covariances, against SciPy and stored R fits."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from pgmm.models import glmm
from scipy import special, stats

import pgmm
from pgmm.inference.simulate import Simulator
from pgmm.structure.parameter_values import encode
from pgmm.structure.pymc.distributions import PositiveCount
from pgmm.structure.reading import read
from pgmm.structure.responses.response import is_mean_parameter, responses

FOLDER = Path(__file__).parents[1] / "data"
R = json.loads((FOLDER / "families.json").read_text())
VISITS = pd.read_csv(FOLDER / "visits.csv")
DATA = pd.read_csv(FOLDER / "families.csv").assign(
    size=lambda d: np.exp(d.y),
    amount=lambda d: np.exp(d.y) * (d["count"] > 0),
    event=lambda d: d.b == "u",
    rating=lambda d: np.minimum(d["count"], 2),
)
ETA = (0.9 + 0.2 * DATA.x).to_numpy()
MU, P, ZERO = np.exp(ETA), special.expit(ETA), special.expit(-1 + 0.5 * DATA.z.to_numpy())
SPREAD, W = np.exp(0.4 + 0.2 * DATA.z.to_numpy()), DATA.w.to_numpy()
BY_Z, ZEROS = {"dispersion": "~ z"}, {"zero": "~ z"}
PRECISE = {"weights": "w", "weights_are": "precision"}
NB2, GAMMA = stats.nbinom(1.5, 1.5 / (1.5 + MU)), stats.gamma(1.5, scale=MU / 1.5)


def plain(dist, y):
    return (dist.logpmf if hasattr(dist.dist, "pmf") else dist.logpdf)(y), dist.mean()


def inflated(dist, y):
    return np.log(ZERO * (y == 0) + (1 - ZERO) * dist.pmf(y)), (1 - ZERO) * dist.mean()


def hurdle(dist, y):
    density, mean = plain(dist, np.where(y == 0, 1, y))
    share = (1 - ZERO) / dist.sf(0)
    return np.where(y == 0, np.log(ZERO), np.log(share) + density), share * mean


def censored(dist, y):
    return np.where(DATA.event, dist.logpdf(y), dist.logsf(y)), dist.mean()


def categories(p):
    return np.log(p[np.arange(len(p)), DATA.rating]), p


def cumulative(dist):
    return categories(np.diff(dist.cdf(np.array([-np.inf, 0, 1.2, np.inf]) - ETA[:, None])))


def per_trial(pair):
    return pair[0], pair[1] / W


CASES = {
    "nb1": ("count", {}, plain(stats.nbinom(MU / 1.5, 1 / 2.5), DATA["count"])),
    "nb2 dispersion": (
        "count",
        BY_Z,
        plain(stats.nbinom(SPREAD, SPREAD / (SPREAD + MU)), DATA["count"]),
    ),
    "nb2 zero": ("count", ZEROS, inflated(NB2, DATA["count"])),
    "zip zero": ("count", ZEROS, inflated(stats.poisson(MU), DATA["count"])),
    "hurdle_poisson": ("count", ZEROS, hurdle(stats.poisson(MU), DATA["count"])),
    "hurdle_nb2": ("count", ZEROS, hurdle(NB2, DATA["count"])),
    "hurdle_gamma": ("amount", ZEROS, hurdle(GAMMA, DATA.amount)),
    "binomial zero": ("cbind(k, w - k)", ZEROS, per_trial(inflated(stats.binom(W, P), DATA.k))),
    "binomial trials": ("k / w", {"weights": "w"}, per_trial(plain(stats.binom(W, P), DATA.k))),
    "betabinomial": (
        "cbind(k, w - k)",
        {},
        per_trial(plain(stats.betabinom(W, 4 * P, 4 - 4 * P), DATA.k)),
    ),
    "beta": ("share", BY_Z, plain(stats.beta(P * SPREAD, (1 - P) * SPREAD), DATA.share)),
    "lognormal": ("size", {}, plain(stats.lognorm(0.8, scale=MU), DATA["size"])),
    "student": ("y", PRECISE, plain(stats.t(5, ETA, 0.8 / np.sqrt(W)), DATA.y)),
    "weibull": ("Surv(size, event)", {}, censored(stats.weibull_min(1.5, scale=MU), DATA["size"])),
    "gaussian log": ("y", {"link": "log"}, plain(stats.norm(MU, 0.8), DATA.y)),
    "gamma identity": (
        "size",
        {"link": "identity"},
        plain(stats.gamma(1.5, scale=ETA / 1.5), DATA["size"]),
    ),
    "Gamma precision": (
        "size",
        PRECISE,
        plain(stats.gamma(1.5 * W, scale=1 / (ETA * 1.5 * W)), DATA["size"]),
    ),
    "ordinal probit": ("rating", {"link": "probit"}, cumulative(stats.norm)),
    "ordinal cloglog": ("rating", {"link": "cloglog"}, cumulative(stats.gumbel_l)),
    "categorical": ("rating", {}, categories(special.softmax(np.outer(ETA, [0, 1, -1]), axis=1))),
}
VALUES = {"beta": [0.9, 0.2], "beta_zero": [-1, 0.5], "beta_dispersion": [0.4, 0.2], "sd_g": 1}
VALUES |= {"alpha": 1.5, "phi": 4, "sigma": 0.8, "nu": 5, "cutpoints": [-0.9, 0.3]}


@pytest.mark.parametrize("case", CASES)
def test_each_family_has_its_density_and_mean_and_draws(case):
    (response, options, (density, mean)), family = CASES[case], case.split()[0]
    structure = read(glmm(f"{response} ~ x", DATA, family, **options))
    own = {"ordinal": {"beta": [0.2]}, "categorical": {"beta": [[0.9, 0.2], [-0.9, -0.2]]}}
    values = VALUES | own.get(family, {})
    theta = encode(structure, {name: values[name] for name in structure.parameters.shapes})
    assert structure.log_joint(theta, np.zeros(0)) == pytest.approx(density.sum(), rel=1e-11)
    ((name, found),) = responses(structure).items()
    np.testing.assert_allclose(structure.evaluate(structure.tracer()(found.mean), theta), mean)
    if family not in ("ordinal", "categorical"):
        np.testing.assert_allclose(
            structure.evaluate(structure.tracer()(found.predictor), theta), ETA
        )
    if family != "weibull":  # whose draws are censored
        simulator, rng = Simulator(structure), np.random.default_rng(0)
        draws = np.array([simulator(theta, rng).responses[name] for _ in range(20)])
        expected = mean @ np.arange(3) if mean.ndim == 2 else mean * (W if "k" in response else 1)
        assert abs((draws - expected).mean()) < 4 * (draws - expected).std() / draws.size**0.5


@pytest.mark.parametrize(("mu", "alpha"), [(1e-9, None), (2, None), (0.3, 0.5), (4, 2)])
def test_counts_above_zero_are_drawn_exactly(mu, alpha):
    draws = pm.draw(PositiveCount.dist(mu, alpha, size=20_000), random_seed=1, mode="FAST_COMPILE")
    dist = stats.poisson(mu) if alpha is None else stats.nbinom(alpha, alpha / (alpha + mu))
    expected = dist.pmf(np.arange(1, 8)) / dist.sf(0)
    assert np.bincount(draws, minlength=8)[:8] / 20_000 == pytest.approx([0, *expected], abs=0.012)


def test_a_simulated_survival_study_is_censored_as_the_real_one_was():
    data = DATA.assign(time=np.minimum(DATA["size"], 3), event=DATA["size"] < 3)
    limit = glmm("Surv(time, event) ~ x", data, "weibull")["limit"].get_value()
    assert set(limit) == {3}


@pytest.mark.parametrize(
    ("name", "formula", "family", "options"),
    [
        ("zinb", "count ~ x + (1 | g)", "nbinom2", ZEROS),
        ("beta", "share ~ x + (1 | g)", "beta_family()", BY_Z),
        ("dispersion", "y ~ x + (1 | g)", "gaussian", BY_Z),
        ("precision", "y ~ x + (1 | g)", "gaussian", PRECISE),
    ],
)
def test_laplace_matches_r(name, formula, family, options):
    fit = pgmm.fit(glmm(formula, DATA, family, **options), pgmm.Laplace(), reml=False)
    assert fit.log_marginal.value == pytest.approx(R[name]["loglik"], abs=1e-5)
    assert fit.estimates["beta"].values == pytest.approx(R[name]["beta"], abs=1e-4)
    assert fit.se["beta"].values == pytest.approx(R[name]["se"], rel=2e-3)
    for option, key in (("zero", "zi"), ("dispersion", "disp")):
        if option in options:
            assert fit.estimates[f"beta_{option}"].values == pytest.approx(R[name][key], abs=1e-3)


@pytest.mark.parametrize("kind", ["us", "cs", "homcs", "ar1", "hetar1", "diag"])
def test_repeated_measures_with_dropout_match_gls(kind):
    formula = f"y ~ arm * time + {kind}(0 + factor(time) | id)"
    fit = pgmm.fit(glmm(formula, VISITS, "gaussian", dispersion="~ 0"), ddf="satterthwaite")
    assert fit.status == "converged"
    assert fit.log_marginal.value == pytest.approx(R[kind]["ml"]["loglik"], abs=1e-6)
    assert fit.log_restricted == pytest.approx(R[kind]["reml"]["loglik"], abs=1e-6)
    assert fit.estimates["beta"].values == pytest.approx(R[kind]["reml"]["beta"], abs=1e-4)
    assert fit.se["beta"].values == pytest.approx(R[kind]["reml"]["se"], rel=1e-3)


def test_a_model_without_random_terms_is_least_squares():
    fit, line = pgmm.fit(glmm("y ~ x", DATA, "gaussian")), stats.linregress(DATA.x, DATA.y)
    row = fit.summary().loc["beta[x]"]
    assert list(row[["estimate", "se", "df"]]) == pytest.approx(
        [line.slope, line.stderr, 238], rel=1e-5
    )
    assert fit.effects().empty


def test_a_weighted_potential_is_the_response_of_the_same_formula():
    with pm.Model() as by_hand:
        beta, u = pm.Normal("beta", shape=2), pm.Normal("u_g", 0, pm.HalfNormal("sd_g"), shape=30)
        mu = pm.math.exp(beta[0] + beta[1] * DATA.x.to_numpy() + u[DATA.g.to_numpy() - 1])
        pm.Potential("count", W * pm.logp(pm.Poisson.dist(mu), DATA["count"].to_numpy()))
    for model in by_hand, glmm("count ~ x + (1 | g)", DATA, "poisson", weights="w"):
        structure = read(model)
        found, theta = (
            responses(structure)["count"],
            encode(structure, {"beta": [0.9, 0.2], "sd_g": 1}),
        )
        assert (found.family, found.rows) == ("poisson", W.sum())
        assert found.values.tolist() == DATA["count"].tolist()
        eta = structure.evaluate(structure.tracer()(found.predictor), theta, np.zeros(30))
        np.testing.assert_allclose(eta, ETA)


def test_only_the_means_coefficients_move_the_location():
    structure = read(glmm("count ~ x + (1 | g)", DATA, "nb1", zero="~ z", dispersion="~ z"))
    found = structure.parameters.split(structure.is_coefficient & is_mean_parameter(structure))
    assert [name for name, mask in found.items() if mask.any()] == ["beta"]


def test_a_copy_predicts_and_an_incomplete_row_gives_nan():
    model = glmm("y ~ a + x + (1 | g)", DATA, "gaussian")
    fit = pgmm.fit(model.copy().copy())
    new = DATA[["a", "x", "g"]].head(4).assign(mean=7)
    new.loc[1, "x"], new.loc[2, "g"] = np.nan, np.nan
    found = fit.predict(new)
    assert found["mean"].isna().tolist() == [False, True, True, False]
    assert list(found["mean"][[0, 3]]) == pytest.approx(
        list(pgmm.fit(model).predict()["mean"][[0, 3]])
    )
    pd.testing.assert_frame_equal(found.iloc[:, 4:], new.rename(columns={"mean": "mean_data"}))
    assert fit.predict(new, cluster="zero")["mean"].isna().sum() == 1
    assert fit.predict(new.assign(a=None))["mean"].isna().all()


@pytest.mark.parametrize(
    ("formula", "family", "options", "message"),
    [
        ("y ~ x", "gaussian", {"weights": "w"}, "ambiguous.*weights_are='precision'"),
        ("count ~ x", "poisson", PRECISE, "can only be frequencies"),
        ("share ~ x", "binomial", {"weights": "w"}, "whole number divided by its weight"),
        ("y ~ x", "gaussian", ZEROS, "takes no zero="),
        ("count ~ x", "poisson", BY_Z, "no dispersion"),
        ("count ~ x", "poisson", {"zero": "count ~ z"}, "nothing on its left"),
        ("amount ~ x", "gamma", {}, "zeros need a hurdle"),
        ("size ~ x", "beta", {}, "must be below 1"),
        ("Surv(size, w) ~ x", "weibull", {}, "event that is 0 or 1"),
        ("count ~ x", "nb2", {"dispersion": "~ 0"}, "is for the gaussian family"),
        ("y ~ x + (1 | g)", "gaussian", {"dispersion": "~ 0"}, "an effect of its own"),
        ("y ~ us(0 + a | g)", "gaussian", {"dispersion": "~ 0"}, "Row 7 has none"),
        ("y ~ ar1(a | g)", "gaussian", {}, "no intercept"),
        ("y ~ ar1(0 + week | g)", "gaussian", {}, "week1, week10, week2"),
    ],
)
def test_what_does_not_fit_together_is_refused(formula, family, options, message):
    data = DATA.assign(week=["week1", "week2", "week10"] * 80)
    with pytest.raises(ValueError, match=message):
        glmm(formula, data, family, **options)
