"""Several effects in a cluster: singular covariances, and the ways to write a covariance."""

import numpy as np
import pandas as pd
import pymc as pm
import pymc.dims as pmd
import pytensor.tensor as pt
import pytest
from scipy import optimize, stats

import pgmm
from pgmm.structure.parameter_values import encode
from pgmm.structure.reading import read

M, ROWS = 12, 8
G = np.repeat(np.arange(M), ROWS)


def gaussian(seed, root):
    """A design with an intercept and slopes, and responses whose effects are ``root @ z``."""
    rng = np.random.default_rng(seed)
    design = np.c_[np.ones(len(G)), rng.normal(size=(len(G), len(root) - 1))]
    u = rng.normal(size=(M, len(root))) @ np.transpose(root)
    return design, 0.5 + (design * u[G]).sum(axis=1) + rng.normal(size=len(G))


def closed_form(design, y, mean, sigma, covariance):
    whole = design @ covariance @ design.T * (G[:, None] == G) + sigma**2 * np.eye(len(G))
    factored = stats.Covariance.from_cholesky(np.linalg.cholesky(whole))
    return stats.multivariate_normal.logpdf(y - mean, cov=factored)


def best(design, y):
    """The maximum and its covariance, over free roots, among which a singular one is interior."""
    d = design.shape[1]

    def covariance(x):
        return x[2:].reshape(d, d) @ x[2:].reshape(d, d).T

    found = optimize.minimize(
        lambda x: -closed_form(design, y, x[0], np.exp(x[1]), covariance(x)),
        np.r_[0, 0, np.eye(d).ravel() / 2],
    )
    return -found.fun, covariance(found.x)


def by_hand(effects, design, y):
    with pm.Model() as model:
        mean = pm.Normal("mean") + (effects()[G] * design).sum(axis=1)
        pm.Normal("y", mean, pm.HalfNormal("sigma"), observed=y)
    return model


def lkj():
    root, *_ = pm.LKJCholeskyCov("root", n=3, eta=2, sd_dist=pm.Exponential.dist(1))
    return (root @ pm.Normal("z", shape=(3, M))).T


ROOTS = {
    "rank two": [[1, 0, 0], [0, 0.8, 0], [0.5, 0.5, 0]],
    "rank one": [[1, 0, 0], [0.6, 0, 0], [-0.5, 0, 0]],
    "one slope": [[0, 0, 0], [0, 0, 0], [0, 0, 0.8]],
}


@pytest.mark.parametrize(("truth", "seed"), [(name, seed) for name in ROOTS for seed in (0, 1)])
def test_a_singular_covariance_is_a_boundary_whose_estimates_can_be_used(truth, seed):
    design, y = gaussian(seed, ROOTS[truth])
    value, covariance = best(design, y)
    assert np.linalg.eigvalsh(covariance)[0] < 1e-6
    data = pd.DataFrame({"y": y, "x": design[:, 1], "w": design[:, 2], "g": G})
    formula = pgmm.models.glmm("y ~ 1 + (1 + x + w | g)", data, "gaussian")
    for model in (formula, by_hand(lkj, design, y)):
        fit = pgmm.fit(model, reml=False)
        assert fit.status == "boundary"
        assert fit.log_marginal.value == pytest.approx(value, abs=1e-4)
        assert pgmm.log_marginal(model, at=fit.estimates).value == pytest.approx(value, abs=1e-4)


def stacked(sd, rho):
    return pt.stack([[sd[0] ** 2, rho * sd.prod()], [rho * sd.prod(), sd[1] ** 2]])


def mixed(sd, rho):
    a, b = pm.Normal("a", shape=M), pm.Normal("b", shape=M)
    return pt.stack([sd[0] * a, sd[1] * (rho * a + pt.sqrt(1 - rho**2) * b)], axis=1)


SPELLINGS = {
    "cov": lambda *both: pm.MvNormal("u", np.zeros(2), cov=stacked(*both), shape=(M, 2)),
    "tau": lambda *both: pm.MvNormal(
        "u", np.zeros(2), tau=pt.linalg.inv(stacked(*both)), shape=(M, 2)
    ),
    "mixed": mixed,
}
AT = {"mean": 0.4, "sigma": 1.1, "sd": [0.9, 0.5], "angle": 0.3}


def spelled(name, design, y):
    def effects():
        return SPELLINGS[name](pm.HalfNormal("sd", shape=2), pt.tanh(pm.Normal("angle")))

    return by_hand(effects, design, y)


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_covariance_by_hand_has_the_closed_form(name):
    design, y = gaussian(0, np.eye(2))
    between = 0.45 * np.tanh(0.3)
    expected = closed_form(design, y, 0.4, 1.1, np.array([[0.81, between], [between, 0.25]]))
    assert pgmm.log_marginal(spelled(name, design, y), at=AT).value == pytest.approx(expected)


def test_a_precision_matrix_gives_the_marginal_model_of_its_covariance():
    found = []
    for name in ("tau", "cov"):
        marginal = pgmm.marginalize(spelled(name, *gaussian(0, np.eye(2))), progressbar=False)
        point = {key: value + 0.2 for key, value in marginal.initial_point().items()}
        both = marginal.compile_fn([marginal.logp(), marginal.dlogp()], mode="FAST_COMPILE")
        found.append(np.hstack(both(point)))
    assert found[0] == pytest.approx(found[1], abs=1e-8)


