"""The density that `glmm` declares, against scipy.stats."""

import cloudpickle
import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pgmm.models import glmm, load
from scipy import integrate, special, stats

import pgmm
from pgmm import models

rng = np.random.default_rng(1)
DATA = pd.DataFrame(
    {
        "g": list("cabd") * 6,
        "x": rng.normal(size=24),
        "z": rng.normal(size=24),
        "t": rng.uniform(1, 2, 24),
        "w": rng.integers(0, 4, 24),
        "binary": rng.integers(0, 2, 24),
        "count": rng.poisson(2, 24),
        "size": 12,
        "rating": [10, 20, 50] * 8,
    }
)
CLUSTER = np.array([2, 0, 1, 3] * 6)
U = np.array([0.3, -0.2, 0.1, -0.4])
BETA = np.array([0.2, -0.5])
ETA = 0.2 - 0.5 * DATA.x + np.log(DATA.t) + U[CLUSTER]
MU = np.exp(ETA)


def evaluate(model, outputs, **at):
    """Graphs of the model's free variables, at values on their natural scale."""
    inputs = [model[name] for name in at]
    function = pytensor.function(inputs, outputs, mode="FAST_COMPILE", on_unused_input="ignore")
    return function(*at.values())


def likelihood(model, **at):
    if model.potentials:
        return evaluate(model, model.potentials[0], **at)
    (y,) = model.observed_RVs
    return evaluate(model, pm.logp(y, model.rvs_to_values[y], warn_rvs=False), **at)


def prior(model, name, value, **at):
    return evaluate(model, pm.logp(model[name], value, warn_rvs=False), **at)


def start(model, name, **at):
    return evaluate(model, pm.distributions.distribution.support_point(model[name]), **at)


PROBABILITY = {
    "logit": special.expit(ETA),
    "probit": stats.norm.cdf(ETA),
    "cloglog": stats.gumbel_l.cdf(ETA),
}
ZIP = np.log(0.7 * stats.poisson.pmf(DATA["count"], MU) + 0.3 * (DATA["count"] == 0))
FAMILIES = [
    *(
        ("bernoulli", link, "binary", {}, stats.bernoulli.logpmf(DATA.binary, p), p)
        for link, p in PROBABILITY.items()
    ),
    *(
        (
            "binomial",
            link,
            "cbind(count, size - count)",
            {},
            stats.binom.logpmf(DATA["count"], 12, p),
            p,
        )
        for link, p in PROBABILITY.items()
    ),
    ("poisson", None, "count", {}, stats.poisson.logpmf(DATA["count"], MU), MU),
    ("nb2", None, "count", {"alpha": 3.0}, stats.nbinom.logpmf(DATA["count"], 3, 3 / (3 + MU)), MU),
    ("zip", None, "count", {"psi": 0.7}, ZIP, 0.7 * MU),
    ("gaussian", None, "z", {"sigma": 2.0}, stats.norm.logpdf(DATA.z, ETA, 2), ETA),
    ("gamma", None, "t", {"alpha": 3.0}, stats.gamma.logpdf(DATA.t, 3, scale=MU / 3), MU),
]


@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize("case", FAMILIES, ids=lambda case: f"{case[0]}-{case[1]}")
def test_each_row_has_the_density_and_mean_of_its_family(case, weights):
    family, link, response, own, density, mean = case
    formula = f"{response} ~ x + offset(log(t)) + (1 | g)"
    model = glmm(formula, DATA, family, link, weights, weights_are=weights and "frequency")
    at = {"beta": BETA, "u_g": U, **own}
    np.testing.assert_allclose(likelihood(model, **at), density * (DATA.w if weights else 1))
    np.testing.assert_allclose(evaluate(model, model.formula.mean, **at), mean)


def test_ordinal_response_is_cumulative_logit_without_an_intercept():
    model = glmm("rating ~ x + (1 | g)", DATA, "ordinal")
    assert model.coords["term"] == ("x",)
    assert model.coords["cutpoint"] == ("10|20", "20|50")
    eta, level = 0.5 * DATA.x + U[CLUSTER], np.arange(24) % 3
    cuts = np.array([-np.inf, -1, 0.5, np.inf])
    p = special.expit(cuts[level + 1] - eta) - special.expit(cuts[level] - eta)
    found = likelihood(model, beta=[0.5], u_g=U, cutpoints=cuts[1:3])
    np.testing.assert_allclose(found, np.log(p))


def test_counts_beyond_32_bits_are_kept():
    model = glmm("count ~ (1 | g)", DATA.assign(count=2**33), "poisson")
    assert set(model["observed"].get_value()) == {2**33}


