"""The rest of an analysis: functions of the estimates, checks, influence, tables and pooling."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from pgmm.models import glmm, load
from scipy import optimize, special, stats
from test_means import DATA, R, fit, linear, model_of, zeros

import pgmm

SHARE = "sd_g^2 / (sd_g^2 + sigma^2)"


def one_way(sd, seed):
    rng, g = np.random.default_rng(seed), np.repeat(np.arange(12), 6)
    data = pd.DataFrame({"g": g, "y": sd * rng.normal(size=12)[g] + rng.normal(size=72)})
    return pgmm.fit(glmm("y ~ 1 + (1 | g)", data, "gaussian")), data["y"].to_numpy().reshape(12, 6)


@pytest.mark.parametrize(("sd", "seed"), [(1, 0), (0.3, 3), (0, 2)])
def test_the_profile_of_an_intraclass_correlation_has_its_closed_form(sd, seed):
    found, y = one_way(sd, seed)
    between, within = 6 * 11 * y.mean(axis=1).var(ddof=1), 60 * y.var(axis=1, ddof=1).mean()

    def deviance(icc):
        ratio = 1 + 6 * icc / (1 - icc)
        return 71 * np.log(within + between / ratio) + 11 * np.log(ratio)

    row = found.derived(SHARE).iloc[0]
    level = deviance(row["estimate"]) + stats.chi2.ppf(0.95, 1)
    lower = (
        optimize.brentq(lambda x: deviance(x) - level, 0, row["estimate"])
        if deviance(0) > level
        else 0
    )
    upper = optimize.brentq(lambda x: deviance(x) - level, row["estimate"], 0.999)
    assert (row["lower"], row["upper"]) == pytest.approx((lower, upper), abs=2e-4)
    assert row["estimate"] == pytest.approx(found.icc["u_g"], abs=1e-8)
    assert found.derived("icc").to_numpy() == pytest.approx(row.to_numpy()[None], nan_ok=True)


def test_wald_intervals_of_functions_follow_the_summary_and_stay_in_range():
    found = linear()
    summary, ends = found.summary(), ["lower", "upper"]
    doubled = found.derived("2 * arm[b]:x - 1").iloc[0]
    assert list(doubled[ends]) == pytest.approx(list(2 * summary.loc["beta[arm[b]:x]", ends] - 1))
    assert list(found.derived("exp(sex)").iloc[0][ends]) == pytest.approx(
        list(np.exp(summary.loc["beta[sex]", ends].astype(float)))
    )
    sd, sigma = summary.loc[["sd_g", "sigma"], "estimate"]
    slope = 8 * sd * sigma * np.array([sigma, -sd]) / (sd**2 + sigma**2) ** 2
    heritability = found.derived(f"4 * {SHARE}", method="wald", prob=0.999999).iloc[0]
    covariance = found.cov().loc[["sd_g", "sigma"], ["sd_g", "sigma"]].to_numpy()
    assert heritability["se"] == pytest.approx(np.sqrt(slope @ covariance @ slope))
    assert 0 < heritability["lower"] < heritability["upper"] < 4


def test_the_bootstrap_of_a_function_is_that_of_its_parameter():
    found, options = one_way(1, 0)[0], {"method": "bootstrap", "replicates": 40, "random_seed": 1}
    ends = found.confint("sigma", **options)[["lower", "upper"]].to_numpy()
    assert found.derived("sigma^2", **options)[["lower", "upper"]].to_numpy() == pytest.approx(
        ends**2
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sd_h / 2", "'sd_h' is not one estimate"),
        ("print(sigma)", "Cannot read"),
        ("sigma.real", "Cannot read"),
        ("sigma +", "Cannot read"),
        ("1 + 1", "names none"),
    ],
)
def test_an_expression_is_only_arithmetic_on_the_estimates(text, message):
    with pytest.raises(ValueError, match=message):
        linear().derived(text)


def test_check_finds_dispersion_zeros_and_outliers_only_where_they_are():
    formula = "count ~ arm * x + f + sex + offset(log(days)) + (1 | g)"
    right = fit(formula, "poisson").check(random_seed=1)
    assert list(right.index) == ["dispersion", "zeros", "outliers"]
    assert (right["p"] > 0.02).all()
    wrong = fit("zi ~ arm + f + (1 | g)", "poisson", True).check(random_seed=1)
    assert wrong.at["zeros", "observed"] == (DATA["zi"] == 0).sum()
    assert (wrong.loc[["dispersion", "zeros"], "p"] < 0.01).all()
    assert (wrong.loc[["dispersion", "zeros"], "statistic"] > 1.2).all()
    assert zeros().check(random_seed=1).at["zeros", "p"] > 0.05
    wild = DATA.assign(count=DATA["count"] + 25 * (DATA.index % 30 == 0))
    model = glmm(formula, wild, "poisson")
    assert pgmm.fit(model).check(random_seed=1).at["outliers", "p"] < 0.05


@pytest.mark.parametrize(
    ("terms", "group", "asked"),
    [("(1 | g)", "g", None), ("(1 | g) + (1 | f)", "f", "f"), ("(1 | g) + (1 | f)", "g", None)],
)
def test_influence_is_deletion_by_generalised_least_squares(terms, group, asked):
    found, y = fit(f"y ~ arm + x + {terms}"), DATA["y"].to_numpy()
    x = np.column_stack([np.ones(len(y)), DATA["arm"] == "b", DATA["arm"] == "c", DATA["x"]])
    variance = found.estimates["sigma"].item() ** 2 * np.eye(len(y))
    for name in "gf" if "f" in terms else "g":
        labels = DATA[name].to_numpy()
        variance += found.estimates[f"sd_{name}"].item() ** 2 * (labels[:, None] == labels)

    def least_squares(kept):
        weighted = np.linalg.solve(variance[np.ix_(kept, kept)], x[kept]).T
        return np.linalg.solve(weighted @ x[kept], weighted @ y[kept]), weighted @ x[kept]

    table, (estimate, information) = found.influence(asked), least_squares(np.isfinite(y))
    covariance = np.linalg.inv(information)
    for label, row in (table.loc[group] if table.index.nlevels > 1 else table).iterrows():
        without, left = least_squares((DATA[group] != label).to_numpy())
        move = estimate - without
        assert row["cooks_distance"] == pytest.approx(move @ information @ move / 4, rel=1e-4)
        assert row["dfbetas[x]"] == pytest.approx(move[3] / covariance[3, 3] ** 0.5, abs=1e-5)
        share = 1 - (covariance @ left @ covariance)[1, 1] / covariance[1, 1]
        assert row["leverage[arm[b]]"] == pytest.approx(share, abs=1e-6)


def test_a_clusters_influence_on_counts_is_close_to_that_of_leaving_it_out():
    formula = "count ~ x + offset(log(days)) + (1 | g)"
    found = fit(formula, "poisson", True)
    table = found.influence()
    assert found.influence("g").to_numpy() == pytest.approx(table.to_numpy(), abs=1e-3)
    label = table["dfbetas[x]"].abs().idxmax()
    without = pgmm.fit(glmm(formula, DATA[DATA["g"] != label], "poisson"), pgmm.Laplace())
    move = (found.estimates["beta"] - without.estimates["beta"]) / found.se["beta"]
    assert table.at[label, "dfbetas[x]"] == pytest.approx(move.item(1), rel=0.05)


def imputed(terms, **options):
    sets = (DATA.assign(x=DATA[f"x{i}"]) for i in range(1, 6))
    return [pgmm.fit(glmm(f"y ~ {terms}", data, "gaussian"), **options) for data in sets]


@pytest.mark.parametrize(
    ("name", "terms"), [("pooled", "arm + x + (1 | g)"), ("pooled_lm", "arm + x")]
)
def test_pooling_agrees_with_mice(name, terms):
    fits = imputed(terms, ddf="satterthwaite")
    table = pgmm.pool(fits)
    assert list(table.columns) == [*fits[0].summary().columns, "fmi"]
    for column, values in R[name].items():
        assert list(table[column][:4]) == pytest.approx(values, rel=1e-4)
    slopes, columns = pgmm.pool([each.trends("x") for each in fits]), ["estimate", "se", "df", "p"]
    assert list(slopes.loc["x", columns]) == pytest.approx(
        list(table.loc["beta[x]", columns]), rel=1e-5
    )
    with pytest.raises(ValueError, match="another model"):
        pgmm.pool([fits[0], linear()])


def test_fits_side_by_side():
    small, large = fit("y ~ arm + x + (1 | g)"), linear()
    table = pgmm.table({"small": small, "large": large}, digits=2)
    row = small.summary().loc["beta[x]"]
    assert table.at["x", "small"] == f"{row['estimate']:.2f} ({row['se']:.2f})"
    assert table.at["sex", "small"] == ""
    assert list(table.loc["Levels of g"]) == [18, 18]
    assert np.subtract(*table.loc["ΔAIC"]) == pytest.approx(small.aic - large.aic, abs=0.01)
    assert list(table.index).index("sd_g") > list(table.index).index("arm[c]:x")
    unlike = pgmm.table([small, zeros()], show="interval")
    assert "ΔAIC" not in unlike.index
    assert "different rows or responses" in unlike.attrs["caption"]
    assert " to " in unlike.at["Zero part: sex", "(2)"]


def test_coefficients_are_ratios_only_where_the_link_makes_them_so():
    natural, common = (
        fit(f"{f}(pos) ~ arm + f + (1 | g)").summary(exponentiate=True) for f in ("log", "log10")
    )
    columns = ["estimate", "se", "lower", "upper"]
    assert common[columns][:6].to_numpy() == pytest.approx(
        natural[columns][:6].to_numpy(), rel=1e-5
    )
    with pm.Model() as by_hand:
        u = pm.Normal("u", 0, pm.HalfNormal("sd"), shape=18)[pd.factorize(DATA["g"])[0]]
        pm.Bernoulli("y", pm.math.invprobit(pm.Normal("a") + u), observed=DATA["event"])
    for probit in (model_of("slopes"), pgmm.fit(by_hand, pgmm.Laplace())):
        with pytest.raises(ValueError, match="probit link is not the log of any ratio"):
            probit.summary(exponentiate=True)


def test_the_printed_fit_has_sections_and_the_formulas_own_names():
    text = str(zeros())
    assert text.index("of the mean") < text.index("Zero part") < text.index("Variances")
    found = fit("y ~ C(arm, contr.sum) + (x | g)", dispersion="~ sex")
    text, correlation = str(found), found.estimates["corr_g"].values[0, 1]
    assert "beta" not in text
    for part in (
        "\n  arm[a] ",
        "Dispersion (log of sigma)",
        f"\n  x  {correlation:.3f}",
        "unrestricted log likelihood",
    ):
        assert part in text
    assert f"{found.summary().at['sd_g[Intercept]', 'upper']:.4f}" in text
    assert found.test("arm[a] = 0")["p"].item() == pytest.approx(found.summary()["p"].iloc[1])


def test_maketables_finds_what_it_reads():
    found = zeros()
    table = found.__maketables_coef_table__
    assert table.at["Zero part, sex", "b"] == found.summary().at["beta_zero[sex]", "estimate"]
    assert (found.__maketables_depvar__, found.__maketables_stat__("N")) == ("zi", len(DATA))


def test_effects_that_take_the_place_of_the_residuals_are_the_residuals():
    data = load("sleepstudy")
    formula = "reaction ~ days + ar1(0 + factor(days) | subject)"
    found = pgmm.fit(glmm(formula, data, "gaussian", dispersion="~ 0"))
    line = np.polyval(found.estimates["beta"].values[::-1], data["days"])
    table, sd = found.residuals(kind="ordinary"), found.estimates["sd_subject"].item()
    assert list(table["scaled"]) == pytest.approx(list((data["reaction"] - line) / sd), abs=1e-6)
    ranks = found.residuals(400, random_seed=0)["residual"]
    assert np.abs(ranks - special.ndtr(table["scaled"])).max() < 0.1
    assert list(found.r2) == pytest.approx([line.var(ddof=1) / (line.var(ddof=1) + sd**2)] * 2)
    assert found.icc == {}


def test_a_proportion_is_simulated_as_one():
    data = DATA.assign(p=DATA["hits"] / DATA["size"])
    found = pgmm.fit(glmm("p ~ arm + (1 | g)", data, "binomial", weights="size"))
    counts = fit("cbind(hits, size - hits) ~ arm + (1 | g)", "binomial").simulate(3, random_seed=0)
    drawn = found.simulate(3, random_seed=0)["p"].to_numpy()
    assert drawn == pytest.approx(counts["hits"].to_numpy() / data["size"].to_numpy())
    assert list(found.residuals(5)["observed"]) == pytest.approx(list(data["p"]))


@pytest.mark.parametrize(
    ("response", "family", "options"),
    [
        ("zi", "poisson", {"zero": "~ 1"}),
        ("zi", "hurdle_poisson", {}),
        ("count", "nb1", {}),
        ("amount", "hurdle_gamma", {}),
        ("share", "beta", {}),
    ],
)
def test_r2_rests_on_the_variance_of_the_response_at_its_average(response, family, options):
    found = fit(f"{response} ~ arm + x + (1 | g)", family, True, **options)
    eta = found.predict(scale="link", cluster="zero")["mean"].to_numpy()
    values, rng = (
        {k: x.item() for k, x in found.estimates.items() if x.size == 1},
        np.random.default_rng(0),
    )
    inverse = special.expit if family == "beta" else np.exp
    mean = inverse(eta[:, None] + values["sd_g"] * rng.normal(size=(len(eta), 2000))).mean()
    size, alpha = 400_000, values.get("alpha")
    if family == "beta":
        y = rng.beta(mean * values["phi"], (1 - mean) * values["phi"], size)
        residual = y.var() / (mean * (1 - mean)) ** 2
    else:
        if family == "nb1":
            y = rng.negative_binomial(mean / alpha, 1 / (1 + alpha), size)
        else:
            y = rng.gamma(alpha, mean / alpha, size) if alpha else rng.poisson(mean, size)
        y = y[y > 0] if "hurdle" in family else y
        y = y * (rng.random(len(y)) > special.expit(values.get("beta_zero", -np.inf)))
        residual = np.log1p(y.var() / y.mean() ** 2)
    parts = np.cumsum([eta.var(ddof=1), values["sd_g"] ** 2, residual])
    assert list(found.r2) == pytest.approx(parts[:2] / parts[2], rel=0.01)


def test_figures_keep_odds_and_rates_apart_and_join_the_levels_of_a_time():
    figure = pgmm.plots.parameters(zeros(), exponentiate=True).viz["figure"].item()
    kinds = [ax.get_xlabel().partition(" and")[0] for ax in figure.axes]
    assert (kinds, figure.get_suptitle()) == (["Rate ratio", "Odds ratio of a zero"], "zi")
    data = DATA.assign(when=DATA["f"].map({"p": "wk 2", "q": "wk 4", "r": "wk 8", "s": "wk 12"}))
    found = pgmm.fit(glmm("y ~ arm * when + (1 | g)", data, "gaussian"))
    ax = pgmm.plots.means(found, "when", by="arm").viz["figure"].item().axes[0]
    assert [label.get_text() for label in ax.get_xticklabels()] == ["wk 2", "wk 4", "wk 8", "wk 12"]
    assert ax.lines[0].get_ydata()[-1] == found.means("when", by="arm").at[("a", "wk 12"), "mean"]
    assert (
        len({x.get_marker() for x in ax.lines}) == len({x.get_linestyle() for x in ax.lines}) == 3
    )
    ax = pgmm.plots.means(found, "arm").viz["figure"].item().axes[0]
    assert (ax.lines[0].get_linestyle(), ax.get_ylabel()) == ("None", "Mean of y")
    plt.close("all")
