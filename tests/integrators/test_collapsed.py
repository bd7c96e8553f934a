"""Collapsed(), against stored exact fits, nested quadrature, plain grids and a forward filter."""

import json
import pickle
import re
from pathlib import Path

import field_models
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import optimize, special, stats

import pgmm
from pgmm import AGHQ, Collapsed, Laplace
from pgmm.integrators.linked import collapsed
from pgmm.integrators.linked.factors import selection
from pgmm.structure.reading import read

STORED = Path(__file__).parents[1] / "data" / "crossed"
FORMULA = "y ~ x + (1 | a) + (1 | b)"
AT = {"beta": [-0.3, 0.6], "sd_a": 2.0, "sd_b": 1.0}


def binary(a, b, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=len(a))
    eta = -0.3 + 0.6 * x + rng.normal(0, 2, a.max() + 1)[a] + rng.normal(size=b.max() + 1)[b]
    return pd.DataFrame({"a": a, "b": b, "x": x, "y": rng.binomial(1, special.expit(eta))})


def crossed(levels=150, others=20, rows=3):
    a = np.arange(levels * rows) // rows
    return binary(a, np.random.default_rng(1).integers(others, size=len(a)))


def nested(groups=30, inner=8, rows=2):
    a = np.arange(groups * inner * rows) // rows
    return binary(a, a // inner)


def glmm(data, formula=FORMULA):
    return pgmm.models.glmm(formula, data, "bernoulli")


def flat(dataset):
    return np.hstack([dataset[name] for name in dataset if name.startswith(("beta", "sd"))])


@pytest.mark.parametrize("name", ["few_rows_each", "verbagg"])
def test_the_default_fit_is_the_stored_exact_one(name):
    stored = json.loads((STORED / "values.json").read_text())[name]
    data = pgmm.models.load(name) if name == "verbagg" else pd.read_csv(STORED / stored["file"])
    model = glmm(data, stored["formula"])
    fit, undrawn = (pgmm.fit(model, method, reml=False) for method in (None, Collapsed(draws=0)))
    estimate, se = (np.array(list(stored[part].values())) for part in ("estimate", "se"))
    assert (fit.method, fit.status, fit.messages) == (Collapsed(), "converged", ())
    assert np.abs((flat(fit.estimates) - estimate) / se).max() < 0.01
    np.testing.assert_allclose(flat(fit.se), se, rtol=0.01)
    assert abs(fit.log_marginal.value - stored["loglik"]) < 3 * fit.log_marginal.mcse < 0.035
    value = stored["without_sampling"]["loglik"]
    assert undrawn.log_marginal.value == pytest.approx(value, abs=2e-3)
    assert 0.5 < undrawn.log_marginal.error / (stored["loglik"] - value) < 2
    assert undrawn.log_marginal.mcse == 0


def test_a_useless_crossed_factor_leaves_toenail_as_it_is():
    data, formula = pgmm.models.load("toenail"), "severe ~ treatment * time + (1 | patient)"
    data["site"] = np.random.default_rng(0).integers(8, size=len(data))
    alone = pgmm.fit(glmm(data, formula), reml=False)
    model = glmm(data, f"{formula} + (1 | site)")
    both = pgmm.fit(model, reml=False)
    assert (both.status, both.estimates["sd_site"]) == ("boundary", 0)
    assert both.log_marginal.value == pytest.approx(alone.log_marginal.value, abs=2e-3)
    for name in ("beta", "sd_patient"):
        np.testing.assert_allclose(both.estimates[name], alone.estimates[name], atol=2e-3)
        np.testing.assert_allclose(both.se[name], alone.se[name], rtol=5e-3)
    assert any("Use Collapsed()" in text for text in pgmm.fit(model, Laplace()).messages)


def test_nested_levels_agree_with_nested_quadrature():
    model = glmm(nested())
    exact, found = (pgmm.fit(model, method, reml=False) for method in (AGHQ(), Collapsed()))
    assert np.abs((flat(found.estimates) - flat(exact.estimates)) / flat(exact.se)).max() < 0.02
    np.testing.assert_allclose(flat(found.se), flat(exact.se), rtol=0.02)
    assert abs(found.log_marginal.value - exact.log_marginal.value) < 3 * found.log_marginal.mcse

    exact = pgmm.conditional(model, AGHQ(), at=AT, draws=1, chains=1)
    found = pgmm.conditional(model, Collapsed(), at=AT, draws=500, random_seed=1)
    for name in ("u_a", "u_b"):
        mean, sd = exact["mean"][name], exact["sd"][name]
        assert abs((found["mean"][name] - mean) / sd).max() < 0.01
        np.testing.assert_allclose(found["sd"][name], sd, rtol=0.02)
        z = ((found["posterior"][name] - mean) / sd).transpose("chain", "draw", ...).values
        # 2,000 independent draws would miss by 0.022 and by 0.016.
        assert np.mean(z.mean(axis=(0, 1)) ** 2) ** 0.5 < 0.03
        assert np.mean((z.std(axis=(0, 1)) - 1) ** 2) ** 0.5 < 0.025


def test_the_monte_carlo_error_is_that_of_other_draws(rng):
    """The draws are fixed, but other labels give them to other groups."""
    data = nested()
    exact = pgmm.log_marginal(glmm(data), AGHQ(), at=AT).value
    relabelled = (data.assign(b=rng.permutation(30)[data["b"]]) for _ in range(15))
    found = [pgmm.log_marginal(glmm(each), Collapsed(draws=100), at=AT) for each in relabelled]
    errors, stated = np.transpose([(each.value - exact, each.mcse) for each in found])
    assert 0.5 < np.linalg.norm(errors) / np.linalg.norm(stated) < 2


def test_a_result_repeats_and_survives_pickling():
    model = glmm(crossed(60, 6))
    first, second = pgmm.fit(model), pgmm.fit(model)
    assert first.log_marginal == second.log_marginal
    pd.testing.assert_frame_equal(pickle.loads(pickle.dumps(first)).effects(), second.effects())


def test_outer_effects_that_are_no_offset_agree_with_a_grid(rng):
    """Two items, each with a discrimination that multiplies the inner effect."""
    y = rng.binomial(1, special.expit(rng.normal(0, 1.5, 40) * [[1.2], [0.8]] - 0.2))
    with pm.Model() as model:
        ability = pm.Normal("ability", 0, pm.HalfNormal("sd"), shape=40)
        a = pm.LogNormal("a", 0, pm.HalfNormal("sd_a"), shape=2)
        pm.Bernoulli("y", logit_p=a[:, None] * (ability - pm.Normal("b")), observed=y)
    z = np.linspace(-7, 7, 71)
    weights = stats.norm.pdf(z) * 0.2
    eta = np.exp(0.3 * z)[:, None] * (1.5 * z - 0.2)
    first, second = special.expit((2 * y - 1)[..., None, None] * eta)
    exact = np.log(weights @ ((first * weights) @ second.mT).prod(axis=0) @ weights)
    found = pgmm.log_marginal(model, Collapsed(), at={"sd": 1.5, "sd_a": 0.3, "b": 0.2})
    assert abs(found.value - exact) < 3 * found.mcse + 1e-3 < 0.035


def test_a_boundary_that_only_laplace_has_is_reported():
    """NUTS gives the sd of the discriminations a mean of 0.30, with an sd of 0.17."""
    fit = pgmm.fit(field_models.two_parameter_irt(), Laplace(), reml=False)
    assert fit.estimates["sd_a"] == 0
    moved = re.search(r"\('sd_a', from 0 to ([\d.]+)\)\. Use Collapsed", fit.messages[-1])
    assert float(moved[1]) == pytest.approx(0.3, abs=0.1)


@pytest.mark.parametrize("level", ["a", "b"])
def test_inner_or_outer_groups_whose_responses_are_all_alike_are_a_divergence(level):
    data = crossed(40, 6)
    fit = pgmm.fit(glmm(data.assign(y=data[level] % 2)))
    assert (fit.status, fit.estimates[f"sd_{level}"]) == ("diverged", np.inf)


def test_more_draws_than_can_be_held_are_refused():
    with pytest.raises(pgmm.StructureError, match="fewer draws"):
        pgmm.fit(glmm(crossed(1000, 700)), Collapsed(draws=100_000))


@pytest.mark.parametrize(
    ("terms", "family"),
    [("(1 | a) + (1 | b)", "bernoulli"), ("(x | a) + (x | b)", "poisson")],
)
def test_the_gradient_is_that_of_the_values(terms, family):
    """It holds the nodes still, so it is as good as the rules, which here are very fine."""
    structure = read(pgmm.models.glmm(f"y ~ x + {terms}", crossed(30, 6, 5), family), None)
    theta, steps = structure.start - 0.5, 1e-4 * np.eye(len(structure.start))
    integrals = [collapsed.CollapsedIntegral(structure, draws, target=1e-6) for draws in (0, 8)]
    for integral in (*(each.checked(theta)[0] for each in integrals), Laplace().bind(structure)):
        slopes = (integral.values(theta + steps) - integral.values(theta - steps)).sum(axis=1)
        np.testing.assert_allclose(integral.expand(theta, False).gradient, slopes / 2e-4, atol=1e-4)


def test_uneven_weights_give_way_to_the_next_term_of_the_expansion(rng):
    """The oracle is a forward filter on a grid."""
    y = rng.binomial(1, special.expit(np.cumsum(rng.normal(0, 0.8, 1200)) % 8 - 4))
    grid = np.linspace(-16, 16, 161)

    def filtered(sigma):
        moves, state, total = 0.2 * stats.norm.pdf(grid[:, None], grid, sigma), None, 0.0
        for row in special.expit((2 * y[:, None] - 1) * grid):
            state = row * (0.2 * stats.norm.pdf(grid) if state is None else moves @ state)
            total, state = total + np.log(state.sum()), state / state.sum()
        return total

    with pm.Model() as model:
        sigma = pm.HalfNormal("sigma")
        u = pm.GaussianRandomWalk("u", sigma=sigma, init_dist=pm.Normal.dist(), shape=len(y))
        pm.Bernoulli("y", logit_p=u, observed=y)
    fit = pgmm.fit(model, effects="u", reml=False)
    estimate, found = float(fit.estimates["sigma"]), fit.log_marginal
    rough = pgmm.fit(model, Collapsed(draws=0), effects="u", reml=False)
    best = optimize.minimize_scalar(
        lambda x: -filtered(x), bounds=(0.3, 2), options={"xatol": 0.003}
    )
    assert "next term" in str(fit.plan)
    assert abs(filtered(estimate) - found.value) < found.error < 0.4 * rough.log_marginal.error
    assert abs(best.x - estimate) < 0.25 * abs(best.x - rough.estimates["sigma"])


def test_a_large_sparse_crossed_design_has_no_exact_score_left_at_its_estimates(rng):
    """The oracle is Fisher's identity, with the effects drawn by Metropolis within Gibbs."""
    groups = [pd.factorize(rng.integers(2500, size=7500))[0] for _ in "ab"]
    eta = sum(rng.normal(0, 1.2, 2500)[g] for g in groups)
    y = rng.binomial(1, special.expit(eta))
    data = pd.DataFrame({"a": groups[0], "b": groups[1], "y": y})
    fit = pgmm.fit(glmm(data, "y ~ 0 + (1 | a) + (1 | b)"), reml=False)
    names = ["sd_a", "sd_b"]
    effects, eta, scores = [np.zeros(g.max() + 1) for g in groups], np.zeros(len(y)), []
    for _ in range(2500):
        for g, u, name in zip(groups, effects, names, strict=True):
            sd, step = float(fit.estimates[name]), rng.normal(0, 2, len(u))
            gains = y * step[g] - np.log((1 + np.exp(eta + step[g])) / (1 + np.exp(eta)))
            gains = np.bincount(g, gains) - step * (u + step / 2) / sd**2
            step *= gains > -rng.standard_exponential(len(u))
            u += step
            eta += step[g]
            scores.append((u @ u / sd**2 - len(u)) / sd)
    covariance = fit.cov().loc[names, names].to_numpy()
    shifts = covariance @ np.reshape(scores, (-1, 2))[100:].mean(axis=0)
    assert np.abs(shifts / np.sqrt(covariance.diagonal())).max() < 0.5


def test_a_value_does_not_depend_on_earlier_calls():
    structure = read(glmm(crossed()))
    theta = structure.generic_theta
    fresh, used = (Collapsed().at(structure, theta) for _ in range(2))
    for step in (0.3, 0.1, 0.02):
        used.expand(theta + step)
        used.exact_hessian(theta + step)
    points = theta + np.array([[0], [0.01], [0.03], [0.3]])
    np.testing.assert_allclose(used.values(points), fresh.values(points), rtol=0, atol=1e-6)


@pytest.mark.parametrize("method", [Laplace(), Collapsed(draws=0)], ids=repr)
def test_a_design_too_large_to_factor_is_fitted_within_its_stated_error(method, monkeypatch):
    model = glmm(crossed(80, 60, 10))
    dense = pgmm.fit(model, method, reml=False)
    monkeypatch.setattr(selection, "COSTLY", 20)
    monkeypatch.setattr(selection, "ROUTINE_BLOCK", 20)
    searched_roughly = pgmm.fit(model, method, reml=False)
    monkeypatch.setattr(selection, "MAX_DENSE", 40)
    probed = pgmm.fit(model, method, reml=False)
    value, se = dense.log_marginal.value, flat(dense.se)
    assert searched_roughly.log_marginal.value == pytest.approx(value, abs=1e-4)
    assert abs(probed.log_marginal.value - value) < 3 * probed.log_marginal.mcse < 0.1
    for fit in (searched_roughly, probed):
        assert np.abs((flat(fit.estimates) - flat(dense.estimates)) / se).max() < 0.02
        np.testing.assert_allclose(flat(fit.se), se, rtol=0.02)
        assert 0.5 < fit.log_marginal.error / dense.log_marginal.error < 2
    np.testing.assert_allclose(probed.effects()["sd"], dense.effects()["sd"], rtol=0.05)


def test_compare_takes_it_as_the_reference_for_fits():
    result = pgmm.compare(glmm(crossed(100, 6)), level="fit", progressbar=False)
    assert list(result.summary().index) == ["Collapsed()", "Laplace()"]
    assert result.summary()["difference"]["Laplace()"] < -1
    for figure in ("parameters", "effects", "clusters", "nodes", "cost"):
        assert getattr(pgmm.plots, figure)(result).viz["figure"].item().axes
    plt.close("all")


@pytest.mark.parametrize("draws", [-1, 1, 2.5, False, 10**9, "many"])
def test_a_bad_number_of_draws_is_refused(draws):
    with pytest.raises(ValueError, match="draws"):
        Collapsed(draws=draws)
