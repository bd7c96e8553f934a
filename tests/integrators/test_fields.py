"""Effects that reach the rows through a dense map, or whose prior links them."""

import field_models
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse, special, stats

import pgmm
from pgmm.integrators.joint.clusters import ClusterDensity
from pgmm.structure.reading import read

N = 12
SITE, GROUP = np.tile(np.arange(N), 3), np.arange(3 * N) // 4
Y = np.random.default_rng(0).normal(np.sin(SITE / 2))
LAGS = np.abs(np.arange(N)[:, None] - np.arange(N))
RELATED, CENTRING = 0.6**LAGS, np.eye(N) - 1 / N
NEIGHBOURS = field_models.lattice(3, 4)
LAPLACIAN = np.diag(NEIGHBOURS.sum(axis=0)) - NEIGHBOURS
BASIS = np.exp(-0.5 * (np.linspace(0, 8, N)[:, None] - np.arange(9)) ** 2)
STEPS = np.tril(RELATED)


def normal(sd, size=N):
    return pm.Normal("u", 0, sd, shape=size)


def centred(u):
    return u - u.mean()


def autoregression(sd):
    noise, values = normal(sd), [0]
    for t in range(N):
        values.append(0.6 * values[-1] + noise[t])
    return pt.stack(values[1:])


def latent_gp(sd):
    kernel = sd**2 * pm.gp.cov.ExpQuad(1, 2.0)
    return pm.gp.Latent(cov_func=kernel).prior("u", X=np.arange(N)[:, None], jitter=0.1 * sd**2)


# Each spelling, with its covariance at an sd of one.
SPELLINGS = {
    "zero sum": (lambda sd: pm.ZeroSumNormal("u", sd, shape=N), CENTRING),
    "mean subtracted": (lambda sd: centred(normal(sd)), CENTRING),
    "cov": (lambda sd: pm.MvNormal("u", np.zeros(N), cov=sd**2 * RELATED), RELATED),
    "chol": (
        lambda sd: pm.MvNormal("u", np.zeros(N), chol=sd * np.linalg.cholesky(RELATED)),
        RELATED,
    ),
    "tau": (lambda sd: pm.MvNormal("u", np.zeros(N), tau=np.linalg.inv(RELATED) / sd**2), RELATED),
    "cumsum": (lambda sd: normal(sd).cumsum(), np.tri(N) @ np.tri(N).T),
    "loop": (autoregression, STEPS @ STEPS.T),
    "basis": (lambda sd: (BASIS * normal(sd, 9)).sum(axis=1), BASIS @ BASIS.T),
    "gp": (latent_gp, np.exp(-(LAGS**2) / 8) + 0.1 * np.eye(N)),
}


def with_groups(field):
    with pm.Model() as model:
        mean = pm.Normal("a") + field(pm.HalfNormal("sd"))[SITE]
        mean += pm.Normal("b", 0, pm.HalfNormal("sd_b"), shape=9)[GROUP]
        pm.Normal("y", mean, pm.HalfNormal("s"), observed=Y)
    return model


AT = {"a": 0.2, "sd": 0.8, "sd_b": 0.4, "s": 0.9}


def marginal_covariance(covariance):
    of_groups = 0.4**2 * (GROUP[:, None] == GROUP)
    return 0.8**2 * covariance[np.ix_(SITE, SITE)] + of_groups + 0.9**2 * np.eye(len(Y))


def closed_form(covariance):
    return stats.multivariate_normal.logpdf(Y - 0.2, cov=marginal_covariance(covariance))


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_gaussian_response_has_the_likelihood_of_its_covariance(name):
    field, covariance = SPELLINGS[name]
    found = pgmm.log_marginal(with_groups(field), at=AT)
    assert found.method == "Laplace()"
    assert found.value == pytest.approx(closed_form(covariance), abs=1e-8)


