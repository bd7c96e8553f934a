"""Posteriors with several modes, and evidences under ordered priors, against grids."""

import itertools

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pymc.distributions import transforms
from scipy import special, stats

import pgmm
from pgmm.inference.bayes import exact, spikes
from pgmm.inference.bayes.evidence import improper, log_prior_mass
from pgmm.inference.bayes.mode import Approximation

QUIET = {"random_seed": 1, "progressbar": False, "log_likelihood": False}
pytestmark = pytest.mark.filterwarnings("error::UserWarning")
_rng, TIME = np.random.default_rng(0), np.arange(4.0) - 1.5
GROWTH = _rng.normal(_rng.normal(0, 0.8, (40, 1)) + _rng.choice([-0.6, 0.9], (40, 1)) * TIME, 0.5)
CENTRES = np.array([-0.3, 0.3])


def growth(spelling):
    """Two classes of slopes, and a random intercept."""
    with pm.Model() as model:
        if spelling == "scalars":
            share = pm.Beta("share", 2, 2)
            w = pt.stack([share, 1 - share])
            slope = pt.stack([pm.Normal(f"slope{i}", c) for i, c in enumerate(CENTRES)])
            pm.Deterministic("slope", slope)
        else:
            w = pm.Dirichlet("w", [2.0, 2.0])
            order = {"transform": transforms.ordered} if spelling == "ordered" else {}
            slope = pm.Normal("slope", CENTRES, **order)
        mean = pm.Normal("u", 0, 0.8, shape=40)[:, None, None] + slope[:, None] * TIME
        each = pm.logp(pm.Normal.dist(mean, 0.5), GROWTH[:, None]).sum(-1)
        pm.Potential("rows", pm.math.logsumexp(pt.log(w) + each, axis=1, keepdims=False))
    return model


@pytest.fixture(scope="module")
def growth_grid():
    """The log masses where the slopes rise, and where they fall."""
    slope, w = np.linspace(-1.3, 1.5, 141), np.linspace(0.01, 0.99, 50)
    rows = stats.multivariate_normal(cov=0.25 * np.eye(4) + 0.64)
    each = rows.pdf(GROWTH - slope[:, None, None] * TIME)
    heights = np.array([np.log(x * each[:, None] + (1 - x) * each).sum(-1) for x in w])
    heights += stats.beta.logpdf(w, 2, 2)[:, None, None] + np.log(0.02**3)
    heights += np.add.outer(*(stats.norm.logpdf(slope, c) for c in CENTRES))
    return [special.logsumexp(heights[:, sign * slope[:, None] < sign * slope]) for sign in (1, -1)]


@pytest.mark.parametrize("spelling", ["arrays", "scalars"])
def test_both_labellings_of_a_mixture_get_their_mass(spelling, growth_grid):
    found = pgmm.posterior(growth(spelling), effects="u", **QUIET).posterior
    rising = float((found["slope"][..., 0] < found["slope"][..., 1]).mean())
    assert rising == pytest.approx(special.softmax(growth_grid)[0], abs=0.03)
    error = found.attrs["log_evidence"] - special.logsumexp(growth_grid)
    assert abs(error) < 4 * found.attrs["log_evidence_mcse"] < 0.05


def test_an_ordered_mixture_has_the_evidence_of_its_normalised_prior(growth_grid):
    found = pgmm.log_evidence(growth("ordered"), effects="u", random_seed=1, progressbar=False)
    expected = growth_grid[0] - stats.norm.logcdf(0.6 / 2**0.5)
    assert abs(found.value - expected) < 4 * found.mcse < 0.05


def test_three_components_are_found_in_all_six_orders():
    y = np.random.default_rng(1).normal(np.repeat([-4, 0, 4], [20, 30, 40]))
    with pm.Model() as model:
        pm.NormalMixture(
            "y", pm.Dirichlet("w", np.ones(3)), pm.Normal("mu", 0, 5, shape=3), observed=y
        )
    orders = pgmm.posterior(model, **QUIET).posterior["mu"].values.reshape(-1, 3).argsort(axis=1)
    for order in itertools.permutations(range(3)):
        assert (orders == order).all(axis=1).mean() == pytest.approx(1 / 6, abs=0.03)


