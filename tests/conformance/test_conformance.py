"""What holds of every family, every term and every path to an engine. The models are in `cases`."""

from functools import cache

import dense_oracle
import numpy as np
import pandas as pd
import pytest
from cases import CASES, LAPLACE, PATHS, named
from laws import LAWS
from pgmm.models.families.family import FAMILIES
from scipy import stats

import pgmm
from pgmm.structure.reading import read

QUIET = {"progressbar": False}
COLUMNS, INTERVAL = ["estimate", "se", "df"], ["lower", "mean", "upper"]
every_case = pytest.mark.parametrize("name", CASES)


@cache
def fitted(name):
    return CASES[name].fit()


def oracle(case, values):
    """The log likelihood at these values of the parameters, and its Monte Carlo error."""
    data, y = case.data, case.data.y.to_numpy()
    *intercept, slope = values["beta"]
    mean = sum(intercept) + slope * data.x.to_numpy()
    covariance = case.covariance(data, **named(case.covariance, values))
    if case.family == "gaussian":
        covariance = covariance + values.get("sigma", 0) ** 2 * np.eye(len(y))
        return stats.multivariate_normal(mean, covariance).logpdf(y), 0.0
    return dense_oracle.log_marginal(
        lambda eta: case.law(eta, values).log_density(y), mean, covariance, case.method == LAPLACE
    )


def assert_same_fit(found, expected, is_sampled):
    """Two tables agree, to a share of their errors that allows only for the Monte Carlo error."""
    share = 0.1 if is_sampled else 0.005
    found = found.loc[expected.index]
    gaps = (found["estimate"] - expected["estimate"]) / expected["se"].fillna(1)
    assert gaps.abs().max() < share
    np.testing.assert_allclose(found["se"], expected["se"], rtol=share)
    np.testing.assert_allclose(1 / found["df"], 1 / expected["df"], rtol=4 * share, atol=1e-4)


def is_sampled(fit):
    return fit.plan.accuracy == "sampled"


def test_every_family_has_a_law():
    assert set(LAWS) == set(FAMILIES)


@pytest.mark.parametrize("family", [family for family in LAWS if family != "categorical"])
def test_a_familys_own_parameters_stay_out_of_the_effects_covariance(family):
    structure = read(CASES[family].model())
    assert [block.entries.shape for block in structure.blocks] == [(1, 1)]


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.has_oracle])
def test_the_fit_is_the_oracles_maximum(name):
    case = CASES[name]
    fit = pgmm.fit(case.model(), case.method, reml=False, **QUIET)
    assert fit.status in ("converged", "boundary")
    values = {key: x.to_numpy() for key, x in fit.estimates.items()}
    top, mcse = oracle(case, values)
    assert fit.log_marginal.value == pytest.approx(
        top, abs=1e-4 + 4 * np.hypot(mcse, fit.log_marginal.mcse)
    )
    # Along any line through the estimates, the oracle's parabola has its peak at them.
    rng = np.random.default_rng(0)
    steps = {
        key: np.nan_to_num(x.to_numpy()) * rng.choice([-0.02, 0.02]) for key, x in fit.se.items()
    }
    up, down = (
        oracle(case, {key: x + sign * steps[key] for key, x in values.items()})[0] - top
        for sign in (1, -1)
    )
    assert abs(up - down) / 2 / np.sqrt(-up - down) < (0.1 if is_sampled(fit) else 0.005)


