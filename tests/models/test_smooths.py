"""Smooths against mgcv's fits by REML, which `references/smooths.R` stores."""

import json
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pgmm.models import glmm

import pgmm

FOLDER = Path(__file__).parents[1] / "data"
DATA = pd.read_csv(FOLDER / "smooths.csv")
STORED = json.loads((FOLDER / "smooths.json").read_text())
NEW, FITS = pd.DataFrame(STORED["new"]).astype({"g": int}), STORED["fits"]


@cache
def fitted(formula, family):
    return pgmm.fit(glmm(formula, DATA, family))


@pytest.mark.parametrize("name", FITS)
def test_a_fit_is_that_of_mgcv(name):
    """Outside Gaussian models, mgcv's is a Laplace approximation."""
    stored = FITS[name]
    fit, is_exact = fitted(stored["formula"], stored["family"]), stored["family"] == "gaussian"
    table, link = fit.smooths(), fit.predict(NEW, scale="link")
    assert fit.reml
    assert table["edf"].to_numpy() == pytest.approx(stored["edf"], abs=0.002 if is_exact else 0.02)
    errors = (link["mean"] - stored["link"]) / stored["link_se"]
    assert errors.abs().max() < (0.002 if is_exact else 0.15)
    # mgcv takes the smoothness for known.
    assert (link["sd"] / stored["link_se"]).between(0.999, 1.2).all()
    has_line = [
        f"beta_{x.name}" in fit.estimates for x in fit.solution.structure.model.formula.terms
    ]
    assert table["p"][has_line].to_numpy() == pytest.approx(
        np.array(stored["p"])[has_line], rel=0.03, abs=1e-6
    )
    assert any("k may be too small" in x for x in fit.messages) == (name == "smallest")


def test_a_band_is_that_of_mgcv():
    stored = FITS["cubic"]
    band = fitted(stored["formula"], "gaussian").band("s(a)", NEW, ddf="asymptotic")
    assert band["estimate"].to_numpy() == pytest.approx(stored["first"], abs=1e-4)
    assert (band["se"] / stored["first_se"]).between(1, 1.1).all()
    assert (band["upper"] - band["estimate"]).to_numpy() == pytest.approx(1.96 * band["se"], 0.02)


def test_one_new_row_needs_no_other_level_of_by():
    stored = FITS["by_factor"]
    found = fitted(stored["formula"], "gaussian").predict(NEW[:1])
    assert found["mean"].item() == pytest.approx(stored["link"][0], abs=1e-3)


def test_a_basis_that_sees_nothing_is_reported():
    rng = np.random.default_rng(0)
    data = DATA.assign(y=np.sin(30 * np.pi * DATA["a"]) + 0.3 * rng.normal(size=len(DATA)))
    small, large = (pgmm.fit(glmm(f"y ~ s(a, k={k})", data, "gaussian")) for k in (15, 80))
    assert small.smooths()["edf"].item() < 5
    assert any("k may be too small for s(a)" in message for message in small.messages)
    assert not large.messages


@pytest.mark.parametrize("bs", ["tp", "cr", "cc", "ps"])
def test_units_and_repeated_rows_change_nothing(bs):
    times = np.random.default_rng(1).integers(1, 4, len(DATA))
    formula = f"y ~ s(a, bs='{bs}')"
    moved = DATA.assign(a=1e9 + 1e3 * DATA["a"])
    weighted = pgmm.fit(glmm(formula, moved, "gaussian", weights=times, weights_are="frequency"))
    repeated = pgmm.fit(glmm(formula, DATA.loc[DATA.index.repeat(times)], "gaussian"))
    assert weighted.smooths().to_numpy() == pytest.approx(repeated.smooths().to_numpy(), 1e-4)
    assert weighted.band().to_numpy() == pytest.approx(repeated.band().to_numpy(), abs=1e-4)
    assert repeated.band(at=DATA)["estimate"] @ times == pytest.approx(0, abs=1e-8)


def test_a_straight_line_belongs_to_the_first_term_that_has_it():
    alone, beside = fitted("y ~ s(a)", "gaussian"), fitted("y ~ a + s(a)", "gaussian")
    assert beside.status == "converged"
    assert beside.smooths()["edf"].item() == pytest.approx(alone.smooths()["edf"].item() - 1, 1e-4)
    assert beside.predict()["mean"].to_numpy() == pytest.approx(alone.predict()["mean"], abs=1e-5)


def test_a_smooth_that_is_penalised_away_has_no_freedom():
    even = pd.DataFrame({"a": np.repeat(np.arange(20.0), 2), "y": np.tile([-1.0, 1.0], 20)})
    table = pgmm.fit(glmm("y ~ s(a, bs='cc')", even, "gaussian")).smooths()
    assert table[["edf", "p"]].to_numpy().tolist() == [[0, 1]]


def test_a_curve_for_each_cluster_is_a_set_of_random_slopes():
    """With its own columns as covariates, it is an ordinary term with a diagonal covariance."""
    model = glmm("y ~ s(a) + s(a, g, bs='fs', k=4)", DATA, "gaussian")
    slopes = pd.DataFrame(model["Z_s_a_g"].get_value(), columns=["one", "line", "p", "q"])
    assert slopes["line"].to_numpy() == pytest.approx(DATA["a"] - DATA["a"].mean())
    formula = "y ~ s(a) + (line || g) + homdiag(0 + p + q | g)"
    ordinary, curves = pgmm.fit(glmm(formula, DATA.join(slopes), "gaussian")), pgmm.fit(model)
    assert curves.log_restricted == pytest.approx(ordinary.log_restricted, abs=1e-5)
    new = curves.predict(NEW[["a"]], cluster="zero")["mean"]
    line = curves.band(at=NEW)["estimate"] + curves.estimates["beta"].item()
    assert new.to_numpy() == pytest.approx(line.to_numpy())


