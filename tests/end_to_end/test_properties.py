"""Facts that hold for every data set."""

import numpy as np
import oracle
import pandas as pd
import pymc as pm
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pgmm.models import glmm
from scipy import special, stats

import pgmm
from pgmm.quadrature import legendre, simpson

SEEDS = st.integers(0, 2**32)
FAMILIES = st.sampled_from(oracle.FAMILIES)
SIZES = st.lists(st.sampled_from([1, 1, 2, 3, 5, 10, 40, 300, 2000]), min_size=2, max_size=10)
SDS = st.sampled_from([0.0, 0.01, 0.3, 1.0, 3.0, 8.0, 20.0])


def case(seed, family, sizes, sd):
    rng = np.random.default_rng(seed)
    beta = rng.normal(size=2) * [2, 1]
    frame, formula = oracle.simulate(rng, *family, sizes, beta, sd)
    alpha = rng.choice([0.3, 2.0, 1e4])
    at = {"beta": beta, "sd_g": sd} | ({"alpha": alpha} if family[0] == "nb2" else {})
    eta = beta[0] + beta[1] * frame["x"].to_numpy()
    return glmm(formula, frame, *family), at, oracle.log_marginal(frame, *family, eta, sd, alpha)


@settings(max_examples=60)
@given(SEEDS, FAMILIES, SIZES, SDS)
def test_default_is_within_its_tolerance(seed, family, sizes, sd):
    model, at, exact = case(seed, family, sizes, sd)
    assert pgmm.log_marginal(model, at=at).value == pytest.approx(exact, abs=1e-4)


METHODS = [pgmm.Laplace(), pgmm.AGHQ(nodes=3), pgmm.GHQ(), pgmm.Quadrature(simpson(8)), pgmm.GVA()]


@given(SEEDS, FAMILIES, SIZES, SDS)
def test_every_method_knows_its_error_and_the_bound_is_one(seed, family, sizes, sd):
    model, at, exact = case(seed, family, sizes, sd)
    for method in METHODS:
        found = pgmm.log_marginal(model, method, at=at)
        assert found.error == pytest.approx(abs(found.value - exact), abs=2e-4, rel=1e-6)
    assert found.kind == "lower_bound"
    assert found.value <= exact + 1e-5
    assert found.error_by_cluster.min() > -1e-5


@given(
    SEEDS,
    FAMILIES,
    st.sampled_from([0.0, 2020.0, -1e6]),
    st.sampled_from([1.0, 1e-4, 1e6]),
    st.sampled_from([0.0, 1.0, 2.5]),
)
def test_order_labels_and_units_change_only_what_they_must(seed, family, shift, unit, sd):
    rng = np.random.default_rng(seed)
    frame, formula = oracle.simulate(rng, *family, rng.integers(1, 15, 30), [0.2, 0.5], sd)
    names = dict(zip(frame["g"].unique(), map(str, rng.permutation(30)), strict=True))
    other = frame.assign(x=(frame["x"] + shift) * unit, g=frame["g"].map(names))
    first = pgmm.fit(glmm(formula, frame, *family))
    second = pgmm.fit(glmm(formula, other.sample(frac=1, random_state=0), *family))
    assert second.status == first.status
    assert second.log_marginal.value == pytest.approx(first.log_marginal.value, abs=2e-4)
    slope, se = (float(x["beta"][1]) for x in (first.estimates, first.se))
    assert float(second.estimates["beta"][1]) * unit == pytest.approx(slope, abs=0.01 * se)
    assert float(second.se["beta"][1]) * unit == pytest.approx(se, rel=0.005)
    assert float(second.estimates["sd_g"]) == pytest.approx(
        float(first.estimates["sd_g"]), abs=0.005
    )


@pytest.mark.parametrize(("shift", "unit"), [(2020.0, 1.0), (0.0, 1e6), (1e6, 1.0)])
def test_a_random_slope_does_not_mind_its_origin(shift, unit):
    data = pgmm.models.load("sleepstudy")
    formula = "reaction ~ days + (1 + days | subject)"
    first = pgmm.fit(glmm(formula, data, "gaussian"))
    second = pgmm.fit(glmm(formula, data.assign(days=(data["days"] + shift) * unit), "gaussian"))
    assert second.status == "converged"
    assert second.log_marginal.value == pytest.approx(first.log_marginal.value, abs=1e-5)
    for table in ("estimates", "se"):
        ours, theirs = (float(getattr(f, table)["sd_subject"][1]) for f in (second, first))
        assert ours * unit == pytest.approx(theirs, rel=5e-3)


