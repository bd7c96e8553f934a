"""Times, series, fields and known variances, against dense normal algebra from the definitions."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pgmm.models import glmm, neighbours
from scipy import linalg, special, stats
from scipy.spatial.distance import cdist

import pgmm

RNG = np.random.default_rng(7)
NO_RESIDUAL = {"dispersion": "~ 0"}


def matern(a, b, length, nu=1.5):
    scaled = np.sqrt(2 * nu) * cdist(a, b) / length + 1e-12
    return 2 ** (1 - nu) / special.gamma(nu) * scaled**nu * special.kv(nu, scaled)


def lags(a, b, column="t"):
    return np.abs(np.subtract.outer(a[column].to_numpy(), b[column].to_numpy()))


def same(a, b, column="g"):
    return np.equal.outer(a[column].to_numpy(), b[column].to_numpy())


def visits(times, clusters=10, kept=0.85):
    """Shuffled rows with dropout, and a correlation of 0.7 over the mean gap."""
    data = pd.DataFrame(
        {"g": np.repeat(range(clusters), len(times)), "t": np.tile(times, clusters)}
    )
    data = data.sample(frac=kept, random_state=1).assign(arm=lambda d: d.g % 2)
    covariance = same(data, data) * 0.7 ** (lags(data, data) / np.diff(times).mean())
    data["x"] = RNG.normal(size=len(data))
    data["y"] = RNG.multivariate_normal(data.x, covariance + 0.2 * np.eye(len(data)))
    return data


def check_likelihood(model, data, covariance, **at):
    found = pgmm.log_marginal(model, at=at | {"beta": [0.1, 0.9]}).value
    expected = stats.multivariate_normal(0.1 + 0.9 * data.x, covariance).logpdf(data.y)
    assert found == pytest.approx(expected, abs=1e-4)


SHORT, LONG = visits([0, 2, 4, 10, 12]), visits([*range(30), *range(33, 50)], clusters=3)
EVEN, ONE = visits([1, 2, 3, 4], clusters=16), visits(range(25), clusters=1)
PLACES = pd.DataFrame(RNG.uniform(0, 10, (70, 3)), columns=["a", "b", "c"])
FIELD = PLACES.take(RNG.integers(70, size=110)).reset_index(drop=True)
FIELD = FIELD.assign(x=RNG.normal(size=110), year=RNG.choice(["p", "q"], 110))
FIELD["y"] = RNG.multivariate_normal(
    FIELD.x, matern(FIELD[["a", "b"]], FIELD[["a", "b"]], 3) + 0.2 * np.eye(110)
)


@pytest.mark.parametrize(("data", "step"), [(SHORT, 2), (LONG, 1), (ONE, 1)], ids=range(3))
@pytest.mark.parametrize("corr", [0.6, -0.5])
def test_ar1_counts_distances_in_units_of_their_common_step(data, step, corr):
    model = glmm("y ~ x + ar1(0 + factor(t) | g)", data, "gaussian", **NO_RESIDUAL)
    covariance = 1.2**2 * same(data, data) * corr ** (lags(data, data) // step)
    check_likelihood(model, data, covariance, sd_g=1.2, corr_g=corr)


DATES = pd.Timestamp("2021-12-20") + pd.to_timedelta(SHORT.t * 3.5, unit="D")


@pytest.mark.parametrize(
    "times",
    [
        SHORT.t * 0.1 + 2020.3,
        SHORT.t.astype(str),
        DATES,
        DATES.dt.date,
        DATES.astype(str),
        DATES.dt.to_period("W"),
        DATES - DATES.min(),
        pd.Categorical.from_codes(SHORT.t // 2, list("uzbmxqa")),
    ],
    ids=["decimals", "digits", "timestamps", "dates", "iso", "periods", "durations", "categorical"],
)
def test_each_way_to_give_the_times_is_the_same_model(times):
    model = glmm("y ~ x + ar1(0 + t | g)", SHORT.assign(t=times), "gaussian")
    covariance = same(SHORT, SHORT) * 0.6 ** (lags(SHORT, SHORT) / 2) + 0.25 * np.eye(len(SHORT))
    check_likelihood(model, SHORT, covariance, sd_g=1, corr_g=0.6, sigma=0.5)


def test_monthly_dates_have_a_correlation_for_each_day():
    dates = pd.to_datetime({"year": 2021, "month": EVEN.t, "day": 1})
    data = EVEN.assign(date=dates)
    by_day, by_range = (
        pgmm.fit(glmm(f"y ~ x + {term}", data, "gaussian", **NO_RESIDUAL), reml=False).estimates
        for term in ("ar1(0 + date | g)", "ou(date | g)")
    )
    np.testing.assert_allclose(-1 / np.log(by_day["corr_g"]), by_range["range_g"], rtol=1e-3)


@settings(max_examples=5, deadline=None, derandomize=True)
@given(st.lists(st.floats(-0.9, 0.9), min_size=3, max_size=3))
def test_toep_has_the_partial_correlations_that_it_is_given(partial):
    model = glmm("y ~ x + toep(0 + factor(t) | g)", EVEN, "gaussian", **NO_RESIDUAL)
    corr = [1.0]
    for value in partial:  # the partial correlation is the last coefficient of a regression
        inner = np.array(corr[1:])
        weights = np.linalg.solve(linalg.toeplitz(corr[:-1]), inner) if len(inner) else inner
        corr.append(weights @ inner[::-1] + value * (1 - weights @ inner))
    sd = np.array([3.0, 4, 5, 3.5])
    covariance = (
        same(EVEN, EVEN) * np.take(corr, lags(EVEN, EVEN)) * np.outer(*[sd[EVEN.t - 1]] * 2)
    )
    check_likelihood(model, EVEN, covariance, sd_g=sd, partial_corr_g=partial)


@pytest.mark.parametrize("by", ["arm", "half"])
@pytest.mark.parametrize("term", ["ar1(0 + t | g", "ou(t | g", "us(1 | g"])
def test_by_gives_each_level_its_own_covariance(term, by):
    data = SHORT.assign(half=(SHORT.t > 3).astype(int))
    model = glmm(f"y ~ x + {term}, by = {by})", data, "gaussian")
    sd, corr = np.array([0.7, 1.4]), np.array([1, 1] if "us" in term else [0.3, 0.8])
    at = {f"sd_g_{i}": sd[i] for i in range(2)}
    if "us" not in term:
        key, values = ("corr", corr) if "ar1" in term else ("range", -2 / np.log(corr))
        at |= {f"{key}_g_{i}": values[i] for i in range(2)}
    covariance = sd[data[by]] ** 2 * corr[data[by]] ** (lags(data, data) / 2)
    covariance = covariance * same(data, data) * same(data, data, by) + 0.25 * np.eye(len(data))
    check_likelihood(model, data, covariance, sigma=0.5, **at)


def test_by_keeps_the_clusters_of_a_binary_response_apart():
    data = EVEN.assign(y=EVEN.y > 0)
    at = {"beta": [0.1, 0.9]}
    both = glmm("y ~ x + us(1 | g, by = arm)", data, "bernoulli")
    expected = sum(
        pgmm.log_marginal(
            glmm("y ~ x + (1 | g)", rows, "bernoulli"), at=at | {"sd_g": 1 + arm}
        ).value
        for arm, rows in data.groupby("arm")
    )
    found = pgmm.log_marginal(both, at=at | {"sd_g_0": 1, "sd_g_1": 2})
    assert found.value == pytest.approx(expected, abs=3e-4)


@pytest.mark.parametrize("data", [SHORT, LONG], ids=["short", "long"])
def test_a_series_is_named_by_its_place_in_the_formula(data):
    for terms, name in [("{} + (1 | g)", "corr_g"), ("(1 | g) + {}", "corr_g_2")]:
        assert name in glmm("y ~ " + terms.format("ar1(0 + t | g)"), data, "gaussian").named_vars


def test_between_within_counts_the_series():
    model = glmm("y ~ arm + x + ou(t | g)", EVEN, "gaussian", **NO_RESIDUAL)
    df = pgmm.fit(model, ddf="between-within").summary()["df"]
    assert list(df[1:3]) == [16 - 2, len(EVEN) - 16 - 1]


def test_a_trend_leaves_the_residual_as_it_is():
    data = FIELD.assign(y=FIELD.a + 0.1 * FIELD.x)
    fit = pgmm.fit(glmm("y ~ matern(a, b)", data, "gaussian"))
    assert fit.status == "boundary"
    assert float(fit.estimates["sigma"]) == pytest.approx(0.1 * FIELD.x.std(), rel=0.05)


def test_a_coarse_approximation_measures_its_error():
    exact, coarse = (
        pgmm.fit(glmm(f"y ~ x + matern(a, b{more})", FIELD, "gaussian"), reml=False)
        for more in ("", ", neighbours = 2")
    )
    assert (exact.plan.accuracy, coarse.plan.accuracy) == ("exact", "approximate")
    at = {name: x.values for name, x in coarse.estimates.items()}
    better = pgmm.log_marginal(glmm("y ~ x + matern(a, b)", FIELD, "gaussian"), at=at).value
    error = abs(better - coarse.log_marginal.value)
    assert coarse.log_marginal.error == pytest.approx(error, abs=0.5)
    assert "neighbours=" in coarse.messages[0]


def test_the_default_takes_more_neighbours_until_the_estimates_stand(monkeypatch, tmp_path):
    formula = "y ~ x + matern(a, b)"
    exact = pgmm.fit(glmm(formula, FIELD, "gaussian"))
    monkeypatch.setattr("pgmm.models.terms.matern.MOST_EXACT", 10)
    monkeypatch.setattr("pgmm.models.terms.matern.NEIGHBOURS", 4)
    found = pgmm.fit(model := glmm(formula, FIELD, "gaussian"))
    assert not found.messages
    for name, value in exact.estimates.items():
        assert (abs(found.estimates[name] - value) < 0.15 * exact.se[name]).all()
    # Its likelihood is as high as that of other models with the same field.
    fixed = pgmm.fit(glmm("y ~ x + matern(a, b, neighbours = 4)", FIELD, "gaussian"))
    assert found.log_restricted == pytest.approx(fixed.log_restricted, abs=0.2)
    found.save(tmp_path / "fit.nc")
    pd.testing.assert_frame_equal(
        pgmm.load(tmp_path / "fit.nc", model=model).predict(), found.predict()
    )


def test_a_field_is_drawn_as_it_is_predicted():
    fit = pgmm.fit(glmm("y ~ x + matern(a)", FIELD, "gaussian"))
    x, curve = pgmm.plots.field(fit).viz["plot"].values[0].lines[-1].get_data()
    new = pd.DataFrame({"a": x, "x": 0})
    expected = fit.predict(new)["mean"] - fit.predict(new, cluster="zero")["mean"]
    np.testing.assert_allclose(curve, expected, atol=1e-8)


def test_the_areas_of_a_map_are_drawn_where_they_are():
    road = neighbours(pd.DataFrame({"from": range(14), "to": range(1, 15)}))
    with pytest.warns(UserWarning, match="island"):
        fit = pgmm.fit(glmm("y ~ x + (1 | g)", EVEN, "gaussian", covariance={"g": road}))
    positions = pd.DataFrame({"east": range(16), "north": 1.0})[::-1]
    dots = pgmm.plots.field(fit, positions=positions).viz["plot"].values[0].collections[0]
    np.testing.assert_allclose(dots.get_array(), fit.effects()["mean"], atol=1e-8)
    assert list(dots.get_offsets()[:, 0]) == list(range(16))
    points = pgmm.plots.field(fit).viz["plot"].values[0].collections[0].get_offsets()
    np.testing.assert_allclose(np.hypot(*np.diff(points[:15], axis=0).T), 1, atol=0.01)
    with pytest.raises(ValueError, match="none for the area 0"):
        pgmm.plots.field(fit, positions=positions[:-1])


def test_kenward_and_rogers_errors_for_an_unstructured_covariance():
    fit = pgmm.fit(glmm("y ~ x + us(0 + factor(t) | g)", EVEN, "gaussian", **NO_RESIDUAL))
    sd, visit = fit.estimates["sd_g"].values, EVEN.t.to_numpy() - 1

    def by_rows(matrix):
        return same(EVEN, EVEN) * matrix[np.ix_(visit, visit)]

    inverse = np.linalg.inv(by_rows(fit.estimates["corr_g"].values * np.outer(sd, sd)))
    units = [np.outer(*np.eye(4)[[i, j]]) for i, j in zip(*np.tril_indices(4), strict=True)]
    slopes, x = np.array([by_rows(e + e.T) for e in units]), np.vander(EVEN.x, 2, True)
    plain = np.linalg.inv(x.T @ inverse @ x)
    projection, moved = inverse - inverse @ x @ plain @ x.T @ inverse, slopes @ inverse @ x
    weights = np.linalg.inv(np.einsum("aij,bji->ab", *[projection @ slopes] * 2) / 2)
    middle = np.einsum("ab,aic,bid->cd", weights, moved, projection @ moved)
    expected = np.sqrt(np.diag(plain + 2 * plain @ middle @ plain))
    np.testing.assert_allclose(fit.se["beta"], expected, rtol=1e-5)


def test_known_variances_are_the_only_residual():
    data = EVEN.assign(v=RNG.uniform(0.1, 2, len(EVEN)))
    model = glmm("y ~ x + (1 | g)", data, "gaussian", variances="v")
    check_likelihood(model, data, 0.64 * same(data, data) + np.diag(data.v), sd_g=0.8)


@pytest.mark.parametrize(
    ("arguments", "columns", "nu"),
    [
        ("a, b", "ab", 1.5),
        ("a, nu = 0.5", "a", 0.5),
        ("a, b, c, nu = 2.5", "abc", 2.5),
        ("a, b, nu = 1, by = year", "ab", 1),
        ("a, b, by = x", "ab", 1.5),
        ("a, b, by = year, neighbours = 69", "ab", 1.5),
        ("a, nu = 0.5, neighbours = 25", "a", 0.5),
    ],
)
def test_a_field_has_materns_covariance(arguments, columns, nu):
    model = glmm(f"y ~ x + matern({arguments})", FIELD, "gaussian")
    covariance = 0.81 * matern(*[FIELD[list(columns)]] * 2, 2.5, nu)
    covariance *= same(FIELD, FIELD, "year") if "year" in arguments else 1
    covariance *= np.outer(FIELD.x, FIELD.x) if "by = x" in arguments else 1
    at = {"sd_matern": 0.9, "range_matern": 2.5, "sigma": 0.5}
    check_likelihood(model, FIELD, covariance + 0.25 * np.eye(len(FIELD)), **at)


NEW_TIMES = pd.DataFrame({"g": [0, 0, 1, 1, 2, 0], "t": [-4, 8, 4, 32, 54, 8], "x": 0.5})
NEW_PLACES = pd.concat([FIELD[:2], FIELD[2:6].assign(a=[0.1, 4, 9, 30])])


@pytest.mark.parametrize(
    ("term", "data", "new"),
    [
        ("ar1(0 + factor(t) | g)", SHORT, NEW_TIMES),
        ("ar1(0 + factor(t) | g)", LONG, NEW_TIMES.assign(t=[-4, 31, 50, 32, 54, 31])),
        ("ou(t | g)", LONG, NEW_TIMES.assign(t=NEW_TIMES.t + 0.3)),
        ("matern(a, b)", FIELD, NEW_PLACES),
        ("matern(a, b, by = year, neighbours = 69)", FIELD, NEW_PLACES),
    ],
    ids=["short", "long", "ou", "exact", "vecchia"],
)
def test_new_times_and_places_are_predicted_by_kriging(term, data, new):
    fit = pgmm.fit(glmm(f"y ~ x + {term}", data, "gaussian"))
    at = {name: x.values for name, x in fit.estimates.items()}

    def covariance(a, b):
        if "matern" in term:
            whole = at["sd_matern"] ** 2 * matern(a[["a", "b"]], b[["a", "b"]], at["range_matern"])
            return whole * same(a, b, "year") if "year" in term else whole
        corr = np.exp(-1 / at["range_g"]) if "ou" in term else at["corr_g"]
        return at["sd_g"] ** 2 * same(a, b) * corr ** (lags(a, b) / (2 if data is SHORT else 1))

    inverse = np.linalg.inv(covariance(data, data) + at["sigma"] ** 2 * np.eye(len(data)))
    x, x_new = (np.column_stack([np.ones(len(d)), d.x]) for d in (data, new))
    weights = covariance(new, data) @ inverse
    left = x_new - weights @ x
    variance = covariance(new, new) - weights @ covariance(data, new)
    variance += left @ np.linalg.solve(x.T @ inverse @ x, left.T)
    found = fit.predict(new, scale="link")
    np.testing.assert_allclose(found["mean"], left @ at["beta"] + weights @ data.y, atol=1e-4)
    # The error of the variance parameters adds a little.
    ratio = found["sd"] / variance.diagonal() ** 0.5
    assert ratio.between(0.999, 1.25).all()
    trend = fit.predict(new[["x"]], cluster="zero")["mean"]
    np.testing.assert_allclose(trend, x_new @ at["beta"])


@pytest.mark.parametrize(
    ("term", "change", "message"),
    [
        (
            "ar1(0 + t | g)",
            {"t": EVEN.t.map(dict(enumerate(["_", "Jan", "Feb", "Mar", "Apr"])))},
            "Apr, F",
        ),
        ("ar1(0 + t | g)", {"t": pd.Categorical("w" + (EVEN.t + 7).astype(str))}, "w10, w11, w8"),
        ("ar1(0 + t | g)", {"t": "w" + (2 ** (EVEN.t - 1)).astype(str)}, "equal steps or"),
        ("ar1(0 + t | g)", {"t": EVEN.t**0.5}, r"ou\(time"),
        ("ar1(0 + t | g)", {"t": 3}, "only the time 3"),
        ("toep(0 + t | g)", {"t": EVEN.t**2}, "not equally spaced"),
        ("hetar1(0 + t | g)", {"t": range(len(EVEN))}, "limit is 40"),
        ("ou(t | g)", {"t": EVEN.g}, "no cluster has two"),
        ("ou(t + x | g)", {}, "needs one time"),
        ("us(1 | g, by = arm)", {"arm": EVEN.g == 3}, "'g_True' has only one level"),
        ("us(1 | g, with = arm)", {}, "by = arm"),
        ("matern(t, x, y, arm)", {}, "one to three"),
        ("matern(t | g)", {}, "by = group"),
        ("matern(arm)", {}, "2 distinct places"),
        ("matern(t, x, nu = 9)", {}, "nu must be"),
        ("matern(t, x, neighbours = 2.5)", {}, "whole number"),
        ("matern(t, x, k = 5)", {}, "takes nu="),
        ("matern(t, x)", {"x": "north"}, "'x'"),
    ],
    ids=range(18),
)
def test_a_doubtful_term_is_refused(term, change, message):
    with pytest.raises(ValueError, match=message):
        glmm(f"y ~ {term}", EVEN.assign(**change), "gaussian")


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("student", {"variances": "t"}, "for the gaussian"),
        ("gaussian", {"variances": "arm"}, "variances must be finite and positive, but row"),
        ("gaussian", {"variances": "t", "dispersion": "~ x"}, "cannot have dispersion="),
        ("gaussian", {"variances": "t", "weights": "t"}, "cannot have weights="),
        ("gaussian", NO_RESIDUAL, "has that time twice"),
    ],
)
def test_a_residual_that_cannot_be_is_refused(family, options, message):
    with pytest.raises(ValueError, match=message):
        glmm("y ~ ou(t | g)", pd.concat([EVEN, EVEN[:1]]), family, **options)
