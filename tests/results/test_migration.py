"""Files of format 1 keep the errors and the tests that they were saved with."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pgmm.models import glmm, load
from scipy import stats

import pgmm

DATA = Path(__file__).parents[1] / "data"
TABLES = json.loads((DATA / "format-1b.json").read_text())


def model(name):
    if name == "linear":
        data = load("sleepstudy").drop(index=np.arange(2, 75, 3))
        return glmm("reaction ~ days + (days | subject)", data, "gaussian")
    formula = "cbind(incidence, size - incidence) ~ period + (1 | herd)"
    return glmm(formula, load("cbpp"), "binomial")


def assert_same(table, stored, rtol=1e-9):
    np.testing.assert_allclose(table[list(stored)].astype(float), pd.DataFrame(stored), rtol)


@pytest.mark.parametrize("has_model", [False, True])
@pytest.mark.parametrize("name", ["linear", "binomial"])
def test_a_restricted_fit_keeps_its_tables(name, has_model, tmp_path):
    first = pgmm.load(DATA / f"{name}-format-1b.nc", model(name) if has_model else None)
    first.save(tmp_path / "again.nc")
    for fit in (first, pgmm.load(tmp_path / "again.nc", model(name) if has_model else None)):
        assert fit.ddf == "satterthwaite"
        assert "Satterthwaite" in repr(fit)
        assert_same(fit.summary(), TABLES[name]["summary"])
        assert_same(fit.summary(True), TABLES[name]["robust"])
        assert_same(fit.anova(), TABLES[name]["anova"])
        if has_model and name == "binomial":
            assert_same(fit.means("period", scale="link"), TABLES[name]["means"], 1e-5)


@pytest.mark.parametrize("has_model", [False, True])
def test_a_file_of_the_first_release_is_a_maximum_likelihood_fit(has_model):
    fit = pgmm.load(DATA / "fit-format-1.nc", model("binomial") if has_model else None)
    table = fit.summary().query("role == 'fixed'")
    assert (fit.reml, fit.ddf) == (False, "asymptotic")
    assert list(table["p"]) == pytest.approx(list(2 * stats.norm.sf(abs(table["z"]))))
    assert not has_model or np.isinf(fit.means("period")["df"]).all()


def test_many_fits_keep_their_table():
    fits = pgmm.load(DATA / "many-format-1b.nc")
    assert_same(fits.summary(), TABLES["many"])
    assert "satterthwaite" in repr(fits)
