"""Marginal means, their slopes and their differences.

Stored values are from emmeans and marginaleffects: see ``references/means.R``.
"""

import json
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pgmm.models import glmm
from scipy import special, stats

import pgmm
from pgmm.results.letters import letters

FOLDER = Path(__file__).parents[1] / "data"
DATA, R = pd.read_csv(FOLDER / "means.csv"), json.loads((FOLDER / "means.json").read_text())
DATA = DATA.assign(share=special.expit(DATA["y"]), amount=DATA["pos"] * (DATA["zi"] > 0))


@cache
def fit(formula, family="gaussian", like_r=False, **options):
    model = glmm(formula, DATA, family, **options)
    return pgmm.fit(model, pgmm.Laplace(), reml=False) if like_r else pgmm.fit(model)


def linear():
    return fit("y ~ arm * f + arm * x + sex + (1 | g)")


def nested():
    return fit("y ~ arm / strain + f + (1 | g)")


def root():
    return fit("sqrt(pos) ~ arm + f + poly(x, 2) + (1 | g)")


def zeros():
    return fit("zi ~ arm + f + (1 | g)", "poisson", True, zero="~ sex + arm")


def risks():
    return fit("event ~ arm * x + f", "bernoulli", True)


ALL = ("estimate", "se", "df", "lower", "upper", "p")
OWN_ROWS = {"over": "data", "scale": "response"}
IN_R = {
    "equal": (lambda: linear().means("arm"), ALL[:5]),
    "proportional": (lambda: linear().means("arm", over="proportional"), ALL[:5]),
    "pairs_by": (lambda: linear().contrasts("f", by="arm"), ALL),
    "trends": (lambda: linear().trends("x", by="arm"), ALL),
    "trend_pairs": (lambda: linear().contrasts("arm", trend="x"), ALL),
    "nested": (lambda: nested().means("f"), ALL[:5]),
    "nested_outer": (lambda: nested().means("arm"), ALL[:5]),
    "shifted_log": (lambda: fit("log(pos + 1) ~ arm + f + (1 | g)").means("f"), ALL[:5]),
    "root": (lambda: root().means("f"), ALL[:5]),
    "root_pairs": (lambda: root().contrasts("f", scale="response"), ALL[:2]),
    "curve": (lambda: root().trends("x", by="x", at={"x": [2, 6]}), ALL),
    "ratios": (
        lambda: fit("log10(pos) ~ arm + f + (1 | g)").contrasts("f", exponentiate=True),
        ALL,
    ),
    "rates": (
        lambda: fit("count ~ arm * sex + x + offset(log(days)) + (1 | g)", "poisson", True).means(
            "arm"
        ),
        ("estimate", "se", "lower", "upper"),
    ),
    "trials": (
        lambda: fit("cbind(hits, size - hits) ~ arm + f + (1 | g)", "binomial", True).means(
            "arm", over="proportional"
        ),
        ("estimate", "se", "lower", "upper"),
    ),
    "zeros": (lambda: zeros().means("arm"), ALL[:2]),
    "zeros_predictor": (
        lambda: zeros().contrasts("arm", scale="predictor", exponentiate=True),
        ("estimate", "se", "lower", "upper"),
    ),
    "latent": (
        lambda: fit("grade ~ arm + f + (1 | g)", "ordinal").means(
            "arm", scale="link", ddf="asymptotic"
        ),
        ALL[:2],
    ),
    "grades": (lambda: fit("grade ~ arm + f", "ordinal", True).means("arm"), ALL[:2]),
    "risk_differences": (lambda: risks().contrasts("arm", against="a", **OWN_ROWS), ALL[:2]),
    "risks_by": (
        lambda: risks().contrasts("x", by="f", at={"x": [6, 2]}, **OWN_ROWS),
        ALL[:2],
    ),
    "risk_slopes": (lambda: risks().trends("x", by="arm", **OWN_ROWS), ALL[:2]),
}


@pytest.mark.parametrize("name", IN_R)
def test_tables_agree_with_r(name):
    make, columns = IN_R[name]
    table = make().rename(columns={"mean": "estimate"})
    for column in columns:
        assert list(table[column]) == pytest.approx(R[name][column], rel=1e-3, abs=1e-5), column


def test_comparisons_with_one_level_have_dunnetts_adjustment():
    table = linear().contrasts("f", against="p")
    for column in ("lower", "upper", "p"):  # which R finds by simulation, to about 1e-3
        assert list(table[column]) == pytest.approx(R["against"][column], abs=2e-3)


