"""The plan says which engine runs, why, and how far its likelihood can be trusted."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pgmm.models import glmm

import pgmm


@pytest.fixture(scope="module")
def data():
    rng, i = np.random.default_rng(0), np.arange(240)
    groups = {"a": i // 40, "b": i // 10, "c": i // 5, "d": i % 7}
    covariates = {name: rng.normal(size=240) for name in "uvwx"}
    return pd.DataFrame(groups | covariates | {"y": rng.poisson(np.exp(np.sin(i // 10)))})


@pytest.mark.parametrize(
    ("terms", "family", "engine", "accuracy", "reason"),
    [
        ("(1 | b) + (1 | d)", "gaussian", "closed form", "exact", "linear Gaussian"),
        ("(1 | b)", "poisson", "adaptive quadrature", "controlled", "independent"),
        ("(1 | a / b)", "poisson", "nested quadrature", "controlled", "nested in two"),
        ("(1 | a / b / c)", "poisson", "collapsed integration", "sampled", "nested in over two"),
        ("(1 | b) + (1 | d)", "poisson", "collapsed integration", "sampled", "crossed"),
        ("(u + v + w + x | b)", "poisson", "importance sampling", "sampled", "5 effects"),
    ],
)
def test_the_default_plan_follows_the_design(data, terms, family, engine, accuracy, reason):
    found = pgmm.describe(glmm(f"y ~ {terms}", data, family))
    assert found.plan.engine.startswith(engine)
    assert found.plan.accuracy == accuracy
    assert reason in found.plan.reason
    assert str(found.plan) in " ".join(repr(found).split())


def test_a_fit_prints_and_saves_the_plan_that_was_described(tmp_path):
    model = pgmm.models.cbpp()
    fit = pgmm.fit(model)
    assert fit.plan == pgmm.describe(model).plan
    assert str(fit.plan) in " ".join(repr(fit).split())
    fit.save(tmp_path / "fit.nc")
    assert pgmm.load(tmp_path / "fit.nc").plan == fit.plan


def test_an_older_file_has_no_plan():
    assert pgmm.load(Path(__file__).parents[1] / "data" / "fit-format-1.nc").plan is None


@pytest.mark.parametrize("method", [pgmm.Laplace(), pgmm.AGHQ(nodes=3), pgmm.PQL()], ids=repr)
def test_a_method_without_error_control_is_called_approximate(method):
    assert pgmm.fit(pgmm.models.cbpp(), method, reml=False).plan.accuracy == "approximate"


def test_three_nested_levels_are_not_called_crossed(data):
    found = pgmm.describe(glmm("y ~ (1 | a / b / c)", data, "poisson"))
    assert found.design == "nested"
    assert "nested in over two levels" in found.methods["AGHQ"]


def test_draws_are_allowed_for_many_effects_with_a_sparse_factor():
    a = np.repeat(np.arange(4500), 2)
    ring = pd.DataFrame({"a": a, "b": (a + np.arange(9000) % 2) % 4500, "y": a % 5})
    model = glmm("y ~ (1 | a) + (1 | b)", ring, "poisson")
    at = {"beta": [0.7], "sd_a": 0.1, "sd_b": 0.1}
    assert pgmm.log_marginal(model, pgmm.Collapsed(draws=8), at=at).mcse > 0