@pytest.mark.parametrize("term", ["(1 + x | g)", "(x || g)", "(1 | g) + (0 + x | g)"])
def test_vector_effects(term):
    model = glmm(f"z ~ x + {term}", DATA, "gaussian")
    u = np.column_stack([U, U[::-1]])
    eta = 0.2 + u[CLUSTER, 0] + (u[CLUSTER, 1] - 0.5) * DATA.x
    np.testing.assert_allclose(evaluate(model, model.formula.predictor, beta=BETA, u_g=u), eta)
    at, r = {"sd_g": [2.0, 3.0]}, 0.0
    if term == "(1 + x | g)":
        at["chol_g"], r = [[1, 0], [0.6, 0.8]], 0.6
        np.testing.assert_allclose(evaluate(model, model["corr_g"], **at), [[1, r], [r, 1]])
    expected = stats.multivariate_normal.logpdf(u, cov=[[4, 6 * r], [6 * r, 9]]).sum()
    assert prior(model, "u_g", u, **at).sum() == pytest.approx(expected)


def test_one_slope_is_a_scalar_effect():
    model = glmm("z ~ 0 + (0 + x | g)", DATA, "gaussian")
    assert model["sd_g"].ndim == 0
    np.testing.assert_allclose(evaluate(model, model.formula.predictor, u_g=U), U[CLUSTER] * DATA.x)


@pytest.mark.parametrize(("term", "volume"), [("x", 2), ("x + t", np.pi**2 / 2)])
def test_correlation_prior_is_uniform_and_normalised(term, volume):
    model = glmm(f"z ~ ({term} | g)", DATA, "gaussian")
    value = model.rvs_to_values[model["chol_g"]]
    (corr,) = model.replace_rvs_by_values([model["corr_g"]])
    function = pytensor.function([value], [model.logp(model["chol_g"]), corr], mode="FAST_COMPILE")
    size = len(model.coords["effect_g"])
    lower = np.tril_indices(size, -1)
    point = np.array([0.7, -0.4, 1.3])[: len(lower[0])]
    steps = 1e-5 * np.eye(len(point))
    jacobian = [(function(point + h)[1] - function(point - h)[1])[lower] / 2e-5 for h in steps]
    assert np.exp(function(point)[0]) == pytest.approx(abs(np.linalg.det(jacobian)) / volume)


def test_prior_of_beta_is_normal_about_the_link_of_the_mean():
    model = glmm("count ~ x + z + offset(t) + (1 | g)", DATA, "poisson")
    design = np.column_stack([np.ones(24), DATA.x, DATA.z])
    mean = [np.log(DATA["count"].mean()) - DATA.t.mean(), 0, 0]
    cov = 2.5**2 * np.linalg.inv(design.T @ design / 24)
    np.testing.assert_allclose(start(model, "beta"), mean, atol=1e-12)
    value = [1.0, -2.0, 0.5]
    assert prior(model, "beta", value) == pytest.approx(
        stats.multivariate_normal.logpdf(value, mean, cov)
    )
    many = pm.distributions.shape_utils.change_dist_size(model["beta"], 20_000)
    draws = pm.draw(many, random_seed=1, mode="FAST_COMPILE")
    np.testing.assert_allclose(draws.mean(axis=0), mean, atol=0.1)
    np.testing.assert_allclose(np.cov(draws.T), cov, atol=0.4)


@settings(max_examples=8, deadline=None, derandomize=True)
@given(shift=st.floats(-1e6, 1e6), scale=st.floats(0.1, 1e4))
def test_prior_of_beta_follows_a_covariate_that_moves(shift, scale):
    formula = "count ~ x * binary + (1 | g)"
    a, b, c, d = beta = np.array([0.3, -0.8, 0.5, 1.1])
    moved = [a - b * shift / scale, b / scale, c - d * shift / scale, d / scale]
    before = prior(glmm(formula, DATA, "poisson"), "beta", beta)
    after = prior(glmm(formula, DATA.assign(x=DATA.x * scale + shift), "poisson"), "beta", moved)
    assert after - 2 * np.log(scale) == pytest.approx(before, abs=1e-6)


def test_aliased_columns_are_kept_under_a_proper_prior():
    data = DATA.assign(total=DATA.x + DATA.z, zero=0.0)
    model = glmm("count ~ x + z + total + size + zero + (1 | g)", data, "poisson")
    assert len(model.coords["term"]) == 6
    assert abs(np.linalg.inv(model["beta_root"].get_value())).max() < 100


def test_weights_give_the_priors_of_repeated_rows():
    formula = "z ~ x + (x || g)"
    weighted = glmm(formula, DATA, "gaussian", weights=DATA.w.to_numpy(), weights_are="frequency")
    repeated = glmm(formula, DATA.loc[DATA.index.repeat(DATA.w)], "gaussian")
    for name, value in {"beta": BETA, "sd_g": BETA**2, "sigma": 2.0}.items():
        np.testing.assert_allclose(prior(weighted, name, value), prior(repeated, name, value))


