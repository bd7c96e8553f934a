"""Prediction, simulation and residuals."""

import declarations
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from pgmm.models import glmm, load
from scipy import special, stats
from test_after import cbpp

import pgmm
from pgmm.inference.simulate import Simulator
from pgmm.structure.parameter_values import encode
from pgmm.structure.reading import bind, read

ROWS = pd.DataFrame({"period": ["p1", "p2"], "herd": [1, 99]}, ["old", "new"])


def test_linear_predictor_agrees_with_glmmtmb():
    link = cbpp().predict(scale="link")
    assert list(link["mean"][:3]) == pytest.approx([-0.808512, -1.800845, -1.937184], abs=1e-5)
    assert list(link["sd"][:3]) == pytest.approx([0.37833, 0.4302, 0.449511], abs=1e-4)
    assert cbpp().predict().to_numpy() == pytest.approx(special.expit(link.drop(columns="sd")))


def test_population_average_and_its_interval():
    fit = cbpp()
    b, sd = fit.estimates["beta"].item(0), fit.estimates["sd_herd"].item()

    def logit_mean(b, sd):
        return special.logit(stats.norm(b, sd).expect(special.expit))

    centre, names = logit_mean(b, sd), ["beta[Intercept]", "sd_herd"]
    slope = (np.array([logit_mean(b + 1e-5, sd), logit_mean(b, sd + 1e-5)]) - centre) / 1e-5
    half = stats.norm.ppf(0.975) * np.sqrt(slope @ fit.cov().loc[names, names].to_numpy() @ slope)
    found = fit.predict(ROWS, cluster="population").loc["old", ["mean", "lower", "upper"]]
    assert list(found) == pytest.approx(
        special.expit(centre + half * np.array([0, -1, 1])), abs=2e-5
    )
    assert fit.predict(ROWS, cluster="zero").loc["old", "mean"] == pytest.approx(special.expit(b))
    new = fit.predict(ROWS, cluster="new", scale="link").loc["old"]
    assert new["sd"] == pytest.approx(np.hypot(sd, fit.se["beta"].item(0)), rel=1e-6)


def test_known_and_new_clusters_can_be_mixed():
    fit = cbpp()
    either = fit.predict(ROWS, cluster="either")
    assert list(either.iloc[0, :3]) == pytest.approx(list(fit.predict().iloc[0]))
    assert list(either.iloc[1, :3]) == pytest.approx(
        list(fit.predict(ROWS, cluster="new").iloc[1, :3])
    )
    with pytest.raises(ValueError, match="Row new has no fitted level of 'herd'"):
        fit.predict(ROWS)
    with pytest.raises(ValueError, match="fitted levels"):
        fit.predict(ROWS.assign(period="p9"), cluster="new")


