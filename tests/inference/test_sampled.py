"""NUTS and ADVI as methods, against closed forms and the deterministic integrators."""

import declarations
import numpy as np
import pymc as pm
import pytest
from declarations import REFERENCE_LOGLIK, REFERENCE_POINT, G, M, N, X
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import pgmm
from pgmm import ADVI, GVA, NUTS
from pgmm.inference import sampled
from pgmm.integrators.joint.clusters import ClusterDensity
from pgmm.structure.parameter_values import encode
from pgmm.structure.reading import read

QUIET = {"random_seed": 1, "progressbar": False}
Y = declarations._gaussian_response(4)


@pytest.fixture(scope="module")
def logistic():
    return declarations.centred()


def test_nuts_gives_the_marginal_likelihood_and_the_effects(logistic):
    found = pgmm.log_marginal(logistic, NUTS(), at=REFERENCE_POINT, **QUIET)
    exact = pgmm.log_marginal(logistic, at=REFERENCE_POINT)
    assert (found.kind, found.error, found.messages) == ("estimate", 0, ())
    assert abs(found.value - REFERENCE_LOGLIK) < 4 * found.mcse < 0.03
    assert abs(found.by_cluster - exact.by_cluster).max() < 0.01

    ours, theirs = (
        pgmm.conditional(logistic, m, at=REFERENCE_POINT, **QUIET) for m in (NUTS(), None)
    )
    assert ours["posterior"]["u"].sizes == theirs["posterior"]["u"].sizes
    for group in ("mean", "sd"):
        assert abs((ours[group]["u"] - theirs[group]["u"]) / theirs["sd"]["u"]).max() < 0.08


def test_advi_converges_to_gva(logistic):
    ours, theirs = (
        pgmm.log_marginal(logistic, m, at=REFERENCE_POINT, **QUIET) for m in (ADVI(), GVA())
    )
    assert ours.kind == "lower_bound"
    assert abs(ours.value - theirs.value) < 4 * ours.mcse < 0.01
    assert abs(ours.by_cluster - theirs.by_cluster).max() < 2e-3
    assert ours.error == pytest.approx(REFERENCE_LOGLIK - ours.value, abs=1e-4)

    ours, theirs = (
        pgmm.conditional(logistic, m, at=REFERENCE_POINT, **QUIET) for m in (ADVI(), GVA())
    )
    for group in ("mean", "sd"):
        assert abs((ours[group]["u"] - theirs[group]["u"]) / theirs["sd"]["u"]).max() < 0.01


def tangled():
    """A Gaussian model with crossed effects in the first half of the rows and none in the last."""
    other, reach = np.arange(N) % 3, np.arange(N) < N // 2
    with pm.Model() as model:
        mean = pm.Normal("mean", 0, 2)
        u = pm.Normal("u", mean, 1.5, shape=M)
        v = pm.Normal("v", 0, 0.5, shape=3)
        pm.Normal("y", u[G[reach]] + v[other[reach]], 0.7, observed=Y[reach])
        pm.Normal("w", u[G[~reach]], 0.7, observed=Y[~reach])
        pm.Normal("alone", mean, 1, observed=[0.3, -1])
    covariance = 1.5**2 * (G[:, None] == G) + 0.7**2 * np.eye(N)
    covariance += 0.5**2 * (other[:, None] == other) * np.outer(reach, reach)
    whole = np.eye(N + 2)
    whole[:N, :N] = covariance
    return model, np.append(Y, [0.3, -1]), whole


def test_clusters_of_unequal_sizes_are_bridged_with_a_calibrated_error(rng):
    model, y, covariance = tangled()
    structure = read(model, ["u", "v"])
    assert sorted(np.bincount(structure.clusters.of)) == [1] * 6 + [9]
    density = ClusterDensity(structure, encode(structure, {"mean": 0.2}))
    # Exact draws of the effects, by conditioning the joint normal.
    reach = (np.arange(N) < N // 2)[:, None]
    design = np.hstack([np.eye(M)[G], np.eye(3)[np.arange(N) % 3] * reach])
    centre, variances = np.repeat([0.2, 0], [M, 3]), np.repeat([1.5**2, 0.5**2], [M, 3])
    gain = variances[:, None] * design.T @ np.linalg.inv(covariance[:N, :N])
    spread = (np.eye(M + 3) - gain @ design) * variances
    exact, scores = stats.multivariate_normal.logpdf(y - 0.2, cov=covariance), []
    for _ in range(40):
        x = rng.multivariate_normal(centre + gain @ (Y - 0.2), spread, (2, 300))
        found = density.bridge(density.standardise({"u": x[..., :M], "v": x[..., M:]})[0], rng)
        scores.append((found.log_integral.sum() - exact) / np.linalg.norm(found.mcse))
    assert abs(np.mean(scores)) < 0.5
    assert 0.7 < np.std(scores) < 1.4


@pytest.fixture(scope="module")
def slopes():
    return read(declarations.correlated_slopes_centred())


@given(st.integers(0, 2**32))
def test_standardising_inverts_correlated_effects(slopes, seed):
    rng = np.random.default_rng(seed)
    theta, z = rng.normal(size=slopes.parameters.size), rng.normal(size=(3, slopes.effects.size))
    values = slopes.values(theta, z)
    found, log_slopes = ClusterDensity(slopes, theta).standardise(values)
    assert found == pytest.approx(z, abs=1e-8)
    assert log_slopes.sum(axis=1) == pytest.approx(
        M * np.log(values["chol"][:, [0, 2]]).sum(axis=1)
    )


def test_evidence_of_a_conjugate_model():
    model, y, covariance = tangled()
    exact = stats.multivariate_normal.logpdf(y, cov=covariance + 2**2)
    nuts, advi = (
        pgmm.log_evidence(model, m, effects=["u", "v"], **QUIET) for m in (NUTS(), ADVI())
    )
    assert abs(nuts.value - exact) < 4 * nuts.mcse < 0.05
    assert (nuts.kind, advi.kind) == ("estimate", "lower_bound")
    assert exact - 2 < advi.value < exact


@pytest.fixture(scope="module")
def random_walk():
    """A random walk under an improper prior, with a covariate that mean field finds hard."""
    with pm.Model() as model:
        walk = pm.Normal("steps", 0, pm.HalfNormal("sigma"), shape=M).cumsum()
        pm.Normal("y", pm.Flat("beta") * X + walk[G], 0.7, observed=Y)
    return model


def test_samplers_need_no_clusters_and_say_when_they_are_poor(random_walk):
    assert pgmm.describe(random_walk).methods["AGHQ"] is not None
    attrs = pgmm.posterior(random_walk, ADVI(), **QUIET)["posterior"].attrs
    assert attrs["pareto_k"] > 0.7
    assert "far from the posterior" in attrs["messages"]
    assert "log_evidence" not in attrs
    with pytest.warns(UserWarning, match="effective size"):
        tree = sampled.posterior(random_walk, NUTS(tune=30), draws=20, chains=2, **QUIET)
    assert tree["posterior"].attrs["sound"] == 0
    assert tree["posterior"]["steps"].shape == (2, 20, M)


@pytest.mark.parametrize(("method", "instead"), [(NUTS(), "AGHQ"), (ADVI(), "GVA")], ids=str)
def test_fit_names_a_method_that_can(logistic, method, instead):
    with pytest.raises(ValueError, match=f"Use {instead}"):
        pgmm.fit(logistic, method)


@pytest.mark.parametrize("settings", [{"tune": 0}, {"target_accept": 1}, {"bridge_draws": 4}])
def test_bad_settings_are_refused(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        NUTS(**settings)
