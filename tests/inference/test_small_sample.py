"""The default test of every model, and the other rules that a fit can choose."""

from functools import cache

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pgmm.models import glmm
from scipy import linalg, stats

import pgmm

CLUSTERS, SIZE = 8, 12
G = np.repeat(np.arange(CLUSTERS), SIZE)
DESIGN = pd.DataFrame({"g": G, "arm": G % 2, "x": np.tile(np.linspace(-1.6, 1.6, SIZE), CLUSTERS)})
RULES = [
    {},
    {"ddf": "satterthwaite"},
    {"ddf": "between-within"},
    {"ddf": "asymptotic"},
    {"robust": True},
    {"ddf": "between-within", "robust": True},
]


def slopes(seed, count=1):
    u, v = np.random.default_rng(seed).normal(size=(2, CLUSTERS, count))[:, G]
    return 0.7 * u + 0.5 * v * DESIGN[["x"]].to_numpy()


def unequal(seed, rows=150):
    """Classes in schools, crossed with items."""
    rng = np.random.default_rng(seed)
    b, item = rng.choice(18, rows, p=np.arange(3, 21) / 207), rng.integers(7, size=rows)
    data = pd.DataFrame({"a": b % 6, "b": b, "item": item, "x": rng.normal(size=rows)})
    eta = rng.normal(size=6)[b % 6] + rng.normal(size=18)[b] + rng.normal(size=7)[item]
    eta = 1 + 0.6 * (eta + rng.normal(size=18)[b] * data["x"])
    return data.assign(arm=b % 2, f=np.array(list("pqr"))[b % 3], y=rng.poisson(np.exp(eta)))


def dense_test(x, weights, changes, variances, covariance):
    """The manual's formulas on dense matrices: the variances and df, from those of ML."""

    def terms(variances):
        precision = np.linalg.inv(np.diag(1 / weights) + np.tensordot(variances, changes, 1))
        phi = np.linalg.inv(x.T @ precision @ x)
        projected = (precision - precision @ x @ phi @ x.T @ precision) @ changes
        w = np.linalg.inv(np.einsum("aij,bji->ab", projected, projected) / 2)
        moved = changes @ precision @ x
        p = x.T @ precision @ moved
        q = moved.mT[:, None] @ (precision @ moved) - p[:, None] @ phi @ p
        step = w @ np.einsum("ij,aji->a", phi, p) / 2
        return phi, w, p, step, np.tensordot(w, q, 2) + np.tensordot(step, p, 1)

    fitted, _, _, step, _ = terms(variances)
    phi, w, p, _, added = terms(variances + step)
    scaled = linalg.sqrtm(fitted @ np.linalg.inv(phi)) @ phi  # back to the size of the fitted one
    rates = np.einsum("aii->ai", scaled @ p @ scaled.T)
    df = 2 * fitted.diagonal() ** 2 / np.einsum("ai,ab,bi->i", rates, w, rates)
    return covariance + (scaled @ added @ scaled.T).diagonal(), df


@pytest.mark.parametrize("groups", [["b"], ["a", "b"], ["b", "item"], ["a", "b", "item"]], ids=str)
def test_the_default_is_kenward_and_rogers_on_the_working_model(groups):
    data = unequal(1)
    formula = "y ~ arm + x + " + " + ".join(f"(1 | {g})" for g in groups)
    fit = pgmm.fit(glmm(formula, data, "poisson"), pgmm.Laplace())
    x = np.column_stack([np.ones(len(data)), data["arm"], data["x"]])
    effects = fit.effects("naive")["mean"]
    eta = x @ fit.estimates["beta"].values + sum(effects[f"u_{g}"][data[g]].values for g in groups)
    changes = np.array([1.0 * np.equal.outer(*[data[g].to_numpy()] * 2) for g in groups])
    variances = np.array([fit.estimates[f"sd_{g}"].item() ** 2 for g in groups])
    plain = fit.summary(ddf="asymptotic")["se"][:3] ** 2
    variance, df = dense_test(x, np.exp(eta), changes, variances, plain)
    found = fit.summary()[:3]
    assert fit.status == "converged"
    assert list(found["se"]) == pytest.approx(list(np.sqrt(variance)), rel=5e-3)
    assert list(found["df"][:2]) == pytest.approx(df[:2], rel=1e-2)
    assert found["df"].iloc[2] > 1000


