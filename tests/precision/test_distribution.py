"""StructuredNormal against SciPy's multivariate normal."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from scipy import stats

from pgmm.precision import Covariance, Innovations, Penalties, Regressions, StructuredNormal

SIZE = 6
LAGS = np.abs(np.subtract.outer(np.arange(SIZE), np.arange(SIZE)))
CHAIN = np.diag((LAGS == 1).sum(axis=1)) - (LAGS == 1)
CHOL = np.array([[1.2, 0], [0.5, 0.7]])


def autoregression(corr):
    is_later = np.arange(SIZE) > 0
    return Regressions(
        corr, 1 - is_later * corr**2, [1.0 * is_later[:, None]], [-2 * corr * is_later]
    )


def series():
    return Innovations(np.arange(SIZE)[:, None] - 1, autoregression)


CASES = {
    "series": (series, [0.6], 0.6**LAGS),
    "penalties": (
        lambda: Penalties([CHAIN, np.eye(SIZE)]),
        [2.0, 0.5],
        np.linalg.inv(2 * CHAIN + 0.5 * np.eye(SIZE)),
    ),
    "map": (lambda: Penalties(CHAIN, sum_to_zero=True), [], np.linalg.pinv(CHAIN)),
    "singular": (lambda: Covariance(CHAIN), [], CHAIN),
}


def compiled(inputs, outputs):
    return pytensor.function(inputs, outputs, mode="FAST_COMPILE")


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(
    "scale", [{"sd": 1.5}, {"sd": np.array([1.0, 2])}, {"chol": CHOL}], ids=str
)
def test_density_and_draws_are_those_of_the_covariance(name, scale):
    make, parameters, covariance = CASES[name]
    root = scale["chol"] if "chol" in scale else np.diag(np.atleast_1d(scale["sd"]))
    covariance = np.kron(covariance, root @ root.T)
    rv = StructuredNormal.dist(make(), parameters, size=20_000, **scale)
    draws = pm.draw(rv, random_seed=1, mode="FAST_COMPILE")
    flat = draws.reshape(len(draws), -1)
    assert np.allclose(np.cov(flat.T), covariance, atol=0.05 * covariance.max())
    ours = pm.logp(rv, draws[:5]).eval(mode="FAST_COMPILE")
    theirs = stats.multivariate_normal(cov=covariance, allow_singular=True).logpdf(flat[:5])
    assert np.ptp(ours - theirs) < 1e-9
    if name in ("series", "penalties"):  # on a subspace, the measure depends on the coordinates
        assert np.allclose(ours, theirs)


@pytest.mark.parametrize("name", CASES)
def test_gradients_agree_with_differences(name):
    make, parameters, _ = CASES[name]
    point = np.append(parameters, np.random.default_rng(0).uniform(1, 2, SIZE + 1))
    x = pt.vector(shape=point.shape)
    rv = StructuredNormal.dist(make(), [x[i] for i in range(len(parameters))], sd=x[-SIZE - 1])
    logp = pm.logp(rv, x[-SIZE:])
    function = compiled([x], [logp, pytensor.grad(logp, x)])
    steps = 1e-6 * np.eye(len(point))
    slopes = [(function(point + h)[0] - function(point - h)[0]) / 2e-6 for h in steps]
    assert np.allclose(function(point)[1], slopes, atol=1e-6)


def test_entries_and_their_slopes_are_those_of_the_inverse_covariance():
    precision = series()
    at = precision.pattern.rows, precision.pattern.columns
    low, here, high = (np.linalg.inv(corr**LAGS)[at] for corr in (0.6 - 1e-6, 0.6, 0.6 + 1e-6))
    assert np.allclose(precision.at([0.6]).entries, here)
    assert np.allclose(precision.at([0.6]).entry_slopes, (high - low) / 2e-6)


def test_a_selfed_parent_and_any_order_of_levels():
    precision = Innovations([[1, 1], [-1, -1]], Regressions(0.5, [0.5, 1]), order=[1, 0])
    relationships = np.array([[1.5, 1], [1, 1]])
    assert np.allclose(precision.at().solve(np.eye(2)), relationships)
    assert np.allclose(precision.at().entries, np.linalg.inv(relationships)[np.tril_indices(2)])


def test_each_connected_part_sums_to_zero_but_an_island_is_free():
    matrix = np.zeros((2 * SIZE + 1,) * 2)
    matrix[:SIZE, :SIZE], matrix[SIZE:-1, SIZE:-1], matrix[-1, -1] = CHAIN, 2 * CHAIN, 1
    order = np.random.default_rng(0).permutation(len(matrix))
    matrix = matrix[np.ix_(order, order)]
    found = Penalties(matrix, sum_to_zero=True).variances()
    assert np.allclose(found, np.linalg.pinv(matrix).diagonal())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Penalties(CHAIN - np.eye(SIZE)), "not positive definite"),
        (lambda: Penalties(np.tril(CHAIN)), "not symmetric"),
        (lambda: Covariance([[1, 2], [2, 1]]), "not positive semi-definite"),
        (lambda: Innovations([[1], [0]], Regressions(0.5, 1)), "after all its parents"),
        (lambda: StructuredNormal.dist(Penalties([CHAIN, CHAIN]), [1.0]), "2 parameters"),
    ],
)
def test_bad_input_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()