def test_six_components_have_the_same_evidence_ordered_or_not():
    y, found = np.random.default_rng(1).normal(5.0 * (np.arange(120) % 6)), []
    for order in {}, {"transform": transforms.ordered, "initval": 5.0 * np.arange(6)}:
        with pm.Model() as model:
            mu = pm.Normal("mu", 12, 10, shape=6, **order)
            pm.NormalMixture("y", pm.Dirichlet("w", np.full(6, 2.0)), mu, observed=y)
        found.append(pgmm.log_evidence(model, draws=500, random_seed=1, progressbar=False))
    assert abs(found[0].value - found[1].value) < 4 * np.hypot(found[0].mcse, found[1].mcse) < 0.1


def test_a_spike_gives_way_to_the_gaussian_round_it():
    def log_density(x):
        return stats.norm.logpdf(x, [1, -2], [3, 0.5]).sum(1) - np.log(abs(x[:, 0]) + 1e-9) / 8

    spike = Approximation(None, np.array([0.0, -2.0]), 1e-3 * np.eye(2))
    found = spikes.widened(log_density, spike)
    assert spikes.is_spike(log_density, spike) and not spikes.is_spike(log_density, found)
    np.testing.assert_allclose(found.mean, [1, -2], atol=0.5)
    np.testing.assert_allclose(np.linalg.norm(found.root, axis=1), [3, 0.5], rtol=0.25)


def conflict():
    """A heavy-tailed prior far from heavy-tailed data gives two modes, and no symmetry."""
    with pm.Model() as model:
        pm.StudentT(
            "y", nu=4, mu=pm.StudentT("a", nu=4, mu=0, sigma=0.2), sigma=0.3, observed=[9.0]
        )
    return model


def test_dispersed_starts_find_a_mode_that_no_symmetry_gives():
    a = np.linspace(-30, 40, 70_001)
    density = stats.t.pdf(a, 4, 0, 0.2) * stats.t.pdf(9, 4, a, 0.3)
    for seed in range(3):
        found = pgmm.posterior(conflict(), **QUIET | {"random_seed": seed}).posterior
        near_data = density[a > 4.5].sum() / density.sum()
        assert float((found["a"] > 4.5).mean()) == pytest.approx(near_data, abs=0.03)


def test_a_chain_does_not_vouch_for_several_modes(monkeypatch):
    monkeypatch.setattr(exact, "_GRADIENTS", 0)
    with pytest.warns(UserWarning, match="lies at other modes"):
        found = pgmm.posterior(growth("arrays"), effects="u", draws=10, **QUIET).posterior
    assert (found.attrs["sampler"], found.attrs["sound"]) == ("nuts", 0)


@pytest.mark.parametrize("noise", [0.5, 0.05])
def test_effects_with_two_modes_are_drawn_from_both(noise):
    y, u = np.array([2.0, 3.0, 1.5, 2.5]), np.linspace(-5, 5, 4001)
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("u", 0.3, shape=4) ** 2, noise, observed=y)
    found = pgmm.posterior(model, effects="u", **QUIET).posterior
    density = stats.norm.pdf(u, 0.3) * stats.norm.pdf(y[:, None], u**2, noise) * (u[1] - u[0])
    assert found.attrs["log_evidence"] == pytest.approx(np.log(density.sum(1)).sum(), abs=0.02)
    negative = density[:, u < 0].sum(1) / density.sum(1)
    np.testing.assert_allclose((found["u"] < 0).mean(("chain", "draw")), negative, atol=0.035)


ORDERED = {
    "alike": (lambda **k: pm.Normal("x", 0, pm.HalfNormal("s"), shape=(2, 3), **k), 1 / 36),
    "apart": (lambda **k: pm.Normal("x", [0, 1], [3, 4], **k), stats.norm.cdf(0.2)),
    "positive": (lambda **k: pm.Exponential("x", [3.0, 2.0, 1.0], **k), 3 / 6 * 2 / 3),
}


@pytest.mark.parametrize("name", ORDERED)
def test_the_chance_of_an_order(name):
    declare, chance = ORDERED[name]
    with pm.Model() as model:
        declare(transform=transforms.ordered)
    assert improper(model) == []
    assert log_prior_mass(model) == pytest.approx(np.log(chance), abs=1e-3)


def test_an_order_whose_chance_varies_has_no_evidence():
    with pm.Model() as model:
        pm.Normal("x", pm.Normal("m", shape=2), transform=transforms.ordered)
    assert improper(model) == ["x"]
