from dataclasses import dataclass
from pathlib import Path

import arviz as az
import declarations
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, optimize, signal, special, stats

import pgmm
from pgmm import ADVI, AGHQ, GHQ, GVA, MQL, NUTS, PQL, Laplace, Quadrature
from pgmm.comparison import moments, tables
from pgmm.plots import page
from pgmm.structure.variables import Labels

DATA = Path(__file__).parents[1] / "data"
QUIET = {"random_seed": 1, "progressbar": False}
AT = {"a": -0.5, "sigma": 2.5}
SUCCESSES, TRIALS = np.array([0, 1, 2, 3, 4, 4, 0, 1]), 4


def small(prior=lambda: pm.Normal("a", 0, 2)):
    cluster = np.repeat(np.arange(len(SUCCESSES)), TRIALS)
    y = (np.tile(np.arange(TRIALS), len(SUCCESSES)) < SUCCESSES[cluster]).astype(int)
    with pm.Model() as model:
        u = pm.Normal("u", 0, pm.HalfNormal("sigma", 2), shape=len(SUCCESSES))
        pm.Bernoulli("y", logit_p=prior() + u[cluster], observed=y)
    return model


def joint(u, successes):
    p = special.expit(AT["a"] + u)
    return p**successes * (1 - p) ** (TRIALS - successes) * stats.norm.pdf(u, 0, AT["sigma"])


def by_quad(successes):
    """A cluster's integral, mean and sd."""
    total, first, second = (
        integrate.quad(lambda u, k=k: u**k * joint(u, successes), -30, 30, epsabs=1e-13)[0]
        for k in range(3)
    )
    return total, first / total, np.sqrt(second / total - (first / total) ** 2)


def hard(name, family):
    return pgmm.models.glmm("y ~ x + (1 | g)", pd.read_csv(DATA / "hard" / f"{name}.csv"), family)


@pytest.fixture(scope="module")
def held():
    rule = Quadrature(pgmm.quadrature.legendre(60))
    methods = [Laplace(), GVA(), GHQ(3), rule, PQL(), ADVI(), NUTS()]
    return pgmm.compare(small(), methods, level="conditional", at=AT, **QUIET)


@pytest.fixture(scope="module")
def fits():
    methods = [AGHQ(), Laplace(), PQL(), MQL(), NUTS()]
    return pgmm.compare(pgmm.models.toenail(), methods, level="fit", draws=50, **QUIET)


@pytest.fixture(scope="module")
def posteriors():
    methods = [AGHQ(), Laplace(), ADVI(), PQL()]
    return pgmm.compare(pgmm.models.toenail(), methods, **QUIET)


def test_conditional_level_matches_direct_integration(held):
    totals, means, sds = np.transpose([by_quad(k) for k in SUCCESSES])
    modes = [optimize.minimize_scalar(lambda u, k=k: -np.log(joint(u, k))).x for k in SUCCESSES]
    effects, summary = held.effects(), held.summary()
    assert summary.loc["AGHQ()", "log_marginal"] == pytest.approx(np.log(totals).sum(), abs=1e-4)
    np.testing.assert_allclose(effects.loc["AGHQ()", "sd"], sds, rtol=1e-3)
    shifts = (modes - means) / sds
    np.testing.assert_allclose(effects.loc["Laplace()", "shift"], shifts, atol=1e-3)
    row = summary.loc["Laplace()"]
    assert row["effect_rms_shift"] == pytest.approx(np.sqrt(np.mean(shifts**2)), abs=1e-3)
    assert row["effect_max_shift"] == pytest.approx(abs(shifts).max(), abs=1e-3)
    assert held.parameters().empty


