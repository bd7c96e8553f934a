"""Which variables are taken for effects, when the user names none."""

import re
from ast import literal_eval

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import optimize, stats

import pgmm
from pgmm.structure.reading import read

RNG = np.random.default_rng(0)
GROUP = np.repeat(np.arange(8), 5)
X = RNG.normal(size=40)
Y = RNG.normal(1 + RNG.normal(0, 1.2, 8)[GROUP] + RNG.normal(0, 0.9, 8)[GROUP] * X, 0.5)
SAME = GROUP[:, None] == GROUP


def exact(covariance):
    return stats.multivariate_normal(np.ones(40), covariance + 0.25 * np.eye(40)).logpdf(Y)


def normal(name, *shape):
    return pm.Normal(name, shape=shape)


POPULATIONS = {
    "centred scalar": lambda sd: pt.join(
        0, pm.Normal("u", 0, sd, shape=7), pm.Normal("v", 0, sd)[None]
    ),
    "scaled scalar": lambda sd: pt.join(0, sd * normal("u", 7), (sd * normal("v"))[None]),
    "one of each": lambda sd: pt.join(0, sd * normal("u", 7), pm.Normal("v", 0, sd)[None]),
    "concatenated": lambda sd: sd * pt.concatenate([normal("u", 5), normal("v", 3)]),
    "with a scalar": lambda sd: sd * pt.concatenate([normal("u", 7), normal("v")[None]]),
    "stacked": lambda sd: (pt.stack([normal("u", 4), normal("v", 4)]) * sd).ravel(),
    "set": lambda sd: pt.zeros(8)[:5].set(normal("u", 5))[5:].set(normal("v", 3)) * sd,
    "loop": lambda sd: pt.stack([pm.Normal(f"u{i}", 0, sd) for i in range(8)]),
}


def intercepts(population):
    with pm.Model() as model:
        u = POPULATIONS[population](pm.HalfNormal("sd"))
        pm.Normal("y", 1 + u[GROUP], 0.5, observed=Y)
    return model


@pytest.mark.parametrize("population", POPULATIONS)
def test_every_member_of_a_population_is_integrated_out(population):
    best = optimize.minimize_scalar(lambda sd: -exact(sd**2 * SAME), bounds=(0.1, 5))
    fit = pgmm.fit(intercepts(population))
    assert fit.status == "converged"
    assert fit.log_marginal.value == pytest.approx(-best.fun, abs=1e-6)
    assert fit.summary()["role"].to_dict() == {"sd": "random"}
    means = best.x**2 * 5 / (best.x**2 * 5 + 0.25) * (Y - 1).reshape(8, 5).mean(axis=1)
    assert fit.effects()["mean"].to_numpy() == pytest.approx(means, abs=1e-4)


def test_normals_that_are_stacked_and_then_correlated():
    with pm.Model() as model:
        sd, slope = pm.HalfNormal("sd", shape=2), normal("slope")
        factor = pt.stack([pt.stack([sd[0], 0]), pt.stack([slope, sd[1]])])
        u = factor @ pt.stack([normal("u", 8), normal("v", 8)])
        pm.Normal("y", 1 + u[0, GROUP] + u[1, GROUP] * X, 0.5, observed=Y)
    loadings = np.column_stack([1.2 + 0.3 * X, 0.7 * X])
    found = pgmm.log_marginal(model, at={"sd": [1.2, 0.7], "slope": 0.3})
    assert found.value == pytest.approx(exact(loadings @ loadings.T * SAME), abs=1e-8)


def test_a_further_member_with_a_response_of_its_own():
    rng = np.random.default_rng(0)
    y = rng.binomial(45, rng.beta(8, 22, 12))
    with pm.Model() as model:
        mean, size = pm.Uniform("mean", 0, 1), pm.LogNormal("size", 3, 1)
        shapes = mean * size, (1 - mean) * size
        pm.Binomial("y", 45, pm.Beta("p", *shapes, shape=12), observed=y)
        pm.Binomial("y_extra", 20, pm.Beta("p_extra", *shapes), observed=15)

    def loss(x):
        return -stats.betabinom.logpmf([*y, 15], [*[45] * 12, 20], *np.exp(x)).sum()

    a, b = np.exp(optimize.minimize(loss, [1, 2]).x)
    estimates = pgmm.fit(model).estimates
    assert float(estimates["size"]) == pytest.approx(a + b, rel=1e-3)
    assert float(estimates["mean"]) == pytest.approx(a / (a + b), rel=1e-3)


def test_a_scalar_with_another_spread_or_above_the_effects_is_a_parameter():
    with pm.Model() as model:
        sigma, ratio = pm.HalfNormal("sigma"), pm.HalfNormal("ratio")
        u = pm.Normal("u", pm.Normal("mean", 0, sigma * ratio), sigma * ratio, shape=8)
        pm.Normal("y", u[GROUP] + pm.Normal("b", 0, sigma) * X, sigma, observed=Y)
    assert set(pgmm.fit(model).estimates) == {"sigma", "ratio", "mean", "b"}


def test_a_scalar_of_the_population_that_acts_on_all_rows_must_be_named():
    with pm.Model() as model:
        sd = pm.HalfNormal("sd")
        eta = pm.Normal("a", 0, sd) + pm.Normal("u", 0, sd, shape=8)[GROUP]
        pm.Normal("y", eta, 0.5, observed=Y)
    with pytest.raises(pgmm.StructureError, match=r"'a' acts on all rows.*effects=\['u'\]"):
        pgmm.describe(model)