def test_new_data_for_a_model_written_by_hand():
    fit = pgmm.fit(declarations.data_containers())
    b0, b1 = fit.estimates["beta0"].item(), fit.estimates["beta1"].item()
    u = fit.effects()["mean"].to_numpy()
    found = fit.predict({"x": [0.0, 2.0], "group": [3, 7]})
    assert list(found["mean"]) == pytest.approx(special.expit([b0 + u[3], b0 + 2 * b1 + u[7]]))
    for data, message in [
        ({"x": [0.0, 2.0]}, "shapes of the data"),
        ({"x": [0.0], "group": [12]}, "only 12 levels"),
        ({"x": [0.0], "group": [-1]}, "holds -1"),
        ({"x": [0.0], "group": [1.5]}, "whole numbers"),
        ({"x": [0.0], "z": [1]}, "not a pm.Data"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit.predict(data)


def test_population_mean_of_zero_inflated_counts_has_its_closed_form():
    fit = pgmm.fit(declarations.zero_inflated())
    link = fit.predict(scale="link", cluster="zero")["mean"]
    mean = fit.estimates["psi"].item() * np.exp(link + fit.estimates["sigma"].item() ** 2 / 2)
    assert list(fit.predict(cluster="population")["mean"]) == pytest.approx(list(mean), rel=1e-7)


def test_rows_without_a_response_are_predicted():
    with pytest.warns(match="missing values|invalid value"):
        model = declarations.missing_y()
    assert pgmm.fit(model).predict().notna().sum().tolist() == [60] * 3


def test_ordinal_levels_are_predicted_and_simulated_alike():
    fit = pgmm.fit(glmm("rating ~ temp + (1 | judge)", load("wine"), "ordinal"))
    chances = fit.predict(cluster="population")["mean"].unstack()
    assert list(chances.sum(axis=1)) == pytest.approx([1] * 72)
    drawn = fit.simulate(400, random_seed=0)["rating"].to_numpy()
    assert np.bincount(drawn.ravel()) / drawn.size == pytest.approx(list(chances.mean()), abs=0.012)


def test_a_separated_level_alone_has_no_prediction():
    data = load("cbpp").assign(incidence=lambda d: d["incidence"] * (d["period"] != "p4"))
    fit = pgmm.fit(
        glmm("cbind(incidence, size - incidence) ~ period + (1 | herd)", data, "binomial")
    )
    assert list(fit.predict()["mean"].isna()) == list(data["period"] == "p4")


@pytest.mark.parametrize("name", ["centred", "invlogit", "non_centred", "data_containers"])
def test_replicates_follow_the_model_and_can_be_bound(name):
    read(declarations.EQUIVALENT[name]())  # so that the next reading shares its graphs
    structure = read(declarations.EQUIVALENT[name]())
    theta, rng = encode(structure, declarations.REFERENCE_POINT), np.random.default_rng(0)
    simulator = Simulator(structure)
    replicates = [simulator(theta, rng) for _ in range(200)]
    u = np.array([next(iter(each.effects.values())) for each in replicates])
    y = np.array([each.responses["y"] for each in replicates])
    p = special.expit(-0.4 + 0.8 * declarations.X + u[:, declarations.G])
    assert stats.kstest(u.ravel() / 1.5, "norm").pvalue > 0.01
    assert abs(np.sum((y - p) * p) / np.sqrt(np.sum(p**3 * (1 - p)))) < 3
    joint = stats.bernoulli.logpmf(y[0], p[0]).sum() + stats.norm.logpdf(u[0] / 1.5).sum()
    bound = bind(structure.graphs, replicates[0].data)
    assert bound.log_joint(theta, replicates[0].flat) == pytest.approx(joint)


def test_effects_that_are_not_normal_are_drawn_from_their_own_distribution():
    structure = read(declarations.gamma_frailty())
    theta = encode(structure, {"beta0": 0, "beta1": 0, "kappa": 2})
    simulator, rng = Simulator(structure), np.random.default_rng(0)
    drawn = np.ravel([simulator(theta, rng).effects["frailty"] for _ in range(100)])
    assert stats.kstest(drawn, stats.gamma(2, scale=0.5).cdf).pvalue > 0.01


def test_a_frequency_stands_for_rows_of_their_own():
    data = load("epil").assign(w=2)
    structure = read(glmm("seizures ~ 1 + (1 | subject)", data, "poisson", weights="w"))
    y = Simulator(structure)(structure.start, np.random.default_rng(0)).responses["seizures"]
    assert len(y) == 2 * len(data)
    assert (y[::2] != y[1::2]).any()


@pytest.mark.parametrize("name", ["custom_dist", "weighted_potential"])
def test_a_bare_density_cannot_be_simulated(name):
    structure = read(declarations.SUPPORTED[name]())
    with pytest.raises(pgmm.StructureError, match=r"'y'.*cannot be simulated"):
        Simulator(structure)(structure.start, np.random.default_rng(0))


def test_residuals_are_uniform_only_under_the_right_model():
    rng, g = np.random.default_rng(0), np.repeat(np.arange(60), 15)
    mean = np.exp(1.5 + 0.7 * rng.normal(size=60)[g])
    pvalues = []
    for y in (rng.poisson(mean), rng.poisson(mean * rng.exponential(size=900))):
        fit = pgmm.fit(glmm("y ~ 1 + (1 | g)", pd.DataFrame({"y": y, "g": g}), "poisson"))
        table = fit.residuals(100, random_seed=0)
        pvalues.append(stats.kstest(table["residual"], "uniform").pvalue)
    assert pvalues[0] > 0.05
    assert pvalues[1] < 1e-8
    figure = pgmm.plots.residuals(table).viz["figure"].item()
    dots = figure.axes[0].collections[-1].get_offsets()
    assert list(dots[:, 1]) == sorted(table["residual"])
    plt.close(figure)


def test_means_and_new_clusters_of_a_model_with_many_slopes():
    rng = np.random.default_rng(3)
    g, time = np.divmod(np.arange(160), 8)
    frame = pd.DataFrame({"g": g, "time": time, "arm": np.array(["a", "b"])[g % 2]})
    frame["y"] = g % 2 + rng.normal(size=(20, 8)).cumsum(axis=1).ravel() + rng.normal(size=160)
    fit = pgmm.fit(pgmm.models.glmm("y ~ arm + ar1(0 + factor(time) | g)", frame, "gaussian"))
    expected = fit.estimates["beta"].values.cumsum()
    np.testing.assert_allclose(fit.means("arm")["mean"], expected)
    new = fit.predict(frame.iloc[:8].drop(columns="g"), cluster="new")
    np.testing.assert_allclose(new["mean"], expected[0])
    np.testing.assert_allclose(fit.predict(frame.iloc[:8])["mean"], fit.predict()["mean"][:8])


@pytest.mark.parametrize("family", ["poisson", "nb2", "gamma"])
def test_the_mean_of_pymcs_own_hurdles(family):
    rng = np.random.default_rng(1)
    g = np.arange(120) // 10
    y = rng.poisson(rng.gamma(2, np.exp(rng.normal(size=12))[g])) * (rng.random(120) < 0.7)
    with pm.Model() as model:
        mu = pm.math.exp(pm.Normal("a") + pm.Normal("u", 0, pm.HalfNormal("sd"), shape=12)[g])
        psi = pm.Beta("psi", 1, 1)
        if family == "poisson":
            pm.HurdlePoisson("y", psi, mu, observed=y)
        elif family == "nb2":
            pm.HurdleNegativeBinomial("y", psi, mu=mu, alpha=3.0, observed=y)
        else:
            pm.HurdleGamma("y", psi, alpha=3.0, beta=3.0 / mu, observed=y)
    fit = pgmm.fit(model, pgmm.Laplace(), reml=False)
    mu = np.exp(fit.estimates["a"].item())
    zero = {"poisson": np.exp(-mu), "nb2": (3 / (3 + mu)) ** 3, "gamma": 0}[family]
    expected = fit.estimates["psi"].item() * mu / (1 - zero)
    np.testing.assert_allclose(fit.predict(cluster="zero")["mean"], expected)