def test_conditional_verdicts(held):
    summary = held.summary()
    words = summary["verdict"].str.partition(":")[0]
    assert list(words[["AGHQ()", "Laplace()", "GHQ(nodes=3)"]]) == ["reference", *["differs"] * 2]
    assert list(words[["NUTS()", "Quadrature(rule=legendre(60))"]]) == ["agrees"] * 2
    assert summary.loc["NUTS()", "mcse"] > 0
    assert set(summary.index[summary["kind"] == "lower_bound"]) == {"GVA()", "ADVI()"}
    assert np.isnan(summary.loc["PQL()", "log_marginal"])


def test_shapes_are_the_exact_densities_of_the_worst_distinct_clusters(held):
    shapes = held.tables["shapes"]
    successes = [SUCCESSES[int(name[2:-1])] for name in shapes["effect"].values]
    assert sorted(successes) == [0, 1, 2, 3, 4]
    for rank, k in enumerate(successes):
        expected = joint(shapes["x"].values[rank], k) / by_quad(k)[0]
        np.testing.assert_allclose(shapes["exact"][rank], expected, rtol=1e-4)
    assert (np.diff(abs(shapes["error"]).max("method")) <= 0).all()


def test_a_vector_clusters_shape_is_the_marginal_of_its_first_effect():
    data = pd.DataFrame({"g": np.repeat(range(5), 4), "x": np.tile([0.0, 1, 2, 3], 5)})
    data["y"] = np.random.default_rng(0).normal(data["g"] * data["x"])
    with pm.Model() as model:
        u, v = (pm.Normal(k, 0, pm.HalfNormal(f"sd_{k}"), shape=5) for k in "uv")
        pm.Normal("y", u[data["g"]] + v[data["g"]] * data["x"].values, 1, observed=data["y"])
    at = {"sd_u": 2.0, "sd_v": 0.5}
    result = pgmm.compare(model, [Laplace()], level="conditional", at=at, draws=20, **QUIET)
    shape = result.tables["shapes"].isel(rank=0)
    design = np.column_stack([np.ones(4), np.arange(4)])
    covariance = np.linalg.inv(design.T @ design + np.diag([1 / 4, 4]))
    mean = covariance @ design.T @ data["y"][data["g"] == int(shape["effect"].item()[2])]
    expected = stats.norm.pdf(shape["x"], mean[0], np.sqrt(covariance[0, 0]))
    np.testing.assert_allclose(shape["exact"], expected, rtol=1e-6)
    np.testing.assert_allclose(shape["gaussian"].sel({"method": "Laplace()"}), expected, rtol=1e-6)
    assert result.summary().loc["Laplace()", "verdict"] == "agrees"


def test_fit_level_matches_the_stored_fits(fits, reference):
    case, row = reference["toenail_bernoulli"], fits.summary().loc["Laplace()"]

    def flat(method, part):
        return np.array([x for group in case[method][part].values() for x in group.values()])

    shifts = (flat("laplace", "estimate") - flat("exact", "estimate")) / flat("exact", "se")
    np.testing.assert_allclose(fits.parameters().loc["Laplace()", "shift"], shifts, atol=0.01)
    assert row["max_shift"] == pytest.approx(abs(shifts).max(), abs=0.01)
    assert row["parameter"] == "beta[Intercept]"
    ratios = flat("laplace", "se") / flat("exact", "se")
    assert row["sd_ratio"] == pytest.approx(ratios.max(), rel=0.01)
    gap = case["laplace"]["loglik"] - case["exact"]["loglik"]
    assert row["difference"] == pytest.approx(gap, abs=1e-3)
    assert (row["will_do"], row["verdict"]) == ("no", "differs: beta[Intercept] is 2.1 se low")


def test_the_printout_leads_with_the_answer_and_is_in_words(fits):
    _, verdicts, table = str(fits).split("\n\n")[:3]
    assert verdicts.splitlines()[1].split(maxsplit=2)[:2] == ["Laplace()", "no"]
    assert "typical shift of an effect" in table
    assert "_" not in table and "Monte Carlo" not in table