def test_letters_agree_with_multcomp():
    table = linear().means(["f", "arm"], letters=True)
    assert {" ".join(cell): own for cell, own in table["letters"].items()} == R["letters"]


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.integers(2, 9), st.integers(0, 10**6))
def test_means_share_a_letter_exactly_if_they_do_not_differ(count, seed):
    rng = np.random.default_rng(seed)
    differs = np.triu(rng.random((count, count)) < rng.random(), 1)
    found = [set(own) for own in letters(rng.normal(size=count), differs | differs.T)]
    assert all(found)
    for i, j in zip(*np.triu_indices(count, 1), strict=True):
        assert found[i].isdisjoint(found[j]) == differs[i, j]


MODELS = {
    "log": ("log(pos) ~ arm + x + (x | g)", "gaussian", {}),
    "logit": ("event ~ arm * x + (1 | g)", "bernoulli", {}),
    "slopes": ("event ~ arm + (1 | g) + (0 + x | g)", "bernoulli", {"link": "probit"}),
    "trials": ("cbind(hits, size - hits) ~ arm + f + (1 | g)", "binomial", {"link": "cloglog"}),
    "offset": ("count ~ arm + offset(log(days)) + (1 | g)", "poisson", {}),
    "structure": ("count ~ arm + x + homcs(0 + factor(sex) | g)", "poisson", {}),
    "inflated": ("zi ~ arm + x + (1 | g)", "poisson", {"zero": "~ arm + sex"}),
    "two effects": ("amount ~ arm + (1 | g)", "hurdle_gamma", {"zero": "~ sex + (1 | f)"}),
    "lognormal": ("pos ~ arm + x + (1 | g)", "lognormal", {}),
    "dispersion": ("pos ~ x + (1 | g)", "lognormal", {"dispersion": "~ arm"}),
    "ordinal": ("grade ~ arm + x + (1 | g)", "ordinal", {}),
}


def model_of(name):
    formula, family, options = MODELS[name]
    return fit(formula, family, True, **options)


@pytest.mark.parametrize("name", MODELS)
def test_population_means_are_those_of_data_simulated_from_the_fit(name):
    """Rows that already have a level stay as they are when the level is set."""
    found, rows = model_of(name), (DATA["arm"] == "b").to_numpy()
    (drawn,) = (x for x in found.simulate(400, random_seed=1).values() if "row" in x.dims)
    drawn = drawn.to_numpy()[:, rows] == 3 if name == "ordinal" else drawn.to_numpy()[:, rows]
    weights = DATA["size"] if name == "trials" else pd.Series(1, DATA.index)
    each = drawn.sum(axis=1) / weights[rows].sum()
    predicted = found.predict(DATA.assign(arm="b"), cluster="population")["mean"].to_numpy()
    predicted = predicted.reshape(len(DATA), -1)[:, -1]
    assert abs(np.average(predicted[rows], weights=weights[rows]) - each.mean()) < 3.5 * stats.sem(
        each
    )
    mean = np.average(predicted, weights=weights)
    table = found.means("arm", over="data", cluster="population")
    assert table["mean"].loc[["b"]].iloc[-1] == pytest.approx(
        np.exp(mean) if name == "log" else mean
    )


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    ("over", "cluster"), [("grid", "zero"), ("grid", "population"), ("data", "population")]
)
def test_contrasts_are_those_of_the_printed_means(name, over, cluster):
    found, options = model_of(name), {"over": over, "cluster": cluster}
    a, b, _ = found.means("arm", **options)["mean"].to_numpy().reshape(3, -1)
    scales = {"response": lambda x: x, "log": np.log}
    if name != "ordinal":
        link = MODELS[name][2].get("link", "logit" if name == "logit" else "log")
        scales["link"] = {
            "logit": special.logit,
            "probit": special.ndtri,
            "cloglog": lambda p: np.log(-np.log1p(-p)),
            "log": np.log,
        }[link]
    for scale, function in scales.items():
        table = found.contrasts("arm", scale=scale, **options)
        assert table["estimate"].to_numpy()[::3] == pytest.approx(function(a) - function(b))
        assert list(table["p"] < 0.05) == list(table["lower"] * table["upper"] > 0)


