"""Nested, crossed and otherwise linked effects, against dense algebra and plain grids."""

import declarations
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import optimize, special, stats

import pgmm
from pgmm import AGHQ, GHQ, GVA, Laplace, StructureError
from pgmm.structure.parameter_values import encode
from pgmm.structure.reading import read

NESTED, CROSSED = "y ~ x + (1 | a) + (1 | b)", "y ~ x + (1 | a) + (1 | c)"
BETA = np.array([-0.3, 0.6])


def table(seed, outer=6, inner=3, rows=4, family="bernoulli", sds=(1.0, 1.0, 0.0)):
    """``b`` lies in ``a``, and ``c`` is crossed with both. Sizes differ; rows are shuffled."""
    rng = np.random.default_rng(seed)
    parent = np.repeat(np.arange(outer), rng.integers(1, 2 * inner, outer))
    b = rng.permutation(np.repeat(np.arange(len(parent)), rng.integers(1, 2 * rows, len(parent))))
    data = pd.DataFrame({"a": parent[b], "b": b, "c": rng.permutation(len(b)) % 5})
    data["x"] = rng.normal(size=len(b))
    eta = predictor(data)
    for name, sd in zip("abc", sds, strict=True):
        eta = eta + rng.normal(0, sd, data[name].max() + 1)[data[name]]
    noisy = eta + rng.normal(size=len(b))
    return data.assign(y=noisy if family == "gaussian" else rng.binomial(1, special.expit(eta)))


def predictor(data):
    return BETA[0] + BETA[1] * data["x"].to_numpy()


def indicators(codes):
    return np.eye(max(codes) + 1)[codes]


def bound(model, method, at, effects=None):
    structure = read(model, effects)
    theta = encode(structure, at)
    integral = method.at(structure, theta)
    return integral, theta


def dense_laplace(y, offset, design, covariance):
    """For Bernoulli rows: the value, the mode and the inverse curvature."""
    u, prior = np.zeros(len(covariance)), np.linalg.inv(covariance)
    for _ in range(50):
        p = special.expit(offset + design @ u)
        inverse = np.linalg.inv(prior + design.T * (p * (1 - p)) @ design)
        u = u + inverse @ (design.T @ (y - p) - prior @ u)
    height = stats.bernoulli.logpmf(y, p).sum() + stats.multivariate_normal(cov=covariance).logpdf(
        u
    )
    return height + np.linalg.slogdet(2 * np.pi * inverse)[1] / 2, u, inverse


def grid_nested(data, sd_a, sd_b, prior=stats.norm, reach=9.0, points=(721, 241)):
    """Trapezoid sums for Bernoulli rows. The values, and ``E f(u_a, u_b)`` for each ``b``."""
    v, u = (np.linspace(-r, r, n) for r, n in zip((reach, 9), points, strict=True))
    effects, inner = (sd_a * v[:, None], sd_b * u), {}
    for key, rows in data.groupby(["a", "b"]):
        eta = predictor(rows)[:, None, None] + sum(effects)
        signs = 2 * rows["y"].to_numpy()[:, None, None] - 1
        inner[key] = np.exp(special.log_expit(signs * eta).sum(axis=0)) * stats.norm.pdf(u)
    outer = {a: prior.pdf(v) for a, _ in inner}
    for (a, _), joint in inner.items():
        outer[a] = outer[a] * joint.sum(axis=1) * (u[1] - u[0])

    def expect(f):
        given = {k: (f(*effects) * w).sum(axis=1) / w.sum(axis=1) for k, w in inner.items()}
        return np.array([np.average(mean, weights=outer[a]) for (a, _), mean in given.items()])

    return np.log([w.sum() * (v[1] - v[0]) for w in outer.values()]), expect


# --- Stored fits -------------------------------------------------------------------------------

TICKS = "grouseticks", "ticks ~ year + height + (1 | location) + (1 | brood)", "poisson"
VERBAGG = "verbagg", "yes ~ anger + gender + btype + situ + (1 | person) + (1 | item)", "bernoulli"