def test_a_method_may_do_for_the_parameters_and_not_for_the_effects():
    options = {"level": "fit", "anatomy": False}
    row = pgmm.compare(pgmm.models.cbpp(), [Laplace()], **options, **QUIET).summary().iloc[1]
    assert row["max_shift"] < 0.1 < row["effect_max_shift"]
    assert row["will_do"] == "for the parameters"
    assert row["verdict"].startswith("differs: u_herd[")


def test_likelihood_lost_is_under_the_exact_likelihood(fits):
    summary, model = fits.summary(), pgmm.models.toenail()
    for name in ("Laplace()", "PQL()", "MQL()"):
        exact = pgmm.log_marginal(model, at=fits.trees[name]["estimates"].to_dataset()).value
        lost = summary.loc["AGHQ()", "log_marginal"] - exact
        assert summary.loc[name, "likelihood_lost"] == pytest.approx(lost, abs=1e-3)
        assert lost > 1


def test_errors_by_nodes_match_the_stored_rules(fits, reference):
    case, errors = reference["toenail_bernoulli"], fits.tables["nodes"]["error"]
    shared = [int(n) for n in case["by_nodes"] if int(n) in errors["nodes"]]
    expected = [abs(case["by_nodes"][str(n)] - case["exact"]["loglik"]) for n in shared]
    assert len(shared) >= 3
    np.testing.assert_allclose(errors.sel(rule="AGHQ", nodes=shared), expected, atol=2e-3)


def test_on_toenail_aghq_agrees_with_nuts_and_the_approximations_do_not(posteriors):
    summary, effects = posteriors.summary(), posteriors.effects()
    words = summary["verdict"].str.partition(":")[0]
    assert list(words) == ["reference", "agrees", "differs", "differs", "not applicable"]
    assert len(effects.loc["AGHQ()"]) == 294
    assert not effects.loc["AGHQ()", "differs"].any()
    assert effects.loc["Laplace()", "differs"].sum() > 150
    assert summary.loc["Laplace()", "max_shift"] > 1.5
    assert summary.loc["ADVI()", "sd_ratio"] < 0.3
    assert summary.loc["AGHQ()", "log_evidence"] == pytest.approx(-642.04, abs=0.03)
    assert (summary["seconds"].dropna() > 0).all()


@pytest.mark.parametrize("name", ["held", "fits", "posteriors"])
def test_trees_go_into_arviz_as_they_are(name, request):
    result = request.getfixturevalue(name)
    variable = "u" if name == "held" else "beta"
    forest = az.plot_forest(result.trees, var_names=[variable], combined=True)
    assert np.isfinite(forest.data[variable]).all()  # padding with NaN makes a blank figure
    assert next(iter(result.trees)) == result.reference


@dataclass(frozen=True, repr=False)
class Broken(Laplace):
    def bind(self, structure):
        raise FloatingPointError("out of\nluck")


def test_a_method_without_an_answer_gets_a_row_that_says_why(fits):
    assert list(fits.summary().index) == ["AGHQ()", "Laplace()", "PQL()", "MQL()", "NUTS()"]
    assert "Use AGHQ()" in fits.summary().loc["NUTS()", "verdict"]
    assert "NUTS()" not in fits.trees
    summary = pgmm.compare(small(), [Broken(), GVA()], level="fit", **QUIET).summary()
    assert summary.loc["Broken()", "verdict"] == "failed: FloatingPointError: out of luck"
    assert summary.loc["GVA()", "likelihood_lost"] > 0


def test_the_others_are_kept_when_the_reference_fails(tmp_path):
    result = pgmm.compare(small(), [GVA()], reference=Broken(), level="fit", **QUIET)
    assert result.summary().loc["GVA()", "verdict"] == "not compared: the reference failed"
    assert result.parameters().loc["GVA()", "mean"].notna().all()
    result.report(tmp_path / "report.html")
    assert "out of luck" in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("reference", [Laplace(), NUTS()], ids=repr)
