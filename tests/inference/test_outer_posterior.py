"""Posteriors with outer effects, and errors that would show only away from the draws."""

import json
from unittest.mock import Mock

import field_models
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from conftest import DATA
from scipy import special, stats

import pgmm
from pgmm.inference.bayes import bias, exact, posterior
from pgmm.inference.bayes.targets import MethodTarget
from pgmm.structure.parameter_values import encode
from pgmm.structure.reading import read

LONG_RUNS = json.loads((DATA / "field_posteriors.json").read_text())


def assert_agrees_with_nuts(name, tree):
    attrs = tree["posterior"].attrs
    assert attrs["sound"] == 1
    for variable, long_run in LONG_RUNS[name]["variables"].items():
        mean, sd, mcse = (np.array(long_run[key]) for key in ("mean", "sd", "mcse_mean"))
        draws = tree["posterior"][variable].stack(sample=["chain", "draw"]).values
        draws = draws.reshape(-1, draws.shape[-1])[: len(mean)]
        errors = np.sqrt(mcse**2 + sd**2 / attrs["effective_draws"])
        assert (abs(draws.mean(axis=1) - mean) < 4 * errors).all(), variable
        assert draws.std(axis=1) == pytest.approx(sd, rel=0.2), variable


@pytest.mark.parametrize("sampler", ["importance", "nuts"])
@pytest.mark.parametrize("name", ["zero_sum", "bym2", "centred_teams", "hsgp_with_groups"])
def test_either_sampler_agrees_with_long_runs_of_nutpie(name, sampler, monkeypatch):
    monkeypatch.setattr(exact, "_GRADIENTS", 1e4 if sampler == "importance" else 0)
    tree = pgmm.posterior(getattr(field_models, name)(), log_likelihood=False, random_seed=1)
    assert tree["posterior"].attrs["sampler"] == sampler
    assert_agrees_with_nuts(name, tree)


@pytest.mark.parametrize("name", ["car", "latent_gp", "two_parameter_irt"])
def test_the_default_agrees_with_long_runs_of_nutpie(name):
    assert_agrees_with_nuts(name, pgmm.posterior(getattr(field_models, name)(), random_seed=1))


def test_a_probe_finds_the_region_that_laplaces_error_hides():
    structure, rng = read(field_models.two_parameter_irt()), np.random.default_rng(0)
    centre = encode(structure, {"sd_ability": 0.95, "sd_a": 0.04, "mean_b": -1.0, "sd_b": 1.6})
    thetas = centre + rng.normal(size=(200, 4)) * [0.1, 0.4, 0.3, 0.15]  # as Laplace draws them
    target = MethodTarget(pgmm.Laplace().bind(structure), rng, False)
    gap = bias.Gaps.at(target, centre[None]).values[0]
    (message,) = bias.probe(pgmm.Laplace(), target, thetas, gap)
    assert "higher values of 'sd_a'" in message and "Collapsed()" in message


def test_a_posterior_that_its_methods_error_moves_is_not_sound():
    model = pgmm.models.toenail()
    with pytest.warns(UserWarning, match="exact likelihood"):
        tree = pgmm.posterior(model, pgmm.Laplace(), draws=100, keep_effects=False, random_seed=1)
    assert tree["posterior"].attrs["sound"] == 0


def test_nuts_needs_no_reading_of_the_model_and_is_then_the_default(monkeypatch):
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("a"), observed=[1.0, 2.0, 3.0])
    for method, error in (pgmm.NUTS(), IndexError()), (None, pgmm.StructureError("It is odd.")):
        monkeypatch.setattr(posterior, "read", Mock(side_effect=error))
        tree = pgmm.posterior(model, method, draws=500, chains=2, random_seed=1)
        assert float(tree["posterior"]["a"].mean()) == pytest.approx(1.5, abs=0.1)
        assert tree["log_likelihood"]["y"].shape == (2, 500, 3)
    attrs = tree["posterior"].attrs
    assert attrs["sound"] and attrs["plan"] == attrs["messages"]
    assert attrs["plan"].startswith("NUTS()") and attrs["plan"].endswith("It is odd.")


def test_a_slope_on_a_calendar_year_has_the_evidence_that_a_grid_gives():
    rng, t, origin = np.random.default_rng(0), np.arange(5.0) - 2, 2010
    y = rng.normal(rng.normal(0, 0.8, (30, 1)) + rng.normal(0, 0.4, (30, 1)) * t, 0.3)
    with pm.Model() as model:
        level, slope = pm.LogNormal("level", 3, 4), pm.LogNormal("slope", -2, 3)
        rho, z = pm.Uniform("rho", -1, 1), pm.Normal("z", shape=(2, 30, 1))
        v = slope * (rho * z[0] + pt.sqrt(1 - rho**2) * z[1])
        pm.Normal("y", level * z[0] + v * (origin + t), 0.3, observed=y)
    tree = pgmm.posterior(model, draws=500, effects="z", random_seed=1)

    # The grid is over the centred effects' covariance [[a, b], [b, c]], by log a, log c and their
    # correlation r. In the model's parameters that covariance has the volume 4 level^2 slope^2.
    axes = np.linspace(-2, 1.5, 41), np.linspace(-3.5, 0, 41), np.linspace(-0.95, 0.95, 41)
    a, c, r = np.meshgrid(np.exp(axes[0]), np.exp(axes[1]), axes[2])
    b = r * np.sqrt(a * c)
    level, slope = np.sqrt(a - 2 * origin * b + origin**2 * c), np.sqrt(c)
    prior = stats.lognorm.logpdf(level, 4, scale=np.exp(3)) + np.log(0.5)
    prior += stats.lognorm.logpdf(slope, 3, scale=np.exp(-2))
    volume = np.log((a * c) ** 1.5 / (4 * level**2 * slope**2))
    a, b, c = (x[..., None, None] for x in (a, b, c))
    covariance = a + b * (t[:, None] + t) + c * np.outer(t, t) + 0.09 * np.eye(5)
    squares = np.einsum("...ij,ij", np.linalg.inv(covariance), y.T @ y)
    likelihood = -(30 * np.linalg.slogdet(2 * np.pi * covariance)[1] + squares) / 2
    cell = np.prod([axis[1] - axis[0] for axis in axes])
    attrs = tree["posterior"].attrs
    assert (attrs["sampler"], attrs["sound"]) == ("importance", 1)
    assert attrs["log_evidence"] == pytest.approx(
        special.logsumexp(prior + volume + likelihood, b=cell), abs=0.05
    )
