"""The posterior engine's estimates and its framed density, against SciPy and PyMC."""

import field_models
import numpy as np
import pymc as pm
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

import pgmm
from pgmm import threads
from pgmm.inference.bayes import exact, targets
from pgmm.integrators.unbiased.joint import Frame, FramedDensity
from pgmm.integrators.unbiased.likelihood import Estimator
from pgmm.integrators.unbiased.parts import Parts
from pgmm.integrators.unbiased.points import Points
from pgmm.integrators.unbiased.tuning import RandomLikelihood
from pgmm.integrators.unbiased.units import Units
from pgmm.integrators.unbiased.warm_up import Chains
from pgmm.structure.parameter_values import encode
from pgmm.structure.reading import read

QUIET = {"random_seed": 1, "progressbar": False}
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def near(structure, theta):
    parts = Parts(structure, theta)
    estimator, root = Estimator(parts, Units.clusters(parts)), 0.2 * np.eye(len(theta))
    return parts, RandomLikelihood(estimator, theta, root, np.random.default_rng(0))


@settings(max_examples=10)
@given(st.integers(0, 1000), st.floats(0.2, 2), st.sampled_from([(2, 0), (2, 4), (4, 8), (1, 3)]))
def test_any_points_give_an_unbiased_likelihood_and_exact_draws(seed, sd, counts):
    """Three inner effects share one outer effect. The oracle is a grid over both kinds."""
    y = np.random.default_rng(seed).integers(0, 4, 3)
    with pm.Model() as model:
        u, v = pm.Normal("u", 0, pm.HalfNormal("sd"), shape=3), pm.Normal("v", shape=1)
        pm.Binomial("y", 3, logit_p=u + v, observed=y)
    structure = read(model, ["u", "v"])
    _, likelihood = near(structure, theta := encode(structure, {"sd": sd}))
    likelihood.points = Points(*counts)
    found = likelihood(np.tile(theta, (20_000, 1)), np.arange(20_000), effects=True)

    z, weights = special.roots_hermitenorm(80)
    weights /= weights.sum()
    rows = stats.binom.pmf(y[:, None, None], 3, special.expit(z[:, None] + sd * z)) * weights
    joint = weights * rows.sum(-1).prod(0)  # by the outer effect
    means = [joint @ (rows[0] @ z / rows[0].sum(-1)), joint @ z] / joint.sum()
    ratios = np.exp(found.totals) / joint.sum()
    for x, mean in zip([1, *found.effects()[:, [0, 3]].T], [1, *means], strict=True):
        assert abs((ratios * x).mean() - mean) < 5 * stats.sem(ratios * x) < 0.1


@pytest.mark.parametrize("name", ["centred_teams", "hsgp_with_groups", "binary_slopes"])
def test_the_framed_density_is_pymcs_in_other_coordinates(name, rng):
    model = getattr(field_models, name)(**{"size": 2, "groups": 5} if "slopes" in name else {})
    structure = read(model)
    parts, likelihood = near(structure, structure.start)
    frame = Frame.at(likelihood.estimator, likelihood.mean, likelihood.root, likelihood.start)
    density = FramedDensity(parts, frame)

    def pymc_values(points):
        thetas, effects = density.split(points)
        others = structure.values(thetas, effects, structure.unconstrained)
        raw = structure.parameters.split(thetas @ structure.inputs.basis.T) | others
        return {model.rvs_to_values[model[key]].name: x for key, x in raw.items()}

    point, steps = 0.5 * rng.normal(size=density.size), 1e-5 * np.eye(density.size)
    around = np.vstack([point + steps, point - steps])
    flat = np.hstack([x.reshape(len(around), -1) for x in pymc_values(around).values()])
    volume = np.linalg.slogdet(np.subtract(*np.split(flat, 2)) / 2e-5)[1]
    at = {key: x[0] for key, x in pymc_values(point[None]).items()}
    expected = model.compile_logp(mode="FAST_COMPILE")(at) + volume
    assert density.log_density(point[None])[0] == pytest.approx(expected, abs=1e-5)

    chains = Chains(density, rng)
    chains.points[:] = point[:, None]
    chains.sample(1, 1, may_diverge=True)
    slopes = np.subtract(*np.split(density.log_density(around), 2)) / 2e-5
    np.testing.assert_allclose(chains.gradient[:, 3], slopes, rtol=1e-5, atol=1e-5)


