"""The tests of a zero variance, against formulas written out for each family."""

import declarations
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pgmm.models import glmm
from scipy import optimize, special, stats

import pgmm
from pgmm import variance_test

INTERCEPT, SLOPE = "y ~ x + (1 | g)", "y ~ x + (0 + x | g)"


def frame(family, seed=0, sd=0.5, slope=False, clusters=30, size=8):
    rng = np.random.default_rng(seed)
    g = np.repeat(np.arange(clusters), size)
    x = rng.normal(size=len(g))
    eta = 0.5 + 0.5 * x + rng.normal(0, sd, clusters)[g] * (x if slope else 1)
    noise = {"nb2": rng.gamma(2, 0.5, len(g)), "zip": rng.random(len(g)) < 0.7}.get(family, 1)
    chance = special.expit(eta)
    y = rng.binomial(1, chance) if family == "bernoulli" else rng.poisson(np.exp(eta) * noise)
    return pd.DataFrame({"y": y, "x": x, "g": g})


def log_density(family, y, eta, other):
    if family == "nb2":
        return stats.nbinom.logpmf(y, np.exp(other), special.expit(other - eta))
    if family == "zip":
        psi = special.expit(other)
        return np.log(psi * stats.poisson.pmf(y, np.exp(eta)) + (1 - psi) * (y == 0))
    if family == "poisson":
        return stats.poisson.logpmf(y, np.exp(eta))
    return stats.bernoulli.logpmf(y, special.ndtr(eta))


def null_fit(family, data):
    """The maximum without effects: its linear predictor, its dispersion and its value."""
    y, x = data["y"].to_numpy(), data["x"].to_numpy()

    def loss(p):
        return -log_density(family, y, p[0] + p[1] * x, p[2]).sum()

    best = optimize.minimize(loss, np.zeros(3), jac="3-point", tol=1e-8)
    return best.x[0] + best.x[1] * x, best.x[2], -best.fun


def lin(family, data, slope):
    """Lin's statistic, with every expectation summed over the support."""
    x, g, y = (data[name].to_numpy() for name in "xgy")
    eta, other, _ = null_fit(family, data)
    z, h = x if slope else np.ones(len(x)), 1e-4
    support = np.arange(2 if family == "bernoulli" else 150)[:, None]

    def f(step=0.0, shift=0.0):
        return log_density(family, support, eta + step, other + shift)

    p, first, second = np.exp(f()), (f(h) - f(-h)) / (2 * h), (f(h) - 2 * f() + f(-h)) / h**2
    seen = y, np.arange(len(y))
    score = (np.bincount(g, z * first[seen]) ** 2).sum() / 2 + z**2 @ second[seen] / 2
    parts = [z**2 * (first**2 + second) / 2, first, first * x, (f(0, h) - f(0, -h)) / (2 * h)]
    information = np.einsum("aij,bij,ij->ab", parts, parts, p)
    own = z**2 * (p * first**2).sum(axis=0)
    pairs = ((np.bincount(g, own) ** 2).sum() - own @ own) / 2
    cross = information[0, 1:]
    left = pairs + information[0, 0] - cross @ np.linalg.pinv(information[1:, 1:]) @ cross
    return score / np.sqrt(left)


# Beyond the canonical links some of the information is observed, and so differs by sampling error.
@pytest.mark.parametrize(
    ("family", "slope", "rel"),
    [
        ("poisson", False, 1e-5),
        ("poisson", True, 1e-5),
        ("bernoulli", False, 0.002),
        ("nb2", True, 0.02),
        ("zip", False, 0.05),
    ],
)
def test_score_is_lins_statistic(family, slope, rel):
    data, link = frame(family, 0, 0.3, slope), "probit" if family == "bernoulli" else None
    found = variance_test(glmm(SLOPE if slope else INTERCEPT, data, family, link), kind="score")
    assert found.statistic == pytest.approx(lin(family, data, slope), rel=rel)
    assert found.pvalue == pytest.approx(stats.norm.sf(found.statistic))