@pytest.mark.filterwarnings("ignore::FutureWarning")  # PyMC's own, from SciPy
@pytest.mark.parametrize("matrix", [np.asarray, sparse.csr_matrix])
def test_a_car_prior_stays_sparse_and_keeps_pymcs_constant(matrix):
    model = with_groups(lambda sd: pm.CAR("u", np.zeros(N), matrix(NEIGHBOURS), 0.7, sd**-2))
    assert read(model).fields is None
    degrees = NEIGHBOURS.sum(axis=0)
    left_out = np.log(degrees / (2 * np.pi)).sum() / 2
    expected = closed_form(np.linalg.inv(np.diag(degrees) - 0.7 * NEIGHBOURS)) - left_out
    assert pgmm.log_marginal(model, at=AT).value == pytest.approx(expected, abs=1e-8)


def test_an_icar_prior_with_its_soft_constraint():
    model = with_groups(lambda sd: sd * pm.ICAR("u", NEIGHBOURS))
    precision = LAPLACIAN + 1 / (0.001 * N) ** 2
    mass = (N - 1) * np.log(2 * np.pi) / 2 - np.linalg.slogdet(precision)[1] / 2 - np.log(0.001 * N)
    expected = closed_form(np.linalg.inv(precision)) + mass
    assert pgmm.log_marginal(model, at=AT).value == pytest.approx(expected, abs=1e-7)


@pytest.mark.parametrize("method", [pgmm.Laplace(), pgmm.Collapsed(draws=0)], ids=repr)
@pytest.mark.parametrize("name", ["zero sum", "gp"])
def test_a_fields_conditional_moments_are_the_kriging_ones(name, method):
    field, covariance = SPELLINGS[name]
    found = pgmm.conditional(with_groups(field), method, at=AT, draws=2, chains=1)
    across = 0.8**2 * covariance[:, SITE]
    weights = across @ np.linalg.inv(marginal_covariance(covariance))
    assert found["mean"]["u"].values == pytest.approx(weights @ (Y - 0.2), abs=1e-7)
    if method == pgmm.Laplace():  # the other measures a part of the variance by draws
        variances = np.diag(0.8**2 * covariance - weights @ across.T)
        assert found["sd"]["u"].values ** 2 == pytest.approx(variances, abs=1e-7)


@pytest.fixture(scope="module")
def integrals():
    structures = [read(field_models.hsgp_with_groups()), read(field_models.centred_teams())]
    methods = [pgmm.Laplace(), pgmm.Collapsed(draws=8)]
    return [method.at(each, each.start) for each in structures for method in methods]


@settings(max_examples=4)
@given(st.integers(0, 1000))
def test_the_gradient_is_that_of_the_value(integrals, seed):
    for integral in integrals:
        start = integral.structure.start
        theta, direction = 0.2 * np.random.default_rng(seed).normal(size=(2, len(start)))
        up, down = integral.values(start + theta + np.outer([1e-4, -1e-4], direction)).sum(axis=1)
        slope = integral.expand(start + theta, False).gradient @ direction
        assert slope == pytest.approx((up - down) / 2e-4, rel=1e-5, abs=1e-5)


def test_a_latent_gp_on_counts_agrees_with_plain_importance_sampling():
    model = field_models.latent_gp()
    y, x = model.rvs_to_values[model["y"]].data, np.linspace(-5, 5, 11)
    covariance = 1.5**2 * np.exp(-((x[:, None] - x) ** 2) / (2 * 3.0**2)) + 1e-6 * np.eye(11)
    # The proposal is the posterior under a normal approximation of log(y), with heavier tails.
    gain = covariance @ np.linalg.inv(covariance + np.diag(1 / (y + 0.5)))
    proposal = stats.multivariate_t(
        gain @ np.log(y + 0.5), covariance - gain @ covariance, 8, seed=0
    )
    f = proposal.rvs(100_000)
    logs = stats.poisson.logpmf(y, np.exp(f)).sum(axis=1) - proposal.logpdf(f)
    expected = special.logsumexp(logs + stats.multivariate_normal.logpdf(f, cov=covariance), b=1e-5)
    found = pgmm.log_marginal(model, at={"amp": 1.5, "ell": 3.0})
    assert found.method == "Collapsed()"
    assert found.value == pytest.approx(expected, abs=0.03)


