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
def fitted(formula, family="gaussian"):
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
    assert not any("k may be" in message for message in fit.messages)


def test_a_band_is_that_of_mgcv():
    stored = FITS["cubic"]
    band = fitted(stored["formula"]).band("s(a)", NEW, ddf="asymptotic")
    assert band["estimate"].to_numpy() == pytest.approx(stored["first"], abs=1e-4)
    assert (band["se"] / stored["first_se"]).between(1, 1.1).all()
    assert (band["upper"] - band["estimate"]).to_numpy() == pytest.approx(1.96 * band["se"], 0.02)