PERSON, ITEM = np.repeat(np.arange(30), 4), np.tile(np.arange(4), 30)
COVARIATE, DESIGN = RNG.normal(size=120), RNG.normal(size=(120, 12))


def sd(name="sd", *shape):
    return pm.HalfNormal(name, shape=shape)


def hand_written_factor():
    lower = pt.eye(3)[np.tril_indices(3, -1)].set(normal("below", 3))
    return (normal("z", 30, 3) @ (sd("sd", 3)[:, None] * lower).T)[PERSON].sum(1)


def joint():
    chol, _, _ = pm.LKJCholeskyCov("chol", n=2, eta=2, sd_dist=pm.HalfNormal.dist(shape=2))
    v, c = normal("z", 30, 2) @ chol.T, normal("c", 2)
    return v[PERSON, 0] + (c[0] + c[1] * COVARIATE + (v @ normal("link", 2))[PERSON]) / sd("k")


def centred(name="u", size=30):
    return pm.Normal(name, 0, sd(f"sd_{name}"), shape=size)


# By the effects, ways to write a predictor with them.
PREDICTORS = {
    "z": {
        "loadings on scaled effects": lambda: (
            normal("link", 4)[ITEM] * (sd() * normal("z", 30))[PERSON]
        ),
        "as many loadings as effects": lambda: (
            normal("link", 4)[ITEM] * (sd() * normal("z", 6))[PERSON % 6]
        ),
        "joint model": joint,
        "one factor": lambda: (normal("z", 30, 1) * normal("loadings", 4)).ravel(),
        "two factors": lambda: (normal("loadings", 4, 2) @ normal("z", 2, 30)).T.ravel(),
        "two-parameter items": lambda: (
            sd("a", 4)[ITEM] * (normal("z", 30)[PERSON] - normal("b", 4)[ITEM])
        ),
        "items of either sign": lambda: (
            normal("a", 4)[ITEM] * (normal("z", 30)[PERSON] - normal("b", 4)[ITEM])
        ),
        "slopes and intercepts of items": lambda: (
            pt.exp(normal("a", 4))[ITEM] * normal("z", 30)[PERSON] + normal("d", 4)[ITEM]
        ),
        "one discrimination": lambda: (
            sd() * (normal("z", 30)[PERSON] - pm.Normal("b", 0, 3, shape=4)[ITEM])
        ),
        "latent regression": lambda: (
            sd("a", 4)[ITEM] * (normal("z", 30)[PERSON] + normal("b") * COVARIATE)
        ),
        "an sd for each arm": lambda: (
            pt.exp(normal("log_sd", 2))[np.arange(30) % 2] * normal("z", 30)
        )[PERSON],
        "a factor written by hand": hand_written_factor,
    },
    "u": {
        "loadings on centred effects": lambda: normal("link", 4)[ITEM] * centred()[PERSON],
        "a scaled predictor": lambda: sd() * (DESIGN @ normal("beta", 12) + centred()[PERSON]),
        "a scaled factor": lambda: sd() * (normal("alpha", 4)[ITEM] + centred()[PERSON]),
        "a divided predictor": lambda: (
            (normal("alpha", 40)[np.arange(120) % 40] + centred()[PERSON]) / sd()
        ),
        "amplitudes": lambda: normal("height", 4)[ITEM] * pt.exp(centred()[PERSON]),
    },
    "u z": {
        "twins": lambda: sd() * (0.7 * normal("u", 30)[PERSON] + 0.7 * normal("z", 120)),
        "a mixture of two": lambda: (
            sd()
            * ((share := pm.Beta("share", 1, 1)) * normal("u", 30) + (1 - share) * normal("z", 30))[
                PERSON
            ]
        ),
        "random items": lambda: (
            sd("a", 4)[ITEM] * (-centred("u", 4)[ITEM] + normal("z", 30)[PERSON])
        ),
        "random sds": lambda: pt.exp(sd() * normal("u", 30))[PERSON] * normal("z", 120),
    },
}
AMBIGUOUS = {
    "as many loadings as scores": lambda: (
        normal("u", 30)[PERSON] * normal("z", 40)[np.arange(120) % 40]
    ),
    "persons and items alike": lambda: sd() * (normal("z", 30)[PERSON] - normal("u", 4)[ITEM]),
    "one part without a scale": lambda: sd() * (centred()[PERSON] + normal("z", 120)),
}


def regression(predictor):
    with pm.Model() as model:
        pm.Normal("y", predictor(), 1, observed=COVARIATE)
    return model


@pytest.mark.parametrize(("effects", "name"), [(e, n) for e in PREDICTORS for n in PREDICTORS[e]])
def test_scores_are_effects_and_loadings_are_parameters(effects, name):
    assert list(read(regression(PREDICTORS[effects][name])).effects.shapes) == effects.split()


@pytest.mark.parametrize("name", AMBIGUOUS)
def test_each_choice_that_a_refusal_offers_works(name):
    model = regression(AMBIGUOUS[name])
    with pytest.raises(pgmm.StructureError, match="not clear") as refusal:
        read(model)
    choices = [literal_eval(x) for x in re.findall(r"effects=(\[.*?\])", str(refusal.value))]
    assert len(choices) == 2
    for choice in choices:
        assert list(read(model, choice).effects.shapes) == choice


def test_twins_have_their_exact_likelihood():
    found = pgmm.log_marginal(regression(PREDICTORS["u z"]["twins"]), at={"sd": 1.3})
    covariance = 0.49 * 1.3**2 * ((PERSON[:, None] == PERSON) + np.eye(120)) + np.eye(120)
    assert found.value == pytest.approx(stats.multivariate_normal(cov=covariance).logpdf(COVARIATE))