@settings(max_examples=4)
@given(st.integers(0, 99), st.sampled_from([4, 6, 8]))
def test_large_counts_have_the_t_test_of_the_clusters_own_rates(seed, clusters):
    rng, data = np.random.default_rng(seed), DESIGN[G < clusters]
    u = rng.normal(size=clusters)
    y = rng.poisson(np.exp(12 + u[data["g"]]))
    found = pgmm.fit(glmm("y ~ arm + (1 | g)", data.assign(y=y), "poisson")).summary().iloc[1]
    exact = stats.ttest_ind(u[1::2], u[::2])
    assert (found["df"], found["z"]) == pytest.approx((clusters - 2, exact.statistic), abs=1e-2)


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_a_variance_of_zero_has_the_df_of_the_clusters(family):
    y = np.tile(np.random.default_rng(0).poisson(5, SIZE), CLUSTERS)
    fit = pgmm.fit(glmm("y ~ arm + (1 | g)", DESIGN.assign(y=y), family))
    assert fit.status == "boundary"
    assert fit.summary().loc["beta[arm]", "df"] == pytest.approx(CLUSTERS - 2, rel=1e-2)


def test_a_dispersion_has_the_df_of_the_rows(rng):
    data = DESIGN.assign(y=rng.gamma(4, size=len(G)))
    fit = pgmm.fit(glmm("y ~ arm + x", data, "gamma"))
    ours, plain = (fit.summary(ddf=ddf)[:3] for ddf in (None, "asymptotic"))
    assert list(ours["df"]) == pytest.approx([len(G) - 3] * 3)
    assert list(ours["se"]) == pytest.approx(list(plain["se"] * (1 - 3 / len(G)) ** -0.5))


def test_one_more_row_moves_no_error(rng):
    g = np.arange(5001) % 24
    data = pd.DataFrame({"g": g, "arm": g % 2, "x": rng.normal(size=len(g))})
    u = rng.normal(size=(24, 2))[g]
    data["y"] = rng.poisson(np.exp(0.7 * u[:, 0] + 0.3 * u[:, 1] * data["x"]))
    fits = (pgmm.fit(glmm("y ~ arm + x + (x | g)", data[:n], "poisson")) for n in (4999, 5001))
    np.testing.assert_allclose(*(fit.summary()[["se", "df"]][:3] for fit in fits), rtol=2e-3)


def test_an_ordinal_covariate_may_have_any_origin(rng):
    y = np.digitize(slopes(1)[:, 0] + 0.3 * DESIGN["x"] + rng.normal(size=len(G)), [-1, 0, 1])
    datasets = (DESIGN.assign(y=y, x=DESIGN["x"] + shift) for shift in (0, 1e7))
    tables = (pgmm.fit(glmm("y ~ arm + x + (1 | g)", x, "ordinal")).summary() for x in datasets)
    np.testing.assert_allclose(*(x[["estimate", "se", "df"]][:3] for x in tables), rtol=1e-4)


def test_the_parameters_of_a_curve_are_tested_as_fixed_effects(rng):
    g, age = np.repeat(np.arange(5), 7), np.tile(np.linspace(120, 1580, 7), 5)
    y = rng.normal((190 + rng.normal(0, 30, 5)[g]) / (1 + np.exp((730 - age) / 350)), 8)
    with pm.Model() as model:
        top = pm.Normal("top", 200, 100) + pm.Normal("u", 0, pm.HalfNormal("sd", 50), shape=5)[g]
        curve = pm.math.sigmoid((age - pm.Normal("middle", 725, 300)) / pm.Normal("scale", 350, 99))
        pm.Normal("y", top * curve, pm.HalfNormal("sigma", 10), observed=y)
    table = pgmm.fit(model).summary()
    assert list(table.index[table["role"] == "fixed"]) == ["top", "middle", "scale"]
    assert list(table["df"][["middle", "scale"]]) == pytest.approx([35 - 5 - 2] * 2, rel=0.02)


