"""PQL and MQL against MASS::glmmPQL, and against a dense implementation."""

import declarations
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pgmm.models import glmm, load
from scipy import optimize, special

import pgmm
from pgmm import MQL, PQL

CBPP = "cbind(incidence, size - incidence) ~ period + (1 | herd)"
# MASS 7.3-66 and nlme 3.1-170: glmmPQL with lmeControl(sigma = 1) where the family fixes it, and
# with its stopping rule tightened from 1e-6 to 1e-15.
GLMMPQL = {
    "logit": (
        ("cbpp", CBPP, "binomial", "logit"),
        {"beta": [-1.357510, -0.979366, -1.114172, -1.563318], "sd_herd": 0.6245608},
    ),
    "probit": (
        ("cbpp", CBPP, "binomial", "probit"),
        {"beta": [-0.822638, -0.521144, -0.607995, -0.788851], "sd_herd": 0.3315197},
    ),
    "cloglog": (
        ("cbpp", CBPP, "binomial", "cloglog"),
        {"beta": [-1.475560, -0.913691, -1.031826, -1.480390], "sd_herd": 0.5734496},
    ),
    "bernoulli": (
        ("toenail", "severe ~ time + (1 | patient)", "bernoulli"),
        {"beta": [-0.739372, -0.319216], "sd_patient": 2.155046},
    ),
    "slope": (
        ("epil", "seizures ~ lbase + V4 + (1 + V4 | subject)", "poisson"),
        {"beta": [1.671786, 0.989325, -0.079853], "sd_subject": [0.5705503, 0.2350661]},
    ),
    "gamma": (
        ("sleepstudy", "reaction ~ days + (1 | subject)", "gamma"),
        {"beta": [5.533504, 0.033845], "sd_subject": 0.1245768, "alpha": 0.0968150**-2},
    ),
    "nested": (
        ("grouseticks", "ticks ~ 1 + (1 | location/brood)", "poisson"),
        {"beta": [0.680800], "sd_location": 0.9340627, "sd_location:brood": 1.1344439},
    ),
}
both = pytest.mark.parametrize("method", [PQL(), MQL()], ids=repr)


def frame(family, seed=0, clusters=15, size=6, sd=0.9):
    rng = np.random.default_rng(seed)
    g = np.repeat(np.arange(clusters), size)
    x = rng.normal(size=len(g))
    eta = 0.3 + 0.6 * x + rng.normal(0, sd, clusters)[g]
    if family == "bernoulli":
        y = rng.binomial(1, special.expit(eta))
    else:
        y = rng.poisson(np.exp(eta) * (rng.gamma(1.5, 1 / 1.5, len(g)) if family == "nb2" else 1))
    return pd.DataFrame({"y": y, "x": x, "g": g})


def dense(data, family, at_modes):
    """Breslow and Clayton's iteration with the full covariance matrix of the working response."""
    y, X = data["y"].to_numpy(), np.column_stack([np.ones(len(data)), data["x"]])
    Z = np.eye(data["g"].max() + 1)[data["g"]]
    eta, start = np.log(y + 0.5), np.zeros(1 + (family == "nb2"))
    for _ in range(100):
        mean = special.expit(eta) if family == "bernoulli" else np.exp(eta)
        slope = mean * (1 - mean) if family == "bernoulli" else mean
        z = eta + (y - mean) / slope

        def solve(logs, z=z, slope=slope):
            noise = 1 / slope + np.exp(-logs[1:]).sum()
            P = np.linalg.inv(np.diag(noise) + np.exp(2 * logs[0]) * Z @ Z.T)
            beta = np.linalg.solve(X.T @ P @ X, X.T @ P @ z)
            r = z - X @ beta
            return r @ P @ r - np.linalg.slogdet(P)[1], beta, np.exp(2 * logs[0]) * Z.T @ P @ r

        logs = optimize.minimize(lambda v: solve(v)[0], start, jac="3-point", tol=1e-7).x
        _, beta, u = solve(logs)
        eta, before = X @ beta + at_modes * Z @ u, eta
        if np.abs(eta - before).max() < 1e-7:
            return beta, np.exp(logs), u
    raise AssertionError("The dense iteration did not settle.")


@pytest.mark.parametrize("case", GLMMPQL)
def test_pql_agrees_with_glmmpql(case):
    (name, formula, *family), expected = GLMMPQL[case]
    fit = pgmm.fit(glmm(formula, load(name), *family), PQL(), reml=False)
    assert fit.status == "converged"
    for key, values in expected.items():
        np.testing.assert_allclose(fit.estimates[key], values, rtol=2e-4, atol=2e-5)


@both
@pytest.mark.parametrize("family", ["bernoulli", "poisson", "nb2"])
def test_estimates_and_effects_agree_with_dense_algebra(method, family):
    data = frame(family)
    model = glmm("y ~ x + (1 | g)", data, family)
    fit, (beta, spreads, u) = (
        pgmm.fit(model, method, reml=False),
        dense(data, family, method == PQL()),
    )
    found = [fit.estimates[name] for name in ("sd_g", "alpha") if name in fit.estimates]
    np.testing.assert_allclose([*fit.estimates["beta"], *found], [*beta, *spreads], rtol=1e-4)
    effects = pgmm.conditional(model, method, at=fit.estimates, draws=2)["mean"]["u_g"]
    np.testing.assert_allclose(effects, u, atol=1e-4)


@both
def test_a_fit_is_scored_by_the_exact_likelihood(method):
    model = pgmm.models.toenail()
    fit = pgmm.fit(model, method, reml=False)
    exact = pgmm.log_marginal(model, pgmm.AGHQ(tol=1e-6), at=fit.estimates)
    assert fit.log_marginal.value == pytest.approx(exact.value, abs=1e-3)
    assert any("exact likelihood" in message for message in fit.messages)


