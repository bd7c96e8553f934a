"""Leave-one-out, LOO-PIT and prior sensitivity on pgmm's trees, against closed forms."""

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import special, stats

import pgmm

QUIET = {"random_seed": 1, "progressbar": False}
pytestmark = pytest.mark.filterwarnings("error::UserWarning")
PERSON, ITEM = np.repeat(np.arange(24), 6), np.tile(np.arange(6), 24)
_rng = np.random.default_rng(1)
X = _rng.normal(size=len(PERSON))
Y = _rng.normal(0.5 * X + _rng.normal(0, 0.8, 24)[PERSON] + _rng.normal(0, 0.4, 6)[ITEM])


def gaussian(*factors):
    """Every variance is a multiple of one inverse gamma variable, so the response is Student's."""
    with pm.Model() as model:
        sd = pm.math.sqrt(pm.InverseGamma("variance", 3, 2))
        mean = pm.Normal("beta", 0, 2 * sd) * X
        for name, level in zip("uv", factors, strict=False):
            mean += pm.Normal(name, 0, 0.8 * sd, shape=int(level.max()) + 1)[level]
        pm.Normal("y", mean, sd, observed=Y)
    return model


def refits(factors, labels):
    """log p(a group's rows | all the others)."""
    shape = np.eye(len(Y)) + 4 * np.outer(X, X) + sum(0.64 * (f == f[:, None]) for f in factors)

    def evidence(rows):
        return stats.multivariate_t(shape=2 / 3 * shape[np.ix_(rows, rows)], df=6).logpdf(Y[rows])

    whole = evidence(np.ones(len(Y), bool))
    return np.array([whole - evidence(labels != label) for label in np.unique(labels)])


ROWS = np.arange(len(Y))
CASES = {
    "clusters": ((PERSON,), True, PERSON, "clusters"),
    "rows of clusters": ((PERSON,), "rows", ROWS, "rows"),
    "pairs of clusters": ((PERSON,), PERSON // 2, PERSON // 2, "groups"),
    "thirds of clusters": ((PERSON,), ROWS // 2, ROWS // 2, "groups"),
    "crossed": ((PERSON, ITEM), True, ROWS, "rows"),
    "people, crossed with items": ((PERSON, ITEM), PERSON, PERSON, "groups"),
    "no effects": ((), True, ROWS, "rows"),
    "people, with no effects": ((), PERSON, PERSON, "groups"),
}


@pytest.mark.parametrize("name", CASES)
def test_leaving_out_any_unit_agrees_with_exact_refits(name):
    factors, wanted, labels, unit = CASES[name]
    # The largest Pareto k is about 0.6, and its estimate from 4,000 draws can pass 0.7 by chance.
    options = {"draws": 5000, "log_likelihood": wanted, "keep_effects": False}
    tree = pgmm.posterior(gaussian(*factors), **options, **QUIET)
    assert tree.log_likelihood.attrs["unit"] == unit
    np.testing.assert_allclose(az.loo(tree).elpd_i, refits(factors, labels), atol=0.08)


def test_models_with_different_effects_can_be_compared():
    people = pd.Series(PERSON, name="person").map("p{:02}".format)
    models = {"none": gaussian(), "people": gaussian(PERSON), "both": gaussian(PERSON, ITEM)}
    trees = {k: pgmm.posterior(m, log_likelihood=people, **QUIET) for k, m in models.items()}
    assert list(trees["both"].log_likelihood["person"].values) == sorted(set(people))
    assert az.compare(trees).index[-1] == "none"


def test_a_crossed_binary_models_people_are_integrated_given_the_items():
    y = (Y > 0).astype(int)
    with pm.Model() as model:
        u = pm.Normal("u", 0, pm.HalfNormal("sd_u"), shape=24)
        v = pm.Normal("v", 0, pm.HalfNormal("sd_v"), shape=6)
        pm.Bernoulli("y", logit_p=u[PERSON] + v[ITEM], observed=y)
    tree = pgmm.posterior(model, draws=10, log_likelihood=PERSON, **QUIET)
    at, (z, weights) = tree.posterior.isel(chain=2, draw=3), special.roots_hermitenorm(60)
    p = special.expit(float(at["sd_u"]) * z[:, None, None] + at["v"].values)
    exact = np.log(weights @ stats.bernoulli.pmf(y.reshape(24, 6), p).prod(-1) / weights.sum())
    np.testing.assert_allclose(tree.log_likelihood["y"][2, 3], exact, atol=0.03)


def test_loo_pit_and_prior_sensitivity_raise_no_false_alarm():
    model = gaussian(PERSON)
    tree = pgmm.posterior(model, log_likelihood="rows", **QUIET)
    at, rng = tree.posterior, np.random.default_rng(2)
    sd = np.sqrt(at["variance"].values[..., None])
    mean = at["beta"].values[..., None] * X + at["u"].values[..., PERSON]
    np.testing.assert_allclose(tree.log_likelihood["y"], stats.norm.logpdf(Y, mean, sd))
    np.testing.assert_allclose(
        tree.log_prior["variance"], stats.invgamma.logpdf(at["variance"], 3, scale=2)
    )
    assert set(tree.log_prior) == {"beta", "variance"}
    tree["posterior_predictive"] = tree.log_likelihood.to_dataset().copy(
        data={"y": rng.normal(mean, sd)}
    )
    assert stats.kstest(az.loo_pit(tree)["y"], "uniform").pvalue > 0.05
    usual = pgmm.posterior(pgmm.models.cbpp(), **QUIET)
    assert set(az.psense_summary(usual, var_names=["beta", "sd_herd"])["diagnosis"]) == {"✓"}


def test_a_formulas_labels_may_still_have_the_rows_that_it_dropped():
    data = pd.DataFrame({"y": Y, "x": X, "g": PERSON, "site": PERSON // 4})
    data.loc[[3, 50], "x"] = np.nan
    with pytest.warns(UserWarning, match="Dropped 2"):
        model = pgmm.models.glmm("y ~ x + (1 | g)", data, "gaussian")
    by_site, by_cluster = (
        pgmm.posterior(model, draws=10, log_likelihood=wanted, **QUIET).log_likelihood["y"]
        for wanted in (data["site"], True)
    )
    assert by_site.dims[-1] == "site"
    np.testing.assert_allclose(by_site, by_cluster.values.reshape(4, 10, 6, 4).sum(-1))


def test_a_level_without_rows_is_no_observation_and_no_group_has_one_value():
    tree = pgmm.posterior(gaussian(2 * PERSON), draws=10, **QUIET)
    assert list(tree.log_likelihood["u_dim_0"].values) == list(range(0, 48, 2))
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("a"), observed=1.0)
    assert "log_likelihood" not in pgmm.posterior(model, draws=10, **QUIET).children


@pytest.mark.parametrize(
    ("wanted", "words"),
    [
        ("row", "True, False, 'rows', or an array"),
        (None, "True, False, 'rows', or an array"),
        (PERSON[1:], r"143 labels, but 'y' has the shape \(144,\)"),
        (0 * PERSON, "one label"),
        (np.where(PERSON > 0, PERSON, np.nan), "missing labels"),
        ({"z": PERSON}, "labels for 'y'"),
    ],
)
def test_bad_units_are_refused(wanted, words):
    with pytest.raises(ValueError, match=words):
        pgmm.posterior(gaussian(PERSON), log_likelihood=wanted)