def test_nuts_draws_skewed_and_heavy_tailed_posteriors_with_their_evidence(monkeypatch):
    monkeypatch.setattr(exact, "_GRADIENTS", 0)
    with pm.Model() as model:
        pm.Poisson("y", pm.Gamma("rate", 0.7, 1, shape=3), observed=[0, 1, 9])
        pm.Normal("w", pm.StudentT("far", nu=4), 1e3, observed=0)
    found = pgmm.posterior(model, draws=5000, log_likelihood=False, **QUIET).posterior
    laws = [*(stats.gamma(0.7 + y, scale=0.5) for y in (0, 1, 9)), stats.t(4)]
    for x, law in zip([*found["rate"].values.T, found["far"].values], laws, strict=True):
        assert stats.kstest(x.ravel(), law.cdf).statistic < 2 / found.attrs["min_ess"] ** 0.5
    evidence = stats.nbinom.logpmf([0, 1, 9], 0.7, 0.5).sum() + stats.norm.logpdf(0, 0, 1e3)
    assert abs(found.attrs["log_evidence"] - evidence) < 4 * found.attrs["log_evidence_mcse"] < 0.05


def test_many_parameters_go_to_nuts_and_keep_the_clusters_likelihoods():
    rng, g = np.random.default_rng(0), np.repeat(np.arange(30), 10)
    design = rng.normal(size=(300, 160))
    y = rng.normal(design @ rng.normal(0, 0.1, 160) + rng.normal(size=30)[g])
    with pm.Model() as model:
        mean = design @ pm.Normal("beta", 0, 0.1, shape=160) + pm.Normal("u", shape=30)[g]
        pm.Normal("y", mean, observed=y)
    tree = pgmm.posterior(model, effects="u", draws=500, **QUIET)
    found, rows = tree.posterior, np.eye(300) + (g == g[:, None])
    precision = design.T @ np.linalg.solve(rows, design) + 100 * np.eye(160)
    mean = np.linalg.solve(precision, design.T @ np.linalg.solve(rows, y))
    shifts = (found["beta"].mean(("chain", "draw")) - mean) / found["beta"].std(("chain", "draw"))
    assert found.attrs["sampler"] == "nuts" and "NUTS" in found.attrs["plan"]
    assert abs(shifts).max() < 4 / found.attrs["effective_draws"] ** 0.5
    first = stats.multivariate_normal(design[:10] @ found["beta"].values[1, 2], rows[:10, :10])
    assert float(tree.log_likelihood["y"][1, 2, 0]) == pytest.approx(first.logpdf(y[:10]))


def test_neither_threads_nor_a_full_store_change_the_draws(monkeypatch):
    model = pgmm.models.toenail()
    with threads.alone():
        stored = pgmm.posterior(model, draws=50, **QUIET)
    monkeypatch.setenv("NUMBA_NUM_THREADS", "3")
    monkeypatch.setattr(targets, "_STORED", 0)
    again = pgmm.posterior(model, draws=50, **QUIET)
    assert stored.posterior.attrs["sampler"] == "importance"
    np.testing.assert_allclose(again.posterior["u_patient"], stored.posterior["u_patient"])
    np.testing.assert_allclose(again.log_likelihood["severe"], stored.log_likelihood["severe"])


def test_discrete_variables_get_pymcs_samplers():
    with pm.Model() as model:
        pm.Normal("y", pm.Bernoulli("on", 0.5), observed=1.5)
    found = pgmm.posterior(model, draws=2000, chains=2, **QUIET).posterior
    assert found.attrs["sampler"] == "pymc"
    assert float(found["on"].mean()) == pytest.approx(special.expit(1), abs=0.05)