def test_the_error_of_a_marginal_effect_includes_that_of_the_variance():
    found = model_of("logit")
    nodes, weights = special.roots_hermitenorm(60)

    def difference(values):
        b0, b, _, slope, extra, _, sd = values
        etas = b0 + b + (slope + extra) * DATA["x"].to_numpy(), b0 + slope * DATA["x"].to_numpy()
        risks = [special.expit(eta[:, None] + sd * nodes).mean(axis=0) @ weights for eta in etas]
        return (risks[0] - risks[1]) / weights.sum()

    values = found.summary()["estimate"].to_numpy()
    slope = (
        np.array([difference(values + h) - difference(values - h) for h in 1e-5 * np.eye(7)]) / 2e-5
    )
    for robust in (False, True):
        row = found.contrasts("arm", cluster="population", robust=robust, **OWN_ROWS).loc["a - b"]
        se = np.sqrt(slope @ found.cov(robust=robust).to_numpy() @ slope)
        assert (row["estimate"], row["se"]) == pytest.approx((-difference(values), se), rel=1e-5)


@pytest.mark.parametrize("name", ["logit", "inflated", "two effects", "lognormal", "ordinal"])
def test_the_mean_over_like_rows_has_the_error_of_their_prediction(name):
    found, row = model_of(name), {"arm": "b", "x": 3, "sex": 1}
    at = {key: row[key] for key in found.solution.structure.model.formula.covariates.rows}
    table = found.means(None, at=at, over="data", cluster="population")
    predicted = found.predict(pd.DataFrame([row]), cluster="population")
    columns = ["mean", "lower", "upper"]
    assert table[columns].to_numpy() == pytest.approx(predicted[columns].to_numpy(), rel=1e-4)


@pytest.mark.parametrize("name", ["log", "logit", "inflated", "ordinal"])
def test_trends_are_slopes_of_the_means(name):
    found, options = model_of(name), {"scale": "response", "cluster": "population"}
    means = found.means("arm", by="x", at={"x": [2.99, 3.01]}, **options)["mean"]
    slopes = found.trends("x", by="arm", at={"x": 3}, **options)["estimate"]
    assert list(slopes) == pytest.approx(
        list((means[3.01] - means[2.99]) / 0.02), rel=1e-4, abs=1e-7
    )


def test_the_overall_mean_is_that_of_the_means():
    assert linear().means(None).at["overall", "mean"] == pytest.approx(
        linear().means("f")["mean"].mean()
    )


def test_a_smooth_stays_in_the_means_with_its_own_error():
    found = pgmm.fit(
        glmm(
            "y ~ arm + s(x, k=6) + (1 | g)",
            DATA.assign(y=DATA["y"] + np.sin(DATA["x"])),
            "gaussian",
        )
    )
    rows = pd.DataFrame({"arm": "a", "x": [2, 5]})
    predicted = found.predict(rows, cluster="zero")
    table = found.means("x", at={"arm": "a", "x": [2, 5]})
    assert table[["mean", "se"]].to_numpy() == pytest.approx(
        predicted[["mean", "sd"]].to_numpy(), rel=1e-4
    )
    fall = found.contrasts("x", at={"x": [2, 5]}).iloc[0]
    assert abs(fall["estimate"] - (np.sin(2) - np.sin(5) - 0.4)) < 3 * fall["se"] < 0.6


def test_a_variable_that_moves_only_the_dispersion_is_no_part_of_the_grid():
    found = fit("y ~ strain + x + (1 | g)", dispersion="~ arm")
    assert found.means(None)["mean"].item() == pytest.approx(found.means("strain")["mean"].mean())
    with pytest.raises(ValueError, match="changes no mean"):
        found.contrasts("arm")


@pytest.mark.parametrize("term", ["ar1(0 + factor(t) | g)", "diag(0 + factor(t) | g)"])
def test_a_time_that_is_a_factor_only_in_a_random_term_is_held_at_its_mean(term):
    data = DATA.assign(t=DATA.groupby("g").cumcount()).query("t < 4").iloc[:-2]
    found = pgmm.fit(glmm(f"y ~ arm * t + {term}", data, "gaussian", dispersion="~ 0"))
    intercept, _, _, slope, *_ = found.estimates["beta"].values
    for cluster in ("zero", "population"):
        mean = found.means("arm", cluster=cluster).at["a", "mean"]
        assert mean == pytest.approx(intercept + slope * data["t"].mean())
        assert found.trends("t", by="arm", cluster=cluster).at["a", "estimate"] == pytest.approx(
            slope
        )
    later = found.predict({"arm": ["a"], "t": [9]}, cluster="zero")["mean"].item()
    assert later == pytest.approx(intercept + 9 * slope)