def test_prior_of_cutpoints_is_normalised_and_follows_a_covariate():
    model = glmm("rating ~ x + (1 | g)", DATA, "ordinal")
    low, gap = np.meshgrid(np.linspace(-30, 30, 121), np.linspace(0, 40, 161))
    density = np.exp(prior(model, "cutpoints", np.stack([low, low + gap], -1), beta=[0.5]))
    assert integrate.trapezoid(integrate.trapezoid(density, dx=0.5), dx=0.25) == pytest.approx(1)
    moved = glmm("rating ~ x + (1 | g)", DATA.assign(x=DATA.x + 2000), "ordinal")
    assert prior(moved, "cutpoints", BETA[::-1] + 1000, beta=[0.5]) == pytest.approx(
        prior(model, "cutpoints", BETA[::-1], beta=[0.5])
    )


def test_own_priors_replace_the_defaults():
    shared = pm.HalfNormal.dist(2)
    own = {"beta": pm.Normal.dist(1, 3), "sd_g": shared, "sigma": shared}
    model = glmm(
        "z ~ x + (x | g)", DATA, "gaussian", priors={**own, "corr_g": pm.LKJCorr.dist(2, 3)}
    )
    np.testing.assert_allclose(prior(model, "beta", BETA), stats.norm.logpdf(BETA, 1, 3))
    np.testing.assert_allclose(prior(model, "sd_g", [1, 2]), stats.halfnorm.logpdf([1, 2], 0, 2))
    assert prior(model, "sigma", 1.0) == pytest.approx(stats.halfnorm.logpdf(1, 0, 2))
    assert prior(model, "chol_g", np.eye(2)) == pytest.approx(stats.beta.logpdf(0, 3, 3, -1, 2))


@pytest.mark.parametrize(
    ("formula", "family", "priors"),
    [
        ("rating ~ x + (x | g)", "ordinal", None),
        ("rating ~ (1 | g)", "ordinal", {"cutpoints": pm.Normal.dist(0, 5)}),
        ("t ~ x + (1 | g)", "gamma", None),
        ("count ~ x + (1 | g)", "zip", None),
    ],
)
def test_model_has_a_finite_start_after_pickling(formula, family, priors):
    model = cloudpickle.loads(cloudpickle.dumps(glmm(formula, DATA, family, priors=priors)))
    with pytensor.config.change_flags(mode="FAST_COMPILE"):
        assert np.isfinite(model.compile_logp()(model.initial_point()))
    assert model.formula.encode(DATA)["index_g"].tolist() == CLUSTER.tolist()


@pytest.mark.parametrize(
    ("name", "formula", "family"),
    [
        ("toenail", "severe ~ treatment * time + (1 | patient)", "bernoulli"),
        ("cbpp", "cbind(incidence, size - incidence) ~ period + (1 | herd)", "binomial"),
        ("epil", "seizures ~ lbase * trt + lage + V4 + (1 | subject)", "poisson"),
    ],
)
def test_hand_written_models_match_their_formulas(name, formula, family):
    by_hand, built = getattr(models, name)(), glmm(formula, load(name), family)
    assert by_hand.coords == {dim: built.coords[dim] for dim in by_hand.coords}
    term, group = by_hand.coords
    at = {"beta": np.linspace(-0.3, 0.2, len(built.coords[term]))}
    at[f"u_{group}"] = np.linspace(-1, 1, len(built.coords[group]))
    np.testing.assert_allclose(likelihood(by_hand, **at), likelihood(built, **at))


def test_example_data():
    rows = {"contraception": 1934, "grouseticks": 403, "rabbit": 60, "sleepstudy": 180}
    rows |= {"verbagg": 7584, "wine": 72, "toenail": 1908, "cbpp": 56, "epil": 236}
    rows |= {"bcg": 13, "theoph": 132}
    assert {name: len(load(name)) for name in rows} == rows
    with pytest.raises(ValueError, match="Choose from bcg, cbpp"):
        load("iris")


@pytest.mark.parametrize("weights", [None, "size"])
def test_models_of_one_formula_share_nothing(weights):
    data, formula = load("cbpp"), "incidence ~ period + (1 | herd)"
    whole, part = (glmm(formula, rows, "poisson", weights=weights) for rows in (data, data[:30]))
    before = pgmm.fit(whole).log_marginal.value
    pm.set_data({"observed": np.ones(30, int)}, model=part)
    with part:
        pm.Normal("extra")
    assert pgmm.fit(whole).log_marginal.value == before
    assert "extra" not in glmm(formula, data, "poisson", weights=weights).named_vars
    assert len(whole.coords["herd"]) == 15
    assert part["u_herd"].eval(mode="FAST_COMPILE").shape == (data[:30]["herd"].nunique(),)
    assert whole["sd_herd"].eval(mode="FAST_COMPILE") != part["sd_herd"].eval(mode="FAST_COMPILE")
    assert whole["u_herd"].str_repr() == "u_herd ~ Normal(0, sd_herd)"