def test_a_dispersion_term_is_tested_however_it_is_coded(rng):
    data = unequal(0).assign(y=rng.normal(0, 10, 150))
    models = (glmm("y ~ x + (1 | b)", data, "gaussian", dispersion=x) for x in ("~ f", "~ 0 + f"))
    np.testing.assert_allclose(*(pgmm.fit(model).anova() for model in models), rtol=1e-5)


def test_between_within_counts_each_stratum_of_a_split_plot(rng):
    plot = np.repeat(np.arange(18), 4)
    data = {"block": plot // 3, "plot": plot, "variety": np.array(list("abc"))[plot % 3]}
    data |= {"dose": np.tile(np.arange(4.0), 18), "y": rng.poisson(3 + plot % 5)}
    model = glmm("y ~ variety + dose + (1 | block) + (1 | plot)", data, "poisson")
    fit = pgmm.fit(model, pgmm.Laplace(), ddf="between-within")
    assert list(fit.summary()["df"][:4]) == [5, 10, 10, 53]
    assert list(fit.anova()["den_df"]) == [10, 53]


@cache
def counts(**options):
    return pgmm.fit(glmm("y ~ f + x + (1 | b)", unequal(2), "poisson"), **options)


@pytest.mark.parametrize("options", RULES, ids=str)
def test_every_table_follows_the_errors_that_the_fit_chose(options, tmp_path):
    chosen, default = counts(**options), counts()
    chosen.save(tmp_path / "fit.nc")
    bare = pgmm.load(tmp_path / "fit.nc")
    for name, arguments in {"summary": (), "cov": (), "anova": (), "test": ("x = 0.1",)}.items():
        for fit, asked in [(default, options), (bare, {})]:
            found = getattr(fit, name)(*arguments, **asked)
            pd.testing.assert_frame_equal(found, getattr(chosen, name)(*arguments))
    row = chosen.summary().loc["beta[f[q]]"]
    contrast = chosen.contrasts("f", against="p", adjust="none").iloc[0]
    assert list(contrast) == pytest.approx(list(row[contrast.index]), rel=1e-4)
    assert chosen.test(f"f[q] = {row['upper']}")["p"].item() == pytest.approx(0.05)
    assert bool(options) == (row["p"] != default.summary().loc["beta[f[q]]", "p"])
    many = pgmm.fit_many(counts().solution.structure.model, unequal(2)[["y"]], **options)
    assert list(many.summary("f[q]")[["se", "df"]].iloc[0]) == pytest.approx(
        list(row[["se", "df"]]), rel=2e-3
    )


def test_a_robust_f_test_of_equal_arms_has_the_wishart_df_of_its_definition(rng):
    """Each arm's mean has its own chi-squared variance, on three df."""
    g = np.repeat(np.arange(12), 3)
    data = {"g": g, "f": np.array(list("abc"))[g % 3], "y": rng.normal(size=36) + g**2 / 30}
    found = pgmm.fit(glmm("y ~ f + (1 | g)", data, "gaussian"), robust=True).anova().iloc[0]
    wishart = 2 * 3 / (3 * 2 / 3 * (2 / 3) ** 2)
    arms = data["y"].reshape(4, 3, 3).mean(axis=2)
    precisions = 4 / arms.var(axis=0, ddof=1)
    means = arms.mean(axis=0)
    squares = precisions @ (means - np.average(means, weights=precisions)) ** 2
    assert found["den_df"] == pytest.approx(wishart - 1, rel=1e-4)
    assert found["F"] == pytest.approx(squares / 2 * (wishart - 1) / wishart, rel=1e-4)


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_many_responses_with_slopes_get_the_errors_of_single_fits(family):
    y = np.random.default_rng(0).poisson(np.exp(slopes(4, 4) * [1, 0.3, 0.1, 0]))
    models = [glmm("y ~ arm + x + (x | g)", DESIGN.assign(y=x), family) for x in y.T]
    table = pgmm.fit_many(models[0], y).summary("arm")
    alone = pd.DataFrame([pgmm.fit(x).summary().loc["beta[arm]"] for x in models])
    assert {"converged", "boundary"} == set(table["status"])
    np.testing.assert_allclose(table[["se", "df"]], alone[["se", "df"]], rtol=3e-3)


def test_small_p_values_are_as_rare_as_they_say_with_few_clusters():
    rng = np.random.default_rng(0)
    y = 0.3 * rng.normal(size=(CLUSTERS, 3000))[G] + rng.normal(size=(len(G), 3000))
    model = glmm("y ~ arm + (1 | g)", DESIGN.assign(y=y[:, 0]), "gaussian")
    p = pgmm.fit_many(model, y, n_jobs=1).summary("arm")["p"]
    assert 0.03 < (p < 0.05).mean() < 0.065
    assert (p < 0.002).sum() <= stats.binom.isf(0.05, len(p), 0.002)


def test_small_binary_clusters_keep_their_power():
    rng, g = np.random.default_rng(0), np.repeat(np.arange(20), 4)
    eta = -0.3 + 1.5 * (g % 2 - 0.5)[:, None] + rng.normal(size=(20, 400))[g]
    y = rng.logistic(size=eta.shape) < eta
    model = glmm("y ~ arm + (1 | g)", {"g": g, "arm": g % 2, "y": y[:, 0]}, "bernoulli")
    assert (pgmm.fit_many(model, y, n_jobs=1).summary("arm")["p"] < 0.05).mean() > 0.45


def test_a_known_sd_leaves_the_z_test_of_maximum_likelihood():
    y = np.random.default_rng(0).poisson(np.exp(slopes(5)[:, 0]))
    with pm.Model() as model:
        u = pm.Normal("u", 0, 0.7, shape=CLUSTERS)
        pm.Poisson("y", pm.math.exp(pm.Normal("a") + u[G]), observed=y)
    default, plain = (pgmm.fit(model, reml=x, effects=["u"]).summary() for x in (None, False))
    pd.testing.assert_frame_equal(default, plain, rtol=1e-4)


def test_a_study_tests_a_coefficient_with_a_bounded_prior_as_fit_does():
    data, at = DESIGN.assign(y=slopes(0)[:, 0]), {"beta": [0, 0], "sd_g": 1, "sigma": 1}
    models = (
        glmm("y ~ arm + (1 | g)", data, "gaussian", priors=priors)
        for priors in (None, {"beta": pm.Uniform.dist(-50, 50)})
    )
    options = {"at": at, "replicates": 12, "prob": 0.6, "alpha": 0.4, "random_seed": 1, "n_jobs": 1}
    tables = (pgmm.study.recovery(x, pgmm.Laplace(), **options) for x in models)
    np.testing.assert_allclose(*(x[["coverage", "power", "rmse"]] for x in tables), rtol=1e-3)


def test_few_long_series_of_counts_have_about_the_df_of_the_series(rng):
    g, t = np.repeat(np.arange(8), 80), np.tile(np.arange(80.0), 8)
    walks = rng.normal(size=(8, 1)) + 0.05 * rng.normal(size=(8, 80)).cumsum(axis=1)
    data = {"g": g, "t": t, "arm": g % 2, "y": rng.poisson(np.exp(2 + walks.ravel()))}
    fit = pgmm.fit(glmm("y ~ arm + ou(t | g)", data, "poisson"), pgmm.Laplace())
    assert fit.summary().loc["beta[arm]", "se"] > fit.summary(ddf="asymptotic")["se"].iloc[1]
    assert 5 < fit.summary().loc["beta[arm]", "df"] < 12
