"""Clusters of many effects, by Sobol points."""

import numpy as np
import pymc as pm
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

import pgmm
from pgmm.integrators.clusters.sobol import sobol_rules
from pgmm.structure.concavity import is_concave
from pgmm.structure.reading import read


@given(st.integers(2, 20), st.sampled_from([1, 100, 512]), st.integers(0, 1000))
def test_a_rule_integrates_its_own_normal_and_odd_functions_exactly(dimension, points, seed):
    for rule in sobol_rules(points, dimension, 2, np.random.default_rng(seed)):
        z = rule[:, :dimension]
        weights = np.exp(rule[:, dimension] + stats.norm.logpdf(z).sum(axis=1))
        assert weights.sum() == pytest.approx(1, abs=1e-12)
        assert weights @ (z[:, 0] * z[:, 1] ** 2) == pytest.approx(0, abs=1e-12)


def five_slopes():
    """Six binary clusters, and their log likelihood by a plain product rule over the prior."""
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(6, 8, 5)), rng.integers(2, size=(6, 8))
    with pm.Model() as model:
        u = pm.Normal("u", 0, pm.HalfNormal("sd"), shape=(6, 1, 5))
        pm.Bernoulli("y", logit_p=pm.Normal("a") + (x * u).sum(axis=-1), observed=y)
    nodes, weights = special.roots_hermitenorm(9)
    grid = np.indices([9] * 5).reshape(5, -1)
    chances = special.expit((2 * y - 1)[..., None] * (0.3 + 0.5 * x @ nodes[grid]))
    exact = np.log(chances.prod(axis=1) @ (weights / weights.sum())[grid].prod(axis=0)).sum()
    return model, exact


def test_the_default_for_five_effects_is_within_its_stated_error_and_repeats():
    (model, exact), at = five_slopes(), {"a": 0.3, "sd": 0.5}
    found = pgmm.log_marginal(model, at=at)
    assert found.method == "Collapsed()" and 0 < found.mcse <= 0.02
    assert found.value == pytest.approx(exact, abs=3 * found.mcse)
    assert pgmm.log_marginal(model, at=at).value == found.value
    finer = pgmm.log_marginal(model, pgmm.Collapsed(draws=8192), at=at)
    assert finer.value == pytest.approx(exact, abs=2e-3) and finer.mcse < found.mcse / 4


def test_draws_of_the_effects_have_the_conditional_moments():
    tree = pgmm.conditional(five_slopes()[0], at={"a": 0.3, "sd": 1.0}, random_seed=1)
    drawn, mean, sd = (tree[group]["u"] for group in ("posterior", "mean", "sd"))
    assert float(abs((drawn.mean(["chain", "draw"]) - mean) / sd).max()) < 0.1
    assert (drawn.std(["chain", "draw"]) / sd).values == pytest.approx(1, abs=0.08)


def test_a_mixed_logit_is_one_concave_term_whose_wide_rows_have_the_exact_gradient():
    rng, who = np.random.default_rng(0), np.repeat(np.arange(9), 4)
    x = rng.normal(size=(36, 2, 5))
    y = (x.sum(axis=-1) + rng.gumbel(size=(36, 2))).argmax(axis=1)
    with pm.Model() as model:
        b = pm.Normal("b", pm.Normal("mean", shape=5), pm.HalfNormal("sd"), shape=(9, 5))
        pm.Categorical("y", logit_p=(x * b[who][:, None]).sum(axis=-1), observed=y)
    structure = read(model)
    assert len(structure.terms) == 2  # the choices and the prior
    assert is_concave(structure, structure.start)

    found = pgmm.log_marginal(model, at={"mean": np.full(5, 0.7), "sd": 0.5})
    slopes = rng.normal(0.7, 0.5, (200_000, 5))
    chosen = special.expit(slopes @ ((x[:, 1] - x[:, 0]) * (2 * y - 1)[:, None]).T)
    expected = np.log(chosen.reshape(-1, 9, 4).prod(axis=2).mean(axis=0)).sum()
    assert found.value == pytest.approx(expected, abs=0.04)

    integral, theta = pgmm.Collapsed(draws=32).bind(structure), structure.start + 0.1
    assert integral.kernel.is_wide
    up, down = (integral.values(theta + h * np.eye(6)).sum(axis=1) for h in (1e-5, -1e-5))
    assert integral.expand(theta).gradient == pytest.approx((up - down) / 2e-5, abs=1e-6)