@pytest.mark.parametrize(("family", "slope"), [("poisson", False), ("nb2", True)])
def test_likelihood_ratio_has_the_boundary_distribution(family, slope):
    data = frame(family, slope=slope)
    model = glmm(SLOPE if slope else INTERCEPT, data, family)
    ratio = 2 * (pgmm.fit(model).log_marginal.value - null_fit(family, data)[2])
    found = variance_test(model, kind="lrt")
    assert found.statistic == pytest.approx(ratio, abs=1e-3)
    assert found.pvalue == pytest.approx(stats.chi2.sf(ratio, 1) / 2, rel=1e-3)


@pytest.mark.parametrize("kind", ["lrt", "bootstrap"])
def test_identical_clusters_give_no_evidence(kind):
    data = frame("poisson").assign(x=np.arange(240) % 8, y=np.arange(240) % 4)
    found = variance_test(glmm(INTERCEPT, data, "poisson"), kind=kind, replicates=9)
    assert (found.statistic, found.pvalue) == (0, 1)


def test_bootstrap_is_seeded_and_has_the_exact_distribution_of_a_balanced_layout():
    data = frame("poisson", 3, clusters=6, size=4)
    data["y"] = np.random.default_rng(3).normal(size=24) + 0.2 * data["g"]
    model = glmm("y ~ 1 + (1 | g)", data, "gaussian")
    exact = stats.f_oneway(*data["y"].to_numpy().reshape(6, 4)).pvalue
    found = variance_test(model, kind="bootstrap", replicates=150, random_seed=1)
    assert found.statistic > 0
    assert found.pvalue == pytest.approx(exact, abs=3 * np.sqrt(exact * (1 - exact) / 150))
    again = [variance_test(model, kind="bootstrap", replicates=9, random_seed=2) for _ in range(2)]
    assert again[0] == again[1]


def test_score_has_its_size():
    models = (glmm(INTERCEPT, frame("poisson", seed, 0), "poisson") for seed in range(150))
    statistics = np.array([variance_test(model).statistic for model in models])
    assert abs(statistics.mean()) < 0.35 and 0.8 < statistics.std() < 1.2
    assert 0.01 <= np.mean(statistics > stats.norm.isf(0.05)) <= 0.1


@pytest.mark.parametrize("kind", ["score", "lrt"])
@pytest.mark.parametrize("name", ["non_centred", "mean_inside", "precision", "dims_module"])
def test_spelling_does_not_matter(name, kind):
    found, plain = (
        variance_test(declarations.EQUIVALENT[k](), kind=kind) for k in (name, "centred")
    )
    assert found.statistic == pytest.approx(plain.statistic, abs=1e-3)


@settings(max_examples=6, deadline=None, derandomize=True)
@given(seed=st.integers(0, 1000), family=st.sampled_from(["poisson", "zip"]))
def test_a_weight_is_a_repeated_row_and_units_do_not_matter(seed, family):
    data = frame(family, seed).assign(w=np.random.default_rng(seed).integers(0, 4, 240))
    repeated = data.loc[data.index.repeat(data["w"])].assign(x=lambda d: 1e3 * d["x"] + 50)
    expected = variance_test(glmm(INTERCEPT, repeated, family)).statistic
    found = variance_test(
        glmm(INTERCEPT, data, family, weights="w", weights_are="frequency")
    ).statistic
    assert found == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(("bar", "df"), [("||", 1), ("|", 2)])
def test_other_components_are_kept(bar, df):
    data = frame("poisson")
    model = glmm(f"y ~ x + (1 + x {bar} g)", data, "poisson")
    full = pgmm.fit(model).log_marginal.value
    for effect, rest in [("u_g[Intercept]", SLOPE), ("u_g[x]", INTERCEPT)]:
        ratio = 2 * (full - pgmm.fit(glmm(rest, data, "poisson")).log_marginal.value)
        found = variance_test(model, effect=effect, kind="lrt")
        assert found.statistic == pytest.approx(ratio, abs=1e-3)
        tails = [stats.chi2.sf(ratio, k) for k in (df - 1, df) if k]
        assert found.pvalue == pytest.approx(sum(tails) / 2 if ratio > 1e-4 else 1, rel=0.01)
    with pytest.raises(pgmm.StructureError, match="Use kind='lrt'"):
        variance_test(model, effect="u_g[x]", kind="score")