@pytest.mark.parametrize(
    ("response", "density"),
    [
        (
            lambda u: pm.Binomial("y", 8, logit_p=10 * u, observed=[0] * 8),
            lambda u: 8 * special.log_expit(-10 * u),
        ),
        (
            lambda u: pm.Normal("y", u**2, 0.3, observed=[4.0] * 8),
            lambda u: stats.norm.logpdf(4, u**2, 0.3),
        ),
    ],
    ids=["half a Gaussian", "two modes"],
)
def test_draws_have_the_exact_shape(response, density):
    with pm.Model() as model:
        response(pm.Normal("u", 0.2, pm.HalfNormal("sd"), shape=8))
    draws = pgmm.conditional(model, at={"sd": 1.5}, random_seed=1)["posterior"]["u"].values
    grid = np.linspace(-15, 15, 300_001)
    cumulative = np.cumsum(np.exp(density(grid)) * stats.norm.pdf(grid, 0.2, 1.5))
    chances = np.interp(draws, grid, cumulative / cumulative[-1])
    assert stats.kstest(chances.ravel(), "uniform").statistic < 0.012
    assert abs(np.corrcoef(chances[..., 0].ravel(), chances[..., 1].ravel())[0, 1]) < 0.06


def test_labels_that_read_as_one_number_are_apart():
    frame = pd.DataFrame({"g": ["1", "01", "1.0"] * 4, "y": [0, 3, 9] * 4})
    assert pgmm.describe(glmm("y ~ 1 + (1 | g)", frame, "poisson")).clusters == 3


@pytest.mark.parametrize("size", [1, 2, 3, 4])
@pytest.mark.parametrize(
    "method", [pgmm.Laplace(), pgmm.AGHQ(nodes=3), pgmm.AGHQ(), pgmm.GVA()], ids=repr
)
def test_gaussian_response_is_integrated_exactly(rng, method, size):
    frame = pd.DataFrame(rng.normal(size=(60, 4)), columns=["y", "a", "b", "c"]).assign(
        g=np.arange(60) % 9
    )
    terms = " + ".join(["1", *"abc"[: size - 1]])
    root = np.tril(rng.uniform(0.2, 1, (size, size)))
    sd = np.linalg.norm(root, axis=1)
    at = {"beta": [0.3], "sigma": 0.7, "sd_g": sd.squeeze()}
    at |= {"chol_g": root / sd[:, None]} if size > 1 else {}
    z = np.column_stack([np.ones(60), frame[list("abc")]])[:, :size] @ root
    covariance = z @ z.T * np.equal.outer(*[frame["g"].to_numpy()] * 2) + 0.49 * np.eye(60)
    found = pgmm.log_marginal(glmm(f"y ~ 1 + ({terms} | g)", frame, "gaussian"), method, at=at)
    assert found.value == pytest.approx(
        stats.multivariate_normal([0.3] * 60, covariance).logpdf(frame["y"]), abs=1e-8
    )


@pytest.mark.parametrize(
    "method",
    [pgmm.GHQ(nodes=60), pgmm.Quadrature(legendre(40)), pgmm.Quadrature(simpson(60))],
    ids=repr,
)
def test_fine_classical_rules_reach_the_exact_fit(method, reference):
    fit = pgmm.fit(pgmm.models.cbpp(), method, reml=False)
    exact = reference["cbpp_binomial"]["exact"]
    assert fit.log_marginal.value == pytest.approx(exact["loglik"], abs=1e-5)
    np.testing.assert_allclose(fit.se["beta"], list(exact["se"]["beta"].values()), rtol=1e-3)


@pytest.mark.parametrize("method", [pgmm.AGHQ(), METHODS[0], *METHODS[2:]], ids=repr)
def test_draws_have_the_stated_moments(method):
    at = {"beta": [-1.6, -0.2, -0.4, -0.1], "sd_patient": 4.0}
    tree = pgmm.conditional(pgmm.models.toenail(), method, at=at, random_seed=1)
    for name, draws in tree["posterior"].items():
        z = (draws - tree["mean"][name]) / tree["sd"][name]
        assert abs(z.mean(("chain", "draw"))).max() < 4.5 / np.sqrt(4000)
        assert float(z.var()) == pytest.approx(1, abs=0.01)