@both
def test_a_gaussian_response_gives_the_maximum_likelihood(method):
    model = declarations.gaussian()
    fit, exact = pgmm.fit(model, method), pgmm.fit(model)
    for name in exact.estimates:
        assert fit.estimates[name] == pytest.approx(float(exact.estimates[name]), abs=1e-4)
        assert fit.se[name] == pytest.approx(float(exact.se[name]), rel=1e-3)


def test_small_binary_clusters_shrink_the_sd_and_mql_averages_over_the_population():
    data = frame("bernoulli", 1, 4000, 3, sd=2)
    model = glmm("y ~ x + (1 | g)", data, "bernoulli")
    exact, pql, mql = (pgmm.fit(model, m).estimates for m in (pgmm.AGHQ(), PQL(), MQL()))
    assert exact["sd_g"] == pytest.approx(2, abs=0.15)
    assert mql["sd_g"] < pql["sd_g"] < 1.4
    y, X = data["y"].to_numpy(), np.column_stack([np.ones(len(data)), data["x"]])
    pooled = optimize.root(lambda beta: X.T @ (y - special.expit(X @ beta)), np.zeros(2)).x
    np.testing.assert_allclose(mql["beta"], pooled, atol=0.02)
    assert exact["beta"][1] > 1.4 * pooled[1]


@both
@pytest.mark.parametrize(
    "name", ["non_centred", "mean_inside", "binomial_one_trial", "wide_broadcast", "dims_module"]
)
def test_spelling_does_not_matter(method, name):
    fit, plain = (pgmm.fit(declarations.EQUIVALENT[key](), method) for key in (name, "centred"))
    for key in plain.estimates:
        assert fit.estimates[key] == pytest.approx(float(plain.estimates[key]), abs=1e-4)


@pytest.mark.parametrize("inverse", ["ratio", "rate"])
def test_links_written_by_hand_are_recognised(inverse):
    family = "bernoulli" if inverse == "ratio" else "poisson"
    data = frame(family)
    with pm.Model() as model:
        u = pm.Normal("u", 0, pm.HalfNormal("sd_g"), shape=15)
        eta = pm.Normal("b") * data["x"].to_numpy() + u[data["g"].to_numpy()]
        if inverse == "ratio":
            odds = pm.math.exp(pm.Normal("a") + eta)
            pm.Bernoulli("y", odds / (1 + odds), observed=data["y"])
        else:
            pm.Poisson("y", pm.Exponential("rate", 1) * pm.math.exp(eta), observed=data["y"])
    _, (sd,), _ = dense(data, family, True)
    assert pgmm.fit(model, PQL()).estimates["sd_g"] == pytest.approx(sd, rel=1e-4)


@settings(max_examples=5, deadline=None, derandomize=True)
@given(seed=st.integers(0, 1000), method=st.sampled_from([PQL(), MQL()]))
def test_a_weight_is_a_repeated_row(seed, method):
    data = frame("poisson", seed)
    data["w"] = np.random.default_rng(seed).integers(0, 4, len(data))
    weighted = glmm("y ~ x + (1 | g)", data, "poisson", weights="w")
    repeated = glmm("y ~ x + (1 | g)", data.loc[data.index.repeat(data["w"])], "poisson")
    a, b = (pgmm.fit(model, method).estimates for model in (weighted, repeated))
    np.testing.assert_allclose([*a["beta"], a["sd_g"]], [*b["beta"], b["sd_g"]], atol=1e-4)


@both
def test_hard_fits_have_a_status(method):
    data = frame("bernoulli")
    separated = glmm("y ~ x + (1 | g)", data.assign(y=1 * (data["x"] > 0)), "bernoulli")
    assert pgmm.fit(separated, method).status == "diverged"
    alike = glmm("y ~ 1 + (1 | g)", data.assign(y=data.index % 2), "bernoulli")
    assert pgmm.fit(alike, method).status == "boundary"
    counts = frame("poisson")
    huge = glmm("y ~ x + (1 | g)", counts.assign(y=counts["y"] * 10**6 + 10**5), "poisson")
    assert pgmm.fit(huge, method).status == "converged"


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("student_t_effects", "'u' is not normal"),
        ("truncated", "'y' is not Bernoulli"),
        ("zero_inflated", "'y' is not Bernoulli"),
        ("nonlinear_predictor", "linear predictor"),
    ],
)
def test_other_models_are_refused(name, reason):
    with pytest.raises(pgmm.StructureError, match=f"PQL.*{reason}.*Use AGHQ"):
        pgmm.fit(declarations.SUPPORTED[name](), PQL())


@both
@pytest.mark.parametrize("verb", ["log_marginal", "posterior", "log_evidence", "marginalize"])
def test_verbs_that_need_a_likelihood_are_refused(method, verb):
    options = {"at": declarations.REFERENCE_POINT} if verb == "log_marginal" else {}
    with pytest.raises(ValueError, match="AGHQ"):
        getattr(pgmm, verb)(declarations.centred(), method, **options)


def test_a_crossed_fit_does_not_call_its_likelihood_exact():
    rng = np.random.default_rng(0)
    a, b = np.divmod(np.arange(120), 10)
    y = rng.poisson(np.exp(1 + rng.normal(size=12)[a] / 2 + rng.normal(size=10)[b] / 2))
    model = pgmm.models.glmm("y ~ (1 | a) + (1 | b)", {"y": y, "a": a, "b": b}, "poisson")
    text = repr(pgmm.fit(model, pgmm.PQL()))
    assert "Laplace's approximation" in text
    assert "exact value" not in text