@pytest.mark.parametrize(
    ("case", "which", "method", "spec"),
    [
        ("grouseticks_nested", "exact", AGHQ(tol=1e-8), TICKS),
        ("grouseticks_nested", "laplace", Laplace(), TICKS),
        ("verbagg_crossed", "laplace", Laplace(), VERBAGG),
    ],
)
def test_public_data_match_the_stored_fits(reference, case, which, method, spec):
    name, formula, family = spec
    expected = reference.get("cases", reference)[case][which]
    fit = pgmm.fit(pgmm.models.glmm(formula, pgmm.models.load(name), family), method, reml=False)
    assert fit.status == "converged"
    assert fit.log_marginal.value == pytest.approx(expected["loglik"], abs=1e-6)
    names = ["beta", *(f"sd_{key.split(':')[0]}" for key in expected["se"]["sd"])]
    estimate, se = (
        np.array([*expected[part]["beta"].values(), *expected[part]["sd"].values()])
        for part in ("estimate", "se")
    )
    assert np.abs((np.hstack([fit.estimates[n] for n in names]) - estimate) / se).max() < 1e-3
    np.testing.assert_allclose(np.hstack([fit.se[n] for n in names]), se, rtol=5e-3)


# --- Nested quadrature -------------------------------------------------------------------------


@pytest.mark.parametrize(("sd_a", "sd_b"), [(1.0, 1.0), (0.05, 3.0), (12.0, 0.5), (8.0, 4.0)])
def test_nested_values_are_within_the_tolerance(sd_a, sd_b):
    data = table(1)
    data.loc[data["a"] < 2, "y"] = 0  # with a large sd, a cliff beside a plain
    model, at = pgmm.models.glmm(NESTED, data, "bernoulli"), {"sd_a": sd_a, "sd_b": sd_b}
    exact, _ = grid_nested(data, sd_a, sd_b)
    for tol in (1e-4, 1e-8):
        found = pgmm.log_marginal(model, AGHQ(tol=tol), at=at | {"beta": BETA})
        assert np.abs(found.by_cluster - exact).sum() < tol
        assert not found.messages
    for method in (Laplace(), AGHQ(nodes=3)):
        found = pgmm.log_marginal(model, method, at=at | {"beta": BETA})
        assert found.error == pytest.approx(abs(found.value - exact.sum()), abs=2e-4)