def test_an_unsound_reference_is_flagged(reference):
    options = {"level": "conditional", "at": AT, "draws": 20, "anatomy": False}
    result = pgmm.compare(small(), [AGHQ()], reference=reference, **options, **QUIET)
    first, second = result.summary()["verdict"]
    assert first.startswith("reference, unsound: ")
    assert second.endswith("(against an unsound reference)")


def test_a_gaussian_slope_model_is_exact_and_lists_each_correlation_once():
    data = pgmm.models.load("sleepstudy").rename(columns=str.lower)
    model = pgmm.models.glmm("reaction ~ days + (1 + days | subject)", data, "gaussian")
    result = pgmm.compare(model, [Laplace()], level="fit", **QUIET)
    assert result.summary().loc["Laplace()", "verdict"] == "agrees"
    assert page.figures(result) == [pgmm.plots.parameters, pgmm.plots.effects]
    assert list(result.parameters().loc["AGHQ()"].index) == list(pgmm.fit(model).summary().index)


def test_fits_that_share_a_boundary_agree():
    result = pgmm.compare(hard("zero_variance", "poisson"), level="fit", **QUIET)
    assert set(result.summary()["status"]) == {"boundary"}
    assert list(result.summary()["verdict"]) == ["reference", "agrees", "agrees"]


def test_separation_is_no_ground_for_a_comparison(tmp_path):
    model = hard("complete_separation", "bernoulli")
    result = pgmm.compare(model, [Laplace()], level="fit", **QUIET)
    verdict = result.summary()["verdict"]
    assert verdict["Laplace()"].startswith("diverged: Separation")
    assert result.effects()["mean"].isna().all()
    assert verdict["AGHQ()"].startswith("reference, unsound: Separation")
    result.report(tmp_path / "report.html")
    with pytest.raises(ValueError, match="give at="):
        pgmm.compare(model, level="conditional")


def test_crossed_effects_leave_out_what_does_not_apply():
    model = declarations.crossed()
    compared = pgmm.compare(model, level="fit", **QUIET).summary().index
    assert list(compared) == ["Collapsed()", "Laplace()"]
    result = pgmm.compare(model, [AGHQ(), PQL()], level="fit", **QUIET)
    assert "crossed" in result.summary().loc["AGHQ()", "verdict"]
    assert list(result.trees) == ["Collapsed()", "PQL()"]
    with pytest.raises(pgmm.StructureError, match="crossed"):
        pgmm.compare(model, reference=AGHQ(), level="fit")


def test_improper_priors_are_compared_without_an_evidence():
    model = small(lambda: pm.Flat("a"))
    options = {"reference": AGHQ(), "keep_effects": False, "draws": 100, "anatomy": False}
    result = pgmm.compare(model, [Laplace()], **options, **QUIET)
    assert result.summary()["log_evidence"].isna().all()
    assert "'a' is not proper" in str(result)
    assert "u" not in result.trees["AGHQ()"]["posterior"]
    assert result.effects()["mean"].notna().sum() == 2 * len(SUCCESSES)
    again = pgmm.compare(model, [Laplace()], **options, **QUIET)
    pd.testing.assert_frame_equal(again.effects(), result.effects())


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"level": "marginal"}, ValueError, "'conditional', 'fit'"),
        ({"methods": []}, ValueError, "methods is empty"),
        ({"methods": ["laplace"]}, TypeError, r"pgmm.Laplace\(\)"),
        ({"methods": Laplace}, TypeError, r"pgmm.Laplace\(\)"),
        ({"at": AT}, ValueError, "level='conditional'"),
        ({"at": {"a": 0}, "level": "conditional"}, ValueError, "sigma"),
        ({"reference": NUTS(), "level": "fit"}, ValueError, "Use AGHQ"),
        ({"draws": 3}, ValueError, "draws"),
    ],
)
def test_bad_arguments_are_refused(options, error, words):
    with pytest.raises(error, match=words):
        pgmm.compare(small(), **options)