def test_a_matrix_without_an_inverse_has_no_density():
    structure = read(spelled("tau", *gaussian(0, np.eye(2))))
    thetas = np.array([encode(structure, AT | {"angle": angle}) for angle in (0.3, 50)])
    with np.errstate(all="ignore"):
        values = pgmm.Laplace().bind(structure).values(thetas).sum(axis=1)
    assert np.isfinite(values).tolist() == [True, False]


def test_a_transposed_response_of_pymc_dims_has_its_shrunken_effects(rng):
    y = rng.normal(size=(M, 1, 2)) + rng.normal(size=(M, ROWS, 2))
    with pm.Model(coords={"g": range(M), "row": range(ROWS), "k": range(2)}) as model:
        u = pmd.Normal("u", 0, pmd.HalfNormal("sd", dims="k"), dims=("g", "k"))
        dims = ("g", "row", "k")
        pmd.Normal("y", u, 1, observed=pmd.as_xtensor(y, dims=dims), dims=dims)
    means = y.mean(axis=1)
    shrunk = means * (1 - 1 / ROWS / (means**2).mean(axis=0))
    found = pgmm.fit(model).effects()["mean"]
    np.testing.assert_allclose(found, shrunk.ravel(), atol=1e-4)


@pytest.mark.parametrize("columns", [2, 6])
@pytest.mark.parametrize("centred", [True, False])
def test_shrunken_coefficients_are_not_guessed_to_be_effects(columns, centred):
    design, y = gaussian(0, np.eye(columns))
    with pm.Model() as model:
        scale = pm.HalfNormal("scale")
        beta = pm.Normal("beta", 0, scale if centred else 1, shape=columns)
        u = pm.Normal("u", 0, pm.HalfNormal("sd"), shape=M)
        pm.Normal("y", design @ (beta if centred else scale * beta) + u[G], 1, observed=y)
    with pytest.raises(pgmm.StructureError, match=r"not clear.*'beta'.*effects=\['u'\]"):
        pgmm.describe(model)
    assert list(pgmm.describe(model, effects="u").effects) == ["u"]


@pytest.mark.parametrize("seed", range(8))
def test_a_slope_on_a_calendar_year_has_the_maximum_of_the_centred_one(seed):
    design, y = gaussian(seed, [[0.2, 0], [0.1, 0]])
    data = pd.DataFrame({"y": y, "x": design[:, 1], "g": G})
    centred, year = (
        pgmm.fit(pgmm.models.glmm("y ~ x + (1 + x | g)", rows, "gaussian"))
        for rows in (data, data.assign(x=data["x"] + 2000))
    )
    assert year.status == centred.status
    assert year.log_marginal.value == pytest.approx(centred.log_marginal.value, abs=2e-4)


@pytest.mark.parametrize("shift", [20, 2000])
@pytest.mark.parametrize("seed", range(6))
def test_a_slope_on_an_age_or_a_year_is_fitted_as_well_as_a_centred_one(seed, shift):
    rng = np.random.default_rng(seed)
    x, u = np.tile(np.arange(ROWS) - 4.0, M), rng.normal(size=(M, 2)) * [1, 0.03 + 0.05 * seed]
    eta = 0.1 * x + u[G, 0] + u[G, 1] * x
    family = ["poisson", "bernoulli"][seed % 2]
    y = 1 * (eta + rng.logistic(size=len(G)) > 0) if seed % 2 else rng.poisson(np.exp(eta))
    near, far = (
        pgmm.fit(pgmm.models.glmm("y ~ x + (1 + x | g)", {"y": y, "x": x + c, "g": G}, family))
        for c in (0, shift)
    )
    assert far.status == near.status
    assert far.log_marginal.value == pytest.approx(near.log_marginal.value, abs=1e-4)
    for name in ("beta", "sd_g"):  # of the slope, which the origin does not change
        assert far.estimates[name][1] == pytest.approx(near.estimates[name][1].item(), abs=1e-3)
        assert far.se[name][1] == pytest.approx(near.se[name][1].item(), rel=2e-3, nan_ok=True)
    np.testing.assert_allclose(far.predict(), near.predict(), rtol=1e-2, atol=1e-3)


def test_five_effects_on_a_large_scale_have_the_gaussian_likelihood_under_gva():
    design, y = gaussian(0, np.eye(5))
    data = pd.DataFrame(design[:, 1:], columns=list("abcd")).assign(y=100 * y, g=G)
    model = pgmm.models.glmm("y ~ 1 + (1 + a + b + c + d || g)", data, "gaussian")
    fit = pgmm.fit(model, pgmm.GVA(), reml=False)
    mean, sigma, sd = (fit.estimates[name].values for name in ("beta", "sigma", "sd_g"))
    expected = closed_form(design, 100 * y, mean, sigma, np.diag(sd**2))
    assert fit.log_marginal.value == pytest.approx(expected, abs=1e-5)