def test_a_smooth_is_predicted_at_new_points_and_belongs_to_no_cluster():
    rng = np.random.default_rng(0)
    x, g = rng.uniform(-2, 2, 120), np.arange(120) // 6
    with pm.Model() as model:
        kernel = pm.HalfNormal("amp") ** 2 * pm.gp.cov.ExpQuad(1, pm.InverseGamma("ell", 4, 4))
        f = pm.gp.HSGP(m=[15], L=[4.0], cov_func=kernel).prior("f", X=pm.Data("x", x)[:, None])
        u = pm.Normal("u", 0, pm.HalfNormal("sd"), shape=20)[pm.Data("g", g)]
        y = rng.normal(np.sin(2 * x) + rng.normal(0, 0.3, 20)[g], 0.2)
        pm.Normal("y", f + u, pm.HalfNormal("s"), observed=y, shape=f.shape)
    fit, rows = pgmm.fit(model), [5, 50, 7]
    assert fit.status == "converged" and pgmm.describe(model).design == "field"
    again = fit.predict({"x": x[rows], "g": g[rows]})
    assert again.values == pytest.approx(fit.predict().values[rows], abs=1e-5)
    grid = {"x": np.linspace(-1.5, 1.5, 7), "g": np.zeros(7, int)}
    population, new = (fit.predict(grid, cluster=each) for each in ("population", "new"))
    assert population["mean"].values == pytest.approx(np.sin(2 * grid["x"]), abs=0.3)
    assert (population["sd"] > 0.03).all() and (population["sd"] < new["sd"]).all()


def test_a_sum_to_zero_effect_can_vanish():
    with pm.Model() as model:
        u = pm.ZeroSumNormal("u", pm.HalfNormal("sd"), shape=N)
        pm.Poisson("y", pt.exp(pm.Normal("a") + u[SITE]), observed=np.repeat([1, 2, 3], N))
    fit = pgmm.fit(model)
    assert fit.status == "boundary"
    assert float(fit.estimates["a"]) == pytest.approx(np.log(2), abs=1e-4)
    assert len(fit.effects()) == N


def test_a_function_of_many_effects_that_is_not_linear_is_refused():
    model = with_groups(lambda sd: pt.sort(normal(sd)))
    with pytest.raises(pgmm.StructureError, match=r"'u'.*not linearly.*NUTS"):
        pgmm.describe(model)


def test_a_field_of_too_many_effects_is_refused_by_name():
    model = with_groups(lambda sd: normal(sd, 5000).cumsum())
    with pytest.raises(pgmm.StructureError, match=r"'u'.*5,000 effects.*4,000.*NUTS"):
        pgmm.fit(model)


@pytest.mark.parametrize("seed", range(3))
def test_an_icar_prior_is_sparse_whatever_the_order_of_its_areas(seed):
    order = np.random.default_rng(seed).permutation(N)
    adjacency = NEIGHBOURS[np.ix_(order, order)]
    model = with_groups(lambda sd: sd * pm.ICAR("u", adjacency, sigma=1.5, zero_sum_stdev=0.01))
    assert read(model).fields is None
    precision = LAPLACIAN[np.ix_(order, order)] / 1.5**2 + 1 / (0.01 * N) ** 2
    mass = (N - 1) * np.log(2 * np.pi) / 2 - np.linalg.slogdet(precision)[1] / 2 - np.log(0.01 * N)
    expected = closed_form(np.linalg.inv(precision)) + mass
    assert pgmm.log_marginal(model, at=AT).value == pytest.approx(expected, abs=1e-7)

    # A sampler's draws of the effects are turned back into the sums.
    structure, sums = read(model), np.random.default_rng(seed).normal(size=(3, N + 9))
    theta = structure.start
    drawn = {n: structure.evaluate(x, theta, sums) for n, x in structure.unconstrained.items()}
    np.testing.assert_allclose(
        ClusterDensity(structure, theta).standardise(drawn)[0], sums, atol=1e-9
    )