def told_apart(first, second, worth=np.inf):
    found = {"a": moments.drawn({"u": first}), "b": moments.drawn({"u": second}, worth)}
    row = tables.elements(found, {"u": first[0, 0]}, Labels(pm.Model())).isel(method=1)
    return np.flatnonzero(row["shift_differs"] | row["sd_differs"]).tolist()


@given(st.integers(0, 2**32 - 1), st.integers(1, 300), st.floats(0, 0.8), st.floats(-6, 6))
def test_chance_is_not_a_difference_and_a_real_one_is_found(seed, count, rho, log_scale):
    rng, scale = np.random.default_rng(seed), 10**log_scale
    noise = rng.standard_normal((2, 4, 700, count))
    chain = signal.lfilter([np.sqrt(1 - rho**2)], [1, -rho], noise[0], axis=1)
    first, second = (scale * np.exp(0.3 * x[:, 100:]) for x in (chain, noise[1]))  # skewed
    assert told_apart(first, second) == []
    second[..., 0] += 0.3 * scale
    assert told_apart(first, second) == [0]


def test_resampled_draws_count_for_their_true_worth(rng):
    first, few = rng.standard_normal((4, 1000, 50)), rng.standard_normal((100, 50))
    resampled = few[rng.integers(100, size=(4, 1000))]
    assert told_apart(first, resampled) != []
    assert told_apart(first, resampled, worth=100) == []


@pytest.mark.parametrize("name", ["held", "fits"])
def test_a_loaded_comparison_is_like_the_original(name, request, tmp_path):
    result = request.getfixturevalue(name)
    result.save(tmp_path / "saved.nc")
    loaded = pgmm.load(tmp_path / "saved.nc")
    assert str(loaded) == str(result)
    for table in ("summary", "parameters", "effects"):
        pd.testing.assert_frame_equal(getattr(loaded, table)(), getattr(result, table)())
    assert list(loaded.trees) == list(result.trees)
    assert all(loaded.trees[k].identical(tree) for k, tree in result.trees.items())
    assert all(loaded.tables[k].identical(table) for k, table in result.tables.items())


def test_a_file_of_the_first_format_is_still_read(reference):
    loaded, case = pgmm.load(DATA / "comparison-format-1.nc"), reference["cbpp_binomial"]
    expected = [case["exact"]["loglik"], case["laplace"]["loglik"]]
    np.testing.assert_allclose(loaded.summary()["log_marginal"], expected, atol=1e-3)
    assert "Laplace()" in str(loaded)
    assert len(loaded.effects()) == 2 * 15


def test_samplers_are_compared_where_no_clusters_can_be_read(tmp_path):
    with pm.Model() as model:  # each row sees every effect, and not linearly
        u = pm.Normal("u", 0, 1, shape=declarations.M)
        shares = pm.HalfNormal("sd") * u - pm.math.logsumexp(u)
        pm.Bernoulli(
            "y", logit_p=pm.Normal("a", 2) + shares[declarations.G], observed=declarations.Y
        )
    result = pgmm.compare(model, [Laplace(), ADVI()], draws=200, **QUIET)
    summary = result.summary()
    assert list(result.trees) == ["NUTS()", "ADVI()"]
    assert summary.at["Laplace()", "status"] == "not applicable"
    assert "'u'" in summary.at["Laplace()", "verdict"]
    ours, theirs = (tree["posterior"]["u"] for tree in result.trees.values())
    lead = ("chain", "draw")
    shifts = (theirs.mean(lead) - ours.mean(lead)) / ours.std(lead)
    assert result.effects().loc["ADVI()", "shift"].to_numpy() == pytest.approx(shifts.values)
    result.report(tmp_path / "report.html")
    with pytest.raises(pgmm.StructureError, match="NUTS"):
        pgmm.compare(model, level="fit")
