"""Posteriors whose shape defeats a Gaussian at the mode: a funnel, and two arms."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats

import pgmm
from pgmm.inference.bayes.angles import SdsAndAngles

QUIET = {"random_seed": 1, "progressbar": False, "log_likelihood": False}
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def normal_log_likelihood(y, covariances):
    """Of independent rows, for each covariance."""
    squares = np.einsum("nij,ij->n", np.linalg.inv(covariances), y.T @ y)
    return -(squares + len(y) * np.linalg.slogdet(2 * np.pi * covariances)[1]) / 2


def test_sds_and_angles_go_both_ways_with_their_jacobian(rng):
    transform, x, point = SdsAndAngles(4), pt.vector(), rng.normal(size=10)

    def at(graph, value):
        return graph.eval({x: value}, mode="FAST_COMPILE")

    packed = transform.backward(x)
    factor = np.zeros((4, 4))
    factor[np.tril_indices(4)] = at(packed, point)
    np.testing.assert_allclose(np.linalg.norm(factor, axis=1), np.exp(point[[0, 2, 5, 9]]))
    np.testing.assert_allclose(at(transform.forward(packed), point), point)
    slopes = [(at(packed, point + h) - at(packed, point - h)) / 2e-6 for h in 1e-6 * np.eye(10)]
    assert at(transform.log_jac_det(x), point) == pytest.approx(np.linalg.slogdet(slopes)[1])


def test_correlated_effects_of_which_the_last_has_no_variance(rng):
    y = rng.normal(size=(12, 4)) * [2, 1.5, 1.2, 0.7]
    with pm.Model() as model:
        spread = pm.HalfNormal.dist(1, shape=4)
        chol, *_ = pm.LKJCholeskyCov("chol", n=4, eta=2, sd_dist=spread)
        pm.Normal("y", pm.Normal("z", shape=y.shape) @ chol.T, 1, observed=y)
    found = pgmm.posterior(model, **QUIET)["posterior"]

    # LKJ(eta) is the correlation of a Wishart matrix with 2 eta + n - 1 degrees of freedom.
    rows, sds = rng.normal(size=(200_000, 4, 7)), abs(rng.normal(size=(200_000, 4)))
    rows /= np.linalg.norm(rows, axis=2, keepdims=True)
    corr = rows @ rows.mT
    logs = normal_log_likelihood(y, corr * sds[:, None] * sds[:, :, None] + np.eye(4))
    weights, draws = special.softmax(logs), ("chain", "draw")
    assert found.attrs["sampler"] == "importance"
    np.testing.assert_allclose(found["chol_stds"].mean(draws), weights @ sds, atol=0.03)
    np.testing.assert_allclose(found["chol_corr"].mean(draws), corr.T @ weights, atol=0.03)
    evidence = special.logsumexp(logs) - np.log(len(logs))
    assert found.attrs["log_evidence"] == pytest.approx(evidence, abs=0.06)


def test_two_sds_that_can_stand_in_for_each_other():
    """Twins share all or half of the first variance, and all of the second."""
    rng, kinship = np.random.default_rng(4), np.repeat([1, 0.5], 100)[:, None]
    mix = lambda pair, own: kinship**0.5 * pair + (1 - kinship) ** 0.5 * own  # noqa: E731
    y = 0.7 * mix(rng.normal(size=(200, 1)), rng.normal(size=(200, 2)))
    y += rng.normal(0, 0.5, (200, 1)) + rng.normal(0, 0.6, (200, 2))
    with pm.Model() as model:
        genes = mix(pm.Normal("pair", shape=(200, 1)), pm.Normal("own", shape=(200, 2)))
        home = pm.Normal("home", 0, pm.HalfNormal("c"), shape=(200, 1))
        pm.Normal("y", pm.HalfNormal("a") * genes + home, 0.6, observed=y)
    found = pgmm.posterior(model, **QUIET)["posterior"]

    a, c = (np.indices((150, 150)).reshape(2, -1, 1, 1) + 0.5) / 100
    logs = stats.norm.logpdf([a, c]).sum(axis=0).ravel()
    for rows, share in (y[:100], 1), (y[100:], 0.5):
        related = np.array([[1, share], [share, 1]])
        logs += normal_log_likelihood(rows, a**2 * related + c**2 + 0.36 * np.eye(2))
    assert found.attrs["sampler"] == "importance"
    for name, grid in ("a", a.ravel()), ("c", c.ravel()):
        assert found[name].mean() == pytest.approx(special.softmax(logs) @ grid, abs=0.012)
        tail = special.softmax(logs) @ (grid < 0.2)
        assert (found[name] < 0.2).mean() == pytest.approx(tail, abs=0.015)