def test_a_jump_is_no_part_of_a_slope():
    found = fit("y ~ days + I(days > 10) + (1 | g)")
    slope = found.trends("days", over="data")["estimate"].item()
    assert slope == pytest.approx(found.estimates["beta"].item(1))


def test_classes_cut_from_a_number_and_two_valued_numbers_are_averaged_as_factors():
    data = DATA.assign(
        band=pd.cut(DATA["x"], [0, 3, 5, 99]).astype(str), who=DATA["sex"].astype(str)
    )
    plain = pgmm.fit(glmm("y ~ arm * band + who + (1 | g)", data, "gaussian"))
    inline = fit("y ~ arm * cut(x, c(0, 3, 5, 99)) + sex + (1 | g)")
    for over in ("grid", "proportional"):
        for ours, theirs in (("arm", "arm"), ("cut(x, c(0, 3, 5, 99))", "band")):
            expected = plain.means(theirs, over=over).to_numpy()
            assert inline.means(ours, over=over).to_numpy() == pytest.approx(expected, rel=1e-5)


def test_a_nested_factor_has_only_its_own_levels():
    assert nested().means("strain").notna().all(axis=None)
    pairs = nested().contrasts("strain", by="arm").index.tolist()
    assert pairs[2:] == [("a", "a2 - a3"), ("b", "b1 - b2"), ("c", "c1 - c2")]


def test_a_wide_sparse_design_is_averaged_like_any_other():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"line": np.arange(1200) % 150, "site": np.arange(1200) // 300})
    data["y"] = rng.normal(size=1200) + data["site"]
    found = pgmm.fit(glmm("y ~ factor(line) + factor(site)", data, "gaussian"))
    assert list(found.means("site")["mean"]) == pytest.approx(
        list(data.groupby("site")["y"].mean())
    )


def test_frequencies_count_as_their_rows():
    data = DATA.assign(w=1 + DATA["sex"])
    long = pgmm.fit(
        glmm("event ~ arm + f + x", data.loc[data.index.repeat(data["w"])], "bernoulli")
    )
    short = pgmm.fit(glmm("event ~ arm + f + x", data, "bernoulli", weights="w"))
    for over in ("grid", "proportional", "data"):
        assert list(short.means("arm", over=over)["mean"]) == pytest.approx(
            list(long.means("arm", over=over)["mean"])
        )


@pytest.mark.parametrize(
    ("name", "scale", "ratio"),
    [
        ("log", "link", "ratio of geometric means"),
        ("logit", "link", "odds ratio"),
        ("logit", "log", "risk ratio"),
        ("trials", "link", "hazard ratio"),
        ("offset", "link", "rate ratio"),
        ("slopes", "logit", "odds ratio"),
    ],
)
def test_a_ratio_is_named_for_what_it_is(name, scale, ratio):
    table = model_of(name).contrasts("arm", scale=scale, cluster="population", exponentiate=True)
    assert (table.attrs["ratio"], table.index[0]) == (ratio, "a / b")
    for shown in (repr(table.round(2)), table._repr_html_()):
        assert "population of clusters" in " ".join(shown.split())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: model_of("slopes").contrasts("arm", exponentiate=True),
            "probit link.*scale='log'",
        ),
        (lambda: root().contrasts("arm", exponentiate=True), "sqrt.*not the log of any ratio"),
        (lambda: linear().contrasts("arm", scale="log"), "positive means"),
        (lambda: zeros().contrasts("arm", scale="logit"), "proportions"),
        (lambda: zeros().contrasts("sex", scale="predictor"), "not in the mean's linear"),
        (lambda: zeros().means("arm", scale="predictor", cluster="population"), "one cluster"),
        (lambda: linear().trends("arm"), "takes? 'arm' for levels"),
        (lambda: linear().means("arm", by="x", over="data"), "cannot sort the rows"),
        (lambda: linear().means("arm", over="all"), "over must be one of"),
        (lambda: linear().contrasts(None), "Name a variable"),
        (lambda: nested().means("f", at={"arm": "a", "strain": "b1"}), "No row of the data"),
        (lambda: pgmm.fit(pgmm.models.cbpp()).means("period"), "terms of a formula"),
    ],
)
def test_what_has_no_answer_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
