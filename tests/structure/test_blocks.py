"""A structure knows its parameters' roles and ranges, and its effects' covariance factors."""

import declarations as d
import numpy as np
import pymc as pm
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import pgmm
from pgmm.structure.parameter_values import encode
from pgmm.structure.reading import read
from pgmm.structure.supports import supports


def names(structure, mask):
    return {structure.parameters.owner(j)[0] for j in np.flatnonzero(mask)}


@pytest.mark.parametrize(
    ("name", "coefficients", "covariance"),
    [
        ("mean_inside", {"beta0", "beta1"}, {"sigma"}),
        ("precision", {"beta0", "beta1"}, {"tau"}),
        ("gaussian", {"beta0", "beta1"}, {"sigma"}),
        ("cluster_covariate", {"beta0", "beta1", "gamma"}, {"sigma"}),
        ("shared_effect", {"beta0", "beta1", "alpha"}, {"sigma", "loading"}),
        ("gamma_frailty", {"beta0", "beta1"}, {"kappa"}),
        ("ordered_logistic", {"beta1", "cuts"}, {"sigma"}),
    ],
)
def test_roles_come_from_the_graph(name, coefficients, covariance):
    structure = read((d.EQUIVALENT | d.SUPPORTED)[name](), d.EFFECTS[name])
    assert names(structure, structure.is_coefficient) == coefficients
    assert names(structure, structure.is_covariance) == covariance


def test_a_log_sd_and_a_dispersion_are_no_coefficients():
    with pm.Model() as model:
        u = pm.Normal("u", 0, pm.math.exp(pm.Normal("log_sd")), shape=d.M)
        mean = pm.math.exp(pm.Normal("a") + u[d.G])
        pm.NegativeBinomial("y", mu=mean, alpha=pm.HalfNormal("alpha"), observed=d.G % 5)
    structure = read(model)
    assert names(structure, structure.is_coefficient) == {"a"}
    assert names(structure, structure.is_covariance) == {"log_sd"}


@given(st.floats(-1e4, 1e4), st.floats(1e-3, 1e3))
@example(361.0, 1.0)
def test_a_block_has_orthonormal_covariates_and_the_models_own_covariance(origin, unit):
    x = unit * (origin + d.X)
    structure = read(pgmm.models.glmm("y ~ (x | g)", {"y": d.Y, "x": x, "g": d.G}, "bernoulli"))
    root = np.array([[1, 0], [0.6, 0.8]])
    theta = encode(structure, {"beta": [0.0], "sd_g": [2, 0.5], "chol_g": root})
    (block,), own = structure.blocks, np.c_[np.ones(d.N), x] @ (root * [[2], [0.5]])
    covariates = block.uses[0].covariates
    np.testing.assert_allclose(covariates.T @ covariates / d.N, np.eye(2), atol=1e-6)
    ours = covariates @ block.factor(structure.inputs(theta))
    np.testing.assert_allclose(ours @ ours.T, own @ own.T, atol=1e-9 * (own**2).max())


def test_each_arm_with_an_sd_of_its_own_is_a_block():
    blocks = read(d.group_specific_sd()).blocks
    assert sorted(block.effects.ravel().tolist() for block in blocks) == [
        list(range(0, d.M, 2)),
        list(range(1, d.M, 2)),
    ]


def test_a_range_may_end_at_any_number():
    with pm.Model() as model:
        angle, sd = pm.Uniform("angle", 1 / 3, np.pi), pm.HalfNormal("sd")
        pm.Deterministic("share", sd**2 / (1 + sd**2))
        pm.Bernoulli(
            "y", logit_p=angle + pm.Normal("u", pm.Normal("a"), sd, shape=d.M)[d.G], observed=d.Y
        )
    structure = read(model)
    found = {name: np.ravel(supports(x, 3)) for name, x in structure.estimands.items()}
    assert found["angle"] == pytest.approx([1 / 3, np.pi], abs=1e-12)
    assert found["share"].tolist() == [0, 1]
    assert (found["sd"].tolist(), found["a"].tolist()) == ([0, np.inf], [-np.inf, np.inf])


def test_a_given_cholesky_factor_is_not_factored_again():
    with pm.Model() as model:
        root = pm.HalfNormal("sd", shape=2)[:, None] * np.array([[1, 0], [0.6, 0.8]])
        u = pm.MvNormal("u", np.zeros(2), chol=root, shape=(5, 2))
        pm.Poisson("y", pm.math.exp(u), observed=np.ones((5, 2)))
    assert not any("sqrt" in repr(x) for x in read(model).inputs.expressions)