def test_two_ordered_levels_give_the_smooth_of_a_binary_response():
    """A cutpoint is then minus the intercept, but it is no linear coefficient."""
    data = DATA.assign(high=1 * (DATA["y"] > -0.7))
    ordinal, binary = (
        pgmm.fit(glmm("high ~ s(a) + (1 | g)", data, family)) for family in ("ordinal", "bernoulli")
    )
    assert ordinal.status == "converged"
    assert ordinal.log_restricted == pytest.approx(binary.log_restricted, abs=0.03)
    assert ordinal.band().to_numpy() == pytest.approx(binary.band().to_numpy(), abs=0.01)


def test_a_response_with_missing_values_has_the_smooth_of_its_own_rows():
    """A cyclic basis on given knots does not depend on the rows."""
    formula = "y ~ s(a, bs='cc', knots=(0:8) / 8)"
    gaps = DATA[["y"]].mask(DATA["c"] > 1)
    found = pgmm.fit_many(glmm(formula, DATA, "gaussian"), gaps, n_jobs=1)["y"]
    alone = pgmm.fit(glmm(formula, DATA[DATA["c"] <= 1], "gaussian"))
    assert found.smooths()["edf"].item() == pytest.approx(alone.smooths()["edf"].item(), abs=1e-3)
    assert found.band()["se"].to_numpy() == pytest.approx(alone.band()["se"], rel=0.05)


def test_two_smooths_of_one_variable_have_labels_of_their_own():
    terms = glmm("y ~ s(a, k=4) + s(a, bs='cc')", DATA, "gaussian").formula.terms
    assert [(x.label, x.effects) for x in terms] == [("s(a)", "u_s_a"), ("s(a) 2", "u_s_a_2")]


def test_a_saved_fit_keeps_its_smooths(tmp_path):
    fit = fitted(FITS["by_number"]["formula"], "gaussian")
    fit.save(tmp_path / "fit.nc")
    loaded = pgmm.load(tmp_path / "fit.nc")
    assert list(loaded.smooths().index) == ["s(a)", "s(a):c", "s(b)"]
    assert loaded.smooths().to_numpy() == pytest.approx(fit.smooths().to_numpy())
    assert str(loaded) == str(fit)


def test_the_figure_draws_each_band():
    fit = fitted(FITS["surface"]["formula"], "gaussian")
    surface, curve = pgmm.plots.smooths(fit).viz["plot"].values
    assert surface.get_title().startswith("s(a, w), edf 21.")
    assert curve.lines[-1].get_ydata() == pytest.approx(fit.band("s(b)")["estimate"])


@pytest.mark.parametrize(
    ("term", "message"),
    [
        ("s(g, k=20)", "only 15 distinct values of 'g'. Write k=15 or less"),
        ("s(I(1 * (a > 0.5)))", "only 2 distinct values .* ordinary term"),
        ("s(arm)", "'arm' is a factor. Write by=arm"),
        ("s(a, 20)", "as in k=20"),
        ("s(a, k=2)", "from 3 to"),
        ("s(a, k=n)", "n must be a number"),
        ("s(a, bs='gp')", "bs must be one of"),
        ("s(a, sp=1)", r"has sp=, but s\(\) takes k="),
        ("s(a, b, bs='cr')", "for one variable"),
        ("s(a, I(2 * a))", "lie on a line"),
        ("s(a, bs='cc', knots=c(0, 0.5))", "must span"),
        ("te(a, b, k=c(3, 4, 5))", "one value or 2"),
        ("te(a, b, c, k=20)", "8,000 basis functions"),
        ("s(a, w, bs='re')", "needs a factor"),
        ("s(a):arm", "takes by="),
        ("(s(a) | g)", "cannot be inside"),
        ("s()", "needs a variable"),
    ],
)
def test_a_wrong_smooth_is_refused(term, message):
    with pytest.raises(ValueError, match=message):
        glmm(f"y ~ {term}", DATA, "gaussian")


def test_means_of_a_smooth_beside_a_long_vector_of_effects():
    """The rows of the grid are all of one cluster, and so share all its effects."""
    data = DATA.assign(visit=DATA.groupby("g").cumcount()).query("visit < 8")
    fit = pgmm.fit(glmm("y ~ s(a, k=5) + ar1(0 + factor(visit) | g)", data, "gaussian"))
    new = pd.DataFrame({"a": [0.2, 0.6]})
    expected = fit.estimates["beta"].item() + fit.band(at=new)["estimate"].to_numpy()
    assert fit.means("a", at=new.to_dict("list"))["mean"].to_numpy() == pytest.approx(expected)


def test_each_level_of_an_ordinal_response_has_the_error_of_its_own_mean():
    data = DATA.assign(grade=pd.qcut(DATA["y"], 3, labels=False))[:150]
    fit = pgmm.fit(glmm("grade ~ s(a, k=5) + (1 | g)", data, "ordinal"), ddf="asymptotic")
    found = fit.predict(pd.DataFrame({"a": [0.3]}), cluster="population")
    expected = fit.means("a", at={"a": [0.3]}, cluster="population")
    for end in ("mean", "lower", "upper"):
        assert found[end].to_numpy() == pytest.approx(expected[end].to_numpy(), abs=1e-4)