def test_another_effect_is_kept():
    model = declarations.two_independent_effects()
    heights = [pgmm.fit(m).log_marginal.value for m in (model, declarations.centred())]
    found = variance_test(model, effect="v", kind="lrt")
    assert found.statistic == pytest.approx(2 * (heights[0] - heights[1]), abs=1e-3)
    with pytest.raises(ValueError, match="one of 'u' and 'v'"):
        variance_test(model)


def test_a_non_centred_effect_goes_by_either_name():
    model = declarations.deterministic_wrappers()
    assert variance_test(model, effect="z") == variance_test(model, effect="u")


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("gaussian", {"kind": "wald"}, "kind must be one of"),
        ("gaussian", {"effect": "sigma"}, "one of 'u'"),
        ("gaussian", {"replicates": 0}, "replicates"),
        ("correlated_slopes_centred", {"kind": "lrt"}, r"3 parameters vanish.*'b\[0\]'"),
        ("gamma_frailty", {}, "no scale"),
    ],
)
def test_what_cannot_be_tested_is_refused(name, options, message):
    with pytest.raises(ValueError, match=message):
        variance_test(declarations.SUPPORTED[name](), **options)


def test_single_binary_rows_say_nothing_of_a_variance():
    model = glmm("y ~ 1 + (1 | g)", frame("bernoulli", size=1), "bernoulli")
    with pytest.raises(pgmm.StructureError, match="more than one row"):
        variance_test(model)


@pytest.mark.parametrize("kind", [None, "calibrated-lrt"])
def test_a_balanced_design_has_the_f_test_of_its_analysis_of_variance(rng, kind):
    g = np.repeat(np.arange(6), 5)
    y = rng.normal(size=30) + rng.normal(size=6)[g]
    model = glmm("y ~ arm + (1 | g)", {"y": y, "g": g, "arm": g % 2}, "gaussian")
    means = y.reshape(3, 2, 5).mean(axis=2)
    f = 5 * means.var(axis=0, ddof=1).mean() / y.reshape(6, 5).var(axis=1, ddof=1).mean()
    assert variance_test(model, kind=kind).pvalue == pytest.approx(stats.f.sf(f, 4, 24), rel=1e-3)


def test_of_nested_variances_the_outer_is_tested_against_the_inner(rng):
    b = np.repeat(np.arange(15), 4)
    y = rng.normal(size=60) + 2 * rng.normal(size=15)[b] + 3 * rng.normal(size=5)[b // 3]
    model = glmm("y ~ 1 + (1 | a) + (1 | b)", {"y": y, "a": b // 3, "b": b}, "gaussian")
    found = variance_test(model, effect="u_a")
    exact = stats.f_oneway(*y.reshape(5, 3, 4).mean(axis=2)).pvalue
    assert (found.kind, found.pvalue) == ("calibrated-lrt", pytest.approx(exact, rel=1e-3))


def test_by_default_a_whole_vector_is_tested_by_the_bootstrap():
    model = glmm("y ~ x + (1 + x | g)", frame("poisson"), "poisson")
    assert variance_test(model, replicates=4, random_seed=0).kind == "bootstrap"


def test_the_calibration_of_a_slope_does_not_depend_on_its_units():
    data = frame("poisson", slope=True, sd=0.2)
    models = (glmm(SLOPE, data.assign(x=data["x"] * unit), "poisson") for unit in 1.3 ** np.r_[:12])
    first, *others = (variance_test(model).pvalue for model in models)
    assert others == pytest.approx([first] * 11, rel=1e-3)