@every_case
def test_row_order_labels_origin_and_unit_do_not_matter(name):
    case, fit = CASES[name], fitted(name)
    data = case.data.sample(frac=1, random_state=0)
    labels = data[["g", "site", "region", "rater"]].map(lambda label: label[::-1])
    other = case.fit(data.assign(**labels, x=(data.x + 2020) * 1000))
    assert other.status == fit.status
    allowed = 2e-4 + 4 * np.hypot(fit.log_marginal.mcse, other.log_marginal.mcse)
    assert other.log_marginal.value == pytest.approx(fit.log_marginal.value, abs=allowed)
    found, expected = other.summary()[COLUMNS], fit.summary()[COLUMNS]
    found.loc[found.index.str.fullmatch(r"beta\[(.*, )?x\]"), ["estimate", "se"]] *= 1000
    has_origin = expected.index.str.contains(r"^beta\[.*Intercept|cutpoints")
    assert_same_fit(found, expected[~has_origin], is_sampled(fit))


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if not case.options])
def test_a_frequency_is_a_repeated_row(name):
    case = CASES[name]
    data = case.data.assign(w=1 + (case.data.index % 5 == 0))
    weighted = case.fit(data, weights="w", weights_are="frequency")
    repeated = case.fit(data.loc[data.index.repeat(data.w)].reset_index(drop=True))
    assert weighted.status == repeated.status
    assert weighted.bic == pytest.approx(repeated.bic, abs=4e-4 + 12 * repeated.log_marginal.mcse)
    assert_same_fit(weighted.summary(), repeated.summary(), is_sampled(repeated))


@every_case
def test_a_fit_among_many_is_the_fit_alone(name):
    case, fit = CASES[name], fitted(name)
    other = case.model(case.data.assign(y=case.responses(2)))
    fits = pgmm.fit_many(other, case.data[["y"]], case.method, n_jobs=1, **QUIET)
    expected = fit.summary().query("role == 'fixed'")
    found = pd.concat(map(fits.summary, expected.index)).set_axis(expected.index)
    assert set(found["status"]) == {fit.status}
    assert_same_fit(found, expected, is_sampled(fit))


@every_case
def test_a_saved_fit_is_whole(name, tmp_path):
    fit = fitted(name)
    fit.save(tmp_path / "fit.nc")
    loaded = pgmm.load(tmp_path / "fit.nc")
    assert repr(loaded) == repr(fit)
    for table in (pgmm.Fit.summary, pgmm.Fit.effects, pgmm.Fit.anova):
        pd.testing.assert_frame_equal(table(loaded), table(fit))


@every_case
def test_the_verbs_agree_with_each_other(name):
    case, fit = CASES[name], fitted(name)
    model, table = case.model(), fit.summary()
    if not fit.reml:
        again = pgmm.log_marginal(model, case.method, at=fit.estimates, **QUIET)
        assert again.value == pytest.approx(fit.log_marginal.value, abs=2e-4 + 4 * again.mcse)
    if "beta[x]" in table.index:
        assert fit.anova().loc["x", "p"] == pytest.approx(table.loc["beta[x]", "p"], rel=1e-6)
    if case.family not in ("ordinal", "categorical") and case.has_oracle:
        typical = case.data.head(2).assign(x=[0, 1])
        means = fit.means("x", at={"x": [0, 1]})["mean"].to_numpy()
        assert means == pytest.approx(fit.predict(typical, cluster="zero")["mean"].to_numpy())

    predicted = fit.predict()
    assert (np.diff(predicted[INTERVAL]) >= 0).all()
    afresh = fit.predict(case.data.drop(columns="y"))
    gaps = np.abs(afresh[INTERVAL].to_numpy() - predicted[INTERVAL].to_numpy()).max(axis=1)
    assert (gaps <= 0.001 * (predicted["upper"] - predicted["lower"]) + 1e-9).all()
    ranks = fit.residuals(20, random_seed=0, **QUIET)
    assert 0.42 < ranks["residual"].mean() < 0.58


@pytest.mark.parametrize("name", PATHS)
def test_the_effects_draws_have_the_moments_of_the_fit(name):
    case, fit = CASES[name], fitted(name)
    tree = pgmm.conditional(case.model(), case.method, at=fit.estimates, draws=250, random_seed=0)
    for key, draws in tree["posterior"].items():
        z = ((draws - tree["mean"][key]) / tree["sd"][key]).where(tree["sd"][key] > 1e-4)
        assert abs(z.mean(("chain", "draw"))).max() < 0.2
        assert float(z.var()) == pytest.approx(1, abs=0.1)