def test_many_inner_clusters_move_the_outer_rule_from_the_joint_mode():
    """4,000 skewed inner integrands put the outer effect many sds from its joint mode."""
    y = (np.arange(4000) % 10 == 0).astype(int)
    with pm.Model() as model:
        v, u = pm.Normal("v", 0, pm.HalfNormal("s"), shape=2), pm.Normal("u", 0, 3, shape=8000)
        pm.Bernoulli("y", logit_p=v[np.arange(8000) // 4000] + u, observed=np.tile(y, 2))
    grid, z = np.linspace(-7, 0, 1401), np.linspace(-10, 10, 401)
    p = special.expit(grid[:, None] + 3 * z) @ stats.norm.pdf(z) * 0.05
    heights = 400 * np.log(p) + 3600 * np.log1p(-p) + stats.norm.logpdf(grid, 0, 2)
    found = pgmm.log_marginal(model, at={"s": 2}, effects=["u", "v"])
    assert found.value == pytest.approx(2 * special.logsumexp(heights, b=0.005), abs=1e-4)


def test_centred_levels_with_heavy_tails_and_rows_without_effects():
    data = table(2)
    parent = data.groupby("b")["a"].first().to_numpy()
    with pm.Model() as model:
        top = pm.StudentT("top", nu=5, sigma=pm.HalfNormal("sd_a"), shape=7)  # one has no rows
        u = pm.Normal("u", top[parent], pm.HalfNormal("sd_b"))
        beta = pm.Normal("beta", shape=2)
        eta = beta[0] + beta[1] * data["x"].to_numpy() + u[data["b"].to_numpy()]
        pm.Bernoulli("y", logit_p=eta, observed=data["y"])
        pm.Normal("other", beta[1], 1, observed=[0.2, 0.9])
    exact, _ = grid_nested(data, 0.8, 1.2, stats.t(5), reach=90, points=(901, 61))
    at = {"beta": BETA, "sd_a": 0.8, "sd_b": 1.2}
    found = pgmm.log_marginal(model, AGHQ(tol=1e-6), at=at, effects=["top", "u"])
    loose = stats.norm.logpdf([0.2, 0.9], BETA[1]).sum()
    np.testing.assert_allclose(found.by_cluster, [*exact, 0, loose], atol=1e-6)


def test_nested_conditional_has_the_exact_moments_and_draws():
    data = table(3)
    parent = data.groupby("b")["a"].first().to_numpy()
    model, at = pgmm.models.glmm(NESTED, data, "bernoulli"), {"beta": BETA, "sd_a": 3, "sd_b": 2}
    _, expect = grid_nested(data, 3, 2)
    tree = pgmm.conditional(model, AGHQ(tol=1e-7), at=at, draws=1000, random_seed=1)
    draws = tree["posterior"]["u_a"].values[..., parent], tree["posterior"]["u_b"].values
    for name, f, index in (("u_a", lambda v, u: v, parent), ("u_b", lambda v, u: u, ...)):
        mean = expect(f)
        sd = np.sqrt(expect(lambda v, u, f=f: f(v, u) ** 2) - mean**2)
        np.testing.assert_allclose(tree["mean"][name].values[index], mean, atol=1e-5)
        np.testing.assert_allclose(tree["sd"][name].values[index], sd, atol=1e-5)
        np.testing.assert_allclose(f(*draws).std(axis=(0, 1)), sd, rtol=0.06)
    chance = expect(lambda v, u: special.expit(v + u))
    np.testing.assert_allclose(special.expit(sum(draws)).mean(axis=(0, 1)), chance, atol=0.015)

    integral, theta = bound(model, AGHQ(tol=1e-7), at)
    both, structure = model["u_a"][parent] + model["u_b"], integral.structure
    distribution = integral.conditional(theta)
    mean, _ = distribution.moments(structure, structure.trace(pm.math.sigmoid(both)), theta)
    np.testing.assert_allclose(mean, chance, atol=1e-4)
    mean, variance = distribution.moments(structure, structure.trace(both), theta)
    np.testing.assert_allclose(variance + mean**2, expect(lambda v, u: (v + u) ** 2), rtol=1e-5)


@pytest.mark.parametrize("method", [AGHQ(), AGHQ(nodes=2), Laplace()], ids=repr)
def test_gaussian_rows_with_outer_slopes_have_a_closed_form(method):
    data = table(4, family="gaussian")
    a, b = indicators(data["a"]), indicators(data["b"])
    slopes = a * data[["x"]].to_numpy()
    covariance = a @ a.T + 0.25 * slopes @ slopes.T + 0.49 * b @ b.T + 0.81 * np.eye(len(data))
    model = pgmm.models.glmm("y ~ x + (1 + x || a) + (1 | b)", data, "gaussian")
    at = {"beta": BETA, "sd_a": [1, 0.5], "sd_b": 0.7, "sigma": 0.9}
    exact = stats.multivariate_normal(predictor(data), covariance).logpdf(data["y"])
    assert pgmm.log_marginal(model, method, at=at).value == pytest.approx(exact, abs=1e-8)


# --- Derivatives and limits --------------------------------------------------------------------


@pytest.mark.parametrize(
    ("formula", "method"),
    [
        (NESTED, AGHQ(nodes=2)),
        (NESTED, AGHQ(tol=1e-8)),
        ("y ~ x + (1 + x || a) + (1 | b)", AGHQ(nodes=2)),
        (CROSSED, Laplace()),
    ],
    ids=str,
)
def test_derivatives_are_those_of_the_values(formula, method):
    structure = read(pgmm.models.glmm(formula, table(5), "bernoulli"), None)
    theta = structure.start + 0.3
    integral = method.at(structure, theta)
    steps = 1e-4 * np.eye(len(theta))
    scores = (integral.values(theta + steps) - integral.values(theta - steps)).T / 2e-4
    np.testing.assert_allclose(integral.scores(theta), scores, atol=2e-6)
    here = integral.expand(theta)
    np.testing.assert_allclose(here.gradient, scores.sum(axis=0), atol=2e-6)
    assert here.exact == (method == AGHQ(tol=1e-8))
    if here.exact:
        slopes = [[integral.expand(theta + k * s).gradient for s in steps] for k in (1, -1)]
        np.testing.assert_allclose(here.hessian, np.subtract(*slopes) / 2e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("formula", "method", "idle"),
    [(NESTED, AGHQ(), "a"), (NESTED, AGHQ(), "b"), (NESTED, Laplace(), "a"), (CROSSED, None, "c")],
    ids=str,
)
def test_a_factor_whose_levels_are_copies_has_a_variance_of_zero(formula, method, idle):
    one = table(6, outer=8, inner=2, rows=8, sds=(1.5, 1.5, 0))
    shifts = {"a": {"a": 0 * one["a"], "b": one["b"]}, "b": {"b": one["a"]}, "c": {"c": 0}}[idle]
    copies = [one.assign(**{n: 3 * x + k for n, x in shifts.items()}) for k in range(3)]
    data = pd.concat(copies, ignore_index=True)
    kept = "b" if idle == "a" else "a"
    fit = pgmm.fit(pgmm.models.glmm(formula, data, "bernoulli"), method)
    simple = pgmm.fit(pgmm.models.glmm(f"y ~ x + (1 | {kept})", data, "bernoulli"), fit.method)
    assert fit.status == "boundary"
    assert fit.estimates[f"sd_{idle}"] == 0
    assert fit.log_marginal.value == pytest.approx(simple.log_marginal.value, abs=2e-4)
    errors = (each.summary(ddf="asymptotic")["se"][:2] for each in (fit, simple))
    np.testing.assert_allclose(*errors, rtol=2e-3)


# --- Sparse Laplace ----------------------------------------------------------------------------

M, G = declarations.M, declarations.G


def _membership():
    design, movers = indicators(G), np.arange(4, len(G), 5)
    design[movers] = 0.7 * design[movers] + 0.3 * np.roll(design[movers], 1, axis=1)
    return design


LINKED = {
    "crossed": (
        {"sigma_rater": 0.6},
        np.hstack([indicators(G), indicators(np.arange(len(G)) % 5)]),
        np.diag([2.25] * M + [0.36] * 5),
    ),
    "random_walk": ({}, indicators(G), 1 + 2.25 * np.minimum.outer(range(M), range(M))),
    "multiple_membership": ({}, _membership(), 2.25 * np.eye(M)),
    "spillover": ({"rho": 0.4}, indicators(G) + 0.4 * indicators((G + 1) % M), 2.25 * np.eye(M)),
}


@pytest.mark.parametrize("name", LINKED)
def test_linked_effects_match_dense_laplace_and_the_error_is_measured(name, rng):
    (more, design, covariance), y = LINKED[name], declarations.Y
    model, effects = declarations.NOT_INDEPENDENT[name](), declarations.EFFECTS[name]
    options = {"at": declarations.REFERENCE_POINT | more, "effects": effects}
    offset = -0.4 + 0.8 * declarations.X
    value, mode, inverse = dense_laplace(y, offset, design, covariance)
    found = pgmm.log_marginal(model, Laplace(), **options)
    assert found.value == pytest.approx(value, abs=1e-7)
    tree = pgmm.conditional(model, Laplace(), **options, random_seed=1)
    np.testing.assert_allclose(tree["mean"]["u"], mode[:M], atol=1e-6)
    np.testing.assert_allclose(tree["sd"]["u"] ** 2, inverse.diagonal()[:M], rtol=1e-6)
    draws = tree["posterior"]["u"].values.reshape(-1, M)
    np.testing.assert_allclose(np.cov(draws.T), inverse[:M, :M], atol=0.08 * inverse.max())

    proposal = stats.multivariate_t(mode, inverse, df=10)
    u = proposal.rvs(50_000, rng)
    weights = special.log_expit((2 * y - 1) * (offset + u @ design.T)).sum(axis=1)
    weights += stats.multivariate_normal(cov=covariance).logpdf(u) - proposal.logpdf(u)
    assert 0.5 < found.error / abs(special.logsumexp(weights, b=1 / len(u)) - value) < 2


@pytest.mark.parametrize("name", declarations.NOT_INDEPENDENT)
def test_quadrature_refuses_linked_effects_and_says_why(name):
    model, effects = declarations.NOT_INDEPENDENT[name](), declarations.EFFECTS[name]
    for method in (AGHQ(), AGHQ(nodes=1), GHQ(), GVA()):
        with pytest.raises(StructureError, match="independent clusters"):
            pgmm.fit(model, method, effects=effects)


def test_only_adaptive_quadrature_takes_nested_levels():
    model = pgmm.models.glmm(NESTED, table(1, inner=6), "bernoulli")
    for method in (GHQ(), GVA()):
        with pytest.raises(StructureError, match="nested"):
            pgmm.fit(model, method)
    with pytest.raises(StructureError, match="budget"):
        pgmm.fit(model, AGHQ(nodes=500))


def test_effects_that_meet_in_no_row_have_their_covariance():
    data, at = table(8, rows=1), {"beta": BETA, "sd_a": 1, "sd_c": 1}
    design = np.hstack([indicators(data["a"]), indicators(data["c"])])
    *_, inverse = dense_laplace(data["y"], predictor(data), design, np.eye(design.shape[1]))
    integral, theta = bound(pgmm.models.glmm(CROSSED, data, "bernoulli"), Laplace(), at)
    found = integral.conditional(theta).covariance(*np.indices(inverse.shape).reshape(2, -1))
    np.testing.assert_allclose(found, inverse.ravel(), atol=1e-7)


def test_a_maximum_that_only_laplace_has_is_a_divergence():
    data = table(1, outer=15)
    fit = pgmm.fit(pgmm.models.glmm(CROSSED, data.assign(y=data["a"] % 2), "bernoulli"))
    assert fit.status == "diverged"
    assert fit.estimates["sd_a"] == np.inf


@pytest.mark.parametrize("level", ["a", "b"])
def test_nested_responses_that_are_all_alike_are_a_divergence(level):
    data = table(1, outer=16)
    fit = pgmm.fit(pgmm.models.glmm(NESTED, data.assign(y=data[level] % 2), "bernoulli"))
    assert fit.status == "diverged"
    assert fit.estimates[f"sd_{level}"] == np.inf
    assert f"'sd_{level}' diverges" in fit.messages[0]
    if level == "a":  # in the limit, each outer group is one toss of a fair coin
        assert fit.log_marginal.value == pytest.approx(-16 * np.log(2), abs=0.05)


def test_one_conflicting_response_keeps_a_nested_sd_finite():
    rows = np.arange(240)
    data = pd.DataFrame({"a": rows // 12, "b": rows // 4, "y": (rows // 12 % 2) + (rows == 0)})
    fit, simple = (
        pgmm.fit(pgmm.models.glmm(f"y ~ 1 + (1 | a){inner}", data, "bernoulli"))
        for inner in (" + (1 | b)", "")
    )
    assert fit.status == "boundary"
    assert fit.log_marginal.value == pytest.approx(simple.log_marginal.value, abs=2e-4)


@pytest.mark.parametrize("method", [AGHQ(), Laplace()], ids=repr)
@pytest.mark.parametrize("family", ["bernoulli", "gaussian"])
@pytest.mark.parametrize("formula", [NESTED, "y ~ x + (1 | a/b)"])
def test_two_names_for_one_factor_are_unidentified(formula, family, method):
    data = table(2, outer=10, family=family, sds=(1.5, 0, 0)).assign(b=lambda rows: rows["a"])
    fit = pgmm.fit(pgmm.models.glmm(formula, data, family), method)
    simple = pgmm.fit(pgmm.models.glmm("y ~ x + (1 | a)", data, family), method)
    assert fit.status == "unidentified"
    assert np.isnan(fit.estimates["sd_a"])
    np.testing.assert_allclose(fit.estimates["beta"], simple.estimates["beta"], atol=1e-3)


def test_the_error_on_verbagg_agrees_with_plain_sums(rng):
    """The oracle draws the 24 items, and sums over a grid for each person."""
    data = pgmm.models.load("verbagg")
    model = pgmm.models.glmm("yes ~ (1 | person) + (1 | item)", data, "bernoulli")
    at = {"beta": [-0.16], "sd_person": 1.4, "sd_item": 1.1}
    y = data.pivot(index="person", columns="item", values="yes").to_numpy()
    z = np.linspace(-6, 6, 121)

    def height(items):
        eta = -0.16 + items[:, None] + 1.4 * z
        rows = y @ special.log_expit(eta) + (1 - y) @ special.log_expit(-eta)
        persons = np.log(np.exp(rows) @ stats.norm.pdf(z) * 0.1)
        return persons.sum() + stats.norm.logpdf(items, 0, 1.1).sum()

    centre = optimize.minimize(lambda v: -height(v), special.logit(y.mean(axis=0))).x
    proposal = stats.multivariate_normal(centre, 0.021 * np.eye(24) + 0.0055)
    draws = proposal.rvs(600, rng)
    weights = np.array([height(v) for v in draws]) - proposal.logpdf(draws)
    found = pgmm.log_marginal(model, Laplace(), at=at)
    assert found.error == pytest.approx(
        special.logsumexp(weights, b=1 / 600) - found.value, rel=0.1
    )
    assert not found.messages
